"""Passes samples from the intake process to the detector process through shared memory.

The memory has two slots, so the intake can fill one while the detector reads the other. The pipe
carries only a short index of each slot, so the intake never blocks on it. Items that do not fit in
a free slot wait in a bounded backlog, which sheds its oldest items when it overflows. A block that
is already in the shared `BlockPool` is listed in a slot's index without being copied.
"""

import math
import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from edge.core.faults import Fault
from edge.core.heap import release_freed_memory
from edge.core.records import FeedCounts
from edge.core.stream import FileCursor, Gap, SampleBlock, StreamItem, StreamStart
from edge.feeds.block_pool import POOL_BYTES, BlockPool
from edge.feeds.health import FeedHealth
from edge.feeds.requirements import FeedRequirements

SLOT_COUNT = 2
SLOT_BYTES = 16 << 20
# The memory ends with the name of the input that the intake is reading, in case it crashes.
INPUT_NAME_BYTES = 4096
SHARED_BYTES = SLOT_COUNT * SLOT_BYTES + POOL_BYTES + INPUT_NAME_BYTES
MAX_INDEX_ENTRIES = 128
# The feed's counts are sent at this interval, so they also serve as the intake's heartbeat.
COUNTS_INTERVAL_S = 0.5
MAX_BACKLOG_BYTES = 160 << 20
MAX_BACKLOG_S = 10.0
MAX_PENDING_FAULTS = 256
# Each item counts for this many bytes in addition to its samples, which bounds the item count.
ITEM_OVERHEAD_BYTES = 512
# Slot pages that were filled during a stall are released after they have been unused for this long.
RELEASE_INTERVAL_S = 5.0
MIN_RELEASE_BYTES = 1 << 20

# The detector process sends these two messages, and new `FeedRequirements`, to the intake.
STOP_MESSAGE = "stop"
SLOT_FREE_MESSAGE = "free"

SharedBuffer = Any
"""An anonymous `mmap` for a forked intake, or a `multiprocessing.RawArray` for a spawned one."""


class _BlockDescriptor(NamedTuple):
    """The location, shape and timestamp of a block of samples in shared memory."""

    offset_bytes: int
    sample_count: int
    channel_count: int
    dtype: str
    time_ns: int

    @property
    def stop_offset_bytes(self) -> int:
        """The offset just after the block's last sample."""
        value_count = self.sample_count * self.channel_count
        return self.offset_bytes + value_count * np.dtype(self.dtype).itemsize

    def get_view(self, memory: SharedBuffer) -> np.ndarray:
        """Return the block as a view of `memory`, with shape (time, channel)."""
        shape = (self.sample_count, self.channel_count)
        return np.ndarray(shape, self.dtype, memory, self.offset_bytes)


OutboxItem = StreamItem | FileCursor
SlotIndex = list[Fault | FeedCounts | FileCursor | StreamStart | Gap | _BlockDescriptor]
"""The message that lists the contents of one slot, in order."""


def allocate_shared_slots() -> mmap.mmap:
    """Allocate the slots as anonymous shared memory. Call this before forking the intake.

    Only the pages that are written become resident.
    """
    return mmap.mmap(-1, SHARED_BYTES)


def create_block_pool(memory: SharedBuffer) -> BlockPool:
    """Create the pool that follows the slots in `memory`."""
    return BlockPool(memory, offset_bytes=SLOT_COUNT * SLOT_BYTES)


def write_current_input(memory: SharedBuffer, name: bytes) -> None:
    """Store the `name` of the input that the intake is about to read, or b"" if there is none."""
    padded_name = name[:INPUT_NAME_BYTES].ljust(INPUT_NAME_BYTES, b"\0")
    memoryview(memory).cast("B")[-INPUT_NAME_BYTES:] = padded_name


def read_current_input(memory: SharedBuffer) -> bytes:
    """Return the name that `write_current_input` stored last."""
    return bytes(memoryview(memory).cast("B")[-INPUT_NAME_BYTES:]).rstrip(b"\0")


def _estimate_item_bytes(item: OutboxItem) -> int:
    sample_bytes = item.samples.nbytes if isinstance(item, SampleBlock) else 0
    return ITEM_OVERHEAD_BYTES + sample_bytes


@dataclass
class _SlotUsage:
    """Tracks how much of one slot is resident, and how much of it is still needed."""

    interval_start_s: float
    resident_bytes: int = 0
    interval_peak_bytes: int = 0

    def record_usage(self, used_bytes: int, now_s: float) -> range:
        """Record that the slot was filled with `used_bytes`, and return the byte range to release.

        The range is empty, except at the end of a `RELEASE_INTERVAL_S` in which at least half of
        the resident bytes, and at least `MIN_RELEASE_BYTES`, were unused.
        """
        page_aligned_bytes = used_bytes + -used_bytes % mmap.PAGESIZE
        self.interval_peak_bytes = max(self.interval_peak_bytes, page_aligned_bytes)
        self.resident_bytes = max(self.resident_bytes, self.interval_peak_bytes)
        if now_s - self.interval_start_s < RELEASE_INTERVAL_S:
            return range(0)

        unused_range = range(self.interval_peak_bytes, self.resident_bytes)
        self.interval_start_s = now_s
        self.interval_peak_bytes = 0
        if len(unused_range) < max(MIN_RELEASE_BYTES, unused_range.start):
            return range(0)

        self.resident_bytes = unused_range.start
        return unused_range


class Outbox:
    """The intake's side of the hand-off, which queues stream items and copies them into slots.

    Args:
        pipe: The connection to the detector process.
        memory: The shared buffer that holds the slots.
        health: The source of the current time and of the counts to send.
        pool: The result of `create_block_pool` for `memory`.

    Attributes:
        is_stop_requested: Whether the detector process has sent `STOP_MESSAGE`.
        requirements: The latest requirements that the detector process has sent, if any.
    """

    def __init__(
        self, pipe: Connection, memory: SharedBuffer, health: FeedHealth, pool: BlockPool
    ) -> None:
        self._pool = pool
        # The pooled blocks that each slot lists. These references stop the pool from reusing them.
        self._pooled_blocks: list[list[np.ndarray]] = [[] for _ in range(SLOT_COUNT)]
        self._pipe = pipe
        self._memory = memory
        self._health = health
        self._pending_faults: deque[Fault] = deque(maxlen=MAX_PENDING_FAULTS)
        # Each entry is an item's monotonic arrival time in seconds, and the item.
        self._backlog: deque[tuple[float, OutboxItem]] = deque()
        self._backlog_bytes = 0
        # These summarise the items that have been shed since the last slot was filled.
        self._shed_stream_start: StreamStart | None = None
        self._shed_sample_count = 0
        self._sent_slot_count = 0
        self._freed_slot_count = 0
        self._counts_due_at_s = health.now_s + COUNTS_INTERVAL_S
        self._slot_usages = [_SlotUsage(health.now_s) for _ in range(SLOT_COUNT)]
        self.is_stop_requested = False
        self.requirements: FeedRequirements | None = None

    @property
    def has_backlog(self) -> bool:
        """Whether any item is waiting for a free slot."""
        return bool(self._backlog)

    def put(self, stream_items: Iterable[OutboxItem]) -> None:
        """Queue `stream_items`, and shed the oldest items if the backlog is too large or old."""
        now_s = self._health.now_s
        for item in stream_items:
            self._backlog.append((now_s, item))
            self._backlog_bytes += _estimate_item_bytes(item)

        while self._backlog and (
            self._backlog_bytes > MAX_BACKLOG_BYTES or now_s - self._backlog[0][0] > MAX_BACKLOG_S
        ):
            self._shed_item(self._pop_oldest_item())

    def read_replies(self) -> None:
        """Handle all pending messages from the detector process, without blocking."""
        while self._pipe.poll():
            self._read_reply()

    def send(self, faults: list[Fault]) -> None:
        """Queue `faults`, then fill the free slots and send the index of each.

        Raises:
            EOFError, OSError: If the detector process has exited.
        """
        self._pending_faults.extend(faults)
        while (
            self._sent_slot_count - self._freed_slot_count < SLOT_COUNT and self._has_unsent_data()
        ):
            self._pipe.send(self._fill_slot(self._sent_slot_count % SLOT_COUNT))
            self._sent_slot_count += 1

    def close(self, faults: list[Fault]) -> None:
        """Send `faults`, the remaining items and the counts, and then None to mark the end.

        This blocks until the detector process has freed every slot.
        """
        self._counts_due_at_s = -math.inf
        self.send(faults)
        while self._has_unsent_data() or self._freed_slot_count < self._sent_slot_count:
            self._read_reply()
            self.send([])
        self._pipe.send(None)

    def _has_unsent_data(self) -> bool:
        if self._health.now_s >= self._counts_due_at_s:
            return True
        return bool(
            self._backlog
            or self._pending_faults
            or self._shed_sample_count
            or self._shed_stream_start
        )

    def _read_reply(self) -> None:
        reply = self._pipe.recv()
        if isinstance(reply, FeedRequirements):
            self.requirements = reply
        elif reply == STOP_MESSAGE:
            self.is_stop_requested = True
        elif reply == SLOT_FREE_MESSAGE:
            self._pooled_blocks[self._freed_slot_count % SLOT_COUNT].clear()
            self._freed_slot_count += 1

    def _pop_oldest_item(self) -> OutboxItem:
        _, item = self._backlog.popleft()
        self._backlog_bytes -= _estimate_item_bytes(item)
        return item

    def _shed_item(self, item: OutboxItem) -> None:
        """Drop `item`, but record its effect on the stream so that the next slot reports it."""
        if isinstance(item, StreamStart):
            # The samples that were shed before this belong to a stream that has ended.
            self._shed_stream_start = item
            self._shed_sample_count = 0
        elif isinstance(item, Gap):
            self._shed_sample_count += item.sample_count
        elif isinstance(item, SampleBlock):
            self._shed_sample_count += len(item.samples)
            self._health.counts.samples_shed += len(item.samples)

    def _fill_slot(self, slot_number: int) -> SlotIndex:
        """Move as much pending data as fits into slot `slot_number`, and return its index."""
        slot_index: SlotIndex = []
        while self._pending_faults and len(slot_index) < MAX_INDEX_ENTRIES // 2:
            slot_index.append(self._pending_faults.popleft())

        if self._shed_stream_start is not None:
            slot_index.append(self._shed_stream_start)
            self._shed_stream_start = None
        if self._shed_sample_count:
            slot_index.append(Gap(self._shed_sample_count, is_shed=True))
            self._shed_sample_count = 0

        slot_offset = slot_number * SLOT_BYTES
        used_bytes = self._copy_backlog(slot_number, slot_index)

        unused_range = self._slot_usages[slot_number].record_usage(used_bytes, self._health.now_s)
        if unused_range:
            self._release_pages(slot_offset + unused_range.start, len(unused_range))

        if self._health.now_s >= self._counts_due_at_s:
            self._counts_due_at_s = self._health.now_s + COUNTS_INTERVAL_S
            slot_index.append(self._health.counts)
        return slot_index

    def _copy_backlog(self, slot_number: int, slot_index: SlotIndex) -> int:
        """Move items from the backlog to the slot `slot_number`, until the slot is full.

        Append their entries to `slot_index`, and return the number of bytes used.
        """
        slot_offset = slot_number * SLOT_BYTES
        used_bytes = 0
        while self._backlog and len(slot_index) < MAX_INDEX_ENTRIES:
            if used_bytes + _estimate_item_bytes(self._backlog[0][1]) > SLOT_BYTES:
                break
            item = self._pop_oldest_item()
            if not isinstance(item, SampleBlock):
                slot_index.append(item)
                continue

            samples = item.samples
            offset = self._pool.find_offset(samples)
            if offset is None:
                used_bytes += -used_bytes % samples.itemsize
                offset = slot_offset + used_bytes
                used_bytes += samples.nbytes
                np.ndarray(samples.shape, samples.dtype, self._memory, offset)[:] = samples
            else:
                self._pooled_blocks[slot_number].append(samples)
            descriptor = _BlockDescriptor(
                offset_bytes=offset,
                sample_count=samples.shape[0],
                channel_count=samples.shape[1],
                dtype=samples.dtype.str,
                time_ns=item.time_ns,
            )
            _append_descriptor(slot_index, descriptor)
        return used_bytes

    def _release_pages(self, offset: int, byte_count: int) -> None:
        """Return free heap memory, and the given byte range of the slots, to the kernel."""
        release_freed_memory()
        if isinstance(self._memory, mmap.mmap) and hasattr(mmap, "MADV_REMOVE"):
            self._memory.madvise(mmap.MADV_REMOVE, offset, byte_count)


def _append_descriptor(slot_index: SlotIndex, descriptor: _BlockDescriptor) -> None:
    """Append `descriptor`, or extend the last entry if the two blocks are contiguous in memory."""
    last_entry = slot_index[-1] if slot_index else None
    if (
        isinstance(last_entry, _BlockDescriptor)
        and last_entry.dtype == descriptor.dtype
        and last_entry.stop_offset_bytes == descriptor.offset_bytes
    ):
        sample_count = last_entry.sample_count + descriptor.sample_count
        slot_index[-1] = last_entry._replace(sample_count=sample_count)
    else:
        slot_index.append(descriptor)


def unpack_slot(
    slot_index: SlotIndex, pipe: Connection, memory: SharedBuffer
) -> Iterator[OutboxItem | Fault | FeedCounts]:
    """Yield the contents of a slot in the detector process, and then free the slot.

    Args:
        slot_index: The message that `Outbox.send` sent for the slot.
        pipe: The connection to the intake process.
        memory: The shared buffer that holds the slots.

    Yields:
        The slot's items. The samples of a block are a view of `memory`, and are valid only until
        the next item is requested.
    """
    for entry in slot_index:
        if isinstance(entry, _BlockDescriptor):
            yield SampleBlock(entry.get_view(memory), entry.time_ns)
        else:
            yield entry
    pipe.send(SLOT_FREE_MESSAGE)
