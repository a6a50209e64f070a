"""Converts a health report to the condition of each fault: its message and its channels."""

import math

import numpy as np

from edge.core.faults import FaultCondition
from edge.health.channel_status import STATUS_MESSAGES, ChannelStatus, format_channel_ranges
from edge.health.geometry import MIN_INVALID_RANGE_M
from edge.health.monitor import HealthReport
from edge.health.noise import REDUCED_LOSS_DB
from edge.site.channel_map import ChannelMap

_SYMPTOMS_BY_KIND = {
    "dead_channels": "silent, missing or dropping out",
    "frozen_channels": "stuck at one value",
    "saturated_channels": "clipped",
}


def build_channel_condition(
    message: str, is_affected: np.ndarray, channel_map: ChannelMap
) -> FaultCondition:
    """Return a fault's condition. On a line, its edges may vary by `MIN_INVALID_RANGE_M`."""
    spacing_m = channel_map.spacing_m
    tolerance_channels = math.ceil(MIN_INVALID_RANGE_M / spacing_m) if spacing_m else 0
    return FaultCondition(message, is_affected, tolerance_channels)


def describe_fault(kind: str, report: HealthReport, channel_map: ChannelMap) -> str:
    """Return the message for the fault `kind`, which must affect some channel in `report`."""
    is_affected = report.affected_channels[kind]
    if kind == "wrapping_phase":
        return STATUS_MESSAGES[ChannelStatus.WRAPPING]
    if kind == "fibre_cut":
        location = channel_map.format_channel(int(is_affected.argmax()))
        return f"the fibre is cut at {location}, and nothing beyond is watched"
    if kind == "reduced_sensitivity":
        return (
            f"noise in the model's band stays more than {REDUCED_LOSS_DB:g} dB above the baseline, "
            f"and masks weaker threats: {format_location(is_affected, channel_map)}"
        )
    if kind == "not_commissioned":
        is_loud = report.is_unaccepted_loud
        masks_by_symptom = {
            "dead or unusually weak": is_affected & ~is_loud,
            "unusually loud, from a running machine or from damage": is_affected & is_loud,
        }
        clauses = [
            f"{symptom}: {format_location(mask, channel_map)}"
            for symptom, mask in masks_by_symptom.items()
            if mask.any()
        ]
        symptoms = "; or ".join(clauses)
        return f"threats may be missed on channels that have no baseline, and are {symptoms}"
    return f"{_SYMPTOMS_BY_KIND[kind]}: {format_channel_ranges(is_affected, channel_map)}"


def format_location(channel_mask: np.ndarray, channel_map: ChannelMap) -> str:
    """Format the ranges of `channel_mask`, followed by their zones."""
    ranges = format_channel_ranges(channel_mask, channel_map)
    return ranges + channel_map.format_zone_suffix(channel_mask)
