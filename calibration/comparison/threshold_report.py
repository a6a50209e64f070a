"""Builds and formats the records that `edge-calibrate thresholds` prints.

A `threshold` record gives a label's nuisance rate, and a `raise` record gives one threshold
increase with its loss of sensitivity. The terminal output is formatted from the same records as
`--json`, so that the two agree.
"""

import math
from collections.abc import Sequence

from calibration.comparison.trials import TrialEnvironment, compute_sensitivity_loss_db
from calibration.scoring.channel_thresholds import ThresholdIncrease
from calibration.scoring.survey import Survey
from edge import Model
from edge.core.records import Record
from edge.core.text import escape_unprintable, format_number
from edge.model.manifest import Manifest, as_logit
from edge.site.channel_map import ChannelMap


def build_threshold_records(
    survey: Survey, new_manifest: Manifest, max_alarms_per_day: float
) -> list[Record]:
    """Return a `threshold` record for each label, with its nuisance alarms before and after.

    Args:
        survey: The hits of the old model in threat-free time.
        new_manifest: The manifest that has the raised thresholds.
        max_alarms_per_day: The target for the nuisance rate's upper bound, per km or per sensor.
    """
    records = []
    for label, old_threshold in survey.model.manifest.thresholds.items():
        old_rate = survey.compute_nuisance_rate(label)
        new_rate = survey.compute_nuisance_rate(label, new_manifest)
        line_threshold = new_manifest.thresholds[label]
        channel_thresholds = [
            override.threshold
            for override in new_manifest.channel_thresholds
            if override.label == label
        ]
        records.append(
            {
                "type": "threshold",
                "label": label,
                "was": old_threshold,
                "threshold": max([line_threshold, *channel_thresholds]),
                "elsewhere": line_threshold,
                "alarms_before": old_rate.alarm_count,
                "alarms": new_rate.alarm_count,
                "unit": new_rate.unit,
                "per_day": new_rate.per_day,
                "upper_per_day": new_rate.upper_per_day,
                "rate_shown": new_rate.upper_per_day <= max_alarms_per_day,
                "recording_needed_h": survey.compute_required_duration_s(max_alarms_per_day) / 3600,
                "duration_s": survey.duration_s,
                "size": survey.monitored_extent,
            }
        )
    return records


def build_increase_records(
    model: Model, increases: Sequence[ThresholdIncrease], environment: TrialEnvironment
) -> list[Record]:
    """Return a `raise` record for each of `increases`, with the loss of sensitivity of `model`.

    A level sweep in `environment` takes seconds, so each label has only one. It is at the middle
    channel of the label's first increase.
    """
    channel_map = environment.site_context.build_channel_map(environment.line_info)
    logits_by_label = {}
    for increase in increases:
        if increase.label not in logits_by_label:
            middle_channel = increase.channels[len(increase.channels) // 2]
            max_threshold = max(
                other.new_threshold for other in increases if other.label == increase.label
            )
            logits_by_label[increase.label] = environment.measure_logits_by_level(
                model, increase.label, middle_channel, stop_logit=as_logit(max_threshold)
            )

    records = []
    for increase in increases:
        loss_db = compute_sensitivity_loss_db(
            logits_by_label[increase.label],
            old_logit=as_logit(increase.old_threshold),
            new_logit=as_logit(increase.new_threshold),
        )
        records.append(
            {
                "type": "raise",
                "label": increase.label,
                "channels": [increase.channels[0], increase.channels[-1]],
                "place": _format_channel_range(increase.channels, channel_map),
                "was": increase.old_threshold,
                "threshold": increase.new_threshold,
                "alarms_before": increase.alarm_count,
                "cost_db": None if loss_db in (None, math.inf) else round(loss_db or 0, 1),
                "is_deaf": loss_db == math.inf,
            }
        )
    return records


def _format_channel_range(channels: range, channel_map: ChannelMap) -> str:
    first_location = channel_map.format_channel(channels[0])
    last_location = channel_map.format_channel(channels[-1])
    if first_location == last_location:
        return first_location
    return f"{first_location} to {last_location}"


def format_record(record: Record) -> str:
    """Format a `threshold` or `raise` record as one or two lines for the terminal."""
    if record["type"] == "raise":
        lines = [_format_increase(record)]
    else:
        lines = _format_nuisance_rate(record)
    return "\n".join(escape_unprintable(line) for line in lines)


def _format_increase(record: Record) -> str:
    if record["cost_db"] is not None:
        loss = f"a threat there must be {record['cost_db']} dB stronger to be detected"
    elif record["is_deaf"]:
        loss = "most threats there are missed at every level"
    else:
        loss = "the loss of sensitivity is unknown"
    return (
        f"Raised the {record['label']} threshold at {record['place']}: "
        f"{record['was']:.3f} -> {record['threshold']:.3f}; {loss}"
    )


def _format_nuisance_rate(record: Record) -> list[str]:
    unit = record["unit"]
    extent_unit = unit if unit == "km" else f"{unit}(s)"
    lines = [
        f"{record['label']}: {record['alarms_before']:,} -> {record['alarms']:,} nuisance alarm(s) "
        f"in {record['duration_s']:,.0f} s on {format_number(record['size'])} {extent_unit}, which "
        f"is under {format_number(record['upper_per_day'])} per {unit} per day with 95% confidence"
    ]
    if not record["rate_shown"]:
        lines.append(
            "  Demonstrating the rate of --per-day on this site requires "
            f"{format_number(record['recording_needed_h'])} hours of recording without an alarm"
        )
    return lines
