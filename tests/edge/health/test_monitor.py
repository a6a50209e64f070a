"""Tests that the baseline reports each change for the worse, and accepts one only on request."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from edge.core.errors import CommissioningError
from edge.core.stream import Source
from edge.health.baseline import INCREMENTS_BAND, Baseline
from edge.health.channel_status import ChannelStatus
from edge.health.geometry import Geometry, list_channel_ranges
from edge.health.monitor import HealthMonitor
from edge.health.sampler import HealthSampler
from edge.pipeline.recording_pipeline import create_pipeline
from edge.recordings.recording import RecordingInfo
from edge.simulate.line import Line
from tests.helpers import simulate_line_samples

RATE_HZ = 250
CHANNEL_COUNT = 64


@cache
def _simulate_intact_line(rate_hz):
    samples = Line(CHANNEL_COUNT, 5, rate_hz, seed=1).scene(260).samples().astype(np.float32)
    return samples - samples.mean(axis=0)


def copy_intact_line(duration_s, rate_hz=RATE_HZ):
    return _simulate_intact_line(rate_hz)[: duration_s * rate_hz].copy()


def create_monitor(channel_count=CHANNEL_COUNT, rate_hz=RATE_HZ, spacing_m=5, baseline=None):
    geometry = Geometry(Source(0, channel_count, rate_hz, spacing_m), is_line=bool(spacing_m))
    bands = (INCREMENTS_BAND,)
    if baseline:
        return HealthMonitor(
            geometry, baseline.project_onto_stream(geometry, bands), is_broadband=True
        )
    return HealthMonitor(geometry, Baseline.create_empty(geometry, bands), is_broadband=True)


def run_monitor(monitor, samples):
    source = monitor.geometry.source
    sampler = HealthSampler(source.rate_hz, source.channel_count, is_wrapped_phase=False)
    return [monitor.process_sample(sample, []) for sample in sampler.push(samples, samples)]


def run_pipeline(model, samples, rate_hz, spacing_m=5, commission_s=None):
    """Return the health reports of `samples`, with a commissioning after `commission_s`."""
    info = RecordingInfo(Path("line"), rate_hz, samples.shape[1], len(samples), spacing_m)
    pipeline = create_pipeline(model, info)
    monitor = pipeline.health.monitor
    reports = []
    for step in pipeline.run_blocks(np.array_split(samples, len(samples) // rate_hz)):
        reports += step.health_reports
        if commission_s and reports and reports[-1].end_s >= commission_s:
            commission_s = None
            monitor.accept_baseline(monitor.measure_baseline().baseline)
    return reports


def get_fault_ranges(report):
    masks_by_kind = report.affected_channels.items()
    return {kind: list_channel_ranges(mask) for kind, mask in masks_by_kind if mask.any()}


def collect_fault_kinds(reports):
    return {kind for report in reports for kind in get_fault_ranges(report)}


def add_band_noise(samples, rate_hz, channels, level_db, start_s, stop_s):
    """Add noise from 5 to 100 Hz in place, at `level_db` above the line's nominal noise."""
    segment = samples[start_s * rate_hz : stop_s * rate_hz, channels]
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(segment.shape), axis=0)
    frequencies_hz = np.fft.rfftfreq(len(segment), 1 / rate_hz)
    spectrum[(frequencies_hz < 5) | (frequencies_hz > 100)] = 0
    noise = np.fft.irfft(spectrum, len(segment), axis=0)
    segment += noise * (20 * 10 ** (level_db / 20) / noise.std())


@pytest.mark.parametrize("seed", range(30))
def test_cut_is_detected_at_any_time_and_slope_after_the_first_start(seed):
    rng = np.random.default_rng(seed)
    cut_channel = int(rng.choice([0, rng.integers(8, 56)], p=[0.2, 0.8]))
    start_s = rng.uniform(6, 120)
    ramp_s = rng.choice([0.01, 1, 3, 20])
    depth_db = rng.choice([25, 30])

    samples = copy_intact_line(160)
    progress = np.clip((np.arange(len(samples)) / RATE_HZ - start_s) / ramp_s, 0, 1)
    samples[:, cut_channel:] *= 10 ** (-depth_db / 20 * progress)[:, None]
    reports = run_monitor(create_monitor(), samples)

    ((first_channel, stop_channel),) = get_fault_ranges(reports[-1])["fibre_cut"]
    assert abs(first_channel - cut_channel) <= 1
    assert stop_channel == CHANNEL_COUNT


def test_repair_of_a_test_cut_leaves_no_fault():
    samples = copy_intact_line(260)
    samples[20 * RATE_HZ : 50 * RATE_HZ, 30:] *= 0.03
    reports = run_monitor(create_monitor(), samples)
    assert "fibre_cut" in get_fault_ranges(reports[40])
    assert collect_fault_kinds(reports[60:]) == set()


@pytest.mark.parametrize(
    ("rate_hz", "channel_step", "channel_count"), [(500, 1, 64), (250, 2, 32), (500, 1, 50)]
)
def test_baseline_applies_by_distance_to_another_format(rate_hz, channel_step, channel_count):
    monitor = create_monitor()
    run_monitor(monitor, copy_intact_line(10))

    samples = copy_intact_line(10, rate_hz)
    samples[:, 20:40] = np.random.default_rng(0).normal(0, 30_000, (len(samples), 20))
    samples = samples[:, ::channel_step][:, :channel_count]
    monitor = create_monitor(channel_count, rate_hz, 5 * channel_step, monitor.baseline)
    statuses = run_monitor(monitor, samples)[-1].statuses

    expected_ranges = [[20 // channel_step, 40 // channel_step]]
    assert list_channel_ranges(statuses != ChannelStatus.VALID) == expected_ranges


@pytest.mark.parametrize(
    ("level_db", "stop_s", "expected_ranges"),
    [(20, 200, [[22, 42]]), (6, 200, None), (25, 100, None)],
    ids=["persistent", "small", "passing for 70 s"],
)
def test_only_persistent_in_band_noise_reduces_sensitivity(
    perimeter, level_db, stop_s, expected_ranges
):
    samples = copy_intact_line(140, rate_hz=1000)
    add_band_noise(samples, 1000, slice(22, 42), level_db, start_s=30, stop_s=stop_s)
    reports = run_pipeline(perimeter, samples, 1000, commission_s=8)

    assert get_fault_ranges(reports[-1]).get("reduced_sensitivity") == expected_ranges
    assert ("reduced_sensitivity" in collect_fault_kinds(reports)) == bool(expected_ranges)
    if stop_s == 200:
        assert np.median(reports[-1].loss_db[22:42]) == pytest.approx(level_db, abs=3)
    assert reports[-1].loss_db[:18].max() < 3


def test_machine_that_runs_at_the_first_start_is_listed_until_commissioned(perimeter):
    samples = simulate_line_samples(Line(64, 5, 500, seed=3), 70, ("engine", 160, 0, 70, 25))
    reports = run_pipeline(perimeter, samples, 500, commission_s=40)

    ((first_channel, stop_channel),) = get_fault_ranges(reports[30])["not_commissioned"]
    assert 26 <= first_channel <= 32 < stop_channel <= 39
    assert reports[30].is_unaccepted_loud[32]
    assert collect_fault_kinds(reports[45:]) == set()


@pytest.mark.parametrize("gain", [0.01, 100])
def test_sensor_that_is_broken_at_the_first_start_is_listed(gain):
    samples = np.random.default_rng(0).normal(0, 100, (30 * RATE_HZ, 4))
    samples[:, 2] *= gain
    report = run_monitor(create_monitor(4, spacing_m=None), samples)[-1]
    assert get_fault_ranges(report)["not_commissioned"] == [[2, 3]]
    assert np.flatnonzero(report.statuses).tolist() == [2]


def test_commissioning_lists_the_end_and_the_unused_and_loud_ranges():
    samples = copy_intact_line(10)
    samples[:, 5:10] = 0
    samples[:, 20:30] *= 30
    samples[:, 50:] *= 0.02
    monitor = create_monitor()
    run_monitor(monitor, samples)
    acceptance = monitor.measure_baseline()

    assert acceptance.end_channel == 50
    assert list_channel_ranges(~acceptance.baseline.is_used) == [[5, 10], [50, 64]]
    assert list_channel_ranges(acceptance.is_loud) == [[20, 30]]
    assert not acceptance.is_weak.any()


def test_fibre_that_is_repaired_beyond_its_commissioned_end_is_monitored_again():
    samples = copy_intact_line(80)
    samples[: 10 * RATE_HZ, 40:] = 0
    samples[60 * RATE_HZ :, 50:] = 0
    monitor = create_monitor()
    run_monitor(monitor, samples[: 10 * RATE_HZ])
    monitor.accept_baseline(monitor.measure_baseline().baseline)
    report = run_monitor(monitor, samples[10 * RATE_HZ :])[-1]
    assert get_fault_ranges(report) == {"fibre_cut": [[50, 64]]}


@pytest.mark.parametrize(
    ("amplitude", "expected_text"),
    [
        (0, "no channel carries"),
        (1, "no channel carries"),
        (6, "same white noise"),
        (32_000, "no channel carries"),
    ],
)
def test_commissioning_rejects_a_dark_line(amplitude, expected_text):
    monitor = create_monitor()
    run_monitor(monitor, copy_intact_line(10))
    shape = (10 * RATE_HZ, CHANNEL_COUNT)
    run_monitor(monitor, np.random.default_rng(0).integers(-amplitude, amplitude + 1, shape, "i2"))
    with pytest.raises(CommissioningError, match=expected_text):
        monitor.measure_baseline()


@pytest.mark.parametrize("cut_s", [0.3, 1.2, 2.2, 3.1, 4])
def test_cut_during_the_first_commissioning_is_its_end_or_a_fault(cut_s):
    samples = copy_intact_line(20)
    dark_samples = samples[round(cut_s * RATE_HZ) :, 34:]
    dark_rms = np.diff(samples, axis=0).std() / 60
    dark_samples[:] = np.random.default_rng(0).normal(0, dark_rms, dark_samples.shape)
    monitor = create_monitor()
    run_monitor(monitor, samples[: 5 * RATE_HZ])
    acceptance = monitor.measure_baseline()
    monitor.accept_baseline(acceptance.baseline)

    fault_ranges = get_fault_ranges(run_monitor(monitor, samples[5 * RATE_HZ :])[-1])
    assert acceptance.end_channel == 34 or fault_ranges == {"fibre_cut": [[34, 64]]}


@pytest.mark.parametrize("gain", [0.03, 30])
def test_commissioning_accepts_a_change_of_gain(gain):
    samples = copy_intact_line(40)
    samples[10 * RATE_HZ :] *= gain
    monitor = create_monitor()
    assert "fibre_cut" in get_fault_ranges(run_monitor(monitor, samples[: 20 * RATE_HZ])[-1])
    monitor.accept_baseline(monitor.measure_baseline().baseline)
    assert collect_fault_kinds(run_monitor(monitor, samples[20 * RATE_HZ :])) == set()


@pytest.mark.parametrize("period_s", [0.02, 0.93, 12.345, 123.4, 600])
def test_replay_is_detected_for_any_buffer_up_to_ten_minutes(period_s):
    samples = np.random.default_rng(0).normal(0, 20, (640 * RATE_HZ, 4)).astype(np.int16)
    start_index = 605 * RATE_HZ
    buffer = samples[start_index - round(period_s * RATE_HZ) : start_index]
    samples[start_index:] = np.resize(buffer, samples[start_index:].shape)
    reports = run_monitor(create_monitor(4, spacing_m=None), samples)

    is_invalid = np.array([report.statuses != ChannelStatus.VALID for report in reports])
    times_s = np.array([report.end_s for report in reports])
    assert not is_invalid[times_s < 605].any()
    assert is_invalid[times_s > 608].mean() > 0.9


@pytest.mark.parametrize("commission_s", [None, 6, 20, 60])
@pytest.mark.parametrize(
    ("pattern", "rate_hz", "spacing_m"),
    [
        ("street/090[2-5]*.npy", 625, 5.107),
        ("railway/1001.npy", 500, 1.5),
        ("railway/1007.npy", 500, 1.5),
    ],
)
def test_real_traffic_raises_no_fault(
    perimeter, real_data, pattern, rate_hz, spacing_m, commission_s
):
    samples = np.concatenate(
        [np.load(path) for path in sorted(real_data.glob(pattern))], dtype="f4"
    )
    reports = run_pipeline(perimeter, samples, rate_hz, spacing_m, commission_s)
    assert collect_fault_kinds(reports) == set()
