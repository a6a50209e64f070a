"""The training example of `perimeter`, and its conversion to the network's input.

Strips store levels rather than features, so that simulated and recorded strips pass through the
same noise floor as a live stream does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.front_ends.perimeter_floor import NoiseFloor
from edge.front_ends.perimeter_scorer import find_sustained_columns
from export.tasks.perimeter.band_powers import STRIP_CELLS, STRIP_HOPS
from export.training.fit import Batch

# The hop count that is assigned to a converged noise floor, so that it adapts at the normal rates.
CONVERGED_FLOOR_HOPS = 1000


class Strip(NamedTuple):
    """One training example, which covers `STRIP_CELLS` cells for `STRIP_HOPS` hops."""

    levels_db: np.ndarray
    """The levels, with shape (frame, group, cell). NaN marks a missing level."""
    target_values: np.ndarray
    """The targets, with shape (hop, cell, output). NaN marks an output that has no target.

    The outputs are one per label (1 for a threat, 0 for none), followed by each label's age in
    units of `AGE_UNIT_S`, and by one per cue if the front end accumulates evidence.
    """
    floor_db: np.ndarray | None
    """The initial noise floor, with shape (group, cell), or None if the strip starts a stream."""
    nuisance_mask: np.ndarray | None = None
    """True, with shape (hop, cell), where a labelled nuisance can affect the network's output."""


def build_batch(
    front_end: PerimeterFrontEnd, target_labels: Sequence[str], strips: Sequence[Strip]
) -> Batch:
    """Compute the features of `strips`, using the same `NoiseFloor` as detection does.

    In detection, the network's output freezes the floor around a machine. Here the targets freeze
    it instead. `target_labels` are the model's labels, in the order of those targets.

    Returns:
        The features, with shape (strip, cell, frame, feature), and the targets, with shape
        (strip, cell, hop, output).
    """
    floor = NoiseFloor.create_empty(len(strips), front_end.group_count, STRIP_CELLS)
    for strip_index, strip in enumerate(strips):
        if strip.floor_db is not None:
            has_floor = ~np.isnan(strip.floor_db[0])
            floor.floor_db[strip_index] = strip.floor_db
            floor.heard_hops[strip_index] = np.where(has_floor, CONVERGED_FLOOR_HOPS, 0)

    levels_db = np.array([strip.levels_db for strip in strips])
    target_values = np.array([strip.target_values for strip in strips])
    sustained_columns = find_sustained_columns(target_labels)
    has_sustained_source = (target_values[..., sustained_columns] == 1).any(axis=3)

    _, hop_frames, feature_count = front_end.feature_shape
    features = np.empty(
        (len(strips), STRIP_CELLS, STRIP_HOPS, hop_frames, 2, feature_count // 2), np.float32
    )
    gain_groups = slice(front_end.band_group_count)
    for hop_index, hop_db in enumerate(np.split(levels_db, STRIP_HOPS, axis=1)):
        features[:, :, hop_index] = np.moveaxis(floor.process_hop(hop_db, gain_groups), 4, 1)
        floor.freeze_cells(has_sustained_source[:, hop_index])
    return features.reshape(len(strips), STRIP_CELLS, -1, feature_count), target_values.swapaxes(
        1, 2
    )


def add_site_head_targets(strip: Strip, label_count: int) -> Strip:
    """Return a copy of `strip` with `label_count` more targets, for the outputs of the site head.

    The new targets are copies of the primary ones, so a labelled nuisance is a negative example for
    the site head. The primary outputs and the cues lose their negative targets within
    `nuisance_mask`.
    """
    site_head_targets = strip.target_values[..., :label_count]
    target_values = np.concatenate([strip.target_values, site_head_targets], axis=2)
    if strip.nuisance_mask is not None:
        is_masked = strip.nuisance_mask[..., None] & (strip.target_values == 0)
        is_masked[..., label_count : 2 * label_count] = False
        target_values[..., :-label_count][is_masked] = np.nan
    return strip._replace(target_values=target_values)
