"""Read a text table as a recording, by classifying its columns as times, samples or settings.

Text files have no standard layout, so the classification uses both the headings and the values.
Notes report the columns that are ignored.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.core.errors import RecordingError
from edge.recordings.formats.long_table import find_sensor_id_column, reshape_long_to_wide
from edge.recordings.formats.text_layout import is_sensor_id_header
from edge.recordings.formats.text_table import Table, read_table
from edge.recordings.raw_recording import RawRecording, Timestamps, format_names, wrap_array
from edge.recordings.recording import FileOptions
from edge.recordings.timestamps import (
    SECONDS_PER_UNIT,
    is_time_name,
    parse_time_unit_s,
    parse_timestamps,
    split_words,
)

SETTING_WORDS = {
    "gain",
    "range",
    "rate",
    "fs",
    "frequency",
    "interval",
    "scale",
    "offset",
    "probe",
    "setting",
    "temperature",
    "temp",
    "battery",
    "status",
}
COUNTER_WORDS = {"t", "n", "index", "counter", "count", "sample", "number", "no", "seq", "ticks"}
# The intervals of a time column without a heading may vary by this fraction.
MAX_INTERVAL_VARIATION = 0.05
# A time column may decrease in at most this fraction of rows, for counter wraps and clock jumps.
MAX_DECREASE_FRACTION = 1 / 200


def read_text(path: Path, options: FileOptions) -> RawRecording:
    """Load a text file into memory. `options.dataset` selects the sample columns.

    Raises:
        RecordingError: The file has no valid table, or its sample columns cannot be determined.
    """
    table = read_table(path, options.locale)
    values = table.values
    names = table.column_names
    all_columns = list(range(len(names)))
    is_empty = np.isnan(values).all(axis=0)
    other_columns = {*table.text_columns, *table.settings_columns, table.date_column}
    numeric_columns = [column for column in all_columns if column not in other_columns]

    selected_columns = _parse_column_selection(table, options.dataset) if options.dataset else []
    time_columns = _find_time_columns(table, numeric_columns, selected_columns)
    time_column = _select_time_column(
        table, [column for column in time_columns if not is_empty[column]]
    )
    times = None if time_column is None else values[:, time_column].copy()

    if selected_columns:
        sample_columns = selected_columns
    else:
        # An empty column that has a heading is an inactive sensor. It is kept, so that the channel
        # numbers of the other sensors do not change.
        sample_columns = [
            column
            for column in numeric_columns
            if column not in time_columns
            and (names[column] or not is_empty[column])
            and not _is_setting_column(names[column], values[:, column])
        ]
    id_column = find_sensor_id_column(
        table, sample_columns, times, is_user_selected=bool(options.dataset)
    )
    sample_columns = [column for column in sample_columns if column != id_column]
    if not sample_columns:
        raise RecordingError("has no column of samples; expected one row for each sample time")

    samples = values if sample_columns == all_columns else values.take(sample_columns, axis=1)
    if id_column is not None:
        times, samples = reshape_long_to_wide(times, values[:, id_column], samples)
    raw = replace(
        wrap_array(samples),
        format=path.suffix[1:].lower() or "text",
        dataset=_format_column_names(table, sample_columns),
        timestamps=None if times is None else _build_timestamps(table, time_column, times),
    )

    used_columns = {*sample_columns, *time_columns, id_column}
    ignored_columns = [
        column for column in numeric_columns if column not in used_columns and not is_empty[column]
    ]
    constant_columns = [
        column
        for column in sample_columns
        if not (np.diff(values[:, column]) != 0).any() or is_empty[column]
    ]
    notes = _build_notes(
        table,
        ignored_columns=[] if options.dataset else ignored_columns,
        constant_columns=constant_columns,
        id_column=id_column,
    )
    return raw.with_notes(*notes)


def _build_notes(
    table: Table, *, ignored_columns: list[int], constant_columns: list[int], id_column: int | None
) -> list[str]:
    """Return the notes that report how the columns were interpreted."""
    notes = []
    if ignored_columns:
        names = _format_column_names(table, ignored_columns)
        notes.append(f"ignored {names}; use --dataset to select the columns to read")
    if table.settings_columns:
        notes.append("ignored the instrument settings beside its first rows")
    if constant_columns:
        names = _format_column_names(table, constant_columns)
        notes.append(f"read {names} as samples, although the values never change")
    if id_column is not None:
        notes.append(f"read {_format_column_names(table, [id_column])} as each row's sensor ID")
    return notes


def _format_column_names(table: Table, columns: list[int]) -> str:
    """List `columns` by heading, or by 1-based number where a column has no heading."""
    return format_names(table.column_names[column] or f"column {column + 1}" for column in columns)


def _select_time_column(table: Table, time_columns: list[int]) -> int | None:
    """Return the clock column, or else the first column that has a unit, or else the first."""

    def rank_column(column: int) -> tuple[bool, bool]:
        has_unit = parse_time_unit_s(table.column_names[column]) is not None
        return column == table.clock_column, has_unit

    return max(time_columns, key=rank_column, default=None)


def _parse_column_selection(table: Table, dataset: str) -> list[int]:
    """Return the indices of the comma-separated headings or 1-based column numbers in `dataset`."""
    all_columns = list(range(len(table.column_names)))
    columns_by_name = {str(column + 1): column for column in all_columns}
    for column, name in enumerate(table.column_names):
        if name:
            columns_by_name[name.casefold()] = column

    # A heading may itself contain a comma.
    selected_names = [dataset] if dataset.casefold() in columns_by_name else dataset.split(",")
    selected_columns = []
    for name in selected_names:
        selected_column = columns_by_name.get(name.strip().casefold())
        if selected_column is None or selected_column in (table.clock_column, *table.text_columns):
            raise RecordingError(
                f"has no numeric column named {name!r}; its columns are "
                f"{_format_column_names(table, all_columns)}"
            )
        selected_columns.append(selected_column)
    return selected_columns


def _build_timestamps(table: Table, time_column: int | None, times: np.ndarray) -> Timestamps:
    if time_column is None or time_column == table.clock_column:
        return Timestamps(times, unit_s=1.0, epoch_ns=table.epoch_ns)
    name = table.column_names[time_column]
    # LabVIEW's time column is in seconds.
    return parse_timestamps(times, "s" if name == "X_Value" else name)


def _find_time_columns(
    table: Table, numeric_columns: list[int], selected_columns: list[int]
) -> list[int]:
    """Return those of `numeric_columns` that contain times or counters, and not samples.

    Raises:
        RecordingError: A column could be either a clock with jitter or a sensor that drifts.
    """
    names = table.column_names
    named_columns = []
    increasing_columns: list[int] = []
    for column in numeric_columns if len(table.values) > 1 else []:
        if column == table.clock_column or is_time_name(names[column]):
            named_columns.append(column)
        elif column not in selected_columns and _is_increasing(table.values[:, column]):
            is_named = _is_counter_name(names[column])
            (named_columns if is_named else increasing_columns).append(column)

    intervals = {column: np.diff(table.values[:, column]) for column in increasing_columns}
    time_columns = named_columns or [
        column for column in increasing_columns if _are_intervals_regular(intervals[column])
    ]
    if increasing_columns and not time_columns:
        if selected_columns:
            return increasing_columns
        raise RecordingError(
            f"{_format_column_names(table, increasing_columns[:1])} increases irregularly, so it "
            "may be a clock or a sensor that drifts; list the sample columns with --dataset"
        )
    row_number_columns = [
        column for column in increasing_columns if (intervals[column] == 1).mean() > 0.9
    ]
    return sorted({*time_columns, *row_number_columns})


def _is_counter_name(name: str) -> bool:
    """Return whether the heading `name` consists only of words such as "sample", "t" and "ms"."""
    words = set(split_words(name))
    return bool(words) and words <= COUNTER_WORDS | SECONDS_PER_UNIT.keys()


def _are_intervals_regular(intervals: np.ndarray) -> bool:
    """Return whether most `intervals` are nearly equal, or alternate as rounded times do."""
    lower, upper = np.nanquantile(intervals, (0.05, 0.95), method="nearest")
    tolerance = MAX_INTERVAL_VARIATION * upper
    inner_intervals = intervals[(intervals > lower + tolerance) & (intervals < upper - tolerance)]
    return not len(inner_intervals)


def _is_increasing(values: np.ndarray) -> bool:
    """Return whether `values` almost never decrease, unlike a waveform."""
    differences = np.diff(values)
    decrease_count = int((differences < 0).sum())
    increase_count = int((differences > 0).sum())
    max_decrease_count = MAX_DECREASE_FRACTION * len(differences)
    min_increase_count = max(2, len(differences) / 50, 8 * decrease_count)
    return decrease_count <= max_decrease_count and increase_count >= min_increase_count


def _is_setting_column(name: str, values: np.ndarray) -> bool:
    """Return whether a column is a constant sensor ID, or a named setting that rarely changes."""
    change_count = int(np.count_nonzero(np.diff(values[~np.isnan(values)])))
    if is_sensor_id_header(name):
        return not change_count
    has_setting_name = not SETTING_WORDS.isdisjoint(split_words(name))
    return has_setting_name and change_count <= len(values) / 20
