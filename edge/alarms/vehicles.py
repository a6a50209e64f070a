"""Converts the paths of moving sources to `vehicle` and `vehicle_stop` alarms.

    motion frames -> vehicle_tracks (paths) -> policy -> traffic (rate limit) -> alarms

Paths are followed along the whole line. The policy decides where they are reported.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from edge.alarms.policy import AlarmPolicy, Decision
from edge.alarms.traffic import TrafficLimiter
from edge.alarms.vehicle_path import VehiclePath
from edge.alarms.vehicle_tracks import PathLinker
from edge.core.records import VEHICLE, VEHICLE_STOP, Hit, MotionFrame, VehicleAlarm
from edge.model.manifest import as_score

UPDATE_INTERVAL_S = 30.0
# Frames that stop for this long end the alarms of the moving vehicles.
FRAME_TIMEOUT_S = 20.0
# A vehicle that starts from rest within this distance of a stop is the stopped one, moving on.
DEPARTURE_RADIUS_M = 80.0
# A stop's alarm ends this long after it was raised, unless the vehicle moves on earlier.
STOP_ALARM_S = 120.0
# A path that ends within this distance of a boundary between regions has left the monitored fibre.
BOUNDARY_RADIUS_M = 40.0
# A slow engine can resemble footsteps. Faster vehicles do not, and walkers are slower.
FOOTSTEP_LIKE_SPEEDS_M_S = (1.8, 6.0)
FOOTSTEP_LIKE_RADIUS_M = 15.0


@dataclass
class _Journey:
    """The reporting state of one path."""

    decision: Decision | None = None
    alarm: VehicleAlarm | None = None
    """The latest report, while the path has an open alarm."""
    has_cleared_stop: bool = False


@dataclass(eq=False)
class _Stop:
    """A vehicle whose path has ended beside the line."""

    path: VehiclePath
    alarm: VehicleAlarm | None = None


class VehicleAlarms:
    """Reports the vehicles of one stream according to `policy`, with ids from `alarm_ids`.

    Attributes:
        boundary_channels: The first channel of each region of the fibre, after the first region.
    """

    def __init__(self, policy: AlarmPolicy, alarm_ids: Iterator[int]) -> None:
        self._policy = policy
        self._alarm_ids = alarm_ids
        self._spacing_m = policy.channel_map.spacing_m or 1.0
        self._linker = PathLinker(self._spacing_m)
        self._traffic = TrafficLimiter(alarm_ids)
        self._journeys: dict[VehiclePath, _Journey] = {}
        self._stops: list[_Stop] = []
        self._last_frame_s = math.inf
        self.boundary_channels: Sequence[int] = ()

    def add_frame(self, frame: MotionFrame) -> list[VehicleAlarm]:
        """Process the next `frame`, and return the resulting reports."""
        alarms = self._abandon_paths() if frame.is_interrupted else []
        self._last_frame_s = frame.end_s
        for path in self._linker.link_frame(frame):
            if path.is_crossing:
                alarms += self._report_path(path)
            alarms += self._end_journey(path)
            if path.is_vehicle and path.ends_at_rest and not self._is_at_boundary(path):
                self._stops.append(_Stop(path))

        for path in self._linker.paths:
            if path.is_vehicle and path.points[-1].time_s == frame.end_s:
                alarms += self._report_path(path)
                alarms += self._clear_departed_stop(path, frame.end_s)
            for stop in [stop for stop in self._stops if path.continues_path(stop.path)]:
                alarms += self._remove_stop(stop, frame.end_s)
        return alarms + self._report_stops(frame.end_s) + self._traffic.expire_alarms(frame.end_s)

    def expire_alarms(self, now_s: float) -> list[VehicleAlarm]:
        """End the open alarms if there has been no frame for `FRAME_TIMEOUT_S` before `now_s`.

        A stop that is not due yet remains pending, and is raised if frames resume.
        """
        if not now_s - self._last_frame_s > FRAME_TIMEOUT_S:
            return []
        alarms = self._abandon_paths() + self._traffic.expire_alarms(now_s)
        for stop in [stop for stop in self._stops if stop.alarm]:
            alarms += self._remove_stop(stop, self._last_frame_s)
        return alarms

    def is_caused_by_vehicle(self, hit: Hit) -> bool:
        """Return whether `hit` is `walking` at a slow vehicle that already has its own alarm."""
        min_speed_m_s, max_speed_m_s = FOOTSTEP_LIKE_SPEEDS_M_S
        return hit.label == "walking" and any(
            journey.alarm
            and min_speed_m_s <= abs(path.speed_m_s) <= max_speed_m_s
            and abs(hit.channel - self._locate_path(path)) * self._spacing_m
            <= FOOTSTEP_LIKE_RADIUS_M
            for path, journey in self._journeys.items()
        )

    def _abandon_paths(self) -> list[VehicleAlarm]:
        """End every path, without taking it for a stop."""
        paths = self._linker.expire_paths(math.inf)
        return [alarm for path in paths for alarm in self._end_journey(path)]

    def _report_path(self, path: VehiclePath) -> list[VehicleAlarm]:
        """Start, update or end the alarm of `path`, according to its latest position."""
        journey = self._journeys.setdefault(path, _Journey())
        decision = self._policy.classify_activity(self._locate_path(path), VEHICLE)
        now_s = path.points[-1].time_s
        if decision == journey.decision:
            is_due = journey.alarm and now_s - journey.alarm.end_s >= UPDATE_INTERVAL_S
            return self._update_journey(path, decision) if is_due and decision else []

        journey.decision = decision
        if decision is None:
            return self._end_alarm(path)
        alarms = []
        if journey.alarm and journey.alarm.permit != decision.permit:
            alarms += self._end_alarm(path)
        traffic_key = (decision.zone, decision.permit)
        if self._traffic.take_token(traffic_key, now_s):
            return alarms + self._update_journey(path, decision)
        alarms += self._end_alarm(path)
        return alarms + self._traffic.count_vehicle(traffic_key, self._build_alarm(path, decision))

    def _update_journey(self, path: VehiclePath, decision: Decision) -> list[VehicleAlarm]:
        journey = self._journeys[path]
        alarm = self._build_alarm(path, decision)
        if previous := journey.alarm:
            journey.alarm = replace(alarm, id=previous.id, state="update", start_s=previous.start_s)
        else:
            journey.alarm = replace(alarm, id=next(self._alarm_ids))
        return [journey.alarm]

    def _end_alarm(self, path: VehiclePath) -> list[VehicleAlarm]:
        journey = self._journeys.get(path)
        if journey is None or journey.alarm is None:
            return []
        previous = journey.alarm
        journey.alarm = None
        alarm = self._build_alarm(path, Decision(None, previous.severity, previous.permit))
        return [replace(alarm, id=previous.id, state="end", start_s=previous.start_s)]

    def _end_journey(self, path: VehiclePath) -> list[VehicleAlarm]:
        alarms = self._end_alarm(path)
        self._journeys.pop(path, None)
        return alarms

    def _clear_departed_stop(self, path: VehiclePath, now_s: float) -> list[VehicleAlarm]:
        """Remove the latest stop from which the vehicle of `path` has moved on, if there is one."""
        journey = self._journeys[path]
        origin = path.first_points[0]
        for stop in reversed([] if journey.has_cleared_stop else self._stops):
            end = stop.path.points[-1]
            offset_channels = origin.footprint.centre_channel - end.footprint.centre_channel
            is_near = abs(offset_channels) * self._spacing_m <= DEPARTURE_RADIUS_M
            if is_near and origin.time_s >= end.time_s and path.starts_at_rest:
                journey.has_cleared_stop = True
                return self._remove_stop(stop, now_s)
        return []

    def _report_stops(self, now_s: float) -> list[VehicleAlarm]:
        alarms = []
        for stop in self._stops.copy():
            if stop.alarm:
                if now_s - stop.alarm.end_s >= STOP_ALARM_S:
                    alarms += self._remove_stop(stop, now_s)
                continue
            stopped_at_s = stop.path.points[-1].time_s
            if now_s - stopped_at_s < self._policy.channel_map.site.vehicles.stop_s:
                continue
            decision = self._policy.classify_activity(self._locate_path(stop.path), VEHICLE_STOP)
            if decision is None:
                self._stops.remove(stop)
                continue
            stop.alarm = replace(
                self._build_alarm(stop.path, decision),
                id=next(self._alarm_ids),
                label=VEHICLE_STOP,
                start_s=round(stopped_at_s, 6),
                end_s=round(now_s, 6),
            )
            alarms.append(stop.alarm)
        return alarms

    def _remove_stop(self, stop: _Stop, now_s: float) -> list[VehicleAlarm]:
        self._stops.remove(stop)
        return [replace(stop.alarm, state="end", end_s=round(now_s, 6))] if stop.alarm else []

    def _is_at_boundary(self, path: VehiclePath) -> bool:
        offsets = (abs(channel - self._locate_path(path)) for channel in self.boundary_channels)
        return min(offsets, default=math.inf) * self._spacing_m <= BOUNDARY_RADIUS_M

    def _locate_path(self, path: VehiclePath, point_index: int = -1) -> int:
        """Return the channel of one point of `path`. The last cell can extend beyond the line."""
        channel = round(path.points[point_index].footprint.centre_channel)
        return min(channel, len(self._policy.channel_map.positions_m) - 1)

    def _build_alarm(self, path: VehiclePath, decision: Decision) -> VehicleAlarm:
        """Build a `start` report on `path`, without an id."""
        channel = self._locate_path(path)
        points = [
            (point.time_s, self._locate_path(path, index))
            for index, point in enumerate(path.points)
        ]
        return VehicleAlarm(
            id=0,
            state="start",
            label=VEHICLE,
            score=round(as_score(path.max_logit), 4),
            channel=channel,
            position_m=round(channel * self._spacing_m, 3),
            start_s=round(path.points[0].time_s, 6),
            end_s=round(path.points[-1].time_s, 6),
            severity=decision.severity,
            permit=decision.permit,
            speed_m_s=path.speed_m_s if path.is_vehicle else None,
            path=tuple(points),
            is_crossing=not path.is_vehicle,
        )
