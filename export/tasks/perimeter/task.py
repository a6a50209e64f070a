"""The `Task` that trains the `perimeter` model.

Training always uses simulated threats. It can also use public recordings, a site's recorded
background, labelled recordings, and the clips of alarms that operators have labelled.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from calibration.data.inventory import drop_short_files
from calibration.data.labels import BACKGROUND
from calibration.scoring.score import Score
from calibration.scoring.thresholds import PeakLogits, apply_confirmation, calibrate_thresholds
from edge import Model
from edge.core.errors import DataError
from edge.front_ends.perimeter_scorer import CUES
from edge.model.loading import StreamingModel
from edge.model.manifest import Manifest
from edge.simulate.line_signals import THREAT_LABELS
from export.bundling import find_matching_shipped_bundle, load_weights
from export.networks.causal import CausalNetwork
from export.networks.perimeter import add_site_head_outputs, compute_strip_loss
from export.networks.streaming import StreamingNetwork
from export.quantise.convert import unwrap_custom_module
from export.tasks.base import Task
from export.tasks.perimeter import public_recordings
from export.tasks.perimeter.backgrounds import extract_recorded_backgrounds, simulate_backgrounds
from export.tasks.perimeter.examples import (
    PUBLIC_BACKGROUND_PROBABILITY,
    SITE_BACKGROUND_PROBABILITY,
    Backgrounds,
    LineStripSampler,
)
from export.tasks.perimeter.labelled_nuisances import LabelledNuisance, extract_nuisances
from export.tasks.perimeter.recipe import PerimeterRecipe
from export.tasks.perimeter.recorded import RecordedStripSampler
from export.tasks.perimeter.source_powers import simulate_source_powers
from export.tasks.perimeter.strips import Strip, add_site_head_targets, build_batch
from export.training.checkpoint import LearningCurves
from export.training.fit import Batch, fit_causal_network
from export.training.loading import iter_seeded_batches, repeat_batches

# The labels that the simulator generates, in the order of the shipped model's outputs.
SIMULATED_LABELS = tuple(dict.fromkeys(THREAT_LABELS.values()))
# The number of strips from which the int8 quantisation ranges are estimated.
CALIBRATION_STRIP_COUNT = 96
VALIDATION_BATCH_SIZE = 32
# The numbers of sources and sites that are simulated for validation, relative to training.
VALIDATION_FRACTION = 0.15
# Fine-tuning simulates only this fraction of the recipe's sites, because the initial model has
# already been trained on simulated backgrounds.
FINE_TUNING_SITE_FRACTION = 0.25


class PerimeterTask(Task):
    """Trains a causal network on strips, either from random weights or by fine-tuning a model."""

    recipe: PerimeterRecipe
    recipe_type = PerimeterRecipe
    supported_options = ("background", "from", "sounds")
    image_row_label = "Cell"

    def train_network(self) -> LearningCurves:
        """Prepare the strip samplers and the validation batches, and train the network.

        The network gains a site head if the job has clips that are labelled as nuisances.

        Raises:
            DataError: A target has neither simulated nor recorded examples, or the data is
                unsuitable.
        """
        settings = self.recipe.training
        label_count = len(self.recipe.targets)
        network = self.recipe.new_network()
        if self.job.data_set is None and not self._can_simulate_all_targets():
            raise DataError(
                f"targets is {list(self.recipe.targets)!s:.200}, but the simulated threats are "
                f"{', '.join(SIMULATED_LABELS)}; others need --data"
            )
        # All samplers share this generator, so that one seed determines a whole batch.
        self._sampler_rng = self.rng.spawn(1)[0]
        training_backgrounds, validation_backgrounds = self._load_backgrounds()
        recorded_sampler = self._create_recorded_sampler()

        source_count = settings.sounds
        site_count = settings.simulated_sites
        is_fine_tuning = self._load_initial_weights(network)
        if is_fine_tuning:
            settings = settings.with_fine_tuning_schedule()
            source_count = min(source_count, settings.site_sounds)
            site_count = round(FINE_TUNING_SITE_FRACTION * site_count)

        self._nuisances = self._extract_labelled_nuisances()
        base_network = None
        if self._nuisances:
            base_network = copy.deepcopy(network).eval()
            add_site_head_outputs(unwrap_custom_module(network), label_count)
        should_train = self.prepare_network(network)

        training_sampler = self._create_simulated_sampler(
            source_count, site_count, training_backgrounds, self._nuisances
        )
        self._draw_functions: list[Callable[[], Strip]] = [training_sampler.draw_strip]
        if recorded_sampler:
            # Recorded strips are half of each batch. If the data has labelled alarm clips, which
            # are usually few, they are a quarter.
            simulated_per_recorded = 3 if self.job.labelled_clips else 1
            self._draw_functions *= simulated_per_recorded
            self._draw_functions.append(recorded_sampler.draw_strip)

        if recorded_sampler and recorded_sampler.validation_strips:
            validation_strips = recorded_sampler.validation_strips
        else:
            self.is_validation_data_real = False
            validation_sampler = self._create_simulated_sampler(
                source_count=round(VALIDATION_FRACTION * source_count),
                site_count=round(VALIDATION_FRACTION * site_count),
                recorded_backgrounds=validation_backgrounds,
            )
            validation_strips = [
                validation_sampler.draw_strip() for _ in range(settings.validation_examples)
            ]
        self._validation_batches = self._build_validation_batches(validation_strips)
        if not should_train:
            return {}

        use_count = 1 if is_fine_tuning else settings.example_uses
        new_batches = iter_seeded_batches(
            self._sampler_rng,
            partial(self._draw_batch, settings.batch_size),
            batch_count=math.ceil(settings.epochs * settings.batches_per_epoch / use_count),
        )
        batches = repeat_batches(new_batches, use_count)
        cue_count = len(CUES) * self.recipe.front_end.accumulates_evidence
        compute_loss = partial(compute_strip_loss, label_count, cue_count, base_network)
        return fit_causal_network(network, settings, lambda _size: next(batches), compute_loss)

    def extend_manifest(self, manifest: Manifest) -> Manifest:
        """Add the channel ranges of the labelled nuisances, in which the site head applies."""
        if not self._nuisances:
            return manifest
        channel_ranges = sorted({nuisance.channel_range for nuisance in self._nuisances})
        return replace(
            manifest,
            site_head_ranges=tuple(channel_ranges),
            line_channels=self._nuisances[0].line_channel_count,
        )

    def draw_calibration_features(self) -> np.ndarray:
        """Return the features of new training strips, with shape (strip, cell, frame, feature)."""
        features, _ = self._draw_batch(CALIBRATION_STRIP_COUNT)
        return features

    def tune_thresholds(self, model: Model) -> Manifest:
        """Set thresholds that limit the fraction of validation strips that have a false hit."""
        settings = self.recipe.training
        if self.job.background is not None:
            default_thresholds = settings.site_lowest_thresholds
        else:
            default_thresholds = settings.lowest_thresholds

        batch_peaks = []
        for features, target_values in self._validation_batches:
            _, negative_peaks = _compute_peak_logits(model, features, target_values)
            batch_peaks.append(negative_peaks)
        logits = np.concatenate(batch_peaks)
        peaks = PeakLogits(
            logits=logits,
            is_threat=np.zeros(len(logits), bool),
            false_positive_rate=settings.false_window_fraction,
        )
        min_thresholds = self.resolve_min_thresholds(default_thresholds)
        return calibrate_thresholds(model.manifest, min_thresholds, peaks)

    def score_validation_set(self, model: Model) -> Score:
        """Score each validation strip as one example, using each label's peak logit."""
        score = Score()
        label_count = len(self.recipe.targets)
        for features, target_values in self._validation_batches:
            has_threat = (target_values[..., :label_count] == 1).any(axis=(1, 2))
            threat_peaks, negative_peaks = _compute_peak_logits(model, features, target_values)
            peak_logits = np.maximum(threat_peaks, negative_peaks)
            score.add_windows(model.manifest, has_threat, peak_logits, features)
        return score

    def as_image(self, features: np.ndarray) -> np.ndarray:
        """Average one strip's `features`, (cell, frame, feature), to an image, (cell, frame)."""
        return features.mean(axis=2)

    def _can_simulate_all_targets(self) -> bool:
        return set(self.recipe.targets) <= set(SIMULATED_LABELS)

    def _load_backgrounds(self) -> list[list[np.ndarray]]:
        """Return the recorded backgrounds for training and for validation.

        They are the site's if it has any, and otherwise the railway records of `--sounds`.
        """
        job = self.job
        front_end = self.recipe.front_end
        if job.background and job.held_out:
            return [
                extract_recorded_backgrounds(self.rng, front_end, background)
                for background in (job.background, job.held_out)
            ]
        if not job.sounds_directory:
            return [[], []]

        splits = public_recordings.split_railway_records(
            job.sounds_directory, self.recipe.training.validation_groups
        )
        self.split_groups = [tuple(paths_by_name) for paths_by_name in splits]
        return [
            public_recordings.measure_railway_backgrounds(front_end, list(paths_by_name.values()))
            for paths_by_name in splits
        ]

    def _extract_labelled_nuisances(self) -> list[LabelledNuisance]:
        job = self.job
        nuisance_clips = [file for file in job.labelled_clips if file.labels == {BACKGROUND}]
        channel_count = job.background.info.channel_count if job.background else None
        return extract_nuisances(nuisance_clips, self.recipe.front_end, channel_count)

    def _create_recorded_sampler(self) -> RecordedStripSampler | None:
        """Create a sampler of the job's labelled recordings, or return None if it has none."""
        if not self.job.inventory:
            return None
        data_set = drop_short_files(self.job.inventory, self.recipe.front_end)
        # When fine-tuning a given bundle, all recordings are used for training, provided that
        # simulated strips can validate every target.
        should_train_on_all = self.job.base_bundle and self._can_simulate_all_targets()
        split_excerpts = None if should_train_on_all else self.split_examples
        return RecordedStripSampler(self._sampler_rng, self.recipe, data_set, split_excerpts)

    def _create_simulated_sampler(
        self,
        source_count: int,
        site_count: int,
        recorded_backgrounds: Sequence[np.ndarray],
        labelled_nuisances: Sequence[LabelledNuisance] = (),
    ) -> LineStripSampler:
        """Simulate new sources and at least one site, and create a sampler that mixes them."""
        front_end = self.recipe.front_end
        spacing_m = self.job.background.info.spacing_m if self.job.background else None
        cell_m = spacing_m * front_end.count_cell_channels(spacing_m) if spacing_m else None

        sources = simulate_source_powers(self.rng, front_end, source_count, cell_m)
        if self.job.sounds_directory:
            sources += public_recordings.measure_recorded_sources(
                self.rng, front_end, self.job.sounds_directory, source_count
            )
        backgrounds = Backgrounds(
            simulated=simulate_backgrounds(self.rng, front_end, max(1, site_count)),
            recorded=recorded_backgrounds,
            recorded_probability=(
                SITE_BACKGROUND_PROBABILITY
                if self.job.background
                else PUBLIC_BACKGROUND_PROBABILITY
            ),
        )
        return LineStripSampler(
            self._sampler_rng,
            front_end,
            target_labels=self.recipe.targets,
            sources=sources,
            backgrounds=backgrounds,
            labelled_nuisances=labelled_nuisances,
        )

    def _load_initial_weights(self, network: StreamingNetwork) -> bool:
        """Load any trained weights into `network`, and return whether there were any.

        The weights come from the job's base bundle. Without one, a job that has a site's data
        starts from the shipped model.
        """
        if self.job.base_bundle:
            load_weights(self.job.base_bundle, network)
            return True
        if not (self.job.inventory or self.job.background) or self.has_custom_layers:
            return False
        assert isinstance(network, CausalNetwork)
        return _load_shipped_weights(self.recipe, network)

    def _build_validation_batches(self, strips: Sequence[Strip]) -> list[Batch]:
        batches = []
        for start_index in range(0, len(strips), VALIDATION_BATCH_SIZE):
            batch_strips = strips[start_index : start_index + VALIDATION_BATCH_SIZE]
            batches.append(build_batch(self.recipe.front_end, self.recipe.targets, batch_strips))
        return batches

    def _draw_batch(self, strip_count: int) -> Batch:
        """Draw a training batch of `strip_count` strips, cycling through `_draw_functions`."""
        strips = []
        for strip_index in range(strip_count):
            draw_strip = self._draw_functions[strip_index % len(self._draw_functions)]
            strips.append(draw_strip())
        if self._nuisances:
            strips = [add_site_head_targets(strip, len(self.recipe.targets)) for strip in strips]
        return build_batch(self.recipe.front_end, self.recipe.targets, strips)


@torch.no_grad()
def _load_shipped_weights(recipe: PerimeterRecipe, network: CausalNetwork) -> bool:
    """Load the shipped model's weights into `network`, or return False if they do not match it.

    The recipe's targets may differ from the shipped model's. The outputs of a target that the
    shipped model lacks retain their random initial weights.
    """
    shipped_recipe = replace(recipe, targets=SIMULATED_LABELS)
    shipped_network = shipped_recipe.build_causal_network(
        recipe.front_end.count_network_outputs(SIMULATED_LABELS)
    )
    bundle = find_matching_shipped_bundle(shipped_recipe, shipped_network)
    if not bundle:
        return False
    load_weights(bundle, shipped_network)
    network.layers = shipped_network.layers
    network.neck = shipped_network.neck

    parameter_pairs = zip(network.head.parameters(), shipped_network.head.parameters(), strict=True)
    for parameter, shipped_parameter in parameter_pairs:
        # The logits and the ages precede the cues.
        label_outputs = parameter[: 2 * len(recipe.targets)].unflatten(0, (2, -1))
        shipped_outputs = shipped_parameter[: 2 * len(SIMULATED_LABELS)].unflatten(0, (2, -1))
        parameter[2 * len(recipe.targets) :] = shipped_parameter[2 * len(SIMULATED_LABELS) :]
        for label_index, label in enumerate(recipe.targets):
            if label in SIMULATED_LABELS:
                label_outputs[:, label_index] = shipped_outputs[:, SIMULATED_LABELS.index(label)]
    return True


def _compute_peak_logits(
    model: Model, features: np.ndarray, target_values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run `model` on a batch one hop at a time, and return its highest confirmed logits.

    Args:
        model: The model to run.
        features: The features, with shape (strip, cell, frame, feature).
        target_values: The targets, with shape (strip, cell, hop, output).

    Returns:
        The peaks at or near a threat, and the peaks where the target is 0. Both have shape
        (strip, label), and are -1000 if the strip has no such cell.
    """
    assert isinstance(model, StreamingModel)
    strip_count, cell_count, hop_count, _ = target_values.shape
    label_count = len(model.manifest.labels)
    stream = model.open_stream(strip_count, cell_count)
    hop_features = np.split(features, hop_count, axis=2)
    outputs = np.stack([stream(np.ascontiguousarray(hop)) for hop in hop_features], axis=2)
    logits = outputs[..., :label_count]
    apply_confirmation(np.moveaxis(logits, 2, 0), model.manifest)

    label_targets = target_values[..., :label_count]
    has_threat = (label_targets == 1).any(axis=(1, 2), keepdims=True)
    is_near_threat = (label_targets != 0) & has_threat
    threat_peaks = logits.max(axis=(1, 2), where=is_near_threat, initial=-1000)
    negative_peaks = logits.max(axis=(1, 2), where=label_targets == 0, initial=-1000)
    return threat_peaks, negative_peaks
