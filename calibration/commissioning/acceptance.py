"""Scores an acceptance test by matching staged intrusions (trials) with the journal's alarms.

The result gives the figures on which a site is accepted: the detection probability, the nuisance
rate, the position error and the alarm delay.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibration.data.tables import parse_number, read_table
from calibration.scoring.nuisance import DAY_S, NuisanceRate, count_nuisance_alarms
from calibration.scoring.proportion import Proportion
from edge.core.clock import parse_time
from edge.core.errors import DataError
from edge.core.records import Record
from edge.core.table_cells import TableLocale
from edge.core.text import format_number
from edge.service.monitored_time import NO_ZONE_NAME
from edge.site.channel_map import ChannelMap

REQUIRED_COLUMNS = ("time", "label")
NUMERIC_COLUMNS = ("position_m", "channel", "duration_s")
DEFAULT_DURATION_S = 30.0
MAX_DURATION_S = 3600.0
# An alarm matches a trial if it is raised at most this long after the trial ends.
GRACE_S = 15.0
# The clock that timed the trials may differ from the daemon's clock by this much.
CLOCK_TOLERANCE_S = 2.0


class Trial(NamedTuple):
    """One staged intrusion. It is located by `position_m` or, if that is None, by `channel`."""

    start_s: float
    """The Unix time at which the intrusion started."""
    duration_s: float
    label: str
    position_m: float | None
    channel: int | None

    def compute_position_error_m(self, alarm: Record) -> float | None:
        """Return the distance to `alarm`, or None if their locations cannot match.

        A trial without a position matches only an alarm on the same channel, with an error of 0.
        """
        if self.position_m is None:
            return 0.0 if alarm["channel"] == self.channel else None
        if alarm["position_m"] is None:
            return None
        return abs(alarm["position_m"] - self.position_m)

    def is_near_line(self, radius_m: float, channel_map: ChannelMap) -> bool:
        """Return whether a channel is within `radius_m` of the position, or `channel` exists."""
        if self.position_m is None:
            return self.channel in range(len(channel_map.positions_m))
        return bool((np.abs(channel_map.positions_m - self.position_m) <= radius_m).any())

    def find_zone_name(self, channel_map: ChannelMap) -> str:
        """Return the zone of the channel nearest to the trial, or `NO_ZONE_NAME` if it has none."""
        channel = self.channel or 0
        if self.position_m is not None:
            distances_m = np.abs(channel_map.positions_m - self.position_m)
            channel = int(np.nan_to_num(distances_m, nan=np.inf).argmin())

        if not 0 <= channel < len(channel_map.positions_m):
            return NO_ZONE_NAME
        zone = channel_map.get_zone(channel)
        return zone.name if zone else NO_ZONE_NAME

    def format_location(self) -> str:
        """Format the position or the channel, as in "1,200 m" or "channel 3"."""
        if self.position_m is None:
            return f"channel {self.channel}"
        return f"{self.position_m:,.0f} m"


class TrialResult(NamedTuple):
    """The outcome of one trial."""

    trial: Trial
    zone: str
    alarm: Record | None
    """The alarm that detected the trial, or None if the trial was missed."""
    delay_s: float | None
    """The time from the start of the trial until the alarm was raised.

    It is None if the trial was missed, or if the alarm was already open when the trial started.
    """


class Criteria(NamedTuple):
    """The pass criteria. Each one that is not None must be met."""

    min_detection_percent: float | None = None
    """The minimum detection probability."""
    max_alarms_per_day: float | None = None
    """The maximum for the upper bound of the nuisance rate, per km or per sensor."""
    max_error_m: float | None = None
    """The maximum for the 90th percentile of the position error."""
    max_delay_s: float | None = None
    """The maximum for the 90th percentile of the delay."""


def read_trials(
    path: Path, time_zone: tzinfo, labels: Collection[str], locale: TableLocale
) -> list[Trial]:
    """Read a CSV table of trials, and return them in order of start time.

    Args:
        path: The table, which has one trial in each row.
        time_zone: The time zone of the times that have no UTC offset.
        labels: The labels that a trial may have, in lower case.
        locale: How the table writes dates and numbers.

    Raises:
        DataError: A row is invalid, or the table has no rows.
    """
    trials = []
    supported_columns = (*REQUIRED_COLUMNS, *NUMERIC_COLUMNS, "date")
    for line_number, row in read_table(path, REQUIRED_COLUMNS, supported_columns, locale):
        try:
            trials.append(_parse_trial(row, time_zone, labels))
        except ValueError as error:
            raise DataError(f"{path}, line {line_number}: {error}") from error
    if not trials:
        raise DataError(f"{path}: lists no trials; expected at least one row below the header")
    return sorted(trials, key=lambda trial: trial.start_s)


def _parse_trial(row: dict[str, str], time_zone: tzinfo, labels: Collection[str]) -> Trial:
    numbers = {column: parse_number(row, column) for column in NUMERIC_COLUMNS if row.get(column)}
    if not row["label"] or not numbers.keys() & {"position_m", "channel"}:
        raise ValueError("a value is missing; expected a label, and either position_m or channel")

    label = row["label"].casefold()
    if label not in labels:
        raise ValueError(f"unknown label {label!r}; expected one of {', '.join(sorted(labels))}")

    duration_s = numbers.get("duration_s", DEFAULT_DURATION_S)
    if not 0 < duration_s <= MAX_DURATION_S:
        raise ValueError(
            f"duration_s is {duration_s:g}, but must be above 0 and at most {MAX_DURATION_S:,.0f}"
        )

    return Trial(
        start_s=parse_time(row["time"], time_zone),
        duration_s=duration_s,
        label=label,
        position_m=numbers.get("position_m"),
        channel=int(numbers["channel"]) if "channel" in numbers else None,
    )


class Exposure(NamedTuple):
    """The size of each zone and its monitored time, which are the nuisance rate's denominator."""

    unit: str
    """The unit of `zone_extents`, which is "km" or "sensor"."""
    zone_extents: Mapping[str, float]
    """The size of each zone, by zone name."""
    monitored_s: Mapping[str, float]
    """The time for which each zone was both armed and monitored, by zone name."""

    def compute_exposure_days(self, zone: str | None) -> float:
        """Return the km-days or sensor-days of `zone`, or of the whole site if it is None."""
        extent_seconds = sum(
            extent * self.monitored_s.get(zone_name, 0)
            for zone_name, extent in self.zone_extents.items()
            if zone in (None, zone_name)
        )
        return extent_seconds / DAY_S


@dataclass(frozen=True)
class AcceptanceResult:
    """The results of all trials, and the nuisance alarms of the test period.

    In every method, a `zone` of None selects the whole site.
    """

    trial_results: list[TrialResult]
    nuisance_alarms: list[Record]
    exposure: Exposure
    period_s: tuple[float, float]
    """The start and end of the test period, in Unix time."""
    match_radius_m: float
    """The maximum distance between a trial and an alarm that matches it."""

    def compute_detection_probability(
        self, label: str | None = None, zone: str | None = None
    ) -> Proportion:
        """Return the detected fraction of the trials of `label` (None for all) in `zone`."""
        selected_results = [
            result
            for result in self.trial_results
            if label in (None, result.trial.label) and zone in (None, result.zone)
        ]
        detected_count = sum(result.alarm is not None for result in selected_results)
        return Proportion.from_counts(detected_count, len(selected_results))

    def compute_nuisance_rate(self, zone: str | None = None) -> NuisanceRate:
        """Return the nuisance rate of `zone`, over the time that it was armed and monitored."""
        alarm_count = count_nuisance_alarms(
            alarm["end_s"] - alarm["start_s"]
            for alarm in self.nuisance_alarms
            if zone in (None, alarm["zone"] or NO_ZONE_NAME)
        )
        exposure_days = self.exposure.compute_exposure_days(zone)
        return NuisanceRate(alarm_count, exposure_days, self.exposure.unit)

    def compute_monitored_s(self, zone: str | None = None) -> float:
        """Return the armed and monitored time of `zone`, averaged over its length or sensors."""
        zone_extents = self.exposure.zone_extents
        extent = sum(zone_extents.values()) if zone is None else zone_extents[zone]
        return self.exposure.compute_exposure_days(zone) * DAY_S / extent

    def compute_position_error_percentiles_m(self) -> list[float] | None:
        """Return the median, 90th percentile and maximum of the position error.

        The result is None unless a trial that has a position was detected.
        """
        errors_m = [
            result.trial.compute_position_error_m(result.alarm)
            for result in self.trial_results
            if result.trial.position_m is not None and result.alarm
        ]
        return _compute_percentiles(errors_m)

    def compute_delay_percentiles_s(self) -> list[float] | None:
        """Return the median, 90th percentile and maximum of the delay, or None if there is none."""
        delays_s = [result.delay_s for result in self.trial_results if result.delay_s is not None]
        return _compute_percentiles(delays_s)

    def list_failures(self, criteria: Criteria) -> list[str]:
        """Describe each of `criteria` that is not met. An unmeasured value fails its criterion."""
        failures = []

        detection_percent = 100 * self.compute_detection_probability().value
        min_percent = criteria.min_detection_percent
        if min_percent is not None and detection_percent < min_percent:
            failures.append(
                f"the detection probability is {format_number(detection_percent)}%, but "
                f"--min-detection is {format_number(min_percent)}%"
            )

        upper_limits = (
            (
                "the upper bound of the nuisance rate",
                self.compute_nuisance_rate().upper_per_day,
                "--max-per-day",
                criteria.max_alarms_per_day,
            ),
            (
                "the 90th percentile of the position error",
                _get_p90(self.compute_position_error_percentiles_m()),
                "--max-error",
                criteria.max_error_m,
            ),
            (
                "the 90th percentile of the delay",
                _get_p90(self.compute_delay_percentiles_s()),
                "--max-delay",
                criteria.max_delay_s,
            ),
        )
        for description, value, option, limit in upper_limits:
            # The comparison is negated, so that a value of NaN also fails.
            if limit is not None and not value <= limit:
                value_text = format_number(value) if np.isfinite(value) else "unknown"
                failures.append(
                    f"{description} is {value_text}, but {option} is {format_number(limit)}"
                )
        return failures


def _compute_percentiles(values: list[Any]) -> list[float] | None:
    if not values:
        return None
    return np.percentile(values, (50, 90, 100)).round(1).tolist()


def _get_p90(percentiles: list[float] | None) -> float:
    """Return the 90th percentile of a `_compute_percentiles` result, or infinity if it is None."""
    return percentiles[1] if percentiles else np.inf


class _TimedAlarm(NamedTuple):
    """A journal alarm, with its times as Unix times."""

    record: Record
    end_s: float
    raised_s: float


def evaluate_trials(
    trials: Sequence[Trial],
    alarms: Sequence[Record],
    period_s: tuple[float, float],
    channel_map: ChannelMap,
    exposure: Exposure,
    match_radius_m: float,
) -> AcceptanceResult:
    """Match each trial with an alarm, and identify the nuisance alarms.

    A trial is detected by an alarm that coincides with it and has its label. An alarm is a nuisance
    if it coincides with no trial of any label, unless an operator gave it the verdict true.

    Args:
        trials: The staged intrusions.
        alarms: The journal's alarm records.
        period_s: The Unix times between which a raised alarm can count as a nuisance.
        channel_map: The site's channel map, which gives the zone of each trial.
        exposure: The size of each zone, and its monitored time within `period_s`.
        match_radius_m: The maximum distance between a trial and an alarm that coincides with it.
    """
    timed_alarms = [_parse_alarm_times(alarm) for alarm in alarms]

    trial_results = []
    coincident_alarm_ids = set()
    for trial in trials:
        coincident_alarms = [
            alarm for alarm in timed_alarms if _is_coincident(trial, alarm, match_radius_m)
        ]
        coincident_alarm_ids |= {alarm.record["id"] for alarm in coincident_alarms}
        trial_results.append(_build_trial_result(trial, coincident_alarms, channel_map))

    since_s, until_s = period_s
    nuisance_alarms = [
        alarm.record
        for alarm in timed_alarms
        if since_s <= alarm.raised_s <= until_s
        and alarm.record["id"] not in coincident_alarm_ids
        and alarm.record["verdict"] != "true"
    ]
    return AcceptanceResult(
        trial_results=trial_results,
        nuisance_alarms=nuisance_alarms,
        exposure=exposure,
        period_s=period_s,
        match_radius_m=match_radius_m,
    )


def _parse_alarm_times(alarm: Record) -> _TimedAlarm:
    # The record's `start_s` and `end_s` are stream times, and `time` is the timestamp of `start_s`.
    end_s = parse_time(alarm["time"]) + alarm["end_s"] - alarm["start_s"]
    return _TimedAlarm(alarm, end_s, raised_s=parse_time(alarm["raised"]))


def _is_coincident(trial: Trial, alarm: _TimedAlarm, match_radius_m: float) -> bool:
    """Return whether `alarm` matches `trial` in time and in location, regardless of its label."""
    overlaps_in_time = (
        alarm.raised_s <= trial.start_s + trial.duration_s + GRACE_S
        and alarm.end_s >= trial.start_s - CLOCK_TOLERANCE_S
    )
    if not overlaps_in_time:
        return False
    error_m = trial.compute_position_error_m(alarm.record)
    return error_m is not None and error_m <= match_radius_m


def _build_trial_result(
    trial: Trial, coincident_alarms: Sequence[_TimedAlarm], channel_map: ChannelMap
) -> TrialResult:
    """Select the alarm with the trial's label that was raised closest to the trial's start."""
    zone_name = trial.find_zone_name(channel_map)
    candidates = [alarm for alarm in coincident_alarms if alarm.record["label"] == trial.label]
    if not candidates:
        return TrialResult(trial, zone_name, alarm=None, delay_s=None)

    closest_alarm = min(candidates, key=lambda alarm: abs(alarm.raised_s - trial.start_s))
    offset_s = closest_alarm.raised_s - trial.start_s
    delay_s = max(0, offset_s) if offset_s > -CLOCK_TOLERANCE_S else None
    return TrialResult(trial, zone_name, closest_alarm.record, delay_s)
