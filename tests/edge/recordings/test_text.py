"""Test the text reader on the table layouts that loggers, instruments and spreadsheets write."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge import DasedgeError
from edge.core.table_cells import TableLocale
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions
from tests.edge.harness import read_all_samples

RATE_HZ = 4000
VALUES = np.random.default_rng(0).integers(-999, 999, (600, 2)) / 4
# Each item is a row index, its time in seconds, and the two sensors' values.
WIDE_ROWS = [(row, row / RATE_HZ, *values) for row, values in enumerate(VALUES)]
# Each item is a time in seconds, a sensor index and that sensor's value.
LONG_ROWS = [
    (row / RATE_HZ, sensor, values[sensor])
    for row, values in enumerate(VALUES)
    for sensor in (0, 1)
]
START_TIME = np.datetime64("2027-01-01T23:59:59.9")
# For each heading of a time column, a function that formats the time of a row index.
TIME_FORMATTERS = {
    "Time (s)": lambda row: f"{row / RATE_HZ:.6f}",
    "timestamp_ms": lambda row: f"{1.8e12 + row / 4:.2f}",
    "x": lambda row: f"{row / RATE_HZ:.6f}",
    "Date": lambda row: str(START_TIME + np.timedelta64(250 * row, "us")),
}


def open_csv(directory, header, lines, **options):
    """Write `header` and `lines` to a CSV file, and open it with `FileOptions(**options)`."""
    path = directory / "a.csv"
    path.write_text("\n".join([header, *lines]))
    return open_recording(path, FileOptions(**options))


@given(
    separator=st.sampled_from([",", ";", "\t", ", "]),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    time_heading=st.sampled_from([None, *TIME_FORMATTERS]),
    preamble=st.sampled_from(["", "\ufeff", "Logger 7, site 3\n\n", "2027\n"]),
    is_time_last=st.booleans(),
    has_header=st.booleans(),
)
def test_common_text_dialects_give_identical_samples(
    tmp_path, separator, line_ending, time_heading, preamble, is_time_last, has_header
):
    def format_line(time_cell, sample_cells):
        cells = sample_cells
        if time_heading:
            cells = [*sample_cells, time_cell] if is_time_last else [time_cell, *sample_cells]
        decimal_mark = "," if separator == ";" else "."
        return separator.join(cells).replace(".", decimal_mark)

    lines = []
    for row, values in enumerate(VALUES):
        time_cell = TIME_FORMATTERS[time_heading](row) if time_heading else None
        lines.append(format_line(time_cell, [str(value) for value in values]))
    lines.insert(9, "")
    # The millisecond timestamps always have a heading, which gives their unit.
    if has_header or time_heading == "timestamp_ms":
        lines.insert(0, format_line(time_heading, ["a", "b"]))
    path = tmp_path / "a.csv"
    path.write_bytes((preamble + line_ending.join(lines) + line_ending).encode())

    recording = open_recording(path, FileOptions(rate_hz=None if time_heading else RATE_HZ))
    assert recording.rate_hz == RATE_HZ
    np.testing.assert_array_equal(read_all_samples(recording), VALUES)


def test_rows_skipped_by_counter_are_read_as_nan(tmp_path):
    lines = [f"{row},{a},{b}" for row, _, a, b in WIDE_ROWS if not 50 <= row < 60]
    path = tmp_path / "a.txt"
    path.write_text("\n".join(lines))

    samples = read_all_samples(open_recording(path, FileOptions(rate_hz=RATE_HZ)))
    missing_indices = np.flatnonzero(np.isnan(samples[:, 0]))
    assert missing_indices.tolist() == list(range(50, 60))


@given(st.lists(st.text('0123,;. \t-e:a"#', max_size=9), max_size=12))
def test_arbitrary_text_is_read_or_rejected_with_its_path(tmp_path, lines):
    path = tmp_path / "a.csv"
    path.write_text("\n".join(lines))
    try:
        assert read_all_samples(open_recording(path, FileOptions(rate_hz=RATE_HZ))).ndim == 2
    except DasedgeError as error:
        assert "a.csv" in str(error)


def format_left_settings(row):
    """Return the two cells that an oscilloscope writes to the left of the samples in `row`."""
    if row >= 20:
        return ","
    return ["Record Length,600", "Source,CH1", ","][row % 3]


def format_right_settings(row):
    """Return the cells, if any, that an instrument appends to the samples in `row`."""
    return ",,Probe,10" if row < 9 else ""


@pytest.mark.parametrize(
    ("header", "lines"),
    [
        pytest.param(
            "",
            [f"{time_s},{sensor + 7},{value}" for time_s, sensor, value in LONG_ROWS],
            id="long format, interleaved",
        ),
        pytest.param(
            "ch,t (s),v",
            [
                f"{sensor},{time_s},{value}"
                for time_s, sensor, value in sorted(LONG_ROWS, key=lambda row: row[1])
            ],
            id="long format, grouped by sensor",
        ),
        pytest.param(
            "time_s,v,where",
            [
                f"{time_s},{value},{['gate', 'fence'][sensor]}"
                for time_s, sensor, value in LONG_ROWS
            ],
            id="long format, named sensors",
        ),
        pytest.param(
            "time_s,gain,a,b",
            [f"{time_s},20,{a},{b}" for _, time_s, a, b in WIDE_ROWS],
            id="gain column",
        ),
        pytest.param(
            "",
            [f"{format_left_settings(row)},,{time_s},{a},{b}," for row, time_s, a, b in WIDE_ROWS],
            id="settings on the left",
        ),
        pytest.param(
            "time_s,a,b,,Setting,Value",
            [f"{time_s},{a},{b}{format_right_settings(row)}" for row, time_s, a, b in WIDE_ROWS],
            id="settings on the right",
        ),
    ],
)
def test_only_sample_columns_become_channels_and_others_are_noted(tmp_path, header, lines):
    recording = open_csv(tmp_path, header, lines)
    assert recording.rate_hz == RATE_HZ
    assert len(recording.notes) == 1
    assert recording.faults == ()
    np.testing.assert_array_equal(read_all_samples(recording), VALUES)


def test_ambiguous_cyclic_column_requires_dataset_option(tmp_path):
    lines = [f"{time_s},{row % 4},{value}" for row, time_s, value, _ in WIDE_ROWS]
    with pytest.raises(DasedgeError, match=r"column 2 repeats 0 to 3; .* --dataset"):
        open_csv(tmp_path, "time_s,k,v", lines)

    recording = open_csv(tmp_path, "time_s,k,v", lines, dataset="v")
    np.testing.assert_array_equal(read_all_samples(recording), VALUES[:, :1])


def test_repeated_rows_are_read_once(tmp_path):
    lines = [f"{time_s},{a},{b}" for _, time_s, a, b in WIDE_ROWS]
    recording = open_csv(tmp_path, "time_s,a,b", lines[:300] + lines[280:400] + lines[399:])
    assert recording.faults == (("overlap", "21 row(s) repeat earlier rows, and are read once"),)
    np.testing.assert_array_equal(read_all_samples(recording), VALUES)


def test_utc_offset_change_is_not_a_discontinuity(tmp_path):
    lines = []
    for row, time_s, a, b in WIDE_ROWS:
        hour, utc_offset = (2, "+02:00") if row < 300 else (1, "+01:00")
        lines.append(f"2027-10-31T0{hour}:59:{time_s:09.6f}{utc_offset},{a},{b}")

    recording = open_csv(tmp_path, "time,a,b", lines)
    assert recording.rate_hz == RATE_HZ
    assert recording.sample_count == 600
    assert recording.faults == ()


@pytest.mark.parametrize(
    ("header", "dates", "separator", "date_order"),
    [
        ("time", ("14/03/2027", "15/03/2027"), " ", None),
        ("time", ("03.04.2027", "04.04.2027"), " ", None),
        ("time", ("03/04/2027", "04/04/2027"), " ", "dmy"),
        ("time", ("04/03/2027", "04/04/2027"), " ", "mdy"),
        ("date,time", ("2027-03-14", "2027-03-15"), ",", None),
        ("date,time", ("20270314", "20270315"), ",", None),
    ],
)
def test_change_of_date_is_a_gap(tmp_path, header, dates, separator, date_order):
    lines = [
        f"{dates[row >= 300]}{separator}12:00:{time_s:09.6f},{a},{b}"
        for row, time_s, a, b in WIDE_ROWS
    ]
    recording = open_csv(tmp_path, f"{header},a,b", lines, locale=TableLocale(date_order))
    assert recording.channel_count == 2
    assert recording.outages == ((300, 300 + 86_400 * RATE_HZ),)


def test_ambiguous_change_of_date_names_the_option(tmp_path):
    lines = [f"0{3 + row // 300}/04/2027 12:00:{t:09.6f},{a},{b}" for row, t, a, b in WIDE_ROWS]
    with pytest.raises(DasedgeError, match="--date-order"):
        open_csv(tmp_path, "time,a,b", lines)


def test_drifting_sensor_is_never_dropped_as_a_time_column(tmp_path):
    drift = np.random.default_rng(1).integers(1, 99, len(VALUES)).cumsum()
    lines = [f"{time_s:.6f},{a},{drift[row]}" for row, time_s, a, _ in WIDE_ROWS]
    recording = open_csv(tmp_path, "time_s,a,b", lines)
    np.testing.assert_array_equal(read_all_samples(recording)[:, 1], drift)

    untimed_lines = [line.partition(",")[2] for line in lines]
    with pytest.raises(DasedgeError, match=r"may be a clock or a sensor that drifts.*--dataset"):
        open_csv(tmp_path, "a,b", untimed_lines, rate_hz=RATE_HZ)
    assert (
        open_csv(tmp_path, "a,b", untimed_lines, rate_hz=RATE_HZ, dataset="a,b").channel_count == 2
    )
