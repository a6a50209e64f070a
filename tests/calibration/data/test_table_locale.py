"""Test that a table's numbers and dates are read as the spreadsheet that saved them meant."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.data.tables import read_table
from edge import DasedgeError
from edge.core.table_cells import TableLocale, normalise_number, normalise_time

COLUMNS = ("time", "date", "position_m")


def read_column(directory, text, column, **locale):
    """Return the cells of `column` in the table `text`."""
    path = directory / "a.csv"
    path.write_text(text)
    rows = read_table(path, ("time", "position_m"), COLUMNS, TableLocale(**locale))
    return [row[column] for _, row in rows]


@pytest.mark.parametrize(
    ("cells", "decimal_mark", "expected_values"),
    [
        (["1.000", "12,5"], None, [1000, 12.5]),
        (["1.000", "12.5"], None, [1, 12.5]),
        (["1.000", "1.234.567"], None, [1000, 1_234_567]),
        (["1.000", "500"], "comma", [1000, 500]),
        (["1.000", "500"], "point", [1, 500]),
    ],
)
def test_other_cells_or_the_option_decide_the_decimal_mark(
    tmp_path, cells, decimal_mark, expected_values
):
    text = "time;position_m\n" + "".join(f";{cell}\n" for cell in cells)
    actual_cells = read_column(tmp_path, text, "position_m", decimal_mark=decimal_mark)
    assert [float(cell) for cell in actual_cells] == expected_values


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("time;position_m\n;1.000\n;500", "--decimal-mark"),
        ('time,position_m\n,"1,000"\n,500', "--decimal-mark"),
        ("time,position_m\n03/04/2027 10:00,5", "--date-order"),
    ],
)
def test_ambiguous_cell_names_its_line_and_the_option(tmp_path, text, option):
    with pytest.raises(DasedgeError, match=f"line 2: .*{option}"):
        read_column(tmp_path, text, "time")


@pytest.mark.parametrize(
    "text",
    [
        "time,position_m\n03/04/2027 14:00,5\n13/04/2027 14:00,5",
        "time,position_m\n4/3/2027 2:00:00 PM,5\n4/13/2027 2:00:00 PM,5",
        "time,position_m\n03.04.2027 14:00,5",
        "time,position_m\n3 Apr 2027 14:00,5",
        "date,time,position_m\n2027-04-03,14:00,5",
    ],
)
def test_spreadsheet_dates_give_the_same_time(tmp_path, text):
    assert datetime.fromisoformat(read_column(tmp_path, text, "time")[0]) == datetime(
        2027, 4, 3, 14
    )


@given(st.datetimes(datetime(2001, 1, 1), datetime(2060, 1, 1)), st.sampled_from(["dmy", "mdy"]))
def test_date_is_read_correctly_or_rejected(time, date_order):
    time = time.replace(microsecond=0)
    cell = time.strftime("%d/%m/%Y %H:%M:%S" if date_order == "dmy" else "%m/%d/%Y %I:%M:%S %p")
    assert normalise_time(cell, date_order) == time.isoformat()
    if time.day > 12 or time.day == time.month:
        assert normalise_time(cell, None) == time.isoformat()
    else:
        with pytest.raises(ValueError, match="--date-order"):
            normalise_time(cell, None)


@given(st.integers(-(10**9), 10**9), st.integers(0, 4), st.sampled_from(["point", "comma"]))
def test_grouped_number_round_trips(digits, decimal_count, decimal_mark):
    value = digits / 10**decimal_count
    cell = f"{value:,.{decimal_count}f}"
    if decimal_mark == "comma":
        cell = cell.translate(str.maketrans(",.", ".,"))
    assert float(normalise_number(cell, ";", decimal_mark)) == value
