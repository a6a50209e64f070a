"""Writes the journal from a background thread, so that the disk can never block detection.

The daemon's other threads read and change only memory: the event log, the cached tables and the
command queue. The writer thread commits their changes in batches, loads the changes of other
processes, and replaces the file if it is corrupt.
"""

import sqlite3
import threading
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge.core.errors import CorruptStateError, DasedgeError
from edge.core.records import Record
from edge.storage.alarm_ids import AlarmIdAllocator, find_max_recorded_id
from edge.storage.cached_table import CachedTable
from edge.storage.command_queue import CommandQueue
from edge.storage.event_log import EventLog, JournalEntry, create_event_fields
from edge.storage.journal_file import (
    Batch,
    ClientState,
    JournalFile,
    MonitoredTime,
    Session,
    read_events,
)
from edge.storage.journal_recovery import JournalRecovery, build_closing_record, check_file_presence

MAX_UNSAVED_MONITORED_TIMES = 10_000
POLL_INTERVAL_S = 0.1
# The interval between retries after a disk error, and between commits that are not urgent.
RETRY_INTERVAL_S = 2.0
# A record that has not been committed within this time is released uncommitted.
COMMIT_TIMEOUT_S = 2.0
# How long the constructor and `close` wait for the writer thread.
OPEN_TIMEOUT_S = 5.0
CLOSE_TIMEOUT_S = 10.0
DISK_ERRORS = (OSError, sqlite3.Error, DasedgeError)


class Journal:
    """The daemon's thread-safe interface to the journal.

    On opening, it ends the alarms and clears the faults that the previous run left open.

    Args:
        state_directory: The directory that contains the journal. It is created if necessary.
        output_names: The outputs that need a delivery cursor.
        wall_s: The current Unix time.
        persistent_fault_kinds: The kinds of fault that stay open across a restart.

    Attributes:
        terminal_queue: The released records, which the daemon drains and prints.
        commands: The commands that other processes have submitted.
        sessions: The console's sessions by key, oldest first.
        persisted_faults: The message of each persistent fault that was left open, by kind.
        revision: A counter for `wait_for_change`. It is 0 during the first attempt to open.
    """

    def __init__(
        self,
        state_directory: Path,
        output_names: Iterable[str],
        wall_s: float,
        persistent_fault_kinds: Container[str] = (),
    ) -> None:
        self.state_directory = state_directory
        self._condition = threading.Condition()
        self._event_log = EventLog(self._condition, output_names)
        self._settings: CachedTable[Any] = CachedTable(self._condition)
        self.terminal_queue = self._event_log.terminal_queue
        self.commands = CommandQueue(self._condition)
        self.sessions: CachedTable[Session] = CachedTable(self._condition)
        self.persisted_faults: dict[str, str] = {}
        self.revision = 0

        self._opened_wall_s = wall_s
        self._persistent_fault_kinds = persistent_fault_kinds
        self._file: JournalFile | None = None
        self._id_allocator = AlarmIdAllocator(state_directory)
        self._recovery = JournalRecovery(state_directory)
        self._unsaved_monitored_times: list[MonitoredTime] = []
        self._save_due_s = 0.0

        self._disk_error_message: str | None = None
        # Corruption that an output's thread detected, for the writer thread to handle.
        self._pending_corruption: CorruptStateError | None = None
        self._is_slow = False
        self._is_closing = False
        self._has_opened = False

        self._thread = threading.Thread(
            target=self._run_writer, name="dasedge-journal", daemon=True
        )
        self._thread.start()
        with self._condition:
            self._is_slow = not self._condition.wait_for(lambda: self.revision, OPEN_TIMEOUT_S)
            # If the file opens later than this, its stored faults are obsolete, because the daemon
            # will already have evaluated their conditions again.
            self._persistent_fault_kinds = ()

    @property
    def settings(self) -> dict[str, Any]:
        """A snapshot of the settings table, including unsaved values. Reading takes no lock."""
        return self._settings.rows

    @property
    def dropped_count(self) -> int:
        """The number of unwritten records discarded since the last commit."""
        return self._event_log.dropped_count

    @property
    def error_message(self) -> str | None:
        """The reason why records are being released uncommitted, or None."""
        if self._disk_error_message:
            return self._disk_error_message
        return f"a write takes over {COMMIT_TIMEOUT_S:g} s" if self._is_slow else None

    @property
    def loss_message(self) -> str | None:
        """The fault message if the journal was replaced recently, or None."""
        return self._recovery.loss_message

    def write(self, records: list[Record]) -> list[Record]:
        """Queue `records` for commit and release, without waiting for the disk.

        Returns:
            Copies of the records with the fields `event` and `journalled`. In each alarm record,
            the persistent alarm id has replaced the incident number in `id`.
        """
        queued_records = [record | create_event_fields() for record in records]
        with self._condition:
            for record in queued_records:
                if record["type"] == "alarm":
                    record["id"] = self._id_allocator.resolve_id(
                        record["id"], record["state"], is_disk_writable=not self._disk_error_message
                    )
            self._event_log.append_records(queued_records)
            self.release_overdue()
            self._condition.notify_all()
        return queued_records

    def release_overdue(self) -> None:
        """Release the waiting records with `journalled: false` if the disk is failing or slow.

        Call this frequently, so that a blocked commit delays an alarm by little more than
        `COMMIT_TIMEOUT_S`.
        """
        with self._condition:
            unreleased_entries = self._event_log.unreleased_entries
            if not unreleased_entries:
                return
            wait_s = time.monotonic() - unreleased_entries[0].queued_at_s
            self._is_slow |= wait_s > COMMIT_TIMEOUT_S
            if self.error_message:
                self._event_log.release_uncommitted()
                self._increment_revision()

    def set_setting(self, key: str, value: object) -> None:
        """Update `settings` now, and queue the change for commit. None deletes the stored key."""
        self._settings.set_row(key, value)

    def add_monitored_times(self, times: Iterable[MonitoredTime]) -> None:
        """Queue `times` for commit. They are dropped if the queue is full."""
        with self._condition:
            if len(self._unsaved_monitored_times) < MAX_UNSAVED_MONITORED_TIMES:
                self._unsaved_monitored_times += times

    def wait_for_change(self, revision: int, timeout_s: float) -> None:
        """Block until the journal's revision differs from `revision`, for up to `timeout_s`.

        The revision changes when records are released, and when settings are committed or reloaded.
        """
        with self._condition:
            self._condition.wait_for(lambda: self.revision != revision, timeout_s)

    def flush(self) -> None:
        """Wait until every record is released and, if the disk allows, every setting is saved."""
        with self._condition:
            self._condition.wait_for(
                lambda: not self._has_urgent_change() or self.error_message, COMMIT_TIMEOUT_S
            )
        while self._event_log.unreleased_entries:
            self.wait_for_change(self.revision, POLL_INTERVAL_S)
            self.release_overdue()

    def read_undelivered_entries(self, output_name: str, max_count: int = 1) -> list[JournalEntry]:
        """Return the next `max_count` or fewer released entries for `output_name`, oldest first.

        The same entries are returned again until they are passed to `mark_delivered`.
        """
        with self._condition:
            cursor = self._event_log.cursors.rows[output_name]
            last_serial = self._event_log.last_serial
            released_entries = self._event_log.get_released_entries()

        entries: list[JournalEntry] = []
        if cursor < last_serial:
            try:
                events = read_events(self.state_directory, cursor, last_serial, max_count)
            except CorruptStateError as error:
                self._pending_corruption = error
            except DISK_ERRORS:
                pass  # The records that are in memory must still be delivered.
            else:
                entries = [JournalEntry(record, serial) for serial, record in events]
                # Skip the events that are no longer in the file, since they cannot be delivered.
                skipped_to_serial = (entries[0].serial or 0) - 1 if entries else last_serial
                with self._condition:
                    self._event_log.advance_cursor(output_name, skipped_to_serial)

        entries += (entry for entry in released_entries if output_name not in entry.delivered_to)
        return entries[:max_count]

    def mark_delivered(self, output_name: str, entry: JournalEntry) -> None:
        """Record that `output_name` has delivered `entry`, and advance its cursor if possible."""
        with self._condition:
            self._event_log.mark_delivered(output_name, entry)

    def get_unwritten_records(self) -> list[Record]:
        """Return the records that have not been committed, oldest first."""
        with self._condition:
            return [entry.record for entry in self._event_log.unwritten_entries]

    def close(self) -> None:
        """Attempt a final commit and stop the writer thread, within `CLOSE_TIMEOUT_S`."""
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _has_urgent_change(self) -> bool:
        """Return whether a setting, session or result is unsaved. These skip `_save_due_s`."""
        return bool(
            self._settings.unsaved_rows
            or self.sessions.unsaved_rows
            or self.commands.unsaved_results
        )

    def _increment_revision(self) -> None:
        """Wake the threads that are waiting for a change. The caller holds the lock."""
        self.revision += 1
        self._condition.notify_all()

    # The remaining methods run in the writer thread.

    def _run_writer(self) -> None:
        is_final_pass = False
        while not is_final_pass:
            with self._condition:
                if self.revision:
                    self._condition.wait_for(
                        lambda: self._event_log.unreleased_entries or self._is_closing,
                        POLL_INTERVAL_S,
                    )
                is_final_pass = self._is_closing
            is_save_due = is_final_pass or time.monotonic() >= self._save_due_s
            if is_save_due or not self._disk_error_message:
                self._try_sync_file(is_save_due)

        if self._file:
            with suppress(*DISK_ERRORS):
                self._file.close()
                self._id_allocator.release_unused_ids()

    def _try_sync_file(self, is_save_due: bool) -> None:
        """Call `_sync_file`, replace the file if it is corrupt, and record any disk error."""
        error_message = None
        try:
            try:
                self._sync_file(is_save_due)
            except CorruptStateError as error:
                self._quarantine_file(str(error))
                self._sync_file(is_save_due=True)
        except DISK_ERRORS as error:
            error_message = getattr(error, "strerror", None) or str(error)
            self._save_due_s = time.monotonic() + RETRY_INTERVAL_S

        with self._condition:
            self._disk_error_message = error_message
            self.release_overdue()
            # The constructor waits for the end of the first attempt, whether or not it succeeds.
            if not self.revision:
                self._increment_revision()

    def _sync_file(self, is_save_due: bool) -> None:
        """Open the file if necessary, load other processes' changes, and commit queued changes."""
        if corruption := self._pending_corruption:
            self._pending_corruption = None
            raise corruption
        file = self._file or self._open_file()
        file.check_file_identity()

        if client_state := file.read_client_state_if_changed():
            with self._condition:
                self._load_client_state(client_state)
                if self.revision:
                    self._increment_revision()

        is_urgent = self._event_log.unreleased_entries or self._has_urgent_change()
        has_changes = self._event_log.cursors.unsaved_rows or self._unsaved_monitored_times
        # After an error, a commit is attempted even with nothing to save, to detect recovery.
        if is_urgent or (is_save_due and (has_changes or self.error_message)):
            self._commit_changes(file)

    def _load_client_state(self, client_state: ClientState) -> None:
        """Load the settings, and then the commands that report them. The caller holds the lock."""
        self._settings.load_rows(client_state.settings)
        self.commands.load_commands(client_state.commands)

    def _commit_changes(self, file: JournalFile) -> None:
        """Commit a snapshot of the queues. The lock is not held while the disk is accessed."""
        self._id_allocator.reserve_ids()
        event_log = self._event_log
        started_s = time.monotonic()
        with self._condition:
            entries = dict(enumerate(event_log.unwritten_entries, event_log.last_serial + 1))
            batch = Batch(
                records={serial: entry.record for serial, entry in entries.items()},
                settings=dict(self._settings.unsaved_rows),
                sessions=dict(self.sessions.unsaved_rows),
                cursors=dict(event_log.cursors.unsaved_rows),
                command_results=dict(self.commands.unsaved_results),
                monitored_times=list(self._unsaved_monitored_times),
                prune_to_serial=event_log.choose_prune_serial(),
            )

        file.commit_batch(batch)

        with self._condition:
            self._settings.mark_saved(batch.settings)
            self.sessions.mark_saved(batch.sessions)
            self.commands.mark_saved(batch.command_results)
            del self._unsaved_monitored_times[: len(batch.monitored_times)]
            event_log.cursors.mark_saved(batch.cursors)
            event_log.mark_committed(entries, batch.prune_to_serial)

            self._save_due_s = time.monotonic() + RETRY_INTERVAL_S
            self._is_slow = self._is_slow and time.monotonic() - started_s > COMMIT_TIMEOUT_S
            self._disk_error_message = None
            self._increment_revision()

    def _open_file(self) -> JournalFile:
        """Open or create the file, and resume from the state that it stores."""
        self.state_directory.mkdir(parents=True, exist_ok=True)
        max_recorded_id = find_max_recorded_id(self.state_directory)
        if not self.revision and not self.loss_message:
            check_file_presence(self.state_directory, has_recorded_ids=max_recorded_id is not None)

        file = JournalFile(self.state_directory)
        try:
            stored_state = file.read_stored_state()
        except BaseException:
            file.close()
            raise

        # If every record of the used ids is lost, resume from the Unix time in seconds, which is
        # higher than any of them.
        are_ids_lost = self.loss_message and max_recorded_id is None
        fallback_id = int(self._opened_wall_s) if are_ids_lost else 0
        last_id = max(stored_state.last_alarm_id, max_recorded_id or 0, fallback_id)
        self._id_allocator.resume_after_id(last_id)

        with self._condition:
            self._file = file
            for table in (self._settings, self.sessions, self._event_log.cursors):
                table.mark_all_unsaved()
            self.sessions.load_rows(stored_state.sessions)
            self.commands.discard_non_durable(stored_state.client_state.commands)
            self._load_client_state(stored_state.client_state)
            if not self._has_opened:
                self._has_opened = True
                self._event_log.resume_log(stored_state.last_serial, stored_state.cursors)
                self._close_interrupted_records(stored_state.open_records)

        self._commit_changes(file)
        return file

    def _close_interrupted_records(self, open_records: list[Record]) -> None:
        """Queue an `end` or `clear` for each of `open_records`, except for persistent faults."""
        for record in reversed(open_records):
            if record.get("kind") in self._persistent_fault_kinds:
                self.persisted_faults[record["kind"]] = record["message"]
            else:
                closing_record = build_closing_record(record, self._opened_wall_s)
                self._event_log.prepend_released_record(closing_record)

    def _quarantine_file(self, reason: str) -> None:
        """Close and move the corrupt file, so that the next sync creates a new one."""
        if self._file:
            with suppress(sqlite3.Error):
                self._file.close()
        self._file = None
        self._recovery.quarantine_journal(reason)
