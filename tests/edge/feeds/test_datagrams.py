"""Tests that segmentation and receive offload preserve datagram boundaries over loopback."""

import select
import socket

from hypothesis import given
from hypothesis import strategies as st

from edge.feeds.transports.datagram_reader import DatagramReader
from edge.feeds.transports.datagram_writer import DatagramWriter

# A batch is a datagram size in bytes, and a number of consecutive datagrams of that size.
BATCHES = st.tuples(
    st.sampled_from([0, 1, 40, 700, 1472, 1473, 9000]), st.sampled_from([1, 2, 9, 20])
)
BURSTS = st.lists(BATCHES, min_size=1, max_size=3)
# This limit keeps a burst within the default size of a socket's receive buffer.
MAX_BATCH_BYTES = 30_000


def build_packets(batches):
    """Return the packets of `batches`, each filled with its own index."""
    sizes = []
    for size, packet_count in batches:
        sizes += [size] * min(packet_count, MAX_BATCH_BYTES // (size + 1))
    return [bytes([packet_index]) * size for packet_index, size in enumerate(sizes)]


def wait_until_readable(udp_socket):
    """Return whether `udp_socket` becomes readable within one second."""
    readable_sockets, _, _ = select.select([udp_socket], [], [], 1)
    return bool(readable_sockets)


@given(bursts=st.lists(BURSTS, max_size=5), should_offload=st.booleans())
def test_datagrams_are_unchanged_by_kernel_coalescing(bursts, should_offload):
    with (
        socket.socket(type=socket.SOCK_DGRAM) as send_socket,
        socket.socket(type=socket.SOCK_DGRAM) as receive_socket,
    ):
        receive_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
        receive_socket.bind(("127.0.0.1", 0))
        receive_socket.setblocking(False)
        reader = DatagramReader(receive_socket, should_record_senders=True)
        write_packets = DatagramWriter(send_socket, receive_socket.getsockname(), should_offload)

        for batches in bursts:
            sent_packets = build_packets(batches)
            write_packets(sent_packets)

            received_packets = []
            while len(received_packets) < len(sent_packets) and wait_until_readable(receive_socket):
                slots, sizes, *_ = reader.read()
                for slot, size in zip(slots, sizes, strict=True):
                    received_packets.append(slot[:size].tobytes())
                assert reader.match_senders({"127.0.0.1"}).tolist() == [True] * len(sizes)
            assert received_packets == sent_packets
