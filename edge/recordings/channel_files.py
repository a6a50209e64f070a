"""Merges the miniSEED files of an archive that stores each channel in a separate file.

Seismological data centres serve a fibre in that form. Scanned separately, each file would be a line
of one channel, so that one event would raise many alarms, all at position 0.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edge.core.errors import DasedgeError
from edge.recordings import format_detection, registry
from edge.recordings.formats.seismic import ChannelSpan, read_channel_span
from edge.recordings.merged_path import create_merged_path
from edge.recordings.recording import prefix_errors

# Two files are simultaneous if they overlap by more than this fraction of the shorter one.
MIN_OVERLAP_FRACTION = 0.5


def merge_channel_files(paths: Sequence[Path]) -> list[Path]:
    """Replace each group of simultaneous single-channel files in `paths` with a `MergedPath`.

    The files of a group have the same network, channel code and sample rate, and different trace
    IDs. The order of `paths` is preserved.
    """
    if len(paths) < 2:
        return list(paths)
    files_by_key = defaultdict[object, list[tuple[ChannelSpan, Path]]](list)
    for path in paths:
        if span := find_channel_span(path):
            network, _, _, channel_code = span.trace_id.split(".", maxsplit=3)
            files_by_key[network, channel_code, span.rate_hz].append((span, path))

    merged_paths: dict[Path, Path] = {}
    for files in files_by_key.values():
        for group in _group_simultaneous_files(sorted(files)):
            if len(group) > 1:
                merged_paths |= dict.fromkeys(group, create_merged_path(group))
    if not merged_paths:
        return list(paths)
    return list(dict.fromkeys(merged_paths.get(path, path) for path in paths))


def find_channel_span(path: Path) -> ChannelSpan | None:
    """Return the span of `path` if it is a readable miniSEED file of one channel, or else None."""
    if registry.FORMATS_BY_SUFFIX.get(path.suffix.lower(), registry.MINISEED) != registry.MINISEED:
        return None
    # An unreadable file is reported when it is opened as a recording.
    with suppress(DasedgeError), prefix_errors(path):
        header = format_detection.read_header(path)
        if format_detection.detect_format(path, header) == registry.MINISEED:
            return read_channel_span(path)
    return None


def _group_simultaneous_files(files: list[tuple[ChannelSpan, Path]]) -> list[list[Path]]:
    """Group `files`, which are sorted by start time, by their overlap with each group's first."""
    groups: list[tuple[ChannelSpan, list[Path], set[str]]] = []
    for span, path in files:
        if not groups or not _is_simultaneous(groups[-1][0], span):
            groups.append((span, [], set()))
        _, group_paths, trace_ids = groups[-1]
        group_paths.append(path)
        trace_ids.add(span.trace_id)
    return [group_paths for _, group_paths, trace_ids in groups if len(trace_ids) > 1]


def _is_simultaneous(first: ChannelSpan, second: ChannelSpan) -> bool:
    overlap_s = min(first.end_s, second.end_s) - second.start_s
    shorter_s = min(first.end_s - first.start_s, second.end_s - second.start_s)
    return overlap_s > MIN_OVERLAP_FRACTION * shorter_s
