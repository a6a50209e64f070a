"""Test `perimeter` on sources that are sparse, narrow, wide or high in frequency.

The waveforms are written here, and not taken from the simulator that the model was trained on.
"""

from contextlib import closing
from itertools import cycle

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import signal

from edge import Detector, load_model
from edge.front_ends.wide_source import find_wide_source_centres
from edge.simulate.line_signals import apply_band_pass, compute_peak_rms
from edge.storage.floor_store import FloorStore
from tests.helpers import REPOSITORY_ROOT, detect_alarms

RATE_HZ = 1000
START_S = 30


def generate_noise(duration_s, channel_count, rate_hz=RATE_HZ):
    shape = (duration_s * rate_hz, channel_count)
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def scale_to_level(waveform, level_db):
    """Scale `waveform` to `level_db` above the noise from 10 to 100 Hz."""
    return (
        waveform * np.sqrt(90 / 500) * 10 ** (level_db / 20) / compute_peak_rms(waveform, RATE_HZ)
    )


def generate_blows(duration_s, interval_s):
    times_s = np.arange(duration_s * RATE_HZ) / RATE_HZ - START_S
    elapsed_s = times_s % interval_s
    return np.sin(2 * np.pi * 45 * elapsed_s) * np.exp(-elapsed_s / 0.04) * (times_s > 0)


def generate_engine(duration_s):
    times_s = np.arange(duration_s * RATE_HZ) / RATE_HZ
    tones = sum(np.sin(2 * np.pi * 27 * harmonic * times_s) for harmonic in (1, 2, 3))
    noise = np.random.default_rng(1).standard_normal(len(times_s))
    waveform = tones + 3 * signal.sosfilt(
        signal.butter(2, (20, 70), "band", fs=RATE_HZ, output="sos"), noise
    )
    return waveform * (times_s > START_S)


def apply_attenuation(waveform, channel_count, centre_channel, decay_channels):
    gains = np.exp(-np.abs(np.arange(channel_count) - centre_channel) / decay_channels)
    return np.outer(waveform.astype(np.float32), gains.astype(np.float32))


def detect_starts(model, samples, spacing_m, rate_hz=RATE_HZ):
    """Return the label and the position of each alarm."""
    alarms = detect_alarms(model, samples, rate_hz, spacing_m=spacing_m)
    return [(alarm.label, alarm.position_m) for alarm in alarms if alarm.state == "start"]


@pytest.mark.parametrize("interval_s", [30, 60])
def test_sparse_blows_raise_one_alarm(perimeter, interval_s):
    blows = scale_to_level(generate_blows(430, interval_s), 25)
    samples = generate_noise(430, 20) + apply_attenuation(blows, 20, 10, 1.5)
    assert detect_starts(perimeter, samples, 5) == [("digging", pytest.approx(50, abs=10))]


def test_sparse_blows_accumulate_across_gaps(perimeter):
    """Each gap resets the network's streaming state, so the network sees only one blow."""
    blows = scale_to_level(generate_blows(360, 60), 25)
    samples = generate_noise(360, 20) + apply_attenuation(blows, 20, 10, 1.5)
    detector = Detector(perimeter, RATE_HZ, channels=20, spacing_m=5)
    alarms = []
    for minute in np.split(samples, 6):
        alarms += detector.push(minute[: 50 * RATE_HZ]) + detector.skip(10 * RATE_HZ)
    assert alarms[0].label == "digging"
    assert alarms[0].start_s > 180


def add_site_head(model, labels):
    """Return `model` with a site head that ignores `labels` on 20 of the line's 40 channels."""

    def open_stream(*arguments):
        network = model.open_stream(*arguments)
        padding = ((0, 0), (0, 0), (0, len(model.manifest.labels)))
        return lambda features: np.pad(network(features), padding, constant_values=-9)

    manifest = replace(
        model.manifest, site_head_ranges=((0, 19),), site_head_labels=(labels,), line_channels=40
    )
    return type(model)(manifest=manifest, open_stream=open_stream)


@pytest.mark.parametrize(("label", "expected_m"), [("machinery", [50, 150]), ("digging", [150])])
def test_site_head_hides_sparse_blows_only_if_it_scores_digging(perimeter, label, expected_m):
    blows = scale_to_level(generate_blows(360, 60), 25)
    samples = generate_noise(360, 40) + apply_attenuation(blows, 40, 10, 1.5)
    samples += apply_attenuation(np.roll(blows, 20 * RATE_HZ), 40, 30, 1.5)

    starts = detect_starts(add_site_head(perimeter, (label,)), samples, 5)

    assert sorted(position_m for _, position_m in starts) == pytest.approx(expected_m, abs=10)


def test_sparse_blows_accumulate_while_partitions_rotate(perimeter):
    """Under overload, each half of the line is analysed for 20 s at a time."""
    blows = scale_to_level(generate_blows(200, 7), 25)
    samples = generate_noise(200, 40) + apply_attenuation(blows, 40, 10, 1.5)
    detector = Detector(perimeter, RATE_HZ, channels=40, spacing_m=5)
    alarms = []
    for block, channels in zip(np.split(samples, 10), cycle([range(20), range(20, 40)])):
        for detection in detector.restart_run(channels):
            alarms += detection.alarms
        alarms += detector.push(block)

    assert alarms[0].label == "digging"
    assert alarms[0].position_m == pytest.approx(50, abs=10)


def test_floor_of_the_selective_front_end_is_converted(perimeter, tmp_path):
    engine = scale_to_level(generate_engine(100), 25)
    samples = generate_noise(100, 60) + apply_attenuation(engine, 60, 30, 1.5)

    def detect_labels(model, state_directory, block):
        detector = Detector(model, RATE_HZ, channels=60, spacing_m=5)
        state_directory.mkdir(exist_ok=True)
        with closing(FloorStore(state_directory)) as floor_store:
            floor_store.attach_detector(detector, "strain_rate")
            alarms = detector.push(block)
            floor_store.release_detector(detector)
        return {alarm.label for alarm in alarms}

    earlier, later = np.split(samples, [60 * RATE_HZ])
    old_model = load_model(REPOSITORY_ROOT / "tests/stored/perimeter-format-3.dasedge")
    assert "machinery" in detect_labels(old_model, tmp_path / "old", earlier)
    assert detect_labels(perimeter, tmp_path / "old", later) == {"machinery"}
    assert detect_labels(perimeter, tmp_path / "new", later) == set()


def test_alarms_are_independent_of_block_boundaries(perimeter):
    blows = scale_to_level(generate_blows(50, 2), 20)
    samples = generate_noise(50, 90) + apply_attenuation(blows, 90, 40, 3)
    alarms = detect_alarms(perimeter, samples, RATE_HZ, spacing_m=1.6)
    split_indices = np.sort(np.random.default_rng(0).integers(len(samples), size=200))
    assert alarms
    assert detect_alarms(perimeter, samples, RATE_HZ, split_indices, spacing_m=1.6) == alarms


def test_intermittent_engine_raises_one_alarm(perimeter):
    engine = scale_to_level(generate_engine(330), 25)
    engine *= np.arange(len(engine)) / RATE_HZ % 30 < 4
    samples = generate_noise(330, 20) + apply_attenuation(engine, 20, 10, 1.5)
    assert detect_starts(perimeter, samples, 5) == [("machinery", pytest.approx(50, abs=10))]


def test_engine_that_rises_by_1_db_a_minute_raises_an_alarm(perimeter):
    engine = scale_to_level(generate_engine(1800), -5)
    engine *= 10 ** (np.arange(len(engine)) / RATE_HZ / 60 / 20)
    samples = generate_noise(1800, 16) + apply_attenuation(engine, 16, 8, 1.5)
    assert detect_starts(perimeter, samples, 5)[0] == ("machinery", pytest.approx(40, abs=10))


@pytest.mark.parametrize("centre_channel", [40, 40.5, 41, 42, 43, 43.5])
def test_narrow_engine_is_detected_at_any_offset_within_a_cell(perimeter, centre_channel):
    engine = scale_to_level(generate_engine(70), 15)
    samples = generate_noise(70, 80) + apply_attenuation(engine, 80, centre_channel, 1.5)
    assert detect_starts(perimeter, samples, 1.25) == [("machinery", pytest.approx(52, abs=8))]


@pytest.mark.parametrize(("duty_fraction", "label"), [(1, "machinery"), (0.03, "digging")])
def test_source_above_200_hz_is_detected(perimeter, duty_fraction, label):
    times_s = np.arange(70 * 2000) / 2000 - START_S
    noise = np.random.default_rng(1).standard_normal(len(times_s))
    waveform = apply_band_pass(noise, 2000, (220, 440))
    waveform *= 10 / waveform.std() * ((times_s > 0) & (times_s / 2 % 1 < duty_fraction))
    samples = generate_noise(70, 20, rate_hz=2000) + apply_attenuation(waveform, 20, 10, 1.6)
    assert detect_starts(perimeter, samples, 5, 2000) == [(label, pytest.approx(50, abs=10))]


def test_engine_audible_over_a_kilometre_raises_one_alarm(perimeter):
    engine = scale_to_level(generate_engine(110), 30)
    samples = generate_noise(110, 240)
    samples += apply_attenuation(engine, 240, 130, decay_channels=20)
    assert detect_starts(perimeter, samples, 10) == [("machinery", pytest.approx(1300, abs=100))]


CELLS = np.arange(480)
PEAK_DB = 30 - 0.2 * np.abs(CELLS - 240)
PLATEAU_DB = 30.0 * (np.abs(CELLS - 240) < 100)


@pytest.mark.parametrize(
    ("excess_db", "high_band_db", "change_db", "expected_count"),
    [
        pytest.param(PEAK_DB, 0, 0, 5, id="machine"),
        pytest.param(30 - 0.002 * (CELLS - 240) ** 2, 0, 0, 0, id="rounded top"),
        pytest.param(PLATEAU_DB, 0, 0, 0, id="uniform over 1 km"),
        pytest.param(PEAK_DB, PEAK_DB - 8, 0, 0, id="shower of rain"),
        pytest.param(PEAK_DB, 0, 3, 0, id="not steady"),
    ],
)
def test_only_a_steady_low_frequency_peak_is_a_wide_source(
    excess_db, high_band_db, change_db, expected_count
):
    arrays = np.broadcast_arrays(excess_db, high_band_db, change_db, False)
    is_centre = find_wide_source_centres(*arrays)
    assert is_centre.sum() == expected_count
    assert (np.abs(CELLS[is_centre] - 240) <= 2).all()


@pytest.mark.parametrize("has_train", [False, True])
def test_train_at_the_end_of_the_line_is_not_a_wide_source(has_train):
    excess_db = PEAK_DB[240:]
    has_vehicle = has_train & (np.arange(len(excess_db)) < 10)
    is_centre = find_wide_source_centres(*np.broadcast_arrays(excess_db, 0, 0, has_vehicle))
    assert is_centre.any() != has_train


@pytest.mark.parametrize("step_db", [8, 14])
def test_gain_step_on_a_short_line_raises_no_alarm(perimeter, step_db):
    samples = generate_noise(300, channel_count=40)
    samples[120 * RATE_HZ :] *= 10 ** (step_db / 20)
    assert detect_starts(perimeter, samples, spacing_m=10) == []
