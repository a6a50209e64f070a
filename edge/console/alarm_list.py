"""Reads the alarm lists that the console serves, including while the disk is failing.

The page's siren depends only on these lists, so they include the alarms and the acknowledgements
that exist only in memory.
"""

import time
from collections.abc import Iterable

from edge.core.clock import format_utc_time
from edge.core.errors import StateError
from edge.core.records import Record
from edge.storage.journal import Journal
from edge.storage.journal_client import JournalClient, JournalQuery

MAX_UNSTORED_ACKNOWLEDGEMENTS = 10_000


class AlarmListReader:
    """Lists the alarms of the daemon's `journal`. Any thread may call the methods."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._client = JournalClient(journal.state_directory)
        # The fields of each acknowledgement that could not be stored, by alarm id.
        self._unstored_acknowledgements: dict[int, Record] = {}

    def acknowledge_in_memory(self, alarm_ids: Iterable[int], operator: str | None) -> None:
        """Acknowledge `alarm_ids` until they notify again, or until the journal recovers."""
        fields = {"acknowledged": format_utc_time(time.time()), "acknowledged_by": operator}
        entries = self._unstored_acknowledgements | dict.fromkeys(alarm_ids, fields)
        self._unstored_acknowledgements = dict(
            list(entries.items())[-MAX_UNSTORED_ACKNOWLEDGEMENTS:]
        )

    def read_alarm_list(self, query: JournalQuery) -> Record:
        """Return the alarms that match `query`, newest first, and the unacknowledged count.

        Only the `id` and `limit` of `query` apply to the alarms that exist only in memory.

        Raises:
            StateError: The journal cannot be read, and no fault reports that yet.
        """
        is_failing = self._journal.error_message is not None
        records = self._journal.get_unwritten_records()
        try:
            alarms_by_id = {alarm["id"]: alarm for alarm in self._client.iter_alarms(query)}
            unacknowledged_count = self._client.count_unacknowledged()
        except StateError:
            if not is_failing:
                raise
            alarms_by_id = {}
            unacknowledged_count = 0

        stored_count = _count_unacknowledged(alarms_by_id.values())
        if not is_failing:
            self._unstored_acknowledgements = {}
        acknowledgements = self._unstored_acknowledgements.copy()
        for record in records:
            if record["type"] != "alarm":
                continue
            alarm = alarms_by_id.get(record["id"], {}) | record
            if record.get("severity") == "info":
                alarm.setdefault("acknowledged", record["time"])
            elif record["notify"]:
                alarm["acknowledged"] = None
                fields = acknowledgements.get(alarm["id"])
                if fields and fields["acknowledged"] < record["reported"]:
                    del acknowledgements[alarm["id"]]
            alarms_by_id[alarm["id"]] = alarm

        alarms = [alarm | acknowledgements.get(key, {}) for key, alarm in alarms_by_id.items()]
        unacknowledged_count += _count_unacknowledged(alarms) - stored_count
        alarms = [alarm for alarm in reversed(alarms) if query.id in (None, alarm["id"])]
        return {"alarms": alarms[: query.limit], "unacknowledged": unacknowledged_count}


def _count_unacknowledged(alarms: Iterable[Record]) -> int:
    return sum(not alarm.get("acknowledged") for alarm in alarms)
