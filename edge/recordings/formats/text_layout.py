"""Detect where the table starts in a text file, with its separator and column headings.

Loggers, instruments and spreadsheets put titles, settings and notes around the table. The functions
here classify cells and lines to distinguish those from data, using only the start of the file.
"""

import re
from collections.abc import Container
from typing import NamedTuple

from edge.core.delimited import SEPARATORS, split_rows
from edge.recordings.timestamps import split_words

# The table must start within this many lines that are not blank.
MAX_HEADER_LINES = 200
# The number of consecutive data lines, with equal column counts, that identify the table's start.
CONSISTENT_LINE_COUNT = 5
# The search for instrument settings is skipped if `MAX_HEADER_LINES` rows exceed this total length.
MAX_SETTINGS_SEARCH_CHARACTERS = 1 << 20

NUMBER_PATTERN = re.compile(
    r"[+-]?((\d+([.,]\d{3})*([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf)", re.IGNORECASE
)
DATE_PATTERN = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][A-Za-z]{3}[- ]\d{2,4}")
# A time of day, with an optional date and UTC offset.
CLOCK_TIME_PATTERN = re.compile(
    rf"(?:(?P<date>{DATE_PATTERN.pattern}|\d{{8}})[T ])?"
    r"(?P<hours>\d?\d):(?P<minutes>\d\d):(?P<seconds>\d\d(?:[.,]\d+)?)"
    r"(?: ?(?P<half_day>[AaPp][Mm]))?(?P<utc_offset>Z|[+-]\d\d:?\d\d)?"
)
_SENSOR_ID_HEADER_PATTERN = re.compile(
    r"(sensor|channel|chan|ch|station|node|device)? ?(id|no|name|number)?"
)


class TableLayout(NamedTuple):
    """The position and format of the table in a text file."""

    column_names: list[str]
    """The column headings, or an empty list if the table has none."""
    separator: str
    """The column separator. A space stands for any amount of whitespace."""
    first_line_index: int
    """The 0-based index of the first line of data."""


def is_sensor_id_header(name: str) -> bool:
    """Return whether the heading `name` denotes a column that identifies each row's sensor."""
    words = split_words(name)
    return bool(words and _SENSOR_ID_HEADER_PATTERN.fullmatch(" ".join(words)))


def split_cells(line: str, separator: str) -> list[str]:
    """Split `line` into stripped cells, by CSV rules unless `separator` is a space."""
    if separator == " ":
        return line.split()
    _, cells = next(split_rows([line], separator))
    return cells


def is_content_line(line: str) -> bool:
    """Return whether `line` has a non-empty cell, and is not a `#` comment."""
    return bool(line.strip(' \t,;|"\n')) and line.lstrip()[:1] != "#"


def is_data_row(cells: list[str], ignored_columns: Container[int] = ()) -> bool:
    """Return whether `cells` contain numbers, optionally with dates, times and trailing notes.

    Empty cells, and the cells whose indices are in `ignored_columns`, are disregarded.
    """
    filled_cells = [
        cell for column, cell in enumerate(cells) if cell and column not in ignored_columns
    ]
    while filled_cells and _is_note(filled_cells[-1]):
        filled_cells.pop()
    return all(map(_is_value, filled_cells)) and any(map(NUMBER_PATTERN.fullmatch, filled_cells))


def _is_value(cell: str) -> bool:
    """Return whether `cell` is a number, a clock time or a date."""
    patterns = (NUMBER_PATTERN, CLOCK_TIME_PATTERN, DATE_PATTERN)
    return any(pattern.fullmatch(cell) for pattern in patterns)


def _is_note(cell: str) -> bool:
    """Return whether `cell` is text that has no digits."""
    return not _is_value(cell) and not any(map(str.isdigit, cell))


def clear_settings_cells(lines: list[str]) -> set[int]:
    """Remove instrument settings from `lines` in place, and return the indices of their columns.

    Oscilloscopes write their settings beside the first rows, in columns that are empty in later
    rows. The rows that follow the first `MAX_HEADER_LINES` lines identify the data columns.
    """
    # The last line is omitted, because it may be truncated.
    later_lines = [
        line for line in lines[MAX_HEADER_LINES : 2 * MAX_HEADER_LINES] if is_content_line(line)
    ][:-1]
    if not later_lines:
        return set()
    separator = next((candidate for candidate in SEPARATORS if candidate in later_lines[0]), None)
    if separator is None or len(later_lines[0]) > MAX_SETTINGS_SEARCH_CHARACTERS / MAX_HEADER_LINES:
        return set()

    later_rows = [split_cells(line, separator) for line in later_lines]
    data_columns = {column for row in later_rows for column, cell in enumerate(row) if cell}
    column_count = len(later_rows[0])

    settings_columns: set[int] = set()
    for line_index, line in enumerate(lines[:MAX_HEADER_LINES]):
        cells = split_cells(line, separator) if line else []
        extra_columns = {column for column, cell in enumerate(cells) if cell} - data_columns
        if extra_columns and all(
            column < len(cells) and _is_value(cells[column]) for column in data_columns
        ):
            settings_columns |= extra_columns
            lines[line_index] = separator.join(
                cells[column] if column in data_columns else "" for column in range(column_count)
            )
    return settings_columns


def detect_table_layout(lines: list[str]) -> TableLayout:
    """Find the table in `lines`, which are the first lines of a file without their line endings.

    Raises:
        ValueError: There is no table, or the line above its first row is ambiguous.
    """
    line_indices = [index for index, line in enumerate(lines) if line.strip(' \t,;|"')]
    nonblank_lines = [lines[index] for index in line_indices]

    for start, first_line in enumerate(nonblank_lines[:MAX_HEADER_LINES]):
        # The comma is last in `SEPARATORS`, because it is a decimal mark if another one is present.
        separators = [separator for separator in SEPARATORS if separator in first_line.strip()]
        for separator in (*separators, " "):
            rows = [
                split_cells(line, separator)
                for line in nonblank_lines[start : start + CONSISTENT_LINE_COUNT]
            ]
            headings = []
            if start > 0:
                headings = split_cells(nonblank_lines[start - 1].lstrip("#% "), separator)
            if not _is_consistent_table(rows, headings):
                continue

            column_count = len(rows[0])
            # A log often starts in the middle of a line, and that partial row is not a header.
            if is_data_row(headings) and len(headings) != column_count:
                headings = []
            if separator == "," and len(headings) == 1 and column_count == 2:
                raise ValueError(
                    "the table has 1 heading for 2 columns; if the comma is a decimal mark, save "
                    "it with decimal points"
                )

            # A mostly numeric line below a line of the same width is a corrupt row, not a header.
            cells_above_headings = []
            if start > 1:
                cells_above_headings = split_cells(nonblank_lines[start - 2], separator)
            is_same_width = len(cells_above_headings) == len(headings) == column_count
            if is_same_width and _is_mostly_values(headings):
                line_number = line_indices[start - 1] + 1
                raise ValueError(f"line {line_number} has a cell that is not a number")

            column_names = _select_column_names(headings, column_count, separator)
            if _is_column_number_row(rows[0]) and not column_names and len(rows) > 1:
                return TableLayout([], separator, line_indices[start + 1])
            return TableLayout(column_names, separator, line_indices[start])
    raise ValueError(f"has no rows of numbers in its first {MAX_HEADER_LINES} lines")


def _is_consistent_table(rows: list[list[str]], headings: list[str]) -> bool:
    """Return whether all `rows` are data rows with the same columns.

    A column may contain text if its entry in `headings` denotes a sensor ID.
    """
    first_row = rows[0]
    text_id_columns = [
        column
        for column, (heading, cell) in enumerate(zip(headings, first_row, strict=False))
        if is_sensor_id_header(heading) and not _is_value(cell)
    ]
    if not all(is_data_row(row, text_id_columns) and len(row) == len(first_row) for row in rows):
        return False

    # A note in the first row must not be in a column in which a later row has a value.
    note_columns = [column for column, cell in enumerate(first_row) if cell and _is_note(cell)]
    return not any(_is_value(row[column]) for row in rows for column in note_columns)


def _is_mostly_values(cells: list[str]) -> bool:
    text_count = sum(not _is_value(cell) for cell in cells)
    return len(cells) > 2 * text_count


def _select_column_names(headings: list[str], column_count: int, separator: str) -> list[str]:
    """Return one of `headings` for each column, or an empty list if they do not match the table."""
    # LabVIEW writes a heading for a final comment column that its rows omit.
    has_extra_headings = (
        len(headings) > column_count and separator != " " and not any(map(_is_value, headings))
    )
    if len(headings) == column_count or has_extra_headings:
        return headings[:column_count]
    return []


def _is_column_number_row(cells: list[str]) -> bool:
    """Return whether `cells` are 0, 1, 2 and so on, as in a header that pandas writes.

    Empty cells are ignored, because the heading of the index column is empty.
    """
    filled_cells = [cell for cell in cells if cell]
    column_numbers = [str(number) for number in range(len(filled_cells))]
    return len(cells) > 1 and filled_cells == column_numbers
