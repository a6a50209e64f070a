"""Runs and scores the trials of the threat suite.

A trial adds scenes to a random excerpt of noise, runs a new detector on it, and matches the alarms
with the scenes. docs/benchmarks.md defines the scoring.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bench.perimeter.quality import TimedAlarm, collect_timed_alarms
from bench.perimeter.threats import (
    ACCEPTED_LABELS_BY_KIND,
    RATE_HZ,
    SPACING_M,
    ThreatSuite,
    add_scene,
)
from calibration.scoring.nuisance import count_nuisance_alarms, list_ended_durations_s
from edge import Alarm, Detector, Model

TRIAL_DURATION_S = 120
WARM_UP_S = 20
"""The minimum duration of the noise before a trial's first scene."""
MATCH_TOLERANCE_M = 25
MATCH_TOLERANCE_S = 15

DetectFunction = Callable[[np.ndarray], list[TimedAlarm]]
"""Runs a new detector on samples with shape (time, channel), and returns its alarm reports."""


class Detection(NamedTuple):
    """An alarm that matches a trial's scenes. Times are relative to the last scene's start."""

    label: str
    position_error_m: float
    delay_s: float
    """The time at which the alarm was first reported."""
    start_error_s: float
    """The alarm's own `start_s`."""


@dataclass(frozen=True, kw_only=True)
class GroundTruth:
    """The position and the stream times of a trial's last scene."""

    channel: int
    spacing_m: float
    start_s: float
    end_s: float
    lead_s: float = 0.0
    """The time by which the trial's first scene precedes `start_s`."""
    tolerance_m: float = MATCH_TOLERANCE_M

    def iter_detections(self, timed_alarms: Iterable[TimedAlarm]) -> Iterator[Detection]:
        """Lazily yield a detection for each alarm whose first report matches, with any label."""
        min_start_s = self.start_s - self.lead_s - MATCH_TOLERANCE_S
        max_start_s = self.end_s + MATCH_TOLERANCE_S
        for report_time_s, alarm in timed_alarms:
            position_error_m = abs(alarm.channel - self.channel) * self.spacing_m
            is_time_match = min_start_s <= alarm.start_s <= max_start_s
            if alarm.state == "start" and is_time_match and position_error_m <= self.tolerance_m:
                yield Detection(
                    label=alarm.label,
                    position_error_m=position_error_m,
                    delay_s=report_time_s - self.start_s,
                    start_error_s=alarm.start_s - self.start_s,
                )

    def find_delay_s(self, timed_alarms: Iterable[TimedAlarm], labels: set[str]) -> float | None:
        """Return the delay of the first detection with one of `labels`, or None if there is none.

        `timed_alarms` is consumed only up to that detection, which stops a lazy trial early.
        """
        detections = self.iter_detections(timed_alarms)
        return next((item.delay_s for item in detections if item.label in labels), None)


@dataclass(frozen=True)
class TrialNoise:
    """A noise recording, and a detector that was not trained on its `scored_range`."""

    detect_alarms: DetectFunction
    noise: np.ndarray
    """The samples, with shape (time, channel), at `RATE_HZ` and `SPACING_M`."""
    median_rms: np.ndarray
    """Each channel's reference level for scenes, from `compute_median_rms`."""
    scored_range: range
    """The sample indices that trials and nuisance counts use."""

    def run_trial(
        self, rng: np.random.Generator, *scenes: tuple[np.ndarray, float]
    ) -> list[Detection]:
        """Add `scenes` to a random excerpt of the noise, and return the alarms that match them.

        Args:
            rng: The source of the excerpt, the channel and the start times.
            *scenes: Pairs of a scene and its level in dB. All are centred on one channel, and each
                starts at least 5 s after the previous one.
        """
        sample_count = TRIAL_DURATION_S * RATE_HZ
        start_index = rng.integers(
            self.scored_range.start, self.scored_range.stop - sample_count + 1
        )
        samples = self.noise[start_index : start_index + sample_count].astype(np.float32)
        channel = int(rng.integers(samples.shape[1]))

        scene_starts_s = []
        min_start_s = float(WARM_UP_S)
        for scene, level_db in scenes:
            duration_s = len(scene) / RATE_HZ
            max_start_s = max(WARM_UP_S + 10, TRIAL_DURATION_S - 10 - duration_s)
            start_s = rng.uniform(min_start_s, max(min_start_s, max_start_s))
            peak_rms = self.median_rms[channel] * 10 ** (level_db / 20)
            add_scene(samples, scene, channel=channel, start_s=start_s, peak_rms=peak_rms)
            scene_starts_s.append(start_s)
            min_start_s = start_s + 5

        truth = GroundTruth(
            channel=channel,
            spacing_m=SPACING_M,
            start_s=scene_starts_s[-1],
            end_s=scene_starts_s[-1] + duration_s,
            lead_s=scene_starts_s[-1] - scene_starts_s[0],
        )
        return list(truth.iter_detections(self.detect_alarms(samples)))

    def detect_background_alarms(self) -> list[Alarm]:
        """Return the reports on the unmodified noise whose `end_s` is not before `scored_range`.

        The detector also processes all the noise before that range, and is finished at its end.
        """
        timed_alarms = self.detect_alarms(self.noise[: self.scored_range.stop])
        return [
            alarm for _, alarm in timed_alarms if alarm.end_s * RATE_HZ >= self.scored_range.start
        ]


def detect_with_model(model: Model, samples: np.ndarray) -> list[TimedAlarm]:
    """Run a new detector on `samples`, with shape (time, channel), at `RATE_HZ` and `SPACING_M`."""
    return collect_timed_alarms(Detector(model, RATE_HZ, samples.shape[1], SPACING_M), [samples])


def run_trials(
    trial_noises: Sequence[TrialNoise],
    suite: ThreatSuite,
    *,
    kind: str,
    level_db: int,
    trial_count: int,
) -> list[list[Detection]]:
    """Run `trial_count` trials that cycle through `trial_noises`, and return each one's detections.

    Each trial has one scene of `kind` from `suite`, at `level_db`. The seed depends only on `kind`
    and `level_db`, so every detector receives the same trials.
    """
    rng = np.random.default_rng([level_db, list(ACCEPTED_LABELS_BY_KIND).index(kind)])
    trials = []
    for trial_index in range(trial_count):
        trial_noise = trial_noises[trial_index % len(trial_noises)]
        trials.append(trial_noise.run_trial(rng, (suite.generate_scene(rng, kind), level_db)))
    return trials


def compute_detection_percent(trials: list[list[Detection]], labels: set[str]) -> float:
    """Return the percentage of `trials` that have a detection with one of `labels`."""
    detected_count = sum(
        any(detection.label in labels for detection in detections) for detections in trials
    )
    return 100 * detected_count / len(trials)


def measure_nuisance_rate(trial_noises: Sequence[TrialNoise], labels: set[str]) -> float:
    """Return the nuisance alarms with one of `labels` per 30 minutes of unmodified noise.

    A long alarm counts more than once, as `count_nuisance_alarms` defines.
    """
    alarms = [
        alarm
        for trial_noise in trial_noises
        for alarm in trial_noise.detect_background_alarms()
        if alarm.label in labels
    ]
    nuisance_count = count_nuisance_alarms(list_ended_durations_s(alarms))
    return nuisance_count * 1800 / sum_scored_duration_s(trial_noises)


def sum_scored_duration_s(trial_noises: Sequence[TrialNoise]) -> float:
    """Return the total duration of the scored ranges of `trial_noises`."""
    return sum(len(trial_noise.scored_range) for trial_noise in trial_noises) / RATE_HZ
