"""Run the steps of an export: split the data, train, convert, set thresholds and evaluate.

Every recipe goes through `build_export`. A `Task` supplies the parts that differ between recipes.
"""

import dataclasses
import logging
import math
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from calibration.scoring.nuisance import NuisanceRate
from edge import DasedgeError
from edge.core.text import format_table
from edge.model.bundle import Bundle
from edge.model.loading import build_unverified_model
from edge.model.manifest import Manifest, as_logit, as_score
from export.bundling import build_float_model, build_verified_bundle
from export.float_results import save_float_results
from export.networks.causal import CausalNetwork, fold_network
from export.networks.streaming import StreamingNetwork
from export.quantise.conversion_check import measure_int8_error_logits, validate_graphs
from export.quantise.convert import ConversionError, ConvertedGraphs, to_tflite
from export.quantise.float_layers import build_float_layer_table, list_float_layers
from export.quantise.graph_counts import count_flops_and_weights
from export.quantise.rounding import with_rounded_weights
from export.recipe import Recipe
from export.site_training import (
    raise_thresholds,
    raise_thresholds_at_nuisances,
    select_site_head_labels,
    split_background,
)
from export.split_scores import (
    Int8LossError,
    ScoresBySplit,
    compute_score_metrics,
    describe_split,
    score_splits,
    summarise_score,
)
from export.tasks.base import Job, Task
from export.tasks.registry import get_task_type
from export.training.checkpoint import LearningCurves

# If quantisation costs too much accuracy, these ONNX operators are kept in float. Their
# intermediate values have a wide range, or their rounding errors accumulate over time.
SENSITIVE_OPERATORS = {
    "Div", "Exp", "GRU", "InstanceNormalization", "LayerNormalization", "Log", "LSTM", "RNN",
    "Softmax",
}  # fmt: skip
# They are also kept in float if the RMS error of the int8 logits exceeds this.
MAX_ERROR_LOGITS = 0.3
FLOAT_LAYERS_TITLE = "Layers that stay in float"

log = logging.getLogger(__name__)


class ExportResult(NamedTuple):
    """A verified bundle, with the data that its report is rendered from."""

    bundle: Bundle
    onnx: bytes
    """The float network, as a serialised ONNX graph."""
    task: Task
    curves: LearningCurves
    scores: ScoresBySplit
    nuisance_rates: dict[str, NuisanceRate]
    """Each label's rate on the held-out background. It is empty without a background."""


def build_export(recipe: Recipe, job: Job, scratch_directory: Path) -> ExportResult:
    """Train `recipe` on the data of `job`, and return the verified bundle without writing it.

    `scratch_directory` holds temporary data that the report reads, so it must exist until the
    report has been rendered. If a step fails after training, the float weights and their scores are
    saved beside `job.output_path`.

    Raises:
        DasedgeError: The data is unsuitable, or the int8 network fails to convert, fails to run,
            loses too much accuracy or detects nothing.
    """
    if job.background:
        training_background, held_out = split_background(job.background, recipe.front_end)
        job = dataclasses.replace(job, background=training_background, held_out=held_out)
    elif not (job.inventory or job.sounds_directory or job.base_bundle):
        step = "quantising and scoring" if job.network_file else "training"
        log.warning("no data given: %s on the simulator only, without any real recordings", step)

    task = get_task_type(recipe)(recipe, job, scratch_directory)
    curves = task.train_network()
    try:
        return _quantise_network(task, curves)
    except Exception as error:
        # Even an unforeseen error must not cost the training run.
        advice = "" if job.network_file else f". {save_float_results(task)}"
        if not isinstance(error, DasedgeError):
            log.error("no bundle written%s", advice)
            raise
        raise DasedgeError(f"no bundle written: {error}{advice}") from error


def _quantise_network(task: Task, curves: LearningCurves) -> ExportResult:
    """Convert the network of `task`, in int8 throughout unless that costs too much accuracy."""
    log.info("converting through ONNX to int8 TFLite")
    features = task.draw_calibration_features()
    graphs = _convert_network(task, features, float_operators=())
    float_operators = SENSITIVE_OPERATORS & graphs.operators
    if not float_operators:
        return _build_result(task, curves, graphs)

    is_line = task.recipe.tracking.is_line
    if measure_int8_error_logits(task.network, graphs, features, is_line) <= MAX_ERROR_LOGITS:
        with suppress(Int8LossError):
            return _build_result(task, curves, graphs)
    log.info("int8 is too inexact; keeping %s in float", ", ".join(sorted(float_operators)))
    return _build_result(task, curves, _convert_network(task, features, float_operators))


def _convert_network(
    task: Task, features: np.ndarray, float_operators: Collection[str]
) -> ConvertedGraphs:
    network = task.network
    is_line = task.recipe.tracking.is_line
    folded_network = fold_network(network) if isinstance(network, CausalNetwork) else network
    graphs = to_tflite(
        network,
        features,
        rounded_network=with_rounded_weights(folded_network, features),
        is_line=is_line,
        float_operators=float_operators,
    )
    validate_graphs(network, graphs, features, is_line)
    return graphs


def _build_result(task: Task, curves: LearningCurves, graphs: ConvertedGraphs) -> ExportResult:
    """Set the thresholds of the int8 graph in `graphs`, score it, and assemble its bundle."""
    job = task.job
    network = task.network
    manifest = task.build_manifest()
    if task.has_custom_layers:
        # PyTorch's counter omits recurrent layers, and cannot inspect an ONNX graph.
        manifest = replace(manifest, window_flops=count_flops_and_weights(graphs.float32).flops)
    try:
        int8_model, logit_step = build_unverified_model(Bundle(manifest, graphs.int8, {}))
    except ValueError as error:
        raise ConversionError(str(error)) from error

    log.info("setting thresholds")
    manifest = task.tune_thresholds(int8_model)
    manifest = select_site_head_labels(int8_model.with_manifest(manifest), job)
    nuisance_rates: dict[str, NuisanceRate] = {}
    if job.held_out:
        manifest, nuisance_rates = raise_thresholds(
            int8_model.with_manifest(manifest), job.held_out
        )
    manifest = raise_thresholds_at_nuisances(int8_model.with_manifest(manifest), job)
    manifest = manifest.with_creation_date(time.time())
    if isinstance(network, StreamingNetwork):
        manifest = _with_centred_thresholds(manifest, logit_step)
    int8_model = int8_model.with_manifest(manifest)

    scores = score_splits(task, build_float_model(manifest, network), int8_model)
    for split_name, score_pair in scores.items():
        for precision, score in zip(("float:", "int8: "), score_pair, strict=True):
            summary = summarise_score(task, score)
            log.info("%s, %s %s", describe_split(task, split_name), precision, summary)
    quality = (
        compute_score_metrics(scores, curves)
        | manifest.quality
        | task.compute_quality_metrics(int8_model)
    )
    int8_model = int8_model.with_manifest(replace(manifest, quality=quality))

    if float_layers := list_float_layers(graphs.int8, graphs.node_layers):
        task.report_tables[FLOAT_LAYERS_TITLE] = build_float_layer_table(float_layers)
    for title, table in task.report_tables.items():
        log.info("%s:\n%s", title, format_table(*table))

    return ExportResult(
        bundle=build_verified_bundle(int8_model, graphs.float32, network),
        onnx=graphs.onnx,
        task=task,
        curves=curves,
        scores=scores,
        nuisance_rates=nuisance_rates,
    )


def _with_centred_thresholds(manifest: Manifest, logit_step: float) -> Manifest:
    """Move each threshold to midway between two int8 logits, which are `logit_step` apart.

    This changes no alarm of the int8 network. The float network is then evaluated at the same
    operating point, so rounding the logits does not count as a loss of accuracy.
    """
    thresholds = {}
    for label, threshold in manifest.thresholds.items():
        lowest_hit_level = math.ceil(as_logit(threshold) / logit_step)
        thresholds[label] = round(as_score((lowest_hit_level - 0.5) * logit_step), 9)
    return replace(manifest, thresholds=thresholds)
