"""Defines the reasons why a channel's samples can be invalid, and formats them for faults."""

from enum import IntEnum

import numpy as np

from edge.health.geometry import list_channel_ranges
from edge.site.channel_map import ChannelMap

MAX_LISTED_RANGES = 8


class ChannelStatus(IntEnum):
    """Whether a channel's samples are valid and, if not, why.

    A status array holds one value per channel. If several apply, the highest takes precedence.
    """

    VALID = 0
    NOISY = 1
    LOW_LEVEL = 2
    REPEATED = 3
    CONSTANT = 4
    CLIPPED = 5
    MISSING = 6
    CUT = 7
    WRAPPING = 8
    ABSENT = 9


STATUS_MESSAGES = {
    ChannelStatus.NOISY: "noise is far above the baseline, which suggests a broken sensor or fibre",
    ChannelStatus.LOW_LEVEL: (
        "the signal is far below the baseline, which suggests a broken sensor or fibre"
    ),
    ChannelStatus.REPEATED: (
        "the samples repeat earlier samples, which suggests a frozen interrogator"
    ),
    ChannelStatus.CONSTANT: "the samples are stuck at one value, or drop out repeatedly",
    ChannelStatus.CLIPPED: "the samples are clipped",
    ChannelStatus.MISSING: "the samples are missing",
    ChannelStatus.CUT: "the fibre is cut",
    ChannelStatus.WRAPPING: "the samples are wrapped phase; set feed.carries to wrapped_phase",
    ChannelStatus.ABSENT: (
        "the feed has fewer channels than before; if that is intended, run edge-daemon commission"
    ),
}


def format_channel_ranges(channel_mask: np.ndarray, channel_map: ChannelMap) -> str:
    """Format the channels selected by `channel_mask`, shape (channel,), as a list of ranges.

    The first `MAX_LISTED_RANGES` ranges are listed individually, and one final range covers the
    rest. `channel_map` supplies each channel's position or sensor name.
    """

    def format_range(first_channel: int, stop_channel: int) -> str:
        first_name = channel_map.format_channel(first_channel)
        if stop_channel - first_channel > 1:
            return f"{first_name} to {channel_map.format_channel(stop_channel - 1)}"
        return first_name

    channel_ranges = list_channel_ranges(channel_mask)
    range_names = [format_range(*bounds) for bounds in channel_ranges[:MAX_LISTED_RANGES]]
    if unlisted_ranges := channel_ranges[MAX_LISTED_RANGES:]:
        covering_range = format_range(unlisted_ranges[0][0], unlisted_ranges[-1][1])
        range_names.append(f"and more in {covering_range}")
    return ", ".join(range_names)
