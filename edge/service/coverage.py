"""Tracks how long each channel has been unmonitored, for the `not_watching` fault.

A channel counts as monitored only while it is being scored, so any failure opens the fault, even
one that no other check detects. Each channel has a deficit, in seconds. Elapsed time increases it,
and each second of valid samples that every model has scored reduces it by `RECOVERY_PER_SCORED_S`.
The deficit reaches `MAX_DEFICIT_S` after that long without scores. It also reaches it, more
slowly, if the channel has valid data for less than two thirds of the time.

A directory feed delivers its samples in bursts, so its deficit can be negative by an allowance.
"""

import math
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edge.alarms.arming import ArmingState
from edge.core.faults import FaultCondition
from edge.health.channel_status import STATUS_MESSAGES, ChannelStatus
from edge.health.fault_messages import build_channel_condition, format_location
from edge.health.geometry import list_channel_ranges
from edge.service.monitored_time import MonitoredTimeAccumulator
from edge.site.channel_map import ChannelMap
from edge.storage.journal_file import MonitoredTime

MAX_DEFICIT_S = 15.0
RECOVERY_PER_SCORED_S = 1.5
# An unmonitored channel's deficit falls to this value after 5 s of scores, and is then reset to 0.
CLEAR_DEFICIT_S = 11.5
# Scores and samples count as recent for this long.
MAX_SCORE_AGE_S = 5.0
# The fault's message is updated promptly if more channels become unmonitored, and less often for
# any other change.
GROWTH_UPDATE_INTERVAL_S = 2.0
DEFAULT_UPDATE_INTERVAL_S = 30.0
MAX_REPORTED_RANGES = 200
# The faults that explain why no samples are scored, with the most informative first.
NO_SAMPLES_FAULT_KINDS = (
    "feed_mismatch",
    "unusable_feed",
    "feed_unavailable",
    "silent_feed",
    "site_mismatch",
    "intake_restarted",
)
# The faults that explain why too few samples are scored, with the most informative first.
SAMPLE_SHORTFALL_FAULT_KINDS = (
    "overload",
    "data_loss",
    "wrong_rate",
    "rate_shortfall",
    "two_senders",
)


class CoverageResult(NamedTuple):
    """The result of one call of `Coverage.evaluate_coverage`."""

    condition: FaultCondition | None
    """The condition of the `not_watching` fault, or None if the fault should be clear."""
    monitored_fraction: float
    """The fraction of the armed channels that have recent scores. It is 1 if none is armed."""
    is_stalled: bool
    """Whether valid samples arrive but none is scored, which a restart might correct."""
    unmonitored_ranges: list[tuple[int, int, float]]
    """Each range's first channel, exclusive stop channel, and monotonic time of its last score."""


class Coverage:
    """The deficit and status of every expected channel. All times are monotonic.

    The detection thread records the scored time, and the supervisor's thread evaluates it.

    Args:
        channel_map: The channels that are expected until a stream starts.
        now_s: The start time.
        persisted_message: The `not_watching` message that the previous run left open. If it is
            given, every channel starts as unmonitored.
    """

    def __init__(
        self, channel_map: ChannelMap, now_s: float, persisted_message: str | None = None
    ) -> None:
        self._lock = threading.Lock()
        self._started_at_s = now_s
        self._allowance_s = 0.0
        self._last_sample_at_s = -math.inf
        self._last_score_at_s = now_s
        # The duration of the valid samples that have arrived since the last score.
        self._unscored_valid_s = 0.0
        self._time_accumulator = MonitoredTimeAccumulator(now_s)
        self._message = persisted_message
        self._message_updated_at_s = now_s

        # These arrays have shape (channel,), and `set_expected_channels` resizes them.
        # A channel's deficit is the current time minus its `_covered_until_s`.
        initial_deficit_s = MAX_DEFICIT_S if persisted_message else 0.0
        self._covered_until_s = np.array([now_s - initial_deficit_s])
        self._scored_at_s = np.array([-math.inf])
        self._is_unmonitored = np.array([bool(persisted_message)])
        self._is_in_message = self._is_unmonitored
        self._channel_statuses = np.zeros(1, np.uint8)
        self.set_expected_channels(channel_map, len(channel_map.positions_m))

    def set_expected_channels(self, channel_map: ChannelMap, feed_channel_count: int) -> None:
        """Expect scores for every channel of `channel_map`.

        The stream supplies the first `feed_channel_count` channels. The others are marked `ABSENT`.
        """
        with self._lock:
            channel_count = len(channel_map.positions_m)
            # A new channel has no scores yet, so it copies the channel with the largest deficit.
            source_indices = np.arange(channel_count)
            source_indices[len(self._covered_until_s) :] = self._covered_until_s.argmin()

            self._covered_until_s = self._covered_until_s[source_indices]
            self._scored_at_s = self._scored_at_s[source_indices]
            self._is_unmonitored = self._is_unmonitored[source_indices]
            self._is_in_message = self._is_in_message[source_indices]
            self._channel_statuses = self._channel_statuses[source_indices]
            self._channel_statuses[feed_channel_count:] = ChannelStatus.ABSENT
            self._is_used = np.ones(channel_count, bool)

            self._channel_map = channel_map
            self._time_accumulator.set_channel_map(channel_map)

    def set_allowance(self, allowance_s: float) -> None:
        """Set the time for which a healthy feed delivers no samples."""
        with self._lock:
            if allowance_s != self._allowance_s:
                self._covered_until_s[~self._is_unmonitored] += allowance_s - self._allowance_s
                self._allowance_s = allowance_s
                self._time_accumulator.allowance_s = allowance_s

    @property
    def _max_score_age_s(self) -> float:
        return MAX_SCORE_AGE_S + self._allowance_s

    @property
    def is_unmonitored(self) -> np.ndarray:
        """Whether each channel was unmonitored at the last evaluation, with shape (channel,)."""
        return self._is_unmonitored

    def record_sample_arrival(self, now_s: float) -> None:
        """Record that samples reached the detectors at `now_s`, even if none was scored."""
        if now_s - self._last_sample_at_s > self._max_score_age_s:
            # The time without samples must not count as a shortfall of valid ones.
            self._last_score_at_s = now_s
            self._unscored_valid_s = 0.0
        self._last_sample_at_s = now_s

    def record_valid_time(self, duration_s: float) -> None:
        """Record that some channel has delivered `duration_s` of valid samples."""
        self._unscored_valid_s += duration_s

    def record_scored_time(
        self, scored_s: np.ndarray, channel_statuses: np.ndarray, is_used: np.ndarray, now_s: float
    ) -> None:
        """Reduce the deficit of each valid channel according to its scored time.

        Each array has shape (channel,), and covers only the channels of the stream.

        Args:
            scored_s: The stream time that every model has scored since the previous call.
            channel_statuses: Each channel's `ChannelStatus`.
            is_used: False for the channels that commissioning accepted as unused.
            now_s: The current time.
        """
        feed_channels = slice(len(scored_s))
        valid_scored_s = scored_s * (channel_statuses == ChannelStatus.VALID)
        with self._lock:
            max_covered_s = now_s + self._allowance_s
            covered_until_s = np.maximum(
                self._covered_until_s[feed_channels], now_s - MAX_DEFICIT_S
            )
            covered_until_s = np.minimum(
                covered_until_s + RECOVERY_PER_SCORED_S * valid_scored_s, max_covered_s
            )
            self._covered_until_s[feed_channels] = covered_until_s
            self._is_used[feed_channels] = is_used
            self._scored_at_s[feed_channels][valid_scored_s > 0] = now_s

            # Retain an invalid status until the deficit is zero, because it may be intermittent.
            is_recovered = covered_until_s == max_covered_s
            should_update = (channel_statuses != ChannelStatus.VALID) | is_recovered
            np.copyto(self._channel_statuses[feed_channels], channel_statuses, where=should_update)

            if scored_s.any():
                self._last_score_at_s = now_s
                self._unscored_valid_s = 0.0
                self._time_accumulator.accumulate_monitored_time(valid_scored_s, self._is_used)

    def evaluate_coverage(
        self,
        now_s: float,
        arming: ArmingState,
        open_faults: Mapping[str, str],
        is_live: bool,
    ) -> CoverageResult:
        """Determine which armed channels are unmonitored, and accumulate each zone's armed time.

        Args:
            now_s: The current time.
            arming: The disarmed zones and the permits, whose channels are excluded.
            open_faults: The message of each open fault, by kind, from which a cause is selected.
            is_live: Whether the intake process and the detection thread made progress recently.
        """
        with self._lock:
            is_armed = self._time_accumulator.accumulate_armed_time(now_s, arming) & self._is_used
            self._update_unmonitored_channels(now_s)
            monitored_fraction = self._compute_monitored_fraction(is_armed, now_s)

            is_affected = self._is_unmonitored & is_armed
            is_receiving = now_s - self._last_sample_at_s < self._max_score_age_s
            if not is_affected.any():
                self._message = None
                self._is_in_message = is_affected
                self._message_updated_at_s = -math.inf
            elif self._is_message_update_due(is_affected, now_s):
                general_cause = _find_general_cause(open_faults, is_receiving, is_live)
                self._message = self._format_message(is_affected, is_receiving, general_cause)
                self._is_in_message = is_affected
                self._message_updated_at_s = now_s

            # Detection has stalled if enough valid samples arrive for a score, whatever other
            # faults are open.
            unscored_s = now_s - self._last_score_at_s
            is_stalled = (
                is_receiving
                and self._unscored_valid_s > MAX_DEFICIT_S
                and self._unscored_valid_s > unscored_s / RECOVERY_PER_SCORED_S
            )
            return CoverageResult(
                condition=self._build_condition(),
                monitored_fraction=monitored_fraction,
                is_stalled=is_stalled,
                unmonitored_ranges=self._list_unmonitored_ranges(is_affected),
            )

    def drain_monitored_times(self, since_s: float, until_s: float) -> list[MonitoredTime]:
        """Return and reset each zone's armed and monitored time.

        `since_s` and `until_s` are the Unix times of the previous call and of this one.
        """
        with self._lock:
            return self._time_accumulator.drain_totals(since_s, until_s)

    def _build_condition(self) -> FaultCondition | None:
        if not self._message:
            return None
        return build_channel_condition(self._message, self._is_in_message, self._channel_map)

    def _update_unmonitored_channels(self, now_s: float) -> None:
        if self._is_unmonitored.any():
            has_recovered = self._is_unmonitored & (
                self._covered_until_s >= now_s - CLEAR_DEFICIT_S
            )
            self._covered_until_s[has_recovered] = now_s + self._allowance_s
            self._is_unmonitored[has_recovered] = False

        has_max_deficit = self._covered_until_s <= now_s - MAX_DEFICIT_S
        self._is_unmonitored = self._is_unmonitored | has_max_deficit

    def _compute_monitored_fraction(self, is_armed: np.ndarray, now_s: float) -> float:
        is_monitored = (self._scored_at_s > now_s - self._max_score_age_s) & ~self._is_unmonitored
        armed_count = np.count_nonzero(is_armed)
        if not armed_count:
            return 1.0
        return float(np.count_nonzero(is_monitored & is_armed) / armed_count)

    def _is_message_update_due(self, is_affected: np.ndarray, now_s: float) -> bool:
        has_grown = (is_affected & ~self._is_in_message).any()
        interval_s = GROWTH_UPDATE_INTERVAL_S if has_grown else DEFAULT_UPDATE_INTERVAL_S
        return now_s - self._message_updated_at_s >= interval_s

    def _list_unmonitored_ranges(self, is_affected: np.ndarray) -> list[tuple[int, int, float]]:
        """List at most `MAX_REPORTED_RANGES` ranges. The last one covers any that are omitted."""
        if not self._message:
            return []
        channel_ranges = []
        for first_channel, stop_channel in list_channel_ranges(is_affected, MAX_REPORTED_RANGES):
            channels = slice(first_channel, stop_channel)
            last_scored_at_s = float(self._scored_at_s[channels][is_affected[channels]].max())
            since_s = max(self._started_at_s, last_scored_at_s)
            channel_ranges.append((first_channel, stop_channel, since_s))
        return channel_ranges

    def _format_message(
        self, is_affected: np.ndarray, is_receiving: bool, general_cause: str
    ) -> str:
        """Format one clause for each status. `general_cause` applies to the `VALID` channels."""
        channel_map = self._channel_map
        # The statuses are stale while no samples arrive, so they are all replaced with `VALID` (0).
        channel_statuses = self._channel_statuses * is_receiving

        clauses = []
        for status in np.unique(channel_statuses[is_affected]):
            channel_mask = is_affected & (channel_statuses == status)
            location = format_location(channel_mask, channel_map)
            if channel_mask.all():
                has_received_samples = self._last_sample_at_s > -math.inf
                location = (
                    f"the whole site, {location}" if has_received_samples else "the whole site"
                )
            clauses.append(f"{location}: {STATUS_MESSAGES.get(status, general_cause)}")
        return f"not watching {'. Also not watching '.join(clauses)}"


def _find_general_cause(open_faults: Mapping[str, str], is_receiving: bool, is_live: bool) -> str:
    """Return the probable reason why channels without an invalid status are not scored."""
    if not is_live:
        return open_faults.get("intake_restarted", "detection has stalled")

    candidate_kinds = SAMPLE_SHORTFALL_FAULT_KINDS if is_receiving else NO_SAMPLES_FAULT_KINDS
    for kind in candidate_kinds:
        if kind in open_faults:
            return f"see the fault {kind}" if kind == "overload" else open_faults[kind]

    if is_receiving:
        return "too few samples are being scored"
    return "the packets contain no new samples, which suggests a frozen sender"
