"""Defines a scene: a simulated recording with the ground truth of its events.

A scene generates its samples one block at a time, so its memory use does not grow with its
duration.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge.core.records import Alarm


@dataclass(frozen=True)
class Event:
    """The ground truth of one threat or nuisance. Times are relative to the start of the scene."""

    label: str
    """The label that a model should report for a threat, or the name of a nuisance."""
    channel: int
    """The channel that is nearest to the source."""
    start_s: float
    end_s: float
    radius_channels: int = 0
    """The maximum distance from `channel` of an alarm that matches this event."""
    kind: str = ""
    """On a line, the type of source, such as "air pick" for the label "digging"."""
    level_db: float = 0.0
    """On a line, the peak level relative to the nominal noise level."""
    speed_m_s: float = 0.0
    """For a kind of `journeys.JOURNEYS`, the speed, which is positive towards higher channels."""

    def matches_alarm(self, alarm: Alarm) -> bool:
        """Return whether `alarm` overlaps this event in time and position, whatever its label."""
        is_overlapping = alarm.start_s <= self.end_s and alarm.end_s >= self.start_s
        return is_overlapping and abs(alarm.channel - self.channel) <= self.radius_channels


@dataclass(frozen=True)
class Scene:
    """A simulated recording, whose samples are generated on demand."""

    rate_hz: float
    channel_count: int
    truth: tuple[Event, ...]
    """The events that the samples contain."""
    blocks: Callable[[], Iterator[np.ndarray]]
    """Yields consecutive blocks of shape (time, channel). Every call yields the same values."""
    spacing_m: float | None = None
    """The distance between adjacent channels, or None for point sensors."""

    def samples(self) -> np.ndarray:
        """Generate the whole recording as one array of shape (time, channel)."""
        return np.concatenate(list(self.blocks()))


class Patch(NamedTuple):
    """The signal of one event, and its offset within a scene."""

    start_index: int
    """The scene's time step that corresponds to the first row of `waveforms`."""
    first_channel: int
    """The scene's channel that corresponds to the first column of `waveforms`."""
    waveforms: np.ndarray
    """The values to add, with shape (time, channel)."""


def add_patches(blocks: Iterable[np.ndarray], patches: Iterable[Patch]) -> Iterator[np.ndarray]:
    """Add `patches` to `blocks` in place, and yield each block. Both are consumed lazily.

    Args:
        blocks: Consecutive arrays of shape (time, channel), starting at time step 0.
        patches: The signals to add, sorted by `start_index`.
    """
    patch_iterator = iter(patches)
    next_patch = next(patch_iterator, None)
    active_patches: list[Patch] = []
    block_start_index = 0

    for block in blocks:
        block_stop_index = block_start_index + len(block)
        while next_patch is not None and next_patch.start_index < block_stop_index:
            active_patches.append(next_patch)
            next_patch = next(patch_iterator, None)
        active_patches = [
            patch
            for patch in active_patches
            if patch.start_index + len(patch.waveforms) > block_start_index
        ]

        for start_index, first_channel, waveforms in active_patches:
            patch_offset = max(0, block_start_index - start_index)
            block_offset = max(0, start_index - block_start_index)
            overlap = waveforms[patch_offset : block_stop_index - start_index]
            destination = block[block_offset:, first_channel:]
            destination[: len(overlap), : overlap.shape[1]] += overlap

        block_start_index = block_stop_index
        yield block
