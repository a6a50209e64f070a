"""Generates the streams of the `nuisances` part, which contain changes of level but no threat.

The changes last for ten minutes or more, so that they also test evidence that accumulates over
that time. docs/benchmarks.md defines them. Levels are relative to the noise, from 10 to 100 Hz.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bench.perimeter.quality import FIRST_SEED
from bench.perimeter.streams import (
    BLOCK_DURATION_S,
    LineFormat,
    Stream,
    compute_noise_band_rms,
    iter_white_noise,
)
from bench.perimeter.threats import RATE_HZ, SPACING_M
from edge.core.stream import Gap
from edge.simulate.forces import apply_peak_filter
from edge.simulate.ground import Ground, sample_log_uniform
from edge.simulate.line import Line
from edge.simulate.line_signals import Geometry, apply_band_pass, synthesise_line_signal

# Trials cycle through each of these. Their lengths are odd, because some generators alternate
# between two variants.
SHORT_LINES = (LineFormat(500, 5.0, 80), LineFormat(250, 1.6, 240), LineFormat(1000, 10.0, 40))
LONG_LINES = (LineFormat(250, 10.0, 240), LineFormat(250, 5.0, 480), LineFormat(1000, 10.0, 240))

START_S = 120
HOLD_DURATION_S = 720
"""The duration of fading and of packet loss, and the time after a sudden change of level."""
BUILD_UP_DURATION_S = 1200
PLATEAU_DURATION_S = 180
"""The time at the final level after a gradual change."""
GAIN_INTERVAL_S = 0.1
"""The time step of the gains, which must be a whole number of samples on each line."""

FADING_CHANNEL_FRACTION = 0.1
RAIN_LEVEL_RANGE_DB = (10, 20)
RAIN_LENGTH_M = 1000
RAIN_EDGE_RANGE_M = (100, 300)
TRAIN_LEVEL_RANGE_DB = (20, 35)
RUSH_HOUR_RISE_DB = 15
REPEATED_STREET_DURATION_S = 1800

ComputeGains = Callable[[np.ndarray], np.ndarray]
"""Maps times in seconds, shaped (time, 1), to amplitude gains, shaped (time, channel or 1)."""


def _select_line(lines: tuple[LineFormat, ...], trial_index: int) -> LineFormat:
    return lines[trial_index % len(lines)]


def _compute_positions_m(line: LineFormat) -> np.ndarray:
    return np.arange(line.channel_count) * line.spacing_m


def _apply_gains(blocks: Iterator[np.ndarray], compute_gains: ComputeGains) -> Iterator[np.ndarray]:
    """Multiply `blocks`, each of `BLOCK_DURATION_S`, by gains that step every `GAIN_INTERVAL_S`."""
    step_count = round(BLOCK_DURATION_S / GAIN_INTERVAL_S)
    for block_index, block in enumerate(blocks):
        times_s = (block_index * step_count + np.arange(step_count)[:, None]) * GAIN_INTERVAL_S
        gains = compute_gains(times_s).astype(np.float32)
        yield (block.reshape(step_count, -1, block.shape[1]) * gains[:, None]).reshape(block.shape)


def _add_modulated_signal(
    rng: np.random.Generator,
    line: LineFormat,
    signal: np.ndarray,
    compute_gains: ComputeGains,
    duration_s: float,
) -> Stream:
    """Add random excerpts of `signal`, shaped (time,), to white noise. A gain of 1 means 0 dB.

    Each channel of each block has its own excerpt, which is much faster than synthesising it.
    """
    gain = compute_noise_band_rms(line.rate_hz) / apply_band_pass(signal, line.rate_hz).std()
    block_samples = BLOCK_DURATION_S * line.rate_hz
    excerpts = sliding_window_view((gain * signal).astype(np.float32), block_samples)

    def iter_excerpts() -> Iterator[np.ndarray]:
        while True:
            yield excerpts[rng.integers(len(excerpts), size=line.channel_count)].T

    noise_blocks = iter_white_noise(rng, line, duration_s)
    return Stream(line, map(np.add, noise_blocks, _apply_gains(iter_excerpts(), compute_gains)))


def generate_fading_stream(rng: np.random.Generator, trial_index: int) -> Stream:
    """Raise the noise of random channels by 6 to 21 dB, with periods of 20 s to 20 minutes."""
    line = _select_line(SHORT_LINES, trial_index)
    is_fading = rng.random(line.channel_count) < FADING_CHANNEL_FRACTION
    depths = is_fading * rng.uniform(1, 10, line.channel_count)
    periods_s = np.array([sample_log_uniform(rng, 20, 1200) for _ in depths])
    phases_cycles = rng.random(line.channel_count)

    def compute_gains(times_s: np.ndarray) -> np.ndarray:
        return 1 + depths * np.sin(np.pi * (times_s / periods_s + phases_cycles)) ** 8

    noise_blocks = iter_white_noise(rng, line, START_S + HOLD_DURATION_S)
    return Stream(line, _apply_gains(noise_blocks, compute_gains))


def generate_gain_step_stream(
    rng: np.random.Generator, trial_index: int, *, is_whole_line: bool
) -> Stream:
    """Step the gain by 6 to 20 dB, upwards in even trials, and restore it after `HOLD_DURATION_S`.

    Unless `is_whole_line`, the step affects a contiguous range of a quarter to half of the line.
    """
    line = _select_line(SHORT_LINES, trial_index)
    step_gain = 10 ** ((-1) ** trial_index * rng.uniform(6, 20) / 20)
    step_channels = round(line.channel_count * (1 if is_whole_line else rng.uniform(0.25, 0.5)))
    first_channel = rng.integers(line.channel_count - step_channels + 1)
    channel_gains = np.ones(line.channel_count)
    channel_gains[first_channel : first_channel + step_channels] = step_gain
    end_s = START_S + HOLD_DURATION_S

    def compute_gains(times_s: np.ndarray) -> np.ndarray:
        return np.where((times_s >= START_S) & (times_s < end_s), channel_gains, 1)

    noise_blocks = iter_white_noise(rng, line, end_s + PLATEAU_DURATION_S)
    return Stream(line, _apply_gains(noise_blocks, compute_gains))


def generate_rain_stream(
    rng: np.random.Generator, trial_index: int, *, is_sudden: bool, is_whole_line: bool
) -> Stream:
    """Add rain, whose amplitude rises linearly over 2 s or over `BUILD_UP_DURATION_S`.

    It covers all of a short line, or `RAIN_LENGTH_M` of a long line with raised-cosine edges.
    """
    line = _select_line(SHORT_LINES if is_whole_line else LONG_LINES, trial_index)
    channel_gains = np.full(line.channel_count, 10 ** (rng.uniform(*RAIN_LEVEL_RANGE_DB) / 20))
    if not is_whole_line:
        positions_m = _compute_positions_m(line)
        distances_m = np.abs(positions_m - rng.uniform(0.35, 0.65) * positions_m[-1])
        edge_fractions = 0.5 + (RAIN_LENGTH_M / 2 - distances_m) / rng.uniform(*RAIN_EDGE_RANGE_M)
        channel_gains *= np.sin(np.pi / 2 * np.clip(edge_fractions, 0, 1)) ** 2

    rise_s = 2 if is_sudden else BUILD_UP_DURATION_S
    duration_s = START_S + (HOLD_DURATION_S if is_sudden else rise_s + PLATEAU_DURATION_S)
    geometry = Geometry(
        ground=Ground.generate_random(rng),
        axial_offsets_m=np.zeros(1),
        sample_count=1 << 20,
        rate_hz=line.rate_hz,
    )
    return _add_modulated_signal(
        rng,
        line,
        signal=synthesise_line_signal(rng, "rain", geometry).waveforms[:, 0],
        compute_gains=lambda times_s: np.clip((times_s - START_S) / rise_s, 0, 1) * channel_gains,
        duration_s=duration_s,
    )


def generate_train_stream(rng: np.random.Generator, trial_index: int) -> Stream:
    """Move a train of 400 to 750 m along a long line at 3 to 8 m/s. Odd trials reverse it."""
    line = _select_line(LONG_LINES, trial_index)
    positions_m = _compute_positions_m(line)[:: (-1) ** trial_index]
    length_m = rng.uniform(400, 750)
    speed_m_s = rng.uniform(3, 8)
    decay_m = rng.uniform(15, 50)
    bogie_spacing_m = rng.uniform(12, 26)
    bogie_depth = rng.uniform(0, 1)
    gain = 10 ** (rng.uniform(*TRAIN_LEVEL_RANGE_DB) / 20) / (1 + bogie_depth)

    def compute_gains(times_s: np.ndarray) -> np.ndarray:
        # The front reaches the line at `START_S`. Offsets are relative to the train's centre.
        centres_m = speed_m_s * (times_s - START_S) - length_m / 2
        offsets_m = (positions_m - centres_m).astype(np.float32)
        distances_m = np.clip(np.abs(offsets_m) - length_m / 2, 0, 20 * decay_m)
        bogie_pattern = np.square(np.square(np.sin(np.pi * offsets_m / bogie_spacing_m)))
        return gain * np.exp(-distances_m / decay_m) * (1 + bogie_depth * bogie_pattern)

    rolling_noise = apply_peak_filter(
        rng.standard_normal(1 << 20), line.rate_hz, peak_hz=rng.uniform(15, 70), sharpness=2
    )
    return _add_modulated_signal(
        rng,
        line,
        signal=rolling_noise,
        compute_gains=compute_gains,
        duration_s=2 * START_S + (positions_m.max() + length_m) / speed_m_s,
    )


def generate_packet_loss_stream(rng: np.random.Generator, trial_index: int) -> Stream:
    """Remove samples from a simulated line, whose hum and drift make each loss a discontinuity.

    Each block of about 1 s loses up to 50 ms of a range of channels with a probability of 0.3, and
    of all channels with a probability of 0.3. An outage of 1 to 20 s starts about every 100 s.
    """
    line = _select_line(SHORT_LINES, trial_index)
    seed = FIRST_SEED + 4000 + trial_index
    scene = Line(line.channel_count, line.spacing_m, line.rate_hz, seed).scene(HOLD_DURATION_S)

    def iter_blocks() -> Iterator[np.ndarray | Gap]:
        blocks = scene.blocks()
        for counts in blocks:
            block = counts.astype(np.float32)
            loss_samples = rng.integers(1, line.rate_hz // 20)
            start_index = rng.integers(len(block))
            loss_times = slice(start_index, start_index + loss_samples)
            loss_draw = rng.random()
            if loss_draw < 0.3:
                first_channel, last_channel = np.sort(rng.integers(line.channel_count, size=2))
                block[loss_times, first_channel : last_channel + 1] = np.nan
            elif loss_draw < 0.6:
                block[loss_times] = np.nan
            yield block
            if rng.random() < 0.01:
                lost_blocks = islice(blocks, int(rng.integers(1, 21)))
                yield Gap(sum(len(lost_block) for lost_block in lost_blocks))

    return Stream(line, iter_blocks())


def generate_repeated_street_stream(rng: np.random.Generator, street: np.ndarray) -> Stream:
    """Loop `street`, shaped (time, channel), from a random sample."""
    line = LineFormat(RATE_HZ, SPACING_M, channel_count=street.shape[1])
    return Stream(line, _iter_looped_blocks(rng, street, REPEATED_STREET_DURATION_S))


def _iter_looped_blocks(
    rng: np.random.Generator, street: np.ndarray, duration_s: float
) -> Iterator[np.ndarray]:
    first_index = rng.integers(len(street))
    block_samples = BLOCK_DURATION_S * RATE_HZ
    for offset in range(0, round(duration_s * RATE_HZ), block_samples):
        yield street.take(first_index + offset + np.arange(block_samples), axis=0, mode="wrap")


def generate_rush_hour_stream(
    rng: np.random.Generator, street: np.ndarray, median_rms: np.ndarray
) -> Stream:
    """Raise the looped `street` by `RUSH_HOUR_RISE_DB` over constant white noise.

    Both start at `median_rms`, with shape (channel,). Without the noise, the rise would be only a
    change of gain.
    """
    line = LineFormat(RATE_HZ, SPACING_M, channel_count=street.shape[1])
    duration_s = START_S + BUILD_UP_DURATION_S + PLATEAU_DURATION_S
    noise_gains = (median_rms / compute_noise_band_rms(RATE_HZ)).astype(np.float32)

    def iter_blocks() -> Iterator[np.ndarray]:
        noise_blocks = iter_white_noise(rng, line, duration_s)
        for block_index, block in enumerate(_iter_looped_blocks(rng, street, duration_s)):
            rise_fraction = (block_index * BLOCK_DURATION_S - START_S) / BUILD_UP_DURATION_S
            gain = 10 ** (RUSH_HOUR_RISE_DB * min(1, max(0, rise_fraction)) / 20)
            yield gain * block + noise_gains * next(noise_blocks)

    return Stream(line, iter_blocks())
