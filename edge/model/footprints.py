"""Finds the parts of a line at which a vehicle may be present, in one hop.

The `perimeter` network's `vehicle` cue excludes most fades, rain and stationary machines. The level
within the cue's extent then locates the source. `edge.alarms.vehicle_tracks` links the results.
"""

import numpy as np

from edge.core.records import Footprint
from edge.front_ends.discounts import compute_nearby_maximum

MIN_CUE_LOGIT = -1.5
MIN_LEVEL_DB = 1.6
# A footprint includes only the cells within this range of the highest level within this radius.
CORE_RANGE_DB = 8.0
CORE_RADIUS_CELLS = 12
# Rain raises a long section uniformly. The lowest mean level of the blocks within this radius is
# therefore subtracted, unless the line is so short that one train could cover it.
BLOCK_CELLS = 8
BACKGROUND_RADIUS_BLOCKS = 8
MIN_BACKGROUND_CELLS = 80
# The cells differ in their response to rain, so up to this much more is subtracted.
MAX_BACKGROUND_MARGIN_DB = 4.0
# Cells that are at most this far apart belong to one footprint.
MAX_STEP_CELLS = 3
# A footprint is clipped if a cell within this distance of it is invalid, or is beyond the line.
CLIP_MARGIN_CELLS = 2
# The network's cue is unreliable within this distance of such a cell.
END_MARGIN_CELLS = 6
# This bounds the work of one hop. The footprints with the highest logits are retained.
MAX_FOOTPRINTS = 500


def find_footprints(
    cue_logits: np.ndarray, excess_db: np.ndarray, first_channel: int, cell_channels: int
) -> list[Footprint]:
    """Return the footprints of one hop, in order of channel.

    Args:
        cue_logits: The logits of the `vehicle` cue, with shape (cell,). An invalid cell has -inf.
        excess_db: The levels above the noise floor, with shape (cell,).
        first_channel: The first channel of cell 0.
        cell_channels: The number of channels in a cell.
    """
    cells = np.flatnonzero(cue_logits > MIN_CUE_LOGIT)
    all_levels_db = _smooth_levels_db(excess_db)
    cells = cells[all_levels_db[cells] > MIN_LEVEL_DB]
    levels_db = all_levels_db[cells]
    nearby_cells = cells + np.arange(-CORE_RADIUS_CELLS, CORE_RADIUS_CELLS + 1)[:, None]
    is_core = levels_db > all_levels_db.take(nearby_cells, mode="clip").max(axis=0) - CORE_RANGE_DB
    cells = cells[is_core]
    levels_db = levels_db[is_core]
    if not len(cells):
        return []

    offsets = np.flatnonzero(np.diff(cells, prepend=-MAX_STEP_CELLS - 1) > MAX_STEP_CELLS)
    first_cells = cells[offsets]
    last_cells = np.maximum.reduceat(cells, offsets)
    logits = cue_logits[cells]
    weights = (levels_db * (logits - MIN_CUE_LOGIT)).astype(float)
    centre_cells = np.add.reduceat(weights * cells, offsets) / np.add.reduceat(weights, offsets)
    max_logits = np.maximum.reduceat(logits, offsets)

    is_invalid = np.pad(np.isinf(cue_logits), END_MARGIN_CELLS, constant_values=True)
    first_indices = first_cells + END_MARGIN_CELLS
    last_indices = last_cells + END_MARGIN_CELLS
    columns = (
        first_channel + cell_channels * first_cells,
        first_channel + cell_channels * (last_cells + 1),
        first_channel + cell_channels * (centre_cells + 0.5) - 0.5,
        np.maximum.reduceat(levels_db, offsets),
        max_logits,
        is_invalid[first_indices - CLIP_MARGIN_CELLS],
        is_invalid[last_indices + CLIP_MARGIN_CELLS],
        is_invalid[first_indices - END_MARGIN_CELLS] | is_invalid[last_indices + END_MARGIN_CELLS],
    )
    indices = np.sort(np.argsort(-max_logits, kind="stable")[:MAX_FOOTPRINTS])
    return list(map(Footprint, *(column[indices].tolist() for column in columns)))


def _smooth_levels_db(excess_db: np.ndarray) -> np.ndarray:
    """Remove fades and any uniform rise from `excess_db`, with shape (cell,)."""
    # The median of three cells removes a fade, which affects only one.
    padded_db = np.concatenate([excess_db[:1], excess_db, excess_db[-1:]])
    lower_db = np.minimum(padded_db[:-2], padded_db[2:])
    upper_db = np.maximum(padded_db[:-2], padded_db[2:])
    levels_db = np.clip(excess_db, lower_db, upper_db)
    if len(levels_db) < MIN_BACKGROUND_CELLS:
        return levels_db

    offsets = np.arange(0, len(levels_db) - BLOCK_CELLS + 1, BLOCK_CELLS)
    block_sizes = np.diff(offsets, append=len(levels_db))
    means_db = np.add.reduceat(levels_db, offsets) / block_sizes
    background_db = -compute_nearby_maximum(-means_db, BACKGROUND_RADIUS_BLOCKS)
    background_db = np.maximum(0, background_db)
    background_db += np.minimum(background_db, MAX_BACKGROUND_MARGIN_DB)
    return levels_db - background_db.repeat(block_sizes)
