"""Maintains a connection to an MQTT broker, and explains why it fails."""

import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from edge.outputs.delivery import MAX_RETRY_DELAY_S, DeliveryError, create_client_tls_context
from edge.site.output_settings import Mqtt, is_loopback

KEEPALIVE_S = 15
INITIAL_CONNECTION_TIMEOUT_S = 3.0
"""The time after start-up during which a missing connection is not yet reported as an error."""
ACKNOWLEDGEMENT_TIMEOUT_S = 20.0
RETAIN_NOT_SUPPORTED = 0x9A


class MqttConnection:
    """A client that connects and reconnects in the background.

    Args:
        settings: The broker's address and credentials.
        will: The topic and the payload that the broker publishes if this client fails.
        subscribed_topics: The topics to subscribe to after each connection.
        handle_message: Called with the topic and the payload of each received message.

    Attributes:
        connection_count: The number of successful connections.
    """

    def __init__(
        self,
        settings: Mqtt,
        will: tuple[str, str],
        subscribed_topics: Sequence[str],
        handle_message: Callable[[str, bytes], None],
    ) -> None:
        self._will = will
        self._subscribed_topics = subscribed_topics
        self._should_retain = settings.retain
        self._started_at_s = time.monotonic()
        self._failure_cause: str | None = None
        self._subscription_error: str | None = None
        self.connection_count = 0
        # This condition guards the reason codes of the broker's acknowledgements, by message id.
        self._acknowledgement_condition = threading.Condition()
        self._reason_codes: dict[int, ReasonCode] = {}
        # The message that paho has not had acknowledged, as its payload and its id.
        self._pending_message: tuple[str, int] | None = None

        uses_tls = _should_use_tls(settings)
        port = settings.port or (8883 if uses_tls else 1883)
        self._address_text = f"{settings.host}:{port}{' with TLS' if uses_tls else ''}"
        self._client = _create_client(settings, uses_tls)
        self._client.will_set(*will, qos=1, retain=self._should_retain)
        self._client.reconnect_delay_set(min_delay=1, max_delay=int(MAX_RETRY_DELAY_S))
        self._client.on_connect = self._on_connect
        self._client.on_connect_fail = self._on_connect_fail
        self._client.on_log = self._on_log
        self._client.on_publish = self._on_publish
        self._client.on_subscribe = self._on_subscribe
        self._client.on_message = lambda _client, _data, message: handle_message(
            message.topic, bytes(message.payload)
        )
        self._client.connect_async(settings.host, port, KEEPALIVE_S)
        self._client.loop_start()

    @property
    def is_connected(self) -> bool:
        """Whether the broker has accepted the current connection."""
        return self._client.is_connected()

    @property
    def error_message(self) -> str | None:
        """The reason that the connection or a subscription is failing, or None."""
        if self.is_connected:
            return self._subscription_error
        if time.monotonic() - self._started_at_s < INITIAL_CONNECTION_TIMEOUT_S:
            return None
        return ": ".join(
            filter(None, [f"no connection to {self._address_text}", self._failure_cause])
        )

    def publish_status(self, topic: str, payload: str) -> paho.MQTTMessageInfo:
        """Publish `payload` without waiting, as a retained message if the broker supports that."""
        return self._client.publish(topic, payload, qos=1, retain=self._should_retain)

    def publish_confirmed(self, topic: str, payload: str) -> ReasonCode:
        """Publish `payload`, and return the reason code of the broker's acknowledgement.

        paho stores a message until it is acknowledged, and sends it again after a reconnection. A
        repeated call with the same payload therefore only continues to wait.

        Raises:
            DeliveryError: There was no acknowledgement within `ACKNOWLEDGEMENT_TIMEOUT_S`.
        """
        if self._pending_message is None or self._pending_message[0] != payload:
            with self._acknowledgement_condition:
                self._reason_codes.clear()
            self._pending_message = (payload, self._client.publish(topic, payload, qos=1).mid)
        _, message_id = self._pending_message

        connection_count = self.connection_count
        with self._acknowledgement_condition:
            if self._acknowledgement_condition.wait_for(
                lambda: message_id in self._reason_codes, ACKNOWLEDGEMENT_TIMEOUT_S
            ):
                self._pending_message = None
                return self._reason_codes[message_id]
        # A broker can answer pings but not messages, so the connection is replaced.
        if connection_count == self.connection_count and (connection := self._client.socket()):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # type: ignore[arg-type]
        raise DeliveryError(
            f"the broker has not acknowledged a message within {ACKNOWLEDGEMENT_TIMEOUT_S:g} s"
        )

    def close(self) -> None:
        """Publish the will, and disconnect."""
        if self.is_connected:
            with suppress(RuntimeError):
                self.publish_status(*self._will).wait_for_publish(timeout=1)
        self._client.disconnect()
        # The network loop would otherwise continue to reconnect, even with a replaced secret.
        threading.Thread(target=self._client.loop_stop, daemon=True).start()

    def _on_connect(
        self, _client: Any, _data: Any, _flags: Any, reason_code: ReasonCode, properties: Any
    ) -> None:
        if reason_code.value == RETAIN_NOT_SUPPORTED or not getattr(
            properties, "RetainAvailable", 1
        ):
            self._should_retain = False
            self._client.will_set(*self._will, qos=1, retain=False)
        if reason_code.is_failure:
            self._failure_cause = f"the broker rejects the connection: {reason_code}"
            return
        self._failure_cause = None
        self.connection_count += 1
        if self._subscribed_topics:
            self._client.subscribe([(topic, 1) for topic in self._subscribed_topics])

    def _on_connect_fail(self, _client: Any, _data: Any) -> None:
        # paho calls this while it handles the exception, but does not pass the exception.
        self._failure_cause = str(sys.exc_info()[1] or "") or None

    def _on_log(self, _client: Any, _data: Any, level: int, message: str) -> None:
        # With TLS 1.3, a broker rejects a client's certificate only after the handshake.
        if level == paho.MQTT_LOG_ERR and "SSL" in message:
            self._failure_cause = message

    def _on_subscribe(
        self, _client: Any, _data: Any, _id: int, reason_codes: list[ReasonCode], _properties: Any
    ) -> None:
        failures = (
            f"the broker rejects a subscription: {code}" for code in reason_codes if code.is_failure
        )
        self._subscription_error = next(failures, None)

    def _on_publish(
        self, _client: Any, _data: Any, message_id: int, reason_code: ReasonCode, _properties: Any
    ) -> None:
        with self._acknowledgement_condition:
            self._reason_codes[message_id] = reason_code
            self._acknowledgement_condition.notify_all()


def _should_use_tls(settings: Mqtt) -> bool:
    if settings.tls is not None:
        return settings.tls
    return bool(settings.ca_file or settings.cert_file) or not is_loopback(settings.host)


def _create_client(settings: Mqtt, uses_tls: bool) -> paho.Client:
    """Create a disconnected client with the protocol version and credentials in `settings`."""
    # MQTT 5 reports a rejected message. With 3.1.1, the broker drops it without an error.
    protocol = paho.MQTTv5 if settings.protocol == "5" else paho.MQTTv311
    client_id = settings.client_id or f"dasedge{secrets.token_hex(8)}"
    client = paho.Client(CallbackAPIVersion.VERSION2, client_id, protocol=protocol)
    if uses_tls:
        tls_context = create_client_tls_context(settings.ca_file)
        if settings.cert_file:
            tls_context.load_cert_chain(settings.cert_file, settings.key_file)
        client.tls_set_context(tls_context)
    if settings.username:
        password = settings.password.read() if settings.password else None
        client.username_pw_set(settings.username, password)
    return client
