"""Reads many datagrams in one system call on Linux, because a 60 km line sends 53,000 a second.

With generic receive offload (GRO), the kernel delivers a batch of equal-sized datagrams as one
message, which costs it far less per datagram. This module splits such messages into their
datagrams, which the kernel calls segments. Other systems read one datagram in each call.
"""

import ctypes
import errno
import mmap
import os
import select
import socket
import sys
import time
from contextlib import suppress

import numpy as np

from edge.feeds.frames import Datagrams
from edge.feeds.placement import PayloadPlacement

SLOT_COUNT = 4096
# Each message is received into a short slot, and any excess continues in a long slot. Datagrams of
# the usual size are therefore close together, and only the pages that are written become resident.
SHORT_SLOT_BYTES = 1472
LONG_SLOT_BYTES = 1 << 16
MAX_BURST_BYTES = 6 << 20
INITIAL_READ_SLOTS = 16
# The next read is direct if the messages of the last read averaged at least this many datagrams.
MIN_DIRECT_READ_SEGMENTS = 8
# A read waits this long for the rest of a row, because a row that spans two bursts must be copied.
ROW_COMPLETION_TIMEOUT_S = 0.002
# Decoders read a header from every row before they check the size of its datagram.
MIN_ROW_BYTES = 64
# These are the size of struct sockaddr_in6, and the bytes of the IP address in each family.
SOCKADDR_BYTES = 28
ADDRESS_SLICES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
# This socket option is from linux/udp.h. Its control message holds the segment size as a C int.
UDP_GRO = 104
SEGMENT_SIZE_OFFSET = socket.CMSG_LEN(0)
CONTROL_BYTES = socket.CMSG_SPACE(4)

# These are struct iovec, struct msghdr and struct mmsghdr, from recvmmsg(2).
_IOVEC_DTYPE = np.dtype([("base", np.uintp), ("length", np.uintp)], align=True)
_MSGHDR_DTYPE = np.dtype(
    [
        ("name", np.uintp),
        ("name_length", np.uint32),
        ("vectors", np.uintp),
        ("vector_count", np.uintp),
        ("control", np.uintp),
        ("control_length", np.uintp),
        ("flags", np.intc),
    ],
    align=True,
)
_MMSGHDR_DTYPE = np.dtype([("header", _MSGHDR_DTYPE), ("length", np.uintc)], align=True)


def _get_row_pointers(array: np.ndarray) -> np.ndarray:
    """Return the memory address of each row of `array`."""
    return array.ctypes.data + array.strides[0] * np.arange(len(array), dtype=np.uintp)


def _allocate_slots(slot_bytes: int) -> np.ndarray:
    """Allocate a byte array of shape (`SLOT_COUNT` + 1, `slot_bytes`), whose pages start unmapped.

    The extra slot is needed because the last datagram of a message is viewed at the full segment
    size, even if it is shorter.
    """
    memory = mmap.mmap(-1, (SLOT_COUNT + 1) * slot_bytes, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.uint8).reshape(-1, slot_bytes)


class DatagramReader:
    """Reads bursts of datagrams from a socket into preallocated buffers.

    Args:
        udp_socket: A bound, non-blocking socket. GRO is enabled on it if the kernel supports it.
        should_record_senders: Whether to record source addresses, which `get_sender_address` and
            `match_senders` require.

    Attributes:
        is_full: Whether the last read reached its size limit, so that more datagrams may be queued.
    """

    def __init__(self, udp_socket: socket.socket, should_record_senders: bool = False) -> None:
        self._socket = udp_socket
        self._should_record_senders = should_record_senders
        # This is the row size for `_read_direct`, or 0 if the next read is to use recvmmsg.
        self._direct_row_bytes = 0
        # For each datagram of the last read, this holds the index of the message that contained it.
        self._message_indices = np.arange(0)
        self.is_full = False

        # The kernel writes to these arrays through raw pointers, so they must never be replaced.
        self._sockaddrs = np.zeros((SLOT_COUNT, SOCKADDR_BYTES), np.uint8)
        self._ip_addresses = self._sockaddrs[:, ADDRESS_SLICES[udp_socket.family]]
        self._short_slots = _allocate_slots(SHORT_SLOT_BYTES)
        self._long_slots = _allocate_slots(LONG_SLOT_BYTES)
        self._control_messages = np.zeros((SLOT_COUNT, CONTROL_BYTES // 4), np.int32)
        self._iovecs = np.zeros((SLOT_COUNT, 2), _IOVEC_DTYPE)
        # These receive a header, a placed payload, the rest of the short slot, and the long slot.
        self._scatter_iovecs = np.zeros((SLOT_COUNT, 4), _IOVEC_DTYPE)
        self._messages = np.zeros(SLOT_COUNT, _MMSGHDR_DTYPE)

        for iovec_index, buffers in enumerate(self._get_slot_buffers(slice(SLOT_COUNT))):
            self._iovecs["base"][:, iovec_index] = _get_row_pointers(buffers)
            self._iovecs["length"][:, iovec_index] = buffers.shape[1]

        self._scatter_iovecs[:, [0, 3]] = self._iovecs
        self._selected_iovecs: np.ndarray | None = None

        headers = self._messages["header"]
        headers["control"] = _get_row_pointers(self._control_messages)
        if should_record_senders:
            headers["name"] = _get_row_pointers(self._sockaddrs)
            headers["name_length"] = SOCKADDR_BYTES
        self._message_sizes = self._messages["length"]
        self._control_sizes = headers["control_length"]

        self._libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
        if self._libc:
            # Kernels before Linux 5.0 do not have this option.
            with suppress(OSError):
                udp_socket.setsockopt(socket.IPPROTO_UDP, UDP_GRO, 1)

    def read(self, placement: PayloadPlacement | None = None) -> Datagrams:
        """Read one burst, which may be empty. The next read overwrites its slots.

        If `placement` is given, the payloads are written to it where that is possible.
        """
        if self._direct_row_bytes:
            return self._read_direct(self._direct_row_bytes)

        # The kernel overwrites each control buffer's size with the number of bytes that it used.
        self._control_sizes[:] = CONTROL_BYTES if self._libc else 0
        if not self._libc:
            placement = None
        message_count = self._receive_into_rows(placement) if placement else self._receive_burst()

        sizes = self._message_sizes[:message_count].astype(np.int64)
        is_coalesced = self._control_sizes[:message_count] > 0
        self._message_indices = np.arange(message_count)
        datagrams = Datagrams(self._short_slots[:message_count], sizes, placement)
        if sizes.max(initial=0) <= SHORT_SLOT_BYTES and not is_coalesced.any():
            return datagrams
        datagrams.restore_payloads()

        # Copy the start of each message to its long slot, so that the message is contiguous.
        self._long_slots[:message_count, :SHORT_SLOT_BYTES] = self._short_slots[:message_count]
        if not is_coalesced.any():
            return Datagrams(self._long_slots[:message_count], sizes)

        gro_sizes = self._control_messages[:message_count, SEGMENT_SIZE_OFFSET // 4]
        segment_sizes = np.where(is_coalesced, gro_sizes, sizes)
        offsets = LONG_SLOT_BYTES * self._message_indices
        return self._split_messages(self._long_slots.ravel(), offsets, sizes, segment_sizes)

    def _receive_burst(self) -> int:
        """Receive whole messages into the slots, and return their count."""
        self._select_iovecs(self._iovecs)
        # The sizes of the first few messages determine how many fit in `MAX_BURST_BYTES`.
        max_count = INITIAL_READ_SLOTS
        message_count = self._receive_messages(0, max_count)
        if message_count == max_count:
            max_message_bytes = max(1, self._message_sizes[:message_count].max())
            max_count = int(
                np.clip(MAX_BURST_BYTES // max_message_bytes, message_count, SLOT_COUNT)
            )
            message_count += self._receive_messages(message_count, max_count - message_count)
        self.is_full = message_count == max_count
        return message_count

    def _receive_into_rows(self, placement: PayloadPlacement) -> int:
        """Receive messages with their payloads diverted to `placement`, and return their count."""
        grid = placement.grid
        max_count = placement.max_packet_count
        headers, payloads, remainders, _ = self._scatter_iovecs[:max_count].T
        headers["length"] = grid.header_bytes
        payloads["base"], payloads["length"] = placement.compute_destinations()
        remainder_offsets = payloads["length"] + grid.header_bytes
        remainders["base"] = headers["base"] + remainder_offsets
        remainders["length"] = SHORT_SLOT_BYTES - remainder_offsets
        self._select_iovecs(self._scatter_iovecs)

        message_count = self._receive_messages(0, max_count)
        deadline_s = time.monotonic() + ROW_COMPLETION_TIMEOUT_S
        while message_count and (
            missing_count := (max_count - message_count) % grid.fragment_count
        ):
            timeout_s = deadline_s - time.monotonic()
            if timeout_s <= 0 or not select.select([self._socket], [], [], timeout_s)[0]:
                break
            message_count += self._receive_messages(message_count, missing_count)
        self.is_full = message_count == max_count
        return message_count

    def _select_iovecs(self, iovecs: np.ndarray) -> None:
        """Make each message's header point to its row of `iovecs`."""
        if iovecs is not self._selected_iovecs:
            self._selected_iovecs = iovecs
            headers = self._messages["header"]
            headers["vectors"] = _get_row_pointers(iovecs)
            headers["vector_count"] = iovecs.shape[1]

    def _read_direct(self, row_bytes: int) -> Datagrams:
        """Read one message in each system call, each at a multiple of `row_bytes` in one buffer.

        If messages hold many datagrams, few calls are needed. Datagrams of `row_bytes` are then
        already aligned to rows, so `_split_messages` does not have to copy them.
        """
        memory = self._short_slots.ravel()
        memory_view = memory.data
        max_offset = len(memory) - 2 * LONG_SLOT_BYTES
        offset = 0
        # Each entry is a message's offset, size and segment size, in bytes.
        messages: list[tuple[int, int, int]] = []

        with suppress(BlockingIOError):
            while offset <= max_offset and len(messages) < SLOT_COUNT:
                size, control_messages, _, sender_address = self._socket.recvmsg_into(
                    [memory_view[offset:]], CONTROL_BYTES
                )
                if self._should_record_senders:
                    self._record_sender(len(messages), sender_address[0])
                if control_messages:
                    _, _, gro_data = control_messages[0]
                    segment_size = int.from_bytes(gro_data, sys.byteorder)
                else:
                    segment_size = size
                messages.append((offset, size, segment_size))
                # Advance by a whole number of rows, and by one row for an empty datagram.
                offset += max(row_bytes, size + -size % row_bytes)
        self.is_full = offset > max_offset or len(messages) == SLOT_COUNT

        offsets, sizes, segment_sizes = np.array(messages, np.int64).reshape(-1, 3).T
        return self._split_messages(memory, offsets, sizes, segment_sizes)

    def _split_messages(
        self, memory: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, segment_sizes: np.ndarray
    ) -> Datagrams:
        """Split messages into one row for each datagram, and choose the method of the next read.

        Args:
            memory: The one-dimensional byte array that holds the messages.
            offsets: The byte offset of each message in `memory`.
            sizes: The size of each message in bytes.
            segment_sizes: The size of each message's datagrams. Its last one may be shorter.
        """
        # The negations make this a ceiling division. An empty message is one empty datagram.
        segment_counts = np.maximum(1, -(-sizes // np.maximum(1, segment_sizes)))
        stop_rows = np.cumsum(segment_counts)
        self._message_indices = np.repeat(np.arange(len(sizes)), segment_counts)
        row_count = len(self._message_indices)
        row_bytes = max(MIN_ROW_BYTES, int(segment_sizes.max(initial=0)))

        has_aligned_offsets = (offsets == (stop_rows - segment_counts) * row_bytes).all()
        if has_aligned_offsets and (segment_sizes[segment_counts > 1] == row_bytes).all():
            slots = memory[: row_count * row_bytes].reshape(row_count, row_bytes)
        else:
            slots = np.empty((row_count, row_bytes), np.uint8)
            message_table = np.c_[offsets, stop_rows, segment_counts, segment_sizes]
            for offset, stop_row, segment_count, segment_size in message_table.tolist():
                message = memory[offset : offset + segment_count * segment_size]
                segments = message.reshape(segment_count, segment_size)
                slots[stop_row - segment_count : stop_row, :segment_size] = segments

        message_count = len(sizes)
        if message_count > 0 and row_count >= MIN_DIRECT_READ_SEGMENTS * message_count:
            self._direct_row_bytes = row_bytes
        else:
            self._direct_row_bytes = 0

        datagram_sizes = segment_sizes[self._message_indices]
        datagram_sizes[stop_rows - 1] = sizes - (segment_counts - 1) * segment_sizes
        return Datagrams(slots, datagram_sizes)

    def get_sender_address(self, datagram_index: int) -> str:
        """Return the source IP address of datagram `datagram_index` of the last read.

        An IPv4-mapped IPv6 address is returned in its IPv4 form.
        """
        packed_address = self._ip_addresses[self._message_indices[datagram_index]].tobytes()
        return socket.inet_ntop(self._socket.family, packed_address).removeprefix("::ffff:")

    def match_senders(self, allowed_senders: set[str]) -> np.ndarray:
        """Return a mask of the last read's datagrams whose source is in `allowed_senders`."""
        addresses = self._ip_addresses[self._message_indices]
        # View each address as one scalar, so that only the distinct ones need to be formatted.
        keys = addresses.view("u4" if addresses.shape[1] == 4 else "V16")[:, 0]
        _, first_datagrams, sender_indices = np.unique(keys, return_index=True, return_inverse=True)
        is_allowed = [self.get_sender_address(i) in allowed_senders for i in first_datagrams]
        return np.array(is_allowed, bool)[sender_indices]

    def _record_sender(self, message_index: int, host: str) -> None:
        # An IPv6 link-local address has a "%" and a zone, which `inet_pton` does not accept.
        packed_address = socket.inet_pton(self._socket.family, host.partition("%")[0])
        self._ip_addresses[message_index] = np.frombuffer(packed_address, np.uint8)

    def _get_slot_buffers(self, slot_index: int | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the buffers that receive the start and the remainder of a message."""
        return self._short_slots[slot_index], self._long_slots[slot_index, SHORT_SLOT_BYTES:]

    def _receive_messages(self, first_slot: int, max_count: int) -> int:
        """Receive up to `max_count` messages into the slots from `first_slot`; return the count."""
        if self._libc is None or not max_count:
            return self._receive_individually(first_slot, max_count)

        messages_pointer = ctypes.c_void_p(self._messages[first_slot:].ctypes.data)
        message_count = self._libc.recvmmsg(
            self._socket.fileno(), messages_pointer, max_count, socket.MSG_DONTWAIT, None
        )
        if message_count >= 0:
            return message_count

        error_number = ctypes.get_errno()
        if error_number not in (errno.EAGAIN, errno.EINTR):
            raise OSError(error_number, os.strerror(error_number))
        return 0

    def _receive_individually(self, first_slot: int, max_count: int) -> int:
        """Implement `_receive_messages` with one system call for each message."""
        message_count = 0
        with suppress(BlockingIOError):
            while message_count < max_count:
                slot_index = first_slot + message_count
                buffers = [buffer.data for buffer in self._get_slot_buffers(slot_index)]
                size, _, _, sender_address = self._socket.recvmsg_into(buffers)
                self._message_sizes[slot_index] = size
                self._record_sender(slot_index, sender_address[0])
                message_count += 1
        return message_count
