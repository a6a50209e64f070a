"""Test that the noise floor and the streaming state of `perimeter` persist.

They must continue across gaps, daemon restarts and resumed scans, until a site is commissioned.
"""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from edge import Detector, load_model
from edge.front_ends.perimeter_scorer import AGE_UNIT_S
from edge.recordings.clip import read_clip
from edge.recordings.recording import FileOptions
from edge.scan import plan
from edge.scan.scan import Scan
from edge.simulate.line import Line
from edge.storage.clip_store import get_clip_path
from edge.storage.floor_store import FloorStore
from edge.testing.daemon_process import DaemonProcess
from tests.helpers import (
    REPOSITORY_ROOT,
    assert_one_line_error,
    detect_alarms,
    extract_alarm_fields,
    filter_alarm_starts,
    get_daemon_faults,
    parse_records,
    read_journal_alarms,
    run_command,
    simulate_line_samples,
    wait_until,
    write_site_file,
)

RATE_HZ = 250
LINE = Line(60, spacing_m=5.0, rate_hz=RATE_HZ, seed=3)
FORMAT_2_BUNDLE = REPOSITORY_ROOT / "tests/stored/perimeter-format-2.dasedge"


def slice_seconds(samples, start_s, stop_s=None):
    stop_index = None if stop_s is None else stop_s * RATE_HZ
    return samples[start_s * RATE_HZ : stop_index]


def write_line_site(directory, zones_toml="", model="perimeter"):
    """Write a site file for `LINE`, and return its path as a string."""
    return str(write_site_file(directory, zones_toml, feed="spacing_m = 5", models=f'"{model}"'))


def send_samples(daemon, samples):
    daemon.send_blocks([samples], RATE_HZ, speed=25)


def list_start_labels(records):
    """Return the label of each alarm that starts in `records`."""
    return [alarm["label"] for alarm in filter_alarm_starts(records)]


@pytest.fixture(scope="module")
def engine_samples():
    """Return 300 s of `LINE`, with an engine at 150 m from 20 s to the end."""
    return simulate_line_samples(LINE, 300, ("engine", 150, 20, 290, 22))


@pytest.mark.parametrize("gain", [0.03, 30])
def test_gain_step_does_not_end_a_machinery_alarm(perimeter, engine_samples, gain):
    samples = engine_samples.copy()
    samples[100 * RATE_HZ :] *= gain

    alarms = detect_alarms(perimeter, samples, RATE_HZ, spacing_m=5)
    assert {(alarm.id, alarm.label) for alarm in alarms} == {(1, "machinery")}
    assert alarms[-1].end_s > 295


def test_floor_persists_across_a_long_gap(perimeter, engine_samples):
    detector = Detector(perimeter, RATE_HZ, channels=60, spacing_m=5)
    detector.push(slice_seconds(engine_samples, 0, 60))
    assert detector.skip(RATE_HZ * 3600)[-1].state == "end"

    alarm = detector.push(slice_seconds(engine_samples, 60, 100))[0]
    assert alarm.state == "start"
    assert alarm.label == "machinery"
    assert alarm.start_s >= 3660


def commission_while_sending(daemon, site_path, samples):
    """Run `commission` while `samples` are sent at ten times real time, and return its output."""
    with ThreadPoolExecutor() as executor:
        future = executor.submit(run_command, "edge-daemon", "commission", site_path, check=True)
        daemon.send_blocks([samples], RATE_HZ, 10)
        return future.result().stdout


def test_engine_raises_an_alarm_after_each_restart_until_commissioned(tmp_path, engine_samples):
    site_path = write_line_site(tmp_path)
    state_directory = tmp_path / "state"

    with DaemonProcess(site_path) as daemon:
        send_samples(daemon, slice_seconds(engine_samples, 0, 50))
        # The sender restarts with a different gain.
        send_samples(daemon, slice_seconds(engine_samples, 50, 110) / 10)
        wait_until(lambda: list_start_labels(daemon.records) == ["machinery"] * 2)
        wait_until(lambda: any(state_directory.glob("floor-*.npz")))

    # The first daemon was killed, so this one restores a floor from a periodic save.
    with DaemonProcess(site_path) as daemon:
        send_samples(daemon, slice_seconds(engine_samples, 110, 150))
        wait_until(lambda: list_start_labels(daemon.records) == ["machinery"])
        output = commission_while_sending(
            daemon, site_path, slice_seconds(engine_samples, 150, 200)
        )
        loud_range = re.search(r"loud: channel (\d+) .* to channel (\d+)", output)
        assert int(loud_range[1]) < 30 < int(loud_range[2])
        send_samples(daemon, slice_seconds(engine_samples, 200, 240))
        daemon.stop()

    with DaemonProcess(site_path) as daemon:
        send_samples(daemon, slice_seconds(engine_samples, 240))
        summary = daemon.stop()
    assert summary["alarms"] == 0


def test_restored_floor_locates_a_machine_before_its_alarm_restarts(
    perimeter, engine_samples, tmp_path
):
    with closing(FloorStore(tmp_path)) as floor_store:
        first_detector = Detector(perimeter, RATE_HZ, channels=60, spacing_m=5)
        floor_store.attach_detector(first_detector, "phase")
        first_detector.push(slice_seconds(engine_samples, 0, 20))
        assert not floor_store.find_machine_channels(60).any()
        first_detector.push(slice_seconds(engine_samples, 20, 60))
        floor_store.release_detector(first_detector)

        second_detector = Detector(perimeter, RATE_HZ, channels=60, spacing_m=5)
        floor_store.attach_detector(second_detector, "phase")
        assert second_detector.push(slice_seconds(engine_samples, 60, 65)) == []
        has_machine = floor_store.find_machine_channels(60)

    assert has_machine[[0, 30, 59]].tolist() == [False, True, False]


def test_relearning_the_floor_ends_a_machinery_alarm(perimeter, engine_samples):
    detector = Detector(perimeter, RATE_HZ, channels=60, spacing_m=5)
    alarms = detector.push(slice_seconds(engine_samples, 0, 60))
    detector.relearn_floor()
    alarms += detector.push(slice_seconds(engine_samples, 60))

    assert alarms[-1].id == 1
    assert alarms[-1].state == "end"
    assert alarms[-1].end_s < 61


def test_corrupt_floor_file_opens_a_fault_and_digging_is_still_detected(tmp_path):
    site_path = write_line_site(tmp_path)
    samples = simulate_line_samples(LINE, 30, ("hand digging", 150, 2, 28, 20))
    with DaemonProcess(site_path) as daemon:
        send_samples(daemon, samples[:2500])
        daemon.stop()
    result = run_command("edge-daemon", "commission", site_path)
    assert_one_line_error(result, "no daemon is running")

    (floor_path,) = (tmp_path / "state").glob("floor-*.npz")
    floor_path.write_bytes(floor_path.read_bytes()[:500])

    with DaemonProcess(site_path) as daemon:
        send_samples(daemon, samples)
        wait_until(lambda: ("floor_lost", "open") in get_daemon_faults(daemon))
        commission_while_sending(daemon, site_path, Line(60, 5, RATE_HZ).scene(50).samples())
        wait_until(lambda: ("floor_lost", "clear") in get_daemon_faults(daemon))
        summary = daemon.stop()
    assert summary["alarms"] == 1


@pytest.mark.parametrize(("kind", "label"), [("spade", "digging"), ("engine", "machinery")])
def test_clip_includes_the_onset_and_reproduces_the_alarm(tmp_path, kind, label):
    with DaemonProcess(write_line_site(tmp_path)) as daemon:
        send_samples(daemon, simulate_line_samples(LINE, 110, (kind, 150, 60, 50, 22)))
        daemon.stop()

    (alarm,) = read_journal_alarms(tmp_path / "state")
    clip_path = get_clip_path(tmp_path / "state", alarm["id"])
    assert 35 < read_clip(clip_path).start_s < 58

    result = run_command("edge-daemon", "scan", clip_path, "--model=perimeter", "--json")
    assert list_start_labels(parse_records(result.stdout)) == [label]


def test_zone_with_digging_but_not_machinery_produces_a_warning(tmp_path):
    labels_by_zone = {
        "digging-only": ["digging"],
        "both": ["digging", "machinery"],
        "footpath": ["walking"],
    }
    zones_toml = "".join(
        f'[[zones]]\nname = "{name}"\nchannels = [{channel}, {channel}]\nlabels = {labels}\n'
        for channel, (name, labels) in enumerate(labels_by_zone.items())
    )
    site_path = write_line_site(tmp_path, zones_toml)

    result = run_command("edge-daemon", "check", site_path)
    assert result.returncode == 0
    (warning_line,) = (line for line in result.stdout.splitlines() if line.startswith("WARN"))

    with DaemonProcess(site_path) as daemon:
        (warning,) = daemon.ready_record["warnings"]
    assert warning in warning_line
    assert "'digging-only' lists digging but not machinery" in warning


def test_format_2_bundle_reproduces_its_alarms_and_warns_of_its_limitations(tmp_path):
    line = Line(190, spacing_m=1.6, rate_hz=500, seed=2)
    samples = simulate_line_samples(line, 30, ("hand digging", 150, 6, 20, 20))

    alarms = detect_alarms(load_model(FORMAT_2_BUNDLE), samples, 500, spacing_m=1.6)
    alarm_fields = [
        (alarm.state, alarm.label, alarm.channel, alarm.start_s, alarm.end_s) for alarm in alarms
    ]
    assert alarm_fields == [
        ("start", "digging", 94, 5.056, 14.272),
        ("update", "digging", 94, 5.056, 19.392),
        ("update", "digging", 94, 5.056, 24.512),
        ("end", "digging", 94, 5.056, 27.584),
    ]
    assert alarms[-1].score == pytest.approx(0.9977, abs=0.001)

    with DaemonProcess(write_line_site(tmp_path, model=FORMAT_2_BUNDLE)) as daemon:
        assert "cannot detect steady signals" in daemon.ready_record["warnings"][0]

    recording_path = tmp_path / "a.npy"
    np.save(recording_path, samples)
    options = ["--rate=500", "--spacing=1.6", f"--model={FORMAT_2_BUNDLE}"]
    result = run_command("edge-daemon", "scan", recording_path, *options)
    assert "cannot detect" in result.stderr


def test_scan_resumed_after_every_chunk_restores_floor_and_streaming_state(
    tmp_path, monkeypatch, perimeter
):
    monkeypatch.setattr(plan, "MAX_CHUNK_LEVELS", 1)
    monkeypatch.setattr("edge.scan.tasks.TASK_BYTES", 1)
    line = Line(190, spacing_m=1.6, rate_hz=RATE_HZ, seed=3)
    samples = simulate_line_samples(
        line, 150, ("engine", 80, 20, 130, 22), ("spade", 220, 30, 110, 22)
    )
    recording_path = tmp_path / "a.npy"
    cache_directory = tmp_path / "cache"
    np.save(recording_path, samples)

    def scan_next_chunk():
        scan = Scan(
            perimeter,
            [recording_path],
            FileOptions(rate_hz=RATE_HZ, spacing_m=1.6),
            is_continuous=True,
            worker_count=2,
            cache_directory=cache_directory,
            on_progress=lambda _: scan.stop(),
        )
        return list(scan.iter_reports()), scan.resumed_task_count

    for interruption_count in itertools.count():
        reports, resumed_task_count = scan_next_chunk()
        assert resumed_task_count == interruption_count
        if reports[-2].get("kind") != "interrupted":
            break
    assert interruption_count > 4

    expected_alarms = detect_alarms(perimeter, samples, RATE_HZ, spacing_m=1.6)
    assert {alarm.label for alarm in expected_alarms} == {"digging", "machinery"}
    assert extract_alarm_fields(reports) == [vars(alarm) for alarm in expected_alarms]
    assert not any(cache_directory.iterdir())


def test_estimated_age_is_limited_to_21_seconds(perimeter):
    front_end = perimeter.manifest.front_end
    labels = perimeter.manifest.labels

    def create_constant_network(line_count, cell_count):
        """Return a network whose every output corresponds to an age of 60 s."""
        output_shape = (line_count, cell_count, front_end.count_network_outputs(labels))
        return lambda _: np.full(output_shape, 60 / AGE_UNIT_S, np.float32)

    floor = front_end.create_empty_floor(cell_count=5)
    hop_scorer = front_end.create_hop_scorer(labels, create_constant_network, floor, view_count=1)

    levels_db = np.zeros((1, front_end.hop_frames, *floor.floor_db.shape[1:]), np.float32)
    assert (hop_scorer(levels_db).ages_s == 21).all()
