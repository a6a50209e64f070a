"""Simulates the signal of each kind of threat, nuisance and optical fault on a buried fibre.

Most signals are a force from `forces.py`, convolved with the impulse response of a `Ground`. They
contain no background noise, so that they can be added to a simulated or a recorded background.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from edge.simulate import forces
from edge.simulate.ground import Ground, sample_log_uniform
from edge.simulate.traffic import simulate_traffic

# The peak level of a signal is its highest RMS in this band, over any window of this duration.
LEVEL_BAND_HZ = (10, 100)
LEVEL_WINDOW_S = 0.25
# The position of a walker is updated at this interval.
WALKING_SEGMENT_S = 2.0
# These are the centre frequencies of the bands that make up a vehicle's rolling noise.
ROLLING_NOISE_BANDS_HZ = (12, 25, 50, 90)

BandHz = tuple[float, float]
"""The lowest and highest frequency of a band."""


class LineSignal(NamedTuple):
    """The signal of one source on the channels of a `Geometry`."""

    waveforms: np.ndarray
    """The values, with shape (time, channel)."""
    strike_times_s: np.ndarray
    """The times of the source's distinct impacts. It is empty for a continuous source."""


@dataclass(frozen=True)
class Geometry:
    """The soil, the channels and the time steps for which to simulate a source."""

    ground: Ground
    axial_offsets_m: np.ndarray
    """Each channel's signed distance from the source along the fibre, with shape (channel,)."""
    sample_count: int
    rate_hz: float


def synthesise_line_signal(rng: np.random.Generator, kind: str, geometry: Geometry) -> LineSignal:
    """Synthesise a random source of `kind`, which is a key of `SIGNAL_GENERATORS`, on `geometry`.

    The waveforms have the scale of `normalise_waveforms`.
    """
    waveforms, strike_times_s = SIGNAL_GENERATORS[kind](rng, geometry)
    return LineSignal(normalise_waveforms(waveforms, geometry.rate_hz), strike_times_s)


def normalise_waveforms(waveforms: np.ndarray, rate_hz: float) -> np.ndarray:
    """Scale float32 `waveforms` so that `compute_peak_rms` is 1 on the channel with most energy."""
    peak_channel = np.argmax(np.square(waveforms).sum(axis=0))
    peak_rms = compute_peak_rms(waveforms[:, peak_channel], rate_hz)
    return (waveforms / (peak_rms or 1)).astype(np.float32)


def apply_band_pass(
    signal: np.ndarray, rate_hz: float, band_hz: BandHz = LEVEL_BAND_HZ
) -> np.ndarray:
    """Remove the frequencies outside `band_hz` from `signal`, whose first axis is time."""
    frequencies_hz = np.fft.rfftfreq(len(signal), 1 / rate_hz)
    spectrum = np.fft.rfft(signal, axis=0)
    spectrum[(frequencies_hz < band_hz[0]) | (frequencies_hz > band_hz[1])] = 0
    return np.fft.irfft(spectrum, len(signal), axis=0)


def compute_peak_rms(signal: np.ndarray, rate_hz: float, band_hz: BandHz = LEVEL_BAND_HZ) -> float:
    """Return the highest RMS in `band_hz` of any `LEVEL_WINDOW_S` of `signal`, of shape (time,)."""
    window_samples = min(len(signal), round(LEVEL_WINDOW_S * rate_hz))
    cumulative_energy = np.cumsum(
        np.square(np.append([0.0], apply_band_pass(signal, rate_hz, band_hz)))
    )
    peak_energy = (cumulative_energy[window_samples:] - cumulative_energy[:-window_samples]).max()
    return float(np.sqrt(peak_energy / window_samples))


def apply_response(force: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolve `force`, of shape (time,), with an impulse `response` of shape (time, channel).

    The result has `len(force) + len(response)` time steps.
    """
    output_length = len(force) + len(response)
    fft_length = math.ceil(output_length / 256) * 256
    spectrum = np.fft.rfft(force, fft_length)[:, None] * np.fft.rfft(response, fft_length, axis=0)
    return np.fft.irfft(spectrum, fft_length, axis=0)[:output_length]


def _simulate_stationary_source(
    simulate_force: Callable[[np.random.Generator, int, float], forces.Force],
    rng: np.random.Generator,
    geometry: Geometry,
) -> LineSignal:
    """Simulate the source of `simulate_force` at a fixed position, 1 to 18 m from the fibre."""
    response = geometry.ground.simulate_impulse_response(
        rng,
        axial_offsets_m=geometry.axial_offsets_m,
        lateral_offset_m=sample_log_uniform(rng, 1, 18),
        rate_hz=geometry.rate_hz,
    )
    force = simulate_force(rng, geometry.sample_count, geometry.rate_hz)
    waveforms = apply_response(force.signal, response)[: geometry.sample_count]
    return LineSignal(waveforms, force.strike_times_s)


def _simulate_walking(rng: np.random.Generator, geometry: Geometry) -> LineSignal:
    """Simulate a walker, who passes axial offset 0 at the midpoint of the signal.

    An axial speed of 0 represents walking across the fibre, or back and forth.
    """
    sample_count = geometry.sample_count
    rate_hz = geometry.rate_hz
    force = forces.simulate_footsteps(rng, sample_count, rate_hz)
    lateral_offset_m = sample_log_uniform(rng, 1, 8)
    axial_speed_m_s = rng.choice([0, rng.uniform(-1.5, 1.5)], p=[0.3, 0.7])

    waveforms = propagate_moving_force(
        rng, geometry, force.signal, float(axial_speed_m_s), lateral_offset_m, WALKING_SEGMENT_S
    )
    return LineSignal(waveforms, force.strike_times_s)


def propagate_moving_force(
    rng: np.random.Generator,
    geometry: Geometry,
    force: np.ndarray,
    speed_m_s: float,
    lateral_offset_m: float,
    segment_s: float,
) -> np.ndarray:
    """Return the waveforms of `force`, (time,), which passes axial offset 0 at its midpoint.

    Its position is updated every `segment_s`. The result has shape (time, channel).
    """
    sample_count = geometry.sample_count
    rate_hz = geometry.rate_hz
    waveforms = np.zeros((sample_count, len(geometry.axial_offsets_m)))
    segment_samples = round(segment_s * rate_hz)
    for start_index in range(0, sample_count, segment_samples):
        samples_after_midpoint = start_index + (segment_samples - sample_count) / 2
        position_m = speed_m_s * samples_after_midpoint / rate_hz
        response = geometry.ground.simulate_impulse_response(
            rng, geometry.axial_offsets_m - position_m, lateral_offset_m, rate_hz
        )
        segment_force = force[start_index : start_index + segment_samples]
        segment = apply_response(segment_force, response)[: sample_count - start_index]
        waveforms[start_index : start_index + len(segment)] += segment
    return waveforms


def _simulate_rolling_noise(
    rng: np.random.Generator,
    geometry: Geometry,
    speed_m_s: float,
    passing_time_s: float,
    length_m: float,
) -> np.ndarray:
    """Simulate the noise of a moving vehicle, which is incoherent between channels.

    Args:
        rng: The random generator.
        geometry: The soil, channels and time steps.
        speed_m_s: The signed speed along the fibre.
        passing_time_s: The time at which the vehicle's centre passes axial offset 0.
        length_m: The length of the vehicle.

    Returns:
        An array of shape (time, channel), which fades in and out over 1 s.
    """
    times_s = np.arange(geometry.sample_count)[:, None] / geometry.rate_hz
    return simulate_rolling_path(rng, geometry, speed_m_s * (times_s - passing_time_s), length_m)


def simulate_rolling_path(
    rng: np.random.Generator,
    geometry: Geometry,
    positions_m: np.ndarray,
    length_m: float,
    lateral_positions_m: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Simulate the rolling noise of a vehicle at the axial `positions_m`, with shape (time, 1).

    `lateral_positions_m` is its distance from the road's nearest point, for a road that crosses.
    """
    times_s = np.arange(geometry.sample_count)[:, None] / geometry.rate_hz
    axial_distances_m = np.maximum(0, np.abs(geometry.axial_offsets_m - positions_m) - length_m / 2)
    lateral_offset_m = np.hypot(rng.uniform(3, 20), lateral_positions_m)
    distances_m = np.hypot(axial_distances_m, lateral_offset_m).astype(np.float32)

    noise = rng.standard_normal(distances_m.shape)
    slope_exponent = rng.uniform(-1.5, 0.5)
    waveforms = sum(
        forces.apply_peak_filter(noise, geometry.rate_hz, peak_hz=band_hz, sharpness=6)
        * geometry.ground.compute_gain(band_hz, distances_m)
        * band_hz**slope_exponent
        for band_hz in ROLLING_NOISE_BANDS_HZ
    )

    # The roughness of the road modulates the level.
    knots_s = np.arange(0, times_s.max() + 1, rng.uniform(0.15, 1))
    knot_gains = rng.lognormal(0, sigma=rng.uniform(0, 0.6), size=len(knots_s))
    roughness_gains = np.interp(times_s, knots_s, knot_gains)
    fade_gains = np.minimum(1, np.minimum(times_s, times_s[-1] - times_s))
    return waveforms * roughness_gains * fade_gains


def _simulate_vehicles(
    rng: np.random.Generator, geometry: Geometry, has_bump: bool = False
) -> LineSignal:
    """Simulate one to four cars. With `has_bump`, they cross a bump at axial offset 0."""
    speed_m_s = rng.uniform(6, 25) * rng.choice([-1, 1])
    vehicle_count = rng.integers(1, 5)
    passing_times_s = np.cumsum(rng.uniform(1.2, 4, vehicle_count))
    passing_times_s += geometry.sample_count / geometry.rate_hz / 2 - passing_times_s.mean()
    waveforms = np.sum(
        [
            _simulate_rolling_noise(rng, geometry, speed_m_s, passing_time_s, length_m=4)
            for passing_time_s in passing_times_s
        ],
        axis=0,
    )

    if has_bump:
        impacts = _simulate_bump_impacts(rng, geometry, speed_m_s, passing_times_s)
        peak_ratio = sample_log_uniform(rng, 1, 16)
        waveforms += impacts * np.abs(waveforms).max() / np.abs(impacts).max() * peak_ratio
    return LineSignal(waveforms, strike_times_s=np.empty(0))


def _simulate_bump_impacts(
    rng: np.random.Generator, geometry: Geometry, speed_m_s: float, passing_times_s: np.ndarray
) -> np.ndarray:
    """Simulate the impacts of two axles of each vehicle on a bump, with shape (time, channel)."""
    wheelbase_m = rng.uniform(2.5, 5)
    axle_times_s = np.add.outer(passing_times_s, np.array([-0.5, 0.5]) * wheelbase_m / speed_m_s)
    force = forces.generate_impulses(
        rng, axle_times_s.ravel(), geometry.sample_count, geometry.rate_hz, level_std_db=3
    )
    force = forces.apply_peak_filter(
        force,
        geometry.rate_hz,
        peak_hz=sample_log_uniform(rng, 20, 120),
        sharpness=rng.uniform(1, 3),
    )

    # A slab or a cover resonates, and excites a length of fibre simultaneously.
    slab_radius_m = rng.choice([0, rng.uniform(0, 15)])
    axial_distances_m = np.maximum(0, np.abs(geometry.axial_offsets_m) - slab_radius_m)
    ground = replace(geometry.ground, coda_s=rng.uniform(0.03, 0.2), coda_gain=rng.uniform(0.3, 2))
    response = ground.simulate_impulse_response(
        rng, axial_distances_m, lateral_offset_m=rng.uniform(2, 12), rate_hz=geometry.rate_hz
    )
    return apply_response(force, response)[: geometry.sample_count]


def _simulate_train(rng: np.random.Generator, geometry: Geometry) -> LineSignal:
    """Simulate the rolling noise of a train, whose level rises near each bogie."""
    speed_m_s = rng.uniform(10, 35) * rng.choice([-1, 1])
    times_s = np.arange(geometry.sample_count)[:, None] / geometry.rate_hz
    waveforms = _simulate_rolling_noise(
        rng,
        geometry,
        speed_m_s,
        passing_time_s=rng.uniform(0.2, 0.8) * times_s.max(),
        length_m=rng.uniform(40, 300),
    )

    bogie_spacing_m = rng.uniform(12, 26)
    bogie_modulation = (
        np.sin(np.pi * (geometry.axial_offsets_m - speed_m_s * times_s) / bogie_spacing_m) ** 4
    )
    depth = rng.uniform(0, 2)
    return LineSignal(waveforms * (1 + depth * bogie_modulation), strike_times_s=np.empty(0))


def _simulate_road(rng: np.random.Generator, geometry: Geometry) -> LineSignal:
    """Simulate continuous traffic on a road beside the fibre."""
    waveforms = simulate_traffic(
        rng,
        ground=geometry.ground,
        axial_offsets_m=geometry.axial_offsets_m,
        sample_count=geometry.sample_count,
        rate_hz=geometry.rate_hz,
    )
    return LineSignal(waveforms, strike_times_s=np.empty(0))


def _simulate_rain(rng: np.random.Generator, geometry: Geometry) -> LineSignal:
    """Simulate broadband noise on every channel, with random impulses from heavier drops."""
    shape = (geometry.sample_count, len(geometry.axial_offsets_m))
    # Each channel receives a mean of 2 to 40 heavy drops per second.
    impulses = np.where(
        rng.random(shape) < sample_log_uniform(rng, 2, 40) / geometry.rate_hz,
        rng.exponential(1, shape),
        0,
    )
    waveforms = impulses / impulses.std() + rng.uniform(0.3, 1) * rng.standard_normal(shape)
    waveforms = forces.apply_peak_filter(
        waveforms, geometry.rate_hz, peak_hz=sample_log_uniform(rng, 40, 150), sharpness=1
    )
    return LineSignal(waveforms, strike_times_s=np.empty(0))


def _simulate_phase_slips(rng: np.random.Generator, geometry: Geometry) -> LineSignal:
    """Simulate one to three slips on one channel, as steps in phase or spikes in strain rate."""
    sign = rng.choice([-1, 1])
    slip_indices = rng.integers(geometry.sample_count, size=rng.integers(1, 4))
    spikes = np.zeros(geometry.sample_count)
    spikes[slip_indices] = sign

    is_phase = rng.random() < 0.5
    nearest_channel = np.argmin(np.abs(geometry.axial_offsets_m))
    waveforms = np.zeros((geometry.sample_count, len(geometry.axial_offsets_m)))
    waveforms[:, nearest_channel] = np.cumsum(spikes) if is_phase else spikes
    return LineSignal(waveforms, strike_times_s=np.empty(0))


def _simulate_laser_glitch(rng: np.random.Generator, geometry: Geometry) -> LineSignal:
    """Simulate phase slips that occur on every channel simultaneously, with random gains."""
    slip_signal = _simulate_phase_slips(rng, geometry).waveforms.sum(axis=1)
    channel_gains = rng.lognormal(0, 0.4, len(geometry.axial_offsets_m))
    return LineSignal(np.outer(slip_signal, channel_gains), strike_times_s=np.empty(0))


SIGNAL_GENERATORS: dict[str, Callable[[np.random.Generator, Geometry], LineSignal]] = {
    "hand digging": partial(_simulate_stationary_source, forces.simulate_hand_digging),
    "spade": partial(_simulate_stationary_source, forces.simulate_spade),
    "excavator": partial(_simulate_stationary_source, forces.simulate_excavator),
    "air pick": partial(_simulate_stationary_source, forces.simulate_air_pick),
    "breaker": partial(_simulate_stationary_source, forces.simulate_breaker),
    "engine": partial(_simulate_stationary_source, forces.simulate_engine),
    "boring": partial(_simulate_stationary_source, forces.simulate_boring),
    "pump": partial(_simulate_stationary_source, forces.simulate_pump),
    "walking": _simulate_walking,
    "traffic": _simulate_road,
    "vehicle": _simulate_vehicles,
    "bump": partial(_simulate_vehicles, has_bump=True),
    "train": _simulate_train,
    "rain": _simulate_rain,
    "knock": partial(_simulate_stationary_source, forces.simulate_knock),
    "phase slip": _simulate_phase_slips,
    "laser glitch": _simulate_laser_glitch,
}
# This maps each kind of threat to its `perimeter` label. Every other kind is a nuisance.
THREAT_LABELS = {
    "hand digging": "digging",
    "spade": "digging",
    "excavator": "digging",
    "air pick": "digging",
    "breaker": "machinery",
    "engine": "machinery",
    "boring": "machinery",
    "pump": "machinery",
    "walking": "walking",
}
