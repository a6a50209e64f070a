"""Converts a stream to waterfall rows, for the console and the history.

A row holds each channel's level in dB relative to that channel's noise floor, so that channels with
different gains are comparable in one image. These levels are not used for detection.
"""

from collections.abc import Callable, Iterator

import numpy as np

from edge.dsp.levels import (
    compute_differences,
    compute_peak_to_peak_db,
    find_extrema,
    subtract_common_mode_db,
)

# A faster stream is subsampled to approximately this rate before its level is measured.
MEASUREMENT_RATE_HZ = 250


class LevelRowBuilder:
    """Builds rows of relative levels from a stream's blocks and gaps.

    Each row is yielded as (row index, levels in dB with shape (channel,)), because a gap omits
    rows.

    Args:
        rate_hz: The stream's sample rate.
        channel_count: The number of levels in a row.
        row_s: The requested duration of a row.
        floor_step_db: The maximum rise of the floor in one row, once the floor has settled. The
            maximum fall is twice this.
        get_levels_db: A function that returns the current row's levels, if a front end has already
            measured them. By default, they are measured from the samples.

    Attributes:
        row_s: The actual duration of a row, which is a whole number of time steps.
        row_count: The number of rows so far, including omitted ones. It is the next row's index.
    """

    def __init__(
        self,
        rate_hz: float,
        channel_count: int,
        row_s: float,
        floor_step_db: float,
        get_levels_db: Callable[[], np.ndarray] | None = None,
    ) -> None:
        self._get_levels_db = get_levels_db
        self._row_samples = max(2, round(row_s * rate_hz))
        self._floor_step_db = floor_step_db
        self._stride = max(1, int(rate_hz / MEASUREMENT_RATE_HZ))
        self.row_s = self._row_samples / rate_hz

        self.row_count = 0
        self._emitted_row_count = 0
        self._floor_db = np.full(channel_count, np.nan, np.float32)

        # These describe the current row. The extrema are each channel's maxima and minima.
        self._elapsed_samples = 0
        self._extrema: tuple[np.ndarray, np.ndarray] | None = None
        self._has_samples = False

    def push(self, samples: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Add `samples`, with shape (time, channel), and yield each row that they complete."""
        while len(samples):
            segment, samples = np.split(samples, [self._row_samples - self._elapsed_samples])
            self._elapsed_samples += len(segment)
            self._has_samples = True
            if len(segment) > self._stride and not self._get_levels_db:
                self._update_extrema(compute_differences(segment[:: self._stride]))

            if self._elapsed_samples == self._row_samples:
                self._elapsed_samples = 0
                self.row_count += 1
                yield self.row_count - 1, self._finish_row()

    def skip(self, sample_count: int) -> Iterator[tuple[int, np.ndarray]]:
        """Advance over `sample_count` missing time steps.

        If the gap completes the current row and that row has any samples, it is yielded.
        """
        completed_row_count, self._elapsed_samples = divmod(
            self._elapsed_samples + sample_count, self._row_samples
        )
        self.row_count += completed_row_count
        if completed_row_count and self._has_samples:
            yield self.row_count - completed_row_count, self._finish_row()

    def _update_extrema(self, differences: np.ndarray) -> None:
        """Include `differences`, shaped (time, channel), in the row's extrema. NaN is ignored."""
        maxima, minima = find_extrema(differences)
        previous_maxima, previous_minima = self._extrema or (maxima, minima)
        self._extrema = (np.fmax(maxima, previous_maxima), np.fmin(minima, previous_minima))

    def _finish_row(self) -> np.ndarray:
        """Return the current row's relative levels, update the floor, and start a new row."""
        if self._get_levels_db:
            levels_db = self._get_levels_db()
        elif self._extrema:
            levels_db = compute_peak_to_peak_db(*self._extrema)
        else:
            levels_db = self._floor_db
        floor_db = np.where(np.isnan(self._floor_db), levels_db, self._floor_db)
        relative_db = levels_db - floor_db

        # The floor approximates a running median by moving towards the level in bounded steps. The
        # bound is large for the first rows, and then too small for the floor to mask an event.
        step_db = max(self._floor_step_db, 2 / (1 + self._emitted_row_count))
        self._floor_db = floor_db + np.nan_to_num(np.clip(relative_db, -2 * step_db, step_db))

        self._extrema = None
        self._has_samples = False
        self._emitted_row_count += 1
        return subtract_common_mode_db(relative_db)
