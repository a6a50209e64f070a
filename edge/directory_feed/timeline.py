"""Decides how each file continues the stream: directly, after a gap, as a repeat or as a restart.

A file with new samples is analysed whenever possible, because a skipped file could hide an attack.
Only repeated samples and the files of an old archive are skipped.
"""

import os
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from pathlib import Path

from edge.core.errors import RecordingError
from edge.core.stream import FileCursor
from edge.core.text import make_natural_sort_key
from edge.directory_feed.file_queue import QueuedFile
from edge.feeds.frames import RejectedPackets
from edge.recordings.grouping import JoinKind, measure_join
from edge.recordings.recording import FileOptions, RecordingInfo

# The number of files whose repetition is recognised by content.
MAX_REMEMBERED_FILES = 4096
# A longer forward jump is a change of the recorder's clock, and not a gap.
MAX_GAP_S = 30 * 86_400
# A file without a start time restarts the stream if it arrives later than its own duration, and at
# least this long, after it was due.
MIN_UNTIMED_BREAK_S = 5.0
RESUMPTION_TOLERANCE_NS = 10**7


@dataclass
class Placement:
    """The position of one file in the stream."""

    start_index: int
    """The first time step of the file that has not been processed."""
    is_new_stream: bool = False
    gap_sample_count: int = 0
    is_repeat: bool = False
    """Whether the file repeats samples, or is skipped as old."""
    reports: list[RejectedPackets] = field(default_factory=list)


class Timeline:
    """The position of the stream in the files.

    Args:
        cursor: The position at which the previous run stopped, if any.
        options: The options with which files are opened to compare overlapping samples.

    Attributes:
        cursor: The position after the samples that have been read.
        stream_info: The first file of the current stream, if one has started.
    """

    def __init__(self, cursor: FileCursor | None, options: FileOptions) -> None:
        self.cursor = cursor
        self.stream_info: RecordingInfo | None = None
        self._options = options
        # The number of processed time steps and the modification time of each file, by its id.
        self._progress = OrderedDict[str, tuple[int, int]]()
        # A file that was modified before this time, and does not continue the stream, is old.
        self._min_mtime_ns = 0
        # The time at which the stream was last interrupted by an earlier file.
        self._interrupted_time_ns = 0
        if cursor:
            self._progress[cursor.file_id] = (cursor.next_index, cursor.max_mtime_ns)
            self._min_mtime_ns = cursor.max_mtime_ns

    def locate_file(
        self, file: QueuedFile, info: RecordingInfo, file_id: str, can_take_over: bool
    ) -> Placement:
        """Return the position of a file in the stream.

        Args:
            file: The file's entry in the queue.
            info: The file's metadata, whose `start_ns` is None if it cannot be used.
            file_id: The result of `compute_file_id`.
            can_take_over: Whether the feed is silent, so that even an old file restarts the stream.
                The clock that sets modification times has then probably been set back.
        """
        cursor = self.cursor
        if cursor is None:
            self._min_mtime_ns = file.state.mtime_ns
            return Placement(0, is_new_stream=True)

        start_index, _ = self._progress.get(file_id, (0, 0))
        if start_index >= info.sample_count:
            is_other_path = os.fsencode(file.path) != cursor.path
            return Placement(info.sample_count, is_repeat=is_other_path and not file.is_preexisting)

        placement = Placement(start_index, is_new_stream=self.stream_info is None)
        is_continuation = file_id == cursor.file_id
        if not is_continuation and not self._join_file(file, info, cursor, placement):
            if self._is_old(file, info, cursor):
                if not can_take_over or file.is_preexisting:
                    return Placement(info.sample_count, is_repeat=not file.is_preexisting)
                self._min_mtime_ns = file.state.mtime_ns
                self.cursor = replace(cursor, max_mtime_ns=0)
            self._restart_stream(file, info, cursor, placement)
        self._check_geometry(info, placement)
        return placement

    def advance_cursor(self, cursor: FileCursor, mtime_ns: int) -> None:
        """Record that the file of `cursor`, modified at `mtime_ns`, has been read up to it."""
        self.cursor = cursor
        self._progress[cursor.file_id] = (cursor.next_index, mtime_ns)
        if len(self._progress) > MAX_REMEMBERED_FILES:
            _, (_, oldest_mtime_ns) = self._progress.popitem(last=False)
            self._min_mtime_ns = max(self._min_mtime_ns, oldest_mtime_ns)

    def _join_file(
        self, file: QueuedFile, info: RecordingInfo, cursor: FileCursor, placement: Placement
    ) -> bool:
        """Return whether the file's times continue the stream, and if so update `placement`."""
        if placement.start_index or (info.start_ns is None) != (cursor.start_ns is None):
            return False
        if info.start_ns is None or cursor.start_ns is None:
            duration_s = info.sample_count / info.rate_hz
            delay_s = (file.state.mtime_ns - cursor.next_time_ns) / 1e9 - duration_s
            is_on_time = delay_s < max(MIN_UNTIMED_BREAK_S, duration_s)
            return is_on_time and not self._is_old(file, info, cursor)

        if self._is_resumption(info.start_ns):
            return False
        previous_info = replace(
            info,
            path=Path(os.fsdecode(cursor.path)),
            start_ns=cursor.start_ns,
            sample_count=round((cursor.next_time_ns - cursor.start_ns) / 1e9 * info.rate_hz),
        )
        kind, sample_count = measure_join(previous_info, info, self._options)
        if kind == JoinKind.GAP:
            if sample_count > MAX_GAP_S * info.rate_hz:
                return False
            placement.gap_sample_count = sample_count
        elif kind == JoinKind.DUPLICATE:
            placement.start_index = min(sample_count, info.sample_count)
            placement.is_repeat = True
        return kind != JoinKind.CONFLICT

    def _is_old(self, file: QueuedFile, info: RecordingInfo, cursor: FileCursor) -> bool:
        cursor_name_key = make_natural_sort_key(os.fsdecode(cursor.path))
        _, name_key = file.arrival_key
        if info.start_ns is None and not file.is_preexisting and name_key > cursor_name_key:
            return False
        if info.start_ns is not None:
            return file.state.mtime_ns <= self._min_mtime_ns
        return file.arrival_key <= (self._min_mtime_ns, cursor_name_key)

    def _is_resumption(self, start_ns: int) -> bool:
        """Return whether a file at `start_ns` continues the stream that a late file interrupted."""
        return abs(start_ns - self._interrupted_time_ns) < RESUMPTION_TOLERANCE_NS

    def _restart_stream(
        self, file: QueuedFile, info: RecordingInfo, cursor: FileCursor, placement: Placement
    ) -> None:
        placement.is_new_stream = True
        if info.start_ns is None or cursor.start_ns is None:
            return
        if self._is_resumption(info.start_ns):
            self._interrupted_time_ns = 0
            return

        jump_s = (info.start_ns - cursor.next_time_ns) / 1e9
        self._interrupted_time_ns = cursor.next_time_ns
        message = (
            f"{file.path} starts {abs(jump_s):,.3f} s {'after' if jump_s > 0 else 'before'} the "
            "end of the previous file, so it is analysed as a new stream"
        )
        placement.reports.append(RejectedPackets(message, 0, fault_kind="sender_clock"))

    def _check_geometry(self, info: RecordingInfo, placement: Placement) -> None:
        if self.stream_info is None or placement.start_index >= info.sample_count:
            return
        try:
            info.validate_continuation(self.stream_info)
        except RecordingError as error:
            placement.is_new_stream = True
            placement.reports.append(RejectedPackets(str(error), 0, fault_kind="stream_changed"))
