"""Read Sintela's raw files (version 3), which consist of packets of equal size.

DASCore reads only the first packet's header, so it would hide packets that were dropped.
"""

from pathlib import Path

import numpy as np

from edge.core.errors import RecordingError
from edge.recordings.formats.binary import read_binary
from edge.recordings.raw_recording import Distances, RawRecording, Timestamps, map_file_rows
from edge.recordings.recording import FileOptions

# The sync word, the header's size and the version.
SIGNATURE = rb"\x44\x33\x22\x11\x60\0\0\0\x03\0\0\0"
SAMPLE_DTYPE = np.dtype("<f4")
HEADER_DTYPE = np.dtype(
    [
        ("signature", "V12"),
        ("sample_index", "<u8"),
        ("time_ns", "<i8"),
        ("channel_count", "<u4"),
        ("row_count", "<u4"),
        ("rate_hz", "<f4"),
        ("spacing_m", "<f4"),
        ("gauge_and_trigger", "V8"),
        ("start_channel", "<u4"),
        ("channel_step", "<u4"),
        ("gps_and_flags", "V16"),
        ("data_type", "u1"),
        ("trigger_offsets", "V19"),
    ]
)
CONSTANT_FIELDS = (
    "signature",
    "channel_count",
    "row_count",
    "rate_hz",
    "spacing_m",
    "start_channel",
    "channel_step",
    "data_type",
)
DESCRIPTIONS_BY_DATA_TYPE = {
    0: "phase",
    1: "phase difference",
    2: "phase rate",
    3: "strain",
    4: "strain rate",
}


def read_sintela(path: Path, options: FileOptions) -> RawRecording:
    """Memory-map the complete packets of a file, and read the timestamp of each."""
    try:
        headers, trailing_bytes = _read_headers(path)
    except RecordingError:
        # A site's layout can also decode packets that vary in size, and skip damaged ones.
        if options.layout:
            return read_binary(path, options)
        raise
    header = headers[0]
    channel_count = int(header["channel_count"])
    packet_rows = int(header["row_count"])
    packets = map_file_rows(
        path,
        offset_bytes=0,
        dtype=np.dtype(np.uint8),
        row_count=len(headers),
        channel_count=_compute_packet_bytes(header),
    )

    def read_rows(start_row: int, stop_row: int) -> np.ndarray:
        stop_packet = -(-stop_row // packet_rows)  # Ceiling division.
        packet_bytes = packets.read_rows(start_row // packet_rows, stop_packet)
        values = packet_bytes[:, HEADER_DTYPE.itemsize :].view(SAMPLE_DTYPE)
        return values.reshape(-1, channel_count)[start_row % packet_rows :][: stop_row - start_row]

    channels = int(header["start_channel"]) + int(header["channel_step"]) * np.arange(channel_count)
    has_time = header["time_ns"] > 0
    rate_hz = float(f"{header['rate_hz']:.7g}")
    if has_time:
        timestamps = Timestamps(headers["time_ns"], unit_s=1e-9, epoch_ns=0)
    else:
        timestamps = Timestamps(headers["sample_index"])
    raw = RawRecording(
        row_count=len(headers) * packet_rows,
        channel_count=channel_count,
        read_rows=read_rows,
        batch_samples=4 * packet_rows * channel_count,
        format="Sintela 3",
        rate_hz=rate_hz,
        timestamps=timestamps._replace(rows_per_timestamp=packet_rows),
        distances=Distances(channels * float(f"{header['spacing_m']:.7g}")),
        description=DESCRIPTIONS_BY_DATA_TYPE.get(int(header["data_type"]), ""),
        is_fibre=True,
    )
    if trailing_bytes:
        return raw.with_notes(f"ignored its last {trailing_bytes:,} byte(s), a partial packet")
    return raw


def _compute_packet_bytes(header: np.void) -> int:
    value_count = int(header["channel_count"]) * int(header["row_count"])
    return HEADER_DTYPE.itemsize + value_count * SAMPLE_DTYPE.itemsize


def _read_headers(path: Path) -> tuple[np.ndarray, int]:
    """Return the header of each complete packet, and the number of bytes after the last one."""
    header_bytes = HEADER_DTYPE.itemsize
    with path.open("rb", buffering=0) as file:
        first_header = np.frombuffer(file.read(header_bytes), HEADER_DTYPE)[0]
        packet_bytes = _compute_packet_bytes(first_header)
        packet_count, trailing_bytes = divmod(path.stat().st_size, packet_bytes)
        if not packet_count or packet_bytes == header_bytes:
            raise RecordingError("contains no complete packet of samples")

        content = bytearray()
        for packet_index in range(packet_count):
            file.seek(packet_index * packet_bytes)
            content += file.read(header_bytes)

    headers = np.frombuffer(content, HEADER_DTYPE)
    for name in CONSTANT_FIELDS:
        is_changed = headers[name] != first_header[name]
        if is_changed.any():
            raise RecordingError(
                f"the {name} of packet {is_changed.argmax() + 1:,} differs from that of the first; "
                "to skip damaged packets, give --site with a [feed.layout] table"
            )
    return headers, trailing_bytes
