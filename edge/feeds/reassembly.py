"""Orders the frames of one stream, and joins their channel ranges into complete time steps.

Missing samples are declared lost only when enough later data has arrived, or when the stream has
stalled. A frame's index alone never advances the stream, so a corrupt index cannot cause valid
frames to be discarded as late.
"""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

import numpy as np

from edge.core.stream import Gap, SampleBlock, Source, StreamItem
from edge.feeds.frames import Frame
from edge.feeds.health import FeedHealth

# A missing frame is declared lost once the pending frames exceed both of these amounts, or once
# the stream has not advanced for `STALL_TIMEOUT_S`.
REORDER_WINDOW_S = 0.1
REORDER_WINDOW_PACKETS = 16
STALL_TIMEOUT_S = 0.5
# The limits whose names end in `_SAMPLES` count time steps times channels.
MAX_PENDING_SAMPLES = 1 << 25
MAX_BLOCK_SAMPLES = 1 << 20
# The history of emitted blocks is limited to the shorter of these two.
HISTORY_S = 2.0
HISTORY_SAMPLES = 1 << 21

CONFLICT_MESSAGE = "two frames have the same sample index but different samples"
_START_INDEX_KEY = attrgetter("start_index")
_FIRST_CHANNEL_KEY = attrgetter("first_channel")


def compute_index_tolerance(frame: Frame) -> int:
    """Return how many time steps may separate `frame` from other frames of the same sequence."""
    return max(int(frame.source.rate_hz / 2), 2 * REORDER_WINDOW_PACKETS * frame.samples_per_packet)


def _has_common_time_step(frame: Frame, other_frame: Frame) -> bool:
    return frame.start_index < other_frame.stop_index and other_frame.start_index < frame.stop_index


def _replace_missing_packets(samples: np.ndarray, start_index: int, frame: Frame) -> np.ndarray:
    """Return `samples`, the rows of `frame` from `start_index`, with NaN for missing packets."""
    result = samples
    for packet_index, channels in frame.missing_packets:
        start_row = packet_index - start_index
        stop_row = start_row + frame.samples_per_packet
        if start_row < len(samples) and stop_row > 0:
            if result is samples:
                result = samples.astype(np.result_type(samples, "f4"))
            result[max(0, start_row) : stop_row, channels.start : channels.stop] = np.nan
    return result


class Reassembler:
    """A reorder buffer that converts one stream's frames into consecutive blocks and gaps.

    Args:
        source: The stream to which the frames belong.
        start_index: The sample index of the first time step to emit.
        health: The source of monotonic time, and the counter of late and conflicting frames.
        emit: A function that receives each `SampleBlock` and `Gap`, in order.

    Attributes:
        next_index: The sample index of the next time step to emit.
        head_index: The largest `stop_index` of any frame that has been added.
    """

    def __init__(
        self,
        source: Source,
        start_index: int,
        health: FeedHealth,
        emit: Callable[[StreamItem], None],
    ) -> None:
        self.source = source
        self.next_index = start_index
        self.head_index = start_index
        self._health = health
        self._emit = emit
        # These frames are sorted by `start_index`, and have time steps that are not yet emitted.
        self._pending_frames: list[Frame] = []
        # These are the pending frames that have missing packets.
        self._sparse_frames: list[Frame] = []
        self._pending_value_count = 0
        self._samples_per_packet = 1
        self._last_progress_s = health.now_s
        # The recently emitted items distinguish a duplicate from a restart at an index that has
        # already been used. Each entry is (start index, stop index, samples or None for a gap).
        self._history: deque[tuple[int, int, np.ndarray | None]] = deque()
        # This must be an integer, because arithmetic with a float would round large indices.
        self._history_sample_count = int(
            min(HISTORY_S * source.rate_hz, HISTORY_SAMPLES / source.channel_count)
        )

    def is_in_sequence(self, frame: Frame) -> bool:
        """Return whether `frame` has time steps still to emit, and is not too far ahead."""
        return (
            frame.stop_index > self.next_index
            and frame.start_index <= self.head_index + compute_index_tolerance(frame)
        )

    def is_late_or_duplicate(self, frame: Frame) -> bool:
        """Return whether `frame` starts within the history, and is consistent with it.

        A frame is consistent if each of its samples was either emitted with the same value, or
        emitted as missing.
        """
        if (
            not self._history
            or frame.start_index < self._history[0][0]
            or frame.start_index >= self.next_index
        ):
            return False

        for block_start, block_stop, block_samples in reversed(self._history):
            overlap_start = max(block_start, frame.start_index)
            overlap_stop = min(block_stop, frame.stop_index)
            if overlap_start < overlap_stop and block_samples is not None:
                emitted_samples = block_samples[
                    overlap_start - block_start : overlap_stop - block_start, frame.channel_slice
                ]
                received_samples = frame.samples[
                    overlap_start - frame.start_index : overlap_stop - frame.start_index
                ]
                if not ((emitted_samples == received_samples) | np.isnan(emitted_samples)).all():
                    return False
            if block_start <= frame.start_index:
                break
        return True

    def add(self, frame: Frame) -> None:
        """Buffer `frame`, and emit the time steps that it completes."""
        self.head_index = max(self.head_index, frame.stop_index)
        self._samples_per_packet = frame.samples_per_packet
        if not self._pending_frames:
            self._last_progress_s = self._health.now_s
        self._insert_frame(frame)

        can_complete_time_step = (
            frame.start_index <= self.next_index
            and self._pending_value_count >= self.source.channel_count
        )
        if can_complete_time_step or self._pending_value_count > MAX_PENDING_SAMPLES:
            self._drain_pending(lambda: self._pending_value_count > MAX_PENDING_SAMPLES)

    def flush_overdue(self) -> None:
        """Skip missing samples if the reorder window is exceeded or the stream has stalled.

        Call this only after adding a whole burst. Its frames may be ordered by channel range, in
        which case no time step is complete until the last range is added.
        """
        if self._is_reorder_window_exceeded():
            self._drain_pending(self._is_reorder_window_exceeded)

        # The timeout is at least the duration of three packets, to allow for slow senders.
        timeout_s = max(STALL_TIMEOUT_S, 3 * self._samples_per_packet / self.source.rate_hz)
        if self._health.now_s - self._last_progress_s > timeout_s:
            had_pending_frames = bool(self._pending_frames)
            self.flush()
            if not had_pending_frames:
                self._history.clear()

    def flush(self) -> None:
        """Emit all pending frames, with gaps or NaN where samples are missing."""
        self._drain_pending(lambda: True)

    def _insert_frame(self, frame: Frame) -> None:
        """Add `frame` to the pending frames.

        A frame with missing packets stays whole only while it alone holds its time steps. Otherwise
        it is split, so that late and repeated packets are handled in one way.
        """
        for other_frame in self._sparse_frames.copy():
            if _has_common_time_step(frame, other_frame):
                self._sparse_frames.remove(other_frame)
                self._pending_frames.remove(other_frame)
                self._pending_value_count -= other_frame.samples.size
                self._insert_parts(other_frame)

        if frame.missing_packets:
            if (
                frame.start_index < self.next_index
                or frame.samples.shape[1] < self.source.channel_count
                or any(_has_common_time_step(frame, other) for other in self._pending_frames)
            ):
                self._insert_parts(frame)
                return
            self._sparse_frames.append(frame)
        insort(self._pending_frames, frame, key=_START_INDEX_KEY)
        self._pending_value_count += frame.samples.size

    def _insert_parts(self, frame: Frame) -> None:
        for part in frame.split_at_missing_packets():
            if part.stop_index > self.next_index:
                self._insert_frame(part)

    def _is_reorder_window_exceeded(self) -> bool:
        window_sample_count = max(
            REORDER_WINDOW_S * self.source.rate_hz,
            REORDER_WINDOW_PACKETS * self._samples_per_packet,
        )
        max_value_count = min(window_sample_count * self.source.channel_count, MAX_PENDING_SAMPLES)
        # The window of a frame with missing packets starts at its end, where one of them may be.
        if self._pending_frames and self._pending_frames[0].missing_packets:
            max_value_count += self._pending_frames[0].samples.size
        return self._pending_value_count > max_value_count

    def _drain_pending(self, should_skip_missing: Callable[[], bool]) -> None:
        """Emit complete time steps, and incomplete ones while `should_skip_missing()` is true."""
        while self._pending_frames:
            # The due frames are those that contain the time step at `next_index`.
            due_count = bisect_right(self._pending_frames, self.next_index, key=_START_INDEX_KEY)
            due_frames = self._pending_frames[:due_count]
            is_complete = self._has_all_channels(due_frames)
            if not (is_complete or should_skip_missing()):
                return

            # The item ends where a due frame ends, or where a later frame may add missing channels.
            boundaries = [frame.stop_index for frame in due_frames]
            if not is_complete and due_count < len(self._pending_frames):
                boundaries.append(self._pending_frames[due_count].start_index)
            stop_index = min(boundaries)

            if due_frames:
                max_sample_count = max(1, MAX_BLOCK_SAMPLES // self.source.channel_count)
                stop_index = min(stop_index, self.next_index + max_sample_count)
                self._advance_stream(
                    stop_index, self._assemble_block(due_frames, stop_index, is_complete)
                )
                self._release_frames(due_count)
            else:
                self._advance_stream(stop_index, block=None)

    def _release_frames(self, used_frame_count: int) -> None:
        """Remove the pending frames that end at or before `next_index`.

        The first `used_frame_count` frames supplied the block that was just emitted. Any other
        frame that starts within that block was redundant, and is counted as late or conflicting.
        """
        started_count = bisect_left(self._pending_frames, self.next_index, key=_START_INDEX_KEY)
        started_frames = self._pending_frames[:started_count]
        for frame in started_frames[used_frame_count:]:
            if self.is_late_or_duplicate(frame):
                self._health.counts.frames_late += frame.packet_count
            else:
                self._health.record_bad_packets(CONFLICT_MESSAGE, frame.packet_count)

        unfinished_frames = []
        for frame in started_frames:
            if frame.stop_index > self.next_index:
                unfinished_frames.append(frame)
            else:
                self._pending_value_count -= frame.samples.size
                if frame.missing_packets:
                    self._sparse_frames.remove(frame)
        self._pending_frames[:started_count] = unfinished_frames

    def _has_all_channels(self, frames: list[Frame]) -> bool:
        covered_channel_count = 0
        for frame in sorted(frames, key=_FIRST_CHANNEL_KEY):
            if frame.first_channel <= covered_channel_count and not frame.missing_packets:
                covered_channel_count = max(covered_channel_count, frame.channel_slice.stop)
        return covered_channel_count == self.source.channel_count

    def _assemble_block(
        self, frames: list[Frame], stop_index: int, is_complete: bool
    ) -> SampleBlock:
        """Join the time steps of `frames` from `next_index` to `stop_index` into one block.

        If `is_complete` is false, the frames lack some channels, which are filled with NaN.
        """
        fragments = [
            frame.samples[self.next_index - frame.start_index : stop_index - frame.start_index]
            for frame in frames
        ]
        time_ns = frames[0].time_ns
        if time_ns:
            offset_s = (self.next_index - frames[0].start_index) / self.source.rate_hz
            time_ns += round(offset_s * 1e9)
        if frames[0].missing_packets:
            samples = _replace_missing_packets(fragments[0], self.next_index, frames[0])
            return SampleBlock(samples, time_ns)
        if is_complete and len(frames) == 1:
            return SampleBlock(fragments[0], time_ns)

        channel_count = self.source.channel_count
        shape = (stop_index - self.next_index, channel_count)
        dtype = np.result_type(*fragments)
        if is_complete:
            samples = np.empty(shape, dtype)
            can_overlap = sum(fragment.shape[1] for fragment in fragments) > channel_count
        else:
            samples = np.full(shape, np.nan, np.result_type(dtype, "f4"))
            can_overlap = True

        written_slices: list[slice] = []
        for frame, fragment in zip(frames, fragments, strict=True):
            # A frame that spans several blocks is counted only in the first of them.
            if can_overlap and frame.start_index == self.next_index:
                self._count_overlap(frame.channel_slice, fragment, samples, written_slices)
            samples[:, frame.channel_slice] = fragment
            written_slices.append(frame.channel_slice)
        return SampleBlock(samples, time_ns)

    def _count_overlap(
        self,
        channel_slice: slice,
        fragment: np.ndarray,
        block_samples: np.ndarray,
        written_slices: list[slice],
    ) -> None:
        """Count a fragment as a duplicate or a conflict if it overlaps one already in the block.

        Args:
            channel_slice: The range of the stream's channels that `fragment` holds.
            fragment: The samples that are about to be written, with shape (time, channel).
            block_samples: The block that is being assembled, with shape (time, channel).
            written_slices: The channel ranges of `block_samples` that have been written.
        """
        for written_slice in written_slices:
            start_channel = max(written_slice.start, channel_slice.start)
            stop_channel = min(written_slice.stop, channel_slice.stop)
            if start_channel < stop_channel:
                written_samples = block_samples[:, start_channel:stop_channel]
                received_samples = fragment[
                    :, start_channel - channel_slice.start : stop_channel - channel_slice.start
                ]
                if np.array_equal(written_samples, received_samples, equal_nan=True):
                    self._health.counts.frames_late += 1
                else:
                    self._health.record_bad_packets(CONFLICT_MESSAGE)
                return

    def _advance_stream(self, stop_index: int, block: SampleBlock | None) -> None:
        """Emit `block`, or a gap if it is None, and move `next_index` to `stop_index`."""
        if block is None:
            self._emit(Gap(stop_index - self.next_index))
            self._history.append((self.next_index, stop_index, None))
        else:
            self._emit(block)
            self._history.append((self.next_index, stop_index, block.samples))

        while self._history[0][1] < stop_index - self._history_sample_count:
            self._history.popleft()
        self.next_index = stop_index
        self._last_progress_s = self._health.now_s
