"""Counts the samples that a feed delivers and loses, and derives the feed's faults from them.

Every stage of the intake reports to one `FeedHealth`, so that no loss goes uncounted.
"""

from typing import NamedTuple

import numpy as np

from edge.core.faults import Fault, FaultTracker
from edge.core.records import FeedCounts
from edge.core.stream import Gap, SampleBlock, StreamItem, count_complete_samples

SILENCE_TIMEOUT_S = 5.0
UNUSABLE_TIMEOUT_S = 1.0
# On a feed without a sample counter, `rate_shortfall` opens if one window delivers less than this
# fraction of the declared rate.
RATE_WINDOW_S = 3.0
MIN_RATE_FRACTION = 0.97
# `wrong_rate` opens if the relative rate error exceeds the tolerance in two consecutive windows.
MEASURED_RATE_WINDOW_S = 5.0
MEASURED_RATE_TOLERANCE = 0.015
# A fault clears once it has not been reported for its hold time. A fault that is checked on every
# read uses the short hold time, so that it clears as soon as its cause ends.
DEFAULT_FAULT_HOLD_S = 5.0
SHORT_FAULT_HOLD_S = 0.3
# This limits the `update` records of `feed_unavailable` while retries fail with different errors.
MIN_MESSAGE_INTERVAL_S = 5.0


class _RateWindowStart(NamedTuple):
    """The monotonic time, and the total number of time steps, when a rate measurement began."""

    time_s: float
    sample_count: int


class FeedHealth:
    """The counts and faults of one feed.

    Args:
        now_s: The current monotonic time.
        has_sample_counter: Whether the packets are numbered. If not, individual losses cannot be
            detected, and `counts.samples_lost` is None.
        is_paced: Whether samples arrive at their own rate, so that the rate can be checked.

    Attributes:
        now_s: The monotonic time, which the caller must update before each read of the feed. The
            other stages of the intake use it as their clock.
        counts: The totals since the feed was opened.
        allowance_s: The time for which the feed normally delivers nothing.
    """

    def __init__(
        self, now_s: float, has_sample_counter: bool = True, is_paced: bool = True
    ) -> None:
        self.now_s = now_s
        self.allowance_s = 0.0
        self._is_paced = is_paced
        self.counts = FeedCounts(samples_lost=0 if has_sample_counter else None)
        self._faults = FaultTracker()
        self._last_arrival_s = now_s
        self._last_usable_s = now_s
        self._has_had_usable_samples = False
        self._unusable_since_s: float | None = None
        self._last_rejection_reason = ""
        self._declared_rate_hz = 0.0
        self._shortfall_window_start: _RateWindowStart | None = None
        self._measured_rate_window_start: _RateWindowStart | None = None
        self._previous_rate_error = 0.0
        self._socket_drop_count = 0
        self._unavailable_message_at_s = now_s

    def report_fault(
        self,
        kind: str,
        message: str,
        hold_s: float = DEFAULT_FAULT_HOLD_S,
        should_replace: bool = False,
    ) -> None:
        """Open a fault of `kind`, or keep it open, until `hold_s` seconds from now.

        A fault that is already open keeps its original message, unless `should_replace` is set.
        """
        self._faults.report_transient(kind, message, self.now_s, hold_s, should_replace)

    def report_unavailable(self, message: str) -> None:
        """Open `feed_unavailable` or keep it open, with the `message` of the current error.

        The fault's message changes at most once in `MIN_MESSAGE_INTERVAL_S`.
        """
        open_message = self._faults.messages.get("feed_unavailable")
        can_update = self.now_s - self._unavailable_message_at_s >= MIN_MESSAGE_INTERVAL_S
        should_replace = open_message is None or (can_update and message != open_message)
        if should_replace:
            self._unavailable_message_at_s = self.now_s
        self._faults.report_transient(
            "feed_unavailable", message, self.now_s, SHORT_FAULT_HOLD_S, should_replace
        )

    def record_arrival(self) -> None:
        """Record that a packet arrived, whether or not it is valid."""
        self._last_arrival_s = self.now_s

    def record_bad_packets(self, reason: str, packet_count: int = 1) -> None:
        """Count `packet_count` rejected packets, and store `reason` for `unusable_feed`."""
        self.counts.frames_bad += packet_count
        self._last_rejection_reason = reason
        if self._unusable_since_s is None:
            self._unusable_since_s = self.now_s

    def record_kernel_drops(self, total_drop_count: int) -> None:
        """Count any new drops, given the socket's cumulative `total_drop_count`."""
        new_drop_count = total_drop_count - self._socket_drop_count
        if new_drop_count:
            self.report_fault(
                "data_loss",
                f"the kernel dropped {new_drop_count:,} datagram(s), because the socket's receive "
                "buffer was full: raise net.core.rmem_max",
            )
        self.counts.kernel_drops += new_drop_count
        self._socket_drop_count = total_drop_count

    def record_delivery(self, stream_item: StreamItem) -> None:
        """Update the counts for a `stream_item` that the sequencer has emitted."""
        if isinstance(stream_item, Gap):
            self._record_loss(stream_item.sample_count, "did not arrive")
        elif isinstance(stream_item, SampleBlock):
            sample_count = len(stream_item.samples)
            complete_count = count_complete_samples(stream_item.samples)
            self.counts.samples += complete_count
            if complete_count < sample_count:
                self._record_loss(
                    sample_count - complete_count, "had missing channels or non-finite values"
                )
            if complete_count or np.isfinite(stream_item.samples).any():
                self._last_usable_s = self.now_s
                self._unusable_since_s = None
                self._has_had_usable_samples = True
        else:
            self.counts.channels = stream_item.source.channel_count
            self._declared_rate_hz = stream_item.source.rate_hz
            self._measured_rate_window_start = None

    def poll_fault_changes(self, is_final: bool = False) -> list[Fault]:
        """Check the time-based faults, and return the faults opened or cleared since the last call.

        If `is_final` is set, the feed is closing, so a feed that has only ever had rejected packets
        opens `unusable_feed` without waiting for `UNUSABLE_TIMEOUT_S`.
        """
        if self._is_unusable(is_final):
            self.report_fault(
                "unusable_feed",
                f"no usable samples are arriving: {self._last_rejection_reason}",
                SHORT_FAULT_HOLD_S,
            )
        silence_timeout_s = SILENCE_TIMEOUT_S + self.allowance_s
        if self.now_s - self._last_arrival_s >= silence_timeout_s:
            self.report_fault(
                "silent_feed",
                f"no data has arrived for {silence_timeout_s:.0f} s",
                SHORT_FAULT_HOLD_S,
            )

        # Rates are measured from one arrival to another, so that bursts do not bias them.
        has_new_samples = self._is_paced and self._last_usable_s == self.now_s
        if has_new_samples and self.counts.samples_lost is None:
            self._check_rate_shortfall()
        if has_new_samples and self._declared_rate_hz:
            self._check_measured_rate()
        elif self.now_s - self._last_usable_s > SILENCE_TIMEOUT_S / 2:
            self._measured_rate_window_start = None

        return self._faults.drain_changes(self.now_s)

    def _is_unusable(self, is_final: bool) -> bool:
        """Return whether the feed has delivered only rejected packets for long enough to report."""
        if self._unusable_since_s is None:
            return False

        has_timed_out = self.now_s - self._unusable_since_s >= UNUSABLE_TIMEOUT_S
        if not self._has_had_usable_samples:
            return has_timed_out or is_final

        # Packets must keep arriving, so that one bad packet at the end of a stream is no fault.
        arrival_duration_s = self._last_arrival_s - self._unusable_since_s
        return has_timed_out and arrival_duration_s >= UNUSABLE_TIMEOUT_S / 2

    def _record_loss(self, sample_count: int, cause: str) -> None:
        if self.counts.samples_lost is not None:
            self.counts.samples_lost += sample_count
        self.report_fault("data_loss", f"samples are being lost: {sample_count} time steps {cause}")

    def _check_rate_shortfall(self) -> None:
        """Open `rate_shortfall` if a feed without a sample counter delivers too few samples."""
        window_start = self._shortfall_window_start
        if window_start is not None:
            elapsed_s = self.now_s - window_start.time_s
            if elapsed_s < RATE_WINDOW_S:
                return

            rate_hz = (self.counts.samples - window_start.sample_count) / elapsed_s
            if rate_hz < MIN_RATE_FRACTION * self._declared_rate_hz:
                self.report_fault(
                    "rate_shortfall",
                    f"{rate_hz:.0f} time steps per second are arriving, but --rate or "
                    f"feed.rate_hz is {self._declared_rate_hz:g}: data is being lost, or the link "
                    "is too slow",
                )
        self._shortfall_window_start = _RateWindowStart(self.now_s, self.counts.samples)

    def _check_measured_rate(self) -> None:
        """Open `wrong_rate` if the rate of time steps, lost or not, is not the declared rate."""
        sample_count = self.counts.samples + (self.counts.samples_lost or 0)
        if self._measured_rate_window_start is None:
            self._measured_rate_window_start = _RateWindowStart(self.now_s, sample_count)
            self._previous_rate_error = 0.0

        window_start = self._measured_rate_window_start
        elapsed_s = self.now_s - window_start.time_s
        if elapsed_s < MEASURED_RATE_WINDOW_S:
            return

        rate_hz = (sample_count - window_start.sample_count) / elapsed_s
        rate_error = rate_hz / self._declared_rate_hz - 1
        is_fast = min(self._previous_rate_error, rate_error) > MEASURED_RATE_TOLERANCE
        is_slow = max(self._previous_rate_error, rate_error) < -MEASURED_RATE_TOLERANCE
        # Without a sample counter, a low rate may be caused by loss. `rate_shortfall` reports that.
        has_sample_counter = self.counts.samples_lost is not None
        if is_fast or (is_slow and has_sample_counter):
            self.report_fault(
                "wrong_rate",
                f"the feed's measured sample rate is {rate_hz:.0f} Hz, but its declared rate is "
                f"{self._declared_rate_hz:g} Hz",
                hold_s=1.5 * MEASURED_RATE_WINDOW_S,
            )

        self._measured_rate_window_start = _RateWindowStart(self.now_s, sample_count)
        self._previous_rate_error = rate_error
