"""Extracts each alarm's evidence clip from the sample buffer.

A clip is saved twice: when the alarm is raised, so that evidence is available at once, and again
when the `POST_TRIGGER_S` seconds that follow have arrived.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge.core.records import Alarm
from edge.loop import Detector
from edge.recordings.clip import Clip
from edge.site.channel_map import ChannelMap
from edge.storage.clip_store import ClipId, ClipStore
from edge.storage.sample_buffer import SampleBuffer

POST_TRIGGER_S = 4.0
# A clip for a later notification of an alarm includes this much of the activity that preceded it.
LATER_CLIP_LEAD_S = 10.0
# On a line, a clip extends to each side of its alarm by the larger of these two radii.
CLIP_RADIUS_M = 120.0
MIN_CLIP_RADIUS_CHANNELS = 12
# The limit on the total size of incomplete clips. A clip that exceeds it is not extended.
MAX_CAPTURE_BYTES = 32 << 20
# How many times incomplete clips are extended while the buffer's contents are replaced once.
UPDATES_PER_BUFFER = 4


class _ClipRequest(NamedTuple):
    """A clip that has not been copied from the buffer yet. Rows and columns index the buffer."""

    clip_id: ClipId
    alarm_channel: int
    start_row: int
    trigger_row: int
    """The buffer's `stop_row` when the alarm was raised."""
    columns: slice
    channel_map: ChannelMap
    origin_s: float


@dataclass
class _Capture:
    """A saved clip whose post-trigger rows, up to `stop_row`, are still being collected."""

    clip: Clip
    columns: slice
    blocks: list[np.ndarray]
    next_row: int
    stop_row: int
    size_bytes: int
    """The expected size of the complete clip."""


class ClipExtractor:
    """Feeds one stream into `buffer`, and saves its alarms' clips to `store`.

    `start_s` is the stream time of row 0 of the buffer. While the store is busy, extraction is
    deferred, because samples that remain in the buffer use no additional memory.
    """

    def __init__(self, buffer: SampleBuffer, start_s: float, store: ClipStore) -> None:
        self.buffer = buffer
        self._start_s = start_s
        self._store = store
        self._requests: deque[_ClipRequest] = deque()
        self._captures: dict[ClipId, _Capture] = {}
        self._next_update_row = 0

    def push(self, samples: np.ndarray) -> None:
        """Append `samples`, with shape (time, channel), to the buffer and advance the captures."""
        self.buffer.push(samples)
        self.advance_captures()

    def start_capture(
        self,
        clip_id: ClipId,
        alarm: Alarm,
        origin_s: float,
        detector: Detector,
        channel_map: ChannelMap,
    ) -> None:
        """Start a clip of an alarm.

        Args:
            clip_id: The alarm's persistent id and the clip's number, which name
                the clip's file.
            alarm: The alarm, whose channel and start time locate the clip.
            origin_s: The Unix time of stream time zero.
            detector: The detector that raised the alarm. The clip starts early enough for a replay
                with the same model to raise the alarm again.
            channel_map: The stream's spacing, distances and sensor groups.
        """
        buffer = self.buffer
        radius_channels = 0
        if detector.model.manifest.tracking.is_line:
            spacing_m = channel_map.spacing_m or CLIP_RADIUS_M
            radius_channels = max(MIN_CLIP_RADIUS_CHANNELS, round(CLIP_RADIUS_M / spacing_m))
        group_channels = channel_map.get_group_channels(alarm.channel)
        first_channel = max(0, min(group_channels) - radius_channels)
        last_channel = max(group_channels) + radius_channels
        channel_step = buffer.channel_step

        onset_s = alarm.start_s
        if alarm.state != "start":
            onset_s = max(onset_s, alarm.end_s - LATER_CLIP_LEAD_S)
        replay_start_s = detector.compute_replay_start_s(onset_s)
        start_row = round((replay_start_s - self._start_s) * buffer.rate_hz)

        request = _ClipRequest(
            clip_id=clip_id,
            alarm_channel=alarm.channel,
            start_row=min(start_row, buffer.stop_row),
            trigger_row=buffer.stop_row,
            columns=slice(first_channel // channel_step, last_channel // channel_step + 1),
            channel_map=channel_map,
            origin_s=origin_s,
        )
        self._requests.append(request)
        self._process_requests()

    def advance_captures(self, should_flush: bool = False) -> None:
        """Extract deferred clips, extend incomplete clips, and save those that are complete.

        Clips are extended only `UPDATES_PER_BUFFER` times per buffer duration, because there may
        be hundreds of clips and a hundred calls per second. With `should_flush`, every clip is
        saved now, with the samples that have arrived.
        """
        self._process_requests(should_flush)
        buffer = self.buffer
        if buffer.stop_row < self._next_update_row and not should_flush:
            return
        buffered_row_count = buffer.stop_row - buffer.start_row
        self._next_update_row = buffer.stop_row + buffered_row_count // UPDATES_PER_BUFFER

        for clip_id, capture in list(self._captures.items()):
            stop_row = min(capture.stop_row, buffer.stop_row)
            is_overrun = capture.next_row < buffer.start_row
            if not is_overrun:
                capture.blocks.append(buffer.read_rows(capture.next_row, stop_row, capture.columns))
                capture.next_row = stop_row
            if should_flush or is_overrun or stop_row == capture.stop_row:
                samples = np.concatenate([capture.clip.samples, *capture.blocks])
                self._store.save_clip(clip_id, capture.clip._replace(samples=samples))
                del self._captures[clip_id]

    def _process_requests(self, should_flush: bool = False) -> None:
        """Extract the requested clips. A busy store defers each by up to half of the buffer."""
        middle_row = (self.buffer.start_row + self.buffer.stop_row) // 2
        while self._requests and (
            should_flush or not self._store.is_busy or self._requests[0].trigger_row < middle_row
        ):
            self._extract_clip(self._requests.popleft())

    def _extract_clip(self, request: _ClipRequest) -> None:
        """Save the rows that are already buffered, and start to capture the post-trigger rows."""
        buffer = self.buffer
        channel_map = request.channel_map
        spacing_m = channel_map.spacing_m
        start_row = max(buffer.start_row, request.start_row)
        start_s = self._start_s + start_row / buffer.rate_hz
        clip = Clip(
            samples=buffer.read_rows(start_row, buffer.stop_row, request.columns),
            rate_hz=buffer.rate_hz,
            spacing_m=None if spacing_m is None else spacing_m * buffer.channel_step,
            start_ns=round(1e9 * (request.origin_s + start_s)),
            start_s=start_s,
            first_channel=request.columns.start * buffer.channel_step,
            channel_step=buffer.channel_step,
            line_channels=len(channel_map.positions_m),
            alarm_channel=request.alarm_channel,
            marks=channel_map.marks,
        )
        self._store.save_clip(request.clip_id, clip)

        post_trigger_row_count = round(POST_TRIGGER_S * buffer.rate_hz)
        size_bytes = clip.samples.nbytes + post_trigger_row_count * clip.samples[:1].nbytes
        reserved_bytes = sum(capture.size_bytes for capture in self._captures.values())
        if size_bytes + reserved_bytes <= MAX_CAPTURE_BYTES:
            self._captures[request.clip_id] = _Capture(
                clip=clip,
                columns=request.columns,
                blocks=[],
                next_row=buffer.stop_row,
                stop_row=buffer.stop_row + post_trigger_row_count,
                size_bytes=size_bytes,
            )
