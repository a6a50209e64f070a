"""Convert the clock times and dates of a text table to seconds.

The date may share a cell with the time of day, or have its own column. Ignoring it would hide a gap
of whole days.
"""

from functools import lru_cache

import numpy as np

from edge.core.clock import parse_time_ns
from edge.core.table_cells import DateOrder, infer_date_order, normalise_time
from edge.recordings.formats.text_layout import CLOCK_TIME_PATTERN

DAY_S = 86_400
MAX_DATE_CHANGES = 100_000


class ClockColumn:
    """Provides the `numpy.loadtxt` converters for the cells of a table's times and dates."""

    def __init__(self) -> None:
        self._has_utc_offset = False
        self._date_count = 0
        # The first row of each run of equal dates, and the text of that date.
        self._date_runs: list[tuple[int, str]] = []

    def convert_time(self, cell: str) -> float:
        """Return the time in `cell` in seconds from midnight, minus any UTC offset."""
        match = CLOCK_TIME_PATTERN.fullmatch(cell.strip())
        if not match:
            raise ValueError(f"{cell!r} is not a clock time; expected hh:mm:ss")
        date, hours_text, minutes, seconds, half_day, utc_offset = match.groups()
        if date:
            self.convert_date(date)

        hours = int(hours_text)
        if half_day:
            hours = hours % 12 + (12 if half_day.upper() == "PM" else 0)
        minute_start_s = 3600 * hours + 60 * int(minutes)
        if utc_offset:
            self._has_utc_offset = True
            minute_start_s -= _parse_utc_offset_s(utc_offset)
        return minute_start_s + float(seconds.replace(",", "."))

    def convert_date(self, cell: str) -> float:
        """Record the date of the next row, and return 0. An empty cell repeats the last date."""
        # The table's parser has replaced each empty cell with "nan".
        if not self._date_runs or cell not in (self._date_runs[-1][1], "nan"):
            if len(self._date_runs) == MAX_DATE_CHANGES:
                raise ValueError(f"the date changes more than {MAX_DATE_CHANGES:,} times")
            self._date_runs.append((self._date_count, cell))
        self._date_count += 1
        return 0

    def add_dates(self, times_s: np.ndarray, date_order: DateOrder | None) -> int | None:
        """Convert the results of `convert_time` in place to seconds from the first date.

        Returns:
            The Unix time of 0 in nanoseconds, if the times have a date and a UTC offset.

        Raises:
            ValueError: Only some rows have a date, or a date is invalid or ambiguous.
        """
        if not self._date_runs:
            times_s[:] = np.unwrap(times_s, period=DAY_S)
            return None
        if self._date_count != len(times_s):
            raise ValueError(f"only {self._date_count:,} of {len(times_s):,} rows have a date")
        # A single date has no effect on times that are not absolute, however it is read.
        if len(self._date_runs) == 1 and not self._has_utc_offset:
            return None

        first_rows, dates = zip(*self._date_runs, strict=True)
        date_order = date_order or infer_date_order(dates)
        midnights_ns = {
            date: parse_time_ns(normalise_time(date.strip(), date_order)) for date in set(dates)
        }
        epoch_ns = midnights_ns[dates[0]]
        midnights_s = [(midnights_ns[date] - epoch_ns) / 1e9 for date in dates]
        times_s += np.repeat(midnights_s, np.diff([*first_rows, len(times_s)]))
        return epoch_ns if self._has_utc_offset else None


@lru_cache(maxsize=64)
def _parse_utc_offset_s(utc_offset: str) -> int:
    return -parse_time_ns(f"1970-01-01T00:00{utc_offset}") // 10**9
