"""Holds the last few snapshots, because a fault opens only when all of them show it."""

from dataclasses import dataclass

import numpy as np

from edge.health.geometry import Geometry
from edge.health.noise import compute_lower_median
from edge.health.profile import Profile
from edge.health.snapshot import SnapshotStatistics

# A fault is evaluated over this many snapshots, and an intermittent dropout over more.
CONFIRM_SNAPSHOTS = 5
DROPOUT_SNAPSHOTS = 12


@dataclass
class SnapshotHistory:
    """Ring buffers whose first axis is the snapshot, and whose last is the channel."""

    levels_db: np.ndarray
    """The level of each band, (snapshot, band, channel). Band 0 is that of the snapshot."""
    correlations: np.ndarray
    is_zero: np.ndarray
    is_saturated: np.ndarray
    is_idle: np.ndarray
    is_full_scale: np.ndarray
    is_in_constant_range: np.ndarray
    """This buffer has `DROPOUT_SNAPSHOTS` rows."""
    count: np.ndarray
    """The number of snapshots so far, with no axes."""

    @staticmethod
    def create_empty(band_count: int, channel_count: int) -> "SnapshotHistory":
        """Create a history without any snapshot."""
        shape = (CONFIRM_SNAPSHOTS, channel_count)
        return SnapshotHistory(
            levels_db=np.zeros((CONFIRM_SNAPSHOTS, band_count, channel_count), np.float32),
            correlations=np.zeros(shape, np.float32),
            is_zero=np.zeros(shape, bool),
            is_saturated=np.zeros(shape, bool),
            is_idle=np.zeros(shape, bool),
            is_full_scale=np.zeros(shape, bool),
            is_in_constant_range=np.zeros((DROPOUT_SNAPSHOTS, channel_count), bool),
            count=np.array(0),
        )

    def add(
        self,
        snapshot: SnapshotStatistics,
        levels_db: np.ndarray,
        is_used: np.ndarray,
        geometry: Geometry,
    ) -> None:
        """Replace the oldest entry with `snapshot` and its interval's `levels_db`."""
        count = int(self.count)
        index = count % CONFIRM_SNAPSHOTS
        self.levels_db[index] = levels_db
        self.correlations[index] = snapshot.correlation
        self.is_zero[index] = snapshot.is_zero
        self.is_saturated[index] = snapshot.is_saturated
        self.is_idle[index] = snapshot.is_idle
        self.is_full_scale[index] = snapshot.is_full_scale
        self.is_in_constant_range[count % DROPOUT_SNAPSHOTS] = geometry.apply_majority_filter(
            snapshot.level_db == -np.inf, is_used
        )
        self.count += 1

    def compute_median_levels_db(self) -> np.ndarray:
        """Return the median level of each band, with shape (band, channel)."""
        return compute_lower_median(self.levels_db)

    def compute_profile(self) -> Profile:
        """Summarise the last `CONFIRM_SNAPSHOTS` snapshots."""
        levels_db = self.levels_db[:, 0]
        return Profile(
            level_db=compute_lower_median(levels_db),
            min_level_db=np.fmin.reduce(levels_db),
            max_level_db=np.fmax.reduce(levels_db),
            correlation=self.correlations.mean(axis=0),
            is_idle=self.is_idle.mean(axis=0) > 0.5,
            is_full_scale=self.is_full_scale.mean(axis=0) > 0.5,
        )

    def detect_dropouts(self) -> np.ndarray:
        """Return whether each channel was constant between two snapshots in which it varied."""
        if not self.is_in_constant_range.any():
            return self.is_in_constant_range[0]
        count = int(self.count)
        indices = np.arange(max(0, count - DROPOUT_SNAPSHOTS), count)
        is_constant = self.is_in_constant_range.take(indices, axis=0, mode="wrap")
        has_varied_before = np.logical_or.accumulate(~is_constant)
        has_varied_after = np.logical_or.accumulate(~is_constant[::-1])[::-1]
        return (is_constant & has_varied_before & has_varied_after).any(axis=0)
