"""Test that the shipped `perimeter` model detects and locates impacts on simulated lines.

The tests vary the line's geometry, the division into blocks, and faults in the data.
`test_perimeter_detection.py` covers sustained sources, and `test_perimeter_floor.py` the
noise floor.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge import DasedgeError, Detector
from edge.simulate.line import Line
from tests.helpers import (
    detect_alarm_positions,
    detect_alarms,
    expect_alarm_near,
    simulate_line_samples,
)

LINE = Line(120, spacing_m=5.0, rate_hz=500, seed=2)


@pytest.fixture(scope="module")
def digging_samples():
    """Return 36 s of `LINE`, with digging at 300 m from 6 s to 34 s."""
    return simulate_line_samples(LINE, 36, ("hand digging", 300, 6, 28, 20))


@pytest.mark.parametrize(
    ("channel_count", "spacing_m", "rate_hz"),
    [(1, 5, 1000), (7, 10, 250), (700, 1, 250), (313, 1.6, 1000), (52, 5.107, 625), (40, 8, 4321)],
)
def test_digging_is_located_for_any_line_geometry(perimeter, channel_count, spacing_m, rate_hz):
    line = Line(channel_count, spacing_m, rate_hz, seed=2)
    position_m = channel_count // 2 * spacing_m
    samples = simulate_line_samples(line, 30, ("hand digging", position_m, 4, 25, 20))

    alarms = detect_alarm_positions(perimeter, samples, line)
    assert alarms == [expect_alarm_near("digging", position_m)]


@pytest.mark.parametrize("position_m", [0, 155, 160, 595])
def test_digging_is_detected_at_line_ends_and_region_boundaries(perimeter, position_m):
    samples = simulate_line_samples(LINE, 30, ("hand digging", position_m, 4, 25, 18))

    alarms = detect_alarm_positions(perimeter, samples, LINE)
    assert alarms == [expect_alarm_near("digging", position_m)]


def test_separate_incidents_raise_separate_alarms(perimeter):
    events = [
        ("hand digging", 100, 3, 25, 35),
        ("excavator", 200, 3, 25, 22),
        ("walking", 450, 3, 25, 22),
    ]
    samples = simulate_line_samples(LINE, 30, *events)

    assert detect_alarm_positions(perimeter, samples, LINE) == [
        expect_alarm_near("digging", 100),
        expect_alarm_near("digging", 200),
        expect_alarm_near("walking", 450, tolerance_m=25),
    ]


@settings(max_examples=15)
@given(split_indices=st.sets(st.integers(0, 18_000), max_size=60))
def test_alarms_are_independent_of_block_boundaries(perimeter, digging_samples, split_indices):
    alarms = detect_alarms(perimeter, digging_samples, 500, split_indices, spacing_m=5)
    expected_alarms = detect_alarms(perimeter, digging_samples, 500, spacing_m=5)

    assert expected_alarms != []
    assert alarms == expected_alarms


def test_thread_pool_does_not_change_alarms(perimeter, digging_samples):
    # The line is repeated, so that it has several lanes.
    samples = np.tile(digging_samples, 10)
    with ThreadPoolExecutor(3) as pool:
        detector = Detector(perimeter, rate_hz=500, channels=1200, spacing_m=5)
        detector.map = pool.map
        alarms = detector.push(samples) + detector.finish()

    assert alarms == detect_alarms(perimeter, samples, 500, spacing_m=5)


def test_detection_is_independent_of_channel_gains_and_offset(perimeter, digging_samples):
    gains = 1e-9 * np.random.default_rng(0).lognormal(0, 0.5, LINE.channels)

    alarms = detect_alarm_positions(perimeter, digging_samples * gains + 1e-3, LINE)
    assert alarms == [expect_alarm_near("digging", 300)]


def inject_lost_fragments(samples):
    is_lost = np.random.default_rng(0).random(len(samples)) < 0.05
    samples[is_lost, :58] = np.nan
    samples[7000:7600, 40:] = np.nan


def inject_nan_channels(samples):
    samples[:, [10, 59, 62]] = np.nan
    samples[9000:, 90:100] = np.nan


def inject_zero_channels(samples):
    samples[:, [10, 59, 62]] = 0
    samples[9000:, 90:100] = 0
    samples[:6000, 20:24] = 0


def inject_gain_step(samples):
    samples[8000:] *= 10


def inject_single_channel_gain_step(samples):
    samples[8000:, 30] *= 10


def inject_offset_step(samples):
    samples[8000:] += 5000


def inject_laser_glitch(samples):
    samples[8000:8003] += 20_000 * np.random.default_rng(0).uniform(0.5, 2, samples.shape[1])


def inject_phase_slip(samples):
    samples[8000:, 30] += 30_000


@pytest.mark.parametrize(
    "inject_fault",
    [
        inject_lost_fragments,
        inject_nan_channels,
        inject_zero_channels,
        inject_gain_step,
        inject_single_channel_gain_step,
        inject_offset_step,
        inject_laser_glitch,
        inject_phase_slip,
    ],
)
def test_data_fault_neither_raises_nor_masks_an_alarm(perimeter, digging_samples, inject_fault):
    background_samples = simulate_line_samples(LINE, 36)
    threat_samples = digging_samples.copy()
    inject_fault(background_samples)
    inject_fault(threat_samples)

    assert detect_alarm_positions(perimeter, background_samples, LINE) == []
    threat_alarms = detect_alarm_positions(perimeter, threat_samples, LINE)
    assert threat_alarms == [expect_alarm_near("digging", 300)]


def test_digging_during_rain_raises_the_only_alarm(perimeter):
    samples = simulate_line_samples(
        LINE, 90, ("rain", 0, 10, 80, 12), ("hand digging", 300, 50, 30, 25)
    )
    assert detect_alarm_positions(perimeter, samples, LINE) == [expect_alarm_near("digging", 300)]


def test_digging_from_the_first_sample_stays_one_alarm_for_30_minutes(perimeter):
    line = Line(24, spacing_m=5, rate_hz=250, seed=2)
    samples = simulate_line_samples(line, 1800, ("hand digging", 60, 0, 1800, 18))

    alarms = detect_alarms(perimeter, samples, 250, spacing_m=5)
    assert {(alarm.id, alarm.label) for alarm in alarms} == {(1, "digging")}
    assert alarms[0].end_s < 12
    assert alarms[-1].end_s > 1790


@pytest.mark.parametrize(
    ("rate_hz", "spacing_m", "expected_message"),
    [(200, 5, "too low"), (500, None, "--spacing"), (500, 50, "outside")],
)
def test_unsupported_rate_or_spacing_is_rejected(perimeter, rate_hz, spacing_m, expected_message):
    with pytest.raises(DasedgeError, match=expected_message):
        Detector(perimeter, rate_hz, channels=10, spacing_m=spacing_m)
