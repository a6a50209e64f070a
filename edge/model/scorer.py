"""Score a stream's windows with any model, and report the scores that reach their thresholds.

Each such score is a `Hit`. The tracker combines hits into alarms. The logits come from the
`BatchScorer` that suits the model.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edge.core.records import Hit, MotionFrame, WindowCounts
from edge.front_ends.feature_extractor import MapFunction
from edge.front_ends.framer import WindowBatch
from edge.front_ends.streaming import Floor
from edge.model.batch_scorer import BatchScorer, LineMapping, TileScores, locate_first_cells
from edge.model.footprints import find_footprints
from edge.model.loading import Model, StreamingModel, WindowedModel
from edge.model.manifest import as_logit
from edge.model.peaks import PeakAccumulator
from edge.model.streaming_scorer import StreamingScorer
from edge.model.windowed_scorer import WindowedScorer

SensorGroupLookup = Callable[[int], Sequence[int]]
"""Maps a point sensor's channel to the channels of its group, which include that channel."""


class ScoredBatch(NamedTuple):
    """A batch of windows, with its scores."""

    window_batch: WindowBatch
    scores: TileScores | None
    """The scores of the tiles that pass the gate, or None if there are none."""
    hits: list[Hit]
    """A hit for each logit that reaches its threshold, in order of window."""
    motion_frames: Sequence[MotionFrame] = ()
    """One frame for each window, if the scorer has been set to find vehicles."""


class Scorer:
    """Scores the windows of one stream.

    A streaming model has no gate, and must receive every window in order.

    Args:
        model: The model to run.
        channel_count: The stream's number of channels.
        spacing_m: The distance between adjacent channels, or None if it is unknown.
        gate: If false, every valid window is sent to the network.
        window_counts: The counters to increment. By default, new counters are created.
        peaks: If given, `score_batch` adds the logits of every window to it.
    """

    def __init__(
        self,
        model: Model,
        channel_count: int,
        spacing_m: float | None,
        gate: bool = True,
        window_counts: WindowCounts | None = None,
        peaks: PeakAccumulator | None = None,
    ) -> None:
        self.window_counts = window_counts or WindowCounts()
        self._peaks = peaks
        self._layout = model.manifest.front_end.compute_layout(spacing_m)
        self._scored_window_counts = np.zeros(channel_count, np.float32)
        self._line_mapping = LineMapping(np.arange(channel_count), channel_count)

        self._batch_scorer: BatchScorer
        if isinstance(model, StreamingModel):
            cell_channels = self._layout.cell_channels
            self._batch_scorer = StreamingScorer(model, self._line_mapping, cell_channels)
        else:
            assert isinstance(model, WindowedModel)
            self._batch_scorer = WindowedScorer(model, self._layout, is_gate_enabled=gate)
        self.set_model(model)

    def set_model(
        self,
        model: Model,
        threshold_shift_logits: float = 0.0,
        get_sensor_group: SensorGroupLookup | None = None,
        should_find_vehicles: bool = False,
    ) -> None:
        """Continue the stream with another model.

        Args:
            model: A model with the same front end and labels as the current one.
            threshold_shift_logits: An offset that is added to every label's threshold.
            get_sensor_group: If given, each hit of a point sensor reports the channel of its group
                that has the highest signal level.
            should_find_vehicles: Whether to produce motion frames, if the model supports them.
        """
        self._should_find_vehicles = should_find_vehicles
        self._batch_scorer.set_model(model, self._line_mapping)
        self._model = model
        self._get_sensor_group = get_sensor_group

        thresholds = model.manifest.thresholds.values()
        label_logits = np.array([as_logit(threshold) for threshold in thresholds])
        self._threshold_logits = label_logits + threshold_shift_logits

    def set_line_mapping(
        self, first_channel: int, channel_step: int, line_channel_count: int
    ) -> None:
        """Declare that the stream is a subset of the line that `site_head_ranges` refers to.

        Args:
            first_channel: The index on the line of the stream's first channel.
            channel_step: The difference of index on the line between adjacent stream channels.
            line_channel_count: The number of channels of the whole line.
        """
        stream_channels = np.arange(len(self._line_mapping.channel_indices))
        channel_indices = first_channel + channel_step * stream_channels
        self._line_mapping = LineMapping(channel_indices, line_channel_count)
        self._batch_scorer.set_model(self._model, self._line_mapping)

    @property
    def floor(self) -> Floor | None:
        """The noise floor of every cell, or None if the model has none."""
        return self._batch_scorer.floor

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the noise floor and the network's state as arrays, which are not copied.

        The state of a windowed model is empty. A state can be restored only if every channel of the
        stream is active.
        """
        return self._batch_scorer.get_state()

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned for the same model and stream."""
        self._batch_scorer.restore_state(state)

    def reset_state(self) -> None:
        """Discard the state, so that any steady signal that is now present becomes background."""
        self._batch_scorer.reset_state()

    def score_batch(self, window_batch: WindowBatch, map_batches: MapFunction = map) -> ScoredBatch:
        """Run the gate and the network on `window_batch`, and update the counters and the peaks.

        Args:
            window_batch: The next windows of the stream.
            map_batches: Applies a stateless network to each batch of tiles. It may use threads.
        """
        result = self._batch_scorer.score_batch(window_batch, map_batches)
        self._record_valid_windows(result.is_valid, window_batch.channels)
        self.window_counts.passed_gate += result.passed_count

        scores = result.scores
        if self._peaks:
            self._peaks.add(
                self._batch_scorer.compute_cell_logits(window_batch, scores),
                first_channel=window_batch.channels.start,
                levels_db=scores.levels_db if scores else None,
            )
        hits = self._find_hits(window_batch, scores) if scores else []
        frames = self._find_motion(window_batch, scores) if scores else []
        return ScoredBatch(window_batch, scores, hits, frames)

    def drain_scored_window_counts(self) -> np.ndarray:
        """Return each channel's number of valid windows since the last call, and reset them."""
        counts = self._scored_window_counts
        self._scored_window_counts = np.zeros_like(counts)
        return counts

    def _record_valid_windows(self, is_valid: np.ndarray, active_channels: range) -> None:
        """Add the valid windows to the counters.

        `is_valid` has shape (window, column). A column is a cell or a tile, and the columns are
        distributed evenly over `active_channels`.
        """
        column_counts = is_valid.sum(axis=0)
        total_count = int(column_counts.sum())
        self.window_counts.analysed += total_count

        channel_counts = self._scored_window_counts[active_channels.start : active_channels.stop]
        if total_count == is_valid.size:
            channel_counts += len(is_valid)
        else:
            channel_count = len(active_channels)
            column_indices = np.arange(channel_count) * len(column_counts) // channel_count
            channel_counts += column_counts[column_indices]

    def _find_motion(self, window_batch: WindowBatch, scores: TileScores) -> list[MotionFrame]:
        frames = []
        for row, evidence in enumerate(scores.vehicle_evidence):
            if evidence is None or not self._should_find_vehicles:
                break
            cue_logits, excess_db = evidence
            footprints = find_footprints(
                cue_logits, excess_db, window_batch.channels.start, self._layout.cell_channels
            )
            is_interrupted = (window_batch.is_run_start and row == 0) or np.isinf(cue_logits).all()
            end_s = float(window_batch.spans_s[row, 1])
            frames.append(MotionFrame(end_s, footprints, bool(is_interrupted)))
        return frames

    def _find_hits(self, window_batch: WindowBatch, scores: TileScores) -> list[Hit]:
        logits = scores.logits
        is_hit = logits >= self._threshold_logits
        if not is_hit.any():
            return []

        manifest = self._model.manifest
        logit_margins = logits
        if manifest.tracking.exclusive:
            is_top_label = logits.argmax(axis=2)[..., None] == np.arange(len(manifest.labels))
            is_hit &= is_top_label
            logit_margins = logits - _find_second_highest_logits(logits)
        return self._build_hits(window_batch, scores, is_hit, logit_margins)

    def _build_hits(
        self,
        window_batch: WindowBatch,
        scores: TileScores,
        is_hit: np.ndarray,
        logit_margins: np.ndarray,
    ) -> list[Hit]:
        """Build a hit for each true element of `is_hit`, which has shape (row, cell, label)."""
        labels = self._model.manifest.labels
        active_channels = window_batch.channels
        cell_channels = self._layout.cell_channels
        first_cells = locate_first_cells(window_batch, scores, self._layout.tile_cells)
        spans_s = window_batch.spans_s.tolist()

        hits = []
        for row, cell_offset, label_index in np.argwhere(is_hit).tolist():
            cell_index = int(first_cells[row]) + cell_offset
            first_channel = active_channels.start + cell_index * cell_channels
            if first_channel >= active_channels.stop:
                continue  # The last tile can extend beyond the end of the line.
            stop_channel = min(first_channel + cell_channels, active_channels.stop)
            centre_channel = (first_channel + stop_channel) // 2

            score_index = (row, cell_offset, label_index)
            start_s, end_s = spans_s[scores.window_indices[row]]
            onset_s = start_s if scores.onsets_s is None else float(scores.onsets_s[score_index])

            strongest_channel = None
            if self._get_sensor_group and scores.signal_levels_db is not None:
                strongest_channel = _find_strongest_channel(
                    self._get_sensor_group(centre_channel),
                    active_channels,
                    scores.signal_levels_db[row, :, label_index],
                )

            hit = Hit(
                start_s=start_s,
                end_s=end_s,
                onset_s=onset_s,
                channel=centre_channel,
                label=labels[label_index],
                logit=float(scores.logits[score_index]),
                logit_margin=float(logit_margins[score_index]),
                strongest_channel=strongest_channel,
            )
            hits.append(hit)
        return hits


def _find_strongest_channel(
    group_channels: Sequence[int], active_channels: range, signal_levels_db: np.ndarray
) -> int:
    """Return the active channel in `group_channels` that has the highest signal level.

    `signal_levels_db` has one value per active channel.
    """
    candidates = (channel for channel in group_channels if channel in active_channels)
    return max(candidates, key=lambda channel: signal_levels_db[channel - active_channels.start])


def _find_second_highest_logits(logits: np.ndarray) -> np.ndarray:
    """Return the second-highest of `logits`, (row, cell, label), with shape (row, cell, 1).

    The background class is included, with a logit of zero.
    """
    logits_with_background = np.pad(logits, ((0, 0), (0, 0), (0, 1)))
    return np.sort(logits_with_background, axis=2)[..., -2:-1]
