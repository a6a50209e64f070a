"""Computes the scores, and optionally the features, of every window of a recording.

The scores come from the same pipeline that raises alarms, with its gate disabled, so an offline
analysis uses the same values as a live run. See docs/python-api.md.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edge.core.errors import StreamError, require_extra
from edge.core.records import Record
from edge.core.stream import SampleBlock
from edge.health.channel_status import ChannelStatus
from edge.health.monitor import HealthReport
from edge.model.loading import Model, ModelSource, resolve_model
from edge.model.scorer import ScoredBatch
from edge.pipeline.pipeline import PipelineStep
from edge.pipeline.recording_faults import RecordingFaults
from edge.pipeline.recording_pipeline import (
    compute_threshold_logits,
    create_pipeline,
    validate_duration,
)
from edge.pipeline.site_context import SiteContext
from edge.recordings.in_memory import open_in_memory
from edge.recordings.recording import FileOptions, RecordingInfo

# This limits the total number of logits and features that are held in memory (2 GiB of float32).
MAX_VALUES = 1 << 29


@dataclass(frozen=True)
class WindowScores:
    """The scores of every window. A cell is the unit that receives one score, such as a sensor."""

    scores: np.ndarray
    """Scores from 0 to 1, shaped (time, cell, label). NaN if a window had too few valid samples."""
    time_s: np.ndarray
    """The end time of each window, measured from the first sample."""
    channel: np.ndarray
    """The middle channel of each cell."""
    labels: tuple[str, ...]
    thresholds: np.ndarray
    """The thresholds, shaped (label,), or (cell, label) if they differ between cells."""
    is_valid: np.ndarray
    """Whether the health checks accepted the samples of each window, shaped (time, cell)."""
    faults: tuple[Record, ...]
    """The fault records from the health checks, such as one for a cut fibre."""
    features: np.ndarray | None = None
    """The front end's output, with shape (time, cell, ...), if it was requested."""
    position_m: np.ndarray | None = None
    """The distance of each cell's middle channel, if the recording has distances or a spacing."""
    start_ns: int | None = None
    """The Unix time of the first sample, if the recording has timestamps."""

    def to_patch(self, label: str | None = None) -> Any:
        """Return a DASCore Patch of the scores of `label`, or of the highest of all labels.

        Its dimensions are time, and either distance or channel. An invalid window is NaN.
        """
        with require_extra("files", "to_patch"):
            import dascore
        if label is not None and label not in self.labels:
            raise StreamError(f"label is {label!r}; expected one of {', '.join(self.labels)}")
        scores = self.scores[:, :, self.labels.index(label)] if label else self.scores.max(axis=2)

        times = np.rint(1e9 * self.time_s).astype("timedelta64[ns]")
        if self.start_ns is not None:
            times = times + np.datetime64(self.start_ns, "ns")
        coordinates = {"time": times, "channel": self.channel}
        attributes = {"tag": label or "highest score"}
        if self.position_m is not None:
            coordinates = {"time": times, "distance": self.position_m}
            attributes["distance_units"] = "m"
        data = np.where(self.is_valid, scores, np.nan)
        return dascore.Patch(data, coordinates, dims=tuple(coordinates), attrs=attributes)


def score_windows(
    model: ModelSource,
    samples: Any,
    rate_hz: float | None = None,
    spacing_m: float | None = None,
    *,
    features: bool = False,
) -> WindowScores:
    """Score every window of `samples` with `model`.

    Args:
        model: A model, a shipped model's name, or the path of a bundle.
        samples: An array with shape (time, channel), or a DASCore Patch. A Patch supplies its own
            sample rate, channel spacing and measured quantity.
        rate_hz: The sample rate, which an array requires.
        spacing_m: The channel spacing, which a model for a line of fibre requires.
        features: Whether to include the front end's output in the result.

    Raises:
        DasedgeError: The input is invalid or too short, or the result would exceed `MAX_VALUES`.
    """
    model = resolve_model(model)
    recording = open_in_memory(samples, FileOptions(rate_hz, spacing_m))
    info = recording.info
    pipeline = create_pipeline(model, info, should_track=False, is_gate_enabled=False)
    validate_duration(model, info)

    blocks = recording.iter_raw_blocks(range(recording.sample_count))
    items = (SampleBlock(block, time_ns=0) for block in blocks)
    collector = ScoreCollector(model, info, site_context=None)
    recording_faults = RecordingFaults(info, None)
    fault_records: list[Record] = []
    feature_batches = []
    for step in pipeline.run(items, info.create_converter()):
        assert isinstance(step, PipelineStep)
        for batch in (detection.batch for detection in step.detections if detection.batch):
            collector.add_batch(batch)
            if features:
                windows = batch.window_batch.windows
                feature_batches.append(model.manifest.front_end.compute_cell_features(windows))
                collector.log.value_count += feature_batches[-1].size
        collector.add_reports(step.health_reports)
        fault_records += recording_faults.process_reports(step.health_reports)
        if collector.log.value_count > MAX_VALUES:
            raise StreamError(
                f"the result exceeds the limit of {MAX_VALUES:,} values; "
                "score a shorter time interval"
            )

    result = collector.build_result(collector.log)
    return replace(
        result,
        position_m=info.compute_positions_m(result.channel),
        start_ns=info.start_ns,
        faults=tuple(fault_records),
        features=np.concatenate(feature_batches) if features else None,
    )


@dataclass
class ScoreLog:
    """The logits and the health of consecutive windows of one stream."""

    logit_batches: list[np.ndarray] = field(default_factory=list)
    """Each array has shape (window, cell, label)."""
    end_time_batches_s: list[np.ndarray] = field(default_factory=list)
    report_times_s: list[float] = field(default_factory=list)
    report_validities: list[np.ndarray] = field(default_factory=list)
    """Whether each cell was valid, at each of `report_times_s`."""
    value_count: int = 0

    def append_windows(self, other: "ScoreLog") -> None:
        """Append `other`, which holds the next windows."""
        self.logit_batches += other.logit_batches
        self.end_time_batches_s += other.end_time_batches_s
        self.report_times_s += other.report_times_s
        self.report_validities += other.report_validities
        self.value_count += other.value_count


class ScoreCollector:
    """Writes the scores of `model` for the stream `info` to `log`, and converts a log to a result.

    The thresholds are those of `site_context`, if it is given.
    """

    def __init__(self, model: Model, info: RecordingInfo, site_context: SiteContext | None) -> None:
        manifest = model.manifest
        self._manifest = manifest
        layout = manifest.front_end.compute_layout(info.spacing_m)
        self._channels = manifest.front_end.compute_centre_channels(info.channel_count, layout)
        channel_logits = compute_threshold_logits(manifest, info, site_context)
        self._threshold_logits = channel_logits[self._channels]
        self.log = ScoreLog()

    def add_batch(self, batch: ScoredBatch) -> None:
        """Log the next `batch`, in which every valid window must have been scored."""
        window_batch = batch.window_batch
        tile_scores = batch.scores
        cell_count, label_count = self._threshold_logits.shape
        window_count, tile_count = window_batch.windows.novelty.shape
        if tile_scores:
            logits_shape = (window_count, tile_count, *tile_scores.logits.shape[1:])
            logits = np.full(logits_shape, np.nan, np.float32)
            logits[tile_scores.window_indices, tile_scores.tile_indices] = tile_scores.logits
            logits[logits == -np.inf] = np.nan
        else:
            logits = np.full((window_count, cell_count, label_count), np.nan, np.float32)

        # The last tile may extend beyond the last cell.
        self.log.logit_batches.append(logits.reshape(window_count, -1, label_count)[:, :cell_count])
        self.log.end_time_batches_s.append(window_batch.spans_s[:, 1])
        self.log.value_count += logits.size

    def add_reports(self, reports: Iterable[HealthReport]) -> None:
        """Log the next health `reports`."""
        for report in reports:
            self.log.report_times_s.append(report.end_s)
            is_valid = report.statuses[self._channels] == ChannelStatus.VALID
            self.log.report_validities.append(is_valid)

    def build_result(self, log: ScoreLog) -> WindowScores:
        """Return the scores in `log`, without faults or features."""
        scores = _convert_to_scores(np.concatenate(log.logit_batches))
        time_s = np.concatenate(log.end_time_batches_s)
        is_valid = ~np.isnan(scores[:, :, 0])
        if log.report_times_s:
            # Each window takes the status of the interval in which it ends, or else of the last.
            report_indices = np.searchsorted(log.report_times_s, time_s)
            is_valid &= np.take(log.report_validities, report_indices, axis=0, mode="clip")

        thresholds = np.array(list(self._manifest.thresholds.values()))
        cell_thresholds = _convert_to_scores(self._threshold_logits)
        is_uniform = np.allclose(cell_thresholds, thresholds, 0)
        return WindowScores(
            scores=scores,
            time_s=time_s,
            channel=self._channels,
            labels=self._manifest.labels,
            thresholds=thresholds if is_uniform else cell_thresholds,
            is_valid=is_valid,
            faults=(),
        )


def _convert_to_scores(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))
