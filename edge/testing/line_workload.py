"""Generates the samples of a long simulated line, for measuring speed and memory use.

It repeats a precomputed loop instead of simulating every sample, so that it is fast enough to send
at 75 MB/s.
"""

import math
from collections.abc import Iterator

import numpy as np

from edge.simulate.line import NOISE_RMS_COUNTS, Line
from edge.simulate.scene import Event, add_patches
from edge.testing.repetition import iter_dithered_blocks

RATE_HZ = 1000
SPACING_M = 1.6
# The samples repeat after this duration, and after this many channels, which cover 4 km.
LOOP_S = 20.0
LOOP_CHANNELS = 2500
BLOCK_SAMPLES = 50


class LineWorkload:
    """The int16 samples of a line of `channel_count` channels, which repeat in time and position.

    Attributes:
        line: The whole line, whose `event` method creates the events for `iter_blocks`.
    """

    def __init__(self, channel_count: int) -> None:
        self.line = Line(channel_count, SPACING_M, RATE_HZ, seed=11)
        loop_line = Line(min(channel_count, LOOP_CHANNELS), SPACING_M, RATE_HZ, seed=11)
        noise = loop_line.scene(LOOP_S / 2).samples()
        # The second half is the first half reversed, so that the loop has no discontinuity.
        self._loop = np.concatenate([noise, noise[::-1]])

    def add_digging_along_line(self, interval_channels: int) -> None:
        """Add continuous digging to the loop, at one position in every `interval_channels`."""
        event = self.line.event(
            kind="hand digging",
            position_m=interval_channels * SPACING_M / 2,
            start_s=0,
            length_s=LOOP_S,
            level_db=25,
        )
        (patch,) = self.line.iter_patches([event])
        waveforms = _convert_to_counts(patch.waveforms)

        patch_channel_count = waveforms.shape[1]
        stop_channel = self._loop.shape[1] - patch_channel_count
        for first_channel in range(patch.first_channel, stop_channel, interval_channels):
            self._loop[:, first_channel : first_channel + patch_channel_count] += waveforms

    def get_samples(self, start_index: int, sample_count: int) -> np.ndarray:
        """Return `sample_count` time steps from `start_index`, as a new (time, channel) array."""
        indices = np.arange(start_index, start_index + sample_count)
        loop_samples = self._loop.take(indices, axis=0, mode="wrap")
        repeat_count = math.ceil(self.line.channels / loop_samples.shape[1])
        return np.ascontiguousarray(np.tile(loop_samples, repeat_count)[:, : self.line.channels])

    def iter_blocks(self, duration_s: float, events: list[Event]) -> Iterator[np.ndarray]:
        """Return an iterator over `duration_s` of blocks of shape (BLOCK_SAMPLES, channel).

        The blocks include `events`, whose signals are synthesised before this method returns, so
        that they do not delay the iteration.
        """
        patches = [
            patch._replace(waveforms=_convert_to_counts(patch.waveforms))
            for patch in self.line.iter_patches(events)
        ]
        start_indices = range(0, round(duration_s * RATE_HZ), BLOCK_SAMPLES)
        blocks = (self.get_samples(start_index, BLOCK_SAMPLES) for start_index in start_indices)
        return add_patches(iter_dithered_blocks(blocks), patches)


def _convert_to_counts(waveforms: np.ndarray) -> np.ndarray:
    """Convert `waveforms` from units of the line's nominal noise level to int16 counts."""
    return np.rint(waveforms * NOISE_RMS_COUNTS).astype(np.int16)
