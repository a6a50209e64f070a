"""Lowers the operators that move, select or pad values without computing new ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from export.quantise.lowering.node import (
    Node,
    Value,
    align_operands,
    arrange_axes,
    get_channels_last_axes,
    register_operators,
)


def reshape_value(x: Value, shape: Sequence[int]) -> Value:
    """Return `x` with the ONNX `shape`, in which one length may be -1."""
    shape = np.empty(x.shape, bool).reshape(shape).shape
    return x if shape == x.shape else Value.from_tensor(tf.reshape(arrange_axes(x), shape))


def _slice_axis(tensor: Any, axis: int, selection: slice | int) -> Any:
    return tensor[(slice(None),) * axis + (selection,)]


def pad_with_edges(tensor: Any, paddings: Sequence[Sequence[int]]) -> Any:
    """Repeat the first and last values of each axis, by its (before, after) in `paddings`."""
    for axis, (before, after) in enumerate(paddings):
        if before or after:
            first = _slice_axis(tensor, axis, slice(None, 1))
            last = _slice_axis(tensor, axis, slice(-1, None))
            tensor = tf.concat([first] * before + [tensor] + [last] * after, axis)
    return tensor


@register_operators("Transpose")
def _lower_transpose(node: Node) -> Value:
    x = node.inputs[0]
    permutation = list(node.get_constant("perm", default=reversed(range(len(x.axes)))))
    return Value(x.tensor, tuple(permutation.index(axis) for axis in x.axes))


@register_operators("Reshape")
def _lower_reshape(node: Node) -> Value:
    x = node.inputs[0]
    lengths = node.get_constant("shape", 1)
    return reshape_value(x, [length or x.shape[axis] for axis, length in enumerate(lengths)])


@register_operators("Flatten")
def _lower_flatten(node: Node) -> Value:
    x = node.inputs[0]
    return reshape_value(x, (int(np.prod(x.shape[: node.get_constant("axis", default=1)])), -1))


@register_operators("Squeeze", "Unsqueeze")
def _lower_squeeze(node: Node) -> Value:
    x = node.inputs[0]
    axes = node.get_constant("axes", 1)
    function: Any = np.squeeze if node.operator == "Squeeze" else np.expand_dims
    shape = function(np.empty(x.shape, bool), None if axes is None else tuple(axes)).shape
    return reshape_value(x, shape)


@register_operators("Concat")
def _lower_concatenation(node: Node) -> Value:
    tensors, axes = align_operands([item for item in node.inputs if all(item.shape)])
    return Value(tf.concat(tensors, axes.index(node.get_constant("axis") % len(axes))), axes)


@register_operators("Slice")
def _lower_slice(node: Node) -> Value:
    x = node.inputs[0]
    starts = node.get_constant("starts", 1)
    stops = node.get_constant("ends", 2)
    onnx_axes = node.get_constant("axes", 3, default=range(len(starts)))
    steps = node.get_constant("steps", 4, default=[1] * len(starts))

    selections = [slice(None)] * len(x.axes)
    for axis, start, stop, step in zip(onnx_axes, starts, stops, steps, strict=True):
        length = x.shape[axis]
        stop = int(stop) if -length <= stop < length else None
        start = int(np.clip(start, -length, length))
        selections[x.find_axis(axis)] = slice(start, stop, int(step))
    return x.with_tensor(x.tensor[tuple(selections)])


@register_operators("Split")
def _lower_split(node: Node) -> list[Value]:
    x = node.inputs[0]
    axis = x.find_axis(node.get_constant("axis", default=0))
    part_length = -(-x.tensor.shape[axis] // node.output_count)
    lengths = node.get_constant("split", 1, default=[part_length] * node.output_count)
    parts = tf.split(x.tensor, [*map(int, lengths[:-1]), -1], axis)
    return [x.with_tensor(part) for part in parts]


@register_operators("Gather")
def _lower_gather(node: Node) -> Value:
    indices = node.get_constant("indices", 1)
    x = node.inputs[0]
    axis = node.get_constant("axis", default=0) % len(x.axes)
    indices = np.asarray(indices % x.shape[axis], np.int32)
    if indices.ndim:
        return Value.from_tensor(tf.gather(arrange_axes(x), indices, axis=axis))
    remaining_axes = tuple(other - (other > axis) for other in x.axes if other != axis)
    return Value(_slice_axis(x.tensor, x.find_axis(axis), int(indices)), remaining_axes)


@register_operators("Expand")
def _lower_expansion(node: Node) -> Value:
    x = node.inputs[0]
    shape = np.broadcast_shapes(x.shape, tuple(node.get_constant("shape", 1)))
    if shape == x.shape:
        return x
    return Value.from_tensor(tf.broadcast_to(arrange_axes(x), shape))


@register_operators("Tile")
def _lower_tile(node: Node) -> Value:
    x = node.inputs[0]
    return x.with_tensor(tf.tile(x.tensor, node.get_constant("repeats", 1)[list(x.axes)].tolist()))


@register_operators("Pad")
def _lower_padding(node: Node) -> Value:
    x = node.inputs[0]
    onnx_axes = list(node.get_constant("axes", 3, default=range(len(x.axes))))
    onnx_paddings = np.zeros((len(x.axes), 2), int)
    onnx_paddings[onnx_axes] = np.reshape(node.get_constant("pads", 1), (2, -1)).T
    paddings = onnx_paddings[list(x.axes)].tolist()

    mode = node.get_constant("mode", default=b"constant").decode()
    if mode == "edge":
        return x.with_tensor(pad_with_edges(x.tensor, paddings))
    if mode not in ("constant", "reflect"):
        raise NotImplementedError(f"mode is {mode}; expected constant, edge or reflect")
    fill_value = np.asarray(node.get_constant("value", 2, default=0)).item()
    return x.with_tensor(tf.pad(x.tensor, paddings, mode, fill_value))


@register_operators("Resize")
def _lower_resize(node: Node) -> Value:
    x = node.inputs[0]
    shape = node.get_constant("sizes", 3)
    if shape is None:
        shape = np.multiply(x.shape, node.get_constant("scales", 2)).astype(int)
    # A one-dimensional signal is resized as an image with a height of 1.
    image = reshape_value(x, (*x.shape[:2], -1, x.shape[-1]))
    size = [1, *map(int, shape[2:])][-2:]

    mode = node.get_constant("mode", default=b"nearest")
    if mode not in (b"nearest", b"linear"):
        raise NotImplementedError(f"mode is {mode.decode()}; expected nearest or linear")
    resize = tf.raw_ops.ResizeBilinear if mode == b"linear" else tf.raw_ops.ResizeNearestNeighbor
    coordinates = node.get_constant("coordinate_transformation_mode", default=b"half_pixel")
    axes = get_channels_last_axes(4)
    tensor = resize(
        images=arrange_axes(image, axes),
        size=size,
        align_corners=coordinates == b"align_corners",
        half_pixel_centers=coordinates.endswith(b"half_pixel"),
    )
    return reshape_value(Value(tensor, axes), shape)
