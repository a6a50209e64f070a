"""Run a front end over a stream with gaps, and attach stream times to its windows.

A run is a part of the stream with no long gap and no change of the active channels. Each run has
its own `FeatureExtractor`. The state covers only a few seconds of signal, so the chunks of an
archive can be processed independently.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from edge.core.stream import make_nan_block
from edge.dsp.hop_buffer import HopBuffer
from edge.front_ends.base import FrontEnd, Windows
from edge.front_ends.feature_extractor import FeatureExtractor, MapFunction

# Blocks are processed in slices that fit in the CPU cache. These are the slice sizes, in samples
# over all channels, for one lane's transform and for channel selection.
SLICE_SAMPLES = 1 << 18
SELECTION_SAMPLES = 1 << 20


class WindowBatch(NamedTuple):
    """Consecutive windows of one run, with their times and channels."""

    windows: Windows
    spans_s: np.ndarray
    """The start and end of the signal in each window, in stream time, with shape (window, 2)."""
    channels: range
    """The channels of the stream that the windows cover."""
    is_run_start: bool
    """Whether the batch is the first after the stream's start, a long gap or a channel change."""
    is_run_end: bool = False
    """Whether the batch contains the last window of its run."""


class Framer:
    """Converts the blocks of one stream into batches of windows.

    The methods that process samples return generators. The caller must exhaust each generator
    before the next call. Their `map_lanes` parameter is described in `FeatureExtractor.push`.

    Args:
        front_end: The front end to run.
        rate_hz: The stream's sample rate.
        channel_count: The stream's number of channels.
        spacing_m: The distance between adjacent channels, or None if it is unknown.
        start_s: The stream time of sample index 0.
        start_index: The sample index of the first sample that will be pushed.

    Attributes:
        active_channels: The channels that the current run analyses.
        hop_s: The exact time between consecutive windows in this stream.
        min_input_samples: The front end's `min_samples` at the stream's rate.
    """

    def __init__(
        self,
        front_end: FrontEnd,
        rate_hz: float,
        channel_count: int,
        spacing_m: float | None,
        start_s: float = 0.0,
        start_index: int = 0,
    ) -> None:
        self._front_end = front_end
        self._rate_hz = rate_hz
        self._spacing_m = spacing_m
        self._start_s = start_s
        self._next_sample_index = start_index
        self.active_channels = range(channel_count)
        self._start_run()
        self.hop_s = front_end.compute_hop_s(rate_hz)
        self.min_input_samples = float(front_end.compute_min_input_samples(rate_hz))

    @property
    def time_s(self) -> float:
        """The stream time of the next sample."""
        return self._start_s + self._next_sample_index / self._rate_hz

    def align_to_hop_s(self, time_s: float) -> float:
        """Round `time_s` down to a hop boundary of the current run.

        A new stream that starts at the returned time is divided into the same hops.
        """
        run_start_s = self._start_s + self._run_start_index / self._rate_hz
        hop_count = math.floor((time_s - run_start_s) / self.hop_s + 1e-3)
        return run_start_s + hop_count * self.hop_s

    def push(self, samples: np.ndarray, map_lanes: MapFunction = map) -> Iterator[WindowBatch]:
        """Append `samples`, (time, channel), and yield the windows that they complete.

        `samples` must contain every channel of the stream, including the inactive ones.
        """
        self._next_sample_index += len(samples)
        active_samples = samples[:, self.active_channels.start : self.active_channels.stop]
        return self._transform_blocks(self._iter_released_blocks(active_samples), map_lanes)

    def flush(self, map_lanes: MapFunction = map) -> Iterator[WindowBatch]:
        """Process the samples that are buffered for the next window, without ending the run."""
        return self._transform_blocks(self._hop_buffer.flush(), map_lanes)

    def restart_run(
        self, channels: range, lost_sample_count: int, map_lanes: MapFunction = map
    ) -> Iterator[WindowBatch]:
        """End the current run, and start a new one.

        Args:
            channels: The active channels of the new run.
            lost_sample_count: The length of the gap between the two runs.
            map_lanes: See `FeatureExtractor.push`.

        Yields:
            The remaining windows of the current run, which is padded with NaN to complete the
            window that contains its last samples.
        """
        if self._next_sample_index != self._run_start_index:
            yield from self._finish_run(map_lanes)
        self._next_sample_index += lost_sample_count
        self.active_channels = channels
        self._start_run()

    def _start_run(self) -> None:
        channel_count = len(self.active_channels)
        extractor = FeatureExtractor(self._front_end, self._rate_hz, channel_count, self._spacing_m)
        first_release_samples = extractor.window_input_samples + extractor.lookahead_input_samples
        self._extractor = extractor
        self._hop_buffer = HopBuffer(
            first_release_samples, extractor.hop_input_samples, extractor.lane_columns
        )
        self._run_start_index = self._next_sample_index
        self._run_window_count = 0

    def _finish_run(self, map_lanes: MapFunction) -> Iterator[WindowBatch]:
        """Pad the current run with NaN, and yield its remaining windows."""
        extractor = self._extractor
        run_samples = self._next_sample_index - self._run_start_index
        fractional_hops = (
            run_samples + extractor.delay_input_samples - extractor.window_input_samples
        ) / extractor.hop_input_samples
        last_window_index = max(0, self._front_end.compute_last_window_index(fractional_hops))

        padded_samples = (
            extractor.window_input_samples + last_window_index * extractor.hop_input_samples
        )
        padding_samples = (
            math.ceil(padded_samples - run_samples) + extractor.lookahead_input_samples
        )
        padding = make_nan_block(max(0, padding_samples), len(self.active_channels))

        padding_block = extractor.split_lanes(extractor.select_channels(padding))
        blocks = itertools.chain(self._hop_buffer.flush(), [padding_block])
        for batch in self._transform_blocks(blocks, map_lanes):
            yield batch._replace(is_run_end=self._run_window_count > last_window_index)

    def _iter_released_blocks(self, samples: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Select channels from `samples`, and yield the blocks that the hop buffer releases."""
        extractor = self._extractor
        if extractor.channel_selector:
            slice_length = max(1, SELECTION_SAMPLES // samples.shape[1])
        else:
            slice_length = max(1, len(samples))

        for offset in range(0, len(samples), slice_length):
            sample_slice = samples[offset : offset + slice_length]
            yield from self._hop_buffer.push(extractor.select_channels(sample_slice))

    def _transform_blocks(
        self, blocks: Iterable[list[np.ndarray]], map_lanes: MapFunction
    ) -> Iterator[WindowBatch]:
        """Transform `blocks`, each split into lanes, and yield each non-empty batch of windows."""
        extractor = self._extractor
        lane_channels = min(extractor.column_count, self._front_end.lane_channels)
        min_slice_length = math.ceil(extractor.hop_input_samples) + 1
        slice_length = max(min_slice_length, SLICE_SAMPLES // lane_channels)

        for block in blocks:
            for offset in range(0, len(block[0]), slice_length):
                lane_samples = [samples[offset : offset + slice_length] for samples in block]
                windows = extractor.transform_samples(lane_samples, map_lanes)
                window_count = len(windows.novelty)
                if window_count:
                    first_window_index = self._run_window_count
                    self._run_window_count += window_count
                    yield WindowBatch(
                        windows=windows,
                        spans_s=self._compute_spans_s(first_window_index, window_count),
                        channels=self.active_channels,
                        is_run_start=first_window_index == 0,
                    )

    def _compute_spans_s(self, first_window_index: int, window_count: int) -> np.ndarray:
        """Return the windows' start and end times, (window, 2), limited to the run's samples."""
        extractor = self._extractor
        window_indices = np.arange(first_window_index, first_window_index + window_count)
        sample_spans = np.empty((window_count, 2))
        sample_spans[:, 0] = self._run_start_index + window_indices * extractor.hop_input_samples
        sample_spans[:, 0] -= extractor.delay_input_samples
        np.minimum(
            sample_spans[:, 0] + extractor.window_input_samples,
            self._next_sample_index,
            out=sample_spans[:, 1],
        )
        return self._start_s + np.maximum(sample_spans, self._run_start_index) / self._rate_hz


def iter_window_batches(
    front_end: FrontEnd, blocks: Iterable[np.ndarray], rate_hz: float, spacing_m: float | None
) -> Iterator[WindowBatch]:
    """Yield every window of contiguous `blocks`, (time, channel), including the padded last one.

    This is the first stage of the pipeline alone, for training, which has no network yet.
    """
    framer = None
    for block in blocks:
        framer = framer or Framer(front_end, rate_hz, block.shape[1], spacing_m)
        yield from framer.push(block)
    if framer:
        yield from framer.restart_run(framer.active_channels, lost_sample_count=0)
