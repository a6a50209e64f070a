"""Read an HDF5 file as a known interrogator layout, as plain named arrays, or with DASCore.

A layout is read directly with h5py only if DASCore would hide its gaps, misplace its channels or
reject some of its files. `hdf5_layouts` gives the reason for each.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge.core.errors import RecordingError, require_extra
from edge.recordings.formats import febus, hdf5_layouts
from edge.recordings.formats.array_metadata import decode_text
from edge.recordings.formats.dascore_files import read_with_dascore
from edge.recordings.formats.hdf5_arrays import wrap_dataset
from edge.recordings.formats.named_arrays import read_named_arrays
from edge.recordings.formats.tie_points import expand_tie_points
from edge.recordings.raw_recording import RawRecording, select_dataset
from edge.recordings.recording import FileOptions

# The signature may follow a user block.
SIGNATURE = rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n"
DATASET_FINDERS = (*hdf5_layouts.DATASET_FINDERS, febus.find_febus_datasets)
# The traversal of a file stops after this many datasets and attributes.
MAX_ENTRIES = 100_000
# netCDF stores a dimension that has no coordinates as a dataset of zeros with this NAME.
EMPTY_DIMENSION_NAME = "This is a netCDF dimension but not a netCDF variable"


def read_hdf5(path: Path, options: FileOptions) -> RawRecording:
    """Open an HDF5 file. `options.dataset` selects one recording if the file has several."""
    with require_extra("files", f"{path}: reading HDF5"):
        import h5py

        # Importing hdf5plugin registers its compression filters with h5py.
        import hdf5plugin  # noqa: F401

    with h5py.File(path) as file:
        for find_datasets in DATASET_FINDERS:
            if readers := find_datasets(file):
                _, read_dataset, _ = select_dataset(readers, options.dataset)
                return read_dataset()

        entries = _collect_entries(file)
        expand_tie_points(entries)
        try:
            raw = read_named_arrays(entries, options, wrap_dataset)
        except RecordingError:
            if dascore_raw := read_with_dascore(path):
                return dascore_raw
            raise

    # DASCore takes seconds to import, so it is tried only if metadata is still missing.
    if options.dataset or _has_rate_and_spacing(raw, options):
        return raw
    dascore_raw = read_with_dascore(path)
    return _combine_readers(raw, dascore_raw) if dascore_raw else raw


def _combine_readers(raw: RawRecording, dascore_raw: RawRecording) -> RawRecording:
    """Return DASCore's metadata with the samples of `raw`, if both describe the same array.

    The file's own timestamps take precedence. DASCore replaces them with an even sequence, which
    hides gaps, and whose rate can be inexact.
    """
    shapes = {(reader.row_count, reader.channel_count) for reader in (raw, dascore_raw)}
    if len(shapes) > 1 or not raw.timestamps:
        return dascore_raw
    return replace(
        dascore_raw,
        read_rows=raw.read_rows,
        batch_samples=raw.batch_samples,
        dataset=raw.dataset,
        timestamps=raw.timestamps,
        faults=raw.faults,
    )


def _has_rate_and_spacing(raw: RawRecording, options: FileOptions) -> bool:
    has_spacing = raw.spacing_m or raw.distances or options.spacing_m or raw.channel_count == 1
    return bool((raw.rate_hz or raw.timestamps) and has_spacing)


def _collect_entries(file: Any) -> dict[str, Any]:
    """Return the datasets and attributes by path. An attribute's path is `NODE/ATTRIBUTE`."""
    entries = {}

    def add_node(node_path: str, node: Any) -> bool | None:
        if getattr(node, "shape", None) is not None:
            if decode_text(node.attrs.get("NAME", "")).startswith(EMPTY_DIMENSION_NAME):
                return None
            entries[node_path] = node
            if "DIMENSION_LIST" in node.attrs:
                entries[f"{node_path}/dims"] = _read_dimension_names(node)
        for attribute_name in node.attrs:
            attribute_path = f"{node_path}/{attribute_name}".lstrip("/")
            # An attribute is skipped if h5py cannot read its type.
            with suppress(OSError, TypeError):
                entries[attribute_path] = np.asarray(node.attrs[attribute_name])
        # `visititems` stops at the first result that is not None.
        return True if len(entries) > MAX_ENTRIES else None

    add_node("", file)
    file.visititems(add_node)
    return entries


def _read_dimension_names(dataset: Any) -> np.ndarray:
    """Return the name of the dimension scale of each axis, which is how netCDF names its axes."""
    scale_paths = [axis[0].name if len(axis) else "" for axis in dataset.dims]
    return np.array([scale_path.rpartition("/")[2] for scale_path in scale_paths])
