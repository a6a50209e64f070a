"""Generates long streams one block at a time, and runs a new detector on them.

Samples are generated on demand, so memory use does not depend on a stream's duration, and a trial
that stops at its first detection does not compute the remaining samples.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bench.harness.rows import Row
from bench.perimeter.quality import TimedAlarm, iter_timed_alarms
from bench.perimeter.threats import EXCAVATION_LABELS
from edge import Detector, Model
from edge.core.stream import Gap
from edge.simulate.line_signals import LEVEL_BAND_HZ

BLOCK_DURATION_S = 5
PUSH_INTERVAL_S = 1.0
"""The resolution of the delays that are measured on a stream."""


class LineFormat(NamedTuple):
    """The sampling of a line in time and in distance."""

    rate_hz: int
    spacing_m: float
    channel_count: int


class Stream(NamedTuple):
    """The input of one trial. It can be consumed only once."""

    line: LineFormat
    blocks: Iterable[np.ndarray | Gap]
    """Consecutive float32 arrays with shape (time, channel), and the gaps between them."""

    def iter_alarms(self, model: Model) -> Iterator[TimedAlarm]:
        """Run a new detector for `model`, and lazily yield its alarm reports."""
        detector = Detector(model, self.line.rate_hz, self.line.channel_count, self.line.spacing_m)
        return iter_timed_alarms(detector, self.blocks, PUSH_INTERVAL_S)


def create_trial_rng(set_name: str, trial_index: int) -> np.random.Generator:
    """Return a generator that depends on no other trial, so that trials can run in any process."""
    return np.random.default_rng([zlib.crc32(set_name.encode()), trial_index])


def iter_white_noise(
    rng: np.random.Generator, line: LineFormat, duration_s: float
) -> Iterator[np.ndarray]:
    """Yield noise with unit RMS, in blocks of `BLOCK_DURATION_S` with shape (time, channel).

    `duration_s` is rounded up to a whole number of blocks.
    """
    for _ in np.arange(0, duration_s, BLOCK_DURATION_S):
        yield rng.standard_normal((BLOCK_DURATION_S * line.rate_hz, line.channel_count), np.float32)


def compute_noise_band_rms(rate_hz: float, band_hz: tuple[float, float] = LEVEL_BAND_HZ) -> float:
    """Return the RMS in `band_hz` of white noise whose broadband RMS is 1."""
    return float(np.sqrt((band_hz[1] - band_hz[0]) / (rate_hz / 2)))


def count_excavation_alarms(timed_alarms: Iterable[TimedAlarm]) -> int:
    """Count the separate `digging` and `machinery` alarms, at any position."""
    return sum(
        alarm.state == "start" and alarm.label in EXCAVATION_LABELS for _, alarm in timed_alarms
    )


def report_detections(
    row_label: str, delays_s: Sequence[float | None], data_description: str, min_percent: float
) -> Iterator[Row]:
    """Yield the detection rate and the median delay. A missed trial has a delay of None."""
    detected_delays_s = [delay_s for delay_s in delays_s if delay_s is not None]
    yield Row(
        what=f"{row_label}, detected in {len(delays_s)} trials",
        value=100 * len(detected_delays_s) / len(delays_s),
        unit="%",
        data=data_description,
        at_least=min_percent,
    )
    if detected_delays_s:
        yield Row("  median delay", np.median(detected_delays_s), "s", data_description)
