"""Run the windows of a windowed model through its gate and its stateless network.

The gate skips windows that resemble steady noise, so that the network runs on few of them.
"""

import math
from collections.abc import Mapping

import numpy as np

from edge.front_ends.base import Layout
from edge.front_ends.feature_extractor import MapFunction
from edge.front_ends.framer import WindowBatch
from edge.model.batch_scorer import BatchResult, LineMapping, TileScores, locate_first_cells
from edge.model.loading import Model, WindowedModel
from edge.model.peaks import GATED_LOGIT

# The approximate number of feature values in one batch, chosen to fit in the CPU cache.
BATCH_VALUES = 1 << 17


class WindowedScorer:
    """The `BatchScorer` of a `WindowedModel`. Its state is empty, and it has no noise floor.

    Args:
        model: The model to run.
        layout: The result of the front end's `compute_layout` for the stream.
        is_gate_enabled: If false, every valid window is sent to the network.
    """

    floor = None

    def __init__(self, model: WindowedModel, layout: Layout, is_gate_enabled: bool) -> None:
        self._model = model
        self._layout = layout
        self._is_gate_enabled = is_gate_enabled

        # The batch size is rounded to a power of 4, because the network's BATCH_SIZES are too.
        feature_shape = model.manifest.front_end.feature_shape
        target_batch_size = max(1, BATCH_VALUES // math.prod(feature_shape))
        self._batch_size = 4 ** round(math.log(target_batch_size, 4))

    def set_model(self, model: Model, line_mapping: LineMapping) -> None:
        """Continue with `model`. It has no site head, so `line_mapping` is not used."""
        assert isinstance(model, WindowedModel)
        self._model = model

    def score_batch(self, window_batch: WindowBatch, map_batches: MapFunction) -> BatchResult:
        """Score the tiles that pass the gate. `map_batches` applies the network to each batch."""
        gate_threshold = self._model.manifest.gate_threshold
        if gate_threshold is None or not self._is_gate_enabled:
            gate_threshold = -math.inf

        windows = window_batch.windows
        is_valid = ~np.isnan(windows.novelty)
        window_indices, tile_indices = np.nonzero(windows.novelty > gate_threshold)
        passed_count = len(window_indices)
        if not passed_count:
            return BatchResult(None, is_valid, passed_count)

        def compute_batch_logits(offset: int) -> np.ndarray:
            batch = slice(offset, offset + self._batch_size)
            features = windows.compute_features(window_indices[batch], tile_indices[batch])
            return self._model.compute_logits(features)

        offsets = range(0, passed_count, self._batch_size)
        logits = np.concatenate(list(map_batches(compute_batch_logits, offsets)))
        logits = logits.reshape(passed_count, self._layout.tile_cells, -1)
        return BatchResult(TileScores(window_indices, tile_indices, logits), is_valid, passed_count)

    def compute_cell_logits(
        self, window_batch: WindowBatch, scores: TileScores | None
    ) -> np.ndarray:
        """Return logits, (window, cell, label), with `GATED_LOGIT` in each unscored valid cell."""
        cell_channels, tile_cells = self._layout
        windows = window_batch.windows
        cell_count = math.ceil(len(window_batch.channels) / cell_channels)
        tile_count = windows.novelty.shape[1]
        cell_tile_indices = np.arange(cell_count) * tile_count // cell_count
        is_valid = ~np.isnan(windows.novelty)[:, cell_tile_indices, None]
        logits = np.where(is_valid, np.float32(GATED_LOGIT), np.float32(-np.inf))
        logits = logits.repeat(len(self._model.manifest.labels), axis=2)

        if scores:
            first_cells = locate_first_cells(window_batch, scores, tile_cells)
            cell_indices = first_cells[:, None] + np.arange(tile_cells)
            # The last tile can extend beyond the end of the line.
            rows, cell_offsets = np.nonzero(cell_indices < cell_count)
            target_indices = (scores.window_indices[rows], cell_indices[rows, cell_offsets])
            np.maximum.at(logits, target_indices, scores.logits[rows, cell_offsets])
        return logits

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the empty state."""
        return {}

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Accept the empty `state`."""

    def reset_state(self) -> None:
        """Leave the empty state unchanged."""
