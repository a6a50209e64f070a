"""The baseline: the reference levels of an intact site, by distance along the fibre.

Only commissioning replaces a baseline. Every other operation either fills in a level that is
unknown, or lowers a level that included traffic, so none accepts a change for the worse.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from edge.health.geometry import Geometry

INCREMENTS_BAND = "increments"
"""The name of band 0, which is the broadband level of the differences of adjacent samples."""

# A change of sample rate or spacing shifts every level. The shift is limited to this constant, plus
# the slope multiplied by the number of octaves by which the two have changed.
MIN_FORMAT_OCTAVES = 0.01
MIN_FORMAT_SHIFT_DB = 3.0
FORMAT_SHIFT_DB_PER_OCTAVE = 9.0
# The shift is measured on this fraction of a line, nearest to the interrogator.
FORMAT_REFERENCE_FRACTION = 0.25


@dataclass(frozen=True)
class Baseline:
    """The reference state of a site. The field names are the keys of the stored `.npz` file."""

    distances_m: np.ndarray
    """Each channel's distance along the fibre. Point sensors have a nominal spacing."""
    rate_hz: float
    spacing_m: float
    bands: tuple[str, ...]
    """`INCREMENTS_BAND`, followed by a name for the band of each model that measures one."""
    levels_db: np.ndarray
    """The levels, with shape (band, channel). NaN means that no level has been accepted."""
    is_used: np.ndarray
    """False for a channel that commissioning accepted as dead, or as beyond the fibre's end."""
    may_fall: np.ndarray
    """Whether a channel's levels may include traffic or a machine, which can leave."""
    is_commissioned: bool = False
    """Whether an operator accepted the baseline. Otherwise, it was measured at the first start."""
    is_settled: bool = False
    """Whether the levels have been corrected for the traffic that was passing at the time."""

    @staticmethod
    def create_empty(geometry: Geometry, bands: tuple[str, ...]) -> "Baseline":
        """Create a baseline in which every channel is used, and no level is known."""
        channel_count = geometry.source.channel_count
        return Baseline(
            distances_m=geometry.compute_distances_m(),
            rate_hz=geometry.source.rate_hz,
            spacing_m=geometry.spacing_m,
            bands=bands,
            levels_db=np.full((len(bands), channel_count), np.nan),
            is_used=np.ones(channel_count, bool),
            may_fall=np.zeros(channel_count, bool),
        )

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Baseline":
        """Return the baseline whose `to_arrays` gave `arrays`.

        Raises:
            KeyError, TypeError, ValueError: An array is missing, or has an invalid shape or value.
        """
        baseline = Baseline(
            distances_m=arrays["distances_m"].astype(float),
            rate_hz=float(arrays["rate_hz"]),
            spacing_m=float(arrays["spacing_m"]),
            bands=tuple(map(str, arrays["bands"])),
            levels_db=arrays["levels_db"].astype(float),
            is_used=arrays["is_used"].astype(bool),
            may_fall=arrays["may_fall"].astype(bool),
            is_commissioned=bool(arrays["is_commissioned"]),
            is_settled=bool(arrays["is_settled"]),
        )
        shape = (len(baseline.distances_m),)
        shapes = {baseline.distances_m.shape, baseline.is_used.shape, baseline.may_fall.shape}
        if shapes != {shape} or baseline.levels_db.shape != (len(baseline.bands), *shape):
            raise ValueError(f"the arrays do not all have {shape[0]} channels")
        if not (shape[0] and baseline.rate_hz > 0 and baseline.spacing_m > 0):
            raise ValueError("expected a positive channel count, rate_hz and spacing_m")
        return baseline

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return every field as an array, by its name."""
        return {name: np.asarray(value) for name, value in vars(self).items()}

    @property
    def is_known(self) -> np.ndarray:
        """Whether each channel has a level in every band."""
        return ~np.isnan(self.levels_db).any(axis=0)

    def compute_reference_db(self, geometry: Geometry) -> np.ndarray:
        """Return `levels_db`, with each unknown level replaced by the typical level nearby."""
        typical_db = [geometry.compute_typical_db(band_db) for band_db in self.levels_db]
        return np.where(np.isnan(self.levels_db), typical_db, self.levels_db)

    def project_onto_stream(self, geometry: Geometry, bands: tuple[str, ...]) -> "Baseline":
        """Return the baseline of another stream's channels and bands, matched by distance.

        The result retains `rate_hz` and `spacing_m`, at which the levels were measured.
        """
        empty = Baseline.create_empty(geometry, bands)
        indices, is_matched = _match_distances(empty.distances_m, self.distances_m, self.spacing_m)
        for band_db, band in zip(empty.levels_db, bands, strict=True):
            if band in self.bands:
                band_db[is_matched] = self.levels_db[self.bands.index(band), indices[is_matched]]
        return replace(
            self,
            distances_m=empty.distances_m,
            bands=bands,
            levels_db=empty.levels_db,
            is_used=self.is_used[indices] | ~is_matched,
            may_fall=self.may_fall[indices] & is_matched,
        )

    def find_uncovered_channels(self, geometry: Geometry) -> np.ndarray:
        """Return whether each used channel lies at a distance that another stream lacks."""
        tolerance_m = max(self.spacing_m, geometry.spacing_m)
        _, is_matched = _match_distances(
            self.distances_m, geometry.compute_distances_m(), tolerance_m
        )
        return self.is_used & ~is_matched

    def compute_max_shift_db(self, geometry: Geometry) -> float:
        """Return how far the format of `geometry` can shift the levels. 0 if it is the same."""
        ratios = (geometry.source.rate_hz / self.rate_hz, geometry.spacing_m / self.spacing_m)
        octave_count = sum(abs(math.log2(ratio)) for ratio in ratios)
        if octave_count < MIN_FORMAT_OCTAVES:
            return 0.0
        return MIN_FORMAT_SHIFT_DB + FORMAT_SHIFT_DB_PER_OCTAVE * octave_count

    def convert_to_format(
        self, geometry: Geometry, levels_db: np.ndarray, max_shift_db: float
    ) -> "Baseline":
        """Shift each band by one value, to match the current `levels_db` at another format.

        Damaged channels do not match, because the shift is limited and is common to all channels.
        """
        shifted_db = self.levels_db.copy()
        for band_db, changes_db in zip(shifted_db, levels_db - self.levels_db, strict=True):
            changes_db = changes_db[np.abs(changes_db) < max_shift_db]
            if geometry.is_line:
                changes_db = changes_db[: math.ceil(FORMAT_REFERENCE_FRACTION * len(changes_db))]
            if len(changes_db):
                band_db += np.median(changes_db)
        return replace(
            self,
            rate_hz=geometry.source.rate_hz,
            spacing_m=geometry.spacing_m,
            levels_db=shifted_db,
        )


def _match_distances(
    distances_m: np.ndarray, other_distances_m: np.ndarray, tolerance_m: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the nearest other distance, and whether it is within `tolerance_m`."""
    order = np.argsort(other_distances_m, kind="stable")
    ranks = np.interp(distances_m, other_distances_m[order], np.arange(len(order)))
    indices = order[ranks.round().astype(int)]
    return indices, np.abs(other_distances_m[indices] - distances_m) < 0.99 * tolerance_m
