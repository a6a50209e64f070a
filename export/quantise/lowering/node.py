"""The tensors and nodes that the lowering functions work on, and their registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class Value:
    """A computed ONNX tensor. Constant tensors are numpy arrays instead."""

    tensor: Any
    """The TensorFlow tensor."""
    axes: tuple[int, ...]
    """The ONNX axis that each axis of `tensor` holds."""

    @classmethod
    def from_tensor(cls, tensor: Any) -> "Value":
        """Wrap a `tensor` whose axes are in ONNX order."""
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in ONNX order."""
        return tuple(self.tensor.shape[self.find_axis(axis)] for axis in range(len(self.axes)))

    def find_axis(self, onnx_axis: int) -> int:
        """Return the axis of `tensor` that holds `onnx_axis`, which may be negative."""
        return self.axes.index(int(onnx_axis) % len(self.axes))

    def with_tensor(self, tensor: Any) -> "Value":
        """Return `tensor` as a value with the same axis order."""
        return Value(tensor, self.axes)


Operand = Value | np.ndarray


@dataclass(frozen=True)
class Node:
    """One ONNX node. An omitted optional input is None."""

    operator: str
    inputs: list[Any]
    attributes: dict[str, Any]
    output_count: int

    def get_constant(self, name: str, input_index: int | None = None, default: Any = None) -> Any:
        """Return the argument `name`, which is an attribute or an input according to the opset.

        Raises:
            NotImplementedError: The input depends on the features.
        """
        if name in self.attributes:
            return self.attributes[name]
        if input_index is None or input_index >= len(self.inputs):
            return default
        operand = self.inputs[input_index]
        if isinstance(operand, Value):
            raise NotImplementedError(f"its {name} input is computed; expected a constant")
        return default if operand is None else operand

    def require_default(self, name: str, expected: Any) -> None:
        """Raise NotImplementedError if the attribute `name` is set and is not `expected`."""
        if self.attributes.get(name, expected) != expected:
            raise NotImplementedError(f"{name} is {self.attributes[name]}; expected {expected}")


LoweringFunction = Callable[[Node], Value | list[Value]]
FUNCTIONS_BY_OPERATOR: dict[str, LoweringFunction] = {}


def register_operators(*operators: str) -> Callable[[LoweringFunction], LoweringFunction]:
    """Return a decorator that registers a function as the lowering of the ONNX `operators`."""

    def register_function(function: LoweringFunction) -> LoweringFunction:
        FUNCTIONS_BY_OPERATOR.update(dict.fromkeys(operators, function))
        return function

    return register_function


def get_channels_last_axes(rank: int) -> tuple[int, ...]:
    """Return the axis order in which ONNX axis 1, the channels, is last."""
    return (0, *range(2, rank), 1) if rank > 1 else tuple(range(rank))


def arrange_axes(operand: Operand, axes: Sequence[int] | None = None) -> Any:
    """Return the tensor of `operand` with `axes` as its axis order, or in ONNX order.

    Leading axes of length 1 are added if `axes` is longer than the shape, as in broadcasting.
    """
    shape = operand.shape
    axes = tuple(range(len(shape)) if axes is None else axes)
    padded_shape = (1,) * (len(axes) - len(shape)) + shape
    if isinstance(operand, np.ndarray):
        return tf.constant(operand.reshape(padded_shape).transpose(axes), tf.float32)

    if padded_shape != shape:
        operand = Value.from_tensor(tf.reshape(arrange_axes(operand), padded_shape))
    if operand.axes == axes:
        return operand.tensor
    return tf.transpose(operand.tensor, [operand.find_axis(axis) for axis in axes])


def align_operands(operands: Sequence[Operand]) -> tuple[list[Any], tuple[int, ...]]:
    """Return the tensors of `operands` in one axis order, which is that of the largest value."""
    rank = max(len(operand.shape) for operand in operands)
    values = [item for item in operands if isinstance(item, Value) and len(item.axes) == rank]
    axes = tuple(range(rank))
    if values:
        axes = max(values, key=lambda value: np.prod(value.shape)).axes
    return [arrange_axes(operand, axes) for operand in operands], axes
