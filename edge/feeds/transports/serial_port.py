"""The serial transport, which reads a port in chunks and reports its disconnection."""

import os
import termios
from typing import Any

import serial

from edge.core.errors import FeedError
from edge.feeds.frames import Decoder, DecodeResult
from edge.feeds.transports.interface import TransportClosedError
from edge.site.feed_url import FeedUrl

READ_BYTES = 1 << 16
# A tty buffers 4,096 bytes, so a read of at least this size suggests that more data is queued.
BACKLOG_THRESHOLD_BYTES = 2048
# 8N1 framing adds a start bit and a stop bit to each byte.
BITS_PER_BYTE = 10


def open_port(url: FeedUrl) -> serial.Serial:
    """Open the serial port of `url` for exclusive use, with non-blocking reads.

    Raises:
        FeedError: If the port cannot be opened, locked or configured.
    """
    try:
        return serial.Serial(url.address, url.options.baud, timeout=0, exclusive=True)
    except (OSError, ValueError, termios.error) as error:
        error_number = getattr(error, "errno", None)
        reason = os.strerror(error_number) if error_number else str(error)
        if isinstance(error.__context__, BlockingIOError):
            reason = "another program is using it"
        raise FeedError(f"cannot open {url.address}: {reason}") from error


class SerialTransport:
    """A `Transport` that opens the serial port of `url`, and passes its bytes to `decoder`."""

    kernel_drop_count = 0

    def __init__(self, url: FeedUrl, decoder: Decoder) -> None:
        self._feed_url = url
        self._port = open_port(url)
        self._decoder = decoder
        decoder.reset_buffer()
        self.url = url.text
        self.max_read_interval_s = BACKLOG_THRESHOLD_BYTES * BITS_PER_BYTE / url.options.baud
        self.has_pending_data = False
        self.example_packet = b""
        self.packet_sizes: list[int] = []

    def get_selectables(self) -> list[Any]:
        """Return the port."""
        return [self._port]

    def read(self, now_s: float) -> list[DecodeResult]:
        """Decode the available bytes, or raise TransportClosedError if the port has failed."""
        try:
            chunk = self._port.read(READ_BYTES)
        except OSError as error:
            raise TransportClosedError(
                f"{self._feed_url.address} was disconnected or has failed; reopening it"
            ) from error

        self.has_pending_data = len(chunk) >= BACKLOG_THRESHOLD_BYTES
        self.example_packet = chunk
        self.packet_sizes = [len(chunk)] if chunk else []
        return list(self._decoder(chunk))

    def close(self) -> None:
        """Close the port."""
        self._port.close()
