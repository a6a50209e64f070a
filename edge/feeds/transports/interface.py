"""The interface that makes the readers of a feed independent of its protocol."""

from typing import Any, Protocol

from edge.core.errors import FeedError
from edge.feeds.frames import DecodeResult


class TransportClosedError(FeedError):
    """A transport has lost its device, and must be replaced by a new one."""


class Transport(Protocol):
    """A non-blocking source of decoded packets."""

    @property
    def url(self) -> str:
        """The URL of the feed. Once the feed is open, port 0 is replaced by the assigned port."""

    @property
    def has_pending_data(self) -> bool:
        """Whether the last read may have left data unread, so the next must follow immediately."""

    @property
    def max_read_interval_s(self) -> float:
        """The longest interval between reads that leaves a safe margin in the receive buffer."""

    @property
    def kernel_drop_count(self) -> int:
        """The total number of datagrams that the kernel dropped because its buffer was full."""

    @property
    def packet_sizes(self) -> list[int]:
        """The sizes in bytes of the last read's packets. A read of a byte stream is one packet."""

    @property
    def example_packet(self) -> bytes:
        """The first packet of the last read, or empty bytes if there was none."""

    def get_selectables(self) -> list[Any]:
        """Return the objects that `select.select` reports as readable when data arrives."""

    def read(self, now_s: float) -> list[DecodeResult]:
        """Read and decode one burst without blocking. `now_s` is the monotonic time.

        Raises:
            FeedError: While the feed is unavailable. A later read tries to reconnect, unless the
                error is a `TransportClosedError`.
        """

    def close(self) -> None:
        """Close the transport's sockets or port."""
