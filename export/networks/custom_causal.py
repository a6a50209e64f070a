"""Streams a user's causal PyTorch module, without requiring any change to it.

A causal module reads the past in two ways: it pads the start of the time axis with zeros before a
convolution, or it runs a recurrent layer from a zero state. While the module processes one hop,
`_StateInjection` intercepts those calls and supplies the previous hop's values instead of zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from edge.core.errors import DataError
from edge.front_ends.perimeter_scorer import PADDING_CELLS
from export.networks.custom import CustomNetworkSettings, create_module, translate_module_errors
from export.networks.streaming import (
    OUTPUT_TOLERANCE,
    StepNetwork,
    StreamingNetwork,
    compute_streamed_outputs,
)

RECURRENT_FUNCTIONS = (torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu)
# The size of the strips on which a module is checked.
TRIAL_HOP_COUNT = 12
TRIAL_CELL_COUNT = 4 * PADDING_CELLS


class _StateInjection(TorchFunctionMode):
    """Replaces a module's initial zeros with `past_inputs`, or with zeros if that is None.

    Attributes:
        received_states: The past input that each intercepted call received.
        new_states: The tensor from which each of those is taken at the next hop.
    """

    def __init__(self, line_count: int, past_inputs: Sequence[Tensor] | None) -> None:
        super().__init__()
        self._line_count = line_count
        self._past_inputs = past_inputs
        self.received_states: list[Tensor] = []
        self.new_states: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.pad:
            return self._pad_input(*args, **kwargs)
        if function in (torch.conv1d, torch.conv2d):
            return self._run_convolution(function, *args, **kwargs)
        if function in RECURRENT_FUNCTIONS:
            return self._run_recurrent_layer(function, *args)
        return function(*args, **kwargs)

    def _as_state(self, x: Tensor) -> Tensor:
        """Give a tensor with shape (line * cell, feature, time) the four axes of a state."""
        if x.ndim == 4:
            return x
        return x.reshape(self._line_count, -1, *x.shape[1:]).transpose(1, 2)

    def _receive_state(self, zeros: Tensor) -> Tensor:
        """Return the next past input, in the shape of `zeros`."""
        if self._past_inputs is None:
            state = self._as_state(zeros)
        else:
            state = self._past_inputs[len(self.received_states)]
        self.received_states.append(state)
        return state if zeros.ndim == 4 else state.transpose(1, 2).flatten(0, 1)

    def _prepend_past(self, x: Tensor, length: int) -> Tensor:
        x = torch.cat([self._receive_state(x.new_zeros(*x.shape[:-1], length)), x], -1)
        self.new_states.append(self._as_state(x))
        return x

    def _pad_input(
        self, x: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
    ) -> Tensor:
        if pad[0] > 0 and mode == "constant" and not value:
            x = self._prepend_past(x, pad[0])
            pad = (0, *pad[1:])
        return nn.functional.pad(x, pad, mode, value) if any(pad) else x

    def _run_convolution(
        self,
        function: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """Convolve `x`. A temporal convolutional network pads both ends, and crops the output."""
        if isinstance(padding, tuple) and padding[-1]:
            x = self._pad_input(x, (padding[-1], padding[-1]))
            padding = (*padding[:-1], 0)
        return function(x, weight, bias, stride, padding, dilation, groups)

    def _run_recurrent_layer(
        self, function: Callable[..., Any], x: Tensor, initial_state: Any, *arguments: Any
    ) -> Any:
        is_bidirectional = arguments[-2]
        if is_bidirectional:
            return function(x, initial_state, *arguments)

        # PyTorch's recurrent state has shape (layer, line * cell, feature).
        parts = initial_state if function is torch.lstm else [initial_state]
        parts = [self._receive_state(part.permute(1, 2, 0)).permute(2, 0, 1) for part in parts]
        output, *final_parts = function(
            x, parts if function is torch.lstm else parts[0], *arguments
        )
        self.new_states += [self._as_state(part.permute(1, 2, 0)) for part in final_parts]
        return output, *final_parts


class _CustomStep(StepNetwork):
    def __init__(self, network: "CustomCausalNetwork") -> None:
        super().__init__()
        self.network = network

    def create_initial_state(self, features: Tensor) -> list[Tensor]:
        with _StateInjection(len(features), None) as injection:
            self.network(features)
        return injection.received_states

    def forward(self, features: Tensor, *past_inputs: Tensor) -> tuple[Tensor, ...]:
        with _StateInjection(features.shape[0], past_inputs) as injection:
            scores = self.network(features)
        return scores, *injection.new_states


class CustomCausalNetwork(StreamingNetwork):
    """A wrapper that gives a user's causal module the interface of a stateful network.

    Args:
        settings: The class to instantiate, and its arguments.
        feature_shape: The shape of one hop's features, as (cell, frame, feature).
        output_count: The number of outputs for each cell and hop.
        is_line: Whether the cells are positions on a line, whose number varies. Otherwise they are
            the band groups of one sensor, which the module must reduce to one.

    Raises:
        DataError: The module fails to load or run, has the wrong output shape, or is not causal.
    """

    def __init__(
        self,
        settings: CustomNetworkSettings,
        feature_shape: tuple[int, ...],
        output_count: int,
        is_line: bool,
    ) -> None:
        super().__init__()
        cell_count, self.hop_frames, feature_count = feature_shape
        self.body = create_module(settings, feature_shape, output_count)
        self.eval()

        cell_count = TRIAL_CELL_COUNT if is_line else cell_count
        shape = (2, feature_count, cell_count, TRIAL_HOP_COUNT * self.hop_frames)
        strips = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        with translate_module_errors(settings), torch.no_grad():
            outputs = self(strips)
            expected_shape = (2, output_count, cell_count if is_line else 1, TRIAL_HOP_COUNT)
            if outputs.shape != expected_shape:
                raise DataError(
                    f"it returned shape {tuple(outputs.shape)} for (line, feature, cell, frame) = "
                    f"{shape}; expected (line, output, cell, hop) = {expected_shape}"
                )
            state = self.create_step().create_initial_state(strips[..., : self.hop_frames])
            self.lags_hops = (1,) * len(state)
            self._validate_causality(strips, outputs)
            if is_line:
                self._validate_radius(strips, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (line, feature, cell, frame), to outputs, (line, output, cell, hop)."""
        outputs = self.body(x)
        return outputs[:, :, None] if outputs.ndim == 3 else outputs

    def create_step(self) -> StepNetwork:
        """Return a module that runs this network on one hop. It shares the weights."""
        return _CustomStep(self)

    def _validate_causality(self, strips: Tensor, outputs: Tensor) -> None:
        streamed_outputs = compute_streamed_outputs(self, strips)
        # The tolerance is relative, because an untrained module's outputs can vary very little.
        tolerance = OUTPUT_TOLERANCE * outputs.std(dim=3).mean().item() + 1e-6
        if streamed_outputs.shape != outputs.shape or not torch.allclose(
            streamed_outputs, outputs, atol=tolerance
        ):
            raise DataError(
                "its outputs differ when it runs one hop at a time; expected a causal module that "
                "reads earlier hops only through zero padding at the start of the last axis, or "
                "through a unidirectional GRU, LSTM or RNN"
            )

    def _validate_radius(self, strips: Tensor, outputs: Tensor) -> None:
        strips = strips.clone()
        strips[:, :, 0] += 1
        distant_changes = (self(strips) - outputs)[:, :, PADDING_CELLS + 1 :]
        if distant_changes.abs().max() > 1e-6:
            raise DataError(
                f"a cell's outputs depend on cells that are more than {PADDING_CELLS} cells away; "
                f"expected a receptive field of at most {2 * PADDING_CELLS + 1} cells"
            )
