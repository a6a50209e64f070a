"""Simulates the source signal of each class of the `events` model, before any propagation.

Each `simulate_*` function takes a random generator `rng`, a length `sample_count` and a sample rate
`rate_hz`. It returns a signal of shape (time,) in arbitrary units, which `events.py` spreads over
the adjacent channels.
"""

import math

import numpy as np

from edge.simulate.forces import apply_peak_filter, generate_impulses, generate_strike_times
from edge.simulate.ground import sample_log_uniform
from edge.simulate.noise import normalise_rms


def simulate_digging(rng: np.random.Generator, sample_count: int, rate_hz: float) -> np.ndarray:
    """Simulate a spade: low-frequency impacts, each followed by the noise of scraping soil."""
    impulses = _generate_periodic_impulses(
        rng, sample_count, rate_hz, interval_s=rng.uniform(0.9, 1.8)
    )
    impacts = apply_peak_filter(
        impulses, rate_hz, peak_hz=sample_log_uniform(rng, 30, 130), sharpness=rng.uniform(1, 3)
    )
    scraping_noise = _generate_noise_bursts(
        rng,
        impulses,
        rate_hz,
        decay_s=rng.uniform(0.2, 0.6),
        peak_hz=sample_log_uniform(rng, 150, 500),
    )
    return normalise_rms(impacts) + scraping_noise * sample_log_uniform(rng, 0.5, 2)


def simulate_knocking(rng: np.random.Generator, sample_count: int, rate_hz: float) -> np.ndarray:
    """Simulate sharp impacts on a hard object, which resonates briefly in four modes."""
    impulses = _generate_periodic_impulses(
        rng, sample_count, rate_hz, interval_s=sample_log_uniform(rng, 0.2, 0.9)
    )
    fundamental_hz = sample_log_uniform(rng, 140, 420)
    mode_frequencies_hz = fundamental_hz * np.cumprod([1, *rng.uniform(1.2, 1.9, 3)])
    resonance = _apply_resonances(
        rng, impulses, rate_hz, mode_frequencies_hz, decay_s=sample_log_uniform(rng, 0.004, 0.025)
    )
    impacts = apply_peak_filter(impulses, rate_hz, peak_hz=mode_frequencies_hz[0], sharpness=1)
    return normalise_rms(resonance) + rng.uniform(0, 0.7) * normalise_rms(impacts)


def simulate_watering(rng: np.random.Generator, sample_count: int, rate_hz: float) -> np.ndarray:
    """Simulate the dense impacts of water drops, whose level varies as the jet moves."""
    drop_rate_hz = sample_log_uniform(rng, 40, 400)
    drop_count = round(drop_rate_hz * sample_count / rate_hz)
    drop_times_s = rng.uniform(0, sample_count / rate_hz, drop_count)
    signal = generate_impulses(
        rng, drop_times_s, sample_count, rate_hz, level_std_db=rng.uniform(2, 6)
    )
    signal = apply_peak_filter(
        signal, rate_hz, peak_hz=sample_log_uniform(rng, 120, 600), sharpness=rng.uniform(0.7, 2)
    )

    # The level in decibels is the sum of a slow and a fast sinusoid.
    modulation_hz = rng.uniform([0.7, 2], [2, 5])
    phases_cycles = modulation_hz * np.arange(sample_count)[:, None] / rate_hz + rng.random(2)
    depths_db = rng.uniform([3, 1], [7, 3])
    return signal * 10 ** (np.sin(2 * np.pi * phases_cycles) @ depths_db / 20)


def simulate_shaking(rng: np.random.Generator, sample_count: int, rate_hz: float) -> np.ndarray:
    """Simulate a fence that oscillates, and whose mesh rattles at each extreme of the motion."""
    oscillation_hz = rng.uniform(1.8, 4.5)
    phases_rad = 2 * np.pi * (oscillation_hz * np.arange(sample_count) / rate_hz + rng.random())
    force = rng.standard_normal(sample_count)
    force *= 0.05 + np.abs(np.sin(phases_rad)) ** rng.uniform(3, 8)

    frame_signal = _apply_resonances(
        rng,
        force,
        rate_hz,
        mode_frequencies_hz=rng.uniform(15, 70, 3),
        decay_s=rng.uniform(0.04, 0.12),
    )
    mesh_signal = apply_peak_filter(
        force, rate_hz, peak_hz=sample_log_uniform(rng, 150, 600), sharpness=1.5
    )
    mesh_gain = sample_log_uniform(rng, 0.5, 2)
    return normalise_rms(frame_signal) + normalise_rms(mesh_signal) * mesh_gain


def simulate_walking(rng: np.random.Generator, sample_count: int, rate_hz: float) -> np.ndarray:
    """Simulate low-frequency footsteps, each of which is a heel impact and then a toe impact."""
    heel_impulses = _generate_periodic_impulses(
        rng, sample_count, rate_hz, interval_s=rng.uniform(0.35, 0.7)
    )
    toe_delay_samples = round(rng.uniform(0.06, 0.14) * rate_hz)
    force = heel_impulses + np.roll(heel_impulses, toe_delay_samples) * rng.uniform(0, 0.6)

    peak_hz = sample_log_uniform(rng, 25, 90)
    coda = _generate_noise_bursts(
        rng, heel_impulses, rate_hz, decay_s=rng.uniform(0.05, 0.15), peak_hz=peak_hz
    )
    impacts = apply_peak_filter(force, rate_hz, peak_hz, sharpness=rng.uniform(2, 4))
    return normalise_rms(impacts) + coda * rng.uniform(0, 0.6)


def simulate_machine(rng: np.random.Generator, sample_count: int, rate_hz: float) -> np.ndarray:
    """Simulate the harmonics and noise of a machine that starts within 1 s of the first sample."""
    running_times_s = np.arange(sample_count) / rate_hz - rng.uniform(-1, 1)
    ramp = np.clip(running_times_s / sample_log_uniform(rng, 0.2, 3), 0, 1)

    harmonics_hz = sample_log_uniform(rng, 15, 150) * np.arange(1, 7)
    phases_cycles = np.outer(running_times_s, harmonics_hz) + rng.random(6)
    amplitudes = rng.random(6) ** 2
    tones = normalise_rms(np.sin(2 * np.pi * phases_cycles) @ amplitudes)

    noise = apply_peak_filter(
        rng.standard_normal(sample_count),
        rate_hz,
        peak_hz=sample_log_uniform(rng, 10, 80),
        sharpness=2,
    )
    return (ramp + 1e-3) * (tones + normalise_rms(noise) * rng.uniform(0, 1))


def simulate_vehicle(rng: np.random.Generator, sample_count: int, rate_hz: float) -> np.ndarray:
    """Simulate low-frequency noise whose level peaks when a vehicle is nearest to the fibre."""
    # These times are relative to the closest approach, in units of half the signal's duration.
    relative_times = np.linspace(-1, 1, sample_count) + rng.uniform(-0.7, 0.7)
    envelope_width_s = rng.uniform(1.5, 5)
    envelope = 1 / (1 + (relative_times * sample_count / rate_hz / envelope_width_s) ** 2)
    return envelope * apply_peak_filter(
        rng.standard_normal(sample_count),
        rate_hz,
        peak_hz=sample_log_uniform(rng, 10, 60),
        sharpness=3,
    )


def _generate_periodic_impulses(
    rng: np.random.Generator, sample_count: int, rate_hz: float, interval_s: float
) -> np.ndarray:
    """Generate impulses about `interval_s` apart, with random variation in time and level."""
    times_s = generate_strike_times(rng, sample_count / rate_hz, interval_s, jitter_fraction=0.15)
    return generate_impulses(rng, times_s, sample_count, rate_hz, level_std_db=2)


def _generate_noise_bursts(
    rng: np.random.Generator, impulses: np.ndarray, rate_hz: float, decay_s: float, peak_hz: float
) -> np.ndarray:
    """Generate unit-RMS noise around `peak_hz`, which decays for `decay_s` after each impulse."""
    envelope = apply_response(impulses, np.linspace(1, 0, round(decay_s * rate_hz)))
    bursts = apply_peak_filter(
        envelope * rng.standard_normal(len(impulses)), rate_hz, peak_hz, sharpness=1.5
    )
    return normalise_rms(bursts)


def _apply_resonances(
    rng: np.random.Generator,
    force: np.ndarray,
    rate_hz: float,
    mode_frequencies_hz: np.ndarray,
    decay_s: float,
) -> np.ndarray:
    """Filter `force` through damped modes of random amplitude, with the time constant `decay_s`."""
    times_s = np.arange(round(5 * decay_s * rate_hz))[:, None] / rate_hz
    is_below_nyquist = mode_frequencies_hz < rate_hz / 2
    envelope = np.exp(-times_s / decay_s)
    modes = np.sin(2 * np.pi * mode_frequencies_hz * times_s) * envelope * is_below_nyquist
    amplitudes = rng.uniform(0.3, 1, len(mode_frequencies_hz))
    return apply_response(force, modes @ amplitudes)


def apply_response(signal: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolve `signal` with the impulse `response`, and keep the first `len(signal)` samples.

    Both arrays have shape (time,), or both have shape (time, channel).
    """
    fft_length = math.ceil((len(signal) + len(response)) / 512) * 512
    spectrum = np.fft.rfft(signal, fft_length, axis=0) * np.fft.rfft(response, fft_length, axis=0)
    return np.fft.irfft(spectrum, axis=0)[: len(signal)]
