"""Opens an array, a DASCore Patch or a DASCore Spool as recordings."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from edge.core.errors import RecordingError, StreamError
from edge.recordings.formats.dascore_files import convert_patch
from edge.recordings.raw_recording import RawRecording
from edge.recordings.recording import FileOptions, Recording, prefix_errors
from edge.recordings.validation import create_array_recording, validate_recording


def open_in_memory(samples: Any, options: FileOptions) -> Recording:
    """Open a Patch, or an array with shape (time, channel) that `options` describes.

    Raises:
        DasedgeError: `samples` is invalid, or is an array and `options` has no sample rate.
    """
    if hasattr(samples, "get_coord"):
        display_name = Path("the patch")
        with prefix_errors(display_name):
            recording = validate_recording(display_name, convert_patch(samples), options)
    elif options.rate_hz is None:
        raise StreamError("rate_hz is None; expected the sample rate, because samples is an array")
    else:
        recording = create_array_recording(Path("samples"), np.asarray(samples), options.rate_hz)
    return replace(recording, spacing_m=recording.spacing_m or options.spacing_m)


def open_spool(spool: Any, options: FileOptions) -> list[Recording]:
    """Open each patch of `spool`. At most two patches are held in memory.

    Raises:
        RecordingError: `spool` is empty, or one of its patches is invalid.
    """
    if not len(spool):
        raise RecordingError("the spool has no patches; expected at least one")

    @lru_cache(maxsize=2)
    def load_patch(index: int) -> RawRecording:
        return convert_patch(spool[index])

    def read_rows(index: int, start_row: int, stop_row: int) -> np.ndarray:
        return load_patch(index).read_rows(start_row, stop_row)

    recordings = []
    for index in range(len(spool)):
        display_name = Path(f"patch {index}")
        with prefix_errors(display_name):
            raw = replace(load_patch(index), read_rows=partial(read_rows, index))
            recordings.append(validate_recording(display_name, raw, options))
    return recordings
