"""Test `edge-daemon` on a directory feed, as an integrator runs it."""

import os
import signal
import time

import numpy as np
import pytest

from edge.alarms.arming import (
    ArmingState,
    DisarmStatus,
    OperatorSuppression,
    find_delayed_disarmed_zones,
)
from edge.core.clock import ClockReading, parse_time
from edge.service.coverage import Coverage
from edge.service.feed_opening import read_file_cursor
from edge.site.channel_map import ChannelMap
from edge.site.settings import Site
from edge.site.site_file import read_site
from edge.testing.daemon_process import DaemonProcess
from tests.edge.directory_feed.feed_harness import write_file
from tests.helpers import (
    EPOCH_S,
    assert_one_line_error,
    filter_alarm_starts,
    filter_by_type,
    get_daemon_faults,
    parse_records,
    run_command,
    wait_until,
)


def write_line_files(directory, line, file_indices):
    """Write the 2 s files of `line` that have `file_indices`."""
    for file_index in file_indices:
        write_file(directory, file_index, samples=line[2000 * file_index :][:2000])


def wait_for_file(state_directory, file_index):
    """Wait until the journal shows that the file with `file_index` has been analysed."""

    def is_analysed():
        cursor = read_file_cursor(state_directory)
        return cursor and cursor.next_time_ns >= (EPOCH_S + 2 * (file_index + 1)) * 10**9

    wait_until(is_analysed)


def test_alarms_equal_those_of_a_scan_and_a_restart_resumes(tmp_path, line):
    directory = tmp_path / "feed"
    state_directory = tmp_path / "state"
    options = ("--feed", f"file://{directory}", "--model=perimeter", f"--state={state_directory}")
    write_line_files(directory, line, [0])

    with DaemonProcess(*options) as daemon:
        wait_for_file(state_directory, 0)
        write_line_files(directory / "next", line, range(1, 12))
        wait_for_file(state_directory, 11)
        first_summary = daemon.stop()
    scan_result = run_command("edge-daemon", "scan", directory, "--model=perimeter", "--json")
    expected_alarms = filter_alarm_starts(parse_records(scan_result.stdout))
    alarms = filter_alarm_starts(daemon.records)
    assert {alarm["label"] for alarm in alarms} == {"digging", "walking"}
    for alarm, expected_alarm in zip(alarms, expected_alarms, strict=True):
        assert alarm["position_m"] == expected_alarm["position_m"]
        assert parse_time(alarm["time"]) == pytest.approx(
            parse_time(expected_alarm["time"]), abs=0.002
        )
    assert get_daemon_faults(daemon) == []

    write_line_files(directory, line, range(12, 15))
    states = {path: path.stat().st_ctime_ns for path in directory.rglob("*")}
    with DaemonProcess(*options) as daemon:
        wait_for_file(state_directory, 14)
        summary = daemon.stop()
    assert (first_summary["samples"], summary["samples"]) == (24_000, 6000)
    assert summary["samples_lost"] == summary["samples_shed"] == 0
    assert {path: path.stat().st_ctime_ns for path in directory.rglob("*")} == states


def test_replaced_intake_resumes_and_silence_allows_for_the_file_duration(tmp_path, line):
    directory = tmp_path / "feed"
    state_directory = tmp_path / "state"
    options = ("--feed", f"file://{directory}", "--model=perimeter", f"--state={state_directory}")
    write_line_files(directory, line, [0])

    with DaemonProcess(*options) as daemon:
        wait_for_file(state_directory, 0)
        os.kill(daemon.list_pids()[1], signal.SIGKILL)
        write_line_files(directory, line, [1, 2])
        wait_for_file(state_directory, 2)
        analysed_at_s = time.monotonic()
        wait_until(lambda: ("silent_feed", "open") in get_daemon_faults(daemon))
        summary = daemon.stop()
    (fault,) = [r for r in filter_by_type(daemon.records, "fault") if r["kind"] == "silent_feed"]
    assert fault["message"] == "no data has arrived for 9 s"
    assert fault["seen_s"] > analysed_at_s
    assert summary["samples_lost"] == summary["frames_late"] == 0


def test_other_commands_accept_or_explain_a_directory_feed(tmp_path, line):
    write_line_files(tmp_path / "feed", line, [0])
    url = f"file://{tmp_path}/feed"
    output_directory = tmp_path / "recorded"
    options = ("--feed", url, "--model=perimeter", "--duration=1", "--out", output_directory)
    assert run_command("edge-daemon", "record", *options).returncode == 0
    np.testing.assert_array_equal(np.load(next(output_directory.iterdir()))["samples"], line[:1000])

    assert "edge-daemon info" in run_command("edge-daemon", "sniff", url).stderr
    assert_one_line_error(run_command("edge-daemon", "feed", "tunnel", "--to", url), "cannot send")
    assert_one_line_error(run_command("edge-daemon", "run", "--feed=file://feed"), "file:///")
    result = run_command("edge-daemon", "run", "--feed", url, "--state", tmp_path / "feed")
    assert_one_line_error(result, "both the feed and the state directory")


def test_bursts_count_as_monitored_until_they_stop():
    coverage = Coverage(ChannelMap(Site(), None, 4, None), now_s=0)
    coverage.set_allowance(74)
    statuses = np.zeros(4, np.uint8)
    unmonitored_times_s = []
    for now_s in range(1, 500):
        if now_s % 60 == 0 and now_s <= 300:
            coverage.record_sample_arrival(now_s)
            coverage.record_scored_time(np.full(4, 60.0), statuses, np.ones(4, bool), now_s)
        result = coverage.evaluate_coverage(now_s, ArmingState(), {}, is_live=True)
        if result.condition:
            unmonitored_times_s.append(now_s)
        if 60 <= now_s <= 360:
            assert result.monitored_fraction == 1
    assert unmonitored_times_s == list(range(300 + 74 + 15, 500))


def test_delayed_samples_follow_the_schedule_and_suppressions_at_the_sample_time():
    zones = [
        {"name": "a", "channels": [0, 1], "schedule": "night"},
        {"name": "b", "channels": [2, 3]},
    ]
    schedules = {"night": [{"from": "20:00", "to": "06:00"}]}
    site = read_site(None, time_zone="UTC", zones=zones, schedules=schedules)
    # It is 08:00 now, and an operator has just suppressed zone b.
    suppression = OperatorSuppression("b", 600, "", ClockReading(EPOCH_S, 0, ""))
    current_zones = {
        "a": DisarmStatus("schedule"),
        "b": DisarmStatus("suppressed", source="operator"),
    }

    def find_zones(time_s):
        return set(find_delayed_disarmed_zones(site, current_zones, [suppression], time_s, time_s))

    assert find_zones(EPOCH_S - 3 * 3600) == set()
    assert find_zones(EPOCH_S - 60) == {"a"}
    assert find_zones(EPOCH_S + 60) == {"a", "b"}
