"""Tests of the journal's durability under crashes and disk errors, and of alarm annotations."""

import csv
import os
import random
import resource
import threading
import time
from itertools import repeat

import numpy as np
import pytest

from calibration.data.layouts import open_data_set
from edge.core.clock import parse_time
from edge.core.stream import SampleBlock
from edge.feeds import sender
from edge.recordings.clip import read_clip
from edge.simulate.events import SurfaceLine, make_surface_event
from edge.site.feed_url import parse_feed_url
from edge.storage import event_log
from edge.storage.annotations import Annotator
from edge.storage.clip_store import get_clip_path
from edge.storage.journal import Journal
from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import PERIMETER_SITE_OPTIONS, run_stream_processor
from tests.helpers import (
    assert_one_line_error,
    filter_alarm_starts,
    filter_by_type,
    get_daemon_faults,
    pack_frames,
    parse_records,
    read_journal_alarms,
    run_command,
    send_datagrams,
    simulate_tunnel_samples,
    wait_until,
    write_site_file,
)


def test_every_printed_alarm_survives_sigkill(tmp_path):
    site_path = write_site_file(tmp_path)
    state_directory = tmp_path / "state"
    rng = random.Random(0)
    samples = np.tile(simulate_tunnel_samples(seed=1, duration_s=12), (1, 4))

    def send_until_stopped(url, stop_event):
        for _ in sender.send_blocks(
            repeat(samples), rate_hz=4000, url=parse_feed_url(url), speed=40, frame_bytes=8000
        ):
            if stop_event.is_set():
                return

    printed_alarms = []
    for _ in range(int(os.environ.get("DASEDGE_KILLS", 6))):
        stop_event = threading.Event()
        with DaemonProcess(str(site_path)) as daemon:
            threading.Thread(
                target=send_until_stopped, args=(daemon.url, stop_event), daemon=True
            ).start()
            wait_until(lambda daemon=daemon: filter_alarm_starts(daemon.records))
            # Leaving the block sends SIGKILL. This delay randomises the time of the crash.
            time.sleep(rng.uniform(0, 0.3))
        stop_event.set()
        daemon.stop()

        printed_alarms += filter_alarm_starts(daemon.records)
        stored_alarms = read_journal_alarms(state_directory)
        stored_starts_s = {alarm["id"]: alarm["start_s"] for alarm in stored_alarms}
        assert all(stored_starts_s[alarm["id"]] == alarm["start_s"] for alarm in printed_alarms)

    # A final run ends the alarms that the last crash left open.
    with DaemonProcess(str(site_path)) as daemon:
        daemon.stop()
    assert len({alarm["id"] for alarm in printed_alarms}) == len(printed_alarms)
    stored_alarms = read_journal_alarms(state_directory)
    assert {alarm["state"] for alarm in stored_alarms} == {"end"}
    assert any(alarm.get("interrupted") for alarm in stored_alarms)


def test_second_daemon_on_a_state_directory_is_rejected(tmp_path):
    site_path = write_site_file(tmp_path)
    with DaemonProcess(str(site_path)):
        assert_one_line_error(run_command("edge-daemon", "run", site_path), "in use by")


def test_alarms_raised_on_a_full_disk_are_committed_after_recovery(tmp_path, samples):
    with DaemonProcess(str(write_site_file(tmp_path))) as daemon:
        # A file size limit of one byte simulates a full disk.
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (1, -1))
        send_datagrams(daemon.url, pack_frames(samples, 200))
        wait_until(lambda: len(filter_alarm_starts(daemon.records)) == 3)
        wait_until(lambda: ("evidence_lost", "open") in get_daemon_faults(daemon))

        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        wait_until(lambda: ("journal_failing", "clear") in get_daemon_faults(daemon))
        daemon.stop()

    printed_alarms = filter_alarm_starts(daemon.records)
    stored_alarms = read_journal_alarms(tmp_path / "state")
    assert not any(alarm["journalled"] for alarm in printed_alarms)
    assert [alarm["id"] for alarm in stored_alarms] == [alarm["id"] for alarm in printed_alarms]
    assert all(alarm["state"] == "end" for alarm in stored_alarms)


def test_detection_runs_if_the_state_directory_cannot_be_created(samples):
    with DaemonProcess("--feed=udp://127.0.0.1:0", "--state=/proc/dasedge") as daemon:
        send_datagrams(daemon.url, pack_frames(samples, 200))
        assert daemon.stop()["alarms"] == 3
    assert ("journal_failing", "open") in get_daemon_faults(daemon)


def test_unwritten_queue_is_bounded_and_each_record_is_delivered_once(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_UNWRITTEN_RECORDS", 5)
    # A file at the directory's path prevents the journal from opening.
    state_path = tmp_path / "state"
    state_path.touch()
    journal = Journal(state_path, ["output"], 0)
    fault = {"type": "fault", "kind": "k", "state": "clear", "time": ""}
    journal.write([fault | {"message": str(index)} for index in range(8)])

    def deliver_next_record():
        (entry,) = journal.read_undelivered_entries("output")
        journal.mark_delivered("output", entry)
        return int(entry.record["message"])

    assert journal.dropped_count == 3
    assert [deliver_next_record() for _ in range(2)] == [3, 4]

    state_path.unlink()
    wait_until(lambda: not journal.error_message)
    assert [deliver_next_record() for _ in range(3)] == [5, 6, 7]
    assert journal.read_undelivered_entries("output") == []
    journal.close()


def test_operator_suppresses_a_zone_then_labels_and_exports_an_alarm(tmp_path, line):
    zones_toml = '[[zones]]\nname = "=dig"\nfrom_m = 0\nto_m = 300\n'
    zones_toml += '[[zones]]\nname = "path"\nfrom_m = 300\nto_m = 600\n'
    site_path = write_site_file(tmp_path, zones_toml, **PERIMETER_SITE_OPTIONS)
    state_directory = tmp_path / "state"

    def run_alarms(*options):
        return run_command("edge-daemon", "alarms", "--state", state_directory, *options)

    # Only the zone that is not suppressed raises an alarm.
    with DaemonProcess(str(site_path)) as daemon:
        run_command("edge-daemon", "suppress", site_path, "--zone=path", "--minutes=5", check=True)
        daemon.send_blocks([line], rate_hz=1000, speed=15)
        daemon.stop()
    (alarm,) = filter_alarm_starts(daemon.records)
    assert alarm["label"] == "digging"
    assert alarm["zone"] == "=dig"
    assert alarm["notify"] is True

    # A scan of the evidence clip reproduces the alarm.
    clip_path = get_clip_path(state_directory, 1)
    scan_result = run_command("edge-daemon", "scan", clip_path, "--model=perimeter", "--json")
    (replayed_alarm,) = filter_alarm_starts(parse_records(scan_result.stdout))
    assert replayed_alarm["label"] == "digging"
    assert parse_time(replayed_alarm["time"]) == pytest.approx(parse_time(alarm["time"]), abs=1.1)
    assert read_clip(clip_path).start_s < alarm["start_s"]

    # A verdict also acknowledges the alarm.
    query_result = run_alarms("--only=unacknowledged", "--label=digging", "--json")
    assert len(parse_records(query_result.stdout)) == 1
    assert "acknowledged" in run_alarms("--verdict", 1, "true", "--note=@fence").stdout
    assert "No alarms" in run_alarms("--only=unacknowledged").stdout
    assert "No alarms" in run_alarms("--since=2999-01-01").stdout
    assert_one_line_error(run_alarms("--ack=7"), "no alarm 7")

    # The CSV file escapes text that a spreadsheet would interpret as a formula.
    csv_path = tmp_path / "alarms.csv"
    export_directory = tmp_path / "data"
    run_alarms("--csv", csv_path, "--export", export_directory)
    (row,) = csv.DictReader(csv_path.read_text("utf-8-sig").splitlines())
    assert row["id"] == "1"
    assert row["zone"] == "'=dig"
    assert row["note"] == "'@fence"

    data_set = open_data_set(export_directory, rate_hz=None, spacing_m=None)
    assert data_set.spacing_m == 5
    assert data_set.train[0].labels == {"digging"}


def test_escalation_notifies_and_clears_the_acknowledgement(tmp_path):
    events = [
        make_surface_event("walking", channel=6, start_s=1, duration_s=5, level_db=22),
        make_surface_event("digging", channel=6, start_s=6, duration_s=8, level_db=22),
    ]
    scene = SurfaceLine(12, seed=2).build_scene(15, events)
    blocks = (SampleBlock(samples, 10**18) for samples in scene.blocks())
    records = run_stream_processor(
        tmp_path / "other", blocks, channel_count=12, rate_hz=4000, model="events", spacing_m=10
    )
    initial_record, escalation_record = (
        record for record in filter_by_type(records, "alarm") if record["notify"]
    )
    assert initial_record["id"] == 1
    assert initial_record["label"] == "walking"
    assert escalation_record["id"] == 1
    assert escalation_record["label"] == "digging"

    journal = Journal(tmp_path, [], 0)
    journal.write([initial_record])
    journal.flush()
    Annotator(tmp_path).acknowledge_alarms([1])
    journal.write([initial_record | {"state": "update", "notify": False}])
    journal.flush()
    assert read_journal_alarms(tmp_path)[0]["acknowledged"]

    journal.write([escalation_record])
    journal.close()
    assert not read_journal_alarms(tmp_path)[0]["acknowledged"]
