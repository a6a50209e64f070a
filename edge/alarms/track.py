"""Records the movement of an open alarm, to add its track, speed and direction to its records.

A track stores channels, so a change to the site's distance marks is not mistaken for movement.
"""

from dataclasses import dataclass, field

import numpy as np

from edge.core.records import Alarm, Record, VehicleAlarm
from edge.site.channel_map import ChannelMap

# A track holds at most this many points, which bounds the size of an alarm record.
MAX_POINTS = 24
# The speed is fitted to this many of the latest points.
SPEED_POINTS = 5
# The alarm position of a stationary source varies by one or two cells, so no speed is reported for
# a smaller displacement than this.
MIN_DISPLACEMENT_M = 15.0


@dataclass
class Track:
    """The position history of one alarm."""

    _points: list[tuple[float, int]] = field(default_factory=list)
    """The stream time and channel of the retained points, oldest first."""

    def add(self, alarm: Alarm, channel_map: ChannelMap) -> Record:
        """Add the report `alarm`, and return the fields `track`, `speed_m_s` and `direction`."""
        path = alarm.path if isinstance(alarm, VehicleAlarm) else [(alarm.end_s, alarm.channel)]
        for time_s, channel in path:
            if not self._points or time_s > self._points[-1][0]:
                self._points.append((time_s, channel))
            if len(self._points) > MAX_POINTS:
                # Delete every second point of the older half, and retain the first point.
                del self._points[1 : MAX_POINTS // 2 : 2]

        direction = None
        if isinstance(alarm, VehicleAlarm):
            speed_m_s = _convert_to_route_speed_m_s(alarm, channel_map)
            direction = "across" if alarm.is_crossing else None
        else:
            speed_m_s = self._estimate_speed_m_s(channel_map)
        if speed_m_s:
            direction = "increasing" if speed_m_s > 0 else "decreasing"
        return {
            "track": [[round(time_s, 1), channel] for time_s, channel in self._points],
            "speed_m_s": None if speed_m_s is None else round(speed_m_s, 1),
            "direction": direction,
        }

    def _estimate_speed_m_s(self, channel_map: ChannelMap) -> float | None:
        """Fit a speed to the latest points. It is positive towards increasing positions.

        The result is None if the alarm is stationary or its position is unknown.
        """
        times_s, channels = np.array(self._points[-SPEED_POINTS:]).T
        positions_m = channel_map.positions_m[channels.astype(int)]
        # An unknown position is NaN, for which this negated comparison is true.
        if not abs(positions_m[-1] - positions_m[0]) >= MIN_DISPLACEMENT_M:
            return None
        return float(np.polyfit(times_s - times_s[0], positions_m, 1)[0])


def _convert_to_route_speed_m_s(alarm: VehicleAlarm, channel_map: ChannelMap) -> float | None:
    """Scale the speed along the fibre by the route's distance per metre of fibre on the path."""
    if alarm.speed_m_s is None or channel_map.spacing_m is None:
        return None
    channels = [channel for _, channel in alarm.path]
    steps_m = np.diff(channel_map.positions_m[min(channels) : max(channels) + 1])
    ratio = np.median(steps_m) / channel_map.spacing_m if len(steps_m) else 1
    return float(alarm.speed_m_s * ratio)
