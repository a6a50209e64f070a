"""Replace the values that an HDF5 dataset does not really contain with NaN.

HDF5 returns a fill value for them without any error. Read as samples, the step to that value
resembles an impact, and the interval itself resembles a quiet fibre.
"""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge.recordings.raw_recording import RawRecording, format_names

FILL_ATTRIBUTES = ("_FillValue", "missing_value")

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""The start index and the exclusive stop index of a region, on each axis of a dataset."""


def mask_missing_values(raw: RawRecording, dataset: Any, is_transposed: bool) -> RawRecording:
    """Return `raw`, which reads `dataset`, with NaN for fill values and for unstored regions."""
    fill_values = _list_fill_values(dataset)
    if dataset.is_virtual:
        stored_boxes, missing_sources = _check_virtual_sources(dataset)
        if missing_sources:
            message = f"cannot read the virtual dataset's source {format_names(missing_sources)}"
            raw = replace(raw, faults=(*raw.faults, ("gap", message)))
    else:
        stored_boxes = _list_stored_chunks(dataset)
    if stored_boxes is None and not fill_values:
        return raw

    bounds = None if stored_boxes is None else _build_bounds(stored_boxes, is_transposed)

    def read_rows(start_row: int, stop_row: int) -> np.ndarray:
        rows = raw.read_rows(start_row, stop_row)
        is_missing = np.isin(rows, fill_values)
        if bounds is not None:
            is_missing |= _mask_unstored_values(bounds, start_row, rows.shape)
        return np.where(is_missing, np.float32("nan"), rows) if is_missing.any() else rows

    return replace(raw, read_rows=read_rows)


def _list_fill_values(dataset: Any) -> list[np.generic]:
    """Return the values that mark a missing sample, other than NaN."""
    declared_values = [dataset.attrs[name] for name in FILL_ATTRIBUTES if name in dataset.attrs]
    # Zero is HDF5's default fill value, and is also a valid sample.
    if dataset.fillvalue:
        declared_values.append(dataset.fillvalue)

    fill_values: set[np.generic] = set()
    for value in declared_values:
        with suppress(ValueError):
            numbers = np.ravel(value).astype(float)
            numbers = numbers[~np.isnan(numbers)]
            # A float64 attribute must be rounded as the float32 samples were.
            is_float = dataset.dtype.kind == "f"
            fill_values.update(numbers.astype(dataset.dtype) if is_float else numbers)
    return list(fill_values)


def _list_stored_chunks(dataset: Any) -> list[Box] | None:
    """Return the region of each chunk that was written, or None if the dataset is complete."""
    if not dataset.chunks:
        return None
    axis_counts = np.ceil(np.divide(dataset.shape, dataset.chunks))
    if dataset.id.get_num_chunks() >= math.prod(axis_counts):
        return None
    offsets: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: offsets.append(chunk.chunk_offset))
    return [(offset, tuple(np.add(offset, dataset.chunks))) for offset in offsets]


def _check_virtual_sources(dataset: Any) -> tuple[list[Box] | None, list[str]]:
    """Return the region of each readable source, and the names of the other sources' files.

    The regions are None if a mapping is unlimited, because HDF5 then derives the dataset's extent
    from the sources that exist.
    """
    stored_boxes = []
    missing_sources = []
    for source in dataset.virtual_sources():
        try:
            start_indices, last_indices = source.vspace.get_select_bounds()
        except (RuntimeError, ValueError):
            return None, []
        if _is_source_readable(Path(dataset.file.filename), source.file_name, source.dset_name):
            stored_boxes.append((start_indices, tuple(np.add(last_indices, 1))))
        else:
            missing_sources.append(source.file_name)
    return stored_boxes, list(dict.fromkeys(missing_sources))


def _is_source_readable(virtual_path: Path, file_name: str, dataset_name: str) -> bool:
    """Return whether a source exists in one of the locations that HDF5 searches by default."""
    import h5py

    source_path = virtual_path if file_name == "." else Path(file_name)
    relative_path = Path(source_path.name) if source_path.is_absolute() else source_path
    for path in (source_path, virtual_path.parent / relative_path, relative_path):
        with suppress(OSError), h5py.File(path) as file:
            return dataset_name in file
    return False


def _build_bounds(boxes: list[Box], is_transposed: bool) -> np.ndarray:
    """Return the start row, start channel, stop row and stop channel of each of `boxes`."""
    bounds = np.tile([0, 0, 0, 1], (len(boxes), 1))
    for box_bounds, (start_indices, stop_indices) in zip(bounds, boxes, strict=True):
        box_bounds[: len(start_indices)] = start_indices
        box_bounds[2:][: len(stop_indices)] = stop_indices
    return bounds[:, [1, 0, 3, 2]] if is_transposed else bounds


def _mask_unstored_values(bounds: np.ndarray, start_row: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return whether each value of the rows from `start_row` is outside all `bounds`."""
    is_missing = np.ones(shape, bool)
    relative_bounds = np.maximum(bounds - (start_row, 0, start_row, 0), 0)
    is_intersecting = (relative_bounds[:, 0] < shape[0]) & (relative_bounds[:, 2] > 0)
    for first_row, first_channel, stop_row, stop_channel in relative_bounds[is_intersecting]:
        is_missing[first_row:stop_row, first_channel:stop_channel] = False
    return is_missing
