"""Define `RawRecording`, the unvalidated result of a format reader, and the readers' utilities.

A row is the set of samples that a file stores for one instant, with one value for each channel.
Row indices differ from the sample indices of a `Recording` if the file has gaps or repeated rows.
"""

import errno
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from edge.core.errors import DasedgeError, RecordingError
from edge.core.stream import DistanceMarks

# A file that cannot be read incrementally is loaded into memory, up to this size.
MAX_IN_MEMORY_BYTES = 2 << 30
# The number of names that a message lists before it gives only a count of the rest.
MAX_LISTED_NAMES = 12
# This constant is from Linux's mman.h. The advice reads all pages of a memory map immediately, so
# that a disk failure raises OSError instead of SIGBUS.
MADV_POPULATE_READ = 22

RowReader = Callable[[int, int], np.ndarray]
"""A function of `start_row` and `stop_row` that returns those rows, with shape (row, channel)."""
ChoiceT = TypeVar("ChoiceT")


class Timestamps(NamedTuple):
    """The time of each row, or of each block of `rows_per_timestamp` rows."""

    values: np.ndarray
    unit_s: float | None = None
    """The unit of `values` in seconds, or None if it is unknown, as for a counter."""
    epoch_ns: int | None = None
    """The Unix time that corresponds to a value of 0, if it is known."""
    rows_per_timestamp: int = 1


class Distances(NamedTuple):
    """The distance of each channel along the fibre, in the unit that the file states."""

    values: np.ndarray
    unit: str = "m"


@dataclass(frozen=True, kw_only=True)
class RawRecording:
    """A file's metadata and row reader, before `validate_recording` has checked them."""

    row_count: int
    channel_count: int
    read_rows: RowReader
    batch_samples: int = 0
    """The preferred size of a read, in rows times channels, if each read has a high fixed cost."""
    format: str = ""
    """The format name that `edge-daemon info` shows. If it is empty, the file's suffix is used."""
    dataset: str | None = None
    """The name of the array, group, record or columns from which the samples are read."""
    rate_hz: float | None = None
    """The sample rate in the file's header."""
    start_ns: int | None = None
    """The Unix start time in the file's header. Absolute `timestamps` take precedence."""
    timestamps: Timestamps | None = None
    spacing_m: float | None = None
    distances: Distances | None = None
    """Per-channel distances, which take precedence over `spacing_m` and `marks`."""
    description: str = ""
    """The file's name for the measured quantity."""
    unit: str = ""
    """The file's unit for the measured quantity."""
    is_fibre: bool = False
    """Whether the samples are from a fibre interrogator.

    Velocity from a fibre is cumulative along it, so it is differenced between channels. Velocity
    from geophones is not.
    """
    line_geometry: tuple[int, int, int | None] = (0, 1, None)
    """The `first_channel`, `channel_step` and `line_channel_count` of `RecordingInfo`."""
    marks: DistanceMarks = ()
    faults: tuple[tuple[str, str], ...] = ()
    """The kind and message of each fault that the reader found."""
    notes: tuple[str, ...] = ()
    """Messages for the user about content that the reader ignored, or assumptions that it made."""

    def with_notes(self, *notes: str) -> "RawRecording":
        """Return a copy with `notes` appended, omitting empty strings."""
        new_notes = tuple(note for note in notes if note)
        return replace(self, notes=self.notes + new_notes)


def validate_sample_array(dtype: np.dtype, shape: tuple[int, ...]) -> None:
    """Raise `RecordingError` unless `dtype` is a real type and `shape` has one or two axes."""
    if dtype.kind == "c":
        raise RecordingError(
            f"contains {dtype} values (a spectrum or raw I/Q data), not sound waveforms; expected "
            "a real-valued time series"
        )
    if len(shape) not in (1, 2) or dtype.kind not in "iuf":
        raise RecordingError(
            f"the samples have type {dtype} and shape {shape}; expected real numbers in one "
            "dimension, or in two (time by channel)"
        )


def wrap_array(array: np.ndarray) -> RawRecording:
    """Return a recording that reads from `array`, which has shape (time,) or (time, channel)."""
    validate_sample_array(array.dtype, array.shape)
    samples = array if array.ndim == 2 else array[:, None]
    return RawRecording(
        row_count=len(samples),
        channel_count=samples.shape[1],
        read_rows=lambda start_row, stop_row: samples[start_row:stop_row],
    )


def map_file_rows(
    path: Path, offset_bytes: int, dtype: np.dtype, row_count: int, channel_count: int
) -> RawRecording:
    """Return a recording that memory-maps a contiguous, row-major array in a file.

    Args:
        path: The file that contains the array.
        offset_bytes: The file offset of the first sample.
        dtype: The type of the stored samples.
        row_count: The number of rows in the array.
        channel_count: The number of samples in each row.
    """

    def read_rows(start_row: int, stop_row: int) -> np.ndarray:
        start_byte = offset_bytes + start_row * channel_count * dtype.itemsize
        value_count = (stop_row - start_row) * channel_count
        alignment_bytes = start_byte % mmap.ALLOCATIONGRANULARITY

        # Each read creates a new map, because pages stay resident while their map is open.
        with path.open("rb") as file:
            memory_map = mmap.mmap(
                file.fileno(),
                length=alignment_bytes + value_count * dtype.itemsize,
                access=mmap.ACCESS_READ,
                offset=start_byte - alignment_bytes,
            )
        try:
            memory_map.madvise(MADV_POPULATE_READ)
        except OSError as error:
            # EINVAL means that the system does not support `MADV_POPULATE_READ`.
            if error.errno != errno.EINVAL:
                raise RecordingError("part of the file cannot be read from disk") from error

        values = np.frombuffer(memory_map, dtype, count=value_count, offset=alignment_bytes)
        return values.reshape(-1, channel_count)

    return RawRecording(row_count=row_count, channel_count=channel_count, read_rows=read_rows)


def assemble_fragments(
    fragments: list[tuple[int, int, np.ndarray]], rate_hz: float
) -> RawRecording:
    """Assemble packets or traces, in any order, into one in-memory recording.

    Args:
        fragments: For each fragment, its first sample index, its first channel, and its samples
            with shape (time, channel).
        rate_hz: The sample rate.

    Returns:
        A recording with one row for each sample index that any fragment covers. Values that no
        fragment provides are NaN.

    Raises:
        RecordingError: Overlapping fragments have different values, or the result is too large.
    """
    sample_indices = np.unique(
        np.concatenate([start_index + np.arange(len(block)) for start_index, _, block in fragments])
    )
    row_count = len(sample_indices)
    channel_count = max(first_channel + block.shape[1] for _, first_channel, block in fragments)
    dtype = np.result_type(*{block.dtype for _, _, block in fragments})
    validate_in_memory_size(row_count * channel_count * dtype.itemsize)

    samples = np.zeros((row_count, channel_count), dtype)
    is_filled = np.zeros((row_count, channel_count), bool)
    for start_index, first_channel, block in fragments:
        row = int(np.searchsorted(sample_indices, start_index))
        selection = np.s_[row : row + len(block), first_channel : first_channel + block.shape[1]]
        if (is_filled[selection] & (samples[selection] != block)).any():
            time_s = (start_index - sample_indices[0]) / rate_hz
            raise RecordingError(
                f"contains different samples for the same time, {time_s:.3f} s from its start; "
                "split the file where its clock or counter jumps backward"
            )
        samples[selection] = block
        is_filled[selection] = True

    if not is_filled.all():
        samples = np.where(is_filled, samples, np.float32("nan"))
    timestamps = Timestamps(sample_indices, unit_s=1 / rate_hz)
    return replace(wrap_array(samples), rate_hz=rate_hz, timestamps=timestamps)


def validate_in_memory_size(size_bytes: int) -> None:
    """Raise `RecordingError` if `size_bytes` exceeds `MAX_IN_MEMORY_BYTES`."""
    if size_bytes > MAX_IN_MEMORY_BYTES:
        raise RecordingError(
            f"needs {size_bytes:,} bytes of memory, but the limit for this format is "
            f"{MAX_IN_MEMORY_BYTES >> 30} GB; split the file and use --continuous, or save it as "
            ".npy"
        )


def select_dataset(
    choices: Mapping[str, ChoiceT], dataset: str | None, default_names: Iterable[str] = ()
) -> tuple[str, ChoiceT, str]:
    """Select one of the datasets in a file.

    A name matches a dataset's full path or, failing that, one component of it, in either case
    ignoring letter case.

    Args:
        choices: The datasets, by path.
        dataset: The name given as `--dataset`, if any.
        default_names: The names to match if `dataset` is None and there are several choices.

    Returns:
        The selected path, its value in `choices`, and a note that lists the ignored datasets. The
        note is empty if there are none, or if `dataset` was given.

    Raises:
        RecordingError: `choices` is empty, or the number of matches is not one.
    """
    if not choices:
        raise RecordingError("contains no array of samples")

    if dataset:
        matches = _match_dataset_paths(choices, [dataset])
    elif len(choices) == 1:
        matches = list(choices)
    else:
        matches = _match_dataset_paths(choices, default_names)

    if len(matches) != 1:
        if dataset:
            reason = f"contains {len(matches)} datasets named {dataset!r}"
        else:
            reason = "contains several recordings"
        raise RecordingError(f"{reason}; give --dataset with one of {format_names(choices)}")

    selected_path = matches[0]
    ignored_paths = [path for path in choices if path != selected_path]
    note = ""
    if ignored_paths and not dataset:
        note = f"read {selected_path} and ignored {format_names(ignored_paths)}"
    return selected_path, choices[selected_path], note


def _match_dataset_paths(choices: Mapping[str, object], names: Iterable[str]) -> list[str]:
    """Return the paths in `choices` that equal one of `names`, or else have one as a component."""
    normalised_names = {name.strip("/").casefold() for name in names}
    exact_matches = [path for path in choices if path.casefold() in normalised_names]
    if exact_matches:
        return exact_matches
    return [path for path in choices if normalised_names & set(path.casefold().split("/"))]


def format_names(names: Iterable[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` of `names` with commas, and count any others."""
    names = list(names)
    text = ", ".join(names[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES:,} more"
    return text


@contextmanager
def translate_library_errors() -> Iterator[None]:
    """Convert a library's exceptions to `ValueError`, which `prefix_errors` reports as damage.

    Some libraries raise many exception types for a damaged file, including plain `Exception`.
    `DasedgeError` and `MemoryError` propagate unchanged.
    """
    try:
        yield
    except (DasedgeError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
