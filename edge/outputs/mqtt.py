"""Publishes the journal's records and the daemon's status to an MQTT broker, at QoS 1.

The status has a last will, so that subscribers detect a failed board. It also lists the current
alarms, from which another board's console shows this site.
"""

import threading
import time

import msgspec

from edge.core.records import Record
from edge.core.text import make_slug
from edge.outputs.alarm_cache import AlarmCache, find_acknowledged_faults
from edge.outputs.delivery import DeliveryError, DeliveryWorker
from edge.outputs.interface import OutputContext
from edge.outputs.mqtt_connection import MqttConnection
from edge.outputs.other_sites import MAX_LISTED_ALARMS, AlarmSummary, OtherSite, OtherSiteTable
from edge.site.output_settings import Mqtt
from edge.storage.database import encode_json

STATUS_PUBLISH_INTERVAL_S = 30.0
"""The interval at which the status is published even if the state has not changed."""
STATUS_POLL_INTERVAL_S = 0.25
# A change to one of these fields is published at once.
STATE_FIELDS = (
    "online",
    "faults",
    "acknowledged_faults",
    "open_severities",
    "notifications",
    "current_alarms",
    "unacknowledged",
    "permits",
)
CONTENT_REJECTION_REASONS = ("Packet too large", "Payload format invalid")


class MqttOutput:
    """An MQTT output, with a thread each for the network, the records and the status."""

    address = ""

    def __init__(self, settings: Mqtt, context: OutputContext) -> None:
        self._context = context
        self._topic_prefix = settings.topic or f"dasedge/{make_slug(context.site_name)}"
        self._closing = threading.Event()
        self._alarm_cache = AlarmCache(context.journal)

        # Another site's topic differs from this one's only in its last level.
        parent_topic = "".join(self._topic_prefix.rpartition("/")[:2])
        names_by_topic = {
            f"{parent_topic}{make_slug(name)}/status": name for name in settings.other_sites
        }
        self._other_sites = OtherSiteTable(names_by_topic.values())

        def handle_message(topic: str, payload: bytes) -> None:
            if topic in names_by_topic:
                self._other_sites.add_status(names_by_topic[topic], payload)

        offline_payload = encode_json({"site": context.site_name, "online": False})
        will = (f"{self._topic_prefix}/status", offline_payload)
        self._connection = MqttConnection(settings, will, list(names_by_topic), handle_message)
        self._delivery_worker = DeliveryWorker("mqtt", context.journal, self._publish_record)
        threading.Thread(target=self._run_status_loop, name="dasedge-status", daemon=True).start()

    @property
    def error_message(self) -> str | None:
        """The reason that the connection or the delivery is failing, or None."""
        if not self._connection.is_connected:
            return self._connection.error_message
        return self._delivery_worker.error_message or self._connection.error_message

    def list_other_sites(self) -> list[OtherSite]:
        """Return the latest state of each site in `other_sites`."""
        return self._other_sites.list_sites(self._connection.is_connected)

    def probe_connection(self) -> str | None:
        """Wait until the first connection succeeds, fails or times out, and return any error."""
        while not (self._connection.is_connected or self.error_message):
            time.sleep(STATUS_POLL_INTERVAL_S)
        return self.error_message

    def close(self) -> None:
        """Stop the delivery, publish the offline status, and disconnect."""
        self._delivery_worker.close()
        self._closing.set()
        self._connection.close()

    def _publish_record(self, record: Record) -> None:
        topic = f"{self._topic_prefix}/{record['type']}"
        reason_code = self._connection.publish_confirmed(topic, encode_json(record))
        if reason_code.is_failure:
            # An ACL that allows only alarms and faults must not block them behind another record.
            is_optional = reason_code == "Not authorized" and record["type"] not in (
                "alarm",
                "fault",
            )
            is_rejected = is_optional or str(reason_code) in CONTENT_REJECTION_REASONS
            raise DeliveryError(f"the broker rejects messages: {reason_code}", is_rejected)

    def _build_status_record(self) -> Record:
        context = self._context
        status = context.get_status()
        console = context.get_site_view().site.settings.console
        self._alarm_cache.refresh_alarms()
        # The unacknowledged alarms are listed first, so that the limit cannot omit all of them.
        alarms = sorted(
            self._alarm_cache.current_alarms,
            key=lambda alarm: (bool(alarm["acknowledged"]), -alarm["id"]),
        )
        return {
            "site": context.site_name,
            **status.to_record(),
            "acknowledged_faults": find_acknowledged_faults(status, context.journal),
            "console_url": console.url if console else None,
            "current_alarms": [_summarise_alarm(alarm) for alarm in alarms[:MAX_LISTED_ALARMS]],
            "unacknowledged": self._alarm_cache.unacknowledged_count,
        }

    def _run_status_loop(self) -> None:
        """Publish the status when the state changes, after each connection, and periodically."""
        published_state: object = None
        due_at_s = 0.0
        while not self._closing.wait(STATUS_POLL_INTERVAL_S):
            if not self._connection.is_connected:
                continue
            record = self._build_status_record()
            state = [self._connection.connection_count, list(record["off_watch"])]
            state += [record[name] for name in STATE_FIELDS]
            is_due = state != published_state or time.monotonic() >= due_at_s
            if is_due and not self._closing.is_set():
                published_state = state
                due_at_s = time.monotonic() + STATUS_PUBLISH_INTERVAL_S
                self._connection.publish_status(f"{self._topic_prefix}/status", encode_json(record))


def _summarise_alarm(alarm: Record) -> AlarmSummary:
    return msgspec.convert(alarm, AlarmSummary)
