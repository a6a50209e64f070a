"""Decides whether activity raises an alarm, and with which severity, from the site's settings.

The order is: the zone's arming and labels, the rules, and then the permits.
"""

from typing import NamedTuple

import numpy as np

from edge.alarms.arming import ArmingState
from edge.alarms.permits import Permit
from edge.core.records import SEVERITIES, VEHICLE_LABELS, Severity, get_default_severity
from edge.site.channel_map import ChannelMap
from edge.site.settings import Site, Zone


class Decision(NamedTuple):
    """How one activity is reported."""

    zone: str | None
    severity: Severity
    permit: str | None = None
    """The id of the permit that covers it."""


def has_vehicle_labels(site: Site) -> bool:
    """Return whether a zone or a rule of `site` names a vehicle label."""
    label_lists = [zone.labels for zone in site.zones] + [rule.labels for rule in site.rules]
    return any(label in VEHICLE_LABELS for labels in label_lists for label in labels or ())


def find_severity(
    site: Site, zone: Zone | None, label: str, active_schedules: frozenset[str] | None
) -> Severity | None:
    """Return the severity that the first matching rule gives, or None if nothing is raised.

    If `active_schedules` is None, the time is unknown, and the result is the highest severity that
    could apply at any time.
    """
    zone_name = zone.name if zone else None
    rules = [
        rule
        for rule in site.rules
        if (not rule.zones or zone_name in rule.zones)
        and (not rule.labels or label in rule.labels)
        and (not rule.schedule or active_schedules is None or rule.schedule in active_schedules)
    ]
    is_named = (zone and label in (zone.labels or ())) or any(rule.labels for rule in rules)
    if label in VEHICLE_LABELS and not is_named:
        return None

    possible_severities = []
    for rule in rules:
        possible_severities.append(rule.severity)
        if not rule.schedule or active_schedules is not None:
            break
    else:
        possible_severities.append(get_default_severity(label))
    return next((item for item in reversed(SEVERITIES) if item in possible_severities), None)


class AlarmPolicy:
    """Applies the site of `channel_map` and its current arming state, which is initially all armed.

    Attributes:
        channel_map: The latest channel map.
    """

    def __init__(self, channel_map: ChannelMap) -> None:
        self._arming = ArmingState()
        self.set_channel_map(channel_map)

    def set_channel_map(self, channel_map: ChannelMap) -> None:
        """Use `channel_map` and its site from now on."""
        self.channel_map = channel_map
        self._severities: dict[tuple[str | None, str], Severity | None] = {}
        self._permit_masks: dict[Permit, np.ndarray] = {}

    def set_arming(self, arming: ArmingState) -> None:
        """Use `arming` from now on."""
        if arming.active_schedules != self._arming.active_schedules:
            self._severities.clear()
        if arming.permits != self._arming.permits:
            self._permit_masks.clear()
        self._arming = arming

    def classify_activity(self, channel: int, label: str) -> Decision | None:
        """Return how to report activity with `label` on `channel`, or None to discard it.

        The thresholds apply a zone's `labels` to a model's own labels.
        """
        zone = self.channel_map.get_zone(channel)
        zone_name = zone.name if zone else None
        if zone_name in self._arming.disarmed_zones:
            return None
        if (zone_name, label) not in self._severities:
            self._severities[zone_name, label] = find_severity(
                self.channel_map.site, zone, label, self._arming.active_schedules
            )
        severity = self._severities[zone_name, label]
        if severity is None:
            return None

        for permit in self._arming.permits:
            if permit not in self._permit_masks:
                self._permit_masks[permit] = permit.select_channels(self.channel_map)
            if self._permit_masks[permit][channel] and label in (permit.labels or (label,)):
                return Decision(zone_name, "info", permit.id)
        return Decision(zone_name, severity)
