"""Support for `edge-daemon scan --site`, which replays recordings with a site's settings.

A site can have several models, whose scans are merged into one report. Its journal provides the
suppressions that applied when the recordings were made.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from edge.alarms.permits import Permit
from edge.core.clock import parse_time
from edge.core.records import Record
from edge.pipeline.site_context import PastSuppression
from edge.scan.scan import Scan
from edge.storage.database import JOURNAL_FILE_NAME
from edge.storage.journal_client import JournalClient, JournalQuery


def load_past_suppressions(state_directory: Path) -> tuple[PastSuppression, ...]:
    """Read the operators' suppressions from the journal in `state_directory`, if there is one.

    A suppression lasts until it expires, is lifted, or is replaced by the zone's next suppression.
    """
    latest_by_zone: dict[str, PastSuppression] = {}
    ended_suppressions = []
    for change in _read_operator_suppressions(state_directory):
        if "permit" not in change:
            zone = change["zone"]
            change_time_s = parse_time(change["time"])
            previous = latest_by_zone.pop(zone, None)
            if previous:
                until_s = min(previous.until_s, change_time_s)
                ended_suppressions.append(previous._replace(until_s=until_s))
            if change["state"] == "start":
                until_s = parse_time(change["until"])
                latest_by_zone[zone] = PastSuppression(zone, change_time_s, until_s)
    return (*ended_suppressions, *latest_by_zone.values())


def load_past_permits(state_directory: Path) -> tuple[Permit, ...]:
    """Read the operators' permits from the journal in `state_directory`, if there is one."""
    permits: dict[str, Permit] = {}
    for change in _read_operator_suppressions(state_directory):
        permit_id = change.get("permit")
        if permit_id and change["state"] == "start":
            permits[permit_id] = Permit.from_record(change)
        elif permit := permits.get(permit_id or ""):
            until_s = min(permit.until_s, parse_time(change["time"]))
            permits[permit.id] = replace(permit, until_s=until_s)
    return tuple(permits.values())


def _read_operator_suppressions(state_directory: Path) -> list[Record]:
    if not (state_directory / JOURNAL_FILE_NAME).is_file():
        return []
    changes = JournalClient(state_directory).read_changes(JournalQuery())
    suppressions = (change for change in changes if change["type"] == "suppression")
    return [change for change in suppressions if change["source"] == "operator"]


def merge_scan_reports(scans: Sequence[Scan]) -> Iterator[Record]:
    """Run `scans` in sequence, and yield their records, followed by one combined summary.

    A fault is omitted if an earlier scan reported the same message. If a scan is interrupted, the
    later scans do not run.
    """
    summary = Record()
    fault_messages = set[str]()
    for scan in scans:
        earlier_fault_messages = fault_messages.copy()
        for record in scan.iter_reports():
            if record["type"] == "summary":
                summary = _merge_summaries(summary, record) if summary else record
            elif record["type"] == "alarm":
                yield record
            elif record["message"] not in earlier_fault_messages:
                fault_messages.add(record["message"])
                yield record
        if scan.is_interrupted:
            break
    yield summary


def _merge_summaries(summary: Record, next_summary: Record) -> Record:
    """Add the alarm and window counts. The sample counts are those of the first scan."""
    merged = summary.copy()
    for key in ("alarms", "windows", "windows_passed_gate"):
        merged[key] = summary[key] + next_summary[key]
    merged["model"] = f"{summary['model']}, {next_summary['model']}"
    merged["simulated_model"] = summary["simulated_model"] or next_summary["simulated_model"]
    return merged
