"""Simulates the force that each kind of source applies to the ground, before any propagation.

Each `simulate_*` function takes a random generator `rng`, a length `sample_count` and a sample rate
`rate_hz`, and returns the `Force` of a random source of its kind. The module also provides the
impulse trains and the filter from which the other simulators build their signals.
"""

from typing import NamedTuple

import numpy as np

from edge.simulate.ground import sample_log_uniform


class Force(NamedTuple):
    """The force of one source over time."""

    signal: np.ndarray
    """The force in arbitrary units, with shape (time,)."""
    strike_times_s: np.ndarray
    """The times of the distinct impacts. It is empty for a continuous source."""


def generate_impulses(
    rng: np.random.Generator,
    times_s: np.ndarray,
    sample_count: int,
    rate_hz: float,
    level_std_db: float,
) -> np.ndarray:
    """Generate a signal of shape (time,) that is zero except for impulses of random amplitude.

    Args:
        rng: The random generator.
        times_s: The time of each impulse. Times outside the signal are ignored.
        sample_count: The length of the signal.
        rate_hz: The sample rate.
        level_std_db: The standard deviation of the impulses' levels, whose mean is 0 dB.
    """
    indices = np.rint(times_s * rate_hz).astype(int)
    indices = indices[(indices >= 0) & (indices < sample_count)]
    levels_db = rng.normal(0, level_std_db, len(indices))

    signal = np.zeros(sample_count)
    np.add.at(signal, indices, 10 ** (levels_db / 20))
    return signal


def apply_peak_filter(
    signal: np.ndarray, rate_hz: float, peak_hz: float, sharpness: float
) -> np.ndarray:
    """Apply a circular, zero-phase band-pass filter, and return an array of the same shape.

    Args:
        signal: An array of shape (time,) or (time, channel).
        rate_hz: The sample rate.
        peak_hz: The frequency at which the gain is 1.
        sharpness: The slope far from `peak_hz`, in units of 6 dB per octave.
    """
    frequency_ratios = np.fft.rfftfreq(len(signal), 1 / rate_hz) / peak_hz
    gains = (2 * frequency_ratios / (1 + frequency_ratios**2)) ** sharpness
    return np.fft.irfft((np.fft.rfft(signal, axis=0).T * gains).T, len(signal), axis=0)


def generate_strike_times(
    rng: np.random.Generator, duration_s: float, interval_s: float, jitter_fraction: float
) -> np.ndarray:
    """Generate approximately periodic times in seconds, from 0.1 to `duration_s` - 0.1.

    Each interval differs from `interval_s` by a random fraction of at most `jitter_fraction`.
    """
    interval_count = int(2 * duration_s / interval_s) + 2
    intervals_s = interval_s * rng.uniform(1 - jitter_fraction, 1 + jitter_fraction, interval_count)
    times_s = 0.1 + np.cumsum(intervals_s) - intervals_s[0]
    return times_s[times_s < duration_s - 0.1]


def simulate_hand_digging(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate a pick or a hammer, whose mean interval between strikes is 1.1 to 2.9 s."""
    strike_times_s = generate_strike_times(
        rng,
        duration_s=sample_count / rate_hz,
        interval_s=rng.uniform(1.1, 2.9),
        jitter_fraction=rng.uniform(0.05, 0.35),
    )
    return simulate_impacts(rng, strike_times_s, sample_count, rate_hz)


def simulate_spade(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate a spade, which strikes once for each load, every 3 to 12 s, with optional pauses."""
    strike_times_s = generate_strike_times(
        rng,
        duration_s=sample_count / rate_hz,
        interval_s=rng.uniform(3, 12),
        jitter_fraction=rng.uniform(0.1, 0.3),
    )
    if rng.random() < 0.3:
        strike_times_s = insert_pauses(
            rng, strike_times_s, work_range_s=(40, 90), pause_range_s=(8, 25)
        )
    return simulate_impacts(rng, strike_times_s, sample_count, rate_hz)


def simulate_excavator(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate an excavator, whose engine runs continuously.

    In each cycle of 15 to 25 s, the bucket strikes two to four times, and later dumps its load.
    """
    duration_s = sample_count / rate_hz
    cycle_s = rng.uniform(15, 25)
    dump_offset_s = 0.6 * cycle_s
    times_by_cycle_s = []
    for cycle_start_s in generate_strike_times(rng, duration_s, cycle_s, jitter_fraction=0.1):
        dig_intervals_s = rng.uniform(1, 2.5, size=rng.integers(1, 4))
        dig_offsets_s = np.cumsum([0, *dig_intervals_s])
        times_by_cycle_s.append(cycle_start_s + np.append(dig_offsets_s, dump_offset_s))
    strike_times_s = np.concatenate(times_by_cycle_s)
    strike_times_s = strike_times_s[strike_times_s < duration_s]

    signal = generate_impulses(rng, strike_times_s, sample_count, rate_hz, level_std_db=2.5)
    signal += _generate_scraping_noise(
        rng, signal, rate_hz, decay_s=rng.uniform(0.4, 1.2), gain=rng.uniform(0.5, 1.5)
    )
    signal = apply_peak_filter(
        signal, rate_hz, peak_hz=sample_log_uniform(rng, 15, 60), sharpness=rng.uniform(1, 3)
    )

    engine_signal = (
        _generate_engine_tones(rng, sample_count, rate_hz) * signal.std() * rng.uniform(0.05, 0.4)
    )
    return Force(signal + engine_signal, strike_times_s)


def simulate_breaker(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate a breaker, which runs continuously or in long bursts.

    Its 6 to 28 impacts per second are too rapid to resolve, so it has no strike times.
    """
    impact_times_s = generate_strike_times(
        rng,
        duration_s=sample_count / rate_hz,
        interval_s=1 / rng.uniform(6, 28),
        jitter_fraction=rng.uniform(0, 0.1),
    )
    if rng.random() < 0.3:
        impact_times_s = insert_pauses(
            rng, impact_times_s, work_range_s=(6, 25), pause_range_s=(1, 6)
        )

    signal = generate_impulses(
        rng, impact_times_s, sample_count, rate_hz, level_std_db=rng.uniform(0.5, 2)
    )
    signal = apply_peak_filter(
        signal, rate_hz, peak_hz=sample_log_uniform(rng, 20, 130), sharpness=rng.uniform(1, 5)
    )
    return Force(signal, strike_times_s=np.empty(0))


def simulate_engine(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate an engine: harmonics of its firing rate and noise, filtered by its mounts."""
    noise = sample_log_uniform(rng, 0.1, 3) * rng.standard_normal(sample_count)
    signal = _generate_engine_tones(rng, sample_count, rate_hz) + noise
    signal = apply_peak_filter(
        signal, rate_hz, peak_hz=sample_log_uniform(rng, 20, 110), sharpness=rng.uniform(0, 4)
    )
    return Force(signal, strike_times_s=np.empty(0))


def simulate_boring(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate an auger: grinding noise that its rotation modulates, and its engine's tones."""
    revolutions = np.arange(sample_count) / rate_hz * rng.uniform(0.2, 2)
    peak_hz = sample_log_uniform(rng, 15, 90)
    grinding_noise = apply_peak_filter(
        rng.standard_normal(sample_count), rate_hz, peak_hz, sharpness=rng.uniform(2, 6)
    )
    depth = rng.uniform(0, 0.5)
    grinding_noise *= (1 + depth * np.sin(2 * np.pi * revolutions)) / grinding_noise.std()

    engine_gain = rng.uniform(0, 1)
    signal = grinding_noise + engine_gain * _generate_engine_tones(rng, sample_count, rate_hz)
    return Force(signal, strike_times_s=np.empty(0))


def simulate_air_pick(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate bursts of rapid impacts. The strike times are the start and end of each burst."""
    impact_rate_hz = rng.uniform(12, 30)
    duration_s = sample_count / rate_hz

    times_by_burst_s = []
    strike_times_s = []
    burst_start_s = 0.1
    while burst_start_s < duration_s - 0.5:
        burst_end_s = min(duration_s - 0.1, burst_start_s + rng.uniform(0.8, 3.2))
        times_by_burst_s.append(np.arange(burst_start_s, burst_end_s, 1 / impact_rate_hz))
        strike_times_s += [burst_start_s + 0.1, burst_end_s - 0.1]
        burst_start_s = burst_end_s + rng.uniform(0.6, 2)

    # The empty list keeps the concatenation valid if `duration_s` is too short for any burst.
    impact_times_s = np.concatenate([[], *times_by_burst_s])
    signal = generate_impulses(rng, impact_times_s, sample_count, rate_hz, level_std_db=2)
    signal = apply_peak_filter(
        signal, rate_hz, peak_hz=sample_log_uniform(rng, 50, 150), sharpness=1
    )
    return Force(signal, np.array(strike_times_s))


def simulate_footsteps(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate walking on soil, gravel or a resonant slab. The strike times are the heels'."""
    strike_times_s = generate_strike_times(
        rng,
        duration_s=sample_count / rate_hz,
        interval_s=rng.uniform(0.38, 0.85),
        jitter_fraction=rng.uniform(0.02, 0.1),
    )
    signal = generate_impulses(
        rng, strike_times_s, sample_count, rate_hz, level_std_db=rng.uniform(1, 4)
    )
    toe_delay_samples = round(rng.uniform(0.06, 0.14) * rate_hz)
    signal += np.roll(signal, toe_delay_samples) * rng.uniform(0, 0.6)

    if rng.random() < 0.5:
        # A slab or a boardwalk resonates after each footstep.
        signal += np.convolve(signal, _generate_slab_response(rng, rate_hz))[:sample_count]
    elif rng.random() < 0.6:
        # Gravel or undergrowth adds noise that continues between footsteps.
        noise_gain = signal.std() * rng.uniform(0.3, 2)
        surface_noise = apply_peak_filter(
            rng.standard_normal(sample_count),
            rate_hz,
            peak_hz=sample_log_uniform(rng, 12, 40),
            sharpness=4,
        )
        signal += noise_gain * surface_noise * 2

    signal = apply_peak_filter(
        signal, rate_hz, peak_hz=sample_log_uniform(rng, 15, 80), sharpness=rng.uniform(1, 4)
    )
    return Force(signal, strike_times_s)


def simulate_knock(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate one or two isolated impacts, such as those of a dropped object or a slammed door."""
    first_strike_s = rng.uniform(0.1, 0.5) * sample_count / rate_hz
    strike_times_s = first_strike_s + np.array([0, sample_log_uniform(rng, 0.2, 15)])
    strike_count = rng.integers(1, 3)
    return simulate_impacts(rng, strike_times_s[:strike_count], sample_count, rate_hz)


def simulate_pump(rng: np.random.Generator, sample_count: int, rate_hz: float) -> Force:
    """Simulate a steady machine, which ramps up at the signal's start and down at its end."""
    times_s = np.arange(sample_count) / rate_hz
    ramp = np.minimum(times_s, times_s[-1] - times_s) / sample_log_uniform(rng, 0.05, 3)
    signal = _generate_engine_tones(rng, sample_count, rate_hz)
    signal += rng.uniform(0, 1) * rng.standard_normal(sample_count)
    return Force(signal * np.clip(ramp, 0, 1), strike_times_s=np.empty(0))


def simulate_impacts(
    rng: np.random.Generator, strike_times_s: np.ndarray, sample_count: int, rate_hz: float
) -> Force:
    """Simulate a hand tool that strikes at `strike_times_s`, and that may scrape or bounce."""
    signal = generate_impulses(
        rng, strike_times_s, sample_count, rate_hz, level_std_db=rng.uniform(0.5, 2.5)
    )
    if rng.random() < 0.3:
        signal += _generate_scraping_noise(
            rng, signal, rate_hz, decay_s=rng.uniform(0.1, 0.6), gain=rng.uniform(0.2, 1)
        )
    elif rng.random() < 0.3:
        bounce_delay_samples = round(rng.uniform(0.05, 0.3) * rate_hz)
        signal += np.roll(signal, bounce_delay_samples) * rng.uniform(0.1, 0.4)

    signal = apply_peak_filter(
        signal, rate_hz, peak_hz=sample_log_uniform(rng, 20, 130), sharpness=rng.uniform(1, 5)
    )
    return Force(signal, strike_times_s)


def _generate_scraping_noise(
    rng: np.random.Generator, impulses: np.ndarray, rate_hz: float, decay_s: float, gain: float
) -> np.ndarray:
    """Generate noise that starts at each impulse, and decays linearly to zero in `decay_s`.

    The Euclidean norm of each burst of noise is about `gain` times its impulse's amplitude.
    """
    decay = np.linspace(1, 0, max(2, round(decay_s * rate_hz)))
    envelope = np.convolve(impulses, decay / np.linalg.norm(decay))[: len(impulses)]
    return gain * envelope * rng.standard_normal(len(impulses))


def insert_pauses(
    rng: np.random.Generator,
    times_s: np.ndarray,
    work_range_s: tuple[float, float],
    pause_range_s: tuple[float, float],
) -> np.ndarray:
    """Divide time into alternate work periods and pauses, and remove the `times_s` in pauses.

    `work_range_s` and `pause_range_s` are the minimum and maximum duration of each.
    """
    min_work_s, max_work_s = work_range_s
    min_pause_s, max_pause_s = pause_range_s
    period_count = int(times_s.max(initial=0) / min_work_s) + 1
    durations_s = rng.uniform(
        (min_work_s, min_pause_s), (max_work_s, max_pause_s), size=(period_count, 2)
    )
    boundaries_s = np.cumsum(durations_s)
    is_working = np.searchsorted(boundaries_s, times_s) % 2 == 0
    return times_s[is_working]


def _generate_slab_response(rng: np.random.Generator, rate_hz: float) -> np.ndarray:
    """Generate one second of the impulse response of a slab that has three damped modes."""
    times_s = np.arange(round(rate_hz)) / rate_hz
    mode_frequencies_hz = rng.uniform([14, 30, 45], [30, 60, 90])
    decay_times_s = rng.uniform(0.08, [0.4, 0.25, 0.2])
    modes = np.sin(2 * np.pi * np.outer(times_s, mode_frequencies_hz))
    response = (modes * np.exp(-times_s[:, None] / decay_times_s)).sum(axis=1)
    response *= rng.uniform(1, 4) / np.linalg.norm(response)
    return response


def _generate_engine_tones(
    rng: np.random.Generator, sample_count: int, rate_hz: float
) -> np.ndarray:
    """Generate the sum of four harmonics of a firing rate of 10 to 50 Hz, with shape (time,)."""
    harmonics_hz = rng.uniform(10, 50) * np.arange(1, 5)
    is_below_nyquist = harmonics_hz < rate_hz / 2
    amplitudes = rng.random(4) * is_below_nyquist
    phases_cycles = rng.random(4)
    times_s = np.arange(sample_count) / rate_hz
    return np.sin(2 * np.pi * (np.outer(times_s, harmonics_hz) + phases_cycles)) @ amplitudes
