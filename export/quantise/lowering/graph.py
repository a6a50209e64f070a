"""Lowers a whole graph, node by node. Nodes whose inputs are all constant are evaluated instead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from onnx.reference import ReferenceEvaluator

from export.quantise.lowering import arithmetic, convolution, recurrent, shapes  # noqa: F401
from export.quantise.lowering.node import (
    FUNCTIONS_BY_OPERATOR,
    Node,
    Value,
    arrange_axes,
    get_channels_last_axes,
)
from export.quantise.onnx_graph import NODE_SCOPE_TEMPLATE, list_input_names


class NodeError(Exception):
    """A failure to lower the node at `node_index`. The message gives the reason."""

    def __init__(self, node_index: int, reason: str) -> None:
        super().__init__(reason)
        self.node_index = node_index


def lower_graph(model: onnx.ModelProto, input_tensors: Sequence[Any]) -> list[Any]:
    """Compute the outputs of `model` from `input_tensors`. All of them are channels-last.

    Raises:
        NodeError: A node is unsupported.
    """
    graph = model.graph
    operands: dict[str, Any] = {"": None}
    operands |= {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer}
    for name, tensor in zip(list_input_names(model), input_tensors, strict=True):
        operands[name] = Value(tensor, get_channels_last_axes(len(tensor.shape)))
    opsets = {opset.domain: opset.version for opset in model.opset_import}

    for node_index, node in enumerate(graph.node):
        inputs = [operands[name] for name in node.input]
        try:
            with tf.name_scope(NODE_SCOPE_TEMPLATE.format(node_index)):
                outputs = _lower_node(node, inputs, opsets)
        except NotImplementedError as error:
            raise NodeError(node_index, str(error)) from error
        except Exception as error:  # TensorFlow and ONNX raise many unrelated exception types.
            input_shapes = [operand.shape for operand in inputs if operand is not None]
            reason = f"{node.op_type} is not supported with the input shapes {input_shapes}"
            raise NodeError(node_index, reason) from error
        operands |= {
            name: output for name, output in zip(node.output, outputs, strict=False) if name
        }

    outputs = [operands[output.name] for output in graph.output]
    return [arrange_axes(output, get_channels_last_axes(len(output.shape))) for output in outputs]


def _lower_node(node: onnx.NodeProto, inputs: list[Any], opsets: dict[str, int]) -> list[Any]:
    if node.op_type in ("Shape", "Size"):
        inputs = [np.empty(inputs[0].shape, bool)]
    if not any(isinstance(operand, Value) for operand in inputs):
        constants = dict(zip(node.input, inputs, strict=True))
        results = ReferenceEvaluator(node, opsets=opsets).run(None, constants)
        return [np.asarray(result) for result in results]

    if node.op_type not in FUNCTIONS_BY_OPERATOR:
        raise NotImplementedError(f"the ONNX operator {node.op_type} is not supported")
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    function = FUNCTIONS_BY_OPERATOR[node.op_type]
    outputs = function(Node(node.op_type, inputs, attributes, len(node.output)))
    return outputs if isinstance(outputs, list) else [outputs]
