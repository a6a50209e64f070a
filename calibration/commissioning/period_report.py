"""Builds the periodic report for a client: a period's alarms, responses, availability and faults.

Every time is shown in the site's time zone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from calibration.report.page import HtmlPage
from edge.core.clock import format_utc_time, parse_time
from edge.core.faults import get_fault_severity
from edge.core.records import SEVERITIES, Record
from edge.outputs.terminal import format_alarm_location
from edge.site.local_time import get_time_zone
from edge.site.settings import Site
from edge.storage.journal_client import JournalClient, JournalQuery

NO_ZONE_TEXT = "(in no zone)"
MAX_LISTED_ROWS = 1000
COUNT_COLUMNS = ("true", "nuisance", "no verdict", "info")


@dataclass
class _AlarmTotals:
    """What the report retains of the period's alarms, which it reads one at a time."""

    counts: defaultdict[tuple[str, str], Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    """The number of alarms in each of `COUNT_COLUMNS`, by zone and label."""
    response_times_s: defaultdict[str, list[float]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """The times to the first acknowledgement, by severity. NaN means that there was none."""
    activity_times_s: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The Unix times of the first and the last activity under each permit, by id."""
    true_alarms: list[Record] = field(default_factory=list)


class PeriodReport:
    """The report on `site` from its `journal`, for the Unix times `since_s` to `until_s`."""

    def __init__(self, site: Site, journal: JournalClient, since_s: float, until_s: float) -> None:
        self._site = site
        self._journal = journal
        self._since_s = since_s
        self._until_s = until_s
        self._page = HtmlPage(f"Monitoring report: {site.name}")

    def render_html(self) -> str:
        """Read the journal, and return the report as a self-contained HTML document."""
        since_text = self._format_time(self._since_s)
        self._page.add_paragraph(
            f"The period is {since_text} to {self._format_time(self._until_s)}. "
            f"Times are in the time zone {self._site.time_zone or 'UTC'}."
        )
        totals = self._read_alarms()
        self._add_alarms(totals)
        self._add_response_times(totals)
        self._add_availability()
        self._add_faults()
        self._add_suppressions(totals)
        return self._page.render_html()

    def _format_time(self, unix_s: float) -> str:
        return f"{datetime.fromtimestamp(unix_s, get_time_zone(self._site)):%Y-%m-%d %H:%M:%S}"

    def _add_section(
        self, heading: str, explanation: str, header: Sequence[str], rows: Iterable[Sequence[str]]
    ) -> None:
        all_rows = list(rows)
        self._page.add_heading(heading)
        self._page.add_paragraph(explanation if all_rows else "None in this period.")
        if all_rows:
            self._page.add_table(header, all_rows[:MAX_LISTED_ROWS])
        if len(all_rows) > MAX_LISTED_ROWS:
            self._page.add_warning(f"{len(all_rows) - MAX_LISTED_ROWS:,} more rows are not listed.")

    def _read_alarms(self) -> _AlarmTotals:
        since, until = format_utc_time(self._since_s), format_utc_time(self._until_s)
        # An alarm's time is by the sender's clock, which may be ahead of the board's.
        acknowledgements = self._journal.read_first_acknowledgements(
            format_utc_time(self._since_s - 86_400)
        )
        totals = _AlarmTotals()
        for alarm in self._journal.iter_alarms(JournalQuery(since=since, until=until)):
            column = alarm["verdict"] or ("info" if alarm["severity"] == "info" else "no verdict")
            totals.counts[alarm["zone"] or NO_ZONE_TEXT, alarm["label"]][column] += 1
            if alarm["verdict"] == "true":
                totals.true_alarms.append(alarm)
            if alarm["severity"] != "info":
                acknowledged = acknowledgements.get(alarm["id"])
                acknowledged_s = parse_time(acknowledged) if acknowledged else np.nan
                notified_s = parse_time(
                    alarm.get("first_notified") or alarm.get("raised") or alarm["time"]
                )
                totals.response_times_s[alarm["severity"]].append(acknowledged_s - notified_s)
            if permit_id := alarm.get("permit"):
                start_s = parse_time(alarm["time"])
                end_s = start_s + alarm["end_s"] - alarm["start_s"]
                first_s, last_s = totals.activity_times_s.get(permit_id, (start_s, end_s))
                totals.activity_times_s[permit_id] = (min(first_s, start_s), max(last_s, end_s))
        return totals

    def _add_alarms(self, totals: _AlarmTotals) -> None:
        groups = sorted(totals.counts.items())
        if groups:
            groups.insert(0, (("All zones", "all labels"), sum(totals.counts.values(), Counter())))
        self._add_section(
            "Alarms",
            "Each alarm is counted once, in the zone of its last position and by its latest "
            "verdict. Information only means that a rule or a permit made it notify nobody.",
            ("Zone", "Label", "Alarms", "True", "Nuisance", "No verdict", "Information only"),
            (
                [*key, f"{counts.total():,}", *(f"{counts[name]:,}" for name in COUNT_COLUMNS)]
                for key, counts in groups
            ),
        )
        self._add_section(
            "True alarms",
            "An operator confirmed each of these alarms.",
            ("Alarm", "Time", "Label", "Location", "Operator", "Note"),
            (
                [
                    f"#{alarm['id']}",
                    self._format_time(parse_time(alarm["time"])),
                    alarm["true_label"] or alarm["label"],
                    format_alarm_location(alarm),
                    alarm["judged_by"] or "",
                    alarm["note"] or "",
                ]
                for alarm in totals.true_alarms
            ),
        )

    def _add_response_times(self, totals: _AlarmTotals) -> None:
        rows = []
        for severity in reversed(SEVERITIES):
            if times_s := totals.response_times_s.get(severity):
                known_times_s = [max(0, time_s) for time_s in times_s if not np.isnan(time_s)]
                cells = [""] * 3
                if known_times_s:
                    cells = list(map(_format_duration, np.percentile(known_times_s, (50, 90, 100))))
                rows.append(
                    [
                        severity,
                        f"{len(times_s):,}",
                        f"{len(times_s) - len(known_times_s):,}",
                        *cells,
                    ]
                )
        self._add_section(
            "Response times",
            "A response time runs from an alarm's first notification to its first acknowledgement.",
            ("Severity", "Alarms", "Not acknowledged", "Median", "90th percentile", "Longest"),
            rows,
        )

    def _add_availability(self) -> None:
        period_s = self._until_s - self._since_s
        times_by_zone = self._journal.read_availability_s(self._since_s, self._until_s)
        rows = []
        for zone in dict.fromkeys(
            [*(zone.name for zone in self._site.zones), *times_by_zone] or [""]
        ):
            armed_s, monitored_s = times_by_zone.get(zone, (0, 0))
            rows.append(
                [
                    zone or (NO_ZONE_TEXT if self._site.zones else "Whole site"),
                    _format_duration(armed_s),
                    _format_duration(monitored_s),
                    f"{monitored_s / armed_s:.2%}" if armed_s else "",
                    f"{monitored_s / period_s:.2%}",
                ]
            )
        self._add_section(
            "Availability",
            "A zone counts as monitored while every one of its armed channels is analysed. It is "
            "not armed outside its schedule, while it is suppressed, or while the system is not "
            "running.",
            ("Zone", "Armed", "Monitored", "Of the armed time", "Of the period"),
            rows,
        )

    def _add_faults(self) -> None:
        spans = self._journal.read_fault_spans(self._since_s, self._until_s)
        self._add_section(
            "Faults",
            "An attack could have been missed during a critical fault.",
            ("Start", "Duration", "Fault", "Severity", "Message"),
            (
                [
                    self._format_time(span.since_s),
                    _format_duration(span.until_s - span.since_s),
                    span.kind,
                    get_fault_severity(span.kind),
                    span.message,
                ]
                for span in sorted(spans, key=lambda span: span.since_s)
            ),
        )

    def _add_suppressions(self, totals: _AlarmTotals) -> None:
        rows = []
        for record, since_s, until_s in _list_suppression_spans(
            self._journal.read_changes(JournalQuery())
        ):
            if max(since_s, self._since_s) >= min(until_s, self._until_s):
                continue
            activity_s = totals.activity_times_s.get(record.get("permit", ""), ())
            rows.append(
                [
                    record["zone"] or f"{record['from_m']:,.0f} to {record['to_m']:,.0f} m",
                    ", ".join(record.get("labels") or ["all"]),
                    self._format_time(since_s),
                    self._format_time(until_s),
                    record["reason"],
                    record.get("operator") or record["source"],
                    " to ".join(map(self._format_time, activity_s)),
                ]
            )
        self._add_section(
            "Permits and suppressions",
            "Activity is recorded under a permit, but not while a whole zone is suppressed.",
            ("Where", "Labels", "From", "Until", "Reason", "By", "Recorded activity"),
            rows,
        )


def _list_suppression_spans(changes: list[Record]) -> list[tuple[Record, float, float]]:
    """Return each `start` record with the Unix times for which it applied, until it was lifted."""
    spans: list[tuple[Record, float, float]] = []
    indices_by_key: dict[object, int] = {}
    for change in changes:
        if change["type"] != "suppression" or change["state"] == "ended":
            continue
        key = change.get("permit") or (change["zone"], change["source"])
        time_s = parse_time(change["time"])
        # The site file can suppress one zone several times, but an operator replaces a suppression.
        if key in indices_by_key and (
            change["state"] == "lifted" or change["source"] == "operator"
        ):
            record, since_s, until_s = spans[indices_by_key[key]]
            spans[indices_by_key.pop(key)] = (record, since_s, min(until_s, time_s))
        if change["state"] == "start":
            indices_by_key[key] = len(spans)
            since_s = max(time_s, parse_time(change.get("from") or change["time"]))
            spans.append((change, since_s, parse_time(change["until"])))
    return spans


def _format_duration(duration_s: float) -> str:
    if duration_s < 120:
        return f"{duration_s:.0f} s"
    return f"{duration_s / 60:.0f} min" if duration_s < 7200 else f"{duration_s / 3600:,.1f} h"
