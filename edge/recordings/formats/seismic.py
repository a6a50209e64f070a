"""Read miniSEED and SEG-2 files with ObsPy, which loads a whole file into memory."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from edge.core.errors import require_extra
from edge.core.text import make_natural_sort_key
from edge.recordings import raw_recording
from edge.recordings.merged_path import list_member_files
from edge.recordings.raw_recording import RawRecording
from edge.recordings.recording import FileOptions

# A trace continues the previous one of its channel if it starts within this many sample intervals
# of that trace's end. A recorder's clock correction causes such a slip.
MAX_SLIP_SAMPLES = 1.5


class ChannelSpan(NamedTuple):
    """The Unix times that a miniSEED file of one channel covers."""

    start_s: float
    end_s: float
    trace_id: str
    rate_hz: float


def read_miniseed(path: Path, options: FileOptions) -> RawRecording:
    """Load a miniSEED file, with one channel for each trace ID, in natural order.

    The records of a trace ID may be anywhere in the file, and `path` may be a `MergedPath`. If the
    traces have different sample rates, `options.dataset` selects one, such as "1000Hz".
    """
    dataset_name, traces, note = _read_traces_at_one_rate(path, "MSEED", options)
    traces_by_id = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: trace.stats.starttime):
        traces_by_id[trace.id].append(trace)
    start_time = min(trace.stats.starttime for trace in traces)

    fragments = []
    for channel, trace_id in enumerate(sorted(traces_by_id, key=make_natural_sort_key)):
        for start_index, trace in _assign_start_indices(traces_by_id[trace_id], start_time):
            fragments.append((start_index, channel, trace.data[:, None]))
    rate_hz = float(f"{traces[0].stats.sampling_rate:.7g}")
    raw = raw_recording.assemble_fragments(fragments, rate_hz)

    # A file that has no date starts at the Unix epoch.
    start_ns = start_time.ns or None
    raw = replace(raw, format="miniSEED", dataset=dataset_name, start_ns=start_ns).with_notes(note)
    if other_count := len(list_member_files(path)) - 1:
        return raw.with_notes(f"merged it with {other_count:,} file(s) of other channels")
    return raw


def _assign_start_indices(traces: list[Any], start_time: Any) -> Iterator[tuple[int, Any]]:
    """Yield each of one channel's sorted `traces` with its sample index from `start_time`."""
    # The stated end of the previous trace, and the number of samples by which it was shifted.
    previous_end_samples = -math.inf
    shift_samples = 0.0
    for trace in traces:
        start_samples = (trace.stats.starttime - start_time) * trace.stats.sampling_rate
        jump_samples = start_samples - previous_end_samples
        if abs(jump_samples) <= MAX_SLIP_SAMPLES:
            shift_samples -= jump_samples
        yield round(start_samples + shift_samples), trace
        previous_end_samples = start_samples + len(trace.data)


def read_channel_span(path: Path) -> ChannelSpan | None:
    """Read the headers of a miniSEED file, and return None unless it has one trace ID."""
    traces = _read_traces(path, "MSEED", is_header_only=True)
    if len({trace.id for trace in traces}) != 1:
        return None
    return ChannelSpan(
        start_s=min(trace.stats.starttime for trace in traces).timestamp,
        end_s=max(trace.stats.endtime for trace in traces).timestamp,
        trace_id=traces[0].id,
        rate_hz=traces[0].stats.sampling_rate,
    )


def read_seg2(path: Path, options: FileOptions) -> RawRecording:
    """Load a SEG-2 file, with one channel for each trace.

    The start time is ignored, because it is a local time with no time zone.
    """
    dataset_name, traces, note = _read_traces_at_one_rate(path, "SEG2", options)
    fragments = [(0, channel, trace.data[:, None]) for channel, trace in enumerate(traces)]
    rate_hz = traces[0].stats.sampling_rate
    raw = raw_recording.assemble_fragments(fragments, float(f"{rate_hz:.7g}"))
    return replace(raw, format="SEG-2", dataset=dataset_name).with_notes(note)


def _read_traces_at_one_rate(
    path: Path, obspy_format: str, options: FileOptions
) -> tuple[str, list[Any], str]:
    """Group a file's traces by sample rate, and return the result of `select_dataset` for them."""
    members = list_member_files(path)
    raw_recording.validate_in_memory_size(sum(member.stat().st_size for member in members))
    traces = [trace for member in members for trace in _read_traces(member, obspy_format)]

    traces_by_rate = defaultdict(list)
    for trace in traces:
        # Log channels contain text, and are skipped.
        if trace.data.dtype.kind in "iuf" and len(trace.data):
            traces_by_rate[f"{trace.stats.sampling_rate:g}Hz"].append(trace)
    return raw_recording.select_dataset(traces_by_rate, options.dataset)


def _read_traces(path: Path, obspy_format: str, is_header_only: bool = False) -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with require_extra("seismic", f"{path}: reading miniSEED and SEG-2"):
            import obspy

        # ObsPy is given a file object, because it would interpret a path as a glob pattern or URL.
        with raw_recording.translate_library_errors(), path.open("rb") as file:
            return list(obspy.read(file, obspy_format, headonly=is_header_only))
