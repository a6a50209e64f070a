"""Accumulates each zone's armed time, and the part of that time for which it was monitored.

The journal stores these totals for `edge-daemon alarms --watched` and for commissioning reports.
"""

from collections import defaultdict

import numpy as np

from edge.alarms.arming import ArmingState
from edge.alarms.permits import select_disarmed_channels
from edge.site.channel_map import ChannelMap
from edge.storage.journal_file import MonitoredTime

# The name under which the channels outside every zone are reported.
NO_ZONE_NAME = ""
# Scores arrive in batches of 1 to 2 s, so an interval's monitored time can exceed its armed time.
# At most this much of the excess is carried over to the next interval.
MAX_CARRY_OVER_S = 3.0

# The rows of the totals: the armed time, the time for which all of a zone's channels were
# monitored, and the mean monitored time of its channels.
_ARMED_ROW = 0
_FULLY_MONITORED_ROW = 1
_MEAN_MONITORED_ROW = 2
_ROW_COUNT = 3


class MonitoredTimeAccumulator:
    """Per-zone time totals, starting at the monotonic time `now_s`.

    The channels outside every zone form one extra zone. It is last, so their zone index of -1
    selects it. Call `set_channel_map` before accumulating any time.

    Attributes:
        allowance_s: The interval between a directory feed's bursts, which is also carried over.
    """

    def __init__(self, now_s: float) -> None:
        self._counted_until_s = now_s
        self.allowance_s = 0.0
        self._zone_names: list[str] = []
        # These totals have shape (row, zone), and are valid only for the current channel map.
        self._totals_s = np.zeros((_ROW_COUNT, 0))
        # These totals are keyed by zone name, so they remain valid when the channel map changes.
        self._totals_s_by_name = _create_named_totals()

    def set_channel_map(self, channel_map: ChannelMap) -> None:
        """Use the zones of `channel_map` from now on, and retain the totals so far."""
        self._flush_totals()
        self._zone_names = [*(zone.name for zone in channel_map.site.zones), NO_ZONE_NAME]
        self._channel_map = channel_map
        self._zone_indices = channel_map.zone_indices
        self._totals_s = np.zeros((_ROW_COUNT, len(self._zone_names)))

        # Sort the channels by zone, so that `reduceat` can aggregate each non-empty zone.
        self._channel_order = np.argsort(self._zone_indices, kind="stable")
        self._non_empty_zones, self._zone_offsets = np.unique(
            self._zone_indices[self._channel_order], return_index=True
        )
        self._zone_sizes = np.diff(self._zone_offsets, append=len(self._channel_order))
        self._set_arming(ArmingState())

    def accumulate_armed_time(self, now_s: float, arming: ArmingState) -> np.ndarray:
        """Add the time up to `now_s` to the zones that were armed, then apply `arming`.

        Returns:
            Whether each channel is now armed, with shape (channel,).
        """
        self._totals_s[_ARMED_ROW] += (now_s - self._counted_until_s) * self._is_zone_counted
        self._counted_until_s = now_s

        if (arming.disarmed_zones.keys(), arming.permits) != self._arming_key:
            self._set_arming(arming)
        return self._is_channel_armed

    def accumulate_monitored_time(self, valid_scored_s: np.ndarray, is_used: np.ndarray) -> None:
        """Add newly scored time to the monitored totals of the armed zones.

        Args:
            valid_scored_s: The valid, scored time of each channel of the stream, with shape
                (channel,). The stream may have fewer channels than the channel map.
            is_used: Whether each channel of the channel map is in use. An unused channel is given
                the maximum of `valid_scored_s`, so that it does not lower its zone's minimum.
        """
        absent_channel_count = len(is_used) - len(valid_scored_s)
        max_time_s = valid_scored_s.max()
        channel_times_s = np.where(
            is_used, np.pad(valid_scored_s, (0, absent_channel_count)), max_time_s
        )
        sorted_times_s = channel_times_s[self._channel_order]
        # A channel under a permit lowers its zone's mean, but not its minimum.
        is_armed = self._is_channel_armed[self._channel_order]

        zones = self._non_empty_zones
        is_counted = self._is_zone_counted[zones]
        minima_s = np.minimum.reduceat(
            np.where(is_armed, sorted_times_s, max_time_s), self._zone_offsets
        )
        self._totals_s[_FULLY_MONITORED_ROW, zones] += minima_s * is_counted
        sums_s = np.add.reduceat(sorted_times_s * is_armed, self._zone_offsets)
        self._totals_s[_MEAN_MONITORED_ROW, zones] += sums_s / self._zone_sizes * is_counted

    def drain_totals(self, since_s: float, until_s: float) -> list[MonitoredTime]:
        """Return and reset the totals of each zone that has any armed time.

        The Unix times `since_s` and `until_s` are copied into the results.
        """
        self._flush_totals()
        totals_s = self._totals_s_by_name
        self._totals_s_by_name = _create_named_totals()

        monitored_times = []
        for zone, armed_s in totals_s[_ARMED_ROW].items():
            if not armed_s:
                continue
            for row in (_FULLY_MONITORED_ROW, _MEAN_MONITORED_ROW):
                excess_s = max(0, totals_s[row][zone] - armed_s)
                max_excess_s = MAX_CARRY_OVER_S + self.allowance_s
                self._totals_s_by_name[row][zone] = min(excess_s, max_excess_s)
            monitored_time = MonitoredTime(
                zone=zone,
                since_s=since_s,
                until_s=until_s,
                armed_s=armed_s,
                watched_s=min(armed_s, totals_s[_FULLY_MONITORED_ROW][zone]),
                mean_watched_s=min(armed_s, totals_s[_MEAN_MONITORED_ROW][zone]),
            )
            monitored_times.append(monitored_time)
        return monitored_times

    def _set_arming(self, arming: ArmingState) -> None:
        self._arming_key = (arming.disarmed_zones.keys(), arming.permits)
        is_zone_armed = np.array([name not in arming.disarmed_zones for name in self._zone_names])
        is_permitted = select_disarmed_channels(arming.permits, self._channel_map)
        self._is_channel_armed = is_zone_armed[self._zone_indices] & ~is_permitted

        # A zone that has no channel in the feed is armed, but unmonitored. The extra zone
        # accumulates time only if some channel lies outside every zone.
        self._is_zone_counted = is_zone_armed
        self._is_zone_counted[-1] = False
        self._is_zone_counted[self._non_empty_zones] = np.logical_or.reduceat(
            self._is_channel_armed[self._channel_order], self._zone_offsets
        )

    def _flush_totals(self) -> None:
        """Add `_totals_s` to `_totals_s_by_name`, and reset it."""
        for named_row, row in zip(self._totals_s_by_name, self._totals_s.tolist(), strict=True):
            for zone, duration_s in zip(self._zone_names, row, strict=True):
                named_row[zone] += duration_s
        self._totals_s[:] = 0


def _create_named_totals() -> list[defaultdict[str, float]]:
    return [defaultdict(float) for _ in range(_ROW_COUNT)]
