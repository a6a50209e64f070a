"""Tests of the FLOP and weight counts, on single-purpose TFLite graphs with known totals."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from export.quantise.graph_counts import count_flops_and_weights


def build_graph(operator_name, shapes, operands, constant_indices=()):
    """Serialise a graph of one operator type, whose input is tensor 0.

    Each of `operands` lists one operator's input indices, followed by its output index.
    """
    buffers = [schema.BufferT()]
    tensors = []
    for index, shape in enumerate(shapes):
        tensor = schema.TensorT()
        tensor.shape = shape
        tensor.name = str(index)
        if index in constant_indices:
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT())
            buffers[-1].data = np.ones(shape, np.float32).ravel().view(np.uint8)
        tensors.append(tensor)

    subgraph = schema.SubGraphT()
    subgraph.tensors = tensors
    subgraph.inputs = [0]
    subgraph.outputs = [operands[-1][-1]]
    subgraph.operators = []
    for *input_indices, output_index in operands:
        operator = schema.OperatorT()
        operator.inputs = input_indices
        operator.outputs = [output_index]
        subgraph.operators.append(operator)

    operator_code = schema.OperatorCodeT()
    operator_code.builtinCode = getattr(schema.BuiltinOperator, operator_name)
    model = schema.ModelT()
    model.version = 3
    model.operatorCodes = [operator_code]
    model.subgraphs = [subgraph]
    model.buffers = buffers
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@pytest.mark.parametrize("left_shape", [(1, 2, 5, 3), (1, 2, 3, 5)], ids=["plain", "transposed"])
def test_batch_matmul_is_counted(left_shape):
    graph = build_graph("BATCH_MATMUL", [left_shape, (3, 7), (1, 2, 5, 7)], [(0, 1, 2)], [1])
    assert count_flops_and_weights(graph) == (2 * 2 * 5 * 3 * 7, 3 * 7)


def test_product_of_activations_has_no_weights():
    graph = build_graph("BATCH_MATMUL", [(1, 5, 3), (1, 5, 5)], [(0, 0, 1)])
    assert count_flops_and_weights(graph) == (2 * 5 * 3 * 5, 0)


def test_transposed_convolution_is_counted_per_input_value():
    shapes = [(1, 4, 5, 3), (4,), (7, 2, 2, 3), (7,), (1, 8, 10, 7)]
    graph = build_graph("TRANSPOSE_CONV", shapes, [(1, 2, 0, 3, 4)], [1, 2, 3])
    weight_count = 7 * 2 * 2 * 3
    assert count_flops_and_weights(graph) == (2 * 4 * 5 * weight_count, weight_count + 7)


def test_matrix_of_unrolled_recurrence_is_counted_once():
    shapes = [(1, 4), (4, 4), (1, 4), (1, 4)]
    graph = build_graph("FULLY_CONNECTED", shapes, [(0, 1, -1, 2), (2, 1, -1, 3)], [1])
    assert count_flops_and_weights(graph) == (2 * 2 * 16, 16)
