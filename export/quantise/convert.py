"""Convert a network through ONNX to TFLite graphs in int8 and in float32."""

import io
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from edge.core.errors import DataError
from edge.model.stream_network import FEATURES_INPUT_NAME, PAST_INPUT_TEMPLATE
from export.networks.custom import CustomNetwork
from export.networks.custom_causal import CustomCausalNetwork
from export.networks.layers import as_network_input
from export.networks.onnx_network import OnnxNetwork
from export.networks.streaming import StreamingNetwork, compute_step_inputs
from export.quantise.flatbuffer import make_cell_axis_resizable
from export.quantise.layer_names import describe_nodes, describe_unexportable_layer
from export.quantise.onnx_graph import LAGS_KEY, NODE_SCOPE_PATTERN, list_float_nodes

ONNX_OPSET = 20
# The number of hops that are sampled from each strip of a stateful network's calibration data.
CALIBRATION_HOPS = 6
# A user's network for a line is converted for this many cells. The count is prime, so that the
# lengths which depend on it can be recognised in the graph.
TRACED_CELL_COUNT = 47


class ConversionError(DataError):
    """A network cannot be converted to TFLite, or its graph does not run correctly."""


class ConvertedGraphs(NamedTuple):
    """One network as an int8 TFLite graph, a float32 TFLite graph and an ONNX graph."""

    int8: bytes
    float32: bytes
    onnx: bytes
    node_layers: list[str]
    """The description of the layer of each ONNX node that the int8 graph derives from."""
    operators: set[str]
    """The operators of those nodes."""


def to_onnx(
    network: nn.Module, inputs: Mapping[str, Tensor], dynamic_axes: Mapping[int, str] | None = None
) -> bytes:
    """Trace `network` in evaluation mode, and return the serialised ONNX graph.

    `inputs` maps each input's name to an example, in the order of the network's arguments.
    `dynamic_axes` names the axes of every input whose lengths may differ from the example's.
    """
    # The fused attention kernel has no ONNX equivalent.
    torch.backends.mha.set_fastpath_enabled(False)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The warnings concern sizes that become constants, which is intended, and the deprecation
        # of the TorchScript exporter, which names each node after its layer.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            dynamic_axes=dict.fromkeys(inputs, dynamic_axes) if dynamic_axes else None,
            opset_version=ONNX_OPSET,
            dynamo=False,
        )
    return buffer.getvalue()


def to_tflite(
    network: nn.Module,
    calibration_features: np.ndarray,
    rounded_network: nn.Module | None = None,
    is_line: bool = False,
    float_operators: Collection[str] = (),
) -> ConvertedGraphs:
    """Convert `network` to TFLite. A stateful network becomes a graph that processes one hop.

    Args:
        network: The float network.
        calibration_features: Channels-last inputs, from which the int8 range of each activation is
            determined, so they must include the extreme values. For a stateful network, they are
            whole strips with shape (strip, cell, frame, feature).
        rounded_network: A copy of `network` with rounded weights, for the int8 graph.
        is_line: Whether a stateful network must accept any number of cells.
        float_operators: The ONNX operators that must not be quantised.

    Raises:
        ConversionError: The network cannot be converted. The message names the layer.
    """
    rounded_network = rounded_network or network
    may_fix_cell_count = is_line and isinstance(network, CustomCausalNetwork | OnnxNetwork)
    if isinstance(rounded_network, StreamingNetwork):
        if may_fix_cell_count:
            calibration_features = calibration_features[:, :TRACED_CELL_COUNT]
        hop_count = calibration_features.shape[2] // rounded_network.hop_frames
        hop_shape = (len(calibration_features), CALIBRATION_HOPS)
        hop_indices = np.random.default_rng(0).integers(hop_count, size=hop_shape)
        step_inputs = compute_step_inputs(rounded_network, calibration_features, hop_indices)
        inputs = map_step_inputs_by_name(step_inputs)
    else:
        inputs = {FEATURES_INPUT_NAME: as_network_input(torch.from_numpy(calibration_features))}

    example_inputs = {name: batch[:1] for name, batch in inputs.items()}
    float_model = _export_graph(network, example_inputs, is_line)
    rounded_model = _export_graph(rounded_network, example_inputs, is_line)
    module = None if isinstance(network, OnnxNetwork) else unwrap_custom_module(network)
    node_layers = describe_nodes(rounded_model, module)
    float_nodes = list_float_nodes(rounded_model, float_operators)

    graphs = _run_converter(float_model, rounded_model, inputs, float_nodes, node_layers)
    if may_fix_cell_count and isinstance(network, StreamingNetwork):
        graphs = [make_cell_axis_resizable(graph, TRACED_CELL_COUNT) for graph in graphs]
    int8_graph, float_graph = graphs
    return ConvertedGraphs(
        int8=int8_graph,
        float32=float_graph,
        onnx=float_model.SerializeToString(),
        node_layers=node_layers,
        operators={node.op_type for node in rounded_model.graph.node},
    )


def unwrap_custom_module(network: nn.Module) -> nn.Module:
    """Return the user's module if `network` wraps one, and otherwise `network`."""
    return network.body if isinstance(network, CustomNetwork | CustomCausalNetwork) else network


def map_step_inputs_by_name(step_tensors: list[Tensor]) -> dict[str, Tensor]:
    """Key `step_tensors`, the result of `compute_step_inputs`, by the graph's input names."""
    features, *past_inputs = step_tensors
    inputs_by_name = {FEATURES_INPUT_NAME: features}
    for layer_index, past_input in enumerate(past_inputs):
        inputs_by_name[PAST_INPUT_TEMPLATE.format(layer_index)] = past_input
    return inputs_by_name


def _export_graph(
    network: nn.Module, inputs: Mapping[str, Tensor], is_line: bool
) -> onnx.ModelProto:
    """Return the ONNX graph of `network`, or of its step if it is stateful."""
    if isinstance(network, OnnxNetwork):
        return network.graph.model

    traced_network = network
    dynamic_axes = None
    if isinstance(network, StreamingNetwork):
        traced_network = network.create_step()
        dynamic_axes = {0: "line", 2: "cell"} if is_line else {0: "line"}

    def export_layer(layer: nn.Module, layer_inputs: Sequence[Tensor]) -> None:
        to_onnx(layer, {f"input_{index}": tensor for index, tensor in enumerate(layer_inputs)})

    try:
        model = onnx.load_from_string(to_onnx(traced_network, inputs, dynamic_axes))
    except Exception as error:  # PyTorch's exporter raises many unrelated exception types.
        layer = describe_unexportable_layer(
            unwrap_custom_module(network),
            lambda: network(inputs[FEATURES_INPUT_NAME]),
            export_layer,
        )
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ConversionError(f"{layer} cannot be converted to ONNX: {reason}") from error

    if isinstance(network, StreamingNetwork):
        model.metadata_props.add(key=LAGS_KEY, value=" ".join(map(str, network.lags_hops)))
    return model


def _run_converter(
    float_model: onnx.ModelProto,
    rounded_model: onnx.ModelProto,
    inputs: Mapping[str, Tensor],
    float_nodes: list[int],
    node_layers: Sequence[str],
) -> list[bytes]:
    """Return the int8 graph of `rounded_model`, and the float32 graph of `float_model`."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        onnx.save(float_model, directory / "float.onnx")
        onnx.save(rounded_model, directory / "rounded.onnx")
        (directory / "request.json").write_text(json.dumps({"float_nodes": float_nodes}))
        examples = {name: batch.movedim(1, -1).numpy() for name, batch in inputs.items()}
        np.savez(directory / "calibration.npz", allow_pickle=False, **examples)

        # A subprocess isolates this process from TensorFlow's memory use, logging and crashes.
        process = subprocess.run(
            [sys.executable, "-m", "export.quantise.tflite_job"],
            cwd=directory,
            # This stops TensorFlow from importing Keras 3, which is slow and is not needed.
            env=os.environ | {"TF_USE_LEGACY_KERAS": "1"},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if (directory / "failure.json").exists():
            node_index, reason = json.loads((directory / "failure.json").read_text())
            raise ConversionError(
                f"{node_layers[node_index]} cannot be converted to TFLite: {reason}"
            )
        if process.returncode and "import tensorflow" in process.stderr:
            reason = process.stderr.strip().splitlines()[-1]
            raise ConversionError(f"TensorFlow cannot be imported: {reason:.200}")
        if process.returncode:
            node_indices = NODE_SCOPE_PATTERN.findall(process.stderr)
            layer = node_layers[int(node_indices[0])] if node_indices else "the network"
            raise ConversionError(
                f"{layer} cannot be converted to TFLite: the converter stopped with exit status "
                f"{process.returncode}"
            ) from RuntimeError(process.stderr)
        return [(directory / name).read_bytes() for name in ("int8.tflite", "float.tflite")]
