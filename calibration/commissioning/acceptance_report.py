"""Formats the result of an acceptance test as a JSON record, terminal tables and an HTML page.

The page is the document that is handed over with the site, so it also states the scoring rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from calibration.commissioning.acceptance import GRACE_S, AcceptanceResult, Criteria, TrialResult
from calibration.report.page import HtmlPage
from calibration.scoring.nuisance import count_nuisance_alarms
from edge.core.clock import format_utc_time
from edge.core.records import Record
from edge.core.text import format_number, format_table
from edge.outputs.terminal import format_alarm_location

ZONE_HEADER = ("Zone", "Trials", "Detected", "Monitored (h)", "Nuisance alarms")
FAULT_KEYS = ("time", "kind", "state", "message")


@dataclass(frozen=True)
class AcceptanceReport:
    """An acceptance result with its pass criteria. `str()` formats it for the terminal."""

    result: AcceptanceResult
    criteria: Criteria
    model_ids: Sequence[str]
    """The models that were running during the test period."""

    @property
    def has_passed(self) -> bool | None:
        """Whether every criterion is met, or None if no criterion was given."""
        if self.criteria == Criteria():
            return None
        return not self.result.list_failures(self.criteria)

    def to_record(self) -> Record:
        """Return the record that `--json` prints. Values that were not measured are NaN or None."""
        zone_records = [
            {"zone": zone or None, **self._build_zone_record(zone)}
            for zone in self._list_zone_names()
        ]
        return {
            "type": "acceptance",
            **self._build_zone_record(None),
            "unit": self.result.exposure.unit,
            "position_error_m": self.result.compute_position_error_percentiles_m(),
            "delay_s": self.result.compute_delay_percentiles_s(),
            "model_ids": self.model_ids,
            "passed": self.has_passed,
            "failures": self.result.list_failures(self.criteria),
            "zones": zone_records,
        }

    def render_html(self, site_name: str, faults: Sequence[Record], is_simulated: bool) -> str:
        """Return the report as a self-contained HTML document.

        Args:
            site_name: The name to show in the title.
            faults: The journal's fault records. Only those in the test period are shown.
            is_simulated: Whether to warn that a model was trained only on simulated data.
        """
        result = self.result
        since_text, until_text = map(format_utc_time, result.period_s)

        page = HtmlPage(f"Acceptance test: {site_name}")
        if is_simulated:
            page.add_warning("A model at this site was trained on simulated data only.")
        page.add_table(header=(), rows=self._build_summary_rows())
        page.add_paragraph(
            f"The test period is {since_text} to {until_text}. A trial counts as detected if an "
            f"alarm with its label is within {result.match_radius_m:g} m, and is raised no later "
            f"than {GRACE_S:g} s after the trial ends. The ranges in brackets are 95% Wilson "
            "intervals. An alarm that coincides with no trial counts as a nuisance, once for each "
            "30 s of its duration (rounded up), unless an operator gave it the verdict true. Rates "
            "count only the time that was both armed and monitored."
        )

        if self._list_zone_names():
            page.add_heading("By zone")
            page.add_table(ZONE_HEADER, self._build_zone_rows())

        page.add_heading("Trials")
        trial_rows = map(_build_trial_row, result.trial_results)
        page.add_table(("Time", "Label", "Location", "Alarm", "Delay"), trial_rows)

        page.add_heading("Nuisance alarms")
        alarm_rows = map(_build_alarm_row, result.nuisance_alarms)
        page.add_paragraph(
            f"The table lists {len(result.nuisance_alarms):,} alarm(s), which count as "
            f"{result.compute_nuisance_rate().alarm_count:,} in the nuisance rate. An alarm counts "
            "once for each started 30 s, so that one long alarm does not pass as a single nuisance."
        )
        page.add_table(("Alarm", "Time", "Label", "Location", "Duration", "Counts as"), alarm_rows)

        page.add_heading("Faults in the period")
        period_faults = (fault for fault in faults if since_text <= fault["time"] <= until_text)
        fault_rows = ([fault[key] for key in FAULT_KEYS] for fault in period_faults)
        page.add_table([key.capitalize() for key in FAULT_KEYS], fault_rows)
        return page.render_html()

    def __str__(self) -> str:
        tables = [format_table(("Metric", "Value"), self._build_summary_rows())]
        if self._list_zone_names():
            tables.append(format_table(ZONE_HEADER, self._build_zone_rows()))
        return "\n\n".join(tables)

    def _list_zone_names(self) -> list[str]:
        """Return the zones to report separately, which is none if no channel is in a zone."""
        zone_names = [name for name in self.result.exposure.zone_extents if name]
        # The channels outside every zone have an empty name, and are listed only if that is useful.
        has_results = self._count_trials("") or self.result.compute_nuisance_rate("").alarm_count
        if zone_names and has_results and "" in self.result.exposure.zone_extents:
            zone_names.append("")
        return zone_names

    def _count_trials(self, zone: str | None) -> int:
        return sum(zone in (None, trial_result.zone) for trial_result in self.result.trial_results)

    def _build_zone_record(self, zone: str | None) -> Record:
        """Return the figures of `zone`, or of the whole site if it is None."""
        probability = self.result.compute_detection_probability(zone=zone)
        nuisance_rate = self.result.compute_nuisance_rate(zone)
        return {
            "trials": self._count_trials(zone),
            "detection_probability": probability.value,
            "interval": (probability.low, probability.high),
            "nuisance_alarms": nuisance_rate.alarm_count,
            "per_day": nuisance_rate.per_day,
            "upper_per_day": nuisance_rate.upper_per_day,
            "watched_s": self.result.compute_monitored_s(zone),
        }

    def _build_zone_rows(self) -> list[list[str]]:
        rows = []
        for zone in self._list_zone_names():
            trial_count = self._count_trials(zone)
            probability = self.result.compute_detection_probability(zone=zone)
            rows.append(
                [
                    zone or "(in no zone)",
                    str(trial_count),
                    str(probability) if trial_count else "",
                    format_number(self.result.compute_monitored_s(zone) / 3600),
                    str(self.result.compute_nuisance_rate(zone)),
                ]
            )
        return rows

    def _build_summary_rows(self) -> list[tuple[str, str]]:
        """Return the name and the formatted value of each figure of the whole site."""
        result = self.result
        rows = [("Model", ", ".join(self.model_ids))]

        probability = result.compute_detection_probability()
        trial_count = len(result.trial_results)
        rows.append((f"Detection probability, {trial_count} trial(s)", str(probability)))
        labels = sorted({trial_result.trial.label for trial_result in result.trial_results})
        if len(labels) > 1:
            for label in labels:
                label_probability = result.compute_detection_probability(label)
                rows.append((f"Detection probability, {label}", str(label_probability)))

        since_s, until_s = result.period_s
        period_hours = format_number((until_s - since_s) / 3600)
        monitored_hours = format_number(result.compute_monitored_s() / 3600)
        error_percentiles_m = result.compute_position_error_percentiles_m()
        rows += [
            ("Armed and monitored", f"{monitored_hours} h of {period_hours} h"),
            ("Nuisance alarms", str(result.compute_nuisance_rate())),
            ("Position error (m)", _format_percentiles(error_percentiles_m)),
            ("Delay (s)", _format_percentiles(result.compute_delay_percentiles_s())),
        ]

        rows.append(("Pass criteria", self._describe_criteria()))
        if self.has_passed is not None:
            failures = "; ".join(result.list_failures(self.criteria))
            rows.append(("Result", f"FAILED: {failures}" if failures else "PASSED"))
        return rows

    def _describe_criteria(self) -> str:
        templates = (
            "at least {:g}% of the trials are detected",
            f"the upper bound of the nuisance rate is at most {{:g}} "
            f"per {self.result.exposure.unit} per day",
            "the 90th percentile of the position error is at most {:g} m",
            "the 90th percentile of the delay is at most {:g} s",
        )
        pairs = zip(templates, self.criteria, strict=True)
        texts = [template.format(value) for template, value in pairs if value is not None]
        return "; ".join(texts) or "none were given, so the test neither passes nor fails"


def _format_percentiles(percentiles: list[float] | None) -> str:
    if not percentiles:
        return "not measured"
    median, p90, maximum = percentiles
    return f"median {median:g}, p90 {p90:g}, maximum {maximum:g}"


def _build_trial_row(trial_result: TrialResult) -> tuple[str, ...]:
    trial, _, alarm, delay_s = trial_result
    return (
        format_utc_time(trial.start_s),
        trial.label,
        trial.format_location(),
        f"#{alarm['id']} at {format_alarm_location(alarm)}" if alarm else "MISSED",
        "" if delay_s is None else f"{delay_s:.1f} s",
    )


def _build_alarm_row(alarm: Record) -> tuple[str, ...]:
    duration_s = alarm["end_s"] - alarm["start_s"]
    return (
        f"#{alarm['id']}",
        alarm["time"],
        alarm["label"],
        format_alarm_location(alarm),
        f"{duration_s:.0f} s",
        str(count_nuisance_alarms([duration_s])),
    )
