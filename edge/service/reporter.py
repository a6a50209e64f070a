"""Publishes the daemon's alarms, faults and changes, and tracks its open faults and counters."""

import threading

from edge.core.clock import Clocks, format_utc_time
from edge.core.faults import FaultCondition, FaultTracker
from edge.core.records import Record, Summary
from edge.storage.journal import Journal


class Reporter:
    """Writes records to `journal`. Any thread may call its methods, which never wait for the disk.

    Attributes:
        summary: The counters since the daemon started.
        alarm_notification_count: The number of alarm records so far that had `notify` set.
        fault_since: The UTC time at which each open fault opened, by kind.
        fault_notified: The UTC time at which each open fault opened or last became worse, by kind.
    """

    def __init__(self, site_name: str, journal: Journal, clocks: Clocks) -> None:
        self._site_name = site_name
        self._journal = journal
        self._clocks = clocks
        self.summary = Summary()
        self.alarm_notification_count = 0
        self.fault_since: dict[str, str] = {}
        self.fault_notified: dict[str, str] = {}
        self._fault_tracker = FaultTracker()
        self._fault_lock = threading.Lock()
        self.set_faults(**journal.persisted_faults)

    @property
    def open_faults(self) -> dict[str, str]:
        """A copy of the open faults' messages, by kind."""
        return self._fault_tracker.messages.copy()

    def publish_records(self, records: list[Record]) -> list[Record]:
        """Queue `records` for the journal, adding `site` and `time` to any that lacks them.

        Returns:
            The records as the journal stores them, each alarm with its persistent id.
        """
        if not records:
            return []
        default_fields = {
            "site": self._site_name,
            "time": format_utc_time(self._clocks.get_wall_time_s()),
        }
        # Only the detection thread publishes alarms, so only it writes these counters.
        for record in records:
            if record["type"] == "alarm":
                self.summary.alarm_count += record["state"] == "start"
                self.alarm_notification_count += record["notify"]

        # The first `record` operand fixes the key order, and the second overrides the defaults.
        return self._journal.write([record | default_fields | record for record in records])

    def set_faults(self, **conditions: FaultCondition | str | None) -> None:
        """Set the condition of each given fault kind, and publish the resulting changes.

        None or an empty message clears a fault. Kinds that are not given stay unchanged.
        """
        with self._fault_lock:
            self._fault_tracker.set_conditions(conditions)
            records = self.publish_records(
                [fault.to_record() for fault in self._fault_tracker.drain_changes()]
            )
            if not records:
                return

            open_times = self.fault_since | {
                record["kind"]: record["time"] for record in records if record["state"] == "open"
            }
            notified_times = self.fault_notified | {
                record["kind"]: record["time"] for record in records if record["notify"]
            }
            open_kinds = self._fault_tracker.messages
            self.fault_since = {kind: open_times[kind] for kind in open_kinds}
            self.fault_notified = {kind: notified_times[kind] for kind in open_kinds}
