"""Builds the table rows of a comparison, which the terminal and the export report both show."""

from collections.abc import Sequence

from calibration.comparison.detection_counts import DetectionCounts
from calibration.comparison.trials import LEVELS_DB, SkippedThreat, Trial
from edge.core.records import Record
from edge.site.channel_map import ChannelMap

SKIPPED_HEADER = ("Label", "Position", "Reason")
ZONE_HEADER = (
    "Zone",
    "Threats detected",
    "Nuisance alarms",
    "True clips with an alarm",
    "Nuisance clips with an alarm",
)

Table = tuple[Sequence[str], list[list[str]]]
"""A header and its rows."""


def group_by_label(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    """Return the trials of each label, with the labels in alphabetical order."""
    labels = sorted({trial.label for trial in trials})
    return {label: [trial for trial in trials if trial.label == label] for label in labels}


def build_level_row(row_name: str, trials: Sequence[Trial]) -> list[str]:
    """Return `row_name`, followed by the detection rates of `trials` at each of `LEVELS_DB`."""
    row = [row_name]
    for level_db in LEVELS_DB:
        level_trials = [trial for trial in trials if trial.level_db == level_db]
        row.append(str(DetectionCounts.from_trials(level_trials)))
    return row


def build_zone_row(record: Record) -> list[str]:
    """Return the cells of a zone's `record`, with the columns of `ZONE_HEADER`."""
    return [
        record["zone"],
        str(record["found"]),
        _format_count_pair(record["nuisance_alarms"]),
        _format_count_pair(record["true_alarming"], total=record["true_clips"]),
        _format_count_pair(record["nuisance_alarming"], total=record["nuisance_clips"]),
    ]


def _format_count_pair(counts: Sequence[int], total: int | None = None) -> str:
    """Format an old and a new count, as in "3 -> 1 of 4", or return "" if nothing was counted."""
    if not counts or total == 0:
        return ""
    change = f"{counts[0]:,} -> {counts[1]:,}"
    return f"{change} of {total:,}" if total else change


def build_skipped_rows(
    threats: Sequence[SkippedThreat], channel_map: ChannelMap
) -> list[list[str]]:
    """Return a row for each of `threats` in channel order, with the columns of `SKIPPED_HEADER`."""
    return [
        [threat.label, channel_map.format_channel(threat.channel), threat.reason]
        for threat in sorted(threats)
    ]
