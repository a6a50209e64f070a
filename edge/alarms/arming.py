"""Determines which zones are disarmed by a schedule or a suppression.

The rules are fail-safe: a zone is armed if its state depends on a wall clock that is untrusted.
Each suppression's end time is converted once to uptime, so that a later step of the wall clock can
neither extend nor shorten it.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from edge.alarms.permits import SITE_FILE_SOURCE, Permit
from edge.core.clock import ClockReading
from edge.site.local_time import find_active_schedules, to_unix_s
from edge.site.settings import Site


class OperatorSuppression(NamedTuple):
    """An operator's request to disarm `zone` for `duration_s` from `created_at`.

    The journal stores it as a JSON array, so the order of the fields must not change.
    """

    zone: str
    duration_s: float
    reason: str
    created_at: ClockReading
    operator: str | None = None


class DisarmStatus(NamedTuple):
    """The cause and remaining duration of a zone's disarmed state."""

    cause: str
    """Either "schedule" or "suppressed"."""
    remaining_s: float | None = None
    """The time until the suppression ends, in whole seconds. It is None for a schedule."""
    reason: str = ""
    source: str = SITE_FILE_SOURCE
    """Either `SITE_FILE_SOURCE` or "operator"."""
    operator: str | None = None


class _SuppressionEntry(NamedTuple):
    """A suppression from the site file or from an operator, in a common form."""

    key: object
    """The key under which the suppression's end uptime is cached."""
    zone_name: str
    end_wall_s: float
    status: DisarmStatus


class ArmingState(NamedTuple):
    """All that depends on the time of day or on an operator, at one moment."""

    disarmed_zones: Mapping[str, DisarmStatus] = {}
    permits: tuple[Permit, ...] = ()
    """The permits that are in effect."""
    active_schedules: frozenset[str] | None = None
    """The schedules that include the moment, or None if the time is unknown."""


class ArmingEvaluator:
    """Evaluates schedules and suppressions, and caches each suppression's end as an uptime.

    Attributes:
        is_waiting_for_clock: Whether the latest evaluation ignored a schedule or a suppression
            because the wall clock was untrusted.
    """

    def __init__(self) -> None:
        self._end_uptimes_s: dict[object, float] = {}
        self.is_waiting_for_clock = False

    def evaluate_arming(
        self,
        site: Site,
        suppressions: Iterable[OperatorSuppression],
        permits: Iterable[Permit],
        now: ClockReading,
        is_clock_trusted: bool,
    ) -> ArmingState:
        """Return the current state. `permits` may include future and expired ones.

        The other arguments are those of `find_disarmed_zones`.
        """
        disarmed_zones = self.find_disarmed_zones(site, suppressions, now, is_clock_trusted)
        active_permits = []
        for permit in permits:
            time_s = permit.resolve_time_s(now, is_clock_trusted)
            if time_s is None:
                self.is_waiting_for_clock |= permit.until_s > now.wall_s
            elif permit.includes_time(time_s):
                active_permits.append(permit)

        if is_clock_trusted:
            active_schedules = find_active_schedules(site, now.wall_s)
            return ArmingState(disarmed_zones, tuple(active_permits), active_schedules)
        self.is_waiting_for_clock |= any(rule.schedule for rule in site.rules)
        return ArmingState(disarmed_zones, tuple(active_permits))

    def find_disarmed_zones(
        self,
        site: Site,
        suppressions: Iterable[OperatorSuppression],
        now: ClockReading,
        is_clock_trusted: bool,
    ) -> dict[str, DisarmStatus]:
        """Return the status of each disarmed zone, by zone name.

        If a zone has several causes, the suppression that ends last is reported.

        Args:
            site: The site's zones, schedules and suppressions.
            suppressions: The operators' suppressions, which may include expired ones.
            now: The current clock reading.
            is_clock_trusted: Whether `now.wall_s` can be trusted.
        """
        statuses: dict[str, DisarmStatus] = {}
        has_schedules = any(zone.schedule for zone in site.zones)
        self.is_waiting_for_clock = has_schedules and not is_clock_trusted
        if has_schedules and is_clock_trusted:
            statuses = _evaluate_schedules(site, now.wall_s)

        entries = _list_site_file_entries(site)
        entries += self._register_operator_suppressions(site, suppressions, now)
        for key, zone_name, end_wall_s, status in entries:
            if is_clock_trusted:
                self._end_uptimes_s.setdefault(key, now.uptime_s + end_wall_s - now.wall_s)
            if key not in self._end_uptimes_s and end_wall_s > now.wall_s:
                self.is_waiting_for_clock = True

            remaining_s = self._end_uptimes_s.get(key, 0) - now.uptime_s
            longest_remaining_s = statuses[zone_name].remaining_s if zone_name in statuses else None
            if remaining_s > (longest_remaining_s or 0):
                statuses[zone_name] = status._replace(remaining_s=round(remaining_s))
        return statuses

    def _register_operator_suppressions(
        self, site: Site, suppressions: Iterable[OperatorSuppression], now: ClockReading
    ) -> list[_SuppressionEntry]:
        """Cache the end uptimes that need no wall clock, and return the applicable suppressions."""
        entries = []
        for suppression in suppressions:
            created_at = suppression.created_at
            if created_at.boot_id == now.boot_id:
                self._end_uptimes_s[suppression] = created_at.uptime_s + suppression.duration_s

            # The zone may have been renamed since the suppression was created.
            is_known_zone = any(zone.name == suppression.zone for zone in site.zones)
            has_started = suppression in self._end_uptimes_s or created_at.wall_s <= now.wall_s
            if is_known_zone and has_started:
                status = DisarmStatus(
                    cause="suppressed",
                    reason=suppression.reason,
                    source="operator",
                    operator=suppression.operator,
                )
                end_wall_s = created_at.wall_s + suppression.duration_s
                entries.append(_SuppressionEntry(suppression, suppression.zone, end_wall_s, status))
        return entries


def _evaluate_schedules(site: Site, wall_s: float) -> dict[str, DisarmStatus]:
    """Return the status of each zone that is outside its armed periods at Unix time `wall_s`."""
    active_schedules = find_active_schedules(site, wall_s)
    return {
        zone.name: DisarmStatus("schedule")
        for zone in site.zones
        if zone.schedule and zone.schedule not in active_schedules
    }


def _list_site_file_entries(site: Site) -> list[_SuppressionEntry]:
    entries = []
    for suppression in site.suppressions:
        if suppression.is_permit or suppression.zone is None:
            continue
        end_wall_s = to_unix_s(suppression.until, site)
        key = (suppression.zone, end_wall_s)
        status = DisarmStatus(cause="suppressed", reason=suppression.reason)
        entries.append(_SuppressionEntry(key, suppression.zone, end_wall_s, status))
    return entries


def find_delayed_disarmed_zones(
    site: Site,
    current_zones: Mapping[str, DisarmStatus],
    suppressions: Iterable[OperatorSuppression],
    sample_time_s: float | None,
    completed_s: float,
) -> dict[str, DisarmStatus]:
    """Return the zones that are disarmed for samples that are analysed after they were recorded.

    Args:
        site: The site's zones and schedules.
        current_zones: The zones that are disarmed now.
        suppressions: The operators' suppressions.
        sample_time_s: The Unix time of the samples, or None if no clock is trusted.
        completed_s: The Unix time at which their file was complete. A suppression that an operator
            created later does not apply to them.
    """
    statuses = {} if sample_time_s is None else _evaluate_schedules(site, sample_time_s)
    later_zones = {entry.zone for entry in suppressions if entry.created_at.wall_s > completed_s}
    for zone, status in current_zones.items():
        is_later = status.source == "operator" and zone in later_zones
        if status.cause == "suppressed" and not is_later:
            statuses[zone] = status
    return statuses
