"""Reads and edits TFLite graphs, before and after their quantisation."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge.model.stream_network import OUTPUT_TEMPLATE, PAST_INPUT_TEMPLATE
from export.quantise.onnx_graph import NODE_SCOPE_PATTERN, NODE_SCOPE_TEMPLATE

OPERATOR_NAMES = {
    code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()
}
# Beyond these inputs, the int8 output of each function no longer changes.
SATURATING_INPUTS = {"LOGISTIC": 6.5, "TANH": 3.25}


def parse_graph(tflite: bytes) -> Any:
    """Return the editable object that the flatbuffer `tflite` encodes."""
    return schema.ModelT.InitFromPackedBuf(bytearray(tflite))


def serialise_graph(graph: Any) -> bytes:
    """Return `graph` as a TFLite flatbuffer."""
    builder = flatbuffers.Builder()
    builder.Finish(graph.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def get_operator_name(graph: Any, operator: Any) -> str:
    """Return the name of `operator`, such as CONV_2D."""
    code = graph.operatorCodes[operator.opcodeIndex]
    return OPERATOR_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]


def find_node_index(tensor: Any) -> int | None:
    """Return the index of the first ONNX node that `tensor` derives from, if its name has one."""
    return min(map(int, NODE_SCOPE_PATTERN.findall(tensor.name.decode())), default=None)


def name_outputs(graph: Any, node_indices: Sequence[int]) -> None:
    """Add each output's ONNX node to its tensor's name, from which the converter removed it."""
    tensors = graph.subgraphs[0].tensors
    indices_by_name = {
        item.name.decode(): item.tensorIndex for item in graph.signatureDefs[0].outputs
    }
    for output_index, node_index in enumerate(node_indices):
        tensor = tensors[indices_by_name[OUTPUT_TEMPLATE.format(output_index)]]
        tensor.name += f";{NODE_SCOPE_TEMPLATE.format(node_index)}/output".encode()


def list_tensor_names(graph: Any, node_indices: Collection[int]) -> list[str]:
    """Return the names of the tensors that derive from the ONNX nodes at `node_indices`."""
    tensors = graph.subgraphs[0].tensors
    return [tensor.name.decode() for tensor in tensors if find_node_index(tensor) in node_indices]


def clip_saturating_ranges(graph: Any) -> None:
    """Narrow the calibrated range of each tensor that is the input of only a sigmoid or a tanh.

    Clipping such a tensor does not change the function's output, and gives it a finer int8 step.
    """
    subgraph = graph.subgraphs[0]
    consumers_by_tensor = defaultdict(set)
    for operator in subgraph.operators:
        for tensor_index in operator.inputs:
            consumers_by_tensor[tensor_index].add(get_operator_name(graph, operator))

    for operator in subgraph.operators:
        tensor_index = operator.outputs[0]
        consumers = consumers_by_tensor[tensor_index]
        if len(consumers) == 1 and tensor_index not in subgraph.outputs:
            limit = SATURATING_INPUTS.get(consumers.pop())
            ranges = subgraph.tensors[tensor_index].quantization
            if limit:
                ranges.min = np.clip(ranges.min, -limit, limit)
                ranges.max = np.clip(ranges.max, -limit, limit)


def expose_unused_tensors(graph: Any) -> None:
    """Append each computed tensor that nothing reads to the outputs of `graph`.

    The quantiser sometimes leaves a splitting operator in float if one of its outputs is unused.
    """
    subgraph = graph.subgraphs[0]
    computed_indices = {index for operator in subgraph.operators for index in operator.outputs}
    read_indices = {index for operator in subgraph.operators for index in operator.inputs}
    unused_indices = sorted(computed_indices - read_indices - set(subgraph.outputs))
    subgraph.outputs = [*subgraph.outputs, *unused_indices]
    for index in unused_indices:
        entry = schema.TensorMapT(name=b"unused_%d" % index, tensorIndex=index)
        graph.signatureDefs[0].outputs.append(entry)


def hide_unused_tensors(graph: Any) -> None:
    """Remove the outputs that `expose_unused_tensors` added."""
    (signature,) = graph.signatureDefs
    signature.outputs = [item for item in signature.outputs if not item.name.startswith(b"unused")]
    subgraph = graph.subgraphs[0]
    subgraph.outputs = subgraph.outputs[: len(signature.outputs)]


def _list_states(graph: Any) -> list[tuple[Any, Any]]:
    """Return the signature's entries for each past input and for the output that feeds it."""
    (signature,) = graph.signatureDefs
    entries = {item.name.decode(): item for item in (*signature.inputs, *signature.outputs)}
    return [
        (entries[PAST_INPUT_TEMPLATE.format(index)], entries[OUTPUT_TEMPLATE.format(index + 1)])
        for index in range(len(signature.inputs) - 1)
    ]


def match_state_ranges(graph: Any) -> None:
    """Give each past input the calibrated range of the output that is fed back to it.

    Both then have the same int8 scale, so the runtime can copy the state without requantising it.
    """
    tensors = graph.subgraphs[0].tensors
    for past_input, output in _list_states(graph):
        tensors[past_input.tensorIndex].quantization = tensors[output.tensorIndex].quantization


def store_states_in_float(graph: Any) -> None:
    """Make each state float32 if it is only dequantised on entry and quantised again on exit."""
    subgraph = graph.subgraphs[0]
    for past_input, output in _list_states(graph):
        operators = [
            *(item for item in subgraph.operators if past_input.tensorIndex in item.inputs),
            *(item for item in subgraph.operators if output.tensorIndex in item.outputs),
        ]
        if [get_operator_name(graph, item) for item in operators] != ["DEQUANTIZE", "QUANTIZE"]:
            continue
        dequantisation, quantisation = operators
        subgraph.operators.remove(dequantisation)
        if not any(output.tensorIndex in item.inputs for item in subgraph.operators):
            subgraph.operators.remove(quantisation)
        subgraph.inputs = np.where(
            subgraph.inputs == past_input.tensorIndex, dequantisation.outputs[0], subgraph.inputs
        )
        subgraph.outputs = np.where(
            subgraph.outputs == output.tensorIndex, quantisation.inputs[0], subgraph.outputs
        )
        past_input.tensorIndex = dequantisation.outputs[0]
        output.tensorIndex = quantisation.inputs[0]


def make_cell_axis_resizable(tflite: bytes, cell_count: int) -> bytes:
    """Replace each multiple of the prime `cell_count` in the graph's constant shapes with -1.

    The converter needs static shapes, but the runtime resizes the graph to the length of a line.
    """
    graph = parse_graph(tflite)
    subgraph = graph.subgraphs[0]
    for operator in subgraph.operators:
        if get_operator_name(graph, operator) in ("RESHAPE", "SLICE"):
            buffer = graph.buffers[subgraph.tensors[operator.inputs[-1]].buffer]
            lengths = buffer.data.view(np.int32)
            is_cell_axis = (lengths > 0) & (lengths % cell_count == 0)
            buffer.data = np.where(is_cell_axis, np.int32(-1), lengths).view(np.uint8)
    return serialise_graph(graph)
