"""Writes operators' acknowledgements, verdicts, notes, suppressions and spans to the journal.

The commands and the console write directly to the database, so an annotation does not depend on a
running daemon. The daemon receives suppressions by polling the settings table. Every
acknowledgement, verdict and note is also appended to a history, and is delivered by the outputs.
"""

import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from edge.alarms.arming import OperatorSuppression
from edge.core.clock import ClockReading, Clocks, format_utc_time
from edge.core.errors import StateError
from edge.core.records import Record, build_suppression_record
from edge.storage.command_queue import PUBLISH_CHANGE_COMMAND, insert_command
from edge.storage.database import (
    SUPPRESSION_PREFIX,
    ZONES_KEY,
    encode_json,
    put_setting,
    read_settings,
)
from edge.storage.labelled_spans import LabelledSpan, get_span_path
from edge.storage.transactions import open_transaction

MAX_SUPPRESSION_MINUTES = 30 * 24 * 60
BATCH_SIZE = 5000
# SQLite's busy handler sleeps for up to 0.1 s, so a shorter pause could starve the daemon.
BATCH_PAUSE_S = 0.12

TextUpdate = str | None | UnsetType
"""The new value of a text field. None clears the field, and UNSET leaves it unchanged."""


class Annotator:
    """Writes annotations to the journal in `state_directory`, attributed to `operator`.

    It works whether or not a daemon is running. Each change is one transaction: it applies all of
    its changes, or applies none and raises `StateError`.
    """

    def __init__(self, state_directory: Path, operator: str | None = None) -> None:
        self._state_directory = state_directory
        self.operator = operator

    def acknowledge_alarms(self, alarm_ids: Sequence[int]) -> None:
        """Acknowledge each of `alarm_ids`. An existing acknowledgement is left unchanged."""
        with open_transaction(self._state_directory) as database:
            self._acknowledge_alarms(database, alarm_ids)

    def acknowledge_in_batches(self, alarm_ids: Sequence[int]) -> None:
        """Acknowledge any number of alarms, in transactions that leave the daemon time to write."""
        for start_index in range(0, len(alarm_ids), BATCH_SIZE):
            if start_index:
                time.sleep(BATCH_PAUSE_S)
            self.acknowledge_alarms(alarm_ids[start_index : start_index + BATCH_SIZE])

    def set_verdicts(
        self,
        verdicts: Mapping[int, str | None],
        label: TextUpdate = UNSET,
        note: TextUpdate = UNSET,
    ) -> None:
        """Set or remove verdicts, and acknowledge each alarm that gets one.

        Args:
            verdicts: "true" or "nuisance" for each alarm id, or None to remove its verdict.
            label: The true label of the alarms that get a verdict, which is stripped and
                case-folded. Unless it is a non-blank string, their true label is cleared.
            note: The new note of all the alarms.
        """
        true_label = None
        if isinstance(label, str):
            true_label = label.strip().casefold() or None

        with open_transaction(self._state_directory) as database:
            _validate_alarm_ids(database, verdicts)
            self._acknowledge_alarms(database, [key for key, value in verdicts.items() if value])
            for alarm_id, verdict in verdicts.items():
                columns = {"verdict": verdict, "true_label": true_label if verdict else None}
                _update_row(database, "alarms", alarm_id, columns)
                _set_operator(database, alarm_id, "judged_by", self.operator if verdict else None)
                self._append_annotation(database, [alarm_id], "verdict", **columns)
                if note is not UNSET:
                    self._replace_note(database, alarm_id, note)

    def write_note(
        self, alarm_id: int, note: str | None, expected_note: TextUpdate = UNSET
    ) -> None:
        """Set the note of alarm `alarm_id`, or clear it if `note` is empty or None.

        If `expected_note` is given, the stored note must equal either it or `note`. That prevents
        an operator from overwriting another operator's edit without having seen it.

        Raises:
            StateError: The alarm does not exist, or it has a different note.
        """
        with open_transaction(self._state_directory) as database:
            _validate_alarm_ids(database, [alarm_id])
            accepted_notes = (expected_note or None, note or None)
            if expected_note is not UNSET and _read_note(database, alarm_id) not in accepted_notes:
                raise StateError(f"the note of alarm {alarm_id} has changed since it was read")
            self._replace_note(database, alarm_id, note)

    def suppress_zone(
        self, zone: str, minutes: float, reason: str = "", should_replace: bool = True
    ) -> bool:
        """Suppress a zone's alarms, or lift its suppression.

        Args:
            zone: The name of the zone.
            minutes: The duration, starting now. Zero lifts the suppression.
            reason: The text that is stored with the suppression and its change record.
            should_replace: Whether a suppression that is still active may be replaced.

        Returns:
            False if `minutes` is zero and there was no active suppression to lift, else True.

        Raises:
            StateError: The site has no such zone, or the zone is already suppressed and
                `should_replace` is false.
        """
        clocks = Clocks()
        now = ClockReading(clocks.get_wall_time_s(), clocks.get_uptime_s(), clocks.get_boot_id())
        key = SUPPRESSION_PREFIX + zone

        with open_transaction(self._state_directory) as database:
            settings = read_settings(database)
            previous: OperatorSuppression | None = settings.get(key)
            # A suppression can still be lifted after its zone has been renamed.
            if zone not in settings.get(ZONES_KEY, ()) and (minutes or not previous):
                raise StateError(f"the site has no zone named {zone!r}")
            was_suppressed = (
                previous is not None
                and previous.created_at.wall_s + previous.duration_s > now.wall_s
            )
            if minutes and was_suppressed and not should_replace:
                raise StateError(
                    f"zone {zone!r} is already suppressed; "
                    "replace the existing suppression, or leave it unchanged"
                )

            suppression = OperatorSuppression(
                zone=zone,
                duration_s=60 * minutes,
                reason=reason,
                created_at=now,
                operator=self.operator,
            )
            put_setting(database, key, suppression if minutes else None)
            if minutes or was_suppressed:
                insert_command(database, PUBLISH_CHANGE_COMMAND, _build_change_record(suppression))
        return bool(minutes or was_suppressed)

    def add_span(self, span: LabelledSpan) -> int:
        """Store `span`, with its label stripped and case-folded, and return its new id."""
        span = replace(span, label=span.label.strip().casefold(), operator=self.operator)
        with open_transaction(self._state_directory) as database:
            cursor = database.execute("INSERT INTO spans (span) VALUES (?)", [encode_json(span)])
            return cursor.lastrowid or 0

    def remove_span(self, span_id: int) -> None:
        """Delete the labelled span `span_id`, and its clip if it has one."""
        with open_transaction(self._state_directory) as database:
            if not database.execute("DELETE FROM spans WHERE id = ?", [span_id]).rowcount:
                raise StateError(f"the journal has no labelled span {span_id}")
            get_span_path(self._state_directory, span_id).unlink(missing_ok=True)

    def _acknowledge_alarms(self, database: sqlite3.Connection, alarm_ids: Iterable[int]) -> None:
        alarm_ids = list(dict.fromkeys(alarm_ids))
        _validate_alarm_ids(database, alarm_ids)
        now = format_utc_time(time.time())
        statement = "UPDATE alarms SET acknowledged = ? WHERE id = ? AND acknowledged IS NULL"
        new_ids = [key for key in alarm_ids if database.execute(statement, (now, key)).rowcount]
        for alarm_id in new_ids:
            _set_operator(database, alarm_id, "acknowledged_by", self.operator)
        if new_ids:
            self._append_annotation(database, new_ids, "acknowledge")

    def _replace_note(self, database: sqlite3.Connection, alarm_id: int, note: str | None) -> None:
        if (note or None) != _read_note(database, alarm_id):
            _update_row(database, "alarms", alarm_id, {"note": note or None})
            self._append_annotation(database, [alarm_id], "note", note=note or None)

    def _append_annotation(
        self, database: sqlite3.Connection, alarm_ids: list[int], action: str, **values: str | None
    ) -> None:
        """Add the annotation to the history of each alarm, and queue one record for the outputs."""
        columns = {
            "time": format_utc_time(time.time()),
            "operator": self.operator,
            "action": action,
        }
        columns |= values
        database.executemany(
            f"INSERT INTO annotations (alarm_id, {', '.join(columns)}) "
            f"VALUES (?{', ?' * len(columns)})",
            [(alarm_id, *columns.values()) for alarm_id in alarm_ids],
        )
        record = {"type": "annotation", "ids": alarm_ids, **columns}
        insert_command(database, PUBLISH_CHANGE_COMMAND, record)


def _validate_alarm_ids(database: sqlite3.Connection, alarm_ids: Iterable[int]) -> None:
    for alarm_id in alarm_ids:
        if not database.execute("SELECT 1 FROM alarms WHERE id = ?", [alarm_id]).fetchone():
            raise StateError(f"the journal has no alarm {alarm_id}")


def _read_note(database: sqlite3.Connection, alarm_id: int) -> str | None:
    return (
        database.execute("SELECT note FROM alarms WHERE id = ?", [alarm_id]).fetchone()[0] or None
    )


def _set_operator(
    database: sqlite3.Connection, alarm_id: int, column: str, name: str | None
) -> None:
    database.execute("INSERT OR IGNORE INTO operators (id) VALUES (?)", [alarm_id])
    _update_row(database, "operators", alarm_id, {column: name})


def _update_row(
    database: sqlite3.Connection, table: str, row_id: int, columns: Mapping[str, object]
) -> None:
    for column, value in columns.items():
        database.execute(f"UPDATE {table} SET {column} = ? WHERE id = ?", (value, row_id))


def _build_change_record(suppression: OperatorSuppression) -> Record:
    """Build the record that reports `suppression`. A zero `duration_s` is reported as lifted."""
    start_s = suppression.created_at.wall_s
    if suppression.duration_s:
        state = "start"
        until = format_utc_time(start_s + suppression.duration_s)
    else:
        state = "lifted"
        until = None

    record = build_suppression_record(
        state, suppression.zone, suppression.reason, source="operator", until=until
    )
    return record | {"time": format_utc_time(start_s), "operator": suppression.operator}
