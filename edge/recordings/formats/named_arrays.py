"""Read files of named arrays that have no fixed layout: `.mat`, `.npz` and plain HDF5.

The samples are in the only large array. The sample rate, timestamps, distances and other metadata
are in the accompanying arrays and attributes, which are recognised by name.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edge.core.errors import RecordingError
from edge.core.limits import RATE_TOLERANCE, is_mismatch
from edge.recordings.formats.array_metadata import (
    ArrayMetadata,
    decode_text,
    is_vector,
    normalise_name,
)
from edge.recordings.formats.axes import is_channel_major
from edge.recordings.raw_recording import Distances, RawRecording, select_dataset, wrap_array
from edge.recordings.recording import FileOptions
from edge.recordings.timestamps import parse_time_unit_s, parse_timestamps, split_words

DEFAULT_DATASET_NAMES = ("data", "raw", "samples")
# These names are in the form that `normalise_name` returns.
TIME_NAMES = {"t", "time", "times", "timestamp", "timestamps", "tvec", "timevector", "dastimearray"}
DISTANCE_NAMES = {"distance", "distances", "dist", "position", "positions"}
CHANNEL_NAMES = {"channel", "channels"}
FREQUENCY_NAMES = {"f", "freq", "freqs", "frequency", "frequencies"}
RATE_NAMES = {"fs", "sr", "rate", "samplerate", "samplingrate", "samplingfrequency", "samplingfreq"}
SAMPLE_INTERVAL_NAMES = {"dt", "sampleinterval", "samplinginterval"}
SPACING_NAMES = {"dx", "spacing", "channelspacing"}
START_NAMES = {"starttime", "begintime", "start", "t0"}
END_NAMES = {"endtime", "stoptime"}
ROW_COUNT_NAMES = {"nt", "nsamples", "numsamples"}
CHANNEL_COUNT_NAMES = {"nx", "nch", "nchannels", "numchannels"}
FIRST_CHANNEL_NAMES = {"channelstart"}
MAP_COORDINATE_WORDS = {"easting", "projection", "longitude", "utm"}
UNIT_NAMES = {"unit", "units", "dataunits"}
QUANTITY_NAMES = {"datatype", "quantity", "longname"}
# The name "f" is excluded, because it is also a common name for the samples.
_AXIS_NAMES = (TIME_NAMES | CHANNEL_NAMES | FREQUENCY_NAMES | DISTANCE_NAMES) - {"f"}
# An array that is smaller than this fraction of the largest is a setting or a table, not samples.
MIN_SIZE_FRACTION = 0.01


def read_named_arrays(
    arrays: Mapping[str, Any],
    options: FileOptions,
    reader: Callable[[Any, bool], RawRecording] | None = None,
) -> RawRecording:
    """Select the sample array in a file, and attach the metadata that accompanies it.

    Args:
        arrays: The arrays by slash-separated path, where an attribute is a child of the array or
            group that it describes. They may be lazy, as HDF5 datasets are.
        options: The options whose `dataset` field selects the sample array.
        reader: A function that wraps the sample array, given the array and whether its shape is
            (channel, time). The default is for in-memory arrays.

    Raises:
        RecordingError: The sample array is absent, ambiguous or a spectrum, or the file states two
            different sample rates.
    """
    candidates = _find_candidate_arrays(arrays, options.dataset)
    array_path, array, note = select_dataset(candidates, options.dataset, DEFAULT_DATASET_NAMES)
    metadata = ArrayMetadata(arrays, array_path)
    time_path = metadata.find_vector_path(TIME_NAMES, array.shape)
    distance_path = _find_distance_path(arrays, metadata, array.shape)
    if not time_path and metadata.find_vector_path(FREQUENCY_NAMES, array.shape):
        raise RecordingError(
            f"{array_path} contains a spectrum, not sound waveforms; expected a time series"
        )

    rate_hz = _read_rate_hz(metadata)
    is_transposed = is_channel_major(
        array.shape,
        timestamp_count=arrays[time_path].size if time_path else None,
        dimension_text=metadata.read_text({"dims", "dimensions"}),
        row_count=_count_stated_rows(metadata, rate_hz or options.rate_hz),
        channel_count=arrays[distance_path].size
        if distance_path
        else _count_stated_channels(metadata),
    )
    if reader:
        raw = reader(array, is_transposed)
    else:
        raw = wrap_array(array.T if is_transposed else array)
    raw = replace(
        raw,
        dataset=array_path,
        rate_hz=rate_hz,
        spacing_m=_read_spacing_m(metadata),
        start_ns=metadata.read_time_ns(START_NAMES),
        unit=metadata.read_text(UNIT_NAMES),
        description=metadata.read_text(QUANTITY_NAMES) or array_path.rpartition("/")[2],
    )
    raw = _apply_origin(raw, metadata)

    if time_path:
        label = f"{time_path.rpartition('/')[2]} {metadata.read_unit(time_path)}"
        raw = replace(raw, timestamps=parse_timestamps(np.ravel(arrays[time_path]), label))

    if distance_path and arrays[distance_path].size == raw.channel_count:
        unit = metadata.read_unit(distance_path)
        if not unit and split_words(distance_path)[-1] == "m":
            unit = "m"
        if unit or not raw.spacing_m:
            raw = replace(raw, distances=Distances(np.ravel(arrays[distance_path]), unit))
    return raw.with_notes(note)


def _find_distance_path(
    arrays: Mapping[str, Any], metadata: ArrayMetadata, shape: tuple[int, ...]
) -> str | None:
    """Return the path of the distances along the fibre, which a map coordinate is not."""
    if path := metadata.find_vector_path(DISTANCE_NAMES, shape):
        return path
    path = metadata.find_vector_path({"x"}, shape)
    if not path or metadata.find_vector_path({"y"}, shape):
        return None
    descriptions = (arrays.get(f"{path}/{name}", "") for name in ("standard_name", "long_name"))
    words = split_words(" ".join(map(decode_text, descriptions)))
    return path if MAP_COORDINATE_WORDS.isdisjoint(words) else None


def _count_stated_rows(metadata: ArrayMetadata, rate_hz: float | None) -> float | None:
    """Return the number of time steps that the start, the end and `rate_hz` imply, or is stated."""
    start_ns = metadata.read_time_ns(START_NAMES)
    end_ns = metadata.read_time_ns(END_NAMES)
    if rate_hz and start_ns and end_ns:
        return (end_ns - start_ns) / 1e9 * rate_hz
    return metadata.read_positive_number(ROW_COUNT_NAMES)


def _count_stated_channels(metadata: ArrayMetadata) -> float | None:
    if stop_channel := metadata.read_positive_number({"channelend"}):
        return stop_channel - (metadata.read_number(FIRST_CHANNEL_NAMES) or 0)
    return metadata.read_positive_number(CHANNEL_COUNT_NAMES)


def _read_spacing_m(metadata: ArrayMetadata) -> float | None:
    # Only Silixa's "spatial resolution" is a channel spacing, and it comes with this multiplier.
    resolution_m = metadata.read_positive_number({"spatialresolution"})
    multiplier = metadata.read_positive_number({"fibrelengthmultiplier"})
    silixa_spacing_m = resolution_m * multiplier if resolution_m and multiplier else None
    return metadata.read_positive_number(SPACING_NAMES) or silixa_spacing_m


def _apply_origin(raw: RawRecording, metadata: ArrayMetadata) -> RawRecording:
    """Give `raw` distances, if it has a spacing and the file states where its channels start."""
    if not raw.spacing_m:
        return raw
    origin_m = metadata.read_number({"startdistance"})
    if origin_m is None:
        origin_m = (metadata.read_number(FIRST_CHANNEL_NAMES) or 0) * raw.spacing_m
    if not origin_m or raw.channel_count == 1:
        return raw
    positions_m = origin_m + raw.spacing_m * np.arange(raw.channel_count)
    return replace(raw, distances=Distances(positions_m))


def _is_axis(path: str, array: Any) -> bool:
    """Return whether `array` is a coordinate vector: nearly monotonic, or named like an axis."""
    if not is_vector(array):
        return False
    differences = np.diff(np.ravel(array).real.astype(float))
    monotonic_fraction = max((differences >= 0).mean(), (differences <= 0).mean())
    is_monotonic = monotonic_fraction > 0.99 and differences.any()
    return bool(is_monotonic) or normalise_name(path) in _AXIS_NAMES


def _find_candidate_arrays(arrays: Mapping[str, Any], dataset: str | None) -> dict[str, Any]:
    """Return the arrays that may be the samples. `dataset` may select any numeric array."""
    candidates = {
        path: array
        for path, array in arrays.items()
        if array.dtype.kind in "iufc" and array.size > 1
    }
    if dataset:
        return candidates

    candidates = {path: array for path, array in candidates.items() if not _is_axis(path, array)}
    min_size = MIN_SIZE_FRACTION * max((array.size for array in candidates.values()), default=0)
    return {path: array for path, array in candidates.items() if array.size >= min_size}


def _read_rate_hz(metadata: ArrayMetadata) -> float | None:
    """Return the sample rate that the file states as a rate or as a sample interval, or None."""
    rate_hz = metadata.read_positive_number(RATE_NAMES)
    interval_rate_hz = None
    name, interval = next(metadata.iter_numbers(SAMPLE_INTERVAL_NAMES), ("", 0))
    # Without a unit, an interval of 0.01 or more may not be in seconds, and is ignored.
    unit_s = parse_time_unit_s(name) or (1 if interval < 0.01 else None)
    if unit_s and interval > 0:
        interval_rate_hz = float(f"{1 / interval / unit_s:.7g}")

    if is_mismatch(rate_hz, interval_rate_hz, 10 * RATE_TOLERANCE):
        raise RecordingError(
            f"its sample rate is {rate_hz:g} Hz, but its sample interval implies "
            f"{interval_rate_hz:g} Hz; remove the incorrect value from the file"
        )
    return rate_hz or interval_rate_hz
