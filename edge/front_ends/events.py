"""The `events` front end: the stacked log spectrograms of adjacent channels.

Each channel's levels are relative to its own peak, so the features are independent of gain and
fading. The gate opens if a level varies more than stationary noise would, so it needs no noise
floor.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from edge.core.settings import Count
from edge.dsp.sliding_window import SlidingWindow
from edge.front_ends.base import Layout, Windows
from edge.front_ends.log_bands import MIN_VALID_FRACTION, LogBandsFrontEnd
from edge.front_ends.stacks import (
    build_channel_stacks,
    compute_stack_centres,
    locate_event_channels,
)

# The gate measures the level in this many groups of adjacent bands.
GATE_GROUP_COUNT = 4
# The gate averages levels over this many frames. An event persists for several frames, so this
# attenuates only the fluctuations of noise.
GATE_SMOOTHING_FRAMES = 3


class EventsFrontEnd(LogBandsFrontEnd, tag="stacked-bands", frozen=True, kw_only=True):
    """Computes one input per stack of adjacent channels. Each stack is a tile."""

    stack_channels: Count
    """The number of channels in a stack."""
    stack_stride: Count
    """The offset between adjacent stacks, in channels."""

    @property
    def limitations(self) -> None:
        """None, because this is the current design, unlike its base class."""
        return None

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The axes are (channel, frame, band)."""
        return self.stack_channels, self.window_frames, len(self.band_edges) - 1

    def compute_centre_channels(self, channel_count: int, layout: Layout) -> np.ndarray:
        """Return the centre channel of each stack."""
        return compute_stack_centres(channel_count, self.stack_channels, self.stack_stride)

    def create_windower(self, layout: Layout) -> Callable[[np.ndarray], Windows]:
        """Create a windower whose novelty is the largest standard deviation of level in a stack."""
        spectrum_buffer = SlidingWindow(self.window_frames, self.hop_frames)
        level_buffer = SlidingWindow(self.window_frames, self.hop_frames)
        group_matrix = _build_gate_group_matrix(self.band_edges)

        def build_windows(frames: np.ndarray) -> Windows:
            stacks = build_channel_stacks(frames.shape[1], self.stack_channels, self.stack_stride)
            spectra = spectrum_buffer.push(frames)
            level_stds = _compute_level_stds(level_buffer.push(frames @ group_matrix))
            return Windows(
                novelty=np.fmax.reduce(level_stds[:, stacks], axis=2),
                compute_features=partial(self._compute_stack_features, spectra, stacks),
                locate_channels=partial(locate_event_channels, level_stds, stacks),
            )

        return build_windows

    def _compute_stack_features(
        self,
        spectra: np.ndarray,
        stacks: np.ndarray,
        window_indices: np.ndarray,
        stack_indices: np.ndarray,
    ) -> np.ndarray:
        """Return the features of (window, stack) pairs, with shape (pair, channel, frame, band)."""
        features = self._compute_features(
            spectra,
            window_indices=np.repeat(window_indices, self.stack_channels),
            channel_indices=stacks[stack_indices].ravel(),
        )
        return features.reshape(-1, *self.feature_shape)


@lru_cache(maxsize=8)
def _build_gate_group_matrix(band_edges: tuple[int, ...]) -> np.ndarray:
    """Return the weights, (band, group), that combine log band powers into the gate's levels.

    They are scaled so that stationary noise has a standard deviation of about 1 in each group.
    """
    band_bin_counts = np.diff(band_edges)
    band_count = len(band_bin_counts)
    group_count = min(GATE_GROUP_COUNT, band_count)
    group_indices = np.arange(band_count) * group_count // band_count
    is_member = group_indices[:, None] == np.arange(group_count)

    weights = is_member * np.sqrt(band_bin_counts)[:, None]
    group_scales = np.sqrt(GATE_SMOOTHING_FRAMES / 2 / is_member.sum(axis=0))
    return (weights * group_scales).astype(np.float32)


def _compute_level_stds(levels: np.ndarray) -> np.ndarray:
    """Return the standard deviation over time of the smoothed level, in the most variable group.

    `levels` has shape (window, frame, channel, group), and the result has shape (window, channel).
    The result is NaN where too few frames are valid.
    """
    if not len(levels):
        return np.empty((0, levels.shape[2]), np.float32)

    smoothed_length = max(2, levels.shape[1] - GATE_SMOOTHING_FRAMES + 1)
    shifts = range(levels.shape[1] - smoothed_length + 1)
    shifted_levels = (levels[:, shift : shift + smoothed_length] for shift in shifts)
    smoothed = sum(shifted_levels) / np.float32(len(shifts))
    smoothed -= smoothed.mean(axis=1, keepdims=True)
    variances = np.einsum("wfcg,wfcg->gwc", smoothed, smoothed).max(axis=0) / smoothed_length

    is_incomplete = np.isnan(variances)
    if is_incomplete.any():
        window_indices, channel_indices = np.nonzero(is_incomplete)
        variances[is_incomplete] = _compute_valid_frame_variances(
            levels[window_indices, :, channel_indices]
        )
    return np.sqrt(variances)


def _compute_valid_frame_variances(levels: np.ndarray) -> np.ndarray:
    """Return the largest group variance of `levels`, (pair, frame, group), ignoring NaN.

    The levels are not smoothed, so the variance is higher than that of a complete window, and the
    gate is more likely to open. `levels` is overwritten.
    """
    is_valid = ~np.isnan(levels)
    valid_counts = np.maximum(1, is_valid.sum(axis=1, keepdims=True))
    levels -= np.where(is_valid, levels, 0).sum(axis=1, keepdims=True) / valid_counts
    variances = np.where(is_valid, np.square(levels), 0).sum(axis=1) / valid_counts[:, 0]

    has_enough_frames = valid_counts[:, 0, 0] >= MIN_VALID_FRACTION * levels.shape[1]
    return np.where(has_enough_frames, variances.max(axis=1), np.nan)
