"""Converts a site's alarm reports to records, and decides which of them notify a person.

The daemon and `scan --site` both use it, so a replay reports what the daemon would have.
"""

from dataclasses import dataclass, field

from edge.alarms.track import Track
from edge.core.records import (
    Alarm,
    Record,
    Severity,
    SiteAlarm,
    VehicleAlarm,
    extract_alarm_fields,
    is_more_severe,
)
from edge.model.manifest import Manifest
from edge.site.channel_map import ChannelMap

# An alarm notifies again when it is this far from the position of its previous notification.
MOVEMENT_M = 100.0


@dataclass
class OpenAlarm:
    """The state that is retained between the records of one alarm."""

    label: str
    notified_channel: int
    severity: Severity = "info"
    """The highest severity so far."""
    zones: list[str | None] = field(default_factory=list)
    """The zones that the alarm has entered, in order. None represents any channel in no zone."""
    track: Track = field(default_factory=Track)


class AlarmRecordBuilder:
    """Builds the records of one stream.

    Attributes:
        open_alarms: The alarms that have not ended, by the id that their tracker assigned.
    """

    def __init__(self) -> None:
        self.open_alarms: dict[int, OpenAlarm] = {}

    def build_record(self, alarm: Alarm, manifest: Manifest, channel_map: ChannelMap) -> Record:
        """Update `open_alarms`, and return the record of `alarm`, without its times and model."""
        assert isinstance(alarm, SiteAlarm)
        location = channel_map.get_location_fields(alarm.channel)
        open_alarm = self.open_alarms.setdefault(alarm.id, OpenAlarm(alarm.label, alarm.channel))
        should_notify = False
        if alarm.state == "end":
            del self.open_alarms[alarm.id]
        else:
            is_new_zone = location["zone"] not in open_alarm.zones
            is_significant = (
                is_new_zone
                or _is_escalation(alarm, open_alarm, manifest)
                or _has_moved(alarm, open_alarm, channel_map)
            )
            should_notify = is_significant and alarm.severity != "info"
            if is_new_zone:
                open_alarm.zones.append(location["zone"])

        open_alarm.label = alarm.label
        if should_notify:
            open_alarm.notified_channel = alarm.channel
        if is_more_severe(alarm.severity, open_alarm.severity):
            open_alarm.severity = alarm.severity
        record = extract_alarm_fields(alarm) | location | open_alarm.track.add(alarm, channel_map)
        if isinstance(alarm, VehicleAlarm):
            record["vehicle_count"] = alarm.vehicle_count
        return record | {
            "zones": [zone for zone in open_alarm.zones if zone is not None],
            "severity": open_alarm.severity,
            "permit": alarm.permit,
            "notify": should_notify,
        }


def _is_escalation(alarm: SiteAlarm, open_alarm: OpenAlarm, manifest: Manifest) -> bool:
    if is_more_severe(alarm.severity, open_alarm.severity):
        return True
    # A manifest lists its labels in order of decreasing priority.
    labels = manifest.labels
    is_new_label = alarm.label != open_alarm.label
    return is_new_label and labels.index(alarm.label) < labels.index(open_alarm.label)


def _has_moved(alarm: SiteAlarm, open_alarm: OpenAlarm, channel_map: ChannelMap) -> bool:
    """Return whether `alarm` is `MOVEMENT_M` from its last notification. Vehicles always move."""
    positions_m = channel_map.positions_m
    distance_m = abs(positions_m[alarm.channel] - positions_m[open_alarm.notified_channel])
    return bool(distance_m >= MOVEMENT_M) and not isinstance(alarm, VehicleAlarm)
