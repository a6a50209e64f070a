"""Converts one stream into history rows, which hold each cell's level and highest scores.

The history lets an operator inspect any time and position, even where no alarm was raised.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from edge.alarms.arming import DisarmStatus
from edge.alarms.zones import compute_zone_threshold_logits
from edge.core.stream import Gap, SampleBlock, Source
from edge.dsp.level_rows import LevelRowBuilder
from edge.front_ends.streaming import StreamingFrontEnd
from edge.health.channel_status import ChannelStatus
from edge.model.peaks import PeakAccumulator
from edge.site.channel_map import ChannelMap
from edge.site.loading import LoadedSite
from edge.storage.history_file import (
    LEVEL_QUANTISER,
    LOGIT_QUANTISER,
    HistoryLayout,
    ModelDescriptor,
    pack_array,
)
from edge.storage.history_store import HistoryStore

ROW_DURATION_S = 2.0
# On a line, a history cell has about this length. Each point sensor is a separate cell.
CELL_LENGTH_M = 10.0
ROWS_PER_BLOCK = 5
# Once it has settled, the floor that the levels are relative to rises by at most this much per row.
FLOOR_STEP_DB = 0.02
# A passing lorry masks a cell briefly, so a cell is marked as unmonitored only after this many
# consecutive invalid rows.
MIN_UNMONITORED_ROWS = 3


class HistoryRowBuilder:
    """Builds the history rows of the stream `source`, and saves them to `store` in blocks.

    `start_s` is the stream time of the first sample. Call `apply_site` before `process_item`.
    """

    def __init__(self, source: Source, start_s: float, store: HistoryStore) -> None:
        self._source = source
        self._store = store
        self._time_s = start_s
        self._block_rows: list[np.ndarray] = []
        self._block_start_s = 0.0
        self._block_disarm_causes: dict[str, str] = {}
        # The channel step and front end for which the level builder was created.
        self._level_configuration: object = None

    def apply_site(
        self, site: LoadedSite, channel_map: ChannelMap, peak_accumulators: list[PeakAccumulator]
    ) -> None:
        """Save the buffered rows, and use the layout of `site` and `channel_map` for later ones.

        `peak_accumulators` holds one accumulator for each of the site's models, in the same order.
        """
        self.flush()
        channel_count = self._source.channel_count
        spacing_m = channel_map.spacing_m
        is_line = all(manifest.tracking.is_line for manifest in site.manifests)
        channel_step = max(1, round(CELL_LENGTH_M / spacing_m)) if spacing_m and is_line else 1
        first_channels = np.arange(0, channel_count, channel_step)

        front_end = site.manifests[0].front_end
        if (channel_step, front_end) != self._level_configuration:
            # A streaming front end has already computed levels from which laser noise is removed.
            has_levels = isinstance(front_end, StreamingFrontEnd)
            get_levels_db = self._get_front_end_levels_db if has_levels else None
            self._level_builder = LevelRowBuilder(
                rate_hz=self._source.rate_hz,
                channel_count=len(first_channels),
                row_s=ROW_DURATION_S,
                floor_step_db=FLOOR_STEP_DB,
                get_levels_db=get_levels_db,
            )
            self._invalid_row_counts = np.zeros(len(first_channels), int)
            self._level_configuration = (channel_step, front_end)
            self._first_row_start_s = self._time_s

        # Each column has shape (cell,): the position, the zone index, and each label's threshold.
        middle_channels = np.minimum(first_channels + channel_step // 2, channel_count - 1)
        columns = [
            channel_map.positions_m[middle_channels],
            channel_map.zone_indices[middle_channels],
        ]
        for manifest in site.manifests:
            threshold_logits = compute_zone_threshold_logits(manifest, channel_map)
            columns.extend(np.minimum.reduceat(threshold_logits, first_channels).T)

        model_descriptors = tuple(
            ModelDescriptor(model.model_id, model.network_id, model.manifest.labels)
            for model in site.models.values()
        )
        self._peak_accumulators = peak_accumulators
        self._layout = HistoryLayout(
            channels=channel_count,
            channel_step=channel_step,
            spacing_m=spacing_m,
            row_s=self._level_builder.row_s,
            models=model_descriptors,
            zones=site.zone_names,
            compressed_columns=pack_array(np.array(columns, "<f4")),
        )

    def process_item(
        self,
        item: SampleBlock | Gap,
        origin_s: float,
        channel_statuses: np.ndarray,
        disarmed_zones: Mapping[str, DisarmStatus],
    ) -> None:
        """Advance by `item`, and buffer each row that it completes.

        Args:
            item: The next block or gap, which the detectors must already have processed.
            origin_s: The Unix time of stream time zero.
            channel_statuses: Each channel's `ChannelStatus`, with shape (channel,).
            disarmed_zones: The status of each disarmed zone, by name.
        """
        level_rows: Iterable[tuple[int, np.ndarray]]
        if isinstance(item, Gap):
            sample_count = item.sample_count
            level_rows = self._level_builder.skip(sample_count)
        else:
            sample_count = len(item.samples)
            # The first channel of each cell represents the cell's level.
            level_rows = self._level_builder.push(item.samples[:, :: self._layout.channel_step])
        self._time_s += sample_count / self._source.rate_hz

        for row_index, levels_db in level_rows:
            disarm_causes = {zone: status.cause for zone, status in disarmed_zones.items()}
            start_s = origin_s + self._first_row_start_s + row_index * self._level_builder.row_s
            self._append_row(start_s, self._encode_row(levels_db, channel_statuses), disarm_causes)

    def flush(self) -> None:
        """Pass the buffered rows, if there are any, to the store as one block."""
        rows = self._block_rows
        self._block_rows = []
        if rows:
            self._store.save_block(
                self._layout, self._block_start_s, rows, self._block_disarm_causes
            )

    def _get_front_end_levels_db(self) -> np.ndarray:
        return self._peak_accumulators[0].get_peak_levels_db(self._layout.first_channels)

    def _encode_row(self, levels_db: np.ndarray, channel_statuses: np.ndarray) -> np.ndarray:
        """Drain the peak scores, and return a quantised row with shape (1 + label, cell)."""
        first_channels = self._layout.first_channels
        model_logits = [peaks.drain_logits(first_channels) for peaks in self._peak_accumulators]
        encoded_logits = LOGIT_QUANTISER.encode(np.concatenate(model_logits))

        is_invalid = np.logical_and.reduceat(
            channel_statuses != ChannelStatus.VALID, first_channels
        )
        self._invalid_row_counts = (self._invalid_row_counts + 1) * is_invalid

        # A NaN level marks a cell as unmonitored. Replace it in a cell that has scores, because
        # the channel that gives the level may be dead while the cell's other channels are scored.
        levels_db = np.where(encoded_logits.any(axis=0), np.nan_to_num(levels_db), levels_db)
        levels_db[self._invalid_row_counts >= MIN_UNMONITORED_ROWS] = np.nan
        return np.vstack([LEVEL_QUANTISER.encode(levels_db), encoded_logits])

    def _append_row(self, start_s: float, row: np.ndarray, disarm_causes: dict[str, str]) -> None:
        """Buffer `row`. The rows of a block must be contiguous and have equal `disarm_causes`."""
        row_s = self._level_builder.row_s
        time_error_s = start_s - self._block_start_s - len(self._block_rows) * row_s
        is_contiguous = abs(time_error_s) < row_s / 4
        if not is_contiguous or disarm_causes != self._block_disarm_causes:
            self.flush()

        if not self._block_rows:
            self._block_start_s = start_s
            self._block_disarm_causes = disarm_causes
        self._block_rows.append(row)
        if len(self._block_rows) == ROWS_PER_BLOCK:
            self.flush()
