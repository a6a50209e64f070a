"""The interface between `Scorer` and the two ways of running a network on a stream.

`WindowedScorer` and `StreamingScorer` implement it. They produce logits, and `Scorer` converts the
logits of either to hits.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from edge.front_ends.feature_extractor import MapFunction
from edge.front_ends.framer import WindowBatch
from edge.front_ends.streaming import Floor
from edge.model.loading import Model


class TileScores(NamedTuple):
    """The scores of a batch of windows, with one row per (window, tile) pair.

    For a streaming model, each window has one tile, which contains every active cell.
    """

    window_indices: np.ndarray
    """Each row's window within the batch."""
    tile_indices: np.ndarray
    """Each row's tile."""
    logits: np.ndarray
    """The logits, with shape (row, cell, label)."""
    onsets_s: np.ndarray | None = None
    """For a streaming model, the estimated stream time of each onset, (row, cell, label)."""
    signal_levels_db: np.ndarray | None = None
    """For point sensors, the signal's level above the noise floor, (row, cell, label)."""
    levels_db: np.ndarray | None = None
    """For a streaming model, the input levels of the first view, (row, frame, band, cell)."""
    vehicle_evidence: Sequence[np.ndarray | None] = ()
    """For a streaming model, `HopScores.vehicle_evidence` of each row."""


class BatchResult(NamedTuple):
    """The scores of a batch of windows, and the data for the window counters."""

    scores: TileScores | None
    """None if no tile passed the gate."""
    is_valid: np.ndarray
    """Whether there was enough valid data, with shape (window, cell or tile)."""
    passed_count: int
    """The number of elements of `is_valid` that the network scored."""


class LineMapping(NamedTuple):
    """The position of a stream's channels on the line that the manifest's channels refer to."""

    channel_indices: np.ndarray
    """The index on the line of each channel of the stream."""
    line_channel_count: int
    """The number of channels of the whole line."""


class BatchScorer(Protocol):
    """Computes the logits of one stream's windows, and holds any state between batches."""

    @property
    def floor(self) -> Floor | None:
        """The noise floor of every cell, including the inactive cells, or None if there is none."""

    def set_model(self, model: Model, line_mapping: LineMapping) -> None:
        """Continue with `model`, which must have the same front end and labels."""

    def score_batch(self, window_batch: WindowBatch, map_batches: MapFunction) -> BatchResult:
        """Score `window_batch`. `map_batches` distributes any work that is independent."""

    def compute_cell_logits(
        self, window_batch: WindowBatch, scores: TileScores | None
    ) -> np.ndarray:
        """Expand the `scores` of `window_batch` to shape (window, cell, label)."""

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the state as arrays, which are not copied, by their keys in a checkpoint."""

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned for the same model and stream."""

    def reset_state(self) -> None:
        """Discard all state, including the noise floor."""


def locate_first_cells(
    window_batch: WindowBatch, scores: TileScores, tile_cells: int
) -> np.ndarray:
    """Return the index, among the active cells, of the first cell of each row of `scores`."""
    positions = scores.tile_indices
    locate_channels = window_batch.windows.locate_channels
    if locate_channels is not None:
        # A stack has one score, which belongs to the channel at which its event is located.
        positions = locate_channels(scores.window_indices, scores.tile_indices)
    return positions * tile_cells
