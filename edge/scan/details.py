"""Collects what `scan --scores` and `scan --plot` need, so that the files are read only once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from edge.health.monitor import HealthReport
from edge.loop import Detection, Detector
from edge.model.loading import Model
from edge.model.scorer import ScoredBatch
from edge.pipeline.recording_pipeline import compute_threshold_logits, create_pipeline
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import RecordingInfo
from edge.scan.plot_data import PlotData, ScorePeakReducer, WaterfallReducer
from edge.scores import ScoreCollector, ScoreLog


@dataclass(frozen=True)
class DetailRequest:
    """The details that a scan collects in addition to its hits."""

    has_scores: bool = False
    plotted_paths: frozenset[Path] = frozenset()
    """The first file of each stream that needs `PlotData`."""


@dataclass
class StreamDetails:
    """The requested details of all or part of a stream."""

    score_log: ScoreLog = field(default_factory=ScoreLog)
    plot_data: PlotData = field(default_factory=PlotData)

    def append_details(self, other: "StreamDetails") -> None:
        """Append `other`, which is a later part of the same stream."""
        self.score_log.append_windows(other.score_log)
        self.plot_data.append_entries(other.plot_data)


class DetailCollector:
    """Collects the details of `request` from consecutive results of one stream.

    Args:
        request: The details to collect.
        model: The model that the scan runs.
        info: The metadata of the stream's first file.
        sample_count: The length of the whole stream.
        site_context: The site whose thresholds apply, if any.

    Attributes:
        peaks: The accumulator that the stream's detector must be created with, if any.
    """

    def __init__(
        self,
        request: DetailRequest,
        model: Model,
        info: RecordingInfo,
        sample_count: int,
        site_context: SiteContext | None,
    ) -> None:
        self._model = model
        self._info = info
        self._site_context = site_context
        self._plot_data = PlotData()
        self._scores = ScoreCollector(model, info, site_context) if request.has_scores else None

        self.peaks: ScorePeakReducer | None = None
        self._waterfall: WaterfallReducer | None = None
        if info.path in request.plotted_paths:
            threshold_logits = compute_threshold_logits(model.manifest, info, site_context)
            self.peaks = ScorePeakReducer(model.manifest, info, threshold_logits, sample_count)
            self._waterfall = WaterfallReducer(info.rate_hz, sample_count)

    def add_samples(self, samples: np.ndarray, start_index: int) -> None:
        """Add `samples`, shaped (time, channel), whose first time step is `start_index`."""
        if self._waterfall:
            self._waterfall.add_samples(samples, start_index)

    def add_results(
        self, detections: Sequence[Detection], reports: Sequence[HealthReport] = ()
    ) -> None:
        """Add the detector's next `detections`, and the next health `reports`."""
        for batch in (detection.batch for detection in detections if detection.batch):
            if self.peaks:
                end_times_s = batch.window_batch.spans_s[:, 1]
                self._plot_data.score_peaks += self.peaks.reduce_batch(end_times_s)
            if self._scores:
                self._scores.add_batch(self._score_gated_windows(batch))
        if self._scores:
            self._scores.add_reports(reports)

    def drain_details(self) -> StreamDetails:
        """Return the details that were collected since the last call."""
        details = StreamDetails(plot_data=self._plot_data)
        self._plot_data = PlotData()
        if self._waterfall:
            details.plot_data.level_rows = self._waterfall.drain_rows()
        if self._scores:
            details.score_log = self._scores.log
            self._scores.log = ScoreLog()
        return details

    def _score_gated_windows(self, batch: ScoredBatch) -> ScoredBatch:
        """Return `batch`, with scores for any valid windows that the gate rejected."""
        valid_count = np.count_nonzero(~np.isnan(batch.window_batch.windows.novelty))
        scored_count = len(batch.scores.logits) if batch.scores else 0
        if scored_count >= valid_count:
            return batch
        (detection,) = self._ungated_detector.analyse_batches([batch.window_batch])
        assert detection.batch is not None
        return detection.batch

    @cached_property
    def _ungated_detector(self) -> Detector:
        return create_pipeline(
            self._model,
            self._info,
            self._site_context,
            should_track=False,
            should_check_health=False,
            is_gate_enabled=False,
        ).detector
