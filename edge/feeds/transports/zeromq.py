"""The ZeroMQ transport, which subscribes to the publisher of an ASN OptoDAS interrogator.

It imports pyzmq only when it is opened, because that library is in the optional `optodas` extra.
"""

import sys
from contextlib import suppress
from typing import Any

from edge.core.errors import FeedError, require_extra
from edge.feeds.decoders.optodas import OptoDasDecoder, is_header
from edge.feeds.frames import DecodeResult
from edge.feeds.transports.resolver import Resolver
from edge.site.feed_url import FeedUrl

MAX_MESSAGE_BYTES = 256 << 20
MAX_QUEUED_MESSAGES = 256
MAX_BURST_BYTES = 8 << 20
# Each message counts for this many extra bytes in a burst, which bounds the number of messages.
MESSAGE_OVERHEAD_BYTES = 1024
HEARTBEAT_INTERVAL_MS = 5000
# The feed is reported as unavailable once it has had no connection for this long.
CONNECT_TIMEOUT_S = 1.0
# While a missed header is being fetched, messages are buffered up to these limits.
HEADER_TIMEOUT_S = 2.0
MAX_PENDING_BYTES = 64 << 20


class OptoDasTransport:
    """A `Transport` for the `optodas://` feed at `url`.

    It connects on the first read, because a ZeroMQ context cannot be used across a fork. After
    that, ZeroMQ reconnects automatically.
    """

    max_read_interval_s = 0.03

    def __init__(self, url: FeedUrl, resolver: Resolver) -> None:
        with require_extra("optodas", "An optodas:// feed"):
            import zmq
        # ZeroMQ resolves the host on each attempt to connect, but does not report a failure.
        resolver.resolve_host(url.address, url.port)
        self._zmq = zmq
        self._feed_url = url
        self._decoder = OptoDasDecoder(url.settings.spacing_m)
        self._socket: Any = None
        self._monitor_socket: Any = None
        self._is_connected = False
        self._last_connected_s = 0.0
        # These three are in use only while a missed header is being fetched.
        self._header_socket: Any = None
        self._header_requested_at_s = 0.0
        self._pending_messages: list[bytes] = []
        self.url = url.text
        self.has_pending_data = False
        self.example_packet = b""
        self.packet_sizes: list[int] = []
        self.kernel_drop_count = 0

    def get_selectables(self) -> list[Any]:
        """Return the socket's file descriptor, or nothing before the first read."""
        return [self._socket.getsockopt(self._zmq.FD)] if self._socket else []

    def read(self, now_s: float) -> list[DecodeResult]:
        """Decode one burst of messages, or buffer it if the stream's header is being fetched.

        Raises:
            FeedError: While there is no connection to the publisher.
        """
        if self._socket is None:
            self._socket = self._connect_subscriber(should_monitor=True)
            self._last_connected_s = now_s
        self._update_connection_state(now_s)
        messages, self.has_pending_data = self._receive_burst(self._socket)
        self.packet_sizes = list(map(len, messages))
        self.example_packet = messages[0] if messages else b""

        messages = self._pending_messages + messages
        self._pending_messages = []
        if not messages and now_s - self._last_connected_s > CONNECT_TIMEOUT_S:
            raise FeedError(f"{self.url}: there is no connection to the publisher; reconnecting")
        if messages and not self._decoder.has_header and not is_header(messages[0]):
            messages = self._recover_header(messages, now_s)
        return [result for message in messages for result in self._decoder(message)]

    def close(self) -> None:
        """Close the sockets, and discard their queued messages."""
        for socket in (self._socket, self._header_socket, self._monitor_socket):
            if socket is not None:
                socket.close(linger=0)

    def _update_connection_state(self, now_s: float) -> None:
        """Apply the connection events that ZeroMQ has queued on the monitor socket."""
        with suppress(self._zmq.Again):
            while True:
                # The first frame of an event starts with its 16-bit number.
                event_frame, _ = self._monitor_socket.recv_multipart(self._zmq.NOBLOCK)
                event = int.from_bytes(event_frame[:2], sys.byteorder)
                self._is_connected = event == self._zmq.EVENT_HANDSHAKE_SUCCEEDED
        if self._is_connected:
            self._last_connected_s = now_s

    def _recover_header(self, messages: list[bytes], now_s: float) -> list[bytes]:
        """Fetch the header that `messages` lack, and return the messages to decode now.

        The publisher sends the header to each new subscriber, so a second socket can fetch it.
        The result is empty, and `messages` are buffered, until that socket receives a message or
        `HEADER_TIMEOUT_S` or `MAX_PENDING_BYTES` is reached.
        """
        if self._header_socket is None:
            self._header_socket = self._connect_subscriber()
            self._header_requested_at_s = now_s

        replies, _ = self._receive_burst(self._header_socket)
        can_wait = (
            now_s - self._header_requested_at_s < HEADER_TIMEOUT_S
            and sum(map(len, messages)) < MAX_PENDING_BYTES
        )
        if can_wait and not replies:
            self._pending_messages = messages
            return []

        self._header_socket.close(linger=0)
        self._header_socket = None
        if replies and is_header(replies[0]):
            return [replies[0], *messages]
        return messages

    def _receive_burst(self, socket: Any) -> tuple[list[bytes], bool]:
        """Return the messages queued on `socket`, and whether they reached `MAX_BURST_BYTES`."""
        messages = []
        byte_count = 0
        with suppress(self._zmq.Again):
            while byte_count < MAX_BURST_BYTES:
                messages.append(socket.recv(self._zmq.NOBLOCK))
                byte_count += len(messages[-1]) + MESSAGE_OVERHEAD_BYTES
        return messages, byte_count >= MAX_BURST_BYTES

    def _connect_subscriber(self, should_monitor: bool = False) -> Any:
        """Return a new socket that subscribes to all of the publisher's messages.

        If `should_monitor` is set, the monitor socket receives its connection events.
        """
        zmq = self._zmq
        host = self._feed_url.address
        is_ipv6 = ":" in host
        socket = zmq.Context.instance().socket(zmq.SUB)
        options = {
            zmq.SUBSCRIBE: b"",
            zmq.MAXMSGSIZE: MAX_MESSAGE_BYTES,
            zmq.RCVHWM: MAX_QUEUED_MESSAGES,
            zmq.IPV6: is_ipv6,
            zmq.HEARTBEAT_IVL: HEARTBEAT_INTERVAL_MS,
        }
        for option, value in options.items():
            socket.setsockopt(option, value)

        if should_monitor:
            if self._monitor_socket is not None:
                self._monitor_socket.close(linger=0)
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            self._monitor_socket = socket.get_monitor_socket(events)

        endpoint_host = f"[{host}]" if is_ipv6 else host
        try:
            socket.connect(f"tcp://{endpoint_host}:{self._feed_url.port}")
        except zmq.ZMQError as error:
            socket.close(linger=0)
            raise FeedError(f"cannot connect to {self.url}: {error}") from error
        return socket
