"""Causal networks, which are trained on whole strips and exported as a graph for one hop.

Both forms use the same layers, and differ only in the source of each layer's past input.
`edge.model.stream_network` runs the exported graph.

Tensors have shape (line, feature, cell, time). For a point sensor, a line is one sensor and its
cells are groups of frequency bands.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from edge.core.settings import Count, Settings
from export.networks.layers import build_convolution
from export.networks.streaming import StepNetwork, StreamingNetwork

PastInputProvider = Callable[["CausalLayer", Tensor], Tensor]
"""A function that takes a layer and its current input, and returns the input that preceded it."""


class CausalSettings(Settings, frozen=True, kw_only=True):
    """The `[network]` table of a recipe with a causal network."""

    widths: tuple[Count, Count, Count, Count]
    """The feature counts of the three encoder layers and the neck. Lagged layers use the third."""
    memory_layers: Annotated[int, msgspec.Meta(ge=1, le=6)]
    """The number of residual layers after the encoder. Their lags are 1, 2, 4, ... hops."""


class CausalLayer(nn.Module):
    """A convolution over (cell, time) whose output depends only on current and past inputs.

    The layer has a residual connection if its stride is 1 and its two widths are equal.

    Args:
        widths: The numbers of input and output features.
        kernel_size: The kernel's size along (cell, time).
        stride: The stride along time.
        cell_dilation: The dilation along the cells.
        lag_hops: The dilation along time. If it exceeds 1, the input must have one time step per
            hop, and the kernel must have two taps along time.
        should_pad_cells: Whether to pad the cells with zeros, which preserves their count.

    Attributes:
        past_length: The number of past time steps that the kernel reads. It is 0 if the layer has
            no streaming state.
    """

    def __init__(
        self,
        widths: tuple[int, int],
        kernel_size: tuple[int, int],
        stride: int = 1,
        cell_dilation: int = 1,
        lag_hops: int = 1,
        should_pad_cells: bool = True,
    ) -> None:
        super().__init__()
        in_channels, out_channels = widths
        cell_taps, time_taps = kernel_size
        cell_padding = cell_taps // 2 * cell_dilation if should_pad_cells else 0
        self.convolution = build_convolution(
            in_channels,
            out_channels,
            kernel_size,
            stride=(1, stride),
            dilation=(cell_dilation, lag_hops),
            padding=(cell_padding, 0),
        )
        self.stride = stride
        self.lag_hops = lag_hops
        self.past_length = time_taps - stride
        self._is_residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor, get_past_input: PastInputProvider) -> Tensor:
        """Convolve `x`, after prepending the past that `get_past_input` returns along time."""
        y = self.convolution(torch.cat([get_past_input(self, x), x], 3) if self.past_length else x)
        # ReLU6 is bounded, so a few high-level inputs cannot enlarge the int8 quantisation step.
        return nn.functional.relu6(y + x if self._is_residual else y)

    @torch.no_grad()
    def fold_into_weights(self) -> None:
        """Fold the batch norm and the residual connection into the convolution's weights.

        The output in evaluation mode is unchanged. A second call has no effect.
        """
        if len(self.convolution) > 1:
            fused = nn.utils.fuse_conv_bn_eval(*self.convolution.eval())
            if self._is_residual:
                # The residual connection is an identity at the centre cell and the latest tap.
                centre_cell = fused.kernel_size[0] // 2
                fused.weight[:, :, centre_cell, -1] += torch.eye(fused.out_channels)
            self.convolution = nn.Sequential(fused)
            self._is_residual = False


def _create_zero_past(layer: CausalLayer, x: Tensor) -> Tensor:
    """Return the past input at the start of a stream, which is all zeros."""
    zeros = x.new_zeros(*x.shape[:3], layer.past_length * layer.lag_hops)
    return zeros.contiguous(memory_format=torch.channels_last)


class CausalNetwork(StreamingNetwork):
    """A sequence of causal layers that accepts any number of hops, and has one output per hop.

    Args:
        layers: The encoder layers, followed by the lagged layers.
        neck: The last hidden layer.
        head: The 1x1 convolution that computes the outputs.
    """

    def __init__(self, layers: Sequence[CausalLayer], neck: CausalLayer, head: nn.Conv2d) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.neck = neck
        self.head = head
        self.hop_frames = math.prod(layer.stride for layer in layers)
        self.lags_hops = tuple(layer.lag_hops for layer in (*layers, neck) if layer.past_length)

    def forward(self, x: Tensor, get_past_input: PastInputProvider | None = None) -> Tensor:
        """Map `x`, (line, feature, cell, frame), to outputs, (line, output, cell, hop).

        Without `get_past_input`, every layer's past input is zero.
        """
        for layer in (*self.layers, self.neck):
            x = layer(x, get_past_input or _create_zero_past)
        return self.head(x)

    def create_step(self) -> "HopStep":
        """Return a folded copy that processes one hop."""
        return HopStep(self)


def fold_network(network: nn.Module) -> CausalNetwork:
    """Return a copy of the causal `network` whose layers are folded into plain convolutions.

    This removes the residual additions, each of which would cost a pass over the data.
    """
    folded_network = copy.deepcopy(network).eval()
    assert isinstance(folded_network, CausalNetwork)
    for layer in (*folded_network.layers, folded_network.neck):
        layer.fold_into_weights()
    return folded_network


class HopStep(StepNetwork):
    """A folded copy of `network` that processes one hop, with its state as inputs and outputs."""

    def __init__(self, network: CausalNetwork) -> None:
        super().__init__()
        self.network = fold_network(network)

        output_length = network.hop_frames
        for module in self.network.modules():
            if not isinstance(module, nn.Conv2d):
                continue
            output_length //= module.stride[1]
            if output_length == 1:
                # The past input is already delayed by the lag, so the taps are adjacent in time.
                # They cover the whole input, so the layer needs neither dilation nor stride.
                module.dilation = (module.dilation[0], 1)
                module.stride = (1, 1)

    def create_initial_state(self, features: Tensor) -> list[Tensor]:
        """Return zeros with the shape of each layer's past input."""
        past_inputs = []

        def record_past_input(layer: CausalLayer, current_input: Tensor) -> Tensor:
            past_inputs.append(current_input.new_zeros(*current_input.shape[:3], layer.past_length))
            return past_inputs[-1]

        self.network(features, record_past_input)
        return past_inputs

    def forward(self, features: Tensor, *past_inputs: Tensor) -> tuple[Tensor, ...]:
        """Process one hop. Each past input has the `past_length` of its layer."""
        current_inputs: list[Tensor] = []

        def get_past_input(_: CausalLayer, current_input: Tensor) -> Tensor:
            current_inputs.append(current_input)
            return past_inputs[len(current_inputs) - 1]

        scores = self.network(features, get_past_input)
        return scores, *current_inputs
