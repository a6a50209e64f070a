"""Training targets that specify when and where a simulated threat must raise an alarm.

A target is 1 once the strip has contained enough evidence to identify the threat, and 0 where there
is no threat. It is NaN, which the loss ignores, while the evidence is insufficient and in the cells
adjacent to a threat.
"""

from typing import NamedTuple

import numpy as np

# A cell is a positive example if it has at least this fraction of the highest energy of any cell.
POSITIVE_ENERGY_FRACTION = 0.6
# Any other cell is ignored if it has at least this fraction, or is within this radius of a positive
# cell.
IGNORED_ENERGY_FRACTION = 0.35
IGNORED_RADIUS_CELLS = 4
# A signal is detectable if, in any group, its power exceeds this multiple of all other power.
DETECTABLE_POWER_RATIO = 2.5
# Digging and walking require an alarm after this many detectable strikes within their windows.
MIN_DIGGING_STRIKES = 3
DIGGING_WINDOW_HOPS = 45
MIN_WALKING_STRIKES = 4
WALKING_WINDOW_HOPS = 7
# A machine requires an alarm once it has run for MIN_RUNNING_HOPS of the last RUNNING_WINDOW_HOPS,
# and has been detectable for a total of MIN_DETECTABLE_HOPS.
MIN_RUNNING_HOPS = 13
RUNNING_WINDOW_HOPS = 30
MIN_DETECTABLE_HOPS = 7
# A cue is required only if the signal's power exceeds this multiple of all other power. The
# `impact` cue is due IMPACT_DELAY_HOPS after a blow, when it is clear whether a vehicle caused it.
CUE_POWER_RATIO = 6.0
IMPACT_DELAY_HOPS = 2
# The `vehicle` cue is required where a vehicle has this fraction of its highest power within
# VEHICLE_RADIUS_CELLS, and is forbidden where it has less than the second fraction.
POSITIVE_VEHICLE_FRACTION = 0.6
NEGATIVE_VEHICLE_FRACTION = 0.1
VEHICLE_RADIUS_CELLS = 8


class Detectability(NamedTuple):
    """The hops in which one threat must or may be in alarm. Each array has shape (hop,)."""

    is_alarm_required: np.ndarray
    is_alarm_allowed: np.ndarray
    age_hops: np.ndarray
    """The number of hops since the threat's onset, which is negative before the onset."""
    is_cue_required: np.ndarray
    """The hops in which the `impact` or `running` cue must be present."""
    is_cue_allowed: np.ndarray


def _compute_trailing_sums(values: np.ndarray, window_hops: int) -> np.ndarray:
    """Sum `values` along the first axis, over the `window_hops` hops that end at each hop."""
    sums = np.cumsum(values, axis=0, dtype=np.float64)
    sums[window_hops:] -= sums[:-window_hops].copy()
    return sums


def _has_recent_activity(activity: np.ndarray, window_hops: int) -> np.ndarray:
    """Return whether `activity` is positive in any of the `window_hops` that end at each hop."""
    return _compute_trailing_sums(activity, window_hops) > 0


def _compute_age_hops(is_active: np.ndarray) -> np.ndarray:
    """Return each hop's offset from the first true element of `is_active`."""
    return np.arange(len(is_active)) - is_active.argmax()


def compute_strike_detectability(
    label: str,
    signal_power: np.ndarray,
    background_power: np.ndarray,
    level_weights: np.ndarray,
    strike_frames: np.ndarray,
    hop_frames: int,
) -> Detectability:
    """Compute the detectability of a threat that consists of strikes (blows or footsteps).

    Args:
        label: Either "digging" or "walking".
        signal_power: The threat's power, with shape (frame, group, cell).
        background_power: The power of everything else in the strip, in the same shape.
        level_weights: The weights, (group,), with which the threat is located.
        strike_frames: The frame index of each strike. Strikes outside the strip are ignored.
        hop_frames: The number of frames in a hop.
    """
    hop_count = len(signal_power) // hop_frames
    strike_frames = strike_frames[(strike_frames >= 1) & (strike_frames < len(signal_power) - 2)]

    # Each strike is measured over three frames, in the cell where it has the most energy. The two
    # energy arrays have shape (strike, group).
    window_frames = strike_frames[:, None] + np.arange(-1, 2)
    peak_cells = (level_weights @ signal_power[window_frames].sum(axis=1)).argmax(axis=1)[:, None]
    signal_energy = signal_power[window_frames, :, peak_cells].sum(axis=1)
    background_energy = background_power[window_frames, :, peak_cells].sum(axis=1)
    is_detectable = (signal_energy > DETECTABLE_POWER_RATIO * background_energy).any(axis=1)

    # A detectable strike is counted at the first frame after its three-frame window.
    detection_frames = strike_frames[is_detectable] + 2
    detection_counts = np.bincount(detection_frames // hop_frames, minlength=hop_count)
    strike_counts = np.bincount(strike_frames // hop_frames, minlength=hop_count)

    if label == "walking":
        window_hops = WALKING_WINDOW_HOPS
        min_strike_count = MIN_WALKING_STRIKES
        required_hold_hops = 3
        allowed_hold_hops = WALKING_WINDOW_HOPS
    else:
        window_hops = DIGGING_WINDOW_HOPS
        min_strike_count = MIN_DIGGING_STRIKES
        # The alarm must continue after the latest blow for about one interval between blows.
        interval_hops = 1.0
        if len(strike_frames) > 1:
            interval_hops = np.quantile(np.diff(strike_frames), 0.8) / hop_frames
        required_hold_hops = int(1.3 * interval_hops + 2)
        allowed_hold_hops = int(2 * interval_hops + 10)

    is_prominent = (signal_energy > CUE_POWER_RATIO * background_energy).any(axis=1)
    cue_hops = strike_frames[is_prominent] // hop_frames + IMPACT_DELAY_HOPS
    cue_counts = np.bincount(cue_hops, minlength=hop_count)[:hop_count]

    has_evidence = _compute_trailing_sums(detection_counts, window_hops) >= min_strike_count
    return Detectability(
        is_alarm_required=has_evidence & _has_recent_activity(strike_counts, required_hold_hops),
        is_alarm_allowed=_has_recent_activity(strike_counts, allowed_hold_hops),
        age_hops=_compute_age_hops(strike_counts > 0),
        is_cue_required=_has_recent_activity(cue_counts, window_hops=2),
        is_cue_allowed=_has_recent_activity(strike_counts, IMPACT_DELAY_HOPS + 4),
    )


def sum_hop_power(power: np.ndarray, hop_frames: int) -> np.ndarray:
    """Sum `power`, with shape (frame, ...), over each `hop_frames` frames."""
    return power.reshape(-1, hop_frames, *power.shape[1:]).sum(axis=1)


def compute_machinery_detectability(
    signal_power: np.ndarray,
    background_power: np.ndarray,
    level_weights: np.ndarray,
    hop_frames: int,
) -> Detectability:
    """Compute the detectability of a machine, in the cell where it has the most energy in each hop.

    The parameters are those of `compute_strike_detectability`.
    """
    hop_power = sum_hop_power(signal_power, hop_frames)
    hop_indices = np.arange(len(hop_power))
    peak_cells = (level_weights @ hop_power).argmax(axis=1)
    signal_energy = hop_power[hop_indices, :, peak_cells]
    background_energy = sum_hop_power(background_power, hop_frames)[hop_indices, :, peak_cells]

    total_energy = signal_energy @ level_weights
    is_running = total_energy > 0.15 * total_energy.max()
    is_present = total_energy > 1e-3 * total_energy.max()
    is_detectable = (signal_energy > DETECTABLE_POWER_RATIO * background_energy).any(axis=1)

    is_sustained = _compute_trailing_sums(is_running, RUNNING_WINDOW_HOPS) >= MIN_RUNNING_HOPS
    has_evidence = is_sustained & (np.cumsum(is_detectable) >= MIN_DETECTABLE_HOPS)
    is_prominent = is_running & (signal_energy > CUE_POWER_RATIO * background_energy).any(axis=1)
    return Detectability(
        is_alarm_required=has_evidence & _has_recent_activity(is_running, window_hops=4),
        is_alarm_allowed=_has_recent_activity(is_present | is_detectable, window_hops=12),
        age_hops=_compute_age_hops(is_detectable | is_running),
        is_cue_required=_compute_trailing_sums(is_prominent, window_hops=4) >= 3,
        is_cue_allowed=_has_recent_activity(is_present | is_detectable, window_hops=5),
    )


def compute_cell_targets(
    detectability: Detectability, hop_power: np.ndarray, is_moving: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Assign the targets of one threat to the cells that receive its signal.

    Args:
        detectability: The hops in which the threat must or may be in alarm.
        hop_power: The threat's in-band power, with shape (hop, cell).
        is_moving: Whether to locate the threat from the last 4 hops, instead of the whole strip.

    Returns:
        The targets (1, 0 or NaN) of the label, the ages in hops (NaN where there is no age target),
        and the targets of the cue. Each has shape (hop, cell).
    """
    if is_moving:
        energy = _compute_trailing_sums(hop_power, window_hops=4)
    else:
        energy = hop_power.sum(axis=0, keepdims=True)
    energy_fraction = energy / np.maximum(energy.max(axis=1, keepdims=True), 1e-20)
    is_at_threat = energy_fraction >= POSITIVE_ENERGY_FRACTION
    has_significant_energy = energy_fraction >= IGNORED_ENERGY_FRACTION

    cell_indices = np.arange(energy_fraction.shape[1])
    adjacency_matrix = np.abs(cell_indices - cell_indices[:, None]) <= IGNORED_RADIUS_CELLS
    is_near_threat = (is_at_threat @ adjacency_matrix) | has_significant_energy
    if is_moving:
        # The cells near the walker's recent positions are ignored too.
        is_near_threat = _has_recent_activity(is_near_threat, WALKING_WINDOW_HOPS)

    is_required = detectability.is_alarm_required[:, None]
    is_allowed = detectability.is_alarm_allowed[:, None]
    target_values = _select_targets(is_required & is_at_threat, is_allowed & is_near_threat)
    cue_targets = _select_targets(
        is_required=detectability.is_cue_required[:, None] & is_at_threat,
        is_allowed=detectability.is_cue_allowed[:, None] & is_near_threat,
    )

    # The detector uses only the age at the start of an alarm. The age therefore has a target only
    # from 3 hops before the alarm is first required until 15 hops after.
    age_hops = detectability.age_hops[:, None]
    hops_since_required = _compute_age_hops(detectability.is_alarm_required)[:, None]
    is_near_alarm_start = is_required.any() & (np.abs(hops_since_required - 6) < 10)
    has_age = is_near_alarm_start & is_allowed & has_significant_energy & (age_hops >= 0)
    return target_values, np.where(has_age, age_hops, np.nan), cue_targets


def compute_vehicle_targets(
    vehicle_power: np.ndarray, total_power: np.ndarray, noise_power: np.ndarray, hop_frames: int
) -> np.ndarray:
    """Return the targets of the `vehicle` cue, with shape (hop, cell).

    Args:
        vehicle_power: The in-band power of all moving vehicles, with shape (frame, cell).
        total_power: The in-band power of the whole strip, in the same shape.
        noise_power: The median in-band power of the background, with shape (cell,).
        hop_frames: The number of frames in a hop.
    """
    hop_power = sum_hop_power(vehicle_power, hop_frames) / hop_frames
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(hop_power, ((0, 0), (VEHICLE_RADIUS_CELLS, VEHICLE_RADIUS_CELLS))),
        window_shape=hop_power.shape[1],
        axis=1,
    )
    peak_power = windows.max(axis=1)

    is_dominant = 2 * hop_frames * hop_power > sum_hop_power(total_power, hop_frames)
    is_at_vehicle = hop_power > np.maximum(POSITIVE_VEHICLE_FRACTION * peak_power, 4 * noise_power)
    is_audible = hop_power > np.maximum(NEGATIVE_VEHICLE_FRACTION * peak_power, 0.7 * noise_power)
    return _select_targets(is_at_vehicle & is_dominant, _has_recent_activity(is_audible, 2))


def _select_targets(is_required: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    """Return 1 where an output is required, NaN where it is only allowed, and 0 elsewhere."""
    return np.where(is_required, 1, np.where(is_allowed, np.nan, 0))


def merge_targets(target_values: np.ndarray, additional_values: np.ndarray) -> None:
    """Merge `additional_values` into `target_values` in place, with precedence 1, NaN, then 0."""
    is_positive = (target_values == 1) | (additional_values == 1)
    target_values[:] = np.where(is_positive, 1, np.maximum(target_values, additional_values))
