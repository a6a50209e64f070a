"""Reads a feed briefly, and reports what arrives and how it decodes.

`edge-daemon sniff` prints the report, so that an installer can diagnose a feed without a model.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from edge.core.stream import Gap, SampleBlock, Source, StreamStart
from edge.feeds.reader import FeedReader, open_transport
from edge.site.feed_url import FeedUrl

BATCH_INTERVAL_S = 0.01
# Levels are measured on the start of the stream. The first limit counts time steps times channels.
MAX_RETAINED_SAMPLES = 1 << 22
MAX_RETAINED_BLOCKS = 4096
HEX_DUMP_BYTES = 128
HEX_DUMP_ROW_BYTES = 16
MAX_REPORTED_PACKET_SIZES = 6
# A difference between consecutive samples is a phase wrap if it exceeds this fraction of the range.
WRAP_RANGE_FRACTION = 0.75


def inspect_feed(
    url: FeedUrl, duration_s: float, should_stop: Callable[[], bool]
) -> dict[str, Any]:
    """Read the feed at `url` for `duration_s`, or until `should_stop()` is true.

    Returns:
        The `sniff` record, which holds the packet sizes, the feed's counts, the declared and
        measured rates, the gaps, the faults and the first bytes. It also holds the sample type and
        the signal levels if any finite sample was decoded.

    Raises:
        DasedgeError: If the feed cannot be opened.
    """
    packet_counts_by_size: Counter[int] = Counter()
    first_bytes = b""
    fault_messages: dict[str, str] = {}
    source: Source | None = None
    gap_sample_counts: list[int] = []
    retained_blocks: list[np.ndarray] = []
    # Each entry is a monotonic time in seconds, and the total number of time steps at that time.
    arrivals: list[tuple[float, int]] = []

    with closing(open_transport(url)) as transport:
        reader = FeedReader(transport, url, validate_source=lambda _: None)
        counts = reader.health.counts
        start_s = time.monotonic()
        is_final = False
        while not is_final:
            is_final = should_stop() or time.monotonic() - start_s >= duration_s
            reader.wait(BATCH_INTERVAL_S)
            items = reader.read(is_final)

            packet_counts_by_size.update(transport.packet_sizes)
            if not first_bytes:
                first_bytes = transport.example_packet[:HEX_DUMP_BYTES]
            for fault in reader.health.poll_fault_changes(is_final):
                if fault.state != "clear":
                    fault_messages[fault.kind] = fault.message

            for item in items:
                if isinstance(item, StreamStart):
                    source = item.source
                    retained_blocks = []
                elif isinstance(item, Gap):
                    gap_sample_counts.append(item.sample_count)
                elif _can_retain_block(retained_blocks):
                    retained_blocks.append(item.samples)

            # The final read flushes buffered frames, which would bias the measured rate.
            if not is_final and any(isinstance(item, SampleBlock) for item in items):
                sample_count = counts.samples + (counts.samples_lost or 0)
                arrivals.append((reader.health.now_s, sample_count))

    byte_count = sum(size * packet_count for size, packet_count in packet_counts_by_size.items())
    bytes_per_s = round(byte_count / (time.monotonic() - start_s))
    # On a byte stream, the size of a read is unrelated to the size of a packet.
    has_packet_boundaries = url.scheme in ("udp", "optodas")
    common_sizes = packet_counts_by_size.most_common(MAX_REPORTED_PACKET_SIZES)
    levels = _measure_levels(np.concatenate(retained_blocks)) if retained_blocks else {}
    return {
        "type": "sniff",
        "feed": transport.url,
        "bytes_per_s": bytes_per_s,
        "sizes": dict(common_sizes) if has_packet_boundaries else {},
        **vars(counts),
        "rate_hz": None if source is None else source.rate_hz,
        "measured_rate_hz": _measure_rate_hz(arrivals),
        "spacing_m": None if source is None else source.spacing_m,
        "gaps": len(gap_sample_counts),
        "longest_gap_steps": max(gap_sample_counts, default=0),
        **levels,
        "faults": fault_messages,
        "first_bytes": first_bytes.hex(),
    }


def _can_retain_block(retained_blocks: list[np.ndarray]) -> bool:
    return (
        len(retained_blocks) < MAX_RETAINED_BLOCKS
        and sum(map(np.size, retained_blocks)) < MAX_RETAINED_SAMPLES
    )


def _measure_rate_hz(arrivals: list[tuple[float, int]]) -> float | None:
    """Return the rate between the first and last `arrivals`, or None if no time separates them."""
    if not arrivals:
        return None
    elapsed_s, sample_count = np.subtract(arrivals[-1], arrivals[0])
    return round(sample_count / elapsed_s, 1) if elapsed_s else None


def _measure_levels(samples: np.ndarray) -> dict[str, Any]:
    """Return statistics of the finite `samples`, of shape (time, channel), or {} if none are."""
    values = np.ma.masked_invalid(samples.astype(np.float64))
    if not values.count():
        return {}

    with np.errstate(all="ignore"):
        channel_rms = values.std(axis=0)
        value_range = np.ptp(values)
        differences = np.abs(np.diff(values.filled(values.mean()), axis=0))
        # Noise that fills the range also has large differences, but its median one is not small.
        if len(differences) and np.median(differences) < value_range / 8:
            wrap_count = int((differences > WRAP_RANGE_FRACTION * value_range).sum())
        else:
            wrap_count = 0

    return {
        "sample_type": samples.dtype.name,
        "lowest": float(values.min()),
        "highest": float(values.max()),
        "median_rms": float(np.ma.median(channel_rms)),
        "loudest_channel": int(channel_rms.argmax()),
        "constant_channels": int((channel_rms == 0).sum()),
        "phase_wraps": wrap_count,
    }


def format_hex_dump(content: bytes) -> str:
    """Format `content` as lines of a decimal offset, 16 hexadecimal bytes and their ASCII text."""
    lines = []
    for offset in range(0, len(content), HEX_DUMP_ROW_BYTES):
        row = content[offset : offset + HEX_DUMP_ROW_BYTES]
        text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        lines.append(f"{offset:4d}  {row.hex(' '):<48} {text}")
    return "\n".join(lines)
