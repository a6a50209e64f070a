"""Concatenate files into continuous streams, for scans, site training and `edge-daemon feed`.

Recorders split their output into many files. This module assigns each file a sample offset in its
stream, and reads the stream across those files.
"""

import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from edge.core.errors import DasedgeError
from edge.core.stream import Gap, SampleBlock, iter_nan_blocks
from edge.core.text import escape_unprintable
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions, Recording, RecordingInfo

log = logging.getLogger(__name__)

ConcatenatedRecordingT = TypeVar("ConcatenatedRecordingT", bound="ConcatenatedRecording")


class RecordingPart(NamedTuple):
    """A range of a file's samples that has no outage and does not overlap the previous file."""

    info: RecordingInfo
    file_offset: int
    """The stream's sample index that corresponds to sample 0 of the file."""
    sample_range: range
    """The part's sample indices within the file."""

    @property
    def start_index(self) -> int:
        """The stream's sample index at which the part starts."""
        return self.file_offset + self.sample_range.start

    @property
    def stop_index(self) -> int:
        """The stream's sample index just after the end of the part."""
        return self.file_offset + self.sample_range.stop


def split_into_parts(
    info: RecordingInfo, file_offset: int = 0, overlap_samples: int = 0
) -> list[RecordingPart]:
    """Split a file at its outages, and return the parts that are not empty.

    Args:
        info: The file's metadata.
        file_offset: The stream's sample index that corresponds to sample 0 of the file.
        overlap_samples: The number of leading samples to omit as duplicates of the previous file.
    """
    parts = []
    for contiguous_range in info.contiguous_ranges:
        sample_range = range(max(overlap_samples, contiguous_range.start), contiguous_range.stop)
        if sample_range:
            parts.append(RecordingPart(info, file_offset, sample_range))
    return parts


def find_part(parts: Sequence[RecordingPart], sample_index: float) -> RecordingPart:
    """Return the last of `parts` that starts at or before `sample_index`, or else the first.

    `sample_index` is an index in the stream, and is rounded to the nearest sample.
    """
    started_count = bisect_right(parts, sample_index + 0.5, key=lambda part: part.start_index)
    return parts[max(1, started_count) - 1]


class ReadFailure(NamedTuple):
    """A stream item that reports a read error. The unread samples follow it as NaN blocks."""

    path: Path
    error: DasedgeError


@dataclass(frozen=True)
class ConcatenatedRecording:
    """A range of samples from consecutive files, each of which is opened only when it is read."""

    parts: Sequence[RecordingPart]
    sample_range: range
    """The stream's sample indices that this recording covers."""
    options: FileOptions
    """The options with which the files are opened."""

    @property
    def info(self) -> RecordingInfo:
        """The first file's metadata. All files have the same sample rate and channels."""
        return self.parts[0].info

    @property
    def duration_s(self) -> float:
        """The duration of `sample_range`, including any gaps."""
        return len(self.sample_range) / self.info.rate_hz

    def to_unix_s(self, time_s: float) -> float | None:
        """Convert `time_s`, measured from the start of `sample_range`, to Unix time.

        The conversion uses the start time of the file that contains `time_s`, and returns None if
        that file has none.
        """
        sample_index = self.sample_range.start + time_s * self.info.rate_hz
        info, file_offset, _ = find_part(self.parts, sample_index)
        if info.start_ns is None:
            return None
        return info.start_ns / 1e9 + (sample_index - file_offset) / info.rate_hz

    def slice_samples(
        self: ConcatenatedRecordingT, start_index: int, stop_index: int | None
    ) -> ConcatenatedRecordingT:
        """Return a copy that covers `sample_range[start_index:stop_index]`."""
        return replace(self, sample_range=self.sample_range[start_index:stop_index])

    def iter_stream_items(self) -> Iterator[SampleBlock | Gap | ReadFailure]:
        """Read `sample_range` as input for the detection loop.

        Yields:
            Blocks of unconverted samples with shape (time, channel), a `Gap` wherever parts are not
            adjacent, and a `ReadFailure` for each part that cannot be read to its end.
        """
        next_index = self.sample_range.start
        stop_index = self.sample_range.stop
        for part in self.parts:
            part_start = min(stop_index, max(next_index, part.start_index))
            part_stop = min(stop_index, part.stop_index)
            if part_start > next_index:
                yield Gap(part_start - next_index)
            next_index = part_start

            file = part.info
            file_range = range(part_start - part.file_offset, part_stop - part.file_offset)
            try:
                if file_range:
                    file = open_if_closed(file, self.options)
                    for block in file.iter_raw_blocks(file_range):
                        next_index += len(block)
                        yield SampleBlock(block, 0)
            except DasedgeError as error:
                yield ReadFailure(file.path, error)

            unread_count = part_stop - next_index
            yield from (
                SampleBlock(block, 0) for block in iter_nan_blocks(unread_count, file.channel_count)
            )
            next_index = max(next_index, part_stop)

    def iter_blocks(self) -> Iterator[np.ndarray]:
        """Yield strain rate in blocks with shape (time, channel), omitting the gaps between parts.

        Raises:
            DasedgeError: A file cannot be read.
        """
        to_strain_rate = self.info.create_converter()
        for item in self.iter_stream_items():
            if isinstance(item, ReadFailure):
                raise item.error
            if isinstance(item, SampleBlock):
                yield to_strain_rate(item.samples)


def sort_by_start_time(files: Sequence[RecordingInfo]) -> list[RecordingInfo]:
    """Return `files` sorted by start time, or in the order given if any has no start time."""
    if all(file.start_ns is not None for file in files):
        return sorted(files, key=lambda file: file.start_ns or 0)
    return list(files)


def open_if_closed(file: RecordingInfo, options: FileOptions) -> Recording:
    """Return `file` if it is an open recording, and otherwise open it with `options`."""
    return file if isinstance(file, Recording) else open_recording(file.path, options)


class NoteLogger:
    """A logger that reports each distinct note once, even if many files of an archive have it."""

    def __init__(self) -> None:
        self._logged_notes: set[str] = set()

    def log_notes(self, info: RecordingInfo) -> None:
        """Log a warning for each of `info.notes` that has not been logged before."""
        for note in info.notes:
            if note not in self._logged_notes:
                self._logged_notes.add(note)
                log.warning(escape_unprintable(f"Note: {info.path}: {note}"))


def concatenate_recordings(
    paths: Iterable[Path], options: FileOptions, should_sort_by_time: bool
) -> ConcatenatedRecording:
    """Concatenate files without outages or gaps between them, regardless of their start times.

    The notes and faults of the files are logged as warnings.

    Args:
        paths: The files to concatenate.
        options: The options with which the files are opened.
        should_sort_by_time: Whether to sort the files by start time, if all of them have one.

    Raises:
        RecordingError: A file cannot be opened, or is incompatible with the first file.
    """
    files = [open_recording(path, options).info for path in paths]
    if should_sort_by_time:
        files = sort_by_start_time(files)

    parts: list[RecordingPart] = []
    note_logger = NoteLogger()
    sample_count = 0
    for file in files:
        file.validate_continuation(parts[0].info if parts else file)
        fault_messages = [message for _, message in file.faults]
        note_logger.log_notes(replace(file, notes=(*file.notes, *fault_messages)))
        for sample_range in file.contiguous_ranges:
            parts.append(RecordingPart(file, sample_count - sample_range.start, sample_range))
            sample_count += len(sample_range)
    return ConcatenatedRecording(tuple(parts), range(sample_count), options)
