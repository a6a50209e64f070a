"""The TCP transport, which either connects to the sender or listens for its connection.

In both modes it re-establishes a lost connection, so that a restart of the sender needs no action.
"""

import errno
import mmap
import os
import select
import socket
from contextlib import suppress
from typing import Any

from edge.core.errors import FeedError
from edge.feeds.frames import Decoder, DecodeResult
from edge.feeds.transports.addresses import bind_socket, create_socket, resolve_allowed_senders
from edge.feeds.transports.read_interval import adjust_read_interval_s
from edge.feeds.transports.resolver import Resolver
from edge.site.feed_url import FeedUrl

MAX_BURST_BYTES = 6 << 20
# A full receive buffer only delays a TCP sender, so shorter intervals would waste CPU time.
MIN_TCP_READ_INTERVAL_S = 0.01
RETRY_INTERVAL_S = 0.5
# An idle connection is closed after this long, because a sender that loses power cannot close it.
IDLE_TIMEOUT_S = 10.0


def _enlarge_receive_buffer(connection: socket.socket) -> None:
    """Let `connection` buffer a whole burst, so that it can be read at long intervals.

    Linux enlarges the buffer to hold the low-water mark, up to net.ipv4.tcp_rmem, and does not
    shrink it afterwards. SO_RCVBUF would instead be limited to the much lower net.core.rmem_max.
    """
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, MAX_BURST_BYTES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)


class TcpTransport:
    """A `Transport` that passes the bytes of one TCP connection at a time to `decoder`.

    It listens if `url` has the `listen` option. Otherwise, it connects on the first read.
    """

    kernel_drop_count = 0

    def __init__(self, url: FeedUrl, decoder: Decoder, resolver: Resolver) -> None:
        self._feed_url = url
        self._decoder = decoder
        self._resolver = resolver
        self._allowed_senders = resolve_allowed_senders(url, resolver)
        # Only the pages that are written become resident.
        self._burst = memoryview(mmap.mmap(-1, MAX_BURST_BYTES, flags=mmap.MAP_PRIVATE))
        self._connection: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._is_connecting = False
        self._last_activity_s = 0.0
        self._retry_at_s = 0.0
        self._error_message = ""
        self.url = url.text
        self.max_read_interval_s = MIN_TCP_READ_INTERVAL_S
        self.has_pending_data = False
        self.packet_sizes: list[int] = []

        if url.options.listen:
            self._listener, address = create_socket(url, socket.SOCK_STREAM, resolver)
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.url = bind_socket(url, self._listener, address)
        else:
            # A host name that does not resolve is a failure to open, as in the other transports.
            resolver.resolve_host(url.address, url.port)

    @property
    def example_packet(self) -> bytes:
        """The bytes of the last read."""
        return self._burst[: sum(self.packet_sizes)].tobytes()

    def get_selectables(self) -> list[Any]:
        """Return the connection if there is one, and otherwise any listening socket."""
        active_socket = self._connection or self._listener
        return [] if active_socket is None else [active_socket]

    def read(self, now_s: float) -> list[DecodeResult]:
        """Decode the available bytes, after reconnecting if necessary.

        Raises:
            FeedError: While the sender is unreachable, unless this transport is listening.
        """
        self.has_pending_data = False
        byte_count = 0
        try:
            if self._connection is None:
                self._open_connection(now_s)
            if self._connection is not None and self._poll_connection(self._connection):
                with suppress(BlockingIOError):
                    while byte_count < MAX_BURST_BYTES:
                        read_count = self._connection.recv_into(self._burst[byte_count:])
                        if not read_count:
                            raise ConnectionResetError(0, "the sender closed the connection")
                        byte_count += read_count
                        self._last_activity_s = now_s
                # The kernel can change the buffer's size at any time.
                buffer_bytes = self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
                self.max_read_interval_s = max(
                    MIN_TCP_READ_INTERVAL_S,
                    adjust_read_interval_s(self.max_read_interval_s, byte_count, buffer_bytes),
                )
            if self._connection is not None and now_s - self._last_activity_s > IDLE_TIMEOUT_S:
                raise TimeoutError(0, f"no data was received for {IDLE_TIMEOUT_S:g} s")
        except OSError as error:
            self._close_connection()
            self._error_message = f"{self.url}: {error.strerror}; reconnecting"
        except FeedError as error:
            self._error_message = str(error)

        # Bytes that arrived before an error are decoded now, and the next read reports the error.
        if self._error_message and not byte_count and not self._listener:
            raise FeedError(self._error_message)

        self.has_pending_data = byte_count >= MAX_BURST_BYTES
        self.packet_sizes = [byte_count] if byte_count else []
        return list(self._decoder(self._burst[:byte_count]))

    def close(self) -> None:
        """Close the connection and the listening socket."""
        self._close_connection()
        if self._listener:
            self._listener.close()

    def _open_connection(self, now_s: float) -> None:
        """Accept a pending connection, or start to connect if a retry is due. Do not block."""
        if self._listener:
            with suppress(BlockingIOError):
                self._connection, sender_address = self._listener.accept()
                self._connection.setblocking(False)
                _enlarge_receive_buffer(self._connection)
                sender_host = sender_address[0].removeprefix("::ffff:")
                if self._allowed_senders and sender_host not in self._allowed_senders:
                    self._close_connection()
        elif now_s >= self._retry_at_s:
            self._retry_at_s = now_s + RETRY_INTERVAL_S
            self._is_connecting = True
            self._connection, address = create_socket(
                self._feed_url, socket.SOCK_STREAM, self._resolver
            )
            error_number = self._connection.connect_ex(address)
            if error_number not in (0, errno.EINPROGRESS):
                raise OSError(error_number, os.strerror(error_number))

        self._last_activity_s = now_s
        self._decoder.reset_buffer()

    def _poll_connection(self, connection: socket.socket) -> bool:
        """Return whether `connection` is established, or raise OSError if the attempt failed."""
        if not self._is_connecting:
            return True

        # A socket becomes writable when its connection attempt has either succeeded or failed.
        _, writable_sockets, _ = select.select([], [connection], [], 0)
        if not writable_sockets:
            return False

        error_number = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))
        _enlarge_receive_buffer(connection)
        self._is_connecting = False
        self._error_message = ""
        return True

    def _close_connection(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None
