"""Compares a stream's health samples with the baseline, and reports each channel's condition."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edge.health.baseline import Baseline
from edge.health.baseline_learning import CONFIRM_BLOCKS, BaselineLearner
from edge.health.channel_status import ChannelStatus
from edge.health.classification import DEAD_CHANNEL_MARGIN_DB, Reference, classify_channels
from edge.health.commissioning import Acceptance, commission_site, learn_missing_bands, survey_site
from edge.health.geometry import Geometry
from edge.health.noise import NoiseTracker
from edge.health.probes import ProbeHistory
from edge.health.profile import CUT_HIGH_MARGIN_DB, DARK_MARGIN_DB, find_cut_index
from edge.health.sampler import HealthSample, compute_interval_samples
from edge.health.snapshot import SnapshotStatistics
from edge.health.snapshot_history import CONFIRM_SNAPSHOTS, SnapshotHistory

# The estimate of a cut's position jitters, so a move towards the far end must exceed this.
CUT_TOLERANCE_CHANNELS = 16


class HealthReport(NamedTuple):
    """The condition of every channel after one interval. Each array has shape (channel,)."""

    end_s: float
    """The stream time at which the interval ends."""
    received_s: float
    statuses: np.ndarray
    """Each channel's `ChannelStatus`. It follows one snapshot, whereas a fault needs several."""
    is_used: np.ndarray
    present_fraction: np.ndarray | float
    """The fraction of the samples that are not missing, or the scalar 1.0 if none is."""
    loss_db: np.ndarray
    """The rise of the in-band noise above the baseline."""
    affected_channels: dict[str, np.ndarray]
    """A mask for each fault kind. A kind is absent until there is enough evidence about it."""
    is_unaccepted_loud: np.ndarray
    """The channels of `not_commissioned` that are loud. Its other channels are dead or weak."""
    is_known: np.ndarray
    """Whether the baseline has a level for each channel."""

    @property
    def has_findings(self) -> bool:
        """Whether any channel is invalid, or is affected by a fault."""
        return bool(self.statuses.any() or np.any(list(self.affected_channels.values())))


class HealthMonitor:
    """The health checks of one stream, or of successive streams with the same format.

    Args:
        geometry: The stream's geometry.
        baseline: The result of `Baseline.project` or `Baseline.create_empty` for the stream.
        is_broadband: Whether a model uses the whole spectrum, so that band 0 limits sensitivity.
        was_sensitivity_reduced: Whether an earlier monitor left `reduced_sensitivity` open.
        has_other_gain: Whether the stream's unit is unrelated to the baseline's, so that only the
            shape of the baseline applies.

    Attributes:
        baseline: The current baseline. Each change replaces the object.
        probes: The fingerprints of the last ten minutes.
    """

    def __init__(
        self,
        geometry: Geometry,
        baseline: Baseline,
        is_broadband: bool,
        was_sensitivity_reduced: bool = False,
        has_other_gain: bool = False,
    ) -> None:
        source = geometry.source
        channel_count = source.channel_count
        band_count = len(baseline.bands)
        interval_s = compute_interval_samples(source.rate_hz) / source.rate_hz
        self.geometry = geometry
        self.is_broadband = is_broadband
        self._snapshots = SnapshotHistory.create_empty(band_count, channel_count)
        self.probes = ProbeHistory.create_empty(channel_count, interval_s)
        self._noise = NoiseTracker.create_empty(band_count, channel_count, was_sensitivity_reduced)
        self._learner = BaselineLearner.create_empty(channel_count)
        self._is_beyond_cut = np.zeros(channel_count, bool)
        # These statuses do not include `CUT`.
        self._snapshot_statuses = np.zeros(channel_count, np.uint8)
        # The limit on the shift that converts the baseline to this stream. It is 0 once converted.
        self._max_shift_db = np.inf if has_other_gain else baseline.compute_max_shift_db(geometry)
        self._set_baseline(baseline)

    def process_sample(
        self, sample: HealthSample, band_levels_db: list[np.ndarray]
    ) -> HealthReport:
        """Evaluate the next `sample`, with the interval's level in each of the models' bands."""
        snapshot = sample.snapshot
        levels_db = np.array([snapshot.level_db, *band_levels_db], np.float32)
        is_repeated = self.probes.detect_repeats(sample.fingerprints)
        is_wrapping = self.probes.detect_wrapping(sample.has_wraps)
        self._snapshots.add(snapshot, levels_db, self.baseline.is_used, self.geometry)

        statuses = classify_channels(snapshot, is_repeated, self._reference, self.geometry)
        if is_wrapping:
            statuses[:] = ChannelStatus.WRAPPING
        self._snapshot_statuses = statuses

        affected_channels = {"wrapping_phase": np.full(len(statuses), is_wrapping)}
        if self._snapshots.count >= CONFIRM_SNAPSHOTS:
            self._complete_baseline()
            affected_channels |= self._find_fibre_faults(snapshot)
        statuses = np.maximum(statuses, self._is_beyond_cut * np.uint8(ChannelStatus.CUT))
        self._track_noise(levels_db, statuses)
        affected_channels |= self._find_noise_faults()

        return HealthReport(
            end_s=sample.end_s,
            received_s=sample.received_s,
            statuses=statuses,
            is_used=self.baseline.is_used,
            present_fraction=self._compute_present_fraction(snapshot),
            loss_db=self._noise.loss_db,
            affected_channels=affected_channels,
            is_unaccepted_loud=self._learner.is_loud,
            is_known=self._is_known,
        )

    def measure_baseline(self) -> Acceptance:
        """Return a commissioned baseline. There must have been `CONFIRM_SNAPSHOTS` samples.

        Raises:
            CommissioningError: The samples are not those of a working site.
        """
        return commission_site(
            previous=self.baseline,
            profile=self._snapshots.compute_profile(),
            levels_db=self._snapshots.compute_median_levels_db(),
            statuses=self._snapshot_statuses,
            geometry=self.geometry,
        )

    def accept_baseline(self, baseline: Baseline) -> None:
        """Continue with the `baseline` that `measure_baseline` returned."""
        band_count, channel_count = baseline.levels_db.shape
        self._noise = NoiseTracker.create_empty(band_count, channel_count, is_reduced=False)
        self._learner = BaselineLearner.create_empty(channel_count)
        self._is_beyond_cut = np.zeros(channel_count, bool)
        self._max_shift_db = 0
        self._set_baseline(baseline)

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the state as arrays, which are not copied, for a scan's checkpoint."""
        state = {"is_beyond_cut": self._is_beyond_cut, "max_shift_db": np.array(self._max_shift_db)}
        for prefix, part in self._get_parts().items():
            state |= {prefix + name: array for name, array in vars(part).items()}
        return state | self.baseline.to_arrays()

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned for the same stream."""
        self._is_beyond_cut = state["is_beyond_cut"]
        self._max_shift_db = float(state["max_shift_db"])
        for prefix, part in self._get_parts().items():
            for name in vars(part):
                setattr(part, name, state[prefix + name].copy())
        self._set_baseline(Baseline.from_arrays(state))

    def _get_parts(self) -> dict[str, object]:
        return {
            "snapshots_": self._snapshots,
            "probes_": self.probes,
            "noise_": self._noise,
            "learner_": self._learner,
        }

    def _set_baseline(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self._is_known = baseline.is_known
        self._reference_db = baseline.compute_reference_db(self.geometry)
        self._reference = Reference(self._reference_db[0], baseline.is_used, baseline.may_fall)
        self._has_missing_band = bool(np.isnan(self._reference_db[:, 0]).any())

    def _complete_baseline(self) -> None:
        """Convert a baseline of another format, and measure the bands that have no level yet."""
        if self._max_shift_db:
            levels_db = self._snapshots.compute_median_levels_db()
            if np.isfinite(levels_db).any(axis=1).all():
                self._set_baseline(
                    self.baseline.convert_to_format(self.geometry, levels_db, self._max_shift_db)
                )
                self._max_shift_db = 0
        if not self._has_missing_band:
            return

        survey = survey_site(
            profile=self._snapshots.compute_profile(),
            levels_db=self._snapshots.compute_median_levels_db(),
            statuses=self._snapshot_statuses,
            geometry=self.geometry,
        )
        is_valid = self._snapshot_statuses == ChannelStatus.VALID
        baseline = learn_missing_bands(self.baseline, survey, is_valid)
        if not np.array_equal(baseline.levels_db, self.baseline.levels_db, equal_nan=True):
            self._set_baseline(baseline)

    def _find_fibre_faults(self, snapshot: SnapshotStatistics) -> dict[str, np.ndarray]:
        """Update the cut from the recent snapshots, and return the channels of each fibre fault."""
        snapshots = self._snapshots
        reference = self._reference
        self._update_cut(snapshot)

        max_level_db = np.fmax.reduce(snapshots.levels_db[:, 0])
        is_constant = max_level_db == -np.inf
        is_saturated = snapshots.is_saturated.all(axis=0)
        is_zero = snapshots.is_zero.all(axis=0)
        is_low = max_level_db < reference.level_db - DEAD_CHANNEL_MARGIN_DB
        is_low &= ~is_constant & (~reference.may_fall | snapshot.is_idle)
        is_dead = np.isnan(max_level_db) | is_zero | is_low | snapshots.detect_dropouts()

        is_reportable = reference.is_used & ~self._is_beyond_cut
        return {
            "dead_channels": is_reportable & is_dead,
            "frozen_channels": is_reportable & is_constant & ~is_zero & ~is_saturated,
            "saturated_channels": is_reportable & is_saturated,
            "fibre_cut": self._is_beyond_cut,
        }

    def _update_cut(self, snapshot: SnapshotStatistics) -> None:
        cut_channel = self._find_cut_channel(snapshot) if self.geometry.is_line else None
        channel_count = len(self._is_beyond_cut)
        if cut_channel is None:
            self._is_beyond_cut = np.zeros(channel_count, bool)
            return
        previous_channel = channel_count - np.count_nonzero(self._is_beyond_cut)
        if not 0 <= cut_channel - previous_channel <= CUT_TOLERANCE_CHANNELS:
            self._is_beyond_cut = np.arange(channel_count) >= cut_channel

    def _find_cut_channel(self, snapshot: SnapshotStatistics) -> int | None:
        reference = self._reference
        channels = np.flatnonzero(reference.is_used & ~np.isnan(snapshot.level_db))
        # Most channels beyond a cut are abnormal in every snapshot. That includes the last ones, so
        # testing those avoids the cost of the profile on an intact line.
        last_channels = channels[-CUT_TOLERANCE_CHANNELS:]
        excess_db = snapshot.level_db[last_channels] - reference.level_db[last_channels]
        if ((excess_db > -DARK_MARGIN_DB) & (excess_db < CUT_HIGH_MARGIN_DB)).all():
            return None

        cut_index = find_cut_index(
            profile=self._snapshots.compute_profile().select_channels(channels),
            reference_db=reference.level_db[channels],
            may_fall=reference.may_fall[channels],
            geometry=self.geometry,
        )
        return None if cut_index is None else int(channels[cut_index])

    def _track_noise(self, levels_db: np.ndarray, statuses: np.ndarray) -> None:
        """Add the levels of the valid and noisy channels, and update the loss and the baseline."""
        is_invalid = (statuses > ChannelStatus.NOISY) | ~np.isfinite(levels_db[0])
        self._learner.was_invalid |= is_invalid
        block_db = self._noise.add_interval(np.where(is_invalid, np.float32("nan"), levels_db))
        if block_db is None:
            return
        baseline = self._learner.process_block(self.baseline, block_db, self._noise, self.geometry)
        if baseline is not self.baseline:
            self._set_baseline(baseline)
        loss_bands = slice(0 if self.is_broadband else 1, None)
        self._noise.update_loss(self._reference_db, loss_bands, self.geometry)

    def _find_noise_faults(self) -> dict[str, np.ndarray]:
        if self._noise.block_count < CONFIRM_BLOCKS:
            return {}
        is_reportable = self.baseline.is_used & ~self._is_beyond_cut
        is_unaccepted = self._learner.is_dead | self._learner.is_loud
        return {
            "not_commissioned": is_reportable & is_unaccepted,
            "reduced_sensitivity": is_reportable & self._noise.is_reduced & ~is_unaccepted,
        }

    def _compute_present_fraction(self, snapshot: SnapshotStatistics) -> np.ndarray | float:
        """A short range with missing samples counts as complete, as adjacent channels cover it."""
        fraction = snapshot.present_fraction
        if isinstance(fraction, float):
            return fraction
        is_incomplete = self.geometry.apply_majority_filter(fraction < 1, self.baseline.is_used)
        return np.where(is_incomplete, fraction, 1)
