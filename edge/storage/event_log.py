"""Tracks the daemon's records in memory until they are committed, released and delivered.

A record is normally committed first, and then released, which makes it visible to the outputs. If
the disk fails or is slow, the record is released uncommitted, and stays in a bounded queue until
the disk recovers. Each output reads the released records through its own delivery cursor.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from edge.core.records import Record
from edge.storage.cached_table import CachedTable

MAX_UNWRITTEN_RECORDS = 10_000
# The event log retains its latest events, and older undelivered events up to a larger limit.
RETAINED_EVENT_COUNT = 100_000
MAX_UNDELIVERED_EVENTS = 1_000_000
PRUNE_INTERVAL_EVENTS = 1000


def create_event_fields() -> Record:
    """Return the fields that every journalled record has, with a new random event id."""
    return {"event": os.urandom(8).hex(), "journalled": True}


@dataclass(eq=False)
class JournalEntry:
    """A record and its delivery state."""

    record: Record
    serial: int | None = None
    """The record's position in the event log, or None until it is committed."""
    delivered_to: set[str] = field(default_factory=set)
    """The names of the outputs that have delivered the record."""
    queued_at_s: float = field(default_factory=time.monotonic)


class EventLog:
    """The in-memory state of the event log. Its methods are called while `lock` is held.

    Attributes:
        terminal_queue: The released records, which the daemon drains and prints.
        unwritten_entries: The entries that have not been committed, oldest first.
        unreleased_entries: The entries that have not been released, which are always a suffix of
            `unwritten_entries`.
        cursors: The serial up to which each output has delivered every event, by output name.
        last_serial: The serial of the last committed event.
        dropped_count: The number of unwritten records discarded since the last commit.
    """

    def __init__(self, lock: threading.Condition, output_names: Iterable[str]) -> None:
        self.terminal_queue: deque[Record] = deque(maxlen=10 * MAX_UNWRITTEN_RECORDS)
        self.unwritten_entries: deque[JournalEntry] = deque()
        self.unreleased_entries: deque[JournalEntry] = deque()
        self.cursors: CachedTable[int] = CachedTable(lock)
        self.cursors.load_rows(dict.fromkeys(output_names, 0))
        self.last_serial = 0
        self.dropped_count = 0
        self._pruned_to_serial = 0

    def resume_log(self, last_serial: int, stored_cursors: Mapping[str, int]) -> None:
        """Continue a stored log. An output with no stored cursor starts at `last_serial`.

        The cursor of an output that has been removed is deleted, so that it replays nothing if it
        is added again.
        """
        self.last_serial = last_serial
        for output_name in self.cursors.rows:
            cursor = stored_cursors.get(output_name, last_serial)
            self.cursors.set_row(output_name, min(cursor, last_serial))
        for output_name in stored_cursors.keys() - self.cursors.rows.keys():
            self.cursors.set_row(output_name, None)

    def append_records(self, records: Iterable[Record]) -> None:
        """Queue `records` for commit and release."""
        entries = [JournalEntry(record) for record in records]
        self.unreleased_entries += entries
        self.unwritten_entries += entries

    def prepend_released_record(self, record: Record) -> None:
        """Queue `record` for commit ahead of all others. Only an alarm is also printed."""
        self.unwritten_entries.appendleft(JournalEntry(record))
        if record["type"] == "alarm":
            self.terminal_queue.appendleft(record)

    def release_uncommitted(self) -> None:
        """Release the waiting records with `journalled: false`, and enforce the queue's limit."""
        for entry in self.unreleased_entries:
            entry.record = entry.record | {"journalled": False}
        self._release_entries(len(self.unreleased_entries))
        while len(self.unwritten_entries) > MAX_UNWRITTEN_RECORDS:
            self.unwritten_entries.popleft()
            self.dropped_count += 1

    def get_released_entries(self) -> list[JournalEntry]:
        """Return the entries that were released but have not been committed, oldest first."""
        released_count = len(self.unwritten_entries) - len(self.unreleased_entries)
        return list(self.unwritten_entries)[:released_count]

    def mark_delivered(self, output_name: str, entry: JournalEntry) -> None:
        """Record that `output_name` has delivered `entry`, and advance its cursor if possible."""
        entry.delivered_to.add(output_name)
        if entry.serial == self.cursors.rows[output_name] + 1:
            self.advance_cursor(output_name, entry.serial)

    def advance_cursor(self, output_name: str, serial: int) -> None:
        """Move the cursor of `output_name` to `serial`, unless it is already there or beyond."""
        if serial > self.cursors.rows[output_name]:
            self.cursors.set_row(output_name, serial)

    def choose_prune_serial(self) -> int | None:
        """Return the serial up to which to delete events, or None if pruning is not due."""
        serial = min([*self.cursors.rows.values(), self.last_serial - RETAINED_EVENT_COUNT])
        serial = max(serial, self.last_serial - MAX_UNDELIVERED_EVENTS)
        return serial if serial >= self._pruned_to_serial + PRUNE_INTERVAL_EVENTS else None

    def mark_committed(
        self, entries_by_serial: Mapping[int, JournalEntry], pruned_to_serial: int | None
    ) -> None:
        """Record a commit, and release those of its entries that were waiting for it."""
        self._pruned_to_serial = pruned_to_serial or self._pruned_to_serial
        self.last_serial += len(entries_by_serial)
        self.dropped_count = 0

        # An entry that was delivered before its commit must not be delivered again.
        for serial, entry in entries_by_serial.items():
            entry.serial = serial
            for output_name in list(entry.delivered_to):
                self.mark_delivered(output_name, entry)
        self.unwritten_entries = deque(
            entry for entry in self.unwritten_entries if not entry.serial
        )
        self._release_entries(sum(bool(entry.serial) for entry in self.unreleased_entries))

    def _release_entries(self, count: int) -> None:
        """Release the oldest `count` unreleased entries."""
        self.terminal_queue += [self.unreleased_entries.popleft().record for _ in range(count)]
