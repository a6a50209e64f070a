"""Count a TFLite graph's FLOPs and weights from its tensor shapes.

The counts are independent of PyTorch's counter, so they verify the values in a bundle's manifest.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from edge.model.network import import_interpreter_class

COUNTED_OPERATORS = (
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "TRANSPOSE_CONV",
    "FULLY_CONNECTED",
    "BATCH_MATMUL",
)
MATRIX_OPERATORS = ("FULLY_CONNECTED", "BATCH_MATMUL")


class GraphCounts(NamedTuple):
    """The totals over a graph's `COUNTED_OPERATORS`."""

    flops: int
    """The number of multiplications and additions for one window."""
    weight_count: int
    """The number of weights and biases, with batch normalisation folded in."""


def count_convolution_macs(output_shape: Sequence[int], filter_shape: Sequence[int]) -> int:
    """Count a convolution's multiply-accumulates, given one output channel's `filter_shape`."""
    return math.prod(map(int, output_shape)) * math.prod(map(int, filter_shape))


def count_flops_and_weights(tflite: bytes) -> GraphCounts:
    """Count the FLOPs per window and the weights of the serialised graph `tflite`."""
    interpreter = import_interpreter_class()(model_content=tflite)
    shapes = {tensor["index"]: tensor["shape"] for tensor in interpreter.get_tensor_details()}

    # A stateful network has several inputs, and its window is one hop of one cell.
    is_stateful = len(interpreter.get_input_details()) > 1
    window_count = 1
    if is_stateful:
        window_count = min(int(output["shape"][1]) for output in interpreter.get_output_details())

    operators = interpreter._get_ops_details()
    activation_indices = {details["index"] for details in interpreter.get_input_details()}
    activation_indices.update(index for operator in operators for index in operator["outputs"])

    flops = 0
    weight_counts = {}
    for operator in operators:
        if operator["op_name"] not in COUNTED_OPERATORS:
            continue
        flops += 2 * _count_operator_macs(operator, shapes)

        # The first input of TRANSPOSE_CONV is its output shape. An omitted bias has index -1.
        operand_indices = operator["inputs"][int(operator["op_name"] == "TRANSPOSE_CONV") :]
        # An unrolled recurrent layer uses the same matrices in every time step. Convolutions share
        # a tensor only if the converter has merged equal constants, so each use is counted.
        owner = None if operator["op_name"] in MATRIX_OPERATORS else operator["index"]
        for index in operand_indices:
            if index >= 0 and index not in activation_indices:
                weight_counts[owner, index] = math.prod(map(int, shapes[index]))
    return GraphCounts(flops // window_count, sum(weight_counts.values()))


def _count_operator_macs(operator: Mapping[str, Any], shapes: Mapping[int, Sequence[int]]) -> int:
    """Count the multiply-accumulates of one of `COUNTED_OPERATORS`. `shapes` is keyed by tensor."""
    inputs = operator["inputs"]
    output_shape = shapes[operator["outputs"][0]]
    if operator["op_name"] == "BATCH_MATMUL":
        # The left matrix has one row per output row, whether or not it is stored transposed.
        inner_length = math.prod(shapes[inputs[0]][-2:]) // output_shape[-2]
        return count_convolution_macs(output_shape, [inner_length])

    kernel_shape = shapes[inputs[1]]
    if operator["op_name"] == "TRANSPOSE_CONV":
        # Each input value is multiplied by a kernel of shape (output channel, height, width).
        return count_convolution_macs(shapes[inputs[2]], kernel_shape[:-1])
    return count_convolution_macs(output_shape, [math.prod(kernel_shape) // output_shape[-1]])
