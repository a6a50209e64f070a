"""Caches the journal's current and latest alarms, for outputs that report them repeatedly."""

import time
from contextlib import suppress

from edge.core.errors import StateError
from edge.core.records import Record
from edge.outputs.interface import Status
from edge.storage.database import ACKNOWLEDGED_FAULT_PREFIX
from edge.storage.journal import Journal
from edge.storage.journal_client import JournalClient, JournalQuery

MAX_ALARMS = 2000
# The queries use at most about this fraction of the time.
MAX_DUTY_FRACTION = 0.02
# The journal's revision also changes with every commit that concerns no alarm.
MIN_INTERVAL_S = 0.2


class AlarmCache:
    """The alarms of `journal`, including those that it could not write. One thread uses it.

    Attributes:
        current_alarms: The open or unacknowledged alarms, oldest first.
        latest_by_zone: The latest alarm that is not `info` in each zone, by name.
        unacknowledged_count: The number of unacknowledged alarms, which may exceed those listed.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._client = JournalClient(journal.state_directory)
        self._revision: int | None = None
        self._due_at_s = 0.0
        self.current_alarms: list[Record] = []
        self.latest_by_zone: dict[str, Record] = {}
        self.unacknowledged_count = 0

    def refresh_alarms(self) -> None:
        """Read the journal again if it has changed, and if that is due. This can block."""
        started_s = time.monotonic()
        revision = self._journal.revision
        if revision == self._revision or started_s < self._due_at_s:
            return
        records = self._journal.get_unwritten_records()
        unwritten_alarms = {record["id"]: record for record in records if record["type"] == "alarm"}
        latest_alarms = []
        with suppress(StateError):
            self.current_alarms = list(
                self._client.iter_alarms(JournalQuery(only="current", limit=MAX_ALARMS))
            )
            self.unacknowledged_count = self._client.count_unacknowledged()
            limit = MAX_ALARMS if self._revision is None else MAX_ALARMS // 20
            latest_alarms = list(self._client.iter_alarms(JournalQuery(limit=limit)))
            self._revision = revision

        alarms_by_id = {alarm["id"]: alarm for alarm in self.current_alarms}
        for alarm_id, alarm in unwritten_alarms.items():
            if alarm_id not in alarms_by_id and alarm["severity"] != "info":
                alarms_by_id[alarm_id] = alarm | {"acknowledged": None}
                self.unacknowledged_count += 1
        self.current_alarms = list(alarms_by_id.values())

        for alarm in (*latest_alarms, *self.current_alarms):
            for zone in alarm.get("zones") or [alarm["zone"]]:
                previous = self.latest_by_zone.get(zone, alarm)
                is_later = alarm.get("reported", "") >= previous.get("reported", "")
                if zone and is_later and alarm["severity"] != "info":
                    self.latest_by_zone[zone] = alarm
        elapsed_s = time.monotonic() - started_s
        self._due_at_s = started_s + max(MIN_INTERVAL_S, elapsed_s / MAX_DUTY_FRACTION)


def find_acknowledged_faults(status: Status, journal: Journal) -> dict[str, str]:
    """Return the operator who acknowledged each open fault, by kind.

    An acknowledgement is stored as (time of the fault's last notification, operator name), so it
    applies neither to a later fault of the same kind nor to one that has become worse.
    """
    operators_by_kind = {}
    for kind, notified_at in status.fault_notified.items():
        acknowledgement = journal.settings.get(ACKNOWLEDGED_FAULT_PREFIX + kind)
        if acknowledgement and acknowledgement[0] == notified_at:
            operators_by_kind[kind] = acknowledgement[1]
    return operators_by_kind
