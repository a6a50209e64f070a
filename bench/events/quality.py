"""Measures how accurately an `events` model detects and classifies simulated events.

The events are added to real background recordings if there are any, and to simulated noise
otherwise. docs/benchmarks.md defines the levels and the scoring.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.harness.rows import Row
from calibration.data.inventory import build_inventory
from calibration.data.labels import BACKGROUND
from calibration.data.layouts import BJTU_RATE_HZ, open_data_set
from calibration.data.simulated_events import add_event, iter_simulated_noises
from calibration.scoring.evaluate import collect_ended_alarms
from edge import Model
from edge.core.errors import DataError
from edge.model.manifest import as_logit
from edge.scores import score_windows
from edge.simulate.events import NUISANCE_GENERATORS, THREAT_GENERATORS

THREAT_LEVEL_DB = 15.0
NUISANCE_LEVEL_DB = 25.0
TRIALS_PER_KIND = 120
COPIES_PER_CLIP = 20
"""The number of rearranged copies of each background clip."""
MAX_COPY_DELAY_S = 0.02
SEED = 900_001
SIMULATED_CLIP_SHAPE = (10_000, 12)
"""(time, channel), as in a clip of the BJTU data set."""

NoiseClip = tuple[np.ndarray, float]
"""Background samples with shape (time, channel), and their sample rate in Hz."""


def measure_event_classification(
    model: Model, data_directory: Path | None, rate_hz: float | None, scale: float
) -> Iterator[Row]:
    """Measure the detection rate of each threat, and the alarm rate on noise and on nuisances.

    A threat counts as detected if it raises alarms, and all of them have its label.

    Args:
        model: The model to evaluate.
        data_directory: A data set with background recordings, or None for simulated noise.
        rate_hz: The sample rate of recordings that do not store their own.
        scale: The factor by which to multiply `TRIALS_PER_KIND`.
    """
    trial_count = round(TRIALS_PER_KIND * scale)
    if data_directory is None:
        sites = iter_simulated_noises(SEED, trial_count, SIMULATED_CLIP_SHAPE, BJTU_RATE_HZ)
        noise_clips = [(noise[: SIMULATED_CLIP_SHAPE[0]], BJTU_RATE_HZ) for _, noise in sites]
    else:
        noise_clips = load_real_background(data_directory, rate_hz)
    noise_description = "real" if data_directory else "simulated"
    data_description = "simulated events added to real noise" if data_directory else "simulated"

    background_alarm_count = sum(
        len(collect_ended_alarms(model, [noise], clip_rate_hz))
        for noise, clip_rate_hz in noise_clips
    )
    row_label = f"Alarms on {len(noise_clips)} background clips"
    yield Row(row_label, background_alarm_count, "", noise_description, under=1)
    copy_count = max(1, round(COPIES_PER_CLIP * scale))
    yield from measure_background_margin(model, noise_clips, copy_count, noise_description)

    rng = np.random.default_rng(SEED)
    correct_counts = Counter[str]()
    channel_errors = []
    false_positive_count = 0
    threat_kinds = [kind for kind in THREAT_GENERATORS if kind in model.manifest.labels]
    for kind in (*threat_kinds, *NUISANCE_GENERATORS):
        for trial_index in range(trial_count):
            noise, clip_rate_hz = noise_clips[trial_index % len(noise_clips)]
            level_db = THREAT_LEVEL_DB if kind in THREAT_GENERATORS else NUISANCE_LEVEL_DB
            clip, event_channel = add_event(rng, noise, clip_rate_hz, kind=kind, level_db=level_db)
            alarms = collect_ended_alarms(model, [clip], clip_rate_hz)
            if kind in NUISANCE_GENERATORS:
                false_positive_count += bool(alarms)
            elif {alarm.label for alarm in alarms} == {kind}:
                correct_counts[kind] += 1
                channel_errors.append(abs(alarms[0].channel - event_channel))

    if channel_errors:
        correct_percent = 100 * len(channel_errors) / trial_count / len(threat_kinds)
        row_label = f"Events detected with the correct label at +{THREAT_LEVEL_DB:g} dB"
        yield Row(row_label, correct_percent, "%", data_description, at_least=95)
        for kind in threat_kinds:
            yield Row(f"  {kind}", 100 * correct_counts[kind] / trial_count, "%", data_description)
        p90_error = np.percentile(channel_errors, 90)
        yield Row("Position error, p90", p90_error, "channels", data_description)

    false_positive_percent = 100 * false_positive_count / trial_count / len(NUISANCE_GENERATORS)
    row_label = f"Machines and vehicles at +{NUISANCE_LEVEL_DB:g} dB that raise an alarm"
    yield Row(row_label, false_positive_percent, "%", data_description)


def measure_background_margin(
    model: Model, noise_clips: list[NoiseClip], copy_count: int, data_description: str
) -> Iterator[Row]:
    """Measure how near `model` is to a false alarm, on `copy_count` copies of each noise clip.

    A few dozen clips without an alarm do not show that the false alarm rate is low. Each copy
    presents the same transients to the network differently. The margin is the lowest difference
    between a label's threshold and its logit, with the gate disabled.
    """
    rng = np.random.default_rng(SEED)
    front_end = model.manifest.front_end
    alarm_count = 0
    margins = []
    for noise, rate_hz in noise_clips:
        for copy_index in range(copy_count):
            samples = _rearrange_clip(rng, noise, rate_hz, copy_index)
            alarm_count += len(collect_ended_alarms(model, [samples], rate_hz))
            if len(samples) >= front_end.compute_min_input_samples(rate_hz):
                margins.append(_compute_margin_logits(model, samples, rate_hz))

    row_label = f"Alarms on {copy_count * len(noise_clips):,} rearranged copies of those clips"
    yield Row(row_label, alarm_count, "", data_description, under=1)
    if margins:
        row_label = "  lowest margin below a threshold"
        yield Row(row_label, min(margins), "logits", data_description)


def _rearrange_clip(
    rng: np.random.Generator, noise: np.ndarray, rate_hz: float, copy_index: int
) -> np.ndarray:
    """Return a copy of `noise`, (time, channel), with a random delay and another channel order.

    Odd copies are reversed in time. Two copies in four have permuted channels, and the others have
    their channels rotated and possibly reversed, which keeps most neighbours adjacent.
    """
    channels = np.arange(noise.shape[1])
    if copy_index % 4 < 2:
        channels = np.roll(channels, rng.integers(len(channels)))[:: rng.choice([-1, 1])]
    else:
        channels = rng.permutation(channels)

    samples = noise[:: -1 if copy_index % 2 else 1, channels]
    delay_samples = round(rng.uniform(0, MAX_COPY_DELAY_S) * rate_hz)
    return np.pad(samples, ((delay_samples, 0), (0, 0)), "reflect")


def _compute_margin_logits(model: Model, samples: np.ndarray, rate_hz: float) -> float:
    """Return the lowest threshold logit minus peak logit of any label, for `samples`."""
    window_scores = score_windows(model, samples, rate_hz)
    # The scores are limited to the open interval from 0 to 1, in which the logit is finite.
    peak_scores = np.nan_to_num(window_scores.scores).max(axis=(0, 1)).clip(1e-7, 1 - 1e-7)
    return min(
        as_logit(threshold) - as_logit(peak_score)
        for threshold, peak_score in zip(window_scores.thresholds, peak_scores, strict=True)
    )


def load_real_background(data_directory: Path, rate_hz: float | None) -> list[NoiseClip]:
    """Load up to `TRIALS_PER_KIND` background recordings from each split of `data_directory`.

    `rate_hz` is the sample rate of recordings that do not store their own.

    Raises:
        DataError: If no recording is labelled as background.
    """
    data_set = open_data_set(data_directory, rate_hz, spacing_m=None)
    for files in (data_set.train, data_set.test):
        files[:] = [file for file in files if file.labels == {BACKGROUND}][:TRIALS_PER_KIND]
    if not data_set.train + data_set.test:
        raise DataError(
            f"{data_directory}: has no recording labelled {BACKGROUND}; expected at least one"
        )

    data_set = build_inventory(data_set).data_set
    recordings = (file.open_recording(data_set.rate_hz) for file in data_set.train + data_set.test)
    return [(recording.read_samples(), recording.rate_hz) for recording in recordings]
