"""Buffers short blocks until they complete a window.

Each pass through a front end has a fixed overhead, so it is cheaper to process one hop at a time
than one packet at a time. No window is delayed, because samples are released as soon as they
complete one. Each lane has its own buffer, because reading it is faster than reading some of the
columns of a wider array.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

# Integer samples become floating-point wherever a packet is lost. The buffers then keep the wider
# dtype for this many hops, because each reallocation costs about as much as a hop's transform.
RETAINED_DTYPE_HOPS = 30


class HopBuffer:
    """Releases a stream's samples up to the latest hop boundary, and buffers the remainder.

    Args:
        first_release_samples: The number of time steps that complete the first window. Boundaries
            lie here and at every multiple of `hop_samples` before and after it.
        hop_samples: The number of time steps in a hop, which may be fractional.
        lane_columns: The columns of each lane.
    """

    def __init__(
        self, first_release_samples: float, hop_samples: float, lane_columns: Sequence[slice]
    ) -> None:
        self._phase_samples = first_release_samples % hop_samples
        self._hop_samples = hop_samples
        self._lane_columns = lane_columns
        self._capacity = math.ceil(hop_samples) + 1
        self._lane_buffers: list[np.ndarray] = []
        self._buffered_count = 0
        self._released_count = 0
        # The number of time steps since the input last had the dtype of the buffers.
        self._narrower_sample_count = 0

    def push(self, samples: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Add `samples`, with shape (time, channel), and yield the blocks that are now due.

        A block has one view for each lane, which is valid only until the generator resumes. The
        generator must be exhausted, because it buffers the remaining samples last.
        """
        total_count = self._released_count + self._buffered_count + len(samples)
        hop_count = math.floor((total_count - self._phase_samples) / self._hop_samples)
        boundary_index = math.ceil(self._phase_samples + hop_count * self._hop_samples)
        due_count = min(total_count, boundary_index) - self._released_count

        if due_count > self._buffered_count:
            if self._buffered_count:
                # Fill the buffer before releasing it, so that one hop is usually one block.
                fill_count = min(due_count, self._capacity) - self._buffered_count
                self._append_to_buffer(samples[:fill_count])
                samples = samples[fill_count:]
                due_count -= self._buffered_count
                yield from self.flush()
            if due_count:
                self._released_count += due_count
                yield [samples[:due_count, columns] for columns in self._lane_columns]
                samples = samples[due_count:]
        self._append_to_buffer(samples)

    def flush(self) -> Iterator[list[np.ndarray]]:
        """Empty the buffer, and yield a block of its samples if there were any."""
        sample_count = self._buffered_count
        self._buffered_count = 0
        self._released_count += sample_count
        if sample_count:
            yield [buffer[:sample_count] for buffer in self._lane_buffers]

    def _append_to_buffer(self, samples: np.ndarray) -> None:
        """Copy `samples` into the buffers, which are reallocated if their dtype must change."""
        if not len(samples):
            return

        start_index = self._buffered_count
        dtype = np.result_type(self._lane_buffers[0], samples) if start_index else samples.dtype
        if not self._can_reuse_buffers(dtype, samples):
            self._allocate_buffers(samples.shape[1], dtype)

        self._buffered_count += len(samples)
        for buffer, columns in zip(self._lane_buffers, self._lane_columns, strict=True):
            buffer[start_index : self._buffered_count] = samples[:, columns]

    def _can_reuse_buffers(self, dtype: np.dtype, samples: np.ndarray) -> bool:
        """Return whether the buffers can take `samples`, for which they need at least `dtype`."""
        if not self._lane_buffers:
            return False
        buffer_dtype = self._lane_buffers[0].dtype
        if samples.dtype == buffer_dtype:
            self._narrower_sample_count = 0
            return True
        self._narrower_sample_count += len(samples)
        is_recently_needed = self._narrower_sample_count < RETAINED_DTYPE_HOPS * self._hop_samples
        return dtype == buffer_dtype or (is_recently_needed and np.can_cast(dtype, buffer_dtype))

    def _allocate_buffers(self, column_count: int, dtype: np.dtype) -> None:
        """Replace the buffers with ones of `dtype` that contain the same samples."""
        # One allocation can use huge pages, and is returned to the operating system when freed.
        memory = np.empty((column_count, self._capacity), dtype)
        buffers = [memory[columns].reshape(self._capacity, -1) for columns in self._lane_columns]
        for buffer, old_buffer in zip(buffers, self._lane_buffers, strict=False):
            buffer[: self._buffered_count] = old_buffer[: self._buffered_count]
        self._lane_buffers = buffers
        self._narrower_sample_count = 0
