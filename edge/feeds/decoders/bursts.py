"""Vectorised operations that the decoders use to merge the contiguous packets of a burst.

A burst is the set of packets that one read returns. Merging them in numpy makes the cost in Python
proportional to the number of bursts, not to the number of packets.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edge.feeds.frames import BlockAllocator, Datagrams, DecodeResult, Frame


class PacketExtents(NamedTuple):
    """The time steps and channels that each packet holds. Every array has shape (packet,)."""

    start_index: np.ndarray
    sample_count: np.ndarray
    first_channel: np.ndarray
    channel_count: np.ndarray
    stream_channel_count: np.ndarray
    """The number of channels in the whole stream."""


def iter_contiguous_blocks(
    datagrams: Datagrams, extents: PacketExtents, shared_fields: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Partition a burst into blocks of packets that are contiguous in both time and channel.

    The packets are treated as a grid. A row starts at each packet whose first channel is 0, and
    normally holds the fragments of one time interval. A block is a rectangle of that grid.

    Args:
        datagrams: A non-empty burst.
        extents: The time steps and channels of each packet.
        shared_fields: The header values, with shape (field, packet), that must be equal within a
            block. The packet size must also be equal.

    Yields:
        The index of each block's first packet, and a view of the block's bytes with shape
        (row, fragment, byte).
    """
    slots = datagrams.slots
    sizes = datagrams.sizes
    signatures = np.vstack([shared_fields, sizes])
    start_indices = extents.start_index
    stop_indices = start_indices + extents.sample_count
    first_channels = extents.first_channel.astype(np.int64)
    stop_channels = first_channels + extents.channel_count

    # Element i is true if packet i + 1 holds the next channels of the time steps of packet i.
    is_next_fragment = (signatures[:, 1:] == signatures[:, :-1]).all(axis=0)
    is_next_fragment &= start_indices[1:] == start_indices[:-1]
    is_next_fragment &= first_channels[1:] == stop_channels[:-1]
    is_next_fragment &= (stop_channels <= extents.stream_channel_count)[1:]

    row_offsets = np.concatenate([[0], np.flatnonzero(first_channels[1:] == 0) + 1, [len(sizes)]])
    row_lengths = np.diff(row_offsets)

    # A packet's predecessor is in the same column of the previous row, if their lengths are equal.
    predecessors = np.maximum(0, np.arange(len(sizes)) - np.repeat(row_lengths, row_lengths))
    is_successor = (signatures == signatures[:, predecessors]).all(axis=0)
    is_successor &= start_indices == stop_indices[predecessors]
    is_successor &= first_channels == first_channels[predecessors]

    # Element i is true if row i + 1 holds the next time steps of the channels of row i.
    is_next_row = np.logical_and.reduceat(is_successor, row_offsets[:-1])[1:]
    is_next_row &= row_lengths[1:] == row_lengths[:-1]

    for start_row, stop_row in _find_runs(is_next_row):
        offset = row_offsets[start_row]
        row_length = row_lengths[start_row]
        grid = slots[offset : row_offsets[stop_row]].reshape(stop_row - start_row, row_length, -1)
        column_runs = _find_runs(is_next_fragment[offset : offset + row_length - 1])
        for start_column, stop_column in column_runs:
            first_packet = offset + start_column
            yield first_packet, grid[:, start_column:stop_column, : sizes[first_packet]]


class BlockSamples(NamedTuple):
    """The fields of the same names for the `Frame` of one block of packets."""

    samples: np.ndarray
    whole_rows: np.ndarray | None


def find_direct_samples(
    datagrams: Datagrams,
    first_packet: int,
    block: np.ndarray,
    packet_shape: tuple[int, int],
    dtype: np.dtype,
    stream_channel_count: int,
) -> BlockSamples | None:
    """Return a view of a block's samples, if the kernel has already written them in order.

    Otherwise, return None, after making `block` hold its packets' samples.

    Args:
        datagrams: The burst.
        first_packet: The index of the block's first packet.
        block: The block's bytes, from `iter_contiguous_blocks`.
        packet_shape: The numbers of time steps and channels in each packet.
        dtype: The type of the samples, which are in time-major order.
        stream_channel_count: The number of channels in the whole stream.
    """
    placement = datagrams.placement
    if placement is None:
        return None
    sample_count, channel_count = packet_shape
    location = None
    is_same_row = placement.grid.row_bytes == sample_count * stream_channel_count * dtype.itemsize
    if is_same_row and placement.grid.payload_bytes % dtype.itemsize == 0:
        location = placement.find_rows(
            first_packet,
            shape=block.shape[:2],
            row_length=block.strides[0] // datagrams.slots.strides[0],
            payload_bytes=sample_count * channel_count * dtype.itemsize,
        )
    if location is None or (sample_count > 1 and channel_count != stream_channel_count):
        datagrams.restore_payloads(first_packet)
        return None

    rows, columns = location
    whole_rows = rows.view(dtype).reshape(-1, stream_channel_count)
    first_column = columns.start // dtype.itemsize
    samples = whole_rows[:, first_column : first_column + block.shape[1] * channel_count]
    return BlockSamples(samples, None if first_column else whole_rows)


def assemble_payloads(
    payloads: np.ndarray,
    samples_per_packet: int,
    is_channel_major: bool = False,
    stream_channel_count: int = 0,
    allocate_block: BlockAllocator = np.empty,
) -> BlockSamples:
    """Copy the samples of a block of packets into one array, in the machine's byte order.

    Args:
        payloads: The packets' samples, with shape (row, fragment, value).
        samples_per_packet: The number of time steps in each packet.
        is_channel_major: Whether a packet stores the time steps of each channel contiguously.
        stream_channel_count: The number of channels in the whole stream. If the block holds at
            least 80% of them, the samples are a view of an array that has columns for all of them,
            which `merge_trailing_fragments` can complete in place.
        allocate_block: Allocates that array, given its shape and dtype.
    """
    row_count, fragment_count, _ = payloads.shape
    # Both branches give the axes (row, time step, fragment, channel).
    if is_channel_major:
        packets = payloads.reshape(row_count, fragment_count, -1, samples_per_packet)
        time_major = packets.transpose(0, 3, 1, 2)
    else:
        packets = payloads.reshape(row_count, fragment_count, samples_per_packet, -1)
        time_major = packets.swapaxes(1, 2)

    channel_count = fragment_count * time_major.shape[3]
    if channel_count < stream_channel_count <= 1.25 * channel_count:
        column_count = stream_channel_count
    else:
        column_count = channel_count

    shape = (row_count * samples_per_packet, column_count)
    whole_rows = allocate_block(shape, payloads.dtype.newbyteorder("="))
    samples = whole_rows[:, :channel_count]
    samples.reshape(time_major.shape)[:] = time_major
    return BlockSamples(samples, whole_rows)


def merge_trailing_fragments(decode_results: Iterable[DecodeResult]) -> Iterator[DecodeResult]:
    """Yield `decode_results`, with each frame of final channels merged into the frame before it.

    The last packet of a time step is usually shorter than the others, so it decodes as a separate
    frame. Its samples are written to the spare columns of `whole_rows`, which avoids
    copying the larger frame.
    """
    previous_frame: Frame | None = None
    for result in decode_results:
        if not isinstance(result, Frame):
            if previous_frame is not None:
                yield previous_frame
                previous_frame = None
            yield result
            continue

        if previous_frame is not None and _is_trailing_fragment(result, previous_frame):
            merged_samples = previous_frame.whole_rows
            assert merged_samples is not None
            merged_samples[:, result.channel_slice] = result.samples
            result = replace(
                previous_frame,
                samples=merged_samples,
                packet_count=previous_frame.packet_count + result.packet_count,
                missing_packets=previous_frame.missing_packets + result.missing_packets,
            )
        elif previous_frame is not None:
            yield previous_frame
        previous_frame = result

    if previous_frame is not None:
        yield previous_frame


def _is_trailing_fragment(fragment: Frame, leading_frame: Frame) -> bool:
    """Return whether `fragment` exactly fills the reserved columns of `leading_frame`."""
    whole_rows = leading_frame.whole_rows
    channel_count = leading_frame.source.channel_count
    return (
        whole_rows is not None
        and whole_rows.dtype == fragment.samples.dtype
        and leading_frame.source == fragment.source
        and leading_frame.start_index == fragment.start_index
        and leading_frame.channel_slice == slice(0, fragment.first_channel)
        and fragment.channel_slice.stop == channel_count
        and whole_rows.shape == (len(fragment.samples), channel_count)
    )


class CounterUnwrapper:
    """Converts a counter that wraps at `counter_bits` bits into a 64-bit count.

    Consecutive values must differ by less than half of the counter's range, in either direction.
    """

    def __init__(self, counter_bits: int) -> None:
        self._unused_bits = 64 - counter_bits
        self._last_count: int | None = None

    def __call__(self, counter_values: np.ndarray) -> np.ndarray:
        """Return the unwrapped counts of the next `counter_values`, a non-empty 1-D array."""
        counter_values = counter_values.astype(np.int64)
        last_count = counter_values[0] if self._last_count is None else np.int64(self._last_count)
        differences = np.diff(counter_values, prepend=last_count)
        # The two shifts truncate each difference to the counter's width, and extend its sign.
        differences = differences << self._unused_bits >> self._unused_bits
        counts = np.cumsum(differences) + last_count
        self._last_count = int(counts[-1])
        return counts


def _find_runs(is_continuation: np.ndarray) -> Iterator[tuple[int, int]]:
    """Return the start and stop index of each run of items.

    Element i of `is_continuation` is true if item i + 1 is in the same run as item i.
    """
    break_indices = np.flatnonzero(~is_continuation) + 1
    return pairwise([0, *break_indices.tolist(), len(is_continuation) + 1])
