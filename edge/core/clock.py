"""Formats and parses timestamps, and determines whether the wall clock can be trusted.

A board without a battery-backed real-time clock (RTC) may boot with a stale time, and any wall
clock may be stepped. Schedules and suppressions must not depend on such a time.
"""

import ctypes
import platform
import re
import sys
import time
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone, tzinfo
from functools import cache
from pathlib import Path
from typing import NamedTuple

# A larger change in the offset between wall time and uptime counts as a clock step.
CLOCK_STEP_THRESHOLD_S = 5.0
# The wall clock is untrusted for at least this long after a step.
SETTLING_TIME_S = 600.0
# The wall clock must agree this closely with the RTC, or with a stored reading from the same boot.
RTC_TOLERANCE_S = 120.0
# adjtimex(2) returns this value while the clock is unsynchronised.
TIME_ERROR = 5
# This exceeds the size of `struct timex`, the argument of adjtimex(2).
TIMEX_BYTES = 512
_EPOCH = datetime.fromtimestamp(0, timezone.utc)
# `datetime.fromisoformat` is not used, because its grammar depends on the Python version, and it
# discards nanoseconds.
_TIME_PATTERN = re.compile(
    r"""
    (?P<year>\d{4}) (?P<dash>-?)
    (?: (?P<month>\d\d) (?P=dash) (?P<day>\d\d) | W (?P<week>\d\d) (?:(?P=dash) (?P<weekday>\d))? )
    (?:
        # The time is matched lazily, so that a sign after the date starts an offset if it can.
        \D (?P<hour>\d\d)
        (?: (?P<colon>:?) (?P<minute>\d\d)
            (?: (?P=colon) (?P<second>\d\d) (?: [.,:]? (?P<fraction>\d+) | \. )? )?
        )?
    )??
    [ ]?
    (?P<offset>
        Z | UTC | (?:UTC)? (?P<sign>[+-]) (?P<offset_hours>\d?\d) :?
        (?: (?P<offset_minutes>\d\d)
            (?: :? (?P<offset_seconds>\d\d) (?: [.,] (?P<offset_fraction>\d+) )? )?
        )?
    )?
    """,
    re.VERBOSE | re.ASCII,
)


def format_utc_time(unix_s: float) -> str:
    """Format Unix time `unix_s` as ISO 8601 in UTC, such as "2027-03-01T12:00:00.000Z"."""
    utc_time = _EPOCH + timedelta(seconds=unix_s)
    return utc_time.isoformat("T", "milliseconds").replace("+00:00", "Z")


def parse_time_ns(text: str, default_time_zone: tzinfo = timezone.utc) -> int:
    """Convert the ISO 8601 timestamp `text` to Unix time in nanoseconds.

    The date is a calendar date or a week date, in the basic or the extended format. Any character
    except a digit can separate it from the optional time. The UTC offset may also be written as in
    "UTC", "+2" or " UTC+0530". `default_time_zone` applies if `text` has no offset.

    Raises:
        ValueError: `text` is malformed, or one of its fields is out of range.
    """
    match = _TIME_PATTERN.fullmatch(text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not an ISO 8601 time, such as 2027-03-01T12:00:00Z")

    fraction_ns = _parse_fraction_ns(match["fraction"])
    try:
        local_time = _build_local_time(match)
        if not match["offset"]:
            return _compute_unix_ns(local_time, default_time_zone) + fraction_ns
        return _compute_unix_ns(local_time, timezone.utc) + fraction_ns - _parse_offset_ns(match)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a valid time: {error}") from error


def parse_time(text: str, default_time_zone: tzinfo = timezone.utc) -> float:
    """Convert `text` to Unix time in seconds, as `parse_time_ns` does to nanoseconds.

    Raises:
        ValueError: `text` is malformed, or its year is outside 1970 to 8999.
    """
    unix_ns = parse_time_ns(text, default_time_zone)
    if not 1970 <= int(text.strip()[:4]) < 9000:
        raise ValueError(f"the time {text} is out of range; expected a year from 1970 to 8999")
    return unix_ns / 10**9


def _build_local_time(match: re.Match[str]) -> datetime:
    """Return the naive time, in whole seconds, of a `match` of `_TIME_PATTERN`."""
    year = int(match["year"])
    if match["week"]:
        day = date.fromisocalendar(year, int(match["week"]), int(match["weekday"] or 1))
    else:
        day = date(year, int(match["month"]), int(match["day"]))
    midnight = datetime(day.year, day.month, day.day)

    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    if (hour, minute, second, _parse_fraction_ns(match["fraction"])) == (24, 0, 0, 0):
        return midnight + timedelta(days=1)
    return midnight.replace(hour=hour, minute=minute, second=second)


def _parse_offset_ns(match: re.Match[str]) -> int:
    """Return the UTC offset of a `match` of `_TIME_PATTERN`."""
    hours, minutes, seconds = (
        int(match[f"offset_{unit}"] or 0) for unit in ("hours", "minutes", "seconds")
    )
    offset_s = 3600 * hours + 60 * minutes + seconds
    if offset_s >= 24 * 3600:
        raise ValueError("the UTC offset must be less than 24 hours")
    offset_ns = offset_s * 10**9 + _parse_fraction_ns(match["offset_fraction"])
    return -offset_ns if match["sign"] == "-" else offset_ns


def _parse_fraction_ns(digits: str | None) -> int:
    """Convert the `digits` of a fraction of a second to nanoseconds, rounding down."""
    return int((digits or "")[:9].ljust(9, "0"))


def _compute_unix_ns(local_time: datetime, time_zone: tzinfo) -> int:
    return (local_time.replace(tzinfo=time_zone) - _EPOCH) // timedelta(microseconds=1) * 1000


@cache
def _read_boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


class Clocks:
    """The operating system's clocks. Tests substitute a subclass."""

    def get_wall_time_s(self) -> float:
        """Return Unix time, which may be stale or stepped."""
        return time.time()

    def get_monotonic_time_s(self) -> float:
        """Return the monotonic time, which timers use."""
        return time.monotonic()

    def get_uptime_s(self) -> float:
        """Return the time since boot, which is never stepped and is common to all processes."""
        return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

    def get_boot_id(self) -> str:
        """Return the kernel's identifier for this boot, or "" if it is unavailable."""
        return _read_boot_id()

    def is_synchronised(self) -> bool:
        """Return whether the Linux kernel reports that the wall clock is synchronised."""
        timex_buffer = ctypes.create_string_buffer(TIMEX_BYTES)
        if sys.platform != "linux":
            return False
        return ctypes.CDLL(None).adjtimex(timex_buffer) not in (-1, TIME_ERROR)

    def has_battery_backed_rtc(self) -> bool:
        """Return whether an RTC maintained the time while the machine was powered off.

        Every x86-64 PC is assumed to have one. On other machines, the RTC must agree with the wall
        clock to within `RTC_TOLERANCE_S`.
        """
        with suppress(OSError, ValueError):
            rtc_time_s = int(Path("/sys/class/rtc/rtc0/since_epoch").read_text())
            if abs(rtc_time_s - time.time()) < RTC_TOLERANCE_S:
                return True
        return platform.machine() == "x86_64"


class ClockReading(NamedTuple):
    """A simultaneous reading of Unix time and uptime.

    The `uptime_s` values of two readings are comparable only if their `boot_id` is equal.
    """

    wall_s: float
    uptime_s: float
    boot_id: str


class WallClock:
    """Provides the wall time only while it can be trusted.

    The time is trusted if the kernel reports synchronisation, or if a battery-backed RTC supplied
    it and it is consistent with `last_reading`. After a clock step, it is untrusted until
    `SETTLING_TIME_S` has elapsed and the kernel has reported synchronisation.

    Args:
        clocks: The clocks to read.
        last_reading: The latest reading that an earlier process stored, if any.
        trust_clock: Whether to treat the clock as synchronised, for a site that does not use
            network time to set it.
    """

    def __init__(
        self, clocks: Clocks, last_reading: ClockReading | None, trust_clock: bool = False
    ) -> None:
        self.clocks = clocks
        self._should_assume_synchronised = trust_clock
        now = self.read_clocks()
        self._offset_s = now.wall_s - now.uptime_s
        self._settled_uptime_s = 0.0

        self._has_valid_time = clocks.has_battery_backed_rtc()
        if last_reading and last_reading.boot_id == now.boot_id:
            last_offset_s = last_reading.wall_s - last_reading.uptime_s
            self._has_valid_time &= abs(last_offset_s - self._offset_s) < RTC_TOLERANCE_S
        elif last_reading:
            self._has_valid_time &= last_reading.wall_s < now.wall_s

    def read_clocks(self) -> ClockReading:
        """Return the current reading, whether or not its wall time is trusted."""
        return ClockReading(
            wall_s=self.clocks.get_wall_time_s(),
            uptime_s=self.clocks.get_uptime_s(),
            boot_id=self.clocks.get_boot_id(),
        )

    def get_trusted_time_s(self) -> float | None:
        """Return Unix time, or None while the wall clock is untrusted.

        Call this frequently, because it detects a step by comparison with the previous call.
        """
        wall_s = self.clocks.get_wall_time_s()
        uptime_s = self.clocks.get_uptime_s()
        offset_s = wall_s - uptime_s
        if abs(offset_s - self._offset_s) > CLOCK_STEP_THRESHOLD_S:
            self._has_valid_time = False
            self._settled_uptime_s = uptime_s + SETTLING_TIME_S
        self._offset_s = offset_s

        if not self._has_valid_time:
            self._has_valid_time = self._should_assume_synchronised or self.clocks.is_synchronised()
        return wall_s if self._has_valid_time and uptime_s >= self._settled_uptime_s else None
