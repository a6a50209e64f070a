"""The UDP transport, which reads its socket in bursts."""

import ipaddress
import socket
import struct
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from edge.core.errors import FeedError
from edge.feeds.block_pool import MIN_BLOCK_BYTES, BlockPool
from edge.feeds.decoders.native import HEADER_BYTES
from edge.feeds.frames import Datagrams, Decoder, DecodeResult, Frame, RejectedPackets
from edge.feeds.placement import PacketGrid, PayloadPlacement
from edge.feeds.transports.addresses import bind_socket, create_socket, resolve_allowed_senders
from edge.feeds.transports.datagram_reader import SHORT_SLOT_BYTES, SLOT_COUNT, DatagramReader
from edge.feeds.transports.read_interval import MIN_READ_INTERVAL_S, adjust_read_interval_s
from edge.feeds.transports.resolver import Resolver
from edge.site.feed_url import FeedUrl

# Linux grants no more than net.core.rmem_max, except to a process with CAP_NET_ADMIN.
SOCKET_BUFFER_BYTES = 32 << 20
# Each datagram occupies about this much of the receive buffer, in addition to its payload.
DATAGRAM_OVERHEAD_BYTES = 1024
# These are two Linux socket options, and the index of the drop count in the result of SO_MEMINFO.
SO_RCVBUFFORCE = 33
SO_MEMINFO = 55
MEMINFO_DROPS = 8
PREDICTION_PAUSE_READS = 4


def create_receive_socket(
    url: FeedUrl, resolver: Resolver | None = None
) -> tuple[socket.socket, Any]:
    """Create a UDP socket for `url`, with as much of `SOCKET_BUFFER_BYTES` as the system grants.

    Returns:
        The socket, which is not yet bound, and the address to bind it to.
    """
    udp_socket, address = create_socket(url, socket.SOCK_DGRAM, resolver)
    # Linux reduces a request that is too large, but other systems reject it.
    with suppress(OSError):
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
    if sys.platform == "linux":
        with suppress(OSError):
            udp_socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, SOCKET_BUFFER_BYTES)
    return udp_socket, address


def _join_multicast_group(url: FeedUrl, udp_socket: socket.socket, address: Any) -> Any:
    """Join the group at `address`, and return the address to bind `udp_socket` to.

    Without the `interface` option of `url`, the routing table selects the network interface.

    Raises:
        FeedError: If the interface or the route does not exist, in which case the socket is closed.
    """
    group = ipaddress.ip_address(address[0])
    interface_name = url.options.interface
    try:
        interface_index = socket.if_nametoindex(interface_name) if interface_name else 0
        # The requests are struct ip_mreqn and struct ipv6_mreq, from ip(7) and ipv6(7).
        if group.version == 4:
            request = struct.pack("4s4xi", group.packed, interface_index)
            udp_socket.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
            return address
        request = struct.pack("16sI", group.packed, interface_index)
        udp_socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
    except OSError as error:
        udp_socket.close()
        raise FeedError(
            f"cannot join the multicast group of {url.text}: {error.strerror or error}"
        ) from error
    # A link-local IPv6 group can be bound only with its interface as the scope.
    return (*address[:3], interface_index)


class UdpTransport:
    """A `Transport` that binds the port of `url`, and passes its datagrams to `decoder`.

    If `pool` is given, large bursts are received directly into it.
    """

    def __init__(
        self, url: FeedUrl, decoder: Decoder, resolver: Resolver, pool: BlockPool | None = None
    ) -> None:
        self._pool = pool
        self._predicted_grid: PacketGrid | None = None
        self._allowed_senders = resolve_allowed_senders(url, resolver)
        self._socket, address = create_receive_socket(url, resolver)
        if ipaddress.ip_address(address[0]).is_multicast:
            address = _join_multicast_group(url, self._socket, address)
        self.url = bind_socket(url, self._socket, address)
        self._receive_buffer_bytes = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        self._decoder = decoder
        self._reader = DatagramReader(
            self._socket, should_record_senders=bool(self._allowed_senders)
        )
        self._last_burst = Datagrams(np.empty((0, 0), np.uint8), np.empty(0, int))
        self._unpredicted_read_count = 0
        self.has_pending_data = False
        self.max_read_interval_s = MIN_READ_INTERVAL_S

    @property
    def packet_sizes(self) -> list[int]:
        """The sizes in bytes of the last read's datagrams, including rejected ones."""
        return self._last_burst.sizes.tolist()

    @property
    def example_packet(self) -> bytes:
        """The first datagram of the last read, or empty bytes if there was none."""
        sizes = self._last_burst.sizes
        return self._last_burst.slots[0, : sizes[0]].tobytes() if len(sizes) else b""

    @property
    def kernel_drop_count(self) -> int:
        """The socket's total drop count, or 0 if the system does not report one."""
        with suppress(OSError, IndexError):
            meminfo_bytes = 4 * (MEMINFO_DROPS + 1)
            meminfo = self._socket.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, meminfo_bytes)
            return int(np.frombuffer(meminfo, np.uint32)[MEMINFO_DROPS])
        return 0

    def get_selectables(self) -> list[Any]:
        """Return the socket."""
        return [self._socket]

    def read(self, now_s: float) -> list[DecodeResult]:
        """Decode one burst, and reject the datagrams of senders that `feed.senders` excludes."""
        datagrams = self._reader.read(self._create_placement())
        sizes = datagrams.sizes
        self._last_burst = Datagrams(datagrams.slots, sizes)
        self.has_pending_data = self._reader.is_full
        used_bytes = int(sizes.sum()) + DATAGRAM_OVERHEAD_BYTES * len(sizes)
        self.max_read_interval_s = adjust_read_interval_s(
            self.max_read_interval_s, used_bytes, self._receive_buffer_bytes
        )

        decode_results: list[DecodeResult] = []
        if self._allowed_senders:
            is_allowed = self._reader.match_senders(self._allowed_senders)
            if not is_allowed.all():
                rejected_sender = self._reader.get_sender_address(int(is_allowed.argmin()))
                rejection = RejectedPackets(
                    f"the sender {rejected_sender} is not listed in feed.senders",
                    packet_count=int((~is_allowed).sum()),
                )
                decode_results.append(rejection)
                datagrams.restore_payloads()
                slots = datagrams.slots[is_allowed, : max(HEADER_BYTES, sizes.max())]
                datagrams = Datagrams(slots, sizes[is_allowed])

        if len(datagrams.sizes):
            decode_results += self._decoder.decode_datagrams(datagrams)
            self._update_prediction(datagrams, decode_results[-1])
        return decode_results

    def close(self) -> None:
        """Close the socket."""
        self._socket.close()

    def _create_placement(self) -> PayloadPlacement | None:
        grid = self._predicted_grid
        chunk = self._pool.acquire_chunk() if self._pool and grid else None
        return None if grid is None or chunk is None else PayloadPlacement(grid, chunk, SLOT_COUNT)

    def _update_prediction(self, datagrams: Datagrams, last_result: DecodeResult) -> None:
        """Predict the next burst from the last frame of `datagrams`, if that is worthwhile."""
        self._predicted_grid = None
        margins = self._decoder.payload_margins
        packet_bytes = int(datagrams.sizes.max())
        # A wrong prediction costs an additional copy, so it is suspended while datagrams are lost.
        self._unpredicted_read_count -= 1
        if datagrams.placement and not datagrams.placement.is_intact:
            self._unpredicted_read_count = PREDICTION_PAUSE_READS
        if (
            self._unpredicted_read_count > 0
            or datagrams.sizes.sum() < MIN_BLOCK_BYTES
            or packet_bytes > SHORT_SLOT_BYTES
            or not (margins and isinstance(last_result, Frame))
        ):
            return

        channel_count = last_result.source.channel_count
        channel_bytes = last_result.samples_per_packet * last_result.samples.itemsize
        payload_bytes = packet_bytes - sum(margins)
        next_column = last_result.channel_slice.stop % channel_count * channel_bytes
        grid = PacketGrid(
            header_bytes=margins[0],
            payload_bytes=payload_bytes,
            row_bytes=channel_count * channel_bytes,
            first_fragment=next_column // payload_bytes,
        )
        has_plain_rows = last_result.samples_per_packet == 1 or grid.fragment_count == 1
        if has_plain_rows and grid.fragment_count <= SLOT_COUNT // 2:
            self._predicted_grid = grid
