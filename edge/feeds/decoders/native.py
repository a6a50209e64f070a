"""Encodes and decodes version 1 of the native frame format, which docs/feeds.md specifies.

A datagram holds exactly one frame. On a byte stream, each frame is followed by its CRC-32, so that
the decoder can find the frame boundaries again after corruption.
"""

import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from edge.core.errors import StreamError
from edge.core.limits import validate_stream_limits
from edge.core.stream import Source
from edge.feeds.decoders.bursts import (
    PacketExtents,
    assemble_payloads,
    find_direct_samples,
)
from edge.feeds.decoders.irregular_bursts import decode_burst
from edge.feeds.decoders.packet_list import PacketList
from edge.feeds.frames import BlockAllocator, Datagrams, DecodeResult, Frame, RejectedPackets

MAGIC = b"DASE"
VERSION = 1
# This is the largest UDP payload over IPv4.
MAX_FRAME_BYTES = 65_507
CRC_BYTES = 4
# This limits a frame's time steps times the stream's channels, because reassembly buffers those
# time steps for every channel until all of their fragments have arrived.
MAX_SPAN_SAMPLES = 1 << 25
# The keys are the values of the header's `sample_type` field.
SAMPLE_TYPES: dict[int, np.dtype] = {1: np.dtype("<i2"), 2: np.dtype("<i4"), 3: np.dtype("<f4")}
# The field names are those of `struct dase_header` in docs/feeds.md.
HEADER_DTYPE = np.dtype(
    [
        ("magic", "S4"),
        ("version", "u1"),
        ("sample_type", "u1"),
        ("steps", "<u2"),
        ("first_channel", "<u4"),
        ("channels", "<u2"),
        ("stream_id", "<u2"),
        ("index", "<u8"),
        ("time_ns", "<i8"),
        ("stream_channels", "<u4"),
        ("rate_hz", "<f4"),
    ]
)
HEADER_BYTES = HEADER_DTYPE.itemsize
# Frames can be merged only if these 32-bit words of their headers are equal. They hold every field
# except `first_channel`, `index` and `time_ns`.
_SHARED_WORD_INDICES = [0, 1, 3, 8, 9]
# This unpacks the header bytes before and after `index` and `time_ns`, which change in every frame.
_STATIC_FIELDS_STRUCT = struct.Struct("16s16x8s")


class _BadFrameError(Exception):
    """A frame is invalid. The decoder converts this error to `RejectedPackets`."""


class _Header(NamedTuple):
    """The fields of one header, in the order of `HEADER_DTYPE`."""

    magic: bytes
    version: int
    sample_type: int
    sample_count: int
    first_channel: int
    channel_count: int
    stream_id: int
    start_index: int
    time_ns: int
    stream_channel_count: int
    rate_hz: float

    @property
    def frame_bytes(self) -> int:
        """The size of the header and its samples, without a CRC."""
        sample_bytes = SAMPLE_TYPES[self.sample_type].itemsize
        return HEADER_BYTES + self.sample_count * self.channel_count * sample_bytes


def _parse_header(header_bytes: bytes) -> _Header:
    """Parse a complete header, and raise _BadFrameError if it is invalid."""
    header = _Header(*np.frombuffer(header_bytes, HEADER_DTYPE, count=1).item())
    if header.magic != MAGIC:
        raise _BadFrameError(_describe_missing_magic(header_bytes))
    if header.version != VERSION:
        raise _BadFrameError(f"frame version {header.version} is not supported; expected {VERSION}")
    if header.sample_type not in SAMPLE_TYPES:
        raise _BadFrameError(
            f"a frame's sample type is {header.sample_type}; expected 1 (int16), 2 (int32) or "
            "3 (float32)"
        )

    sample_count = header.sample_count
    channel_count = header.channel_count
    stream_channel_count = header.stream_channel_count
    try:
        validate_stream_limits(header.rate_hz, stream_channel_count)
    except StreamError as error:
        raise _BadFrameError(str(error)) from error

    stop_channel = header.first_channel + channel_count
    if not sample_count or not channel_count or stop_channel > stream_channel_count:
        raise _BadFrameError(
            f"a frame has {sample_count} time steps of {channel_count} channels from channel "
            f"{header.first_channel}; expected a non-empty frame within the stream's "
            f"{stream_channel_count} channels"
        )
    if header.frame_bytes > MAX_FRAME_BYTES:
        raise _BadFrameError(
            f"a frame's header implies {header.frame_bytes:,} bytes; expected at most "
            f"{MAX_FRAME_BYTES:,}"
        )
    if sample_count * stream_channel_count > MAX_SPAN_SAMPLES:
        raise _BadFrameError(
            f"a frame has {sample_count} time steps; expected at most "
            f"{MAX_SPAN_SAMPLES // stream_channel_count} in a stream of {stream_channel_count} "
            "channels"
        )
    return header


def _describe_missing_magic(content: bytes) -> str:
    """Return the reason for rejecting `content`, which does not start with `MAGIC`."""
    if content and not content.strip(b"0123456789+-.,eE \t\r\n"):
        return "the feed sends text; add format=text to its URL"
    return f"the bytes do not start with {MAGIC.decode()}"


def _parse_block(
    datagrams: Datagrams, first_packet: int, block: np.ndarray, allocate_block: BlockAllocator
) -> Frame:
    """Parse a `block` of `datagrams` that `iter_contiguous_blocks` yielded, as one `Frame`.

    Raises:
        _BadFrameError: If the first header is invalid, or contradicts the size of the frames.
    """
    row_count, fragment_count, size_bytes = block.shape
    header_bytes = block[0, 0, :HEADER_BYTES].tobytes()
    if size_bytes < HEADER_BYTES:
        if header_bytes.startswith(MAGIC):
            raise _BadFrameError(
                f"a frame's header is truncated to {size_bytes} bytes; expected {HEADER_BYTES}"
            )
        raise _BadFrameError(_describe_missing_magic(header_bytes))

    header = _parse_header(header_bytes)
    if size_bytes != header.frame_bytes:
        raise _BadFrameError(
            f"a frame has {size_bytes} bytes, but its header implies {header.frame_bytes}"
        )

    dtype = SAMPLE_TYPES[header.sample_type]
    samples, whole_rows = find_direct_samples(
        datagrams,
        first_packet,
        block,
        packet_shape=(header.sample_count, header.channel_count),
        dtype=dtype,
        stream_channel_count=header.stream_channel_count,
    ) or assemble_payloads(
        block[:, :, HEADER_BYTES:].view(dtype),
        header.sample_count,
        stream_channel_count=header.stream_channel_count,
        allocate_block=allocate_block,
    )
    return Frame(
        source=Source(header.stream_id, header.stream_channel_count, header.rate_hz),
        start_index=header.start_index,
        first_channel=header.first_channel,
        samples=samples,
        time_ns=header.time_ns,
        packet_count=row_count * fragment_count,
        samples_per_packet=header.sample_count,
        whole_rows=whole_rows,
    )


class NativeDecoder:
    """A `Decoder` for native frames."""

    payload_margins = (HEADER_BYTES, 0)

    def __init__(self, allocate_block: BlockAllocator = np.empty) -> None:
        self._allocate_block = allocate_block
        self._buffer = b""

    def reset_buffer(self) -> None:
        """Discard any buffered incomplete frame."""
        self._buffer = b""

    def decode_datagrams(self, datagrams: Datagrams) -> Iterator[Frame | RejectedPackets]:
        """Decode `datagrams`, which have no CRC, and merge those that are contiguous."""
        header_bytes = datagrams.slots[:, :HEADER_BYTES].copy()
        headers = header_bytes.view(HEADER_DTYPE)[:, 0]
        extents = PacketExtents(
            start_index=headers["index"],
            sample_count=headers["steps"],
            first_channel=headers["first_channel"],
            channel_count=headers["channels"],
            stream_channel_count=headers["stream_channels"],
        )
        shared_fields = header_bytes.view("<u4").T[_SHARED_WORD_INDICES]
        return decode_burst(datagrams, extents, shared_fields, self._decode_block)

    def _decode_block(self, burst: Datagrams, first_packet: int, block: np.ndarray) -> DecodeResult:
        try:
            return _parse_block(burst, first_packet, block, self._allocate_block)
        except _BadFrameError as error:
            return RejectedPackets(str(error), packet_count=block.shape[0] * block.shape[1])

    def __call__(self, chunk: bytes | memoryview) -> Iterator[Frame | RejectedPackets]:
        """Decode the next `chunk` of a byte stream.

        Frames are located by their magic bytes and CRC, so decoding recovers from any corruption.
        """
        buffer = self._buffer + chunk
        frames = PacketList(buffer, CRC_BYTES, _count_valid_periods)
        # These three describe the end of the last valid frame, and the bytes that follow it.
        consumed_offset = 0
        incomplete_offset: int | None = None
        rejection_reason = ""

        offset = buffer.find(MAGIC)
        while offset >= 0:
            try:
                frame_bytes = _verify_frame(buffer, offset)
            except _BadFrameError as error:
                rejection_reason = str(error)
                offset = buffer.find(MAGIC, offset + 1)
                continue

            if frame_bytes is None:
                # Continue the search, so that a corrupt length cannot delay later valid frames.
                if incomplete_offset is None:
                    incomplete_offset = offset
                offset = buffer.find(MAGIC, offset + 1)
                continue

            if offset > consumed_offset:
                yield _reject_bytes(buffer[consumed_offset:offset], rejection_reason)
            static_fields = _STATIC_FIELDS_STRUCT.unpack_from(buffer, offset)
            consumed_offset = frames.append(offset, frame_bytes, key=static_fields)
            incomplete_offset = None
            rejection_reason = ""
            offset = buffer.find(MAGIC, consumed_offset)

        for burst in frames.iter_bursts():
            yield from self.decode_datagrams(burst)

        if incomplete_offset is None:
            # Retain the final bytes, which may be the start of `MAGIC`.
            retained_offset = max(consumed_offset, len(buffer) - len(MAGIC) + 1)
        else:
            retained_offset = incomplete_offset
        if retained_offset > consumed_offset:
            yield _reject_bytes(buffer[consumed_offset:retained_offset], rejection_reason)
        self._buffer = buffer[retained_offset:]


def _count_valid_periods(periods: np.ndarray, _offsets: np.ndarray) -> int:
    """The `PeriodCounter` of native frames.

    The CRC of a sequence of frames, each followed by its correct CRC, depends only on their sizes.
    """
    expected_crc = zlib.crc32(periods[0])
    for index, period in enumerate(periods[1:]):
        if zlib.crc32(period) != expected_crc:
            return index
    return len(periods) - 1


def _verify_frame(buffer: bytes, offset: int) -> int | None:
    """Return the size, without its CRC, of the frame at `offset`, or None if it is incomplete.

    Raises:
        _BadFrameError: If the header is invalid, or the CRC does not match.
    """
    if len(buffer) < offset + HEADER_BYTES:
        return None
    crc_offset = offset + _compute_frame_bytes(*_STATIC_FIELDS_STRUCT.unpack_from(buffer, offset))
    if len(buffer) < crc_offset + CRC_BYTES:
        return None

    frame = buffer[offset:crc_offset]
    if zlib.crc32(frame) != int.from_bytes(buffer[crc_offset : crc_offset + CRC_BYTES], "little"):
        raise _BadFrameError("a frame's CRC-32 does not match its contents")
    return len(frame)


@lru_cache(maxsize=4096)
def _compute_frame_bytes(*static_fields: bytes) -> int:
    """Validate the header bytes from `_STATIC_FIELDS_STRUCT`, and return the frame size."""
    return _parse_header(_STATIC_FIELDS_STRUCT.pack(*static_fields)).frame_bytes


def _reject_bytes(skipped_bytes: bytes, reason: str) -> RejectedPackets:
    """Report `skipped_bytes`. `reason` is the error of the last invalid frame in them, if any."""
    if MAGIC in skipped_bytes:
        return RejectedPackets(
            reason or "a frame is truncated", packet_count=skipped_bytes.count(MAGIC)
        )
    return RejectedPackets(f"{_describe_missing_magic(skipped_bytes)}; or the baud rate is wrong")


def append_crc(frame: bytes) -> bytes:
    """Return `frame` followed by its CRC-32, as a byte stream requires."""
    return frame + zlib.crc32(frame).to_bytes(CRC_BYTES, "little")


def encode_frames(
    source: Source, start_index: int, samples: np.ndarray, max_bytes: int, time_ns: int = 0
) -> list[bytes]:
    """Encode samples as native frames, without CRCs.

    Args:
        source: The stream to which the samples belong.
        start_index: The sample index of the first time step.
        samples: An array of shape (time, channel), whose dtype is in `SAMPLE_TYPES`.
        max_bytes: The maximum frame size. A time step that does not fit is split by channel.
        time_ns: The Unix time of the first time step, or 0 if it is unknown.

    Returns:
        The frames, ordered by time and then by channel.
    """
    sample_type = next(code for code, dtype in SAMPLE_TYPES.items() if dtype == samples.dtype)
    max_value_count = (max_bytes - HEADER_BYTES) // samples.itemsize
    channels_per_frame = min(max_value_count, source.channel_count)
    first_channels = range(0, source.channel_count, channels_per_frame)
    samples_per_frame = max_value_count // channels_per_frame

    # There is one header for each channel range. The fields that are 0 here are set below.
    headers = np.zeros(len(first_channels), HEADER_DTYPE)
    headers[:] = _Header(
        magic=MAGIC,
        version=VERSION,
        sample_type=sample_type,
        sample_count=0,
        first_channel=0,
        channel_count=0,
        stream_id=source.stream_id,
        start_index=0,
        time_ns=0,
        stream_channel_count=source.channel_count,
        rate_hz=source.rate_hz,
    )
    headers["first_channel"] = first_channels
    headers["channels"] = np.diff(first_channels, append=source.channel_count)

    frames = []
    for offset in range(0, len(samples), samples_per_frame):
        rows = samples[offset : offset + samples_per_frame]
        headers["steps"] = len(rows)
        headers["index"] = start_index + offset
        if time_ns:
            headers["time_ns"] = time_ns + round(offset * 1e9 / source.rate_hz)

        packed_headers = headers.view(f"V{HEADER_BYTES}").tolist()
        frames += [
            header + rows[:, first_channel : first_channel + channels_per_frame].tobytes()
            for header, first_channel in zip(packed_headers, first_channels, strict=True)
        ]
    return frames
