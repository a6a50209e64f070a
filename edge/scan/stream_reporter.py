"""Converts the results of a scan's jobs to alarm and fault records, and accumulates its summary.

All hits of a stream pass through one tracker, so an alarm can span chunks and files.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from edge.alarms.site_records import AlarmRecordBuilder
from edge.alarms.tracker import Tracker
from edge.core.clock import format_utc_time
from edge.core.errors import RecordingError
from edge.core.records import Alarm, Record, Summary, extract_alarm_fields
from edge.model.loading import Model
from edge.pipeline.recording_pipeline import create_tracker
from edge.pipeline.site_context import SiteContext, SiteTracker
from edge.recordings.concatenation import (
    ConcatenatedRecording,
    NoteLogger,
    RecordingPart,
    find_part,
    split_into_parts,
)
from edge.recordings.file_faults import list_file_faults, make_failure_record
from edge.recordings.recording import FileOptions
from edge.scan.constant_signal import iter_constant_signal_faults
from edge.scan.details import StreamDetails
from edge.scan.worker import ChunkResult

ScanStream = list[RecordingPart] | Path
"""The parts of a stream, or the path of a standalone file whose metadata has not been read."""


class StreamReporter:
    """Produces the records of one scan, stream by stream. The arguments are those of `Scan`.

    Attributes:
        summary: The totals of all streams so far.
        analysed_streams: The parts of each stream so far, except those that could not be opened
            or had too few valid samples.
        stream_details: The details of each of `analysed_streams`.
    """

    def __init__(
        self,
        model: Model,
        options: FileOptions,
        site_context: SiteContext | None,
        alarm_ids: Iterator[int],
    ) -> None:
        self._manifest = model.manifest
        self._model_id = model.model_id
        self._options = options
        self._site_context = site_context
        self._alarm_ids = alarm_ids
        self._note_logger = NoteLogger()
        self._record_builder = AlarmRecordBuilder()
        self.summary = Summary(
            model=model.manifest.name, is_simulated_model=model.manifest.trained_on.simulated
        )
        self.analysed_streams: list[list[RecordingPart]] = []
        self.stream_details: list[StreamDetails] = []

    def iter_stream_records(
        self, stream: ScanStream, results: Iterable[ChunkResult]
    ) -> Iterator[Record]:
        """Yield the alarm and fault records of `stream`, given its jobs' `results` in order."""
        parts = [] if isinstance(stream, Path) else stream
        tracker = None
        failed_files: set[str] = set()
        health_faults: list[Record] = []
        details = StreamDetails()
        valid_sample_count = 0
        constant_sample_counts = Counter[str]()

        for result in results:
            # Several chunks can fail on the same file, which is reported only once.
            for failure in result.failures:
                if failure["file"] not in failed_files:
                    yield failure
            failed_files |= {failure["file"] for failure in result.failures}

            if not parts and result.standalone_file_info:
                parts = split_into_parts(result.standalone_file_info)
            if not parts:
                return
            if tracker is None:
                tracker = create_tracker(
                    self._manifest, parts[0].info, self._site_context, self._alarm_ids
                )
                yield from self._report_stream_metadata(parts)

            self._add_to_summary(result, parts[0].info.channel_count)
            valid_sample_count += result.valid_sample_count
            constant_sample_counts.update(result.constant_sample_counts)
            alarms = tracker.add(result.hits, result.motion_frames)
            yield from (self._report_alarm(alarm, parts, tracker) for alarm in alarms)
            health_faults += result.faults
            details.append_details(result.details)

        if tracker is None:
            return
        for alarm in tracker.expire_alarms(math.inf):
            yield self._report_alarm(alarm, parts, tracker)
        # These follow the alarms, so that the order does not depend on the chunk boundaries.
        yield from (self._report_health_fault(fault, parts) for fault in health_faults)
        yield from iter_constant_signal_faults(parts, constant_sample_counts)

        last_info = parts[-1].info
        min_sample_count = self._manifest.front_end.compute_min_input_samples(last_info.rate_hz)
        if valid_sample_count < min_sample_count and not failed_files:
            error = RecordingError(
                f"{last_info.path}: not analysed: too few valid samples; the recording is too "
                "short, its shape is not (time, channel), or its samples are all NaN"
            )
            yield make_failure_record(last_info.path, error)
        else:
            self.analysed_streams.append(parts)
            self.stream_details.append(details)

    def _report_stream_metadata(self, parts: list[RecordingPart]) -> Iterator[Record]:
        """Count the gaps between `parts` as lost, log each file's notes and yield its faults."""
        gap_sample_count = parts[-1].stop_index - sum(len(part.sample_range) for part in parts)
        feed_counts = self.summary.feed_counts
        feed_counts.samples_lost = (feed_counts.samples_lost or 0) + gap_sample_count

        info_by_path = {part.info.path: part.info for part in parts}
        for info in info_by_path.values():
            self._note_logger.log_notes(info)
            yield from list_file_faults(info)

    def _add_to_summary(self, result: ChunkResult, channel_count: int) -> None:
        feed_counts = self.summary.feed_counts
        feed_counts.channels = max(feed_counts.channels or 0, channel_count)
        feed_counts.samples += result.complete_sample_count
        feed_counts.samples_lost = (feed_counts.samples_lost or 0) + result.incomplete_sample_count
        self.summary.window_counts.analysed += result.window_counts.analysed
        self.summary.window_counts.passed_gate += result.window_counts.passed_gate

    def _report_alarm(self, alarm: Alarm, parts: list[RecordingPart], tracker: Tracker) -> Record:
        """Count `alarm` if it starts, and return its record with the file, time and location."""
        if alarm.state == "start":
            self.summary.alarm_count += 1

        record = extract_alarm_fields(alarm)
        if isinstance(tracker, SiteTracker) and self._site_context:
            record = self._record_builder.build_record(alarm, self._manifest, tracker.channel_map)
        elif isinstance(tracker, SiteTracker):
            record["position_m"] = tracker.channel_map.get_position_m(alarm.channel)

        return {
            **record,
            **self._locate_time(alarm.start_s, parts),
            "model": self._manifest.name,
            "model_id": self._model_id,
        }

    def _report_health_fault(self, fault: Record, parts: list[RecordingPart]) -> Record:
        """Return the record `fault`, with its file and time added to its fields and its message."""
        time_fields = self._locate_time(fault["start_s"], parts)
        message = f"{time_fields['file']}, at {fault['start_s']:,.0f} s: {fault['message']}"
        return fault | time_fields | {"message": message}

    def _locate_time(self, time_s: float, parts: list[RecordingPart]) -> Record:
        """Return the `file` and `time` fields for the stream time `time_s`."""
        path = find_part(parts, time_s * parts[0].info.rate_hz).info.path
        unix_s = ConcatenatedRecording(parts, range(0), self._options).to_unix_s(time_s)
        return {"file": str(path), "time": None if unix_s is None else format_utc_time(unix_s)}
