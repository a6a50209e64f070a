"""Groups files into streams, and reports the gaps and overlaps between them as faults."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path

import numpy as np

from edge.core.errors import DasedgeError, RecordingError
from edge.core.records import Record
from edge.recordings.concatenation import (
    RecordingPart,
    open_if_closed,
    sort_by_start_time,
    split_into_parts,
)
from edge.recordings.file_faults import make_failure_record, make_file_fault
from edge.recordings.readers import DEFAULT_FILE_OPTIONS
from edge.recordings.recording import FileOptions, RecordingInfo

# Start times are rounded, so two files are contiguous if the gap or overlap between them is within
# the larger of these tolerances.
JOIN_TOLERANCE_SAMPLES = 1.5
JOIN_TOLERANCE_S = 0.001
# Files that overlap by more than this, and have different samples, were not recorded consecutively.
MAX_CLOCK_ERROR_S = 2.0
# The number of samples that are compared to test whether an overlap is duplicated data.
OVERLAP_COMPARISON_SAMPLES = 64


def group_into_streams(
    files: Sequence[RecordingInfo], options: FileOptions = DEFAULT_FILE_OPTIONS
) -> tuple[list[list[RecordingPart]], list[Record]]:
    """Group files into streams: one for each fibre segment and each simultaneous recorder.

    If all files have a start time, that determines their offsets in a stream. Otherwise, they are
    concatenated in the order given.

    Args:
        files: The metadata of the files.
        options: The options with which files are opened to compare overlapping samples.

    Returns:
        The parts of each stream, and fault records for the gaps and overlaps between files and for
        the files that are incompatible with their stream.
    """
    streams: list[list[RecordingPart]] = []
    faults: list[Record] = []
    has_start_times = all(file.start_ns is not None for file in files)
    for file in sort_by_start_time(files):
        candidate_streams = [
            parts for parts in streams if file.is_same_fibre_segment(parts[0].info)
        ]
        if candidate_streams:
            try:
                file.validate_continuation(candidate_streams[0][0].info)
            except RecordingError as error:
                faults.append(make_failure_record(file.path, error))
                continue

        # The streams whose last file is probably from the same recorder are tried first.
        candidate_streams.sort(
            key=lambda parts: get_recorder_key(parts[-1].info.path) != get_recorder_key(file.path)
        )
        for parts in candidate_streams:
            if _try_append_file(
                parts, file, has_start_times=has_start_times, options=options, faults=faults
            ):
                break
        else:
            streams.append(split_into_parts(file))
    return streams, faults


def get_recorder_key(path: Path) -> tuple[str, str]:
    """Return the directory and file name without the numbers that vary for a single recorder."""
    return re.sub(r"\d{3,}", "", str(path.parent)), re.sub(r"\d+", "", path.name)


def _compute_join_tolerance_samples(rate_hz: float) -> float:
    return max(JOIN_TOLERANCE_SAMPLES, JOIN_TOLERANCE_S * rate_hz)


class JoinKind(Enum):
    """How a file's start relates to the end of the previous file."""

    CONTIGUOUS = auto()
    GAP = auto()
    DUPLICATE = auto()
    """The file starts by repeating the previous file's last samples."""
    CLOCK_ERROR = auto()
    """The files overlap slightly, with different samples."""
    CONFLICT = auto()
    """The files have different samples for the same time, for too long to be a clock error."""


def measure_join(
    previous: RecordingInfo, file: RecordingInfo, options: FileOptions
) -> tuple[JoinKind, int]:
    """Return how `file` follows `previous`, and the length of the gap or overlap in time steps.

    Both files must have a start time. They are opened with `options` if they overlap.
    """
    elapsed_s = ((file.start_ns or 0) - (previous.start_ns or 0)) / 1e9
    gap_samples = elapsed_s * file.rate_hz - previous.sample_count
    sample_count = round(abs(gap_samples))
    if abs(gap_samples) <= _compute_join_tolerance_samples(file.rate_hz):
        return JoinKind.CONTIGUOUS, 0
    if gap_samples > 0:
        return JoinKind.GAP, sample_count
    if elapsed_s >= 0 and _is_overlap_duplicated(previous, file, sample_count, options):
        return JoinKind.DUPLICATE, sample_count

    max_error_samples = min(
        MAX_CLOCK_ERROR_S * file.rate_hz, file.sample_count / 2, previous.sample_count / 2
    )
    kind = JoinKind.CLOCK_ERROR if sample_count <= max_error_samples else JoinKind.CONFLICT
    return kind, sample_count


def _try_append_file(
    parts: list[RecordingPart],
    file: RecordingInfo,
    *,
    has_start_times: bool,
    options: FileOptions,
    faults: list[Record],
) -> bool:
    """Append the parts of `file` to the stream `parts`, and any gap or overlap to `faults`.

    Returns:
        False, with nothing appended, if `file` and the stream have different samples for the same
        time, and their overlap is too long to be a clock error.
    """
    last_part = parts[-1]
    previous = last_part.info
    kind = JoinKind.CONTIGUOUS
    sample_count = 0
    if has_start_times:
        kind, sample_count = measure_join(previous, file, options)
    if kind == JoinKind.CONFLICT:
        return False

    gap_samples = 0
    duration_s = sample_count / file.rate_hz
    file_names = f"{previous.path} and {file.path}"
    if kind == JoinKind.GAP:
        gap_samples = sample_count
        message = f"{duration_s:.3f} s are missing between {file_names}"
        faults.append(make_file_fault(file.path, "gap", message))
    elif kind == JoinKind.DUPLICATE:
        gap_samples = -sample_count
        duration_s = min(sample_count, file.sample_count) / file.rate_hz
        message = f"{duration_s:.3f} s are duplicated in {file_names}"
        faults.append(make_file_fault(file.path, "overlap", message))
    elif kind == JoinKind.CLOCK_ERROR:
        message = (
            f"the clock jumps backward by {duration_s:.3f} s between {file_names}; both files are "
            "read in full"
        )
        faults.append(make_file_fault(file.path, "overlap", message))

    parts += split_into_parts(
        file, file_offset=last_part.stop_index + gap_samples, overlap_samples=max(0, -gap_samples)
    )
    return True


def _is_overlap_duplicated(
    previous: RecordingInfo, file: RecordingInfo, overlap_samples: int, options: FileOptions
) -> bool:
    """Return whether `file` starts by repeating the last `overlap_samples` of `previous`."""
    compared_count = min(OVERLAP_COMPARISON_SAMPLES, overlap_samples, file.sample_count)
    overlap_start = previous.sample_count - overlap_samples
    # Start times are rounded, so the match may be offset by a few samples.
    tolerance_samples = round(_compute_join_tolerance_samples(file.rate_hz))
    search_range = range(
        max(0, overlap_start - tolerance_samples),
        min(previous.sample_count, overlap_start + compared_count + tolerance_samples),
    )

    if not search_range:
        return False
    try:
        previous_samples = _read_raw_samples(previous, search_range, options)
        leading_samples = _read_raw_samples(file, range(compared_count), options)
    except DasedgeError:
        return False

    return any(
        np.array_equal(
            previous_samples[offset : offset + compared_count], leading_samples, equal_nan=True
        )
        for offset in range(len(previous_samples) - compared_count + 1)
    )


def _read_raw_samples(file: RecordingInfo, sample_range: range, options: FileOptions) -> np.ndarray:
    return np.concatenate(list(open_if_closed(file, options).iter_raw_blocks(sample_range)))
