"""Wraps an ONNX graph that was trained elsewhere, so that the export can treat it as a network.

The graph is adapted to the recipe's input and outputs, and ONNX Runtime computes its float scores.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from calibration.data.labels import BACKGROUND
from edge.core.errors import DataError
from edge.model.stream_network import FEATURES_INPUT_NAME
from export.networks.custom import build_label_matrix
from export.networks.layers import as_network_input
from export.networks.streaming import StepNetwork, StreamingNetwork, compute_streamed_outputs
from export.onnx_session import create_session
from export.quantise.onnx_graph import LAGS_KEY, list_input_names

MIN_OPSET = 11
# An operator that converts logits to probabilities is removed from the end of a graph.
PROBABILITY_OPERATORS = ("Softmax", "LogSoftmax", "Sigmoid")


class OnnxGraph(StepNetwork):
    """Runs `model` on ONNX Runtime, one line or window at a time if its batch size is fixed."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__()
        self.model = model
        self._session = create_session(model.SerializeToString())
        self._inputs = self._session.get_inputs()

    def count_parameters(self) -> int:
        """Return the number of float values in the graph's initialisers."""
        tensors = self.model.graph.initializer
        return sum(math.prod(item.dims) for item in tensors if item.data_type == item.FLOAT)

    def create_initial_state(self, features: Tensor) -> list[Tensor]:
        """Return zeros for each input after the first, for the lines and cells of `features`."""
        state = []
        for state_input in self._inputs[1:]:
            _, feature_count, cell_count, frame_count = state_input.shape
            cell_count = cell_count if isinstance(cell_count, int) else features.shape[2]
            state.append(torch.zeros(len(features), feature_count, cell_count, frame_count))
        return state

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return every output of the graph."""
        batch_size = 1 if self._inputs[0].shape[0] == 1 else len(inputs[0])
        results = []
        for batch in zip(*(tensor.split(batch_size) for tensor in inputs), strict=True):
            pairs = zip(self._inputs, batch, strict=True)
            arrays = {item.name: tensor.contiguous().numpy() for item, tensor in pairs}
            results.append(self._session.run(None, arrays))
        return tuple(
            torch.from_numpy(np.concatenate(parts)) for parts in zip(*results, strict=True)
        )


class OnnxClassifier(nn.Module):
    """A stateless graph that maps (window, channel, height, width) to each target's logit."""

    def __init__(self, graph: OnnxGraph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, x: Tensor) -> Tensor:
        """Return logits with shape (window, label)."""
        return self.graph(x)[0]


class OnnxStreamingNetwork(StreamingNetwork):
    """A graph that processes one hop, with the inputs and outputs of a `StepNetwork`."""

    def __init__(self, graph: OnnxGraph, hop_frames: int, lags_hops: tuple[int, ...]) -> None:
        super().__init__()
        self.graph = graph
        self.hop_frames = hop_frames
        self.lags_hops = lags_hops

    def create_step(self) -> StepNetwork:
        """Return the graph."""
        return self.graph

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (line, feature, cell, frame), to outputs, (line, output, cell, hop)."""
        return compute_streamed_outputs(self, x)


OnnxNetwork = OnnxClassifier | OnnxStreamingNetwork


@contextmanager
def _translate_onnx_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{path}: {error}") from error
    except Exception as error:  # ONNX and ONNX Runtime raise many unrelated exception types.
        reason = " ".join(str(error).split())
        raise DataError(f"{path}: not a usable ONNX graph: {reason:.300}") from error


def _read_model(path: Path) -> onnx.ModelProto:
    model = onnx.load(path, format="protobuf")
    onnx.checker.check_model(model)
    opset = max(item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))
    if opset < MIN_OPSET:
        raise DataError(f"the opset is {opset}; expected at least {MIN_OPSET}")
    # The shapes of the intermediate tensors would prevent a change of the inputs' lengths.
    del model.graph.value_info[:]
    return model


def _get_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    input_names = list_input_names(model)
    return [item for item in model.graph.input if item.name in input_names]


def load_onnx_classifier(
    path: Path,
    feature_shape: tuple[int, ...],
    targets: Sequence[str],
    output_classes: Sequence[str],
    has_background: bool,
) -> tuple[OnnxClassifier, tuple[str, ...]]:
    """Load a stateless graph, and return it with the class of each of its original outputs.

    Raises:
        DataError: The file is invalid, or its input or output does not match the recipe.
    """
    with _translate_onnx_errors(path):
        model = _read_model(path)
        example_input = as_network_input(torch.zeros(1, *feature_shape))
        _adapt_input(model, tuple(example_input.shape))
        graph = model.graph
        output_name = graph.output[0].name
        last_node = next(node for node in graph.node if output_name in node.output)
        if last_node.op_type in PROBABILITY_OPERATORS:
            output_name = last_node.input[0]
            graph.node.remove(last_node)
        _append_output_node(graph, "Flatten", [output_name])

        output_count = OnnxGraph(model)(example_input)[0].shape[1]
        if not output_classes:
            output_classes = (BACKGROUND, *targets) if output_count > len(targets) else targets
        if output_count != len(output_classes):
            raise DataError(
                f"the graph has {output_count} outputs; expected one for each of "
                f"{', '.join(output_classes):.200}"
            )

        matrix = build_label_matrix(output_classes, targets, has_background)
        if not np.array_equal(matrix, np.eye(output_count)):
            constant = onnx.numpy_helper.from_array(matrix)
            graph.node.append(
                onnx.helper.make_node("Constant", [], ["dasedge_matrix"], value=constant)
            )
            _append_output_node(graph, "MatMul", [graph.output[0].name, "dasedge_matrix"])
        return OnnxClassifier(OnnxGraph(model)), tuple(output_classes)


def _append_output_node(graph: onnx.GraphProto, operator: str, input_names: list[str]) -> None:
    """Append a node to `graph`, and make its result the only output."""
    name = f"dasedge_{len(graph.node)}"
    graph.node.append(onnx.helper.make_node(operator, input_names, [name]))
    del graph.output[:]
    graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))


def _adapt_input(model: onnx.ModelProto, shape: tuple[int, ...]) -> None:
    """Give `model` an input with `shape`. Its own input may omit the axes whose length is 1."""
    inputs = _get_inputs(model)
    lengths = [dimension.dim_value for dimension in inputs[0].type.tensor_type.shape.dim]
    graph_shape = shape
    if len(lengths) != len(shape):
        graph_shape = (1, *(length for length in shape if length > 1))
    is_matching = len(lengths) == len(graph_shape) and all(
        length in (0, expected) for length, expected in zip(lengths, graph_shape, strict=True)
    )
    if len(inputs) != 1 or not is_matching:
        raise DataError(
            f"the graph has {len(inputs)} input(s), and the first has shape "
            f"{tuple(length or 'any' for length in lengths)}; expected one input with the front "
            f"end's shape, (window, channel, height, width) = {shape}"
        )

    graph = model.graph
    graph_input_name = inputs[0].name
    graph.input.remove(inputs[0])
    graph.input.append(
        onnx.helper.make_tensor_value_info(FEATURES_INPUT_NAME, onnx.TensorProto.FLOAT, shape)
    )
    prefix = f"dasedge_input_{len(graph.node)}"
    for node in graph.node:
        node.input[:] = [prefix if name == graph_input_name else name for name in node.input]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(graph_shape), f"{prefix}_shape"))
    reshape = onnx.helper.make_node("Reshape", [FEATURES_INPUT_NAME, f"{prefix}_shape"], [prefix])
    graph.node.insert(0, reshape)


def load_onnx_step(
    path: Path, feature_shape: tuple[int, ...], output_count: int, is_line: bool
) -> OnnxStreamingNetwork:
    """Load the graph of one hop of a stateful network. See docs/own-network.md for its interface.

    Raises:
        DataError: The file is invalid, or its inputs or outputs do not match the recipe.
    """
    with _translate_onnx_errors(path):
        model = _read_model(path)
        metadata = {item.key: item.value for item in model.metadata_props}
        inputs = _get_inputs(model)
        lags_hops = tuple(map(int, metadata.get(LAGS_KEY, "").split()))
        if LAGS_KEY not in metadata or not len(inputs) == len(model.graph.output) == 1 + len(
            lags_hops
        ):
            raise DataError(
                f"the graph has {len(inputs)} input(s), {len(model.graph.output)} output(s) and "
                f"the metadata {LAGS_KEY} = {metadata.get(LAGS_KEY)!r}; expected the graph of one "
                "hop, with an input, an output and a lag for each state. For a network that "
                "processes whole strips, give network.module and --weights"
            )
        if is_line:
            for item in (*inputs, *model.graph.output):
                item.type.tensor_type.shape.dim[2].dim_param = "cell"

        cell_count, hop_frames, feature_count = feature_shape
        cell_count = 64 if is_line else cell_count
        network = OnnxStreamingNetwork(OnnxGraph(model), hop_frames, lags_hops)
        output_shape = tuple(network(torch.zeros(1, feature_count, cell_count, hop_frames)).shape)
        expected_shape = (1, output_count, cell_count if is_line else 1, 1)
        if output_shape != expected_shape:
            raise DataError(
                f"the first output has shape {output_shape}; expected (line, output, cell, hop) = "
                f"{expected_shape}"
            )
        return network
