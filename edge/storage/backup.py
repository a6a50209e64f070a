"""Backs up a site while its daemon runs, and restores it on a replacement board.

A backup is a zip archive. `state/` is a copy of the state directory, with a consistent snapshot of
the journal. `site/` has the site file, and the route and the bundles that it names.
"""

import os
import secrets
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from edge.core.errors import StateError
from edge.core.files import DISK_RESERVE_BYTES, get_free_bytes, open_atomic, write_text
from edge.model.loading import list_shipped_models
from edge.site.settings import Site
from edge.storage.alarm_ids import FIRST_RANDOM_ID, RESERVATION_FILE_NAME, find_max_recorded_id
from edge.storage.database import JOURNAL_FILE_NAME
from edge.storage.state_directory import StateLock
from edge.storage.transactions import open_for_reading

FORMAT_COMMENT = b"dasedge backup 1"
SITE_DIRECTORY_NAME = "site"
# These are temporary or damaged files, and the journal's own backups from before a migration.
EXCLUDED_PATTERNS = (".*", "damaged-*", "journal*", SITE_DIRECTORY_NAME)
# The replaced board may have raised alarms after the backup, and the backup may be restored more
# than once. Each restore therefore continues in a random one of the next blocks of ids.
ID_BLOCK_SIZE = 1_000_000
ID_BLOCK_CHOICES = 100_000


class RestoreResult(NamedTuple):
    """What `restore_backup` has written."""

    site_paths: list[Path]
    first_alarm_id: int


def write_backup(site_path: Path, site: Site, state_directory: Path, output_path: Path) -> None:
    """Write a backup to `output_path`, which only its owner can read.

    Raises:
        DasedgeError: The journal or a file cannot be read, or the backup cannot be written.
    """
    if output_path.resolve().is_relative_to(state_directory.resolve()):
        raise StateError(f"{output_path}: is inside the state directory; expected another path")
    with (
        open_atomic(output_path) as file,
        zipfile.ZipFile(file, "w", strict_timestamps=False) as archive,
    ):
        os.fchmod(file.fileno(), 0o600)
        archive.comment = FORMAT_COMMENT
        with tempfile.TemporaryDirectory(dir=output_path.parent) as temporary_directory:
            snapshot_path = Path(temporary_directory, JOURNAL_FILE_NAME)
            with (
                open_for_reading(state_directory) as database,
                closing(sqlite3.connect(snapshot_path)) as snapshot,
            ):
                database.backup(snapshot)
            archive.write(snapshot_path, f"state/{JOURNAL_FILE_NAME}", zipfile.ZIP_DEFLATED, 1)

        for path in _iter_state_files(state_directory):
            # The daemon may delete an old clip or history file at any time.
            with suppress(FileNotFoundError):
                _add_file(archive, path, f"state/{path.relative_to(state_directory)}")
        for path, name in _list_site_files(site_path, site).items():
            _add_file(archive, path, f"{SITE_DIRECTORY_NAME}/{name}")


def _add_file(archive: zipfile.ZipFile, path: Path, name: str) -> None:
    try:
        archive.write(path, name)
    except PermissionError as error:
        raise StateError(f"cannot read {path}: {error.strerror}") from error


def _iter_state_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if not any(map(path.match, EXCLUDED_PATTERNS)):
            if path.is_dir():
                yield from _iter_state_files(path)
            elif path.is_file():
                yield path


def _list_site_files(site_path: Path, site: Site) -> dict[Path, Path]:
    """Return the archive name of each file. A path below the site file's directory is preserved."""
    site_directory = site_path.parent.resolve()
    bundle_names = [name for name in site.models if name not in list_shipped_models()]
    given_paths = [Path(name) for name in (site_path, site.line.route, *bundle_names) if name]
    paths = [path.parent.resolve() / path.name for path in given_paths]
    return {
        path: path.relative_to(site_directory)
        if path.is_relative_to(site_directory)
        else Path(path.name)
        for path in paths
    }


def restore_backup(backup_path: Path, state_directory: Path) -> RestoreResult:
    """Extract the backup into `state_directory`, which must be empty or absent.

    Raises:
        DasedgeError: The backup is damaged, or the directory is in use, not empty or too small. The
            directory is then left as it was.
    """
    try:
        with zipfile.ZipFile(backup_path) as archive, closing(StateLock(state_directory)):
            _validate_restore(archive, backup_path, state_directory)
            with tempfile.TemporaryDirectory(prefix=".", dir=state_directory) as directory_name:
                return _extract_backup(archive, Path(directory_name), state_directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise StateError(f"{backup_path}: is damaged, or is not a backup: {error}") from error
    except OSError as error:
        raise StateError(f"{error.filename or state_directory}: {error.strerror}") from error


def _validate_restore(archive: zipfile.ZipFile, backup_path: Path, state_directory: Path) -> None:
    if archive.comment != FORMAT_COMMENT:
        raise StateError(f"{backup_path}: is not a backup that this release can restore")
    if any(path.name != "lost+found" for path in state_directory.iterdir()):
        raise StateError(
            f"{state_directory}: is not empty; stop the daemon and move its contents elsewhere, or "
            "give another --state"
        )
    required_bytes = sum(member.file_size for member in archive.infolist()) + DISK_RESERVE_BYTES
    if required_bytes > get_free_bytes(state_directory):
        raise StateError(f"{state_directory}: needs {required_bytes >> 20:,} MB of free space")


def _extract_backup(
    archive: zipfile.ZipFile, temporary_directory: Path, state_directory: Path
) -> RestoreResult:
    """Extract and check the files in `temporary_directory`, and then move them out of it."""
    archive.extractall(temporary_directory)
    extracted_directory = temporary_directory / "state"
    with open_for_reading(extracted_directory) as database:
        (last_id,) = database.execute(
            f"SELECT max(id) FROM alarms WHERE id < {FIRST_RANDOM_ID}"
        ).fetchone()
    last_id = max(last_id or 0, find_max_recorded_id(extracted_directory) or 0)
    block_index = last_id // ID_BLOCK_SIZE + 2 + secrets.randbelow(ID_BLOCK_CHOICES)
    write_text(extracted_directory / RESERVATION_FILE_NAME, str(block_index * ID_BLOCK_SIZE))

    # The journal is moved last, so that it never appears without the new ids.
    paths = [*temporary_directory.glob(SITE_DIRECTORY_NAME), *extracted_directory.iterdir()]
    for path in sorted(paths, key=lambda path: path.name == JOURNAL_FILE_NAME):
        shutil.move(path, state_directory / path.name)
    os.sync()
    site_paths = [
        path for path in state_directory.glob(f"{SITE_DIRECTORY_NAME}/**/*") if path.is_file()
    ]
    return RestoreResult(sorted(site_paths), block_index * ID_BLOCK_SIZE + 1)
