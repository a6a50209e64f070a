"""Overlapping windows over a stream, which do not depend on how the stream is split into blocks."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from edge.dsp.increments import Differencer


class SlidingWindow:
    """Forms windows along the first axis of a stream, and retains the rows that later ones need.

    Args:
        length: The number of rows in a window.
        hop: The number of rows between the starts of successive windows, at most `length`.
        differencer: If given, it writes the increments of new rows directly into the buffer, which
            avoids a copy.
        padding_rows: The number of rows to insert before the start of the stream.
        padding_value: The value of the inserted rows.
    """

    def __init__(
        self,
        length: int,
        hop: int,
        differencer: Differencer | None = None,
        padding_rows: int = 0,
        padding_value: float = 0,
    ) -> None:
        self.length = length
        self.hop = hop
        self._differencer = differencer
        self._padding_rows = padding_rows
        self._padding_value = padding_value
        self._retained_rows: np.ndarray | None = None

    def extend_buffer(self, rows: np.ndarray) -> np.ndarray:
        """Return a new array of the retained rows followed by `rows`, with shape (row, ...).

        The next window starts at the array's first row. This call advances the stream past every
        complete window in the array, and the caller may modify the array.
        """
        dtype = np.float32 if self._differencer else rows.dtype
        row_shape = rows.shape[1:]
        if self._retained_rows is None:
            padding_shape = (self._padding_rows, *row_shape)
            self._retained_rows = np.full(padding_shape, self._padding_value, dtype)

        retained_count = len(self._retained_rows)
        buffer = np.empty((retained_count + len(rows), *row_shape), dtype)
        buffer[:retained_count] = self._retained_rows
        if self._differencer:
            self._differencer.write(buffer[retained_count:], rows)
        else:
            np.copyto(buffer[retained_count:], rows)

        self._retained_rows = buffer[self._count_windows(buffer) * self.hop :].copy()
        return buffer

    def get_window_view(self, buffer: np.ndarray) -> np.ndarray:
        """Return a view of the complete windows in `buffer`, with shape (window, length, ...).

        `buffer` has shape (row, ...).
        """
        window_count = self._count_windows(buffer)
        shape = (window_count, self.length, *buffer.shape[1:])
        strides = (buffer.strides[0] * self.hop, *buffer.strides)
        if not buffer.flags.c_contiguous:
            return as_strided(buffer, shape, strides)
        # This constructor is several times faster, but it accepts only contiguous memory.
        memory = buffer.data if window_count else None
        return np.ndarray(shape, buffer.dtype, buffer=memory, offset=0, strides=strides)

    def push(self, rows: np.ndarray) -> np.ndarray:
        """Add `rows`, and return the windows that they complete, shaped (window, length, ...)."""
        return self.get_window_view(self.extend_buffer(rows))

    def _count_windows(self, buffer: np.ndarray) -> int:
        return max(0, (len(buffer) - self.length) // self.hop + 1)
