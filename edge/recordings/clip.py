"""Read and write clips: `.npz` files of samples with their sample rate, spacing and start time.

Alarm evidence, labelled spans and the output of `edge-daemon record` all use this format.
"""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge.core.errors import RecordingError
from edge.core.files import open_atomic
from edge.core.stream import DistanceMarks

SUFFIX = ".npz"
VERSION = 1
MAX_CLIP_BYTES = 2 << 30


def format_part_name(part_number: int) -> str:
    """Return the name of file `part_number` in the output of `edge-daemon record`."""
    return f"part-{part_number:06d}{SUFFIX}"


def is_part_sequence(paths: Sequence[Path]) -> bool:
    """Return whether all `paths` are part files in one output directory of `record`."""
    return all(
        path.parent == paths[0].parent and re.fullmatch(r"part-\d{6}\.npz", path.name)
        for path in paths
    )


class Clip(NamedTuple):
    """An excerpt of a stream. The field names are the array names in the `.npz` file."""

    samples: np.ndarray
    """The samples, with shape (time, channel)."""
    rate_hz: float
    spacing_m: float | None = None
    start_ns: int | None = None
    """The Unix time of the first sample."""
    start_s: float = 0.0
    """The time of the first sample, from the start of the source stream."""
    first_channel: int = 0
    """The source stream's channel number for the first column of `samples`."""
    channel_step: int = 1
    """The difference between the source channel numbers of adjacent columns."""
    line_channels: int | None = None
    """The channel count of the source stream."""
    alarm_channel: int | None = None
    """The source stream's channel number on which the alarm was raised."""
    marks: DistanceMarks = ()
    """The line's distance marks, if the source feed or file provided them."""


def parse_evidence_id(path: Path) -> int | None:
    """Return the ID in a file name `alarm-ID.npz`, `alarm-ID-N.npz` or `span-ID.npz`, or None."""
    match = re.fullmatch(rf"(?:alarm|span)-(\d+)(?:-\d+)?\{SUFFIX}", path.name)
    return int(match[1]) if match else None


def write_clip(clip: Clip, path: Path) -> None:
    """Write `clip` to `path` atomically, omitting fields that are None and empty `marks`."""
    fields: dict[str, Any] = clip._asdict() | {"marks": clip.marks or None}
    stored_fields = {name: value for name, value in fields.items() if value is not None}
    with open_atomic(path) as file:
        np.savez(file, version=VERSION, **stored_fields)


def read_clip(path: Path) -> Clip:
    """Load the clip at `path` into memory.

    Raises:
        RecordingError: The file is damaged, is not a clip, has a newer format version, or exceeds
            `MAX_CLIP_BYTES` when decompressed.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            size_bytes = sum(member.file_size for member in archive.infolist())
        if size_bytes > MAX_CLIP_BYTES:
            raise RecordingError(
                f"{path}: decompresses to {size_bytes:,} bytes, but the limit is "
                f"{MAX_CLIP_BYTES >> 30} GB; save it as .npy"
            )

        with np.load(path) as arrays:
            if not {"samples", "rate_hz"} <= set(arrays):
                raise RecordingError(f"{path}: expected arrays named samples and rate_hz")
            if arrays.get("version", VERSION) > VERSION:
                raise RecordingError(
                    f"{path}: written by a newer dasedge (expected a clip version of at most "
                    f"{VERSION}); upgrade dasedge"
                )

            scalar_names = [name for name in Clip._fields if name not in ("samples", "marks")]
            # Adding 0 raises TypeError for a value that is not a number.
            scalars = {name: arrays[name].item() + 0 for name in scalar_names if name in arrays}
            marks = tuple(
                (int(channel), float(position_m)) for channel, position_m in arrays.get("marks", ())
            )
            return Clip(arrays["samples"], **scalars, marks=marks)
    except (OSError, zipfile.BadZipFile, ValueError, TypeError, EOFError) as error:
        raise RecordingError(f"{path}: damaged or not a {SUFFIX} file: {error}") from error
