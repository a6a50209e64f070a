"""Simulates one vehicle whose speed is given, as ground truth for the tracking of vehicles.

Each vehicle reaches axial offset 0 at the midpoint of its signal.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from edge.simulate import forces
from edge.simulate.line_signals import (
    Geometry,
    normalise_waveforms,
    propagate_moving_force,
    simulate_rolling_path,
    synthesise_line_signal,
)

CAR_LENGTH_M = 4.0
DECELERATION_RANGE_M_S2 = (1.0, 3.5)
# A tractor's position is updated at this interval.
TRACTOR_SEGMENT_S = 1.0
# An idling engine is simulated within this distance.
IDLE_RADIUS_M = 80.0


class Journey(NamedTuple):
    """One kind of vehicle event."""

    label: str
    default_speed_m_s: float
    simulate: Callable[[np.random.Generator, Geometry, float], np.ndarray]
    """Returns the waveforms, with shape (time, channel), for a signed speed."""


def _compute_times_s(geometry: Geometry) -> np.ndarray:
    """Return the time from the signal's midpoint, with shape (time, 1)."""
    indices = np.arange(geometry.sample_count)[:, None]
    return (indices - geometry.sample_count / 2) / geometry.rate_hz


def _simulate_car(rng: np.random.Generator, geometry: Geometry, speed_m_s: float) -> np.ndarray:
    positions_m = speed_m_s * _compute_times_s(geometry)
    return simulate_rolling_path(rng, geometry, positions_m, CAR_LENGTH_M)


def _simulate_crossing(
    rng: np.random.Generator, geometry: Geometry, speed_m_s: float
) -> np.ndarray:
    lateral_positions_m = speed_m_s * _compute_times_s(geometry)
    return simulate_rolling_path(rng, geometry, np.zeros(1), CAR_LENGTH_M, lateral_positions_m)


def _simulate_tractor(rng: np.random.Generator, geometry: Geometry, speed_m_s: float) -> np.ndarray:
    """Simulate a moving engine, whose signal is coherent between channels."""
    force = forces.simulate_engine(rng, geometry.sample_count, geometry.rate_hz).signal
    lateral_offset_m = rng.uniform(3, 15)
    return propagate_moving_force(
        rng, geometry, force, speed_m_s, lateral_offset_m, TRACTOR_SEGMENT_S
    )


def _simulate_stop(
    rng: np.random.Generator, geometry: Geometry, speed_m_s: float, is_idling: bool = False
) -> np.ndarray:
    """Simulate a car that brakes to a stop. Its rolling power is proportional to its speed."""
    times_s = _compute_times_s(geometry)
    braking_s = abs(speed_m_s) / rng.uniform(*DECELERATION_RANGE_M_S2)
    speed_fractions = np.clip(-times_s / braking_s, 0, 1)
    distances_m = speed_m_s * np.cumsum(speed_fractions, axis=0) / geometry.rate_hz
    waveforms = simulate_rolling_path(rng, geometry, distances_m - distances_m[-1], CAR_LENGTH_M)
    waveforms = normalise_waveforms(waveforms * np.sqrt(speed_fractions), geometry.rate_hz)
    if is_idling:
        is_near = np.abs(geometry.axial_offsets_m) < IDLE_RADIUS_M
        near_geometry = replace(geometry, axial_offsets_m=geometry.axial_offsets_m[is_near])
        engine = synthesise_line_signal(rng, "engine", near_geometry).waveforms
        waveforms[:, is_near] += rng.uniform(0.5, 1) * engine * np.clip(times_s + 1, 0, 1)
    return waveforms


JOURNEYS = {
    "car": Journey("vehicle", 14, _simulate_car),
    "tractor": Journey("vehicle", 3, _simulate_tractor),
    "crossing car": Journey("vehicle", 8, _simulate_crossing),
    "stopping car": Journey("vehicle_stop", 12, _simulate_stop),
    "idling car": Journey("vehicle_stop", 12, partial(_simulate_stop, is_idling=True)),
}
