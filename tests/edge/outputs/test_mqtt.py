"""Tests the MQTT output against Mosquitto."""

import signal
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.outputs import mqtt_connection
from edge.outputs.delivery import DeliveryError
from edge.outputs.other_sites import OtherSiteTable
from edge.site.output_settings import Mqtt, Secret
from edge.testing.daemon_process import DaemonProcess
from tests.edge.outputs.receivers import SECRET, MosquittoBroker, list_alarm_events
from tests.helpers import (
    assert_one_line_error,
    filter_alarm_starts,
    get_daemon_faults,
    pack_frames,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)


@pytest.fixture
def broker(tmp_path):
    with MosquittoBroker(tmp_path) as broker:
        yield broker


def test_mqtt_delivers_every_alarm_across_broker_hang_outage_and_daemon_kill(
    broker, samples, monkeypatch
):
    monkeypatch.setenv("PASSWORD", SECRET)
    site_path = str(write_site_file(broker.directory, broker.format_mqtt_table()))

    def list_delivered_events():
        return list_alarm_events(broker.get_payloads("alarm"))

    with DaemonProcess(site_path) as first_daemon:
        wait_until(lambda: any(status["online"] for status in broker.get_payloads("status")))

        # Three alarms are raised while the broker is suspended.
        broker.process.send_signal(signal.SIGSTOP)
        send_datagrams(first_daemon.url, pack_frames(samples, 200))
        wait_until(lambda: len(filter_alarm_starts(first_daemon.records)) == 3)
        broker.process.send_signal(signal.SIGCONT)
        wait_until(lambda: list_delivered_events() == list_alarm_events(first_daemon.records))

        # Three more are raised while the broker is down, and then the daemon is killed.
        broker.stop()
        send_datagrams(first_daemon.url, pack_frames(samples, 200, stream_id=2))
        wait_until(lambda: ("output_failing", "open") in get_daemon_faults(first_daemon))
        wait_until(lambda: len(filter_alarm_starts(first_daemon.records)) == 6)

    broker.start()
    with DaemonProcess(site_path) as second_daemon:
        wait_until(lambda: second_daemon.records)
        expected_events = list_alarm_events(first_daemon.records + second_daemon.records)
        wait_until(
            lambda: (
                list_delivered_events() == expected_events
                and broker.get_payloads("status")[-1]["online"]
            )
        )

    # The broker publishes the last will of the killed daemon, and retains it.
    wait_until(lambda: broker.get_payloads("status")[-1] == {"site": "site", "online": False})
    assert {message.qos for message in broker.messages} == {1}
    broker.client.subscribe("dasedge/site/status", qos=1)
    wait_until(lambda: broker.messages[-1].retain)


def test_wrong_mqtt_password_opens_fault_without_revealing_password(broker, monkeypatch):
    site_path = write_site_file(broker.directory, broker.format_mqtt_table())
    assert_one_line_error(run_command("edge-daemon", "check", site_path), "PASSWORD")

    monkeypatch.setenv("PASSWORD", "wrong-secret")
    with DaemonProcess(str(site_path)) as daemon:
        wait_until(lambda: "rejects the connection" in str(daemon.records))
    assert "wrong-secret" not in str(daemon.records)


def open_connection(broker, monkeypatch, **overrides):
    """Connect to `broker`, with `overrides` applied to the settings that it accepts."""
    monkeypatch.setenv("PASSWORD", SECRET)
    monkeypatch.setattr(mqtt_connection, "INITIAL_CONNECTION_TIMEOUT_S", 0)
    settings = {
        "host": "127.0.0.1",
        "port": broker.port,
        "ca_file": str(broker.directory / "cert"),
        "tls": True,
        "username": "board",
        "password": Secret(env="PASSWORD"),
    }
    will = ("dasedge/site/status", "{}")
    return closing(mqtt_connection.MqttConnection(Mqtt(**settings | overrides), will, [], print))


@pytest.mark.parametrize(
    ("overrides", "expected_cause"),
    [({"ca_file": None}, "certificate verify failed"), ({"host": "localhost"}, "mismatch")],
)
def test_tls_failure_names_its_cause(broker, monkeypatch, overrides, expected_cause):
    with open_connection(broker, monkeypatch, **overrides) as connection:
        wait_until(lambda: expected_cause in connection.error_message)
        assert not connection.is_connected


def test_broker_without_retained_messages_gets_status_and_records(tmp_path, monkeypatch):
    with (
        MosquittoBroker(tmp_path, "retain_available false\n") as broker,
        open_connection(broker, monkeypatch) as connection,
    ):
        wait_until(lambda: connection.is_connected)
        connection.publish_status("dasedge/site/status", "1")
        assert not connection.publish_confirmed("dasedge/site/alarm", "2").is_failure
        wait_until(lambda: broker.get_payloads("status") + broker.get_payloads("alarm") == [1, 2])


def test_client_id_is_sent_and_a_missing_acknowledgement_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(mqtt_connection, "ACKNOWLEDGEMENT_TIMEOUT_S", 0.3)
    with (
        MosquittoBroker(tmp_path, "log_dest file log\n") as broker,
        open_connection(broker, monkeypatch, client_id="north-board") as connection,
    ):
        wait_until(lambda: "north-board" in (tmp_path / "log").read_text())
        wait_until(lambda: connection.is_connected)
        broker.process.send_signal(signal.SIGSTOP)
        with pytest.raises(DeliveryError, match="has not acknowledged"):
            connection.publish_confirmed("dasedge/site/alarm", "1")
        broker.process.send_signal(signal.SIGCONT)
        wait_until(lambda: 1 in broker.get_payloads("alarm"))


@given(
    st.binary(max_size=50)
    | st.sampled_from(
        [
            b'{"site": "A", "online": true, "console_url": "javascript:alert(1)"}',
            b'{"site": "A", "online": true, "current_alarms": [{"id": 1}]}',
            b'{"site": "A", "x": ' + b"[" * 100_000,
        ]
    )
)
def test_invalid_status_of_another_site_makes_its_state_unknown(payload):
    table = OtherSiteTable(["A"])
    table.add_status("A", b'{"site": "A", "online": true}')
    assert table.list_sites(is_connected=True)[0].online
    table.add_status("A", payload)
    assert table.list_sites(is_connected=True)[0].problem == "its status is invalid"
