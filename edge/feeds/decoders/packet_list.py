"""Lists the packets that a decoder finds in a byte stream, and converts them to bursts.

A sender repeats the same sequence of packet sizes. Once a decoder has parsed one period of that
sequence, the following periods are verified whole, so the cost in Python is not per packet.
"""

from collections.abc import Callable, Hashable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge.feeds.frames import Datagrams

# Verification is not attempted for fewer periods than this.
MIN_PERIOD_COUNT = 3
# After this many verifications have ended early, the rest of a buffer is parsed packet by packet.
MAX_MISMATCH_COUNT = 4

PeriodCounter = Callable[[np.ndarray, np.ndarray], int]
"""Takes bytes with shape (period, byte), and the offsets of the packets in the first period, which
is valid. Returns the number of periods that directly follow it and are valid too."""


class PacketList:
    """The packets of `buffer`, each of which is followed by `separator_bytes` that it excludes."""

    def __init__(self, buffer: bytes, separator_bytes: int, count_periods: PeriodCounter) -> None:
        self._bytes = np.frombuffer(buffer, np.uint8)
        self._separator_bytes = separator_bytes
        self._count_periods = count_periods
        self._offsets: list[int] = []
        self._sizes: list[int] = []
        # This holds the index of each packet in the current sequence of adjacent packets.
        self._indices_by_key: dict[Hashable, int] = {}
        self._stop_offset = 0
        self._mismatch_count = 0

    def append(self, offset: int, size: int, key: Hashable) -> int:
        """Add a valid packet, and any periods that it starts. Return the offset that follows them.

        Args:
            offset: The packet's offset in the buffer.
            size: The packet's size in bytes.
            key: The header fields that are equal in packets that are one period apart.
        """
        if offset != self._stop_offset:
            self._indices_by_key.clear()
        if key in self._indices_by_key:
            first_index = self._indices_by_key[key]
            self._indices_by_key.clear()
            if self._append_periods(first_index):
                return self._stop_offset

        self._indices_by_key[key] = len(self._offsets)
        self._offsets.append(offset)
        self._sizes.append(size)
        self._stop_offset = offset + size + self._separator_bytes
        return self._stop_offset

    def iter_bursts(self) -> Iterator[Datagrams]:
        """Yield copies of the packets as bursts, so that they can be decoded as datagrams."""
        if self._offsets:
            yield from self._pack_bursts(np.array(self._offsets), np.array(self._sizes, np.int64))

    def _append_periods(self, first_index: int) -> bool:
        """Add the valid repetitions of the packets from `first_index`. Return whether any exist."""
        start_offset = self._offsets[first_index]
        period_bytes = self._stop_offset - start_offset
        row_count = (len(self._bytes) - start_offset) // period_bytes
        if row_count < MIN_PERIOD_COUNT or self._mismatch_count >= MAX_MISMATCH_COUNT:
            return False

        periods = self._bytes[start_offset:][: row_count * period_bytes].reshape(row_count, -1)
        offsets = np.array(self._offsets[first_index:])
        period_count = self._count_periods(periods, offsets - start_offset)
        self._mismatch_count += period_count < row_count - 2

        shifts = period_bytes * np.arange(1, period_count + 1)
        self._offsets += (shifts[:, None] + offsets).ravel().tolist()
        self._sizes += self._sizes[first_index:] * period_count
        self._stop_offset += period_count * period_bytes
        return period_count > 0

    def _pack_bursts(self, offsets: np.ndarray, sizes: np.ndarray) -> Iterator[Datagrams]:
        row_bytes = int(sizes.max())
        # Every row has the size of the longest packet, so split a list that is mostly padding.
        if row_bytes * len(sizes) > 4 * sizes.sum():
            midpoint = len(sizes) // 2
            yield from self._pack_bursts(offsets[:midpoint], sizes[:midpoint])
            yield from self._pack_bursts(offsets[midpoint:], sizes[midpoint:])
            return

        max_offset = len(self._bytes) - row_bytes
        slots = sliding_window_view(self._bytes, row_bytes)[np.minimum(offsets, max_offset)]
        for index in np.flatnonzero(offsets > max_offset):
            slots[index, : sizes[index]] = self._bytes[offsets[index] :][: sizes[index]]
        yield Datagrams(slots, sizes)
