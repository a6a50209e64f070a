"""The band powers of the simulated sources that are mixed into training strips.

Each source is simulated once, on a random soil, and is reused in many strips. A source of blows
holds only a few of them, from which `strike_sequences` composes any rhythm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from edge.front_ends.perimeter import SHORT_LINE_CELLS, PerimeterFrontEnd
from edge.simulate import forces
from edge.simulate.ground import Ground, sample_log_uniform
from edge.simulate.line_signals import (
    Geometry,
    LineSignal,
    apply_band_pass,
    apply_response,
    synthesise_line_signal,
)
from edge.simulate.traffic import GRID_INTERVAL_S, simulate_traffic_power
from export.tasks.perimeter.band_powers import (
    BACKGROUND_S,
    compute_band_weights,
    compute_centre_frequencies_hz,
    compute_frame_duration_s,
    compute_group_weights,
    compute_hop_levels,
    convert_db_to_gain,
    count_frame_coefficients,
    simulate_in_parallel,
)

# The number of cells on which a source is simulated. WIDE_SOURCE_KINDS use the larger number.
SOURCE_CELLS = 33
WIDE_SOURCE_CELLS = 64
# The times of the blows in a source of blows. Each has a different position within its frame.
BLOW_TIMES_S = 0.5 + 2.08 * np.arange(4)
BLOW_SOURCE_S = 9
# For each kind of source: its fraction of all simulated sources, and its duration in seconds.
SOURCE_KINDS = {
    "blow": (0.26, BLOW_SOURCE_S),
    "distant blow": (0.05, BLOW_SOURCE_S),
    "high-band blow": (0.015, BLOW_SOURCE_S),
    "high-band noise": (0.015, 12),
    "excavator": (0.03, 60),
    "air pick": (0.02, 40),
    "breaker": (0.05, 30),
    "engine": (0.09, 14),
    "boring": (0.02, 14),
    "pump": (0.01, 14),
    "walking": (0.12, 24),
    "traffic": (0.22, BACKGROUND_S),
    "vehicle": (0.01, 30),
    "bump": (0.02, 30),
    "train": (0.01, 50),
    "rain": (0.03, 10),
    "phase slip": (0.02, 20),
    "laser glitch": (0.01, 20),
}
WIDE_SOURCE_KINDS = ("traffic", "vehicle", "bump", "train", "rain", "laser glitch")
HIGH_BAND_KINDS = ("high-band blow", "high-band noise")
# These kinds are slow to simulate, so they use the lowest rate, and get derived upper octaves.
LOW_RATE_KINDS = ("vehicle", "bump", "train")
MIN_POWER = np.float32(1e-12)


@dataclass(frozen=True)
class SourcePower:
    """The band power of one source, near the middle cell. Its peak in-band power is about 1."""

    kind: str
    """A key of `SOURCE_KINDS`, or the kind of a sequence from `strike_sequences`."""
    power: np.ndarray
    """The power, with shape (frame, group, cell)."""
    strike_frames: np.ndarray
    """The frame index of each impact, such as a blow or a footstep."""
    is_narrow: bool = False
    """Whether the source was recorded on only a few metres of fibre."""


def simulate_source_powers(
    rng: np.random.Generator, front_end: PerimeterFrontEnd, source_count: int, cell_m: float | None
) -> list[SourcePower]:
    """Simulate sources in the proportions of `SOURCE_KINDS`, each in a different random soil.

    Args:
        rng: The generator from which one child generator is spawned for each source.
        front_end: The front end that computes the powers.
        source_count: The approximate number of sources. There is at least one of each kind that
            `front_end` can measure.
        cell_m: The length of a cell, or None to draw a different length for each source.
    """
    kinds = []
    for kind, (fraction, _) in SOURCE_KINDS.items():
        if front_end.screens_all_channels or kind not in HIGH_BAND_KINDS:
            kinds += [kind] * max(1, round(fraction * source_count))
    # The kinds differ greatly in cost, so they are shuffled to balance the worker processes.
    shuffled_kinds = rng.permutation(kinds).tolist()
    simulate_source = partial(_simulate_source_power, front_end, cell_m)
    return simulate_in_parallel(simulate_source, "source", shuffled_kinds, rng.spawn(len(kinds)))


def _simulate_source_power(
    front_end: PerimeterFrontEnd, cell_m: float | None, kind: str, rng: np.random.Generator
) -> SourcePower:
    """Simulate one source of `kind`, with one channel in each cell."""
    is_low_rate = kind in LOW_RATE_KINDS
    rate_hz = front_end.min_rate_hz if is_low_rate else front_end.min_storage_rate_hz
    _, duration_s = SOURCE_KINDS[kind]
    cell_count = WIDE_SOURCE_CELLS if kind in WIDE_SOURCE_KINDS else SOURCE_CELLS
    if not cell_m:
        cell_m = float(rng.choice([rng.uniform(3.5, 6.5), rng.uniform(3.5, 10.5)]))

    axial_offsets_m = (np.arange(cell_count) - cell_count // 2 + rng.uniform(-0.5, 0.5)) * cell_m
    geometry = Geometry(
        Ground.generate_random(rng), axial_offsets_m, round(duration_s * rate_hz), rate_hz
    )
    if kind == "traffic":
        return SourcePower(kind, _simulate_road_power(rng, front_end, geometry), np.empty(0, int))

    synthesise = TRAINING_GENERATORS.get(kind)
    signal = (
        synthesise(rng, geometry) if synthesise else synthesise_line_signal(rng, kind, geometry)
    )
    source = measure_source(front_end, kind, signal, rate_hz, spacing_m=front_end.cell_m)
    if is_low_rate:
        _derive_upper_octaves(rng, front_end, source.power)
    return source


def measure_source(
    front_end: PerimeterFrontEnd, kind: str, signal: LineSignal, rate_hz: float, spacing_m: float
) -> SourcePower:
    """Transform `signal` to power, with the delay of the filters removed.

    Laser noise is not removed, because without any background the source itself would be estimated
    as the common mode. The last view of a short line retains it, so the line is measured in parts.
    """
    frame_s = compute_frame_duration_s(front_end)
    frame_count = int(len(signal.waveforms) / rate_hz / frame_s)
    delay_frames = round(front_end.delay_samples / front_end.rate_hz / frame_s)

    # The padding flushes the end of the signal through the filters.
    waveforms = np.pad(signal.waveforms, ((0, round(2 * rate_hz)), (0, 0)), "edge")
    part_channels = SHORT_LINE_CELLS * front_end.count_cell_channels(spacing_m)
    part_levels_db = [
        compute_hop_levels(front_end, part, rate_hz, spacing_m)[:, -1]
        for part in np.split(waveforms, range(part_channels, waveforms.shape[1], part_channels), 1)
    ]
    levels_db = np.concatenate(np.concatenate(part_levels_db, axis=3))
    power = np.nan_to_num(convert_db_to_gain(levels_db[delay_frames:][:frame_count]))

    weights = (compute_group_weights if kind in HIGH_BAND_KINDS else compute_band_weights)(
        front_end
    )
    level_power = weights @ power
    power /= (level_power[1:] + level_power[:-1]).max() / 2
    strike_frames = ((signal.strike_times_s + 0.1) / frame_s).astype(int)
    return SourcePower(kind, power + MIN_POWER, strike_frames[strike_frames < frame_count])


def _draw_noise_power(
    rng: np.random.Generator, front_end: PerimeterFrontEnd, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the power, (frame, group, cell), of independent noise whose mean power is 1."""
    shapes = count_frame_coefficients(front_end)[:, None] / 2
    return (rng.standard_gamma(shapes, shape, np.float32) / shapes).astype(np.float32)


def _derive_upper_octaves(
    rng: np.random.Generator, front_end: PerimeterFrontEnd, power: np.ndarray
) -> None:
    """Fill the upper octaves of `power` in place, with noise that follows its highest bands."""
    octaves = slice(front_end.band_group_count, None)
    envelope = power[:, : octaves.start][:, -2:].mean(axis=1, keepdims=True)
    gains_db = np.cumsum(rng.uniform(-15, 3, front_end.group_count - octaves.start))
    noise_power = _draw_noise_power(rng, front_end, power.shape)[:, octaves]
    power[:, octaves] = envelope * noise_power * convert_db_to_gain(gains_db)[:, None]


def _simulate_road_power(
    rng: np.random.Generator, front_end: PerimeterFrontEnd, geometry: Geometry
) -> np.ndarray:
    """Return the power of road traffic. It is incoherent, so no waveform is needed."""
    duration_s = geometry.sample_count / geometry.rate_hz
    # Tyres and covers excite the upper octaves more than the soil's absorption alone suggests.
    bands_hz = compute_centre_frequencies_hz(front_end)
    octaves = slice(front_end.band_group_count, None)
    bands_hz[octaves] *= (bands_hz[octaves.start - 1] / bands_hz[octaves]) ** rng.uniform(0, 0.7)
    power_grid = simulate_traffic_power(
        rng, geometry.ground, geometry.axial_offsets_m, duration_s, bands_hz
    )

    frame_s = compute_frame_duration_s(front_end)
    frame_steps = np.rint(np.arange(0, duration_s - frame_s, frame_s) / GRID_INTERVAL_S).astype(int)
    mean_power = np.add.reduceat(power_grid, frame_steps)[:-1].swapaxes(1, 2)
    mean_power /= np.diff(frame_steps)[:, None, None]
    power = mean_power / compute_group_weights(front_end)[:, None]
    power[:, octaves] *= convert_db_to_gain(np.cumsum(rng.uniform(-14, 0, len(bands_hz[octaves]))))[
        :, None
    ]
    power *= _draw_noise_power(rng, front_end, power.shape)
    return np.ascontiguousarray(power / max(power.max(), 1e-30) + MIN_POWER)


def _simulate_blows(
    lateral_range_m: tuple[float, float], rng: np.random.Generator, geometry: Geometry
) -> LineSignal:
    """Simulate blows at `BLOW_TIMES_S`, at a distance from the fibre within `lateral_range_m`."""
    response = geometry.ground.simulate_impulse_response(
        rng,
        axial_offsets_m=geometry.axial_offsets_m,
        lateral_offset_m=sample_log_uniform(rng, *lateral_range_m),
        rate_hz=geometry.rate_hz,
    )
    force = forces.simulate_impacts(rng, BLOW_TIMES_S, geometry.sample_count, geometry.rate_hz)
    waveforms = apply_response(force.signal, response)[: geometry.sample_count]
    return LineSignal(waveforms / np.abs(waveforms).max(), BLOW_TIMES_S)


def _simulate_high_band_noise(
    has_bursts: bool, rng: np.random.Generator, geometry: Geometry
) -> LineSignal:
    """Simulate a tool that touches the cable, whose noise lies only in the upper octaves."""
    nyquist_hz = geometry.rate_hz / 2
    lowest_hz = rng.uniform(0.2, 0.7) * nyquist_hz
    band_hz = (lowest_hz, lowest_hz * rng.uniform(1.2, 2.5))
    is_coherent = rng.random() < 0.5
    noise = rng.standard_normal((geometry.sample_count, 1 if is_coherent else SOURCE_CELLS))
    if has_bursts:
        times_s = np.arange(geometry.sample_count) / geometry.rate_hz - BLOW_TIMES_S[:, None]
        noise *= ((times_s > 0) & (times_s < rng.uniform(0.02, 0.25))).any(axis=0)[:, None]

    gains = np.exp(-np.abs(geometry.axial_offsets_m) / sample_log_uniform(rng, 3, 20))
    waveforms = apply_band_pass(noise, geometry.rate_hz, band_hz) * gains
    return LineSignal(waveforms, BLOW_TIMES_S if has_bursts else np.empty(0))


TRAINING_GENERATORS: dict[str, Callable[[np.random.Generator, Geometry], LineSignal]] = {
    "blow": partial(_simulate_blows, (1, 18)),
    "distant blow": partial(_simulate_blows, (14, 45)),
    "high-band blow": partial(_simulate_high_band_noise, True),
    "high-band noise": partial(_simulate_high_band_noise, False),
}
"""The generators of the kinds that `synthesise_line_signal` does not have."""
