"""Lowers the `digging` and `walking` logits where impacts occur all along the line, as in rain.

Among the drops on hundreds of cells, a few happen to have the rhythm of blows. As in a radar's CFAR
detector, each cell is therefore compared with reference cells on both sides of a guard interval.
"""

import numpy as np

# The reference cells lie between these distances, and there must be MIN_REFERENCE_CELLS of them.
GUARD_CELLS = 8
REFERENCE_RADIUS_CELLS = 48
MIN_REFERENCE_CELLS = 12
# A cell has impacts if its `digging` logit exceeds the first value. One whose `vehicle` cue exceeds
# the second counts against them, because the network already allows for traffic.
MIN_IMPACT_LOGIT = -3.0
MIN_VEHICLE_LOGIT = -1.0
# The fraction of the difference from the current clutter that each hop adds to its moving average.
AVERAGING_RATE = 0.05
# The penalty is proportional to the fraction of the reference cells that have impacts.
PENALTY_LOGITS_PER_FRACTION = 10.0
MAX_PENALTY_LOGITS = 2.0


def update_clutter_penalty(
    mean_clutter: np.ndarray, digging_logits: np.ndarray, vehicle_logits: np.ndarray
) -> np.ndarray:
    """Update `mean_clutter` in place with one hop, and return the logits to subtract.

    All arrays have shape (cell,).
    """
    has_impacts = digging_logits > MIN_IMPACT_LOGIT
    clutter = np.subtract(has_impacts, vehicle_logits > MIN_VEHICLE_LOGIT, dtype=np.float32)
    mean_clutter += AVERAGING_RATE * (clutter - mean_clutter)

    reference_counts = _sum_reference_cells(np.ones_like(clutter))
    fractions = _sum_reference_cells(mean_clutter) / np.maximum(reference_counts, 1)
    fractions[reference_counts < MIN_REFERENCE_CELLS] = 0
    return np.clip(PENALTY_LOGITS_PER_FRACTION * fractions, 0, MAX_PENALTY_LOGITS)


def _sum_reference_cells(values: np.ndarray) -> np.ndarray:
    """Return the sum of `values`, (cell,), over the reference cells of each cell."""
    offsets = np.arange(-REFERENCE_RADIUS_CELLS, REFERENCE_RADIUS_CELLS + 1)
    kernel = (np.abs(offsets) > GUARD_CELLS).astype(np.float32)
    return np.convolve(values, kernel)[REFERENCE_RADIUS_CELLS:-REFERENCE_RADIUS_CELLS]
