"""Tests the alarms of vehicles, on synthetic footprints and on simulated and real samples."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge import load_model
from edge.alarms.traffic import BURST_VEHICLE_COUNT
from edge.pipeline.recording_pipeline import create_pipeline
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import RecordingInfo
from edge.simulate.line import Line
from edge.site.site_file import read_site
from tests.edge.alarms.site_harness import SiteHarness

RULES = [{"labels": ["vehicle", "vehicle_stop"], "severity": "warning"}]
BRAKING_M = [*range(300, 500, 14), 509, 520, 529, 536, 541, 544]


@given(st.floats(3, 35), st.sampled_from([-1, 1]))
def test_pass_is_one_alarm_with_its_speed_and_no_stop(speed_m_s, direction):
    positions_m = np.arange(5, 1995, speed_m_s)[::direction]
    harness = SiteHarness(rules=RULES).add_motion(*positions_m).add_silence(60)
    assert harness.list_fields("id", "label", notify=True) == [(1, "vehicle")]
    end_record = harness.records[-1]
    assert end_record["state"] == "end"
    assert end_record["speed_m_s"] == pytest.approx(direction * speed_m_s, abs=0.1)
    assert end_record["direction"] == ("increasing" if direction > 0 else "decreasing")
    assert 10 < len(end_record["track"]) <= 24


def test_vehicles_are_raised_only_where_they_are_named():
    zones = [
        {"name": "A", "from_m": 0, "to_m": 800},
        {"name": "B", "from_m": 800, "to_m": 1200, "labels": ["vehicle"]},
    ]
    harness = SiteHarness(zones=zones, rules=[{"severity": "critical"}])
    harness.add_motion(*range(0, 2000, 20)).add_silence(10)
    assert harness.list_fields("state", "position_m") == [("start", 800), ("end", 1200)]


def test_direction_follows_the_route_and_opposing_vehicles_stay_apart():
    harness = SiteHarness(rules=RULES, line={"marks": [[0, 1995], [399, 0]]})
    harness.add_motion(*([500 + 10 * hop, 1500 - 20 * hop] for hop in range(60))).finish()
    assert sorted(harness.list_fields("speed_m_s", state="end")) == [(-10,), (20,)]


def test_stop_is_raised_after_its_time_and_ends_when_the_vehicle_moves_on():
    harness = SiteHarness(rules=RULES, vehicles={"stop_s": 40}).add_motion(*BRAKING_M)
    assert harness.add_silence(39).list_fields("id", label="vehicle_stop") == []
    harness.add_silence(1).add_motion(*BRAKING_M[::-1])
    reports = harness.list_fields("state", "position_m", label="vehicle_stop")
    assert reports == [("start", 545), ("end", 545)]


@pytest.mark.parametrize(
    ("later_positions_m", "expected_count"),
    [([545 + hop**2 for hop in range(15)], 0), (range(5, 1995, 25), 1)],
    ids=["moves on", "another vehicle passes"],
)
def test_only_a_departure_cancels_a_stop(later_positions_m, expected_count):
    harness = SiteHarness(rules=RULES).add_motion(*BRAKING_M).add_silence(10)
    harness.add_motion(*later_positions_m).add_silence(20)
    assert len(harness.list_fields("id", label="vehicle_stop", state="start")) == expected_count


def test_track_that_resumes_after_an_insensitive_section_is_not_a_stop():
    harness = SiteHarness(rules=RULES).add_motion(*range(300, 500, 10)).add_silence(12)
    harness.add_motion(*range(620, 2000, 10)).add_silence(60)
    assert harness.list_fields("id", label="vehicle_stop") == []


@pytest.mark.parametrize(
    ("rules", "source", "expected_count"),
    [
        (RULES, ("walking", 78), 0),
        (RULES, ("walking", 90), 1),
        (RULES, ("digging", 78), 1),
        ([], ("walking", 78), 1),
    ],
)
def test_reported_tractor_hides_only_walking_at_its_position(rules, source, expected_count):
    harness = SiteHarness(rules=rules).add_motion(*range(300, 393, 3)).add_hits(source)
    assert len(harness.list_fields("id", label=source[0], state="start")) == expected_count


def test_lost_samples_are_not_a_stop():
    harness = SiteHarness(rules=RULES).add_motion(*range(300, 400, 3))
    harness.add_motion(None, is_interrupted=True).add_silence(60)
    assert harness.list_fields("label", "state") == [("vehicle", "start"), ("vehicle", "end")]


def test_busy_road_becomes_one_alarm_that_counts_its_vehicles():
    harness = SiteHarness(rules=RULES)
    for _ in range(500):
        harness.add_motion(*range(300, 500, 25)).add_silence(7)
    counts = [count for (count,) in harness.finish().list_fields("vehicle_count", state="end")]
    assert sum(counts) == 500
    assert BURST_VEHICLE_COUNT <= len(counts) < BURST_VEHICLE_COUNT + 10
    assert len(harness.records) < 3 * BURST_VEHICLE_COUNT


def detect_alarms(samples, rate_hz, spacing_m, block_count=1):
    """Return the alarms of `samples` on a site that has `RULES`."""
    info = RecordingInfo(Path("a"), rate_hz, samples.shape[1], len(samples), spacing_m)
    context = SiteContext(read_site(None, rules=RULES))
    pipeline = create_pipeline(load_model("perimeter"), info, context, should_check_health=False)
    steps = pipeline.run_blocks(np.array_split(samples, block_count))
    return [alarm for step in steps for alarm in step.alarms]


@pytest.mark.parametrize(
    ("kind", "speed_m_s", "expected_labels"),
    [
        ("car", -20, ["vehicle"]),
        ("stopping car", 10, ["vehicle", "vehicle_stop"]),
        ("idling car", 10, ["vehicle", "machinery", "vehicle_stop"]),
        ("crossing car", 6, ["vehicle"]),
        ("tractor", 0.6, ["machinery"]),
        ("rain", None, []),
    ],
)
def test_simulated_source_gets_its_labels_for_any_block_size(kind, speed_m_s, expected_labels):
    line = Line(90, 5, 250, seed=4)
    samples = line.scene(78, [line.event(kind, 250, 10, 60, 22, speed_m_s)]).samples()
    alarms = detect_alarms(samples, 250, 5)
    assert [alarm.label for alarm in alarms if alarm.state == "start"] == expected_labels
    assert detect_alarms(samples, 250, 5, block_count=37) == alarms
