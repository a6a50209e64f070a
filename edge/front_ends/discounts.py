"""Lowers the `perimeter` logits that optical fading or a running machine could explain.

A fade raises the noise of one channel in every band. The network rejects nearly all fades, but a
long line has very many of them. Labels' logits have shape (cell, column), and are modified in
place.
"""

import numpy as np

# The start of a fade can resemble footsteps, but only in one cell. A `walking` logit may therefore
# exceed the higher logit of the two adjacent cells by at most this much.
MAX_WALKING_PROMINENCE = 2.0
# A steady signal is not a fade if its excess in the low bands exceeds that in the highest octave by
# this much. Any other signal needs a `machinery` logit that is higher by FADE_PENALTY_LOGITS.
MIN_SPECTRAL_SLOPE_DB = 1.5
FADE_PENALTY_LOGITS = 1.9
# The start of a machine can resemble footsteps. Within ONSET_RADIUS_CELLS, each logit by which the
# `running` cue exceeds MAX_WALKING_CUE_LOGIT lowers the `walking` logit by ONSET_PENALTY_RATIO.
ONSET_RADIUS_CELLS = 2
MAX_WALKING_CUE_LOGIT = -1.0
ONSET_PENALTY_RATIO = 2.0


def compute_nearby_maximum(values: np.ndarray, radius_cells: int) -> np.ndarray:
    """Return the maximum of `values`, (cell,), within `radius_cells` of each cell."""
    maxima = values.copy()
    for distance in range(1, radius_cells + 1):
        np.maximum(maxima[distance:], values[:-distance], out=maxima[distance:])
        np.maximum(maxima[:-distance], values[distance:], out=maxima[:-distance])
    return maxima


def apply_onset_penalty(logits: np.ndarray, running_logits: np.ndarray) -> None:
    """Lower the `walking` logits near any high value of `running_logits`, with shape (cell,)."""
    cue_excess = compute_nearby_maximum(running_logits, ONSET_RADIUS_CELLS) - MAX_WALKING_CUE_LOGIT
    logits -= ONSET_PENALTY_RATIO * np.maximum(cue_excess, 0)[:, None]


def limit_walking_prominence(logits: np.ndarray) -> None:
    """Apply `MAX_WALKING_PROMINENCE`, or `FADE_PENALTY_LOGITS` if no adjacent cell is valid."""
    padded_logits = np.pad(logits, ((1, 1), (0, 0)), constant_values=-np.inf)
    limits = np.maximum(padded_logits[:-2], padded_logits[2:]) + MAX_WALKING_PROMINENCE
    np.copyto(limits, logits - FADE_PENALTY_LOGITS, where=np.isneginf(limits))
    np.minimum(logits, limits, out=logits)


def apply_fade_penalty(
    logits: np.ndarray, band_excess_db: np.ndarray, octave_excess_db: np.ndarray | None
) -> None:
    """Subtract `FADE_PENALTY_LOGITS` from `logits`, except where the spectrum excludes a fade.

    Args:
        logits: The `machinery` logits.
        band_excess_db: The level of the low bands above their floor, with shape (group, cell).
        octave_excess_db: The same for the feed's highest octave, (cell,), or None if it has none.
    """
    if octave_excess_db is None:
        logits -= FADE_PENALTY_LOGITS
    else:
        is_flat = band_excess_db.max(axis=0) < octave_excess_db + MIN_SPECTRAL_SLOPE_DB
        logits[is_flat] -= FADE_PENALTY_LOGITS
