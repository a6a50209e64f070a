"""The base classes of the wavelet-packet front ends.

These front ends analyse a line of evenly spaced channels, so they require the channel spacing.
"""

import math
from functools import lru_cache
from itertools import pairwise
from typing import Annotated

import msgspec
import numpy as np

from edge.core.errors import StreamError
from edge.core.settings import Count, Positive
from edge.dsp.packet_stream import compute_band_lags
from edge.dsp.stft import convert_power_to_db
from edge.dsp.wavelet import BLOCK_COEFFICIENTS
from edge.front_ends.base import FrontEnd

FilterTaps = Annotated[tuple[float, ...], msgspec.Meta(min_length=2, max_length=256)]
# The range of channel spacings that a `BandGroupFrontEnd` accepts.
MIN_SPACING_M = 0.2
MAX_SPACING_M = 12.0


class WaveletFrontEnd(FrontEnd, frozen=True, kw_only=True):
    """The base class of front ends that use a wavelet-packet decomposition.

    Their layout follows from the channel spacing, so a line may be decimated across channels.
    """

    wavelet: str
    """The wavelet's name in PyWavelets."""
    taps: tuple[FilterTaps, FilterTaps]
    """The low-pass and high-pass decomposition filters, so that a board needs no PyWavelets."""
    level: Annotated[int, msgspec.Meta(ge=1, le=10)]
    """The depth of the decomposition. It has `2**level` bands, each decimated by `2**level`."""

    @property
    def period_samples(self) -> int:
        """A multiple of both the hop and the block length of the wavelet filters."""
        return math.lcm(self.hop_samples, 2 * BLOCK_COEFFICIENTS * 2**self.level)

    @property
    def settling_samples(self) -> int:
        """The default, plus the delay and the length of the wavelet filters."""
        return super().settling_samples + self.delay_samples + len(self.taps[0]) * 2**self.level

    @property
    def min_storage_rate_hz(self) -> float:
        """Equal to `min_rate_hz`, the lowest rate that contains the bands in use."""
        return self.min_rate_hz

    @staticmethod
    def validate_spacing_m(
        spacing_m: float | None, min_spacing_m: float, max_spacing_m: float
    ) -> float:
        """Return `spacing_m`, or raise StreamError if it is None or outside the inclusive range."""
        if spacing_m is None:
            raise StreamError(
                "this model needs the channel spacing in metres; give --spacing, or spacing_m"
            )
        if not min_spacing_m <= spacing_m <= max_spacing_m:
            raise StreamError(
                f"a channel spacing of {spacing_m:g} m is outside this model's range of "
                f"{min_spacing_m:g} to {max_spacing_m:g} m"
            )
        return spacing_m


class BandGroupFrontEnd(WaveletFrontEnd, frozen=True, kw_only=True):
    """The base class of front ends that measure each cell's level in groups of adjacent bands."""

    group_edges: tuple[int, ...]
    """Band indices. Group i covers bands from `group_edges[i]` to `group_edges[i + 1] - 1`."""
    frame_coefficients: Count
    """The number of consecutive coefficients of each band whose power is summed in one frame."""
    hop_frames: Count
    """The offset between consecutive windows, in frames."""
    cell_m: Positive
    """The nominal length of a cell. It is rounded to a whole number of channels."""

    lane_channels = 512

    def __post_init__(self) -> None:
        band_count = 2**self.level
        bounded_edges = (0, *self.group_edges, band_count + 1)
        is_increasing = all(lower < upper for lower, upper in pairwise(bounded_edges))
        if len(self.group_edges) < 2 or not is_increasing:
            raise ValueError(
                f"group_edges must be two or more increasing band indices from 1 to {band_count}, "
                f"got {list(self.group_edges)!s:.200}"
            )
        if self.hop_frames % BLOCK_COEFFICIENTS:
            raise ValueError(
                f"hop_frames must be a multiple of {BLOCK_COEFFICIENTS}, got {self.hop_frames}"
            )

    @property
    def bands(self) -> tuple[int, ...]:
        """The indices of all the bands that belong to a group."""
        return tuple(range(self.group_edges[0], self.group_edges[-1]))

    @property
    def group_count(self) -> int:
        """The number of groups whose levels the network receives."""
        return self.band_group_count

    @property
    def band_group_count(self) -> int:
        """The number of groups that `group_edges` defines."""
        return len(self.group_edges) - 1

    @property
    def hop_coefficients(self) -> int:
        """The number of coefficients of each band in one hop."""
        return self.hop_frames * self.frame_coefficients

    @property
    def hop_samples(self) -> int:
        """`hop_coefficients` multiplied by the decimation factor."""
        return self.hop_coefficients * 2**self.level

    @property
    def delay_samples(self) -> int:
        """The largest filter delay of any band in use."""
        return max(compute_band_lags(self.taps, self.level, self.bands)) * 2**self.level

    def count_cell_channels(self, spacing_m: float | None) -> int:
        """Return the number of channels per cell, or raise StreamError for a bad `spacing_m`."""
        spacing_m = self.validate_spacing_m(spacing_m, MIN_SPACING_M, MAX_SPACING_M)
        return max(1, round(self.cell_m / spacing_m))

    def compute_levels_db(self, hops: np.ndarray) -> np.ndarray:
        """Sum the power of wavelet coefficients by frame and group.

        Args:
            hops: Coefficients with shape (hop, coefficient * band, channel). It is overwritten.

        Returns:
            Levels with shape (hop, frame, group, channel). Zero power gives NaN.
        """
        pooling_matrix = _build_pooling_matrix(self.group_edges, self.frame_coefficients)
        framed_shape = (len(hops), self.hop_frames, pooling_matrix.shape[1], hops.shape[2])
        power = np.square(hops, out=hops)
        return convert_power_to_db(pooling_matrix @ power.reshape(framed_shape))


@lru_cache(maxsize=8)
def _build_pooling_matrix(group_edges: tuple[int, ...], frame_coefficients: int) -> np.ndarray:
    """Return the matrix, (group, coefficient * band), that sums one frame's powers by group."""
    identity = np.eye(len(group_edges) - 1, dtype=np.float32)
    membership = np.repeat(identity, np.diff(group_edges), axis=1)
    return np.tile(membership, frame_coefficients)
