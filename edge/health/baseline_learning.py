"""Improves a baseline while the stream runs, without accepting any change for the worse."""

from dataclasses import dataclass, replace

import numpy as np

from edge.health.baseline import Baseline
from edge.health.geometry import Geometry
from edge.health.noise import WINDOW_BLOCKS, NoiseTracker
from edge.health.profile import find_outliers

# A channel without a level is accepted after this many consecutive blocks within the margin of the
# typical level nearby. If it is not accepted by then, and it is an outlier, it is reported.
CONFIRM_BLOCKS = 2
ORDINARY_MARGIN_DB = 10.0


@dataclass
class BaselineLearner:
    """The evidence for updating a baseline. Every field is an array with shape (channel,)."""

    ordinary_block_counts: np.ndarray
    was_invalid: np.ndarray
    """Whether a channel has had a low level or no signal since the learner was created."""
    is_dead: np.ndarray
    """Whether a used channel has no level, and is currently dead or weak."""
    is_loud: np.ndarray
    """Whether a used channel has no level, and is currently loud."""

    @staticmethod
    def create_empty(channel_count: int) -> "BaselineLearner":
        """Create a learner that has no evidence."""
        return BaselineLearner(
            ordinary_block_counts=np.zeros(channel_count, np.int32),
            was_invalid=np.zeros(channel_count, bool),
            is_dead=np.zeros(channel_count, bool),
            is_loud=np.zeros(channel_count, bool),
        )

    def process_block(
        self, baseline: Baseline, block_db: np.ndarray, noise: NoiseTracker, geometry: Geometry
    ) -> Baseline:
        """Return `baseline`, or an improved copy, after the block `block_db` of `noise`."""
        if not baseline.is_settled and noise.block_count >= WINDOW_BLOCKS:
            baseline = self._remove_traffic(baseline, noise, geometry)

        is_unknown = ~baseline.is_known
        if not is_unknown.any():
            self.is_dead[:] = False
            self.is_loud[:] = False
            return baseline

        is_invalid = np.isnan(block_db[0])
        is_weak, is_loud = find_outliers(
            np.where(is_invalid, np.nan, noise.compute_noise_db()), geometry
        )
        is_reportable = is_unknown & baseline.is_used
        self.is_dead = is_reportable & (is_weak | geometry.apply_majority_filter(is_invalid))
        self.is_loud = is_reportable & is_loud

        deviations_db = np.abs(block_db - baseline.compute_reference_db(geometry))
        is_ordinary = (deviations_db < ORDINARY_MARGIN_DB).all(axis=0) & ~is_loud
        # Some channels beyond the end of a fibre have an ordinary level by chance.
        is_ordinary &= geometry.apply_majority_filter(is_ordinary)
        self.ordinary_block_counts = (self.ordinary_block_counts + 1) * is_ordinary
        is_accepted = is_unknown & (self.ordinary_block_counts >= CONFIRM_BLOCKS)
        if not is_accepted.any():
            return baseline
        should_fill = is_accepted & np.isnan(baseline.levels_db)
        return replace(
            baseline,
            levels_db=np.where(should_fill, block_db, baseline.levels_db),
            is_used=baseline.is_used | is_accepted,
        )

    def _remove_traffic(
        self, baseline: Baseline, noise: NoiseTracker, geometry: Geometry
    ) -> Baseline:
        """Lower each level to its median since the baseline was measured.

        A lower level makes a rise of noise easier to detect, but a cut harder. Band 0, which
        detects cuts, is therefore lowered only where it included sound.
        """
        median_db = noise.compute_median_db()
        should_lower = (median_db < baseline.levels_db) & ~self.was_invalid
        should_lower[0] &= baseline.may_fall
        levels_db = np.where(should_lower, median_db, baseline.levels_db)
        # A range that is still loud may contain a machine, which can stop at any time.
        _, is_loud = find_outliers(levels_db, geometry)
        return replace(
            baseline,
            levels_db=levels_db,
            may_fall=baseline.may_fall & (is_loud | self.was_invalid),
            is_settled=True,
        )
