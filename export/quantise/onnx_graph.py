"""The conventions for ONNX graphs that the export and the converter's process share."""

import re
from collections.abc import Collection

import onnx

# Each TFLite tensor is named after the index of the ONNX node that it derives from.
NODE_SCOPE_TEMPLATE = "node_{}"
NODE_SCOPE_PATTERN = re.compile(r"\bnode_(\d+)")
# The metadata key of a stateful graph's lags.
LAGS_KEY = "lags_hops"
REARRANGING_OPERATORS = {
    "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose",
    "Unsqueeze",
}  # fmt: skip


def list_input_names(model: onnx.ModelProto) -> list[str]:
    """Return the names of the inputs of `model`, without the weights that old exporters list."""
    weight_names = {initializer.name for initializer in model.graph.initializer}
    return [item.name for item in model.graph.input if item.name not in weight_names]


def list_output_nodes(model: onnx.ModelProto) -> list[int]:
    """Return the index of the node that computes each output of `model`, or 0 for an input."""
    indices = {name: index for index, node in enumerate(model.graph.node) for name in node.output}
    return [indices.get(output.name, 0) for output in model.graph.output]


def list_float_nodes(model: onnx.ModelProto, float_operators: Collection[str]) -> list[int]:
    """Return the indices of the nodes with `float_operators`, and of those that carry their state.

    The second kind only rearranges values between such a node and the graph's state.
    """
    nodes = list(model.graph.node)
    state_names = {*list_input_names(model)[1:], *(item.name for item in model.graph.output[1:])}
    # Each group is a set of rearranging nodes that are connected to one another, with its tensors.
    groups: list[tuple[set[int], set[str]]] = []
    for index, node in enumerate(nodes):
        if node.op_type in REARRANGING_OPERATORS:
            indices = {index}
            names = {*(node.input if node.op_type == "Concat" else node.input[:1]), *node.output}
            for group in [group for group in groups if group[1] & names]:
                groups.remove(group)
                indices |= group[0]
                names |= group[1]
            groups.append((indices, names))

    float_indices = {index for index, node in enumerate(nodes) if node.op_type in float_operators}
    float_names = {name for i in float_indices for name in (*nodes[i].input, *nodes[i].output)}
    for indices, names in groups:
        if names & state_names and names & float_names:
            float_indices |= indices
    return sorted(float_indices)
