"""Test the cascade that measures every channel, and the pooling of its powers into cells."""

from fractions import Fraction

import numpy as np
import pytest
import pywt
from hypothesis import given
from hypothesis import strategies as st

from edge.dsp import block_filter
from edge.dsp.cell_power import compute_channel_weights, compute_group_power, pool_channels
from edge.dsp.common_mode import remove_common_mode
from edge.dsp.increments import Differencer
from edge.dsp.resample import Resampler
from edge.dsp.screen import ScreeningCascade, can_include_resampler, compute_delay_samples

WAVELET = pywt.Wavelet("sym5")
TAPS = (tuple(WAVELET.dec_lo), tuple(WAVELET.dec_hi))
BANDS = tuple(range(1, 12))
RATE_HZ = 1000
FRAME_SAMPLES = 128


def create_cascade(ratio=Fraction(1)):
    return ScreeningCascade(
        TAPS, 6, BANDS, frame_coefficients=2, hop_frames=8, differencer=Differencer(), ratio=ratio
    )


def compute_frame_energy(signal):
    """Return the energy of the bands and then the octaves of `signal`, as (frame, 13)."""
    bands, octaves = create_cascade()(signal[:, None])
    band_energy = np.square(bands).reshape(-1, len(BANDS), 2).sum(axis=2)
    octave_energy = np.square(octaves).reshape(len(band_energy), -1, 2).sum(axis=1)
    return np.concatenate([band_energy, octave_energy], axis=1)


def generate_tone(frequency_hz):
    return np.sin(2 * np.pi * frequency_hz * np.arange(16_384) / RATE_HZ)


@pytest.mark.parametrize(
    ("frequency_hz", "expected_index"),
    [*((7.8125 * (band + 0.45), band - 1) for band in BANDS), (170, 11), (310, 12), (480, 12)],
)
def test_tone_has_the_highest_energy_in_its_band(frequency_hz, expected_index):
    mean_energy = compute_frame_energy(generate_tone(frequency_hz))[8:].mean(axis=0)
    assert mean_energy.argmax() == expected_index


def test_band_energy_of_noise_matches_pywavelets():
    noise = np.random.default_rng(0).standard_normal(1 << 18)
    packet = pywt.WaveletPacket(np.diff(noise), WAVELET, "periodization", maxlevel=6)
    nodes = packet.get_level(6, order="freq")
    expected_energy = np.array([2 * np.mean(np.square(nodes[band].data)) for band in BANDS])

    band_energy = compute_frame_energy(noise)[8:, : len(BANDS)].mean(axis=0)
    # The cascade also averages four samples, to suppress aliasing.
    average_gains = np.square(np.sinc(4 * (np.array(BANDS) + 0.5) / 128))
    errors_db = 10 * np.log10(band_energy / (expected_energy * average_gains))
    assert errors_db == pytest.approx(0, abs=1)


@pytest.mark.parametrize("frequency_hz", [210, 235, 265, 290, 470])
def test_high_tone_is_not_aliased_into_the_bands(frequency_hz):
    aliased_energy = compute_frame_energy(generate_tone(frequency_hz))[8:, : len(BANDS)].sum()
    alias_hz = abs(frequency_hz - 250 * round(frequency_hz / 250))
    true_energy = compute_frame_energy(generate_tone(alias_hz))[8:, : len(BANDS)].sum()
    assert aliased_energy < 0.003 * true_energy


def test_every_band_and_octave_responds_to_a_burst_in_the_same_frame():
    signal = np.zeros(4096)
    burst_start = 16 * FRAME_SAMPLES - compute_delay_samples(6) + 48
    signal[burst_start : burst_start + 32] = np.random.default_rng(0).standard_normal(32)
    assert set(np.nanargmax(compute_frame_energy(signal), axis=0)) == {16}


@given(st.lists(st.integers(1, 4095), max_size=6, unique=True))
def test_coefficients_are_independent_of_block_boundaries(split_indices):
    samples = np.random.default_rng(0).standard_normal((4096, 3))
    samples[1500:1600, 1] = np.nan
    cascade = create_cascade()
    block_outputs = [cascade(block) for block in np.split(samples, sorted(split_indices))]

    for expected, *outputs in zip(create_cascade()(samples), *block_outputs, strict=True):
        np.testing.assert_array_equal(np.concatenate(outputs), expected)


@pytest.mark.parametrize("rate_hz", [250, 500, 625, 1250, 2000, 2500, 10_000])
def test_included_resampler_equals_a_separate_one(rate_hz):
    ratio = Fraction(rate_hz, RATE_HZ)
    assert can_include_resampler(ratio)
    samples = np.random.default_rng(0).standard_normal((5 * rate_hz, 3))
    resampled = np.cumsum(Resampler(ratio, Differencer())(samples), axis=0, dtype=float)

    outputs = zip(create_cascade(ratio)(samples), create_cascade()(resampled), strict=True)
    for actual, expected in outputs:
        assert len(actual) == 4
        np.testing.assert_allclose(actual[1:], expected[1:], atol=1e-4)


def test_filtering_in_chunks_does_not_change_the_coefficients(monkeypatch):
    samples = np.random.default_rng(0).standard_normal((20_000, 3))
    samples[9000:9100, 1] = np.nan
    expected_outputs = create_cascade(Fraction(4))(samples)

    monkeypatch.setattr(block_filter, "CHUNK_VALUES", 1000)
    outputs = zip(create_cascade(Fraction(4))(samples), expected_outputs, strict=True)
    for actual, expected in outputs:
        np.testing.assert_array_equal(actual, expected)


def test_group_power_equals_the_power_after_removing_the_common_mode():
    rng = np.random.default_rng(0)
    laser_noise = 5 * rng.standard_normal((2, 8, 12, 1)) * rng.uniform(0.5, 2, 40)
    coefficients = (laser_noise + rng.standard_normal((2, 8, 12, 40))).astype(np.float32)
    pooling_matrix = np.tile(np.eye(3, dtype=np.float32), 4)
    residual = remove_common_mode(coefficients.reshape(2, -1, 40).copy(), 0.6)

    groups = [slice(index, None, 3) for index in range(3)]
    residual_power, total_power = compute_group_power(coefficients, groups, 0.6)
    expected_power = pooling_matrix @ np.square(residual).reshape(coefficients.shape)
    assert residual_power == pytest.approx(expected_power, abs=0.02)
    assert total_power == pytest.approx(pooling_matrix @ np.square(coefficients))


def test_group_power_compensates_for_missing_values_up_to_a_half():
    coefficients = np.ones((1, 2, 4, 1), np.float32)
    coefficients[0, 0, :2] = np.nan
    coefficients[0, 1, :3] = np.nan
    power, _ = compute_group_power(coefficients, [slice(4)], None)
    np.testing.assert_array_equal(power.ravel(), [4, np.nan])


def pool_power(power, cell_channels):
    return pool_channels(power, compute_channel_weights(power, cell_channels), cell_channels)


@pytest.mark.parametrize("source_channel", range(4))
@pytest.mark.parametrize("source_slice", [np.s_[:, :2], np.s_[3, :]], ids=["coloured", "brief"])
def test_source_has_the_same_power_on_any_channel_of_its_cell(source_channel, source_slice):
    power = np.ones((1, 8, 6, 8), np.float32)
    power[0, ..., source_channel][source_slice] += 100
    assert pool_power(power, 4).max(axis=(0, 1, 2)) == pytest.approx([26, 1])


@pytest.mark.parametrize(
    ("noise_power", "signal_power"),
    [
        ([1, 64, 1], [1, 1, 1]),
        ([400, 64, 1], [1, 1, 1]),
        ([1, 0, 1], [1, 0, 1]),
        ([1, 1e-2, 1], [1, 0, 1]),
        ([1, 1e-6, 1], [1, 0, 1]),
        ([1, np.nan, np.nan], [1, 1, 1]),
    ],
)
def test_faded_dead_or_missing_channel_does_not_mask_its_cell(noise_power, signal_power):
    power = np.tile(np.float32(noise_power), (1, 8, 2, 1))
    power[0, 3] += 10 * np.float32(signal_power)
    frame_power = pool_power(power, 3)[0, :, 0, 0]
    assert (frame_power[3] - frame_power[0]) / frame_power[0] > 4.99


def test_brief_source_does_not_restore_the_weight_of_a_faded_channel():
    power = np.tile(np.float32([1, 64, 1]), (1, 8, 2, 1))
    expected_weights = compute_channel_weights(power, 3)
    power[0, 3] += 1000
    assert compute_channel_weights(power, 3) == pytest.approx(expected_weights)
