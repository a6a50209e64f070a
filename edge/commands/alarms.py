"""`edge-daemon alarms`: queries, annotates and exports the journal, with or without a daemon."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import click
from msgspec import UNSET, convert

from edge.commands import common, site_options
from edge.commands.common import PATH
from edge.core.clock import format_utc_time, parse_time
from edge.core.errors import DasedgeError
from edge.core.files import open_atomic
from edge.core.records import Record
from edge.core.text import format_table
from edge.outputs.terminal import format_alarm_location, format_record
from edge.recordings.concatenation import RecordingPart
from edge.recordings.discovery import resolve_recording_paths
from edge.recordings.grouping import group_into_streams
from edge.recordings.readers import open_recording
from edge.storage.annotations import Annotator
from edge.storage.exports import export_labelled_clips, iter_annotated_clips, stream_alarms_csv
from edge.storage.journal_client import AlarmStatus, JournalClient, JournalQuery
from edge.storage.labelled_spans import LabelledSpan, iter_span_clips

ALARM_TABLE_HEADER = (
    "Id",
    "Time (UTC)",
    "Label",
    "Severity",
    "Location",
    "Score",
    "State",
    "Verdict",
)
COVERAGE_TABLE_HEADER = ("Day (UTC)", "Zone", "Armed (h)", "Monitored (h)", "Coverage")
# The columns of a long table are aligned within each page, so that its memory use is bounded.
TABLE_PAGE_ROWS = 5000
# The non-negative values of SQLite's 64-bit integer type.
SQLITE_INTEGER = click.IntRange(0, 2**63 - 1)


@click.command(cls=common.Command)
@site_options.site_argument
@site_options.state_option
@click.option("--id", type=SQLITE_INTEGER, help="Select only the alarm with this id.")
@click.option("--label", help="Select only the alarms with this label.")
@click.option("--zone", help="Select only this zone.")
@click.option(
    "--since",
    type=parse_time,
    metavar="TIME",
    help="The start of the time range, in ISO 8601 format. A time without an offset is UTC.",
)
@click.option(
    "--until",
    type=parse_time,
    metavar="TIME",
    help="The end of the time range, which is exclusive. The format is that of --since.",
)
@click.option(
    "--only",
    type=click.Choice(get_args(AlarmStatus)),
    help="Select alarms by status: 'current' means open or unacknowledged, 'past' means the "
    "opposite, and 'judged' means that the alarm has a verdict.",
)
@click.option(
    "--last",
    "limit",
    type=SQLITE_INTEGER,
    metavar="N",
    help="Select only the latest N of the matching alarms.",
)
@click.option(
    "--ack",
    "acknowledge_ids",
    type=SQLITE_INTEGER,
    multiple=True,
    metavar="ID",
    help="Acknowledge this alarm. The option can be repeated.",
)
@click.option(
    "--ack-all", "should_acknowledge_all", is_flag=True, help="Acknowledge all selected alarms."
)
@click.option(
    "--verdict",
    "verdicts",
    type=(SQLITE_INTEGER, click.Choice(["true", "nuisance", "none"])),
    multiple=True,
    metavar="ID true|nuisance|none",
    help="Set this alarm's verdict, or remove it with 'none'. The option can be repeated.",
)
@click.option(
    "--as",
    "true_labels",
    metavar="LABEL",
    multiple=True,
    help="The true label of every alarm that --verdict names.",
)
@click.option("--note", "notes", multiple=True, help="A note for every alarm that --verdict names.")
@click.option(
    "--csv", "csv_path", type=PATH, metavar="FILE", help="Write the selected alarms to a CSV file."
)
@click.option(
    "--export",
    "export_directory",
    type=PATH,
    metavar="DIR",
    help="Write the clips of alarms that have a verdict, and of labelled spans, as training data.",
)
@click.option(
    "--recordings",
    "recordings_directory",
    type=PATH,
    metavar="DIR",
    help="For --export: the recordings from which to extract labelled spans that have no clip.",
)
@site_options.operator_option
@click.option(
    "--watched",
    "should_list_coverage",
    is_flag=True,
    help="List each zone's armed and monitored time, by day.",
)
@click.option(
    "--changes",
    "should_list_changes",
    is_flag=True,
    help="List suppressions, reloads, model changes and commissionings.",
)
@click.option(
    "--annotations",
    "should_list_annotations",
    is_flag=True,
    help="List every acknowledgement, verdict and note of the selected alarms.",
)
@common.json_option
def alarms(
    site_file: Path | None,
    state: Path | None,
    acknowledge_ids: tuple[int, ...],
    should_acknowledge_all: bool,
    verdicts: tuple[tuple[int, str], ...],
    true_labels: tuple[str, ...],
    notes: tuple[str, ...],
    csv_path: Path | None,
    export_directory: Path | None,
    recordings_directory: Path | None,
    operator: str,
    should_list_coverage: bool,
    should_list_changes: bool,
    should_list_annotations: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """List, acknowledge, label and export the journal's alarms."""
    _validate_verdict_options(verdicts, true_labels, notes)
    for key in ("since", "until"):
        if filters[key] is not None:
            filters[key] = format_utc_time(filters[key])
    journal = JournalClient(site_options.resolve_state_directory(site_file, state))
    query = JournalQuery(**filters)

    if should_list_coverage:
        _print_coverage(journal.read_daily_monitored_time(query), as_json)
        return
    if should_list_changes:
        _print_changes(journal.read_changes(query), as_json)
        return
    if should_list_annotations:
        _print_annotations(journal, query, as_json)
        return

    annotator = Annotator(journal.state_directory, operator)
    changed_ids = list(acknowledge_ids)
    if changed_ids:
        annotator.acknowledge_alarms(changed_ids)
    if should_acknowledge_all:
        selected_ids = [alarm["id"] for alarm in journal.iter_alarms(query)]
        annotator.acknowledge_in_batches(selected_ids)
        changed_ids += selected_ids
    if verdicts:
        verdict_by_id = {
            alarm_id: None if verdict == "none" else verdict for alarm_id, verdict in verdicts
        }
        annotator.set_verdicts(
            verdict_by_id,
            label=true_labels[0] if true_labels else None,
            note=notes[0] if notes else UNSET,
        )
        changed_ids.extend(verdict_by_id)

    if csv_path:
        _write_csv(journal, query, csv_path)
    if export_directory:
        _export_clips(journal, query, recordings_directory, export_directory)
    if csv_path or export_directory:
        return

    # A command that changes alarms lists only those alarms.
    selected_alarms = journal.iter_alarms(query)
    if changed_ids:
        changed_id_set = set(changed_ids)
        selected_alarms = (alarm for alarm in selected_alarms if alarm["id"] in changed_id_set)
    _print_alarms(selected_alarms, as_json)


def _validate_verdict_options(
    verdicts: tuple[tuple[int, str], ...], true_labels: tuple[str, ...], notes: tuple[str, ...]
) -> None:
    """Raise a usage error unless `--verdict`, `--as` and `--note` are unambiguous.

    `--as` and `--note` are declared repeatable only so that a repetition is detected here. Click
    would otherwise use the last value, and ignore the others.
    """
    if (true_labels or notes) and not verdicts:
        raise click.UsageError("--as and --note need --verdict")
    if len(true_labels) > 1 or len(notes) > 1:
        raise click.UsageError(
            f"expected at most one --as and one --note, got {len(true_labels)} and {len(notes)}; "
            "they apply to every --verdict, so use a separate command for each value"
        )

    verdict_by_id = dict(verdicts)
    for alarm_id, verdict in verdicts:
        if verdict != verdict_by_id[alarm_id]:
            raise click.UsageError(
                f"--verdict gives alarm {alarm_id} both verdicts {verdict!r} and "
                f"{verdict_by_id[alarm_id]!r}; expected one"
            )


def _write_csv(journal: JournalClient, query: JournalQuery, path: Path) -> None:
    with open_atomic(path) as file:
        csv_fragments = stream_alarms_csv(journal, query)
        file.writelines(fragment.encode(errors="backslashreplace") for fragment in csv_fragments)
    click.echo(f"Wrote {path}", err=True)


def _export_clips(
    journal: JournalClient,
    query: JournalQuery,
    recordings_directory: Path | None,
    output_directory: Path,
) -> None:
    """Export the clips of the selected alarms, and of the spans labelled in the console."""
    # Release 0.3.0 could store a span with a blank label, which is of no use for training.
    span_records = [record for record in journal.read_labelled_spans() if record["label"]]
    all_spans = convert(span_records, list[LabelledSpan])
    spans = [span for span in all_spans if _is_span_selected(span, query)]
    streams = _read_streams(recordings_directory) if recordings_directory else []

    with tempfile.TemporaryDirectory() as temporary_directory:
        span_clips = iter_span_clips(
            spans, journal.state_directory, streams, Path(temporary_directory)
        )
        alarm_clips = iter_annotated_clips(journal.iter_alarms(query), journal.state_directory)
        written_count, missing_count = export_labelled_clips(
            [*alarm_clips, *span_clips], output_directory
        )

    message = f"Wrote {written_count:,} labelled clip(s) in {output_directory}"
    if missing_count:
        message += f"; {missing_count:,} more had no clip"
    click.echo(message, err=True)


def _is_span_selected(span: LabelledSpan, query: JournalQuery) -> bool:
    """Match the start time and label of `span`. A query by alarm id or zone selects no span."""
    # UTC timestamps sort as text, and "9999" sorts after all of them.
    is_in_range = (query.since or "") <= format_utc_time(span.since_s) < (query.until or "9999")
    has_label = query.label in (None, span.label)
    return is_in_range and has_label and query.id is None and query.zone is None


def _read_streams(recordings_directory: Path) -> list[list[RecordingPart]]:
    """Return the parts of each stream in the directory, whose files must have timestamps."""
    infos = [open_recording(path).info for path in resolve_recording_paths(recordings_directory)]
    if any(info.start_ns is None for info in infos):
        raise DasedgeError(
            f"--recordings {recordings_directory}: a file has no start time, which is required "
            "to locate the labelled spans"
        )
    # A stream excludes the files whose format differs from that of its first file.
    infos_by_format = defaultdict(list)
    for info in infos:
        infos_by_format[info.rate_hz, info.channel_count, info.spacing_m].append(info)
    return [parts for group in infos_by_format.values() for parts in group_into_streams(group)[0]]


def _print_changes(changes: list[Record], as_json: bool) -> None:
    for change in changes:
        click.echo(json.dumps(change) if as_json else f"{change['time']} {format_record(change)}")
    if not (changes or as_json):
        click.echo("No changes")


def _print_coverage(daily_records: list[Record], as_json: bool) -> None:
    if as_json:
        click.echo("".join(f"{json.dumps(record)}\n" for record in daily_records), nl=False)
    elif daily_records:
        rows = [_format_coverage_row(record) for record in daily_records]
        click.echo(format_table(COVERAGE_TABLE_HEADER, rows))
    else:
        click.echo("No monitored time has been saved yet")


def _format_coverage_row(record: Record) -> list[str]:
    return [
        record["day"],
        record["zone"] or "(in no zone)",
        f"{record['armed_s'] / 3600:.2f}",
        f"{record['watched_s'] / 3600:.2f}",
        f"{record['watched_s'] / record['armed_s']:.2%}",
    ]


def _print_alarms(alarm_records: Iterable[Record], as_json: bool) -> None:
    if as_json:
        for alarm in alarm_records:
            click.echo(json.dumps(alarm))
        return

    rows = map(_format_alarm_row, alarm_records)
    page = list(islice(rows, TABLE_PAGE_ROWS))
    click.echo(format_table(ALARM_TABLE_HEADER, page) if page else "No alarms")
    while page := list(islice(rows, TABLE_PAGE_ROWS)):
        _, _, body = format_table(ALARM_TABLE_HEADER, page).split("\n", maxsplit=2)
        click.echo(body)


def _print_annotations(journal: JournalClient, query: JournalQuery, as_json: bool) -> None:
    for alarm in journal.iter_alarms(query):
        for annotation in journal.read_annotations(alarm["id"]):
            record = {"type": "annotation", "ids": [alarm["id"]], **annotation}
            time_text = record["time"] or "(time unknown)"
            click.echo(json.dumps(record) if as_json else f"{time_text} {format_record(record)}")


def _format_alarm_row(alarm: Record) -> list[str]:
    state = "ended" if alarm["state"] == "end" else "open"
    if alarm["acknowledged"] and alarm["severity"] != "info":
        state += ", acknowledged"
    verdict = " ".join(text for text in (alarm["verdict"], alarm["true_label"]) if text)
    return [
        str(alarm["id"]),
        alarm["time"],
        alarm["label"],
        "permitted" if alarm.get("permit") else alarm["severity"],
        format_alarm_location(alarm),
        f"{alarm['score']:.3f}",
        state,
        verdict,
    ]
