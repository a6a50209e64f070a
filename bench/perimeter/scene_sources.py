"""Generates the trials of the `scenes` part, each of which is one source on white noise.

These sources are sparser, slower, wider, narrower or higher in frequency than those of the threat
suite. docs/benchmarks.md defines them. The noise has unit RMS, and every detail that a definition
leaves open varies between trials, so that a model cannot depend on it.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness.duty_cycle import generate_duty_cycle
from bench.perimeter.streams import LineFormat, Stream, compute_noise_band_rms, iter_white_noise
from bench.perimeter.threats import (
    ACTIVITY_DURATION_S,
    CHANNEL_OFFSETS,
    RADIUS_CHANNELS,
    ThreatSuite,
    apply_response,
    generate_engine_force,
    scale_scene,
    synthesise_blow_sequence,
)
from bench.perimeter.trials import MATCH_TOLERANCE_M, MATCH_TOLERANCE_S, GroundTruth
from edge.core.errors import DataError
from edge.simulate.line_signals import apply_band_pass, compute_peak_rms
from edge.simulate.noise import normalise_rms
from edge.simulate.scene import Patch, add_patches

START_S = 60
LINE_LENGTH_RANGE_M = (160, 320)
CELL_M = 5

SPARSE_DURATION_S = 400
SPARSE_LEVEL_DB = 25
INTERMITTENT_DURATION_S = 300
INTERMITTENT_LEVEL_DB = 25
RAMP_START_DB = -5
RAMP_END_DB = 30
RAMP_DB_PER_MINUTE = 1

WIDE_LINE_LENGTH_M = 2400
WIDE_DECAY_M = 200
WIDE_TOLERANCE_M = 100
WIDE_LEVEL_DB = 30

HIGH_BAND_HZ = (220, 440)
HIGH_BAND_RATE_HZ = 2000
HIGH_BAND_DECAY_M = 8
HIGH_BAND_LEVEL_DB = 20
BURST_DURATION_S = 0.065
BURST_INTERVAL_S = 2

NARROW_WIDTH_RANGE_M = (3, 5)
NARROW_LEVEL_DB = 15

FIBRE_RATE_HZ = 1000
FIBRE_SPACING_M = 1.25
FIBRE_NOISE_BAND_HZ = (8, 94)


class SceneTrial(NamedTuple):
    """A stream that contains one source, and that source's position and times."""

    stream: Stream
    truth: GroundTruth


class Placement(NamedTuple):
    """A line, and the channel on which a source is centred."""

    line: LineFormat
    channel: int


def count_cell_channels(spacing_m: float) -> int:
    """Return the number of channels, and therefore of source offsets, in a cell of `CELL_M`."""
    return max(1, round(CELL_M / spacing_m))


def _draw_placement(
    rng: np.random.Generator, rate_hz: int, spacing_m: float, trial_index: int
) -> Placement:
    """Draw a short line and a cell in it. The offset within the cell cycles with `trial_index`."""
    cell_channels = count_cell_channels(spacing_m)
    cell_count = round(rng.uniform(*LINE_LENGTH_RANGE_M) / (cell_channels * spacing_m))
    cell_index = int(rng.integers(RADIUS_CHANNELS, cell_count - RADIUS_CHANNELS))
    line = LineFormat(rate_hz, spacing_m, channel_count=cell_count * cell_channels)
    return Placement(line, channel=cell_index * cell_channels + trial_index % cell_channels)


def _build_trial(
    rng: np.random.Generator,
    placement: Placement,
    patches: Iterable[Patch],
    duration_s: float,
    tolerance_m: float = MATCH_TOLERANCE_M,
) -> SceneTrial:
    """Add `patches`, which last for `duration_s` from `START_S`, to white noise."""
    truth = GroundTruth(
        channel=placement.channel,
        spacing_m=placement.line.spacing_m,
        start_s=START_S,
        end_s=START_S + duration_s,
        tolerance_m=tolerance_m,
    )
    noise_blocks = iter_white_noise(rng, placement.line, truth.end_s + MATCH_TOLERANCE_S)
    return SceneTrial(Stream(placement.line, add_patches(noise_blocks, patches)), truth)


def _make_patch(placement: Placement, scene: np.ndarray, offset_samples: int = 0) -> Patch:
    """Centre `scene`, shaped (time, channel), on the source, `offset_samples` after `START_S`."""
    return Patch(
        start_index=START_S * placement.line.rate_hz + offset_samples,
        first_channel=placement.channel - scene.shape[1] // 2,
        waveforms=scene.astype(np.float32),
    )


def _scale_to_level(scene: np.ndarray, level_db: float, rate_hz: int) -> np.ndarray:
    """Scale `scene` so that its strongest 0.25 s is `level_db` above the noise in 10 to 100 Hz."""
    return scale_scene(scene, compute_noise_band_rms(rate_hz) * 10 ** (level_db / 20), rate_hz)


def generate_sparse_trial(
    rng: np.random.Generator, trial_index: int, suite: ThreatSuite
) -> SceneTrial:
    """Repeat one blow every 25 to 60 s. Odd trials draw that interval again for every blow."""
    placement = _draw_placement(rng, suite.rate_hz, suite.spacing_m, trial_index)
    interval_count = SPARSE_DURATION_S // 20
    nominal_intervals_s = rng.uniform(25, 60, interval_count if trial_index % 2 else 1)
    scene = synthesise_blow_sequence(
        blow=suite.draw_blow(rng),
        intervals_s=nominal_intervals_s * rng.uniform(0.85, 1.15, interval_count),
        rng=rng,
        rate_hz=suite.rate_hz,
        duration_s=SPARSE_DURATION_S,
    )
    patch = _make_patch(placement, _scale_to_level(scene, SPARSE_LEVEL_DB, suite.rate_hz))
    return _build_trial(rng, placement, [patch], SPARSE_DURATION_S)


def _build_engine_trial(
    rng: np.random.Generator, trial_index: int, suite: ThreatSuite, gains: np.ndarray
) -> SceneTrial:
    """Modulate an engine by `gains`, with shape (time,), in which 1 is a level of 0 dB."""
    rate_hz = suite.rate_hz
    placement = _draw_placement(rng, rate_hz, suite.spacing_m, trial_index)
    duration_s = len(gains) // rate_hz
    blow = suite.draw_blow(rng)
    force = generate_engine_force(rng, rate_hz, duration_s)

    chunk_samples = ACTIVITY_DURATION_S * rate_hz
    steady_signal = apply_response(force[:chunk_samples], blow[:, [RADIUS_CHANNELS]])[:, 0]
    unit_gain = compute_noise_band_rms(rate_hz) / compute_peak_rms(steady_signal, rate_hz)
    force = (force * gains * unit_gain).astype(np.float32)

    # The patches overlap by the length of `blow`, so their sum is the convolution of all `force`.
    patches = (
        _make_patch(placement, apply_response(force[offset:][:chunk_samples], blow), offset)
        for offset in range(0, len(force), chunk_samples)
    )
    return _build_trial(rng, placement, patches, duration_s)


def generate_intermittent_trial(
    rng: np.random.Generator, trial_index: int, suite: ThreatSuite
) -> SceneTrial:
    """Run an engine for 3 to 10 s between pauses of 20 to 35 s. Odd trials draw every cycle."""
    is_running = generate_duty_cycle(
        rng,
        run_range_s=(3, 10),
        pause_range_s=(20, 35),
        duration_s=INTERMITTENT_DURATION_S,
        rate_hz=suite.rate_hz,
        is_periodic=trial_index % 2 == 0,
    )
    gains = is_running * 10 ** (INTERMITTENT_LEVEL_DB / 20)
    return _build_engine_trial(rng, trial_index, suite, gains)


def generate_ramp_trial(
    rng: np.random.Generator, trial_index: int, suite: ThreatSuite
) -> SceneTrial:
    """Raise an engine's level from `RAMP_START_DB` to `RAMP_END_DB` at `RAMP_DB_PER_MINUTE`."""
    duration_s = 60 * (RAMP_END_DB - RAMP_START_DB) // RAMP_DB_PER_MINUTE
    levels_db = np.linspace(RAMP_START_DB, RAMP_END_DB, duration_s * suite.rate_hz)
    return _build_engine_trial(rng, trial_index, suite, gains=10 ** (levels_db / 20))


def generate_wide_trial(
    rng: np.random.Generator, trial_index: int, suite: ThreatSuite
) -> SceneTrial:
    """Spread an engine over a line of `WIDE_LINE_LENGTH_M`, decaying over `WIDE_DECAY_M`.

    In even trials, all channels have the same waveform. In odd trials, each channel has a random
    circular time shift, which makes the engine's noise and its tones' phases independent.
    """
    channel_count = round(WIDE_LINE_LENGTH_M / suite.spacing_m)
    line = LineFormat(suite.rate_hz, suite.spacing_m, channel_count)
    channel = round(rng.uniform(0.3, 0.7) * channel_count)
    engine = suite.generate_scene(rng, "engine")[:, [RADIUS_CHANNELS]]
    engine = _scale_to_level(engine, WIDE_LEVEL_DB, suite.rate_hz)
    engine = engine[: ACTIVITY_DURATION_S * suite.rate_hz].astype(np.float32)

    if trial_index % 2:
        shifts = rng.integers(len(engine), size=channel_count)
        engine = np.stack([np.roll(engine[:, 0], shift) for shift in shifts]).T
    distances_m = np.abs(np.arange(channel_count) - channel) * suite.spacing_m
    waveforms = engine * np.exp(-distances_m / WIDE_DECAY_M).astype(np.float32)
    return _build_trial(
        rng,
        placement=Placement(line, channel),
        patches=[Patch(START_S * suite.rate_hz, first_channel=0, waveforms=waveforms)],
        duration_s=ACTIVITY_DURATION_S,
        tolerance_m=WIDE_TOLERANCE_M,
    )


def generate_high_band_trial(
    rng: np.random.Generator, trial_index: int, spacing_m: float, *, has_bursts: bool
) -> SceneTrial:
    """Add noise in `HIGH_BAND_HZ`, whose RMS while it is on is `HIGH_BAND_LEVEL_DB`.

    All channels have the same waveform in even trials, and independent ones in odd trials.
    """
    rate_hz = HIGH_BAND_RATE_HZ
    placement = _draw_placement(rng, rate_hz, spacing_m, trial_index)
    radius_channels = RADIUS_CHANNELS * count_cell_channels(spacing_m)
    distances_m = np.abs(np.arange(-radius_channels, radius_channels + 1)) * spacing_m
    gains = 10 ** (HIGH_BAND_LEVEL_DB / 20) * np.exp(-distances_m / HIGH_BAND_DECAY_M)

    sample_count = ACTIVITY_DURATION_S * rate_hz
    noise = rng.standard_normal((sample_count, len(gains) if trial_index % 2 else 1), np.float32)
    noise = normalise_rms(apply_band_pass(noise, rate_hz, HIGH_BAND_HZ))
    if has_bursts:
        noise[np.arange(sample_count) / rate_hz % BURST_INTERVAL_S >= BURST_DURATION_S] = 0
    patch = _make_patch(placement, noise * gains.astype(np.float32))
    return _build_trial(rng, placement, [patch], ACTIVITY_DURATION_S)


def generate_narrow_trial(
    rng: np.random.Generator, trial_index: int, suite: ThreatSuite, *, is_engine: bool
) -> SceneTrial:
    """Confine an engine, or a blow every 1.5 to 3 s, to a Gaussian profile along the line.

    The profile's full width at half power is drawn from `NARROW_WIDTH_RANGE_M`.
    """
    placement = _draw_placement(rng, suite.rate_hz, suite.spacing_m, trial_index)
    width_m = rng.uniform(*NARROW_WIDTH_RANGE_M)
    distances_m = (CHANNEL_OFFSETS + rng.uniform(-0.5, 0.5)) * suite.spacing_m
    profile = 2 ** (-2 * np.square(distances_m / width_m))

    blow = suite.draw_blow(rng)
    if is_engine:
        scene = apply_response(generate_engine_force(rng, suite.rate_hz), blow)
    else:
        intervals_s = rng.uniform(1.5, 3, ACTIVITY_DURATION_S)
        scene = synthesise_blow_sequence(blow, intervals_s, rng, rate_hz=suite.rate_hz)
    scene = _scale_to_level(scene * (profile / scene.std(axis=0)), NARROW_LEVEL_DB, suite.rate_hz)
    return _build_trial(rng, placement, [_make_patch(placement, scene)], ACTIVITY_DURATION_S)


def load_fibre_clips(data_directory: Path, class_name: str) -> np.ndarray:
    """Return one class of hust/test without DC offsets, with shape (clip, time, channel).

    Raises:
        DataError: If the class has no clips.
    """
    pattern = f"hust/test/{class_name}/*.npy"
    paths = sorted(data_directory.glob(pattern))
    if not paths:
        raise DataError(f"{data_directory}: no file matches {pattern}; expected at least one")
    clips = np.stack([np.load(path) for path in paths])
    return clips - clips.mean(axis=1, keepdims=True)


def generate_fibre_trial(
    rng: np.random.Generator, trial_index: int, clips: np.ndarray, *, has_pauses: bool
) -> SceneTrial:
    """Add random `clips`, shaped (clip, time, channel), to noise at their quietest channel's level.

    Each 8 consecutive trials cover the four offsets within a cell in both directions. Each 16 cover
    those with the noise level matched both broadband and in `FIBRE_NOISE_BAND_HZ`. The clips are
    contiguous, or start every 1.5 to 3 s if `has_pauses`.
    """
    placement = _draw_placement(rng, FIBRE_RATE_HZ, FIBRE_SPACING_M, trial_index)
    direction_index = trial_index // 4 % 2
    if direction_index:
        clips = clips[..., ::-1]

    is_band_matched = (trial_index + direction_index + trial_index // 8) % 2
    band_hz = FIBRE_NOISE_BAND_HZ if is_band_matched else (0, FIBRE_RATE_HZ / 2)
    band_samples = apply_band_pass(clips.transpose(1, 0, 2), FIBRE_RATE_HZ, band_hz)
    min_rms = band_samples.std(axis=(0, 1)).min()
    clips = clips * (compute_noise_band_rms(FIBRE_RATE_HZ, band_hz) / min_rms)

    def iter_patches() -> Iterator[Patch]:
        offset_samples = 0
        while offset_samples < ACTIVITY_DURATION_S * FIBRE_RATE_HZ:
            clip = clips[rng.integers(len(clips))]
            yield _make_patch(placement, clip, offset_samples)
            interval_samples = round(rng.uniform(1.5, 3) * FIBRE_RATE_HZ)
            offset_samples += interval_samples if has_pauses else len(clip)

    return _build_trial(rng, placement, iter_patches(), ACTIVITY_DURATION_S)
