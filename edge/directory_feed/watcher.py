"""Finds the new and changed files in a directory tree, by polling.

A network share sends no change events, so they are not used. The cost of a poll does not depend on
the number of files: a directory is listed only when its modification time changes, and the
directories and files that have not changed recently are checked a few at a time.
"""

import heapq
import itertools
import os
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from edge.core.errors import FeedError

# Each poll checks the most recently modified directories, and this many of the others in rotation.
RECENT_DIRECTORY_COUNT = 16
ROTATED_DIRECTORY_COUNT = 32
# Each poll checks this many files in rotation, to find those that are overwritten in place.
ROTATED_FILE_COUNT = 32
# Some shares do not update a directory's modification time, so a recent directory is also listed
# periodically. The interval is this multiple of the listing's duration, and at least the minimum.
RELIST_INTERVAL_RATIO = 200
MIN_RELIST_INTERVAL_S = 0.5
MAX_DEPTH = 16
# Programs use these suffixes for a file that they will rename when it is complete.
TEMPORARY_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", "~")


class FileState(NamedTuple):
    """The part of a file's status that shows whether and when it changed."""

    size_bytes: int
    mtime_ns: int
    arrival_ns: int
    """The time at which the file was last written, copied or renamed, by the disk's clock."""
    inode: int

    @property
    def signature(self) -> int:
        """A value that changes when the content does."""
        return hash((self.size_bytes, self.mtime_ns))


FileChanges = dict[str, FileState | None]
"""The state of each new or changed file by path, or None for a file that was removed."""


def read_file_state(path: str | Path) -> FileState | None:
    """Return the state of the file at `path`, or None if it is not accessible."""
    try:
        return _to_file_state(os.stat(path))  # noqa: PTH116 (creating a Path is slower)
    except OSError:
        return None


def _to_file_state(status: os.stat_result) -> FileState:
    arrival_ns = max(status.st_mtime_ns, status.st_ctime_ns)
    return FileState(status.st_size, status.st_mtime_ns, arrival_ns, status.st_ino)


@dataclass
class _Directory:
    mtime_ns: int = 0
    relist_at_s: float = 0.0
    signatures: dict[str, int | None] = field(default_factory=dict)
    """The signature of each file by name, or None for a subdirectory or an ignored entry."""
    has_error: bool = False


class DirectoryWatcher:
    """Watches the tree under `root`.

    Args:
        root: The absolute path of the directory.
        pattern: A shell pattern that a file's path relative to `root` must match.
        excluded_directory: A directory in the tree that must not be watched.

    Attributes:
        root: As the argument.
        errors: A message for each subdirectory that has become unreadable. The caller removes them.
    """

    def __init__(self, root: Path, pattern: str, excluded_directory: Path | None) -> None:
        self.root = root
        self._pattern = pattern
        self._excluded_path = excluded_directory.resolve() if excluded_directory else None
        self._directories = {root: _Directory()}
        self._recent_paths = [root]
        self._directory_cycle = self._cycle_directories()
        self._file_cycle = self._cycle_files()
        self.errors: list[str] = []

    def poll_changes(self, now_s: float, active_paths: Iterable[str]) -> FileChanges:
        """Return the changes since the previous poll. Every one of `active_paths` is checked.

        Raises:
            FeedError: The root directory cannot be listed.
        """
        changes: FileChanges = {}
        rotated_count = min(ROTATED_DIRECTORY_COUNT, len(self._directories))
        rotated_paths = list(itertools.islice(self._directory_cycle, rotated_count))
        has_changed = False
        for path in dict.fromkeys([*self._recent_paths, *rotated_paths]):
            has_changed |= self._refresh_directory(path, now_s, changes)
        if has_changed:
            self._select_recent_directories()

        rotated_files = itertools.islice(self._file_cycle, ROTATED_FILE_COUNT)
        for file_path in {*active_paths, *filter(None, rotated_files)} - changes.keys():
            self._check_file(file_path, changes)
        return changes

    def _refresh_directory(self, path: Path, now_s: float, changes: FileChanges) -> bool:
        """List `path` if that is due, and return whether it has changed."""
        directory = self._directories.get(path)
        if directory is None:
            return False
        try:
            mtime_ns = path.stat().st_mtime_ns
            is_relist_due = now_s >= directory.relist_at_s and path in self._recent_paths
            if mtime_ns == directory.mtime_ns and not (is_relist_due or directory.has_error):
                return False
            started_s = time.monotonic()
            names = set(os.listdir(path))  # noqa: PTH208 (creating each Path is slower)
        except OSError as error:
            self._record_error(path, error)
            return False

        new_names = names.difference(directory.signatures)
        if len(names) - len(new_names) < len(directory.signatures):
            for name in directory.signatures.keys() - names:
                self._remove_entry(path, name, changes)
        interval_s = RELIST_INTERVAL_RATIO * (time.monotonic() - started_s)
        directory.relist_at_s = now_s + max(MIN_RELIST_INTERVAL_S, interval_s)
        # A later change within the resolution of the modification time would not alter it.
        resolution_ns = 10**7 if mtime_ns % 10**9 else 2 * 10**9
        if abs(time.time_ns() - mtime_ns) < resolution_ns:
            directory.relist_at_s = now_s

        has_changed = mtime_ns != directory.mtime_ns
        directory.mtime_ns = mtime_ns
        directory.has_error = False
        for name in new_names:
            self._add_entry(path, name, now_s, changes)
        return has_changed or bool(new_names)

    def _record_error(self, path: Path, error: OSError) -> None:
        directory = self._directories[path]
        message = f"cannot list {path}: {error.strerror}"
        is_new_error = not directory.has_error
        directory.has_error = True
        if path == self.root:
            raise FeedError(message) from error
        if is_new_error and not isinstance(error, FileNotFoundError):
            self.errors.append(message)

    def _add_entry(self, parent: Path, name: str, now_s: float, changes: FileChanges) -> None:
        signatures = self._directories[parent].signatures
        signatures[name] = None
        if name[0] == "." or name == "lost+found" or name.lower().endswith(TEMPORARY_SUFFIXES):
            return
        path = f"{parent}/{name}"
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                if self._is_repeated_by_link(Path(path)):
                    return
                status = Path(path).stat()
        except (OSError, RuntimeError):
            del signatures[name]  # The next listing tries again.
            return

        if stat.S_ISDIR(status.st_mode):
            directory_path = Path(path)
            is_too_deep = len(directory_path.parts) - len(self.root.parts) > MAX_DEPTH
            if not is_too_deep and directory_path.resolve() != self._excluded_path:
                self._directories[directory_path] = _Directory()
                self._refresh_directory(directory_path, now_s, changes)
        elif stat.S_ISREG(status.st_mode) and self._matches_pattern(path):
            state = _to_file_state(status)
            signatures[name] = state.signature
            changes[path] = state

    def _matches_pattern(self, path: str) -> bool:
        return fnmatchcase(path.removeprefix(f"{self.root}/"), self._pattern)

    def _is_repeated_by_link(self, link_path: Path) -> bool:
        """Return whether a link, such as `latest`, leads to files that are already watched."""
        target = link_path.resolve()
        is_loop = link_path.parent.resolve().is_relative_to(target)
        return is_loop or target.is_relative_to(self.root.resolve())

    def _remove_entry(self, parent: Path, name: str, changes: FileChanges) -> None:
        if self._directories[parent].signatures.pop(name) is not None:
            changes[f"{parent}/{name}"] = None
        elif (path := parent / name) in self._directories:
            for child_name in list(self._directories[path].signatures):
                self._remove_entry(path, child_name, changes)
            del self._directories[path]

    def _check_file(self, path: str, changes: FileChanges) -> None:
        parent, _, name = path.rpartition("/")
        directory = self._directories.get(Path(parent))
        signature = directory.signatures.get(name) if directory else None
        if directory and signature is not None:
            state = read_file_state(path)
            if state and state.signature != signature:
                directory.signatures[name] = state.signature
                changes[path] = state

    def _select_recent_directories(self) -> None:
        """Select the latest directories, and their ancestors, in which the next one will appear."""
        directories = self._directories
        latest_paths = heapq.nlargest(
            RECENT_DIRECTORY_COUNT, directories, key=lambda path: directories[path].mtime_ns
        )
        lineage = [ancestor for path in latest_paths for ancestor in (path, *path.parents)]
        watched_paths = (path for path in lineage if path in directories)
        self._recent_paths = list(dict.fromkeys([self.root, *watched_paths]))

    def _cycle_directories(self) -> Iterator[Path]:
        while True:
            yield from list(self._directories)

    def _cycle_files(self) -> Iterator[str | None]:
        """Yield every entry's path repeatedly, and None for each directory, which may be empty."""
        for path in self._cycle_directories():
            yield None
            if directory := self._directories.get(path):
                yield from (f"{path}/{name}" for name in list(directory.signatures))
