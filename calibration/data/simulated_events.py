"""Generates labelled clips of six classes, by adding simulated events to simulated or real noise.

The classification recipes and their benchmarks use these clips where real recordings of a class
are unavailable.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from calibration.data.labels import BACKGROUND, LABELS_FILE
from edge.core.delimited import format_csv
from edge.core.files import write_text
from edge.simulate import events
from edge.simulate.baseline_steps import BASELINE_STEP
from edge.simulate.line_signals import apply_band_pass
from edge.storage.exports import LABEL_COLUMNS

# The minimum, 65th percentile and maximum of the distribution of event levels.
LEVELS_DB = (9.0, 20.0, 42.0)
# The range of the levels of baseline steps. It is limited, because an impact close to the fibre can
# also shift the baseline, and must raise an alarm.
BASELINE_STEP_LEVELS_DB = (5.0, 26.0)
# The clips that are generated from each noise by default. Threats and background occur twice.
KINDS = (
    *events.THREAT_GENERATORS,
    BACKGROUND,
    *events.THREAT_GENERATORS,
    BACKGROUND,
    *events.NUISANCE_GENERATORS,
)
# An event's waveform is longer than its clip by this duration, so that it can be cropped randomly.
PADDING_S = 2.0
# With `randomise_onsets`, the fraction of nuisances that switch on or off during their clip.
SWITCHED_FRACTION = 0.75

EventWaveformGenerator = Callable[[np.random.Generator, str, int, float], np.ndarray]
"""A function with the parameters, shape and level of `events.synthesise_event_waveforms`."""


def add_event(
    rng: np.random.Generator,
    noise: np.ndarray,
    rate_hz: float,
    kind: str,
    level_db: float,
    start_index: int = 0,
    generate_waveform: EventWaveformGenerator = events.synthesise_event_waveforms,
) -> tuple[np.ndarray, int]:
    """Add a simulated event to a copy of `noise`, centred on a random channel.

    Args:
        rng: The source of the event's waveform, timing and channel.
        noise: Samples with shape (time, channel).
        rate_hz: The sample rate of `noise`.
        kind: The kind of event, which is passed to `generate_waveform`.
        level_db: The RMS of the event's strongest 0.25 s relative to the RMS of the noise on its
            channel. Both are measured between 10 and 1,000 Hz.
        start_index: The sample index at which the event starts.
        generate_waveform: The function that synthesises the event.

    Returns:
        A float64 array with the shape of `noise`, and the event's channel.
    """
    event_samples = len(noise) - start_index
    channel_count = noise.shape[1]
    waveforms = generate_waveform(rng, kind, event_samples + round(PADDING_S * rate_hz), rate_hz)

    # The crop includes the waveform's peak, so that `level_db` is true of the clip.
    peak_index = np.square(waveforms[:, events.RADIUS_CHANNELS]).argmax()
    peak_offset = rng.uniform(0.1, 0.7) * event_samples
    crop_start = int(np.clip(peak_index - peak_offset, 0, len(waveforms) - event_samples))

    event_channel = int(rng.integers(channel_count))
    channel_offsets = np.arange(channel_count) - event_channel
    nearby_channels = np.flatnonzero(np.abs(channel_offsets) <= events.RADIUS_CHANNELS)
    waveform_columns = channel_offsets[nearby_channels] + events.RADIUS_CHANNELS
    event_signal = waveforms[crop_start : crop_start + event_samples, waveform_columns]
    if start_index:
        fade_in = np.minimum(1, np.arange(event_samples) / (0.01 * rate_hz))
        event_signal = event_signal * fade_in[:, None]

    noise_rms = _measure_band_rms(noise[:, event_channel], rate_hz)
    mixture = noise.astype(np.float64)
    mixture[start_index:, nearby_channels] += event_signal * noise_rms * 10 ** (level_db / 20)
    return mixture, event_channel


def _measure_band_rms(samples: np.ndarray, rate_hz: float) -> float:
    """Return the RMS of `samples` in `LEVEL_BAND_HZ`, after removing their offset and drift."""
    increments = np.diff(samples.astype(np.float64), prepend=samples[0])
    detrended = np.cumsum(increments - increments.mean())
    return apply_band_pass(detrended, rate_hz, events.LEVEL_BAND_HZ).std()


def _generate_switch_gain(
    rng: np.random.Generator, sample_count: int, rate_hz: float
) -> np.ndarray:
    """Return a gain, with shape (time, 1), that ramps on or off at a random time and speed."""
    switch_index = rng.uniform(0.25, 0.75) * sample_count
    direction = rng.choice([-1, 1])
    ramp_s = 10 ** rng.uniform(-3.5, -0.5)
    time_since_switch_s = (np.arange(sample_count)[:, None] - switch_index) / rate_hz
    return np.clip(direction * time_since_switch_s / ramp_s, 0, 1)


def iter_simulated_noises(
    seed: int, site_count: int, shape: tuple[int, int], rate_hz: float
) -> Iterable[tuple[str, np.ndarray]]:
    """Yield a group name and simulated noise, in ADC counts, for each of `site_count` sites.

    `shape` is the (time, channel) shape of one clip at `rate_hz`. Each noise is four times as long,
    so that many different clips can be extracted from it.
    """
    sample_count, channel_count = shape
    for site_index in range(site_count):
        line = events.SurfaceLine(rate_hz=rate_hz, seed=seed * 100_000 + site_index)
        noise = line.generate_noise(4 * sample_count, channel_count)
        yield f"simulated-{seed}-{site_index}", np.rint(noise * events.NOISE_RMS_COUNTS + 8000)


def write_clips(
    output_directory: Path,
    seed: int,
    noises: Iterable[tuple[str, np.ndarray]],
    sample_count: int,
    rate_hz: float,
    kinds: tuple[str, ...] = KINDS,
    randomise_onsets: bool = False,
    generate_waveform: EventWaveformGenerator = events.synthesise_event_waveforms,
) -> None:
    """Generate one clip of each kind from each noise, and write a data set of .npy files.

    Args:
        output_directory: The directory for the clips and their labels.csv.
        seed: The random seed.
        noises: Pairs of a group name and noise with shape (time, channel).
        sample_count: The length of each clip.
        rate_hz: The sample rate of `noises`.
        kinds: The kind of event in each clip. Nuisance kinds are labelled `BACKGROUND`.
        randomise_onsets: Whether half of the threats start partway through their clip, and
            `SWITCHED_FRACTION` of the nuisances switch on or off during theirs.
        generate_waveform: The function that synthesises the events.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    rows: list[list[str]] = []
    for group, noise in noises:
        for kind in kinds:
            offset = rng.integers(len(noise) - sample_count + 1)
            clip = noise[offset : offset + sample_count]
            onset_index = 0
            if kind != BACKGROUND:
                clip, onset_index = _add_random_event(
                    rng,
                    clip,
                    rate_hz=rate_hz,
                    kind=kind,
                    randomise_onsets=randomise_onsets,
                    generate_waveform=generate_waveform,
                )

            file_name = f"{len(rows) + 1}.npy"
            is_integer_noise = not (noise[:64] % 1).any()
            if is_integer_noise and np.abs(clip).max() < 2**15:
                np.save(output_directory / file_name, np.rint(clip).astype(np.int16))
            else:
                np.save(output_directory / file_name, clip.astype(np.float32))

            label = kind if kind in events.THREAT_GENERATORS else BACKGROUND
            span_cells = ["", ""]
            if onset_index:
                span_cells = [f"{onset_index / rate_hz:g}", f"{sample_count / rate_hz:g}"]
            rows.append([file_name, label, *span_cells, group])
    write_text(output_directory / LABELS_FILE, format_csv(LABEL_COLUMNS, rows))


def _add_random_event(
    rng: np.random.Generator,
    noise: np.ndarray,
    *,
    rate_hz: float,
    kind: str,
    randomise_onsets: bool,
    generate_waveform: EventWaveformGenerator,
) -> tuple[np.ndarray, int]:
    """Return `noise` plus an event of a random level, and the sample index of the event's onset."""
    sample_count = len(noise)
    onset_index = 0
    if randomise_onsets and kind in events.THREAT_GENERATORS and rng.random() < 0.5:
        onset_index = round(rng.uniform(0.3, 0.55) * sample_count)

    if kind == BASELINE_STEP:
        level_db = rng.uniform(*BASELINE_STEP_LEVELS_DB)
    else:
        level_db = float(np.interp(rng.random(), (0, 0.65, 1), LEVELS_DB))
    clip, _ = add_event(
        rng,
        noise,
        rate_hz=rate_hz,
        kind=kind,
        level_db=level_db,
        start_index=onset_index,
        generate_waveform=generate_waveform,
    )

    if randomise_onsets and kind in events.NUISANCE_GENERATORS and rng.random() < SWITCHED_FRACTION:
        clip = noise + (clip - noise) * _generate_switch_gain(rng, sample_count, rate_hz)
    return clip, onset_index
