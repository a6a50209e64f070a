"""The generated scenes and nuisances have their documented levels, extents and timing."""

from itertools import islice

import numpy as np
import pytest

from bench.harness.duty_cycle import generate_duty_cycle
from bench.perimeter import nuisance_sources, scene_sources
from bench.perimeter.streams import BLOCK_DURATION_S, LineFormat
from bench.perimeter.threats import CHANNEL_OFFSETS, ThreatSuite, compute_median_rms
from edge.core.stream import Gap
from edge.simulate.line_signals import apply_band_pass, compute_peak_rms

RATE_HZ = 250


class SyntheticSuite(ThreatSuite):
    """A suite whose only blow is a damped 40 Hz oscillation, so that it needs no recordings."""

    def __init__(self, spacing_m=5.0):
        self.rate_hz = RATE_HZ
        self.spacing_m = spacing_m
        times_s = np.arange(RATE_HZ)[:, None] / RATE_HZ
        self.blows = [np.sin(80 * np.pi * times_s) * np.exp(-20 * times_s - abs(CHANNEL_OFFSETS))]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def without_noise(monkeypatch):
    """Replace the scenes' white noise with zeros, which leaves only the source."""

    def iter_zeros(rng, line, duration_s):
        yield np.zeros((round(duration_s * line.rate_hz), line.channel_count), np.float32)

    monkeypatch.setattr(scene_sources, "iter_white_noise", iter_zeros)


def read_samples(stream):
    return np.concatenate(list(stream.blocks))


def to_db(amplitude_ratio):
    return 20 * np.log10(amplitude_ratio)


def measure_level_db(signal):
    """Return the peak level of `signal` over unit white noise, as the threat suite defines it."""
    noise = np.random.default_rng(1).standard_normal((60 * RATE_HZ, 1))
    return to_db(compute_peak_rms(signal, RATE_HZ) / compute_median_rms(noise, RATE_HZ)[0])


@pytest.mark.parametrize("is_periodic", [True, False])
def test_duty_cycle_durations_lie_in_their_ranges(rng, is_periodic):
    is_running = generate_duty_cycle(
        rng,
        run_range_s=(3, 10),
        pause_range_s=(20, 35),
        duration_s=300,
        rate_hz=100,
        is_periodic=is_periodic,
    )
    durations_s = np.diff(np.flatnonzero(np.diff(is_running, prepend=False))) / 100

    assert len(is_running) == 30_000
    assert is_running[0]
    assert np.all((durations_s[::2] >= 3) & (durations_s[::2] <= 10))
    assert np.all((durations_s[1::2] >= 20) & (durations_s[1::2] <= 35))
    assert (np.ptp(durations_s[::2]) == 0) == is_periodic


def test_sparse_blows_start_at_60_s_with_their_level_and_intervals(rng, without_noise):
    stream, truth = scene_sources.generate_sparse_trial(rng, 1, SyntheticSuite())
    signal = read_samples(stream)[:, truth.channel]
    loud_times_s = np.flatnonzero(abs(signal) > 0.3 * signal.max()) / RATE_HZ
    intervals_s = np.diff(loud_times_s)[np.diff(loud_times_s) > 1]

    assert measure_level_db(signal) == pytest.approx(25, abs=0.3)
    assert loud_times_s[0] == pytest.approx(60, abs=0.1)
    assert 390 < loud_times_s[-1] < 461
    assert np.all((intervals_s > 21) & (intervals_s < 69))


def test_ramp_rises_from_its_start_level_to_its_end_level(rng, without_noise, monkeypatch):
    monkeypatch.setattr(scene_sources, "RAMP_DB_PER_MINUTE", 10)
    stream, truth = scene_sources.generate_ramp_trial(rng, 0, SyntheticSuite())
    signal = read_samples(stream)[:, truth.channel]

    assert measure_level_db(signal[: 66 * RATE_HZ]) == pytest.approx(-5, abs=1.5)
    assert measure_level_db(signal) == pytest.approx(30, abs=1.5)


@pytest.mark.parametrize("trial_index", [0, 1])
def test_wide_engine_decays_over_200_m(rng, without_noise, trial_index):
    stream, truth = scene_sources.generate_wide_trial(rng, trial_index, SyntheticSuite(40.0))
    centre, distant = read_samples(stream)[:, [truth.channel, truth.channel + 5]].T

    assert measure_level_db(centre) == pytest.approx(30, abs=0.3)
    assert centre.std() / distant.std() == pytest.approx(np.e, rel=0.01)
    assert (np.corrcoef(centre, distant)[0, 1] > 0.999) == (trial_index == 0)


def test_high_band_bursts_have_their_level_and_duty_cycle(rng, without_noise):
    stream, truth = scene_sources.generate_high_band_trial(rng, 0, 5.0, has_bursts=True)
    signal = read_samples(stream)[:, truth.channel]

    assert np.count_nonzero(signal) == pytest.approx(45 * 0.065 * 2000, rel=0.02)
    assert signal[signal != 0].std() == pytest.approx(10, rel=0.1)
    assert apply_band_pass(signal, 2000, (220, 440)).std() > 0.95 * signal.std()


def test_narrow_source_is_3_to_5_m_wide_at_half_power(rng, without_noise):
    suite = SyntheticSuite(spacing_m=1.25)
    stream, truth = scene_sources.generate_narrow_trial(rng, 2, suite, is_engine=True)
    power = read_samples(stream).var(axis=0)

    assert power.argmax() == truth.channel
    assert truth.channel % 4 == 2
    assert 2 <= np.count_nonzero(power > power.max() / 2) <= 4


def test_fibre_trials_cover_every_offset_direction_and_noise_level(rng, without_noise, monkeypatch):
    monkeypatch.setattr(scene_sources, "START_S", 0)
    monkeypatch.setattr(scene_sources, "ACTIVITY_DURATION_S", 1)
    monkeypatch.setattr(scene_sources, "MATCH_TOLERANCE_S", 0)
    # All the power is at 50 Hz, so matching the noise from 8 to 94 Hz gives it a lower gain.
    clips = np.sin(np.pi * np.arange(200) / 10)[None, :, None] * np.arange(1, 12)

    variants = set()
    for trial_index in range(16):
        stream, truth = scene_sources.generate_fibre_trial(
            rng, trial_index, clips, has_pauses=False
        )
        edge_rms = read_samples(stream)[:, [truth.channel - 5, truth.channel + 5]].std(axis=0)
        variants.add((truth.channel % 4, edge_rms.argmin(), round(float(edge_rms.min()), 2)))

    assert len(variants) == 16
    assert {min_rms for _, _, min_rms in variants} == {1, round((86 / 500) ** 0.5, 2)}


def test_partial_rain_covers_1_km_at_its_level(rng):
    stream = nuisance_sources.generate_rain_stream(rng, 0, is_sudden=True, is_whole_line=False)
    blocks = list(islice(stream.blocks, nuisance_sources.START_S // BLOCK_DURATION_S + 2))
    dry_rms = apply_band_pass(blocks[0], RATE_HZ).std()
    wet_rms = apply_band_pass(blocks[-1], RATE_HZ).std(axis=0)
    plateau_rms = np.percentile(wet_rms, 85)

    assert 10 < to_db(plateau_rms / dry_rms) < 21
    assert np.sum(wet_rms > plateau_rms / 2) * stream.line.spacing_m == pytest.approx(1000, abs=80)


def test_train_traverses_the_whole_line(rng, monkeypatch):
    monkeypatch.setattr(nuisance_sources, "LONG_LINES", (LineFormat(RATE_HZ, 200.0, 12),))
    stream = nuisance_sources.generate_train_stream(rng, 0)
    is_loud = np.array([block.std(axis=0) > 3 for block in stream.blocks])

    assert not is_loud[[0, -1]].any()
    assert np.all(np.diff(is_loud.argmax(axis=0)) > 0)


def test_packet_loss_preserves_the_stream_duration(rng, monkeypatch):
    monkeypatch.setattr(nuisance_sources, "SHORT_LINES", (LineFormat(RATE_HZ, 5.0, 4),))
    items = list(nuisance_sources.generate_packet_loss_stream(rng, 0).blocks)
    gap_samples = sum(item.sample_count for item in items if isinstance(item, Gap))
    samples = np.concatenate([item for item in items if not isinstance(item, Gap)])

    assert gap_samples > 0
    assert gap_samples + len(samples) == nuisance_sources.HOLD_DURATION_S * RATE_HZ
    assert 0.005 < np.isnan(samples).mean() < 0.03


def test_rush_hour_raises_the_traffic_but_not_the_noise(rng):
    street = np.tile(np.float32([100, 0]), (1000, 1))
    stream = nuisance_sources.generate_rush_hour_stream(rng, street, median_rms=np.ones(2))
    first_block, *_, last_block = stream.blocks

    assert to_db(last_block[:, 0].mean() / first_block[:, 0].mean()) == pytest.approx(15, abs=0.1)
    assert last_block[:, 1].std() == pytest.approx(first_block[:, 1].std(), rel=0.1)
