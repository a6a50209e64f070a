"""An optimised implementation of `perimeter` in PyWavelets and PyTorch, for timing comparisons.

It decomposes a long block along the required nodes only, and passes the band levels to the same
network in float32. It omits common-mode removal, channel weighting, band alignment, the noise floor
and all state between blocks, so the comparison favours the peer.
"""

import numpy as np
import pywt
import torch
from msgspec.structs import replace

from bench.harness.runtimes import make_pytorch_runner
from bench.harness.selective_pywt import compute_pywt_bands
from edge.front_ends.perimeter import PerimeterFrontEnd
from export.networks.causal import fold_network
from export.networks.layers import as_network_input
from export.tasks.registry import load_recipe

CHUNK_CHANNELS = 16
"""The maximum number of channels that PyWavelets decomposes at a time."""


class LinePeer:
    """The transform of `front_end`, followed by an untrained network of the `perimeter` recipe."""

    def __init__(self, front_end: PerimeterFrontEnd) -> None:
        network = fold_network(replace(load_recipe("perimeter"), front_end=front_end).new_network())
        self._run_network = make_pytorch_runner(network)
        self._front_end = front_end

    def compute_logits(self, block: np.ndarray, cell_channels: int) -> object:
        """Compute the network's output for one block.

        Args:
            block: A whole number of hops, with shape (time, channel).
            cell_channels: The number of adjacent channels whose levels are averaged into one cell.
        """
        front_end = self._front_end
        signals = np.ascontiguousarray(block.T, np.float32)
        coefficients, octave_power = self._decompose_signals(signals)

        group_starts = np.array(front_end.group_edges[:-1]) - front_end.group_edges[0]
        group_power = np.add.reduceat(np.square(coefficients), group_starts, axis=1)
        frame_power = sum(
            group_power[..., offset :: front_end.frame_coefficients]
            for offset in range(front_end.frame_coefficients)
        )
        levels = np.log(np.concatenate([frame_power, octave_power], axis=1) + np.float32(1e-30))

        # Both arrays of levels have shape (cell, band group, frame).
        cell_levels = levels.reshape(-1, cell_channels, *levels.shape[1:]).mean(axis=1)
        relative_levels = cell_levels - cell_levels.mean(axis=2, keepdims=True)
        features = np.concatenate([relative_levels, cell_levels], axis=1).transpose(0, 2, 1)[None]
        return self._run_network(as_network_input(torch.from_numpy(np.ascontiguousarray(features))))

    def _decompose_signals(self, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Decompose `signals`, with shape (channel, time).

        Returns:
            The coefficients, (channel, band, coefficient), and the power of any upper octaves,
            (channel, octave, frame).
        """
        front_end = self._front_end
        coefficient_count = signals.shape[1] >> front_end.level
        frame_count = coefficient_count // front_end.frame_coefficients
        octave_count = front_end.group_count - front_end.band_group_count
        octave_power = np.empty((len(signals), octave_count, frame_count), np.float32)

        # PyWavelets pads the signal, which adds coefficients.
        chunk_coefficients = []
        for start_channel in range(0, len(signals), CHUNK_CHANNELS):
            channels = slice(start_channel, start_channel + CHUNK_CHANNELS)
            approximation = signals[channels]
            for depth in range(octave_count):
                approximation, detail = pywt.dwt(approximation, front_end.wavelet)
                detail_count = signals.shape[1] >> (depth + 1)
                frames = detail[:, :detail_count].reshape(len(detail), frame_count, -1)
                octave_power[channels, -1 - depth] = np.einsum("cfv,cfv->cf", frames, frames)
            bands = compute_pywt_bands(
                approximation, front_end.wavelet, front_end.level - octave_count, front_end.bands
            )
            chunk_coefficients.append(bands[..., -coefficient_count:])
        return np.concatenate(chunk_coefficients), octave_power
