"""Simulates a road beside the fibre: platoons of cars, lorries and trams, and bumps that they hit.

Road noise is incoherent between channels, so no waveform has to be propagated. The module computes
the power on a coarse grid of shape (time, channel, band), and then modulates noise with it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge.simulate.forces import apply_peak_filter
from edge.simulate.ground import Ground, sample_log_uniform

# These are the centre frequencies and the time step of the power grid.
BANDS_HZ = np.array([14, 28, 50, 85])
GRID_INTERVAL_S = 0.04
# The road extends this far beyond the first and the last channel.
APPROACH_M = 120.0
# This is the distance between the points at which the road is evaluated.
ROAD_STEP_M = 2.0
# Rolling noise changes slowly, so it is computed only once in this many time steps of the grid.
ROLLING_STRIDE = 4
# Adjacent channels read a shared noise signal at offsets that differ by this many samples.
CHANNEL_LAG_SAMPLES = 997


class _Bump(NamedTuple):
    """A defect in a lane, which causes an impact when an axle crosses it."""

    point_index: int
    """The index into the lane's `positions_m`."""
    power: np.ndarray
    """The initial power of an impact at the fibre, with shape (channel, band)."""
    decay_s: float
    """The time constant with which that power decays."""


@dataclass(frozen=True)
class _Lane:
    """One lane or tram track, evaluated at points that are `ROAD_STEP_M` apart."""

    positions_m: np.ndarray
    """The position of each point along the fibre, in the order of travel, with shape (point,)."""
    speeds_m_s: np.ndarray
    """The typical speed at each point, with shape (point,)."""
    rolling_power: np.ndarray
    """The power at the fibre from an axle at each point, with shape (point, channel, band)."""
    bumps: list[_Bump]


class _Vehicle(NamedTuple):
    """A car, lorry or tram."""

    entry_time_s: float
    """The time at which it enters its lane, which may precede the start of the signal."""
    level_db: float
    """Its power relative to a typical car."""
    axle_offsets_m: np.ndarray
    """The distance of each axle or bogie behind the first."""


def simulate_traffic(
    rng: np.random.Generator,
    ground: Ground,
    axial_offsets_m: np.ndarray,
    sample_count: int,
    rate_hz: float,
) -> np.ndarray:
    """Simulate a random road with one to four lanes and up to two tram tracks.

    Args:
        rng: The random generator.
        ground: The soil between the road and the fibre.
        axial_offsets_m: The position of each channel along the fibre, with shape (channel,).
        sample_count: The number of time steps.
        rate_hz: The sample rate.

    Returns:
        A float32 array of shape (time, channel), in arbitrary units.
    """
    power_grid = simulate_traffic_power(rng, ground, axial_offsets_m, sample_count / rate_hz)
    return _generate_modulated_noise(rng, power_grid, sample_count, rate_hz)


def simulate_traffic_power(
    rng: np.random.Generator,
    ground: Ground,
    axial_offsets_m: np.ndarray,
    duration_s: float,
    bands_hz: np.ndarray = BANDS_HZ,
) -> np.ndarray:
    """Simulate the mean power of the road of `simulate_traffic`, in bands centred on `bands_hz`.

    Returns:
        A float32 array of shape (time, channel, band), whose time step is `GRID_INTERVAL_S`.
    """
    grid_shape = (int(duration_s / GRID_INTERVAL_S) + 1, len(axial_offsets_m), len(bands_hz))
    power_grid = np.zeros(grid_shape, np.float32)
    rolling_grid = np.zeros_like(power_grid[::ROLLING_STRIDE])

    light_cycle_s = rng.uniform(45, 110)
    lorry_fraction = rng.uniform(0.02, 0.2)
    lane_count = rng.integers(1, 5)
    for lane_index in range(lane_count):
        lane = _generate_lane(
            rng,
            ground,
            axial_offsets_m,
            bands_hz,
            lateral_offset_m=rng.uniform(3, 9) + 5 * lane_index,
            slope_exponent=rng.uniform(-1.5, 1.5),
        )
        for entry_time_s in _generate_entry_times(rng, light_cycle_s, duration_s):
            if rng.random() < lorry_fraction:
                level_db = rng.uniform(5, 12)
                wheelbase_m = rng.uniform(4, 7)
            else:
                level_db = rng.normal(0, 3)
                wheelbase_m = rng.uniform(2.4, 3.1)
            vehicle = _Vehicle(entry_time_s, level_db, axle_offsets_m=np.array([0, wheelbase_m]))
            _add_vehicle_power(rng, lane, vehicle, rolling_grid, impact_grid=power_grid)

    track_count = rng.choice([0, 1, 2, 2])
    for _ in range(track_count):
        track = _generate_lane(
            rng,
            ground,
            axial_offsets_m,
            bands_hz,
            lateral_offset_m=rng.uniform(4, 16),
            slope_exponent=rng.uniform(-1, 3),
        )
        tram_count = rng.poisson((duration_s + 40) / rng.uniform(50, 150))
        for entry_time_s in rng.uniform(-40, duration_s, tram_count):
            bogie_offsets_m = np.linspace(0, rng.uniform(22, 60), num=rng.integers(3, 7))
            tram = _Vehicle(
                entry_time_s, level_db=rng.uniform(8, 22), axle_offsets_m=bogie_offsets_m
            )
            _add_vehicle_power(rng, track, tram, rolling_grid, impact_grid=power_grid)

    power_grid += np.repeat(rolling_grid, ROLLING_STRIDE, axis=0)[: len(power_grid)]
    return power_grid


def _generate_entry_times(
    rng: np.random.Generator, light_cycle_s: float, duration_s: float
) -> np.ndarray:
    """Generate the unsorted times in seconds at which vehicles enter one lane.

    A traffic light releases a platoon every `light_cycle_s`, and a few other vehicles arrive at
    random. The times start before 0, so that the road is already occupied at the first sample.
    """
    mean_platoon_size = sample_log_uniform(rng, 1.5, 14)
    mean_headway_s = rng.uniform(1.6, 3.5)
    green_times_s = np.arange(-rng.uniform(0, light_cycle_s) - 40, duration_s, light_cycle_s)

    times_by_platoon_s = []
    for green_time_s in green_times_s:
        headways_s = rng.gamma(8, mean_headway_s / 8, size=rng.poisson(mean_platoon_size))
        times_by_platoon_s.append(green_time_s + np.cumsum(headways_s))

    isolated_count = rng.poisson((duration_s + 40) / sample_log_uniform(rng, 7, 60))
    isolated_times_s = rng.uniform(-40, duration_s, isolated_count)
    return np.concatenate([*times_by_platoon_s, isolated_times_s])


def _generate_lane(
    rng: np.random.Generator,
    ground: Ground,
    axial_offsets_m: np.ndarray,
    bands_hz: np.ndarray,
    lateral_offset_m: float,
    slope_exponent: float,
) -> _Lane:
    """Generate a lane that runs parallel to the fibre, at a distance of `lateral_offset_m`.

    The power of its rolling noise is proportional to frequency ** `slope_exponent`.
    """
    positions_m = np.arange(
        axial_offsets_m.min() - APPROACH_M, axial_offsets_m.max() + APPROACH_M, ROAD_STEP_M
    )
    direction = rng.choice([-1, 1])
    positions_m = positions_m[::direction]
    point_count = len(positions_m)

    # Vehicles slow down near a junction, which may lie beyond either end of the lane.
    cruise_speed_m_s = rng.uniform(8, 22)
    junction_position_m = rng.uniform(positions_m.min() - 200, positions_m.max() + 200)
    junction_speed_m_s = rng.uniform(2, 6)
    junction_distances_m = np.abs(positions_m - junction_position_m)
    speeds_m_s = np.minimum(
        cruise_speed_m_s, np.sqrt(junction_speed_m_s**2 + 3 * junction_distances_m)
    )

    # `source_power` has shape (point, band). It depends on the road's roughness and on the speed,
    # and fades to zero at both ends of the lane.
    knot_indices = np.arange(0, point_count + 12, rng.integers(3, 12))
    knot_roughness_db = rng.normal(0, 4, len(knot_indices))
    roughness_db = np.interp(np.arange(point_count), knot_indices, knot_roughness_db)
    band_powers = (bands_hz / 30) ** slope_exponent
    roughness_exponents = np.interp(bands_hz, BANDS_HZ, [0.5, 0.7, 1, 1.2])
    source_power = 10 ** (np.outer(roughness_db, roughness_exponents) / 10) * band_powers
    source_power *= np.square(speeds_m_s / cruise_speed_m_s)[:, None] / lateral_offset_m
    end_distances_m = np.minimum(positions_m - positions_m.min(), positions_m.max() - positions_m)
    source_power *= np.square(np.minimum(1, end_distances_m / APPROACH_M))[:, None]

    def compute_surface_gains(axial_distances_m: np.ndarray) -> np.ndarray:
        """Return the power gain at `axial_distances_m`, with an added last axis for the band."""
        distances_m = np.hypot(axial_distances_m, lateral_offset_m)[..., None]
        return np.square(
            ground.compute_gain(bands_hz, distances_m) * lateral_offset_m**ground.spreading_exponent
        )

    # Low frequencies also propagate over long distances, through the stiffer ground below.
    point_offsets_m = axial_offsets_m - positions_m[:, None]
    max_deep_gain = 10 ** rng.uniform(-2.5, -0.7)
    deep_gains = max_deep_gain / (1 + np.square(point_offsets_m[..., None] * bands_hz / 600))
    rolling_power = compute_surface_gains(point_offsets_m) + deep_gains * (bands_hz[0] / bands_hz)
    rolling_power *= source_power[:, None]

    bumps = []
    bump_count = rng.poisson(point_count / sample_log_uniform(rng, 20, 100))
    for point_index in rng.integers(point_count, size=bump_count):
        # A slab or a cover resonates, and excites a length of fibre simultaneously.
        slab_radius_m = rng.uniform(0, 16)
        bump_distances_m = np.abs(axial_offsets_m - positions_m[point_index])
        slab_distances_m = np.maximum(0, bump_distances_m - slab_radius_m)

        peak_hz = rng.triangular(30, 90, 130)
        decay_s = rng.uniform(0.04, 0.13)
        if rng.random() < 0.3:
            # The whole vehicle loads a dip, or a duct under the road, at a lower frequency.
            peak_hz = sample_log_uniform(rng, 10, 40)
            decay_s = rng.uniform(0.1, 0.35)

        band_gains = np.exp(-np.square(np.log(bands_hz / peak_hz) / 0.7))
        rolling_source_power = source_power[point_index, : len(BANDS_HZ)].mean()
        peak_power = rolling_source_power * 10 ** rng.triangular(0.8, 1.6, 3.9)
        surface_gains = compute_surface_gains(slab_distances_m * rng.uniform(1, 2.5))
        bumps.append(_Bump(point_index, surface_gains * band_gains * peak_power, decay_s))
    return _Lane(positions_m, speeds_m_s, rolling_power.astype(np.float32), bumps)


def _add_vehicle_power(
    rng: np.random.Generator,
    lane: _Lane,
    vehicle: _Vehicle,
    rolling_grid: np.ndarray,
    impact_grid: np.ndarray,
) -> None:
    """Add the power of `vehicle`, as it travels along `lane`, to the two grids in place.

    Both grids have shape (time, channel, band). The time step of `impact_grid` is
    `GRID_INTERVAL_S`, and that of `rolling_grid` is `ROLLING_STRIDE` times as long.
    """
    speeds_m_s = lane.speeds_m_s * rng.uniform(0.85, 1.15)
    power_gain = 10 ** (vehicle.level_db / 10)
    passing_times_s = vehicle.entry_time_s + np.cumsum(ROAD_STEP_M / speeds_m_s)

    grid_times_s = np.arange(len(rolling_grid)) * GRID_INTERVAL_S * ROLLING_STRIDE
    is_on_road = (grid_times_s > passing_times_s[0]) & (grid_times_s < passing_times_s[-1])
    (time_indices,) = np.nonzero(is_on_road)
    front_point_indices = np.searchsorted(passing_times_s, grid_times_s[time_indices])
    for axle_offset_m in vehicle.axle_offsets_m:
        fluctuations = rng.lognormal(0, 0.4, (len(time_indices), 1, 1))
        axle_gains = (power_gain * fluctuations).astype(np.float32)
        point_indices = np.maximum(0, front_point_indices - int(axle_offset_m / ROAD_STEP_M))
        rolling_grid[time_indices] += axle_gains * lane.rolling_power[point_indices]

    for point_index, bump_power, decay_s in lane.bumps:
        impact_gain = power_gain**0.5 * rng.lognormal(0, 1)
        is_hit = rng.random() < 0.75
        if not is_hit:
            impact_gain = 0.0

        decay = np.exp(-np.arange(0, 5 * decay_s, GRID_INTERVAL_S) / decay_s)[:, None, None]
        axle_delays_s = vehicle.axle_offsets_m / speeds_m_s[point_index]
        impact_times_s = passing_times_s[point_index] + axle_delays_s
        for start_index in np.rint(impact_times_s / GRID_INTERVAL_S).astype(int):
            if 0 <= start_index < len(impact_grid) - len(decay):
                axle_gain = impact_gain * rng.uniform(0.5, 2)
                stop_index = start_index + len(decay)
                impact_grid[start_index:stop_index] += axle_gain * decay * bump_power


def _generate_modulated_noise(
    rng: np.random.Generator, power_grid: np.ndarray, sample_count: int, rate_hz: float
) -> np.ndarray:
    """Generate noise of shape (time, channel), whose power in each band follows `power_grid`.

    The channels read one long noise signal at different offsets, so each band needs one filter
    instead of one per channel.
    """
    channel_count = power_grid.shape[1]
    grid_indices = (np.arange(sample_count) / rate_hz / GRID_INTERVAL_S).astype(int)
    noise_length = 1 << (sample_count + channel_count * CHANNEL_LAG_SAMPLES).bit_length()

    waveforms = np.zeros((channel_count, sample_count), np.float32)
    for band_hz, amplitudes in zip(BANDS_HZ, np.sqrt(power_grid).T, strict=True):
        noise = apply_peak_filter(
            rng.standard_normal(noise_length), rate_hz, peak_hz=band_hz, sharpness=10
        )
        noise_windows = sliding_window_view((noise / noise.std()).astype(np.float32), sample_count)
        channel_noise = noise_windows[::CHANNEL_LAG_SAMPLES][:channel_count]
        waveforms += channel_noise * amplitudes.take(grid_indices, axis=1)
    return waveforms.T
