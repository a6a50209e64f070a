"""Tracks each channel's noise over minutes, and its loss of sensitivity against the baseline.

Noise in a model's band masks threats by the amount of its rise. Each block of about nine seconds
is reduced to its lower quartile, which excludes blows and footsteps. The noise is the lowest block
of the last minute and a half, which excludes passing traffic.
"""

from dataclasses import dataclass

import numpy as np

from edge.health.geometry import Geometry

BLOCK_INTERVALS = 10
WINDOW_BLOCKS = 10
# A channel's sensitivity is reduced above the first loss, until it falls below the second.
REDUCED_LOSS_DB = 12.0
RESTORED_LOSS_DB = 9.0
# The loss is a median over these cells, because adjacent cells cover one or two faded ones.
LOSS_CELL_OFFSETS = range(-2, 3)


@dataclass
class NoiseTracker:
    """The recent levels of every band and channel. Every field is an array."""

    interval_levels_db: np.ndarray
    """A ring buffer of one block's intervals, with shape (interval, band, channel)."""
    block_levels_db: np.ndarray
    """A ring buffer of the blocks' lower quartiles, with shape (block, band, channel)."""
    interval_count: np.ndarray
    """The number of intervals since the tracker was created, with no axes."""
    loss_db: np.ndarray
    """The rise of each channel's noise above its reference. It is 0 where that is unknown."""
    is_reduced: np.ndarray

    @staticmethod
    def create_empty(band_count: int, channel_count: int, is_reduced: bool) -> "NoiseTracker":
        """Create a tracker. If `is_reduced`, the first block suffices to confirm a loss."""
        shape = (band_count, channel_count)
        return NoiseTracker(
            interval_levels_db=np.full((BLOCK_INTERVALS, *shape), np.nan, np.float32),
            block_levels_db=np.full((WINDOW_BLOCKS, *shape), np.nan, np.float32),
            interval_count=np.array(0),
            loss_db=np.zeros(channel_count, np.float32),
            is_reduced=np.full(channel_count, is_reduced),
        )

    @property
    def block_count(self) -> int:
        """The number of complete blocks so far."""
        return int(self.interval_count) // BLOCK_INTERVALS

    def add_interval(self, levels_db: np.ndarray) -> np.ndarray | None:
        """Add one interval's `levels_db`, (band, channel), which are NaN where they are invalid.

        Returns:
            The levels of the block that the interval completes, or None if it completes none.
        """
        self.interval_levels_db[self.interval_count % BLOCK_INTERVALS] = levels_db
        self.interval_count += 1
        if self.interval_count % BLOCK_INTERVALS:
            return None

        # NaN sorts last, so the quartile is NaN only if most intervals are invalid. The block then
        # leaves the ring buffer unchanged, so that an outage neither opens nor clears a fault.
        block_db = np.sort(self.interval_levels_db, axis=0)[BLOCK_INTERVALS // 4]
        stored_db = self.block_levels_db[(self.block_count - 1) % WINDOW_BLOCKS]
        np.copyto(stored_db, block_db, where=~np.isnan(block_db))
        return block_db

    def compute_noise_db(self) -> np.ndarray:
        """Return the lowest block level in the window, with shape (band, channel)."""
        return np.fmin.reduce(self.block_levels_db)

    def compute_median_db(self) -> np.ndarray:
        """Return the median block level in the window, with shape (band, channel)."""
        return compute_lower_median(self.block_levels_db)

    def update_loss(self, reference_db: np.ndarray, bands: slice, geometry: Geometry) -> None:
        """Update `loss_db` and `is_reduced` from the `bands` of `reference_db`, (band, channel)."""
        loss_db = np.fmax.reduce((self.compute_noise_db() - reference_db)[bands], initial=0)
        self.loss_db = geometry.apply_median_filter(loss_db, LOSS_CELL_OFFSETS).astype(np.float32)

        self.is_reduced &= self.loss_db > RESTORED_LOSS_DB
        if self.block_count >= WINDOW_BLOCKS:
            valid_counts = np.count_nonzero(~np.isnan(self.block_levels_db[:, 0]), axis=0)
            self.is_reduced |= (self.loss_db > REDUCED_LOSS_DB) & (valid_counts > WINDOW_BLOCKS / 2)


def compute_lower_median(values: np.ndarray) -> np.ndarray:
    """Return the median along axis 0, ignoring NaN. Of two middle values, it is the lower."""
    indices = (np.count_nonzero(~np.isnan(values), axis=0, keepdims=True) - 1) // 2
    return np.take_along_axis(np.sort(values, axis=0), indices, axis=0)[0]
