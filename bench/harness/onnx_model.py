"""Run the ONNX graph that `edge-export` wrote beside a bundle, as a `Model` on ONNX Runtime.

The graph then has the same interface, input and state handling as the bundle's own network, so
their times are comparable. The file is used only if it reproduces the bundle's outputs.
"""

from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bench.harness.timed_models import TimedModel
from edge import Model
from edge.core.errors import BundleError
from edge.front_ends.streaming import StreamingFrontEnd
from edge.model.loading import (
    LOGIT_TOLERANCE_STEPS,
    StreamingModel,
    WindowedModel,
    build_unverified_model,
    find_bundle,
)
from edge.model.manifest import Manifest
from edge.model.stream_network import FEATURES_INPUT_NAME
from export.onnx_session import create_session

FLOAT_TOLERANCE_LOGITS = 0.01
"""The maximum difference between the outputs of two float graphs of one network."""
CELL_AXIS = 2
"""The axis of the cells in each input of a stateful ONNX graph."""


def load_onnx_model(timed_model: TimedModel) -> Model:
    """Load the `.onnx` file beside the bundle of `timed_model`, and verify its outputs.

    The expected outputs are those of the bundle's float graph on the self-test's features, or those
    of the int8 graph if the bundle has no float graph.

    Raises:
        BundleError: The file is missing, cannot be run, or contains a different network.
    """
    path = find_bundle(timed_model.name).with_suffix(".onnx")
    if not path.is_file():
        raise BundleError(f"{path} does not exist; edge-export writes it beside the bundle")

    bundle = timed_model.model.bundle
    assert bundle is not None
    reference_model = timed_model.float_model
    max_error = FLOAT_TOLERANCE_LOGITS
    if reference_model is None:
        reference_model, logit_step = build_unverified_model(bundle)
        max_error = LOGIT_TOLERANCE_STEPS * logit_step

    features = bundle.arrays["reference_features"]
    expected_logits = reference_model.compute_reference_logits(features)
    try:
        model = _build_model(path, bundle.manifest)
        logits = model.compute_reference_logits(features)
    # The exceptions of ONNX Runtime and protobuf have no narrower common base class.
    except Exception as error:
        reason = " ".join(str(error).split())
        raise BundleError(f"{path} cannot run on the bundle's features: {reason:.200}") from error

    if logits.shape != expected_logits.shape:
        raise BundleError(
            f"{path} is not the bundle's network: its outputs have shape {logits.shape}, "
            f"expected {expected_logits.shape}"
        )
    logit_error = np.abs(logits - expected_logits).max()
    if not logit_error <= max_error:
        raise BundleError(
            f"{path} is not the bundle's network: its outputs differ by {logit_error:.3g} logits, "
            f"expected at most {max_error:.3g}"
        )
    return model


def _build_model(path: Path, manifest: Manifest) -> Model:
    graph = path.read_bytes()
    if isinstance(manifest.front_end, StreamingFrontEnd):
        open_stream = partial(_OnnxStream, graph, manifest.lags_hops)
        return StreamingModel(manifest=manifest, open_stream=open_stream)

    session = create_session(graph)

    def compute_logits(features: np.ndarray) -> np.ndarray:
        outputs = [
            session.run(None, {FEATURES_INPUT_NAME: _to_onnx_input(window)})[0]
            for window in features
        ]
        return np.moveaxis(np.concatenate(outputs), 1, -1).reshape(len(features), -1)

    return WindowedModel(manifest=manifest, compute_logits=compute_logits)


def _to_onnx_input(features: np.ndarray) -> np.ndarray:
    """Convert one channels-last window of `features` to shape (1, channel, height, width)."""
    window = features.reshape(1, -1, *features.shape[-2:])
    return np.ascontiguousarray(window.transpose(0, 3, 1, 2), np.float32)


class _OnnxStream:
    """The equivalent of `StreamNetwork` for an ONNX `graph`, which runs one line at a time."""

    def __init__(
        self, graph: bytes, lags_hops: tuple[int, ...], line_count: int, cell_count: int | None
    ) -> None:
        self._session = create_session(_fix_input_shapes(graph, cell_count))
        shapes = {details.name: details.shape for details in self._session.get_inputs()}
        self._features_name, *past_names = shapes
        lags_by_name = dict(zip(past_names, lags_hops, strict=True))
        self._queues_by_line = [
            {
                name: deque([np.zeros(shapes[name], np.float32)] * lag_hops)
                for name, lag_hops in lags_by_name.items()
            }
            for _ in range(line_count)
        ]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Map one hop, (line, cell, frame, feature), to its scores, (line, cell, output)."""
        line_scores = []
        for line_features, queues in zip(features, self._queues_by_line, strict=True):
            inputs = {name: queue.popleft() for name, queue in queues.items()}
            inputs[self._features_name] = _to_onnx_input(line_features)
            scores, *states = self._session.run(None, inputs)
            for (name, queue), state in zip(queues.items(), states, strict=True):
                queue.append(np.ascontiguousarray(state[..., -inputs[name].shape[-1] :]))
            line_scores.append(scores[0, :, :, 0].T)
        return np.array(line_scores)


def _fix_input_shapes(graph: bytes, cell_count: int | None) -> bytes:
    """Return a copy of the stateful ONNX `graph` for one line, and for any given `cell_count`."""
    model = onnx.load_from_string(graph)
    for tensor in model.graph.input:
        dimensions = tensor.type.tensor_type.shape.dim
        dimensions[0].dim_value = 1
        if cell_count:
            dimensions[CELL_AXIS].dim_value = cell_count
    for tensor in (*model.graph.output, *model.graph.value_info):
        tensor.type.tensor_type.ClearField("shape")
    return model.SerializeToString()
