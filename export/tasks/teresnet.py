"""The recipe and the training task of `teresnet-paper`, which implements TEResNet.

The paper trains on fixed windows. Labelled clips are usually longer than a window, so new windows
are drawn from them for each epoch.
"""

import logging
import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.fft import next_fast_len

from calibration.data.clips import LabelledClip, describe_clips, load_clips, simulate_site_clips
from calibration.data.split import list_groups, validate_targets
from calibration.scoring.evaluate import evaluate, iter_clip_cases
from calibration.scoring.score import Score
from calibration.scoring.thresholds import calibrate_thresholds, compute_peak_logits
from edge.core.settings import Positive
from edge.front_ends.feature_extractor import FeatureExtractor
from edge.front_ends.teresnet import TeresnetFrontEnd
from edge.model.loading import Model
from edge.model.manifest import Manifest, Probability
from export.networks.layers import PooledClassifier
from export.networks.teresnet import TeresnetSettings, build_teresnet
from export.recipe import ExampleCount, Recipe, TrainingSettings
from export.tasks.base import Task
from export.training.augment import apply_random_response
from export.training.checkpoint import LearningCurves
from export.training.fit import Batch, fit_epochs

# An excerpt is WINDOWS_PER_EXCERPT consecutive windows of one clip. The front end processes
# EXCERPTS_PER_DRAW excerpts at a time.
EXCERPTS_PER_DRAW = 128
WINDOWS_PER_EXCERPT = 6
# The ring-down and the rebounds of a blow last about this long after its span ends.
TAIL_S = 1.0
# The fractions of excerpts that are drawn near a target's onset and near a nuisance's onset. The
# remaining excerpts are drawn from any part of any clip.
TARGET_FRACTION = 0.35
NUISANCE_FRACTION = 0.35
CALIBRATION_EXCERPT_COUNT = 256
SIMULATED_SITE_COUNT = 120

log = logging.getLogger(__name__)


class TeresnetTraining(TrainingSettings, frozen=True, kw_only=True):
    """The `training` table of `teresnet-paper`."""

    examples_per_epoch: ExampleCount
    """The number of excerpts that are drawn for each epoch."""
    min_post_onset_s: Positive = msgspec.field(name="heard_s")
    """A window is a positive example if it contains an onset and this duration after it."""
    tails_are_background: bool = False
    """Whether the other windows that overlap a blow are negative examples, or are ignored."""
    augment: bool = False
    """Whether each excerpt is filtered with a random frequency response."""
    threshold: Probability | None = None
    """A fixed alarm threshold. With it, only groups named in `validation_groups` are held out."""


class TeresnetRecipe(Recipe, frozen=True, kw_only=True):
    """The keys of a recipe whose front end is `window-stft`."""

    front_end: TeresnetFrontEnd
    network: TeresnetSettings
    training: TeresnetTraining

    def __post_init__(self) -> None:
        front_end = self.front_end
        min_post_onset_s = self.training.min_post_onset_s
        if min_post_onset_s * front_end.rate_hz >= front_end.window_samples:
            raise ValueError(
                f"training.heard_s must be shorter than the {front_end.window_s:g} s window, got "
                f"{min_post_onset_s:g}"
            )

    def build_default_network(self, has_background: bool) -> PooledClassifier:
        """Build TEResNet. Its labels are independent, so `has_background` has no effect."""
        return build_teresnet(self.network, self.front_end.feature_shape, len(self.targets))


class _ClipExcerpt(NamedTuple):
    """The location of an excerpt: its clip, and the index of its first sample in that clip."""

    clip: LabelledClip
    start_index: int


class WindowSampler:
    """Draws labelled windows from clips, mostly near the onsets of targets and nuisances.

    Args:
        recipe: Defines the front end, the targets and the augmentation.
        clips: Single-sensor clips at the front end's sample rate.
        rng: The generator for the choice of excerpts and for their augmentation.
    """

    def __init__(
        self, recipe: TeresnetRecipe, clips: Sequence[LabelledClip], rng: np.random.Generator
    ) -> None:
        self._recipe = recipe
        self._clips = clips
        self._rng = rng
        front_end = recipe.front_end
        self._excerpt_samples = (
            front_end.window_samples + (WINDOWS_PER_EXCERPT - 1) * front_end.hop_samples
        )

        self._target_onsets: list[tuple[LabelledClip, int]] = []
        self._nuisance_onsets: list[tuple[LabelledClip, int]] = []
        for clip in clips:
            for label, onset_index in clip.onsets:
                onsets = self._target_onsets if label in recipe.targets else self._nuisance_onsets
                onsets.append((clip, onset_index))

    def draw_batch(self, excerpt_count: int) -> Batch:
        """Draw the windows of `excerpt_count` excerpts, rounded up to whole `EXCERPTS_PER_DRAW`.

        If every clip is exactly one window long, as in the paper's data, this returns all the clips
        without augmentation.

        Returns:
            The features, with shape (window, frame, bin), and the target values, with shape
            (window, target). A target value is 1, 0, or NaN if the loss must ignore it.
        """
        window_samples = self._recipe.front_end.window_samples
        if all(len(clip.samples) == window_samples for clip in self._clips):
            return self._whole_clip_batch

        draw_count = math.ceil(excerpt_count / EXCERPTS_PER_DRAW)
        batches = [self._draw_windows() for _ in range(draw_count)]
        features, target_values = zip(*batches, strict=True)
        return np.concatenate(features), np.concatenate(target_values)

    @cached_property
    def _whole_clip_batch(self) -> Batch:
        """A batch in which each clip is one window."""
        front_end = self._recipe.front_end
        targets = self._recipe.targets
        extractor = FeatureExtractor(front_end, front_end.rate_hz, len(self._clips))
        windows = extractor.push(np.column_stack([clip.samples for clip in self._clips]))
        target_values = [[target in clip.labels for target in targets] for clip in self._clips]
        return windows.compute_all_features(), np.array(target_values, np.float32)

    def _draw_windows(self) -> Batch:
        """Draw `EXCERPTS_PER_DRAW` excerpts, and return their valid and labelled windows."""
        recipe = self._recipe
        excerpts = [self._choose_excerpt() for _ in range(EXCERPTS_PER_DRAW)]
        waveforms = np.array([self._read_samples(excerpt) for excerpt in excerpts])
        if recipe.training.augment:
            is_harmless = [excerpt.clip.labels.isdisjoint(recipe.targets) for excerpt in excerpts]
            waveforms = _filter_randomly(self._rng, waveforms, np.array(is_harmless))

        # The front end processes each excerpt as one channel.
        extractor = FeatureExtractor(recipe.front_end, recipe.front_end.rate_hz, len(excerpts))
        windows = extractor.push(waveforms.T)
        target_values = np.array([self._compute_target_values(excerpt) for excerpt in excerpts])
        target_values = target_values.transpose(1, 0, 2)  # (window, excerpt, target)

        is_usable = ~np.isnan(windows.novelty) & ~np.isnan(target_values).all(axis=2)
        usable_indices = np.nonzero(is_usable)
        return windows.compute_features(*usable_indices), target_values[usable_indices]

    def _choose_excerpt(self) -> _ClipExcerpt:
        """Choose an excerpt near a target's onset, near a nuisance's onset, or anywhere."""
        rng = self._rng
        category_draw = rng.random()
        onsets = self._target_onsets if category_draw < TARGET_FRACTION else self._nuisance_onsets
        if onsets and category_draw < TARGET_FRACTION + NUISANCE_FRACTION:
            clip, onset_index = onsets[rng.integers(len(onsets))]
            start_index = int(onset_index - rng.uniform(0.1, 0.85) * self._excerpt_samples)
        else:
            clip = self._clips[int(rng.integers(len(self._clips)))]
            start_index = int(rng.integers(len(clip.samples))) - self._excerpt_samples // 2

        max_start_index = len(clip.samples) - self._excerpt_samples
        return _ClipExcerpt(clip, max(0, min(start_index, max_start_index)))

    def _read_samples(self, excerpt: _ClipExcerpt) -> np.ndarray:
        """Return the samples of `excerpt`. A short clip is extended with its last sample."""
        sample_indices = np.arange(excerpt.start_index, excerpt.start_index + self._excerpt_samples)
        return excerpt.clip.samples.take(sample_indices, mode="clip")

    def _compute_target_values(self, excerpt: _ClipExcerpt) -> np.ndarray:
        """Return the target values of `excerpt`, with shape (window, target)."""
        targets = self._recipe.targets
        front_end = self._recipe.front_end
        settings = self._recipe.training
        window_starts = excerpt.start_index + np.arange(WINDOWS_PER_EXCERPT) * front_end.hop_samples
        window_stops = window_starts + front_end.window_samples
        target_values = np.zeros((WINDOWS_PER_EXCERPT, len(targets)), np.float32)

        for label, span_start, span_stop in excerpt.clip.spans:
            if label in targets and not settings.tails_are_background:
                tail_stop = span_stop + TAIL_S * front_end.rate_hz
                overlaps_blow = (window_stops > span_start) & (window_starts < tail_stop)
                target_values[overlaps_blow, targets.index(label)] = np.nan

        for label, onset_index in excerpt.clip.onsets:
            if label in targets:
                min_window_stop = onset_index + settings.min_post_onset_s * front_end.rate_hz
                is_positive = (window_starts <= onset_index) & (window_stops >= min_window_stop)
                target_values[is_positive, targets.index(label)] = 1
        return target_values


def _filter_randomly(
    rng: np.random.Generator, waveforms: np.ndarray, is_harmless: np.ndarray
) -> np.ndarray:
    """Apply a random frequency response to each of `waveforms`, (excerpt, time).

    This simulates a sensor at another position. Filtering by FFT is circular, so it is applied to
    the increments, which have no large step between their two ends.
    """
    sample_count = waveforms.shape[1]
    fft_length = next_fast_len(sample_count, real=True)
    increments = np.diff(waveforms, prepend=waveforms[:, :1])
    padded_increments = np.pad(increments, ((0, 0), (0, fft_length - sample_count)))
    filtered_increments = apply_random_response(rng, padded_increments, is_harmless, fft_length)
    return np.cumsum(filtered_increments[:, :sample_count], axis=1)


class TeresnetTask(Task):
    """Trains TEResNet on labelled recordings or on simulated sites."""

    recipe: TeresnetRecipe
    recipe_type = TeresnetRecipe

    def train_network(self) -> LearningCurves:
        """Train on clips. No recording is held out unless validation is needed or requested."""
        recipe = self.recipe
        settings = recipe.training
        data_set = self.job.data_set
        should_train = self.prepare_network(recipe.new_network())

        if data_set is None:
            clips = simulate_site_clips(settings.seed, recipe.front_end, SIMULATED_SITE_COUNT)
        else:
            clips = load_clips(
                data_set.train, recipe.front_end, data_set.rate_hz, data_set.spacing_m
            )

        if data_set and settings.threshold and not settings.validation_groups:
            validate_targets(clips, recipe.targets)
            training_clips = clips
            self._validation_clips = clips
            self.split_groups[0] = list_groups(clips)
            self.evaluation_split = "training"
        else:
            training_clips, self._validation_clips = self.split_examples(clips, recipe.targets)
            log.info("validating on %s", describe_clips(self._validation_clips))

        self._sampler = WindowSampler(recipe, training_clips, self.rng)
        if not should_train:
            return {}
        log.info("training on %s", describe_clips(training_clips))
        draw_epoch = partial(self._sampler.draw_batch, settings.examples_per_epoch)
        return fit_epochs(self.network, settings, draw_epoch)

    def draw_calibration_features(self) -> np.ndarray:
        """Draw the windows of new excerpts from the training clips."""
        features, _ = self._sampler.draw_batch(CALIBRATION_EXCERPT_COUNT)
        return features

    def tune_thresholds(self, model: Model) -> Manifest:
        """Use `training.threshold`, or else fit a threshold of at least 0.5 on validation clips."""
        fixed_threshold = self.recipe.training.threshold
        peaks = None
        if not fixed_threshold:
            peaks = compute_peak_logits(model, iter_clip_cases(model, self._validation_clips))
        min_thresholds = dict.fromkeys(self.recipe.targets, fixed_threshold or 0.5)
        return calibrate_thresholds(model.manifest, min_thresholds, peaks)

    def score_validation_set(self, model: Model) -> Score:
        """Evaluate `model` on the held-out clips, or on the training clips if there are none."""
        return evaluate(model, iter_clip_cases(model, self._validation_clips))

    def as_image(self, features: np.ndarray) -> np.ndarray:
        """Transpose `features` from (frame, bin) to (bin, frame)."""
        return features.T
