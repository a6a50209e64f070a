"""Scores each hop of a line: the noise floor, the `perimeter` network and the accumulated evidence.

The network decides from the last minute. It also outputs cues, which describe single events that
are too short for an alarm. The accumulators count those cues over about ten minutes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge.front_ends.accumulator import AccumulationRule, accumulate_evidence, release_hold
from edge.front_ends.clutter import update_clutter_penalty
from edge.front_ends.discounts import (
    apply_fade_penalty,
    apply_onset_penalty,
    compute_nearby_maximum,
    limit_walking_prominence,
)
from edge.front_ends.perimeter_floor import NoiseFloor
from edge.front_ends.streaming import (
    ABSENT_LEVEL_DB,
    DB_PER_UNIT,
    MACHINERY,
    MIN_FEATURE,
    HopScores,
    StreamNetworkFactory,
)
from edge.front_ends.wide_source import find_wide_source_centres

# The network's input is padded with this many missing cells at each end of the line, as it is in
# training.
PADDING_CELLS = 12
# In view 1, the network receives only this many cells at the centre of the line, because a signal
# that is uniform over more cells resembles a laser fault.
COMMON_VIEW_CELLS = 6
# View 1 is scored only for COMMON_VIEW_HOPS after it exceeds view 0 by MIN_COMMON_EXCESS_DB, which
# shows that a signal was removed from view 0. Its few cells cannot identify rain or a gain step.
MIN_COMMON_EXCESS_DB = 10.0
COMMON_VIEW_HOPS = 60
# After its logits, the network outputs each label's age: the time since the activity began. Ages
# are in this unit, so that they fit the same int8 scale as the logits.
AGE_UNIT_S = 4.0
# Activity is recognised within about 15 s. A much greater age results from earlier traffic, and
# would make the alarm's start too early.
MAX_AGE_S = 21.0
# After the ages, the network outputs one logit for each cue: a blow that no vehicle caused, a
# stationary machine that is running now, and a vehicle or a train that is passing.
CUES = ("impact", "running", "vehicle")
# A cue is present where its logit exceeds this value.
CUE_LOGIT = 0.5
# The rules of the first two cues, by the label that they raise. Five blows raise an alarm even if
# they are a minute apart. A machine needs about five short runs, or one of 50 s.
RULES_BY_LABEL = {
    "digging": AccumulationRule(episode_gain=0.29, gain_per_s=0, min_pause_s=6, max_pause_s=150),
    MACHINERY: AccumulationRule(episode_gain=0.19, gain_per_s=0.02, min_pause_s=8, max_pause_s=75),
}
# The age of an alarm that the accumulated evidence raises. It starts at the latest episode.
ACCUMULATED_AGE_S = 4.0
# Impacts within this many cells of a running machine are part of its signal.
MACHINE_RADIUS_CELLS = 6


class ScorerSettings(NamedTuple):
    """The properties of a `PerimeterFrontEnd`, by the same names, that its scorer needs."""

    hop_s: float
    hop_frames: int
    band_group_count: int
    group_count: int
    accumulates_evidence: bool


class _ExcessLevels(NamedTuple):
    """The short-term mean levels of each cell above their noise floors, with the cell axis last."""

    bands_db: np.ndarray
    octave_db: np.ndarray | None
    """The highest octave that the feed has, or None if it has none."""
    total_db: np.ndarray
    """The total of the bands, including the common mode."""
    total_change_db: np.ndarray
    """The hop's total, relative to its short-term mean instead of its floor."""


def find_sustained_columns(labels: Sequence[str]) -> list[int]:
    """Return the indices of the `labels` whose detection freezes the noise floor."""
    return [index for index, label in enumerate(labels) if label == MACHINERY]


class LineHopScorer:
    """The `HopScorer` for a line of cells.

    Args:
        labels: The model's labels, in the order of the network's outputs.
        open_stream: Creates the network, which processes each view as a separate line.
        floor: The noise floor, with one line per view. Its short-term state is reset.
        settings: The dimensions of the levels, and whether to accumulate evidence.
    """

    def __init__(
        self,
        labels: Sequence[str],
        open_stream: StreamNetworkFactory,
        floor: NoiseFloor,
        settings: ScorerSettings,
    ) -> None:
        view_count, _, cell_count = floor.floor_db.shape
        padded_cell_count = cell_count + 2 * PADDING_CELLS
        floor.recent_db[:] = np.nan
        for state in floor.accumulators[0]:
            release_hold(state)
        self._floor = floor
        self._labels = labels
        self._settings = settings
        self._sustained_columns = find_sustained_columns(labels)
        self.network = open_stream(view_count, padded_cell_count)
        # The number of hops for which view 1 is still scored.
        self._common_view_hops = np.zeros(1, int)
        self._mean_clutter = np.zeros(cell_count, np.float32)
        self.state_arrays = {
            "common_view_hops": self._common_view_hops,
            "mean_clutter": self._mean_clutter,
        }

        self._features = np.full(
            (view_count, settings.hop_frames, 2, settings.group_count, padded_cell_count),
            MIN_FEATURE,
            np.float32,
        )

        # The centre is a quarter of a cell off, so that exactly COMMON_VIEW_CELLS cells are inside
        # the view for both odd and even cell counts.
        centre_offsets = np.arange(padded_cell_count) - (padded_cell_count - 0.5) / 2
        self._is_outside_common_view = np.abs(centre_offsets) > COMMON_VIEW_CELLS / 2

    def __call__(self, levels_db: np.ndarray, is_run_end: bool = False) -> HopScores:
        """Score one hop. Each cell and label takes its logit and age from the higher view."""
        label_count = len(self._labels)
        cue_count = len(CUES) * self._settings.accumulates_evidence
        logits, ages, cues, site_head_logits = np.split(
            self._run_network(levels_db), np.cumsum([label_count, label_count, cue_count]), axis=-1
        )
        logits = np.concatenate([logits, site_head_logits, cues], axis=-1)
        logits[np.isnan(self._floor.recent_db[:, 0])] = -np.inf
        logits[1:, self._is_outside_common_view[PADDING_CELLS:-PADDING_CELLS]] = -np.inf
        if cue_count and len(logits) > 1 and not self._update_common_view():
            logits[1:] = -np.inf

        best_logits = logits[0]
        best_ages = ages[0]
        for view_index in range(1, len(logits)):
            is_higher = (logits[view_index] > best_logits)[:, :label_count]
            best_ages = np.where(is_higher, ages[view_index], best_ages)
            best_logits = np.maximum(logits[view_index], best_logits)
        ages_s = np.clip(AGE_UNIT_S * best_ages, 0, MAX_AGE_S).astype(float)

        has_sustained_source = (best_logits[:, self._sustained_columns] > 0).any(axis=1)
        vehicle_evidence = None
        if cue_count:
            best_logits, best_cues = np.split(best_logits, [-cue_count], axis=1)
            vehicle_evidence = self._collect_vehicle_evidence(best_cues)
            excess = self._compute_excess_levels(levels_db[0])
            if excess:
                self._apply_discounts(best_logits, best_cues, excess)
            self._add_accumulated_evidence(best_logits, ages_s, best_cues, excess)
            has_sustained_source |= (best_logits[:, self._sustained_columns] > 0).any(axis=1)

        self._floor.freeze_cells(np.broadcast_to(has_sustained_source, logits.shape[:2]))
        return HopScores(best_logits, ages_s, vehicle_evidence=vehicle_evidence)

    def _run_network(self, levels_db: np.ndarray) -> np.ndarray:
        """Update the floor with `levels_db`, and return the outputs, (view, cell, output)."""
        settings = self._settings
        line_cells = slice(PADDING_CELLS, -PADDING_CELLS)
        line_features = self._floor.process_hop(
            levels_db,
            gain_groups=slice(settings.band_group_count),
            is_rise_limited=settings.accumulates_evidence,
        )
        features = self._features
        features[..., line_cells] = line_features[:, :, :, : settings.group_count]
        features[1:, ..., self._is_outside_common_view] = MIN_FEATURE
        features = features.reshape(len(features), settings.hop_frames, -1, features.shape[-1])
        return self.network(features.transpose(0, 3, 1, 2))[:, line_cells]

    def _collect_vehicle_evidence(self, cues: np.ndarray) -> np.ndarray:
        """Return `HopScores.vehicle_evidence` for the latest features and `cues`, (cell, cue)."""
        features = self._features[0, :, 1, : self._settings.band_group_count]
        excess_db = DB_PER_UNIT * features.mean(axis=(0, 1))[PADDING_CELLS:-PADDING_CELLS]
        return np.stack([cues[:, CUES.index("vehicle")], excess_db])

    def _update_common_view(self) -> bool:
        """Compare the latest features of the two views, and return whether to score view 1."""
        # The shape is (frame, group, cell), and the levels are relative to the noise floor.
        residual, total = self._features[:, :, 1][..., ~self._is_outside_common_view]
        if DB_PER_UNIT * (total - residual).mean(axis=2).max() > MIN_COMMON_EXCESS_DB:
            self._common_view_hops[:] = COMMON_VIEW_HOPS
        self._common_view_hops -= 1
        return bool(self._common_view_hops[0] >= 0)

    def _compute_excess_levels(self, levels_db: np.ndarray) -> _ExcessLevels | None:
        """Summarise `levels_db`, (frame, group, cell), or return None without screening."""
        settings = self._settings
        if levels_db.shape[1] == settings.group_count:
            return None
        recent_db = self._floor.recent_db[0]
        excess_db = recent_db - self._floor.floor_db[0]

        octave_db = None
        for octave_group in range(settings.band_group_count, settings.group_count):
            if levels_db[0, octave_group, 0] != ABSENT_LEVEL_DB:
                octave_db = excess_db[octave_group]
        return _ExcessLevels(
            bands_db=excess_db[: settings.band_group_count],
            octave_db=octave_db,
            total_db=excess_db[-1],
            total_change_db=levels_db[:, -1].mean(axis=0) - recent_db[-1],
        )

    def _apply_discounts(self, logits: np.ndarray, cues: np.ndarray, excess: _ExcessLevels) -> None:
        """Lower `logits`, (cell, label or site-head label), where they have another explanation."""
        clutter_penalty = np.zeros(len(logits), np.float32)
        if "digging" in self._labels:
            clutter_penalty = update_clutter_penalty(
                self._mean_clutter,
                digging_logits=logits[:, self._labels.index("digging")],
                vehicle_logits=cues[:, CUES.index("vehicle")],
            )

        for column, label in enumerate(self._labels):
            label_logits = logits[:, column :: len(self._labels)]
            if label in ("digging", "walking"):
                label_logits -= clutter_penalty[:, None]
            if label == "walking":
                limit_walking_prominence(label_logits)
                apply_onset_penalty(label_logits, cues[:, CUES.index("running")])
            elif label == MACHINERY:
                apply_fade_penalty(label_logits, excess.bands_db, excess.octave_db)

    def _add_accumulated_evidence(
        self, logits: np.ndarray, ages_s: np.ndarray, cues: np.ndarray, excess: _ExcessLevels | None
    ) -> None:
        """Raise `logits` in place wherever the accumulated evidence exceeds them.

        A site head's logits are not raised, because the cues do not ignore a labelled nuisance.

        Args:
            logits: The network's logits, with shape (cell, label or site-head label).
            ages_s: The network's ages, with shape (cell, label). They are replaced likewise.
            cues: The logits of `CUES`, with shape (cell, cue). They are -inf in an invalid cell.
            excess: The levels of the first view, which are needed to find a wide source.
        """
        has_impact, is_running, has_vehicle = cues.T > CUE_LOGIT
        has_impact &= ~compute_nearby_maximum(is_running, MACHINE_RADIUS_CELLS)
        if excess:
            is_running |= find_wide_source_centres(
                excess_db=excess.total_db,
                high_band_excess_db=excess.octave_db,
                change_db=excess.total_change_db,
                has_vehicle=has_vehicle,
            )
        elapsed_s = np.isfinite(cues[:, 0]) * np.float32(self._settings.hop_s)

        for (label, rule), state, is_active in zip(
            RULES_BY_LABEL.items(),
            self._floor.accumulators[0],
            (has_impact, is_running),
            strict=True,
        ):
            evidence_logits = accumulate_evidence(state, rule, is_active, elapsed_s, has_vehicle)
            if label in self._labels:
                column = self._labels.index(label)
                is_higher = (evidence_logits > logits[:, column]) & (elapsed_s > 0)
                np.copyto(logits[:, column], evidence_logits, where=is_higher)
                np.copyto(ages_s[:, column], ACCUMULATED_AGE_S, where=is_higher)
