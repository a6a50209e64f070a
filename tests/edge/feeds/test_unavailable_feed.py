"""Tests that the daemon reports a feed that it cannot open, and detects once the feed opens.

Host names are resolved by a stub, so no test queries a name server. The tests that change network
interfaces run the daemon in its own network namespace.
"""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
import serial
import zmq

from edge.core.errors import DasedgeError, FeedError
from edge.feeds.health import FeedHealth
from edge.feeds.intake import HEARTBEAT_TIMEOUT_S
from edge.feeds.reader import open_transport
from edge.site.feed_url import parse_feed_url, resolve_feed_url
from edge.site.settings import FeedSettings
from edge.testing.daemon_process import DaemonProcess
from tests.edge.feeds.test_transports import encode_native, encode_native_with_crc, encode_optodas
from tests.edge.harness import OPTODAS_HEADER
from tests.helpers import (
    REPOSITORY_ROOT,
    assert_one_line_error,
    filter_alarm_starts,
    filter_by_type,
    find_free_port,
    get_daemon_faults,
    open_linked_pty,
    parse_records,
    run_command,
    send_datagrams,
    wait_until,
)

HOST_NAME = "sensor.invalid"
# A lookup of a name returns the address in the file, fails if the file is empty, and blocks while
# the file is absent.
RESOLVER_STUB = """
import pathlib, socket, time

def resolve_from_file(host, port, *, resolve=socket.getaddrinfo, **options):
    if not options.get("flags", 0) & socket.AI_NUMERICHOST:
        address_path = pathlib.Path(__file__).with_name("address")
        while not address_path.exists():
            time.sleep(0.05)
        host = address_path.read_text()
        if not host:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return resolve(host, port, **options | {"flags": socket.AI_NUMERICHOST})

socket.getaddrinfo = resolve_from_file
"""
DATAGRAM_SENDER = """
import pickle, socket, sys, time

with socket.socket(type=socket.SOCK_DGRAM) as sender:
    for packet in pickle.load(sys.stdin.buffer):
        sender.sendto(packet, (sys.argv[1], 5005))
        time.sleep(0.005)
"""
# This runs its arguments in a new network namespace. Linux lets a socket bind any address until an
# interface is up.
UNSHARE_COMMAND = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@pytest.fixture
def address_path(tmp_path, monkeypatch):
    """The file that controls `RESOLVER_STUB` in every subprocess. It is initially empty."""
    (tmp_path / "sitecustomize.py").write_text(RESOLVER_STUB)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{REPOSITORY_ROOT}")
    path = tmp_path / "address"
    path.touch()
    return path


def write_site(directory, url, feed_toml=""):
    path = directory / "site.toml"
    path.write_text(f'models = ["tunnel"]\nstate = "state"\n[feed]\nurl = "{url}"\n{feed_toml}')
    return str(path)


def get_error_message(daemon):
    """Return the message of the daemon's `feed_unavailable` fault, or "" if it is not open."""
    faults = {fault["kind"]: fault for fault in filter_by_type(daemon.records, "fault")}
    fault = faults.get("feed_unavailable")
    return fault["message"] if fault and fault["state"] != "clear" else ""


def wait_for_error(daemon, expected_text):
    wait_until(lambda: expected_text in get_error_message(daemon))


def assert_recovers(daemon, send_samples):
    """Assert that the fault clears, and that `send_samples()` then raises the three alarms."""
    wait_until(lambda: not get_error_message(daemon))
    send_samples()
    wait_until(lambda: len(filter_alarm_starts(daemon.records)) == 3)
    faults = get_daemon_faults(daemon)
    assert faults.count(("feed_unavailable", "open")) == 1
    assert ("intake_restarted", "open") not in faults


def write_to_pty(port, samples):
    port.write(b"".join(encode_native_with_crc(samples)))
    port.flush()


def test_serial_port_that_appears_later_is_read(tmp_path, samples):
    device_path = tmp_path / "tty"
    site_path = write_site(tmp_path, f"serial://{device_path}")
    with DaemonProcess(site_path) as daemon:
        wait_for_error(daemon, f"cannot open {device_path}: No such file or directory")
        result = run_command("edge-daemon", "check", site_path)
        assert result.returncode == 1
        assert "FAIL feed: the running daemon reports feed_unavailable" in result.stdout

        with open_linked_pty(device_path) as port:
            assert_recovers(daemon, lambda: write_to_pty(port, samples))
            assert "ok   feed" in run_command("edge-daemon", "check", site_path).stdout


def test_serial_fault_reports_current_error_after_disconnection(tmp_path):
    device_path = tmp_path / "tty"
    port = open_linked_pty(device_path)
    with closing(open_transport(parse_feed_url(f"serial://{device_path}"))) as transport:
        port.close()
        with pytest.raises(FeedError, match="was disconnected"):
            transport.read(now_s=0.0)

        with open_linked_pty(device_path), serial.Serial(str(device_path), exclusive=True):
            # The second read precedes the next attempt to open the port.
            for now_s in (1.0, 1.1):
                with pytest.raises(FeedError, match="another program is using it"):
                    transport.read(now_s)


def test_fault_message_follows_error_at_limited_rate():
    health = FeedHealth(now_s=0.0)
    changes = []
    for now_s, message in [(1, "a"), (2, "b"), (5.9, "b"), (6, "c"), (7, "d"), (12, "c")]:
        health.now_s = now_s
        health.record_arrival()
        health.report_unavailable(message)
        changes += [(fault.state, fault.message) for fault in health.poll_fault_changes()]
    assert changes == [("open", "a"), ("update", "c")]


def test_udp_port_is_bound_once_it_is_released(tmp_path, samples):
    with socket.socket(type=socket.SOCK_DGRAM) as other_socket:
        other_socket.bind(("127.0.0.1", 0))
        url = f"udp://127.0.0.1:{other_socket.getsockname()[1]}"
        with DaemonProcess(write_site(tmp_path, url)) as daemon:
            wait_for_error(daemon, "Address already in use")
            other_socket.close()
            assert_recovers(daemon, lambda: send_datagrams(url, encode_native(samples)))


def test_tcp_port_is_bound_once_it_is_released(tmp_path, samples):
    with ExitStack() as exit_stack:
        other_server = exit_stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = other_server.getsockname()
        site_path = write_site(tmp_path, f"tcp://127.0.0.1:{address[1]}?listen=1")
        daemon = exit_stack.enter_context(DaemonProcess(site_path))
        wait_for_error(daemon, "Address already in use")
        other_server.close()

        def send_samples():
            connection = exit_stack.enter_context(socket.create_connection(address))
            connection.sendall(b"".join(encode_native_with_crc(samples)))

        assert_recovers(daemon, send_samples)


def test_sender_is_accepted_once_its_name_resolves(tmp_path, samples, address_path):
    url = f"udp://127.0.0.1:{find_free_port()}"
    with DaemonProcess(write_site(tmp_path, url, f'senders = ["{HOST_NAME}"]')) as daemon:
        wait_for_error(daemon, f"feed.senders: cannot resolve {HOST_NAME}: Name or service")
        address_path.write_text("127.0.0.1")
        assert_recovers(daemon, lambda: send_datagrams(url, encode_native(samples)))


def test_slow_lookup_does_not_block_intake(tmp_path, samples, address_path):
    address_path.unlink()
    with ExitStack() as exit_stack:
        server = exit_stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        site_path = write_site(tmp_path, f"tcp://{HOST_NAME}:{server.getsockname()[1]}")
        daemon = exit_stack.enter_context(DaemonProcess(site_path))
        wait_for_error(daemon, "the name lookup has not finished")
        # The intake process reports this fault, and so has outlasted its heartbeat timeout.
        wait_until(
            lambda: ("silent_feed", "open") in get_daemon_faults(daemon), 4 * HEARTBEAT_TIMEOUT_S
        )
        address_path.write_text("127.0.0.1")

        def send_samples():
            connection = exit_stack.enter_context(server.accept()[0])
            connection.sendall(b"".join(encode_native_with_crc(samples)))

        assert_recovers(daemon, send_samples)


@pytest.mark.parametrize("scheme", ["udp", "optodas"])
def test_daemon_stops_during_slow_lookup(tmp_path, address_path, scheme):
    address_path.unlink()
    with DaemonProcess(write_site(tmp_path, f"{scheme}://{HOST_NAME}:5005")) as daemon:
        wait_for_error(daemon, "the name lookup has not finished")
        assert daemon.stop()["type"] == "summary"
    assert daemon.process.returncode == 0
    assert ("intake_restarted", "open") not in get_daemon_faults(daemon)


def test_optodas_publisher_that_starts_later_is_read(tmp_path, samples):
    address = f"127.0.0.1:{find_free_port()}"
    with DaemonProcess(write_site(tmp_path, f"optodas://{address}")) as daemon:
        wait_for_error(daemon, "no connection to the publisher")
        with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
            publisher.setsockopt(zmq.XPUB_WELCOME_MSG, json.dumps(OPTODAS_HEADER).encode())
            publisher.bind(f"tcp://{address}")
            assert publisher.poll(10_000)
            assert_recovers(daemon, lambda: list(map(publisher.send, encode_optodas(samples))))
        wait_for_error(daemon, "no connection to the publisher")


def can_create_network_namespace():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    return subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not can_create_network_namespace(), reason="needs network namespaces")
@pytest.mark.parametrize(
    ("host", "query", "expected_error", "ip_commands"),
    [
        ("192.0.2.1", "", "Cannot assign requested address", ["address add 192.0.2.1/32 dev lo"]),
        ("239.1.2.3", "", "cannot join the multicast", ["route add 224.0.0.0/4 dev lo"]),
        (
            "239.1.2.3",
            "interface=feed0",
            "cannot join the multicast",
            [
                "link set lo down",
                "link set lo name feed0",
                "link set feed0 up",
                "route add 224.0.0.0/4 dev feed0",
            ],
        ),
    ],
)
def test_udp_feed_opens_once_network_is_configured(
    tmp_path, samples, host, query, expected_error, ip_commands
):
    site_path = write_site(tmp_path, f"udp://{host}:5005?{query}")
    with DaemonProcess(site_path, python_command=(*UNSHARE_COMMAND, sys.executable)) as daemon:

        def run_in_namespace(*command, **options):
            target_option = f"--target={daemon.process.pid}"
            nsenter = ["nsenter", target_option, "--user", "--net", "--preserve-credentials"]
            subprocess.run([*nsenter, *command], check=True, **options)

        def send_samples():
            packets = pickle.dumps(encode_native(samples))
            run_in_namespace(sys.executable, "-c", DATAGRAM_SENDER, host, input=packets)

        wait_for_error(daemon, expected_error)
        for ip_command in ip_commands:
            run_in_namespace("ip", *ip_command.split())
        assert_recovers(daemon, send_samples)


@pytest.mark.parametrize(
    ("url", "expected_error"),
    [
        ("serial://{directory}/tty", "No such file or directory"),
        (f"udp://{HOST_NAME}:5005", f"cannot resolve {HOST_NAME}"),
        (f"tcp://{HOST_NAME}:5005", f"cannot resolve {HOST_NAME}"),
    ],
)
def test_other_commands_fail_on_unavailable_feed(tmp_path, address_path, url, expected_error):
    site_path = write_site(tmp_path, url.format(directory=tmp_path))

    result = run_command("edge-daemon", "record", site_path, f"--out={tmp_path}/out", timeout_s=60)
    assert_one_line_error(result, expected_error)

    result = run_command("edge-daemon", "sniff", site_path)
    assert result.returncode == 1
    assert expected_error in result.stderr

    result = run_command("edge-daemon", "check", site_path, "--json")
    results = {record["what"]: record for record in parse_records(result.stdout)}
    assert result.returncode == 1
    assert results["feed"]["ok"] is False
    assert expected_error in results["feed"]["message"]
    assert "speed" in results


@pytest.mark.parametrize(
    ("url", "senders", "expected_error"),
    [
        ("udp://a..b:5005", (), "neither an IP address nor a host name"),
        ("tcp://a b:5005", (), "neither an IP address nor a host name"),
        ("udp://127.0.0.1:5005", ("192.0.2.0/24",), "feed.senders: '192.0.2.0/24' is neither"),
        ("udp://127.0.0.1:5005", ("192.0.2.1:5005",), "feed.senders: .*192.0.2.1:5005"),
        ("udp://127.0.0.1:5005?interface=lo", (), "interface requires"),
        ("serial:///dev/a%00", (), "null character"),
    ],
)
def test_malformed_feed_is_rejected_before_it_is_opened(url, senders, expected_error):
    with pytest.raises(FeedError, match=expected_error):
        resolve_feed_url(FeedSettings(url=url, senders=senders))


def test_missing_extra_is_not_retried(monkeypatch):
    monkeypatch.setitem(sys.modules, "zmq", None)
    with pytest.raises(DasedgeError, match="needs the 'optodas' extra"):
        open_transport(parse_feed_url("optodas://127.0.0.1:5005"), must_open=False)
