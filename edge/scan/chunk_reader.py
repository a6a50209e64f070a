"""Reads one chunk of a stream, and computes its windows and health samples.

Reading starts with a warm-up, whose results belong to the previous chunk and are discarded.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edge import loop
from edge.core.stream import SampleBlock, iter_nan_blocks
from edge.front_ends.base import FrontEnd
from edge.front_ends.framer import Framer, WindowBatch
from edge.health.sampler import HealthSample
from edge.pipeline.recording_pipeline import create_health_sampler
from edge.recordings.concatenation import ConcatenatedRecording, ReadFailure, find_part
from edge.recordings.recording import FileOptions, RecordingInfo
from edge.scan.plan import ScanChunk


class ChunkStep(NamedTuple):
    """The results of one block or gap, without those of the warm-up."""

    samples: np.ndarray | None
    """The strain rate, with shape (time, channel). None for a gap, and at the chunk's end."""
    stop_index: int
    """The index in the stream of the time step that follows `samples`."""
    file_info: RecordingInfo
    window_batches: list[WindowBatch]
    health_samples: list[HealthSample]


class ChunkReader:
    """Reads `chunk`, and then any chunks that directly follow it.

    It is the `DetectorProtocol` of its own loop, with window batches as the results.
    """

    def __init__(self, front_end: FrontEnd, chunk: ScanChunk) -> None:
        info = chunk.stream_info
        self._next_index = chunk.segment_offset + chunk.read_start_index
        self._framer = Framer(
            front_end,
            rate_hz=info.rate_hz,
            channel_count=info.channel_count,
            spacing_m=info.spacing_m,
            start_index=self._next_index,
        )
        self._converter = info.create_converter()
        self._sampler = create_health_sampler(info, start_index=self._next_index)
        self._remaining_warm_up_samples = chunk.sample_range.start - chunk.read_start_index
        self._chunk = chunk

    def read_chunk(
        self, chunk: ScanChunk, options: FileOptions
    ) -> Iterator[ChunkStep | ReadFailure]:
        """Read the rest of `chunk`, whose files are opened with `options`."""
        self._chunk = chunk
        start_index = chunk.segment_offset + chunk.sample_range.start
        start_s = start_index / chunk.stream_info.rate_hz
        read_range = range(self._next_index, chunk.segment_offset + chunk.sample_range.stop)
        items = ConcatenatedRecording(chunk.parts, read_range, options).iter_stream_items()

        for step in loop.run_stream(items, self._converter, self, self._sampler):
            if isinstance(step, ReadFailure):
                yield step
                continue
            file_info = find_part(chunk.parts, self._next_index).info
            samples = None
            if isinstance(step.item, SampleBlock):
                samples = step.item.samples[max(0, start_index - self._next_index) :]
                self._next_index += len(step.item.samples)
            elif step.item:
                self._next_index += step.item.sample_count
            health_samples = [sample for sample in step.health_samples if sample.end_s > start_s]
            yield ChunkStep(samples, self._next_index, file_info, step.results, health_samples)

    def analyse_block(self, block: np.ndarray) -> Iterator[WindowBatch]:
        """Yield the windows that `block`, (time, channel), completes after the warm-up."""
        warm_up_samples = min(self._remaining_warm_up_samples, len(block))
        if warm_up_samples:
            self._remaining_warm_up_samples -= warm_up_samples
            # The framer's generators update its filters only when they are iterated.
            deque(self._framer.push(block[:warm_up_samples]), maxlen=0)
            if not self._remaining_warm_up_samples:
                deque(self._framer.flush(), maxlen=0)
        return self._framer.push(block[warm_up_samples:])

    def analyse_gap(self, sample_count: int) -> Iterator[WindowBatch]:
        """Process a gap as NaN samples. `plan_chunks` divides a stream at every long gap."""
        for block in iter_nan_blocks(sample_count, self._chunk.stream_info.channel_count):
            yield from self.analyse_block(block)

    def analyse_end(self) -> Iterator[WindowBatch]:
        """Process the buffered samples. At the end of a segment, also pad the last window."""
        if self._chunk.is_segment_end:
            return self._framer.restart_run(self._framer.active_channels, lost_sample_count=0)
        return self._framer.flush()
