"""Generates the on-off pattern of an intermittent machine, for both line and sensor benchmarks."""

import math

import numpy as np


def generate_duty_cycle(
    rng: np.random.Generator,
    *,
    run_range_s: tuple[float, float],
    pause_range_s: tuple[float, float],
    duration_s: float,
    rate_hz: float,
    is_periodic: bool,
) -> np.ndarray:
    """Return a boolean array of shape (time,) that is True during runs, and starts with a run.

    The durations of a run and a pause are drawn uniformly from their ranges: once if
    `is_periodic`, and otherwise for every cycle.
    """
    min_durations_s, max_durations_s = np.transpose([run_range_s, pause_range_s])
    cycle_count = math.ceil(duration_s / min_durations_s.sum())
    draw_count = 1 if is_periodic else cycle_count
    durations_s = rng.uniform(min_durations_s, max_durations_s, (draw_count, 2))
    sample_counts = np.ceil(np.resize(durations_s, 2 * cycle_count) * rate_hz).astype(int)
    is_running = np.repeat(np.tile([True, False], cycle_count), sample_counts)
    return is_running[: round(duration_s * rate_hz)]
