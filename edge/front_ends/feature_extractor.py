"""Assemble and run a front end's stages, which convert samples at any rate to windows.

Training and detection both use this module, so they compute identical features.
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from edge.core.blas import limit_blas_threads
from edge.core.limits import validate_stream_limits
from edge.dsp.increments import Differencer, OffsetChange
from edge.dsp.resample import Resampler
from edge.front_ends.base import FrontEnd, Layout, Stage, Windows

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""The built-in `map`, or an equivalent that preserves order, such as a thread pool's `map`."""


def validate_stream_for_front_end(front_end: FrontEnd, rate_hz: float, channel_count: int) -> None:
    """Raise StreamError unless `front_end` can process a stream of this rate and channel count."""
    validate_stream_limits(rate_hz, channel_count)
    front_end.validate_rate_hz(rate_hz)


class _Lane(NamedTuple):
    """A range of columns that is transformed independently of the other columns."""

    columns: slice
    stages: list[Stage]
    differencer: Differencer
    """The differencer that the first stage applies."""


def _create_lanes(
    front_end: FrontEnd, column_count: int, layout: Layout, ratio: Fraction
) -> list[_Lane]:
    """Divide `column_count` columns evenly into lanes, each of which resamples by `ratio`."""
    boundaries = front_end.compute_lane_boundaries(column_count, layout)

    lanes = []
    for start_column, stop_column in pairwise(boundaries):
        differencer = front_end.create_differencer()
        if ratio == 1 or front_end.includes_resampler(ratio):
            stages = front_end.create_channel_stages(differencer, layout, ratio)
        else:
            stages = [
                Resampler(ratio, differencer),
                *front_end.create_channel_stages(None, layout, ratio),
            ]
        lanes.append(_Lane(slice(start_column, stop_column), stages, differencer))
    return lanes


class FeatureExtractor:
    """Converts contiguous samples to a front end's windows.

    Lengths named `*_input_samples` count samples at the stream's rate, and may be fractional.

    Args:
        front_end: The front end to run.
        rate_hz: The stream's sample rate.
        channel_count: The stream's number of channels.
        spacing_m: The distance between adjacent channels, or None if it is unknown.

    Attributes:
        lookahead_input_samples: The number of samples that the resampler needs beyond the end of
            a window.
        column_count: The number of columns that are transformed: one per cell if there is a
            `channel_selector`, and otherwise one per channel.
        lane_columns: The columns of each lane.

    Raises:
        StreamError: The front end does not support the rate, the channel count or the spacing.
    """

    def __init__(
        self,
        front_end: FrontEnd,
        rate_hz: float,
        channel_count: int,
        spacing_m: float | None = None,
    ) -> None:
        validate_stream_for_front_end(front_end, rate_hz, channel_count)
        self.layout = front_end.compute_layout(spacing_m)

        ratio = front_end.compute_input_ratio(rate_hz)
        self.window_input_samples = float(front_end.window_samples * ratio)
        self.hop_input_samples = float(front_end.hop_samples * ratio)
        self.delay_input_samples = float(front_end.delay_samples * ratio)
        self.lookahead_input_samples = 0 if ratio == 1 else Resampler(ratio).lookahead_samples

        self._windower = front_end.create_windower(self.layout)
        self.channel_selector = front_end.create_channel_selector(channel_count, self.layout, ratio)
        self.column_count = (
            self.channel_selector.cell_count if self.channel_selector else channel_count
        )
        self._lanes = _create_lanes(front_end, self.column_count, self.layout, ratio)
        self.lane_columns = [lane.columns for lane in self._lanes]

    def push(self, samples: np.ndarray, map_lanes: MapFunction = map) -> Windows:
        """Append `samples`, and return the windows that they complete.

        Args:
            samples: An array with shape (time, channel), and at least one row.
            map_lanes: Applies the transform to each lane. It may use threads.
        """
        return self.transform_samples(self.split_lanes(self.select_channels(samples)), map_lanes)

    def split_lanes(self, selected_samples: np.ndarray) -> list[np.ndarray]:
        """Return a view of each lane's columns of `selected_samples`, (time, column)."""
        return [selected_samples[:, columns] for columns in self.lane_columns]

    def select_channels(self, samples: np.ndarray) -> np.ndarray:
        """Reduce `samples`, (time, channel), to (time, column), without changing their dtype.

        This is the first half of `push`. It is a separate method because it is fastest on samples
        that have just been received.
        """
        if not self.channel_selector:
            return samples

        selected_samples, offset_changes = self.channel_selector(samples)
        for sample_index, delta in offset_changes:
            for lane in self._lanes:
                lane_change = OffsetChange(sample_index, delta[lane.columns])
                lane.differencer.schedule_offset_change(lane_change)
        return selected_samples

    @limit_blas_threads
    def transform_samples(
        self, lane_samples: Sequence[np.ndarray], map_lanes: MapFunction = map
    ) -> Windows:
        """Run the second half of `push` on each lane's selected samples, (time, column)."""

        def transform_lane(lane_index: int) -> np.ndarray:
            rows = lane_samples[lane_index]
            for stage in self._lanes[lane_index].stages:
                rows = stage(rows)
            return rows

        lane_rows = list(map_lanes(transform_lane, range(len(self._lanes))))
        if len(lane_rows) == 1:
            return self._windower(lane_rows[0])

        row_count, _, *trailing_shape = lane_rows[0].shape
        output_count = sum(rows.shape[1] for rows in lane_rows)
        all_rows = np.empty((row_count, output_count, *trailing_shape), np.float32)
        return self._windower(np.concatenate(lane_rows, axis=1, out=all_rows))
