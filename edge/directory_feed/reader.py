"""Converts the files of a directory to the items of a live stream."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from edge.core.clock import Clocks
from edge.core.errors import DasedgeError, FeedError, StreamError
from edge.core.stream import FileCursor, Gap, SampleBlock, Source, StreamItem, StreamStart
from edge.core.table_cells import TableLocale
from edge.directory_feed.completion import compute_file_id
from edge.directory_feed.file_queue import Expectation, FileQueue, QueuedFile
from edge.directory_feed.timeline import Placement, Timeline
from edge.directory_feed.watcher import DirectoryWatcher
from edge.dsp.quantity import StrainRateConverter
from edge.feeds.frames import RejectedPackets
from edge.feeds.health import SILENCE_TIMEOUT_S
from edge.feeds.requirements import FeedRequirements
from edge.feeds.timestamps import MAX_AHEAD_NS, MAX_SKEW_NS, MIN_TIMESTAMP_NS
from edge.recordings import registry
from edge.recordings.concatenation import (
    ConcatenatedRecording,
    NoteLogger,
    ReadFailure,
    split_into_parts,
)
from edge.recordings.raw_recording import translate_library_errors
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions, Recording, RecordingInfo, prefix_errors
from edge.site.feed_url import resolve_feed_url

POLL_INTERVAL_S = 0.2
# A block must fit in a shared-memory slot, and the daemon must process it without a long pause.
MAX_BLOCK_BYTES = 8 << 20
MAX_BLOCK_S = 5.0
# `feed_delayed` opens if a complete file has waited for this long, in addition to the allowance.
MAX_WAIT_S = 60.0


@dataclass(frozen=True)
class RepeatedFile:
    """A file whose samples are wholly or partly skipped, because they are not new."""


FeedEvent = StreamItem | FileCursor | RejectedPackets | RepeatedFile


class DirectoryReader:
    """Reads the directory of a `file://` feed. It may block for as long as the file system does.

    Args:
        requirements: The feed's settings and requirements. The attribute may be replaced.
        cursor: The position at which the previous run stopped, if any.
        excluded_directory: The daemon's state directory, whose clips are not part of the feed.
        announce_file: Called before a file is read. It may raise RecordingError to refuse the file.
        clocks: The board's clocks.
    """

    def __init__(
        self,
        requirements: FeedRequirements,
        cursor: FileCursor | None,
        excluded_directory: Path | None,
        announce_file: Callable[[Path], None],
        clocks: Clocks,
    ) -> None:
        self.requirements = requirements
        self._announce_file = announce_file
        self._clocks = clocks
        url = resolve_feed_url(requirements.feed)
        locale = TableLocale(url.options.date_order, url.options.decimal_mark)
        options = FileOptions.from_feed(requirements.feed, url.options.dataset)
        self._options = options._replace(locale=locale)
        self._watcher = DirectoryWatcher(Path(url.address), url.options.pattern, excluded_directory)
        self._queue = FileQueue(
            watcher=self._watcher,
            open_file=self._open_file,
            oldest_arrival_ns=cursor.oldest_arrival_ns if cursor else None,
            should_include_raw=bool(options.layout),
            clocks=clocks,
        )
        self._timeline = Timeline(cursor, self._options)
        self._converter = StrainRateConverter("strain_rate")
        self._note_logger = NoteLogger()
        self._next_poll_at_s = 0.0
        self._last_read_at_s = clocks.get_monotonic_time_s()
        self._previous_duration_s = cursor.file_duration_s if cursor else 0.0

    def read_events(self) -> Iterator[list[FeedEvent]]:
        """Poll the directory if that is due, and read at most one file.

        Yields:
            Lists of events. Each list must be delivered whole or not at all, because its cursor
            accounts for its samples. Nothing is yielded if there is nothing to do.
        """
        now_s = self._clocks.get_monotonic_time_s()
        if now_s >= self._next_poll_at_s:
            self._next_poll_at_s = now_s + POLL_INTERVAL_S / 2
            if reports := self._poll_directory():
                yield reports

        if file := self._queue.pop_file(self._build_expectation()):
            try:
                self._announce_file(file.path)
                yield from self._read_file(file, self._queue.open_released_file(file))
            except DasedgeError as error:
                yield [_build_rejection(error)]

    @property
    def has_ready_files(self) -> bool:
        """Whether `read_events` is likely to read another file without waiting."""
        return self._queue.can_pop_file(self._build_expectation())

    def _build_expectation(self) -> Expectation:
        cursor = self._timeline.cursor
        stream_info = self._timeline.stream_info
        if cursor is None:
            return Expectation()
        channel_count = stream_info.channel_count if stream_info else 0
        return Expectation(channel_count, cursor.next_time_ns, cursor.allowance_s)

    def _poll_directory(self) -> list[FeedEvent]:
        try:
            failed_files = self._queue.poll_files(self._build_expectation())
        except FeedError as error:
            return [RejectedPackets(str(error), 0, fault_kind="feed_unavailable")]

        reports: list[FeedEvent] = [
            _build_rejection(file.error)
            for file in failed_files
            if file.error and not self._is_companion_file(file.path)
        ]
        while self._watcher.errors:
            reports.append(RejectedPackets(self._watcher.errors.pop(), 0, fault_kind="data_loss"))
        return reports

    def _is_companion_file(self, path: Path) -> bool:
        """Return whether `path` is text, such as a log, beside recordings of another suffix."""
        cursor = self._timeline.cursor
        if cursor is None or registry.find_format_by_suffix(path) != registry.TEXT:
            return False
        return path.suffix != Path(os.fsdecode(cursor.path)).suffix

    def _open_file(self, path: Path) -> Recording:
        """Open `path`, and raise DasedgeError unless it suits the site and its models."""
        self._announce_file(path)
        with prefix_errors(path), translate_library_errors():
            recording = open_recording(path, self._options)
        try:
            self.requirements.validate_source(_build_source(recording))
        except StreamError as error:
            raise StreamError(f"{path}: {error}") from error
        return recording

    def _read_file(self, file: QueuedFile, recording: Recording) -> Iterator[list[FeedEvent]]:
        timeline = self._timeline
        file_id = compute_file_id(recording, file.state.inode)
        info, clock_reports = self._check_start_time(file, recording.info)
        now_s = self._clocks.get_monotonic_time_s()
        allowance_s = self._build_expectation().allowance_s
        is_silent = now_s - self._last_read_at_s > allowance_s + SILENCE_TIMEOUT_S
        can_take_over = is_silent and not self._queue.ready_count
        placement = timeline.locate_file(file, info, file_id, can_take_over)

        events: list[FeedEvent] = [RepeatedFile()] if placement.is_repeat else []
        if placement.start_index >= info.sample_count:
            yield events
            return

        self._note_logger.log_notes(info)
        events += [*clock_reports, *placement.reports]
        events += [
            RejectedPackets(f"{info.path}: {message}", 0, fault_kind="data_loss")
            for kind, message in info.faults
            if kind == "gap"
        ]
        wait_s = now_s - file.changed_at_s
        if wait_s > MAX_WAIT_S + allowance_s:
            message = "detection is behind the feed: complete files wait for over a minute"
            events.append(RejectedPackets(message, 0, fault_kind="feed_delayed"))
        if placement.is_new_stream:
            timeline.stream_info = info
            self._converter = info.create_converter()
            events.append(StreamStart(_build_source(info)))
        if placement.gap_sample_count:
            self._converter.reset()
            events.append(Gap(placement.gap_sample_count))

        cursor = self._create_cursor(file, info, file_id, placement)
        timeline.advance_cursor(cursor, file.state.mtime_ns)
        yield [*events, cursor]
        yield from self._read_samples(file, recording, cursor)
        self._last_read_at_s = self._clocks.get_monotonic_time_s()

    def _check_start_time(
        self, file: QueuedFile, info: RecordingInfo
    ) -> tuple[RecordingInfo, list[RejectedPackets]]:
        """Return `info` without a start time that cannot be used, and any fault of its clock."""
        if info.start_ns is None or self.requirements.feed.clock == "board":
            return replace(info, start_ns=None), []
        end_ns = info.start_ns + round(1e9 * info.sample_count / info.rate_hz)
        skew_ns = end_ns - file.state.mtime_ns
        is_implausible = info.start_ns < MIN_TIMESTAMP_NS or (
            skew_ns > MAX_AHEAD_NS and file.state.mtime_ns > MIN_TIMESTAMP_NS
        )
        # A slow transfer also causes a skew, so it is a fault only if it could disarm a zone.
        if not (is_implausible or (self.requirements.has_schedules and abs(skew_ns) > MAX_SKEW_NS)):
            return info, []

        clock_name = "modification times" if is_implausible else "own times"
        message = (
            "the files' times differ from their modification times by more than "
            f"{MAX_SKEW_NS / 1e9:g} s. Alarms and schedules use their {clock_name}"
        )
        usable_info = replace(info, start_ns=None) if is_implausible else info
        return usable_info, [RejectedPackets(message, 0, fault_kind="sender_clock")]

    def _create_cursor(
        self, file: QueuedFile, info: RecordingInfo, file_id: str, placement: Placement
    ) -> FileCursor:
        """Return the cursor that points to the first sample of `placement`."""
        previous_cursor = self._timeline.cursor
        remaining_s = (info.sample_count - placement.start_index) / info.rate_hz
        if info.start_ns is None:
            next_time_ns = file.state.mtime_ns - round(1e9 * remaining_s)
        else:
            next_time_ns = info.start_ns + round(1e9 * placement.start_index / info.rate_hz)

        # The previous file's duration also counts, because this one may be only partly written.
        duration_s = (info.sample_count - info.missing_sample_count) / info.rate_hz
        file_duration_s = max(duration_s, self._previous_duration_s)
        self._previous_duration_s = duration_s
        previous_mtime_ns = previous_cursor.max_mtime_ns if previous_cursor else 0
        return FileCursor(
            directory=os.fsencode(self._watcher.root),
            path=os.fsencode(file.path),
            file_id=file_id,
            start_ns=info.start_ns,
            next_index=placement.start_index,
            next_time_ns=next_time_ns,
            remaining_s=remaining_s,
            completed_s=file.completed_s,
            file_duration_s=file_duration_s,
            max_mtime_ns=max(previous_mtime_ns, file.state.mtime_ns),
            oldest_arrival_ns=self._queue.oldest_arrival_ns,
        )

    def _read_samples(
        self, file: QueuedFile, recording: Recording, start_cursor: FileCursor
    ) -> Iterator[list[FeedEvent]]:
        """Yield each block or gap of `recording` from `start_cursor`, with the cursor after it."""
        cursor = start_cursor
        sample_range = range(cursor.next_index, recording.sample_count)
        excerpt = ConcatenatedRecording(split_into_parts(recording), sample_range, self._options)
        for item in _split_blocks(excerpt.iter_stream_items(), recording.rate_hz):
            if isinstance(item, ReadFailure):
                yield [_build_rejection(item.error)]
                continue
            if isinstance(item, Gap):
                self._converter.reset()
                sample_count = item.sample_count
            else:
                sample_count = len(item.samples)
                item = SampleBlock(self._converter(item.samples), cursor.next_time_ns)

            next_index = cursor.next_index + sample_count
            elapsed_s = (next_index - sample_range.start) / recording.rate_hz
            cursor = replace(
                start_cursor,
                next_index=next_index,
                next_time_ns=start_cursor.next_time_ns + round(1e9 * elapsed_s),
                remaining_s=start_cursor.remaining_s - elapsed_s,
            )
            self._timeline.advance_cursor(cursor, file.state.mtime_ns)
            yield [item, cursor]


def _split_blocks(
    items: Iterator[SampleBlock | Gap | ReadFailure], rate_hz: float
) -> Iterator[SampleBlock | Gap | ReadFailure]:
    """Split the blocks of `items` at `MAX_BLOCK_S`, and at `MAX_BLOCK_BYTES` after conversion."""
    for item in items:
        if not isinstance(item, SampleBlock):
            yield item
            continue
        row_bytes = item.samples.shape[1] * max(item.samples.itemsize, 4)
        max_rows = max(1, min(round(MAX_BLOCK_S * rate_hz), MAX_BLOCK_BYTES // row_bytes))
        for start_index in range(0, len(item.samples), max_rows):
            yield item._replace(samples=item.samples[start_index : start_index + max_rows])


def _build_source(info: RecordingInfo) -> Source:
    return Source(0, info.channel_count, info.rate_hz, info.spacing_m, info.standalone_info.marks)


def _build_rejection(error: DasedgeError) -> RejectedPackets:
    fault_kind = "feed_mismatch" if isinstance(error, StreamError) else "data_loss"
    return RejectedPackets(f"skipped {error}", packet_count=1, fault_kind=fault_kind)
