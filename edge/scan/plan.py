"""Divides a stream of concatenated files into chunks that can be scanned independently.

Reading a chunk starts at a multiple of the front end's period, and includes a warm-up that is long
enough to fill every filter. The chunk's windows are therefore bit-identical to those of a
sequential scan.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from edge.core.errors import RecordingError, StreamError
from edge.dsp.resample import MIN_BLOCK_OUTPUTS
from edge.front_ends.base import FrontEnd
from edge.front_ends.feature_extractor import validate_stream_for_front_end
from edge.front_ends.streaming import StreamingFrontEnd
from edge.health.sampler import compute_interval_samples
from edge.recordings.concatenation import RecordingPart
from edge.recordings.recording import RecordingInfo

# The target size of a chunk, in time steps multiplied by channels.
CHUNK_SAMPLES = 1 << 26
# These limit the chunks of a stateful model, whose levels stay in memory until they are scored.
MAX_CHUNK_LEVELS = 1 << 23
MAX_CHUNK_HOPS = 1024
# A chunk's warm-up is also scanned by the previous chunk. These ratios limit that overhead.
MIN_CHUNK_TO_WARM_UP_RATIO = 3
TARGET_CHUNK_TO_WARM_UP_RATIO = 40


@dataclass(frozen=True)
class ScanChunk:
    """A time interval of one segment, which is a part of a stream that contains no long gap.

    Attributes:
        parts: The file parts that overlap the chunk or its warm-up.
        stream_info: The metadata of the stream's first file.
        stream_sample_count: The length of the whole stream.
        segment_offset: The index of the segment's first time step in the stream.
        read_start_index: The first time step of the warm-up, counted from the segment's start.
        sample_range: The time steps after the warm-up, counted from the segment's start.
        is_segment_end: Whether this is the segment's last chunk.
    """

    parts: tuple[RecordingPart, ...]
    stream_info: RecordingInfo
    stream_sample_count: int
    segment_offset: int
    read_start_index: int
    sample_range: range
    is_segment_end: bool

    @property
    def is_stream_start(self) -> bool:
        """Whether this is the first chunk of the stream's first segment."""
        return self.segment_offset == self.read_start_index == 0


def requires_ordered_scoring(front_end: FrontEnd) -> bool:
    """Return whether a chunk's scores depend on earlier chunks, so that workers cannot score it."""
    return isinstance(front_end, StreamingFrontEnd)


def validate_analysable(front_end: FrontEnd, info: RecordingInfo, is_standalone: bool) -> None:
    """Raise `RecordingError` if `front_end` cannot process the file that `info` describes.

    The sample rate, channel count and spacing are always checked. The duration is checked only if
    `is_standalone` is true, because a short file is usable as a part of a longer stream.
    """
    try:
        min_sample_count = front_end.compute_min_input_samples(info.rate_hz)
        is_too_short = is_standalone and info.sample_count < min_sample_count
        if is_too_short and info.rate_hz >= front_end.min_rate_hz:
            min_duration_s = float(min_sample_count) / info.rate_hz
            message = (
                f"{info.sample_count} time steps of {info.channel_count} channel(s) are shorter "
                f"than the model's {min_duration_s:.3f} s window"
            )
            if info.channel_count > info.sample_count and not info.start_ns:
                message += "; expected an array of shape (time, channel)"
            raise StreamError(message)
        validate_stream_for_front_end(front_end, info.rate_hz, info.channel_count)
        front_end.compute_layout(info.spacing_m)
    except StreamError as error:
        raise RecordingError(f"{info.path}: {error}") from error


def plan_chunks(
    front_end: FrontEnd, parts: Sequence[RecordingPart], worker_count: int
) -> Iterator[ScanChunk]:
    """Yield the chunks of the stream that consists of `parts`, in time order.

    For a large segment, the target chunk count is rounded up to a multiple of `worker_count`, so
    that the workers have equal loads.
    """
    stream_info = parts[0].info
    period_samples, warm_up_samples = _compute_period_and_warm_up(front_end, stream_info.rate_hz)
    target_samples = _compute_target_chunk_samples(front_end, stream_info, warm_up_samples)

    for segment in _split_at_long_gaps(front_end, parts):
        segment_offset = segment[0].start_index
        segment_samples = segment[-1].stop_index - segment_offset

        chunk_count = math.ceil(segment_samples / target_samples)
        if segment_samples * stream_info.channel_count > CHUNK_SAMPLES // 4:
            chunk_count = math.ceil(chunk_count / worker_count) * worker_count
        unaligned_stride = max(
            MIN_CHUNK_TO_WARM_UP_RATIO * warm_up_samples,
            (segment_samples - warm_up_samples) / chunk_count,
        )
        stride_samples = math.ceil(unaligned_stride / period_samples) * period_samples

        part_stop_indices = [part.stop_index - segment_offset for part in segment]
        for read_start_index in range(0, max(1, segment_samples - warm_up_samples), stride_samples):
            # A segment's first chunk has no earlier samples, and therefore no warm-up.
            start_index = read_start_index + warm_up_samples if read_start_index else 0
            stop_index = min(segment_samples, read_start_index + stride_samples + warm_up_samples)
            first_part_index = bisect_right(part_stop_indices, read_start_index)
            last_part_index = bisect_right(part_stop_indices, stop_index - 1)
            yield ScanChunk(
                parts=tuple(segment[first_part_index : last_part_index + 1]),
                stream_info=stream_info,
                stream_sample_count=parts[-1].stop_index,
                segment_offset=segment_offset,
                read_start_index=read_start_index,
                sample_range=range(start_index, stop_index),
                is_segment_end=stop_index == segment_samples,
            )


def _split_at_long_gaps(
    front_end: FrontEnd, parts: Sequence[RecordingPart]
) -> list[list[RecordingPart]]:
    """Group `parts` into segments, at each gap that is long enough to restart the front end."""
    max_gap_samples = front_end.compute_min_input_samples(parts[0].info.rate_hz)
    segments = [[parts[0]]]
    for part in parts[1:]:
        gap_samples = part.start_index - segments[-1][-1].stop_index
        if gap_samples > max_gap_samples:
            segments.append([])
        segments[-1].append(part)
    return segments


def _compute_target_chunk_samples(
    front_end: FrontEnd, info: RecordingInfo, warm_up_samples: int
) -> int:
    """Return the preferred length of a chunk, in time steps of the stream."""
    target_samples = max(
        TARGET_CHUNK_TO_WARM_UP_RATIO * warm_up_samples, CHUNK_SAMPLES // info.channel_count
    )
    if not requires_ordered_scoring(front_end):
        return target_samples

    cell_count = info.channel_count / front_end.compute_layout(info.spacing_m).cell_channels
    # Each level produces two features.
    levels_per_hop = cell_count * math.prod(front_end.feature_shape) / 2
    max_hop_count = min(MAX_CHUNK_HOPS, MAX_CHUNK_LEVELS / levels_per_hop)
    return min(target_samples, math.ceil(max_hop_count * front_end.hop_s * info.rate_hz))


def _compute_period_and_warm_up(front_end: FrontEnd, rate_hz: float) -> tuple[int, int]:
    """Return the alignment period and the warm-up length, in time steps at `rate_hz`."""
    input_ratio = front_end.compute_input_ratio(rate_hz)
    period_samples = front_end.period_samples
    if input_ratio != 1:
        # The period must also be a whole number of the resampler's output blocks.
        phase_count = input_ratio.denominator
        block_output_count = math.ceil(MIN_BLOCK_OUTPUTS / phase_count) * phase_count
        period_samples = math.lcm(period_samples, block_output_count)
    settling_samples = math.ceil(front_end.settling_samples * input_ratio)
    return int(period_samples * input_ratio), max(
        settling_samples, compute_interval_samples(rate_hz)
    )
