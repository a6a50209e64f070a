"""Lowers RNN, GRU and LSTM nodes by unrolling them, because TFLite cannot quantise a loop.

Each gate has its own matrix product, so that it has its own int8 range.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from export.quantise.lowering.arithmetic import apply_dense
from export.quantise.lowering.node import Node, Value, arrange_axes, register_operators

# The graph's size and the conversion's duration grow with the number of time steps.
MAX_TIME_STEPS = 1024
GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}
INITIAL_STATE_INDEX = 5
PEEPHOLE_INDEX = 7


def _advance_state(
    node: Node, inputs: list[Any], recurrents: list[Any], state: list[Any]
) -> list[Any]:
    """Return the next hidden state, followed by the next cell state for an LSTM.

    `inputs` and `recurrents` hold each gate's projection of the input and of the hidden state.
    """
    if node.operator == "RNN":
        is_relu = b"Relu" in node.get_constant("activations", default=())
        return [(tf.nn.relu if is_relu else tf.tanh)(inputs[0] + recurrents[0])]

    if node.operator == "GRU":
        update, reset = (tf.sigmoid(inputs[gate] + recurrents[gate]) for gate in range(2))
        candidate = tf.tanh(inputs[2] + reset * recurrents[2])
        return [candidate + update * (state[0] - candidate)]

    input_gate, output_gate, forget_gate = (
        tf.sigmoid(inputs[gate] + recurrents[gate]) for gate in range(3)
    )
    cell = forget_gate * state[1] + input_gate * tf.tanh(inputs[3] + recurrents[3])
    return [output_gate * tf.tanh(cell), cell]


def _unroll_direction(node: Node, direction_index: int, is_reversed: bool) -> list[Any]:
    """Return the hidden states, (time, batch, hidden), and each part of the final state."""
    sequence = arrange_axes(node.inputs[0])
    step_count, batch_size, input_size = sequence.shape
    rows = tf.reshape(sequence, (-1, input_size))
    gate_count = GATE_COUNTS[node.operator]
    input_weights = np.split(node.get_constant("W", 1)[direction_index], gate_count)
    recurrent_weights = np.split(node.get_constant("R", 2)[direction_index], gate_count)
    hidden_size = len(input_weights[0])
    zero_biases = np.zeros((2, 2 * gate_count * hidden_size), np.float32)
    biases = node.get_constant("B", 3, default=zero_biases)[direction_index]
    input_biases, recurrent_biases = biases.reshape(2, gate_count, hidden_size)

    state = []
    state_count = 2 if node.operator == "LSTM" else 1
    for index in range(INITIAL_STATE_INDEX, INITIAL_STATE_INDEX + state_count):
        initial_state = node.inputs[index] if index < len(node.inputs) else None
        if initial_state is None:
            state.append(tf.zeros((batch_size, hidden_size)))
        else:
            state.append(tf.unstack(arrange_axes(initial_state))[direction_index])

    inputs_by_gate = [
        tf.split(apply_dense(rows, weights.T, bias), step_count)
        for weights, bias in zip(input_weights, input_biases, strict=True)
    ]
    hidden_states = [None] * step_count
    for step in range(step_count)[:: -1 if is_reversed else 1]:
        recurrents = [
            apply_dense(state[0], weights.T, bias)
            for weights, bias in zip(recurrent_weights, recurrent_biases, strict=True)
        ]
        state = _advance_state(node, [inputs[step] for inputs in inputs_by_gate], recurrents, state)
        hidden_states[step] = state[0]
    return [tf.stack(hidden_states), *state]


@register_operators(*GATE_COUNTS)
def _lower_recurrent_layer(node: Node) -> list[Value]:
    node.require_default("layout", 0)
    node.require_default("clip", None)
    if node.operator == "GRU" and not node.get_constant("linear_before_reset"):
        raise NotImplementedError("linear_before_reset is 0; expected 1, as PyTorch writes it")
    if node.get_constant("P", PEEPHOLE_INDEX) is not None:
        raise NotImplementedError("it has peephole weights; expected none")
    step_count = node.inputs[0].shape[0]
    if step_count > MAX_TIME_STEPS:
        raise NotImplementedError(
            f"its input has {step_count:,} time steps; expected at most {MAX_TIME_STEPS:,}"
        )

    direction = node.get_constant("direction", default=b"forward")
    reversals = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}
    outputs_by_direction = [
        _unroll_direction(node, direction_index, is_reversed)
        for direction_index, is_reversed in enumerate(reversals[direction])
    ]
    sequences, *final_states = (
        tf.stack(list(outputs)) for outputs in zip(*outputs_by_direction, strict=True)
    )
    # ONNX orders the sequence's axes as (time, direction, batch, hidden).
    return [Value(sequences, (1, 0, 2, 3)), *map(Value.from_tensor, final_states)]
