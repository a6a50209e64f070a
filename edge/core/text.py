"""Formats tables, numbers and user-supplied names for terminals, reports and file names."""

import math
import re
from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table, with columns padded so that it is also legible in a terminal.

    Each of `rows` must have as many cells as `header`. Unprintable characters are escaped.
    """
    header_cells = [escape_unprintable(cell) for cell in header]
    body_rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    columns = zip(header_cells, *body_rows, strict=True)
    widths = [max(map(len, column)) for column in columns]
    separator_cells = ["-" * width for width in widths]

    lines = []
    for cells in (header_cells, separator_cells, *body_rows):
        padded_cells = map(str.ljust, cells, widths)
        lines.append(f"| {' | '.join(padded_cells)} |")
    return "\n".join(lines)


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character of `text` with its Python escape sequence.

    Names come from users' files, and their control characters must not be sent to the terminal.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def make_slug(name: str) -> str:
    """Convert `name` to an identifier of at most 100 characters that is safe as a file name.

    Each run of characters other than word characters and dots becomes a hyphen. An empty result is
    replaced with "site".
    """
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:100] or "site"


def format_number(number: float) -> str:
    """Format `number` to three significant figures without an exponent, such as "0.266".

    Digits before the decimal point are never dropped ("8,492"), and trailing decimal zeros are.
    """
    decimal_count = max(0, 2 - math.floor(math.log10(abs(number)))) if number else 0
    text = f"{number:,.{decimal_count}f}"
    return text.rstrip("0").rstrip(".") if decimal_count else text


def make_natural_sort_key(name: str) -> list[tuple[str, int]]:
    """Return a key that sorts the numbers within names by value, so "part9" precedes "part10"."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]
