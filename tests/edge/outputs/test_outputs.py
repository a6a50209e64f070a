"""Tests Prometheus, Modbus and the relays, against real clients on the loopback interface."""

import re
import shutil
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from gpiozero import Device
from gpiozero.pins.mock import MockFactory
from prometheus_client.parser import text_string_to_metric_families
from pymodbus.client import ModbusTcpClient

from edge.core.board import BoardState, read_board_state
from edge.core.version import VERSION
from edge.outputs import relay
from edge.outputs.interface import OutputContext, Status
from edge.outputs.prometheus import PrometheusOutput
from edge.site.output_settings import Listener, Relay
from edge.testing.daemon_process import DaemonProcess
from tests.helpers import (
    REPOSITORY_ROOT,
    filter_alarm_starts,
    find_free_port,
    get_daemon_faults,
    pack_frames,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)

MONITORING_DIRECTORY = REPOSITORY_ROOT / "deploy/monitoring"
# There is one zone for each channel. The quotation mark in each name tests label escaping.
ZONES_TOML = "".join(
    f"[[zones]]\nname = 'z\"{channel}'\nchannels = [{channel}, {channel}]\n" for channel in range(4)
)


def read_metrics(url):
    """Scrape `url`, and return the sample values by (metric name, *label values)."""
    families = text_string_to_metric_families(urlopen(url).read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_prometheus_and_modbus_report_zones_and_faults(tmp_path, samples):
    site_path = write_site_file(tmp_path, f"{ZONES_TOML}[prometheus]\nport = 0\n[modbus]\nport = 0")
    with DaemonProcess(str(site_path)) as daemon:
        host, port = daemon.ready_record["modbus"].split(":")
        assert host == "127.0.0.1"
        client = ModbusTcpClient(host, port=int(port))
        has_alarm, _, _, is_running = client.read_discrete_inputs(0, count=4).bits[:4]
        assert not has_alarm
        assert is_running

        # The samples raise one alarm, and the omitted packet opens the data_loss fault.
        packets = pack_frames(samples[:8000])
        send_datagrams(daemon.url, packets[:150] + packets[151:])
        wait_until(lambda: client.read_discrete_inputs(0, count=2).bits[:2] == [True, True])
        wait_until(lambda: filter_alarm_starts(daemon.records))
        alarm_channel = filter_alarm_starts(daemon.records)[0]["channel"]
        zone_alarm_bits = client.read_coils(1000, count=4).bits[:4]
        assert zone_alarm_bits == [channel == alarm_channel for channel in range(4)]
        # Register 1 holds the fault bits, and data_loss is fault number 1.
        assert client.read_input_registers(1).registers == [0b10]
        assert client.write_coil(0, value=False).isError()
        assert client.write_register(0, value=0).isError()

        metrics = read_metrics(daemon.ready_record["prometheus"])
        assert metrics["dasedge_zone_alarm", f'z"{alarm_channel}'] == 1
        assert metrics[("dasedge_alarms_total",)] == 1
        assert metrics["dasedge_fault", "data_loss"] == 1
        assert metrics[("dasedge_up",)] == 1

        # `check` reports a port conflict, unless the daemon of the same state directory is running.
        conflicting_site_path = write_site_file(tmp_path, f"[modbus]\nport = {port}")
        other_state_option = f"--state={tmp_path / 'other-state'}"
        result = run_command("edge-daemon", "check", conflicting_site_path, other_state_option)
        assert result.returncode == 1
        assert "in use" in result.stdout
        result = run_command("edge-daemon", "check", conflicting_site_path)
        assert "since the daemon is running" in result.stdout

        # A second daemon detects despite the conflict, and binds the port once it is free.
        with DaemonProcess(str(conflicting_site_path), other_state_option) as second_daemon:
            send_datagrams(second_daemon.url, packets)
            wait_until(lambda: "in use" in str(second_daemon.records))
            wait_until(lambda: filter_alarm_starts(second_daemon.records))
            client.close()
            assert daemon.stop()["alarms"] == 1
            wait_until(lambda: ("output_failing", "clear") in get_daemon_faults(second_daemon))
            assert ModbusTcpClient(host, port=int(port)).read_coils(3).bits[0]


def test_modbus_holds_each_zones_latest_alarm_until_it_is_acknowledged(tmp_path, samples):
    site_path = str(write_site_file(tmp_path, f"{ZONES_TOML}[modbus]\nport = 0"))
    with DaemonProcess(site_path) as daemon:
        send_datagrams(daemon.url, pack_frames(samples[:8000], 200))
        wait_until(lambda: filter_alarm_starts(daemon.records))
        daemon.stop()
    (alarm,) = filter_alarm_starts(daemon.records)
    zone_number = alarm["channel"]

    # The alarm has ended, and the daemon has restarted.
    with DaemonProcess(site_path) as daemon:
        host, port = daemon.ready_record["modbus"].split(":")
        client = ModbusTcpClient(host, port=int(port))
        expected_bits = [number == zone_number for number in range(4)]
        wait_until(lambda: client.read_coils(6000, count=4).bits[:4] == expected_bits)
        assert client.read_coils(7).bits[0]
        assert not client.read_coils(1000 + zone_number).bits[0]
        # The codes are those of `hammer` and `critical`.
        registers = client.read_input_registers(1000 + 4 * zone_number, count=4).registers
        assert registers == [6, 3, 0, alarm["channel"]]

        run_command("edge-daemon", "alarms", site_path, "--ack", alarm["id"])
        wait_until(lambda: not any(client.read_coils(6000, count=4).bits))
        assert not client.read_coils(7).bits[0]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's prometheus")
def test_alert_rules_pass_their_unit_tests():
    for arguments in (["check", "rules", "alerts.yml"], ["test", "rules", "alerts-test.yml"]):
        subprocess.run(["promtool", *arguments], cwd=MONITORING_DIRECTORY, check=True)


def test_alert_rules_and_dashboard_use_only_exported_metrics(tmp_path, samples):
    site_path = write_site_file(tmp_path, f"{ZONES_TOML}[prometheus]\nport = 0")
    with DaemonProcess(str(site_path)) as daemon:
        send_datagrams(daemon.url, pack_frames(samples[:8000], 200))
        url = daemon.ready_record["prometheus"]
        wait_until(lambda: ("dasedge_latency_seconds",) in read_metrics(url))
        help_names = re.findall(r"# HELP (\w+)", urlopen(url).read().decode())
        assert read_metrics(url)["dasedge_build_info", "site", VERSION] == 1

    # A machine without the sensors omits their metrics, so they come from a synthetic status.
    context = OutputContext("", None, lambda: Status(temperature_c=81.5, throttled=True), None)
    with closing(PrometheusOutput(Listener(port=0), context)) as output:
        board_metrics = read_metrics(output.address)
    assert board_metrics[("dasedge_temperature_celsius",)] == 81.5
    exported_names = {*help_names, *(key[0] for key in board_metrics)}
    for name in ("alerts.yml", "dashboard.json"):
        used_names = set(re.findall(r"dasedge_\w+", (MONITORING_DIRECTORY / name).read_text()))
        assert used_names
        assert used_names <= exported_names


@pytest.mark.parametrize(
    ("files", "expected_state"),
    [
        ({}, BoardState(None, None)),
        ({"class/thermal/thermal_zone0/temp": "61250\n"}, BoardState(61.2, None)),
        ({"devices/platform/soc/soc:firmware/get_throttled": "50005"}, BoardState(None, True)),
        ({"devices/platform/soc/soc:firmware/get_throttled": "50000"}, BoardState(None, False)),
        (
            {
                "class/thermal/cooling_device0/type": "pwm-fan",
                "class/thermal/cooling_device0/cur_state": "3",
                "class/thermal/cooling_device1/type": "cpufreq-cpu0",
                "class/thermal/cooling_device1/cur_state": "0",
            },
            BoardState(None, False),
        ),
    ],
)
def test_board_state_is_read_from_sysfs(tmp_path, files, expected_state):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_board_state(tmp_path) == expected_state


def test_relays_are_energised_only_in_normal_state(monkeypatch):
    monkeypatch.setattr(Device, "pin_factory", MockFactory())
    monkeypatch.setattr(relay, "MIN_ALARM_S", 0.3)
    daemon = SimpleNamespace(status=Status())
    pins = [Device.pin_factory.pin(pin_number) for pin_number in (17, 27)]
    context = OutputContext(
        site_name="", journal=None, get_status=lambda: daemon.status, get_site_view=None
    )
    output = relay.RelayOutput(Relay(alarm_pin=17, fault_pin=27), context)

    def wait_for_pin_levels(expected_levels):
        wait_until(lambda: [pin.state for pin in pins] == expected_levels, timeout_s=3)

    # The expected levels are those of the alarm pin and the fault pin.
    for status_age_s, status_fields, expected_levels in [
        (0, {}, [1, 1]),
        (0, {"notifications": 1}, [0, 1]),  # This alarm started and ended between two polls.
        (0, {"notifications": 1, "faults": {"fibre_cut": ""}}, [1, 0]),
        (0, {"notifications": 1, "open_severities": {"info": 1}}, [1, 1]),
        (0, {"notifications": 1, "open_severities": {"warning": 1}}, [0, 1]),
        (60, {"notifications": 1}, [0, 0]),
        (0, {"notifications": 1}, [1, 1]),
    ]:
        daemon.status = Status(last_progress_at_s=time.monotonic() - status_age_s, **status_fields)
        wait_for_pin_levels(expected_levels)

    output.close()
    assert not any(pin.state for pin in pins)


def test_check_reports_relay_and_webhook_errors(tmp_path):
    tables_toml = f'[relay]\nalarm_pin = 17\n[webhook]\nurl = "http://127.0.0.1:{find_free_port()}"'
    result = run_command("edge-daemon", "check", write_site_file(tmp_path, tables_toml))
    assert result.returncode == 1
    assert "python3-lgpio" in result.stdout
    assert "webhook: the endpoint is unreachable" in result.stdout


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_unit_is_valid_and_hardened(tmp_path):
    unit_text = (REPOSITORY_ROOT / "deploy/dasedge@.service").read_text()
    unit_path = tmp_path / "a.service"
    unit_path.write_text(unit_text.replace("/opt/dasedge/bin/edge-daemon", "/bin/true"))
    for arguments in (["verify"], ["security", "--offline=true", "--threshold=30"]):
        result = subprocess.run(["systemd-analyze", *arguments, unit_path], capture_output=True)
        assert result.returncode == 0
        assert result.stderr == b""
