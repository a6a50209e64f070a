"""Assigns a `ChannelStatus` to each channel, from one snapshot and the baseline."""

from typing import NamedTuple

import numpy as np

from edge.health.channel_status import ChannelStatus
from edge.health.geometry import Geometry
from edge.health.profile import MAX_WHITE_CORRELATION
from edge.health.snapshot import SnapshotStatistics

# Each margin is a distance from the baseline level. A line has a wider margin for a low level: its
# channels fade, and a cut is found by its level profile.
SENSOR_LOW_MARGIN_DB = 20.0
DEAD_CHANNEL_MARGIN_DB = 30.0
MASKING_NOISE_MARGIN_DB = 30.0
# This smaller margin applies to a channel that contains only the ADC's own noise.
IDLE_MARGIN_DB = 10.0
# A broken sensor or fibre produces white noise.
WHITE_NOISE_MARGIN_DB = 20.0
# A larger fraction of repeated channels corrupts the laser-noise estimate for the rest of a line.
MAX_REPEATED_FRACTION = 1 / 3
# Strong noise masks activity at its position even in a single cell, so it is not filtered out.
MIN_MASKED_RANGE_M = 5.0


class Reference(NamedTuple):
    """The expected state of each channel. Every array has shape (channel,)."""

    level_db: np.ndarray
    """The level of the increments, or NaN before any has been measured."""
    is_used: np.ndarray
    may_fall: np.ndarray
    """Whether the level may include a source that has since left."""


def classify_channels(
    snapshot: SnapshotStatistics, is_repeated: np.ndarray, reference: Reference, geometry: Geometry
) -> np.ndarray:
    """Return each channel's `ChannelStatus`, other than `CUT` and `WRAPPING`.

    A later assignment takes precedence over an earlier one.
    """
    level_db = snapshot.level_db
    excess_db = level_db - reference.level_db
    statuses = np.zeros(len(level_db), np.uint8)

    is_masked = (excess_db > MASKING_NOISE_MARGIN_DB) | snapshot.is_full_scale
    is_white = snapshot.correlation < MAX_WHITE_CORRELATION
    statuses[is_masked | (is_white & (excess_db > WHITE_NOISE_MARGIN_DB))] = ChannelStatus.NOISY

    margin_db = DEAD_CHANNEL_MARGIN_DB if geometry.is_line else SENSOR_LOW_MARGIN_DB
    is_low = (excess_db < -margin_db) & ~(reference.may_fall & ~is_white)
    # The comparison is negated, so that an idle channel without a reference is also low.
    statuses[is_low | (snapshot.is_idle & ~(excess_db >= -IDLE_MARGIN_DB))] = (
        ChannelStatus.LOW_LEVEL
    )

    statuses[is_repeated] = ChannelStatus.REPEATED
    if geometry.is_line and np.count_nonzero(is_repeated) > MAX_REPEATED_FRACTION * len(statuses):
        statuses[:] = ChannelStatus.REPEATED
    statuses[level_db == -np.inf] = ChannelStatus.CONSTANT
    statuses[snapshot.is_saturated] = ChannelStatus.CLIPPED
    statuses[np.isnan(level_db)] = ChannelStatus.MISSING

    if geometry.is_line and statuses.any():
        return _smooth_statuses(statuses, is_masked, reference.is_used, geometry)
    return statuses


def _smooth_statuses(
    statuses: np.ndarray, is_masked: np.ndarray, is_used: np.ndarray, geometry: Geometry
) -> np.ndarray:
    """Clear the short invalid ranges, and fill in the valid channels within long ones."""
    masked_radius = int(MIN_MASKED_RANGE_M / geometry.spacing_m / 2)
    is_in_invalid_range = geometry.apply_majority_filter(statuses > 0, is_used)
    is_in_invalid_range |= geometry.apply_majority_filter(is_masked, is_used, masked_radius)

    # A valid channel within an invalid range gets the status of the next invalid channel.
    invalid_channels = np.flatnonzero(statuses)
    next_indices = np.searchsorted(invalid_channels, np.arange(len(statuses)))
    next_indices = next_indices.clip(max=len(invalid_channels) - 1)
    return statuses[invalid_channels[next_indices]] * is_in_invalid_range
