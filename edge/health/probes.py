"""Detects replayed buffers and wrapped phase, from every sample of a few probe channels.

A snapshot covers all channels, but is too short to detect these conditions. To find a replay
without storing minutes of samples, each interval is reduced to a few fingerprints. They are taken
at positions that the samples themselves determine, so a replay reproduces most of them, however it
is aligned with the intervals.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

PROBE_COUNT = 32
# The longest repeating buffer that is detected.
MAX_REPLAY_S = 610.0
FINGERPRINTS_PER_INTERVAL = 4
# A fingerprint is a hash of this many samples. Their value must change at least
# `MIN_VALUE_CHANGES` times, to exclude a match by chance.
FINGERPRINT_SAMPLES = 32
MIN_VALUE_CHANGES = 10
# A probe repeats if this many fingerprints of its last two intervals occurred before.
MIN_MATCH_COUNT = 2
NO_FINGERPRINT = 0
# A stream that repeats the previous stream within this many intervals of its start is a recording
# that is being sent again, unless the previous stream was already repeating.
RESEND_INTERVALS = 3

# The common sizes of one phase cycle: radians, degrees and the ranges of integer types.
SIGNED_WRAP_PERIODS = (2 * math.pi, 360, *(2.0**bit_count for bit_count in range(10, 33)))
UNSIGNED_WRAP_PERIODS = (2 * math.pi, 360, 2.0**16, 2.0**24, 2.0**32)
# The tolerance on each end of a probe's range of values, as a fraction of the period.
WRAP_PERIOD_TOLERANCE = 0.05
# Unwrapping wrapped phase reduces the power of its increments by more than this factor. The same
# is true of hard clipping, which is excluded because its samples stay at the ends of the range.
WRAP_POWER_RATIO = 10.0
MAX_CLIPPED_FRACTION = 0.3
# A probe counts as wrapping for this many intervals.
WRAP_HOLD_INTERVALS = 30

# These are successive powers of an odd constant, which spread every input bit over the hash.
_HASH_FACTORS = np.cumprod(np.full(FINGERPRINT_SAMPLES, 0x9E3779B97F4A7C15, np.uint64))
_ANCHOR_FACTOR = np.uint32(0x9E3779B1)


def select_probe_channels(channel_count: int) -> np.ndarray:
    """Return up to `PROBE_COUNT` evenly spaced channel indices."""
    return np.unique(np.linspace(0, channel_count - 1, PROBE_COUNT).round().astype(int))


def compute_fingerprints(samples: np.ndarray) -> np.ndarray:
    """Hash float32 `samples`, (probe, time), at the anchor of each part of the interval.

    Returns:
        Hashes with shape (probe, FINGERPRINTS_PER_INTERVAL). A pattern that is too short or
        nearly constant gives `NO_FINGERPRINT`.
    """
    probe_count, sample_count = samples.shape
    part_samples = (sample_count - FINGERPRINT_SAMPLES + 1) // FINGERPRINTS_PER_INTERVAL
    if part_samples < 1:
        return np.full((probe_count, FINGERPRINTS_PER_INTERVAL), NO_FINGERPRINT, np.uint64)

    # An anchor is the position at which a hash of three samples is highest.
    bits = samples.view(np.uint32)
    position_count = FINGERPRINTS_PER_INTERVAL * part_samples
    keys = np.zeros((probe_count, position_count), np.uint32)
    for offset in range(3):
        keys += bits[:, offset : offset + position_count]
        keys ^= keys >> 15
        keys *= _ANCHOR_FACTOR
    anchors = keys.reshape(probe_count, FINGERPRINTS_PER_INTERVAL, part_samples).argmax(axis=2)
    anchors += np.arange(0, position_count, part_samples)

    sample_indices = anchors[:, :, None] + np.arange(FINGERPRINT_SAMPLES)
    patterns = bits[np.arange(probe_count)[:, None, None], sample_indices]
    change_counts = (patterns[:, :, 1:] != patterns[:, :, :-1]).sum(axis=2)
    return (patterns @ _HASH_FACTORS) * (change_counts >= MIN_VALUE_CHANGES)


def detect_phase_wraps(samples: np.ndarray) -> np.ndarray:
    """Return whether each probe of `samples`, (probe, time), jumps by a full phase cycle."""
    with np.errstate(all="ignore"):
        min_values = np.fmin.reduce(samples, axis=1)
        max_values = np.fmax.reduce(samples, axis=1)
        is_signed_cycle = _matches_period(
            min_values, max_values, SIGNED_WRAP_PERIODS, start_fraction=-0.5
        )
        is_unsigned_cycle = _matches_period(
            min_values, max_values, UNSIGNED_WRAP_PERIODS, start_fraction=0
        )
        is_wrapping = is_signed_cycle | is_unsigned_cycle
        if is_wrapping.any():
            is_wrapping[is_wrapping] = _has_phase_wraps(
                samples[is_wrapping], min_values[is_wrapping, None], max_values[is_wrapping, None]
            )
    return is_wrapping


@dataclass
class ProbeHistory:
    """The fingerprints and phase wraps of recent intervals. Every field is an array."""

    probe_channels: np.ndarray
    fingerprints: np.ndarray
    """A ring buffer with shape (probe, interval * FINGERPRINTS_PER_INTERVAL)."""
    match_counts: np.ndarray
    """The number of fingerprints of the previous interval that occurred before, (probe,)."""
    wrap_hold_counts: np.ndarray
    """The number of intervals for which each probe still counts as wrapping, (probe,)."""
    interval_count: np.ndarray
    """The number of intervals so far. Like the next two fields, it has no axes."""
    stream_start_count: np.ndarray
    """The value of `interval_count` when the current stream started."""
    is_repeating: np.ndarray
    """Whether any probe repeated in the last interval, or at the end of the previous stream."""

    @staticmethod
    def create_empty(channel_count: int, interval_s: float) -> "ProbeHistory":
        """Create a history that holds `MAX_REPLAY_S` of intervals of `interval_s`."""
        probe_channels = select_probe_channels(channel_count)
        probe_count = len(probe_channels)
        capacity = math.ceil(MAX_REPLAY_S / interval_s) * FINGERPRINTS_PER_INTERVAL
        return ProbeHistory(
            probe_channels=probe_channels,
            fingerprints=np.full((probe_count, capacity), NO_FINGERPRINT, np.uint64),
            match_counts=np.zeros(probe_count, int),
            wrap_hold_counts=np.zeros(probe_count, int),
            interval_count=np.array(0),
            stream_start_count=np.array(0),
            is_repeating=np.array(False),
        )

    def start_stream(self, stored_arrays: Mapping[str, np.ndarray]) -> None:
        """Start a stream, and continue from the fields in `stored_arrays` if they match it."""
        field_arrays = vars(self)
        is_compatible = all(
            name in stored_arrays
            and (stored_arrays[name].shape, stored_arrays[name].dtype) == (array.shape, array.dtype)
            for name, array in field_arrays.items()
        )
        if is_compatible and np.array_equal(stored_arrays["probe_channels"], self.probe_channels):
            field_arrays.update({name: stored_arrays[name].copy() for name in field_arrays})
        self.stream_start_count[...] = self.interval_count
        self.wrap_hold_counts[:] = 0

    def detect_repeats(self, fingerprints: np.ndarray) -> np.ndarray:
        """Store one interval's `fingerprints`, and return whether each channel repeats."""
        offset = int(self.interval_count) * FINGERPRINTS_PER_INTERVAL
        is_defined = fingerprints != NO_FINGERPRINT
        is_match = (fingerprints[:, :, None] == self.fingerprints[:, None, :offset]).any(axis=2)
        match_counts = (is_match & is_defined).sum(axis=1)

        is_new_stream = self.interval_count - self.stream_start_count < RESEND_INTERVALS
        if is_new_stream and match_counts.any() and not self.is_repeating:
            self.fingerprints[:] = NO_FINGERPRINT
            match_counts[:] = 0

        is_repeated = match_counts + self.match_counts >= MIN_MATCH_COUNT
        self.match_counts = match_counts
        self.is_repeating[...] = is_repeated.any() or (is_new_stream and self.is_repeating)
        self.interval_count += 1
        offset %= self.fingerprints.shape[1]
        self.fingerprints[:, offset : offset + FINGERPRINTS_PER_INTERVAL] = fingerprints

        channel_count = self.probe_channels[-1] + 1
        is_varying = is_defined.any(axis=1)
        if not (is_repeated & is_varying).any():
            return np.zeros(channel_count, bool)
        # Give each channel the result of the nearest probe that varies.
        varying_channels = self.probe_channels[is_varying]
        return np.interp(np.arange(channel_count), varying_channels, is_repeated[is_varying]) >= 0.5

    def detect_wrapping(self, has_wraps: np.ndarray) -> bool:
        """Add one interval's `has_wraps`, and return whether two probes, or the only one, wrap."""
        self.wrap_hold_counts = np.where(has_wraps, WRAP_HOLD_INTERVALS, self.wrap_hold_counts - 1)
        wrapping_count = int(np.count_nonzero(self.wrap_hold_counts > 0))
        return wrapping_count >= min(2, len(self.probe_channels))


def _matches_period(
    min_values: np.ndarray,
    max_values: np.ndarray,
    periods: tuple[float, ...],
    start_fraction: float,
) -> np.ndarray:
    """Return whether each probe's range of values spans one of `periods`, with shape (probe,).

    The range must start at `start_fraction` times the period.
    """
    start_errors = min_values[:, None] / periods - start_fraction
    end_errors = max_values[:, None] / periods - start_fraction - 1
    errors = np.array([start_errors, end_errors])
    return (np.abs(errors) < WRAP_PERIOD_TOLERANCE).all(axis=0).any(axis=1)


def _has_phase_wraps(
    samples: np.ndarray, min_values: np.ndarray, max_values: np.ndarray
) -> np.ndarray:
    """Return whether each probe of `samples` wraps between its limits, shaped (probe, 1)."""
    increments_cycles = np.diff(samples / (max_values - min_values))
    increments_cycles[np.isnan(increments_cycles)] = 0
    unwrapped_power = np.square(increments_cycles - np.rint(increments_cycles)).sum(axis=1)
    is_smoother = np.square(increments_cycles).sum(axis=1) > WRAP_POWER_RATIO * unwrapped_power
    if not is_smoother.any():
        return is_smoother
    clipped_fractions = ((samples == min_values) | (samples == max_values)).mean(axis=1)
    return is_smoother & (clipped_fractions < MAX_CLIPPED_FRACTION)
