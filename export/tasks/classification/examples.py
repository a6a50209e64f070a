"""Reads windows from labelled excerpts on demand, and converts them to batches of features.

The data set therefore does not need to fit in memory. The features come from the runtime's front
end, so that they are the same in training and in deployment.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from scipy.fft import next_fast_len

from calibration.data.excerpts import Excerpt
from calibration.data.labels import BACKGROUND
from calibration.data.resampling import resample_to_model_rate
from edge.front_ends.feature_extractor import FeatureExtractor
from export.tasks.classification.recipe import ClassificationRecipe
from export.training import augment
from export.training.fit import Batch

# The size of the sample cache. Excerpts that do not fit are read from disk again in each epoch.
CACHE_BYTES = 700 << 20
# With a GPU, the front end would be the bottleneck, so features that are not augmented are also
# cached, in up to this fraction of the physical memory.
FEATURE_CACHE_MEMORY_FRACTION = 0.25
# The minimum fraction of background windows in a class-balanced epoch.
BACKGROUND_FRACTION = 0.35
# The largest relative change of frequency.
MAX_PITCH_SHIFT = 0.12
# The fraction of augmented windows to which `augment.add_faults` is applied.
FAULT_PROBABILITY = 0.35


class _Region(NamedTuple):
    """The samples from which the windows of one excerpt are cut."""

    samples: np.ndarray
    """Samples at the model's rate, with shape (time, channel)."""
    start_indices: np.ndarray
    """The rows of `samples` at which a window can start."""
    channel: int
    """The column of `samples` that holds the excerpt's channel."""


class ExcerptReader:
    """Reads and caches excerpts. Several `ClassificationSampler` objects can share one reader.

    Args:
        recipe: Defines the model's sample rate, window length and stack width.
        rate_hz: The sample rate of the files that do not store one.

    Attributes:
        feature_cache: The features of each excerpt's middle window, which the samplers add.
        feature_cache_capacity: The entry count at which samplers stop adding to `feature_cache`.
            It is 0 without a GPU.
    """

    def __init__(self, recipe: ClassificationRecipe, rate_hz: float | None) -> None:
        self._front_end = recipe.front_end
        self._rate_hz = rate_hz
        self._region_cache: dict[Excerpt, _Region] = {}
        self._cached_bytes = 0

        self.feature_cache: dict[Excerpt, np.ndarray] = {}
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        max_float32_count = FEATURE_CACHE_MEMORY_FRACTION * memory_bytes / 4
        max_window_count = int(max_float32_count / np.prod(recipe.front_end.feature_shape))
        self.feature_cache_capacity = max_window_count if torch.cuda.is_available() else 0

    def read_window(
        self, excerpt: Excerpt, sample_count: int, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Return one stack of channels that includes the channel of `excerpt`.

        Args:
            excerpt: The excerpt to read.
            sample_count: The length of the result, at the model's rate.
            rng: Chooses the window's offsets in time and channel. If None, the window is the
                excerpt's middle one, centred on its channel.

        Returns:
            Samples with shape (channel, time), padded by reflection if the recording is too small.
        """
        region = self._read_region(excerpt)
        stack_channels = self._front_end.stack_channels
        if rng is None:
            start_index = region.start_indices[len(region.start_indices) // 2]
            first_channel = region.channel - stack_channels // 2
        else:
            jitter_samples = rng.integers(self._front_end.window_samples // 16 + 1)
            start_index = rng.choice(region.start_indices) + jitter_samples
            first_channel = region.channel - int(rng.integers(stack_channels))

        region_samples, region_channels = region.samples.shape
        start_index = np.clip(start_index, 0, max(0, region_samples - sample_count))
        first_channel = np.clip(first_channel, 0, max(0, region_channels - stack_channels))
        time_slice = slice(start_index, start_index + sample_count)
        channel_slice = slice(first_channel, first_channel + stack_channels)
        window = region.samples[time_slice, channel_slice].T

        if window.shape != (stack_channels, sample_count):
            channel_padding = (0, stack_channels - window.shape[0])
            time_padding = (0, sample_count - window.shape[1])
            window = np.pad(window, (channel_padding, time_padding), "symmetric")
        return window

    def _read_region(self, excerpt: Excerpt) -> _Region:
        """Return all the samples that a window of `excerpt` can use, from the cache if possible."""
        if excerpt in self._region_cache:
            return self._region_cache[excerpt]

        front_end = self._front_end
        recording = excerpt.file.open_recording(self._rate_hz)
        input_ratio = float(front_end.compute_input_ratio(recording.rate_hz))
        # The last window is extended by 20%, to allow for its jitter and its pitch shift.
        extended_window_samples = 1.2 * input_ratio * front_end.window_samples
        start_index = int(excerpt.start_indices[0])
        stop_index = min(
            recording.sample_count, int(excerpt.start_indices[-1] + extended_window_samples)
        )
        first_channel = max(0, excerpt.channel - front_end.stack_channels + 1)
        channel_slice = slice(first_channel, excerpt.channel + front_end.stack_channels)

        samples = recording.read_samples(range(start_index, stop_index), channel_slice)
        if input_ratio != 1:
            samples = resample_to_model_rate([samples], recording.rate_hz, front_end)
            samples = samples.astype(np.float32)
        region = _Region(
            samples=samples,
            start_indices=((excerpt.start_indices - start_index) / input_ratio).astype(int),
            channel=excerpt.channel - first_channel,
        )

        if self._cached_bytes + samples.nbytes <= CACHE_BYTES:
            self._cached_bytes += samples.nbytes
            self._region_cache[excerpt] = region
        return region


class ClassificationSampler:
    """Plans batches of windows, as functions that return features and class indices.

    A batch depends only on the seed, the epoch and its index in the epoch, so that an interrupted
    training run can be resumed. The features have shape (window, *feature_shape), and the class
    indices have shape (window,).

    Args:
        recipe: Defines the front end and the training settings.
        class_names: The classes in index order. Background is first, if it is present.
        excerpts: The excerpts to draw from. One whose label is not a class is background.
        excerpt_reader: Reads and caches the samples.
    """

    def __init__(
        self,
        recipe: ClassificationRecipe,
        class_names: Sequence[str],
        excerpts: Sequence[Excerpt],
        excerpt_reader: ExcerptReader,
    ) -> None:
        self._settings = recipe.training
        # A batch's windows pass through the front end as adjacent stacks that do not overlap.
        self._front_end = replace(recipe.front_end, stack_stride=recipe.front_end.stack_channels)
        self._excerpts = excerpts
        self._reader = excerpt_reader
        self.class_names = class_names
        self._has_background = class_names[0] == BACKGROUND
        class_indices = [
            class_names.index(excerpt.label) if excerpt.label in class_names else 0
            for excerpt in excerpts
        ]
        self._class_indices = np.array(class_indices)

    def plan_training_batches(self, epoch_index: int) -> list[Callable[[], Batch]]:
        """Return one function for each batch of the epoch `epoch_index`, which builds the batch."""
        settings = self._settings
        rng = np.random.default_rng([settings.seed, epoch_index])
        if settings.examples_per_epoch is None:
            excerpt_indices = rng.permutation(len(self._excerpts))
        else:
            excerpt_indices = rng.choice(
                len(self._excerpts),
                settings.examples_per_epoch,
                p=self._compute_balanced_probabilities(),
            )

        # The range stops one index early, so that the last batch is never a single window.
        split_points = range(settings.batch_size, len(excerpt_indices) - 1, settings.batch_size)
        index_batches = np.split(excerpt_indices, split_points)
        batch_count = len(index_batches)
        batch_rngs = rng.spawn(batch_count) if settings.augment else [None] * batch_count
        return [
            partial(self._build_batch, batch_indices, batch_rng)
            for batch_indices, batch_rng in zip(index_batches, batch_rngs, strict=True)
        ]

    def plan_evaluation_batches(self) -> list[Callable[[], Batch]]:
        """Return functions that build batches of each excerpt's middle window, in excerpt order."""
        excerpt_count = len(self._excerpts)
        batch_size = self._settings.batch_size
        split_points = range(batch_size, excerpt_count, batch_size)
        return [
            partial(self._build_batch, batch_indices, rng=None)
            for batch_indices in np.split(np.arange(excerpt_count), split_points)
        ]

    def _compute_balanced_probabilities(self) -> np.ndarray:
        """Return each excerpt's probability of being drawn, with shape (excerpt,).

        The classes are equally likely, except that background has at least `BACKGROUND_FRACTION`.
        """
        excerpt_counts = np.bincount(self._class_indices)
        class_weights = np.ones(len(excerpt_counts))
        if self._has_background:
            target_count = len(excerpt_counts) - 1
            background_odds = BACKGROUND_FRACTION / (1 - BACKGROUND_FRACTION)
            class_weights[0] = max(1, background_odds * target_count)

        weights = class_weights[self._class_indices] / excerpt_counts[self._class_indices]
        return weights / weights.sum()

    def _build_batch(self, excerpt_indices: np.ndarray, rng: np.random.Generator | None) -> Batch:
        """Read one window of each excerpt: an augmented one with `rng`, or else the middle one."""
        front_end = self._front_end
        class_indices = self._class_indices[excerpt_indices]
        excerpts = [self._excerpts[index] for index in excerpt_indices]
        feature_cache = self._reader.feature_cache
        if rng is None and all(excerpt in feature_cache for excerpt in excerpts):
            return np.stack([feature_cache[excerpt] for excerpt in excerpts]), class_indices

        sample_count = front_end.window_samples
        source_samples = sample_count
        if rng is not None:
            # Resampling from `source_samples` to `sample_count` shifts the pitch of the batch.
            sample_count = next_fast_len(sample_count, real=True)
            pitch_factor = 1 + rng.uniform(-1, 1) * MAX_PITCH_SHIFT
            source_samples = next_fast_len(round(sample_count * pitch_factor))

        waveforms = np.array(
            [self._reader.read_window(excerpt, source_samples, rng) for excerpt in excerpts]
        )
        if rng is not None:
            is_harmless = (class_indices == 0) & self._has_background
            waveforms = self._augment_waveforms(rng, waveforms, is_harmless, sample_count)

        # The extractor receives one window of a line, on which each excerpt is one stack.
        channel_waveforms = waveforms.reshape(-1, sample_count)[:, : front_end.window_samples]
        samples = np.ascontiguousarray(channel_waveforms.T)
        windows = FeatureExtractor(front_end, front_end.rate_hz, samples.shape[1]).push(samples)
        window_indices = np.zeros(len(excerpts), int)
        stack_indices = np.arange(len(excerpts))
        features = windows.compute_features(window_indices, stack_indices)

        if rng is None and len(feature_cache) < self._reader.feature_cache_capacity:
            feature_cache.update(zip(excerpts, features, strict=True))
        return features, class_indices

    def _augment_waveforms(
        self,
        rng: np.random.Generator,
        waveforms: np.ndarray,
        is_harmless: np.ndarray,
        sample_count: int,
    ) -> np.ndarray:
        """Randomise the frequency response and channel order of `waveforms`, and add faults.

        Args:
            rng: The batch's generator.
            waveforms: Samples with shape (window, channel, time).
            is_harmless: Whether each window is background, and so can receive severe faults.
            sample_count: The length to resample to, which shifts the pitch.

        Returns:
            A new array with shape (window, channel, `sample_count`).
        """
        window_count, channel_count, _ = waveforms.shape
        # Filtering by FFT is circular, so it is applied to the increments, which have no large step
        # between their two ends.
        float_dtype = np.result_type(waveforms, "f4")
        row_count = window_count * channel_count
        increments = np.diff(waveforms.reshape(row_count, -1).astype(float_dtype))
        increments = np.nan_to_num(np.pad(increments, ((0, 0), (1, 0)))).astype(np.float32)
        # No row is marked as harmless, which disables the high-frequency boost of harmless rows.
        increments = augment.apply_random_response(
            rng, increments, is_harmless=np.zeros(row_count, bool), sample_count=sample_count
        )
        augmented = np.cumsum(increments, axis=1).reshape(window_count, channel_count, sample_count)

        is_reversed = rng.random(window_count) < 0.5
        augmented[is_reversed] = augmented[is_reversed, ::-1]

        min_bandwidth_fraction = self._front_end.min_rate_hz / self._front_end.rate_hz
        for window_index in np.flatnonzero(rng.random(window_count) < FAULT_PROBABILITY):
            # A fault of the link or the laser affects every channel equally. It is simulated by
            # giving each channel a generator with the same seed.
            fault_seed = rng.integers(1 << 62)
            is_common_mode = rng.random() < 0.8
            for waveform in augmented[window_index]:
                augment.add_faults(
                    np.random.default_rng(fault_seed) if is_common_mode else rng,
                    waveforms=waveform[None],
                    is_harmless=is_harmless[window_index, None],
                    min_bandwidth_fraction=min_bandwidth_fraction,
                    probability_scale=2 if is_common_mode else 1,
                )
        return augmented
