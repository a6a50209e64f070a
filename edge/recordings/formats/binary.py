"""Read raw binary files: samples with no header, or packets that were saved from a feed.

Such a file does not describe its own layout, so the site file's `[feed.layout]` table does.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from edge.core.errors import RecordingError
from edge.feeds.decoders.layout import LayoutDecoder, decode_samples
from edge.feeds.frames import Frame
from edge.recordings import raw_recording
from edge.recordings.formats.dascore_files import read_with_dascore
from edge.recordings.raw_recording import RawRecording
from edge.recordings.recording import FileOptions
from edge.recordings.timestamps import require_rate
from edge.site.packet_layout import PacketLayout

CHUNK_BYTES = 4 << 20
# These are the suffixes of binary formats that DASCore reads. For any other suffix, installing the
# `files` extra would not help, so the error message does not suggest it.
DASCORE_SUFFIXES = (".das", ".raw")
RAW_BINARY_HINT = "for raw binary, give --site with a [feed.layout] table"


def read_binary(path: Path, options: FileOptions) -> RawRecording:
    """Read a binary file with `options.layout`, or with DASCore if there is no layout.

    Raises:
        RecordingError: The format is not recognised, or the layout is incomplete or does not match.
    """
    layout = options.layout
    if layout is None:
        if path.suffix.lower() in DASCORE_SUFFIXES or find_spec("dascore"):
            dascore_raw = read_with_dascore(path, RAW_BINARY_HINT)
            if dascore_raw is not None:
                return dascore_raw
        raise RecordingError(f"unrecognised file format; {RAW_BINARY_HINT}")

    has_channel_count_field = layout.channels and not layout.is_fragmented
    if not (options.channel_count or has_channel_count_field):
        raise RecordingError("feed.layout does not determine the channel count; set feed.channels")

    has_packets = layout.header_bytes or layout.trailer_bytes or layout.sample_order == "channel"
    if options.channel_count and not has_packets:
        raw = read_unframed_samples(
            path, offset_bytes=0, layout=layout, channel_count=options.channel_count
        )
    else:
        raw = _read_packets(path, layout, options)
    return replace(raw, format=f"raw {layout.sample_type}")


def read_unframed_samples(
    path: Path, offset_bytes: int, layout: PacketLayout, channel_count: int
) -> RawRecording:
    """Memory-map interleaved samples that extend to the end of a file, with no packet headers.

    Args:
        path: The file to read.
        offset_bytes: The file offset of the first sample.
        layout: The layout that gives the sample type and the byte order.
        channel_count: The number of samples in each row.
    """
    row_bytes = channel_count * layout.sample_bytes
    row_count, trailing_bytes = divmod(path.stat().st_size - offset_bytes, row_bytes)
    encoded_rows = raw_recording.map_file_rows(
        path,
        offset_bytes=offset_bytes,
        dtype=np.dtype(np.uint8),
        row_count=row_count,
        channel_count=row_bytes,
    )

    def read_rows(start_row: int, stop_row: int) -> np.ndarray:
        # `decode_samples` takes a batch of packets, so the rows are passed as a single packet.
        return decode_samples(encoded_rows.read_rows(start_row, stop_row)[None], layout)[0]

    raw = RawRecording(row_count=row_count, channel_count=channel_count, read_rows=read_rows)
    if trailing_bytes:
        return raw.with_notes(f"ignored its last {trailing_bytes:,} byte(s), an incomplete row")
    return raw


def _read_packets(path: Path, layout: PacketLayout, options: FileOptions) -> RawRecording:
    """Decode all packets in a file, and assemble their samples in memory."""
    if not (layout.steps or layout.packet_steps):
        raise RecordingError("a file has no packet boundaries; set feed.layout.packet_steps")
    raw_recording.validate_in_memory_size(path.stat().st_size)

    rate_hz = None if layout.rate_hz else require_rate(options.rate_hz)
    decoder = LayoutDecoder(layout, rate_hz, options.channel_count, spacing_m=options.spacing_m)
    frames: list[Frame] = []
    rejection_reason = ""
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            for item in decoder(chunk):
                if isinstance(item, Frame):
                    frames.append(replace(item, samples=item.samples.copy()))
                else:
                    rejection_reason = item.reason
    if not frames:
        raise RecordingError(rejection_reason or "is shorter than one packet of feed.layout")

    source = frames[0].source
    if other_source := next((frame.source for frame in frames if frame.source != source), None):
        raise RecordingError(f"its packets change from {source} to {other_source}; split it there")

    fragments = [(frame.start_index, frame.first_channel, frame.samples) for frame in frames]
    raw = raw_recording.assemble_fragments(fragments, source.rate_hz)
    first_frame = min(frames, key=lambda frame: frame.start_index)
    raw = replace(
        raw, start_ns=first_frame.time_ns or None, spacing_m=source.spacing_m, marks=source.marks
    )
    if rejection_reason:
        return raw.with_notes(f"ignored part of the file: {rejection_reason}")
    return raw
