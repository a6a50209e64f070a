"""Limits the number of `vehicle` alarms in each zone, so that a road cannot flood the journal.

Each zone has a token bucket. Once it is empty, the zone's vehicles are only counted, in one alarm
that stays open for as long as the traffic continues.
"""

from collections.abc import Iterator
from dataclasses import replace

from edge.core.records import VehicleAlarm, is_more_severe

BURST_VEHICLE_COUNT = 60
REFILL_INTERVAL_S = 300.0
UPDATE_INTERVAL_S = 600.0
# The traffic has ended after this time without a vehicle.
TIMEOUT_S = 300.0

TrafficKey = tuple[str | None, str | None]
"""A zone's name and a permit's id."""


class TrafficLimiter:
    """The buckets and the open traffic alarms, whose ids come from `alarm_ids`."""

    def __init__(self, alarm_ids: Iterator[int]) -> None:
        self._alarm_ids = alarm_ids
        # The stream time at which each bucket would be full again.
        self._full_at_s: dict[TrafficKey, float] = {}
        self._alarms: dict[TrafficKey, VehicleAlarm] = {}
        self._reported_at_s: dict[TrafficKey, float] = {}

    def take_token(self, key: TrafficKey, now_s: float) -> bool:
        """Return whether a vehicle at `now_s` may be reported on its own, and if so count it."""
        full_at_s = max(now_s, self._full_at_s.get(key, now_s)) + REFILL_INTERVAL_S
        if key in self._alarms or full_at_s - now_s > BURST_VEHICLE_COUNT * REFILL_INTERVAL_S:
            return False
        self._full_at_s[key] = full_at_s
        return True

    def count_vehicle(self, key: TrafficKey, vehicle: VehicleAlarm) -> list[VehicleAlarm]:
        """Add the report `vehicle` to the traffic alarm, and return any report that is due."""
        previous = self._alarms.get(key)
        if previous is None:
            alarm = replace(
                vehicle, id=next(self._alarm_ids), state="start", speed_m_s=None, path=()
            )
            is_due = True
        else:
            is_escalation = is_more_severe(vehicle.severity, previous.severity)
            alarm = replace(
                previous,
                state="update",
                end_s=max(previous.end_s, vehicle.end_s),
                severity=vehicle.severity if is_escalation else previous.severity,
                vehicle_count=previous.vehicle_count + 1,
            )
            is_due = is_escalation or alarm.end_s - self._reported_at_s[key] >= UPDATE_INTERVAL_S

        self._alarms[key] = alarm
        if not is_due:
            return []
        self._reported_at_s[key] = alarm.end_s
        return [alarm]

    def expire_alarms(self, now_s: float) -> list[VehicleAlarm]:
        """End the traffic alarms that have had no vehicle for `TIMEOUT_S`."""
        keys = [key for key, alarm in self._alarms.items() if now_s - alarm.end_s > TIMEOUT_S]
        return [replace(self._alarms.pop(key), state="end") for key in keys]
