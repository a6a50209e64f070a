"""Windows of a streaming log spectrogram, used by `events` and by older `tunnel` bundles.

Each window's levels are relative to its own peak, so the features are independent of gain. The gate
also depends only on the window. There is therefore no noise floor that needs time to converge, or
that a sustained attack could raise.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import pairwise

import numpy as np

from edge.core.settings import Count, Positive
from edge.dsp.block_filter import BlockFilter
from edge.dsp.increments import Differencer
from edge.dsp.sliding_window import SlidingWindow
from edge.dsp.stft import DB_PER_LN_POWER, build_band_matrix, build_dft_matrix
from edge.front_ends.base import Layout, Stage, Windows
from edge.front_ends.windowed import WindowedFrontEnd

# This power is added to every band, so that the logarithm of a constant signal is finite.
SILENCE_POWER = np.float32(1e-36)
# A window is scored only if at least this fraction of its frames is valid.
MIN_VALID_FRACTION = 0.25


class LogBandsFrontEnd(WindowedFrontEnd, tag="log-bands", frozen=True, kw_only=True):
    """Computes a log spectrogram of each channel, and scores each channel separately."""

    frame_samples: Count
    """The length of one STFT frame."""
    frame_hop_samples: Count
    """The offset between consecutive STFT frames."""
    window_frames: Count
    """The length of one window, in frames."""
    hop_frames: Count
    """The offset between consecutive windows, in frames."""
    band_edges: tuple[int, ...]
    """STFT bin indices. Band i covers bins from `band_edges[i]` to `band_edges[i + 1] - 1`."""
    range_db: Positive
    """The dynamic range of the features, measured down from each window's peak."""

    def __post_init__(self) -> None:
        if not self.frame_hop_samples <= self.frame_samples <= 4096:
            raise ValueError(
                f"frame_samples must be between frame_hop_samples ({self.frame_hop_samples}) and "
                f"4096, got {self.frame_samples}"
            )
        if self.window_frames < max(2, self.hop_frames):
            raise ValueError(
                f"window_frames must be at least 2 and at least hop_frames ({self.hop_frames}), "
                f"got {self.window_frames}"
            )

        bin_count = self.frame_samples // 2 + 1
        bounded_edges = (-1, *self.band_edges, bin_count + 1)
        is_increasing = all(lower < upper for lower, upper in pairwise(bounded_edges))
        if len(self.band_edges) < 2 or not is_increasing:
            raise ValueError(
                f"band_edges must be two or more increasing STFT bin indices from 0 to "
                f"{bin_count}, got {list(self.band_edges)!s:.200}"
            )

    @property
    def limitations(self) -> str | None:
        """The sources that only the current design detects."""
        return "a drill or other steady machine; train it again with edge-export tunnel"

    @property
    def window_samples(self) -> int:
        """The length that `window_frames` overlapping frames cover."""
        return self.frame_samples + (self.window_frames - 1) * self.frame_hop_samples

    @property
    def hop_samples(self) -> int:
        """`hop_frames` in samples."""
        return self.hop_frames * self.frame_hop_samples

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The axes are (frame, band)."""
        return self.window_frames, len(self.band_edges) - 1

    def create_channel_stages(
        self, differencer: Differencer | None, layout: Layout, ratio: Fraction
    ) -> list[Stage]:
        """Create stages that return the natural log of band power, (frame, channel, band)."""
        dft_matrix = build_dft_matrix(self.frame_samples)
        band_matrix = build_band_matrix(self.frame_samples, self.band_edges)
        return [
            BlockFilter(dft_matrix, self.frame_hop_samples, differencer),
            partial(_compute_log_band_power, band_matrix),
        ]

    def create_windower(self, layout: Layout) -> Callable[[np.ndarray], Windows]:
        """Create a windower whose novelty is each channel's peak level over its mean, in dB."""
        spectrum_buffer = SlidingWindow(self.window_frames, self.hop_frames)
        level_buffer = SlidingWindow(self.window_frames, self.hop_frames)
        band_count = self.feature_shape[-1]
        # A product with these weights averages the bands and converts the result to dB.
        mean_db_weights = np.full(band_count, DB_PER_LN_POWER / band_count, np.float32)

        def build_windows(frames: np.ndarray) -> Windows:
            novelty_db = _compute_peak_over_mean_db(level_buffer.push(frames @ mean_db_weights))
            spectra = spectrum_buffer.push(frames)
            return Windows(novelty_db, partial(self._compute_features, spectra))

        return build_windows

    def _compute_features(
        self, spectra: np.ndarray, window_indices: np.ndarray, channel_indices: np.ndarray
    ) -> np.ndarray:
        """Select (window, channel) pairs from `spectra`, (window, frame, channel, band).

        Returns:
            Features with shape (pair, frame, band). Each pair's peak is 1, and levels that are
            `range_db` or more below the peak are -1.
        """
        features = spectra[window_indices, :, channel_indices]
        peaks = features.max(axis=(1, 2))
        incomplete_indices = np.flatnonzero(np.isnan(peaks))
        if len(incomplete_indices):
            features[incomplete_indices] = _fill_missing_frames(features[incomplete_indices])
            peaks = features.max(axis=(1, 2))

        half_range = np.float32(self.range_db / 2 / DB_PER_LN_POWER)
        features -= (peaks - half_range)[:, None, None]
        features *= 1 / half_range
        return np.clip(features, -1, 1, out=features)


def _compute_log_band_power(band_matrix: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Convert `spectra`, (frame, 2 * bin, channel), to log power, (frame, channel, band).

    `spectra` is overwritten.
    """
    power = np.square(spectra, out=spectra).transpose(0, 2, 1) @ band_matrix
    power += SILENCE_POWER
    return np.log(power, out=power)


def _compute_peak_over_mean_db(levels_db: np.ndarray) -> np.ndarray:
    """Return the highest mean of two adjacent frames, minus the mean of the whole window.

    `levels_db` has shape (window, frame, channel), and the result has shape (window, channel). A
    window with missing frames gets +inf, which passes the gate, or NaN if too few frames are valid.
    """
    peak_db = (levels_db[:, 1:] + levels_db[:, :-1]).max(axis=1) / 2
    frame_count = levels_db.shape[1]
    novelty_db = peak_db - np.full(frame_count, 1 / frame_count, np.float32) @ levels_db

    is_incomplete = np.isnan(novelty_db)
    if is_incomplete.any():
        valid_fractions = 1 - np.isnan(levels_db).mean(axis=1)
        novelty_db[is_incomplete & (valid_fractions >= MIN_VALID_FRACTION)] = np.inf
    return novelty_db


def _fill_missing_frames(spectra: np.ndarray) -> np.ndarray:
    """Replace each missing frame of `spectra`, (pair, frame, band), with the last valid frame.

    This prevents the end of a gap from resembling the onset of an impact. Missing frames at the
    start of a window are replaced with the first valid frame.
    """
    is_valid = ~np.isnan(spectra[:, :, 0])
    first_valid_indices = is_valid.argmax(axis=1)[:, None]
    frame_indices = np.where(is_valid, np.arange(is_valid.shape[1]), first_valid_indices)
    source_indices = np.maximum.accumulate(frame_indices, axis=1)
    pair_indices = np.arange(len(spectra))[:, None]
    return np.nan_to_num(spectra[pair_indices, source_indices], copy=False)
