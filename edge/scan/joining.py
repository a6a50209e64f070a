"""Finds the files that one recorder wrote consecutively, which a scan joins by default.

A detector that starts again for each short file never establishes a noise floor, so it would take a
machine that runs through several files for background.
"""

from collections.abc import Sequence
from pathlib import Path

from edge.core.errors import RecordingError
from edge.recordings.grouping import MAX_CLOCK_ERROR_S, get_recorder_key
from edge.recordings.recording import RecordingInfo
from edge.recordings.registry import find_format_by_suffix


def can_have_start_time(path: Path) -> bool:
    """Return whether the file must be opened to find out if it continues another file."""
    return find_format_by_suffix(path).may_have_start_time


def is_feed_recording(file: RecordingInfo | Path) -> bool:
    """Return whether `file` has a start time and is not an evidence clip."""
    return isinstance(file, RecordingInfo) and file.start_ns is not None and not file.is_evidence


def find_consecutive_files(
    files: Sequence[RecordingInfo | Path],
) -> list[list[RecordingInfo | Path]]:
    """Group `files`, so that each starts within `MAX_CLOCK_ERROR_S` of the end of the previous.

    Returns:
        The groups, in the order in which their earliest files occur in `files`.
    """
    groups_by_index: dict[int, list[RecordingInfo | Path]] = {}
    timed_files = []
    for index, file in enumerate(files):
        if isinstance(file, RecordingInfo) and is_feed_recording(file):
            timed_files.append((index, file))
        else:
            groups_by_index[index] = [file]

    # The last file of each group that a later file can still continue.
    last_files: dict[int, RecordingInfo] = {}
    for index, file in sorted(timed_files, key=lambda entry: entry[1].start_ns or 0):
        last_files = {
            group_index: last_file
            for group_index, last_file in last_files.items()
            if _compute_gap_s(last_file, file) <= MAX_CLOCK_ERROR_S
        }
        # A group from the same recorder is preferred, and then the one with the smallest gap.
        candidates = [
            (
                get_recorder_key(last_file.path) != get_recorder_key(file.path),
                abs(_compute_gap_s(last_file, file)),
                group_index,
            )
            for group_index, last_file in last_files.items()
            if _can_continue(last_file, file)
        ]
        group_index = min(candidates)[-1] if candidates else index
        groups_by_index.setdefault(group_index, []).append(file)
        last_files[group_index] = file
    return [groups_by_index[index] for index in sorted(groups_by_index)]


def _compute_gap_s(previous: RecordingInfo, file: RecordingInfo) -> float:
    elapsed_s = ((file.start_ns or 0) - (previous.start_ns or 0)) / 1e9
    return elapsed_s - previous.sample_count / previous.rate_hz


def _can_continue(previous: RecordingInfo, file: RecordingInfo) -> bool:
    max_overlap_s = min(MAX_CLOCK_ERROR_S, previous.sample_count / previous.rate_hz / 2)
    if _compute_gap_s(previous, file) < -max_overlap_s or not file.is_same_fibre_segment(previous):
        return False
    try:
        file.validate_continuation(previous)
    except RecordingError:
        return False
    return True
