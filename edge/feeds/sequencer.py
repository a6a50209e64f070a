"""Selects the frames that form the stream, despite restarts, outages and corrupt or foreign frames.

A frame that does not continue the current stream is buffered as a candidate for a new stream. If
the candidate continues while the current stream is silent, it takes over, and its buffered frames
are replayed, so a restart loses no samples. If the current stream continues instead, the
candidate's frames are counted as bad.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from edge.core.errors import StreamError
from edge.core.stream import Source, StreamItem, StreamStart, is_all_finite
from edge.feeds.frames import Frame, RejectedPackets
from edge.feeds.health import FeedHealth
from edge.feeds.reassembly import REORDER_WINDOW_PACKETS, Reassembler, compute_index_tolerance

# A candidate normally takes over after this many packets and this duration of samples.
MIN_TAKEOVER_PACKETS = 3
TAKEOVER_DELAY_S = 0.25
# The current stream must be silent for this long before a candidate with another shape (channel
# count, rate or spacing) takes over.
SHAPE_CHANGE_DELAY_S = 1.0
MAX_CANDIDATES = 8
# This limit counts time steps times channels.
MAX_CANDIDATE_SAMPLES = 1 << 23
# A forward jump of the index is an outage, not a restart, if it exceeds the time since the last
# frame by no more than about this much.
OUTAGE_TOLERANCE_S = 60.0
# A restart that takes longer than this opens `data_loss`.
RESTART_LOSS_THRESHOLD_S = 2.0


@dataclass(eq=False)
class _Candidate:
    """Buffered frames that are in sequence with each other, but not with the current stream."""

    source: Source
    stop_index: int
    """The `stop_index` of the frame that was buffered last."""
    frames: list[Frame] = field(default_factory=list)
    buffered_value_count: int = 0
    """The total size of `frames`, in time steps times channels."""
    buffered_since_s: float = 0.0
    consecutive_packet_count: int = 0
    """The number of packets received since the current stream last received a frame."""
    consecutive_value_count: int = 0
    """The total size of those packets, in time steps times channels."""
    competing_packet_count: int = 0
    """The number of packets that the current stream has received while `frames` were buffered."""
    interruption_count: int = 0
    """The number of times that the current stream has resumed after packets of this candidate."""


class Sequencer:
    """Converts decoded frames into an ordered sequence of stream starts, sample blocks and gaps.

    Args:
        health: The source of monotonic time, and the recipient of counts and faults.
        validate_source: A function that raises StreamError for a stream that must be rejected. The
            attribute of the same name may be replaced between calls to `push`.
    """

    def __init__(self, health: FeedHealth, validate_source: Callable[[Source], None]) -> None:
        self._health = health
        self.validate_source = validate_source
        self._current_stream: Reassembler | None = None
        self._last_accepted_s = health.now_s
        # The most recently extended candidate is last.
        self._candidates: list[_Candidate] = []
        # Each entry is the source and the next sample index of a stream that was replaced.
        self._replaced_streams: deque[tuple[Source, int]] = deque(maxlen=MAX_CANDIDATES)
        self._output_items: list[StreamItem] = []

    def push(
        self, decode_results: list[Frame | RejectedPackets], is_final: bool = False
    ) -> list[StreamItem]:
        """Process one burst, and return the stream items that are ready.

        Call this regularly even if no frames arrive, because it also applies the timeouts.

        Args:
            decode_results: The burst's frames and rejections, in order of arrival.
            is_final: Whether the feed is closing, so that no frame may remain buffered.
        """
        for result in decode_results:
            self._health.record_arrival()
            if isinstance(result, Frame):
                self._dispatch_frame(result)
                continue
            if result.packet_count:
                self._health.record_bad_packets(result.reason, result.packet_count)
            if result.fault_kind:
                self._health.report_fault(result.fault_kind, result.reason)

        best_candidate = max(
            self._candidates, key=lambda candidate: candidate.consecutive_packet_count, default=None
        )
        if best_candidate is not None and self._can_promote_on_timeout(best_candidate, is_final):
            self._promote_candidate(best_candidate)

        if is_final:
            for candidate in self._candidates:
                self._discard_candidate(candidate)
            if self._current_stream is not None:
                self._current_stream.flush()
        elif self._current_stream is not None:
            self._current_stream.flush_overdue()

        output_items = self._output_items
        self._output_items = []
        return output_items

    def _dispatch_frame(self, frame: Frame) -> None:
        """Add `frame` to the current stream or to a candidate, or count it as bad or late."""
        stream = self._current_stream
        matching_stream = stream if stream is not None and frame.source == stream.source else None
        if matching_stream is not None and matching_stream.is_in_sequence(frame):
            self._accept_frame(matching_stream, frame)
            return
        if frame.missing_packets:
            for part in frame.split_at_missing_packets():
                self._dispatch_frame(part)
            return

        try:
            self.validate_source(frame.source)
        except StreamError as error:
            self._health.record_bad_packets(str(error), frame.packet_count)
            self._health.report_fault("feed_mismatch", str(error))
            return

        candidate = self._find_candidate(frame)
        is_continuing_candidate = (
            candidate is not None
            and candidate.consecutive_packet_count > 0
            and candidate.stop_index == frame.start_index
        )
        if (
            matching_stream is not None
            and not is_continuing_candidate
            and matching_stream.is_late_or_duplicate(frame)
        ):
            self._health.counts.frames_late += frame.packet_count
            return

        if candidate is None:
            candidate = _Candidate(frame.source, frame.stop_index)
        self._extend_candidate(candidate, frame)

    def _accept_frame(self, stream: Reassembler, frame: Frame) -> None:
        """Add `frame` to the current `stream`, and discard the candidates that have expired."""
        if not is_all_finite(frame.samples):
            bad_rows = np.flatnonzero(~np.isfinite(frame.samples).all(axis=1))
            bad_packet_count = len(np.unique(bad_rows // frame.samples_per_packet))
            self._health.record_bad_packets("samples are NaN or infinite", bad_packet_count)

        stream.add(frame)
        self._last_accepted_s = self._health.now_s

        for candidate in self._candidates:
            if not candidate.frames:
                continue
            if candidate.consecutive_packet_count > 0:
                candidate.interruption_count += 1
            candidate.consecutive_packet_count = 0
            candidate.consecutive_value_count = 0
            candidate.competing_packet_count += frame.packet_count
            if candidate.competing_packet_count > REORDER_WINDOW_PACKETS:
                self._discard_candidate(candidate)

    def _find_candidate(self, frame: Frame) -> _Candidate | None:
        """Return the most recent candidate with which `frame` is in sequence, if any."""
        for candidate in reversed(self._candidates):
            if candidate.source != frame.source:
                continue
            if abs(frame.start_index - candidate.stop_index) <= compute_index_tolerance(frame):
                return candidate
        return None

    def _extend_candidate(self, candidate: _Candidate, frame: Frame) -> None:
        """Buffer `frame` in `candidate`, which may be new, and promote it if it has enough data."""
        self._candidates = [other for other in self._candidates if other is not candidate]
        self._candidates.append(candidate)
        if len(self._candidates) > MAX_CANDIDATES:
            self._discard_candidate(self._candidates.pop(0))

        if candidate.frames:
            previous_frame = candidate.frames[-1]
            is_repeated = (
                frame.start_index == previous_frame.start_index
                and frame.first_channel == previous_frame.first_channel
            )
        else:
            candidate.buffered_since_s = self._health.now_s
            is_repeated = False

        # Repetitions of one frame do not show that a stream is advancing, so it counts only once.
        if not is_repeated:
            candidate.consecutive_packet_count += frame.packet_count
            candidate.consecutive_value_count += frame.samples.size
        candidate.frames.append(frame)
        candidate.stop_index = frame.stop_index
        candidate.buffered_value_count += frame.samples.size

        if self._can_promote_on_volume(candidate):
            self._promote_candidate(candidate)
        elif candidate.buffered_value_count > MAX_CANDIDATE_SAMPLES:
            self._discard_candidate(candidate)

    def _can_promote_on_volume(self, candidate: _Candidate) -> bool:
        """Return whether `candidate` has received enough uninterrupted data to take over."""
        if self._current_stream is None:
            # The first stream needs more packets, in case its earliest frames were reordered.
            min_packet_count = REORDER_WINDOW_PACKETS
        else:
            min_packet_count = MIN_TAKEOVER_PACKETS

        source = candidate.source
        min_value_count = min(
            TAKEOVER_DELAY_S * source.rate_hz * source.channel_count, MAX_CANDIDATE_SAMPLES / 2
        )
        return (
            candidate.consecutive_packet_count >= min_packet_count
            and candidate.consecutive_value_count >= min_value_count
            and (self._has_current_shape(candidate) or self._is_silent_for(SHAPE_CHANGE_DELAY_S))
        )

    def _can_promote_on_timeout(self, candidate: _Candidate, is_final: bool) -> bool:
        """Return whether `candidate` may take over because the current stream is silent.

        This admits a sender that is too slow, or stops too soon, to be promoted on volume. If
        `is_final` is set, the timeout is treated as expired.
        """
        if not candidate.consecutive_packet_count:
            return False

        if not is_final:
            has_current_shape = self._has_current_shape(candidate)
            timeout_s = TAKEOVER_DELAY_S if has_current_shape else SHAPE_CHANGE_DELAY_S
            buffered_duration_s = self._health.now_s - candidate.buffered_since_s
            if buffered_duration_s < timeout_s or not self._is_silent_for(timeout_s):
                return False

        stream = self._current_stream
        if stream is None:
            min_packet_count = 1
        elif stream.source.stream_id != candidate.source.stream_id:
            # A new stream id is itself evidence of a restart.
            min_packet_count = MIN_TAKEOVER_PACKETS - 1
        else:
            min_packet_count = MIN_TAKEOVER_PACKETS

        # Require one packet's duration of every channel, so that a few samples whose header
        # declares a huge channel count cannot make the detector allocate for that many channels.
        min_value_count = candidate.frames[0].samples_per_packet * candidate.source.channel_count
        return (
            candidate.consecutive_packet_count >= min_packet_count
            and candidate.buffered_value_count >= min_value_count
        )

    def _has_current_shape(self, candidate: _Candidate) -> bool:
        """Return whether `candidate` has the shape of the current stream, or there is none."""
        stream = self._current_stream
        return stream is None or stream.source.has_same_shape(candidate.source)

    def _is_silent_for(self, duration_s: float) -> bool:
        """Return whether the current stream has had no frame for `duration_s`, or there is none."""
        if self._current_stream is None:
            return True
        return self._health.now_s - self._last_accepted_s >= duration_s

    def _promote_candidate(self, candidate: _Candidate) -> None:
        """Replay the frames of `candidate`, as a new stream or as the end of an outage."""
        self._candidates.remove(candidate)
        first_frame = min(candidate.frames, key=lambda frame: frame.start_index)
        stream = self._current_stream
        if stream is not None:
            stream.flush()

        if stream is None or not self._is_outage(stream, first_frame):
            if stream is not None:
                silence_s = candidate.buffered_since_s - self._last_accepted_s
                self._record_restart(stream, first_frame, silence_s)
            stream = Reassembler(
                candidate.source, first_frame.start_index, self._health, self._emit_item
            )
            self._current_stream = stream
            self._emit_item(StreamStart(candidate.source))

        for frame in candidate.frames:
            if frame.stop_index > stream.next_index:
                self._accept_frame(stream, frame)
            else:
                self._health.counts.frames_late += frame.packet_count

    def _is_outage(self, stream: Reassembler, first_frame: Frame) -> bool:
        """Return whether `first_frame` continues `stream` after a gap of plausible duration."""
        jump_s = (first_frame.start_index - stream.next_index) / first_frame.source.rate_hz
        silence_s = self._health.now_s - self._last_accepted_s
        max_jump_s = 1.1 * silence_s + OUTAGE_TOLERANCE_S
        return first_frame.source == stream.source and 0 <= jump_s <= max_jump_s

    def _record_restart(
        self, old_stream: Reassembler, first_frame: Frame, silence_s: float
    ) -> None:
        """Count a restart, and report any loss, change of shape or second sender that it implies.

        Args:
            old_stream: The stream that is being replaced.
            first_frame: The earliest frame of the new stream.
            silence_s: The time from the old stream's last arrival to the new stream's first.
        """
        self._health.counts.restarts += 1
        old_source = old_stream.source
        new_source = first_frame.source

        lost_s = silence_s - first_frame.samples_per_packet / new_source.rate_hz
        if lost_s > RESTART_LOSS_THRESHOLD_S:
            self._health.report_fault(
                "data_loss", f"the sender restarted, and about {lost_s:,.0f} s of samples were lost"
            )
        if not old_source.has_same_shape(new_source):
            self._health.report_fault(
                "stream_changed", f"{old_source} was replaced by {new_source}"
            )

        # If a stream resumes from where it was replaced, two senders are alternating.
        for replaced_source, next_index in self._replaced_streams:
            if replaced_source != new_source:
                continue
            if 0 <= first_frame.start_index - next_index <= compute_index_tolerance(first_frame):
                self._report_two_senders(old_source, new_source)
        self._replaced_streams.append((old_source, old_stream.next_index))

    def _discard_candidate(self, candidate: _Candidate) -> None:
        """Count the frames of `candidate` as bad, and drop them.

        The candidate keeps its `stop_index` and `interruption_count`, so that a sender that
        continues is recognised as a second sender.
        """
        if not candidate.frames:
            return

        stream = self._current_stream
        if stream is None:
            reason = f"the frames of {candidate.source} do not form a continuous stream"
        elif stream.source == candidate.source:
            reason = (
                f"sample index {candidate.frames[0].start_index} is out of sequence; expected an "
                f"index near {stream.next_index}"
            )
        else:
            reason = f"frames of {candidate.source} are interleaved with those of {stream.source}"
        packet_count = sum(frame.packet_count for frame in candidate.frames)
        self._health.record_bad_packets(reason, packet_count)

        if stream is not None and candidate.interruption_count >= MIN_TAKEOVER_PACKETS:
            has_other_stream_id = candidate.source.stream_id != stream.source.stream_id
            if self._has_current_shape(candidate) or has_other_stream_id:
                self._report_two_senders(stream.source, candidate.source)
            else:
                self._health.report_fault("feed_mismatch", reason)

        candidate.frames = []
        candidate.buffered_value_count = 0
        candidate.consecutive_packet_count = 0
        candidate.consecutive_value_count = 0
        candidate.competing_packet_count = 0

    def _report_two_senders(self, first_source: Source, second_source: Source) -> None:
        self._health.report_fault(
            "two_senders",
            f"two senders are using this feed, {first_source} and {second_source}; only one of "
            "them is monitored",
        )

    def _emit_item(self, item: StreamItem) -> None:
        self._health.record_delivery(item)
        self._output_items.append(item)
