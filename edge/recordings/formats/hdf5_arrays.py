"""Read HDF5 datasets incrementally, and read their attributes, for all HDF5 layouts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge.recordings import raw_recording
from edge.recordings.formats.array_metadata import decode_text
from edge.recordings.formats.hdf5_missing import mask_missing_values
from edge.recordings.raw_recording import RawRecording

# Batches are large, because each read decompresses whole chunks, and must access every channel's
# row in a transposed dataset.
BATCH_SAMPLES = 1 << 26


def wrap_dataset(dataset: Any, is_transposed: bool = False) -> RawRecording:
    """Return a recording that reads an HDF5 dataset on demand, even after its file is closed.

    Args:
        dataset: An `h5py.Dataset` with shape (time,) or (time, channel).
        is_transposed: Whether the shape is (channel, time) instead.
    """
    raw_recording.validate_sample_array(dataset.dtype, dataset.shape)
    return mask_missing_values(_wrap_stored_values(dataset, is_transposed), dataset, is_transposed)


def _wrap_stored_values(dataset: Any, is_transposed: bool) -> RawRecording:
    path = Path(dataset.file.filename)
    dataset_name = dataset.name
    shape = dataset.shape[::-1] if is_transposed else dataset.shape
    row_count = shape[0]
    channel_count = shape[1] if len(shape) == 2 else 1

    # Only a dataset with contiguous storage has a file offset, and can be memory-mapped.
    offset_bytes = None if is_transposed else dataset.id.get_offset()
    if offset_bytes:
        raw = raw_recording.map_file_rows(
            path,
            offset_bytes=offset_bytes,
            dtype=dataset.dtype,
            row_count=row_count,
            channel_count=channel_count,
        )
        return replace(raw, dataset=dataset_name.lstrip("/"))

    def read_rows(start_row: int, stop_row: int) -> np.ndarray:
        if is_transposed:
            return read_dataset_slice(path, dataset_name, np.s_[:, start_row:stop_row]).T
        rows = read_dataset_slice(path, dataset_name, np.s_[start_row:stop_row])
        return rows.reshape(-1, channel_count)

    return RawRecording(
        row_count=row_count,
        channel_count=channel_count,
        read_rows=read_rows,
        batch_samples=BATCH_SAMPLES,
        dataset=dataset_name.lstrip("/"),
    )


def read_dataset_slice(path: Path, dataset_name: str, selection: Any) -> np.ndarray:
    """Open the file at `path`, and return `dataset_name` indexed by the slices in `selection`."""
    import h5py

    with h5py.File(path) as file:
        return file[dataset_name][selection]


def read_scalar(value: Any) -> float:
    """Return the number in an attribute or dataset `value`, which may be a one-element array."""
    return float(np.ravel(value)[0])


def read_text_attribute(node: Any, *names: str) -> str:
    """Return the text of the first attribute in `names` that `node` has, or an empty string."""
    for name in names:
        if name in node.attrs:
            return decode_text(node.attrs[name])
    return ""


def is_flag_set(node: Any, name: str) -> bool:
    """Return whether `node` has a nonzero attribute called `name`.

    PyTables stores a boolean as a bit field, which h5py can read only as raw bytes.
    """
    if name not in node.attrs:
        return False
    attribute = node.attrs.get_id(name)
    raw_value = np.zeros(attribute.shape, f"u{attribute.get_type().get_size()}")
    attribute.read(raw_value, attribute.get_type())
    return bool(raw_value.any())
