"""Lowers convolutions and pooling. TFLite computes the one-dimensional kinds with a height of 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

from export.quantise.lowering.node import (
    Node,
    Value,
    arrange_axes,
    get_channels_last_axes,
    register_operators,
)
from export.quantise.lowering.shapes import pad_with_edges


class _Window(NamedTuple):
    """A node's channels-last input, and the geometry of its kernel on at least two axes."""

    tensor: Any
    sizes: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    paddings: np.ndarray
    """The padding before and after each spatial axis, with shape (axis, 2)."""

    @property
    def lengths(self) -> np.ndarray:
        return np.array(self.tensor.shape[1:-1])

    @property
    def extents(self) -> np.ndarray:
        return (self.sizes - 1) * self.dilations + 1

    @property
    def tensor_paddings(self) -> list[list[int]]:
        return [[0, 0], *self.paddings.tolist(), [0, 0]]

    def compute_same_paddings(self) -> np.ndarray:
        """Return the paddings that TensorFlow's SAME mode applies."""
        last_starts = (self.lengths - 1) // self.strides * self.strides
        totals = np.maximum(last_starts + self.extents - self.lengths, 0)
        return np.column_stack([totals // 2, totals - totals // 2])

    def find_padding_mode(self) -> str | None:
        """Return TensorFlow's name for `paddings`, or None if they need a separate operator."""
        if not self.paddings.any():
            return "VALID"
        return "SAME" if np.array_equal(self.paddings, self.compute_same_paddings()) else None


def _read_window(node: Node, kernel_shape: Sequence[int]) -> _Window:
    x = node.inputs[0]
    axis_count = len(kernel_shape)
    tensor = arrange_axes(x, get_channels_last_axes(axis_count + 2))
    is_one_dimensional = axis_count == 1

    def get_lengths(name: str, default: Sequence[int]) -> np.ndarray:
        return np.array([1] * is_one_dimensional + list(node.get_constant(name, default=default)))

    paddings = np.reshape(node.get_constant("pads", default=[0] * 2 * axis_count), (2, -1)).T
    window = _Window(
        tensor=tensor[:, None] if is_one_dimensional else tensor,
        sizes=get_lengths("kernel_shape", kernel_shape),
        strides=get_lengths("strides", [1] * axis_count),
        dilations=get_lengths("dilations", [1] * axis_count),
        paddings=np.pad(paddings, ((int(is_one_dimensional), 0), (0, 0))),
    )

    automatic_padding = node.get_constant("auto_pad")
    if automatic_padding == b"SAME_UPPER":
        return window._replace(paddings=window.compute_same_paddings())
    if automatic_padding == b"SAME_LOWER":
        return window._replace(paddings=window.compute_same_paddings()[:, ::-1])
    return window


def _build_output(node: Node, tensor: Any) -> Value:
    rank = len(node.inputs[0].axes)
    return Value(tf.squeeze(tensor, 1) if rank == 3 else tensor, get_channels_last_axes(rank))


def _read_filters(node: Node) -> tuple[_Window, np.ndarray]:
    """Return the window, and the weights with their first two ONNX axes last and exchanged."""
    weights = node.get_constant("weight", 1)
    window = _read_window(node, weights.shape[2:])
    weights = weights.reshape(*weights.shape[:2], *window.sizes)
    return window, np.moveaxis(weights, (0, 1), (-1, -2))


def _add_bias(node: Node, tensor: Any) -> Any:
    bias = node.get_constant("bias", 2)
    return tensor if bias is None else tf.nn.bias_add(tensor, bias)


@register_operators("Conv")
def _lower_convolution(node: Node) -> Value:
    window, filters = _read_filters(node)
    padding_mode = window.find_padding_mode()
    tensor = window.tensor if padding_mode else tf.pad(window.tensor, window.tensor_paddings)

    strides = [1, *window.strides.tolist(), 1]
    dilations = [1, *window.dilations.tolist(), 1]
    convolve = tf.nn.conv2d if filters.ndim == 4 else tf.nn.conv3d
    channel_count = tensor.shape[-1]
    if filters.ndim == 4 and node.get_constant("group", default=1) == channel_count > 1:
        convolve = tf.compat.v1.nn.depthwise_conv2d_native
        filters = filters.reshape(*window.sizes, channel_count, -1)
    tensor = convolve(tensor, filters, strides, padding_mode or "VALID", dilations=dilations)
    return _build_output(node, _add_bias(node, tensor))


@register_operators("ConvTranspose")
def _lower_transposed_convolution(node: Node) -> Value:
    window, filters = _read_filters(node)
    node.require_default("group", 1)
    if filters.ndim != 4 or window.dilations.max() > 1:
        raise NotImplementedError("it is dilated or three-dimensional; expected neither")

    full_lengths = (window.lengths - 1) * window.strides + window.sizes
    full_shape = [window.tensor.shape[0], *full_lengths.tolist(), filters.shape[2]]
    tensor = tf.nn.conv2d_transpose(
        window.tensor, filters, full_shape, window.strides.tolist(), "VALID"
    )
    extra_lengths = [0, 0, *node.get_constant("output_padding", default=[])][-2:]
    if any(extra_lengths):
        tensor = tf.pad(tensor, [[0, 0], *([0, length] for length in extra_lengths), [0, 0]])
    rows, columns = (slice(before, -after or None) for before, after in window.paddings.tolist())
    return _build_output(node, _add_bias(node, tensor[:, rows, columns]))


def _read_pooling_window(node: Node) -> tuple[_Window, _Window]:
    """Return the node's window, and a copy with any additional padding that `ceil_mode` implies."""
    window = _read_window(node, node.get_constant("kernel_shape"))
    if len(window.sizes) != 2 or window.dilations.max() > 1:
        raise NotImplementedError("it is dilated or three-dimensional; expected neither")
    if not node.get_constant("ceil_mode"):
        return window, window

    padded_lengths = window.lengths + window.paddings.sum(axis=1)
    extra_lengths = (window.sizes - padded_lengths) % window.strides
    # A window that would start in the padding is omitted.
    last_starts = padded_lengths + extra_lengths - window.sizes
    extra_lengths *= last_starts < window.lengths + window.paddings[:, 0]
    return window, window._replace(paddings=window.paddings + np.outer(extra_lengths, [0, 1]))


@register_operators("MaxPool")
def _lower_max_pooling(node: Node) -> Value:
    _, window = _read_pooling_window(node)
    padding_mode = window.find_padding_mode()
    # A repeated edge does not change a maximum, and unlike -inf it has an int8 value.
    tensor = (
        window.tensor if padding_mode else pad_with_edges(window.tensor, window.tensor_paddings)
    )
    tensor = tf.nn.max_pool2d(
        tensor, window.sizes.tolist(), window.strides.tolist(), padding_mode or "VALID"
    )
    return _build_output(node, tensor)


@register_operators("AveragePool")
def _lower_average_pooling(node: Node) -> Value:
    nominal_window, window = _read_pooling_window(node)
    tensor = (
        tf.pad(window.tensor, window.tensor_paddings) if window.paddings.any() else window.tensor
    )
    tensor = tf.nn.avg_pool2d(tensor, window.sizes.tolist(), window.strides.tolist(), "VALID")

    # Correct the mean of each window that contains zeros which the node does not count.
    counted_paddings = nominal_window.paddings * node.get_constant("count_include_pad", default=0)
    uncounted_paddings = window.paddings - counted_paddings
    if uncounted_paddings.any():
        is_counted = np.pad(
            np.ones(window.lengths + counted_paddings.sum(axis=1)), uncounted_paddings
        )
        fractions = sliding_window_view(is_counted, tuple(window.sizes)).mean(axis=(2, 3))
        tensor = tensor * (1 / fractions[:: window.strides[0], :: window.strides[1], None])
    return _build_output(node, tensor)
