"""Decodes the ZeroMQ messages of an ASN OptoDAS interrogator.

The publisher sends a JSON header to each new subscriber, and then timestamped blocks of samples.
The blocks have no counter, so sample indices and gaps are derived from their timestamps.
"""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
import numpy as np

from edge.core.errors import StreamError
from edge.core.limits import is_mismatch, validate_stream_limits
from edge.core.stream import DistanceMarks, Source
from edge.feeds.frames import DecodeResult, Frame, RejectedPackets

TIMESTAMP_BYTES = 8
MAX_HEADER_BYTES = 1 << 20
# A message continues the previous one if its timestamp is off by less than this many time steps.
TIMESTAMP_TOLERANCE_SAMPLES = 0.9
SAMPLE_DTYPES = {"short": "<i2", "int": "<i4", "long": "<i8", "float": "<f4", "double": "<f8"}
SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}

_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
_Interval = Annotated[float, msgspec.Meta(ge=1e-12, le=1e12)]


class _Region(msgspec.Struct, frozen=True, rename="camel"):
    """A region of interest: every `roi_dec`-th channel from `roi_start` to `roi_end` inclusive."""

    roi_start: int
    roi_end: int
    roi_dec: _Count = 1


class _Header(msgspec.Struct, frozen=True, rename="camel"):
    """The JSON header, with the vendor's field names. A "package" is one time step."""

    n_channels: _Count
    n_packages_per_message: _Count
    bytes_per_package: _Count
    data_type: Literal["short", "int", "long", "float", "double"]
    dt: _Interval
    dt_unit: Literal["ns", "us", "ms", "s"]
    dx: _Interval
    roi_table: tuple[_Region, ...] = ()
    version: int = 1


def is_header(message: bytes) -> bool:
    """Return whether `message` appears to be a JSON header rather than a block of samples."""
    return message.startswith(b"{") and message.find(b'"nChannels"', 0, MAX_HEADER_BYTES) > 0


class OptoDasDecoder:
    """Decodes one OptoDAS message at a time. It does no I/O, and reports errors as results.

    Args:
        configured_spacing_m: The site's channel spacing, if set. If it equals the `dx` of a header
            of version 1, then `dx` is assumed to include the decimation factor already.
    """

    def __init__(self, configured_spacing_m: float | None = None) -> None:
        self._configured_spacing_m = configured_spacing_m
        self._header: _Header | None = None
        self._source = Source(0, 0, 0)
        self._last_time_ns: int | None = None
        self._last_start_index = 0

    @property
    def has_header(self) -> bool:
        """Whether the most recent header was valid, so that samples can be decoded."""
        return self._header is not None

    def __call__(self, message: bytes) -> Iterator[DecodeResult]:
        """Decode one complete `message`. The samples of a frame are a view of its bytes."""
        if is_header(message):
            yield from self._apply_header(message)
            return

        header = self._header
        if header is None:
            yield RejectedPackets("samples arrived before a valid OptoDAS header")
            return

        sample_count = header.n_packages_per_message
        expected_bytes = TIMESTAMP_BYTES + header.bytes_per_package * sample_count
        if len(message) != expected_bytes:
            yield RejectedPackets(
                f"a message has {len(message)} bytes, but the OptoDAS header implies "
                f"{expected_bytes}"
            )
            return

        time_ns = int.from_bytes(message[:TIMESTAMP_BYTES], "little", signed=True)
        start_index = self._assign_start_index(time_ns, sample_count)
        samples = np.frombuffer(message, SAMPLE_DTYPES[header.data_type], offset=TIMESTAMP_BYTES)
        yield Frame(
            source=self._source,
            start_index=start_index,
            first_channel=0,
            samples=samples.reshape(sample_count, -1),
            time_ns=time_ns,
            samples_per_packet=sample_count,
        )

    def _assign_start_index(self, time_ns: int, sample_count: int) -> int:
        """Return the sample index of the next message, which has `sample_count` time steps."""
        # Measure from the previous message, so that clock drift cannot accumulate into a false gap.
        elapsed_ns = 0 if self._last_time_ns is None else time_ns - self._last_time_ns
        elapsed_samples = elapsed_ns * self._source.rate_hz / 1e9
        if abs(elapsed_samples - sample_count) < TIMESTAMP_TOLERANCE_SAMPLES:
            self._last_start_index += sample_count
        else:
            self._last_start_index += round(elapsed_samples)
        self._last_time_ns = time_ns
        return self._last_start_index

    def _apply_header(self, message: bytes) -> Iterator[RejectedPackets]:
        """Replace the current header with `message`, and yield any faults that this causes."""
        previous_header = self._header
        try:
            header = msgspec.json.decode(message, type=_Header)
            source = self._build_source(header)
        except (msgspec.DecodeError, RecursionError, StreamError, UnicodeError) as error:
            self._header = None
            yield RejectedPackets(
                f"the OptoDAS header is invalid: {error}", fault_kind="feed_mismatch"
            )
            return

        # A change of the header starts a new stream.
        changed_keys = _find_changed_keys(previous_header or header, header)
        stream_id = self._source.stream_id + 1 if changed_keys else self._source.stream_id
        self._header = header
        self._source = source._replace(stream_id=stream_id)

        if len(header.roi_table) > 1 and not source.marks:
            yield RejectedPackets(
                "the channel counts in the OptoDAS header's roiTable do not match nChannels "
                f"({header.n_channels}), so distances are measured from 0 m at the first channel",
                packet_count=0,
                fault_kind="feed_mismatch",
            )
        if changed_keys:
            yield RejectedPackets(
                f"these fields of the OptoDAS header changed: {', '.join(changed_keys)}",
                packet_count=0,
                fault_kind="stream_changed",
            )

    def _build_source(self, header: _Header) -> Source:
        """Return the stream that `header` describes, with id 0, or raise StreamError."""
        # Round to nine significant digits, to remove the rounding error of the divisions.
        rate_hz = float(f"{1 / header.dt / SECONDS_PER_UNIT[header.dt_unit]:.9g}")
        validate_stream_limits(rate_hz, header.n_channels)

        expected_bytes = header.n_channels * np.dtype(SAMPLE_DTYPES[header.data_type]).itemsize
        if header.bytes_per_package != expected_bytes:
            raise StreamError(
                f"bytesPerPackage is {header.bytes_per_package}; expected {expected_bytes} for "
                f"nChannels {header.n_channels} and dataType {header.data_type}"
            )

        decimations = {region.roi_dec for region in header.roi_table} or {1}
        if len(decimations) > 1:
            raise StreamError(
                f"roiDec ranges from {min(decimations)} to {max(decimations)}; expected the same "
                "value in every region"
            )
        decimation = decimations.pop()

        # From version 2, `dx` is the spacing after decimation.
        configured_m = self._configured_spacing_m
        is_dx_configured = configured_m is not None and not is_mismatch(configured_m, header.dx)
        is_dx_decimated = header.version >= 2 or is_dx_configured
        spacing_m = header.dx if is_dx_decimated else header.dx * decimation

        return Source(
            stream_id=0,
            channel_count=header.n_channels,
            rate_hz=rate_hz,
            spacing_m=spacing_m,
            marks=_compute_distance_marks(header, spacing_m / decimation),
        )


def _find_changed_keys(old_header: _Header, new_header: _Header) -> list[str]:
    """Return the JSON keys whose values differ, except the number of time steps in a message."""
    changed_keys = []
    for field in msgspec.structs.fields(new_header):
        if field.name == "n_packages_per_message":
            continue
        if getattr(old_header, field.name) != getattr(new_header, field.name):
            changed_keys.append(field.encode_name)
    return changed_keys


def _compute_distance_marks(header: _Header, undecimated_spacing_m: float) -> DistanceMarks:
    """Return the channel and the distance in metres of both ends of each region in `header`.

    The result is empty if there are no regions, if the only region starts at 0 m, or if the
    regions' channel counts do not match the header's.
    """
    regions = header.roi_table
    if len(regions) > 1:
        channel_counts = [
            (region.roi_end - region.roi_start) // region.roi_dec + 1 for region in regions
        ]
    elif regions and regions[0].roi_start:
        channel_counts = [header.n_channels]
    else:
        return ()
    if sum(channel_counts) != header.n_channels or min(channel_counts) < 1:
        return ()

    distances_m_by_channel = {}
    first_channel = 0
    for region, channel_count in zip(regions, channel_counts, strict=True):
        for channel_offset in (0, channel_count - 1):
            undecimated_channel = region.roi_start + channel_offset * region.roi_dec
            distance_m = round(undecimated_channel * undecimated_spacing_m, 6)
            distances_m_by_channel[first_channel + channel_offset] = distance_m
        first_channel += channel_count
    return tuple(distances_m_by_channel.items())
