"""Runs the threat suite on a real recording from beside a busy street, and on simulated noise.

The data directory must contain street/, strikes/ and walks/. docs/benchmarks.md defines the
scoring, and `trials` implements it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness.rows import Row
from bench.perimeter.quality import FIRST_SEED
from bench.perimeter.threats import (
    ACCEPTED_LABELS_BY_KIND,
    EXCAVATION_KINDS,
    EXCAVATION_LABELS,
    RATE_HZ,
    SCENE_NAMES_BY_KIND,
    SPACING_M,
    ThreatSuite,
    compute_median_rms,
)
from bench.perimeter.trials import (
    TRIAL_DURATION_S,
    Detection,
    TrialNoise,
    compute_detection_percent,
    detect_with_model,
    measure_nuisance_rate,
    run_trials,
    sum_scored_duration_s,
)
from bench.perimeter.trigger import run_sta_lta
from edge import Model
from edge.core.errors import DataError
from edge.simulate.line import Line

DATA_DESCRIPTION = "real events added to real noise"
QUIET_DATA_DESCRIPTION = "real events added to simulated noise"
FOLD_COUNT = 4
TRIAL_COUNT = 100
QUIET_TRIAL_COUNT = 50
QUIET_LINE_COUNT = 10
HOP_OFFSET_COUNT = 16
COLD_START_DURATION_S = 60.0


class SceneTargets(NamedTuple):
    """The targets for one kind of scene at one level. None means that there is no target."""

    min_site_trained_percent: float | None = None
    """The minimum detection rate of a site-trained model."""
    min_shipped_percent: float | None = None
    """The minimum detection rate of a model that was not trained for the site."""
    max_delay_s: float | None = None
    """The limit on a site-trained model's median delay. If None, the delay is not reported."""


TARGETS = {
    ("quick", 15): SceneTargets(min_site_trained_percent=97, min_shipped_percent=95, max_delay_s=8),
    ("quick", 10): SceneTargets(min_site_trained_percent=90),
    ("slow", 15): SceneTargets(min_site_trained_percent=95, max_delay_s=20),
    ("breaker", 15): SceneTargets(min_site_trained_percent=98, max_delay_s=20),
    ("engine", 15): SceneTargets(min_site_trained_percent=98, max_delay_s=20),
    ("walk", 15): SceneTargets(min_site_trained_percent=85),
    ("walk", 25): SceneTargets(),
}
"""The trials to run on the street, by scene kind and level in dB."""


def has_site_training(model: Model) -> bool:
    """Return whether `model` was trained for a site. Only site training records this metric."""
    return "held_out_background_s" in model.manifest.quality


def list_street_files(data_directory: Path) -> list[Path]:
    """Return the paths of the street recording's consecutive files, in order of time.

    Raises:
        DataError: If `data_directory` has no such files.
    """
    paths = sorted(data_directory.glob("street/*.npy"))
    if not paths:
        raise DataError(f"{data_directory}: no file matches street/*.npy; expected at least one")
    return paths


def load_street_samples(data_directory: Path) -> np.ndarray:
    """Return the whole street recording in `data_directory`, with shape (time, channel)."""
    return np.concatenate([np.load(path) for path in list_street_files(data_directory)])


def load_street_noises(
    data_directory: Path, models_by_fold: dict[int | None, Model]
) -> list[TrialNoise]:
    """Pair each model with the part of the street recording on which it is scored.

    Each key of `models_by_fold` is the index of a quarter, or None for the whole recording.
    """
    noise = load_street_samples(data_directory)
    median_rms = compute_median_rms(noise)
    fold_samples = len(noise) // FOLD_COUNT

    trial_noises = []
    for fold_index, model in models_by_fold.items():
        if fold_index is None:
            scored_range = range(len(noise))
        else:
            scored_range = range(fold_index * fold_samples, (fold_index + 1) * fold_samples)
        detect_alarms = partial(detect_with_model, model)
        trial_noises.append(TrialNoise(detect_alarms, noise, median_rms, scored_range))
    return trial_noises


def measure_street_detection(model: Model, data_directory: Path, scale: float) -> Iterator[Row]:
    """Run the threat suite on the street, and compare `model` with an STA/LTA trigger.

    Args:
        model: The model to evaluate. If it was trained for a site, its data is assumed to be the
            first three quarters of the street, and only the last quarter is scored. Otherwise the
            whole recording is scored, and so are simulated quiet lines.
        data_directory: The directory that contains the recordings.
        scale: The factor by which to multiply the number of trials.
    """
    is_site_trained = has_site_training(model)
    suite = ThreatSuite(data_directory)
    scored_fold = FOLD_COUNT - 1 if is_site_trained else None
    (street_noise,) = load_street_noises(data_directory, {scored_fold: model})
    yield from run_threat_suite([street_noise], suite, is_site_trained, scale)

    trigger_noises = [replace(street_noise, detect_alarms=run_sta_lta)]
    trials = run_trials(
        trigger_noises, suite, kind="quick", level_db=15, trial_count=round(TRIAL_COUNT * scale)
    )
    row_label = "Street, STA/LTA trigger: quick blows detected at +15 dB"
    yield Row(row_label, compute_detection_percent(trials, {"digging"}), "%", DATA_DESCRIPTION)
    nuisance_rate = measure_nuisance_rate(trigger_noises, {"digging"})
    yield Row("  nuisance alarms per 30 minutes", nuisance_rate, "", "real")

    yield from _measure_start_sensitivity(model, street_noise, scale)
    if not is_site_trained:
        yield from _measure_quiet_lines(model, suite, scale)


def run_threat_suite(
    trial_noises: Sequence[TrialNoise], suite: ThreatSuite, is_site_trained: bool, scale: float
) -> Iterator[Row]:
    """Measure detection rates, delays, position errors and nuisance alarms on the street.

    Args:
        trial_noises: The parts of the street, each with its detector.
        suite: The source of the scenes.
        is_site_trained: Whether to apply the stricter targets for a site-trained model.
        scale: The factor by which to multiply `TRIAL_COUNT`.
    """
    trial_count = round(TRIAL_COUNT * scale)
    excavation_detections: list[Detection] = []
    for (kind, level_db), targets in TARGETS.items():
        trials = run_trials(
            trial_noises, suite, kind=kind, level_db=level_db, trial_count=trial_count
        )
        accepted_labels = ACCEPTED_LABELS_BY_KIND[kind]
        detected_percent = compute_detection_percent(trials, accepted_labels)
        min_percent = (
            targets.min_site_trained_percent if is_site_trained else targets.min_shipped_percent
        )
        row_label = f"Street: {SCENE_NAMES_BY_KIND[kind]} detected at +{level_db} dB"
        yield Row(row_label, detected_percent, "%", DATA_DESCRIPTION, at_least=min_percent)

        first_detections = _select_first_detections(trials, accepted_labels)
        if kind == "walk":
            digging_percent = compute_detection_percent(trials, {"digging"})
            row_label = "  classified as `digging`"
            yield Row(row_label, digging_percent, "%", DATA_DESCRIPTION, under=5.01)
        elif first_detections and targets.max_delay_s:
            median_delay_s = np.median([detection.delay_s for detection in first_detections])
            max_delay_s = targets.max_delay_s if is_site_trained else None
            yield Row("  median delay", median_delay_s, "s", DATA_DESCRIPTION, under=max_delay_s)
            excavation_detections += first_detections

    if excavation_detections:
        yield from _report_detection_errors(excavation_detections)
    yield from _measure_blows_during_engine(
        trial_noises,
        suite,
        noise_name="Street",
        trial_count=trial_count // 2,
        data_description=DATA_DESCRIPTION,
    )

    scored_minutes = sum_scored_duration_s(trial_noises) / 60
    nuisance_rate = measure_nuisance_rate(trial_noises, EXCAVATION_LABELS)
    row_label = f"Street: nuisance alarms per 30 minutes, measured over {scored_minutes:g} minutes"
    yield Row(row_label, nuisance_rate, "", "real", under=0.01)
    walking_rate = measure_nuisance_rate(trial_noises, {"walking"})
    yield Row("  `walking` alarms per 30 minutes", walking_rate, "", "real")


def _select_first_detections(trials: list[list[Detection]], labels: set[str]) -> list[Detection]:
    """Return the first detection with one of `labels` from each trial that has one."""
    first_detections = []
    for detections in trials:
        accepted_detections = [detection for detection in detections if detection.label in labels]
        first_detections += accepted_detections[:1]
    return first_detections


def _report_detection_errors(detections: list[Detection]) -> Iterator[Row]:
    """Yield the median position error of `detections`, and percentiles of their start errors."""
    median_error_m = np.median([detection.position_error_m for detection in detections])
    yield Row("Street: position error, median", median_error_m, "m", DATA_DESCRIPTION, under=10)

    start_errors_s = [detection.start_error_s for detection in detections]
    for percentile in (5, 50, 95):
        row_label = f"  `start_s` minus the true start, p{percentile}"
        yield Row(row_label, np.percentile(start_errors_s, percentile), "s", DATA_DESCRIPTION)


def _measure_start_sensitivity(
    model: Model, street_noise: TrialNoise, scale: float
) -> Iterator[Row]:
    """Measure the nuisance rate with shifted hop boundaries, and in a new detector's first minute.

    A road bump can score close to the threshold. Whether it raises an alarm then depends on the
    alignment of the hops, and on how much earlier signal the detector has processed.
    """
    noise = street_noise.noise
    scored_range = street_noise.scored_range

    offset_count = max(1, round(HOP_OFFSET_COUNT * scale))
    hop_samples = round(model.manifest.front_end.hop_s * RATE_HZ)
    offsets = np.arange(offset_count) * hop_samples // offset_count
    shifted_noises = [
        replace(
            street_noise,
            noise=noise[offset:],
            scored_range=range(max(0, scored_range.start - offset), scored_range.stop - offset),
        )
        for offset in offsets.tolist()
    ]
    nuisance_rate = measure_nuisance_rate(shifted_noises, EXCAVATION_LABELS)
    row_label = f"Street: nuisance alarms per 30 minutes, mean over {offset_count} hop offsets"
    yield Row(row_label, nuisance_rate, "", "real", under=0.01)

    sample_count = round(COLD_START_DURATION_S * RATE_HZ)
    start_indices = np.linspace(
        scored_range.start, scored_range.stop - sample_count, round(TRIAL_COUNT * scale), dtype=int
    )
    cold_start_noises = [
        replace(
            street_noise, noise=noise[start_index:][:sample_count], scored_range=range(sample_count)
        )
        for start_index in start_indices
    ]
    start_rates = [measure_nuisance_rate([start], EXCAVATION_LABELS) for start in cold_start_noises]
    yield Row("  in a new detector's first minute", np.mean(start_rates), "", "real", under=5.01)
    alarmed_percent = 100 * np.count_nonzero(start_rates) / len(start_rates)
    row_label = (
        f"Street: fresh starts with a nuisance alarm in the first minute, of {len(start_rates)}"
    )
    yield Row(row_label, alarmed_percent, "%", "real", under=2.01)


def _measure_quiet_lines(model: Model, suite: ThreatSuite, scale: float) -> Iterator[Row]:
    """Measure the detection rates on simulated lines with the street's shape and no traffic."""
    trial_count = round(QUIET_TRIAL_COUNT * scale)
    detect_alarms = partial(detect_with_model, model)
    trial_noises = []
    for line_index in range(min(trial_count, QUIET_LINE_COUNT)):
        line = Line(52, SPACING_M, RATE_HZ, seed=FIRST_SEED + 2000 + line_index)
        noise = line.scene(TRIAL_DURATION_S).samples()
        median_rms = compute_median_rms(noise)
        trial_noises.append(TrialNoise(detect_alarms, noise, median_rms, range(len(noise))))

    for kind in EXCAVATION_KINDS:
        for level_db in (15, 35):
            trials = run_trials(
                trial_noises, suite, kind=kind, level_db=level_db, trial_count=trial_count
            )
            detected_percent = compute_detection_percent(trials, ACCEPTED_LABELS_BY_KIND[kind])
            row_label = f"Quiet line: {SCENE_NAMES_BY_KIND[kind]} detected at +{level_db} dB"
            yield Row(row_label, detected_percent, "%", QUIET_DATA_DESCRIPTION, at_least=98)

    yield from _measure_blows_during_engine(
        trial_noises,
        suite,
        noise_name="Quiet line",
        trial_count=trial_count,
        data_description=QUIET_DATA_DESCRIPTION,
    )


def _measure_blows_during_engine(
    trial_noises: Sequence[TrialNoise],
    suite: ThreatSuite,
    *,
    noise_name: str,
    trial_count: int,
    data_description: str,
) -> Iterator[Row]:
    """Measure trials in which quick blows start while an engine runs at the same position."""
    rng = np.random.default_rng(0)
    trials = []
    for trial_index in range(trial_count):
        engine_scene = suite.generate_scene(rng, "engine")
        engine_level_db = rng.uniform(15, 25)
        blow_scene = suite.generate_scene(rng, "quick")
        trial_noise = trial_noises[trial_index % len(trial_noises)]
        trials.append(trial_noise.run_trial(rng, (engine_scene, engine_level_db), (blow_scene, 20)))

    detected_percent = compute_detection_percent(trials, ACCEPTED_LABELS_BY_KIND["engine"])
    row_label = (
        f"{noise_name}: any alarm for quick blows at +20 dB during an engine at +15 to +25 dB"
    )
    yield Row(row_label, detected_percent, "%", data_description, at_least=100)
    digging_percent = compute_detection_percent(trials, {"digging"})
    yield Row("  trials with a `digging` alarm", digging_percent, "%", data_description)
