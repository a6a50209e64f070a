"""Find the recordings in a directory tree.

Files in unrecognised formats are named in a warning, so that none is skipped silently.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from edge.core.errors import RecordingError
from edge.core.text import escape_unprintable, make_natural_sort_key
from edge.recordings import format_detection, registry
from edge.recordings.raw_recording import format_names

# Text files with these stems accompany recordings, but are not recordings themselves.
NON_RECORDING_STEMS = ("labels", "label", "readme", "license", "licence", "notes")
NON_RECORDING_SUFFIXES = ("", ".md", *registry.TEXT_SUFFIXES)
RAW_SUFFIXES = (".bin", ".dat")

log = logging.getLogger(__name__)


def resolve_recording_paths(path: Path, should_include_raw: bool = False) -> list[Path]:
    """Return the result of `find_recordings` if `path` is a directory, and otherwise `[path]`.

    Raises:
        RecordingError: `path` is a directory that contains no recordings.
    """
    if not path.is_dir():
        return [path]
    recording_paths = find_recordings(path, should_include_raw=should_include_raw)
    if not recording_paths:
        raise RecordingError(f"{path}: the directory holds no recordings")
    return recording_paths


def find_recordings(directory: Path, should_include_raw: bool = False) -> list[Path]:
    """Search a directory recursively for recordings, following symbolic links.

    Args:
        directory: The root of the search. Hidden entries and documentation files are skipped.
        should_include_raw: Whether to include all files with `RAW_SUFFIXES`. Set it if a site file
            describes the layout of raw binary files.

    Returns:
        The paths, with each directory's entries in natural order (`part9` before `part10`).
        Unreadable paths are included, so that their errors are reported when they are opened.
    """
    recording_paths: list[Path] = []
    skipped_paths_by_suffix = defaultdict[str, list[Path]](list)
    visited_directories = {directory.resolve()}

    def add_unreadable_path(error: OSError) -> None:
        recording_paths.append(Path(error.filename))

    for parent, directory_names, file_names in os.walk(
        directory, onerror=add_unreadable_path, followlinks=True
    ):
        unvisited_names = []
        for name in _sort_visible_names(directory_names):
            resolved_path = Path(parent, name).resolve()
            if resolved_path not in visited_directories:
                visited_directories.add(resolved_path)
                unvisited_names.append(name)
        # `os.walk` descends only into the names that remain in this list.
        directory_names[:] = unvisited_names

        for name in _sort_visible_names(file_names):
            path = Path(parent, name)
            if is_recording(path, should_include_raw):
                recording_paths.append(path)
            elif not _is_documentation(path):
                skipped_paths_by_suffix[path.suffix.lower()].append(path)

    if skipped_paths_by_suffix:
        _log_skipped_files(directory, skipped_paths_by_suffix.values())
    return recording_paths


def is_recording(path: Path, should_include_raw: bool) -> bool:
    """Return whether `find_recordings` would include the file `path`."""
    if _is_documentation(path):
        return False
    suffix = path.suffix.lower()
    is_included_raw = should_include_raw and suffix in RAW_SUFFIXES
    return suffix in registry.FORMATS_BY_SUFFIX or is_included_raw or _has_recording_header(path)


def _is_documentation(path: Path) -> bool:
    has_documentation_stem = path.stem.lower() in NON_RECORDING_STEMS
    return has_documentation_stem and path.suffix.lower() in NON_RECORDING_SUFFIXES


def _log_skipped_files(directory: Path, path_groups: Iterable[list[Path]]) -> None:
    """Log one warning that names the first path of each group, and counts the others."""
    descriptions = []
    for paths in path_groups:
        description = str(paths[0].relative_to(directory))
        if len(paths) > 1:
            description += f" and {len(paths) - 1:,} more with that suffix"
        descriptions.append(description)

    message = (
        f"Note: {directory}: skipped {format_names(descriptions)}; to read a skipped file, give "
        "its path"
    )
    log.warning(escape_unprintable(message))


def _has_recording_header(path: Path) -> bool:
    """Return whether the first bytes of `path` identify a recording, or cannot be read.

    A broken symbolic link counts as a recording, because its target may be an unmounted disk that
    contains recordings.
    """
    with suppress(OSError):
        if not path.is_file():
            return not path.exists()
        header = format_detection.read_header(path)
        has_text_suffix = path.suffix.lower() in registry.TEXT_SUFFIXES
        if has_text_suffix and format_detection.is_text(header):
            return True
        return format_detection.detect_format_by_signature(header) is not None
    return True


def _sort_visible_names(names: list[str]) -> list[str]:
    """Return `names` in natural order, without the hidden ones."""
    return [name for name in sorted(names, key=make_natural_sort_key) if name[0] != "."]
