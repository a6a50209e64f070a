"""Passes commands from other processes to the daemon, through the journal's `commands` table.

A command whose client waits for the result has a deadline on the machine's monotonic clock, which
all processes share. The daemon checks it in memory, so the command cannot run late even if its
client was killed or the disk hides its withdrawal. A command without a deadline is durable: it
stays in the table until a daemon completes it.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from edge.core.errors import CommandTimeoutError, StateError
from edge.storage.database import encode_json
from edge.storage.transactions import open_for_reading, open_transaction

COMMISSION_COMMAND = "commission"
SAVE_MONITORED_TIME_COMMAND = "save watched"
# This command is durable, and its arguments are a change record.
PUBLISH_CHANGE_COMMAND = "publish change"

RESULT_POLL_INTERVAL_S = 0.05
# How long a client waits after the deadline for the commit of a result that met the deadline.
RESULT_COMMIT_TIMEOUT_S = 2.0
# The row of a client that was killed is deleted once its deadline is this old.
ABANDONED_COMMAND_AGE_S = 60.0


class Command(msgspec.Struct, frozen=True):
    """A request to the daemon. `deadline_s` is a `time.monotonic` time, or None if durable."""

    id: str
    kind: str
    arguments: dict[str, Any]
    deadline_s: float | None

    @property
    def has_expired(self) -> bool:
        """Whether the deadline has passed."""
        return self.deadline_s is not None and time.monotonic() >= self.deadline_s


def submit_command(
    state_directory: Path, kind: str, timeout_s: float, arguments: Mapping[str, Any] | None = None
) -> Any:
    """Submit a command to the daemon on `state_directory`, and return its decoded JSON result.

    The daemon can complete the command only within `timeout_s`. The call blocks for up to
    `RESULT_COMMIT_TIMEOUT_S` longer. The command is withdrawn however the call ends.

    Raises:
        CommandTimeoutError: No result arrived in time.
        StateError: The journal cannot be written, or a starting daemon discarded the command.
    """
    with open_transaction(state_directory) as database:
        abandoned_before_s = time.monotonic() - ABANDONED_COMMAND_AGE_S
        database.execute("DELETE FROM commands WHERE deadline_s < ?", [abandoned_before_s])
        deadline_s = time.monotonic() + timeout_s
        command_id = insert_command(database, kind, arguments or {}, deadline_s)

    try:
        while True:
            is_final_poll = time.monotonic() >= deadline_s + RESULT_COMMIT_TIMEOUT_S
            with open_for_reading(state_directory) as database:
                query = "SELECT result FROM commands WHERE id = ?"
                row = database.execute(query, [command_id]).fetchone()
                if row is None:
                    raise StateError(
                        f"the {kind} command was discarded, because the daemon restarted or "
                        "replaced its journal"
                    )
                if row[0] is not None:
                    return msgspec.json.decode(row[0])
            if is_final_poll:
                raise CommandTimeoutError(
                    f"the daemon reported no result for the {kind} command within {timeout_s:g} s, "
                    "so the command was withdrawn"
                )
            time.sleep(RESULT_POLL_INTERVAL_S)
    finally:
        # If the row cannot be deleted, its deadline still prevents a late run.
        with suppress(StateError), open_transaction(state_directory) as database:
            store_results(database, {command_id: None})


def insert_command(
    database: sqlite3.Connection,
    kind: str,
    arguments: Mapping[str, Any],
    deadline_s: float | None = None,
) -> str:
    """Add a command within the caller's transaction, and return its id."""
    # The id is random, so that it cannot match a command in a journal that has been replaced.
    command_id = os.urandom(8).hex()
    database.execute(
        "INSERT INTO commands (id, kind, arguments, deadline_s) VALUES (?, ?, ?, ?)",
        (command_id, kind, encode_json(arguments), deadline_s),
    )
    return command_id


def read_commands(database: sqlite3.Connection) -> list[Command]:
    """Return the commands that have no result, oldest first.

    Raises:
        msgspec.DecodeError: A row is corrupt.
    """
    rows = database.execute(
        "SELECT id, kind, arguments, deadline_s FROM commands WHERE result IS NULL ORDER BY rowid"
    )
    return [
        Command(
            id=command_id,
            kind=kind,
            arguments=msgspec.json.decode(arguments_json, type=dict[str, Any]),
            deadline_s=msgspec.convert(deadline_s, float | None),
        )
        for command_id, kind, arguments_json, deadline_s in rows
    ]


def store_results(database: sqlite3.Connection, results: Mapping[str, str | None]) -> None:
    """Store each JSON result, by command id, unless it was withdrawn. None deletes the command."""
    for command_id, result in results.items():
        if result is None:
            database.execute("DELETE FROM commands WHERE id = ?", [command_id])
        else:
            database.execute("UPDATE commands SET result = ? WHERE id = ?", (result, command_id))


class CommandQueue:
    """The daemon's in-memory copy of the pending commands. No method accesses the disk.

    Any thread may call `get_pending` and `complete_command`. The journal's writer thread calls the
    other methods while it holds `lock`.

    Attributes:
        unsaved_results: The uncommitted results, in the form that `store_results` takes.
    """

    def __init__(self, lock: threading.Condition) -> None:
        self._lock = lock
        # Each change replaces the dictionary, so it can be read without the lock.
        self._commands_by_kind: dict[str, list[Command]] = {}
        self.unsaved_results: dict[str, str | None] = {}

    def get_pending(self, kind: str) -> Sequence[Command]:
        """Return the commands of `kind` that can still be completed, oldest first.

        If there are none, the cost is one dictionary lookup.
        """
        commands = self._commands_by_kind.get(kind)
        return [command for command in commands if not command.has_expired] if commands else ()

    def complete_command(self, command: Command, result: object = None) -> bool:
        """Remove `command` from the queue, and queue its JSON-serialisable `result` for commit.

        The result is committed no earlier than the settings and records that were queued before it.

        Returns:
            False if the command has expired, was withdrawn or is already complete. The caller must
            then not apply the command's effect.
        """
        result_json = None if command.deadline_s is None else encode_json(result)
        with self._lock:
            commands = list(self.get_pending(command.kind))
            if command not in commands:
                return False
            commands.remove(command)
            self._commands_by_kind = self._commands_by_kind | {command.kind: commands}
            self.unsaved_results[command.id] = result_json
        return True

    def discard_non_durable(self, stored_commands: Iterable[Command]) -> None:
        """Queue the deletion of each of `stored_commands` that has a deadline."""
        for command in stored_commands:
            if command.deadline_s is not None:
                self.unsaved_results[command.id] = None

    def load_commands(self, stored_commands: Iterable[Command]) -> None:
        """Replace the pending commands with the `stored_commands` that have no unsaved result."""
        commands_by_kind: dict[str, list[Command]] = {}
        for command in stored_commands:
            if command.id not in self.unsaved_results:
                commands_by_kind.setdefault(command.kind, []).append(command)
        self._commands_by_kind = commands_by_kind

    def mark_saved(self, command_ids: Iterable[str]) -> None:
        """Record that the results of `command_ids` have been committed."""
        for command_id in command_ids:
            del self.unsaved_results[command_id]
