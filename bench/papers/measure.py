"""Measure the metrics that a paper's claims refer to.

Sizes and latency come from the recipe's timing bundle. The other metrics need the paper's data, on
which each variant of the recipe is trained and scored.
"""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import click
import numpy as np

from bench.harness.durations import measure_median_s
from bench.harness.network_runners import make_network_input, measure_network_latency_s
from bench.harness.process import export_if_missing
from bench.harness.timed_models import TimedModel, load_timed_model
from bench.papers.claims import Finding, Metrics, Paper, evaluate_claims
from edge.front_ends.wpd import WpdFrontEnd
from edge.model.loading import WindowedModel
from export.quantise.graph_counts import count_convolution_macs

BATCH_TILE_COUNT = 64
BUNDLE_CACHE_VERSION = 2
"""Increment this when a recipe or its metrics change, so that older bundles are not reused."""


@dataclass(frozen=True)
class PaperData:
    """The location of a paper's data set, and the options for training on it."""

    data_directory: Path
    bundle_directory: Path
    """The cache of trained bundles. A later run trains only the variants that are missing."""
    export_options: tuple[str, ...]
    """Additional command-line options for `edge-export`."""


def evaluate_paper(recipe: str, paper: Paper, paper_data: PaperData | None) -> list[Finding]:
    """Evaluate every claim of `paper` on the recipe named `recipe`.

    If `paper_data` is None, nothing is trained, and the claims that need data are not checkable.
    """
    untrained_metrics = _measure_size_and_latency(load_timed_model(recipe))
    untrained_metrics |= _count_teresnet_example_macs()

    @cache
    def measure_variant(variant: str) -> Metrics:
        if paper_data is None:
            return untrained_metrics
        trained_model = _load_or_train_variant(recipe, paper, variant, paper_data)
        return {**untrained_metrics, **_collect_quality_metrics(trained_model)}

    shipped_metrics = _measure_size_and_latency(load_timed_model(paper.shipped))
    return list(evaluate_claims(recipe, paper, measure_variant, shipped_metrics))


def _measure_size_and_latency(timed_model: TimedModel) -> dict[str, float]:
    return {
        "parameters": timed_model.model.manifest.parameters,
        "flops": timed_model.graph_counts.flops,
        "network_ms": 1000 * measure_network_latency_s(timed_model.model),
    }


def _count_teresnet_example_macs() -> dict[str, float]:
    """Count the multiply-accumulates of the example in section 3.2.2 of the TEResNet paper.

    The input has 100 frames of 40 bins. The 2D convolution has 120 filters of 3 by 3, and the
    temporal convolution has the same number of weights.
    """
    return {
        "example_macs_2d": count_convolution_macs((100, 40, 120), (3, 3, 1)),
        "example_macs_1d": count_convolution_macs((100, 3 * 120 // 40), (3, 1, 40)),
    }


def _load_or_train_variant(
    recipe: str, paper: Paper, variant: str, paper_data: PaperData
) -> TimedModel:
    """Load the cached bundle of `variant`, after training it if it does not exist."""
    data_directory = paper_data.data_directory
    cache_key = (BUNDLE_CACHE_VERSION, variant, data_directory.resolve(), paper_data.export_options)
    digest = hashlib.sha1(repr(cache_key).encode()).hexdigest()[:8]
    bundle_path = paper_data.bundle_directory / f"{recipe}-{digest}.dasedge"

    arguments = [recipe, f"--data={data_directory}"]
    arguments += [f"--set={setting}" for setting in paper.settings]
    arguments += paper_data.export_options
    if variant:
        arguments.append(f"--set={variant}")

    click.echo(f"Training {recipe} {variant}", err=True)
    export_if_missing(bundle_path, lambda _: arguments)
    return load_timed_model(str(bundle_path))


def _collect_quality_metrics(timed_model: TimedModel) -> Metrics:
    """Return the manifest's quality metrics, and for a cascade also its speed-up and its gain."""
    model = timed_model.model
    front_end = model.manifest.front_end
    metrics = dict(model.manifest.quality)
    if not isinstance(front_end, WpdFrontEnd) or "test_drop_rate" not in metrics:
        return metrics

    assert isinstance(model, WindowedModel)
    # As in the paper, neither time includes the wavelet-packet decomposition.
    band_stds = np.ones((BATCH_TILE_COUNT, len(front_end.prefilter_bands)))
    features = make_network_input(model, BATCH_TILE_COUNT)
    prefilter_s = measure_median_s(lambda: front_end.compute_gate_logits(band_stds))
    network_s = measure_median_s(lambda: model.compute_logits(features))
    cascade_s = prefilter_s + (1 - metrics["test_drop_rate"]) * network_s

    metrics["cascade_speed_up"] = network_s / cascade_s
    metrics["cascade_gain"] = metrics["test_cascade_accuracy"] - metrics["test_network_accuracy"]
    return metrics
