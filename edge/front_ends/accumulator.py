"""Evidence that accumulates over about ten minutes, for each cell of a line or each point sensor.

A network remembers at most a minute, and a noise floor follows any slow change. Work that is
sparse, intermittent or introduced gradually would evade both. `accumulate_evidence` therefore
counts episodes of activity that are each too short for an alarm, and `limit_floor_rise` stops a
floor from following a source that grows slowly.
"""

from typing import NamedTuple

import numpy as np

# The time constants with which evidence decays: normally, and after too long a pause or while a
# harmless source explains the activity.
DECAY_S = 600.0
FAST_DECAY_S = 10.0
# The logit is zero when the evidence is 1. The evidence saturates at MAX_EVIDENCE.
LOGITS_PER_EVIDENCE = 20.0
MAX_EVIDENCE = 1.4
# After an episode, the logit is held for this multiple of the preceding pause, plus MIN_HOLD_S, so
# that sparse work raises one continuous alarm.
HOLD_PAUSE_RATIO = 1.4
MIN_HOLD_S = 2.0
# A floor may lead its rate limit by this much, which exceeds its normal fluctuation.
ALLOWED_LEAD_DB = 3.0


class AccumulationRule(NamedTuple):
    """How one kind of activity adds to the evidence."""

    episode_gain: float
    """The evidence that the start of an episode adds."""
    gain_per_s: float
    """The evidence that each second of activity adds."""
    min_pause_s: float
    """Activity that resumes after a shorter pause continues the same episode."""
    max_pause_s: float
    """The evidence decays rapidly after a pause of this length."""


def create_accumulator_state(cell_count: int) -> np.ndarray:
    """Create the state of an accumulator without evidence, with shape (3, cell).

    The rows are the evidence, the time since the latest activity, and the length of the pause
    before the latest episode.
    """
    state = np.zeros((3, cell_count), np.float32)
    state[1] = DECAY_S
    return state


def accumulate_evidence(
    state: np.ndarray,
    rule: AccumulationRule,
    is_active: np.ndarray,
    elapsed_s: np.ndarray,
    is_explained: np.ndarray | bool = False,
) -> np.ndarray:
    """Advance `state` in place by one hop, and return each cell's logit.

    Args:
        state: An array from `create_accumulator_state`.
        rule: The gains and the limits of a pause.
        is_active: Whether the hop contains the activity, with shape (cell,).
        elapsed_s: The hop's duration for each cell, or 0 for a cell without valid data.
        is_explained: Whether a harmless source, such as a vehicle, is present in each cell.

    Returns:
        Logits with shape (cell,). They are -inf where the activity has ended.
    """
    evidence, idle_s, pause_s = state
    is_active = is_active & (elapsed_s > 0)
    is_expired = idle_s > rule.max_pause_s
    evidence *= 1 - (is_expired | is_explained) * elapsed_s / np.float32(FAST_DECAY_S)

    if is_active.any():
        is_episode_start = is_active & (idle_s >= rule.min_pause_s)
        np.copyto(pause_s, idle_s * ~is_expired, where=is_episode_start)
        # The normal decay is applied after each pause, so that an alarm does not end during one.
        evidence *= np.exp(-pause_s * is_episode_start / np.float32(DECAY_S))
        evidence += rule.episode_gain * is_episode_start + rule.gain_per_s * elapsed_s * is_active
        np.minimum(evidence, MAX_EVIDENCE, out=evidence)
    idle_s += elapsed_s
    idle_s[is_active] = 0

    is_held = idle_s <= HOLD_PAUSE_RATIO * pause_s + MIN_HOLD_S
    return np.where(is_held, LOGITS_PER_EVIDENCE * (evidence - 1), np.float32(-np.inf))


def release_hold(state: np.ndarray) -> None:
    """Keep the evidence of `state`, but make its logits -inf until the activity recurs.

    Call this after a gap, during which the activity may have ended.
    """
    _, idle_s, pause_s = state
    pause_s[:] = 0
    np.maximum(idle_s, MIN_HOLD_S, out=idle_s)


def limit_floor_rise(lead_db: np.ndarray, excess_rise_db: np.ndarray) -> None:
    """Add `excess_rise_db` to `lead_db` in place, without letting it become negative.

    Args:
        lead_db: How far a noise floor is above a floor whose rate of rise is limited.
        excess_rise_db: The floor's change in this hop, minus the rise that the limit allows.
    """
    np.maximum(lead_db + excess_rise_db, 0, out=lead_db)


def compute_floor_correction_db(lead_db: np.ndarray) -> np.ndarray:
    """Return the amount to subtract from a floor that has risen too quickly by `lead_db`."""
    return np.maximum(lead_db - np.float32(ALLOWED_LEAD_DB), 0)
