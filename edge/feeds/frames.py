"""The decoder interface, and the records that pass from a transport through it to the sequencer.

Every wire format decodes to the same records, so ordering and loss counting are implemented once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np

from edge.core.stream import Source
from edge.feeds.placement import PayloadPlacement


class MissingPacket(NamedTuple):
    """The first time step and the channels of a packet that has not arrived."""

    start_index: int
    channels: range


@dataclass(slots=True, eq=False)
class Frame:
    """The samples of one packet, or of several packets that are contiguous in time and channel."""

    source: Source
    start_index: int
    """The sample index of the first time step."""
    first_channel: int
    samples: np.ndarray
    """The shape is (time, channel). A frame may hold only a range of the stream's channels."""
    time_ns: int = 0
    """The Unix time of the first time step, or 0 if it is unknown."""
    packet_count: int = 1
    """The number of packets that were merged into this frame."""
    samples_per_packet: int = 1
    """The number of time steps in each of those packets."""
    whole_rows: np.ndarray | None = None
    """If `samples` is the first columns of an array that has room for every channel, that array."""
    missing_packets: tuple[MissingPacket, ...] = ()
    """The parts of `samples` whose values are undefined."""
    channels_per_packet: int = 0
    """The number of channels in every packet of a row but the last, if packets may be missing."""

    @property
    def stop_index(self) -> int:
        """The sample index that follows the last time step."""
        return self.start_index + len(self.samples)

    @property
    def channel_slice(self) -> slice:
        """The range of the stream's channels that this frame holds."""
        return slice(self.first_channel, self.first_channel + self.samples.shape[1])

    def split_at_missing_packets(self) -> Iterator["Frame"]:
        """Yield frames without missing packets that together hold this frame's received samples."""
        if not self.missing_packets:
            yield self
            return

        all_channels = range(self.first_channel, self.channel_slice.stop)
        packets = sorted(self.missing_packets, key=attrgetter("start_index", "channels.start"))
        parts = []
        next_index = self.start_index
        for row_index, row_packets in groupby(packets, attrgetter("start_index")):
            parts.append((range(next_index, row_index), all_channels))
            next_index = row_index + self.samples_per_packet
            next_channel = all_channels.start
            for _, channels in row_packets:
                parts.append((range(row_index, next_index), range(next_channel, channels.start)))
                next_channel = channels.stop
            parts.append((range(row_index, next_index), range(next_channel, all_channels.stop)))
        parts.append((range(next_index, self.stop_index), all_channels))

        for sample_indices, channels in parts:
            if sample_indices and channels:
                yield self._extract_part(sample_indices, channels)

    def _extract_part(self, sample_indices: range, channels: range) -> "Frame":
        row_offset = sample_indices.start - self.start_index
        rows = self.samples[row_offset : row_offset + len(sample_indices)]
        fragment_count = -(-len(channels) // self.channels_per_packet)
        return Frame(
            source=self.source,
            start_index=sample_indices.start,
            first_channel=channels.start,
            samples=rows[:, channels.start - self.first_channel :][:, : len(channels)],
            time_ns=self.time_ns and self.time_ns + round(row_offset * 1e9 / self.source.rate_hz),
            packet_count=len(rows) // self.samples_per_packet * fragment_count,
            samples_per_packet=self.samples_per_packet,
        )


class RejectedPackets(NamedTuple):
    """A report of packets that could not be decoded or accepted."""

    reason: str
    packet_count: int = 1
    """The number to add to `frames_bad`. It is 0 if the report only opens a fault."""
    fault_kind: str | None = None
    """The kind of fault to open immediately, with `reason` as its message."""


DecodeResult = Frame | RejectedPackets
BlockAllocator = Callable[[tuple[int, int], np.dtype], np.ndarray]
"""Returns an uninitialised array of a shape and dtype, for samples that must be copied."""


class Datagrams(NamedTuple):
    """A burst of datagrams. The transport overwrites their memory on its next read."""

    slots: np.ndarray
    """Bytes of shape (datagram, byte). Each row starts with one datagram, and is at least as long
    as a native header. The bytes that follow the datagram are undefined."""
    sizes: np.ndarray
    """The size of each datagram in bytes."""
    placement: PayloadPlacement | None = None
    """If it is given and intact, the samples are in its memory instead of in `slots`."""

    def restore_payloads(self, first_packet: int = 0) -> None:
        """Ensure that `slots` holds the whole of each datagram from `first_packet` onwards."""
        if self.placement:
            self.placement.restore_payloads(self.slots, first_packet)


class Decoder(Protocol):
    """A parser for one wire format. It does no I/O, and raises no exception for any input."""

    @property
    def payload_margins(self) -> tuple[int, int] | None:
        """The bytes before and after a packet's samples, or None if the samples need converting."""

    def __call__(self, chunk: bytes | memoryview) -> Iterator[DecodeResult]:
        """Decode the next `chunk` of a byte stream, and buffer any incomplete final packet."""

    def decode_datagrams(self, datagrams: Datagrams) -> Iterator[DecodeResult]:
        """Decode a non-empty burst of `datagrams`, each of which is one complete packet."""

    def reset_buffer(self) -> None:
        """Discard any buffered incomplete packet, whose remainder was lost with the connection."""
