"""Adds and lifts operators' work permits, which the journal's settings table stores.

Like an annotation, a permit does not depend on a running daemon.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from edge.alarms.permits import ID_LENGTH, Permit, create_permit
from edge.core.clock import ClockReading, Clocks, format_utc_time
from edge.core.errors import StateError
from edge.site.settings import Site, Suppression
from edge.storage.annotations import MAX_SUPPRESSION_MINUTES
from edge.storage.command_queue import PUBLISH_CHANGE_COMMAND, insert_command
from edge.storage.database import (
    LABELS_KEY,
    PERMIT_PREFIX,
    TIME_ZONE_KEY,
    ZONES_KEY,
    put_setting,
    read_settings,
)
from edge.storage.journal_client import extract_permits
from edge.storage.transactions import open_transaction

MAX_PERMITS = 500
MAX_LEAD_S = 366 * 86_400
# An expired permit is retained for this long, because a directory feed can be that far behind.
RETENTION_S = 86_400


def add_permit(state_directory: Path, suppression: Suppression, operator: str | None) -> Permit:
    """Store `suppression` as a permit of `operator`. It starts no earlier than now.

    Raises:
        StateError: Its zone, labels or times are invalid, or the journal cannot be written.
    """
    clocks = Clocks()
    now = ClockReading(clocks.get_wall_time_s(), clocks.get_uptime_s(), clocks.get_boot_id())
    with open_transaction(state_directory) as database:
        settings = read_settings(database)
        permit = create_permit(suppression, Site(time_zone=settings.get(TIME_ZONE_KEY)))
        since_s = max(now.wall_s, permit.since_s or 0)
        permit = replace(
            permit,
            id=os.urandom(ID_LENGTH // 2).hex(),
            since_s=since_s,
            source="operator",
            operator=operator,
            started_at=now if since_s == now.wall_s else None,
        )
        _validate_permit(permit, settings, since_s, now.wall_s)

        for stored_permit in extract_permits(settings):
            if stored_permit.until_s < now.wall_s - RETENTION_S:
                put_setting(database, PERMIT_PREFIX + stored_permit.id, None)
        put_setting(database, PERMIT_PREFIX + permit.id, permit)
        record = permit.to_record("start") | {"time": format_utc_time(now.wall_s)}
        insert_command(database, PUBLISH_CHANGE_COMMAND, record)
    return permit


def lift_permit(state_directory: Path, permit_id: str, operator: str | None) -> Permit:
    """Delete the operator's permit `permit_id`, on behalf of `operator`, and return it.

    Raises:
        StateError: There is no such permit, or the journal cannot be written.
    """
    with open_transaction(state_directory) as database:
        permit: Permit | None = read_settings(database).get(PERMIT_PREFIX + permit_id)
        if permit is None:
            raise StateError(
                f"no operator's permit has the id {permit_id!r}; a permit in the site file can be "
                "lifted only by editing that file"
            )
        put_setting(database, PERMIT_PREFIX + permit_id, None)
        time = format_utc_time(Clocks().get_wall_time_s())
        record = permit.to_record("lifted") | {"time": time, "operator": operator}
        insert_command(database, PUBLISH_CHANGE_COMMAND, record)
    return permit


def _validate_permit(
    permit: Permit, settings: Mapping[str, Any], since_s: float, now_s: float
) -> None:
    if permit.zone is not None and permit.zone not in settings.get(ZONES_KEY, ()):
        raise StateError(f"the site has no zone named {permit.zone!r}")
    site_labels = settings.get(LABELS_KEY)
    for label in permit.labels or ():
        if site_labels and label not in site_labels:
            raise StateError(
                f"no model has the label {label!r}; expected one of {', '.join(site_labels)}"
            )
    if not 0 < permit.until_s - since_s <= 60 * MAX_SUPPRESSION_MINUTES:
        raise StateError(
            f"the permit lasts {(permit.until_s - since_s) / 3600:,.1f} h from its start or from "
            "now; expected more than 0 h and at most 30 days"
        )
    if since_s - now_s > MAX_LEAD_S:
        raise StateError("the permit starts more than a year from now")
    if sum(other.until_s > now_s for other in extract_permits(settings)) >= MAX_PERMITS:
        raise StateError(f"the site already has {MAX_PERMITS} operators' permits")
