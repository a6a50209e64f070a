"""Tests commissioning, acknowledgements and failure isolation on a running daemon."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import msgspec
import numpy as np
import pytest

from edge.alarms.arming import ArmingState
from edge.model.manifest import ChannelThreshold
from edge.service.coverage import Coverage
from edge.service.daemon import Daemon
from edge.service.sensitivity import list_desensitised_ranges
from edge.simulate.line import Line
from edge.site.channel_map import ChannelMap
from edge.site.settings import Site
from edge.site.site_file import read_site
from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import LOOPBACK_URL, PERIMETER_SITE_OPTIONS
from tests.helpers import (
    assert_one_line_error,
    filter_alarm_starts,
    pack_frames,
    parse_records,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)

RATE_HZ = 250
TABLES_TOML = """
[[zones]]
name = "Depot"
from_m = 100
to_m = 200

[prometheus]
port = 0
"""


def read_status(daemon):
    return json.load(urlopen(f"{daemon.ready_record['console'].rstrip('/')}/api/status"))


def test_commissioned_site_reports_its_end_and_then_its_loss_of_sensitivity(tmp_path):
    site_path = write_site_file(tmp_path, TABLES_TOML, **PERIMETER_SITE_OPTIONS)
    samples = Line(64, 5, RATE_HZ, seed=1).scene(200).samples()
    samples[:, 56:] = 0
    noise = np.random.default_rng(0).normal(0, 200, samples[70 * RATE_HZ :, 24:36].shape)
    samples[70 * RATE_HZ :, 24:36] += noise.astype(np.int16)

    with DaemonProcess(str(site_path), "--console=0") as daemon, ThreadPoolExecutor() as executor:
        assert_one_line_error(
            run_command("edge-daemon", "commission", site_path), "no usable samples"
        )
        assert not read_status(daemon)["commissioned"]

        future = executor.submit(run_command, "edge-daemon", "commission", site_path, "--json")
        daemon.send_blocks([samples], RATE_HZ, speed=15)
        wait_until(lambda: "reduced_sensitivity" in read_status(daemon)["faults"])
        status = read_status(daemon)
        metrics = urlopen(daemon.ready_record["prometheus"]).read().decode()
        daemon.stop()

    (record,) = parse_records(future.result().stdout)
    assert record["end_m"] == 275
    assert record["unused"] == [{"first": 56, "stop": 64, "from_m": 280, "to_m": 315}]
    changes = run_command("edge-daemon", "alarms", site_path, "--changes").stdout
    assert "Commissioned: the fibre ends at channel 55 (275 m)" in changes

    assert status["commissioned"]
    assert "fibre_cut" not in status["faults"]
    assert status["faults"]["reduced_sensitivity"].endswith("channel 35 (175 m), in Depot")
    losses_db = status["sensitivity_loss_db"]
    assert losses_db["Depot"] == pytest.approx(18, abs=4)
    assert losses_db[""] < 3
    assert f'dasedge_sensitivity_loss_db{{zone="Depot"}} {losses_db["Depot"]}' in metrics


def test_fault_that_becomes_worse_loses_its_acknowledgement(tmp_path):
    site_path = write_site_file(tmp_path, **PERIMETER_SITE_OPTIONS)
    samples = Line(64, 5, RATE_HZ, seed=1).scene(40).samples()
    samples[10 * RATE_HZ :, 50:] = 0
    samples[25 * RATE_HZ :, 42:] = 0
    first_samples, later_samples = np.split(samples, 2)

    with DaemonProcess(str(site_path), "--console=0") as daemon:
        send_datagrams(daemon.url, pack_frames(first_samples, rate_hz=RATE_HZ))
        wait_until(lambda: "fibre_cut" in read_status(daemon)["faults"])
        origin = daemon.ready_record["console"].rstrip("/")
        body = json.dumps({"faults": ["fibre_cut"], "operator": "guard"}).encode()
        urlopen(Request(f"{origin}/api/acknowledge", body, {"Origin": origin}))
        assert read_status(daemon)["acknowledged_faults"] == {"fibre_cut": "guard"}

        send_datagrams(
            daemon.url, pack_frames(later_samples, start_index=len(first_samples), rate_hz=RATE_HZ)
        )
        wait_until(lambda: "channel 42 " in read_status(daemon)["faults"]["fibre_cut"])
        assert read_status(daemon)["acknowledged_faults"] == {}


def test_status_lists_raised_thresholds_and_learnt_nuisances(perimeter):
    threshold = ChannelThreshold(label="digging", first_channel=4, last_channel=9, threshold=0.99)
    manifest = msgspec.structs.replace(
        perimeter.manifest,
        channel_thresholds=(threshold,),
        site_head_ranges=((20, 29),),
        line_channels=64,
    )
    ranges = list_desensitised_ranges([manifest], ChannelMap(Site(), None, 64, 5))
    assert [(entry["cause"], entry["from_m"], entry["to_m"]) for entry in ranges] == [
        ("raised_threshold", 20, 45),
        ("learnt_nuisance", 100, 145),
    ]
    assert list_desensitised_ranges([manifest], ChannelMap(Site(), None, 65, 5)) == []


@pytest.mark.parametrize(
    ("valid_fraction", "is_stall_expected"), [(1, True), (0.5, False), (0, False)]
)
def test_stall_is_detected_whatever_other_faults_are_open(valid_fraction, is_stall_expected):
    coverage = Coverage(ChannelMap(Site(), None, 4, None), now_s=0)
    statuses = np.array([0, 0, 0, 4], np.uint8)
    for now_s in range(1, 60):
        coverage.record_sample_arrival(now_s)
        coverage.record_scored_time(np.zeros(4), statuses, np.ones(4, bool), now_s)
        coverage.record_valid_time(valid_fraction)
    open_faults = dict.fromkeys(["not_watching", "dead_channels", "output_failing"], "message")
    assert (
        coverage.evaluate_coverage(60, ArmingState(), open_faults, True).is_stalled
        == is_stall_expected
    )


def test_detection_continues_after_a_maintenance_task_raises(tmp_path, samples):
    daemon = Daemon(read_site(None, feed={"url": LOOPBACK_URL}), tmp_path)
    daemon.request_reload(lambda: 1 / 0)

    def send_samples_and_stop():
        send_datagrams(daemon.feed_url, pack_frames(samples, 200))
        daemon.stop()

    records = []
    for record in daemon.run():
        records.append(record)
        if record.get("kind") == "maintenance_failing":
            assert "ZeroDivisionError" in record["message"]
            threading.Thread(target=send_samples_and_stop).start()
    assert len(filter_alarm_starts(records)) == 3
