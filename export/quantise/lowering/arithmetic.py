"""Lowers element-wise operators, reductions, normalisations and matrix products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from export.quantise.lowering.node import (
    Node,
    Operand,
    Value,
    align_operands,
    arrange_axes,
    register_operators,
)

DEFAULT_EPSILON = 1e-5
SELU_ALPHA = 1.6732632
SELU_SCALE = 1.050701


def _compute_erf(x: Any, _node: Node) -> Any:
    """Approximate erf to within 4e-4, because TFLite has no such operator."""
    x = tf.clip_by_value(x, -3, 3)
    return tf.tanh(x * (1.1283792 + 0.10278 * x * x))


def _compute_elu(x: Any, alpha: float) -> Any:
    """Compute an ELU from operators that the converter quantises, unlike TFLite's own ELU."""
    return tf.nn.relu(x) + alpha * (tf.exp(tf.minimum(x, 0)) - 1)


def _compute_hard_sigmoid(x: Any, node: Node) -> Any:
    slope = node.get_constant("alpha", default=0.2)
    offset = node.get_constant("beta", default=0.5)
    return tf.nn.relu6(x * (6 * slope) + 6 * offset) * (1 / 6)


def _clip_values(x: Any, node: Node) -> Any:
    minimum = node.get_constant("min", 1)
    maximum = node.get_constant("max", 2)
    if (minimum, maximum) == (0, 6):
        return tf.nn.relu6(x)
    if minimum is not None:
        x = tf.maximum(x, float(minimum))
    return x if maximum is None else tf.minimum(x, float(maximum))


def _cast_values(x: Any, node: Node) -> Any:
    node.require_default("to", 1)  # This is ONNX's code for float32.
    return x


UNARY_FUNCTIONS: dict[str, Callable[[Any, Node], Any]] = {
    "Abs": lambda x, _: tf.abs(x),
    "Cast": _cast_values,
    "Clip": _clip_values,
    "Cos": lambda x, _: tf.cos(x),
    "Dropout": lambda x, _: x,
    "Elu": lambda x, node: _compute_elu(x, node.get_constant("alpha", default=1.0)),
    "Erf": _compute_erf,
    "Exp": lambda x, _: tf.exp(x),
    "Gelu": lambda x, node: tf.nn.gelu(x, node.get_constant("approximate") == b"tanh"),
    "HardSigmoid": _compute_hard_sigmoid,
    "HardSwish": lambda x, _: x * tf.nn.relu6(x + 3) * (1 / 6),
    "Identity": lambda x, _: x,
    "LeakyRelu": lambda x, node: tf.nn.leaky_relu(x, node.get_constant("alpha", default=0.01)),
    "Log": lambda x, _: tf.math.log(x),
    "Mish": lambda x, _: x * tf.tanh(tf.nn.softplus(x)),
    "Neg": lambda x, _: x * -1,
    "Reciprocal": lambda x, _: 1 / x,
    "Relu": lambda x, _: tf.nn.relu(x),
    "Selu": lambda x, _: SELU_SCALE * _compute_elu(x, SELU_ALPHA),
    "Sigmoid": lambda x, _: tf.sigmoid(x),
    "Sin": lambda x, _: tf.sin(x),
    "Softplus": lambda x, _: tf.nn.softplus(x),
    "Sqrt": lambda x, _: tf.sqrt(x),
    "Tanh": lambda x, _: tf.tanh(x),
}
BINARY_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": tf.add,
    "Div": tf.divide,
    "Max": tf.maximum,
    "Min": tf.minimum,
    "Mul": tf.multiply,
    "Pow": tf.pow,
    "PRelu": lambda x, slope: tf.nn.relu(x) * (1 - slope) + x * slope,
    "Sub": tf.subtract,
    "Sum": tf.add,
}
REDUCTION_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "GlobalAveragePool": tf.reduce_mean,
    "GlobalMaxPool": tf.reduce_max,
    "ReduceL2": lambda x, *arguments: tf.sqrt(tf.reduce_sum(x * x, *arguments)),
    "ReduceMax": tf.reduce_max,
    "ReduceMean": tf.reduce_mean,
    "ReduceMin": tf.reduce_min,
    "ReduceSum": tf.reduce_sum,
}


@register_operators(*UNARY_FUNCTIONS)
def _lower_unary(node: Node) -> Value:
    x = node.inputs[0]
    return x.with_tensor(UNARY_FUNCTIONS[node.operator](x.tensor, node))


@register_operators(*BINARY_FUNCTIONS)
def _lower_binary(node: Node) -> Value:
    operator = node.operator
    operands = list(node.inputs)
    # TFLite has an int8 multiplication, but no int8 power or division.
    if isinstance(operands[-1], np.ndarray):
        if operator == "Div":
            operator = "Mul"
            operands[1] = np.asarray(1 / operands[1])
        elif operator == "Pow" and np.all(operands[1] == 2):
            operator = "Mul"
            operands[1] = operands[0]
    tensors, axes = align_operands(operands)
    return Value(functools.reduce(BINARY_FUNCTIONS[operator], tensors), axes)


@register_operators(*REDUCTION_FUNCTIONS)
def _lower_reduction(node: Node) -> Value:
    x = node.inputs[0]
    first_axis = 2 if node.operator.startswith("Global") else 0
    onnx_axes = node.get_constant("axes", 1, default=range(first_axis, len(x.axes)))
    reduced_axes = [x.find_axis(axis) for axis in onnx_axes]
    should_keep_axes = bool(node.get_constant("keepdims", default=1))
    tensor = REDUCTION_FUNCTIONS[node.operator](x.tensor, reduced_axes, should_keep_axes)
    if should_keep_axes:
        return x.with_tensor(tensor)
    remaining_axes = [axis for index, axis in enumerate(x.axes) if index not in reduced_axes]
    return Value(tensor, tuple(sorted(remaining_axes).index(axis) for axis in remaining_axes))


@register_operators("Softmax", "LogSoftmax")
def _lower_softmax(node: Node) -> Value:
    x = node.inputs[0]
    softmax_axis = node.get_constant("axis", default=-1) % len(x.axes)
    axes = (*(axis for axis in x.axes if axis != softmax_axis), softmax_axis)
    function = tf.nn.softmax if node.operator == "Softmax" else tf.nn.log_softmax
    return Value(function(arrange_axes(x, axes)), axes)


def _standardise_values(x: Value, onnx_axes: Sequence[int], node: Node) -> Value:
    """Give `x` a mean of 0 and a variance of 1 along `onnx_axes`."""
    axes = [x.find_axis(axis) for axis in onnx_axes]
    centred = x.tensor - tf.reduce_mean(x.tensor, axes, keepdims=True)
    variance = tf.reduce_mean(centred * centred, axes, keepdims=True)
    epsilon = node.get_constant("epsilon", default=DEFAULT_EPSILON)
    return x.with_tensor(centred * tf.math.rsqrt(variance + epsilon))


def _apply_affine(x: Value, scale: np.ndarray, bias: np.ndarray) -> Value:
    return x.with_tensor(x.tensor * arrange_axes(scale, x.axes) + arrange_axes(bias, x.axes))


def _get_channel_parameters(node: Node, names: Sequence[str]) -> list[np.ndarray]:
    """Return the inputs that follow the first, shaped to broadcast along its channel axis."""
    shape = (-1,) + (1,) * (len(node.inputs[0].axes) - 2)
    return [node.get_constant(name, index).reshape(shape) for index, name in enumerate(names, 1)]


@register_operators("LayerNormalization")
def _lower_layer_normalisation(node: Node) -> Value:
    x = node.inputs[0]
    rank = len(x.axes)
    x = _standardise_values(x, range(node.get_constant("axis", default=-1) % rank, rank), node)
    bias = node.get_constant("bias", 2, default=np.zeros(1))
    return _apply_affine(x, node.get_constant("scale", 1), bias)


@register_operators("InstanceNormalization")
def _lower_instance_normalisation(node: Node) -> Value:
    x = node.inputs[0]
    scale, bias = _get_channel_parameters(node, ("scale", "bias"))
    return _apply_affine(_standardise_values(x, range(2, len(x.axes)), node), scale, bias)


@register_operators("BatchNormalization")
def _lower_batch_normalisation(node: Node) -> Value:
    node.require_default("training_mode", 0)
    scale, bias, mean, variance = _get_channel_parameters(node, ("scale", "bias", "mean", "var"))
    scale = scale / np.sqrt(variance + node.get_constant("epsilon", default=DEFAULT_EPSILON))
    return _apply_affine(node.inputs[0], scale, bias - mean * scale)


def apply_dense(tensor: Any, weights: np.ndarray, bias: np.ndarray | None = None) -> Any:
    """Multiply the last axis of `tensor` by `weights`, (input, output), and add any `bias`."""
    rows = tf.matmul(tf.reshape(tensor, (-1, len(weights))), weights)
    if bias is not None:
        rows = tf.nn.bias_add(rows, bias)
    return tf.reshape(rows, (*tensor.shape[:-1], weights.shape[1]))


def _multiply_matrices(left: Operand, right: Operand) -> Value:
    if isinstance(left, Value) and isinstance(right, np.ndarray) and right.ndim == 2:
        # The order of the other axes is irrelevant, so only the last axis may have to move.
        last_axis = len(left.axes) - 1
        axes = (*(axis for axis in left.axes if axis != last_axis), last_axis)
        return Value(apply_dense(arrange_axes(left, axes), right), axes)
    if len(right.shape) == 1:
        return Value.from_tensor(tf.reduce_sum(arrange_axes(left) * arrange_axes(right), -1))
    return Value.from_tensor(tf.matmul(arrange_axes(left), arrange_axes(right)))


@register_operators("MatMul")
def _lower_matrix_product(node: Node) -> Value:
    return _multiply_matrices(*node.inputs)


@register_operators("Gemm")
def _lower_general_matrix_product(node: Node) -> Value:
    for name, expected in (("transA", 0), ("alpha", 1), ("beta", 1)):
        node.require_default(name, expected)
    weights = node.get_constant("weight", 1)
    product = _multiply_matrices(
        node.inputs[0], weights.T if node.get_constant("transB") else weights
    )
    bias = node.get_constant("bias", 2)
    return product if bias is None else product.with_tensor(product.tensor + bias)


@register_operators("Einsum")
def _lower_einstein_sum(node: Node) -> Value:
    equation = node.get_constant("equation").decode()
    return Value.from_tensor(tf.einsum(equation, *map(arrange_axes, node.inputs)))
