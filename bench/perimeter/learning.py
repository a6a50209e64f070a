"""Measures one round of training on verdicts, against a nuisance that recurs at one position.

The benchmark counts the later nuisance alarms that the training eliminates, and checks that real
threats are still detected. docs/benchmarks.md describes the procedure.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from bench.harness.process import export_if_missing
from bench.harness.rows import Row
from bench.perimeter import threats
from bench.perimeter.scene_sources import SPARSE_DURATION_S, SPARSE_LEVEL_DB
from bench.perimeter.street import DATA_DESCRIPTION, FOLD_COUNT, load_street_samples
from bench.perimeter.threats import (
    ACCEPTED_LABELS_BY_KIND,
    RATE_HZ,
    SCENE_NAMES_BY_KIND,
    SPACING_M,
    ThreatSuite,
)
from bench.perimeter.trials import TRIAL_DURATION_S, detect_with_model
from edge import Model, load_model
from edge.core.clock import Clocks
from edge.core.stream import SampleBlock, Source
from edge.service.core import DaemonCore
from edge.service.stream_processor import StreamProcessor
from edge.simulate.ground import Ground
from edge.simulate.line_signals import Geometry, synthesise_line_signal
from edge.site.loading import load_site
from edge.site.site_file import read_site
from edge.storage.annotations import Annotator
from edge.storage.exports import export_labelled_clips, iter_annotated_clips
from edge.storage.journal_client import JournalClient, JournalQuery

NUISANCE_KINDS = ("gate", "pump")
NUISANCE_CHANNEL = 10
NUISANCE_RADIUS_CHANNELS = 8
"""An alarm at most this far from `NUISANCE_CHANNEL` is attributed to the nuisance."""
NUISANCE_LEVEL_DB = 17.0
LEVEL_SPREAD_DB = 3.0
"""The maximum deviation of one occurrence's level from `NUISANCE_LEVEL_DB`."""
OCCURRENCE_DURATION_S = 60
"""The duration of the noise that contains one occurrence of the nuisance."""
VERDICT_COUNT = 12
TEST_OCCURRENCE_COUNT = 60
THREAT_LEVEL_DB = 15
TRIAL_COUNT = 100
CONTINUOUS_MINUTES = 30


class StreetDataSet:
    """The street recording in `data_directory`, split in time, with nuisances and threats to add.

    Attributes:
        noise: The whole recording, with shape (time, channel).
        training_noise: The first three quarters of `noise`.
        test_noise: The last quarter of `noise`.
    """

    def __init__(self, data_directory: Path) -> None:
        self._suite = ThreatSuite(data_directory)
        self.noise = load_street_samples(data_directory)
        self._median_rms = threats.compute_median_rms(self.noise)
        split_index = len(self.noise) * (FOLD_COUNT - 1) // FOLD_COUNT
        self.training_noise, self.test_noise = np.split(self.noise, [split_index])

        rng = np.random.default_rng(0)
        offsets_m = np.arange(-threats.RADIUS_CHANNELS, threats.RADIUS_CHANNELS + 1) * SPACING_M
        geometry = Geometry(
            Ground.generate_random(rng), offsets_m, OCCURRENCE_DURATION_S * RATE_HZ, RATE_HZ
        )
        self._pump_waveforms = synthesise_line_signal(rng, "pump", geometry).waveforms

    def simulate_nuisance(
        self, rng: np.random.Generator, kind: str, noise: np.ndarray
    ) -> np.ndarray:
        """Return a random minute of `noise` with one occurrence of a nuisance added after 20 s.

        If `kind` is "gate", the nuisance is one real blow that occurs 6 to 10 times. Otherwise it
        is a simulated pump that runs for 22 to 35 s. Both arrays have shape (time, channel).
        """
        sample_count = OCCURRENCE_DURATION_S * RATE_HZ
        start_index = rng.integers(len(noise) - sample_count)
        samples = noise[start_index:][:sample_count].copy()

        if kind == "gate":
            interval_count = rng.integers(5, 10)
            intervals_s = rng.uniform(1, 3.5, interval_count)
            scene = threats.synthesise_blow_sequence(self._suite.blows[0], intervals_s, rng)
        else:
            pump_offset = rng.integers(25 * RATE_HZ)
            pump_samples = int(rng.uniform(22, 35) * RATE_HZ)
            scene = self._pump_waveforms[pump_offset:][:pump_samples]

        level_db = NUISANCE_LEVEL_DB + rng.uniform(-1, 1) * LEVEL_SPREAD_DB
        peak_rms = self._median_rms[NUISANCE_CHANNEL] * 10 ** (level_db / 20)
        threats.add_scene(samples, scene, channel=NUISANCE_CHANNEL, start_s=20, peak_rms=peak_rms)
        return samples

    def count_nuisance_alarms(self, model: Model, kind: str, occurrence_count: int) -> int:
        """Count the alarms that `occurrence_count` nuisances of `kind` raise in `test_noise`.

        The seed is fixed, so every model receives the same occurrences.
        """
        rng = np.random.default_rng(1)
        alarm_count = 0
        for _ in range(occurrence_count):
            samples = self.simulate_nuisance(rng, kind, self.test_noise)
            alarm_count += _count_alarms_near_nuisance(model, samples)
        return alarm_count

    def count_continuous_alarms(self, model: Model, kind: str) -> int:
        """Count the alarms near the nuisance in one stream of `CONTINUOUS_MINUTES` occurrences.

        Unlike separate trials, one stream lets the evidence of the occurrences accumulate.
        """
        rng = np.random.default_rng(3)
        minutes = [
            self.simulate_nuisance(rng, kind, self.test_noise) for _ in range(CONTINUOUS_MINUTES)
        ]
        return _count_alarms_near_nuisance(model, np.concatenate(minutes))

    def measure_sparse_detection_percent(self, model: Model, trial_count: int) -> float:
        """Return the percentage of sparse digging at the nuisance's position that is detected.

        The noise is white, because the street's vehicles would discard the evidence.
        """
        rng = np.random.default_rng(4)
        noise_shape = (SPARSE_DURATION_S * RATE_HZ, self.noise.shape[1])
        detected_count = 0
        for _ in range(trial_count):
            samples = rng.standard_normal(noise_shape, np.float32)
            blow = self._suite.blows[rng.integers(1, len(self._suite.blows))]
            intervals_s = rng.uniform(30, 45, 8)
            scene = threats.synthesise_blow_sequence(
                blow, intervals_s, rng, duration_s=SPARSE_DURATION_S
            )
            median_rms = threats.compute_median_rms(samples[:, NUISANCE_CHANNEL, None])[0]
            peak_rms = median_rms * 10 ** (SPARSE_LEVEL_DB / 20)
            threats.add_scene(
                samples, scene, channel=NUISANCE_CHANNEL, start_s=30, peak_rms=peak_rms
            )
            detected_count += _count_alarms_near_nuisance(model, samples) > 0
        return 100 * detected_count / trial_count

    def measure_detection_percent(
        self, model: Model, kind: str, trial_count: int, is_at_nuisance_channel: bool = False
    ) -> float:
        """Return the percentage of threats added to `test_noise` that `model` detects.

        The seed depends only on `kind`, so every model receives the same trials.

        Args:
            model: The model to evaluate.
            kind: The threat scene, as a key of `ACCEPTED_LABELS_BY_KIND`.
            trial_count: The number of trials.
            is_at_nuisance_channel: Whether to centre each threat on `NUISANCE_CHANNEL`, instead of
                on a random channel outside the nuisance's radius.
        """
        rng = np.random.default_rng([2, list(ACCEPTED_LABELS_BY_KIND).index(kind)])
        min_channel = NUISANCE_CHANNEL + NUISANCE_RADIUS_CHANNELS + 1
        detected_count = 0
        for _ in range(trial_count):
            samples = self.test_noise[: TRIAL_DURATION_S * RATE_HZ].copy()
            scene = self._suite.generate_scene(rng, kind)
            # The channel is always drawn, so that later draws are the same in both modes.
            random_channel = int(rng.integers(min_channel, samples.shape[1]))
            channel = NUISANCE_CHANNEL if is_at_nuisance_channel else random_channel
            start_s = rng.uniform(20, max(30, TRIAL_DURATION_S - 10 - len(scene) / RATE_HZ))
            peak_rms = self._median_rms[channel] * 10 ** (THREAT_LEVEL_DB / 20)
            threats.add_scene(samples, scene, channel=channel, start_s=start_s, peak_rms=peak_rms)

            detected_count += any(
                alarm.label in ACCEPTED_LABELS_BY_KIND[kind] and abs(alarm.channel - channel) <= 4
                for _, alarm in detect_with_model(model, samples)
            )
        return 100 * detected_count / trial_count


def _is_near_nuisance(channel: int) -> bool:
    return abs(channel - NUISANCE_CHANNEL) <= NUISANCE_RADIUS_CHANNELS


def _count_alarms_near_nuisance(model: Model, samples: np.ndarray) -> int:
    alarms = (alarm for _, alarm in detect_with_model(model, samples))
    return sum(alarm.state == "start" and _is_near_nuisance(alarm.channel) for alarm in alarms)


def write_verdicts(
    street: StreetDataSet, kind: str, bundle_path: Path, output_directory: Path
) -> None:
    """Raise alarms on a recurring nuisance, label them as nuisances, and export their clips.

    The daemon's stream processor receives occurrences until it has raised `VERDICT_COUNT` alarms,
    or until it has received ten times that many occurrences.

    Args:
        street: The data set, whose `training_noise` is used.
        kind: One of `NUISANCE_KINDS`.
        bundle_path: The bundle that raises the alarms.
        output_directory: The directory that receives the labelled clips.
    """
    site = load_site(read_site(None, models=[str(bundle_path)], feed={"spacing_m": SPACING_M}))
    rng = np.random.default_rng(0)
    source = Source(0, street.noise.shape[1], RATE_HZ)
    with tempfile.TemporaryDirectory() as temporary_directory:
        state_directory = Path(temporary_directory)
        core = DaemonCore(site, state_directory, output_names=(), clocks=Clocks())
        with closing(core):
            for _ in range(10 * VERDICT_COUNT):
                if core.reporter.summary.alarm_count < VERDICT_COUNT:
                    samples = street.simulate_nuisance(rng, kind, street.training_noise)
                    processor = StreamProcessor(site, source, start_s=0, services=core.services)
                    list(processor.run([SampleBlock(samples, time_ns=0)]))

        journal = JournalClient(state_directory)
        verdicts = {
            alarm["id"]: "nuisance"
            for alarm in journal.iter_alarms(JournalQuery())
            if _is_near_nuisance(alarm["channel"])
        }
        Annotator(state_directory).set_verdicts(verdicts)
        clips = iter_annotated_clips(journal.iter_alarms(JournalQuery()), state_directory)
        export_labelled_clips(clips, output_directory)


def _prepare_site_export(street: StreetDataSet, scratch_directory: Path) -> list[str]:
    """Write the training noise to `scratch_directory`, and return the export arguments."""
    background_path = scratch_directory / "street.npy"
    np.save(background_path, street.training_noise)
    options = [f"--rate={RATE_HZ}", f"--spacing={SPACING_M}", "--spots=0"]
    return ["perimeter", f"--background={background_path}", *options]


def _prepare_verdict_export(
    street: StreetDataSet, nuisance_kind: str, base_bundle_path: Path, scratch_directory: Path
) -> list[str]:
    """Write the labelled clips and the noise, and return the arguments that retrain the bundle."""
    clip_directory = scratch_directory / "labelled"
    write_verdicts(street, nuisance_kind, base_bundle_path, clip_directory)
    site_arguments = _prepare_site_export(street, scratch_directory)
    return [*site_arguments, f"--from={base_bundle_path}", f"--data={clip_directory}"]


def measure_verdict_learning(
    data_directory: Path, bundle_directory: Path, scale: float
) -> Iterator[Row]:
    """Compare a site-trained model before and after training on verdicts for each nuisance.

    Args:
        data_directory: The directory that contains street/, strikes/ and walks/.
        bundle_directory: The cache of trained bundles. An existing bundle is not trained again.
        scale: The factor by which to multiply `TEST_OCCURRENCE_COUNT` and `TRIAL_COUNT`.
    """
    street = StreetDataSet(data_directory)
    occurrence_count = round(TEST_OCCURRENCE_COUNT * scale)
    trial_count = round(TRIAL_COUNT * scale)

    base_path = bundle_directory / "street.dasedge"
    export_if_missing(base_path, partial(_prepare_site_export, street))
    base_model = load_model(base_path)
    base_percents = {
        kind: street.measure_detection_percent(base_model, kind, trial_count)
        for kind in ACCEPTED_LABELS_BY_KIND
    }
    base_sparse_percent = street.measure_sparse_detection_percent(base_model, trial_count // 5)

    for nuisance_kind in NUISANCE_KINDS:
        retrained_path = bundle_directory / f"street-{nuisance_kind}.dasedge"
        prepare_export = partial(_prepare_verdict_export, street, nuisance_kind, base_path)
        export_if_missing(retrained_path, prepare_export)
        retrained_model = load_model(retrained_path)

        count_before = street.count_nuisance_alarms(base_model, nuisance_kind, occurrence_count)
        count_after = street.count_nuisance_alarms(retrained_model, nuisance_kind, occurrence_count)
        row_label = (
            f"Alarms from {occurrence_count} later occurrences of a {nuisance_kind}, "
            "before training on verdicts"
        )
        yield Row(row_label, count_before, "", DATA_DESCRIPTION)
        eliminated_percent = 100 * (1 - count_after / max(1, count_before))
        row_label = "  eliminated by the training"
        yield Row(row_label, eliminated_percent, "%", DATA_DESCRIPTION, at_least=90)

        row_label = f"  alarms when it recurs each minute for {CONTINUOUS_MINUTES} minutes"
        continuous_count = street.count_continuous_alarms(retrained_model, nuisance_kind)
        yield Row(row_label, continuous_count, "", DATA_DESCRIPTION)

        sparse_percent = street.measure_sparse_detection_percent(retrained_model, trial_count // 5)
        row_label = f"  sparse blows detected at its position ({base_sparse_percent:g}% before)"
        yield Row(row_label, sparse_percent, "%", "real blows added to simulated noise")

        decreases = {
            kind: base_percent
            - street.measure_detection_percent(retrained_model, kind, trial_count)
            for kind, base_percent in base_percents.items()
        }
        mean_decrease = np.mean(list(decreases.values()))
        row_label = "  decrease in the detection rate at other positions"
        yield Row(row_label, mean_decrease, "points", DATA_DESCRIPTION, under=2)
        for kind, decrease in decreases.items():
            row_label = f"    {SCENE_NAMES_BY_KIND[kind]}, from {base_percents[kind]:g}%"
            yield Row(row_label, decrease, "points", DATA_DESCRIPTION)

        for kind in ACCEPTED_LABELS_BY_KIND:
            percent_before, percent_after = (
                street.measure_detection_percent(
                    model, kind, trial_count // 5, is_at_nuisance_channel=True
                )
                for model in (base_model, retrained_model)
            )
            row_label = (
                f"  {SCENE_NAMES_BY_KIND[kind]} detected at the nuisance's position "
                f"({percent_before:g}% before)"
            )
            yield Row(row_label, percent_after, "%", DATA_DESCRIPTION)
