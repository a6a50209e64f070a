"""Parses the numbers and dates in users' tables, whose spelling depends on a spreadsheet's locale.

"1.000" and "03/04/2027" each have two meanings. The other cells of a table often exclude one. If
they do not, the cell is rejected with the name of the setting that decides it.
"""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from edge.core.clock import parse_time_ns
from edge.core.errors import require_extra

DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal["point", "comma"]

_NUMBER_TEMPLATE = r"[+-]?([1-9]\d{{0,2}}(\{grouping}\d{{3}})+|\d*)(\{mark}\d*)?([eE][+-]?\d+)?"
_NUMBER_PATTERNS: dict[DecimalMark, re.Pattern[str]] = {
    "point": re.compile(_NUMBER_TEMPLATE.format(grouping=",", mark=".")),
    "comma": re.compile(_NUMBER_TEMPLATE.format(grouping=".", mark=",")),
}
# These match a thousands separator, for each decimal mark. Times of day are excluded.
_GROUPING_PATTERNS = {
    "point": re.compile(r"(?<=\d)(?<!:\d\d),(?=\d{3}(?!\d))"),
    "comma": re.compile(r"(?<=\d)(?<!:\d\d)\.(?=\d{3}(?!\d))"),
}
_NUMERIC_DATE_PATTERN = re.compile(r"(?<![\d:])(\d\d?)([-/.])(\d\d?)\2\d{2,4}\b")
_UTC_OFFSET_PATTERN = re.compile(r"(.*:.*?) ?(Z|UTC|(?:UTC)?[+-]\d\d?(?::?\d\d)?)")
# A field that a text omits takes different values from these two defaults.
_DEFAULT_DATES = (datetime(2000, 1, 1), datetime(2004, 3, 3))


class TableLocale(NamedTuple):
    """The values of `--date-order` and `--decimal-mark`. None means that the table must show it."""

    date_order: DateOrder | None = None
    decimal_mark: DecimalMark | None = None


def infer_decimal_mark(cells: Iterable[str]) -> DecimalMark | None:
    """Return the decimal mark that some of `cells` require, unless others require the other."""
    required_marks = {marks[0] for marks in map(_list_possible_marks, cells) if len(marks) == 1}
    return required_marks.pop() if len(required_marks) == 1 else None


def normalise_number(cell: str, separator: str, decimal_mark: DecimalMark | None) -> str:
    """Return the number in `cell` as Python writes it. Other text is returned unchanged.

    Args:
        cell: The text of one cell.
        separator: The table's column separator. A semicolon implies that a comma is a decimal mark,
            and any other separator implies that a point is.
        decimal_mark: The table's decimal mark, if it is known.

    Raises:
        ValueError: The number is ambiguous.
    """
    possible_marks = _list_possible_marks(cell)
    if decimal_mark in possible_marks:
        return normalise_numbers(cell, decimal_mark)
    if len(possible_marks) == 1:
        return normalise_numbers(cell, possible_marks[0])
    if possible_marks and ("." if separator == ";" else ",") in cell:
        raise ValueError(
            f"{cell} may have a decimal mark or a thousands separator; give --decimal-mark point "
            "or comma, or write it with neither three decimals nor a separator"
        )
    return cell.replace(",", ".") if possible_marks else cell


def normalise_numbers(text: str, decimal_mark: DecimalMark | None) -> str:
    """Remove the thousands separators of `decimal_mark` from `text`, and use decimal points."""
    if decimal_mark and ("." if decimal_mark == "comma" else ",") in text:
        text = _GROUPING_PATTERNS[decimal_mark].sub("", text)
    return text.replace(",", ".")


def _list_possible_marks(cell: str) -> list[DecimalMark]:
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]


def infer_date_order(cells: Iterable[str]) -> DateOrder | None:
    """Return the order of day and month that some of `cells` require, or None.

    If the cells contradict each other, the first decides, and `normalise_time` rejects the others.
    """
    for cell in cells:
        if order := _find_required_order(cell):
            return order
    return None


def normalise_time(cell: str, date_order: DateOrder | None) -> str:
    """Convert the date in `cell`, and any time of day and UTC offset, to ISO 8601.

    Raises:
        ValueError: The date is invalid, incomplete or ambiguous, or contradicts `date_order`.
        DasedgeError: The date is not in ISO 8601 format, and the `tables` extra is missing.
    """
    with suppress(ValueError):
        parse_time_ns(cell)
        return cell

    is_day_first = _is_day_first(cell, date_order)
    with require_extra("tables", f"Reading the date {cell!r}, which is not in ISO 8601 format,"):
        from dateutil import parser

    # dateutil inverts the sign of "UTC+2", so the offset is not passed to it.
    offset_match = _UTC_OFFSET_PATTERN.fullmatch(cell)
    local_text, utc_offset = offset_match.groups() if offset_match else (cell, "")
    with suppress(ValueError, OverflowError, Warning), warnings.catch_warnings():
        # dateutil only warns about the name of a time zone that it does not know.
        warnings.simplefilter("error")
        times = [
            parser.parse(local_text, dayfirst=is_day_first, default=default)
            for default in _DEFAULT_DATES
        ]
        if times[0] == times[1]:
            return times[0].isoformat() + utc_offset
    raise ValueError(f"{cell!r} is not a date and time, such as 2027-03-01 12:00:00")


def _find_required_order(cell: str) -> DateOrder | None:
    match = _NUMERIC_DATE_PATTERN.search(cell)
    if not match:
        return None
    if int(match[3]) > 12:
        return "mdy"
    # No locale writes the month first with points.
    return "dmy" if int(match[1]) > 12 or match[2] == "." else None


def _is_day_first(cell: str, date_order: DateOrder | None) -> bool:
    match = _NUMERIC_DATE_PATTERN.search(cell)
    if not match:
        return False
    order = date_order or _find_required_order(cell)
    if order is None and int(match[1]) != int(match[3]):
        raise ValueError(
            f"{match[0]} may start with the day or the month; give --date-order dmy or mdy, or "
            "write the year first, as in 2027-03-01"
        )
    month = int(match[3] if order == "dmy" else match[1])
    if month > 12:
        raise ValueError(f"{match[0]} has no valid month in the table's date order, {order}")
    return order == "dmy"
