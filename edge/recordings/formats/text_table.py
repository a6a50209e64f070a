"""Parse the table in a text file into an array, after `text_layout` has located it.

The file is parsed in chunks into a preallocated array, so its text is never in memory all at once.
"""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from edge.core.errors import RecordingError
from edge.core.files import open_text
from edge.core.table_cells import (
    DecimalMark,
    TableLocale,
    infer_decimal_mark,
    normalise_number,
    normalise_numbers,
)
from edge.recordings.formats.text_layout import (
    CLOCK_TIME_PATTERN,
    CONSISTENT_LINE_COUNT,
    DATE_PATTERN,
    MAX_HEADER_LINES,
    NUMBER_PATTERN,
    clear_settings_cells,
    detect_table_layout,
    is_content_line,
    is_data_row,
    split_cells,
)
from edge.recordings.formats.text_times import ClockColumn
from edge.recordings.timestamps import split_words

MAX_TEXT_BYTES = 512 << 20
MAX_ROWS = 10_000_000
MAX_VALUES = 50_000_000
MAX_LINE_CHARACTERS = 4 << 20
CHUNK_CHARACTERS = 1 << 20
# The decimal mark is inferred from about this many characters of each chunk.
MAX_INSPECTED_CHARACTERS = 1 << 16


class Table(NamedTuple):
    """The contents of a text table, with every cell converted to a number."""

    column_names: list[str]
    """The heading of each column, or an empty string for a column that has none."""
    values: np.ndarray
    """The cells, with shape (row, column).

    Empty cells are NaN, and clock times are in seconds. In each text column, the distinct strings
    are numbered in order of first appearance.
    """
    clock_column: int | None
    """The index of the first column that contains clock times (hh:mm:ss), if any does."""
    date_column: int | None
    """The index of the column that contains the dates of the clock times, if it is separate."""
    epoch_ns: int | None
    """The Unix time of 0 in the clock column, if its times have a date and a UTC offset."""
    text_columns: list[int]
    """The indices of the columns that contain text."""
    settings_columns: set[int]
    """The indices of the columns that contained only instrument settings, beside the first rows."""


class _LineChunk(NamedTuple):
    """Consecutive lines of a file, with their line endings."""

    first_line_index: int
    lines: list[str]
    is_last: bool


def read_table(path: Path, locale: TableLocale) -> Table:
    """Locate and parse the table in the text file at `path`.

    Raises:
        RecordingError: The file has no table, has a malformed row, or exceeds a size limit.
    """
    try:
        with open_text(path, MAX_TEXT_BYTES) as file:
            return _parse_table(file, locale)
    except ValueError as error:
        raise RecordingError(str(error)) from error


def _parse_table(file: TextIO, locale: TableLocale) -> Table:
    line_count = _count_lines(file)
    leading_lines = list(_iter_leading_lines(file))
    settings_columns = clear_settings_cells(leading_lines)
    column_names, separator, first_line_index = detect_table_layout(leading_lines)
    first_row = split_cells(leading_lines[first_line_index], separator)
    max_row_count = line_count - first_line_index
    _validate_table_size(max_row_count, len(first_row))

    column_names = column_names or [""] * len(first_row)

    # The first row determines the type of each column.
    clock = ClockColumn()
    converters: dict[int, Any] = {}
    clock_column = None
    date_column = None
    for column, cell in enumerate(first_row):
        if clock_column is None and (match := CLOCK_TIME_PATTERN.fullmatch(cell)):
            clock_column = column
            converters[column] = clock.convert_time
            date_column = None if match["date"] else _find_date_column(column_names, first_row)
    if date_column is not None:
        converters[date_column] = clock.convert_date
    text_columns = [
        column
        for column, cell in enumerate(first_row)
        if cell and column not in converters and not NUMBER_PATTERN.fullmatch(cell)
    ]
    # Each of these converters assigns the next integer to a string that it has not seen before.
    converters |= {column: defaultdict(count().__next__).__getitem__ for column in text_columns}

    values = _parse_chunks(
        _iter_line_chunks(leading_lines[first_line_index:], file, first_line_index),
        max_row_count=max_row_count,
        column_count=len(first_row),
        separator=separator,
        converters=converters,
        decimal_mark=locale.decimal_mark,
    )
    epoch_ns = None
    if clock_column is not None:
        epoch_ns = clock.add_dates(values[:, clock_column], locale.date_order)

    return Table(
        column_names=column_names,
        values=values,
        clock_column=clock_column,
        date_column=date_column,
        epoch_ns=epoch_ns,
        text_columns=text_columns,
        settings_columns=settings_columns,
    )


def _count_lines(file: TextIO) -> int:
    """Return an upper bound on the number of lines in `file`, and rewind it."""
    line_count = 1
    while chunk := file.read(MAX_LINE_CHARACTERS):
        if len(chunk) == MAX_LINE_CHARACTERS and "\n" not in chunk:
            raise ValueError(f"a line is longer than {MAX_LINE_CHARACTERS >> 20} MB")
        line_count += chunk.count("\n")
    file.seek(0)
    return line_count


def _iter_leading_lines(file: TextIO) -> Iterator[str]:
    """Yield enough of the first lines to detect the table's layout, without their line endings."""
    character_count = 0
    for line in islice(file, 4 * MAX_HEADER_LINES):
        yield line.rstrip("\n")
        character_count += len(line)
        if character_count > 2 * CONSISTENT_LINE_COUNT * MAX_LINE_CHARACTERS:
            return


def _validate_table_size(row_count: int, column_count: int) -> None:
    if row_count > MAX_ROWS or row_count * column_count > MAX_VALUES:
        raise ValueError(
            f"has about {row_count:,} rows of {column_count:,} column(s), but the limits for text "
            f"are {MAX_ROWS:,} rows and {MAX_VALUES:,} values; save it as .npy, or split it and "
            "use --continuous"
        )


def _find_date_column(column_names: list[str], cells: list[str]) -> int | None:
    """Return the index of the first of `cells` that is a date without a time of day."""
    for column, (name, cell) in enumerate(zip(column_names, cells, strict=True)):
        is_compact_date = "date" in split_words(name) and re.fullmatch(r"\d{8}", cell)
        if is_compact_date or DATE_PATTERN.fullmatch(cell):
            return column
    return None


def _iter_line_chunks(
    leading_lines: list[str], file: TextIO, first_line_index: int
) -> Iterator[_LineChunk]:
    """Yield `leading_lines`, and then the rest of `file` in chunks that have a content line.

    Each chunk is delayed until the next is read, to determine whether it is the last.
    """
    pending_index = first_line_index
    pending_lines = [f"{line}\n" for line in leading_lines]
    line_index = first_line_index + len(leading_lines)
    while lines := file.readlines(CHUNK_CHARACTERS):
        if any(map(is_content_line, lines)):
            yield _LineChunk(pending_index, pending_lines, is_last=False)
            pending_index = line_index
            pending_lines = lines
        line_index += len(lines)
    yield _LineChunk(pending_index, pending_lines, is_last=True)


def _parse_chunks(
    chunks: Iterator[_LineChunk],
    *,
    max_row_count: int,
    column_count: int,
    separator: str,
    converters: dict[int, Any],
    decimal_mark: DecimalMark | None,
) -> np.ndarray:
    """Parse `chunks` into one array with shape (row, column).

    `converters` maps the index of each non-numeric column to a function that parses its cells.
    """
    values = np.empty((max_row_count, column_count))
    row_count = 0
    for chunk in chunks:
        lines = list(filter(is_content_line, chunk.lines))
        # A log often ends in the middle of a line.
        if chunk.is_last and len(split_cells(lines[-1], separator)) < column_count:
            lines.pop()
        if not lines:
            continue

        text = "".join(lines).removesuffix("\n")
        if separator == ";":
            decimal_mark = decimal_mark or _infer_chunk_decimal_mark(text)
        if separator != ",":
            text = normalise_numbers(text, decimal_mark)
        try:
            rows = _parse_rows(text, separator, converters)
            if rows.shape[1] != column_count:
                raise ValueError("a number contains the separator; save it with decimal points")
        except ValueError as error:
            # The first malformed line is reported by its line number in the file, if there is one.
            for line_number, line in enumerate(chunk.lines, start=chunk.first_line_index + 1):
                cells = split_cells(line, separator)
                is_valid = len(cells) == column_count and is_data_row(cells, converters)
                if is_content_line(line) and not is_valid:
                    raise ValueError(
                        f"line {line_number} is malformed; expected {column_count} number(s)"
                    ) from error
            raise

        values[row_count : row_count + len(rows)] = rows
        row_count += len(rows)
    return values[:row_count]


def _infer_chunk_decimal_mark(text: str) -> DecimalMark | None:
    """Return the decimal mark of the semicolon-separated `text`, or None if it has no effect.

    Raises:
        ValueError: The text mixes integers with numbers such as 1.000.
    """
    first_mark = re.search(r"[.,]", text)
    if not first_mark:
        return None
    start_index = text.rfind("\n", 0, first_mark.start()) + 1
    stop_index = text.find("\n", start_index + MAX_INSPECTED_CHARACTERS)
    inspected_text = text[start_index : None if stop_index < 0 else stop_index]
    cells = [cell.strip() for cell in re.split(r"[;\n]", inspected_text)]
    decimal_mark = infer_decimal_mark(cells)

    # If every number has a point, its meaning changes only the gain.
    has_integers = start_index > 0 or any(cell.lstrip("-").isdigit() for cell in cells)
    if decimal_mark is None and has_integers and "," not in inspected_text:
        for cell in cells:
            normalise_number(cell, ";", decimal_mark=None)
    return decimal_mark


def _parse_rows(text: str, separator: str, converters: dict[Any, Any]) -> np.ndarray:
    """Parse the lines in `text` into an array with shape (row, column), with NaN if empty."""
    # The substring tests avoid the slower regular expression if there are no empty cells.
    has_empty_cells = separator != " " and (
        separator * 2 in text or f"{separator}\n" in text + "\n" or f"\n{separator}" in "\n" + text
    )
    if has_empty_cells:
        cell_character = rf"[^{re.escape(separator)}\n]"
        text = re.sub(rf"(?<!{cell_character})(?!{cell_character})", "nan", text)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.loadtxt(
            io.StringIO(text),
            delimiter=None if separator == " " else separator,
            ndmin=2,
            encoding=None,
            quotechar='"',
            comments=None,
            converters=converters,
        )
