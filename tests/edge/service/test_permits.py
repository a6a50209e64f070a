"""Tests rules and permits in a running daemon, from the command line and in a replay."""

import time

import pytest

from edge.core.clock import format_utc_time
from edge.recordings.clip import Clip, read_clip, write_clip
from edge.simulate.line import Line
from edge.storage.clip_store import find_clip_paths
from edge.testing.daemon_process import DaemonProcess
from tests.helpers import (
    assert_one_line_error,
    filter_alarm_starts,
    filter_by_type,
    parse_records,
    read_journal_alarms,
    run_command,
    wait_until,
    write_site_file,
)

SITE_OPTIONS = {"feed": "spacing_m = 5", "models": '"perimeter"'}
COMPARED_FIELDS = ("label", "position_m", "zone", "severity", "notify", "permit")


def test_operator_permit_applies_live_and_in_a_replay(tmp_path, line):
    site_path = write_site_file(tmp_path, top_level_toml="trust_clock = true", **SITE_OPTIONS)

    def run_suppress(*options):
        return run_command("edge-daemon", "suppress", site_path, *options)

    extent = ("--from-m=0", "--to-m=2000")
    with DaemonProcess(str(site_path)) as daemon:
        run_suppress(*extent, "--label=digging", "--minutes=600", "--reason=Permit 114")
        tomorrow = format_utc_time(time.time() + 86_400)
        run_suppress(*extent, f"--from={tomorrow}", "--minutes=60")
        assert_one_line_error(run_suppress(*extent, "--label=dig", "--minutes=5"), "label 'dig'")
        wait_until(lambda: len(filter_by_type(daemon.records, "suppression")) == 2)
        start_ns = time.time_ns()
        daemon.send_blocks([line], rate_hz=1000, speed=15)
        daemon.stop()
    permit_id, planned_id = (r["permit"] for r in filter_by_type(daemon.records, "suppression"))

    alarms = {alarm["label"]: alarm for alarm in read_journal_alarms(tmp_path / "state")}
    assert (alarms["digging"]["severity"], alarms["digging"]["permit"]) == ("info", permit_id)
    assert alarms["digging"]["acknowledged"]
    assert (alarms["walking"]["severity"], alarms["walking"]["acknowledged"]) == ("warning", None)

    write_clip(Clip(line, 1000, 5, start_ns), tmp_path / "a.npz")
    result = run_command("edge-daemon", "scan", tmp_path / "a.npz", "--site", site_path, "--json")
    replayed, live = (
        [[alarm[name] for name in COMPARED_FIELDS] for alarm in filter_alarm_starts(records)]
        for records in (parse_records(result.stdout), daemon.records)
    )
    assert replayed == live

    assert run_suppress("--lift", permit_id).returncode == 0
    assert run_suppress("--list").stdout.startswith(f"Permit {planned_id} planned: 0 to 2,000 m")
    assert_one_line_error(run_suppress("--lift", permit_id), "no operator's permit")


def test_alarm_that_moves_keeps_a_clip_from_each_position(tmp_path):
    fibre = Line(80, 5, 250, seed=2)
    digs = [fibre.event("hand digging", 60 + 35 * i, 8 + 12 * i, 14, 25) for i in range(5)]
    with DaemonProcess(str(write_site_file(tmp_path, **SITE_OPTIONS))) as daemon:
        daemon.send_blocks([fibre.scene(80, digs).samples()], rate_hz=250, speed=40)
        daemon.stop()
    (alarm,) = read_journal_alarms(tmp_path / "state")
    paths = find_clip_paths(tmp_path / "state", alarm).values()
    positions_m = [5 * read_clip(path).alarm_channel for path in paths]
    assert positions_m == pytest.approx([60, 165], abs=15)
