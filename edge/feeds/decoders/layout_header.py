"""Reads the header fields that a `PacketLayout` describes, for a whole burst at once.

`headers` is an array of bytes with shape (packet, header byte).
"""

from datetime import datetime, timedelta, timezone

import numpy as np

from edge.core.limits import MAX_CHANNELS, MAX_RATE_HZ, MIN_RATE_HZ
from edge.core.stream import Source
from edge.site.packet_layout import HeaderField, NumberField, PacketLayout

MIN_SPACING_M = 1e-3
MAX_SPACING_M = 1e4
# The highest valid value of `start_channel`, which counts channels before any decimation.
MAX_START_CHANNEL = 1 << 26


class HeaderReader:
    """Reads the fields of `layout`, and derives a packet's time and stream from them.

    Args:
        layout: The packet format.
        rate_hz: The configured sample rate, which is required if the header has none.
        spacing_m: The configured distance between the stream's adjacent channels, if any.
    """

    def __init__(
        self, layout: PacketLayout, rate_hz: float | None, spacing_m: float | None
    ) -> None:
        self._layout = layout
        self._rate_hz = rate_hz or 0.0
        self._spacing_m = spacing_m
        self._epoch_ns = 0
        if layout.epoch:
            epoch = layout.epoch.replace(tzinfo=layout.epoch.tzinfo or timezone.utc)
            elapsed = epoch - datetime.fromtimestamp(0, timezone.utc)
            self._epoch_ns = 1000 * (elapsed // timedelta(microseconds=1))

        # The name, field and inclusive limits of each value that describes the stream.
        limited_fields = (
            ("rate_hz", layout.rate_hz, MIN_RATE_HZ, MAX_RATE_HZ),
            ("spacing_m", layout.spacing_m, MIN_SPACING_M, MAX_SPACING_M),
            ("start_channel", layout.start_channel, 0, MAX_START_CHANNEL),
            ("channel_step", layout.channel_step, 1, MAX_CHANNELS),
        )
        self._stream_fields = [
            (name, field, min_value, max_value)
            for name, field, min_value, max_value in limited_fields
            if field
        ]

    def read_field(
        self, headers: np.ndarray, field: HeaderField | None, default: int = 0
    ) -> np.ndarray:
        """Return each header's `field` as int64, or `default` if the layout has no such field."""
        if field is None:
            return np.full(len(headers), default, np.int64)

        field_bytes = headers[:, field.offset :][:, : field.bytes]
        if self._layout.byte_order != "little":
            field_bytes = field_bytes[:, ::-1]
        padded_bytes = np.zeros((len(headers), 8), np.uint8)
        padded_bytes[:, : field.bytes] = field_bytes
        return padded_bytes.view("<i8")[:, 0]

    def read_time_ns(self, header: np.ndarray) -> int:
        """Return the Unix time in one packet's `header`, or 0 if it has none."""
        seconds = int(self.read_field(header[None], self._layout.time_s)[0])
        nanoseconds = int(self.read_field(header[None], self._layout.time_ns)[0])
        elapsed_ns = seconds * 10**9 + nanoseconds
        time_ns = self._epoch_ns + elapsed_ns
        return time_ns if elapsed_ns and abs(time_ns) < 2**63 else 0

    def read_stream_fields(self, headers: np.ndarray) -> list[np.ndarray]:
        """Return the bits of each field that must be equal in all the packets of a frame."""
        return [self.read_field(headers, field) for _, field, _, _ in self._stream_fields]

    def find_invalid_headers(self, headers: np.ndarray) -> tuple[np.ndarray, str]:
        """Return which headers contradict the layout's constants or limits, and one reason."""
        is_invalid = np.zeros(len(headers), bool)
        reasons = []
        for constant in self._layout.constants:
            values = self.read_field(headers, constant)
            is_mismatch = values != constant.value
            if is_mismatch.any():
                is_invalid |= is_mismatch
                reasons.append(
                    f"a packet's {constant.name} is {values[is_mismatch][0]}, but "
                    f"feed.layout.constants requires {constant.value}"
                )
        for name, field, min_value, max_value in self._stream_fields:
            values = self._read_numbers(headers, field)
            is_mismatch = ~((values >= min_value) & (values <= max_value))
            if is_mismatch.any():
                is_invalid |= is_mismatch
                reasons.append(
                    f"a packet's feed.layout.{name} field is {values[is_mismatch][0]:g}; expected "
                    f"{min_value:g} to {max_value:g}"
                )
        return is_invalid, reasons[0] if reasons else ""

    def read_source(self, header: np.ndarray, channel_count: int) -> Source:
        """Return the stream that one valid `header` describes."""
        # The rounding removes the representation error of float32, as in 4.80000019.
        values = {
            name: float(f"{self._read_numbers(header[None], field)[0]:.7g}")
            for name, field, _, _ in self._stream_fields
        }
        channel_step = values.get("channel_step", 1)
        spacing_m = values["spacing_m"] * channel_step if "spacing_m" in values else None
        source = Source(0, channel_count, values.get("rate_hz", self._rate_hz), spacing_m)

        spacing_m = spacing_m or self._spacing_m
        if not (spacing_m and values.get("start_channel")):
            return source
        origin_m = values["start_channel"] * spacing_m / channel_step
        marks = {
            channel: round(origin_m + channel * spacing_m, 6) for channel in (0, channel_count - 1)
        }
        return source._replace(marks=tuple(marks.items()))

    def _read_numbers(self, headers: np.ndarray, field: NumberField) -> np.ndarray:
        values = self.read_field(headers, field)
        with np.errstate(all="ignore"):
            if field.type == "float":
                values = values.astype(f"<u{field.bytes}").view(f"<f{field.bytes}")
            return values.astype(float) * field.scale
