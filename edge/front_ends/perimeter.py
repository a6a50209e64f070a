"""The `perimeter` front end: the levels of a few wavelet-packet band groups in each cell of a line.

The front end outputs each hop once, for the whole line. All long-lived state, which is the noise
floor and the network's streaming state, belongs to the scorer. The chunks of an archive can
therefore be transformed independently.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from edge.dsp import screen
from edge.dsp.cell_power import compute_channel_weights, compute_group_power, pool_channels
from edge.dsp.channel_selection import ChannelSelector
from edge.dsp.common_mode import MIN_CHANNELS, remove_common_mode
from edge.dsp.increments import Differencer, GapFillingDifferencer
from edge.dsp.packet_stream import WaveletPacketStream
from edge.dsp.sliding_window import SlidingWindow
from edge.dsp.stft import convert_power_to_db
from edge.front_ends.base import Layout, Stage, compute_part_boundaries
from edge.front_ends.perimeter_floor import NoiseFloor
from edge.front_ends.perimeter_scorer import CUES, MAX_AGE_S, LineHopScorer, ScorerSettings
from edge.front_ends.streaming import (
    ABSENT_LEVEL_DB,
    Floor,
    HopScorer,
    StreamingFrontEnd,
    StreamNetworkFactory,
)
from edge.front_ends.wavelet_base import BandGroupFrontEnd

# The interval at which each cell's channel is selected again, without `screens_all_channels`.
SELECTION_PERIOD_HOPS = 4
# The length of the shortest input that is scored, and of the longest gap within one run.
MIN_HOPS = 8
# On a line of at most SHORT_LINE_CELLS cells, a real source can produce the same signal in every
# cell, as laser noise does. Such a line is therefore scored in two views: view 0 has the common
# mode removed, and view 1 retains it.
SHORT_LINE_CELLS = 48
VIEW_COUNT = 2
# The common mode is estimated from this fraction of a lane, taking the channels with least energy.
COMMON_MODE_REFERENCE_FRACTION = 0.6
# A lane of this many channels balances the overhead of each call against the size of the CPU cache.
SCREENING_LANE_CHANNELS = 1536
OCTAVE_COUNT = len(screen.OCTAVE_PATHS)
# An upper octave is absent unless the feed's Nyquist frequency is this multiple of its lower edge.
MIN_OCTAVE_RATIO = 1.1


class PerimeterFrontEnd(
    BandGroupFrontEnd,
    StreamingFrontEnd,
    tag="cell-levels",
    omit_defaults=True,
    frozen=True,
    kw_only=True,
):
    """Computes levels in dB for each hop, with shape (view, frame, group, cell)."""

    screens_all_channels: bool = False
    """Whether every channel is measured over the whole band, instead of one channel in each cell.

    The groups of `group_edges` are then followed by the two upper octaves, and by one group that
    the network does not receive: the total of the first groups, including the common mode.
    """
    accumulates_evidence: bool = False
    """Whether the network outputs `CUES`, from which sparse and intermittent work is detected."""

    max_age_s = MAX_AGE_S
    warm_up_s = 6.0  # The noise floor is initialised in this time.

    def __post_init__(self) -> None:
        super().__post_init__()
        max_edge = 2**self.level // screen.DECIMATION
        if self.screens_all_channels and (self.level < 4 or self.group_edges[-1] > max_edge):
            raise ValueError(
                "screens_all_channels needs a level of at least 4, and group_edges of at most "
                f"{max_edge}; got {self.level} and {list(self.group_edges)!s:.200}"
            )

    @property
    def limitations(self) -> str | None:
        """The sources that a bundle from release 0.3.0 misses."""
        if self.screens_all_channels or self.accumulates_evidence:
            return None
        return (
            "sparse, intermittent, narrow, wide or high-frequency work; train a new bundle with "
            "edge-export perimeter, without --from"
        )

    @property
    def can_track_vehicles(self) -> bool:
        """Whether the network has the `vehicle` cue."""
        return self.accumulates_evidence

    @property
    def window_samples(self) -> int:
        """Equal to `hop_samples`, because a window is one hop."""
        return self.hop_samples

    @property
    def min_samples(self) -> int:
        """`MIN_HOPS` in samples."""
        return MIN_HOPS * self.hop_samples

    @property
    def period_samples(self) -> int:
        """A multiple of the period of channel selection, as well as of the wavelet filters."""
        return math.lcm(SELECTION_PERIOD_HOPS * self.hop_samples, super().period_samples)

    @property
    def delay_samples(self) -> int:
        """The delay of the filters."""
        if self.screens_all_channels:
            return screen.compute_delay_samples(self.level)
        return super().delay_samples

    @property
    def min_storage_rate_hz(self) -> float:
        """The lowest rate that contains every group."""
        return self.rate_hz if self.screens_all_channels else self.min_rate_hz

    @property
    def group_count(self) -> int:
        """The number of groups whose levels the network receives."""
        return self.band_group_count + OCTAVE_COUNT * self.screens_all_channels

    @property
    def history_bands(self) -> slice:
        """The groups of `group_edges`, which every feed has."""
        return slice(self.band_group_count)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The axes are (cell, frame, 2 * group), for one cell of `NoiseFloor.process_hop`."""
        return 1, self.hop_frames, 2 * self.group_count

    def compute_layout(self, spacing_m: float | None) -> Layout:
        """Return cells of about `cell_m`."""
        return Layout(cell_channels=self.count_cell_channels(spacing_m))

    def compute_lane_boundaries(self, column_count: int, layout: Layout) -> list[int]:
        """Return lanes of whole cells. Only a short line has a lane that has two views."""
        if not self.screens_all_channels:
            return super().compute_lane_boundaries(column_count, layout)
        cell_channels = layout.cell_channels
        lane_cells = min(self.lane_channels, SCREENING_LANE_CHANNELS // cell_channels)
        lane_cells = max(lane_cells, 2 * (SHORT_LINE_CELLS + 1))
        first_cells = compute_part_boundaries(math.ceil(column_count / cell_channels), lane_cells)
        return [min(cell_index * cell_channels, column_count) for cell_index in first_cells]

    def create_channel_selector(
        self, channel_count: int, layout: Layout, ratio: Fraction
    ) -> ChannelSelector | None:
        """Create a channel selector, unless every channel is transformed."""
        if self.screens_all_channels or layout.cell_channels == 1:
            return None
        period_input_samples = SELECTION_PERIOD_HOPS * self.hop_samples * ratio
        return ChannelSelector(channel_count, layout.cell_channels, period_input_samples)

    def create_differencer(self) -> Differencer:
        """Create a differencer. With `screens_all_channels`, it fills isolated missing samples."""
        return GapFillingDifferencer() if self.screens_all_channels else Differencer()

    def includes_resampler(self, ratio: Fraction) -> bool:
        """Return whether the screening cascade's first matrix includes the resampling filter."""
        return self.screens_all_channels and screen.can_include_resampler(ratio)

    def create_channel_stages(
        self, differencer: Differencer | None, layout: Layout, ratio: Fraction
    ) -> list[Stage]:
        """Create stages that return levels in dB, with shape (hop, cell, view, frame, group)."""
        if self.screens_all_channels:
            stage = self._create_screening_stage(differencer, layout.cell_channels, ratio)
        else:
            stage = self._create_selected_channel_stage(differencer)
        return [stage, lambda view_levels_db: view_levels_db.transpose(0, 4, 1, 2, 3)]

    def _create_selected_channel_stage(self, differencer: Differencer | None) -> Stage:
        """Create a stage from one channel per cell to levels, (hop, view, frame, group, cell)."""
        packet_stream = WaveletPacketStream(self.taps, self.level, self.bands, differencer)
        coefficient_buffer = SlidingWindow(self.hop_coefficients, self.hop_coefficients)

        def compute_view_levels_db(rows: np.ndarray) -> np.ndarray:
            hops = coefficient_buffer.push(packet_stream(rows))
            hop_count, coefficient_count, band_count, cell_count = hops.shape
            hops = hops.reshape(hop_count, coefficient_count * band_count, cell_count)

            # The copy must be made first, because the common mode is removed in place.
            common_views = [hops.copy()] if _has_common_view(cell_count) else []
            views = [remove_common_mode(hops, COMMON_MODE_REFERENCE_FRACTION), *common_views]
            return np.stack([self.compute_levels_db(view) for view in views], axis=1)

        return compute_view_levels_db

    def _create_screening_stage(
        self, differencer: Differencer | None, cell_channels: int, ratio: Fraction
    ) -> Stage:
        """Create a stage from every channel to levels, (hop, view, frame, group, cell)."""
        cascade = screen.ScreeningCascade(
            taps=self.taps,
            level=self.level,
            bands=self.bands,
            frame_coefficients=self.frame_coefficients,
            hop_frames=self.hop_frames,
            differencer=differencer,
            ratio=ratio if self.includes_resampler(ratio) else Fraction(1),
        )
        value_edges = (np.array(self.group_edges) - self.group_edges[0]) * self.frame_coefficients
        band_groups = [slice(*edges) for edges in pairwise(value_edges.tolist())]
        octave_groups = [slice(index, None, OCTAVE_COUNT) for index in range(OCTAVE_COUNT)]
        # `ratio` is also the feed's Nyquist frequency as a fraction of the front end's.
        octave_edges = 0.5 ** np.arange(OCTAVE_COUNT, 0, -1)
        present_count = self.band_group_count + int((ratio > MIN_OCTAVE_RATIO * octave_edges).sum())
        # Soil transmits little signal in the upper octaves, so they show a channel's own noise.
        has_octaves = present_count > self.band_group_count
        noise_groups = slice(self.band_group_count * has_octaves, present_count)

        def compute_view_levels_db(rows: np.ndarray) -> np.ndarray:
            cell_count = math.ceil(rows.shape[1] / cell_channels)
            fraction = COMMON_MODE_REFERENCE_FRACTION if cell_count >= MIN_CHANNELS else None
            band_values, octave_values = cascade(rows)
            bands, total_bands = compute_group_power(band_values, band_groups, fraction)
            octaves, total_octaves = compute_group_power(octave_values, octave_groups, fraction)

            total = total_bands.sum(axis=2, keepdims=True)
            views = [np.concatenate([bands, octaves, total], axis=2)]
            if _has_common_view(cell_count):
                views.append(np.concatenate([total_bands, total_octaves, total], axis=2))
            if cell_channels > 1:
                weights = compute_channel_weights(views[0][:, :, noise_groups], cell_channels)
                views = [pool_channels(view, weights, cell_channels) for view in views]

            levels_db = convert_power_to_db(np.stack(views, axis=1))
            levels_db[:, :, :, present_count:-1] = ABSENT_LEVEL_DB
            return levels_db

        return compute_view_levels_db

    def count_network_outputs(self, labels: Sequence[str]) -> int:
        """Return the count of the labels' logits, the labels' ages and any cues, in that order."""
        return 2 * len(labels) + len(CUES) * self.accumulates_evidence

    def create_empty_floor(self, cell_count: int) -> Floor:
        """Create a `NoiseFloor` for both views, even if the line uses only the first."""
        level_count = self.group_count + self.screens_all_channels
        return NoiseFloor.create_empty(VIEW_COUNT, level_count, cell_count)

    def create_hop_scorer(
        self,
        labels: Sequence[str],
        open_stream: StreamNetworkFactory,
        floor: Floor,
        view_count: int,
    ) -> HopScorer:
        """Create a `LineHopScorer` that updates the first `view_count` views of `floor`."""
        assert isinstance(floor, NoiseFloor)
        active_floor = NoiseFloor(*(array[:view_count] for array in vars(floor).values()))
        settings = ScorerSettings(
            hop_s=self.hop_s,
            hop_frames=self.hop_frames,
            band_group_count=self.band_group_count,
            group_count=self.group_count,
            accumulates_evidence=self.accumulates_evidence,
        )
        return LineHopScorer(labels, open_stream, active_floor, settings)


def _has_common_view(cell_count: int) -> bool:
    return MIN_CHANNELS <= cell_count <= SHORT_LINE_CELLS
