"""Measures nuisance alarms and detection on real records of a geophone line beside a railway.

The records contain trains and a fixed impulsive source, and are taken to contain no threat. The
data directory must contain railway/, strikes/ and walks/.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness.rows import Row
from bench.perimeter.streams import LineFormat, Stream, create_trial_rng, report_detections
from bench.perimeter.street import DATA_DESCRIPTION
from bench.perimeter.threats import (
    ACCEPTED_LABELS_BY_KIND,
    EXCAVATION_KINDS,
    EXCAVATION_LABELS,
    SCENE_NAMES_BY_KIND,
    ThreatSuite,
    add_scene,
    compute_median_rms,
)
from bench.perimeter.trials import GroundTruth
from edge import Alarm, Model
from edge.core.errors import DataError
from edge.scan.pool import map_in_forked_processes

RATE_HZ = 500
SPACING_M = 1.5
TRIALS_PER_RECORD = 20
THREAT_LEVEL_DB = 15
THREAT_START_S = 40
THREAT_CHANNELS = range(60, 88)


class RecordGroup(NamedTuple):
    """Records that are reported together, because all or none of them were trained on."""

    description: str
    names: list[str]
    max_alarm_percent: float


def group_records(names: list[str], training_groups: Collection[str]) -> list[RecordGroup]:
    """Split `names`, such as "railway/1001", by whether they are among `training_groups`.

    The target is looser for a model that was trained on no record of the site.
    """
    trained_names = [name for name in names if name in training_groups]
    if not any(group.startswith("railway/") for group in training_groups):
        return [RecordGroup("site not trained on", names, max_alarm_percent=30)]
    held_out_names = [name for name in names if name not in trained_names]
    groups = [
        RecordGroup("records trained on", trained_names, max_alarm_percent=5),
        RecordGroup("records held out", held_out_names, max_alarm_percent=5),
    ]
    return [group for group in groups if group.names]


def compute_alarm_time_s(alarms: Iterable[Alarm], duration_s: float) -> float:
    """Return the time from 0 to `duration_s` that is inside a `digging` or `machinery` alarm."""
    spans_s = sorted(
        (alarm.start_s, min(alarm.end_s, duration_s))
        for alarm in alarms
        if alarm.state == "end" and alarm.label in EXCAVATION_LABELS
    )
    total_s = 0.0
    covered_until_s = 0.0
    for start_s, end_s in spans_s:
        total_s += max(0, end_s - max(start_s, covered_until_s))
        covered_until_s = max(covered_until_s, end_s)
    return total_s


def measure_railway(model: Model, data_directory: Path, scale: float) -> Iterator[Row]:
    """Measure the time in alarm on each unmodified record, and the detection of added threats.

    `scale` multiplies `TRIALS_PER_RECORD`.

    Raises:
        DataError: If `data_directory` has no railway records.
    """
    records = {
        f"railway/{path.stem}": np.load(path).astype(np.float32)
        for path in sorted(data_directory.glob("railway/*.npy"))
    }
    if not records:
        raise DataError(f"{data_directory}: no file matches railway/*.npy; expected at least one")
    suite = ThreatSuite(data_directory, RATE_HZ, SPACING_M)
    median_rms = {name: compute_median_rms(samples, RATE_HZ) for name, samples in records.items()}

    def measure_alarm_percent(name: str) -> float:
        duration_s = len(records[name]) / RATE_HZ
        alarms = [alarm for _, alarm in _make_stream(records[name]).iter_alarms(model)]
        return 100 * compute_alarm_time_s(alarms, duration_s) / duration_s

    def measure_delay_s(trial: tuple[str, str, int]) -> float | None:
        kind, name, trial_index = trial
        rng = create_trial_rng(f"{name} {kind}", trial_index)
        scene = suite.generate_scene(rng, kind)
        channel = int(rng.choice(THREAT_CHANNELS))
        samples = records[name].copy()
        add_scene(
            samples,
            scene,
            channel=channel,
            start_s=THREAT_START_S,
            peak_rms=median_rms[name][channel] * 10 ** (THREAT_LEVEL_DB / 20),
            rate_hz=RATE_HZ,
        )
        end_s = THREAT_START_S + len(scene) / RATE_HZ
        truth = GroundTruth(
            channel=channel, spacing_m=SPACING_M, start_s=THREAT_START_S, end_s=end_s
        )
        timed_alarms = _make_stream(samples).iter_alarms(model)
        return truth.find_delay_s(timed_alarms, ACCEPTED_LABELS_BY_KIND[kind])

    trial_indices = range(math.ceil(TRIALS_PER_RECORD * scale))
    for group in group_records(list(records), model.manifest.trained_on.training_groups):
        prefix = f"Railway, {group.description}"
        percents = list(map_in_forked_processes(measure_alarm_percent, group.names))
        row_label = f"{prefix}: time in a `digging` or `machinery` alarm"
        yield Row(row_label, np.mean(percents), "%", "real", under=group.max_alarm_percent)
        yield Row(f"  highest of {len(percents)} records", max(percents), "%", "real")

        for kind in EXCAVATION_KINDS:
            trials = [(kind, name, index) for name in group.names for index in trial_indices]
            delays_s = list(map_in_forked_processes(measure_delay_s, trials))
            row_label = f"{prefix}: {SCENE_NAMES_BY_KIND[kind]} at +{THREAT_LEVEL_DB} dB"
            yield from report_detections(row_label, delays_s, DATA_DESCRIPTION, min_percent=95)


def _make_stream(samples: np.ndarray) -> Stream:
    return Stream(LineFormat(RATE_HZ, SPACING_M, channel_count=samples.shape[1]), [samples])
