"""A streaming linear filter bank, implemented as one small matrix that is applied to all channels.

The rounding of a float32 matrix product depends on its shape. Every product here has the same shape
and starts at a fixed sample index, so the output is bit-identical however the input is split into
blocks.
"""

from functools import cached_property

import numpy as np

from edge.dsp.increments import Differencer
from edge.dsp.sliding_window import SlidingWindow

# A larger input is filtered in chunks of about this many values, so that its float32 copy stays in
# the CPU cache. One hop of a feed at several kilohertz exceeds this size.
CHUNK_VALUES = 1 << 21


class BlockFilter:
    """Multiplies each window of a stream by a matrix.

    Args:
        matrix: The float32 filter coefficients, with shape (output, window length).
        hop: The number of input rows between the starts of successive windows.
        differencer: If given, it converts the input to increments before filtering.
        padding_rows: The number of rows to insert before the start of the stream.
        padding_value: The value of the inserted rows.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        hop: int,
        differencer: Differencer | None = None,
        padding_rows: int = 0,
        padding_value: float = 0,
    ) -> None:
        self._matrix = matrix
        self._sliding_window = SlidingWindow(
            length=matrix.shape[1],
            hop=hop,
            differencer=differencer,
            padding_rows=padding_rows,
            padding_value=padding_value,
        )

    def __call__(self, rows: np.ndarray, prefix: np.ndarray | None = None) -> np.ndarray:
        """Append `rows`, with shape (time, channel), and apply `filter_buffer` to the stream."""
        chunk_count = -(-rows.size // CHUNK_VALUES)
        if chunk_count <= 1 or len(self._matrix) >= self._sliding_window.hop:
            return self.filter_buffer(self._sliding_window.extend_buffer(rows), prefix)

        # The output is smaller than the input, so its concatenation is cheap.
        outputs = []
        for chunk in np.array_split(rows, chunk_count):
            outputs.append(self.filter_buffer(self._sliding_window.extend_buffer(chunk), prefix))
            prefix = None
        return np.concatenate(outputs)

    def filter_buffer(self, buffer: np.ndarray, prefix: np.ndarray | None = None) -> np.ndarray:
        """Filter the complete windows of `buffer`, (time, channel), without using any state.

        Args:
            buffer: The input, whose first row starts a window.
            prefix: Earlier outputs with which the result starts. This avoids a concatenation.

        Returns:
            The outputs, with shape (window, output, channel). A missing input is treated as zero.
            An output is NaN if more than half of its filter's energy falls on missing inputs.
        """
        windows = self._sliding_window.get_window_view(buffer)
        prefix_count = 0 if prefix is None else len(prefix)
        shape = (prefix_count + len(windows), len(self._matrix), buffer.shape[1])
        result = np.empty(shape, np.float32)
        if prefix is not None:
            result[:prefix_count] = prefix

        # Windows that start within a trailing gap, such as the padding after the end of a stream,
        # are entirely NaN and are not multiplied.
        window_count = -(-_find_trailing_gap_start(buffer) // self._sliding_window.hop)
        result[prefix_count + window_count :] = np.nan
        outputs = result[prefix_count:][:window_count]
        self._multiply_windows(windows[:window_count], outputs)
        # A NaN input propagates to every output of its window, so one output is a sufficient test
        # for each window and channel.
        if np.isnan(outputs[:, 0].min(initial=0)):
            incomplete_indices = np.flatnonzero(np.isnan(outputs[:, 0]).any(axis=1))
            outputs[incomplete_indices] = self._multiply_incomplete(windows[incomplete_indices])
        return result

    def _multiply_incomplete(self, windows: np.ndarray) -> np.ndarray:
        """Return the outputs of `windows`, in which NaN is first replaced with zero."""
        is_missing = np.isnan(windows)
        windows[is_missing] = 0
        missing_energy = self._energy_weights @ is_missing.astype(np.float32)
        outputs = np.empty_like(missing_energy)
        self._multiply_windows(windows, outputs)
        outputs[missing_energy > 0.5] = np.nan
        return outputs

    def _multiply_windows(self, windows: np.ndarray, outputs: np.ndarray) -> None:
        """Map `windows`, (window, length, channel), to `outputs`, (window, output, channel)."""
        np.matmul(self._matrix, windows, out=outputs)

    @cached_property
    def _energy_weights(self) -> np.ndarray:
        """Each coefficient's fraction of its filter's energy, shaped (output, window length)."""
        energy = np.square(self._matrix)
        return energy / np.maximum(energy.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)


def _find_trailing_gap_start(rows: np.ndarray) -> int:
    """Return the index from which `rows` is NaN on every channel, or `len(rows)` if there is none.

    For speed, the only candidate is the start of the trailing NaN run of channel 0.
    """
    if not len(rows) or not np.isnan(rows[-1, 0]):
        return len(rows)

    # The last row is NaN, so `argmin` returns 0 only if every row of channel 0 is NaN.
    gap_row_count = int(np.isnan(rows[::-1, 0]).argmin()) or len(rows)
    start_index = len(rows) - gap_row_count
    is_all_missing = np.isnan(np.fmax.reduce(rows[start_index:], axis=None))
    return start_index if is_all_missing else len(rows)
