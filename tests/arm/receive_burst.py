"""Receives bursts directly into their rows, and prints the results as JSON.

The Arm tests run this script under QEMU, which reads the arguments of `recvmmsg` in the layout of
the emulated processor. It needs only numpy, because 32-bit Arm has no wheels of the other packages.
"""

import json
import socket
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import numpy as np

GRID_ARGUMENTS = {"header_bytes": 40, "payload_bytes": 1432, "row_bytes": 3000, "first_fragment": 0}
ROW_COUNT = 12


def import_edge_without_initialiser():
    """Make the modules of `edge` importable, without the imports of its `__init__.py`."""
    spec = ModuleSpec("edge", loader=None, is_package=True)
    spec.submodule_search_locations.append(str(Path(__file__).parents[2] / "edge"))
    sys.modules["edge"] = module_from_spec(spec)


def receive_burst():
    from edge.feeds.placement import PacketGrid, PayloadPlacement
    from edge.feeds.transports.datagram_reader import DatagramReader

    grid = PacketGrid(**GRID_ARGUMENTS)
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 256, (ROW_COUNT, grid.row_bytes), np.uint8)
    packets = [
        rng.bytes(grid.header_bytes) + row[offset : offset + grid.payload_bytes].tobytes()
        for row in rows
        for offset in range(0, grid.row_bytes, grid.payload_bytes)
    ]

    with (
        socket.socket(type=socket.SOCK_DGRAM) as receiver,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):
        receiver.bind(("127.0.0.1", 0))
        receiver.setblocking(False)
        reader = DatagramReader(receiver, should_record_senders=True)
        for packet in packets:
            sender.sendto(packet, receiver.getsockname())
        memory = np.zeros(rows.size, np.uint8)
        datagrams = reader.read(PayloadPlacement(grid, memory, len(packets)))

    are_rows_equal = np.array_equal(memory, rows.ravel())
    datagrams.restore_payloads()
    restored_packets = [
        slot[:size].tobytes() for slot, size in zip(datagrams.slots, datagrams.sizes, strict=True)
    ]
    return {
        "pointer_bits": 8 * np.dtype(np.uintp).itemsize,
        "are_rows_equal": are_rows_equal,
        "are_restored_packets_equal": restored_packets == packets,
        "last_sender": reader.get_sender_address(len(packets) - 1),
    }


if __name__ == "__main__":
    import_edge_without_initialiser()
    print(json.dumps(receive_burst()))
