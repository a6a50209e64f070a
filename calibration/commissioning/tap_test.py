"""Locates the channel of each known position, from a recording of taps at those positions.

The resulting marks form the site's distance map. A channel's index alone does not give its position
on the route, because the fibre includes slack loops.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calibration.data.background import Background
from calibration.data.tables import parse_number, read_table
from edge.core.errors import DataError
from edge.core.table_cells import TableLocale
from edge.dsp.increments import Differencer
from edge.dsp.sliding_window import SlidingWindow

COLUMNS = ("position_m", "start_s", "end_s")
# The signal's power is measured in frames of this duration.
FRAME_S = 0.1
# The minimum length of a mark's interval, which is also the hop of the search for its taps.
MIN_FRAME_COUNT = 10
# The procedure specifies five taps. MIN_TAP_COUNT of them must occur within TAP_WINDOW_FRAMES,
# because one or two impulses can have any cause.
MIN_TAP_COUNT = 4
TAP_WINDOW_FRAMES = 150
# The minimum level of a tap above the signal before and after it.
MIN_RISE_DB = 11.0
# The taps must exceed impulses on distant channels, and outside their interval, by this much.
MIN_MARGIN_DB = 3.0
# Traffic on a road bump also produces impulses outside the mark's interval. They are counted for
# CONTEXT_S on each side of it, except within GUARD_INTERVAL_S, which may contain some of the taps.
# A channel is rejected if it has at least two, and at least one per BACKGROUND_IMPULSE_INTERVAL_S.
CONTEXT_S = 60.0
GUARD_INTERVAL_S = 5.0
BACKGROUND_IMPULSE_INTERVAL_S = 30.0
# Impulses within this distance of the strongest channel are attributed to the same taps.
TAP_RADIUS_M = 40.0
# Between adjacent marks, the lengths of the fibre and the route may differ by DISTANCE_TOLERANCE_M
# plus DISTANCE_TOLERANCE_FRACTION of the fibre's length without a warning.
DISTANCE_TOLERANCE_M = 15.0
DISTANCE_TOLERANCE_FRACTION = 0.03


@dataclass(frozen=True)
class Mark:
    """A known position on the route, and the channel on which its taps were detected."""

    position_m: float
    channel: int
    rise_db: float
    """The level above the background that `MIN_TAP_COUNT` taps reached on the strongest channel."""


def find_marks(recording: Background, csv_path: Path, locale: TableLocale) -> list[Mark]:
    """Locate the taps of each mark, and return the marks in order of channel.

    Args:
        recording: The recording that contains the taps.
        csv_path: A table with the columns `COLUMNS`. Times are from the start of the recording.
        locale: How the table writes numbers.

    Raises:
        DataError: The table is invalid or empty, a mark's taps cannot be located, or two marks are
            on the same channel.
    """
    marks = []
    for line_number, row in read_table(csv_path, COLUMNS, COLUMNS, locale):
        try:
            marks.append(_locate_mark(recording, row))
        except ValueError as error:
            raise DataError(f"{csv_path}, line {line_number}: {error}") from error
    if not marks:
        raise DataError(f"{csv_path}: lists no marks; expected at least one row below the header")

    marks.sort(key=lambda mark: mark.channel)
    for mark, next_mark in pairwise(marks):
        if mark.channel == next_mark.channel:
            raise DataError(
                f"{csv_path}: the taps for {mark.position_m:g} m and {next_mark.position_m:g} m "
                f"are both on channel {mark.channel}; expected a different channel for each mark"
            )
    return marks


def iter_distance_warnings(marks: list[Mark], spacing_m: float) -> Iterator[str]:
    """Yield a warning for each pair of adjacent marks whose fibre and route lengths disagree.

    `marks` must be in order of channel, and `spacing_m` is the length of fibre per channel.
    """
    for mark, next_mark in pairwise(marks):
        fibre_m = (next_mark.channel - mark.channel) * spacing_m
        excess_m = fibre_m - abs(next_mark.position_m - mark.position_m)
        if abs(excess_m) > DISTANCE_TOLERANCE_M + DISTANCE_TOLERANCE_FRACTION * fibre_m:
            if excess_m > 0:
                description = "longer than the route; add the loop's channels to line.slack"
            else:
                description = "shorter than the route; check both marks"
            yield (
                f"the fibre in channels {mark.channel}-{next_mark.channel} is "
                f"{abs(excess_m):,.0f} m {description}"
            )


def _locate_mark(recording: Background, row: dict[str, str]) -> Mark:
    """Return the mark that one `row` of the table describes, or raise `ValueError`."""
    position_m, start_s, end_s = (parse_number(row, column) for column in COLUMNS)
    min_duration_s = MIN_FRAME_COUNT * FRAME_S
    if not 0 <= start_s <= min(end_s, recording.duration_s) - min_duration_s:
        raise ValueError(
            f"start_s is {start_s:g} and end_s is {end_s:g}; expected an interval that starts "
            f"within the {recording.duration_s:,.1f} s recording, and covers at least "
            f"{min_duration_s:g} s of it"
        )

    channel, rise_db = _find_tapped_channel(recording, start_s, end_s)
    return Mark(position_m, channel, rise_db)


def _find_tapped_channel(recording: Background, start_s: float, end_s: float) -> tuple[int, float]:
    """Return the channel at the centre of the taps in an interval, and their rise in decibels.

    Raises:
        ValueError: The interval contains no taps, or has similar taps at two locations.
    """
    tap_rises_db = _measure_tap_rises_db(recording, start_s, end_s)
    tap_rises_db[_find_impulsive_channels(recording, start_s, end_s, tap_rises_db)] = 0

    peak_channel = int(tap_rises_db.argmax())
    peak_rise_db = tap_rises_db[peak_channel]
    if peak_rise_db < MIN_RISE_DB:
        raise ValueError(
            f"no taps were detected from start_s = {start_s:g} to end_s = {end_s:g}; strike the "
            "ground hard at least five times, one or two seconds apart, while no vehicle is passing"
        )

    channels = np.arange(len(tap_rises_db))
    radius_channels = max(4, TAP_RADIUS_M / (recording.info.spacing_m or 5))
    is_near_peak = np.abs(channels - peak_channel) <= radius_channels
    distant_channel = int(np.where(is_near_peak, 0, tap_rises_db).argmax())
    if (
        not is_near_peak[distant_channel]
        and tap_rises_db[distant_channel] + MIN_MARGIN_DB > peak_rise_db
    ):
        raise ValueError(
            f"the taps are ambiguous: channels {peak_channel} and {distant_channel} have impulses "
            f"within {MIN_MARGIN_DB:g} dB of each other; repeat the taps at this mark"
        )

    # Channels differ in sensitivity, so the centroid of those above half of the peak amplitude is
    # more accurate than the peak channel.
    relative_amplitudes = 10 ** ((tap_rises_db - peak_rise_db) / 20)
    weights = is_near_peak * np.maximum(0, relative_amplitudes - 0.5)
    return round(weights @ channels / weights.sum()), float(peak_rise_db)


def _measure_tap_rises_db(recording: Background, start_s: float, end_s: float) -> np.ndarray:
    """Return the highest rise that `MIN_TAP_COUNT` impulses reach within `TAP_WINDOW_FRAMES`.

    The result has shape (channel,).
    """
    impulse_rises_db = _compute_impulse_rises_db(recording, start_s, end_s, channels=slice(None))
    stop_frame = max(1, len(impulse_rises_db) - TAP_WINDOW_FRAMES + MIN_FRAME_COUNT)
    windows = (
        impulse_rises_db[start_frame : start_frame + TAP_WINDOW_FRAMES]
        for start_frame in range(0, stop_frame, MIN_FRAME_COUNT)
    )
    return np.max([np.sort(window, axis=0)[-MIN_TAP_COUNT] for window in windows], axis=0)


def _find_impulsive_channels(
    recording: Background, start_s: float, end_s: float, tap_rises_db: np.ndarray
) -> np.ndarray:
    """Return the channels whose apparent taps also occur outside the interval, as at a road bump.

    `tap_rises_db` is the rise inside the interval, with shape (channel,).
    """
    candidate_channels = np.flatnonzero(tap_rises_db >= MIN_RISE_DB)
    if not len(candidate_channels):
        return candidate_channels

    context_intervals_s = (
        (start_s - CONTEXT_S, start_s - GUARD_INTERVAL_S),
        (end_s + GUARD_INTERVAL_S, end_s + CONTEXT_S),
    )
    context_rises_db = np.concatenate(
        [
            _compute_impulse_rises_db(recording, *interval_s, channels=candidate_channels)
            for interval_s in context_intervals_s
        ]
    )
    is_similar_to_taps = context_rises_db > tap_rises_db[candidate_channels] - MIN_MARGIN_DB
    impulse_counts = is_similar_to_taps.sum(axis=0)
    min_impulse_count = max(2, len(context_rises_db) * FRAME_S / BACKGROUND_IMPULSE_INTERVAL_S)
    return candidate_channels[impulse_counts >= min_impulse_count]


def _compute_impulse_rises_db(
    recording: Background, start_s: float, end_s: float, channels: np.ndarray | slice
) -> np.ndarray:
    """Return the level of each impulse above the frames before and after it.

    The reference is local, because a vehicle raises the level on both sides of its impulse, and the
    noise of a fading channel rises slowly. Neither is then mistaken for a tap.

    Returns:
        The rises, with shape (frame, channel). A frame that is not a local peak has a rise of 0.
    """
    rate_hz = recording.info.rate_hz
    start_index = round(max(0, start_s) * rate_hz)
    stop_index = round(max(0, end_s) * rate_hz)
    segment = recording.slice_samples(start_index, stop_index)
    frame_samples = max(2, round(FRAME_S * rate_hz))
    if len(segment.sample_range) < frame_samples:
        return np.zeros((0, recording.info.channel_count))[:, channels]

    power = _compute_frame_power(segment, frame_samples, channels)
    # The last axis holds the frames from three before each frame to three after it.
    neighbourhoods = sliding_window_view(np.pad(power, ((3, 3), (0, 0)), "edge"), 7, axis=0)
    # The power after an impulse is halved, because the impulse may not have decayed yet.
    reference_power = np.maximum(
        neighbourhoods[..., :2].max(axis=2), neighbourhoods[..., 5:].max(axis=2) / 2
    )
    reference_power = np.maximum(reference_power, np.quantile(power, 0.3, axis=0))

    is_peak = (power >= neighbourhoods.max(axis=2)) & (reference_power > 0)
    ratios = np.divide(power, reference_power, out=np.ones_like(power), where=is_peak).clip(1)
    return 10 * np.log10(ratios)


def _compute_frame_power(
    segment: Background, frame_samples: int, channels: np.ndarray | slice
) -> np.ndarray:
    """Return the mean square of the first difference in each frame, with shape (frame, channel)."""
    differencer = Differencer()
    framer = SlidingWindow(frame_samples, frame_samples)
    block_powers = []
    for block in segment.iter_blocks():
        frames = np.nan_to_num(framer.push(differencer(block[:, channels])))
        block_powers.append(np.square(frames, dtype=float).mean(axis=1))
    return np.concatenate(block_powers)
