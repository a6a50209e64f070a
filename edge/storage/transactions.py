"""Opens the journal for every client except the daemon's `Journal`.

A query never modifies the file, whatever its schema version. A write needs the current schema, so
it first migrates a journal that no daemon is using.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from edge.core.errors import StateError, WriteError
from edge.storage import migrations
from edge.storage.database import JOURNAL_FILE_NAME, connect_database
from edge.storage.state_directory import is_state_locked

BUSY_TIMEOUT_S = 5.0


@contextmanager
def open_for_reading(state_directory: Path) -> Iterator[sqlite3.Connection]:
    """Open the existing journal in `state_directory` for queries against the current schema.

    Raises:
        StateError: The journal does not exist, or it cannot be read.
    """
    with _connect_client(state_directory) as database:
        if migrations.needs_migration(database):
            migrations.create_overlay(database)
        yield database


@contextmanager
def open_transaction(state_directory: Path) -> Iterator[sqlite3.Connection]:
    """Open the existing journal in `state_directory` for one write transaction.

    The transaction is committed when the block ends, or rolled back if the block raises.

    Raises:
        StateError: The journal does not exist, or it cannot be read, migrated or written.
    """
    with _connect_client(state_directory) as database:
        if migrations.needs_migration(database):
            # A daemon of an earlier release would stop delivering records from a migrated journal.
            if is_state_locked(state_directory):
                raise StateError(
                    f"{state_directory}: the running daemon has not migrated the journal to "
                    f"version {migrations.SCHEMA_VERSION}; restart it, or resolve its "
                    "journal_failing fault"
                )
            migrations.back_up_database(database, state_directory)
            migrations.apply_migrations(database)
        with database:
            # The lock is taken first, so that what the block reads cannot change before it writes.
            database.execute("BEGIN IMMEDIATE")
            yield database


@contextmanager
def _connect_client(state_directory: Path) -> Iterator[sqlite3.Connection]:
    """Connect to the existing journal, and convert the block's database errors to `StateError`."""
    path = state_directory / JOURNAL_FILE_NAME
    try:
        if not path.is_file():
            raise StateError(f"{state_directory}: contains no journal ({JOURNAL_FILE_NAME})")
        # If SQLite cannot create its WAL and shared-memory files, it can read the database only
        # with the `immutable` option.
        is_immutable = not os.access(state_directory, os.W_OK) and not Path(f"{path}-wal").exists()
        mode = "ro&immutable=1" if is_immutable else "rw"
        with closing(connect_database(state_directory, BUSY_TIMEOUT_S, mode)) as database:
            yield database
    except (
        sqlite3.Error,
        PermissionError,
        OverflowError,
        ValueError,
        WriteError,
        msgspec.DecodeError,
    ) as error:
        raise StateError(f"{path}: {error}") from error
