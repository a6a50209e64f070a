"""Interprets times in a site's time zone."""

from collections.abc import Sequence
from datetime import datetime, timezone, tzinfo
from typing import get_args
from zoneinfo import ZoneInfo

from edge.site.settings import Day, Period, Site

# The day names, in the order of `datetime.weekday`.
DAYS = get_args(Day)


def get_time_zone(site: Site) -> tzinfo:
    """Return the time zone of `site`, which defaults to UTC."""
    return ZoneInfo(site.time_zone) if site.time_zone else timezone.utc


def to_unix_s(time: datetime, site: Site) -> float:
    """Convert `time` to Unix seconds. If it has no UTC offset, the time zone of `site` applies."""
    return time.replace(tzinfo=time.tzinfo or get_time_zone(site)).timestamp()


def find_active_schedules(site: Site, unix_s: float) -> frozenset[str]:
    """Return the names of the schedules of `site` that include the time `unix_s`."""
    if not site.schedules:
        return frozenset()
    local_time = datetime.fromtimestamp(unix_s, get_time_zone(site))
    schedules = site.schedules.items()
    return frozenset(name for name, periods in schedules if is_in_periods(periods, local_time))


def is_in_periods(periods: Sequence[Period], local_time: datetime) -> bool:
    """Return whether `local_time` is within any of a schedule's `periods`.

    A period whose stop time is before its start time continues past midnight, into the day after
    each of its days.
    """
    time_of_day = f"{local_time:%H:%M}"
    weekday = local_time.weekday()
    for period in periods:
        days = period.days or DAYS
        is_overnight = period.stop < period.start
        is_before_stop = time_of_day < period.stop

        has_started_today = DAYS[weekday] in days and period.start <= time_of_day
        if has_started_today and (is_overnight or is_before_stop):
            return True
        if is_overnight and DAYS[weekday - 1] in days and is_before_stop:
            return True
    return False
