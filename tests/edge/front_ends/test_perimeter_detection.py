"""Test the shipped `perimeter` model on simulated sustained sources, nuisances and data faults."""

import numpy as np
import pytest

from edge.simulate.line import NOISE_RMS_COUNTS, Line
from tests.helpers import (
    detect_alarm_positions,
    detect_alarms,
    expect_alarm_near,
    simulate_line_samples,
)

RATE_HZ = 250
LINE = Line(60, spacing_m=5.0, rate_hz=RATE_HZ, seed=3)


@pytest.mark.parametrize("level_db", [15, 35])
@pytest.mark.parametrize(
    ("kind", "label"),
    [
        ("spade", "digging"),
        ("excavator", "digging"),
        ("breaker", "machinery"),
        ("engine", "machinery"),
        ("boring", "machinery"),
    ],
)
def test_alarm_has_the_label_position_and_onset_of_the_source(perimeter, kind, label, level_db):
    samples = simulate_line_samples(LINE, 170, (kind, 150, 70, 60, level_db))

    alarms = detect_alarms(perimeter, samples, RATE_HZ, spacing_m=5)
    (alarm,) = (alarm for alarm in alarms if alarm.label == label and alarm.state == "end")
    assert alarm.position_m == pytest.approx(150, abs=15)
    assert alarm.start_s == pytest.approx(70, abs=12)
    # Accumulated evidence holds an alarm for 1.4 times an excavator's pause of up to 25 s.
    assert 115 < alarm.end_s < (170 if kind == "excavator" else 160)


def test_engine_stays_one_alarm_for_30_minutes_and_then_ends(perimeter):
    line = Line(24, spacing_m=5, rate_hz=RATE_HZ, seed=2)
    samples = simulate_line_samples(line, 1920, ("engine", 60, 30, 1800, 18))

    alarms = detect_alarms(perimeter, samples, RATE_HZ, spacing_m=5)
    assert {(alarm.id, alarm.label) for alarm in alarms} == {(1, "machinery")}
    assert alarms[-1].end_s == pytest.approx(1835, abs=15)


def test_engine_that_ramps_up_over_3_minutes_is_detected(perimeter):
    background = simulate_line_samples(LINE, 240)
    engine_signal = simulate_line_samples(LINE, 240, ("engine", 150, 0, 240, 25)) - background
    ramp_db = np.interp(np.arange(len(background)) / RATE_HZ, [20, 200], [-30, 0])
    samples = background + engine_signal * 10 ** (ramp_db[:, None] / 20)

    assert detect_alarm_positions(perimeter, samples, LINE) == [expect_alarm_near("machinery", 150)]


def test_digging_beside_an_engine_raises_a_separate_alarm(perimeter):
    samples = simulate_line_samples(
        LINE, 90, ("engine", 150, 10, 80, 20), ("hand digging", 160, 50, 30, 25)
    )
    assert detect_alarm_positions(perimeter, samples, LINE) == [
        expect_alarm_near("digging", 160),
        expect_alarm_near("machinery", 150),
    ]


def inject_packet_loss(samples):
    is_packet_lost = np.random.default_rng(0).random(len(samples) // 10) < 0.1
    is_lost = np.repeat(is_packet_lost, 10)
    is_lost[: len(is_lost) // 3] = False
    samples[is_lost, 20:] = np.nan


def inject_channel_gain_steps(samples):
    samples[len(samples) // 3 :, 10:25] *= 10
    samples[len(samples) // 2 :, 40] *= 10


def inject_temporary_gain_drop(samples):
    samples[len(samples) // 4 : len(samples) // 2] *= 0.05


def inject_gain_drift(samples):
    samples *= np.geomspace(1, 30, len(samples))[:, None]


@pytest.mark.parametrize(
    "inject_fault",
    [inject_packet_loss, inject_channel_gain_steps, inject_temporary_gain_drop, inject_gain_drift],
)
def test_persistent_data_fault_raises_no_alarm(perimeter, inject_fault):
    line = Line(60, spacing_m=5, rate_hz=1000, seed=3)
    samples = simulate_line_samples(line, 180)
    inject_fault(samples)
    assert detect_alarm_positions(perimeter, samples, line) == []


@pytest.mark.parametrize("event", [("rain", 0, 30, 150, 20), ("traffic", 150, 0, 180, 35)])
def test_rain_and_traffic_raise_no_alarm(perimeter, event):
    samples = simulate_line_samples(LINE, 180, event)
    assert detect_alarm_positions(perimeter, samples, LINE) == []


@pytest.mark.parametrize("channel_count", [8, 20, 40])
def test_digging_common_to_all_channels_of_a_short_line_is_detected(perimeter, channel_count):
    """A signal that is identical on every channel must not be removed as laser noise."""
    background = simulate_line_samples(LINE, 40)
    digging_signal = simulate_line_samples(LINE, 40, ("hand digging", 150, 10, 25, 30)) - background
    samples = background[:, :channel_count] + digging_signal[:, 30:31]

    alarms = detect_alarm_positions(perimeter, samples, LINE)
    assert {label for label, _ in alarms} == {"digging"}


@pytest.mark.parametrize(("kind", "label"), [("hand digging", "digging"), ("engine", "machinery")])
def test_source_is_detected_on_a_line_of_one_cell(perimeter, kind, label):
    line = Line(20, spacing_m=0.25, rate_hz=500, seed=2)
    samples = simulate_line_samples(line, 50, (kind, 2.5, 10, 40, 35))
    assert detect_alarm_positions(perimeter, samples, line) == [expect_alarm_near(label, 2.5)]


def test_digging_is_detected_when_two_of_three_channels_are_faded(perimeter):
    line = Line(180, spacing_m=1.6, rate_hz=RATE_HZ, seed=3)
    samples = simulate_line_samples(line, 40, ("hand digging", 150, 10, 30, 15))
    is_faded = np.arange(180) % 3 > 0
    samples[:, is_faded] += np.random.default_rng(0).normal(0, 8 * NOISE_RMS_COUNTS, (10_000, 120))
    assert detect_alarm_positions(perimeter, samples, line) == [expect_alarm_near("digging", 150)]

    # The centre channels of the cells are faded, so they alone must not be sufficient.
    decimated_line = Line(60, spacing_m=4.8, rate_hz=RATE_HZ)
    assert detect_alarm_positions(perimeter, samples[:, 1::3], decimated_line) == []
