"""Tests the edge loop and the public `Detector` end to end, with the shipped `tunnel` model.

The `samples` fixture holds 12 s of four sensors at 4 kHz, with three hammer impacts.
"""

import dataclasses
import doctest

import msgspec
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from edge import DasedgeError, Detector
from edge.core.stream import Gap, SampleBlock, Source, StreamStart
from edge.dsp.quantity import StrainRateConverter
from edge.loop import run_stream, split_streams
from edge.simulate.noise import generate_machinery_noise
from edge.simulate.tunnel import synthesise_tunnel_signal, tunnel_scene
from tests.helpers import REPOSITORY_ROOT, detect_alarms, list_alarm_starts, simulate_tunnel_samples

RATE_HZ = 4000


def simulate_impacts(times_s, duration_s):
    """Return one channel of white noise with a hammer impact at each of `times_s`."""
    rng = np.random.default_rng(1)
    signal = rng.standard_normal(round((duration_s + 1) * RATE_HZ))
    for time_s in times_s:
        start_index = round(time_s * RATE_HZ)
        impact = 15 * synthesise_tunnel_signal(rng, "hammer", RATE_HZ)
        signal[start_index : start_index + RATE_HZ] += impact
    return signal[: round(duration_s * RATE_HZ), None]


def list_impacts(scene):
    return [event for event in scene.truth if event.label == "hammer"]


def assert_all_impacts_detected(scene, alarms):
    alarm_starts = list_alarm_starts(alarms)
    for impact in list_impacts(scene):
        expected_start_s = pytest.approx(impact.start_s - 0.1, abs=0.15)
        assert (impact.channel, expected_start_s) in alarm_starts


def with_confirm_windows(model, window_count):
    """Return a copy of `model` that needs `window_count` successive hits to start an alarm."""
    tracking = msgspec.structs.replace(model.manifest.tracking, confirm_windows=window_count)
    manifest = msgspec.structs.replace(model.manifest, tracking=tracking)
    return dataclasses.replace(model, manifest=manifest)


def test_each_impact_raises_one_alarm_and_nuisances_raise_none(tunnel):
    scene = tunnel_scene(seed=7, duration_s=60)
    alarms = detect_alarms(tunnel, scene.samples())

    impacts = list_impacts(scene)
    for state in ("start", "end"):
        reports = [alarm for alarm in alarms if alarm.state == state]
        assert [alarm.id for alarm in reports] == list(range(1, len(impacts) + 1))
        for impact, alarm in zip(impacts, reports, strict=True):
            assert impact.matches_alarm(alarm)


@given(
    split_indices=st.sets(st.integers(0, 48000), max_size=40),
    rate_hz=st.sampled_from([RATE_HZ, 4410]),
)
def test_alarms_are_independent_of_block_boundaries(tunnel, samples, split_indices, rate_hz):
    expected_alarms = detect_alarms(tunnel, samples, rate_hz)
    assert expected_alarms
    assert detect_alarms(tunnel, samples, rate_hz, split_indices) == expected_alarms


@given(split_indices=st.sets(st.integers(0, 12_000), max_size=40))
def test_alarms_are_independent_of_block_boundaries_with_missing_samples(
    tunnel, samples, split_indices
):
    lossy_samples = samples[:12_000].astype("f4")
    lossy_samples[np.random.default_rng(0).random(len(lossy_samples)) < 0.2] = np.nan

    expected_alarms = detect_alarms(tunnel, lossy_samples)
    assert expected_alarms
    assert detect_alarms(tunnel, lossy_samples, split_indices=split_indices) == expected_alarms


def test_push_accepts_single_time_steps_from_reused_buffer(tunnel, samples):
    detector = Detector(tunnel, RATE_HZ, channels=4)
    buffer = np.empty((1, 4), "i2")
    alarms = []
    for row in samples[:8000]:
        buffer[0] = row
        alarms += detector.push(buffer)
    alarms += detector.finish()

    assert alarms
    assert alarms == detect_alarms(tunnel, samples[:8000])


@pytest.mark.parametrize(("gain", "offset"), [(1e-12, 0), (1e-6, 0), (1e4, 1e12), (-1, 0)])
def test_alarm_starts_are_independent_of_gain_and_offset(tunnel, samples, gain, offset):
    scaled_samples = samples.astype("f8") * gain + offset
    expected_starts = list_alarm_starts(detect_alarms(tunnel, samples))
    assert list_alarm_starts(detect_alarms(tunnel, scaled_samples)) == expected_starts


@pytest.mark.parametrize("rate_hz", [3200, 4001, 10_000, 44_100])
def test_impacts_are_detected_at_other_sample_rates(tunnel, samples, rate_hz):
    zero_mean_samples = samples - samples.mean(axis=0)
    resampled = scipy.signal.resample(zero_mean_samples, len(samples) * rate_hz // RATE_HZ)

    alarms = detect_alarms(tunnel, resampled, rate_hz)
    assert_all_impacts_detected(tunnel_scene(seed=3, duration_s=12), alarms)


def test_identical_sensors_raise_identical_alarms_in_every_lane(tunnel, samples):
    [(first_channel, start_s)] = list_alarm_starts(detect_alarms(tunnel, samples[:8000]))
    expected_starts = [(channel, start_s) for channel in range(first_channel, 600, 4)]

    tiled_samples = np.tile(samples[:8000], 150)
    assert sorted(list_alarm_starts(detect_alarms(tunnel, tiled_samples))) == expected_starts


@pytest.mark.parametrize("time_s", [0.02, 0.1, 1.78])
def test_impact_at_either_end_of_stream_is_detected(tunnel, time_s):
    alarms = detect_alarms(tunnel, simulate_impacts([time_s], duration_s=2))
    assert len(list_alarm_starts(alarms)) == 1


def test_repeated_impacts_extend_one_alarm(tunnel):
    signal = simulate_impacts(np.arange(0.5, 300, 0.9), duration_s=301)
    alarms = detect_alarms(tunnel, signal, spacing_m=5)

    assert {alarm.id for alarm in alarms} == {1}
    assert alarms[0].state == "start"
    assert alarms[1].state == "update"
    assert alarms[-1].state == "end"
    assert alarms[-1].end_s > 299
    assert alarms[0].position_m == 0


def test_alarm_requires_confirm_windows_successive_hits(tunnel):
    signal = simulate_impacts(range(1, 20), duration_s=21)
    assert len(list_alarm_starts(detect_alarms(with_confirm_windows(tunnel, 2), signal))) == 1
    assert not detect_alarms(with_confirm_windows(tunnel, 20), signal)


def test_stream_time_and_alarm_ids_continue_across_long_gap(tunnel):
    detector = Detector(tunnel, RATE_HZ)
    alarms = detector.push(simulate_impacts([1], duration_s=2))
    alarms += detector.skip(RATE_HZ * 86400)
    assert [alarm.state for alarm in alarms] == ["start", "end"]

    [alarm] = detector.push(simulate_impacts([0.1], duration_s=2))
    assert alarm.id == 2
    assert alarm.start_s == 86402


@pytest.mark.parametrize("packet_samples", [1, 10, 40, 200, 2000])
def test_packet_loss_raises_no_alarm(tunnel, packet_samples):
    rng = np.random.default_rng(packet_samples)
    channel_signals = [generate_machinery_noise(rng, 40_000, RATE_HZ) for _ in range(40)]
    background = np.stack(channel_signals, axis=1) + 500
    is_packet_lost = rng.random(40_000 // packet_samples) < 0.1
    background[np.repeat(is_packet_lost, packet_samples)] = np.nan

    assert detect_alarms(tunnel, background) == []


@pytest.mark.parametrize("packet_samples", [1, 40])
def test_impacts_are_detected_despite_packet_loss(tunnel, packet_samples, monkeypatch):
    # With this loss, one impact scores within 0.02 of the threshold, so the input must not vary.
    monkeypatch.setattr("edge.simulate.tunnel.DITHER_COUNTS", 0)
    lossy_samples = simulate_tunnel_samples(seed=5, duration_s=60).astype("f4")
    is_packet_lost = np.random.default_rng(0).random(len(lossy_samples) // packet_samples) < 0.05
    lossy_samples[np.repeat(is_packet_lost, packet_samples)] = np.nan

    alarms = detect_alarms(tunnel, lossy_samples)
    assert_all_impacts_detected(tunnel_scene(seed=5, duration_s=60), alarms)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stuck_value", [0, np.nan, np.inf, 3e38])
def test_stuck_sensor_raises_no_alarm_and_does_not_affect_other_sensors(
    tunnel, samples, stuck_value
):
    stuck_channel = np.random.default_rng(0).standard_normal((len(samples), 1)).astype("f4")
    stuck_channel[10_000:30_000] = stuck_value

    alarms = detect_alarms(tunnel, np.hstack([samples, stuck_channel]))
    assert list_alarm_starts(alarms) == list_alarm_starts(detect_alarms(tunnel, samples))


@pytest.mark.parametrize(
    ("run_detector", "expected_message"),
    [
        (lambda model: Detector(model, rate_hz=1000), "too low"),
        (lambda model: Detector(model, rate_hz=float("nan")), "rate"),
        (lambda model: Detector(model, RATE_HZ, channels=0), "channels"),
        (lambda model: Detector(model, RATE_HZ, channels=2, spacing_m=-1), "spacing"),
        (lambda model: Detector(model, RATE_HZ, 2).push(np.zeros((2, 100))), r"\(time, 2\)"),
        (lambda model: Detector(model, RATE_HZ).push(np.zeros(9, complex)), "real numbers"),
    ],
)
def test_invalid_argument_raises_descriptive_error(tunnel, run_detector, expected_message):
    with pytest.raises(DasedgeError, match=expected_message):
        run_detector(tunnel)


@pytest.mark.parametrize("page_name", ["python-api.md", "own-network.md"])
def test_python_api_examples_pass_doctest(tmp_path, monkeypatch, page_name):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)

    result = doctest.testfile(str(REPOSITORY_ROOT / "docs" / page_name), module_relative=False)
    assert result.attempted
    assert not result.failed


def test_split_streams_splits_at_every_start_even_with_equal_sources():
    source = Source(stream_id=1, channel_count=4, rate_hz=RATE_HZ)
    items = ["early", StreamStart(source), Gap(1), StreamStart(source), StreamStart(source), Gap(2)]

    streams = [
        (stream_source, list(stream_items)) for stream_source, stream_items in split_streams(items)
    ]
    assert streams == [(None, ["early"]), (source, [Gap(1)]), (source, []), (source, [Gap(2)])]


def test_run_stream_yields_strain_rate_and_alarms_and_passes_other_items_through(tunnel, samples):
    strain_rate = (samples - samples[0]).astype("f4")
    first_phase, second_phase = np.split(np.cumsum(strain_rate, axis=0, dtype="f8"), 2)
    items = [
        SampleBlock(first_phase, time_ns=7),
        "fault",
        SampleBlock(second_phase, time_ns=8),
        Gap(40),
    ]

    detector = Detector(tunnel, RATE_HZ, channels=4)
    first_step, other_item, second_step, gap_step, end_step = run_stream(
        items, StrainRateConverter("phase"), detector
    )

    assert first_step.item.time_ns == 7
    assert other_item == "fault"
    np.testing.assert_array_equal(second_step.item.samples, strain_rate[len(first_phase) :])
    assert gap_step.item == Gap(40)
    assert end_step.item is None

    detections = first_step.results + second_step.results + gap_step.results + end_step.results
    alarms = [alarm for detection in detections for alarm in detection.alarms]
    expected_starts = list_alarm_starts(detect_alarms(tunnel, strain_rate))
    assert expected_starts
    assert list_alarm_starts(alarms) == expected_starts
