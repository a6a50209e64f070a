"""Computes the per-channel statistics of a short block of samples, for the health checks."""

from typing import NamedTuple

import numpy as np

# A channel is saturated if this fraction of its samples equal its minimum or maximum, and its
# peak-to-peak range is at least this many ADC counts.
SATURATED_FRACTION = 0.3
MIN_SATURATED_COUNTS = 64
# An ADC with no input other than its own noise spans at most this many counts.
MAX_IDLE_COUNTS = 3
# Random phase has increments whose RMS is 0.41 of the integer type's range. No signal is near that.
MIN_FULL_SCALE_FRACTION = 0.25


class SnapshotStatistics(NamedTuple):
    """The statistics of one snapshot. Each array has shape (channel,)."""

    level_db: np.ndarray
    """The mean power of the increments: -inf for a constant channel, and NaN for a missing one."""
    correlation: np.ndarray
    """The autocorrelation of the increments at a lag of one sample."""
    is_zero: np.ndarray
    is_saturated: np.ndarray
    is_idle: np.ndarray
    """Whether the peak-to-peak range is at most `MAX_IDLE_COUNTS` ADC counts."""
    is_full_scale: np.ndarray
    """Whether the samples are spread at random over the whole range of their integer type."""
    present_fraction: np.ndarray | float
    """The fraction of the samples that are finite, or the scalar 1.0 if all of them are."""


def measure_snapshot(samples: np.ndarray) -> SnapshotStatistics:
    """Return the statistics of `samples`, shape (time, channel). NaN marks a missing sample."""
    is_float = samples.dtype.kind == "f"
    with np.errstate(all="ignore"):
        min_values = np.fmin.reduce(samples)
        max_values = np.fmax.reduce(samples)
        increments = np.diff(samples.astype(np.result_type(samples.dtype, np.float32)), axis=0)

        present_fraction: np.ndarray | float = 1.0
        if is_float:
            is_missing = ~np.isfinite(increments)
            if is_missing.any():
                increments[is_missing] = 0
                present_fraction = np.isfinite(samples).mean(axis=0)

        energy = np.einsum("tc,tc->c", increments, increments)
        correlation = np.einsum("tc,tc->c", increments[1:], increments[:-1]) / energy
        level_db = np.where(np.isnan(min_values), np.nan, 10 * np.log10(energy / len(increments)))

        extreme_counts = ((samples == min_values) | (samples == max_values)).sum(
            axis=0, dtype=np.uint16
        )
        # An idle ADC also alternates between two values, so saturation requires a wide range.
        peak_to_peak = max_values.astype(float) - min_values
        is_wide = peak_to_peak >= MIN_SATURATED_COUNTS
        is_idle = peak_to_peak <= MAX_IDLE_COUNTS
        if is_float:
            # Estimate the size of one ADC count as the smallest non-zero increment.
            resolution = np.abs(increments).min(axis=0, where=increments != 0, initial=np.inf)
            is_wide |= peak_to_peak >= MIN_SATURATED_COUNTS / 4 * resolution
            is_idle = peak_to_peak <= MAX_IDLE_COUNTS * resolution
        is_saturated = is_wide & (extreme_counts >= SATURATED_FRACTION * len(samples))

    is_full_scale = np.zeros_like(is_idle)
    if not is_float:
        # A channel that is constant at a limit of its type is also saturated, except at zero.
        type_limits = np.iinfo(samples.dtype)
        is_at_upper_limit = min_values == type_limits.max
        is_at_lower_limit = (max_values == type_limits.min) & (max_values < 0)
        is_saturated |= is_at_upper_limit | is_at_lower_limit
        type_range = float(type_limits.max) - type_limits.min
        is_full_scale = level_db > 20 * np.log10(MIN_FULL_SCALE_FRACTION * type_range)

    return SnapshotStatistics(
        level_db=level_db,
        correlation=correlation,
        is_zero=(min_values == 0) & (max_values == 0),
        is_saturated=is_saturated,
        is_idle=is_idle,
        is_full_scale=is_full_scale,
        present_fraction=present_fraction,
    )
