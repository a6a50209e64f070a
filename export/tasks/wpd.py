"""The recipe and the training task of `wpd-paper`, which implements the wavelet-packet cascade.

The cascade has two stages, which are fitted separately. A prefilter on the standard deviations of
the bands discards tiles, and a ResNet classifies the selected bands of each remaining tile.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score

from calibration.scoring.proportion import Proportion
from calibration.scoring.score import Score
from calibration.scoring.thresholds import PeakLogits, calibrate_thresholds
from calibration.wpd.bands import rank_bands
from calibration.wpd.plots import plot_prefilters
from calibration.wpd.prefilter import FittedPrefilter, search_prefilter_grid
from calibration.wpd.tiles import Tile, iter_recorded_tiles, iter_simulated_tiles
from edge import Model
from edge.core.errors import DataError
from edge.core.settings import Counts, Settings
from edge.front_ends.wpd import WpdFrontEnd
from edge.model.loading import WindowedModel
from edge.model.manifest import Manifest, Probability
from export.bundling import UNTRAINED_PROVENANCE, build_float_model, build_untuned_manifest
from export.networks.layers import PooledClassifier
from export.networks.wpd_resnet import WpdResnetSettings, build_wpd_resnet
from export.recipe import ExampleCount, Recipe, TrainingSettings
from export.tasks.base import Task
from export.tasks.wpd_tiles import (
    DecomposedTile,
    build_prefilter_examples,
    build_tile_batch,
    decompose_tiles,
)
from export.training.checkpoint import LearningCurves
from export.training.fit import Batch, fit_epochs, seed_generators

CALIBRATION_TILE_COUNT = 256
# Bands are ranked on this many tiles with the target, and on this many without it.
RANKING_TILE_COUNT = 60
# The report lists this many of the highest-ranked bands.
REPORTED_BAND_COUNT = 8
SIGNS = np.array([-1, 1], np.float32)

log = logging.getLogger(__name__)


class WpdTraining(TrainingSettings, frozen=True, kw_only=True):
    """The `training` table of `wpd-paper`."""

    simulated_tiles: ExampleCount
    """The number of tiles to simulate without `--data`. A quarter as many form the test set."""
    ranks_bands: bool = False
    """Whether to select the two bands with the highest PSNR. It is set if the recipe names none."""


class PrefilterSearch(Settings, frozen=True, kw_only=True):
    """The `prefilter` table: the grid of hyperparameters to search, and the required recall."""

    components: Counts
    """The numbers of PCA components, which the paper calls k."""
    degrees: Counts
    """The polynomial degrees, which the paper calls m."""
    weights: Counts
    """The weights of the target class, which the paper calls w."""
    recall: Probability
    """The fraction of the target's validation tiles that the prefilter must pass."""


class WpdRecipe(Recipe, frozen=True, kw_only=True):
    """The keys of a recipe whose front end is `wavelet-tiles`."""

    front_end: WpdFrontEnd
    network: WpdResnetSettings
    prefilter: PrefilterSearch
    training: WpdTraining

    @classmethod
    def fill_defaults(cls, settings: dict[str, Any]) -> None:
        """Enable band ranking, with two placeholder bands, if `front_end.bands` is absent."""
        if "bands" not in settings["front_end"] and isinstance(settings.get("training"), dict):
            settings["front_end"]["bands"] = [0, 1]
            settings["training"]["ranks_bands"] = True

    def __post_init__(self) -> None:
        max_component_count = max(self.prefilter.components)
        band_count = len(self.front_end.prefilter_bands)
        if max_component_count > band_count:
            raise ValueError(
                f"prefilter.components cannot exceed {band_count}, which is the number of "
                f"front_end.prefilter_bands; got {max_component_count}"
            )

    def build_default_network(self, has_background: bool) -> PooledClassifier:
        """Build the ResNet. Its labels are independent, so `has_background` has no effect."""
        return build_wpd_resnet(self.network, self.front_end.feature_shape, len(self.targets))


class WpdTask(Task):
    """Trains the wavelet-packet cascade on recorded or simulated tiles."""

    recipe: WpdRecipe
    recipe_type = WpdRecipe
    supported_options = ("try-band",)
    image_row_label = "Channel"

    def train_network(self) -> LearningCurves:
        """Select the bands, train the network, and fit one prefilter for each target."""
        trial_bands = self.job.trial_bands
        max_band = 2**self.recipe.front_end.level - 1
        if max(trial_bands, default=0) > max_band:
            raise DataError(f"--try-band must be from 0 to {max_band}, got {max(trial_bands)}")
        if self.recipe.training.ranks_bands:
            self._update_front_end(bands=self._select_best_bands())

        # The trials overwrite the front end's bands, so the selected ones are saved first.
        selected_bands = self.recipe.front_end.bands
        self._load_tiles((*selected_bands, *trial_bands))
        for band in trial_bands:
            self._train_on_bands((band,))
            manifest = build_untuned_manifest(self.recipe, self.network, UNTRAINED_PROVENANCE)
            score = self.score_validation_set(build_float_model(manifest, self.network))
            log.info("band %d alone, validation: %s", band, score)

        curves = self._train_on_bands(selected_bands)
        self._fit_prefilters()
        return curves

    def draw_calibration_features(self) -> np.ndarray:
        """Return the features of at most `CALIBRATION_TILE_COUNT` evenly spaced training tiles."""
        stride = len(self._training_tiles) // CALIBRATION_TILE_COUNT + 1
        features, _ = self._build_batch(self._training_tiles[::stride])
        return features

    def tune_thresholds(self, model: Model) -> Manifest:
        """Raise the threshold on the validation tiles, because training oversamples the threats."""
        assert isinstance(model, WindowedModel)
        features, target_values = self._build_batch(self._validation_tiles)
        peak_logits = model.compute_logits(features).max(axis=1, keepdims=True)
        peaks = PeakLogits(peak_logits, is_threat=target_values.any(axis=1))
        # Each prefilter's own threshold is folded into its constant term, so the gate's is zero.
        return replace(calibrate_thresholds(model.manifest, {}, peaks), gate_threshold=0.0)

    def score_validation_set(self, model: Model) -> Score:
        """Evaluate the network, without the prefilter, on the validation tiles."""
        return self._score_tiles(model, self._validation_tiles)

    def score_test_set(self, model: Model) -> Score | None:
        """Evaluate the network, without the prefilter, on the test tiles if there are any."""
        return self._score_tiles(model, self._test_tiles) if self._test_tiles else None

    def compute_quality_metrics(self, model: Model) -> dict[str, float]:
        """Measure the network both with and without the prefilter, as the paper does."""
        metrics: dict[str, float] = {}
        for label, fit in self._prefilter_fits.items():
            metrics[f"{label}_prefilter_recall"] = fit.recall
            metrics[f"{label}_prefilter_drop_rate"] = fit.drop_rate

        metrics |= self._compute_split_metrics(model, "validation", self._validation_tiles)
        if self._test_tiles:
            metrics |= self._compute_split_metrics(model, "test", self._test_tiles)
        return metrics

    def as_image(self, features: np.ndarray) -> np.ndarray:
        """Return the largest magnitude over the bands, with shape (channel, coefficient)."""
        return np.abs(features).max(axis=2).T

    def _compute_split_metrics(
        self, model: Model, split: str, tiles: list[DecomposedTile]
    ) -> dict[str, float]:
        """Measure each stage of the cascade on `tiles`. Each metric's name starts with `split`."""
        assert isinstance(model, WindowedModel)
        features, target_values = self._build_batch(tiles)
        network_logits = model.compute_logits(features)
        band_stds = np.array([tile.band_stds for tile in tiles])
        passes_prefilter = self.recipe.front_end.compute_gate_logits(band_stds) > 0
        # A discarded tile gets a negative logit that is below every logit of the network.
        discarded_logit = min(0, network_logits.min()) - 1
        cascade_logits = np.where(passes_prefilter[:, None], network_logits, discarded_logit)

        metrics: dict[str, float] = {}
        for stage, logits in (("network", network_logits), ("cascade", cascade_logits)):
            score = Score().add_windows(model.manifest, target_values == 1, logits, features)
            log.info("%s, int8 %s: %s", split, stage, score)
            for metric_name, proportion in score.compute_overall_metrics().items():
                metrics |= proportion.to_metrics(f"{split}_{stage}_{metric_name}")

        has_both_classes = 0 < target_values.mean() < 1
        if has_both_classes:
            is_threat_passed = passes_prefilter[target_values.any(axis=1)]
            threat_count = len(is_threat_passed)
            # The AUC is expressed as a proportion of the threats, because their count limits its
            # precision.
            auc = float(roc_auc_score(target_values.ravel(), cascade_logits.ravel()))
            auc_proportion = Proportion.from_counts(auc * threat_count, threat_count)
            metrics |= auc_proportion.to_metrics(f"{split}_cascade_auc")
            recall = Proportion.from_counts(int(is_threat_passed.sum()), threat_count)
            metrics |= recall.to_metrics(f"{split}_prefilter_recall")

        drop_rate = Proportion.from_counts(int((~passes_prefilter).sum()), len(tiles))
        return metrics | drop_rate.to_metrics(f"{split}_drop_rate")

    def _select_best_bands(self) -> tuple[int, ...]:
        """Return the bands with the highest PSNR on the first tiles of the first target."""
        front_end = self.recipe.front_end
        target = self.recipe.targets[0]
        training_tiles, _ = self._create_tile_iterators()
        all_bands = rank_bands(_iter_ranking_tiles(training_tiles, target), target, front_end)
        # A leakage band has no rank.
        ranked_bands = [band for band in all_bands if band.rank]
        ranked_bands.sort(key=lambda band: band.rank or 0)

        rows = [
            [str(band.band), f"{band.centre_hz:.1f}", f"{band.target_psnr_db:.1f}"]
            for band in ranked_bands[:REPORTED_BAND_COUNT]
        ]
        self.report_tables["The bands with the highest PSNR"] = ("Band", "Hz", "PSNR, dB"), rows
        return tuple(band.band for band in ranked_bands[: len(front_end.bands)])

    def _create_tile_iterators(self) -> tuple[Iterator[Tile], Iterator[Tile]]:
        """Return lazy iterators of the tiles for training and validation, and of the test tiles."""
        front_end = self.recipe.front_end
        shape = (front_end.length_samples, front_end.tile_channels)
        data_set = self.job.data_set
        if data_set:
            return (
                iter_recorded_tiles(data_set.train, front_end, shape, data_set),
                iter_recorded_tiles(data_set.test, front_end, shape, data_set),
            )

        tile_count = self.recipe.training.simulated_tiles
        training_seed = 2 * self.recipe.training.seed
        return (
            iter_simulated_tiles(training_seed, tile_count, front_end.rate_hz, shape),
            iter_simulated_tiles(training_seed + 1, tile_count // 4, front_end.rate_hz, shape),
        )

    def _load_tiles(self, bands: tuple[int, ...]) -> None:
        """Decompose all tiles into `bands`, and divide them into training, validation and test."""
        training_tiles, test_tiles = self._create_tile_iterators()
        decomposed_tiles = decompose_tiles(self.recipe.front_end, bands, training_tiles)
        self._test_tiles = decompose_tiles(self.recipe.front_end, bands, test_tiles)
        self._training_tiles, self._validation_tiles = self.split_examples(
            decomposed_tiles, self.recipe.targets
        )
        log.info(
            "%d tiles for training, %d for validation, %d for test",
            len(self._training_tiles),
            len(self._validation_tiles),
            len(self._test_tiles),
        )

    def _train_on_bands(self, bands: tuple[int, ...]) -> LearningCurves:
        """Set the front end's `bands`, fit its input scale, and train a new network."""
        image_stds = [
            tile.images_by_band[band].std() for tile in self._training_tiles for band in bands
        ]
        median_std = np.median(image_stds)
        self._update_front_end(bands=bands, input_scale=float(1 / (median_std or 1)))

        settings = self.recipe.training
        seed_generators(settings)
        if not self.prepare_network(self.recipe.new_network()):
            return {}
        validation_batch = self._build_batch(self._validation_tiles)
        return fit_epochs(self.network, settings, self._draw_epoch, validation_batch)

    def _draw_epoch(self) -> Batch:
        """Return each threat tile twice, and up to the same total of harmless tiles.

        Each tile is randomly mirrored along its channels, shifted in time, and inverted by band.
        """
        rng = self.rng
        targets = set(self.recipe.targets)
        threat_tiles = [tile for tile in self._training_tiles if tile.labels & targets] * 2
        harmless_tiles = [tile for tile in self._training_tiles if not tile.labels & targets]
        harmless_indices = rng.permutation(len(harmless_tiles))[: len(threat_tiles)]
        epoch_tiles = threat_tiles + [harmless_tiles[index] for index in harmless_indices]

        features, target_values = self._build_batch(epoch_tiles)
        for image in features:
            channel_direction = rng.choice([-1, 1])
            time_shift = rng.integers(len(image))
            band_signs = rng.choice(SIGNS, image.shape[-1])
            shifted_image = np.roll(image[:, ::channel_direction], time_shift, axis=0)
            np.multiply(shifted_image, band_signs, out=image)
        return features, target_values

    def _fit_prefilters(self) -> None:
        """Fit one prefilter for each target, plot their curves, and add them to the front end."""
        search = self.recipe.prefilter
        grid = (search.components, search.degrees, search.weights)
        self._prefilter_fits: dict[str, FittedPrefilter] = {}
        for label in self.recipe.targets:
            training_examples = build_prefilter_examples(self._training_tiles, label)
            validation_examples = build_prefilter_examples(self._validation_tiles, label)
            fit = search_prefilter_grid(training_examples, validation_examples, grid, search.recall)
            self._prefilter_fits[label] = fit
            log.info(
                "%s prefilter: k=%d, m=%d, w=%d, AUC %.3f; validation recall %.3f, drop rate %.3f",
                label,
                fit.component_count,
                fit.degree,
                fit.class_weight,
                fit.auc,
                fit.recall,
                fit.drop_rate,
            )

        plot_path = self.job.output_path.with_suffix(".prefilter.png")
        plot_prefilters(self._prefilter_fits, self.job.data_description, plot_path)
        log.info("wrote the prefilter's curve of drop rate against recall to %s", plot_path)
        prefilters = tuple(fit.prefilter for fit in self._prefilter_fits.values())
        self._update_front_end(prefilters=prefilters)

    def _update_front_end(self, **changes: object) -> None:
        self.recipe = replace(self.recipe, front_end=replace(self.recipe.front_end, **changes))

    def _build_batch(self, tiles: list[DecomposedTile]) -> Batch:
        return build_tile_batch(self.recipe.front_end, self.recipe.targets, tiles)

    def _score_tiles(self, model: Model, tiles: list[DecomposedTile]) -> Score:
        assert isinstance(model, WindowedModel)
        features, target_values = self._build_batch(tiles)
        logits = model.compute_logits(features)
        return Score().add_windows(model.manifest, target_values == 1, logits, features)


def _iter_ranking_tiles(tiles: Iterable[Tile], target: str) -> Iterator[Tile]:
    """Yield the first `RANKING_TILE_COUNT` tiles with `target`, and as many without it."""
    tile_counts = {True: 0, False: 0}
    for tile in tiles:
        has_target = target in tile.labels
        if tile_counts[has_target] < RANKING_TILE_COUNT:
            tile_counts[has_target] += 1
            yield tile
        if min(tile_counts.values()) == RANKING_TILE_COUNT:
            return
