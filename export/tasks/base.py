"""The inputs of an export (`Job`), and the interface that each recipe implements (`Task`).

`export.build` depends only on this interface, so a new kind of model needs no change there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from calibration.data.background import Background
from calibration.data.inventory import Inventory
from calibration.data.labels import LabelledFile
from calibration.data.layouts import DataSet
from calibration.data.split import ExampleT, list_groups, split_by_group
from calibration.scoring.evaluate import evaluate, file_cases
from calibration.scoring.score import Score
from edge.model.bundle import Bundle
from edge.model.loading import Model
from edge.model.manifest import Manifest, Provenance
from edge.recordings.clip import parse_evidence_id
from export.bundling import build_untuned_manifest
from export.importing import NetworkFile, load_trained_network
from export.quantise.conversion_check import check_conversion
from export.recipe import Recipe
from export.training.checkpoint import LearningCurves
from export.training.fit import seed_generators


@dataclass(frozen=True)
class Job:
    """The data and the options of one export, apart from its recipe."""

    output_path: Path
    """The path of the bundle to write."""
    inventory: Inventory | None = None
    """The labelled recordings of `--data`."""
    background: Background | None = None
    """A site's threat-free recording, on which threats are simulated."""
    held_out: Background | None = None
    """The later part of a site's background, which sets the thresholds and is not trained on."""
    sounds_directory: Path | None = None
    """The recordings of `--sounds`, which are mixed into the simulated classes."""
    trial_bands: tuple[int, ...] = ()
    """The wavelet-packet bands of `--try-band`. A network is trained on each of them alone."""
    base_bundle: Bundle | None = None
    """The bundle to fine-tune. All the data is then trained on, beside simulated examples."""
    network_file: NetworkFile | None = None
    """The trained network of `--weights` or `--onnx`, which replaces the training."""

    @property
    def data_set(self) -> DataSet | None:
        """The usable files of `inventory`, or None if the job has no labelled recordings."""
        return self.inventory.data_set if self.inventory else None

    @property
    def labelled_clips(self) -> list[LabelledFile]:
        """The training files that are evidence clips of alarms."""
        files = self.data_set.train if self.data_set else []
        return [file for file in files if parse_evidence_id(file.path) is not None]

    @property
    def is_simulated(self) -> bool:
        """Whether both this job and its base bundle, if any, use only simulated data."""
        if self.inventory or self.background or self.sounds_directory or self.network_file:
            return False
        return self.base_bundle is None or self.base_bundle.manifest.trained_on.simulated

    @property
    def data_description(self) -> str:
        """The description of the training data that the manifest stores."""
        sources = [self.data_set.name] if self.data_set else []
        if self.background:
            sources.append(f"{self.background.name} (background), with simulated threats")

        description = " and ".join(sources)
        if not description:
            description = "simulator"
            if self.sounds_directory:
                description += ", with real blows and nuisances"
        if self.base_bundle:
            description += f", after {self.base_bundle.model_id}"
        if self.network_file:
            return f"unknown data ({self.network_file.path.name}), and calibrated on {description}"
        return description

    @property
    def is_rate_known(self) -> bool:
        """False if neither the recordings nor `--rate` gave a sample rate."""
        return self.inventory is None or self.inventory.has_sample_rate

    def get_sibling_path(self, suffix: str) -> Path:
        """Return `output_path` with `suffix` instead of its `.dasedge` extension."""
        return self.output_path.with_name(self.output_path.name.removesuffix(".dasedge") + suffix)

    @property
    def checkpoint_directory(self) -> Path:
        """The directory of the checkpoints from which an interrupted export resumes."""
        return self.output_path.with_name(f"{self.output_path.name}.resume")


class Task:
    """The steps of an export that are specific to one recipe.

    `train_network` must be called first, because the other methods use the state that it sets.

    Attributes:
        recipe: The settings. `train_network` may replace them with a copy fitted to the data.
        job: The data and the options of the export.
        scratch_directory: A temporary directory for simulated recordings.
        rng: A generator that is seeded from `training.seed`.
        split_groups: The names of the training groups and of the validation groups, in that order.
        report_tables: Additional tables for the report, as (header, rows) by title.
        is_validation_data_real: Whether `score_validation_set` scores recordings of `--data`.
        output_classes: The class of each output of an imported network.
    """

    recipe_type: ClassVar[type[Recipe]]
    """The class that validates this task's recipe."""
    supported_options: ClassVar[tuple[str, ...]] = ()
    """The data options of `edge-export` that this task accepts, in addition to `--data`."""
    image_row_label: ClassVar[str] = "Frequency band"
    """The label of the row axis of `as_image`, for the report's plots."""
    network: nn.Module
    """The trained float network."""
    evaluation_split = "validation"
    """The split that `score_validation_set` scores. It is "training" if no group was held out."""

    def __init__(self, recipe: Recipe, job: Job, scratch_directory: Path) -> None:
        self.recipe = recipe
        self.job = job
        self.scratch_directory = scratch_directory
        self.rng = seed_generators(recipe.training)
        self.split_groups: list[tuple[str, ...]] = [(), ()]
        self.report_tables: dict[str, tuple[Sequence[str], list[list[str]]]] = {}
        self.is_validation_data_real = job.data_set is not None
        self.output_classes: tuple[str, ...] = ()
        self._is_conversion_checked = False

    def train_network(self) -> LearningCurves:
        """Prepare the examples, train `network`, and return its metrics for each epoch."""
        raise NotImplementedError

    def prepare_network(self, network: nn.Module, has_background: bool = True) -> bool:
        """Set `self.network` before training, and return whether it needs to be trained.

        It is the job's trained network if there is one, and otherwise `network`. A user's network
        is converted at once, so that an unsupported layer is reported before the training.
        """
        recipe = self.recipe
        self.network = network
        if self.job.network_file:
            self.network, self.output_classes = load_trained_network(
                self.job.network_file, recipe, network, has_background
            )
            return False
        if recipe.custom_network and not self._is_conversion_checked:
            # The check draws random numbers, which must not change the training.
            with torch.random.fork_rng(devices=[]):
                check_conversion(network, recipe.front_end.feature_shape, recipe.tracking.is_line)
            self._is_conversion_checked = True
        return True

    @property
    def has_custom_layers(self) -> bool:
        """Whether the network's layers are the user's, instead of the recipe's."""
        network_file = self.job.network_file
        return bool(self.recipe.custom_network or (network_file and network_file.is_onnx))

    @property
    def has_coincident_labels(self) -> bool:
        """Whether one example can have several labels."""
        return not self.recipe.tracking.exclusive and len(self.recipe.targets) > 1

    def build_manifest(self) -> Manifest:
        """Return the manifest of the trained network, before its thresholds are set."""
        job = self.job
        provenance = Provenance(
            data=job.data_description,
            simulated=job.is_simulated,
            seed=self.recipe.training.seed,
            training_groups=() if job.network_file else self.split_groups[0],
            validation_groups=self.split_groups[1],
        )
        return self.extend_manifest(build_untuned_manifest(self.recipe, self.network, provenance))

    def extend_manifest(self, manifest: Manifest) -> Manifest:
        """Return `manifest` with any additional fields that the trained network needs to run."""
        return manifest

    def draw_calibration_features(self) -> np.ndarray:
        """Return a batch of network inputs, which sets the ranges of int8 quantisation."""
        raise NotImplementedError

    def tune_thresholds(self, model: Model) -> Manifest:
        """Return the manifest of the int8 `model`, with its alarm and gate thresholds set."""
        raise NotImplementedError

    def score_validation_set(self, model: Model) -> Score:
        """Evaluate `model`, which is float or int8, on the examples of `evaluation_split`."""
        raise NotImplementedError

    def score_added_simulated_set(self, model: Model) -> Score | None:
        """Evaluate `model` on any simulated examples that were added to real validation data."""
        return None

    def score_test_set(self, model: Model) -> Score | None:
        """Evaluate `model` on the data set's test files, or return None if there are none."""
        data_set = self.job.data_set
        if not (data_set and data_set.test):
            return None
        return evaluate(model, file_cases(model, data_set.test, data_set))

    def resolve_min_thresholds(self, default_thresholds: Mapping[str, float]) -> dict[str, float]:
        """Return the minimum alarm threshold of each label.

        The base bundle's thresholds override `default_thresholds` if the job has no background on
        which to verify new ones.
        """
        min_thresholds = dict(default_thresholds)
        if self.job.base_bundle and not self.job.background:
            min_thresholds.update(self.job.base_bundle.manifest.thresholds)
        return min_thresholds

    def compute_quality_metrics(self, model: Model) -> dict[str, float]:
        """Return task-specific metrics of the int8 `model`, for the manifest's `quality` table."""
        return {}

    def as_image(self, features: np.ndarray) -> np.ndarray:
        """Convert one network input to an image with shape (row, time), for the report."""
        raise NotImplementedError

    def split_examples(
        self,
        examples: Sequence[ExampleT],
        targets: Sequence[str],
        should_cover_all_targets: bool = True,
    ) -> tuple[list[ExampleT], list[ExampleT]]:
        """Split `examples` by group, and record the first call's groups in `split_groups`.

        Args:
            examples: The examples, each of which has a group and labels.
            targets: The labels that must occur in the training examples.
            should_cover_all_targets: Whether each target must also occur in the validation
                examples.

        Returns:
            The training examples and the validation examples.
        """
        settings = self.recipe.training
        training_examples, validation_examples = split_by_group(
            examples,
            targets,
            seed=settings.seed,
            validation_groups=settings.validation_groups,
            require_every_target=should_cover_all_targets,
        )
        if not any(self.split_groups):
            self.split_groups = [list_groups(training_examples), list_groups(validation_examples)]
        return training_examples, validation_examples
