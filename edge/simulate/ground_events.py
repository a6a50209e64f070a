"""Simulates digging and walking as geophones record them, for training the `events` model.

These variants supplement the simpler signals of `event_sources.py`, which contain neither a single
impact without scraping nor footsteps on a resonant floor. Impacts and footsteps overlap in
frequency, duration and spread over the channels, because those properties depend on the site.
"""

import numpy as np

from edge.simulate import events
from edge.simulate.baseline_steps import BASELINE_STEP, simulate_baseline_step
from edge.simulate.event_sources import apply_response
from edge.simulate.events import CHANNEL_OFFSETS
from edge.simulate.forces import apply_peak_filter, generate_strike_times
from edge.simulate.ground import Ground, sample_log_uniform
from edge.simulate.noise import normalise_rms

# These are the probabilities that "digging" and "walking" use the variants in this module.
SINGLE_IMPACT_PROBABILITY = 0.7
RESONANT_FOOTSTEP_PROBABILITY = 0.55
SOIL_FOOTSTEP_PROBABILITY = 0.1
# These are the probabilities of the variations in `augment_impact`.
REBOUND_PROBABILITY = 0.2
REVERBERATION_PROBABILITY = 0.5
SINGLE_WAVEFORM_PROBABILITY = 0.35
# An impact is extended by this duration, so that it can contain its rebound and reverberation.
IMPACT_EXTENSION_S = 0.3


def synthesise_varied_waveforms(
    rng: np.random.Generator, kind: str, sample_count: int, rate_hz: float
) -> np.ndarray:
    """Synthesise one event, and sometimes use a geophone variant for digging or walking.

    The parameters and the result are those of `events.synthesise_event_waveforms`, except that
    `kind` can also be `BASELINE_STEP`.
    """
    if kind == BASELINE_STEP:
        return simulate_baseline_step(rng, sample_count, rate_hz)

    if kind == "digging" and rng.random() < SINGLE_IMPACT_PROBABILITY:
        impact = _simulate_soil_impact(rng, rate_hz, max_distance_m=40)
        impact = augment_impact(rng, impact, rate_hz)
        return repeat_impact(rng, impact, sample_count, rate_hz, interval_s=rng.uniform(1.2, 3))

    if kind == "walking":
        variant_draw = rng.random()
        if variant_draw < RESONANT_FOOTSTEP_PROBABILITY:
            signal = simulate_resonant_footsteps(rng, sample_count, rate_hz)
            return simulate_channel_signals(rng, signal, rate_hz)
        if variant_draw < RESONANT_FOOTSTEP_PROBABILITY + SOIL_FOOTSTEP_PROBABILITY:
            footstep = _simulate_soil_impact(rng, rate_hz, max_distance_m=5)
            interval_s = rng.uniform(0.4, 0.65)
            return repeat_impact(rng, footstep, sample_count, rate_hz, interval_s=interval_s)

    return events.synthesise_event_waveforms(rng, kind, sample_count, rate_hz)


def repeat_impact(
    rng: np.random.Generator,
    impact: np.ndarray,
    sample_count: int,
    rate_hz: float,
    interval_s: float,
) -> np.ndarray:
    """Repeat one impact, with random variation in time and amplitude.

    Args:
        rng: The random generator.
        impact: The waveforms of one impact, with shape (time, channel).
        sample_count: The number of time steps in the result.
        rate_hz: The sample rate.
        interval_s: The mean interval between impacts.

    Returns:
        An array of shape (time, channel), scaled by `events.normalise_peak_level`.
    """
    strike_times_s = generate_strike_times(
        rng, sample_count / rate_hz, interval_s, jitter_fraction=0.15
    )
    delay_s = rng.uniform(0.5, 0.9)

    waveforms = np.zeros((sample_count + len(impact), impact.shape[1]), np.float32)
    for start_s in strike_times_s + delay_s:
        start_index = min(sample_count, round(start_s * rate_hz))
        waveforms[start_index : start_index + len(impact)] += impact * rng.uniform(0.7, 1)
    return events.normalise_peak_level(waveforms[:sample_count], rate_hz)


def simulate_resonant_footsteps(
    rng: np.random.Generator, sample_count: int, rate_hz: float
) -> np.ndarray:
    """Simulate footsteps on a floor or a slab, whose lowest modes last until the next footstep.

    Returns:
        A signal of `sample_count` samples at `rate_hz`, with shape (time,) and unit RMS.
    """
    strike_times_s = generate_strike_times(
        rng, sample_count / rate_hz, interval_s=rng.uniform(0.45, 0.8), jitter_fraction=0.06
    )

    times_s = np.arange(round(1.2 * rate_hz))[:, None] / rate_hz
    mode_frequencies_hz = rng.uniform([12, 25, 45, 60, 90], [28, 55, 80, 130, 220])
    decay_times_s = rng.uniform([0.12, 0.06, 0.04, 0.03, 0.02], [0.45, 0.3, 0.2, 0.12, 0.07])
    modes = np.sin(2 * np.pi * mode_frequencies_hz * times_s) * np.exp(-times_s / decay_times_s)
    mode_amplitudes = 10 ** (rng.normal([0, -3, -2, -4, -10], 5) / 20)

    signal = np.zeros(sample_count + len(times_s))
    for start_index in np.rint(strike_times_s * rate_hz).astype(int):
        footstep_amplitudes = mode_amplitudes * rng.lognormal(0, 0.35, len(mode_frequencies_hz))
        heel_signal = modes @ footstep_amplitudes * rng.lognormal(0, 0.35)
        toe_delay_samples = round(rng.uniform(0.05, 0.15) * rate_hz)
        toe_signal = np.pad(heel_signal, (toe_delay_samples, 0))[: len(heel_signal)]
        stop_index = start_index + len(heel_signal)
        signal[start_index:stop_index] += heel_signal + toe_signal * rng.uniform(0, 0.7)

    # The level falls on both sides of the time at which the walker is nearest to the fibre.
    nearest_index = rng.uniform(0.3, 0.7) * sample_count
    time_from_nearest_s = np.abs(np.arange(sample_count) - nearest_index) / rate_hz
    attenuation_db = time_from_nearest_s * rng.uniform(0, 10)
    return normalise_rms(signal[:sample_count] * 10 ** (-attenuation_db / 20))


def augment_impact(rng: np.random.Generator, impact: np.ndarray, rate_hz: float) -> np.ndarray:
    """Randomise the properties of an impact that depend on the soil, the tool and the cable.

    Footsteps can also reverberate, and have the same waveform on every channel. If no impact did,
    the network would classify by those properties instead of by the interval between impacts.

    Args:
        rng: The random generator.
        impact: One impact, with shape (time, channel) for the channels of `CHANNEL_OFFSETS`.
        rate_hz: The sample rate.

    Returns:
        A longer array with shape (time, channel), in arbitrary units.
    """
    impact = np.pad(impact, ((0, round(IMPACT_EXTENSION_S * rate_hz)), (0, 0)))
    if rng.random() < REBOUND_PROBABILITY:
        delay_samples = round(rng.uniform(0.06, 0.3) * rate_hz)
        impact = impact + np.roll(impact, delay_samples, axis=0) * rng.uniform(0.1, 0.5)
    if rng.random() < REVERBERATION_PROBABILITY:
        impact = _add_reverberation(rng, impact, rate_hz)
    if rng.random() < SINGLE_WAVEFORM_PROBABILITY:
        impact = simulate_channel_signals(rng, impact[:, events.RADIUS_CHANNELS], rate_hz)
    return impact


def simulate_channel_signals(
    rng: np.random.Generator, signal: np.ndarray, rate_hz: float
) -> np.ndarray:
    """Spread `signal`, of shape (time,), over the channels, with or without propagation delays.

    Returns:
        An array of shape (time, channel), scaled by `events.normalise_peak_level`.
    """
    if rng.random() < 0.5:
        return events.simulate_propagation(rng, signal, rate_hz)
    # A slab moves as a rigid body, so the channels differ only in amplitude.
    channel_gains = np.exp(-np.abs(CHANNEL_OFFSETS) / sample_log_uniform(rng, 0.6, 5))
    return events.normalise_peak_level(np.outer(signal, channel_gains), rate_hz)


def _add_reverberation(rng: np.random.Generator, impact: np.ndarray, rate_hz: float) -> np.ndarray:
    """Add decaying scattered waves, which differ between channels, to `impact`, (time, channel)."""
    times_s = np.arange(len(impact))[:, None] / rate_hz
    decay_s = sample_log_uniform(rng, 0.03, 0.3)
    envelope = np.exp(-times_s / decay_s)
    # The gain is the reverberation's RMS amplitude over all time, relative to the direct wave's.
    gain = sample_log_uniform(rng, 0.3, 2)
    responses = rng.standard_normal(impact.shape) * envelope * gain / np.linalg.norm(envelope)
    responses[0] = 1
    return apply_response(impact, responses)


def _simulate_soil_impact(
    rng: np.random.Generator, rate_hz: float, max_distance_m: float
) -> np.ndarray:
    """Simulate one impact on soil within `max_distance_m` of the fibre, with shape (time, channel).

    The impact is one packet of surface waves, without scraping noise.
    """
    offsets_channels = CHANNEL_OFFSETS + rng.uniform(-0.5, 0.5)
    spacing_m = sample_log_uniform(rng, 1, 10)
    ground = Ground.generate_random(rng)
    response = ground.simulate_impulse_response(
        rng,
        axial_offsets_m=offsets_channels * spacing_m,
        lateral_offset_m=sample_log_uniform(rng, 1, max_distance_m),
        rate_hz=rate_hz,
    )
    return apply_peak_filter(
        response, rate_hz, peak_hz=sample_log_uniform(rng, 15, 130), sharpness=rng.uniform(1.5, 5)
    )
