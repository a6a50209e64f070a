"""Tests `edge.scan_recording`, and the conversion of scores to a DASCore Patch."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

import edge
from tests.edge.harness import write_clip_segments
from tests.helpers import EPOCH_S, run_command

START_TIME = datetime.fromtimestamp(EPOCH_S, timezone.utc)
ORIGIN_M = 7000


@pytest.fixture(scope="module")
def expected_alarms(line):
    alarms = edge.scan_recording("perimeter", line, rate_hz=1000, spacing_m=5)
    assert {alarm.label for alarm in alarms} == {"digging", "walking"}
    assert alarms[0].start_time is None
    return alarms


def create_patch(samples, start_index=0):
    """Return the samples of a 1 kHz line that starts at `ORIGIN_M`, from `start_index`."""
    dascore = pytest.importorskip("dascore")
    offsets = (start_index + np.arange(len(samples))).astype("timedelta64[ms]")
    coordinates = {
        "distance": ORIGIN_M + 5.0 * np.arange(samples.shape[1]),
        "time": np.datetime64(EPOCH_S, "s") + offsets,
    }
    return dascore.Patch(samples.T, coordinates, dims=("distance", "time")).set_units(distance="m")


def create_spool(samples, sample_ranges):
    patches = [create_patch(samples[start:stop], start) for start, stop in sample_ranges]
    return pytest.importorskip("dascore").spool(patches)


@pytest.mark.parametrize("source_kind", ["patch", "spool", "directory"])
def test_every_source_gives_the_same_alarms_with_absolute_times(
    tmp_path, line, expected_alarms, source_kind
):
    # Each part is too short for an alarm, and the parts are out of order.
    sample_ranges = [(start, min(len(line), start + 2000)) for start in range(0, len(line), 2000)]
    origin_m = ORIGIN_M
    if source_kind == "patch":
        source = create_patch(line)
    elif source_kind == "spool":
        source = create_spool(line, sample_ranges[::-1])
    else:
        write_clip_segments(tmp_path, line, 1000, 5, sample_ranges)
        source = tmp_path
        origin_m = 0

    alarms = edge.scan_recording("perimeter", source)
    for alarm, expected in zip(alarms, expected_alarms, strict=True):
        assert (alarm.label, alarm.position_m) == (expected.label, origin_m + expected.position_m)
        expected_time = START_TIME + timedelta(seconds=expected.end_s)
        assert abs(alarm.end_time - expected_time) < timedelta(milliseconds=2)


def test_gaps_and_overlaps_in_a_spool_are_reported(line, expected_alarms):
    faults = []
    spool = create_spool(line, [(0, 9000), (8000, len(line))])
    alarms = edge.scan_recording("perimeter", spool, on_fault=faults.append)
    assert [alarm.end_s for alarm in alarms] == [alarm.end_s for alarm in expected_alarms]
    assert [fault["kind"] for fault in faults] == ["overlap"]
    with pytest.warns(RuntimeWarning, match="1.000 s are missing"):
        edge.scan_recording("perimeter", create_spool(line, [(0, 3000), (4000, 9000)]))


def test_unusable_input_raises_an_error_that_names_its_cause(tmp_path, line):
    with pytest.raises(edge.DasedgeError, match=r"needs at least [\d.]+ s"):
        edge.scan_recording("perimeter", line[:100], rate_hz=1000, spacing_m=5)
    (tmp_path / "damaged.npz").write_text("not a clip")
    with pytest.raises(edge.DasedgeError, match="damaged"):
        edge.scan_recording("perimeter", tmp_path)


def test_scores_convert_to_a_patch_on_the_recordings_axes(line, expected_alarms):
    patch = edge.score_windows("perimeter", create_patch(line)).to_patch("digging")
    assert patch.dims == ("time", "distance")
    assert patch.get_array("time")[0] > np.datetime64(EPOCH_S, "s")
    peak_m = patch.get_array("distance")[np.nanmax(patch.data, axis=0).argmax()]
    (alarm,) = (alarm for alarm in expected_alarms if alarm.label == "digging")
    assert peak_m == pytest.approx(ORIGIN_M + alarm.position_m, abs=10)


def test_scan_prints_one_line_for_each_alarm_unless_updates_are_requested(tmp_path, samples):
    np.save(tmp_path / "a.npy", samples)
    arguments = ["edge-daemon", "scan", tmp_path / "a.npy", "--rate=4000"]
    output = run_command(*arguments).stdout
    assert output.count("#") == output.count("ALARM") == 3
    assert run_command(*arguments, "--updates").stdout.count("#") == 6
