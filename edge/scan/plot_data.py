"""Reduces a stream's samples and scores to what `scan --plot` draws, while they are being scanned.

Each part of a stream is reduced independently, so the workers of a scan can share the work.
"""

from dataclasses import dataclass, field

import numpy as np

from edge.dsp.levels import compute_row_levels_db, pool_maxima
from edge.model.manifest import Manifest
from edge.model.peaks import PeakAccumulator
from edge.recordings.recording import RecordingInfo

# A row of a plot is a time interval, and a column is a range of channels.
MAX_ROWS = 1200
MAX_COLUMNS = 700
MIN_ROW_S = 0.04
# Frames are measured in groups of about this many values, which fit in the CPU cache.
GROUP_VALUES = 1 << 18


@dataclass
class PlotData:
    """The waterfall rows and the score peaks of all or part of a stream."""

    level_rows: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """A row index, which may be repeated, and levels in dB with shape (column,)."""
    score_peaks: list[tuple[float, np.ndarray]] = field(default_factory=list)
    """A time in seconds, and each label's (logit, threshold logit, channel), shaped (label, 3)."""

    def append_entries(self, other: "PlotData") -> None:
        """Append the entries of `other`, which is a later part of the same stream."""
        self.level_rows += other.level_rows
        self.score_peaks += other.score_peaks


def compute_frame_samples(rate_hz: float) -> int:
    """Return the number of time steps over which a level is measured."""
    return max(8, round(MIN_ROW_S * rate_hz))


def count_waterfall_rows(rate_hz: float, sample_count: int) -> int:
    """Return the number of waterfall rows for a stream of `sample_count` time steps."""
    return max(1, min(MAX_ROWS, sample_count // compute_frame_samples(rate_hz)))


class WaterfallReducer:
    """Computes the waterfall rows of a stream of `sample_count` time steps at `rate_hz`.

    Each level is the maximum over the frames and channels that it covers.
    """

    def __init__(self, rate_hz: float, sample_count: int) -> None:
        self._frame_samples = compute_frame_samples(rate_hz)
        self._sample_count = sample_count
        self._row_count = count_waterfall_rows(rate_hz, sample_count)
        self._partial_frame = np.empty((0, 0))
        self._next_index = -1
        self._rows_db: dict[int, np.ndarray] = {}

    def add_samples(self, samples: np.ndarray, start_index: int) -> None:
        """Measure `samples`, shaped (time, channel), whose first time step is `start_index`."""
        partial_frame = self._partial_frame if start_index == self._next_index else samples[:0]
        self._next_index = start_index + len(samples)
        if len(partial_frame):
            missing_count = self._frame_samples - len(partial_frame)
            self._partial_frame = np.concatenate([partial_frame, samples[:missing_count]])
            if len(samples) < missing_count:
                return
            self._add_frames(self._partial_frame, start_index - len(partial_frame))
            samples = samples[missing_count:]
            start_index += missing_count

        stop_offset = len(samples) // self._frame_samples * self._frame_samples
        group_frames = max(1, GROUP_VALUES // (self._frame_samples * samples.shape[1]))
        group_samples = group_frames * self._frame_samples
        for offset in range(0, stop_offset, group_samples):
            self._add_frames(samples[offset : offset + group_samples], start_index + offset)
        self._partial_frame = samples[stop_offset:].copy()

    def drain_rows(self) -> list[tuple[int, np.ndarray]]:
        """Return the entries of `PlotData.level_rows` since the last call."""
        level_rows = list(self._rows_db.items())
        self._rows_db = {}
        return level_rows

    def _add_frames(self, samples: np.ndarray, start_index: int) -> None:
        levels_db = compute_row_levels_db(samples, self._frame_samples)
        levels_db = pool_maxima(levels_db, MAX_COLUMNS, axis=1)
        centres = start_index + (np.arange(len(levels_db)) + 0.5) * self._frame_samples
        frame_rows = (centres * self._row_count // self._sample_count).astype(int)
        rows, first_frames = np.unique(frame_rows.clip(0, self._row_count - 1), return_index=True)
        for row, row_db in zip(
            rows.tolist(), np.fmax.reduceat(levels_db, first_frames), strict=True
        ):
            self._rows_db[row] = np.fmax(self._rows_db.get(row, row_db), row_db)


class ScorePeakReducer(PeakAccumulator):
    """Finds the confirmed scores that are highest relative to their thresholds, in each interval.

    Args:
        manifest: The manifest of the model.
        info: The stream's metadata.
        threshold_logits: The thresholds, with shape (channel, label).
        sample_count: The stream's length, which is divided into `MAX_ROWS` intervals.
    """

    def __init__(
        self,
        manifest: Manifest,
        info: RecordingInfo,
        threshold_logits: np.ndarray,
        sample_count: int,
    ) -> None:
        super().__init__(manifest, info.channel_count, info.spacing_m)
        self._threshold_logits = threshold_logits.T
        self._interval_s = sample_count / info.rate_hz / MAX_ROWS
        self._logit_batches: list[np.ndarray] = []

    def add(
        self, logits: np.ndarray, first_channel: int, levels_db: np.ndarray | None = None
    ) -> None:
        """Retain a batch's `logits` until `reduce_batch` is called with its times."""
        self._logit_batches.append(logits)

    def reduce_batch(self, end_times_s: np.ndarray) -> list[tuple[float, np.ndarray]]:
        """Return the entries of `PlotData.score_peaks` for the oldest retained batch."""
        logits = self._logit_batches.pop(0)
        _, first_windows = np.unique(end_times_s // self._interval_s, return_index=True)
        label_count, channel_count = self._threshold_logits.shape
        labels = np.arange(label_count)

        score_peaks = []
        for first_window, interval_logits in zip(
            first_windows, np.split(logits, first_windows[1:]), strict=True
        ):
            super().add(interval_logits, first_channel=0)
            cell_logits = self.drain_cell_logits().T
            peak_logits = cell_logits.repeat(self.cell_channels, axis=1)[:, :channel_count]
            channels = (peak_logits - self._threshold_logits).argmax(axis=1)
            columns = (peak_logits[labels, channels], self._threshold_logits[labels, channels])
            score_peaks.append((float(end_times_s[first_window]), np.c_[(*columns, channels)]))
        return score_peaks
