"""Interprets the level profile along a line: where the fibre ends, and which ranges are unusual.

Channels beyond a cut show either a very low level or high-level random phase. A passing train also
changes the level by tens of decibels, so the tests here use the spectrum and the shape of the
profile as well.
"""

import math
from typing import NamedTuple

import numpy as np

from edge.health.geometry import SECTION_LENGTH_M, Geometry, compute_typical_level_db

# Each margin is a distance from the reference level.
CUT_LOW_MARGIN_DB = 18.0
CUT_HIGH_MARGIN_DB = 15.0
# This smaller margin applies to channels that have become dark.
DARK_MARGIN_DB = 8.0
OUTLIER_MARGIN_DB = 18.0
# A machine raises one cell above the surrounding fibre, and the adjacent cells by less. Optical
# fading affects each cell separately. Each pair is the minimum excess of the peak, and the minimum
# sum of the excesses of the two adjacent cells.
SOURCE_SHAPES_DB = ((9.0, 8.0), (15.0, 3.5), (OUTLIER_MARGIN_DB, -math.inf))
SURROUNDING_CELL_OFFSETS = range(-16, 17, 4)

# The increments of white noise have an autocorrelation of -0.5. Those of random phase have zero or
# negative autocorrelation, and those of an acoustic signal have positive autocorrelation.
MAX_WHITE_CORRELATION = -0.3
MAX_RANDOM_CORRELATION = 0.15
MIN_CUT_CHANNELS = 4
MIN_DARK_CHANNELS = 8
# The step at a cut is measured between this many channels on each side.
STEP_CHANNELS = 4
MIN_STEP_DB = 12.0
# Beyond a cut, up to one channel in four can appear intact.
INTACT_CHANNEL_WEIGHT = 3
# For identical channels of white noise, the median absolute deviation of the levels is about
# 2.7 dB divided by the square root of the snapshot's length. This limit adds a margin.
MAX_UNIFORM_DEVIATION_DB = 4.5


class Profile(NamedTuple):
    """Each channel's statistics over a few snapshots. Every array has shape (channel,)."""

    level_db: np.ndarray
    """The median level of the increments: -inf for a constant channel, NaN for a missing one."""
    min_level_db: np.ndarray
    max_level_db: np.ndarray
    correlation: np.ndarray
    is_idle: np.ndarray
    is_full_scale: np.ndarray

    def select_channels(self, channels: np.ndarray | slice) -> "Profile":
        """Return the profile of `channels`, which are indices, a mask or a slice."""
        return Profile(*(array[channels] for array in self))


def is_uniform(levels_db: np.ndarray, geometry: Geometry) -> bool:
    """Return whether `levels_db` differ only by chance. Fading makes a lit fibre irregular."""
    levels_db = levels_db[np.isfinite(levels_db)]
    if len(levels_db) < MIN_DARK_CHANNELS:
        return False
    deviation_db = np.median(np.abs(levels_db - np.median(levels_db)))
    return bool(deviation_db < MAX_UNIFORM_DEVIATION_DB / math.sqrt(geometry.snapshot_samples))


def is_dark(profile: Profile, geometry: Geometry) -> bool:
    """Return whether `profile` shows only the receiver's noise, which is white and uniform."""
    if profile.is_idle.mean() > 0.5:
        return True
    is_white = (profile.correlation < MAX_WHITE_CORRELATION).mean() > 0.5
    return bool(is_white) and is_uniform(profile.level_db, geometry)


def find_cut_index(
    profile: Profile, reference_db: np.ndarray, may_fall: np.ndarray, geometry: Geometry
) -> int | None:
    """Return the index in `profile` of the first channel beyond a cut, or None if there is none.

    Args:
        profile: The profile of the channels that are in use and not missing.
        reference_db: The levels of the same channels on the intact fibre.
        may_fall: Whether each reference level may include traffic or a machine.
        geometry: The stream's geometry.
    """
    is_low, is_random = _find_damaged_channels(profile, reference_db)
    is_dimmer = profile.max_level_db < reference_db - DARK_MARGIN_DB
    if (
        np.count_nonzero(is_dimmer) >= MIN_DARK_CHANNELS
        and is_dark(profile.select_channels(is_dimmer), geometry)
        and not is_uniform(reference_db[is_dimmer], geometry)
    ):
        is_low |= is_dimmer

    cut_index = _find_damaged_tail(is_low | is_random)
    if cut_index is None:
        return None
    tail = slice(cut_index, None)
    has_source_left = (
        (may_fall & is_low)[tail].mean() > 0.5
        and not is_dark(profile.select_channels(tail), geometry)
        and not _has_step(profile.level_db, cut_index)
    )
    return None if has_source_left else cut_index


def find_fibre_end(profile: Profile, geometry: Geometry) -> int | None:
    """Return the first channel beyond the end of the fibre, without a baseline, or None.

    Noise rises gradually along a long fibre, whereas its end is a step in the level, after which
    the level does not return.
    """
    channels = np.flatnonzero(~np.isnan(profile.level_db))
    # A baseline accepts the median level, even if a cut came after the first snapshot.
    profile = profile.select_channels(channels)
    profile = profile._replace(max_level_db=profile.level_db)
    if not geometry.is_line or len(channels) < 2 * MIN_CUT_CHANNELS:
        return None

    steps_db = _compute_steps_db(profile.level_db)
    section_channels = max(MIN_CUT_CHANNELS, round(SECTION_LENGTH_M / geometry.spacing_m))
    for step_index in (np.flatnonzero(steps_db >= MIN_STEP_DB) + 1).tolist():
        near_side = profile.select_channels(
            slice(max(0, step_index - section_channels), step_index)
        )
        reference_db = compute_typical_level_db(near_side.level_db)
        if not math.isfinite(reference_db):
            continue
        is_low, is_random = _find_damaged_channels(profile, reference_db)
        end_index = _find_damaged_tail(is_low | is_random)
        if end_index is None or not 0 < end_index <= step_index + STEP_CHANNELS:
            continue

        far_side = profile.select_channels(slice(end_index, None))
        is_weak_end = is_low[end_index:].mean() > 0.5
        if is_weak_end and _is_near_side_loud(near_side, far_side, geometry):
            continue
        if _has_step(profile.level_db, end_index):
            return int(channels[end_index])
    return None


def find_outliers(levels_db: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Compare each channel of `levels_db`, (band, channel), with the other channels.

    Band 0 is the level of the increments, and any others are the models' bands.

    Returns:
        Whether each channel is unusually weak, and whether it is unusually loud.
    """
    excess_db = levels_db - [geometry.compute_typical_db(band_db) for band_db in levels_db]
    is_weak = geometry.apply_majority_filter(excess_db[0] < -OUTLIER_MARGIN_DB)
    is_loud = geometry.apply_majority_filter((excess_db > OUTLIER_MARGIN_DB).any(axis=0))
    if geometry.is_line:
        for band_db in levels_db[1:]:
            is_loud = is_loud | _find_narrow_sources(band_db, geometry)
    return is_weak, is_loud & ~is_weak


def _is_near_side_loud(near_side: Profile, far_side: Profile, geometry: Geometry) -> bool:
    """Return whether a step down is the end of a vehicle or of damage, and not of the fibre."""
    if is_dark(far_side, geometry):
        return False
    far_db = np.median(far_side.level_db)
    return bool(
        (near_side.correlation > MAX_RANDOM_CORRELATION).mean() > 0.5
        or near_side.is_full_scale.any()
        or is_dark(near_side, geometry)
        or np.count_nonzero(np.abs(near_side.level_db - far_db) < DARK_MARGIN_DB)
        >= MIN_CUT_CHANNELS
    )


def _find_narrow_sources(levels_db: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Return the channels within one cell of a peak in `levels_db` that spans three cells."""
    excess_db = levels_db - geometry.apply_median_filter(levels_db, SURROUNDING_CELL_OFFSETS)
    sides_db = geometry.shift_by_cells(excess_db, -1) + geometry.shift_by_cells(excess_db, 1)
    is_peak = np.zeros(len(levels_db), bool)
    for min_peak_db, min_sides_db in SOURCE_SHAPES_DB:
        is_peak |= (excess_db > min_peak_db) & (sides_db > min_sides_db)
    return is_peak | geometry.shift_by_cells(is_peak, -1) | geometry.shift_by_cells(is_peak, 1)


def _find_damaged_channels(
    profile: Profile, reference_db: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the channels that are far below `reference_db`, and those that show random phase."""
    max_level_db = profile.max_level_db
    is_low = (max_level_db < reference_db - CUT_LOW_MARGIN_DB) | (max_level_db == -np.inf)
    is_high = profile.min_level_db > reference_db + CUT_HIGH_MARGIN_DB
    return is_low, is_high & (profile.correlation < MAX_RANDOM_CORRELATION)


def _find_damaged_tail(is_damaged: np.ndarray) -> int | None:
    """Return the index from which most channels are damaged, up to the last, or None."""
    if not is_damaged.any():
        return None
    # Accumulate weighted votes from the far end. The cut is where their sum is highest.
    vote_sums = np.cumsum(np.where(is_damaged, 1, -INTACT_CHANNEL_WEIGHT)[::-1])
    if vote_sums.max() < min(MIN_CUT_CHANNELS, len(is_damaged)):
        return None
    return len(is_damaged) - 1 - int(vote_sums.argmax())


def _compute_steps_db(levels_db: np.ndarray) -> np.ndarray:
    """Return the difference of the median levels on the two sides of each boundary.

    Element `i` belongs to the boundary between channels `i` and `i + 1`.
    """
    # A constant channel gets a finite level, so that two of them have a difference of zero.
    padded_db = np.pad(np.maximum(levels_db, -1000), STEP_CHANNELS - 1, mode="edge")
    windows_db = np.lib.stride_tricks.sliding_window_view(padded_db, STEP_CHANNELS)
    medians_db = np.median(windows_db, axis=1)
    return np.abs(medians_db[STEP_CHANNELS:] - medians_db[:-STEP_CHANNELS])


def _has_step(levels_db: np.ndarray, index: int) -> bool:
    """Return whether the level changes abruptly just before `index`."""
    start_index = max(0, index - STEP_CHANNELS)
    nearby_db = levels_db[start_index : index + STEP_CHANNELS]
    return index > 0 and bool(_compute_steps_db(nearby_db)[index - start_index - 1] >= MIN_STEP_DB)
