"""Injection of optical and feed faults into training strips, so that the network ignores them.

Powers and levels have shape (frame, group, cell), and are modified in place.
"""

import numpy as np

from edge.simulate.ground import sample_log_uniform

# The mean of the Poisson-distributed number of fades.
FADES_PER_STRIP = 1.5


def simulate_fading(
    rng: np.random.Generator, power: np.ndarray, noise_power: np.ndarray, frame_s: float
) -> None:
    """Raise the noise of one cell, or of a few adjacent cells, for seconds or minutes.

    Args:
        rng: The generator of all random draws.
        power: The strip's power, to which the noise is added.
        noise_power: The optical noise without fading, in the same shape as `power`.
        frame_s: The duration of one frame.
    """
    frame_count, group_count, cell_count = power.shape
    for _ in range(rng.poisson(FADES_PER_STRIP)):
        period_s = sample_log_uniform(rng, 20, 600)
        phase_cycles = np.arange(frame_count) * frame_s / period_s + rng.random()
        start_cell = rng.integers(cell_count)
        stop_cell = min(cell_count, start_cell + rng.choice([1, 1, 1, 1, 2, 3]))

        for cell_index in range(start_cell, stop_cell):
            amplitude = 1 + rng.uniform(0.5, 11) * np.sin(np.pi * phase_cycles) ** 8
            group_gains = 10 ** (rng.normal(0, 0.7, group_count) / 10)
            excess_gains = np.outer(amplitude**2 - 1, group_gains)
            power[:, :, cell_index] += excess_gains * noise_power[:, :, cell_index]
            phase_cycles += rng.normal(0, 0.05)


def inject_faults(
    rng: np.random.Generator, levels_db: np.ndarray, target_values: np.ndarray, hop_frames: int
) -> None:
    """Randomly apply a gain step, dead cells, a dropout and the start of a stream to a strip.

    Args:
        rng: The generator of all random draws.
        levels_db: The strip's levels. Missing data is set to NaN.
        target_values: The strip's targets, with shape (hop, cell, output). The targets of a threat
            that a fault could hide are set to NaN, so that the loss ignores them.
        hop_frames: The number of frames in a hop.
    """
    if rng.random() < 0.25:
        _inject_gain_step(rng, levels_db, target_values, hop_frames)
    if rng.random() < 0.1:
        dead_cells = rng.integers(levels_db.shape[2], size=rng.integers(1, 5))
        levels_db[:, :, dead_cells] = np.nan
        target_values[:, dead_cells] = np.nan
    if rng.random() < 0.15:
        _inject_dropout(rng, levels_db, target_values, hop_frames)
    if rng.random() < 0.5:
        # At the start of a stream, there are no levels until the wavelet filters have filled.
        levels_db[: rng.choice([1, 1, 2, hop_frames + 1])] = np.nan


def _inject_gain_step(
    rng: np.random.Generator, levels_db: np.ndarray, target_values: np.ndarray, hop_frames: int
) -> None:
    """Change the gain of a random range of cells, abruptly or over up to 200 frames."""
    frame_count, _, cell_count = levels_db.shape
    start_frame = max(0, rng.integers(-frame_count // 4, frame_count))
    cells = _draw_cell_range(rng, cell_count)
    stop_frame = rng.choice([frame_count, frame_count, rng.integers(start_frame, frame_count)])
    frames = slice(start_frame, stop_frame)

    step_db = rng.uniform(-1, 1) * rng.choice([12, 25, 55])
    ramp_frames = sample_log_uniform(rng, 1, 200)
    ramp = np.minimum(1, np.arange(1, stop_frame - start_frame + 1) / ramp_frames)
    levels_db[frames, :, cells] += step_db * ramp[:, None, None]
    if rng.random() < 0.5:
        # If the signal has a DC offset, a gain step also produces an impulse.
        impulse_db = rng.uniform(0, 25, (2, 1, 1))[: frame_count - start_frame]
        levels_db[start_frame : start_frame + 2, :, cells] += impulse_db

    if step_db < -3 or cells != slice(None):
        _mask_threat_targets(target_values, frames, cells, hop_frames)


def _inject_dropout(
    rng: np.random.Generator, levels_db: np.ndarray, target_values: np.ndarray, hop_frames: int
) -> None:
    """Set the levels of a random range of cells to NaN for a random interval."""
    frame_count, _, cell_count = levels_db.shape
    start_frame = rng.integers(frame_count)
    cells = _draw_cell_range(rng, cell_count)
    dropout_frames = int(sample_log_uniform(rng, 1, frame_count))
    frames = slice(start_frame, start_frame + dropout_frames)

    levels_db[frames, :, cells] = np.nan
    if dropout_frames > 2 * hop_frames:
        _mask_threat_targets(target_values, frames, cells, hop_frames)


def _draw_cell_range(rng: np.random.Generator, cell_count: int) -> slice:
    """Select all cells, those on one side of a random cell, that cell, or up to 11 cells."""
    cell_index = rng.integers(cell_count)
    candidates = [
        slice(None),
        slice(cell_index),
        slice(cell_index, None),
        slice(cell_index, cell_index + 1),
        slice(cell_index, cell_index + rng.integers(1, 12)),
    ]
    return candidates[rng.integers(len(candidates))]


def _mask_threat_targets(
    target_values: np.ndarray, frames: slice, cells: slice, hop_frames: int
) -> None:
    """Set the positive targets of `cells` to NaN, during `frames` and for 12 hops afterwards."""
    hops = slice(frames.start // hop_frames, frames.stop // hop_frames + 12)
    affected_values = target_values[hops, cells]
    affected_values[affected_values > 0] = np.nan
