"""The interface of a stateful network, and a float stream that runs one hop by hop.

A stateful network is trained on whole strips, and exported as a step that processes one hop.
Tensors have shape (line, feature, cell, time).
"""

from collections import deque

import numpy as np
import torch
from torch import Tensor, nn

from export.networks.layers import as_network_input

# The longest memory that `measure_memory_hops` can find.
MAX_MEMORY_HOPS = 64
# A change of an output by less than this is rounding error.
OUTPUT_TOLERANCE = 1e-3


class StepNetwork(nn.Module):
    """A network that processes one hop, with its state as inputs and outputs.

    `forward(features, *past_inputs)` returns the scores, with shape (line, output, cell, 1), and
    then one tensor for each past input. The last time steps of that tensor are the past input of a
    later hop.
    """

    def create_initial_state(self, features: Tensor) -> list[Tensor]:
        """Return the past inputs, which are zeros, that precede the first hop's `features`."""
        raise NotImplementedError


class StreamingNetwork(nn.Module):
    """A network that maps (line, feature, cell, frame) to (line, output, cell, hop)."""

    hop_frames: int
    """The number of input frames in one hop."""
    lags_hops: tuple[int, ...]
    """For each past input of the step, the number of hops by which it is delayed."""

    def create_step(self) -> StepNetwork:
        """Return the equivalent network for one hop."""
        raise NotImplementedError


class FloatStream:
    """The float equivalent of `edge.model.stream_network.StreamNetwork`.

    It accepts the same line count and cell count as that class, but does not need them, because it
    allocates its state from the shape of the first hop.
    """

    def __init__(
        self, network: StreamingNetwork, _line_count: int = 0, _cell_count: int | None = None
    ) -> None:
        self._step = network.create_step().eval()
        self._lags_hops = network.lags_hops
        self._queues: list[deque[Tensor]] | None = None

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Map one hop, (line, cell, frame, feature), to its scores, (line, cell, output)."""
        scores, _ = self.process_hop(as_network_input(torch.from_numpy(features)))
        return scores[..., 0].transpose(1, 2).numpy().copy()

    @torch.no_grad()
    def process_hop(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Process one hop, and return its scores and the past inputs that the step received."""
        if self._queues is None:
            states = zip(self._step.create_initial_state(features), self._lags_hops, strict=True)
            self._queues = [deque([state] * lag_hops) for state, lag_hops in states]
        past_inputs = [queue.popleft() for queue in self._queues]
        scores, *outputs = self._step(features, *past_inputs)
        for queue, past_input, output in zip(self._queues, past_inputs, outputs, strict=True):
            queue.append(output[..., -past_input.shape[3] :].clone())
        return scores, past_inputs


def compute_streamed_outputs(network: StreamingNetwork, strips: Tensor) -> Tensor:
    """Return what `network` should return for `strips`, computed one hop at a time."""
    stream = FloatStream(network)
    return torch.cat([stream.process_hop(hop)[0] for hop in strips.split(network.hop_frames, 3)], 3)


def compute_step_inputs(
    network: StreamingNetwork, features: np.ndarray, hop_indices: np.ndarray
) -> list[Tensor]:
    """Compute the inputs that the step of `network` receives at selected hops of a stream.

    Args:
        network: The network that processes whole strips.
        features: One strip per line, with shape (line, cell, frame, feature).
        hop_indices: The hops to select from each line, with shape (line, selected hop).

    Returns:
        The features, and then each past input. The first axis of each tensor has one entry for each
        element of `hop_indices`, in the order of the hops.
    """
    stream = FloatStream(network)
    hops = as_network_input(torch.from_numpy(features)).split(network.hop_frames, 3)
    inputs_by_hop = []
    for hop_index, hop in enumerate(hops):
        _, past_inputs = stream.process_hop(hop)
        line_indices, _ = np.nonzero(hop_indices == hop_index)
        inputs_by_hop.append([tensor[line_indices] for tensor in (hop, *past_inputs)])
    return [torch.cat(tensors) for tensors in zip(*inputs_by_hop, strict=True)]


@torch.no_grad()
def measure_memory_hops(network: StreamingNetwork, feature_shape: tuple[int, ...]) -> int:
    """Return the number of hops for which one hop's features change the outputs of `network`."""
    cell_count, hop_frames, feature_count = feature_shape
    shape = (8, feature_count, cell_count, (MAX_MEMORY_HOPS + 1) * hop_frames)
    strips = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 4
    outputs = network.eval()(strips)
    strips[..., :hop_frames] += 1
    changes = (network(strips) - outputs).abs().amax(dim=(0, 1, 2))
    return max((changes > OUTPUT_TOLERANCE).nonzero().flatten().tolist(), default=0)
