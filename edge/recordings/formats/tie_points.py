"""Expand the compressed coordinates that xdas writes to netCDF files.

A coordinate `NAME` is stored as `NAME_values` at a few tie points. It is either interpolated
between the indices `NAME_indices`, as in the CF conventions, or consists of evenly sampled segments
whose lengths are `NAME_lengths`.
"""

from typing import Any

import numpy as np

from edge.recordings.formats.array_metadata import decode_text
from edge.recordings.raw_recording import validate_in_memory_size
from edge.recordings.timestamps import parse_time_unit_s, parse_timestamps

# Expanding and validating a time coordinate needs about this much memory for each value.
BYTES_PER_VALUE = 32


def expand_tie_points(entries: dict[str, Any]) -> None:
    """Replace the tie points of time and distance in `entries` with complete vectors.

    `entries` holds a file's datasets and attributes by path.
    """
    for values_path in list(entries):
        path = values_path.removesuffix("_values")
        name = path.rpartition("/")[2]
        has_ties = f"{path}_indices" in entries or f"{path}_lengths" in entries
        if path == values_path or name not in ("time", "distance") or not has_ties:
            continue

        values = entries.pop(values_path)[()]
        unit = decode_text(entries.get(f"{values_path}/units", ""))
        if name == "distance":
            entries[path] = _expand_values(entries, path, values.astype(float))
            # xdas stores no unit, and its distances are in metres.
            entries[f"{path}/units"] = np.array(unit or "m")
            continue

        _, unit_s, epoch_ns, _ = parse_timestamps(values, unit or "s")
        unit_ns = round(1e9 * (unit_s or 1))
        elapsed_ns = _expand_values(entries, path, (values - values[0]) * float(unit_ns))
        start_ns = (epoch_ns or 0) + round(values[0].item() * unit_ns)
        times_ns = start_ns + np.rint(elapsed_ns).astype(np.int64)
        entries[path] = times_ns.view("m8[ns]" if epoch_ns is None else "M8[ns]")


def _expand_values(entries: dict[str, Any], path: str, values: np.ndarray) -> np.ndarray:
    """Return the coordinate `path` at every index, from its tie `values` in metres or ns."""
    if f"{path}_indices" in entries:
        indices = entries.pop(f"{path}_indices")[()]
        validate_in_memory_size(BYTES_PER_VALUE * int(indices[-1]))
        return np.interp(np.arange(indices[-1] + 1), indices, values)

    lengths = entries.pop(f"{path}_lengths")[()]
    validate_in_memory_size(BYTES_PER_VALUE * int(lengths.sum()))
    interval = _read_interval(entries, path)
    segments = zip(values, lengths, strict=True)
    return np.concatenate([start + interval * np.arange(length) for start, length in segments])


def _read_interval(entries: dict[str, Any], path: str) -> float:
    """Return the sampling interval of the coordinate `path`, in metres or nanoseconds."""
    prefix = f"{path}_sampling/sampling"
    denominator = entries.get(f"{prefix}_denominator")
    key = f"{prefix}_interval" if denominator is None else f"{prefix}_numerator"
    interval = entries[key].item() / (1 if denominator is None else denominator.item())
    if not path.endswith("time"):
        return interval
    unit_s = parse_time_unit_s(decode_text(entries.get(f"{key}_units", "s")))
    return interval * 1e9 * (unit_s or 1)
