"""Tests the daemon end to end: reloads, signals, the watchdog, clocks and unreliable links."""

import multiprocessing
import os
import signal
import socket
import zlib
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.core.clock import Clocks, parse_time
from edge.core.records import FeedCounts
from edge.core.stream import Gap, SampleBlock, Source
from edge.feeds.frames import Frame
from edge.feeds.reader import FeedReader
from edge.service.core import DaemonCore
from edge.service.daemon import Daemon
from edge.service.feed_opening import open_intake
from edge.site.feed_url import parse_feed_url
from edge.site.loading import load_site
from edge.site.site_file import read_site
from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import LOOPBACK_URL, run_stream_processor
from tests.helpers import (
    EPOCH_S,
    detect_alarms,
    extract_alarm_fields,
    filter_alarm_starts,
    filter_by_type,
    get_daemon_alarms,
    get_daemon_faults,
    open_linked_pty,
    pack_frames,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)

ZONE_TOML = '[[zones]]\nname = "=west"\nchannels = [0, 3]\n'
MAX_NOTIFICATION_BYTES = 99


@pytest.fixture
def notify_socket(tmp_path, monkeypatch):
    """A socket that receives the daemon's notifications in place of systemd."""
    socket_path = str(tmp_path / "notify")
    monkeypatch.setenv("NOTIFY_SOCKET", socket_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(socket_path)
        receiver.settimeout(10)
        yield receiver


def receive_notifications(notify_socket, notification_count):
    """Wait for `notification_count` notifications, and return the distinct ones."""
    return {notify_socket.recv(MAX_NOTIFICATION_BYTES) for _ in range(notification_count)}


def drain_notifications(notify_socket):
    """Return the notifications that have already arrived, without waiting."""
    notify_socket.setblocking(False)
    notifications = []
    with suppress(BlockingIOError):
        while True:
            notifications.append(notify_socket.recv(MAX_NOTIFICATION_BYTES))
    return notifications


def test_reload_loses_no_samples_and_invalid_reload_changes_nothing(tmp_path, tunnel, samples):
    packets = pack_frames(samples, 200)
    with DaemonProcess(str(write_site_file(tmp_path))) as daemon:
        # The reloads occur during the first hammer blow.
        send_datagrams(daemon.url, packets[:15])
        write_site_file(tmp_path, ZONE_TOML)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: filter_by_type(daemon.records, "reloaded"))

        write_site_file(tmp_path, ZONE_TOML.replace("channels", "chanels"))
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: ("bad_site_file", "open") in get_daemon_faults(daemon))

        send_datagrams(daemon.url, packets[15:])
        assert daemon.stop()["samples"] == len(samples)

    assert get_daemon_alarms(daemon) == [vars(alarm) for alarm in detect_alarms(tunnel, samples)]
    assert filter_alarm_starts(daemon.records)[-1]["zone"] == "=west"


def test_idle_daemon_writes_nothing_and_notifies_watchdog(tmp_path, samples, notify_socket):
    def read_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("state/*")}

    with DaemonProcess(str(write_site_file(tmp_path))) as daemon:
        assert receive_notifications(notify_socket, 1) == {b"READY=1"}
        # The first stream causes one write, which stores its channel count.
        send_datagrams(daemon.url, pack_frames(samples[:2000]))
        assert receive_notifications(notify_socket, 5) == {b"WATCHDOG=1"}

        initial_modification_times = read_modification_times()
        send_datagrams(daemon.url, pack_frames(samples[2000:4000], start_index=2000))
        assert receive_notifications(notify_socket, 3) == {b"WATCHDOG=1"}
        assert read_modification_times() == initial_modification_times


def test_watchdog_is_not_notified_while_intake_process_is_suspended(tmp_path, notify_socket):
    """One thread steps the daemon's components, so the order of events does not depend on speed."""
    site = load_site(read_site(None, feed={"url": LOOPBACK_URL}))
    existing_processes = set(multiprocessing.active_children())
    with (
        closing(open_intake(site.settings)) as intake,
        DaemonCore(site, tmp_path, (), Clocks()) as core,
    ):
        (intake_process,) = set(multiprocessing.active_children()) - existing_processes
        feed_runner = core.feed_runner
        supervisor = core.supervisor
        items = iter(intake)

        def process_next_item():
            item = next(items)
            list(feed_runner.run([item]))
            supervisor.update_status({})
            return item

        os.kill(intake_process.pid, signal.SIGSTOP)
        os.waitpid(intake_process.pid, os.WUNTRACED)
        # The intake yields None once it has delivered everything that was sent before the signal.
        wait_until(lambda: process_next_item() is None)
        drain_notifications(notify_socket)

        # A running intake process would send two heartbeats during these polls.
        for _ in range(10):
            process_next_item()
        assert b"WATCHDOG=1" not in drain_notifications(notify_socket)

        os.kill(intake_process.pid, signal.SIGCONT)
        wait_until(lambda: isinstance(process_next_item(), FeedCounts))
        assert b"WATCHDOG=1" in drain_notifications(notify_socket)


def test_alarm_times_stay_accurate_after_a_month_of_50_ppm_clock_drift(tmp_path, samples):
    month_sample_count = 4000 * 86_400 * 30
    pending_frames = []
    wall_time_s = 0

    def compute_true_time_s(sample_index):
        return EPOCH_S + sample_index / 4000 / 1.00005

    transport = SimpleNamespace(read=lambda _: [pending_frames.pop()], kernel_drop_count=0)
    clocks = SimpleNamespace(get_wall_time_s=lambda: wall_time_s, get_monotonic_time_s=lambda: 0.0)
    reader = FeedReader(transport, parse_feed_url("udp://127.0.0.1:0"), lambda _: None, clocks)

    def receive_segment(segment, frame_start_index, elapsed_sample_count):
        """Return the blocks of `segment`, timestamped as if `elapsed_sample_count` preceded it."""
        nonlocal wall_time_s
        blocks = []
        for offset in range(0, len(segment), 100):
            frame_samples = segment[offset : offset + 100]
            frame = Frame(Source(0, 4, 4000), frame_start_index + offset, 0, frame_samples)
            pending_frames.append(frame)
            wall_time_s = compute_true_time_s(elapsed_sample_count + offset + 100)
            blocks += [item for item in reader.read() if isinstance(item, SampleBlock)]
        return blocks

    # The frame indices are contiguous, and the month is inserted as a gap after the reader.
    items = [
        *receive_segment(samples[:2000], frame_start_index=0, elapsed_sample_count=0),
        Gap(month_sample_count - 2000),
        *receive_segment(samples, frame_start_index=2000, elapsed_sample_count=month_sample_count),
    ]
    records = run_stream_processor(
        tmp_path, items, channel_count=4, rate_hz=4000, model="tunnel", spacing_m=None
    )

    alarms = filter_alarm_starts(records)
    assert len(alarms) == 3
    for alarm in alarms:
        expected_time_s = compute_true_time_s(alarm["start_s"] * 4000)
        assert parse_time(alarm["time"]) == pytest.approx(expected_time_s, abs=0.1)


@settings(max_examples=6)
@given(st.integers(30, 500))
def test_live_alarms_equal_scanned_alarms_for_any_frame_size(
    tmp_path_factory, samples, expected, samples_per_frame
):
    daemon = Daemon(read_site(None, feed={"url": LOOPBACK_URL}), tmp_path_factory.mktemp("state"))
    send_datagrams(daemon.feed_url, pack_frames(samples, samples_per_frame, start_index=123_456))
    daemon.stop()
    assert extract_alarm_fields(daemon.run()) == expected


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_daemon_processes_received_samples_after_stop_signal(samples, expected, stop_signal):
    with DaemonProcess("--feed", LOOPBACK_URL) as daemon:
        send_datagrams(daemon.url, [b"junk", *pack_frames(samples, 200, time_ns=10**18)])
        for pid in daemon.list_pids():
            os.kill(pid, stop_signal)
        assert daemon.process.wait(20) == 0
        summary = daemon.stop()

    assert get_daemon_alarms(daemon) == expected
    assert filter_by_type(daemon.records, "alarm")[0]["time"].startswith("2001-09-09T01:46:")
    assert summary["channels"] == 4
    assert summary["samples"] == 48_000
    assert summary["samples_lost"] == 0
    assert summary["frames_bad"] == 1
    assert summary["alarms"] == 3


def test_stream_time_and_alarm_ids_continue_after_sender_restart(samples, expected):
    with DaemonProcess("--feed", LOOPBACK_URL) as daemon:
        send_datagrams(daemon.url, pack_frames(samples, 200) * 2)
        assert daemon.stop()["restarts"] == 1

    later_alarms = get_daemon_alarms(daemon)[len(expected) :]
    expected_starts_s = [alarm["start_s"] + 12 for alarm in expected]
    assert [alarm["start_s"] for alarm in later_alarms] == pytest.approx(expected_starts_s)
    assert [alarm["id"] for alarm in later_alarms] == [alarm["id"] + 3 for alarm in expected]


def test_lossy_link_is_reported_and_alarms_are_still_raised(expected):
    def collect_alarm_keys(alarms):
        return {(alarm["id"], alarm["state"], alarm["channel"]) for alarm in alarms}

    link_options = ["--loss=0.02", "--corrupt=0.02", "--speed=10", "--frame-bytes=360"]
    scene_options = ["tunnel", "--seed=3", "--duration=12"]
    with DaemonProcess("--feed", LOOPBACK_URL) as daemon:
        run_command(
            "edge-daemon", "feed", *scene_options, "--to", daemon.url, *link_options, check=True
        )
        summary = daemon.stop()

    assert 500 < summary["samples_lost"] < 3000
    assert summary["frames_bad"] > 0
    assert ("data_loss", "open") in get_daemon_faults(daemon)
    assert collect_alarm_keys(get_daemon_alarms(daemon)) == collect_alarm_keys(expected)


@pytest.mark.parametrize(
    ("options", "rate_hz", "expected_text"),
    [(["--channels=3"], 4000, "--channels"), (["--rate=8000"], 4000, "--rate"), ([], 500, "low")],
)
def test_incompatible_frames_open_a_fault(samples, options, rate_hz, expected_text):
    with DaemonProcess("--feed", LOOPBACK_URL, *options) as daemon:
        send_datagrams(daemon.url, pack_frames(samples[:4000], rate_hz=rate_hz))
        summary = daemon.stop()

    assert summary["samples"] == 0
    assert summary["frames_bad"] == 100
    assert expected_text in filter_by_type(daemon.records, "fault")[0]["message"]


def test_serial_feed_recovers_from_invalid_bytes_and_disconnection(tmp_path, samples):
    def build_noisy_stream(stream_id):
        packets = pack_frames(samples[:8000], stream_id=stream_id)
        packets = [packet + zlib.crc32(packet).to_bytes(4, "little") for packet in packets]
        return b"".join([b"boot DASE\x01\xff", *packets[:50], bytes(range(256)), *packets[50:]])

    port_path = tmp_path / "tty"
    port = open_linked_pty(port_path)
    with DaemonProcess("--feed", f"serial://{port_path}?baud=921600") as daemon:
        port.write(build_noisy_stream(stream_id=1))
        port.flush()
        wait_until(lambda: get_daemon_alarms(daemon))

        port.close()
        port_path.unlink()
        wait_until(lambda: ("feed_unavailable", "open") in get_daemon_faults(daemon))

        with open_linked_pty(port_path) as port:
            wait_until(lambda: ("feed_unavailable", "clear") in get_daemon_faults(daemon))
            port.write(build_noisy_stream(stream_id=2))
            port.flush()
            wait_until(lambda: len(get_daemon_alarms(daemon)) == 3)
            summary = daemon.stop()

    assert summary["alarms"] == 2
    assert summary["restarts"] == 1
    assert summary["samples_lost"] == 0
    assert summary["frames_bad"] >= 4


def test_serial_text_without_a_counter_reports_loss_as_unknown(tmp_path, samples, expected):
    url = f"serial://{tmp_path}/tty?format=text"
    with (
        open_linked_pty(tmp_path / "tty") as port,
        DaemonProcess("--feed", url, "--rate=4000") as daemon,
    ):
        np.savetxt(port, samples, fmt="%d", delimiter="\t", newline="\r\n")
        port.flush()
        summary = daemon.stop()

    assert get_daemon_alarms(daemon) == expected
    assert summary["samples"] == 48_000
    assert summary["samples_lost"] is None


@pytest.mark.parametrize("start_index", [2**63 - 20_000, 2**64 - 48_000])
def test_huge_sample_index_and_1970_sender_clock_lose_no_alarms(
    tmp_path, monkeypatch, samples, expected, start_index
):
    # Freeze the board's wall clock. The intake process is forked, so it inherits this patch.
    monkeypatch.setattr(Clocks, "get_wall_time_s", lambda _: EPOCH_S)
    daemon = Daemon(read_site(None, feed={"url": LOOPBACK_URL}), tmp_path)
    packets = pack_frames(samples, 200, start_index=start_index, time_ns=10**9)
    send_datagrams(daemon.feed_url, packets)
    daemon.stop()
    records = list(daemon.run())

    assert extract_alarm_fields(records) == expected
    faults = filter_by_type(records, "fault")
    assert ("sender_clock", "open") in [(fault["kind"], fault["state"]) for fault in faults]
    # Every frame arrives at `EPOCH_S`, so an alarm is at most the stream's duration from that time.
    alarm_time_s = parse_time(filter_alarm_starts(records)[0]["time"])
    assert alarm_time_s == pytest.approx(EPOCH_S, abs=len(samples) / 4000)
