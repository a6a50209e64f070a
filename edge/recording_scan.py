"""Finds the alarms in a whole recording, from Python. See docs/python-api.md.

Files, arrays and DASCore patches are all joined into streams, as `edge-daemon scan` joins files, so
an incident that spans several of them is found.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from edge.core.clock import format_utc_time, parse_time
from edge.core.errors import RecordingError
from edge.core.records import Record, extract_alarm_fields
from edge.model.loading import Model, ModelSource, resolve_model
from edge.pipeline.recording_faults import RecordingFaults
from edge.pipeline.recording_pipeline import create_pipeline, validate_duration
from edge.recordings.concatenation import ConcatenatedRecording, ReadFailure, RecordingPart
from edge.recordings.file_faults import list_file_faults
from edge.recordings.grouping import group_into_streams
from edge.recordings.in_memory import open_in_memory, open_spool
from edge.recordings.recording import FileOptions
from edge.scan.scan import Scan


@dataclass(frozen=True)
class RecordingAlarm:
    """The final report of one alarm. The fields that `Alarm` also has mean the same."""

    id: int
    label: str
    score: float
    channel: int
    position_m: float | None
    """The distance on the recording's own axis, or None if it has neither that nor a spacing."""
    start_s: float
    end_s: float
    start_time: datetime | None
    """`start_s` in UTC, or None if the recording has no timestamps."""
    end_time: datetime | None


def _warn_of_fault(fault: Record) -> None:
    if fault["state"] != "clear":
        warnings.warn(f"{fault['kind']}: {fault['message']}", RuntimeWarning, stacklevel=3)


def scan_recording(
    model: ModelSource,
    source: Any,
    rate_hz: float | None = None,
    spacing_m: float | None = None,
    *,
    on_fault: Callable[[Record], object] = _warn_of_fault,
) -> list[RecordingAlarm]:
    """Run `model` over the whole of `source`, and return its alarms in the order of their ids.

    Args:
        model: A model, a shipped model's name, or the path of a bundle.
        source: The path of a file or a directory, an array with shape (time, channel), or a DASCore
            Patch or Spool.
        rate_hz: The sample rate, if `source` does not have one.
        spacing_m: The channel spacing, if `source` does not have one.
        on_fault: Called with each fault record, such as one for a gap or a cut fibre. The default
            issues a warning.

    Raises:
        DasedgeError: Any part of `source` is invalid or unreadable, or it is too short.
    """
    model = resolve_model(model)
    options = FileOptions(rate_hz, spacing_m)
    if isinstance(source, str | os.PathLike):
        records = _scan_files(model, Path(source), options)
    else:
        records = _scan_in_memory(model, source, options)

    alarms = []
    for record in records:
        if record.get("kind") == "not_analysed":
            raise RecordingError(record["message"])
        if record["type"] == "fault":
            on_fault(record)
        elif record["type"] == "alarm" and record["state"] == "end":
            alarms.append(_build_alarm(record))
    return sorted(alarms, key=lambda alarm: alarm.id)


def _scan_files(model: Model, path: Path, options: FileOptions) -> Iterator[Record]:
    return Scan(model, [path], options, is_continuous=True).iter_reports()


def _scan_in_memory(model: Model, source: Any, options: FileOptions) -> Iterator[Record]:
    is_spool = hasattr(source, "get_contents")
    recordings = open_spool(source, options) if is_spool else [open_in_memory(source, options)]
    streams, faults = group_into_streams(recordings, options)
    yield from faults
    for recording in recordings:
        yield from list_file_faults(recording)

    first_id = 0
    for parts in streams:
        records = list(_scan_stream(model, parts, options))
        alarms = [record for record in records if record["type"] == "alarm"]
        for alarm in alarms:
            alarm["id"] += first_id
        first_id = max([first_id, *(alarm["id"] for alarm in alarms)])
        yield from records


def _scan_stream(
    model: Model, parts: list[RecordingPart], options: FileOptions
) -> Iterator[Record]:
    stream = ConcatenatedRecording(parts, range(parts[-1].stop_index), options)
    info = replace(parts[0].info.standalone_info, sample_count=parts[-1].stop_index)
    pipeline = create_pipeline(model, info)
    validate_duration(model, info)

    recording_faults = RecordingFaults(info, None)
    for step in pipeline.run(stream.iter_stream_items(), info.create_converter()):
        if isinstance(step, ReadFailure):
            raise step.error
        yield from recording_faults.process_reports(step.health_reports)
        for alarm in step.alarms:
            unix_s = stream.to_unix_s(alarm.start_s)
            yield extract_alarm_fields(alarm) | {
                "position_m": info.compute_position_m(alarm.channel),
                "time": None if unix_s is None else format_utc_time(unix_s),
            }


def _build_alarm(record: Record) -> RecordingAlarm:
    start_time = None
    end_time = None
    if record["time"]:
        start_time = datetime.fromtimestamp(parse_time(record["time"]), timezone.utc)
        end_time = start_time + timedelta(seconds=record["end_s"] - record["start_s"])
    names = ("id", "label", "score", "channel", "position_m", "start_s", "end_s")
    fields = {name: record[name] for name in names}
    return RecordingAlarm(**fields, start_time=start_time, end_time=end_time)
