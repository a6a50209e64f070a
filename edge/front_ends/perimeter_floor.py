"""The noise floor of each cell of a line, and the `perimeter` features that are relative to it.

The floor is an exponential moving average of the level in dB. It falls five times as fast as it
rises, so it converges near the lower third of the level's distribution. It is frozen wherever the
network detects a machine, so that sustained activity is never absorbed into the floor.
"""

from dataclasses import dataclass

import numpy as np

from edge.front_ends.accumulator import (
    compute_floor_correction_db,
    create_accumulator_state,
    limit_floor_rise,
)
from edge.front_ends.streaming import ABSENT_LEVEL_DB, MIN_FEATURE, Floor, normalise_levels

# The fractions of the difference from the current level that each hop adds to a rising floor, to a
# falling floor and to the short-term mean.
RISE_RATE = 0.004
FALL_RATE = 0.02
RECENT_RATE = 0.35
# A new floor copies the level for INITIAL_HOPS, while the wavelet filters fill. Its rates are then
# the settling rates divided by the number of valid hops, until they reach the normal rates.
INITIAL_HOPS = 3
SETTLING_RISE_RATE = 0.2
SETTLING_FALL_RATE = 1.5
# The level is briefly very low at the edge of a dropout. Limiting the difference to this value
# prevents that from lowering the floor.
MAX_FALL_DB = 10.0
# A detection freezes the floor for HOLD_HOPS, within HOLD_CELLS cells on each side.
HOLD_HOPS = 60
HOLD_CELLS = 16
# A frozen floor still falls where the level is more than this far below it, which exceeds the
# fluctuation of noise.
HOLD_MARGIN_DB = 4.0
# If three quarters of the line are more than GAIN_RISE_DB above the floor, or more than
# GAIN_FALL_DB below it, the excess is treated as a change of gain.
GAIN_RISE_DB = 10.0
GAIN_FALL_DB = 2.0
# On a long line, the gain is estimated from an evenly spaced subset of at least this many cells.
GAIN_CELLS = 128
# Where the floor's rise is limited, it may exceed the line's median rise by this much per hop,
# which is 0.2 dB per minute. The limit starts after UNLIMITED_HOPS, when a new floor has converged.
MAX_RISE_DB = 0.0035
UNLIMITED_HOPS = 120
# There is one accumulator for `digging`, and one for `machinery`.
ACCUMULATOR_COUNT = 2


@dataclass
class NoiseFloor(Floor):
    """The noise floor of one or more lines. In detection, each view is a separate line.

    The field names are the keys of the stored `.npz` file.
    """

    floor_db: np.ndarray
    """The noise floor, with shape (line, group, cell). NaN until the cell's first valid hop."""
    recent_db: np.ndarray
    """The mean level of the last few seconds, in the same shape. NaN after an invalid hop."""
    heard_hops: np.ndarray
    """The number of valid hops so far, with shape (line, 1, cell)."""
    held_hops: np.ndarray
    """The number of valid hops for which the floor remains frozen, with shape (line, 1, cell)."""
    lead_db: np.ndarray
    """How far `floor_db` has risen beyond its rate limit, in the same shape."""
    accumulators: np.ndarray
    """The states of the evidence accumulators, (1, accumulator, 3, cell), shared by all lines."""

    @staticmethod
    def create_empty(line_count: int, group_count: int, cell_count: int) -> "NoiseFloor":
        """Create a floor that has processed no hops."""
        level_shape = (line_count, group_count, cell_count)
        counter_shape = (line_count, 1, cell_count)
        return NoiseFloor(
            floor_db=np.full(level_shape, np.nan, np.float32),
            recent_db=np.full(level_shape, np.nan, np.float32),
            heard_hops=np.zeros(counter_shape, np.float32),
            held_hops=np.zeros(counter_shape, np.float32),
            lead_db=np.zeros(level_shape, np.float32),
            accumulators=np.array([[create_accumulator_state(cell_count)] * ACCUMULATOR_COUNT]),
        )

    def process_hop(
        self,
        levels_db: np.ndarray,
        gain_groups: slice = slice(None),
        is_rise_limited: bool = False,
    ) -> np.ndarray:
        """Update the floor with one hop, and return the hop's features.

        Args:
            levels_db: Levels with shape (line, frame, group, cell). NaN marks a missing level.
            gain_groups: The groups from which a change of gain is estimated.
            is_rise_limited: Whether to keep a source that grows slowly above the floor.

        Returns:
            Features with shape (line, frame, 2, group, cell). The first are relative to
            `recent_db`, which shows impacts regardless of the floor. The second are relative to the
            floor.
        """
        mean_db = levels_db.mean(axis=1)
        has_missing = bool(np.isnan(mean_db.min()))
        if has_missing:
            levels_db, mean_db = _fill_missing_levels(levels_db)

        self.recent_db += RECENT_RATE * (mean_db - self.recent_db)
        np.copyto(self.recent_db, mean_db, where=np.isnan(self.recent_db))
        change_db = self._update_floor(mean_db)
        floor_db = self._apply_rise_limit(change_db) if is_rise_limited else self.floor_db

        gain_db = self._estimate_gain_db(gain_groups)
        references_db = np.stack([self.recent_db, floor_db + gain_db], axis=1)
        features = normalise_levels(levels_db[:, :, None] - references_db[:, None], has_missing)
        absent_lines, absent_groups = np.nonzero(levels_db[:, 0, :, 0] == ABSENT_LEVEL_DB)
        features[absent_lines, :, :, absent_groups] = MIN_FEATURE
        return features

    def freeze_cells(self, is_active: np.ndarray) -> None:
        """Freeze the floor for `HOLD_HOPS` around each true cell of `is_active`, (line, cell)."""
        for line_index, cell_index in np.argwhere(is_active).tolist():
            start_cell = max(0, cell_index - HOLD_CELLS)
            stop_cell = cell_index + HOLD_CELLS + 1
            self.held_hops[line_index, :, start_cell:stop_cell] = HOLD_HOPS

    def find_machine_cells(self) -> np.ndarray:
        """Return whether each cell is frozen in any line, with shape (cell,)."""
        return self.held_hops.any(axis=(0, 1))

    def _update_floor(self, mean_db: np.ndarray) -> np.ndarray:
        """Move the floor towards a hop's `mean_db`, (line, group, cell), and return the change."""
        is_valid = ~np.isnan(mean_db[:, :1])
        self.heard_hops += is_valid
        # A migrated floor is NaN in the groups that the stored one lacked.
        is_new = is_valid & ((self.heard_hops <= INITIAL_HOPS) | np.isnan(self.floor_db))
        np.copyto(self.floor_db, mean_db, where=is_new)

        is_frozen = self.held_hops > 0
        has_frozen_cells = is_frozen.any()
        is_adapting = is_valid & ~is_frozen
        excess_db = np.where(is_valid, np.maximum(mean_db - self.floor_db, -MAX_FALL_DB), 0)
        if has_frozen_cells:
            np.copyto(excess_db, np.minimum(0, excess_db + HOLD_MARGIN_DB), where=is_frozen)

        hop_counts = np.maximum(self.heard_hops, 1)
        rise_rates = np.maximum(RISE_RATE, SETTLING_RISE_RATE / hop_counts)
        fall_rates = np.maximum(FALL_RATE, SETTLING_FALL_RATE / hop_counts)
        change_db = excess_db * np.where(excess_db > 0, rise_rates, fall_rates)

        if has_frozen_cells:
            # Frozen cells receive the mean change of the other cells, so that they still track
            # changes of gain and weather that affect the whole line.
            adapting_counts = np.maximum(is_adapting.sum(axis=2, keepdims=True), HOLD_CELLS)
            line_change_db = (change_db * is_adapting).sum(axis=2, keepdims=True) / adapting_counts
            change_db += is_frozen * line_change_db
            self.held_hops -= is_frozen & is_valid
        self.floor_db += change_db
        return change_db

    def _apply_rise_limit(self, change_db: np.ndarray) -> np.ndarray:
        """Update `lead_db` with one hop's `change_db`, and return the limited floor."""
        # The limit is raised by the lead of the median cell, so that the floor still follows
        # weather, traffic and changes of gain that affect most of the line.
        subset_db = self.lead_db[:, :, :: max(1, self.lead_db.shape[2] // GAIN_CELLS)]
        median_index = (subset_db.shape[2] - 1) // 2
        line_lead_db = np.sort(subset_db)[:, :, median_index, None]
        limit_floor_rise(self.lead_db, change_db - (line_lead_db + np.float32(MAX_RISE_DB)))
        self.lead_db *= self.heard_hops > UNLIMITED_HOPS
        return self.floor_db - compute_floor_correction_db(self.lead_db)

    def _estimate_gain_db(self, groups: slice) -> np.ndarray:
        """Estimate each line's change of gain from the quartiles of its level above the floor.

        The result has shape (line, 1, 1).
        """
        line_count, _, cell_count = self.floor_db.shape
        subset = np.s_[:, groups, :: max(1, cell_count // GAIN_CELLS)]
        sorted_excess_db = np.sort(
            (self.recent_db[subset] - self.floor_db[subset]).reshape(line_count, -1)
        )

        # NaN sorts last, so the valid values of each line come first.
        valid_counts = np.count_nonzero(~np.isnan(sorted_excess_db), axis=1)
        last_indices = np.maximum(0, valid_counts - 1)
        quartile_indices = [last_indices // 4, last_indices - last_indices // 4]
        lower_db, upper_db = sorted_excess_db[np.arange(line_count), quartile_indices]

        gain_db = np.maximum(0, lower_db - GAIN_RISE_DB) + np.minimum(0, upper_db + GAIN_FALL_DB)
        return gain_db[:, None, None]


def _fill_missing_levels(levels_db: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace NaN in `levels_db`, (line, frame, group, cell), with the mean of the valid frames.

    Returns:
        The filled levels, and the means with shape (line, group, cell). All the means of a cell are
        NaN if any of its groups has no valid frame.
    """
    is_missing = np.isnan(levels_db)
    valid_counts = levels_db.shape[1] - is_missing.sum(axis=1, dtype=np.float32)
    has_all_groups = valid_counts.all(axis=1, keepdims=True)
    valid_counts = np.where(has_all_groups, valid_counts, np.float32("nan"))
    mean_db = np.where(is_missing, 0, levels_db).sum(axis=1) / valid_counts
    return np.where(is_missing, mean_db[:, None], levels_db), mean_db
