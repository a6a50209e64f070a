"""Run a causal int8 network one hop at a time, so that each hop is encoded only once.

The graph itself is stateless. Its `output_0` holds the scores. Each `output_{n + 1}` holds the
current input of causal layer n, and is fed back as the input `past_{n}` after that layer's lag. A
ring buffer per layer stores the hops in between.
"""

import math
from collections.abc import Mapping

import numpy as np

from edge.model.network import (
    create_interpreter,
    get_quantisation,
    has_fixed_batch_size,
    quantise_tensor,
    validate_tensor_type,
)

# The tensor names in the graph's signature.
FEATURES_INPUT_NAME = "features"
PAST_INPUT_TEMPLATE = "past_{}"
OUTPUT_TEMPLATE = "output_{}"
# The relative tolerance between the scales of a state output and its past input. The converter
# calibrates the two separately, so they are equal only to within its rounding error.
SCALE_TOLERANCE = 1e-3


class StreamNetwork:
    """A causal network with the state of one stream. The state is initially zero.

    Args:
        tflite: The network, as a TFLite flatbuffer.
        lags_hops: The delay of each causal layer's past input.
        line_count: The batch size. A line is a range of cells on a fibre, or one point sensor.
        cell_count: The length of the second input axis, or None to keep the graph's own length.
        dtype: The type of the features and the scores, which is float32 only for a bundle's float
            graph. The state of a layer that stays in float is always float32.

    Attributes:
        output_count: The number of outputs per cell.
        logit_step: The quantisation step of the outputs.
        max_logit: The largest logit that an output can represent.

    Raises:
        ValueError: The features or the scores do not have `dtype`, or a state output and its past
            input are quantised differently.
    """

    def __init__(
        self,
        tflite: bytes,
        lags_hops: tuple[int, ...],
        line_count: int,
        cell_count: int | None,
        dtype: type = np.int8,
    ) -> None:
        interpreter = create_interpreter(tflite)
        self._interpreter = interpreter
        signature_runner = interpreter.get_signature_runner()
        inputs = signature_runner.get_input_details()
        outputs = signature_runner.get_output_details()
        # The interpreter raises an error if it runs while another object holds a reference to it.
        del signature_runner
        for details in (inputs[FEATURES_INPUT_NAME], outputs[OUTPUT_TEMPLATE.format(0)]):
            validate_tensor_type(details, dtype)

        # A user's network can fix the batch size, and then runs once for each line.
        batch_size = 1 if has_fixed_batch_size(interpreter) else line_count
        self._batch_slices = [
            slice(start, start + batch_size) for start in range(0, line_count, batch_size)
        ]

        # Each shape is updated in place, because the ring buffers are allocated from it below.
        for details in inputs.values():
            shape = details["shape"]
            shape[0] = batch_size
            if cell_count:
                shape[1] = cell_count
            interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
        self._feature_details = inputs[FEATURES_INPUT_NAME]
        self._score_details = outputs[OUTPUT_TEMPLATE.format(0)]

        # These lists have one entry per causal layer. A ring buffer has shape
        # (hop, line, cell, frame, feature).
        self._past_input_indices: list[int] = []
        self._state_output_indices: list[int] = []
        self._ring_buffers: list[np.ndarray] = []
        for layer_index, lag_hops in enumerate(lags_hops):
            past_input = inputs[PAST_INPUT_TEMPLATE.format(layer_index)]
            state_output = outputs[OUTPUT_TEMPLATE.format(layer_index + 1)]
            _validate_state_quantisation(
                layer_index, get_quantisation(past_input), get_quantisation(state_output)
            )
            _, zero_point = get_quantisation(past_input)
            ring_shape = (lag_hops, line_count, *past_input["shape"][1:])
            ring_buffer = np.full(ring_shape, zero_point, past_input["dtype"])
            self._past_input_indices.append(past_input["index"])
            self._state_output_indices.append(state_output["index"])
            self._ring_buffers.append(ring_buffer)
        self._hop_count = 0

        self.output_count = int(self._score_details["shape"][-1])
        self.logit_step, self._score_zero_point = get_quantisation(self._score_details)
        self.max_logit: float = (127 - self._score_zero_point) * self.logit_step

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Advance the network by one hop.

        Args:
            features: A float32 array with shape (line, cell, frame, feature).

        Returns:
            The dequantised outputs, with shape (line, cell, output).
        """
        inputs = quantise_tensor(features, self._feature_details)
        scores = np.concatenate([self._run_batch(inputs, lines) for lines in self._batch_slices])
        self._hop_count += 1
        return (scores - np.float32(self._score_zero_point)) * np.float32(self.logit_step)

    def _run_batch(self, inputs: np.ndarray, lines: slice) -> np.ndarray:
        """Update the state of `lines`, and return their quantised outputs."""
        interpreter = self._interpreter
        interpreter.set_tensor(self._feature_details["index"], inputs[lines])
        for index, ring_buffer in zip(self._past_input_indices, self._ring_buffers, strict=True):
            interpreter.set_tensor(index, ring_buffer[self._hop_count % len(ring_buffer), lines])
        interpreter.invoke()

        # `tensor` returns a view of the interpreter's memory. The view is not bound to a name,
        # because the interpreter cannot run again while a view exists.
        for index, ring_buffer in zip(self._state_output_indices, self._ring_buffers, strict=True):
            slot = self._hop_count % len(ring_buffer)
            frame_count = ring_buffer.shape[3]
            ring_buffer[slot, lines] = interpreter.tensor(index)()[:, :, -frame_count:]
        return interpreter.get_tensor(self._score_details["index"])[:, :, 0]

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the hop count and the ring buffers, which are not copied, by their stored keys."""
        state = {"hops": np.array(self._hop_count)}
        for layer_index, ring_buffer in enumerate(self._ring_buffers):
            state[f"ring_{layer_index}"] = ring_buffer
        return state

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned. Its arrays are not copied."""
        self._hop_count = int(state["hops"])
        layer_count = len(self._ring_buffers)
        self._ring_buffers = [state[f"ring_{layer_index}"] for layer_index in range(layer_count)]


def _validate_state_quantisation(
    layer_index: int, input_quantisation: tuple[float, int], output_quantisation: tuple[float, int]
) -> None:
    """Raise ValueError unless a layer's int8 state output can be copied to its past input."""
    input_scale, input_zero_point = input_quantisation
    output_scale, output_zero_point = output_quantisation
    is_same_scale = math.isclose(input_scale, output_scale, rel_tol=SCALE_TOLERANCE)
    if input_zero_point != output_zero_point or not is_same_scale:
        raise ValueError(
            f"the state of causal layer {layer_index} must have the same scale and zero point at "
            f"its input and output, got {input_quantisation} and {output_quantisation}"
        )
