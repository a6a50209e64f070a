"""The items that a feed or a file passes to the loop, and helper functions for sample blocks.

A stream is a `StreamStart` followed by `SampleBlock` and `Gap` items. Live feeds and recordings
produce the same items, so one loop processes both. A `sample_count` is a number of time steps,
each of which has one value for every channel.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from edge.core.errors import StreamError

# A long input is split into blocks of about this many values (time steps times channels).
BLOCK_SAMPLES = 1 << 20


DistanceMarks = tuple[tuple[int, float], ...]
"""(channel, position in metres) pairs in channel order. Other positions are interpolated."""


class Source(NamedTuple):
    """The identity and format of a stream, which is one uninterrupted run of one sender."""

    stream_id: int
    channel_count: int
    rate_hz: float
    spacing_m: float | None = None
    marks: DistanceMarks = ()

    def __str__(self) -> str:
        spacing_text = f", {self.spacing_m:g} m apart" if self.spacing_m else ""
        format_text = f"{self.channel_count} channels at {self.rate_hz:g} Hz{spacing_text}"
        return f"stream {self.stream_id} ({format_text})"

    def has_same_shape(self, other: "Source") -> bool:
        """Return whether `other` is equal in every field except `stream_id`."""
        return self[1:] == other[1:]


class StreamStart(NamedTuple):
    """The start of a stream. The samples that follow are not contiguous with any earlier ones."""

    source: Source


class SampleBlock(NamedTuple):
    """The next consecutive time steps of a stream."""

    samples: np.ndarray
    """The values, with shape (time, channel). NaN marks a missing value."""
    time_ns: int
    """The Unix time of the first time step, or 0 if it is unknown."""


class Gap(NamedTuple):
    """Consecutive time steps that are missing on every channel."""

    sample_count: int
    is_shed: bool = False
    """Whether the samples were received, but dropped because the detector was overloaded."""


StreamItem = StreamStart | SampleBlock | Gap


@dataclass(frozen=True, kw_only=True)
class FileCursor:
    """The position of a directory feed after the preceding samples.

    The journal stores it as JSON, so the names of the fields must not change. Paths are bytes,
    because a file's name need not be valid text.
    """

    directory: bytes
    path: bytes
    file_id: str
    """A digest of the file's start, which is unchanged if the file grows or is renamed."""
    start_ns: int | None
    """The Unix time of the file's first sample, or None if the file has no usable time."""
    next_index: int
    next_time_ns: int
    """The Unix time of the file's time step `next_index`."""
    remaining_s: float
    """The duration of the file from `next_index`."""
    completed_s: float
    """The Unix time, by the board's clock, at which the file was complete."""
    file_duration_s: float
    max_mtime_ns: int
    """The latest modification time of any file that has been read."""
    oldest_arrival_ns: int
    """Every file that arrived before this time has been read or skipped."""

    @property
    def allowance_s(self) -> float:
        """The time for which no samples arrive on a healthy feed, with a margin for transfers."""
        return 1.2 * self.file_duration_s + 2


def make_nan_block(sample_count: int, channel_count: int) -> np.ndarray:
    """Return a read-only float32 block of NaN with shape (sample_count, channel_count).

    The block is a broadcast view of one value, so its size does not affect memory use.
    """
    return np.broadcast_to(np.float32("nan"), (sample_count, channel_count))


def is_all_finite(samples: np.ndarray) -> bool:
    """Return whether `samples` contains neither NaN nor infinity."""
    if samples.dtype.kind != "f":
        return True
    # A sum of squares is one pass that allocates nothing. It can also be infinite by overflow.
    if samples.flags.c_contiguous and samples.itemsize > 2:
        with np.errstate(all="ignore"):
            if np.isfinite(np.vdot(samples, samples)):
                return True
    return bool(np.isfinite(samples).all())


def count_complete_samples(samples: np.ndarray) -> int:
    """Count the time steps of `samples`, shaped (time, channel), in which every value is finite."""
    if is_all_finite(samples):
        return len(samples)
    return int(np.isfinite(samples).all(axis=1).sum())


def count_constant_samples(samples: np.ndarray, min_run_samples: int) -> int:
    """Count the time steps that belong to runs in which no channel's value changes.

    Args:
        samples: A block with shape (time, channel).
        min_run_samples: The minimum length of a run. A block that is shorter than this is counted
            if it is constant throughout.
    """
    min_run_samples = max(2, min(min_run_samples, len(samples)))

    # Every run of the minimum length is constant for `stride` time steps after one of these
    # candidates, so comparing a few of those time steps rejects most blocks inexpensively.
    stride = min_run_samples // 2
    candidates = np.arange(0, len(samples) - stride, stride)
    for offset in range(1, min(stride, 8) + 1):
        candidates = candidates[(samples[candidates + offset] == samples[candidates]).all(axis=1)]
        if not len(candidates):
            return 0

    change_indices = np.flatnonzero((samples[1:] != samples[:-1]).any(axis=1))
    run_lengths = np.diff([-1, *change_indices.tolist(), len(samples) - 1])
    return int(run_lengths[run_lengths >= min_run_samples].sum())


def iter_nan_blocks(sample_count: int, channel_count: int) -> Iterator[np.ndarray]:
    """Iterate over NaN blocks that total `sample_count` time steps of `channel_count` channels.

    Each block has at most `BLOCK_SAMPLES` values, unless a single time step has more.
    """
    max_block_samples = max(1, BLOCK_SAMPLES // channel_count)
    return (
        make_nan_block(min(max_block_samples, sample_count - start_index), channel_count)
        for start_index in range(0, sample_count, max_block_samples)
    )


def validate_block(block: ArrayLike, channel_count: int) -> np.ndarray:
    """Return `block` as an array with shape (time, channel_count), without copying an array.

    A one-dimensional block is accepted if `channel_count` is 1.

    Raises:
        StreamError: The shape is wrong, or the values are neither integers nor floats.
    """
    samples = np.asarray(block)
    if samples.ndim == 1 and channel_count == 1:
        samples = samples[:, None]

    if samples.ndim != 2 or samples.shape[1] != channel_count:
        raise StreamError(f"block has shape {samples.shape}; expected (time, {channel_count})")
    if samples.dtype.kind not in "iuf":
        raise StreamError(f"block has dtype {samples.dtype}; expected real numbers")
    return samples
