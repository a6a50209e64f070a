"""Track the highest scores along a line, for the history and for plots.

A score is confirmed only when it has been sustained for the `confirm_windows` that start an alarm.
A confirmed score above its threshold therefore corresponds to an alarm, if the zone is armed.
"""

import math
from collections.abc import Sequence

import numpy as np

from edge.model.manifest import Manifest

# The logit of a valid window that the gate rejected. A window without valid data has -inf.
GATED_LOGIT = -100.0


class PeakAccumulator:
    """Accumulates each cell's highest confirmed logits between calls to `drain_logits`.

    Args:
        manifest: The manifest of the model that produces the logits.
        channel_count: The stream's number of channels.
        spacing_m: The distance between adjacent channels, or None if it is unknown.
    """

    def __init__(self, manifest: Manifest, channel_count: int, spacing_m: float | None) -> None:
        self.cell_channels = manifest.front_end.compute_layout(spacing_m).cell_channels
        merge_radius_channels = manifest.tracking.compute_merge_radius_channels(spacing_m)
        self._merge_radius_cells = merge_radius_channels // self.cell_channels

        cell_count = math.ceil(channel_count / self.cell_channels)
        logit_shape = (cell_count, len(manifest.labels))
        self._peak_logits = np.full(logit_shape, -np.inf, np.float32)
        self._peak_levels_db = np.full(cell_count, np.nan, np.float32)
        self._is_drained = False

        # Row n holds the highest logit that was sustained for the last n + 1 windows, within the
        # merge radius of each cell.
        row_count = manifest.tracking.confirm_windows - 1
        self._sustained_logits = np.full((row_count, *logit_shape), GATED_LOGIT, np.float32)

    def add(
        self, logits: np.ndarray, first_channel: int, levels_db: np.ndarray | None = None
    ) -> None:
        """Accumulate the next windows of a range of cells.

        Args:
            logits: The logits, with shape (window, cell, label).
            first_channel: The first channel of the first cell in `logits`.
            levels_db: The levels of the same cells, with shape (window, frame, band, cell).
        """
        if self._is_drained:
            self._peak_logits[:] = -np.inf
            self._peak_levels_db[:] = np.nan
            self._is_drained = False

        first_cell = first_channel // self.cell_channels
        peak_logits = self._peak_logits[first_cell : first_cell + logits.shape[1]]
        cell_count = len(peak_logits)
        cells = slice(first_cell, first_cell + cell_count)

        if levels_db is not None:
            peak_levels_db = self._peak_levels_db[cells]
            frame_levels_db = levels_db.mean(axis=2).reshape(-1, levels_db.shape[3])
            max_levels_db = np.fmax.reduce(frame_levels_db)[:cell_count]
            np.fmax(peak_levels_db, max_levels_db, out=peak_levels_db)

        for window_logits in logits[:, :cell_count]:
            # Each iteration extends the sequences of one row by this window, and passes them to the
            # next row. After the last row, the sequences are `confirm_windows` long.
            confirmed_logits = window_logits
            for sustained_logits in self._sustained_logits[:, cells]:
                extended_logits = np.minimum(window_logits, sustained_logits)
                sustained_logits[:] = _apply_max_filter(confirmed_logits, self._merge_radius_cells)
                confirmed_logits = extended_logits
            np.maximum(peak_logits, confirmed_logits, out=peak_logits)

    def get_peak_levels_db(self, first_channels: np.ndarray) -> np.ndarray:
        """Return the peak level of each channel range, over the same interval as `drain_logits`.

        `first_channels` holds the first channel of each range. A range without levels gives NaN.
        """
        return np.fmax.reduceat(self._peak_levels_db, first_channels // self.cell_channels)

    def drain_logits(self, first_channels: np.ndarray) -> np.ndarray:
        """Return the peak logits, (label, range), of the ranges that start at `first_channels`.

        The peaks are reset by the next call to `add`, so they remain available until then.
        """
        return np.maximum.reduceat(self.drain_cell_logits(), first_channels // self.cell_channels).T

    def drain_cell_logits(self) -> np.ndarray:
        """Return the peak logits, (cell, label), which the next call to `add` resets."""
        self._is_drained = True
        return self._peak_logits


def _apply_max_filter(logits: np.ndarray, radius_cells: int) -> np.ndarray:
    """Return the maximum of `logits`, (cell, label), within `radius_cells` of each cell.

    This allows for an incident that moves between windows. The result is at least `GATED_LOGIT`.
    """
    maxima = np.maximum(logits, np.float32(GATED_LOGIT))
    covered_radius = 0
    while covered_radius < radius_cells:
        shift = min(covered_radius + 1, radius_cells - covered_radius)
        previous_maxima = maxima.copy()
        np.maximum(maxima[shift:], previous_maxima[:-shift], out=maxima[shift:])
        np.maximum(maxima[:-shift], previous_maxima[shift:], out=maxima[:-shift])
        covered_radius += shift
    return maxima


class ScoreCurves:
    """For each label and time row, the position whose logit is highest relative to its threshold.

    Attributes:
        by_label: One array per label, with shape (row, 3). The columns are the logit, the threshold
            as a logit, and the channel. A row in which nothing was scored is NaN.
    """

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self.by_label: dict[str, np.ndarray] = {}

    def add(
        self,
        rows: slice,
        labels: Sequence[str],
        logits: np.ndarray,
        thresholds: np.ndarray,
        channels: np.ndarray,
    ) -> None:
        """Store each label's largest margin over its threshold in `rows`, unless one is larger.

        Args:
            rows: The time rows that the logits cover.
            labels: The labels, in the order of the first axis of `logits`.
            logits: The peak logits, with shape (label, position).
            thresholds: The thresholds as logits, in the same shape.
            channels: The channel of each position, with shape (position,).
        """
        for label, label_logits, label_thresholds in zip(labels, logits, thresholds, strict=True):
            curve = self.by_label.setdefault(label, np.full((self._row_count, 3), np.nan))[rows]
            margins = label_logits - label_thresholds
            index = margins.argmax()
            if margins[index] > -np.inf:
                # The comparison is negated, so that rows which are still NaN are also replaced.
                stored_margins = curve[:, 0] - curve[:, 1]
                should_replace = ~(stored_margins >= margins[index])
                new_row = (label_logits[index], label_thresholds[index], channels[index])
                curve[should_replace] = new_row
