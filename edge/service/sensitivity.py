"""Summarises where a site is less sensitive than its models are by default, for the status."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edge.core.records import Record
from edge.model.manifest import Manifest
from edge.service.monitored_time import NO_ZONE_NAME
from edge.site.channel_map import ChannelMap


@dataclass(frozen=True)
class Sensitivity:
    """The parts of the status that describe the site's sensitivity."""

    is_commissioned: bool
    zone_losses_db: dict[str, float] = field(default_factory=dict)
    desensitised_ranges: list[Record] = field(default_factory=list)


def compute_zone_losses_db(loss_db: np.ndarray, channel_map: ChannelMap) -> dict[str, float]:
    """Return the highest of `loss_db`, (channel,), in each zone that has a channel.

    The channels outside every zone are reported under `NO_ZONE_NAME`.
    """
    # The zone index of those channels is -1, which selects the last name.
    zone_names = [*(zone.name for zone in channel_map.site.zones), NO_ZONE_NAME]
    maxima_db = np.full(len(zone_names), -1.0)
    np.maximum.at(maxima_db, channel_map.zone_indices, loss_db.astype(float))
    return {
        name: round(maximum_db, 1)
        for name, maximum_db in zip(zone_names, maxima_db.tolist(), strict=True)
        if maximum_db >= 0
    }


def list_desensitised_ranges(
    manifests: Sequence[Manifest], channel_map: ChannelMap
) -> list[Record]:
    """List the ranges in which a site bundle has raised a threshold or learnt a nuisance."""
    channel_count = len(channel_map.positions_m)
    ranges = []
    for manifest in manifests:
        if manifest.line_channels != channel_count:
            continue
        entries: list[tuple[str, str | None, int, int]] = [
            ("raised_threshold", entry.label, entry.first_channel, entry.last_channel)
            for entry in manifest.channel_thresholds
            if entry.threshold > manifest.thresholds[entry.label]
        ]
        entries += [("learnt_nuisance", None, *bounds) for bounds in manifest.site_head_ranges]
        ranges += [
            {"cause": cause, "model": manifest.name, "label": label}
            | describe_channel_range(
                first_channel, min(last_channel + 1, channel_count), channel_map
            )
            for cause, label, first_channel, last_channel in entries
            if first_channel < channel_count
        ]
    return ranges


def describe_channel_range(
    first_channel: int, stop_channel: int, channel_map: ChannelMap
) -> Record:
    """Return the JSON fields of a range of channels, in which `stop_channel` is excluded."""
    return {
        "first": first_channel,
        "stop": stop_channel,
        "from_m": channel_map.get_position_m(first_channel),
        "to_m": channel_map.get_position_m(stop_channel - 1),
    }
