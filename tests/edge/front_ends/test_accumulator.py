"""Test the evidence accumulator alone, and on `tunnel` sensors, where no network feeds it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge import Detector, load_model
from edge.front_ends.accumulator import accumulate_evidence, create_accumulator_state, release_hold
from edge.front_ends.perimeter_scorer import RULES_BY_LABEL
from edge.simulate.noise import generate_machinery_noise
from tests.helpers import REPOSITORY_ROOT, detect_alarms

RATE_HZ = 4000


def accumulate_impacts(impact_times_s, duration_s, explained_times_s=(), invalid_times_s=()):
    """Return the `digging` logit of one cell in each second."""
    state = create_accumulator_state(1)
    logits = [
        accumulate_evidence(
            state,
            RULES_BY_LABEL["digging"],
            is_active=np.array([time_s in impact_times_s]),
            elapsed_s=np.float32([time_s not in invalid_times_s]),
            is_explained=time_s in explained_times_s,
        )
        for time_s in range(duration_s)
    ]
    return np.concatenate(logits)


def test_evidence_raises_no_logit_after_a_gap_until_the_activity_recurs():
    state = create_accumulator_state(1)

    def advance_hop(is_active):
        rule = RULES_BY_LABEL["digging"]
        return accumulate_evidence(state, rule, np.array([is_active]), np.float32([1]))[0]

    assert [advance_hop(time_s % 20 == 0) for time_s in range(105)][-1] > 2
    release_hold(state)
    assert advance_hop(False) == -np.inf
    assert advance_hop(True) > 2


@pytest.mark.parametrize("interval_s", [20, 45, 60])
def test_evidence_of_sparse_impacts_is_held_between_them_and_then_ends(interval_s):
    logits = accumulate_impacts(range(0, 8 * interval_s, interval_s), 10 * interval_s)
    assert logits[: 3 * interval_s].max() < 0
    assert logits[5 * interval_s : 8 * interval_s].min() > 0
    assert logits[9 * interval_s :].max() == -np.inf


@given(st.lists(st.integers(0, 600), max_size=3))
def test_three_impacts_are_never_enough(impact_times_s):
    assert accumulate_impacts(impact_times_s, 601).max() < 0


def test_impacts_minutes_apart_do_not_accumulate():
    assert accumulate_impacts(range(0, 3600, 180), 3600).max() < 0


def test_passing_vehicles_discard_the_evidence():
    vehicle_times_s = {time_s for time_s in range(1200) if time_s % 30 > 25}
    assert accumulate_impacts(range(0, 1200, 30), 1200, vehicle_times_s).max() < 0


def test_evidence_is_retained_while_a_cell_has_no_data():
    impact_times_s = [0, 30, 60, 1000, 1030]
    assert accumulate_impacts(impact_times_s, 1031, invalid_times_s=range(70, 990))[-1] > 0


def simulate_drill_samples(duration_s, compute_level_db):
    """Return one sensor's noise and a drill, whose level is a function of time after 10 s."""
    times_s = np.arange(duration_s * RATE_HZ) / RATE_HZ
    tones = sum(np.sin(2 * np.pi * 180 * harmonic * times_s) / harmonic for harmonic in (1, 2, 3))
    amplitudes = 10 ** (compute_level_db(times_s - 10) / 20) * (times_s > 10)
    # The moving average makes each start and stop gradual, so that it is not a blow.
    cumulative = np.cumsum(np.pad(amplitudes, (1200, 0)))
    amplitudes = (cumulative[1200:] - cumulative[:-1200]) / 1200
    noise = generate_machinery_noise(np.random.default_rng(0), len(times_s), RATE_HZ)
    return (noise / noise.std() + tones / tones.std() * amplitudes)[:, None].astype(np.float32)


def detect_machinery(model, samples):
    return [alarm for alarm in detect_alarms(model, samples) if alarm.label == "machinery"]


@pytest.mark.parametrize("level_db", [15, 30])
@pytest.mark.parametrize(("run_s", "pause_s"), [(5, 10), (5, 5), (10, 10), (15, 10), (20, 10)])
def test_intermittent_drill_raises_one_alarm_within_90_seconds(tunnel, level_db, run_s, pause_s):
    samples = simulate_drill_samples(
        140, lambda times_s: np.where(times_s % (run_s + pause_s) < run_s, level_db, -np.inf)
    )
    alarms = detect_machinery(tunnel, samples)
    assert len({alarm.id for alarm in alarms}) == 1
    assert alarms[0].end_s < 10 + 90


@pytest.mark.parametrize(("run_s", "is_machine"), [(0, False), (5, True), (10, True)])
def test_sensor_floor_reports_a_detected_machine(tunnel, run_s, is_machine):
    samples = simulate_drill_samples(
        90, lambda times_s: np.where(times_s % 10 < run_s, 30, -np.inf)
    )
    detector = Detector(tunnel, RATE_HZ, channels=1)
    detector.push(samples)
    assert detector.floor.find_machine_cells().tolist() == [is_machine]


def test_bundle_without_accumulation_ignores_an_intermittent_drill():
    model = load_model(REPOSITORY_ROOT / "tests/stored/tunnel-format-3.dasedge")
    samples = simulate_drill_samples(140, lambda times_s: np.where(times_s % 25 < 15, 30, -np.inf))
    assert detect_machinery(model, samples) == []


@pytest.mark.parametrize("interval_s", [60, 120])
def test_regular_sources_of_20_seconds_raise_no_alarm(tunnel, interval_s):
    samples = simulate_drill_samples(
        900, lambda times_s: np.where(times_s % interval_s < 20, 30, -np.inf)
    )
    assert detect_machinery(tunnel, samples) == []


def test_drill_that_rises_by_2_db_a_minute_raises_an_alarm(tunnel):
    samples = simulate_drill_samples(900, lambda times_s: times_s / 30 - 20)
    assert detect_machinery(tunnel, samples)


def test_only_a_tunnel_bundle_without_accumulation_has_a_warning(tunnel):
    released_model = load_model(REPOSITORY_ROOT / "tests/stored/tunnel-format-3.dasedge")
    assert "machines that pause" in released_model.manifest.warning
    assert tunnel.manifest.warning is None
