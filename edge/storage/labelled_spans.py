"""Defines the spans of time and channels that operators label for training, and their clips.

The history stores no samples. A span's clip is therefore extracted from the daemon's sample buffer
if the samples are still there, or otherwise from a recording when the labels are exported.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from edge.core.clock import format_utc_time
from edge.core.settings import Settings
from edge.model.manifest import Channel
from edge.recordings.clip import SUFFIX, Clip, read_clip, write_clip
from edge.recordings.concatenation import ConcatenatedRecording, RecordingPart
from edge.recordings.recording import FileOptions
from edge.site.settings import Name
from edge.storage.exports import AnnotatedClip
from edge.storage.sample_buffer import SampleBuffer

SPAN_DIRECTORY_NAME = "labelled"
MAX_SPAN_S = 600.0
# The limit on the number of values in one clip, over all its channels.
MAX_CLIP_SAMPLES = 1 << 25
# A clip extends beyond its span, because a model needs the preceding signal as context, and on a
# line also the adjacent channels.
PRE_ROLL_S = 6.0
POST_ROLL_S = 2.0
CLIP_RADIUS_M = 120.0

UnixTime = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class LabelledSpan(Settings, frozen=True, kw_only=True):
    """A time interval and an inclusive channel range to which an operator has given a label."""

    id: int = 0
    """The id that the journal assigned, or 0 if the span has not been stored."""
    label: Name
    since_s: UnixTime
    until_s: UnixTime
    first_channel: Channel
    last_channel: Channel
    operator: Name | None = None

    def __post_init__(self) -> None:
        if not self.label.strip():
            raise ValueError("label is blank; expected the name of an activity, or background")
        duration_s = self.until_s - self.since_s
        if not 0 < duration_s <= MAX_SPAN_S:
            raise ValueError(
                f"the span from since_s to until_s lasts {duration_s:g} s; "
                f"expected more than 0 s and at most {MAX_SPAN_S / 60:g} minutes"
            )
        if self.first_channel > self.last_channel:
            raise ValueError(
                f"first_channel is {self.first_channel}; "
                f"expected at most last_channel ({self.last_channel})"
            )

    def compute_clip_channels(self, spacing_m: float | None, line_channel_count: int) -> range:
        """Return the span's channels, extended by `CLIP_RADIUS_M` if `spacing_m` is known.

        The range is limited to the stream's `line_channel_count` channels, so it may be empty.
        """
        radius_channels = math.ceil(CLIP_RADIUS_M / spacing_m) if spacing_m else 0
        start_channel = max(0, self.first_channel - radius_channels)
        stop_channel = self.last_channel + radius_channels + 1
        return range(line_channel_count)[start_channel:stop_channel]


def get_span_path(state_directory: Path, span_id: int) -> Path:
    """Return the path of the clip of span `span_id`, whether or not the file exists."""
    return state_directory / SPAN_DIRECTORY_NAME / f"span-{span_id}{SUFFIX}"


def extract_clip_from_buffer(
    span: LabelledSpan, buffer: SampleBuffer, spacing_m: float | None, line_channel_count: int
) -> Clip | None:
    """Copy the clip of `span` from `buffer`, which another thread may be writing.

    `spacing_m` and `line_channel_count` describe the stream, before the buffer's decimation.

    Returns:
        The clip, truncated to the buffered rows. None if the start of the span is not in the
        buffer, or if the clip would exceed `MAX_CLIP_SAMPLES`.
    """
    buffer_stop_row, buffer_stop_s = buffer.stop_row_and_time

    def to_row(time_s: float) -> int:
        return buffer_stop_row + round((time_s - buffer_stop_s) * buffer.rate_hz)

    channel_step = buffer.channel_step
    channels = span.compute_clip_channels(spacing_m, line_channel_count)
    columns = slice(channels.start // channel_step, math.ceil(channels.stop / channel_step))

    start_row = max(to_row(span.since_s - PRE_ROLL_S), buffer.safe_start_row)
    stop_row = min(to_row(span.until_s + POST_ROLL_S), buffer_stop_row)
    value_count = (stop_row - start_row) * len(channels) / channel_step
    if not start_row <= to_row(span.since_s) < stop_row or value_count > MAX_CLIP_SAMPLES:
        return None

    return Clip(
        samples=buffer.read_rows(start_row, stop_row, columns),
        rate_hz=buffer.rate_hz,
        spacing_m=None if spacing_m is None else spacing_m * channel_step,
        start_ns=round(1e9 * (buffer_stop_s - (buffer_stop_row - start_row) / buffer.rate_hz)),
        start_s=0.0,
        first_channel=columns.start * channel_step,
        channel_step=channel_step,
        line_channels=line_channel_count,
    )


def extract_clip_from_files(span: LabelledSpan, parts: Sequence[RecordingPart]) -> Clip | None:
    """Read the clip of `span` from `parts`, the files of one timestamped recording in order.

    Returns:
        The clip, truncated to the recording. None if no part contains the start of the span, or
        if the clip would have no channels or exceed `MAX_CLIP_SAMPLES`.
    """
    info = parts[0].info
    recording_start_ns = info.start_ns or 0

    def to_sample_index(time_s: float) -> int:
        return round((time_s - recording_start_ns / 1e9) * info.rate_hz)

    sample_range = range(
        max(0, to_sample_index(span.since_s - PRE_ROLL_S)),
        min(to_sample_index(span.until_s + POST_ROLL_S), parts[-1].stop_index),
    )
    channels = span.compute_clip_channels(info.spacing_m, info.channel_count)
    span_start_index = to_sample_index(span.since_s)
    is_recorded = any(part.start_index <= span_start_index < part.stop_index for part in parts)
    if not (is_recorded and channels) or len(sample_range) * len(channels) > MAX_CLIP_SAMPLES:
        return None

    blocks = ConcatenatedRecording(parts, sample_range, FileOptions()).iter_blocks()
    samples = np.concatenate([block[:, channels.start : channels.stop].copy() for block in blocks])
    return Clip(
        samples=samples,
        rate_hz=info.rate_hz,
        spacing_m=info.spacing_m,
        start_ns=recording_start_ns + round(1e9 * sample_range.start / info.rate_hz),
        start_s=0.0,
        first_channel=channels.start,
        channel_step=1,
        line_channels=info.channel_count,
        marks=info.marks,
    )


def iter_span_clips(
    spans: Sequence[LabelledSpan],
    state_directory: Path,
    streams: Sequence[Sequence[RecordingPart]],
    temporary_directory: Path,
) -> Iterator[AnnotatedClip | None]:
    """Yield the annotated clip of each span, or None if its samples are not available.

    Args:
        spans: The spans to export.
        state_directory: The directory with the clips that were saved from the daemon's buffer.
        streams: The recordings from which to extract the other clips. There may be none.
        temporary_directory: The directory to which those extracted clips are written.
    """
    for span in spans:
        path = get_span_path(state_directory, span.id)
        if not path.exists():
            clips = (extract_clip_from_files(span, parts) for parts in streams)
            clip = next((clip for clip in clips if clip is not None), None)
            if clip is None:
                yield None
                continue
            path = temporary_directory / path.name
            write_clip(clip, path)

        clip_start_s = (read_clip(path).start_ns or 0) / 1e9
        span_s: tuple[float, ...] = ()
        if span.label != "background":
            span_s = (max(0.0, span.since_s - clip_start_s), max(0.0, span.until_s - clip_start_s))
        group = f"{format_utc_time(span.since_s)[:10]} {span.first_channel}"
        yield AnnotatedClip(path, span.label, span_s, group)
