"""Predicts where each datagram's samples belong, so that the kernel can write them there directly.

A sender divides each time step into the same fragments, and nearly always delivers them in order.
Each payload is therefore received into its final row and column, apart from its header. The decoder
then reads the headers. From the first packet that is not as predicted, the payloads are copied back
beside their headers and decoded in the ordinary way, so a wrong prediction costs only time.
"""

from typing import NamedTuple

import numpy as np


class PacketGrid(NamedTuple):
    """How a sender divides a row of samples into packets.

    A row is one time step, or all the time steps of a packet that holds every channel.
    """

    header_bytes: int
    payload_bytes: int
    """The size of the samples in every fragment of a row, except possibly the last."""
    row_bytes: int
    first_fragment: int
    """The index within its row of the next packet to arrive."""

    @property
    def fragment_count(self) -> int:
        """The number of packets in a row."""
        return -(-self.row_bytes // self.payload_bytes)


class PayloadPlacement:
    """The destination of each payload of one burst, in `memory`, which holds whole rows of `grid`.

    Attributes:
        max_packet_count: The number of packets up to the end of the last row that fits.
        is_intact: False once any payload has been copied back.
    """

    def __init__(self, grid: PacketGrid, memory: np.ndarray, max_packet_count: int) -> None:
        self.grid = grid
        row_count = min(
            len(memory) // grid.row_bytes,
            (grid.first_fragment + max_packet_count) // grid.fragment_count,
        )
        self._rows = memory[: row_count * grid.row_bytes].reshape(row_count, grid.row_bytes)
        self.max_packet_count = row_count * grid.fragment_count - grid.first_fragment
        self.is_intact = True

    def compute_destinations(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each payload's address and capacity in bytes, with shape (max_packet_count,)."""
        grid = self.grid
        columns = np.arange(0, grid.row_bytes, grid.payload_bytes, dtype=np.uintp)
        row_offsets = np.arange(0, self._rows.size, grid.row_bytes, dtype=np.uintp)
        addresses = (row_offsets[:, None] + (columns + self._rows.ctypes.data)).ravel()
        capacities = np.tile(
            np.minimum(grid.payload_bytes, grid.row_bytes - columns), len(self._rows)
        )
        return addresses[grid.first_fragment :], capacities[grid.first_fragment :]

    def find_rows(
        self, first_packet: int, shape: tuple[int, int], row_length: int, payload_bytes: int
    ) -> tuple[np.ndarray, slice] | None:
        """Locate a block of packets, if their payloads form a rectangle.

        Args:
            first_packet: The index in the burst of the block's first packet.
            shape: The block's numbers of rows and of fragments.
            row_length: The difference of the indices of packets in consecutive rows.
            payload_bytes: The size of each packet's samples.

        Returns:
            The whole rows that contain the payloads, as bytes, and the payloads' columns in them.
        """
        grid = self.grid
        row_count, fragment_count = shape
        first_row, fragment = divmod(grid.first_fragment + first_packet, grid.fragment_count)
        start_column = fragment * grid.payload_bytes
        stop_column = min(start_column + fragment_count * grid.payload_bytes, grid.row_bytes)
        is_rectangle = (
            self.is_intact
            and (row_count == 1 or row_length == grid.fragment_count)
            and payload_bytes <= grid.payload_bytes
            and stop_column - start_column == fragment_count * payload_bytes
            and (fragment_count == 1 or payload_bytes == grid.payload_bytes)
        )
        if not is_rectangle:
            return None
        return self._rows[first_row : first_row + row_count], slice(start_column, stop_column)

    def restore_payloads(self, slots: np.ndarray, first_packet: int = 0) -> None:
        """Copy the payloads from `first_packet` onwards into `slots`, (packet, byte), once."""
        if not self.is_intact:
            return
        self.is_intact = False
        grid = self.grid
        for packet in range(first_packet, min(len(slots), first_packet + grid.fragment_count)):
            first_row, fragment = divmod(grid.first_fragment + packet, grid.fragment_count)
            column_slots = slots[packet :: grid.fragment_count, grid.header_bytes :]
            payloads = self._rows[first_row:, fragment * grid.payload_bytes :]
            payloads = payloads[: len(column_slots), : grid.payload_bytes]
            column_slots[:, : payloads.shape[1]] = payloads
