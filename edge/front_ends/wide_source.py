"""Finds the centre of a steady source that is audible over hundreds of metres of a line.

The network sees about 120 m, over which such a source is indistinguishable from weather or a change
of gain. This test compares each cell with cells that are much further away. It uses levels that
retain the common mode, because a source that covers most of a lane would be estimated as such.
"""

import numpy as np

# Levels are averaged over this many cells on each side.
SMOOTHING_CELLS = 8
# The minimum level of the centre above its noise floor.
MIN_EXCESS_DB = 12.0
# The level must be at least NEAR_DROP_DB lower at NEAR_CELLS from the centre, and FAR_DROP_DB lower
# at FAR_CELLS. Weather and changes of gain are uniform over the length that they affect.
NEAR_CELLS = 32
NEAR_DROP_DB = 1.5
FAR_CELLS = 96
FAR_DROP_DB = 6.0
# A point source's level falls most steeply near its centre, so the first drop is at least this
# fraction of the second. The level of a shower or a road has a rounded top.
MIN_NEAR_DROP_FRACTION = 0.22
# At the centre, the two drops at NEAR_CELLS differ by at most this fraction of their mean.
MAX_ASYMMETRY = 0.15
# Soil absorbs high frequencies within tens of metres, whereas rain produces them everywhere. The
# excess of the highest octave, in dB, must be under this fraction of the excess of the low bands.
MAX_HIGH_BAND_FRACTION = 0.4
# The level of a steady source is within this range of its short-term mean.
MAX_CHANGE_DB = 1.5
# At an end of the line, at most this fraction of NEAR_CELLS may contain a vehicle.
MAX_VEHICLE_FRACTION = 0.05


def find_wide_source_centres(
    excess_db: np.ndarray,
    high_band_excess_db: np.ndarray | None,
    change_db: np.ndarray,
    has_vehicle: np.ndarray,
) -> np.ndarray:
    """Return whether each cell is near the centre of a wide source in this hop.

    Each argument has shape (cell,), and is NaN for a cell without valid data.

    Args:
        excess_db: The short-term mean level of the low bands, relative to their noise floor.
        high_band_excess_db: The same for the highest octave that the feed has, or None.
        change_db: The hop's level in the low bands, relative to their short-term mean.
        has_vehicle: Whether a vehicle or a train is passing the cell.
    """
    if not np.fmax.reduce(excess_db) >= MIN_EXCESS_DB:
        return np.zeros(len(excess_db), bool)

    if high_band_excess_db is None:
        high_band_excess_db = np.zeros_like(excess_db)
    profile_db = _smooth_along_line(excess_db)
    near_drops_db = _compute_drops_db(profile_db, NEAR_CELLS)
    far_drops_db = _compute_drops_db(profile_db, FAR_CELLS)
    asymmetry_db = np.abs(near_drops_db[0] - near_drops_db[1])
    return (
        (profile_db >= MIN_EXCESS_DB)
        & ~_find_ends_near_vehicles(has_vehicle)
        & (near_drops_db.min(axis=0) >= NEAR_DROP_DB)
        & (asymmetry_db <= MAX_ASYMMETRY * near_drops_db.mean(axis=0))
        & (far_drops_db.min(axis=0) >= FAR_DROP_DB)
        & (near_drops_db.sum(axis=0) >= MIN_NEAR_DROP_FRACTION * far_drops_db.sum(axis=0))
        & (_smooth_along_line(high_band_excess_db) <= MAX_HIGH_BAND_FRACTION * profile_db)
        & (np.abs(_smooth_along_line(change_db)) <= MAX_CHANGE_DB)
    )


def _find_ends_near_vehicles(has_vehicle: np.ndarray) -> np.ndarray:
    """Mark the `NEAR_CELLS` at each end of the line, if they contain a vehicle.

    Only one side of such a cell is known, so a long train that crosses the end resembles a source.
    """
    is_marked = np.zeros_like(has_vehicle)
    for end_cells in (slice(NEAR_CELLS), slice(-NEAR_CELLS, None)):
        is_marked[end_cells] |= has_vehicle[end_cells].mean() > MAX_VEHICLE_FRACTION
    return is_marked


def _smooth_along_line(values: np.ndarray) -> np.ndarray:
    """Return the mean of the valid `values` within `SMOOTHING_CELLS` of each cell, or NaN."""
    kernel = np.ones(2 * SMOOTHING_CELLS + 1, np.float32)
    sums = np.convolve(np.nan_to_num(values), kernel)
    counts = np.convolve(~np.isnan(values), kernel)
    return (sums / np.where(counts, counts, np.nan))[SMOOTHING_CELLS:-SMOOTHING_CELLS]


def _compute_drops_db(profile_db: np.ndarray, distance_cells: int) -> np.ndarray:
    """Return how much lower `profile_db` is `distance_cells` before and after each cell, (2, cell).

    A side that is off the line takes the other side's value. If both are, the result is NaN.
    """
    padded_db = np.pad(profile_db, distance_cells, constant_values=np.nan)
    drops_db = profile_db - [padded_db[: len(profile_db)], padded_db[2 * distance_cells :]]
    return np.where(np.isnan(drops_db), drops_db[::-1], drops_db)
