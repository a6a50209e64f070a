"""Locate the samples, timestamps and distances in each interrogator's HDF5 layout.

Each `find_*_datasets` function takes an open `h5py.File`, and returns a reader for every recording
in it. The result is empty if the file has a different layout.

DASCore reads the layouts that are not here. It is not used for these, for the following reasons:

- For PRODML, Terra15 and Febus, it keeps only the first and last timestamps, which hides gaps.
- It rejects OptoDAS version 7, Uptech files with a gap, and AP Sensing files whose time zone is not
  UTC.
- It adds the measured length to the first position of a Silixa file.
- It unpickles the attributes of a DASDAE file.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from edge.core.errors import RecordingError
from edge.recordings.formats import silixa
from edge.recordings.formats.array_metadata import decode_text
from edge.recordings.formats.axes import is_channel_major
from edge.recordings.formats.hdf5_arrays import (
    is_flag_set,
    read_scalar,
    read_text_attribute,
    wrap_dataset,
)
from edge.recordings.formats.unpickling import load_restricted_pickle
from edge.recordings.raw_recording import Distances, RawRecording, Timestamps
from edge.recordings.timestamps import parse_iso_time_ns, parse_timestamps

DatasetReaders = dict[str, Callable[[], RawRecording]]
"""A reader for each name that `--dataset` accepts. It must be called while the file is open."""

# A larger difference between PRODML's `PartStartTime` and the first timestamp produces a note.
MAX_START_ERROR_NS = 10**9


def find_prodml_datasets(file: Any) -> DatasetReaders:
    """Return a reader for each `Acquisition/Raw*` group of a PRODML file.

    Raises:
        RecordingError: The file contains only processed data.
    """
    acquisition = file.get("Acquisition")
    if acquisition is None or "SpatialSamplingInterval" not in acquisition.attrs:
        return {}

    readers: DatasetReaders = {
        name: partial(_read_prodml_group, acquisition, group)
        for name, group in acquisition.items()
        if name.lower().startswith("raw") and "RawData" in group
    }
    if not readers and "Processed" in acquisition:
        raise RecordingError(
            "contains only band energies or spectra, not sound waveforms; expected a Raw group"
        )
    return readers


def _read_prodml_group(acquisition: Any, group: Any) -> RawRecording:
    dataset = group["RawData"]
    time_dataset = group["RawDataTime"]
    is_transposed = is_channel_major(
        dataset.shape,
        timestamp_count=len(time_dataset),
        dimension_text=read_text_attribute(dataset, "Dimensions"),
    )
    raw = wrap_dataset(dataset, is_transposed)

    default_first_locus = acquisition.attrs.get("StartLocusIndex", 0)
    first_locus = read_scalar(group.attrs.get("StartLocusIndex", default_first_locus))
    spacing = read_scalar(acquisition.attrs["SpatialSamplingInterval"])
    distance_unit = read_text_attribute(
        acquisition, "SpatialSamplingInterval.uom", "SpatialSamplingIntervalUnit"
    )
    distances = Distances((first_locus + np.arange(raw.channel_count)) * spacing, distance_unit)

    # The standard's unit is the microsecond. The magnitude of a Unix time reveals any other unit.
    timestamps = parse_timestamps(time_dataset[:])
    if timestamps.epoch_ns is None:
        timestamps = parse_timestamps(
            timestamps.values, read_text_attribute(time_dataset, "Uom") or "us"
        )
    start_ns = parse_iso_time_ns(read_text_attribute(time_dataset, "PartStartTime"))
    if start_ns and timestamps.epoch_ns is not None:
        first_timestamp_ns = int(timestamps.values[0]) * round(1e9 * (timestamps.unit_s or 0))
        if first_timestamp_ns and abs(start_ns - first_timestamp_ns) > MAX_START_ERROR_NS:
            raw = raw.with_notes("its PartStartTime contradicts its timestamps, and is ignored")

    return replace(
        raw,
        format=f"PRODML {read_text_attribute(acquisition, 'schemaVersion')}".strip(),
        timestamps=timestamps,
        rate_hz=read_scalar(group.attrs.get("OutputDataRate", 0)) or None,
        start_ns=start_ns,
        distances=distances,
        description=read_text_attribute(group, "RawDescription"),
        unit=read_text_attribute(group, "RawDataUnit"),
        is_fibre=True,
    )


def find_terra15_datasets(file: Any) -> DatasetReaders:
    """Return a reader for the data product of a Terra15 file."""
    if not {"file_version", "file_start_computer_time", "dx"} <= set(file.attrs):
        return {}
    product = read_text_attribute(file, "data_product")
    group = file["data_product" if "data_product" in file else product]

    def read_dataset() -> RawRecording:
        raw = wrap_dataset(group["data"])
        times_s = _read_terra15_times_s(group)
        if len(times_s) < raw.row_count:
            raw = raw.with_notes("the file is incomplete, and is read up to its last timestamp")

        interval_s = read_scalar(group["data"].attrs.get("dT", 0))
        first_position_m = read_scalar(file.attrs["sensing_range_start"])
        spacing_m = read_scalar(file.attrs["dx"])
        return replace(
            raw,
            format=f"TERRA15 {file.attrs['file_version']}",
            row_count=len(times_s),
            timestamps=Timestamps(times_s, unit_s=1.0, epoch_ns=0),
            rate_hz=1 / interval_s if interval_s else None,
            distances=Distances(first_position_m + spacing_m * np.arange(raw.channel_count)),
            description=product,
            unit=read_text_attribute(file, "data_product_units"),
            is_fibre=True,
        )

    return {product: read_dataset}


def _read_terra15_times_s(group: Any) -> np.ndarray:
    """Return the Unix times of the written rows, from the first clock that is not all zeros."""
    for name in ("gps_time", "posix_time"):
        if name in group:
            times_s = group[name][:]
            if times_s.any():
                # The whole file is allocated in advance, so an incomplete file ends in zeros.
                return np.trim_zeros(times_s, "b")
    return np.empty(0)


def find_optodas_datasets(file: Any) -> DatasetReaders:
    """Return a reader for the `data` dataset of an OptoDAS file."""
    if not all(name in file for name in ("header/time", "data", "fileVersion")):
        return {}
    header = file["header"]

    def read_dataset() -> RawRecording:
        has_dimensions = "dimensionRanges" in header
        raw = _read_optodas_dimensions(file) if has_dimensions else _read_optodas_version_7(file)
        return replace(
            raw,
            format=f"OptoDAS {read_scalar(file['fileVersion']):g}",
            description=decode_text(header.get("name", "")),
            unit=decode_text(header.get("unit", "")),
        )

    return {"data": read_dataset}


def _read_optodas_dimensions(file: Any) -> RawRecording:
    """Read a file of version 8 or later, whose header describes each dimension."""
    header = file["header"]
    dimension_names = decode_text(header["dimensionNames"]).split(",")
    if sorted(dimension_names) != ["distance", "time"]:
        raise RecordingError(
            f"contains data with dimensions {dimension_names}, not sound waveforms; expected time "
            "and distance"
        )

    time_axis = dimension_names.index("time")
    distance_axis = dimension_names.index("distance")
    time_range = header[f"dimensionRanges/dimension{time_axis}"]
    distance_range = header[f"dimensionRanges/dimension{distance_axis}"]
    interval_s = read_scalar(time_range["unitScale"])
    start_s = read_scalar(header["time"]) + read_scalar(time_range["min"]) * interval_s
    distance_unit = decode_text(header["dimensionUnits"]).split(",")[distance_axis]
    positions = header["channels"][:] * read_scalar(distance_range["unitScale"])
    return replace(
        wrap_dataset(file["data"], is_transposed=time_axis == 1),
        rate_hz=float(f"{1 / interval_s:.9g}"),
        start_ns=1000 * round(start_s * 1e6),
        distances=Distances(positions, distance_unit),
    )


def _read_optodas_version_7(file: Any) -> RawRecording:
    """Read an earlier file, whose `dx` and channel numbers are those before decimation."""
    header = file["header"]
    if "channels" in header:
        positions_m = header["channels"][:] * read_scalar(header["dx"])
    else:
        positions_m = file["cableSpec/sensorDistances"][:]
    return replace(
        wrap_dataset(file["data"]),
        rate_hz=float(f"{1 / read_scalar(header['dt']):.9g}"),
        start_ns=1000 * round(read_scalar(header["time"]) * 1e6),
        distances=Distances(positions_m),
    )


def find_ap_sensing_datasets(file: Any) -> DatasetReaders:
    """Return a reader for the `DAS` dataset of an AP Sensing file."""
    if not {"DAS", "DAQ", "Metadata", "ProcessingServer"} <= set(file):
        return {}

    def read_dataset() -> RawRecording:
        raw = wrap_dataset(file["DAS"])
        start_position = file["DAQ/PositionStart"]
        stop_position = file["DAQ/PositionEnd"]
        positions = np.linspace(
            read_scalar(start_position),
            read_scalar(stop_position),
            raw.channel_count,
            endpoint=False,
        )

        start_time = decode_text(file["Metadata"]["Timestamp"])
        time_zone = decode_text(file["Metadata"]["Timezone"])
        # The first 10 characters are the date, whose hyphens are not a UTC offset.
        has_utc_offset = any(character in start_time[10:] for character in "Z+-")
        if not has_utc_offset:
            start_time += time_zone

        return replace(
            raw,
            format=f"AP Sensing {read_scalar(file.attrs['FileVersion']):g}",
            rate_hz=read_scalar(file["ProcessingServer/DataRate"]),
            start_ns=parse_iso_time_ns(start_time),
            distances=Distances(positions, read_text_attribute(start_position, "Unit") or "m"),
            unit=read_text_attribute(file["DAS"], "Unit"),
        )

    return {"DAS": read_dataset}


def find_silixa_datasets(file: Any) -> DatasetReaders:
    """Return a reader for the `Acoustic` dataset of a file in Silixa's native HDF5 layout."""
    dataset = file.get("Acoustic")
    if dataset is None or silixa.RATE_PROPERTY not in dataset.attrs:
        return {}
    raw = replace(wrap_dataset(dataset), format="Silixa HDF5")
    return {"Acoustic": lambda: silixa.apply_properties(raw, dataset.attrs)}


def find_uptech_datasets(file: Any) -> DatasetReaders:
    """Return a reader for the `StrainRate` dataset of an Uptech file."""
    dataset = file.get("Acquisition/StrainRate")
    if dataset is None or not {"acquisition_frequency", "sampling_interval"} <= set(dataset.attrs):
        return {}
    raw = replace(
        wrap_dataset(dataset),
        format="Uptech",
        timestamps=parse_timestamps(file["Acquisition/Time"][:], "s"),
        rate_hz=read_scalar(dataset.attrs["acquisition_frequency"]),
        spacing_m=read_scalar(dataset.attrs["sampling_interval"]),
        is_fibre=True,
    )
    return {"StrainRate": lambda: raw}


def find_dasdae_datasets(file: Any) -> DatasetReaders:
    """Return a reader for each patch in a DASDAE file, which is DASCore's native format."""
    if read_text_attribute(file, "__format__") != "DASDAE":
        return {}
    version = read_text_attribute(file, "__DASDAE_version__")
    patch_groups = file.get("waveforms", {})
    return {
        name: partial(_read_dasdae_patch, group, version) for name, group in patch_groups.items()
    }


def _read_dasdae_patch(group: Any, version: str) -> RawRecording:
    dimension_names = read_text_attribute(group, "_dims").split(",")
    channel_dimension = find_channel_dimension(dimension_names)
    time_dataset = group["_coord_time"]
    channel_dataset = group[f"_coord_{channel_dimension}"]

    coordinate_summaries = {}
    pickled_summaries = group.attrs.get("_attrs_coords")
    if isinstance(pickled_summaries, bytes):
        coordinate_summaries = load_restricted_pickle(bytes(pickled_summaries))

    def read_unit(dimension_name: str) -> str:
        unit = read_text_attribute(group[f"_coord_{dimension_name}"], "units")
        return unit or str(coordinate_summaries.get(dimension_name, {}).get("units") or "")

    time_dtype = time_dataset.dtype
    if is_flag_set(time_dataset, "is_datetime64"):
        time_dtype = "M8[ns]"
    elif is_flag_set(time_dataset, "is_timedelta64"):
        time_dtype = "m8[ns]"

    raw = wrap_dataset(group["data"], is_transposed=dimension_names[0] != "time")
    timestamps = parse_timestamps(time_dataset[:].view(time_dtype), read_unit("time") or "s")
    distances = None
    if channel_dimension == "distance":
        distances = Distances(channel_dataset[:], read_unit(channel_dimension))
    return replace(
        raw,
        format=f"DASDAE {version}",
        is_fibre=True,
        timestamps=timestamps,
        distances=distances,
        description=read_text_attribute(group, "_attrs_data_type"),
        unit=read_text_attribute(group, "_attrs_data_units"),
    )


def find_channel_dimension(dimension_names: list[str]) -> str:
    """Return "distance" or "channel", whichever is among a DASCore patch's `dimension_names`.

    Raises:
        RecordingError: The dimensions are not exactly "time" and one of those two.
    """
    sorted_names = sorted(dimension_names)
    if sorted_names not in (["distance", "time"], ["channel", "time"]):
        raise RecordingError(
            f"contains data with dimensions {dimension_names}, not sound waveforms; expected time "
            "and either distance or channel"
        )
    return sorted_names[0]


DATASET_FINDERS = (
    find_prodml_datasets,
    find_terra15_datasets,
    find_optodas_datasets,
    find_ap_sensing_datasets,
    find_silixa_datasets,
    find_uptech_datasets,
    find_dasdae_datasets,
)
