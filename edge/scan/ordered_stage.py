"""Runs the stages of the pipeline that need a stream's chunks in order, in the main process.

The health checks, and a streaming model's noise floor and network, depend on all earlier chunks.
Workers compute the front end's transform and the health samples, which are most of the work.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edge.front_ends.framer import WindowBatch
from edge.front_ends.streaming import build_hop_windows
from edge.pipeline.recording_faults import RecordingFaults
from edge.pipeline.recording_pipeline import create_pipeline
from edge.scan.plan import ScanChunk
from edge.scan.worker import ChunkResult, ScanWorker


class OrderedStage:
    """Completes the results that `worker` returns for a stream, in time order from `chunk`."""

    def __init__(self, worker: ScanWorker, chunk: ScanChunk) -> None:
        info = chunk.stream_info
        site_context = worker.site_context
        self._channels = range(info.channel_count)
        self._collector = worker.create_detail_collector(info, chunk.stream_sample_count)
        self._pipeline = create_pipeline(
            worker.model, info, site_context, should_track=False, peaks=self._collector.peaks
        )
        self._faults = RecordingFaults(info, site_context)

    def complete_result(self, result: ChunkResult) -> None:
        """Replace the levels and health samples in `result` with hits, counts and faults."""
        detector = self._pipeline.detector
        previous_counts = replace(detector.windows)
        window_batches = (
            WindowBatch(build_hop_windows(levels_db), spans_s, self._channels, *run_flags)
            for levels_db, spans_s, *run_flags in result.levels
        )
        detections = list(detector.analyse_batches(window_batches))
        step = self._pipeline.complete_step(None, detections, result.health_samples)

        result.hits += step.hits
        result.motion_frames += step.motion_frames
        result.faults = self._faults.process_reports(step.health_reports)
        self._collector.add_results(detections, step.health_reports)
        result.details.append_details(self._collector.drain_details())
        counts = result.window_counts
        counts.analysed += detector.windows.analysed - previous_counts.analysed
        counts.passed_gate += detector.windows.passed_gate - previous_counts.passed_gate
        result.levels = []
        result.health_samples = []

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the state after the last chunk."""
        health = self._pipeline.health
        health_state = health.get_state() if health else {}
        return self._pipeline.detector.get_state() | health_state | self._faults.get_state()

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned for the same stream."""
        self._pipeline.detector.restore_state(state)
        self._faults.restore_state(state)
        if self._pipeline.health:
            self._pipeline.health.restore_state(state)
