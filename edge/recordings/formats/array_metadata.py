"""Look up the metadata that accompanies a sample array, by name.

Names are compared without letter case, punctuation or a trailing unit.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from edge.recordings.timestamps import (
    SECONDS_PER_UNIT,
    parse_iso_time_ns,
    parse_timestamps,
    split_words,
)

_UNIT_WORDS = {*SECONDS_PER_UNIT, "hz", "m"}


def normalise_name(path: str) -> str:
    """Return the last component of `path` without letter case, punctuation or a trailing unit."""
    words = split_words(path.rpartition("/")[2])
    if len(words) > 1 and words[-1] in _UNIT_WORDS:
        words.pop()
    return "".join(words)


def is_vector(array: Any) -> bool:
    """Return whether `array` has several numbers or times, all along one axis."""
    return array.dtype.kind in "iufmM" and array.size > 1 and array.size in array.shape


class ArrayMetadata:
    """Look up the metadata of one array by name.

    The search order is the array's attributes, its siblings, and then the children of each further
    ancestor up to the root. Each method returns the first suitable match.
    """

    def __init__(self, arrays: Mapping[str, Any], array_path: str) -> None:
        components = array_path.split("/")
        parent_paths = ["/".join(components[:depth]) for depth in range(len(components), -1, -1)]
        self._arrays = arrays
        self._search_paths = [
            path
            for parent_path in parent_paths
            for path in arrays
            if path.rpartition("/")[0] == parent_path and path != array_path
        ]

    def _find_entries(self, names: set[str]) -> list[tuple[str, Any]]:
        return [
            (path, self._arrays[path])
            for path in self._search_paths
            if normalise_name(path) in names
        ]

    def find_vector_path(self, names: set[str], shape: tuple[int, ...]) -> str | None:
        """Return the path of a vector in `names` whose length matches an axis of `shape`."""
        for path, array in self._find_entries(names):
            if is_vector(array) and array.size in shape:
                return path
        return None

    def iter_numbers(self, names: set[str]) -> Iterator[tuple[str, float]]:
        """Yield the name and value of each finite scalar in `names`, even if it is text."""
        for path, array in self._find_entries(names):
            if array.size != 1:
                continue
            with suppress(ValueError):
                is_numeric = array.dtype.kind in "iuf"
                value = float(np.ravel(array)[0] if is_numeric else decode_text(array))
                if math.isfinite(value):
                    yield path.rpartition("/")[2], value

    def read_number(self, names: set[str]) -> float | None:
        """Return the value of a scalar in `names`, or None."""
        return next((value for _, value in self.iter_numbers(names)), None)

    def read_positive_number(self, names: set[str]) -> float | None:
        """Return the value of a positive scalar in `names`, or None."""
        return next((value for _, value in self.iter_numbers(names) if value > 0), None)

    def read_time_ns(self, names: set[str]) -> int | None:
        """Return an entry in `names` that is an ISO 8601 time or a Unix time, or None."""
        for name, value in self.iter_numbers(names):
            # Without a unit, the value would be taken for a counter if it is a small integer.
            for label in (name, "s"):
                timestamps = parse_timestamps(np.array([value]), label)
                if timestamps.unit_s and timestamps.epoch_ns is not None:
                    return 1000 * round(value * timestamps.unit_s * 1e6)
        return parse_iso_time_ns(self.read_text(names))

    def read_text(self, names: set[str]) -> str:
        """Return the value of a text entry in `names`, or an empty string."""
        for _, array in self._find_entries(names):
            if array.dtype.kind in "SUO":
                return decode_text(array)
        return ""

    def read_unit(self, path: str) -> str:
        """Return the `units` or `unit` attribute of the array at `path`, or an empty string."""
        for attribute_name in ("units", "unit"):
            unit = self._arrays.get(f"{path}/{attribute_name}")
            if unit is not None:
                return decode_text(unit)
        return ""


def decode_text(value: Any) -> str:
    """Convert an HDF5 text `value` to a string.

    `value` may be bytes, a string, or an array of either, whose items are joined with commas.
    Items that are not text are omitted.
    """
    texts = []
    for item in np.ravel(value).tolist():
        if isinstance(item, bytes):
            texts.append(item.decode(errors="replace"))
        elif isinstance(item, str):
            texts.append(item)
    return ",".join(texts).strip()
