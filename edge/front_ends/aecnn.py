"""The STFT-AECNN paper's front end: stacked spectrograms, log-compressed and min-max normalised.

It reads unmodified samples, including any offset, and never resamples. The compression log(1 + x)
depends on the scale of the samples, so a model is valid only at the gain that it was trained at.
There is no gate.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial

import numpy as np

from edge.core.errors import StreamError
from edge.core.settings import Count
from edge.dsp.increments import MAX_INCREMENT, Differencer
from edge.dsp.sliding_window import SlidingWindow
from edge.dsp.stft import write_magnitudes
from edge.front_ends.base import Layout, Stage, Windows
from edge.front_ends.stacks import (
    build_channel_stacks,
    compute_stack_centres,
    locate_event_channels,
)
from edge.front_ends.windowed_stft import WindowedStftFrontEnd

# A channel is invalid in a window if more than this fraction of its samples is missing. The model
# is not trained on gaps, so it would give the padded end of a recording an arbitrary label.
MAX_MISSING_FRACTION = 0.2


class AecnnFrontEnd(WindowedStftFrontEnd, tag="stacked-stft", frozen=True, kw_only=True):
    """Computes one input per stack of adjacent channels. Each stack is a tile."""

    stack_channels: Count
    """The number of channels in a stack."""
    stack_stride: Count
    """The offset between adjacent stacks, in channels."""

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The axes are (bin, frame, channel)."""
        frame_count = self.length_samples // self.frame_hop_samples
        return self.frame_samples // 2 + 1, frame_count, self.stack_channels

    @property
    def assumed_input_rate_hz(self) -> float:
        """Equal to `rate_hz`. The samples are never resampled, so their rate affects only times."""
        return self.rate_hz

    def validate_rate_hz(self, rate_hz: float) -> None:
        """Also reject a rate above the nominal rate by more than `min_rate_hz` is below it."""
        super().validate_rate_hz(rate_hz)
        if rate_hz * self.min_rate_hz > self.rate_hz**2:
            max_rate_hz = self.rate_hz**2 / self.min_rate_hz
            raise StreamError(
                f"a sample rate of {rate_hz:g} Hz is too high for this model, which was trained at "
                f"{self.rate_hz:g} Hz and never resamples; expected at most {max_rate_hz:g} Hz"
            )

    def compute_input_ratio(self, rate_hz: float) -> Fraction:
        """Return 1 for any `rate_hz`, because the samples are never resampled."""
        return Fraction(1)

    def create_channel_stages(
        self, differencer: Differencer | None, layout: Layout, ratio: Fraction
    ) -> list[Stage]:
        """Create one stage that converts samples to float32. `differencer` is not used."""
        return [_convert_to_float32]

    def compute_centre_channels(self, channel_count: int, layout: Layout) -> np.ndarray:
        """Return the centre channel of each stack."""
        return compute_stack_centres(channel_count, self.stack_channels, self.stack_stride)

    def create_windower(self, layout: Layout) -> Callable[[np.ndarray], Windows]:
        """Create a windower whose novelty is +inf, or NaN for a stack with no valid channel."""
        sample_buffer = SlidingWindow(self.length_samples, self.stride_samples)
        get_stacks = cache(
            partial(build_channel_stacks, width=self.stack_channels, stride=self.stack_stride)
        )

        def build_windows(samples: np.ndarray) -> Windows:
            windows = sample_buffer.push(samples)  # (window, time, channel)
            stacks = get_stacks(samples.shape[1])

            is_valid = np.ones(windows.shape[::2], bool)  # (window, channel)
            has_missing = np.isnan(windows.min(initial=0))
            if has_missing:
                is_valid = np.isnan(windows).mean(axis=1) <= MAX_MISSING_FRACTION

            return Windows(
                novelty=np.where(is_valid[:, stacks].any(axis=2), np.inf, np.nan),
                compute_features=partial(self._compute_features, windows, stacks, has_missing),
                locate_channels=partial(_locate_channels, windows, stacks),
            )

        return build_windows

    def _compute_features(
        self,
        windows: np.ndarray,
        stacks: np.ndarray,
        has_missing: bool,
        window_indices: np.ndarray,
        stack_indices: np.ndarray,
    ) -> np.ndarray:
        """Return the features of (window, stack) pairs, with shape (pair, bin, frame, channel)."""
        bin_count, frame_count, channel_count = self.feature_shape
        shape = (len(window_indices), channel_count, frame_count, bin_count)
        features = np.empty(shape, np.float32)

        pairs = zip(features, window_indices, stacks[stack_indices], strict=True)
        for pair_features, window_index, channels in pairs:
            signals = windows[window_index].T[channels]
            if has_missing:
                signals = _fill_missing_samples(signals)
            self._write_spectrograms(pair_features, signals)
        return features.transpose(0, 3, 2, 1)

    def _write_spectrograms(self, levels: np.ndarray, signals: np.ndarray) -> None:
        """Write the spectrograms of `signals`, (channel, time), to `levels`, (channel, frame, bin).

        The signals are padded by reflection, so that there is one frame per frame hop. Each
        channel's levels are normalised to the range from 0 to 1.
        """
        overlap = max(0, self.frame_samples - self.frame_hop_samples)
        left_padding = overlap // 2
        right_padding = overlap - left_padding
        padded_signals = np.pad(signals, ((0, 0), (left_padding, right_padding)), "reflect")
        write_magnitudes(
            levels, padded_signals, self.frame_samples, self.frame_hop_samples, taper=np.hanning
        )

        if levels.mean() < 0.1:
            # Adding 1 in float32 would round away magnitudes as small as those of strain.
            np.log1p(levels, out=levels)
        else:
            # This is several times faster, because numpy vectorises log1p only for AVX-512.
            np.log(np.add(levels, 1, out=levels), out=levels)

        levels -= levels.min(axis=(1, 2), keepdims=True)
        levels /= np.maximum(levels.max(axis=(1, 2), keepdims=True), np.finfo(np.float32).tiny)


def _convert_to_float32(samples: np.ndarray) -> np.ndarray:
    """Return `samples` as float32, with NaN for each magnitude of `MAX_INCREMENT` or more."""
    if not -MAX_INCREMENT < samples.min() <= samples.max() < MAX_INCREMENT:
        samples = np.where(np.abs(samples) < MAX_INCREMENT, samples, np.nan)
    return samples.astype(np.float32, copy=False)


def _fill_missing_samples(signals: np.ndarray) -> np.ndarray:
    """Replace NaN in `signals`, (channel, time), with the channel's mean, or 0 if it has none."""
    means = np.ma.masked_invalid(signals).mean(axis=1, keepdims=True).filled(0)
    return np.where(np.isnan(signals), means, signals).astype(np.float32)


def _locate_channels(
    windows: np.ndarray, stacks: np.ndarray, window_indices: np.ndarray, stack_indices: np.ndarray
) -> np.ndarray:
    """Locate each pair's event by the energy of the increments, which excludes any offset."""
    activity = np.nansum(np.square(np.diff(windows, axis=1)), axis=1)
    return locate_event_channels(activity, stacks, window_indices, stack_indices)
