"""Summarises a stream for the health checks, once in each interval of about one second.

The intervals start at fixed sample indices, and each summary depends only on its own interval. The
chunks of an archive can therefore be sampled independently.
"""

from typing import NamedTuple

import numpy as np

from edge.health.probes import compute_fingerprints, detect_phase_wraps, select_probe_channels
from edge.health.snapshot import SnapshotStatistics, measure_snapshot

# The interval is slightly under 1 s, so that a dropout that recurs every second cannot always fall
# between snapshots.
INTERVAL_S = 0.93
# This limit applies to the product of a snapshot's sample count and channel count.
MAX_SNAPSHOT_VALUES = 1 << 19
MIN_SNAPSHOT_SAMPLES = 24
MAX_SNAPSHOT_SAMPLES = 512
MAX_SNAPSHOT_S = 0.25


class HealthSample(NamedTuple):
    """The summary of one interval."""

    end_s: float
    """The stream time at which the interval ends."""
    received_s: float
    """The duration of the samples in the interval, which excludes any gaps."""
    snapshot: SnapshotStatistics
    """The statistics of the interval's first samples, on every channel."""
    fingerprints: np.ndarray
    """The result of `compute_fingerprints` for the probe channels."""
    has_wraps: np.ndarray
    """The result of `detect_phase_wraps` for the probe channels."""


def compute_interval_samples(rate_hz: float) -> int:
    """Return the length of an interval in a stream at `rate_hz`."""
    return max(2 * MIN_SNAPSHOT_SAMPLES, round(INTERVAL_S * rate_hz))


def compute_snapshot_samples(rate_hz: float, channel_count: int) -> int:
    """Return the length of a snapshot in a stream of this rate and channel count."""
    limits = (MAX_SNAPSHOT_VALUES / channel_count, MAX_SNAPSHOT_S * rate_hz, MAX_SNAPSHOT_SAMPLES)
    return max(MIN_SNAPSHOT_SAMPLES, int(min(limits)))


class HealthSampler:
    """Converts the blocks of one stream to health samples.

    Args:
        rate_hz: The stream's sample rate.
        channel_count: The stream's channel count.
        is_wrapped_phase: Whether the stream is declared as wrapped phase, so that wraps are normal.
        start_s: The stream time of sample index 0.
        start_index: The sample index of the first sample that will be pushed.
    """

    def __init__(
        self,
        rate_hz: float,
        channel_count: int,
        is_wrapped_phase: bool,
        start_s: float = 0.0,
        start_index: int = 0,
    ) -> None:
        self._rate_hz = rate_hz
        self._is_wrapped_phase = is_wrapped_phase
        self._start_s = start_s
        self._next_index = start_index
        self._interval_samples = compute_interval_samples(rate_hz)
        self._snapshot_samples = compute_snapshot_samples(rate_hz, channel_count)
        self._probe_channels = select_probe_channels(channel_count)
        self._snapshot_parts: list[np.ndarray] = []
        self._probe_parts: list[np.ndarray] = []
        self._received_count = 0

    def push(self, strain_rate: np.ndarray, raw_samples: np.ndarray) -> list[HealthSample]:
        """Append one block, and return a sample for each interval that it completes.

        Args:
            strain_rate: The block after its conversion, with shape (time, channel).
            raw_samples: The same block as it was received.
        """
        health_samples = []
        offset = 0
        while offset < len(raw_samples):
            remaining_count = self._interval_samples - self._next_index % self._interval_samples
            rows = slice(offset, offset + remaining_count)
            missing_count = self._snapshot_samples - self._received_count
            if missing_count > 0:
                self._snapshot_parts.append(strain_rate[rows][:missing_count].copy())
            probe_samples = raw_samples[rows].take(self._probe_channels, axis=1)
            self._probe_parts.append(probe_samples)

            offset += len(probe_samples)
            self._received_count += len(probe_samples)
            health_samples += self.skip(len(probe_samples))
        return health_samples

    def skip(self, sample_count: int) -> list[HealthSample]:
        """Advance by `sample_count` time steps, and return the sample of a completed interval."""
        stop_index = (self._next_index // self._interval_samples + 1) * self._interval_samples
        self._next_index += sample_count
        if self._next_index < stop_index:
            return []

        health_samples = []
        if self._received_count >= MIN_SNAPSHOT_SAMPLES:
            health_samples.append(self._measure_interval(stop_index))
        self._snapshot_parts = []
        self._probe_parts = []
        self._received_count = 0
        return health_samples

    def _measure_interval(self, stop_index: int) -> HealthSample:
        with np.errstate(over="ignore"):
            probe_samples = np.concatenate(self._probe_parts).T.astype(np.float32, order="C")
        has_wraps = np.zeros(len(probe_samples), bool)
        if not self._is_wrapped_phase:
            has_wraps = detect_phase_wraps(probe_samples)
        return HealthSample(
            end_s=self._start_s + stop_index / self._rate_hz,
            received_s=self._received_count / self._rate_hz,
            snapshot=measure_snapshot(np.concatenate(self._snapshot_parts)),
            fingerprints=compute_fingerprints(probe_samples),
            has_wraps=has_wraps,
        )
