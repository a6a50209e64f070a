"""Retries the opening of a transport until its device, address and host names are available.

A board may start before its serial adapter is connected or its network is configured. The daemon
must run in that state, because only a running daemon can report the fault to its outputs.
"""

from collections.abc import Callable
from typing import Any

from edge.core.errors import FeedError
from edge.feeds.frames import DecodeResult
from edge.feeds.transports.interface import Transport, TransportClosedError

REOPEN_INTERVAL_S = 0.2


class ReopeningTransport:
    """A `Transport` that delegates to another, and opens that one whenever it is not open.

    Args:
        url_text: The URL to report while the feed is not open.
        create_transport: A function that opens the feed, or raises FeedError if it is unavailable.
        must_open: Whether the constructor raises the FeedError of the first attempt. Otherwise,
            `read` raises it.
    """

    def __init__(
        self, url_text: str, create_transport: Callable[[], Transport], must_open: bool
    ) -> None:
        self._create_transport = create_transport
        self._transport: Transport | None = None
        self._reopen_at_s = 0.0
        self._error_message = ""
        self.url = url_text
        self._try_to_open()
        if must_open and self._transport is None:
            raise FeedError(self._error_message)

    @property
    def has_pending_data(self) -> bool:
        """See `Transport`."""
        return self._transport.has_pending_data if self._transport else False

    @property
    def max_read_interval_s(self) -> float:
        """See `Transport`."""
        return self._transport.max_read_interval_s if self._transport else 0.0

    @property
    def kernel_drop_count(self) -> int:
        """See `Transport`."""
        return self._transport.kernel_drop_count if self._transport else 0

    @property
    def packet_sizes(self) -> list[int]:
        """See `Transport`."""
        return self._transport.packet_sizes if self._transport else []

    @property
    def example_packet(self) -> bytes:
        """See `Transport`."""
        return self._transport.example_packet if self._transport else b""

    def get_selectables(self) -> list[Any]:
        """Return the open transport's selectables, or nothing while the feed is not open."""
        return self._transport.get_selectables() if self._transport else []

    def read(self, now_s: float) -> list[DecodeResult]:
        """Read one burst, after opening the feed if it is not open and an attempt is due.

        Raises:
            FeedError: While the feed is unavailable. The message is that of the latest failure.
        """
        if self._transport is None and now_s >= self._reopen_at_s:
            self._reopen_at_s = now_s + REOPEN_INTERVAL_S
            self._try_to_open()
        if self._transport is None:
            raise FeedError(self._error_message)

        try:
            return self._transport.read(now_s)
        except TransportClosedError as error:
            # Close the device immediately, or it would be given another path when it reconnects.
            self.close()
            self._error_message = str(error)
            raise

    def close(self) -> None:
        """Close the transport if it is open."""
        if self._transport:
            self._transport.close()
            self._transport = None

    def _try_to_open(self) -> None:
        try:
            self._transport = self._create_transport()
        except FeedError as error:
            self._error_message = str(error)
        else:
            self.url = self._transport.url
