"""The front end of `perimeter` bundles of formats 1 and 2. No recipe uses it.

Channels are averaged into cells of about 5 m, and each cell's mean level over the window is
subtracted. A signal that is steady for a whole window is therefore not detected.

The network reads tiles of cells with a margin on each side, so every scored cell has context from
its neighbours.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from edge.core.settings import Count
from edge.dsp.common_mode import remove_common_mode
from edge.dsp.increments import Differencer
from edge.dsp.packet_stream import WaveletPacketStream
from edge.dsp.sliding_window import SlidingWindow
from edge.dsp.stft import DB_PER_LN_POWER
from edge.front_ends.base import Layout, Stage, Windows
from edge.front_ends.wavelet_base import BandGroupFrontEnd
from edge.front_ends.windowed import WindowedFrontEnd

# The weight in the novelty of the level's second difference between hops.
CURVATURE_WEIGHT = 0.3
# A feature is a level above the floor in units of DB_PER_UNIT, clipped to FEATURE_LIMITS.
DB_PER_UNIT = 32
FEATURE_LIMITS = (-0.75, 1.25)


class LegacyPerimeterFrontEnd(
    BandGroupFrontEnd, WindowedFrontEnd, tag="packet-levels", frozen=True, kw_only=True
):
    """Computes each cell's levels relative to its floor, which is its mean over the window."""

    window_hops: Count
    """The length of one window, in hops."""
    tile_cells: Count
    """The number of cells that the network scores in one tile."""
    margin_cells: Count
    """The number of additional cells that the network reads on each side of a tile."""

    @property
    def limitations(self) -> str:
        """The sources that only the current design detects."""
        return (
            "steady signals, such as those of engines, breakers and boring rigs, or impacts more "
            "than 4 s apart. Train it again with edge-export perimeter"
        )

    @property
    def window_samples(self) -> int:
        """`window_hops` in samples."""
        return self.window_hops * self.hop_samples

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The axes are (cell, frame pair, 2 * group).

        Two frames are packed into the last axis, because XNNPACK's kernels are 8 values wide.
        """
        frame_count = self.window_hops * self.hop_frames
        return self.tile_cells + 2 * self.margin_cells, frame_count // 2, 2 * self.group_count

    def compute_layout(self, spacing_m: float | None) -> Layout:
        """Return cells of about `cell_m`, in tiles of `tile_cells`."""
        return Layout(self.count_cell_channels(spacing_m), self.tile_cells)

    def create_channel_stages(
        self, differencer: Differencer | None, layout: Layout, ratio: Fraction
    ) -> list[Stage]:
        """Create stages that return levels in dB, with shape (hop, channel, frame, group)."""
        coefficient_buffer = SlidingWindow(self.hop_coefficients, self.hop_coefficients)
        fill_missing_levels = _MissingLevelFiller()

        def compute_hop_levels_db(coefficients: np.ndarray) -> np.ndarray:
            """Convert `coefficients`, (coefficient, band, channel), to the levels of whole hops."""
            hops = coefficient_buffer.push(coefficients)
            hop_count, coefficient_count, band_count, channel_count = hops.shape
            hops = hops.reshape(hop_count, coefficient_count * band_count, channel_count)
            levels_db = self.compute_levels_db(remove_common_mode(hops))
            return fill_missing_levels(levels_db).transpose(0, 3, 1, 2)

        packet_stream = WaveletPacketStream(self.taps, self.level, self.bands, differencer)
        return [packet_stream, compute_hop_levels_db]

    def create_windower(self, layout: Layout) -> Callable[[np.ndarray], Windows]:
        """Create a windower whose novelty is the largest variation of level in a tile, in dB."""
        level_buffer = SlidingWindow(self.window_hops, 1)
        summary_buffer = SlidingWindow(self.window_hops, 1)

        def build_windows(levels_db: np.ndarray) -> Windows:
            cell_levels_db = _average_cell_channels(levels_db, layout.cell_channels)
            floor_db, novelty_db = _compute_floor_and_novelty_db(
                summary_buffer.push(self._summarise_hops(cell_levels_db)), layout.cell_channels
            )
            first_cells = np.arange(0, cell_levels_db.shape[1], self.tile_cells)
            tile_novelty_db = np.fmax.reduceat(novelty_db, first_cells, axis=1)
            window_levels_db = level_buffer.push(cell_levels_db)
            return Windows(
                tile_novelty_db, partial(self._compute_tile_features, window_levels_db, floor_db)
            )

        return build_windows

    def _summarise_hops(self, cell_levels_db: np.ndarray) -> np.ndarray:
        """Reduce `cell_levels_db`, (hop, cell, frame, group), to shape (hop, group + 1, cell).

        The second axis holds each group's mean level, followed by the variance between frames, in
        square dB, of the groups' combined level.
        """
        levels_db = np.ascontiguousarray(cell_levels_db.transpose(2, 3, 0, 1))
        mean_db = reduce(np.add, levels_db) / len(levels_db)

        # Each group's power is relative to its mean, and is weighted by its number of bands.
        power = np.exp(np.minimum(levels_db - mean_db, 100) / DB_PER_LN_POWER)
        power *= np.diff(self.group_edges).astype(np.float32)[:, None, None]
        combined_db = (
            np.log(reduce(np.add, power.swapaxes(0, 1)) + np.float32(1e-10)) * DB_PER_LN_POWER
        )

        combined_db -= reduce(np.add, combined_db) / len(combined_db)
        variance = reduce(np.add, np.square(combined_db)) / len(combined_db)
        return np.ascontiguousarray(np.concatenate([mean_db, variance[None]]).swapaxes(0, 1))

    def _compute_tile_features(
        self,
        levels_db: np.ndarray,
        floor_db: np.ndarray,
        window_indices: np.ndarray,
        tile_indices: np.ndarray,
    ) -> np.ndarray:
        """Return the features of (window, tile) pairs.

        `levels_db` has shape (window, hop, cell, frame, group), and `floor_db` has shape
        (window, cell, group). Cells beyond the ends of the line are 0, the value of the floor.
        """
        first_cells = tile_indices[:, None] * self.tile_cells - self.margin_cells
        cell_indices = first_cells + np.arange(self.feature_shape[0])
        clipped_indices = np.clip(cell_indices, 0, levels_db.shape[2] - 1)
        window_indices = window_indices[:, None]

        features = self._normalise_levels(
            levels_db[window_indices, :, clipped_indices], floor_db[window_indices, clipped_indices]
        )
        features[cell_indices != clipped_indices] = 0
        return features

    def _normalise_levels(self, levels_db: np.ndarray, floor_db: np.ndarray) -> np.ndarray:
        """Convert `levels_db`, (pair, cell, hop, frame, group), to features in place.

        `floor_db` has shape (pair, cell, group).
        """
        features = levels_db.reshape(*levels_db.shape[:3], -1)
        # The floor is tiled, because numpy is slow to broadcast over a short last axis.
        features -= np.tile(floor_db, self.hop_frames)[:, :, None]
        features *= np.float32(1 / DB_PER_UNIT)
        np.clip(features, *FEATURE_LIMITS, out=features)

        # The floor is NaN until a cell has had valid levels for a whole window.
        features[np.isnan(floor_db[:, :, 0])] = 0
        return features.reshape(*features.shape[:2], *self.feature_shape[1:])


def _average_cell_channels(levels_db: np.ndarray, cell_channels: int) -> np.ndarray:
    """Average `levels_db`, (hop, channel, frame, group), over the channels of each cell.

    Channels that have never been valid are excluded. A cell with no other channel is NaN.
    """
    is_valid = ~np.isnan(levels_db[:, :, :1, :1])
    if not is_valid.all():
        levels_db = np.nan_to_num(levels_db)

    cell_levels_db = levels_db[:, ::cell_channels].copy()
    for offset in range(1, cell_channels):
        channel_levels_db = levels_db[:, offset::cell_channels]
        cell_levels_db[:, : channel_levels_db.shape[1]] += channel_levels_db

    first_channels = range(0, is_valid.shape[1], cell_channels)
    valid_counts = np.add.reduceat(is_valid, first_channels, axis=1, dtype=np.float32)
    cell_levels_db /= np.where(valid_counts > 0, valid_counts, np.float32("nan"))
    return cell_levels_db


def _compute_floor_and_novelty_db(
    summaries: np.ndarray, cell_channels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the floor, (window, cell, group), and the novelty, (window, cell).

    `summaries` holds windows of the output of `_summarise_hops`: (window, hop, group + 1, cell).

    The novelty combines the variance within hops with the level's second difference between hops,
    which responds to a source that runs in long bursts. Fading is too slow to affect either term.
    """
    hop_summaries = summaries.swapaxes(0, 1)
    hop_count = len(hop_summaries)
    means_db = hop_summaries[:, :, :-1]  # (hop, window, group, cell)
    variances = hop_summaries[:, :, -1]  # (hop, window, cell)

    broadband_db = reduce(np.add, np.moveaxis(means_db, 2, 0)) / means_db.shape[2]
    curvatures_db = np.diff(broadband_db, n=2, axis=0)
    terms = [*variances, *np.square(CURVATURE_WEIGHT * curvatures_db)]
    mean_square = reduce(np.add, terms) / hop_count
    # Averaging channels lowers the variance. This factor compensates, so that one gate threshold
    # suits every channel spacing.
    novelty_db = np.sqrt(mean_square) * cell_channels ** (1 / 3)

    floor_db = reduce(np.add, means_db) / hop_count
    return floor_db.swapaxes(1, 2), novelty_db


class _MissingLevelFiller:
    """Replaces each missing level with its channel's mean over the hop.

    If the whole hop is missing, the mean of the last valid hop is used. A channel that has never
    been valid stays NaN in every frame and group.
    """

    def __init__(self) -> None:
        self._previous_mean_db: np.ndarray | np.float32 = np.float32("nan")

    def __call__(self, levels_db: np.ndarray) -> np.ndarray:
        """Fill `levels_db`, (hop, frame, group, channel), in place, and return the same array."""
        for hop_db in levels_db:
            is_missing = np.isnan(hop_db)
            if is_missing.any():
                hop_db[is_missing] = 0
                valid_counts = len(hop_db) - is_missing.sum(axis=0, dtype=np.float32)
                mean_db = hop_db.sum(axis=0) / np.maximum(valid_counts, 1)
                fill_db = np.where(valid_counts > 0, mean_db, self._previous_mean_db)
                np.copyto(hop_db, fill_db, where=is_missing)
                hop_db[:, :, np.isnan(hop_db[0]).any(axis=0)] = np.nan
            self._previous_mean_db = reduce(np.add, hop_db) / np.float32(len(hop_db))
        return levels_db
