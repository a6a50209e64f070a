"""The interface of front ends whose hops are scored in order, by a network with state.

A streaming front end provides a `Floor`, which persists across runs, and a `HopScorer`, which
scores the hops of one run. They are defined here so that `edge.model` needs no concrete front end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from edge.front_ends.base import FrontEnd, Layout, Windows

StreamNetworkFactory = Callable[[int, int | None], Callable[[np.ndarray], np.ndarray]]
"""Maps a line count and a cell count to a new `StreamNetwork`, or to an equivalent callable."""

# The label of sustained sources, during which the noise floor must not rise.
MACHINERY = "machinery"
# The level of a band that lies above the Nyquist frequency of the feed.
ABSENT_LEVEL_DB = -500.0
# A feature is a relative level in units of DB_PER_UNIT, clipped to the range from MIN_FEATURE to
# MAX_FEATURE. A missing or absent level is represented by MIN_FEATURE.
DB_PER_UNIT = 32
MIN_FEATURE = -0.75
MAX_FEATURE = 1.75

FloorT = TypeVar("FloorT", bound="Floor")


@dataclass
class Floor(ABC):
    """The base class of noise floors, which persist across gaps and restarts.

    Every field of a subclass is an array with shape (..., cell). The field names are the keys of
    the stored `.npz` file, so they must not be renamed. An instance must have no other attributes,
    because `vars(floor)` is its serialised form.
    """

    # Floors that release 0.3.0 stored lack these fields, which then keep their initial values.
    optional_fields: ClassVar[tuple[str, ...]] = ("lead_db", "accumulators")

    @abstractmethod
    def find_machine_cells(self) -> np.ndarray:
        """Return whether each cell's floor is frozen because a machine was detected, as (cell,)."""

    def slice_cells(self: FloorT, cells: slice) -> FloorT:
        """Return a view of `cells`. Updating the view updates this floor."""
        return type(self)(*(array[..., cells] for array in vars(self).values()))

    def copy(self: FloorT) -> FloorT:
        """Return a floor with copies of this floor's arrays."""
        return type(self)(*(array.copy() for array in vars(self).values()))

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Overwrite this floor in place with `arrays`, such as the `vars` of another floor.

        Raises:
            KeyError: `arrays` lacks a required field. The floor is unchanged.
            ValueError: An array has the wrong shape. The floor is unchanged.
        """
        fields = {
            name: array
            for name, array in vars(self).items()
            if name in arrays or name not in self.optional_fields
        }
        for name, array in fields.items():
            if arrays[name].shape != array.shape:
                raise ValueError(
                    f"the noise floor is for another line: {name} has shape "
                    f"{arrays[name].shape}, expected {array.shape}"
                )

        for name, array in fields.items():
            array[:] = arrays[name]


class HopScores(NamedTuple):
    """The scores of one hop. Each array has shape (cell, label)."""

    logits: np.ndarray
    """-inf for a cell without valid data.

    If the manifest has `site_head_ranges`, a second set of columns holds the site head's logits.
    """
    ages_s: np.ndarray
    """The estimated time from the signal's onset to the start of this hop."""
    signal_levels_db: np.ndarray | None = None
    """The signal's level above each sensor's noise floor. Only point sensors provide it."""
    vehicle_evidence: np.ndarray | None = None
    """On a line, the `vehicle` cue's logit and the level above the floor, with shape (2, cell)."""


class HopScorer(Protocol):
    """Scores the hops of one run, in order.

    Its complete state consists of `network`, `state_arrays` and the noise floor.
    """

    network: Callable[[np.ndarray], np.ndarray]
    state_arrays: dict[str, np.ndarray]
    """Arrays that the scorer updates in place. A scan's checkpoint stores them by these keys."""

    def __call__(self, levels_db: np.ndarray, is_run_end: bool = False) -> HopScores:
        """Score the next hop's `levels_db`, with shape (view, frame, band, cell).

        `is_run_end` marks the last hop of the run.
        """


class StreamingFrontEnd(FrontEnd, frozen=True, kw_only=True):
    """A front end that outputs the levels of each hop once, for all cells together.

    Its last channel stage returns levels in dB, with shape (hop, cell, view, frame, band). Its hop
    scorer converts them to the network's input, and must receive every hop in order.
    """

    @property
    def history_bands(self) -> slice:
        """The bands of the levels whose mean the history records."""
        return slice(None)

    def create_windower(self, layout: Layout) -> Callable[[np.ndarray], Windows]:
        """Create a windower that outputs one window per hop, with the cell axis last."""
        return lambda levels_db: build_hop_windows(np.moveaxis(levels_db, 1, -1))

    def compute_cell_features(self, windows: Windows) -> np.ndarray:
        """Return the levels in dB, with shape (hop, cell, view, frame, band)."""
        return np.moveaxis(windows.compute_all_features(), -1, 1).copy()

    def compute_example_duration_s(self, frame_count: int) -> float:
        """Return the duration of a strip of `frame_count` frames, which covers many windows."""
        return frame_count / self.feature_shape[1] * self.window_s

    @abstractmethod
    def create_empty_floor(self, cell_count: int) -> Floor:
        """Create an uninitialised noise floor for `cell_count` cells."""

    @abstractmethod
    def create_hop_scorer(
        self,
        labels: Sequence[str],
        open_stream: StreamNetworkFactory,
        floor: Floor,
        view_count: int,
    ) -> HopScorer:
        """Create the scorer for one run.

        Args:
            labels: The model's labels, in the order of the scorer's logits.
            open_stream: Creates the network that the scorer runs.
            floor: The noise floor of the cells to score. The scorer updates it in place.
            view_count: The length of the view axis of each hop's levels.
        """


def build_hop_windows(levels_db: np.ndarray) -> Windows:
    """Wrap a streaming front end's `levels_db`, (hop, view, frame, band, cell), as windows.

    Each hop is one window with a single tile. There is no gate, so every novelty is zero.
    """
    levels_db = np.ascontiguousarray(levels_db)
    novelty = np.zeros((len(levels_db), 1))
    return Windows(novelty, lambda hop_indices, _tile_indices: levels_db[hop_indices])


def normalise_levels(levels_db: np.ndarray, has_missing: bool) -> np.ndarray:
    """Convert relative `levels_db` to features in place, and return the same array.

    If `has_missing` is true, NaN becomes `MIN_FEATURE`.
    """
    levels_db *= np.float32(1 / DB_PER_UNIT)
    np.minimum(levels_db, np.float32(MAX_FEATURE), out=levels_db)
    maximum = np.fmax if has_missing else np.maximum
    return maximum(levels_db, np.float32(MIN_FEATURE), out=levels_db)
