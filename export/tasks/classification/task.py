"""The base training task for mutually exclusive classes.

It trains on labelled recordings, on a site's background or on the simulator. The `events` and
`aecnn-paper` tasks add only how their front ends are fitted to the data and plotted.
"""

import dataclasses
import hashlib
import logging
import math
from functools import partial
from typing import ClassVar

import msgspec
import numpy as np
from msgspec.structs import replace

from calibration.data.excerpts import Excerpt, find_excerpts
from calibration.data.inventory import Inventory, drop_short_files
from calibration.data.labels import BACKGROUND, LabelledFile
from calibration.data.layouts import DataSet
from calibration.data.split import list_groups
from calibration.scoring.evaluate import EvaluationCase, evaluate, file_cases
from calibration.scoring.score import Score
from calibration.scoring.thresholds import calibrate_gate, calibrate_thresholds, compute_peak_logits
from edge.commands.common import capture_stop_signals
from edge.core.errors import DataError
from edge.model.loading import Model
from edge.model.manifest import Manifest
from edge.simulate.events import THREAT_GENERATORS
from export.bundling import load_weights
from export.tasks.base import Task
from export.tasks.classification import data_sets, folds
from export.tasks.classification.examples import ClassificationSampler, ExcerptReader
from export.tasks.classification.metrics import (
    compute_joint_loss,
    evaluate_network,
    validate_class_order,
)
from export.tasks.classification.recipe import ClassificationFrontEnd, ClassificationRecipe
from export.training.checkpoint import Checkpoint, LearningCurves
from export.training.fit import (
    TEST_ACCURACY,
    VALIDATION_ACCURACY,
    VALIDATION_LOSS,
    fit_network,
    seed_generators,
)

# Quantisation is calibrated on about this many feature values, within the limits on the windows.
CALIBRATION_VALUE_COUNT = 1 << 24
MIN_CALIBRATION_WINDOWS = 200
MAX_CALIBRATION_WINDOWS = 1024
# The gate threshold is set on at most this many training files, and on all the validation files.
MAX_GATE_TRAINING_FILES = 1000
# In fine-tuning, the labelled excerpts are repeated up to this fraction of the simulated count.
ADDED_EXCERPT_FRACTION = 0.1

log = logging.getLogger(__name__)


class ClassificationTask(Task):
    """Trains a network that assigns one class to each window of a stack of channels."""

    recipe: ClassificationRecipe
    supported_options: ClassVar[tuple[str, ...]] = ("background", "sounds")

    def fit_front_end(
        self, rate_hz: float, sample_count: int, channel_count: int
    ) -> ClassificationFrontEnd:
        """Return the recipe's front end, adapted to the recordings.

        Args:
            rate_hz: The lowest sample rate of the recordings.
            sample_count: The length of the shortest recording that is not truncated, at `rate_hz`.
            channel_count: The smallest channel count of the recordings.

        Raises:
            DataError: The recordings are too short for the front end.
        """
        raise NotImplementedError

    def train_network(self) -> LearningCurves:
        """Take the classes from the data, and train the main network and that of each day fold."""
        data_set = self._prepare_data_set()
        self._data_set = data_set
        excerpts = find_excerpts(data_set.train, self.recipe.front_end, data_set)
        self.recipe = _resolve_targets(self.recipe, {excerpt.label for excerpt in excerpts})
        recipe = self.recipe
        self.is_validation_data_real &= not self._is_fine_tuning_simulated_classes

        self._noise_files: set[LabelledFile] = set()
        if all(excerpt.label in recipe.targets for excerpt in excerpts):
            if recipe.training.augment:
                log.warning("the data has no background, so simulated noise is used for that class")
                noise_files = data_sets.simulate_background_files(
                    self.scratch_directory, recipe, data_set
                )
                self._noise_files = set(noise_files)
                excerpts += find_excerpts(noise_files, recipe.front_end, data_set)
            else:
                log.warning("the data has no background, so this bundle will alarm on every window")
        self._has_background = any(excerpt.label not in recipe.targets for excerpt in excerpts)
        self._excerpt_reader = ExcerptReader(recipe, data_set.rate_hz)

        test_excerpts = []
        if recipe.training.test_each_epoch and not self.job.network_file:
            test_excerpts = find_excerpts(data_set.test, recipe.front_end, data_set)
        self._main_run = self._run_training("main", excerpts, test_excerpts)
        if test_excerpts:
            rows = [folds.format_fold_row(recipe.training, "Official", self._main_run)]
            rows += folds.evaluate_day_folds(
                recipe.training, excerpts + test_excerpts, self._run_training
            )
            self.report_tables[folds.FOLD_TITLE] = folds.FOLD_HEADER, rows

        self.network = self._main_run.network
        return self._main_run.curves

    def draw_calibration_features(self) -> np.ndarray:
        """Return the first batches of one additional training epoch."""
        settings = self.recipe.training
        values_per_window = int(np.prod(self.recipe.front_end.feature_shape))
        window_count = CALIBRATION_VALUE_COUNT // values_per_window
        window_count = int(np.clip(window_count, MIN_CALIBRATION_WINDOWS, MAX_CALIBRATION_WINDOWS))
        batch_count = math.ceil(window_count / settings.batch_size)

        sampler = self._create_sampler(self._main_run.training_excerpts)
        batch_builders = sampler.plan_training_batches(epoch_index=settings.epochs)
        return np.concatenate([build_batch()[0] for build_batch in batch_builders[:batch_count]])

    def tune_thresholds(self, model: Model) -> Manifest:
        """Fit the alarm and gate thresholds, if the recipe augments and there are harmless files.

        A gate or a higher threshold misses low-level threats, so the defaults are retained unless
        harmless files can show that stricter settings are needed.
        """
        has_harmless_file = any(
            file.labels.isdisjoint(self.recipe.targets) for file in self._data_set.train
        )
        if not (self.recipe.training.augment and has_harmless_file):
            return model.manifest

        training_cases = self._list_file_cases(model, self._main_run.training_excerpts)
        validation_cases = self._list_file_cases(model, self._main_run.validation_excerpts)
        peaks = compute_peak_logits(model, validation_cases)
        manifest = calibrate_thresholds(model.manifest, self.resolve_min_thresholds({}), peaks)

        # The gate has no trained weights, so training files are also valid evidence for it. They
        # can be the only files of a class with a steady level, which the gate could block.
        stride = len(training_cases) // MAX_GATE_TRAINING_FILES + 1
        gate_cases = validation_cases + training_cases[::stride]
        return calibrate_gate(model.with_manifest(manifest), gate_cases)

    def score_validation_set(self, model: Model) -> Score:
        """Evaluate `model` on the whole files that contain the validation excerpts."""
        excerpts, _ = self._split_added_noise(self._main_run.validation_excerpts)
        return evaluate(model, self._list_file_cases(model, excerpts))

    def score_added_simulated_set(self, model: Model) -> Score | None:
        """Evaluate `model` on the simulated noise that replaces a missing background class."""
        _, excerpts = self._split_added_noise(self._main_run.validation_excerpts)
        return evaluate(model, self._list_file_cases(model, excerpts)) if excerpts else None

    def score_test_set(self, model: Model) -> Score | None:
        """Evaluate `model` on the test files of `--data`, even if training used simulated clips."""
        data_set = self._data_set
        if self._is_fine_tuning_simulated_classes and self.job.data_set:
            data_set = self.job.data_set
        if not data_set.test:
            return None
        return evaluate(model, file_cases(model, data_set.test, data_set))

    @property
    def _is_fine_tuning_simulated_classes(self) -> bool:
        """Whether there is a base bundle, and its classes are exactly the simulator's threats."""
        has_simulated_classes = set(self.recipe.targets) == set(THREAT_GENERATORS)
        return self.job.base_bundle is not None and has_simulated_classes

    def _split_added_noise(self, excerpts: list[Excerpt]) -> tuple[list[Excerpt], list[Excerpt]]:
        """Return the `excerpts` of the data set, and those of the added simulated noise."""
        return (
            [excerpt for excerpt in excerpts if excerpt.file not in self._noise_files],
            [excerpt for excerpt in excerpts if excerpt.file in self._noise_files],
        )

    def _list_file_cases(self, model: Model, excerpts: list[Excerpt]) -> list[EvaluationCase]:
        """Return one evaluation case for each distinct file of `excerpts`."""
        files = dict.fromkeys(excerpt.file for excerpt in excerpts)
        return list(file_cases(model, files, self._data_set))

    def _create_sampler(self, excerpts: list[Excerpt]) -> ClassificationSampler:
        class_names = list(self.recipe.targets)
        if self._has_background:
            class_names.insert(0, BACKGROUND)
        return ClassificationSampler(self.recipe, class_names, excerpts, self._excerpt_reader)

    def _prepare_data_set(self) -> DataSet:
        """Return the recorded or simulated data set to split. This can replace `recipe`."""
        job = self.job
        if not self._is_fine_tuning_simulated_classes:
            if job.inventory:
                if not job.base_bundle:
                    self.fit_recipe_to_data(job.inventory)
                return drop_short_files(job.inventory, self.recipe.front_end)
            if job.base_bundle:
                raise DataError(
                    f"the classes of {job.base_bundle.model_id} differ from the simulator's "
                    f"({', '.join(THREAT_GENERATORS)}), so training it further needs --data"
                )

        generate_waveforms = data_sets.select_waveform_generator(self.recipe, job.sounds_directory)
        if job.background:
            return data_sets.simulate_data_set_on_background(
                self.scratch_directory, self.recipe, job.background, generate_waveforms
            )
        return data_sets.simulate_data_set(self.scratch_directory, self.recipe, generate_waveforms)

    def _load_added_excerpts(self, simulated_count: int) -> list[Excerpt]:
        """Return the excerpts of `--data` to add to `simulated_count` simulated excerpts.

        They are repeated, so that a few of them still have significant weight. Their groups are
        added to the training groups.
        """
        data_set = self.job.data_set
        if not (self._is_fine_tuning_simulated_classes and data_set):
            return []

        # The excerpt reader's default sample rate is that of the simulated clips.
        files = [
            dataclasses.replace(file, rate_hz=file.rate_hz or data_set.rate_hz)
            for file in data_set.train
        ]
        excerpts = find_excerpts(files, self.recipe.front_end, data_set)
        self.split_groups[0] += list_groups(excerpts)
        repeat_count = round(ADDED_EXCERPT_FRACTION * simulated_count / max(1, len(excerpts)))
        return excerpts * max(1, repeat_count)

    def fit_recipe_to_data(self, inventory: Inventory) -> None:
        """Fit the sample rate, window and stack width to the data, if `follow_data` is set."""
        recipe = self.recipe
        rate_hz = min(inventory.file_counts_by_rate_hz)
        if not recipe.training.follow_data:
            return

        shapes = inventory.shapes.values()
        sample_counts = np.array([shape.sample_count * rate_hz / shape.rate_hz for shape in shapes])
        # Files under half the median length are ignored, so that one truncated file does not
        # shorten the window for all the others.
        sample_count = int(sample_counts[sample_counts >= np.median(sample_counts) / 2].min())
        channel_count = min(shape.channel_count for shape in shapes)
        front_end = self.fit_front_end(rate_hz, sample_count, channel_count)
        front_end = replace(front_end, stack_stride=max(1, front_end.stack_channels // 2))

        tracking = recipe.tracking
        if front_end.stack_channels == 1:
            tracking = replace(tracking, merge_m=0.0, merge_channels=0)
        self.recipe = replace(recipe, front_end=front_end, tracking=tracking)
        log.info(
            "fitted the window to the data: %d samples by %d channel(s)",
            front_end.window_samples,
            front_end.stack_channels,
        )

    def _run_training(
        self, run_name: str, excerpts: list[Excerpt], test_excerpts: list[Excerpt]
    ) -> folds.TrainingRun:
        """Train one network, and resume from the checkpoint of `run_name` if there is one.

        `excerpts` are split into training and validation sets. The accuracy on `test_excerpts`, if
        there are any, is recorded after each epoch.
        """
        recipe = self.recipe
        training_excerpts, validation_excerpts = self.split_examples(
            excerpts, recipe.targets, should_cover_all_targets=False
        )

        seed_generators(recipe.training)
        should_train = self.prepare_network(
            recipe.new_network(self._has_background), self._has_background
        )
        run = folds.TrainingRun(
            network=self.network,
            curves={},
            training_excerpts=training_excerpts,
            validation_excerpts=validation_excerpts,
            test_excerpts=test_excerpts,
        )
        if should_train:
            return run._replace(curves=self._fit_network(run_name, run))

        sampler = self._create_sampler(validation_excerpts)
        validate_class_order(self.network, sampler, self.output_classes)
        return run

    def _fit_network(self, run_name: str, run: folds.TrainingRun) -> LearningCurves:
        settings = self.recipe.training
        network = run.network
        training_excerpts = run.training_excerpts
        if self.job.base_bundle:
            load_weights(self.job.base_bundle, network)
            settings = settings.with_fine_tuning_schedule()
            training_excerpts += self._load_added_excerpts(len(training_excerpts))
        log.info(
            "%s: %d excerpts to train on, %d to validate on",
            run_name,
            len(training_excerpts),
            len(run.validation_excerpts),
        )

        # The curves show the data set's own examples, without any added simulated noise.
        validation_excerpts, _ = self._split_added_noise(run.validation_excerpts)

        def evaluate_epoch() -> dict[str, float]:
            loss, accuracy = evaluate_network(network, self._create_sampler(validation_excerpts))
            metrics = {VALIDATION_LOSS: loss, VALIDATION_ACCURACY: accuracy}
            if run.test_excerpts:
                test_sampler = self._create_sampler(run.test_excerpts)
                _, metrics[TEST_ACCURACY] = evaluate_network(network, test_sampler)
            return metrics

        job_id = _compute_job_id(self.recipe, training_excerpts)
        checkpoint_path = self.job.checkpoint_directory / f"{run_name}.pt"
        with capture_stop_signals() as stop_event:
            return fit_network(
                network,
                settings,
                plan_batches=self._create_sampler(training_excerpts).plan_training_batches,
                compute_loss=partial(compute_joint_loss, self.recipe),
                evaluate_epoch=evaluate_epoch,
                checkpoint=Checkpoint(checkpoint_path, job_id, stop_event),
            )


def select_highest_variance_image(channel_images: np.ndarray) -> np.ndarray:
    """Return the image, (band, time), of the channel whose mean level varies most over time.

    `channel_images` has shape (channel, band, time).
    """
    return channel_images[channel_images.mean(axis=1).std(axis=1).argmax()]


def _compute_job_id(recipe: ClassificationRecipe, training_excerpts: list[Excerpt]) -> str:
    """Return a hash of the settings and the data, which a checkpoint must match to be resumed."""
    excerpt_keys = [
        (excerpt.file.path.name, excerpt.label, excerpt.start_indices.tolist())
        for excerpt in training_excerpts
    ]
    return hashlib.sha1(msgspec.msgpack.encode([recipe, excerpt_keys])).hexdigest()


def _resolve_targets(recipe: ClassificationRecipe, data_labels: set[str]) -> ClassificationRecipe:
    """Return `recipe` with all `data_labels` except background as its targets, if it has none.

    The simulator's labels are first, in their order of priority, and the others are sorted.
    """
    if len(data_labels) < 2:
        raise DataError(
            f"training needs two classes or more, but the data has only {min(data_labels)}"
        )
    simulated_labels = [label for label in THREAT_GENERATORS if label in data_labels]
    other_labels = sorted(data_labels - {BACKGROUND, *simulated_labels})
    return replace(recipe, targets=recipe.targets or (*simulated_labels, *other_labels))
