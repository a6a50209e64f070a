"""The settings and timing that all front ends share, and the windows that it produces.

A front end is an immutable set of settings with factory methods for its stateful stages. The
settings are stored in the bundle, so training and detection compute the same features.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, NamedTuple

import numpy as np

from edge.core.errors import StreamError
from edge.core.settings import Positive, Settings
from edge.dsp.channel_selection import ChannelSelector
from edge.dsp.increments import Differencer
from edge.dsp.resample import compute_resampling_ratio

Stage = Callable[[np.ndarray], np.ndarray]
"""A streaming transform. Its output must not depend on how its input is divided into blocks."""


class Layout(NamedTuple):
    """The grouping of channels into cells, and of cells into tiles.

    The network reads one tile at a time, and scores each cell in it. The values are hashed, in
    this order, into the name of the noise floor's file.
    """

    cell_channels: int = 1
    """The number of channels in a cell."""
    tile_cells: int = 1
    """The number of cells in a tile."""


@dataclass(frozen=True)
class Windows:
    """The windows that one block of samples completed.

    Features are computed on demand, so that windows which the gate rejects cost little.
    """

    novelty: np.ndarray
    """The statistic that the gate compares with its threshold, with shape (window, tile).

    NaN marks a window with too few valid samples.
    """
    compute_features: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Maps paired window and tile indices to a new float32 array, (pair, *feature_shape)."""
    locate_channels: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """Maps the same indices to each event's channel. None if the tile index gives the position."""

    def compute_all_features(self) -> np.ndarray:
        """Return the features of every valid (window, tile) pair, in row-major order."""
        return self.compute_features(*np.nonzero(~np.isnan(self.novelty)))


def compute_part_boundaries(item_count: int, max_part_items: int) -> list[int]:
    """Return the boundaries of the fewest equal parts of at most `max_part_items` items."""
    part_count = math.ceil(item_count / max_part_items)
    return [index * item_count // part_count for index in range(part_count + 1)]


class FrontEnd(Settings, tag_field="kind", frozen=True, kw_only=True):
    """The members that all front ends share.

    A front end derives from `WindowedFrontEnd` or `StreamingFrontEnd`. These interfaces are base
    classes instead of protocols, because msgspec decodes only a union of tagged structs. They have
    no fields, so they can be combined with a base class that has some.

    Lengths named `*_samples` count samples at `rate_hz`. Those named `*_input_samples` count
    samples at the stream's own rate.

    The tag and the fields of each subclass are manifest and recipe keys, and their JSON encoding is
    hashed into the name of the noise floor's file. Renaming or reordering a field would therefore
    make the stored noise floors unreachable. A new field needs a default that keeps the behaviour
    of existing bundles, and its class needs `omit_defaults`.
    """

    rate_hz: Positive
    """The sample rate at which the features are computed."""
    min_rate_hz: Positive
    """The lowest sample rate that is accepted from a stream."""

    # The longest duration of signal that can affect a label which is detected by its duration.
    max_accumulated_s: ClassVar[float] = 0.0
    # The longest time by which an alarm's start can precede the window that raises it, if that is
    # shorter than the receptive field.
    max_age_s: ClassVar[float] = math.inf
    # The duration of signal that a replay needs before an event to raise the same alarm again.
    warm_up_s: ClassVar[float] = 2.0
    # The maximum number of channels in a lane. Each lane is transformed separately, so that the
    # working set stays in the CPU cache.
    lane_channels: ClassVar[int] = 256

    @property
    def can_track_vehicles(self) -> bool:
        """Whether a site can raise `vehicle` and `vehicle_stop` with this front end's scores."""
        return False

    @property
    def limitations(self) -> str | None:
        """For the design of an earlier release: what it cannot detect, and the remedy.

        The text completes the sentence in `Manifest.warning`.
        """
        return None

    @property
    @abstractmethod
    def window_samples(self) -> int:
        """The length of one window."""

    @property
    @abstractmethod
    def hop_samples(self) -> int:
        """The offset between the starts of consecutive windows."""

    @property
    @abstractmethod
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of the network's input for one window, without the batch axis."""

    @property
    def min_samples(self) -> int:
        """The length of the shortest input that can be scored. A longer gap starts a new run."""
        return self.window_samples

    @property
    def period_samples(self) -> int:
        """The alignment period of the stages.

        Two extractors whose start indices differ by a multiple of this period produce identical
        windows after `settling_samples`.
        """
        return self.hop_samples

    @property
    def settling_samples(self) -> int:
        """The time after which aligned extractors agree, including a margin for the resampler."""
        return self.window_samples + 2 * self.hop_samples + 256

    @property
    def min_storage_rate_hz(self) -> float:
        """The lowest sample rate at which a recording retains every frequency that is used."""
        return self.rate_hz

    @property
    def assumed_input_rate_hz(self) -> float | None:
        """The sample rate to assume for training files that state none, or None to assume none."""
        return None

    @property
    def min_duration_s(self) -> float:
        """`min_samples` in seconds."""
        return self.min_samples / self.rate_hz

    @property
    def window_s(self) -> float:
        """`window_samples` in seconds."""
        return self.window_samples / self.rate_hz

    @property
    def hop_s(self) -> float:
        """`hop_samples` in seconds. `compute_hop_s` gives the exact hop in a particular stream."""
        return self.hop_samples / self.rate_hz

    def validate_rate_hz(self, rate_hz: float) -> None:
        """Raise StreamError unless this front end can process a stream at `rate_hz`."""
        if rate_hz < self.min_rate_hz:
            raise StreamError(
                f"a sample rate of {rate_hz:g} Hz is too low for this model, which needs at least "
                f"{self.min_rate_hz:g} Hz to cover the frequencies that it uses"
            )

    def compute_input_ratio(self, rate_hz: float) -> Fraction:
        """Return the number of samples of a stream at `rate_hz` per sample of this front end."""
        return compute_resampling_ratio(rate_hz, self.rate_hz)

    def compute_hop_s(self, rate_hz: float) -> float:
        """Return the hop in a stream at `rate_hz`, whose resampling ratio may be rounded."""
        return float(self.hop_samples * self.compute_input_ratio(rate_hz)) / rate_hz

    def compute_min_input_samples(self, rate_hz: float) -> Fraction:
        """Return `min_samples` as a number of samples of a stream at `rate_hz`."""
        return self.min_samples * self.compute_input_ratio(rate_hz)

    def compute_last_window_index(self, fractional_hops: float) -> int:
        """Return the last window of a run that ends `fractional_hops` after its first window."""
        return math.ceil(fractional_hops)

    @property
    def delay_samples(self) -> int:
        """The filter delay: the time by which a window lags the signal that it represents."""
        return 0

    def compute_layout(self, spacing_m: float | None) -> Layout:
        """Return the layout for channels that are `spacing_m` apart (None if unknown).

        Raises:
            StreamError: The front end needs a spacing, and `spacing_m` is None or out of range.
        """
        return Layout()

    def compute_centre_channels(self, channel_count: int, layout: Layout) -> np.ndarray:
        """Return the centre channel of each cell or stack of a line of `channel_count` channels."""
        first_channels = np.arange(0, channel_count, layout.cell_channels)
        stop_channels = np.minimum(first_channels + layout.cell_channels, channel_count)
        return (first_channels + stop_channels) // 2

    def create_channel_selector(
        self, channel_count: int, layout: Layout, ratio: Fraction
    ) -> ChannelSelector | None:
        """Create a stage that selects one channel per cell, or return None to transform them all.

        `ratio` is the result of `compute_input_ratio` for the stream.
        """
        return None

    def compute_lane_boundaries(self, column_count: int, layout: Layout) -> list[int]:
        """Return the first column of each lane, followed by `column_count`."""
        return compute_part_boundaries(column_count, self.lane_channels)

    def create_differencer(self) -> Differencer:
        """Create the first stage, which converts samples to increments."""
        return Differencer()

    def includes_resampler(self, ratio: Fraction) -> bool:
        """Return whether the stages of `create_channel_stages` resample by `ratio` themselves."""
        return False

    def create_channel_stages(
        self, differencer: Differencer | None, layout: Layout, ratio: Fraction
    ) -> list[Stage]:
        """Create the stages for one lane of channels.

        Args:
            differencer: If given, the first stage receives samples and must apply this to them.
                If None, it receives increments.
            layout: The result of `compute_layout` for the stream.
            ratio: The result of `compute_input_ratio` for the stream.

        Returns:
            The stages in order. The first takes shape (time, channel), and the last returns shape
            (row, channel or cell, ...), where a row is a sample, a frame or a hop.
        """
        return [differencer] if differencer else []

    @abstractmethod
    def create_windower(self, layout: Layout) -> Callable[[np.ndarray], Windows]:
        """Create the final stage, which collects the rows of all lanes into windows."""

    @abstractmethod
    def compute_cell_features(self, windows: Windows) -> np.ndarray:
        """Return the features of `windows` as a new array, (window, cell or tile, ...)."""

    @abstractmethod
    def compute_example_duration_s(self, frame_count: int) -> float:
        """Return the duration of a training example whose time axis has `frame_count` frames."""

    def count_network_outputs(self, labels: Sequence[str]) -> int:
        """Return the number of network outputs per cell for a model with these `labels`."""
        return len(labels)
