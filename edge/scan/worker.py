"""The part of a scan that runs in a worker: it reads a file or chunk, and finds its hits.

Workers do not create alarms. One tracker in the main process does, so the boundaries between
chunks and files do not affect the alarms.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edge.core.errors import DasedgeError, RecordingError
from edge.core.heap import configure_heap_retention
from edge.core.records import Hit, MotionFrame, Record, WindowCounts
from edge.core.stream import (
    SampleBlock,
    count_complete_samples,
    count_constant_samples,
)
from edge.front_ends.framer import WindowBatch
from edge.model.bundle import Bundle
from edge.model.loading import MODEL_REQUIRED_MESSAGE, Model, build_verified_model
from edge.pipeline.recording_faults import RecordingFaults
from edge.pipeline.recording_pipeline import create_pipeline
from edge.pipeline.site_context import SiteContext
from edge.recordings.concatenation import ConcatenatedRecording, ReadFailure, split_into_parts
from edge.recordings.file_faults import make_failure_record
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions, Recording, RecordingInfo
from edge.scan.chunk_reader import ChunkReader
from edge.scan.details import DetailCollector, DetailRequest, StreamDetails
from edge.scan.plan import ScanChunk, requires_ordered_scoring, validate_analysable

# The models that this process has loaded, by `ScanWorker.model_key`.
_model_cache: dict[bytes, Model] = {}
# The reader of the last chunk whose levels this process computed, by segment and stop index. If the
# next job starts at that index, it reuses the reader and needs no warm-up.
_reader_cache: dict[object, ChunkReader] = {}


@dataclass
class ChunkResult:
    """The result of one job. Sample counts are in time steps, and exclude the warm-up.

    Attributes:
        hits: The scores that exceeded their thresholds, in time order.
        window_counts: The numbers of windows that were analysed and that passed the gate.
        complete_sample_count: The time steps in which no channel is missing.
        incomplete_sample_count: The time steps in which at least one channel is missing.
        valid_sample_count: The time steps of the blocks that contain any finite sample.
        constant_sample_counts: For each file path, the time steps in which no channel changes.
        failures: The `not_analysed` records of the files that could not be read or analysed.
        standalone_file_info: The file's metadata, if the job was a whole file.
        faults: The records from the health checks, which do not name their files yet.
        details: What the scan's `DetailRequest` asks for.
        levels: The input of `OrderedStage`, which a chunk of a streaming model has instead of
            hits. Each window batch has one tuple: (levels_db, spans_s, is_run_start, is_run_end).
        health_samples: The input of `OrderedStage`, which a chunk has instead of faults.
    """

    hits: list[Hit] = field(default_factory=list)
    motion_frames: list[MotionFrame] = field(default_factory=list)
    window_counts: WindowCounts = field(default_factory=WindowCounts)
    complete_sample_count: int = 0
    incomplete_sample_count: int = 0
    valid_sample_count: int = 0
    constant_sample_counts: dict[str, int] = field(default_factory=dict)
    failures: list[Record] = field(default_factory=list)
    standalone_file_info: RecordingInfo | None = None
    faults: list[Record] = field(default_factory=list)
    details: StreamDetails = field(default_factory=StreamDetails)
    levels: list[Any] = field(default_factory=list)
    health_samples: list[Any] = field(default_factory=list)

    def count_samples(self, block: np.ndarray, file_info: RecordingInfo) -> None:
        """Add `block`, of shape (time, channel), from the file `file_info` to the sample counts."""
        complete_count = count_complete_samples(block)
        self.complete_sample_count += complete_count
        self.incomplete_sample_count += len(block) - complete_count
        if complete_count or np.isfinite(block).any():
            self.valid_sample_count += len(block)
        if constant_count := count_constant_samples(block, round(file_info.rate_hz)):
            file = str(file_info.path)
            constant_count += self.constant_sample_counts.get(file, 0)
            self.constant_sample_counts[file] = constant_count


@dataclass(frozen=True)
class ScanWorker:
    """Runs a scan's jobs. It is picklable, so it can be sent to another process or machine.

    `model_key` is a hash of `bundle`, under which each process caches the loaded model. The other
    fields, except for `detail_request`, are the arguments of `Scan` with the same names.
    """

    bundle: Bundle
    model_key: bytes
    options: FileOptions
    is_default_model: bool
    site_context: SiteContext | None
    detail_request: DetailRequest

    @property
    def model(self) -> Model:
        """The bundle's model, which each process builds at most once."""
        model = _model_cache.get(self.model_key) or build_verified_model(self.bundle)
        _model_cache[self.model_key] = model
        return model

    def cache_model(self, model: Model) -> None:
        """Cache `model`, so that this process and its forks do not load it again."""
        _model_cache[self.model_key] = model

    def create_detail_collector(self, info: RecordingInfo, sample_count: int) -> DetailCollector:
        """Create the collector for a stream of `sample_count` time steps that starts at `info`."""
        return DetailCollector(
            self.detail_request, self.model, info, sample_count, self.site_context
        )

    def read_info(self, paths: Sequence[Path]) -> list[RecordingInfo | Record]:
        """Return the metadata of each file, or its failure record if it cannot be analysed."""
        return [self._read_file_info(path) for path in paths]

    def scan_jobs(self, jobs: Sequence[Path | ScanChunk]) -> list[ChunkResult]:
        """Return one result for each of `jobs`, which are standalone files or chunks."""
        configure_heap_retention()
        return [
            self._scan_file(job) if isinstance(job, Path) else self._scan_chunk(job) for job in jobs
        ]

    def _read_file_info(self, path: Path) -> RecordingInfo | Record:
        try:
            info = self._open_recording(path).info
            validate_analysable(self.bundle.manifest.front_end, info, is_standalone=False)
        except DasedgeError as error:
            return make_failure_record(path, error)
        return info

    def _open_recording(self, path: Path) -> Recording:
        recording = open_recording(path, self.options)
        if self.is_default_model and recording.spacing_m:
            raise RecordingError(f"{path}: {MODEL_REQUIRED_MESSAGE}")
        if self.site_context:
            self.site_context.validate_channel_count(recording)
        return recording

    def _scan_file(self, path: Path) -> ChunkResult:
        """Run the whole pipeline, except for its tracker, on a standalone file."""
        try:
            recording = self._open_recording(path)
            info = recording.info
            validate_analysable(self.bundle.manifest.front_end, info, is_standalone=True)
        except DasedgeError as error:
            return ChunkResult(failures=[make_failure_record(path, error)])

        collector = self.create_detail_collector(info, info.sample_count)
        pipeline = create_pipeline(
            self.model, info, self.site_context, should_track=False, peaks=collector.peaks
        )
        faults = RecordingFaults(info, self.site_context)
        result = ChunkResult(window_counts=pipeline.detector.windows, standalone_file_info=info)
        parts = split_into_parts(recording)
        items = ConcatenatedRecording(
            parts, range(info.sample_count), self.options
        ).iter_stream_items()
        for step in pipeline.run(items, info.create_converter()):
            if isinstance(step, ReadFailure):
                result.failures.append(make_failure_record(step.path, step.error))
                continue
            result.hits += step.hits
            result.motion_frames += step.motion_frames
            result.faults += faults.process_reports(step.health_reports)
            collector.add_results(step.detections, step.health_reports)
            if isinstance(step.item, SampleBlock):
                samples = step.item.samples
                result.count_samples(samples, info)
                stop_index = round(pipeline.detector.time_s * info.rate_hz)
                collector.add_samples(samples, stop_index - len(samples))
        result.details = collector.drain_details()
        return result

    def _scan_chunk(self, chunk: ScanChunk) -> ChunkResult:
        """Run the stages that do not depend on earlier chunks. `OrderedStage` runs the others."""
        info = chunk.stream_info
        front_end = self.bundle.manifest.front_end
        result = ChunkResult()
        collector = self.create_detail_collector(info, chunk.stream_sample_count)
        detector = None
        if not requires_ordered_scoring(front_end):
            detector = create_pipeline(
                self.model,
                info,
                self.site_context,
                should_track=False,
                should_check_health=False,
                peaks=collector.peaks,
            ).detector
            result.window_counts = detector.windows

        segment_key = (self.model_key, self.options, info, chunk.segment_offset)
        reader = _reader_cache.pop((segment_key, chunk.sample_range.start), None)
        reader = reader or ChunkReader(front_end, chunk)
        _reader_cache.clear()

        for step in reader.read_chunk(chunk, self.options):
            if isinstance(step, ReadFailure):
                result.failures.append(make_failure_record(step.path, step.error))
                continue
            result.health_samples += step.health_samples
            if step.samples is not None:
                result.count_samples(step.samples, step.file_info)
                collector.add_samples(step.samples, step.stop_index - len(step.samples))
            if detector:
                for detection in detector.analyse_batches(step.window_batches):
                    collector.add_results([detection])
                    result.hits += detection.batch.hits if detection.batch else []
            else:
                result.levels += map(_extract_levels, step.window_batches)

        result.details = collector.drain_details()
        if not (detector or chunk.is_segment_end):
            _reader_cache[segment_key, chunk.sample_range.stop] = reader
        return result


def _extract_levels(window_batch: WindowBatch) -> tuple[np.ndarray, np.ndarray, bool, bool]:
    """Return the picklable entry of `ChunkResult.levels` for `window_batch`."""
    levels_db = window_batch.windows.compute_all_features()
    return levels_db, window_batch.spans_s, window_batch.is_run_start, window_batch.is_run_end
