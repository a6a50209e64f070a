"""Defines the journal's schema as one ordered list of migrations, and applies them.

SQLite's `user_version` is the number of migrations that a journal has had. To change the schema,
append a migration. Never edit one that has been released.

A journal that cannot be migrated, because it is read-only or its disk is full, must stay readable.
`create_overlay` therefore applies the pending migrations to temporary tables in memory, so that
every query is written only for the current schema.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from edge.core.errors import StateError, WriteError
from edge.core.files import get_free_bytes, open_atomic

BACKUP_FILE_NAME = "journal-version-{version}.sqlite"
# The free space that a backup must leave for the migration and for new records.
BACKUP_MARGIN_BYTES = 8 << 20


class Migration(NamedTuple):
    """The changes from one schema version to the next."""

    tables: Mapping[str, str]
    """The definition of each new table, by name. A table that already exists is left unchanged."""
    statements: tuple[str, ...] = ()
    """The SQL that runs after the tables are created."""
    modified_tables: tuple[str, ...] = ()
    """The earlier tables that `statements` modify, which an overlay copies into memory."""


MIGRATIONS = (
    # Version 1. `alarms` has the latest record of each alarm. `events` is the log that the outputs
    # deliver.
    Migration(
        tables={
            "alarms": """(
                serial INTEGER PRIMARY KEY, id INTEGER UNIQUE, state TEXT, time TEXT, label TEXT,
                zone TEXT, record TEXT, acknowledged TEXT, verdict TEXT, true_label TEXT, note TEXT
            )""",
            "events": "(serial INTEGER PRIMARY KEY AUTOINCREMENT, fault TEXT, record TEXT)",
            "settings": "(key TEXT PRIMARY KEY, value TEXT)",
        },
        statements=(
            "CREATE INDEX IF NOT EXISTS open_alarms ON alarms (state) WHERE state != 'end'",
            "CREATE INDEX IF NOT EXISTS unacknowledged ON alarms (serial) "
            "WHERE acknowledged IS NULL",
            "CREATE INDEX IF NOT EXISTS faults ON events (fault) WHERE fault IS NOT NULL",
        ),
    ),
    # Version 2. A version 1 journal from release 0.3.0 may already have any of these tables.
    Migration(
        tables={
            "changes": "(time TEXT, record TEXT)",
            "operators": "(id INTEGER PRIMARY KEY, acknowledged_by TEXT, judged_by TEXT)",
            "spans": "(id INTEGER PRIMARY KEY AUTOINCREMENT, span TEXT)",
            "watched_spans": """(
                zone TEXT, since_s REAL, until_s REAL, armed_s REAL, watched_s REAL,
                mean_watched_s REAL, PRIMARY KEY (zone, until_s)
            ) WITHOUT ROWID""",
        },
    ),
    # Version 3 moves commands, sessions and delivery cursors out of `settings`. Commands and
    # sessions are ordered by rowid. Requests whose client has exited are discarded.
    Migration(
        tables={
            "commands": """(
                id TEXT PRIMARY KEY, kind TEXT, arguments TEXT, deadline_s REAL, result TEXT
            )""",
            "delivery_cursors": "(output TEXT PRIMARY KEY, serial INTEGER)",
            "sessions": "(key TEXT PRIMARY KEY, operator TEXT, expires_at_s REAL)",
        },
        statements=(
            """INSERT INTO commands (id, kind, arguments)
            SELECT key, 'publish change', value FROM settings
            WHERE key GLOB 'pending:*' AND value != 'null' ORDER BY key""",
            """INSERT INTO delivery_cursors
            SELECT substr(key, length('delivered:') + 1), value FROM settings
            WHERE key GLOB 'delivered:*'""",
            """INSERT INTO sessions
            SELECT substr(key, length('session:') + 1),
                json_extract(value, '$[0]'), json_extract(value, '$[1]')
            FROM settings WHERE key GLOB 'session:*' ORDER BY rowid""",
            """DELETE FROM settings
            WHERE key GLOB 'pending:*' OR key GLOB 'delivered:*' OR key GLOB 'session:*'
                OR key IN ('commission', 'save watched')""",
        ),
        modified_tables=("settings",),
    ),
    # Version 4 adds an append-only history of annotations. The columns of `alarms` and `operators`
    # retain the latest values. Earlier verdicts and notes have no time.
    Migration(
        tables={
            "annotations": """(
                serial INTEGER PRIMARY KEY, alarm_id INTEGER, time TEXT, operator TEXT,
                action TEXT, verdict TEXT, true_label TEXT, note TEXT
            )""",
        },
        statements=(
            """INSERT INTO annotations (alarm_id, time, operator, action)
            SELECT id, acknowledged, acknowledged_by, 'acknowledge'
            FROM alarms LEFT JOIN operators USING (id)
            WHERE acknowledged IS NOT NULL AND json_extract(record, '$.severity') IS NOT 'info'""",
            """INSERT INTO annotations (alarm_id, operator, action, verdict, true_label)
            SELECT id, judged_by, 'verdict', verdict, true_label
            FROM alarms LEFT JOIN operators USING (id) WHERE verdict IS NOT NULL""",
            """INSERT INTO annotations (alarm_id, action, note)
            SELECT id, 'note', note FROM alarms WHERE note IS NOT NULL""",
            "CREATE INDEX alarm_annotations ON annotations (alarm_id)",
            *(
                f"""CREATE TRIGGER prevent_annotation_{operation} BEFORE {operation} ON annotations
                BEGIN SELECT raise(ABORT, 'annotations are append-only'); END"""
                for operation in ("update", "delete")
            ),
        ),
    ),
)
SCHEMA_VERSION = len(MIGRATIONS)


def read_schema_version(database: sqlite3.Connection) -> int:
    """Return the version of the stored schema, which is 0 for a new file."""
    return database.execute("PRAGMA user_version").fetchone()[0]


def needs_migration(database: sqlite3.Connection) -> bool:
    """Return whether the stored schema is an earlier one. An empty file has none to migrate."""
    return 0 < read_schema_version(database) < SCHEMA_VERSION


def back_up_database(database: sqlite3.Connection, directory: Path) -> None:
    """Copy `database` atomically to a file in `directory` that is named after its schema version.

    Raises:
        DasedgeError: The copy cannot be written, or would leave too little free space.
    """
    path = directory / BACKUP_FILE_NAME.format(version=read_schema_version(database))
    for partial_path in directory.glob(f".{path.name}.*.partial*"):
        partial_path.unlink(missing_ok=True)

    size_query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    required_bytes = database.execute(size_query).fetchone()[0] + BACKUP_MARGIN_BYTES
    if required_bytes > get_free_bytes(directory):
        raise WriteError(
            f"the journal cannot be migrated, because its backup needs {required_bytes >> 20} MB "
            "of free disk space"
        )

    with (
        _translate_operational_errors("backed up for its migration"),
        open_atomic(path) as file,
        closing(sqlite3.connect(file.name)) as backup,
    ):
        backup.execute("PRAGMA journal_mode = OFF")
        database.backup(backup)


def apply_migrations(database: sqlite3.Connection) -> None:
    """Apply the pending migrations in one transaction. `database` must have no overlay.

    Raises:
        StateError: A migration failed, and the journal is unchanged.
    """
    with _translate_operational_errors(f"migrated to version {SCHEMA_VERSION}"), database:
        # Take the write lock first, because another process may be applying the same migrations.
        database.execute("BEGIN IMMEDIATE")
        stored_version = read_schema_version(database)
        for version, migration in enumerate(MIGRATIONS[stored_version:], stored_version + 1):
            _run_migration(database, migration, schema="main")
            database.execute(f"PRAGMA user_version = {version}")


def create_overlay(database: sqlite3.Connection) -> None:
    """Make an earlier journal readable as the current schema, without writing to its file.

    SQLite resolves a table name to a temporary table before a stored one. Writes to those tables
    would be lost, so the connection must only be read from until `drop_overlay` is called.
    """
    database.execute("PRAGMA temp_store = MEMORY")
    with database:
        # One transaction gives the version and the copied rows from the same snapshot.
        database.execute("BEGIN")
        for migration in MIGRATIONS[read_schema_version(database) :]:
            for table in set(migration.modified_tables) - _list_tables(database, "temp"):
                database.execute(f"CREATE TEMP TABLE {table} AS SELECT * FROM main.{table}")
            _run_migration(database, migration, schema="temp")


def drop_overlay(database: sqlite3.Connection) -> None:
    """Drop the temporary tables that `create_overlay` created."""
    for table in _list_tables(database, "temp"):
        database.execute(f"DROP TABLE temp.{table}")


def _run_migration(database: sqlite3.Connection, migration: Migration, schema: str) -> None:
    stored_tables = _list_tables(database, "main")
    for table, definition in migration.tables.items():
        if table not in stored_tables:
            database.execute(f"CREATE TABLE {schema}.{table} {definition}")
    for statement in migration.statements:
        database.execute(statement)


def _list_tables(database: sqlite3.Connection, schema: str) -> set[str]:
    """Return the names of the tables in `schema`, except for SQLite's own."""
    query = f"SELECT name FROM {schema}.sqlite_master WHERE type = 'table'"
    return {name for (name,) in database.execute(query) if not name.startswith("sqlite_")}


@contextmanager
def _translate_operational_errors(action: str) -> Iterator[None]:
    """Convert SQLite's errors other than corruption, so that the daemon keeps the journal."""
    try:
        yield
    except (sqlite3.OperationalError, sqlite3.IntegrityError) as error:
        raise StateError(f"the journal cannot be {action}: {error}") from error
