"""Decodes a sensor's own binary packets, as described by a site file's `[feed.layout]` table.

Header fields are read for a whole burst at once, so that the cost in Python is not per packet.
"""

import struct
import sys
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from edge.core.limits import MAX_CHANNELS
from edge.feeds.decoders.bursts import (
    BlockSamples,
    CounterUnwrapper,
    PacketExtents,
    assemble_payloads,
    find_direct_samples,
)
from edge.feeds.decoders.irregular_bursts import decode_burst
from edge.feeds.decoders.layout_header import HeaderReader
from edge.feeds.decoders.native import MAX_SPAN_SAMPLES
from edge.feeds.decoders.packet_list import PacketList
from edge.feeds.frames import BlockAllocator, Datagrams, DecodeResult, Frame, RejectedPackets
from edge.site.packet_layout import MAX_PACKET_BYTES, PacketLayout

SYNC_LOST_MESSAGE = (
    "the bytes do not match feed.layout: check its sync word and sizes, and the baud rate"
)
HEADER_CACHE_SIZE = 4096


class LayoutDecoder:
    """A `Decoder` for the packets that a `PacketLayout` describes.

    In the private methods, `headers` is an array of bytes with shape (packet, header byte), and
    the other arrays have shape (packet,).

    Args:
        layout: The packet format.
        rate_hz: The sample rate, which is required if the header has no field for it.
        channel_count: The number of channels in the whole stream. It may be None if each packet
            holds every channel, and its header has a field for the channel count.
        allocate_block: Allocates the samples of each frame.
        spacing_m: The configured channel spacing, if any.
    """

    def __init__(
        self,
        layout: PacketLayout,
        rate_hz: float | None,
        channel_count: int | None,
        allocate_block: BlockAllocator = np.empty,
        spacing_m: float | None = None,
    ) -> None:
        self._allocate_block = allocate_block
        self._layout = layout
        self._header_reader = HeaderReader(layout, rate_hz, spacing_m)
        self._channel_count = channel_count
        self._sync_word = layout.sync_bytes
        self._overhead_bytes = layout.header_bytes + layout.trailer_bytes
        counter_bytes = layout.counter.bytes if layout.counter else 8
        self._unwrap_counter = CounterUnwrapper(layout.counter_bits or 8 * counter_bytes)
        self._buffer = b""
        # On a byte stream, each packet's size is needed to find the next packet. Few distinct
        # sizes occur, so they are cached by the header bytes that determine them.
        self._size_key_offsets = np.array(self._list_size_key_offsets(), int)
        # "B" unpacks a byte, and "x" skips one.
        codes = ["B" if i in self._size_key_offsets else "x" for i in range(layout.header_bytes)]
        self._size_key_struct = struct.Struct("".join(codes))
        self._lookup_packet_size = lru_cache(HEADER_CACHE_SIZE)(self._compute_size_from_key)
        # Without a counter, sample indices continue from those of the previous packet.
        self._last_start_index = 0
        self._last_stop_index = 0
        self._last_first_channel = MAX_CHANNELS

    @property
    def payload_margins(self) -> tuple[int, int] | None:
        """The sizes of the header and trailer, if the samples are stored as numpy stores them."""
        layout = self._layout
        is_plain = layout.byte_order == sys.byteorder and layout.sample_order != "channel"
        if is_plain and not layout.sample_type.endswith("24"):
            return layout.header_bytes, layout.trailer_bytes
        return None

    def reset_buffer(self) -> None:
        """Discard any buffered incomplete packet."""
        self._buffer = b""

    def decode_datagrams(self, datagrams: Datagrams) -> Iterator[DecodeResult]:
        """Reject the `datagrams` that contradict the layout, and merge the others into frames."""
        layout = self._layout
        slots = datagrams.slots
        sizes = datagrams.sizes
        headers = np.zeros((len(sizes), layout.header_bytes), np.uint8)
        headers[:, : slots.shape[1]] = slots[:, : layout.header_bytes]
        first_channels, channel_counts, sample_counts = self._read_shapes(headers, sizes)

        expected_sizes = self._compute_sizes(headers, first_channels, channel_counts, sample_counts)
        is_valid = expected_sizes == sizes
        if not is_valid.all():
            first_invalid = is_valid.argmin()
            reason = _describe_size_mismatch(sizes[first_invalid], expected_sizes[first_invalid])
            yield RejectedPackets(reason, packet_count=int((~is_valid).sum()))

        is_mismatch, _ = self._header_reader.find_invalid_headers(headers)
        is_mismatch &= is_valid
        if is_mismatch.any():
            _, reason = self._header_reader.find_invalid_headers(headers[is_mismatch])
            yield RejectedPackets(reason, int(is_mismatch.sum()), fault_kind="feed_mismatch")
            is_valid &= ~is_mismatch

        if not is_valid.all():
            datagrams.restore_payloads()
            datagrams = datagrams._replace(
                slots=slots[is_valid, : sizes.max()], sizes=sizes[is_valid], placement=None
            )
            sizes = datagrams.sizes
            headers = headers[is_valid]
            first_channels = first_channels[is_valid]
            channel_counts = channel_counts[is_valid]
            sample_counts = sample_counts[is_valid]
        if not len(sizes):
            return

        if layout.is_fragmented:
            stream_channel_counts = np.full_like(channel_counts, self._channel_count)
        else:
            stream_channel_counts = channel_counts
        start_indices = self._assign_start_indices(headers, first_channels, sample_counts)
        extents = PacketExtents(
            start_index=start_indices,
            sample_count=sample_counts,
            first_channel=first_channels,
            channel_count=channel_counts,
            stream_channel_count=stream_channel_counts,
        )

        def parse_block(burst: Datagrams, first_packet: int, block: np.ndarray) -> Frame:
            header = headers[first_packet]
            samples_per_packet = int(sample_counts[first_packet])
            stream_channel_count = int(stream_channel_counts[first_packet])
            packet_shape = (samples_per_packet, int(channel_counts[first_packet]))
            samples, whole_rows = self._extract_samples(
                burst, first_packet, block, packet_shape, stream_channel_count
            )
            return Frame(
                source=self._header_reader.read_source(header, stream_channel_count),
                start_index=int(start_indices[first_packet]),
                first_channel=int(first_channels[first_packet]),
                samples=samples,
                time_ns=self._header_reader.read_time_ns(header),
                packet_count=block.shape[0] * block.shape[1],
                samples_per_packet=samples_per_packet,
                whole_rows=whole_rows,
            )

        stream_fields = self._header_reader.read_stream_fields(headers)
        shared_fields = np.stack([sample_counts, channel_counts, *stream_fields])
        yield from decode_burst(datagrams, extents, shared_fields, parse_block)

    def _extract_samples(
        self,
        datagrams: Datagrams,
        first_packet: int,
        block: np.ndarray,
        packet_shape: tuple[int, int],
        stream_channel_count: int,
    ) -> BlockSamples:
        """Return a block's samples. The arguments are those of `find_direct_samples`."""
        layout = self._layout
        if datagrams.placement:
            dtype = np.dtype(layout.sample_type)
            if direct_samples := find_direct_samples(
                datagrams, first_packet, block, packet_shape, dtype, stream_channel_count
            ):
                return direct_samples

        payload_stop = block.shape[2] - layout.trailer_bytes
        return assemble_payloads(
            decode_samples(block[..., layout.header_bytes : payload_stop], layout),
            samples_per_packet=packet_shape[0],
            is_channel_major=layout.sample_order == "channel",
            stream_channel_count=stream_channel_count,
            allocate_block=self._allocate_block,
        )

    def __call__(self, chunk: bytes | memoryview) -> Iterator[DecodeResult]:
        """Decode the next `chunk` of a byte stream.

        No checksum is available to detect a truncated packet, so a packet is accepted only if the
        bytes that follow it, as far as they have arrived, match the sync word.
        """
        buffer = self._buffer + chunk
        sync_word = self._sync_word
        packets = PacketList(buffer, 0, self._count_valid_periods)
        rejection_reason = ""
        offset = 0
        max_header_offset = len(buffer) - max(1, self._layout.header_bytes)

        while offset <= max_header_offset:
            size_key = self._size_key_struct.unpack_from(buffer, offset)
            size = self._lookup_packet_size(size_key)
            stop_offset = offset + size
            if stop_offset > len(buffer):
                break
            if size > 0 and sync_word.startswith(
                buffer[stop_offset : stop_offset + len(sync_word)]
            ):
                offset = packets.append(offset, size, size_key)
                continue

            if not rejection_reason:
                rejection_reason = self._describe_lost_sync(buffer, offset)
            sync_offset = buffer.find(sync_word, offset + 1)
            if sync_offset >= 0:
                offset = sync_offset
            else:
                # Retain the final bytes, which may be the start of a sync word.
                offset = max(offset + 1, len(buffer) - len(sync_word) + 1)

        self._buffer = buffer[offset:]
        if rejection_reason:
            yield RejectedPackets(rejection_reason)
        for burst in packets.iter_bursts():
            yield from self.decode_datagrams(burst)

    def _count_valid_periods(self, periods: np.ndarray, packet_offsets: np.ndarray) -> int:
        """The `PeriodCounter`. A period is valid if it and the next have the first's size keys."""
        keys = periods[:, (packet_offsets[:, None] + self._size_key_offsets).ravel()]
        is_match = np.append((keys == keys[0]).all(axis=1), False)
        return max(0, int(is_match.argmin()) - 2)

    def _describe_lost_sync(self, buffer: bytes, offset: int) -> str:
        """Return the probable reason why no valid packet starts at `offset` in `buffer`."""
        if self._sync_word and buffer.startswith(self._sync_word, offset):
            header = np.frombuffer(buffer, np.uint8, self._layout.header_bytes, offset)
            _, reason = self._header_reader.find_invalid_headers(header[None])
            return reason or SYNC_LOST_MESSAGE
        return SYNC_LOST_MESSAGE

    def _list_size_key_offsets(self) -> list[int]:
        """Return the offsets of the header bytes that determine validity and packet size."""
        layout = self._layout
        key_offsets = set(range(len(self._sync_word)))
        for field in (layout.steps, layout.channels, layout.fragment, layout.first_channel):
            if field is not None:
                key_offsets.update(range(field.offset, field.offset + field.bytes))
        return sorted(key_offsets)

    def _compute_size_from_key(self, size_key: tuple[int, ...]) -> int:
        """Return the packet size, or -1, for the bytes that `_size_key_struct` unpacked."""
        headers = np.frombuffer(self._size_key_struct.pack(*size_key), np.uint8)[None]
        first_channels, channel_counts, sample_counts = self._read_shapes(headers, sizes=None)
        return int(self._compute_sizes(headers, first_channels, channel_counts, sample_counts)[0])

    def _read_shapes(
        self, headers: np.ndarray, sizes: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the first channel, channel count and time step count of each packet.

        If the layout does not give the time step count, it is derived from the datagram `sizes`.
        Header values are clipped, so that later arithmetic on corrupt ones stays bounded.
        """
        layout = self._layout
        stream_channel_count = self._channel_count or 0

        first_channels = self._header_reader.read_field(headers, layout.first_channel).clip(
            -1, MAX_CHANNELS
        )
        if layout.fragment:
            fragment_numbers = self._header_reader.read_field(headers, layout.fragment).clip(
                -1, MAX_CHANNELS
            )
            fragment_indices = fragment_numbers - layout.first_fragment
            first_channels = fragment_indices * (layout.packet_channels or 0)

        channel_counts = self._header_reader.read_field(
            headers, layout.channels, default=stream_channel_count
        )
        channel_counts = channel_counts.clip(0, MAX_CHANNELS + 1)
        if layout.packet_channels and not layout.channels:
            remaining_channel_counts = stream_channel_count - first_channels
            channel_counts = np.minimum(layout.packet_channels, remaining_channel_counts)

        sample_counts = self._header_reader.read_field(
            headers, layout.steps, default=layout.packet_steps or 1
        )
        sample_counts = sample_counts.clip(0, MAX_PACKET_BYTES)
        if sizes is not None and not (layout.steps or layout.packet_steps):
            time_step_bytes = np.maximum(1, channel_counts * layout.sample_bytes)
            sample_counts = (sizes - self._overhead_bytes) // time_step_bytes
        return first_channels, channel_counts, sample_counts

    def _compute_sizes(
        self,
        headers: np.ndarray,
        first_channels: np.ndarray,
        channel_counts: np.ndarray,
        sample_counts: np.ndarray,
    ) -> np.ndarray:
        """Return the packet size in bytes that each header implies, or -1 if it is invalid."""
        sizes = self._overhead_bytes + sample_counts * channel_counts * self._layout.sample_bytes
        stream_channel_count: np.ndarray | int = channel_counts
        if self._layout.is_fragmented:
            stream_channel_count = self._channel_count or 0

        sync_word = np.frombuffer(self._sync_word, np.uint8)
        is_valid = (headers[:, : len(sync_word)] == sync_word).all(axis=1)
        is_valid &= sample_counts > 0
        is_valid &= (channel_counts > 0) & (channel_counts <= MAX_CHANNELS)
        is_valid &= first_channels >= 0
        is_valid &= first_channels + channel_counts <= stream_channel_count
        is_valid &= sample_counts * stream_channel_count <= MAX_SPAN_SAMPLES
        is_valid &= sizes <= MAX_PACKET_BYTES
        return np.where(is_valid, sizes, -1)

    def _assign_start_indices(
        self, headers: np.ndarray, first_channels: np.ndarray, sample_counts: np.ndarray
    ) -> np.ndarray:
        """Return the sample index of each packet's first time step. Call this once per burst."""
        layout = self._layout
        if layout.counter is None:
            return self._infer_start_indices(first_channels, sample_counts)

        counts = self._unwrap_counter(self._header_reader.read_field(headers, layout.counter))
        if layout.counter_counts == "packets" and layout.packet_channels:
            # Convert packets to blocks of time steps. The negations make this a ceiling division.
            fragments_per_block = -(-(self._channel_count or 0) // layout.packet_channels)
            fragment_indices = first_channels // layout.packet_channels
            counts = (counts - fragment_indices) // fragments_per_block
        return counts if layout.counter_counts == "steps" else counts * sample_counts

    def _infer_start_indices(
        self, first_channels: np.ndarray, sample_counts: np.ndarray
    ) -> np.ndarray:
        """Return the start indices of packets without a counter, assuming that none was lost."""
        # A new block of time steps starts at each packet whose first channel does not increase.
        is_block_start = first_channels <= np.append(self._last_first_channel, first_channels[:-1])
        stop_indices = self._last_stop_index + np.cumsum(is_block_start * sample_counts)
        # The other packets of a block take the start index of its first packet.
        start_indices = np.maximum.accumulate(
            np.where(is_block_start, stop_indices - sample_counts, self._last_start_index)
        )

        self._last_start_index = int(start_indices[-1])
        self._last_stop_index = int(stop_indices[-1])
        self._last_first_channel = int(first_channels[-1])
        return start_indices


def _describe_size_mismatch(size_bytes: int, expected_bytes: int) -> str:
    """Return the reason for rejecting a packet. `expected_bytes` is -1 for an invalid header."""
    if expected_bytes < 0:
        return f"a packet of {size_bytes} bytes has an invalid sync word or shape for feed.layout"
    return f"a packet has {size_bytes} bytes, but feed.layout implies {expected_bytes}"


def decode_samples(octets: np.ndarray, layout: PacketLayout) -> np.ndarray:
    """Interpret payload bytes as samples of the type and byte order that `layout` gives.

    Args:
        octets: Bytes of shape (row, fragment, byte). The last axis must be contiguous.
        layout: The packet format.

    Returns:
        Samples of shape (row, fragment, value). They are a view of `octets`, except for 24-bit
        types, which are copied to 32-bit integers.
    """
    sample_type = layout.sample_type
    is_little_endian = layout.byte_order == "little"
    if not sample_type.endswith("24"):
        return octets.view(np.dtype(sample_type).newbyteorder("<" if is_little_endian else ">"))

    # Write each sample to the upper three bytes of a word, so that the shift extends its sign.
    sample_octets = octets.reshape(*octets.shape[:2], -1, 3)
    word_octets = np.zeros((*sample_octets.shape[:3], 4), np.uint8)
    word_octets[..., 1:] = sample_octets if is_little_endian else sample_octets[..., ::-1]
    word_dtype = "<u4" if sample_type == "uint24" else "<i4"
    return word_octets.view(word_dtype)[..., 0] >> 8
