"""Test that timeline inference distinguishes real gaps from the errors of imperfect clocks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge import DasedgeError
from edge.recordings.raw_recording import Timestamps
from edge.recordings.timestamps import infer_timeline, parse_iso_time_ns

ROW_INDICES = np.arange(20_000)


def build_timeline(times, unit_s=1.0, header_rate_hz=None, given_rate_hz=None):
    """Infer the timeline of a file that has these `times`, and no repeated rows."""
    return infer_timeline(
        Timestamps(times, unit_s),
        header_rate_hz=header_rate_hz,
        given_rate_hz=given_rate_hz,
        has_repeated_rows=lambda row, repeat_count: False,
    )


@given(
    rate_hz=st.sampled_from([625, 1000, 3000, 3125, 12_000, 16_000, 44_100]),
    gap_samples_by_row=st.dictionaries(st.integers(1, 19_999), st.integers(2, 10**6), max_size=20),
    start_us=st.integers(0, 2**32 - 1),
)
def test_gaps_are_counted_exactly_across_counter_wraparound(rate_hz, gap_samples_by_row, start_us):
    missing_counts = np.zeros(len(ROW_INDICES), int)
    missing_counts[list(gap_samples_by_row)] = list(gap_samples_by_row.values())
    sample_indices = ROW_INDICES + missing_counts.cumsum()
    times_us = start_us + np.rint(sample_indices * 1e6 / rate_hz).astype(int)
    # A wrap during a gap is indistinguishable from a restart, so that case is left unwrapped.
    wrap_rows = np.flatnonzero(np.diff(times_us >> 32)) + 1
    if not missing_counts[wrap_rows].any():
        times_us = times_us % 2**32

    timeline = build_timeline(times_us, unit_s=1e-6)
    assert timeline.rate_hz == rate_hz
    assert dict(timeline.discontinuities) == gap_samples_by_row
    assert timeline.backward_jumps == []


def round_to_milliseconds(times_s):
    return np.floor(times_s * 1000) / 1000


def add_jitter(times_s):
    return times_s + np.random.default_rng(0).normal(0, 3e-4, len(times_s))


def group_into_bursts(times_s):
    burst_times_s = np.ceil(times_s * 62.5 + 1e-6) / 62.5
    return burst_times_s + np.random.default_rng(0).random(len(times_s)) * 1e-5


def insert_outlier(times_s):
    return np.where(ROW_INDICES == 5000, 0, times_s + 100)


def wrap_every_250_ms(times_s):
    return times_s % 0.25


@pytest.mark.parametrize(
    "distort_times",
    [round_to_milliseconds, add_jitter, group_into_bursts, insert_outlier, wrap_every_250_ms],
)
def test_clock_imperfection_is_not_a_discontinuity(distort_times):
    timeline = build_timeline(distort_times(ROW_INDICES / 4000))
    assert timeline.rate_hz == 4000
    assert timeline.discontinuities == []
    assert timeline.backward_jumps == []


def test_backward_jump_is_reported_and_does_not_mask_later_gap():
    times_s = 5000 + ROW_INDICES / 4000
    times_s[700:] -= 3600
    times_s[9000:] += 2

    timeline = build_timeline(times_s)
    assert timeline.discontinuities == [(9000, 8000)]
    assert timeline.backward_jumps == [(700, 3600)]


@pytest.mark.parametrize(
    "intervals_ms", [[1] * 4 + [-1] * 4, [1, -1, -2]], ids=["zero", "negative"]
)
def test_timestamps_whose_mean_interval_is_not_positive_require_rate_option(intervals_ms):
    times_ms = 1000.0 + np.cumsum([0, *intervals_ms * 100])
    with pytest.raises(DasedgeError, match="expected them to increase"):
        build_timeline(times_ms, unit_s=1e-3)
    assert build_timeline(times_ms, unit_s=1e-3, given_rate_hz=4000).rate_hz == 4000


def test_header_rate_that_contradicts_timestamps_requires_rate_option():
    times_s = ROW_INDICES / 4000
    with pytest.raises(DasedgeError, match=r"8000 Hz, but its timestamps imply 4000 Hz; .* --rate"):
        build_timeline(times_s, header_rate_hz=8000)
    assert build_timeline(times_s, header_rate_hz=8000, given_rate_hz=4000).rate_hz == 4000


@pytest.mark.parametrize(
    "time_of_day", ["02:00:00+02:00", "00:00Z", "00:00:00.0", "05:30 UTC+0530"]
)
def test_iso_time_applies_utc_offset(time_of_day):
    assert parse_iso_time_ns(f"1970-01-02T{time_of_day}") == 86_400 * 10**9


@pytest.mark.parametrize("text", ["", "unknown", "0000-00-00", "0001-01-01T00:00", "1700000000000"])
def test_invalid_or_placeholder_time_in_metadata_is_none(text):
    assert parse_iso_time_ns(text) is None
