"""The training task of `tunnel`.

It converts labelled recordings, a site's background and simulated signals to single-sensor clips,
so that one sampler can draw training strips from all of them.
"""

import logging
import math
from dataclasses import replace

import numpy as np

from calibration.data.clips import (
    LabelledClip,
    describe_clips,
    extract_background_clips,
    find_onsets,
    load_clips,
    simulate_point_source_clips,
    simulate_site_clips,
)
from calibration.data.split import list_groups
from calibration.scoring.evaluate import evaluate, iter_clip_cases
from calibration.scoring.score import Score
from calibration.scoring.thresholds import calibrate_thresholds
from edge.core.errors import DataError
from edge.model.loading import Model
from edge.model.manifest import Manifest
from edge.simulate.point_signals import HAMMER_KIND
from export.bundling import load_weights
from export.networks.tunnel import compute_peak_loss
from export.tasks.base import Task
from export.tasks.tunnel.examples import SensorStripSampler
from export.tasks.tunnel.recipe import TunnelRecipe
from export.training.checkpoint import LearningCurves
from export.training.fit import fit_causal_network

CALIBRATION_STRIP_COUNT = 256
# This offset is large enough that no simulated site is in both the training and validation sets.
VALIDATION_SEED_OFFSET = 10_000
# The number of training clips that are extracted from a site's background.
SITE_CLIP_COUNT = 1000
# The size of the simulated validation set, relative to the simulated training set.
VALIDATION_FRACTION = 0.15
# Labelled clips for fine-tuning are repeated up to at least this count, so that a few of them still
# have significant weight among the other clips.
MIN_ADDED_CLIPS = 200

log = logging.getLogger(__name__)


class TunnelTask(Task):
    """Trains the `tunnel` model, or fine-tunes an existing bundle of it."""

    recipe: TunnelRecipe
    recipe_type = TunnelRecipe
    supported_options = ("background", "from")

    def train_network(self) -> LearningCurves:
        """Train on the recorded clips, and also on simulated clips if the target is `hammer`."""
        recipe = self.recipe
        job = self.job
        settings = recipe.training
        should_train = self.prepare_network(recipe.new_network())
        if not self._is_target_simulated and (job.data_set is None or not settings.hold_out):
            raise DataError(
                f"targets has {recipe.network_targets!s:.200}, but the only simulated target is "
                f"{HAMMER_KIND}; others need --data, with training.hold_out = true"
            )
        if job.base_bundle:
            load_weights(job.base_bundle, self.network)
            settings = settings.with_fine_tuning_schedule()

        recorded_clips, validation_clips = self._load_recorded_clips()
        # Simulated clips are omitted for other targets, because a signal that the simulator labels
        # as harmless could be one of those targets.
        simulated_clips = []
        if self._is_target_simulated:
            simulated_clips = self._simulate_clips(settings.seed, count_fraction=1)
        if not validation_clips:
            self.is_validation_data_real = False
            validation_clips = self._simulate_clips(
                settings.seed + VALIDATION_SEED_OFFSET, VALIDATION_FRACTION
            )
        self._validation_clips = validation_clips
        log.info("validating on %s", describe_clips(validation_clips))

        self._sampler = SensorStripSampler(self.rng, recipe, recorded_clips, simulated_clips)
        if not should_train:
            return {}
        log.info("training on %s", describe_clips(recorded_clips + simulated_clips))
        return fit_causal_network(
            self.network, settings, self._sampler.draw_batch, compute_peak_loss
        )

    def draw_calibration_features(self) -> np.ndarray:
        """Draw new training strips, with shape (strip, group, frame, feature)."""
        features, _ = self._sampler.draw_batch(CALIBRATION_STRIP_COUNT)
        return features

    def tune_thresholds(self, model: Model) -> Manifest:
        """Use `training.threshold` or the base bundle's thresholds, without fitting them."""
        thresholds = dict.fromkeys(self.recipe.network_targets, self.recipe.training.threshold)
        min_thresholds = self.resolve_min_thresholds(thresholds)
        return calibrate_thresholds(model.manifest, min_thresholds, peaks=None)

    def score_validation_set(self, model: Model) -> Score:
        """Evaluate `model` on the held-out clips, or on simulated clips if there are none."""
        return evaluate(model, iter_clip_cases(model, self._validation_clips))

    def score_test_set(self, model: Model) -> Score | None:
        """Return None if `training.hold_out` is false, because training can use the test files."""
        return super().score_test_set(model) if self.recipe.training.hold_out else None

    def as_image(self, features: np.ndarray) -> np.ndarray:
        """Return the levels relative to the short-term floor, with shape (band, frame)."""
        return features[..., ::2].swapaxes(1, 2).reshape(self.recipe.front_end.band_count, -1)

    @property
    def _is_target_simulated(self) -> bool:
        """Whether the network's only target is the one that the simulator generates."""
        return self.recipe.network_targets == [HAMMER_KIND]

    def _load_recorded_clips(self) -> tuple[list[LabelledClip], list[LabelledClip]]:
        """Return the training and validation clips of the job's recordings. Either can be empty."""
        job = self.job
        front_end = self.recipe.front_end
        training_clips: list[LabelledClip] = []
        validation_clips: list[LabelledClip] = []
        if job.background and job.held_out:
            training_clips = extract_background_clips(
                self.rng, job.background, front_end, SITE_CLIP_COUNT
            )
            validation_clips = extract_background_clips(
                self.rng, job.held_out, front_end, SITE_CLIP_COUNT // 4
            )

        data_set = job.data_set
        if data_set is None:
            return training_clips, validation_clips

        if job.base_bundle and self._is_target_simulated:
            clips = load_clips(data_set.train, front_end, data_set.rate_hz, data_set.spacing_m)
            self.split_groups[0] = list_groups(clips)
            marked_clips = [_mark_nuisance_onsets(clip, front_end.rate_hz) for clip in clips]
            repeat_count = math.ceil(MIN_ADDED_CLIPS / max(1, len(clips)))
            training_clips += marked_clips * repeat_count
            self.is_validation_data_real = False
        else:
            should_hold_out = self.recipe.training.hold_out
            files = data_set.train if should_hold_out else data_set.train + data_set.test
            clips = load_clips(files, front_end, data_set.rate_hz, data_set.spacing_m)
            if should_hold_out:
                clips, validation_clips = self.split_examples(clips, self.recipe.network_targets)
            self.split_groups[0] = list_groups(clips)
            # A simulated event in the background could resemble one of the recorded targets.
            training_clips = [clip for clip in training_clips if not clip.spans] + clips
        return training_clips, validation_clips

    def _simulate_clips(self, seed: int, count_fraction: float) -> list[LabelledClip]:
        """Simulate `count_fraction` of the recipe's `simulated_sites` and `sounds`."""
        front_end = self.recipe.front_end
        site_count = round(count_fraction * self.recipe.training.simulated_sites)
        source_count = round(count_fraction * self.recipe.training.sounds)
        site_clips = simulate_site_clips(seed, front_end, site_count)
        return site_clips + simulate_point_source_clips(self.rng, front_end.rate_hz, source_count)


def _mark_nuisance_onsets(clip: LabelledClip, rate_hz: float) -> LabelledClip:
    """Label the sharpest onsets of a clip that has no spans as nuisances.

    Those onsets caused the clip's nuisance alarm, and the sampler draws most strips near onsets.
    """
    if clip.spans:
        return clip
    onset_indices = find_onsets(clip.samples, 0, len(clip.samples), rate_hz)
    onsets = tuple(("nuisance", onset_index) for onset_index in onset_indices)
    spans = (("nuisance", 0, len(clip.samples)),)
    return replace(clip, onsets=onsets, spans=spans)
