"""Filters along a line of fibre, which separate a damaged range from a few faded channels.

Point sensors are independent of each other, so the filters do not change their values.
"""

import math
from dataclasses import dataclass

import numpy as np

from edge.core.stream import Source
from edge.health.sampler import compute_snapshot_samples
from edge.site.channel_map import compute_channel_positions
from edge.site.settings import LineSettings

# On a line, ignore shorter invalid ranges, such as faded ones, since adjacent channels cover them.
MIN_INVALID_RANGE_M = 15.0
CELL_LENGTH_M = 5.0
ASSUMED_SPACING_M = 10.0
# The typical level is estimated separately in each section of this length.
SECTION_LENGTH_M = 2000.0
# Loud ranges are more common than weak ones, so the typical level is below the median.
TYPICAL_QUANTILE = 0.3


@dataclass(frozen=True)
class Geometry:
    """The format of a stream, and whether its channels lie along one fibre."""

    source: Source
    is_line: bool

    @property
    def spacing_m(self) -> float:
        """The length of fibre between adjacent channels."""
        return self.source.spacing_m or ASSUMED_SPACING_M

    @property
    def snapshot_samples(self) -> int:
        """The length of each snapshot, which determines the variance of its levels."""
        return compute_snapshot_samples(self.source.rate_hz, self.source.channel_count)

    def compute_distances_m(self) -> np.ndarray:
        """Return each channel's distance along the fibre, which no site setting changes."""
        source = self.source
        return compute_channel_positions(
            LineSettings(), source.channel_count, self.spacing_m, source.marks
        )

    def apply_majority_filter(
        self, mask: np.ndarray, is_used: np.ndarray | bool = True, radius: int | None = None
    ) -> np.ndarray:
        """Set each element of `mask` to the majority of the used channels within `radius` of it.

        The default radius removes the ranges that are shorter than `MIN_INVALID_RANGE_M`.
        """
        if not (self.is_line and mask.any()):
            return mask
        if radius is None:
            radius = math.ceil(MIN_INVALID_RANGE_M / self.spacing_m / 2)
        votes = np.convolve((2.0 * mask - 1) * is_used, np.ones(2 * radius + 1))
        return votes[radius : radius + len(mask)] > 0

    def shift_by_cells(self, values: np.ndarray, cell_count: int) -> np.ndarray:
        """Return the values `cell_count` cells along the last axis, mirrored at the ends."""
        channel_step = max(1, round(CELL_LENGTH_M / self.spacing_m))
        channels = np.arange(values.shape[-1]) + cell_count * channel_step
        last_channel = values.shape[-1] - 1
        channels = np.abs(last_channel - np.abs(last_channel - channels))
        return values.take(channels, axis=-1, mode="clip")

    def apply_median_filter(self, values: np.ndarray, cell_offsets: range) -> np.ndarray:
        """Return the median of `values` at `cell_offsets` from each channel. NaN sorts highest."""
        if not self.is_line:
            return values
        shifted_values = [self.shift_by_cells(values, offset) for offset in cell_offsets]
        return np.sort(shifted_values, axis=0)[len(shifted_values) // 2]

    def compute_typical_db(self, levels_db: np.ndarray) -> np.ndarray:
        """Estimate the level of undisturbed channels around each of `levels_db`, (channel,).

        Levels that are not finite are ignored. The result is NaN if no level is finite.
        """
        channels = np.arange(len(levels_db))
        section_count = round(len(channels) * self.spacing_m / SECTION_LENGTH_M) * self.is_line
        centres = []
        section_levels_db = []
        for section in np.array_split(channels, max(1, section_count)):
            section = section[np.isfinite(levels_db[section])]
            if len(section):
                centres.append(section.mean())
                section_levels_db.append(compute_typical_level_db(levels_db[section]))
        if not centres:
            return np.full(len(channels), np.nan)
        return np.interp(channels, centres, section_levels_db)


def compute_typical_level_db(levels_db: np.ndarray) -> float:
    """Return the `TYPICAL_QUANTILE` of `levels_db`, which must not be empty."""
    return float(np.sort(levels_db)[round(TYPICAL_QUANTILE * (len(levels_db) - 1))])


def list_channel_ranges(channel_mask: np.ndarray, max_count: int | None = None) -> list[list[int]]:
    """Return the first channel and the exclusive stop channel of each range of `channel_mask`.

    If there are more than `max_count` ranges, the last one returned covers all the remaining ones.
    """
    boundaries = np.flatnonzero(np.diff(channel_mask, prepend=False, append=False))
    if max_count:
        boundaries = np.append(boundaries[: 2 * max_count][:-1], boundaries[-1:])
    return boundaries.reshape(-1, 2).tolist()
