"""Sends a message for each record that should notify a person, and that an entry's filters select.

Each `[[notifications]]` entry has its own thread and delivery cursor, so a failing destination
delays no other, and an escalation that is pending survives a restart.
"""

import time
from contextlib import suppress

from edge.core.clock import parse_time
from edge.core.errors import StateError
from edge.core.records import Record, is_more_severe
from edge.outputs.delivery import DeliveryWorker
from edge.outputs.interface import OutputContext
from edge.outputs.messages import build_fields
from edge.outputs.senders import create_sender
from edge.site.output_settings import Notification
from edge.storage.database import ACKNOWLEDGED_FAULT_PREFIX
from edge.storage.journal_client import JournalClient


def is_selected(record: Record, settings: Notification) -> bool:
    """Return whether `record` notifies and passes the filters. A fault has no zone."""
    return (
        bool(record.get("notify"))
        and record["state"] not in ("end", "clear")
        and not is_more_severe(settings.min_severity, record["severity"])
        and (not settings.zones or record.get("zone") in settings.zones)
        and (not settings.labels or record.get("label", record.get("kind")) in settings.labels)
    )


class NotificationOutput(DeliveryWorker):
    """The `DeliveryWorker` of one `[[notifications]]` entry.

    Raises:
        SiteError: The URL or the template is invalid.
    """

    address = ""

    def __init__(self, settings: Notification, context: OutputContext) -> None:
        self._settings = settings
        self._context = context
        self._send_fields = create_sender(settings)
        super().__init__(
            settings.cursor_name, context.journal, self._send_record, self._compute_delay_s
        )

    def _compute_delay_s(self, record: Record) -> float:
        after_s = self._settings.after_s
        if not (after_s and is_selected(record, self._settings)):
            return 0
        # The limit applies if the clock has been set back.
        return min(after_s, parse_time(_get_report_time(record)) + after_s - time.time())

    def _send_record(self, record: Record) -> None:
        after_s = self._settings.after_s
        if is_selected(record, self._settings) and not (after_s and self._is_handled(record)):
            site = self._context.get_site_view().site.settings
            self._send_fields(build_fields(record, site, after_s))

    def _is_handled(self, record: Record) -> bool:
        """Return whether `record` has since been acknowledged, or its fault has cleared."""
        journal = self._context.journal
        time_text = _get_report_time(record)
        if record["type"] == "fault":
            acknowledgement = journal.settings.get(ACKNOWLEDGED_FAULT_PREFIX + record["kind"])
            status = self._context.get_status()
            since = status.fault_since.get(record["kind"])
            has_cleared = bool(status.time) and (since is None or since > time_text)
            # A fault that has stayed open across a restart is reported with a later start.
            is_persisted = since is not None and record["kind"] in journal.persisted_faults
            is_acknowledged = bool(acknowledgement and acknowledgement[0] >= time_text)
            return is_acknowledged or (has_cleared and not is_persisted)

        # If the journal cannot be read, the message is sent.
        with suppress(StateError):
            annotations = JournalClient(journal.state_directory).read_annotations(record["id"])
            times = [item["time"] for item in annotations if item["action"] == "acknowledge"]
            return max(times, default="") >= time_text
        return False


def _get_report_time(record: Record) -> str:
    """Return the UTC time, by the board's clock, at which `record` was published."""
    return record.get("reported") or record["time"]
