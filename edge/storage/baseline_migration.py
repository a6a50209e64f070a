"""Reads the baselines of format 1, of which there is one for each channel count and sample rate.

They contain neither distances nor the levels of the models' bands. They also do not record whether
an operator accepted them, so the result is not commissioned.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from edge.core.files import read_arrays
from edge.health.baseline import INCREMENTS_BAND, Baseline
from edge.health.geometry import Geometry

_NAME_PATTERN = re.compile(r"baseline-(\d+)-channels-(\d+(?:\.\d+)?(?:e\+\d+)?)-hz\.npz")


def select_version_1_file(
    state_directory: Path, registered_names: list[str], channel_count: int | None, rate_hz: float
) -> Path | None:
    """Return the path of the most relevant file, which may be missing, or None if there is none.

    Args:
        state_directory: The directory to search.
        registered_names: The files that the journal lists.
        channel_count: The channel count that the journal expects, which is preferred.
        rate_hz: The stream's sample rate, which is preferred next.
    """
    names = set(registered_names)
    with suppress(OSError):
        names |= {path.name for path in state_directory.glob("baseline-*")}
    candidates = [
        (int(match[1]) == channel_count, match[2] == f"{rate_hz:g}", int(match[1]), name)
        for name in names
        if (match := _NAME_PATTERN.fullmatch(name))
    ]
    return state_directory / max(candidates)[-1] if candidates else None


def read_version_1_baseline(path: Path, geometry: Geometry) -> Baseline | None:
    """Read `path`, assuming the spacing of `geometry`. Return None if it is missing or damaged."""
    match = _NAME_PATTERN.fullmatch(path.name)
    assert match is not None
    with suppress(KeyError, TypeError, ValueError):
        arrays = read_arrays(path)
        channel_count = len(arrays["is_used"])
        # The marks of a stream with another channel count would give wrong distances.
        marks = geometry.source.marks if channel_count == geometry.source.channel_count else ()
        source = geometry.source._replace(
            channel_count=channel_count, rate_hz=float(match[2]), marks=marks
        )
        empty = Baseline.create_empty(replace(geometry, source=source), (INCREMENTS_BAND,))
        stored_arrays = {"levels_db": arrays["level_db"][None], "is_used": arrays["is_used"]}
        return Baseline.from_arrays(empty.to_arrays() | stored_arrays)
    return None
