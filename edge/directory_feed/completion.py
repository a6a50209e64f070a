"""Looks for signs that the writer of a file has not finished, and identifies a file by content.

A file that has stopped growing can still be incomplete: its writer may have paused, or may have
allocated the whole file in advance.
"""

import fcntl
import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from edge.recordings import registry
from edge.recordings.recording import Recording

# The number of time steps that identify a file, and that are examined at its end.
INSPECTED_SAMPLES = 16


def is_locked(path: Path) -> bool:
    """Return whether another process holds an exclusive lock, as an HDF5 writer does."""
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def has_unwritten_end(recording: Recording) -> bool:
    """Return whether `recording` ends in zeros or missing values, or within a line of text."""
    if recording.sample_count < INSPECTED_SAMPLES:
        return True
    if registry.find_format_by_suffix(recording.path) == registry.TEXT:
        with recording.path.open("rb") as file:
            is_text = b"\0" not in file.read(4096)
            file.seek(-1, 2)
            if is_text and file.read() not in b"\r\n":
                return True
    last_rows = _read_rows(recording, range(recording.sample_count)[-INSPECTED_SAMPLES:])
    return not np.nan_to_num(last_rows).any()


def compute_file_id(recording: Recording, inode: int) -> str:
    """Return a digest that is unchanged when the file grows or is renamed.

    If the file has a start time, its copies have the same digest. Otherwise, `inode` is included,
    because different files can start with the same samples.
    """
    first_rows = _read_rows(recording, range(recording.sample_count)[:INSPECTED_SAMPLES])
    digest = hashlib.sha1(first_rows.astype(float).tobytes())
    digest.update(str(recording.start_ns or inode).encode())
    return digest.hexdigest()[:20]


def _read_rows(recording: Recording, sample_range: range) -> np.ndarray:
    return np.concatenate(list(recording.iter_raw_blocks(sample_range)))
