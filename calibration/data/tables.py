"""Reads CSV tables with named columns, such as labels, tap-test marks and acceptance trials.

Users write these files by hand or in a spreadsheet, so the reader accepts several separators, title
rows, empty rows, extra columns, and variations in the spelling of column names.
"""

import io
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from edge.core.delimited import SEPARATORS, split_rows
from edge.core.errors import DataError
from edge.core.files import read_text
from edge.core.table_cells import (
    TableLocale,
    infer_date_order,
    infer_decimal_mark,
    normalise_number,
    normalise_time,
)

MAX_TABLE_BYTES = 64 << 20
MAX_TABLE_CELLS = 2_000_000
# The maximum number of rows that may precede the header.
MAX_TITLE_ROWS = 20
# A column whose name has one of these endings contains numbers.
NUMERIC_SUFFIXES = ("_s", "_m", "channel")
TIME_OF_DAY_PATTERN = re.compile(r"\d\d?:\d\d\S*( ?[AaPp][Mm])?$")
DEFAULT_LOCALE = TableLocale()


def parse_number(row: dict[str, str], column: str) -> float:
    """Parse `row[column]` as a float, and raise `ValueError` unless it is a finite number."""
    try:
        value = float(row[column])
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{column} is {row[column]!r}; expected a finite number")
    return value


def read_table(
    path: Path,
    required_columns: Sequence[str],
    supported_columns: Sequence[str],
    locale: TableLocale = DEFAULT_LOCALE,
) -> list[tuple[int, dict[str, str]]]:
    """Read the non-empty rows that follow a CSV file's header.

    Args:
        path: The file to read.
        required_columns: The columns by which the header and the separator are identified.
        supported_columns: The columns to return if present, including `required_columns`.
        locale: How dates and numbers are written, if the table does not show it.

    Returns:
        For each row, its 1-based line number and its cells by column name. Numbers have decimal
        points, and a `time` cell is in ISO 8601 format and includes any `date` cell.

    Raises:
        DataError: The file is unreadable, too large or malformed, or has no valid header.
    """
    try:
        text = read_text(path, MAX_TABLE_BYTES, MAX_TABLE_CELLS, item_delimiters=f"{SEPARATORS}\n")
        for separator in SEPARATORS:
            rows = split_rows(io.StringIO(text), separator)
            for _, cells in itertools.islice(rows, MAX_TITLE_ROWS + 1):
                header = [_normalise_column_name(cell) for cell in cells]
                if set(required_columns) <= set(header):
                    _validate_header(path, header, supported_columns)
                    parsed_rows = _parse_rows(path, rows, header, supported_columns)
                    _normalise_cells(path, parsed_rows, separator, locale)
                    return parsed_rows
    except ValueError as error:
        raise DataError(f"{path}: {error}") from error

    column_names = " and ".join(repr(column) for column in required_columns)
    raise DataError(f"{path}: no header row with the columns {column_names}")


def _normalise_column_name(cell: str) -> str:
    """Convert a header cell such as "Start S" or "start-s" to the form "start_s"."""
    return "_".join(cell.casefold().replace("-", " ").split())


def _validate_header(path: Path, header: list[str], supported_columns: Sequence[str]) -> None:
    for name in header:
        if name in supported_columns and header.count(name) > 1:
            raise DataError(
                f"{path}: the header has {header.count(name)} columns named {name!r}; expected one"
            )
        # Unknown columns are ignored as the user's notes, unless they resemble the limit of a span.
        # Ignoring such a limit would apply the label to the whole file.
        if name not in supported_columns and name.startswith(("start", "end")):
            raise DataError(
                f"{path}: unknown column {name!r}; expected one of {', '.join(supported_columns)}"
            )


def _parse_rows(
    path: Path,
    rows: Iterable[tuple[int, list[str]]],
    header: list[str],
    supported_columns: Sequence[str],
) -> list[tuple[int, dict[str, str]]]:
    """Convert the non-empty `rows` from lists of cells to dictionaries of the supported columns."""
    column_indices = {name: header.index(name) for name in supported_columns if name in header}
    parsed_rows = []
    for line_number, cells in rows:
        if not any(cells):
            continue
        if any(cells[len(header) :]):
            raise DataError(
                f"{path}, line {line_number}: {len(cells)} cells, but the header has "
                f"{len(header)} columns"
            )

        row = {
            name: cells[index] if index < len(cells) else ""
            for name, index in column_indices.items()
        }
        parsed_rows.append((line_number, row))
    return parsed_rows


def _normalise_cells(
    path: Path, rows: list[tuple[int, dict[str, str]]], separator: str, locale: TableLocale
) -> None:
    """Rewrite the numbers and times of `rows` in place, in the form that `read_table` returns."""
    columns = rows[0][1].keys() if rows else set()
    numeric_columns = [column for column in columns if column.endswith(NUMERIC_SUFFIXES)]
    numeric_cells = (row[column] for _, row in rows for column in numeric_columns)
    decimal_mark = locale.decimal_mark or infer_decimal_mark(numeric_cells)
    times = [f"{row.get('date', '')} {row.get('time', '')}".strip() for _, row in rows]
    date_order = locale.date_order or infer_date_order(times)

    for (line_number, row), time in zip(rows, times, strict=True):
        try:
            for column in numeric_columns:
                row[column] = normalise_number(row[column], separator, decimal_mark)
            if row.get("time"):
                # A time cell that has its own date takes precedence over a date column.
                is_time_of_day = TIME_OF_DAY_PATTERN.match(row["time"])
                row["time"] = normalise_time(time if is_time_of_day else row["time"], date_order)
        except ValueError as error:
            raise DataError(f"{path}, line {line_number}: {error}") from error
