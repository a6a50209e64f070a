"""The recent path of one moving source, and what its shape shows: travel, a stop or a crossing.

Distances are along the fibre from channel 0, and speeds are positive towards higher channels.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from edge.core.records import Footprint

# A path retains this many points, of which there is about one a second.
MAX_POINTS = 30
PREDICTION_POINTS = 5
# A source is a vehicle once it has travelled this far, at a steady speed above a trencher's.
MIN_TRAVEL_M = 35.0
MIN_TRAVEL_POINTS = 4
MIN_SPEED_M_S = 1.4
MAX_RESIDUAL_FRACTION = 0.12
MAX_STEP_FRACTION = 0.55
# The decaying signal of a train that has left the line can drift towards any other source.
MAX_DECAY_DB = 7.0
MIN_TRAVEL_LOGIT = -0.5
# A vehicle is stopping if its speed over the final points is low, or is this fraction of its
# earlier speed. Its rolling noise often fades into the noise floor before it is at rest.
FINAL_POINTS = 4
CRUISE_POINTS = 14
MAX_REST_SPEED_M_S = 12.0
MAX_REST_SPEED_FRACTION = 0.75
MAX_STRAY_PAUSE_S = 2.5
# A shorter path is too uncertain for a stop, and a longer footprint is that of a train.
MIN_STOP_TRAVEL_M = 50.0
MAX_STOP_LENGTH_M = 120.0
# A path continues an earlier one if it starts where that would have been, to within this distance
# plus this fraction of the extrapolated travel. The two can overlap briefly.
CONTINUATION_TOLERANCE_M = 30.0
CONTINUATION_TOLERANCE_FRACTION = 0.3
CONTINUATION_DELAYS_S = (-3.0, 20.0)
# A weak vehicle's later fragments may be too short to be vehicles, but they move on this far.
MIN_CONTINUATION_POINTS = 3
MIN_CONTINUATION_M = 35.0
# A vehicle that crosses the line is brief, stays at one position, and has a clear cue.
MAX_CROSSING_POINTS = 20
MIN_CROSSING_LEVEL_DB = 5.0
MIN_CROSSING_LOGIT_SUM = 2.0


class PathPoint(NamedTuple):
    """One observation of a source."""

    time_s: float
    travel_m: float
    """The signed distance from the path's first point."""
    footprint: Footprint


def fit_speed_m_s(points: Sequence[PathPoint]) -> float:
    """Return the least-squares speed of `points`, or 0 if there is only one."""
    mean_s = sum(point.time_s for point in points) / len(points)
    variance = covariance = 0.0
    for time_s, travel_m, _ in points:
        variance += (time_s - mean_s) ** 2
        covariance += (time_s - mean_s) * travel_m
    return covariance / variance if variance else 0.0


class VehiclePath:
    """The path of a source that was first observed as `footprint`, at the stream time `time_s`.

    Attributes:
        points: The latest points, oldest first.
        first_points: The earliest points, which show whether the source started from rest.
        is_vehicle: Whether the source has travelled as a vehicle does.
        local_speed_m_s: The speed over the last few seconds.
        speed_m_s: The median of that over the last half minute, once the source is a vehicle.
        max_length_m: The length of the longest footprint so far.
        max_logit: The highest logit of the `vehicle` cue so far.
    """

    def __init__(self, time_s: float, footprint: Footprint, spacing_m: float) -> None:
        self._spacing_m = spacing_m
        self.first_points = [PathPoint(time_s, 0.0, footprint)]
        self.points = deque(self.first_points, MAX_POINTS)
        self.is_vehicle = False
        self.local_speed_m_s = 0.0
        self.speed_m_s = 0.0
        self._local_speeds_m_s = deque[float](maxlen=MAX_POINTS)
        self.max_logit = footprint.logit
        self.max_length_m = 0.0

    def add_footprint(self, time_s: float, footprint: Footprint) -> None:
        """Extend the path with the `footprint` that was observed at `time_s`."""
        last_point = self.points[-1]
        step_channels = _measure_step_channels(last_point.footprint, footprint)
        step_m = step_channels * self._spacing_m
        point = PathPoint(time_s, last_point.travel_m + step_m, footprint)
        self.points.append(point)
        if len(self.first_points) < CRUISE_POINTS:
            self.first_points.append(point)
        self.local_speed_m_s = fit_speed_m_s(list(self.points)[-PREDICTION_POINTS:])
        self.max_logit = max(self.max_logit, footprint.logit)
        length_m = (footprint.stop_channel - footprint.start_channel) * self._spacing_m
        self.max_length_m = max(self.max_length_m, length_m)
        self.is_vehicle = self.is_vehicle or self._has_travelled()
        if self.is_vehicle:
            self._local_speeds_m_s.append(self.local_speed_m_s)
            self.speed_m_s = statistics.median(self._local_speeds_m_s)

    @property
    def is_leaving(self) -> bool:
        """Whether the source is a vehicle whose front has reached an end of the monitored fibre."""
        footprint = self.points[-1].footprint
        is_clipped = footprint.is_stop_clipped if self.speed_m_s > 0 else footprint.is_start_clipped
        return self.is_vehicle and is_clipped

    @property
    def is_stationary(self) -> bool:
        """Whether the source has stayed at one position for the last several seconds."""
        if abs(self.local_speed_m_s) > MIN_SPEED_M_S:
            return False
        return abs(fit_speed_m_s(list(self.points)[-2 * PREDICTION_POINTS :])) < MIN_SPEED_M_S / 2

    @property
    def ends_at_rest(self) -> bool:
        """Whether the path ends within the line, as that of a vehicle that stops does."""
        lengths = (
            point.footprint.stop_channel - point.footprint.start_channel for point in self.points
        )
        return (
            abs(self.points[-1].travel_m) >= MIN_STOP_TRAVEL_M
            and not self.points[-1].footprint.is_near_end
            and self._spacing_m * statistics.median(lengths) <= MAX_STOP_LENGTH_M
            and _ends_at_rest(_remove_stray_end(list(self.points))[-CRUISE_POINTS:])
        )

    @property
    def starts_at_rest(self) -> bool:
        """Whether the path starts within the line, as that of a vehicle that departs does."""
        return _ends_at_rest(self.first_points[::-1])

    @property
    def is_crossing(self) -> bool:
        """Whether the whole path is that of a vehicle on a road that crosses the line."""
        footprints = [point.footprint for point in self.points]
        return (
            not self.is_vehicle
            and 1 < len(footprints) <= MAX_CROSSING_POINTS
            and abs(self.points[-1].travel_m) < MIN_TRAVEL_M
            and not any(item.is_start_clipped or item.is_stop_clipped for item in footprints)
            and max(footprint.level_db for footprint in footprints) >= MIN_CROSSING_LEVEL_DB
            and sum(max(0, footprint.logit) for footprint in footprints) >= MIN_CROSSING_LOGIT_SUM
        )

    def continues_path(self, earlier_path: "VehiclePath") -> bool:
        """Return whether this is the vehicle of `earlier_path`, which was lost and did not stop."""
        origin = self.first_points[0]
        end = earlier_path.points[-1]
        delay_s = origin.time_s - end.time_s
        direction = math.copysign(1, earlier_path.speed_m_s)
        expected_m = earlier_path.speed_m_s * delay_s
        offset_m = self._spacing_m * (
            origin.footprint.centre_channel - end.footprint.centre_channel
        )
        tolerance_m = CONTINUATION_TOLERANCE_M + CONTINUATION_TOLERANCE_FRACTION * abs(expected_m)
        return (
            CONTINUATION_DELAYS_S[0] <= delay_s <= CONTINUATION_DELAYS_S[1]
            and len(self.points) >= MIN_CONTINUATION_POINTS
            and direction * self.points[-1].travel_m > 0
            and direction * (offset_m + self.points[-1].travel_m) >= MIN_CONTINUATION_M
            and abs(offset_m - expected_m) <= tolerance_m
        )

    def _has_travelled(self) -> bool:
        """Return whether some latest part of the path is long, fast and straight."""
        last_travel_m = self.points[-1].travel_m
        points = []
        for point in reversed(self.points):
            points.append(point)
            if (
                len(points) >= MIN_TRAVEL_POINTS
                and abs(point.travel_m - last_travel_m) >= MIN_TRAVEL_M
            ):
                break
        else:
            return False

        speed_m_s = fit_speed_m_s(points)
        distance_m = abs(speed_m_s) * (points[0].time_s - points[-1].time_s)
        residuals_m = [point.travel_m - speed_m_s * point.time_s for point in points]
        mean_m = sum(residuals_m) / len(points)
        error_m = (sum((value - mean_m) ** 2 for value in residuals_m) / len(points)) ** 0.5
        max_step_m = max(abs(a.travel_m - b.travel_m) for a, b in pairwise(points))
        return (
            abs(speed_m_s) >= MIN_SPEED_M_S
            and points[-1].footprint.level_db - points[0].footprint.level_db < MAX_DECAY_DB
            and max_step_m <= MAX_STEP_FRACTION * distance_m
            and error_m <= MAX_RESIDUAL_FRACTION * distance_m
            and sum(point.footprint.logit for point in points) >= MIN_TRAVEL_LOGIT * len(points)
        )


def _measure_step_channels(previous: Footprint, current: Footprint) -> float:
    """Return the displacement between two footprints.

    The centre of a clipped footprint moves at half of the source's speed, so its free edge is used.
    """
    is_start_clipped = previous.is_start_clipped or current.is_start_clipped
    is_stop_clipped = previous.is_stop_clipped or current.is_stop_clipped
    if is_start_clipped == is_stop_clipped:
        return current.centre_channel - previous.centre_channel
    if is_start_clipped:
        return current.stop_channel - previous.stop_channel
    return current.start_channel - previous.start_channel


def _remove_stray_end(points: list[PathPoint]) -> list[PathPoint]:
    """Remove the last one or two `points` if they follow a pause, since they are likely noise."""
    for count in (2, 1):
        if points[-count].time_s - points[-count - 1].time_s > MAX_STRAY_PAUSE_S:
            return points[:-count]
    return points


def _ends_at_rest(points: list[PathPoint]) -> bool:
    if any(point.footprint.is_near_end for point in points[-2:]):
        return False
    final_speed_m_s = abs(fit_speed_m_s(points[-FINAL_POINTS:]))
    cruise_speed_m_s = abs(fit_speed_m_s(points[: max(FINAL_POINTS, len(points) - FINAL_POINTS)]))
    return final_speed_m_s < max(MAX_REST_SPEED_M_S, MAX_REST_SPEED_FRACTION * cruise_speed_m_s)
