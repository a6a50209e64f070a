"""Reads a site file, and validates the references between its tables.

The schema in `settings` validates each table separately. This module adds the checks that span
tables, so that a configuration error is reported at start-up, with the key that caused it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from edge.core.errors import SiteError
from edge.core.files import read_toml
from edge.core.settings import merge_tables
from edge.model.loading import list_shipped_models
from edge.site.local_time import to_unix_s
from edge.site.settings import LineSettings, Site

MAX_SITE_BYTES = 16 << 20
PATH_KEYS = ("state", "route", "file", "ca_file", "cert_file", "key_file")
"""The keys, in any table, whose values are paths."""


def read_site(path: Path | None, **overrides: Any) -> Site:
    """Read and validate a site file.

    Args:
        path: The TOML file, or None to start from the default settings.
        **overrides: Values that replace those of the file. A dictionary is merged into the table
            of the same name, and a value of None is ignored.

    Raises:
        SiteError: The file is unreadable or invalid. The message describes the first error.
    """
    table: dict[str, Any] = {}
    try:
        if path is not None:
            table = {"name": path.stem} | read_toml(path, MAX_SITE_BYTES)
            _resolve_paths(table, path.absolute().parent)
        merge_tables(table, overrides)
        site = msgspec.convert(table, Site)
        if error_message := next(_iter_validation_errors(site), None):
            raise ValueError(error_message)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        # msgspec prefixes each key with the JSONPath root, which a site file does not have.
        reason = str(error).replace("`$.", "`")
        raise SiteError(f"{path or 'options'}: {reason}") from error
    return site


def _resolve_paths(table: dict[str, Any], site_directory: Path) -> None:
    """Make the paths in `table` absolute in place, so that the working directory has no effect."""
    for key, value in table.items():
        if key in PATH_KEYS and isinstance(value, str):
            table[key] = str(site_directory / value)
        elif key == "models" and isinstance(value, list):
            table[key] = [_resolve_model_path(entry, site_directory) for entry in value]
        elif isinstance(value, dict):
            _resolve_paths(value, site_directory)
        elif isinstance(value, list):
            for entry in value:
                if isinstance(entry, dict):
                    _resolve_paths(entry, site_directory)


def _resolve_model_path(entry: object, site_directory: Path) -> object:
    """Make a bundle path absolute. A shipped model's name or an invalid value is unchanged."""
    if isinstance(entry, str) and entry not in list_shipped_models():
        return str(site_directory / entry)
    return entry


def _iter_validation_errors(site: Site) -> Iterator[str]:
    """Yield a message for each inconsistency in `site`."""
    yield from _iter_duplicate_errors("models", site.models)
    yield from _iter_duplicate_errors("zones.name", (zone.name for zone in site.zones))
    yield from _iter_duplicate_errors("sensors.name", (sensor.name for sensor in site.sensors))
    yield from _iter_duplicate_errors(
        "sensors.channel", (sensor.channel for sensor in site.sensors)
    )
    users = site.console.users if site.console else ()
    yield from _iter_duplicate_errors(
        "console.users.name", (user.name.casefold() for user in users)
    )
    if len({entry.cursor_name for entry in site.notifications}) < len(site.notifications):
        yield "notifications: two entries are the same; expected unique entries"
    yield from _iter_line_errors(site.line)
    if site.feed.phase_turn and site.feed.carries != "wrapped_phase":
        yield (
            "feed.phase_turn requires carries = 'wrapped_phase', but carries is "
            f"{site.feed.carries!r}"
        )
    yield from _iter_reference_errors(site)
    yield from _iter_time_zone_errors(site)
    for index, entry in enumerate(site.suppressions):
        if entry.start and to_unix_s(entry.start, site) >= to_unix_s(entry.until, site):
            yield f"suppressions[{index}]: until is {entry.until}; expected a time after from"


def _iter_duplicate_errors(key: str, values: Iterable[object]) -> Iterator[str]:
    for value, count in Counter(values).items():
        if count > 1:
            yield f"{key}: {value!r} appears {count} times; expected unique values"


def _iter_line_errors(line: LineSettings) -> Iterator[str]:
    for (previous_channel, _), (channel, _) in pairwise(line.marks):
        if previous_channel >= channel:
            yield (
                f"line.marks: channel {channel} follows channel {previous_channel}; expected "
                "strictly increasing channels"
            )
    for first_channel, last_channel in line.slack:
        if first_channel >= last_channel:
            yield (
                f"line.slack: a loop is [{first_channel}, {last_channel}]; expected [first, last] "
                "with first less than last"
            )


def _iter_reference_errors(site: Site) -> Iterator[str]:
    """Yield a message for each reference to an undefined sensor, schedule or zone."""
    sensor_and_group_names = {
        name for sensor in site.sensors for name in (sensor.name, sensor.group)
    }
    for index, zone in enumerate(site.zones):
        for unknown_name in set(zone.sensors) - sensor_and_group_names:
            yield f"zones[{index}].sensors: no sensor or group is named {unknown_name!r}"
        if zone.schedule is not None and zone.schedule not in site.schedules:
            yield f"zones[{index}].schedule: no schedule is named {zone.schedule!r}"

    zone_names = {zone.name for zone in site.zones}
    for index, suppression in enumerate(site.suppressions):
        if suppression.zone is not None and suppression.zone not in zone_names:
            yield f"suppressions[{index}].zone: no zone is named {suppression.zone!r}"
    for index, entry in enumerate(site.notifications):
        for unknown_name in sorted(set(entry.zones or ()) - zone_names):
            yield f"notifications[{index}].zones: no zone is named {unknown_name!r}"
    for index, rule in enumerate(site.rules):
        for unknown_name in sorted(set(rule.zones or ()) - zone_names):
            yield f"rules[{index}].zones: no zone is named {unknown_name!r}"
        if rule.schedule is not None and rule.schedule not in site.schedules:
            yield f"rules[{index}].schedule: no schedule is named {rule.schedule!r}"


def _iter_time_zone_errors(site: Site) -> Iterator[str]:
    times = [time for entry in site.suppressions for time in (entry.start, entry.until) if time]
    if site.time_zone is not None:
        try:
            ZoneInfo(site.time_zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            yield f"time_zone is {site.time_zone!r}; expected an IANA name, such as Europe/London"
    elif site.schedules or any(time.tzinfo is None for time in times):
        yield (
            "time_zone is not set, but it is required by schedules and by a suppression whose "
            "from or until has no UTC offset"
        )
