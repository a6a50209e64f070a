"""Infer the sample rate, the start time and the discontinuities from a file's timestamps.

The rate is measured only over the intervals between discontinuities, because a mean over the whole
file would spread the duration of an outage over every sample. An interval is the difference between
consecutive timestamps, in the unit of the timestamps.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from edge.core.clock import parse_time_ns
from edge.core.errors import MissingRateError, RecordingError
from edge.core.limits import is_mismatch
from edge.recordings.raw_recording import Timestamps

SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
}
# These units are recognised only in the form "days since 2026-05-01", as netCDF files have them.
LONG_UNITS_S = {"minutes": 60.0, "hours": 3600.0, "days": 86_400.0}
TIME_WORDS = {"time", "timestamp", "elapsed", "datetime", "date", "zeit", "temps", "tiempo"}
# Unix times from 2001 to 2100. The magnitude of a timestamp in this range identifies its unit.
UNIX_RANGE_S = (1e9, 4.1e9)
# The relative tolerance between the measured rate and a stated rate. It is wide because a logger's
# timestamps and its samples come from different clocks.
CLOCK_TOLERANCE = 0.02
# The relative tolerance within which the header's rate always takes precedence over the measured
# rate, and within which `--rate` selects one of the two.
HEADER_TOLERANCE = 1e-3
MAX_GAP_S = 366 * 86_400
MAX_BACKWARD_JUMPS = 1000
# Quantiles of fewer timestamps than this are not reliable.
MIN_TIMESTAMPS_FOR_QUANTILES = 20
# Frequent backward jumps that are shorter than this many typical intervals are treated as jitter.
MAX_JITTER_INTERVALS = 100


@dataclass
class Timeline:
    """The sample rate and start time of a file, and the jumps in its timestamps."""

    rate_hz: float
    start_ns: int | None = None
    """The Unix time of the first row, if the timestamps are absolute."""
    discontinuities: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of a row index and the number of samples that are missing before that row.

    A negative number means that so many rows, starting at that row, repeat the preceding rows.
    """
    backward_jumps: list[tuple[int, float]] = field(default_factory=list)
    """Pairs of a row index and the seconds by which the clock jumps backward without repetition."""


def parse_iso_time_ns(text: str) -> int | None:
    """Apply `parse_time_ns` to a file's optional metadata, in which the default time zone is UTC.

    Return None if `text` is not a valid time, or if the time does not fit in an int64.
    """
    try:
        unix_ns = parse_time_ns(text)
    except ValueError:
        return None
    return unix_ns if abs(unix_ns) < 2**63 else None


def split_words(name: str) -> list[str]:
    """Split `name` into lower-case words, at punctuation, spaces and camel-case boundaries."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced_name.casefold())


def is_time_name(name: str) -> bool:
    """Return whether `name` contains one of `TIME_WORDS`, or is LabVIEW's time column `X_Value`."""
    return name == "X_Value" or not TIME_WORDS.isdisjoint(split_words(name))


def parse_time_unit_s(label: str) -> float | None:
    """Return the length in seconds of the first time unit that `label` names, or None."""
    for word in split_words(label):
        if word in SECONDS_PER_UNIT:
            return SECONDS_PER_UNIT[word]
    return None


def parse_timestamps(values: np.ndarray, label: str = "") -> Timestamps:
    """Determine the unit and epoch of timestamps from their type, label or magnitude.

    Args:
        values: A vector of numbers, `datetime64` values or `timedelta64` values.
        label: Their name or unit, such as "time_ms" or "seconds since 2026-05-01".
    """
    if values.dtype.kind in "mM":
        is_absolute = values.dtype.kind == "M"
        values_ns = values.astype("M8[ns]" if is_absolute else "m8[ns]").astype(np.int64)
        return Timestamps(values_ns, unit_s=1e-9, epoch_ns=0 if is_absolute else None)

    unit_s = parse_time_unit_s(label)
    unit_text, _, epoch_text = label.partition(" since ")
    if epoch_text:
        unit_s = LONG_UNITS_S.get(unit_text.rpartition(" ")[2], unit_s)
    if unit_s and epoch_text:
        return Timestamps(values, unit_s=unit_s, epoch_ns=parse_iso_time_ns(epoch_text))

    # The range of a 32-bit counter includes `UNIX_RANGE_S`, but its values are all integers.
    is_counter = not unit_s and values[0] < 2**32 and not (values[:1000] % 1).any()
    candidate_units_s = {unit_s} if unit_s else set(SECONDS_PER_UNIT.values())
    for candidate_unit_s in candidate_units_s:
        start_s = float(values[0]) * candidate_unit_s
        if UNIX_RANGE_S[0] < start_s < UNIX_RANGE_S[1] and not is_counter:
            return Timestamps(values, unit_s=candidate_unit_s, epoch_ns=0)
    return Timestamps(values, unit_s=unit_s)


def infer_timeline(
    timestamps: Timestamps,
    header_rate_hz: float | None,
    given_rate_hz: float | None,
    has_repeated_rows: Callable[[int, int], bool],
) -> Timeline:
    """Infer the sample rate, the start time and the jumps from `timestamps`.

    Args:
        timestamps: The file's timestamps.
        header_rate_hz: The sample rate in the file's header, if any.
        given_rate_hz: The value of `--rate`, if any.
        has_repeated_rows: A function of `row` and `repeat_count` that returns whether the
            `repeat_count` rows starting at `row` equal the rows immediately before them.

    Raises:
        MissingRateError: No rate is stated, and the timestamps do not determine one.
        RecordingError: The timestamps are invalid, or contradict `header_rate_hz`.
    """
    values = timestamps.values
    rows_per_timestamp = timestamps.rows_per_timestamp
    if not np.isfinite(values).all():
        row_number = np.isfinite(values).argmin() * rows_per_timestamp + 1
        raise RecordingError(f"data row {row_number} has no valid timestamp")

    stated_rate_hz = header_rate_hz or given_rate_hz
    start_ns = _compute_start_ns(timestamps)
    intervals = _compute_unwrapped_intervals(values)
    if not (intervals > 0).any():
        if (intervals < 0).any():
            raise RecordingError("its timestamps decrease; save it with the oldest row first")
        return Timeline(require_rate(stated_rate_hz), start_ns)

    # Coarse timestamps can resemble missing rows. If strict jump detection contradicts
    # `stated_rate_hz`, lenient detection is tried. If that also does, the strict result is used.
    for is_strict in (True, False, True):
        is_jump, max_interval = _detect_jumps(intervals, is_strict=is_strict)
        mean_interval = float(intervals[~is_jump].mean())
        if mean_interval <= 0:
            continue
        # The rounding error of a timestamp is at most the spread of the regular intervals. It
        # applies at both ends of each segment between jumps.
        spread = float(np.ptp(intervals[~is_jump]))
        relative_uncertainty = 2 * spread / mean_interval / len(intervals) * (1 + is_jump.sum())
        measured_rate_hz = _estimate_rate_hz(
            sample_interval=mean_interval / rows_per_timestamp,
            unit_s=timestamps.unit_s,
            stated_rate_hz=stated_rate_hz,
            relative_uncertainty=relative_uncertainty,
        )
        if not is_mismatch(stated_rate_hz, measured_rate_hz, CLOCK_TOLERANCE):
            break

    if mean_interval <= 0:
        if given_rate_hz:
            return Timeline(given_rate_hz, start_ns)
        raise RecordingError(
            f"its timestamps change by {mean_interval:g} on average; expected them to increase. "
            "Give --rate to ignore them"
        )

    rate_hz = _select_rate_hz(measured_rate_hz, header_rate_hz, given_rate_hz, relative_uncertainty)
    timeline = Timeline(rate_hz, start_ns)
    # If `--rate` has overridden the measured rate, the timestamps cannot be used to measure gaps.
    if is_mismatch(rate_hz, measured_rate_hz, CLOCK_TOLERANCE):
        return timeline

    nominal_interval = mean_interval
    if timestamps.unit_s:
        nominal_interval = rows_per_timestamp / measured_rate_hz / timestamps.unit_s
    jump_indices = np.flatnonzero(is_jump)
    excess_intervals = intervals[jump_indices] / nominal_interval - 1
    _record_jumps(
        timeline,
        jump_rows=((jump_indices + 1) * rows_per_timestamp).tolist(),
        jump_sizes=np.rint(excess_intervals * rows_per_timestamp).astype(int).tolist(),
        tolerance_samples=max_interval / nominal_interval * rows_per_timestamp,
        has_repeated_rows=has_repeated_rows,
    )
    return timeline


def require_rate(rate_hz: float | None) -> float:
    """Return `rate_hz`, or raise `MissingRateError` if it is None."""
    if rate_hz is None:
        raise MissingRateError("the file does not contain its sample rate; give --rate")
    return rate_hz


def _compute_start_ns(timestamps: Timestamps) -> int | None:
    """Return the Unix time of the first timestamp, or None if its epoch or unit is unknown."""
    if timestamps.epoch_ns is None or timestamps.unit_s is None:
        return None
    integer_part, fraction = divmod(timestamps.values[0].item(), 1)
    unit_ns = round(timestamps.unit_s * 1e9)
    return timestamps.epoch_ns + int(integer_part) * unit_ns + round(fraction * unit_ns)


def _compute_unwrapped_intervals(values: np.ndarray) -> np.ndarray:
    """Return the differences between consecutive `values`, corrected for counter wraparound.

    A counter is assumed to wrap either at a power of two, or repeatedly at one other value.
    """
    difference_dtype = np.int64 if values.dtype.kind in "iu" else float
    intervals = np.diff(values.astype(difference_dtype)).astype(float)
    value_range = float(values.max()) - float(values.min())
    is_wrap = intervals < -value_range / 2
    if not (is_wrap.any() and (intervals > 0).any()):
        return intervals

    typical_interval = float(np.median(intervals[intervals > 0]))
    modulus = 2.0 ** np.ceil(np.log2(value_range + 1))
    is_full_range = modulus - value_range <= max(2 * typical_interval, modulus / 100)
    if is_full_range and modulus > 16 * typical_interval:
        intervals[is_wrap] += modulus
    elif is_wrap.sum() > 1 and np.ptp(intervals[is_wrap]) <= typical_interval:
        intervals[is_wrap] = typical_interval
    return intervals


def _detect_jumps(intervals: np.ndarray, is_strict: bool) -> tuple[np.ndarray, float]:
    """Detect the `intervals` that are outliers.

    If `is_strict` is true and the intervals are regular, a single missing row counts as a jump.
    Otherwise, the limits allow for coarse timestamps and for timestamps that arrive in bursts.

    Returns:
        A boolean mask of the jumps, and the upper limit for an interval that is not a jump.
    """
    longest_interval = float(intervals.max())
    if intervals.min() > 0.75 * longest_interval:
        return np.zeros(len(intervals), bool), longest_interval

    # The timestamp resolution may be coarser than the sample interval, so a gap must exceed a high
    # quantile of the intervals.
    positive_intervals = intervals[intervals > 0]
    has_reliable_quantiles = len(intervals) >= MIN_TIMESTAMPS_FOR_QUANTILES
    quantile = 0.9 if has_reliable_quantiles else 0.5
    typical_interval = float(np.quantile(positive_intervals, quantile, method="lower"))

    if is_strict and (
        not has_reliable_quantiles or np.quantile(intervals, 0.1) > 0.75 * typical_interval
    ):
        min_interval = typical_interval / 4
        max_interval = 1.5 * typical_interval
    else:
        min_interval = 0
        max_interval = 3 * typical_interval
        # A computer that timestamps rows on arrival receives them in bursts. The long intervals
        # between bursts then account for much of the duration, and are not gaps.
        long_intervals = intervals[intervals > max_interval]
        if len(long_intervals) >= MIN_TIMESTAMPS_FOR_QUANTILES:
            burst_interval = float(np.quantile(long_intervals, 0.9))
            time_between_bursts = np.minimum(long_intervals, burst_interval).sum()
            if time_between_bursts > typical_interval * len(positive_intervals) / 4:
                max_interval = 3 * burst_interval

    jitter = -intervals[(intervals < 0) & (intervals > -MAX_JITTER_INTERVALS * typical_interval)]
    if len(jitter) >= MIN_TIMESTAMPS_FOR_QUANTILES:
        min_interval = -jitter.max()
        max_interval = max_interval + 2 * jitter.max()
    return (intervals < min_interval) | (intervals > max_interval), max_interval


def _estimate_rate_hz(
    sample_interval: float,
    unit_s: float | None,
    stated_rate_hz: float | None,
    relative_uncertainty: float,
) -> float:
    """Convert `sample_interval` to a rate, inferring its unit if `unit_s` is None."""
    if unit_s is None:
        unit_s = _infer_unit_s(sample_interval, stated_rate_hz)
    if unit_s is None:
        if stated_rate_hz is None:
            raise MissingRateError("its timestamps have no unit; give --rate")
        # The timestamps are the values of a counter, so they do not determine the rate.
        return stated_rate_hz

    # The rate is rounded to the fewest significant digits that the timestamps allow. For example,
    # an interval in whole nanoseconds cannot represent 3,000 Hz exactly.
    rate_hz = 1 / sample_interval / unit_s
    rounded_rates_hz = (float(f"{rate_hz:.{digit_count}g}") for digit_count in range(2, 9))
    tolerance = min(CLOCK_TOLERANCE, max(relative_uncertainty, 1e-9 * rate_hz, 1e-7))
    return next(
        rounded_hz
        for rounded_hz in rounded_rates_hz
        if not is_mismatch(rounded_hz, rate_hz, tolerance)
    )


def _infer_unit_s(sample_interval: float, stated_rate_hz: float | None) -> float | None:
    """Return the time unit of `sample_interval` in seconds, or None if it cannot be inferred."""
    if stated_rate_hz is not None:
        for unit_s in (*SECONDS_PER_UNIT.values(), 60, 3600, 86_400):
            if not is_mismatch(stated_rate_hz, 1 / sample_interval / unit_s, CLOCK_TOLERANCE):
                return unit_s
    # An interval under 0.01 is in seconds, because a smaller unit would imply over 100 kHz.
    return 1.0 if sample_interval < 0.01 else None


def _select_rate_hz(
    measured_rate_hz: float,
    header_rate_hz: float | None,
    given_rate_hz: float | None,
    relative_uncertainty: float,
) -> float:
    """Select among the rate measured from the timestamps, the header's rate and `--rate`."""
    if header_rate_hz is None:
        if is_mismatch(given_rate_hz, measured_rate_hz, CLOCK_TOLERANCE):
            return measured_rate_hz
        return given_rate_hz or measured_rate_hz

    tolerance = max(HEADER_TOLERANCE, min(CLOCK_TOLERANCE, relative_uncertainty))
    if not is_mismatch(header_rate_hz, measured_rate_hz, tolerance):
        return header_rate_hz
    for rate_hz in (header_rate_hz, measured_rate_hz):
        if given_rate_hz and not is_mismatch(given_rate_hz, rate_hz, HEADER_TOLERANCE):
            return given_rate_hz
    if not is_mismatch(header_rate_hz, measured_rate_hz, CLOCK_TOLERANCE):
        return measured_rate_hz
    raise RecordingError(
        f"its header states {header_rate_hz:g} Hz, but its timestamps imply "
        f"{measured_rate_hz:g} Hz; give the correct rate as --rate"
    )


def _record_jumps(
    timeline: Timeline,
    *,
    jump_rows: list[int],
    jump_sizes: list[int],
    tolerance_samples: float,
    has_repeated_rows: Callable[[int, int], bool],
) -> None:
    """Classify each jump as a gap, a repetition or a backward jump, and add it to `timeline`.

    Args:
        timeline: The timeline to update.
        jump_rows: The index of the first row after each jump.
        jump_sizes: The size of each jump in samples, which is negative for a backward jump.
        tolerance_samples: Consecutive opposite jumps cancel if their sum is within this tolerance.
        has_repeated_rows: See `infer_timeline`.
    """
    backward_count = sum(size < 0 for size in jump_sizes)
    if backward_count > MAX_BACKWARD_JUMPS:
        raise RecordingError(
            f"its timestamps jump backward {backward_count:,} times, but the limit is "
            f"{MAX_BACKWARD_JUMPS:,}; sort its rows by time"
        )

    jumps: list[tuple[int, int, bool]] = []
    for row, size in zip(jump_rows, jump_sizes, strict=True):
        is_repeat = size < 0 and has_repeated_rows(row, -size)
        previous_size, is_previous_repeat = jumps[-1][1:] if jumps else (0, False)
        # An outlier timestamp causes two opposite jumps of equal size, with no samples missing.
        is_reversal = previous_size * size < 0 and abs(previous_size + size) <= tolerance_samples
        if is_reversal and not (is_repeat or is_previous_repeat):
            jumps.pop()
        else:
            jumps.append((row, size, is_repeat))

    for row, size, is_repeat in jumps:
        if size > MAX_GAP_S * timeline.rate_hz:
            raise RecordingError(
                f"its timestamps jump forward by more than a year at data row {row + 1:,}"
            )
        if size > 0 or is_repeat:
            timeline.discontinuities.append((row, size))
        elif size < 0:
            timeline.backward_jumps.append((row, -size / timeline.rate_hz))
