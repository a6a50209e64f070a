"""Finds the layers of an int8 graph that still compute in float32, and measures their cost."""

import timeit
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge.model.network import create_interpreter
from export.quantise import flatbuffer

TIMED_RUN_COUNT = 20
CONVERSION_OPERATORS = {"QUANTIZE", "DEQUANTIZE"}


class FloatLayer(NamedTuple):
    """A layer that computes in float32. Its cost includes the conversions from and to int8."""

    description: str
    operator_names: tuple[str, ...]
    value_count: int
    """The number of float values that it computes in one run of the graph."""
    duration_s: float
    """The time that it takes in one run, on this machine."""
    time_fraction: float
    """`duration_s` as a fraction of the time of the whole graph."""


def list_float_layers(tflite: bytes, node_layers: Sequence[str]) -> list[FloatLayer]:
    """Return the float layers of `tflite`. `node_layers` describes each ONNX node's layer."""
    graph = flatbuffer.parse_graph(tflite)
    tensors = graph.subgraphs[0].tensors
    operators = graph.subgraphs[0].operators

    def list_float_tensors(operator: Any) -> set[int]:
        indices = (*operator.inputs, *operator.outputs)
        return {i for i in indices if i >= 0 and tensors[i].type == schema.TensorType.FLOAT32}

    operators_by_layer = defaultdict(list)
    conversions = []
    for operator in filter(list_float_tensors, operators):
        if flatbuffer.get_operator_name(graph, operator) in CONVERSION_OPERATORS:
            conversions.append(operator)
            continue
        node_index = flatbuffer.find_node_index(tensors[operator.outputs[0]])
        description = "an unidentified layer" if node_index is None else node_layers[node_index]
        operators_by_layer[description].append(operator)
    if not operators_by_layer:
        return []

    total_s = _measure_operators_s(graph, operators)
    layers = []
    for description, layer_operators in operators_by_layer.items():
        float_tensors = set().union(*map(list_float_tensors, layer_operators))
        adjacent = [item for item in conversions if list_float_tensors(item) & float_tensors]
        timed_operators = {*layer_operators, *adjacent}
        duration_s = _measure_operators_s(
            graph, [item for item in operators if item in timed_operators]
        )
        names = {flatbuffer.get_operator_name(graph, operator) for operator in layer_operators}
        layer = FloatLayer(
            description=description,
            operator_names=tuple(sorted(names)),
            value_count=sum(
                int(np.prod(tensors[item.outputs[0]].shape)) for item in layer_operators
            ),
            duration_s=duration_s,
            time_fraction=min(1, duration_s / total_s),
        )
        layers.append(layer)
    return layers


def build_float_layer_table(layers: Sequence[FloatLayer]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of a table of `layers`."""
    rows = [
        [
            layer.description,
            ", ".join(layer.operator_names),
            f"{layer.value_count:,}",
            f"{1e6 * layer.duration_s:,.1f} us",
            f"{layer.time_fraction:.0%}",
        ]
        for layer in layers
    ]
    return ["Layer", "Operators", "Float values", "Time here", "Of the network's time"], rows


def _measure_operators_s(graph: Any, operators: Sequence[Any]) -> float:
    """Return the shortest time of a graph that has only `operators`. This modifies `graph`."""
    subgraph = graph.subgraphs[0]
    produced = {index for operator in operators for index in operator.outputs}
    consumed = {index for operator in operators for index in operator.inputs if index >= 0}
    subgraph.operators = list(operators)
    subgraph.outputs = sorted(produced - consumed)
    subgraph.inputs = [
        index
        for index in consumed - produced
        if graph.buffers[subgraph.tensors[index].buffer].data is None
    ]
    graph.signatureDefs = []

    interpreter = create_interpreter(flatbuffer.serialise_graph(graph))
    for details in interpreter.get_input_details():
        # The largest int8 value is positive at any zero point, so every operator accepts it.
        value = 127 if details["dtype"] == np.int8 else 1
        interpreter.set_tensor(details["index"], np.full(details["shape"], value, details["dtype"]))
    return min(timeit.repeat(interpreter.invoke, number=1, repeat=TIMED_RUN_COUNT))
