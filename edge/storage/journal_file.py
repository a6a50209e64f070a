"""The daemon's blocking operations on the journal's SQLite file.

Every operation may wait for the disk. Corruption is raised as `CorruptStateError`, so that
`Journal` can replace a corrupt file and retry after any other error.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from edge.core.errors import CorruptStateError
from edge.core.faults import Fault
from edge.core.records import CHANGE_RECORD_TYPES, Alarm, Record
from edge.storage import migrations
from edge.storage.alarm_ids import FIRST_RANDOM_ID
from edge.storage.command_queue import Command, read_commands, store_results
from edge.storage.database import (
    JOURNAL_FILE_NAME,
    connect_database,
    encode_json,
    put_setting,
    read_settings,
)

BUSY_TIMEOUT_S = 1.0
# A larger file is not checked at startup. Its corruption is detected when a query reaches it.
MAX_INTEGRITY_CHECK_BYTES = 32 << 20
# Substrings of the SQLite errors that the disk or another program causes. Any other error is
# treated as corruption.
TRANSIENT_ERROR_SUBSTRINGS = (
    "locked",
    "disk is full",
    "disk I/O",
    "unable to open",
    "locking protocol",
)
# A record with `notify` set clears the alarm's acknowledgement. An `info` alarm needs none.
UPSERT_ALARM_SQL = """
INSERT INTO alarms (id, state, time, label, zone, record, acknowledged)
VALUES (:id, :state, :time, :label, :zone, :record, CASE :severity WHEN 'info' THEN :time END)
ON CONFLICT (id) DO UPDATE SET state = :state, label = :label, zone = :zone, record = :record,
    acknowledged = CASE WHEN :notify THEN NULL ELSE acknowledged END
"""
# A new span is merged into the stored span that it follows, if both start on the same UTC day and
# their monitored fractions differ by less than 0.05.
EXTEND_MONITORED_SPAN_SQL = """
UPDATE OR IGNORE watched_spans SET until_s = :until_s, armed_s = armed_s + :armed_s,
    watched_s = watched_s + :watched_s, mean_watched_s = mean_watched_s + :mean_watched_s
WHERE zone = :zone AND until_s = :since_s
    AND date(since_s, 'unixepoch') = date(:since_s, 'unixepoch')
    AND abs(mean_watched_s / (until_s - since_s) - :mean_watched_s / (:until_s - :since_s)) < 0.05
"""
INSERT_MONITORED_SPAN_SQL = "INSERT OR IGNORE INTO watched_spans VALUES (?, ?, ?, ?, ?, ?)"
LATEST_FAULTS_SQL = "SELECT max(serial) FROM events WHERE fault IS NOT NULL GROUP BY fault"
PRUNE_EVENTS_SQL = f"DELETE FROM events WHERE serial <= ? AND serial NOT IN ({LATEST_FAULTS_SQL})"


class MonitoredTime(NamedTuple):
    """How long one zone was armed and monitored between the Unix times `since_s` and `until_s`.

    The fields are the columns of the `watched_spans` table.
    """

    zone: str
    since_s: float
    until_s: float
    armed_s: float
    watched_s: float
    """The armed time during which all of the zone's channels were monitored."""
    mean_watched_s: float
    """The armed time during which a channel was monitored, averaged over the zone's channels."""


class Session(NamedTuple):
    """A console session. The fields are columns of the `sessions` table."""

    operator: str
    expires_at_s: float
    """The Unix time at which the session expires."""


class Batch(NamedTuple):
    """The changes of one transaction. In each mapping, a value of None deletes its key."""

    records: Mapping[int, Record]
    """The records to append to the event log, by serial. Alarms and changes are also written to
    their own tables."""
    settings: Mapping[str, Any]
    sessions: Mapping[str, Session | None]
    cursors: Mapping[str, int | None]
    command_results: Mapping[str, str | None]
    monitored_times: Sequence[MonitoredTime]
    prune_to_serial: int | None
    """If not None, the events up to and including this serial are deleted, except for the latest
    record of each fault kind."""


class ClientState(NamedTuple):
    """The contents of the tables through which other processes communicate with the daemon."""

    settings: dict[str, Any]
    commands: list[Command]


class StoredState(NamedTuple):
    """The state from which the daemon resumes."""

    last_alarm_id: int
    """The highest sequential alarm id, or 0."""
    last_serial: int
    open_records: list[Record]
    """The latest record of each open alarm and of each open fault."""
    sessions: dict[str, Session]
    """The sessions by key, oldest first."""
    cursors: dict[str, int]
    client_state: ClientState


class _CommonFields(msgspec.Struct):
    """The fields that every stored record must have, in addition to those of its type."""

    type: str
    event: str
    time: str


class JournalFile:
    """The daemon's connection to the journal in `state_directory`, which it creates if necessary.

    A journal with an earlier schema is readable at once, and is migrated before the first commit.
    While its backup or migration fails, each commit fails and the file is unchanged.

    Its methods raise `CorruptStateError` for corruption. Any other error may be transient.
    """

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / JOURNAL_FILE_NAME
        self._data_version: int | None = None
        with _translate_corruption_errors(self._path):
            self._database = connect_database(state_directory, BUSY_TIMEOUT_S)
        self._has_overlay = False
        self._has_backup = False
        self._inode = self._path.stat().st_ino

    def close(self) -> None:
        """Close the connection."""
        self._database.close()

    def check_file_identity(self) -> None:
        """Raise `CorruptStateError` if the file has been deleted, emptied or replaced.

        SQLite does not detect this, and would continue to write to the file that it opened.
        """
        try:
            stat = self._path.stat()
        except FileNotFoundError:
            raise CorruptStateError("the file was deleted") from None
        if stat.st_ino != self._inode or not stat.st_size:
            raise CorruptStateError("the file was emptied or replaced")

    def read_stored_state(self) -> StoredState:
        """Check the file's integrity, and read it. Call this once, before any other query."""
        database = self._database
        with _translate_corruption_errors(self._path):
            is_small = self._path.stat().st_size <= MAX_INTEGRITY_CHECK_BYTES
            if is_small and self._query_scalar("PRAGMA quick_check(1)") != "ok":
                raise ValueError("the file fails SQLite's quick_check")
            self._has_overlay = migrations.needs_migration(database)
            if self._has_overlay:
                migrations.create_overlay(database)

            last_id = self._query_scalar(f"SELECT max(id) FROM alarms WHERE id < {FIRST_RANDOM_ID}")
            session_rows = database.execute("SELECT * FROM sessions ORDER BY rowid")
            sessions = {key: fields for key, *fields in session_rows}
            cursors = dict(database.execute("SELECT output, serial FROM delivery_cursors"))
            return StoredState(
                last_alarm_id=int(last_id or 0),
                last_serial=self._query_scalar("SELECT max(serial) FROM events") or 0,
                open_records=self._read_open_records(),
                sessions=msgspec.convert(sessions, dict[str, Session]),
                cursors=msgspec.convert(cursors, dict[str, int]),
                client_state=self._read_client_state(),
            )

    def read_client_state_if_changed(self) -> ClientState | None:
        """Return the state, or None if no other connection has committed since it was last read."""
        with _translate_corruption_errors(self._path):
            if self._query_scalar("PRAGMA data_version") == self._data_version:
                return None
            return self._read_client_state()

    def commit_batch(self, batch: Batch) -> None:
        """Write `batch` in one transaction, after migrating the journal if necessary."""
        # Encode first, so that an encoding error is not reported as corruption of the file.
        encoded_records = {serial: encode_json(record) for serial, record in batch.records.items()}
        if self._has_overlay:
            self._migrate_file()

        with _translate_corruption_errors(self._path), self._database as database:
            for serial, record in batch.records.items():
                self._insert_record(serial, record, encoded_records[serial])

            # The random "saves" value makes every commit write to the disk, so that a successful
            # retry shows that the disk works.
            for key, value in {**batch.settings, "saves": os.urandom(4).hex()}.items():
                put_setting(database, key, value)
            for key, session in batch.sessions.items():
                if session is None:
                    database.execute("DELETE FROM sessions WHERE key = ?", [key])
                else:
                    database.execute("REPLACE INTO sessions VALUES (?, ?, ?)", (key, *session))
            database.executemany(
                "REPLACE INTO delivery_cursors VALUES (?, ?)", batch.cursors.items()
            )
            database.execute("DELETE FROM delivery_cursors WHERE serial IS NULL")
            store_results(database, batch.command_results)

            for span in batch.monitored_times:
                if not database.execute(EXTEND_MONITORED_SPAN_SQL, span._asdict()).rowcount:
                    database.execute(INSERT_MONITORED_SPAN_SQL, span)

            if batch.prune_to_serial is not None:
                database.execute(PRUNE_EVENTS_SQL, [batch.prune_to_serial])

    def _migrate_file(self) -> None:
        """Back up and migrate the file through a second connection, and then drop the overlay."""
        state_directory = self._path.parent
        with (
            _translate_corruption_errors(self._path),
            closing(connect_database(state_directory, BUSY_TIMEOUT_S, mode="rw")) as database,
        ):
            # A retry reuses the backup, because nothing is written before the migration succeeds.
            if not self._has_backup:
                migrations.back_up_database(database, state_directory)
                self._has_backup = True
            migrations.apply_migrations(database)
            migrations.drop_overlay(self._database)
        self._has_overlay = False
        self._data_version = None

    def _read_open_records(self) -> list[Record]:
        queries = (
            "SELECT record FROM alarms WHERE state != 'end'",
            f"SELECT record FROM events WHERE serial IN ({LATEST_FAULTS_SQL})",
        )
        records = []
        for query in queries:
            rows = self._database.execute(query)
            records += [_decode_record(record_json) for (record_json,) in rows]
        return [record for record in records if record["state"] != "clear"]

    def _read_client_state(self) -> ClientState:
        data_version = self._query_scalar("PRAGMA data_version")
        # Read the commands first, so that the settings include every change that they report.
        commands = read_commands(self._database)
        client_state = ClientState(read_settings(self._database), commands)
        self._data_version = data_version
        return client_state

    def _insert_record(self, serial: int, record: Record, record_json: str) -> None:
        database = self._database
        fault_kind = record.get("kind")
        database.execute("INSERT INTO events VALUES (?, ?, ?)", (serial, fault_kind, record_json))
        if record["type"] == "alarm":
            database.execute(
                UPSERT_ALARM_SQL, {"severity": None} | record | {"record": record_json}
            )
        # The `annotations` table already has each annotation of an alarm.
        elif record["type"] != "fault" and not record.get("ids"):
            database.execute("INSERT INTO changes VALUES (?, ?)", (record["time"], record_json))

    def _query_scalar(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]


def read_events(
    state_directory: Path, after_serial: int, last_serial: int, max_count: int
) -> list[tuple[int, Record]]:
    """Return up to `max_count` (serial, record) pairs with `after_serial < serial <= last_serial`.

    The query uses a separate connection, so that a commit in progress does not block it.

    Raises:
        CorruptStateError: The file or one of the records is corrupt.
    """
    query = "SELECT serial, record FROM events WHERE serial > ? AND serial <= ? LIMIT ?"
    with (
        _translate_corruption_errors(state_directory / JOURNAL_FILE_NAME),
        closing(connect_database(state_directory, BUSY_TIMEOUT_S, mode="rw")) as database,
    ):
        rows = database.execute(query, (after_serial, last_serial, max_count))
        return [(serial, _decode_record(record_json)) for serial, record_json in rows]


def _decode_record(record_json: str) -> Record:
    """Decode a stored record, and validate its fields against the schema of its type."""
    record = msgspec.json.decode(record_json)
    record_type = msgspec.convert(record, _CommonFields).type
    if record_type == "fault":
        msgspec.convert(record, Fault)
    elif record_type not in CHANGE_RECORD_TYPES:
        msgspec.convert(record, Alarm)
        record.setdefault("zone", None)
    return record


@contextmanager
def _translate_corruption_errors(path: Path) -> Iterator[None]:
    """Convert database and decoding errors to `CorruptStateError`, unless they may be transient."""
    try:
        yield
    except (sqlite3.DatabaseError, msgspec.DecodeError, ValueError, TypeError) as error:
        message = str(error)
        # A "readonly" error indicates corruption only if the permissions allow writing.
        if "readonly" in message and not _is_database_writable(path):
            raise
        if any(substring in message for substring in TRANSIENT_ERROR_SUBSTRINGS):
            raise
        raise CorruptStateError(message) from error


def _is_database_writable(path: Path) -> bool:
    """Return whether the database at `path`, its WAL files and its directory are all writable."""
    required_paths = (path.parent, *path.parent.glob(f"{path.name}*"))
    return all(os.access(required_path, os.W_OK) for required_path in required_paths)
