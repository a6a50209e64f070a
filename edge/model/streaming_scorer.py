"""Score the hops of a streaming model in order, and retain its noise floor and network state.

The state can be saved and restored, so that an interrupted scan resumes with identical results.
"""

import math
from collections.abc import Mapping

import numpy as np

from edge.front_ends.feature_extractor import MapFunction
from edge.front_ends.framer import WindowBatch
from edge.front_ends.streaming import HopScorer
from edge.model.batch_scorer import BatchResult, LineMapping, TileScores
from edge.model.loading import Model, StreamingModel
from edge.model.stream_network import StreamNetwork


class StreamingScorer:
    """The `BatchScorer` of a `StreamingModel`. It has no gate.

    The noise floor persists across runs. The network's state is reset at the start of each run.

    Args:
        model: The model to run.
        line_mapping: The position on the line of each channel of the stream.
        cell_channels: The number of channels in a cell.

    Attributes:
        floor: The noise floor of every cell, including the inactive cells.
    """

    def __init__(
        self, model: StreamingModel, line_mapping: LineMapping, cell_channels: int
    ) -> None:
        self._model = model
        self._front_end = model.front_end
        self._cell_count = math.ceil(len(line_mapping.channel_indices) / cell_channels)
        self._cell_channels = cell_channels
        self._view_count = 0
        self._run_start_s = 0.0
        self._hop_scorer: HopScorer | None = None
        self._uses_site_head = self._compute_site_head_mask(line_mapping)
        self.reset_state()

    def set_model(self, model: Model, line_mapping: LineMapping) -> None:
        """Continue with `model` and `line_mapping`, and retain the noise floor."""
        assert isinstance(model, StreamingModel)
        # The state of one network is not valid for a different network.
        if model.tflite != self._model.tflite:
            self._hop_scorer = None
        self._model = model
        self._uses_site_head = self._compute_site_head_mask(line_mapping)

    def _compute_site_head_mask(self, line_mapping: LineMapping) -> np.ndarray:
        """Return whether the site head scores each cell's first channel, as (cell, label)."""
        manifest = self._model.manifest
        channels = line_mapping.channel_indices[:: self._cell_channels]
        uses_site_head = np.zeros((len(channels), len(manifest.labels)), bool)
        if line_mapping.line_channel_count != manifest.line_channels:
            return uses_site_head

        ranges = manifest.site_head_ranges
        labels_by_range = manifest.site_head_labels or [manifest.labels] * len(ranges)
        for (first_channel, last_channel), labels in zip(ranges, labels_by_range, strict=True):
            is_in_range = (channels >= first_channel) & (channels <= last_channel)
            uses_site_head[is_in_range] |= np.isin(manifest.labels, labels)
        return uses_site_head

    def reset_state(self) -> None:
        """Discard all state, so that any steady signal that is now present becomes background."""
        self.floor = self._front_end.create_empty_floor(self._cell_count)
        self._hop_scorer = None

    def score_batch(self, window_batch: WindowBatch, map_batches: MapFunction) -> BatchResult:
        """Score each hop of `window_batch`. Every batch of the stream must be passed, in order.

        `map_batches` is not used, because each hop depends on the previous one.
        """
        levels_db = window_batch.windows.compute_all_features()
        hop_count, self._view_count, *_, cell_count = levels_db.shape
        first_cell = window_batch.channels.start // self._cell_channels
        active_cells = slice(first_cell, first_cell + cell_count)
        if window_batch.is_run_start or self._hop_scorer is None:
            self._hop_scorer = self._create_hop_scorer(active_cells)
            self._run_start_s = window_batch.spans_s[0, 0]

        run_end_flags = [False] * (hop_count - 1) + [window_batch.is_run_end]
        hop_scores = map(self._hop_scorer, levels_db, run_end_flags)
        hop_logits, ages_s, signal_levels_db, vehicle_evidence = zip(*hop_scores, strict=True)

        logits = np.array(hop_logits)
        if self._model.manifest.site_head_ranges:
            base_logits, site_head_logits = np.split(logits, 2, axis=2)
            logits = np.where(self._uses_site_head[active_cells], site_head_logits, base_logits)

        # An onset cannot precede the start of the run.
        hop_starts_s = window_batch.spans_s[:, :1, None]
        onsets_s = np.maximum(hop_starts_s - ages_s, self._run_start_s)
        has_signal_levels = signal_levels_db[0] is not None
        scores = TileScores(
            window_indices=np.arange(hop_count),
            tile_indices=np.zeros(hop_count, int),
            logits=logits,
            onsets_s=onsets_s,
            signal_levels_db=np.array(signal_levels_db) if has_signal_levels else None,
            levels_db=levels_db[:, 0, :, self._front_end.history_bands],
            vehicle_evidence=vehicle_evidence,
        )
        is_valid = logits[:, :, 0] > -np.inf
        return BatchResult(scores, is_valid, passed_count=int(is_valid.sum()))

    def compute_cell_logits(
        self, window_batch: WindowBatch, scores: TileScores | None
    ) -> np.ndarray:
        """Return the logits of `scores`, which already cover every hop and active cell."""
        assert scores is not None
        return scores.logits

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the state as arrays, which are not copied, by their keys in a scan's checkpoint.

        The state can be restored only if every channel of the stream is active.
        """
        state = {"run_start_s": np.array(self._run_start_s), **vars(self.floor)}
        hop_scorer = self._hop_scorer
        if hop_scorer:
            state["views"] = np.array(self._view_count)
            state |= _get_stream_network(hop_scorer).get_state()
            state |= {f"carried_{name}": array for name, array in hop_scorer.state_arrays.items()}
        return state

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned for the same model and stream."""
        self._run_start_s = float(state["run_start_s"])
        if "views" in state:
            self._view_count = int(state["views"])
            self._hop_scorer = self._create_hop_scorer(slice(None))
            _get_stream_network(self._hop_scorer).restore_state(state)
            for name, array in self._hop_scorer.state_arrays.items():
                array[:] = state[f"carried_{name}"]

        # The floor is restored last, because creating a hop scorer can reset part of it.
        self.floor.restore(state)

    def _create_hop_scorer(self, cells: slice) -> HopScorer:
        return self._front_end.create_hop_scorer(
            labels=self._model.manifest.labels,
            open_stream=self._model.open_stream,
            floor=self.floor.slice_cells(cells),
            view_count=self._view_count,
        )


def _get_stream_network(hop_scorer: HopScorer) -> StreamNetwork:
    assert isinstance(hop_scorer.network, StreamNetwork)
    return hop_scorer.network
