"""Rendering of sources that travel along a strip: cars, tractors, trains and trenchers.

Each takes the spectrum and the attenuation of a simulated stationary machine, so that only its
motion distinguishes a vehicle from a threat. Speeds are in cells per second, and a cell is about
5 m long.
"""

import numpy as np

from edge.simulate.ground import sample_log_uniform
from export.tasks.perimeter.band_powers import STRIP_CELLS, convert_db_to_gain
from export.tasks.perimeter.source_powers import SourcePower
from export.tasks.perimeter.source_renderer import SourceRenderer

# A machine's attenuation is tabulated at this many points per cell, out to MAX_DISTANCE_CELLS.
STEPS_PER_CELL = 8
MAX_DISTANCE_CELLS = 64
VEHICLE_SPEED_RANGE = (0.33, 8.0)
TRAIN_SPEED_RANGE = (0.27, 9.0)
TRENCHER_SPEED_RANGE = (0.02, 0.17)


def draw_track(
    rng: np.random.Generator,
    renderer: SourceRenderer,
    speed_range: tuple[float, float],
    should_stop: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the motion of a source that passes, or stops at, a random cell at a random time.

    Returns:
        The position in cells and the unsigned speed, each with shape (frame,).
    """
    frame_count = renderer.frame_count
    speed = sample_log_uniform(rng, *speed_range)
    arrival_frame = int(rng.uniform(0.1, 0.9) * frame_count)
    speeds = np.full(frame_count, speed)
    if should_stop:
        remaining_s = (arrival_frame - np.arange(frame_count)) * renderer.frame_s
        speeds = np.clip(remaining_s * sample_log_uniform(rng, 0.1, 0.6), 0, speed)

    distances_cells = np.cumsum(speeds) * renderer.frame_s * rng.choice([-1, 1])
    positions = distances_cells - distances_cells[arrival_frame] + rng.uniform(0, STRIP_CELLS - 1)
    return positions, speeds


def render_moving_source(
    rng: np.random.Generator,
    renderer: SourceRenderer,
    machine: SourcePower,
    positions: np.ndarray,
    length_cells: float,
) -> np.ndarray:
    """Return the power, (frame, group, cell), of `machine` as it moves through `positions`.

    Args:
        rng: The generator of all random draws.
        renderer: The renderer, which supplies the random gains.
        machine: A steady source.
        positions: The cell position of the source's centre in each frame.
        length_cells: The length of the source. A long one has bogies, at which its level peaks.
    """
    offsets_cells = np.arange(STRIP_CELLS) - positions[:, None]
    distances_cells = np.clip(np.abs(offsets_cells) - length_cells / 2, 0, MAX_DISTANCE_CELLS)
    # A train is heavier than any machine, so its low frequencies can reach much further.
    attenuation_ratio = rng.uniform(0.2 if length_cells else 0.5, 1.3)
    profile = _build_attenuation_table(rng, machine, attenuation_ratio)
    profile *= renderer.draw_spectral_tilt(std_db=3)
    table_indices = (distances_cells * STEPS_PER_CELL).astype(int)
    power = np.ascontiguousarray(profile.take(table_indices, axis=1).swapaxes(0, 1))

    if length_cells:
        bogie_phases = np.pi * offsets_cells / rng.uniform(1.2, 6)
        power *= (1 + rng.uniform(0, 3) * np.sin(bogie_phases) ** 4).astype(np.float32)[:, None]
    if length_cells or rng.random() < 0.5:
        power *= renderer.draw_fluctuations()
    else:
        # The fluctuations of an engine are coherent between cells.
        centre_power = machine.power[8:-8, :, machine.power.shape[2] // 2]
        frames = np.arange(len(power)) % len(centre_power)
        power *= (centre_power / centre_power.mean(axis=0))[frames, :, None]

    cell_gains_db = rng.normal(0, rng.uniform(0.5, 3), power.shape[1:])
    power *= convert_db_to_gain(cell_gains_db)
    power *= renderer.draw_envelope(sample_log_uniform(rng, 0.2, 3), std_db=rng.uniform(0, 3))
    return power


def _build_attenuation_table(
    rng: np.random.Generator, machine: SourcePower, attenuation_ratio: float
) -> np.ndarray:
    """Return the mean power of `machine` by distance, with shape (group, step).

    The attenuation in dB is multiplied by `attenuation_ratio`.
    """
    centre_cell = machine.power.shape[2] // 2
    mean_power = machine.power.mean(axis=0)
    levels_db = 10 * np.log10(mean_power[:, centre_cell:] + mean_power[:, centre_cell::-1])
    levels_db = np.minimum.accumulate(levels_db, axis=1)
    levels_db = levels_db[:, :1] + (levels_db - levels_db[:, :1]) * attenuation_ratio

    distances_cells = np.arange(MAX_DISTANCE_CELLS * STEPS_PER_CELL + 1) / STEPS_PER_CELL
    table_db = [np.interp(distances_cells, range(len(row)), row) for row in levels_db]
    # Beyond the simulated cells, the level continues to fall.
    far_loss_db = rng.uniform(0.5, 2) * np.maximum(0, distances_cells - centre_cell)
    return convert_db_to_gain(np.maximum(table_db - far_loss_db, -150))
