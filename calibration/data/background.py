"""Opens a site's threat-free recording, for site training, thresholds and comparisons.

The recording is one file, or a directory of consecutive files that are read as one stream.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from edge.core.errors import DataError
from edge.core.text import escape_unprintable
from edge.recordings.channel_files import merge_channel_files
from edge.recordings.concatenation import ConcatenatedRecording, concatenate_recordings
from edge.recordings.discovery import find_recordings
from edge.recordings.recording import FileOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Background(ConcatenatedRecording):
    """A site's recording that is assumed to contain no threat."""

    name: str
    """The name of its file or directory."""


def open_background(path: Path, options: FileOptions) -> Background:
    """Open the file `path`, or concatenate the recordings directly inside the directory `path`.

    Raises:
        DataError: `path` contains no recording, or contains an evidence clip.
    """
    paths = _list_top_level_recordings(path, options) if path.is_dir() else [path]
    recording = concatenate_recordings(paths, options, should_sort_by_time=True)
    if any(part.info.is_evidence for part in recording.parts):
        raise DataError(
            f"{path}: contains evidence clips of alarms; expected a threat-free background. "
            "Pass clips with --data"
        )
    return Background(**vars(recording), name=path.resolve().name)


def _list_top_level_recordings(directory: Path, options: FileOptions) -> list[Path]:
    recording_paths = find_recordings(directory, should_include_raw=bool(options.layout))
    all_paths = merge_channel_files(recording_paths)
    paths = [path for path in all_paths if path.parent == directory]

    skipped_count = len(all_paths) - len(paths)
    if skipped_count:
        note = f"Note: {directory}: skipped {skipped_count:,} recording(s) in its subdirectories"
        log.warning(escape_unprintable(note))

    if not paths:
        raise DataError(f"{directory}: holds no recordings")
    return paths
