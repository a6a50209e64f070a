"""Tests the time parser against times whose value is known independently of their text."""

from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.core.clock import format_utc_time, parse_time, parse_time_ns

DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%G-W%V-%u", "%GW%V%u")
OFFSET_FORMATS = (
    "{sign}{hours:02}:{minutes:02}",
    "{sign}{hours:02}{minutes:02}",
    "{sign}{hours:02}:{minutes:02}:00",
    " {sign}{hours}:{minutes:02}",
    " UTC{sign}{hours:02}{minutes:02}",
)
# This Unix time is 2027-01-15 00:00 UTC, which is the Friday of week 2.
MIDNIGHT_S = 1_799_971_200


@settings(max_examples=1000)
@given(
    unix_s=st.integers(2 * 86_400, 9 * 10**9),
    fraction_digits=st.text("0123456789", max_size=12),
    offset_minutes=st.integers(-1439, 1439),
    date_format=st.sampled_from(DATE_FORMATS),
    separator=st.sampled_from("Tt _"),
    time_format=st.sampled_from(["%H:%M:%S", "%H%M%S"]),
    decimal_mark=st.sampled_from([".", ",", ":", ""]),
    offset_format=st.sampled_from(OFFSET_FORMATS),
)
def test_every_notation_of_a_time_gives_its_value(
    unix_s,
    fraction_digits,
    offset_minutes,
    date_format,
    separator,
    time_format,
    decimal_mark,
    offset_format,
):
    local_time = datetime.fromtimestamp(unix_s, timezone(timedelta(minutes=offset_minutes)))
    hours, minutes = divmod(abs(offset_minutes), 60)
    sign = "-" if offset_minutes < 0 else "+"
    text = local_time.strftime(date_format + separator + time_format)
    if fraction_digits:
        text += decimal_mark + fraction_digits
    text += offset_format.format(sign=sign, hours=hours, minutes=minutes)

    fraction_ns = int(fraction_digits or 0) * 10**9 // 10 ** len(fraction_digits)
    assert parse_time_ns(text) == unix_s * 10**9 + fraction_ns
    assert parse_time(text) == pytest.approx(unix_s + fraction_ns / 1e9, rel=0, abs=4e-6)


@given(st.integers(0, 9 * 10**9))
def test_formatted_time_is_parsed_to_same_value(unix_s):
    assert parse_time(format_utc_time(unix_s + 0.125)) == unix_s + 0.125


@pytest.mark.parametrize(
    ("text", "expected_hours"),
    [
        (" 2027-01-15 ", 0),
        ("2027-01-15z", 0),
        ("2027-01-15+02:00", -2),
        ("2027-W02", -96),
        ("2027-01-15T06", 6),
        ("20270115T0630Z", 6.5),
        ("2027-01-15 06:30 UTC", 6.5),
        ("2027-01-15T06:30+2", 4.5),
        ("2027-01-15T06:30-530", 12),
        ("2027-01-15T24:00", 24),
    ],
)
def test_reduced_notation(text, expected_hours):
    assert parse_time(text) == MIDNIGHT_S + 3600 * expected_hours


def test_default_time_zone_applies_only_without_offset():
    time_zone = ZoneInfo("Europe/Paris")
    assert parse_time("2027-01-15T01:00", time_zone) == MIDNIGHT_S
    assert parse_time("2027-01-15T00:00Z", time_zone) == MIDNIGHT_S
    assert parse_time("2027-07-15T02:00", time_zone) == MIDNIGHT_S + 181 * 86_400


@pytest.mark.parametrize(
    "text",
    [
        "",
        "15/01/2027",
        "2027-0115",
        "2027-02-29",
        "2027-W54",
        "2027-01-15T24:01",
        "2027-01-15T12:60",
        "2027-01-15T12:3045",
        "2027-01-15T12:00+24:00",
        "9999-12-31T24:00",
        "1969-12-31",
        "9000-01-01",
    ],
)
def test_invalid_time_is_rejected_with_its_text(text):
    with pytest.raises(ValueError, match="time") as error_info:
        parse_time(text)
    assert text in str(error_info.value)
