"""Adds simulated threats to the noise of chosen channels, and tests which models detect them.

A trial uses the recorded noise around its own channel where there is a background, because the
noise level and the per-channel thresholds both vary along a line.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibration.comparison.threats import ThreatFamily, get_threat_family, synthesise_threat
from calibration.data.background import Background
from calibration.scoring.replay import compute_hits, create_replay_pipeline, track_hits
from edge import Alarm, Model
from edge.dsp.decimator import Decimator
from edge.front_ends.framer import iter_window_batches
from edge.model.manifest import as_logit
from edge.model.peaks import PeakAccumulator
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import RecordingInfo
from edge.scan.pool import map_in_forked_processes
from edge.simulate.line import Line
from edge.storage.sample_buffer import compute_decimation_factor

# The levels above the noise at which each threat is tested, in ascending order.
LEVELS_DB = (9, 15, 21, 30)
# The duration of noise that follows the threat.
TAIL_S = 3.0
# An alarm detects a threat if it is within the larger of these two distances.
DETECTION_RADIUS_M = 25.0
DETECTION_RADIUS_CHANNELS = 6
# A level sweep scores each of SWEEP_THREAT_COUNT threats at each of SWEEP_LEVELS_DB.
SWEEP_LEVELS_DB = np.arange(0, 43, 3)
SWEEP_THREAT_COUNT = 8
# The values of `SkippedThreat.reason`.
BACKGROUND_ALARM_REASON = "the background alone raises an alarm"
NO_SIGNAL_REASON = "the channel has no signal"


class Trial(NamedTuple):
    """The result of adding one simulated threat, at one level, to the noise of `channel`."""

    channel: int
    label: str
    kind: str
    level_db: float
    is_detected: tuple[bool, ...]
    """Whether each model detected the threat, in the order of the models."""


class SkippedThreat(NamedTuple):
    """A threat that has no trial at any level. The field names are also JSON keys."""

    channel: int
    label: str
    reason: str


@dataclass(frozen=True)
class TrialEnvironment:
    """The line on which trials are run, and the source of its noise."""

    line_info: RecordingInfo
    """The sample rate, channel count and spacing of the whole line."""
    site_context: SiteContext
    background: Background | None
    """A threat-free recording of the line. If it is None, the noise is simulated."""

    def run_trials(
        self, models: Sequence[Model], channel: int, trial_index: int
    ) -> Iterator[Trial | SkippedThreat]:
        """Yield the trials of one threat of each label, at each of `LEVELS_DB`.

        A `SkippedThreat` replaces the trials of a label that cannot be tested on this noise.

        Args:
            models: The models to test, which must have the same threat family.
            channel: The channel of the line on which the threats are centred.
            trial_index: Selects the kind of each threat. With `channel`, it also seeds the
                waveforms and the choice of noise.
        """
        rng = np.random.default_rng([trial_index, channel])
        family = get_threat_family(models[0].manifest)
        noise, info, column_index = self._extract_noise(rng, models, family, channel)
        noise_alarms_by_model = self._detect_alarms(models, noise, info)

        def match_alarms(alarms_by_model: list[list[Alarm]], label: str) -> tuple[bool, ...]:
            radius_channels = _compute_detection_radius_channels(info)
            return tuple(
                any(
                    alarm.label in _get_accepted_labels(model, label)
                    and alarm.end_s > family.warmup_s
                    and abs(alarm.channel - channel) <= radius_channels
                    for alarm in alarms
                )
                for model, alarms in zip(models, alarms_by_model, strict=True)
            )

        for label in dict.fromkeys(label for model in models for label in model.manifest.labels):
            kinds = family.get_kinds(label)
            if not kinds:
                continue
            # If the noise alone raises a matching alarm, that alarm would count as a detection.
            if any(match_alarms(noise_alarms_by_model, label)):
                yield SkippedThreat(channel, label, BACKGROUND_ALARM_REASON)
                continue

            kind = kinds[trial_index % len(kinds)]
            threat = synthesise_threat(
                rng, family, kind, noise=noise, info=info, column_index=column_index
            )
            # The threat is scaled to the noise, so it is zero on a channel that has no signal.
            if not threat.any():
                yield SkippedThreat(channel, label, NO_SIGNAL_REASON)
                continue

            for level_db in LEVELS_DB:
                alarms_by_model = self._detect_alarms(
                    models, _add_threat(noise, threat, level_db), info
                )
                yield Trial(
                    channel=channel,
                    label=label,
                    kind=kind,
                    level_db=level_db,
                    is_detected=match_alarms(alarms_by_model, label),
                )

    def measure_logits_by_level(
        self, model: Model, label: str, channel: int, stop_logit: float
    ) -> np.ndarray:
        """Raise the level of threats of `label` at `channel`, until each reaches `stop_logit`.

        Returns:
            The highest confirmed logit of `model` near `channel`, with shape (threat, level). The
            levels are `SWEEP_LEVELS_DB`, and those that were not tested repeat the last logit.
            There are no rows if `label` has no simulated threat.
        """
        manifest = model.manifest
        family = get_threat_family(manifest)
        kinds = family.get_kinds(label)

        def measure_threat_logits(threat_index: int) -> np.ndarray:
            rng = np.random.default_rng([threat_index, channel])
            noise, info, column_index = self._extract_noise(rng, [model], family, channel)
            kind = kinds[threat_index % len(kinds)]
            threat = synthesise_threat(
                rng, family, kind, noise=noise, info=info, column_index=column_index
            )
            columns = np.arange(info.channel_count)
            is_near = np.abs(columns - column_index) <= _compute_detection_radius_channels(info)

            logits = []
            for level_db in SWEEP_LEVELS_DB:
                peaks = PeakAccumulator(manifest, info.channel_count, info.spacing_m)
                pipeline = create_replay_pipeline(model, info, self.site_context, peaks=peaks)
                compute_hits(pipeline, [_add_threat(noise, threat, level_db)])
                peak_logits = peaks.drain_logits(columns)
                logits.append(peak_logits[manifest.labels.index(label), is_near].max())
                if logits[-1] >= stop_logit:
                    break
            return np.pad(logits, (0, len(SWEEP_LEVELS_DB) - len(logits)), "edge")

        threat_count = SWEEP_THREAT_COUNT if kinds else 0
        sweeps = list(map_in_forked_processes(measure_threat_logits, range(threat_count)))
        logits_by_level = np.reshape(sweeps, (-1, len(SWEEP_LEVELS_DB)))

        # If the background itself has a hit there, its logit would hide that of a low-level threat.
        has_background_hit = logits_by_level[:, 0] >= as_logit(manifest.thresholds[label])
        if self.background and has_background_hit.any():
            simulated_environment = replace(self, background=None)
            simulated_logits = simulated_environment.measure_logits_by_level(
                model, label, channel, stop_logit
            )
            logits_by_level[has_background_hit] = simulated_logits[has_background_hit]
        return logits_by_level

    def _extract_noise(
        self, rng: np.random.Generator, models: Sequence[Model], family: ThreatFamily, channel: int
    ) -> tuple[np.ndarray, RecordingInfo, int]:
        """Extract or simulate the noise around `channel` for one trial.

        The noise is decimated as far as all of `models` allow.

        Returns:
            The noise as float32 with shape (time, channel), its metadata including its location on
            the line, and the column of `channel` in it.
        """
        line_info = self.line_info
        channels = self._select_excerpt_channels(models, family, channel)
        min_rate_hz = max(model.manifest.front_end.min_storage_rate_hz for model in models)
        decimation_factor = compute_decimation_factor(min_rate_hz, line_info.rate_hz)
        rate_hz = line_info.rate_hz / decimation_factor
        duration_s = family.warmup_s + family.duration_s + TAIL_S

        if self.background is None:
            seed = int(rng.integers(1 << 32))
            simulated_line = Line(len(channels), line_info.spacing_m or 5, rate_hz, seed)
            noise = simulated_line.scene(duration_s).samples()
        else:
            noise = _read_random_excerpt(
                rng,
                self.background,
                channels,
                sample_count=round(duration_s * line_info.rate_hz),
                decimation_factor=decimation_factor,
            )

        info = replace(
            line_info,
            rate_hz=rate_hz,
            channel_count=len(channels),
            sample_count=len(noise),
            start_ns=None,
            first_channel=channels.start,
            line_channel_count=line_info.channel_count,
        )
        # Each channel's offset is removed in float64, so that it costs no precision in float32.
        offsets = np.nan_to_num(noise[0].astype(float))
        return (noise - offsets).astype(np.float32), info, channel - channels.start

    def _select_excerpt_channels(
        self, models: Sequence[Model], family: ThreatFamily, channel: int
    ) -> range:
        """Return the channels within the family's radius of `channel`.

        Near an end of the line, the range is shifted so that it keeps its width. It starts at a
        cell boundary of every model, so that its cells are the same as those of the whole line.
        """
        spacing_m = self.line_info.spacing_m
        channel_count = self.line_info.channel_count
        layouts = (model.manifest.front_end.compute_layout(spacing_m) for model in models)
        alignment = math.lcm(*(layout.cell_channels for layout in layouts))
        radius_channels = max(family.radius_channels, math.ceil(family.radius_m / (spacing_m or 1)))

        max_first_channel = channel_count - 2 * radius_channels - 1
        first_channel = max(0, min(channel - radius_channels, max_first_channel))
        first_channel = first_channel // alignment * alignment
        last_channel = max(channel + radius_channels, first_channel + 2 * radius_channels)
        return range(channel_count)[first_channel : last_channel + 1]

    def _detect_alarms(
        self, models: Sequence[Model], samples: np.ndarray, info: RecordingInfo
    ) -> list[list[Alarm]]:
        """Return each model's alarm reports for `samples`, on the channels of the whole line."""
        # Models with equal front ends share their features.
        batches_by_front_end = {
            front_end: list(iter_window_batches(front_end, [samples], info.rate_hz, info.spacing_m))
            for front_end in {model.manifest.front_end for model in models}
        }

        alarms_by_model = []
        for model in models:
            pipeline = create_replay_pipeline(model, info, self.site_context)
            batches = batches_by_front_end[model.manifest.front_end]
            detections = list(pipeline.detector.analyse_batches(batches))
            hits = pipeline.complete_step(None, detections, health_samples=[]).hits
            alarms_by_model.append(track_hits(hits, model.manifest, info, self.site_context))
        return alarms_by_model


def _read_random_excerpt(
    rng: np.random.Generator,
    background: Background,
    channels: range,
    sample_count: int,
    decimation_factor: int,
) -> np.ndarray:
    """Read `sample_count` samples of `channels` from a random offset, and decimate them."""
    start_index = int(rng.integers(max(1, len(background.sample_range) - sample_count)))
    blocks = background.slice_samples(start_index, start_index + sample_count).iter_blocks()
    decimator = Decimator(decimation_factor)
    noise = np.concatenate(
        [np.array(decimator(block[:, channels.start : channels.stop])) for block in blocks]
    )

    # A background that is too short is extended by reflection.
    padding_samples = max(0, sample_count // decimation_factor - len(noise))
    return np.pad(noise, ((0, padding_samples), (0, 0)), "reflect")


def _add_threat(noise: np.ndarray, threat: np.ndarray, level_db: float | np.integer) -> np.ndarray:
    return noise + threat * 10 ** (level_db / 20)


def _compute_detection_radius_channels(info: RecordingInfo) -> float:
    spacing_m = info.spacing_m or DETECTION_RADIUS_M
    return max(DETECTION_RADIUS_CHANNELS, DETECTION_RADIUS_M / spacing_m)


def _get_accepted_labels(model: Model, label: str) -> tuple[str, ...]:
    """Return the alarm labels of `model` that count as a detection of a threat of `label`.

    They include the labels of higher priority, because an open alarm with one of those prevents a
    nearby alarm of `label` from starting.
    """
    labels = model.manifest.labels
    return labels[: labels.index(label) + 1] if label in labels else ()


def compute_sensitivity_loss_db(
    logits_by_level: np.ndarray, old_logit: float, new_logit: float
) -> float | None:
    """Return the additional level that the median threat needs to reach a raised threshold.

    Args:
        logits_by_level: The result of `TrialEnvironment.measure_logits_by_level`.
        old_logit: The previous threshold. Threats that never reach it are ignored.
        new_logit: The raised threshold.

    Returns:
        The increase in decibels. It is infinite if the median threat reaches `new_logit` at no
        level, and None if no threat reaches `old_logit`.
    """
    losses_db = [
        _interpolate_level_db(logits, new_logit) - _interpolate_level_db(logits, old_logit)
        for logits in logits_by_level
        if logits.max() >= old_logit
    ]
    return float(np.median(losses_db)) if losses_db else None


def _interpolate_level_db(logits: np.ndarray, threshold_logit: float) -> float:
    """Return the level at which `logits`, (level,), first reach the threshold, or else infinity."""
    detected_indices = np.flatnonzero(logits >= threshold_logit)
    if not len(detected_indices):
        return math.inf
    crossing = slice(max(0, detected_indices[0] - 1), detected_indices[0] + 1)
    return float(np.interp(threshold_logit, logits[crossing], SWEEP_LEVELS_DB[crossing]))
