"""Allocates sample blocks in shared memory, so that the detector process reads them without a copy.

A block can be referenced by the reorder buffer, the backlog and the detector at the same time. Its
chunk is therefore freed when the last view of it is deleted, and never explicitly.
"""

import heapq
import weakref
from typing import Any

import numpy as np

CHUNK_BYTES = 6 << 20
CHUNK_COUNT = 6
POOL_BYTES = CHUNK_COUNT * CHUNK_BYTES
# A smaller block is cheap to copy, and must not occupy a whole chunk.
MIN_BLOCK_BYTES = 1 << 18


class BlockPool:
    """The `CHUNK_COUNT` chunks that start at `offset_bytes` in the shared buffer `memory`."""

    def __init__(self, memory: Any, offset_bytes: int) -> None:
        self._memory = memory
        self._memory_address = np.frombuffer(memory, np.uint8).ctypes.data
        self._byte_range = range(offset_bytes, offset_bytes + POOL_BYTES)
        # The lowest free chunk is used first, so that the others do not become resident.
        self._free_offsets = list(self._byte_range[::CHUNK_BYTES])

    def acquire_chunk(self) -> np.ndarray | None:
        """Return the bytes of a free chunk, or None if the detector is too far behind."""
        if not self._free_offsets:
            return None
        offset = heapq.heappop(self._free_offsets)
        chunk: np.ndarray = np.ndarray(CHUNK_BYTES, np.uint8, self._memory, offset)
        weakref.finalize(chunk, heapq.heappush, self._free_offsets, offset)
        return chunk

    def allocate_block(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialised array, which is in the pool if it has a suitable size."""
        size_bytes = shape[0] * shape[1] * dtype.itemsize
        chunk = self.acquire_chunk() if MIN_BLOCK_BYTES <= size_bytes <= CHUNK_BYTES else None
        if chunk is None:
            return np.empty(shape, dtype)
        return chunk[:size_bytes].view(dtype).reshape(shape)

    def find_offset(self, samples: np.ndarray) -> int | None:
        """Return the offset of `samples` in shared memory, if they are contiguous in the pool."""
        offset = samples.ctypes.data - self._memory_address
        return offset if offset in self._byte_range and samples.flags.c_contiguous else None
