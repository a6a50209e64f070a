"""Cross-validates `events` on real blows and walks that are added to real background noise.

Each event is scored by a bundle that was not trained on it. The data directory must contain bjtu/,
strikes/, soils/ and walks/, and the other recordings that `edge-export --sounds` reads.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy import signal

from bench.events.quality import SEED, NoiseClip, load_real_background
from bench.harness.process import export_if_missing
from bench.harness.rows import Row
from bench.perimeter.threats import load_strikes
from calibration.data.simulated_events import iter_simulated_noises
from calibration.scoring.evaluate import collect_ended_alarms
from edge import Model, load_model
from edge.core.errors import DataError
from edge.recordings.readers import open_recording
from edge.simulate.events import LEVEL_BAND_HZ
from edge.simulate.line_signals import apply_band_pass, compute_peak_rms

DATA_DESCRIPTION = "real events added to real noise"
LEVEL_DB = 20
PADDING_S = 1.0
"""The minimum duration of noise before and after an event."""
GEOPHONE_RATE_HZ = 1000
BLOW_TRIAL_COUNT = 100
BLOWS_PER_TRIAL = 3
WALK_DECAY_CHANNELS = 1.6
"""The distance over which a walk's amplitude falls by a factor of e."""
BLOW_LABELS = {"digging", "knocking"}
"""The labels that count as correct for a blow."""
DIGGING_BLOW_COUNT = 4
DIGGING_INTERVAL_S = 2
DIGGING_RADIUS_CHANNELS = 8
DIGGING_REPEAT_COUNT = 10
"""The number of digging trials for each combination of a channel mapping and a kind of noise."""
CHANNEL_MAPPINGS = (0.5, 1, 2.5, None)
"""Channel spacings in geophone spacings. None copies the nearest geophone to every channel."""
SOFT_SOIL_SLOWDOWN = 2
"""The factor by which a blow is slowed, as a substitute for a recording from a softer soil."""
TRAINING_OVERRIDES = ("--set=training.epochs=50", "--set=training.simulated_sites=500")
"""The options with which the shipped bundle is trained, in addition to `--sounds`."""


def run_cross_validation(
    model: Model, data_directory: Path, bundle_directory: Path
) -> Iterator[Row]:
    """Measure the classification accuracy on real blows and walks that were not used in training.

    Args:
        model: The model that scores strikes/ and walks/.
        data_directory: The directory that contains the recordings.
        bundle_directory: The cache of trained bundles. Each survey in soils/ is scored by a bundle
            that is trained without that survey.

    Raises:
        DataError: If strikes/ or walks/ has no recordings.
    """
    noise_clips = load_real_background(data_directory / "bjtu/das_data", rate_hz=None)
    full_strikes = load_strikes(data_directory)
    # Every second geophone is used, which gives a spacing of 4 m.
    strikes = [blow[:, ::2] for blow in full_strikes]
    walk_paths = sorted(data_directory.glob("walks/*.flac"))
    if not strikes or not walk_paths:
        raise DataError(
            f"{data_directory}: has {len(strikes)} files that match strikes/*.npy and "
            f"{len(walk_paths)} that match walks/*.flac; expected at least one of each"
        )

    accuracies_by_survey = {"strikes": measure_blow_accuracies(model, noise_clips, strikes)}
    yield from _measure_digging_rows(model, noise_clips, full_strikes, survey="strikes")
    surveys = {path.name.split("_")[0] for path in data_directory.glob("soils/*.npy")}
    for survey in sorted(surveys):
        blows = [np.load(path) for path in sorted(data_directory.glob(f"soils/{survey}_*.npy"))]
        bundle_path = bundle_directory / f"events-without-{survey}.dasedge"
        export_if_missing(bundle_path, partial(_prepare_export, survey, data_directory))
        fold_model = load_model(bundle_path)
        accuracies_by_survey[survey] = measure_blow_accuracies(fold_model, noise_clips, blows)
        yield from _measure_digging_rows(fold_model, noise_clips, blows, survey=survey)

    for case_index, case_name in enumerate((f"{BLOWS_PER_TRIAL} real blows", "one real blow")):
        percents = [accuracies[case_index] for accuracies in accuracies_by_survey.values()]
        row_label = f"Accuracy on {case_name} at +{LEVEL_DB} dB, mean over held-out surveys"
        yield Row(row_label, np.mean(percents), "%", DATA_DESCRIPTION, at_least=90)
        for survey, accuracies in accuracies_by_survey.items():
            yield Row(f"  {survey}", accuracies[case_index], "%", DATA_DESCRIPTION)

    walk_accuracy = measure_walk_accuracy(model, noise_clips, walk_paths)
    row_label = f"Accuracy on real walks at +{LEVEL_DB} dB"
    yield Row(row_label, walk_accuracy, "%", DATA_DESCRIPTION, at_least=90)


def measure_blow_accuracies(
    model: Model, noise_clips: list[NoiseClip], blows: list[np.ndarray]
) -> list[float]:
    """Return the accuracy in percent on `BLOWS_PER_TRIAL` repeats of a blow, and on a single blow.

    Each of `blows` has shape (time, geophone), with the geophones in order of distance from the
    source. Each trial adds one of them to a random one of `noise_clips`.
    """
    rng = np.random.default_rng(0)
    correct_counts = np.zeros(2)
    for trial_index in range(BLOW_TRIAL_COUNT):
        for case_index, blow_count in enumerate((BLOWS_PER_TRIAL, 1)):
            times_s = np.cumsum([0, *rng.uniform(1.5, 3, blow_count - 1)])
            impulses = np.bincount(np.rint(times_s * GEOPHONE_RATE_HZ).astype(int))[:, None]
            waveforms = signal.oaconvolve(impulses, blows[trial_index % len(blows)], axes=0)
            alarm_labels = _classify_in_noise(rng, model, noise_clips, waveforms)
            correct_counts[case_index] += _is_correct(alarm_labels, BLOW_LABELS)
    return (100 * correct_counts / BLOW_TRIAL_COUNT).tolist()


def _measure_digging_rows(
    model: Model, noise_clips: list[NoiseClip], blows: list[np.ndarray], survey: str
) -> Iterator[Row]:
    """Yield the results of `measure_digging_accuracy` for the recorded and the slowed `blows`."""
    row_labels = {
        1: f"Blows of {survey}, {DIGGING_INTERVAL_S} s apart at +{LEVEL_DB} dB, labelled `digging`",
        SOFT_SOIL_SLOWDOWN: f"  slowed by a factor of {SOFT_SOIL_SLOWDOWN}",
    }
    for slowdown, row_label in row_labels.items():
        accuracy = measure_digging_accuracy(model, noise_clips, blows, slowdown)
        data_description = "real events added to real, simulated and white noise"
        yield Row(row_label, accuracy, "%", data_description, at_least=90)


def measure_digging_accuracy(
    model: Model, noise_clips: list[NoiseClip], blows: list[np.ndarray], slowdown: int
) -> float:
    """Return the percentage of scenes of one repeated blow whose only alarm label is `digging`.

    Args:
        model: The model to evaluate.
        noise_clips: Real noise. A third of the scenes use it, a third use simulated noise, and a
            third use white noise on a line of 24 channels.
        blows: Arrays of shape (time, geophone), with the geophones in order of distance.
        slowdown: The factor by which the duration of each blow is multiplied.
    """
    rng = np.random.default_rng(0)
    # The seed differs from those of the training sites.
    sites = iter_simulated_noises(SEED, DIGGING_REPEAT_COUNT, shape=(4000, 12), rate_hz=2000)
    noise_sets: list[list[NoiseClip]] = [
        noise_clips,
        [(noise, 2000) for _, noise in sites],
        [(rng.standard_normal((8000, 24)), GEOPHONE_RATE_HZ)],
    ]
    interval_samples = DIGGING_INTERVAL_S * GEOPHONE_RATE_HZ
    impulses = np.zeros(((DIGGING_BLOW_COUNT - 1) * interval_samples + 1, 1))

    outcomes = []
    for noise_set, mapping, _ in product(noise_sets, CHANNEL_MAPPINGS, range(DIGGING_REPEAT_COUNT)):
        blow = blows[rng.integers(len(blows))]
        blow = signal.resample_poly(blow - blow.mean(axis=0), slowdown, 1, axis=0)
        impulses[::interval_samples, 0] = rng.uniform(0.7, 1, DIGGING_BLOW_COUNT)
        waveforms = signal.oaconvolve(impulses, _map_to_channels(blow, mapping), axes=0)
        outcomes.append(_classify_in_noise(rng, model, noise_set, waveforms) == {"digging"})
    return 100 * float(np.mean(outcomes))


def _map_to_channels(blow: np.ndarray, mapping: float | None) -> np.ndarray:
    """Convert `blow`, (time, geophone), to (time, distance in channels), whose last column is zero.

    `mapping` is one of `CHANNEL_MAPPINGS`.
    """
    distances_channels = np.arange(DIGGING_RADIUS_CHANNELS + 1)
    if mapping is None:
        waveforms = blow[:, :1] * np.exp(-distances_channels / WALK_DECAY_CHANNELS)
    else:
        geophone_indices = np.rint(distances_channels * mapping).astype(int)
        waveforms = blow[:, geophone_indices[geophone_indices < blow.shape[1]]]
    return np.pad(waveforms, ((0, 0), (0, 1)))


def measure_walk_accuracy(
    model: Model, noise_clips: list[NoiseClip], walk_paths: list[Path]
) -> float:
    """Return the percentage of the recordings at `walk_paths` that are classified as `walking`.

    Each recording has one channel. It is copied to 12 channels with an amplitude that decays with
    distance, and added to a random one of `noise_clips`.
    """
    rng = np.random.default_rng(0)
    gains = np.exp(-np.arange(12) / WALK_DECAY_CHANNELS)
    correct_count = 0
    for path in walk_paths:
        waveforms = open_recording(path).read_samples() * gains
        alarm_labels = _classify_in_noise(rng, model, noise_clips, waveforms)
        correct_count += _is_correct(alarm_labels, {"walking"})
    return 100 * correct_count / len(walk_paths)


def _classify_in_noise(
    rng: np.random.Generator, model: Model, noise_clips: list[NoiseClip], waveforms: np.ndarray
) -> set[str]:
    """Add an event to a random channel of a random noise clip, and return its alarms' final labels.

    `waveforms` has shape (time, distance in channels), and is sampled at `GEOPHONE_RATE_HZ`.
    """
    noise, rate_hz = noise_clips[rng.integers(len(noise_clips))]
    waveforms = signal.resample_poly(
        waveforms - waveforms.mean(axis=0), round(rate_hz), GEOPHONE_RATE_HZ, axis=0
    )
    event_channel = rng.integers(noise.shape[1])
    padding_samples = round(rng.uniform(1, 1.5) * PADDING_S * rate_hz)
    distances = np.abs(np.arange(noise.shape[1]) - event_channel).clip(max=waveforms.shape[1] - 1)

    # The noise clip is shorter than the padded event, so it is extended by reflection.
    extension_samples = len(waveforms) + 2 * padding_samples - len(noise)
    samples = np.pad(noise.astype(float), ((0, extension_samples), (0, 0)), "reflect")

    noise_rms = apply_band_pass(samples[:, event_channel], rate_hz, LEVEL_BAND_HZ).std()
    target_rms = noise_rms * 10 ** (LEVEL_DB / 20)
    peak_rms = compute_peak_rms(waveforms[:, 0], rate_hz, LEVEL_BAND_HZ)
    samples[padding_samples:-padding_samples] += waveforms[:, distances] * target_rms / peak_rms
    return {alarm.label for alarm in collect_ended_alarms(model, [samples], rate_hz)}


def _is_correct(alarm_labels: set[str], accepted_labels: set[str]) -> bool:
    """Return whether there is at least one alarm, and every alarm has an accepted label."""
    return bool(alarm_labels) and alarm_labels <= accepted_labels


def _prepare_export(
    held_out_survey: str, data_directory: Path, scratch_directory: Path
) -> list[str]:
    """Link one fold's training data into `scratch_directory`, and return the export arguments."""
    (scratch_directory / "soils").mkdir()
    blow_paths = [
        path
        for path in data_directory.glob("soils/*.npy")
        if not path.name.startswith(f"{held_out_survey}_")
    ]
    subdirectories = [data_directory / name for name in ("hust", "taps", "everyday")]
    for target_path in [*blow_paths, *subdirectories]:
        link_path = scratch_directory / target_path.relative_to(data_directory)
        link_path.symlink_to(target_path.absolute())
    return ["events", f"--sounds={scratch_directory}", *TRAINING_OVERRIDES]
