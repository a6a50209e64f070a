"""Holds the files that have appeared until they are complete, and releases them in time order.

A file is opened once it has been unchanged for `SETTLE_S`. If it then appears to be incomplete, it
is held until a later file is complete or a timeout expires. A file that grows after its release is
queued again, so a writer that pauses loses no samples.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from edge.core.clock import Clocks
from edge.core.errors import DasedgeError, MissingRateError, RecordingError
from edge.core.text import make_natural_sort_key
from edge.directory_feed import completion
from edge.directory_feed.watcher import DirectoryWatcher, FileChanges, FileState, read_file_state
from edge.recordings.channel_files import find_channel_span, merge_channel_files
from edge.recordings.discovery import is_recording
from edge.recordings.merged_path import list_member_files
from edge.recordings.recording import Recording, RecordingInfo

SETTLE_S = 1.0
# A file that is intact, but differs from the stream or the site, is held for this long.
MISMATCH_TIMEOUT_S = 3.0
# A file that appears to be incomplete is held for this long, or for the duration of a file.
MIN_INCOMPLETE_TIMEOUT_S = 10.0
# A held file is opened again after this multiple of the time that opening it took.
REOPEN_INTERVAL_RATIO = 10
MIN_REOPEN_INTERVAL_S = 0.5
# Of the files that arrived before the feed's position, only this many of the latest are opened.
MAX_OLD_FILES = 8
# The files of the channels of one recording arrive within this time.
CHANNEL_FILES_INTERVAL_NS = 10 * 10**9
# This many of the released files are checked for growth on every poll.
RELEASED_FILE_COUNT = 4
# A shorter gap before a file cannot be another file.
MIN_AWAITED_GAP_NS = 10**8


class Expectation(NamedTuple):
    """What the stream so far implies about the next file."""

    channel_count: int = 0
    next_time_ns: int | None = None
    allowance_s: float = 0.0


@dataclass(eq=False)
class QueuedFile:
    """A file that has not been released. Times in seconds are monotonic unless stated otherwise."""

    path: Path
    state: FileState
    changed_at_s: float
    completed_s: float
    """The Unix time, by the board's clock, of the file's last change."""
    is_preexisting: bool
    """Whether the file was already there when the feed started."""
    reopen_at_s: float = 0.0
    info: RecordingInfo | None = None
    error: DasedgeError | None = None
    timeout_s: float = SETTLE_S
    """The time without a change after which the file is taken as it is."""
    members: list[str] = field(default_factory=list)
    """The paths of the files that `path` stands for."""

    @property
    def arrival_key(self) -> tuple[int, Any]:
        """The order in which files were written."""
        return self.state.mtime_ns, make_natural_sort_key(str(self.path))

    @property
    def time_key(self) -> tuple[int, Any]:
        """The order in which files were recorded."""
        mtime_ns, name_key = self.arrival_key
        return (self.info and self.info.start_ns) or mtime_ns, name_key

    def __lt__(self, other: "QueuedFile") -> bool:
        return self.time_key < other.time_key


class FileQueue:
    """The files of one directory feed.

    Args:
        watcher: The source of changes.
        open_file: Opens a path, and raises DasedgeError if it is damaged or unsuitable.
        oldest_arrival_ns: Files that arrived before this time have been processed. It is None on a
            first start, at which all files except the latest count as processed.
        should_include_raw: See `find_recordings`.
        clocks: The board's clocks.

    Attributes:
        oldest_arrival_ns: As the argument, but updated as files are released.
    """

    def __init__(
        self,
        watcher: DirectoryWatcher,
        open_file: Callable[[Path], Recording],
        oldest_arrival_ns: int | None,
        should_include_raw: bool,
        clocks: Clocks,
    ) -> None:
        self._watcher = watcher
        self._open_file = open_file
        self._should_include_raw = should_include_raw
        self._clocks = clocks
        self._is_first_start = oldest_arrival_ns is None
        self._has_listed = False
        self.oldest_arrival_ns = oldest_arrival_ns or 0
        self._held_files: dict[str, QueuedFile] = {}
        self._ready_files: list[QueuedFile] = []
        self._released_paths = deque[str](maxlen=RELEASED_FILE_COUNT)
        # The last file that was opened is retained, because opening it may load all its samples.
        self._last_opened: tuple[QueuedFile, Recording] | None = None

    @property
    def ready_count(self) -> int:
        """The number of complete files that have not been released."""
        return len(self._ready_files)

    def poll_files(self, expectation: Expectation) -> list[QueuedFile]:
        """Update the queue from the directory, and return the files that cannot be used.

        Raises:
            FeedError: The directory cannot be listed.
        """
        now_s = self._clocks.get_monotonic_time_s()
        changes = self._watcher.poll_changes(now_s, [*self._held_files, *self._released_paths])
        self._apply_changes(changes, now_s)

        settled_files = self._open_settled_files(now_s, expectation)
        complete_keys = (file.arrival_key for file in settled_files if file.timeout_s == SETTLE_S)
        latest_key = max(complete_keys, default=None)
        failed_files = []
        for file in settled_files:
            is_overdue = now_s - file.changed_at_s >= file.timeout_s
            if not (is_overdue or (latest_key and file.arrival_key < latest_key)):
                continue
            for member in file.members:
                self._held_files.pop(member, None)
            if file.info:
                heapq.heappush(self._ready_files, file)
            elif not file.is_preexisting or file.state.arrival_ns >= self.oldest_arrival_ns:
                self._released_paths.append(str(file.path))
                failed_files.append(file)

        if self._is_first_start and self._ready_files:
            self._discard_archive()
        return failed_files

    def can_pop_file(self, expectation: Expectation) -> bool:
        """Return whether a file is complete, and no file that precedes it is still arriving."""
        return bool(self._ready_files) and not self._should_wait(self._ready_files[0], expectation)

    def pop_file(self, expectation: Expectation) -> QueuedFile | None:
        """Release the earliest complete file, if `can_pop_file` is true."""
        if not self.can_pop_file(expectation):
            return None
        # This is linear in the number of files, so it is skipped for most files of a long backlog.
        if self.ready_count < 100 or self.ready_count % 100 == 0:
            queued_files = (*self._ready_files, *self._held_files.values())
            self.oldest_arrival_ns = min(file.state.arrival_ns for file in queued_files)

        file = heapq.heappop(self._ready_files)
        self._released_paths.append(str(file.path))
        return file

    def open_released_file(self, file: QueuedFile) -> Recording:
        """Return the recording of the `file` that `pop_file` returned, as it is now."""
        last_opened = self._last_opened
        self._last_opened = None
        if last_opened and last_opened[0] is file and read_file_state(file.path) == file.state:
            return last_opened[1]
        return self._open_file(file.path)

    def _apply_changes(self, changes: FileChanges, now_s: float) -> None:
        states = {}
        for path, state in changes.items():
            self._held_files.pop(path, None)
            if state:
                states[path] = state

        is_preexisting = not self._has_listed
        self._has_listed = True
        wall_s = self._clocks.get_wall_time_s()
        is_archive = is_preexisting and self._is_first_start
        if is_archive:
            arrivals_ns = (state.arrival_ns for state in states.values())
            self.oldest_arrival_ns = max(arrivals_ns, default=round(1e9 * wall_s))
        # A share that is mounted again presents all of its files as new.
        old_states = {
            path: state
            for path, state in states.items()
            if is_archive or state.arrival_ns < self.oldest_arrival_ns
        }
        for path in (states.keys() - old_states.keys()) | self._select_latest_paths(old_states):
            state = states[path]
            completed_s = min(wall_s, state.arrival_ns / 1e9) if is_preexisting else wall_s
            self._held_files[path] = QueuedFile(
                Path(path), state, now_s, completed_s, is_preexisting
            )

    def _select_latest_paths(self, states: dict[str, FileState]) -> set[str]:
        """Return the recordings that are last by modification time or by name."""
        latest_paths: set[str] = set()
        for paths in (
            sorted(states, key=lambda path: (states[path].mtime_ns, path), reverse=True),
            sorted(states, reverse=True),
        ):
            recordings = (path for path in paths if self._is_recording(Path(path)))
            latest_paths.update(itertools.islice(recordings, MAX_OLD_FILES))

        channel_paths = [path for path in latest_paths if find_channel_span(Path(path))]
        if channel_paths:
            min_mtime_ns = max(states[path].mtime_ns for path in channel_paths)
            min_mtime_ns -= CHANNEL_FILES_INTERVAL_NS
            latest_paths.update(path for path in states if states[path].mtime_ns >= min_mtime_ns)
        return latest_paths

    def _is_recording(self, path: Path) -> bool:
        return is_recording(path, self._should_include_raw)

    def _open_settled_files(self, now_s: float, expectation: Expectation) -> list[QueuedFile]:
        """Open the held files that have stopped changing if that is due, and return them all."""
        settled_files = {}
        for path, file in list(self._held_files.items()):
            if now_s - file.changed_at_s < SETTLE_S:
                continue
            if file.members or self._is_recording(file.path):
                settled_files[Path(path)] = file
            else:
                del self._held_files[path]
        has_unsettled = len(settled_files) < len(self._held_files)

        files = []
        for merged_path in merge_channel_files(list(settled_files)):
            members = list_member_files(merged_path)
            # The member that changed last represents the recording.
            member_files = (settled_files[member] for member in members)
            file = max(member_files, key=attrgetter("changed_at_s"))
            if now_s >= file.reopen_at_s or len(members) != len(file.members):
                file.path = merged_path
                file.members = [str(member) for member in members]
                self._inspect_file(file, expectation, has_unsettled)
            files.append(file)
        return files

    def _inspect_file(
        self, file: QueuedFile, expectation: Expectation, has_unsettled: bool
    ) -> None:
        """Open `file`, and set its metadata or error, and the time for which it must be held."""
        started_s = self._clocks.get_monotonic_time_s()
        incomplete_timeout_s = max(MIN_INCOMPLETE_TIMEOUT_S, expectation.allowance_s)
        file.info = None
        try:
            recording = self._open_file(file.path)
            has_unwritten_end = completion.has_unwritten_end(recording)
        except (DasedgeError, OSError) as error:
            file.error = error if isinstance(error, DasedgeError) else RecordingError(str(error))
            is_damaged = isinstance(file.error, RecordingError)
            is_damaged &= not isinstance(error, MissingRateError)
            file.timeout_s = incomplete_timeout_s if is_damaged else MISMATCH_TIMEOUT_S
        else:
            self._last_opened = (file, recording)
            file.info = recording.info
            file.timeout_s = SETTLE_S
            is_other_width = recording.channel_count != expectation.channel_count
            may_lack_channels = has_unsettled and is_other_width and recording.format == "miniSEED"
            if has_unwritten_end or may_lack_channels:
                file.timeout_s = incomplete_timeout_s
            elif recording.channel_count < expectation.channel_count:
                file.timeout_s = MISMATCH_TIMEOUT_S
        if completion.is_locked(file.path):
            file.timeout_s = math.inf

        now_s = self._clocks.get_monotonic_time_s()
        interval_s = max(MIN_REOPEN_INTERVAL_S, REOPEN_INTERVAL_RATIO * (now_s - started_s))
        file.reopen_at_s = now_s + interval_s

    def _discard_archive(self) -> None:
        """Of the complete files that preceded a first start, keep only the latest."""
        self._is_first_start = False
        archive_files = sorted(file for file in self._ready_files if file.is_preexisting)
        new_files = [file for file in self._ready_files if not file.is_preexisting]
        self._ready_files = sorted(archive_files[-1:] + new_files)

    def _should_wait(self, file: QueuedFile, expectation: Expectation) -> bool:
        """Return whether `file` follows a gap that a held file will probably fill."""
        start_ns = file.info.start_ns if file.info else None
        if not (start_ns and expectation.next_time_ns and self._held_files):
            return False
        waited_s = self._clocks.get_monotonic_time_s() - file.changed_at_s
        name_key = make_natural_sort_key(str(file.path))
        return (
            start_ns - expectation.next_time_ns > MIN_AWAITED_GAP_NS
            and waited_s < max(MIN_INCOMPLETE_TIMEOUT_S, expectation.allowance_s)
            and any(
                path.endswith(file.path.suffix) and make_natural_sort_key(path) < name_key
                for path in self._held_files
            )
        )
