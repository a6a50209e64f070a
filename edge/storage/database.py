"""The journal's SQLite connections and settings table.

The daemon, the commands and the console all open the journal through this module, so they apply
the same version check. `edge.storage.migrations` defines the schema.
"""

import sqlite3
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import msgspec

from edge.alarms.arming import OperatorSuppression
from edge.alarms.permits import Permit
from edge.core.clock import ClockReading
from edge.core.errors import CorruptStateError, StateError
from edge.core.limits import MAX_CHANNELS
from edge.core.stream import FileCursor
from edge.storage.migrations import SCHEMA_VERSION, apply_migrations, read_schema_version

JOURNAL_FILE_NAME = "journal.sqlite"
# A higher `user_version` indicates a damaged header rather than a later release.
MAX_PLAUSIBLE_VERSION = 100

# Key prefixes in the settings table. The rest of each key is a name.
SUPPRESSION_PREFIX = "hold:"  # An operator's suppression, by zone.
PERMIT_PREFIX = "permit:"  # An operator's permit, by id.
ACKNOWLEDGED_FAULT_PREFIX = "acknowledged:"  # An operator's acknowledgement, by fault kind.

# Complete keys in the settings table.
MODELS_KEY = "models"  # The ids of the models that the daemon last loaded.
SITE_SUPPRESSIONS_KEY = "site suppressions"  # The site file's, as (zone, until, reason).
SITE_PERMITS_KEY = "site permits"
LABELS_KEY = "labels"  # The labels that the site's models can raise.
TIME_ZONE_KEY = "time zone"
ZONES_KEY = "zones"  # The names of the site's zones.
CLOCK_KEY = "clock"  # The last saved reading of the wall clock and the boot clock.
BASELINES_KEY = "baselines"  # The names of the baseline files that should exist.
CHANNEL_COUNT_KEY = "channels"  # The channel count that the feed is expected to have.
FILE_CURSOR_KEY = "file cursor"  # The position of a directory feed.

# The type of the value for each key or prefix. The values of other keys are not validated.
SETTING_TYPES: dict[str, Any] = {
    SUPPRESSION_PREFIX: OperatorSuppression | None,
    ACKNOWLEDGED_FAULT_PREFIX: tuple[str, str],
    PERMIT_PREFIX: Permit | None,
    SITE_PERMITS_KEY: list[Permit],
    LABELS_KEY: list[str],
    MODELS_KEY: list[str],
    SITE_SUPPRESSIONS_KEY: list[tuple[str, str, str]],
    TIME_ZONE_KEY: str,
    ZONES_KEY: list[str],
    CLOCK_KEY: ClockReading,
    BASELINES_KEY: list[str],
    FILE_CURSOR_KEY: FileCursor,
    CHANNEL_COUNT_KEY: Annotated[int, msgspec.Meta(le=MAX_CHANNELS)],
}


def connect_database(
    state_directory: Path, busy_timeout_s: float, mode: str = "rwc"
) -> sqlite3.Connection:
    """Open the journal in `state_directory`, and check its format version.

    Args:
        state_directory: The directory that contains the journal.
        busy_timeout_s: How long a statement waits for another connection's lock.
        mode: SQLite's URI `mode`, which further URI options may follow. With "rwc", the file and
            its schema are created if they do not exist. An earlier schema is never migrated here.

    Raises:
        CorruptStateError: The format version is implausible.
        StateError: The journal was written by a later release.
    """
    # Path.as_uri would import an HTTP client and TLS, which use 4 MB of memory.
    quoted_path = quote(bytes((state_directory / JOURNAL_FILE_NAME).absolute()))
    database = sqlite3.connect(
        f"file://{quoted_path}?mode={mode}",
        timeout=busy_timeout_s,
        uri=True,
        check_same_thread=False,
    )
    try:
        version = read_schema_version(database)
        if not 0 <= version <= MAX_PLAUSIBLE_VERSION:
            raise CorruptStateError(
                f"{state_directory}: the journal's header is damaged: user_version is {version}, "
                f"expected {SCHEMA_VERSION}"
            )
        if version > SCHEMA_VERSION:
            raise StateError(
                f"{state_directory}: journal format {version} is newer than this dasedge reads "
                f"(up to {SCHEMA_VERSION})"
            )

        if mode == "rwc":
            database.execute("PRAGMA journal_mode = WAL")
            if not version:
                apply_migrations(database)
        database.execute("PRAGMA synchronous = FULL")
    except BaseException:
        database.close()
        raise
    return database


def encode_json(value: object) -> str:
    """Encode `value`, which may contain msgspec structs, as compact JSON text."""
    return msgspec.json.encode(value).decode()


def put_setting(database: sqlite3.Connection, key: str, value: object) -> None:
    """Store `value` as JSON under `key` in the settings table. None deletes the key."""
    if value is None:
        database.execute("DELETE FROM settings WHERE key = ?", [key])
    else:
        database.execute("REPLACE INTO settings VALUES (?, ?)", (key, encode_json(value)))


def read_settings(database: sqlite3.Connection) -> dict[str, Any]:
    """Return every setting, decoded to the type that `SETTING_TYPES` gives for its key.

    Raises:
        msgspec.DecodeError: A value is not JSON of the expected type.
    """
    settings = {}
    for key, value in database.execute("SELECT key, value FROM settings"):
        prefix, separator, _ = str(key).partition(":")
        value_type = SETTING_TYPES.get(prefix + separator, Any)
        settings[str(key)] = msgspec.json.decode(value, type=value_type)
    return settings
