"""A training strip while it is being mixed: its power so far, and its targets.

The targets of a source are computed when it is added, because they depend on its power relative to
the rest of the strip. Power arrays have shape (frame, group, cell).
"""

from collections.abc import Sequence

import numpy as np

from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.front_ends.perimeter_scorer import AGE_UNIT_S, CUES
from edge.simulate import line_signals
from export.tasks.perimeter import targets
from export.tasks.perimeter.band_powers import (
    STRIP_CELLS,
    STRIP_HOPS,
    compute_band_weights,
    compute_median_group_power,
    compute_median_power,
    convert_db_to_gain,
)

# The label of each kind of source that must raise an alarm.
THREAT_LABELS = line_signals.THREAT_LABELS | {
    "sparse blows": "digging",
    "high-band noise": "machinery",
    "trencher": "machinery",
}
# These kinds raise no alarm, but they have the cue of a label.
HARMLESS_LABELS = {"knock": "digging", "brief machine": "machinery"}
MOVING_KINDS = ("walking", "trencher")
# These kinds of digging also have an engine or rapid blows, so the loss does not penalise an alarm
# with the alternative label.
ALTERNATIVE_LABEL_BY_KIND = {"excavator": "machinery", "air pick": "machinery"}
CUES_BY_LABEL = {"digging": "impact", "machinery": "running"}


class Mixture:
    """The sum of a background and of the sources that have been added to it.

    Args:
        front_end: The front end that computed the powers.
        labels: The model's labels. A threat with any other label has no positive target.
        power: The background's power, which this object then modifies.
        sensitivities: The power gain of each cell, which is zero for cells that are off the line.

    Attributes:
        coupling: The gains, (cell,), that make a source's level relative to the line's background.
        median_power: Each cell's median in-band background power, which is the 0 dB level.
        vehicle_power: The in-band power of the moving vehicles, with shape (frame, cell).
        is_quiet: Whether the background has no traffic, so that even a faint source is a threat.
        is_floor_known: Whether the strip starts with a converged noise floor.
        has_octaves: Whether the feed's rate is high enough for at least one upper octave.
        has_all_groups: Whether the feed's rate is high enough for every group.
    """

    def __init__(
        self,
        front_end: PerimeterFrontEnd,
        labels: Sequence[str],
        power: np.ndarray,
        sensitivities: np.ndarray,
    ) -> None:
        self._front_end = front_end
        self._labels = list(labels)
        self._band_weights = compute_band_weights(front_end)
        self._median_group_power = compute_median_group_power(power)
        self.power = power
        self.median_power = compute_median_power(front_end, power)
        self.is_on_line = (sensitivities > 0) & ~np.isnan(self.median_power)
        line_power = np.median(self.median_power[self.is_on_line]) if self.is_on_line.any() else 0
        self.line_gains = np.float32(line_power) * self.is_on_line
        self.coupling = sensitivities * self.line_gains
        self.vehicle_power = np.zeros((len(power), STRIP_CELLS), np.float32)
        self.is_quiet = False
        self.is_floor_known = False
        self.has_octaves = True
        self.has_all_groups = True

        self._label_targets = np.zeros((STRIP_HOPS, STRIP_CELLS, len(labels)), np.float32)
        self._ages = np.full_like(self._label_targets, np.nan)
        self._cue_targets = np.zeros((STRIP_HOPS, STRIP_CELLS, len(CUES)), np.float32)

    def get_level_weights(self, cell_index: int, is_high_band: bool) -> np.ndarray:
        """Return weights, (group,), that convert power to a ratio to the background at a cell.

        The ratio is that of the in-band powers or, if `is_high_band`, the mean over all groups.
        """
        if not is_high_band:
            return self._band_weights / self.median_power[cell_index]
        group_power = np.nan_to_num(self._median_group_power[:, cell_index], nan=np.inf)
        return 1 / (group_power * len(group_power))

    def compute_group_ratios(self, mean_power: np.ndarray) -> np.ndarray:
        """Divide `mean_power`, (group, cell), by the background's median."""
        return np.nan_to_num(mean_power / self._median_group_power)

    def add_targets(
        self,
        kind: str,
        source_power: np.ndarray,
        level_weights: np.ndarray,
        strike_frames: np.ndarray,
    ) -> None:
        """Merge the targets of a source of `kind`, before `source_power` is added to `power`."""
        label = (THREAT_LABELS | HARMLESS_LABELS)[kind]
        hop_frames = self._front_end.hop_frames
        if label == "machinery":
            detectability = targets.compute_machinery_detectability(
                source_power, self.power, level_weights, hop_frames
            )
        else:
            detectability = targets.compute_strike_detectability(
                label, source_power, self.power, level_weights, strike_frames, hop_frames
            )
        hop_power = targets.sum_hop_power(level_weights @ source_power, hop_frames)
        label_targets, age_hops, cue_targets = targets.compute_cell_targets(
            detectability, hop_power, is_moving=kind in MOVING_KINDS
        )

        if kind in ALTERNATIVE_LABEL_BY_KIND:
            ignored_targets = np.where(label_targets == 0, 0, np.nan)
            self._merge_label(ALTERNATIVE_LABEL_BY_KIND[kind], ignored_targets)
            for cue in CUES_BY_LABEL.values():
                self._merge_cue(cue, ignored_targets)
        elif label in CUES_BY_LABEL:
            self._merge_cue(CUES_BY_LABEL[label], cue_targets)
        if label == "machinery":
            # A breaker consists of blows, and a short run of any machine resembles one.
            self._merge_cue("impact", np.where(cue_targets == 0, 0, np.nan))

        if kind in THREAT_LABELS and label in self._labels:
            self._merge_label(label, label_targets)
            ages = self._ages[..., self._labels.index(label)]
            np.fmax(ages, age_hops * self._front_end.hop_s / AGE_UNIT_S, out=ages)

    def mask_machinery_targets(self, is_ignored: np.ndarray) -> None:
        """Remove the negative `machinery` and `running` targets where `is_ignored`, (hop, cell)."""
        ignored_targets = np.where(is_ignored, np.nan, 0)
        self._merge_label("machinery", ignored_targets)
        self._merge_cue("running", ignored_targets)

    def build_target_values(self, has_unknown_vehicles: bool) -> np.ndarray:
        """Return the targets of the finished strip, with shape (hop, cell, output).

        If `has_unknown_vehicles`, as in a recorded background, the `vehicle` cue has no negatives.
        """
        if not self._front_end.accumulates_evidence:
            return np.concatenate([self._label_targets, self._ages], axis=2)

        vehicle_targets = targets.compute_vehicle_targets(
            self.vehicle_power,
            total_power=self._band_weights @ self.power,
            noise_power=self.median_power,
            hop_frames=self._front_end.hop_frames,
        )
        if has_unknown_vehicles:
            vehicle_targets[vehicle_targets == 0] = np.nan
        self._merge_cue("vehicle", vehicle_targets)
        return np.concatenate([self._label_targets, self._ages, self._cue_targets], axis=2)

    def _merge_label(self, label: str, values: np.ndarray) -> None:
        if label in self._labels:
            targets.merge_targets(self._label_targets[..., self._labels.index(label)], values)

    def _merge_cue(self, cue: str, values: np.ndarray) -> None:
        targets.merge_targets(self._cue_targets[..., CUES.index(cue)], values)


def scale_to_level(source_power: np.ndarray, level_weights: np.ndarray, level_db: float) -> None:
    """Scale `source_power` in place, so that its peak is `level_db` above the background.

    The peak is the highest mean of two consecutive frames (about 0.25 s), in any cell.
    `level_weights` is the result of `Mixture.get_level_weights`.
    """
    ratios = level_weights @ source_power
    peak_ratio = (ratios[1:] + ratios[:-1]).max() / 2
    source_power *= convert_db_to_gain(level_db) / np.float32(max(peak_ratio, 1e-9))
