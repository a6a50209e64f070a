"""Encodes and decodes lines of text, the simplest format for a microcontroller to send.

Each line holds the samples of one time step, optionally preceded by a counter.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np

from edge.core.stream import Source
from edge.feeds.decoders.bursts import CounterUnwrapper
from edge.feeds.frames import Datagrams, Frame, RejectedPackets
from edge.site.feed_url import MAX_COUNTER_BITS

MAX_LINE_BYTES = 1 << 16
_COMMAS_TO_SPACES = bytes.maketrans(b",", b" ")


class TextDecoder:
    """A `Decoder` for lines of numbers. Each line counts as one packet.

    Args:
        rate_hz: The sample rate, which the lines do not contain.
        counter_bits: The width at which the counter in the first column wraps, or None if the
            lines have no counter.
    """

    payload_margins = None

    def __init__(self, rate_hz: float, counter_bits: int | None) -> None:
        self._rate_hz = rate_hz
        self._counter_bits = counter_bits
        self._buffer = b""
        self._unwrap_counter = CounterUnwrapper(counter_bits or 64)
        # Without a counter, lines are numbered separately for each column count, so that a corrupt
        # line does not consume a sample index in the stream of valid lines.
        self._next_index_by_column_count: dict[int, int] = {}

    def __call__(self, chunk: bytes | memoryview) -> Iterator[Frame | RejectedPackets]:
        """Decode the lines that `chunk` completes, and buffer the remainder."""
        buffer = (self._buffer + chunk).replace(b"\r", b"\n")
        complete_text, _, self._buffer = buffer.rpartition(b"\n")
        if len(self._buffer) > MAX_LINE_BYTES:
            self._buffer = b""
            yield RejectedPackets(
                f"no line ending was found in {MAX_LINE_BYTES} bytes; check the baud rate"
            )

        # `map`, `filter` and `groupby` avoid a Python loop over the lines.
        split_lines = map(bytes.split, complete_text.translate(_COMMAS_TO_SPACES).split(b"\n"))
        non_empty_lines = filter(None, split_lines)
        for _, equal_length_lines in groupby(non_empty_lines, key=len):
            yield from self._decode_lines(list(equal_length_lines))

    def reset_buffer(self) -> None:
        """Discard any buffered incomplete line."""
        self._buffer = b""

    def decode_datagrams(self, datagrams: Datagrams) -> Iterator[Frame | RejectedPackets]:
        """Decode the lines in `datagrams`. The end of a datagram also ends a line."""
        slots = datagrams.slots
        sizes = datagrams.sizes
        payloads = (slot[:size].data for slot, size in zip(slots, sizes, strict=True))
        return self(b"\n".join(payloads) + b"\n")

    def _decode_lines(self, lines: list[list[bytes]]) -> Iterator[Frame | RejectedPackets]:
        """Decode consecutive `lines`, which are already split into equal numbers of columns."""
        try:
            rows = np.array(lines, dtype=np.float64)
            if self._counter_bits is not None:
                _validate_counter_column(rows)
        except ValueError:
            # Bisect to isolate the invalid lines, so that the others are still parsed in bulk.
            if len(lines) == 1:
                yield RejectedPackets(self._describe_invalid_line(lines[0]))
            else:
                midpoint = len(lines) // 2
                yield from self._decode_lines(lines[:midpoint])
                yield from self._decode_lines(lines[midpoint:])
            return

        if self._counter_bits is None:
            column_count = rows.shape[1]
            start_index = self._next_index_by_column_count.get(column_count, 0)
            self._next_index_by_column_count[column_count] = start_index + len(rows)
            yield self._build_frame(start_index, rows)
            return

        # Each run of consecutive counter values becomes one frame.
        sample_indices = self._unwrap_counter(rows[:, 0])
        break_rows = np.flatnonzero(np.diff(sample_indices) != 1) + 1
        for start_row, stop_row in pairwise([0, *break_rows.tolist(), len(rows)]):
            yield self._build_frame(int(sample_indices[start_row]), rows[start_row:stop_row, 1:])

    def _build_frame(self, start_index: int, samples: np.ndarray) -> Frame:
        return Frame(
            source=Source(0, samples.shape[1], self._rate_hz),
            start_index=start_index,
            first_channel=0,
            samples=samples,
            packet_count=len(samples),
        )

    def _describe_invalid_line(self, columns: list[bytes]) -> str:
        line = b" ".join(columns)
        if b"DASE" in line:
            return "the feed sends native frames; remove format=text from its URL"

        # `repr` quotes the excerpt and escapes unprintable bytes. The slice removes its "b" prefix.
        excerpt = repr(line[:40])[1:]
        expected = "numbers" if self._counter_bits is None else "an integer counter and samples"
        return f"a line reads {excerpt}; expected {expected} separated by commas, tabs or spaces"


def _validate_counter_column(rows: np.ndarray) -> None:
    """Raise ValueError unless each row has an integer counter and at least one sample."""
    counter_values = rows[:, 0]
    if (
        rows.shape[1] < 2
        or not (np.abs(counter_values) < 2**MAX_COUNTER_BITS).all()
        or (counter_values % 1).any()
    ):
        raise ValueError("each row must have an integer counter and at least one sample")


def encode_lines(start_index: int, samples: np.ndarray, counter_bits: int | None) -> list[bytes]:
    """Encode each time step as one line of comma-separated values.

    Args:
        start_index: The sample index of the first time step.
        samples: An array of shape (time, channel).
        counter_bits: The width at which the leading counter wraps, or None to omit the counter.
    """
    lines = [",".join(row) for row in samples.astype(str).tolist()]
    if counter_bits is not None:
        modulus = 1 << counter_bits
        lines = [f"{(start_index + i) % modulus},{line}" for i, line in enumerate(lines)]
    return [f"{line}\n".encode() for line in lines]
