"""Converts a burst to frames, at a cost that does not grow with its lost or reordered packets.

Each such packet divides a burst into several more frames, and a 60 km line that loses 1% of its
packets would have thousands of frames a second. The packets of such a burst are instead sorted into
one frame, which lists those that are missing.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from edge.feeds.decoders.bursts import PacketExtents, iter_contiguous_blocks
from edge.feeds.frames import Datagrams, DecodeResult, Frame, MissingPacket

# A burst is sorted if at least this many of its packets do not follow their predecessors.
MIN_DISCONTINUITY_COUNT = 6
# `merge_trailing_fragments` can complete a row only if it has at least this many fragments.
MIN_FRAGMENT_COUNT = 5
# A sorted burst has at most this many positions for each packet that it contains.
MAX_POSITIONS_PER_PACKET = 2

BlockParser = Callable[[Datagrams, int, np.ndarray], DecodeResult]
"""Converts a burst, and one item that `iter_contiguous_blocks` yields for it, to a frame."""


def decode_burst(
    datagrams: Datagrams,
    extents: PacketExtents,
    shared_fields: np.ndarray,
    parse_block: BlockParser,
) -> Iterator[DecodeResult]:
    """Apply `parse_block` to each block of a burst. See `iter_contiguous_blocks` for the rest."""
    packet_table = _build_packet_table(datagrams, extents, shared_fields)
    if packet_table is None:
        for first_packet, block in iter_contiguous_blocks(datagrams, extents, shared_fields):
            yield parse_block(datagrams, first_packet, block)
        return

    datagrams.restore_payloads()
    datagrams = datagrams._replace(placement=None)
    slots = datagrams.slots[:, : datagrams.sizes.max()]

    def decode_row(row: np.ndarray) -> Iterator[DecodeResult]:
        packets = row[row >= 0]
        row_datagrams = Datagrams(slots[packets], datagrams.sizes[packets])
        row_extents = PacketExtents(*(field[packets] for field in extents))
        blocks = iter_contiguous_blocks(row_datagrams, row_extents, shared_fields[:, packets])
        for row_index, block in blocks:
            yield parse_block(datagrams, packets[row_index], block)

    # The first and last rows usually continue in other bursts, so they remain separate frames.
    yield from decode_row(packet_table[0])
    inner_table = packet_table[1:-1]
    start_index = int(extents.start_index[inner_table[0].max()])
    for columns in (slice(None, -1), slice(-1, None)):
        # A missing packet is represented by another one of its column, which has the same header.
        table = inner_table[:, columns]
        packets = np.where(table < 0, table.max(axis=0), table)
        block = slots[:, : datagrams.sizes[packets[0, 0]]][packets]
        result = parse_block(datagrams, packets[0, 0], block)
        if isinstance(result, Frame):
            yield _mark_missing_packets(result, start_index, is_missing=table < 0)
        else:
            yield result._replace(packet_count=int((table >= 0).sum()))
    yield from decode_row(packet_table[-1])


def _build_packet_table(
    datagrams: Datagrams, extents: PacketExtents, shared_fields: np.ndarray
) -> np.ndarray | None:
    """Return the index of the packet at each (row, fragment), or -1 where it is missing.

    The result is None if the burst is nearly in order, or if its packets are not distinct parts of
    one dense grid.
    """
    packet_count = len(datagrams.sizes)
    channel_count = int(extents.stream_channel_count[0])
    packet_channels = max(1, int(extents.channel_count.max()))
    packet_samples = max(1, int(extents.sample_count[0]))
    fragment_count = -(-channel_count // packet_channels)
    if not MIN_FRAGMENT_COUNT <= fragment_count <= packet_count // 4:
        return None

    sample_offsets = (extents.start_index - extents.start_index.min()).astype(np.int64)
    first_channels = extents.first_channel.astype(np.int64)
    rows = sample_offsets // packet_samples
    fragments = first_channels // packet_channels
    if np.count_nonzero(np.diff(rows * fragment_count + fragments) != 1) < MIN_DISCONTINUITY_COUNT:
        return None

    row_count = int(rows.max()) + 1
    is_on_grid = (
        (rows >= 0)
        & (rows * packet_samples == sample_offsets)
        & (fragments * packet_channels == first_channels)
        & (first_channels < channel_count)
        & (extents.sample_count == packet_samples)
        & (extents.channel_count == np.minimum(packet_channels, channel_count - first_channels))
    )
    if row_count * fragment_count > MAX_POSITIONS_PER_PACKET * packet_count or not is_on_grid.all():
        return None

    # One header is validated for the last fragments, and one for all the others.
    signatures = np.vstack([shared_fields, datagrams.sizes])
    is_last = fragments == fragment_count - 1
    reference_packets = np.where(is_last, is_last.argmax(), is_last.argmin())
    if (signatures != signatures[:, reference_packets]).any():
        return None

    packet_table = np.full((row_count, fragment_count), -1)
    packet_table[rows, fragments] = np.arange(packet_count)
    is_received = packet_table >= 0
    is_usable = (
        np.count_nonzero(is_received) == packet_count
        and is_received.any(axis=1).all()
        and is_received[1:-1].any(axis=0).all()
    )
    return packet_table if is_usable else None


def _mark_missing_packets(frame: Frame, start_index: int, is_missing: np.ndarray) -> Frame:
    """Return `frame` at `start_index`, without the packets of `is_missing`, (row, fragment)."""
    packet_channels = frame.samples.shape[1] // is_missing.shape[1]
    missing_packets = []
    for row, fragment in np.argwhere(is_missing).tolist():
        first_channel = frame.first_channel + fragment * packet_channels
        channels = range(first_channel, first_channel + packet_channels)
        missing_packets.append(
            MissingPacket(start_index + row * frame.samples_per_packet, channels)
        )

    # The frame's header may be that of a later packet, if the first one is missing.
    offset_ns = round((frame.start_index - start_index) * 1e9 / frame.source.rate_hz)
    return replace(
        frame,
        start_index=start_index,
        time_ns=frame.time_ns and frame.time_ns - offset_ns,
        packet_count=frame.packet_count - len(missing_packets),
        missing_packets=tuple(missing_packets),
        channels_per_packet=packet_channels,
    )
