"""Converts samples to increments (first differences in time), which the front ends process.

Subtracting before the cast to float32 removes any constant offset exactly, and needs only one row
of history. A missing increment can also be replaced with zero without creating a step in the
signal, which is not true of a missing sample.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

# An increment of this magnitude or more is treated as corrupt, and becomes NaN. Sums of squares of
# such values could overflow float32.
MAX_INCREMENT = 1e15
# Integers are cast in chunks of about this many values, so that each chunk is still in the CPU
# cache when it is subtracted.
CHUNK_SAMPLES = 1 << 17


class OffsetChange(NamedTuple):
    """A step in each channel's offset that is not part of the signal, as at a channel switch."""

    sample_index: int
    """The index, from the start of the stream, of the first time step that has the new offset."""
    delta: np.ndarray
    """The new offset minus the old one, with shape (channel,)."""


class Differencer:
    """Converts a stream of samples to float32 increments. The stream's first increment is zero."""

    def __init__(self) -> None:
        self._previous_row: np.ndarray | None = None
        self._sample_count = 0
        self._pending_changes: deque[OffsetChange] = deque()

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return the increments of the next `samples`, shaped (time, channel), of any real type."""
        increments = np.empty(samples.shape, np.float32)
        self.write(increments, samples)
        return increments

    def schedule_offset_change(self, change: OffsetChange) -> None:
        """Exclude `change` from the increment at its `sample_index`.

        Changes must be scheduled in order, and each before its time step is processed.
        """
        self._pending_changes.append(change)

    def write(self, increments: np.ndarray, samples: np.ndarray) -> None:
        """Write the increments of the next `samples` to `increments`, which has the same shape."""
        while self._pending_changes:
            change_index = self._pending_changes[0].sample_index - self._sample_count
            if change_index >= len(samples):
                break
            self._write_segment(increments[:change_index], samples[:change_index])
            increments = increments[change_index:]
            samples = samples[change_index:]
            self._previous_row = self._previous_row + self._pending_changes.popleft().delta
        self._write_segment(increments, samples)

    def _write_segment(self, increments: np.ndarray, samples: np.ndarray) -> None:
        """Write the increments of `samples`, within which there is no offset change."""
        if not len(samples):
            return
        self._sample_count += len(samples)

        # A block from `make_nan_block` is one broadcast NaN, and needs no subtraction.
        if samples.strides == (0, 0) and np.isnan(samples[0, 0]):
            increments[:] = np.nan
            self._previous_row = samples[-1].astype(np.float64)
            self._repair_rows(increments, samples, np.arange(1))
            return

        exact_dtype = np.result_type(samples.dtype, np.float32)
        chunk_rows = max(16, CHUNK_SAMPLES // samples.shape[1])
        previous_row = samples[0] if self._previous_row is None else self._previous_row
        with np.errstate(invalid="ignore", over="ignore"):
            increments[0] = samples[0].astype(exact_dtype) - previous_row
            for start_index in range(1, len(samples), chunk_rows):
                stop_index = start_index + chunk_rows
                chunk = samples[start_index - 1 : stop_index].astype(exact_dtype, copy=False)
                output = increments[start_index:stop_index]
                np.subtract(chunk[1:], chunk[:-1], out=output, casting="same_kind")
        self._previous_row = samples[-1].astype(np.float64)

        # For integer samples, only the first row is checked. It depends on the previous block,
        # which may have been floating-point.
        unchecked = increments if samples.dtype.kind == "f" else increments[:1]
        with np.errstate(invalid="ignore", over="ignore"):
            if not np.vdot(unchecked, unchecked) < MAX_INCREMENT**2:
                row_energy = np.einsum("tc,tc->t", unchecked, unchecked)
                row_indices = np.flatnonzero(~(row_energy < MAX_INCREMENT**2))
                self._repair_rows(increments, samples, row_indices)

    def _repair_rows(
        self, increments: np.ndarray, samples: np.ndarray, row_indices: np.ndarray
    ) -> None:
        """Correct the `increments` of `samples` in the rows that may be missing or corrupt."""
        rows = increments[row_indices]
        increments[row_indices] = np.where(np.abs(rows) < MAX_INCREMENT, rows, np.float32("nan"))


class GapFillingDifferencer(Differencer):
    """A `Differencer` that replaces a missing sample with its predecessor, if that is valid.

    Otherwise, an isolated missing sample would cause two increments to be treated as zero. That
    error adds energy to the low bands, and distorts the spectrum of an impact.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_input_rows = np.empty((0, 0))

    def write(self, increments: np.ndarray, samples: np.ndarray) -> None:
        """Write the increments of `samples`, with the first sample of each gap filled."""
        if not len(samples):
            return
        if not len(self._last_input_rows):
            self._last_input_rows = samples[:1].repeat(2, axis=0)
        super().write(increments, samples)
        if len(samples) < 2:
            samples = np.concatenate([self._last_input_rows, samples])
        self._last_input_rows = samples[-2:].copy()

    def _repair_rows(
        self, increments: np.ndarray, samples: np.ndarray, row_indices: np.ndarray
    ) -> None:
        current, previous, earliest = (self._get_rows(samples, row_indices - i) for i in range(3))
        filled_current = np.where(np.isnan(current), previous, current)
        filled_previous = np.where(np.isnan(previous), earliest, previous)
        with np.errstate(invalid="ignore", over="ignore"):
            increments[row_indices] = filled_current - filled_previous
        super()._repair_rows(increments, samples, row_indices)

    def _get_rows(self, samples: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Return rows of `samples` as floats. A negative index refers to the preceding input."""
        dtype = np.result_type(samples, self._last_input_rows, np.float32)
        rows = samples[np.maximum(row_indices, 0)].astype(dtype, copy=False)
        is_earlier = row_indices < 0
        rows[is_earlier] = self._last_input_rows[row_indices[is_earlier]]
        return rows
