"""Generates the training strips of `tunnel`: a few seconds of one sensor, with a target per hop.

Each batch is newly mixed and augmented from labelled clips. Its features come from the runtime's
front end, so that they are the same in training and in deployment.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len

from calibration.data.clips import LabelledClip
from calibration.data.steady_noise import compute_peak_rms, extract_steady_noises
from edge.front_ends.feature_extractor import FeatureExtractor
from edge.front_ends.streaming import DB_PER_UNIT
from edge.front_ends.tunnel import ImpactFeatureExtractor, to_network_layout
from edge.simulate.ground import sample_log_uniform
from edge.simulate.point_signals import simulate_drill, simulate_passing_train
from export.tasks.tunnel.recipe import TunnelRecipe
from export.training import augment
from export.training.fit import Batch

STRIP_HOPS = 12
# Filtering by FFT is circular, so this many samples are discarded at each end of a strip.
MARGIN_SAMPLES = 64
# The largest relative change of frequency.
MAX_PITCH_SHIFT = 0.2
# An alarm is expected between these delays after a blow's onset.
MIN_ALARM_DELAY_S = 0.17
MAX_ALARM_DELAY_S = 0.8
# An alarm is not penalised until this long after the end of a blow's span.
ALARM_TAIL_S = 1.0
# A hop can be a positive example only if more than this many of its samples precede the end of the
# stream.
MIN_VALID_HOP_SAMPLES = 128
# The fraction of strips that are drawn from clips with a target.
TARGET_FRACTION = 0.38
# The fraction of strips that are drawn from simulated clips, if there are also recorded clips.
SIMULATED_FRACTION = 0.35
# The probability that a harmless strip is replaced with machine noise, which is the most common
# input of a real sensor.
MACHINE_ONLY_PROBABILITY = 0.2
# The probabilities of packet loss, in a strip of only machine noise and in any other strip.
MACHINE_PACKET_LOSS_PROBABILITY = 0.5
PACKET_LOSS_PROBABILITY = 0.2
# A blow is a positive example only if it exceeds the floor by this much in some group of bands.
MIN_DETECTABLE_DB = 6.5
# The number of simulated noise waveforms. As many recorded ones are added if any clip is steady.
NOISE_BANK_SIZE = 600


class _Excerpt(NamedTuple):
    """A segment of a clip."""

    samples: np.ndarray
    start_index: int
    """The index of the first sample in the clip. It is negative if the segment starts earlier."""
    onset: tuple[str, int] | None
    """The label and the clip's sample index of the onset that the segment was chosen to contain."""


class SensorStripSampler:
    """Draws batches of augmented strips from labelled clips.

    Args:
        rng: The generator for all random choices.
        recipe: Defines the front end and the targets.
        recorded_clips: Real single-sensor clips at the front end's sample rate. Can be empty.
        simulated_clips: Simulated clips, which supply `SIMULATED_FRACTION` of the strips if there
            are also recorded clips.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        recipe: TunnelRecipe,
        recorded_clips: Sequence[LabelledClip],
        simulated_clips: Sequence[LabelledClip],
    ) -> None:
        front_end = recipe.front_end
        rate_hz = front_end.rate_hz
        self._rng = rng
        self._front_end = front_end
        self._rate_hz = rate_hz
        self._targets = recipe.network_targets
        self._strip_samples = front_end.window_samples + (STRIP_HOPS - 1) * front_end.hop_samples
        self._padded_samples = next_fast_len(self._strip_samples + 2 * MARGIN_SAMPLES, real=True)

        self._clips = [*recorded_clips, *simulated_clips]
        self._peak_rms = np.array([compute_peak_rms(clip.samples, rate_hz) for clip in self._clips])
        is_threat = np.array([not clip.labels.isdisjoint(self._targets) for clip in self._clips])
        is_recorded = np.arange(len(self._clips)) < len(recorded_clips)
        self._threat_cdf = self._compute_clip_cdf(is_threat, is_recorded)
        self._harmless_cdf = self._compute_clip_cdf(~is_threat, is_recorded)

        self._noise_bank = self._build_noise_bank(recorded_clips)
        self._room_responses = augment.generate_room_responses(rng, self._padded_samples, rate_hz)

    def draw_batch(self, strip_count: int) -> Batch:
        """Draw `strip_count` new strips.

        Returns:
            The features, with shape (strip, group, frame, feature), and the target values, with
            shape (strip, hop, target). A target value is 1 where an alarm is expected, 0 where none
            is allowed, and NaN where the loss must ignore the score.
        """
        rng = self._rng
        # Resampling from `source_samples` to `_padded_samples` shifts the pitch of the whole batch.
        pitch_factor = 1 + rng.uniform(-1, 1) * MAX_PITCH_SHIFT
        source_samples = next_fast_len(round(self._padded_samples * pitch_factor), real=True)

        is_threat = rng.random(strip_count) < TARGET_FRACTION
        threat_indices = self._draw_clip_indices(self._threat_cdf, strip_count)
        harmless_indices = self._draw_clip_indices(self._harmless_cdf, strip_count)
        clip_indices = np.where(is_threat, threat_indices, harmless_indices)

        waveforms = np.empty((strip_count, source_samples), np.float32)
        target_values = np.empty((strip_count, STRIP_HOPS, len(self._targets)), np.float32)
        valid_ranges = []
        for row, clip_index in enumerate(clip_indices):
            waveforms[row], target_values[row], valid_range = self._draw_strip(
                clip_index, source_samples
            )
            valid_ranges.append(valid_range)

        is_harmless = (target_values == 0).all(axis=(1, 2))
        unfiltered_stds = waveforms.std(axis=1) + 1e-12
        waveforms = augment.apply_random_response(
            rng,
            waveforms,
            is_harmless,
            sample_count=self._padded_samples,
            room_responses=self._room_responses,
        )
        peak_rms = self._peak_rms[clip_indices] * waveforms.std(axis=1) / unfiltered_stds
        self._add_noise_and_faults(waveforms, is_harmless, peak_rms)

        waveforms = waveforms[:, MARGIN_SAMPLES : MARGIN_SAMPLES + self._strip_samples]
        for waveform, (start_index, stop_index) in zip(waveforms, valid_ranges, strict=True):
            waveform[: max(0, start_index)] = np.nan
            waveform[max(0, stop_index) :] = np.nan

        features = self._compute_features(np.ascontiguousarray(waveforms.T))
        is_undetectable = ~_find_detectable_strips(features, target_values)
        target_values[(target_values == 1) & is_undetectable[:, None, None]] = np.nan
        return features, target_values

    def _compute_clip_cdf(self, is_eligible: np.ndarray, is_recorded: np.ndarray) -> np.ndarray:
        """Return the cumulative probabilities of drawing each clip, among the eligible clips.

        Within the recorded clips, and within the simulated clips, a label's total probability is
        proportional to the square root of its clip count. All arrays have shape (clip,).
        """
        clip_labels = [min(clip.labels) for clip in self._clips]
        weights = np.zeros(len(clip_labels))
        subsets = ((is_recorded, 1 - SIMULATED_FRACTION), (~is_recorded, SIMULATED_FRACTION))
        for is_in_subset, fraction in subsets:
            clip_indices = np.flatnonzero(is_eligible & is_in_subset)
            if clip_indices.size:
                _, label_indices, label_counts = np.unique(
                    np.take(clip_labels, clip_indices), return_inverse=True, return_counts=True
                )
                clip_weights = fraction * label_counts[label_indices] ** -0.5
                weights[clip_indices] = clip_weights / np.sqrt(label_counts).sum()
        return np.cumsum(weights / weights.sum())

    def _build_noise_bank(self, recorded_clips: Sequence[LabelledClip]) -> np.ndarray:
        """Return machine noise with shape (noise, time), with the simulated rows first."""
        rng = self._rng
        rate_hz = self._rate_hz
        sample_count = 2 * self._padded_samples

        harmless_clips = [clip for clip in recorded_clips if clip.labels.isdisjoint(self._targets)]
        recorded_noises = extract_steady_noises(
            rng,
            harmless_clips,
            noise_count=NOISE_BANK_SIZE,
            sample_count=sample_count,
            rate_hz=rate_hz,
        )

        simulated_noises = augment.generate_noise_bank(rng, NOISE_BANK_SIZE, sample_count, rate_hz)
        simulated_noises = simulated_noises[:, :sample_count]
        # Every third noise is attenuated, and a drill or a passing train is added to it.
        for noise in simulated_noises[::3]:
            simulate_source = simulate_drill if rng.random() < 0.2 else simulate_passing_train
            noise *= np.float32(sample_log_uniform(rng, 0.02, 0.5))
            source_signal = simulate_source(rng, 2 * sample_count, rate_hz)
            offset = rng.integers(sample_count)
            noise += source_signal[offset:][:sample_count]
        return np.array([*simulated_noises, *recorded_noises])

    def _draw_clip_indices(self, clip_cdf: np.ndarray, clip_count: int) -> np.ndarray:
        return np.searchsorted(clip_cdf, self._rng.random(clip_count) * clip_cdf[-1])

    def _draw_excerpt(self, clip_index: int, sample_count: int) -> _Excerpt:
        """Draw a segment of a clip, which contains a target's onset if the clip has any."""
        rng = self._rng
        clip = self._clips[clip_index]
        start_index = int(rng.integers(len(clip.samples))) - sample_count // 2

        candidate_onsets = [
            (label, onset_index) for label, onset_index in clip.onsets if label in self._targets
        ]
        if not candidate_onsets and rng.random() < 0.75:
            candidate_onsets = list(clip.onsets)

        onset = None
        if candidate_onsets:
            onset = candidate_onsets[rng.integers(len(candidate_onsets))]
            _, onset_index = onset
            # A tenth of the onsets are at the very start of the strip.
            max_pre_onset_fraction = 0.04 if rng.random() < 0.1 else 0.72
            pre_onset_samples = rng.uniform(0, max_pre_onset_fraction) * sample_count
            start_index = int(onset_index - pre_onset_samples - 1.3 * MARGIN_SAMPLES)
        return _Excerpt(_read_padded_samples(clip, start_index, sample_count), start_index, onset)

    def _draw_strip(
        self, clip_index: int, source_samples: int
    ) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
        """Mix one strip from a clip, before its pitch is shifted and noise is added.

        Returns:
            The waveform, which has `source_samples` samples; the target values, with shape (hop,
            target); and the start and stop indices of the valid samples in the final strip.
        """
        rng = self._rng
        clip = self._clips[clip_index]
        rate_hz = self._rate_hz
        waveform, excerpt_start, onset = self._draw_excerpt(clip_index, source_samples)
        is_blow = onset is not None and onset[0] in self._targets
        resampling_ratio = source_samples / self._padded_samples

        def to_strip_index(clip_sample_index: float) -> int:
            return int((clip_sample_index - excerpt_start) / resampling_ratio) - MARGIN_SAMPLES

        lags = [0]
        if onset and rng.random() < 0.2:
            lags = self._add_repetitions(waveform, clip, excerpt_start)
        if rng.random() < 0.15:
            self._add_harmless_signal(waveform, clip_index, max_level_db=-12 if is_blow else 0)

        valid_start = 0
        valid_stop = self._strip_samples
        if len(lags) == 1 and rng.random() < 0.6:
            # The stream contains only the clip, as it does when the clip is scanned as a file.
            valid_start = to_strip_index(0)
            valid_stop = min(valid_stop, to_strip_index(len(clip.samples)))
        if onset and rng.random() < 0.06:
            # The stream ends before the signal has decayed.
            post_onset_samples = int(rng.uniform(MIN_ALARM_DELAY_S, 0.5) * rate_hz)
            valid_stop = min(valid_stop, to_strip_index(onset[1]) + post_onset_samples)

        hop_samples = self._front_end.hop_samples
        hop_stops = self._front_end.window_samples + hop_samples * np.arange(STRIP_HOPS)
        target_values = np.zeros((STRIP_HOPS, len(self._targets)), np.float32)
        for label, span_start, span_stop in clip.spans:
            if label in self._targets:
                ignored_start = to_strip_index(span_start + lags[0])
                ignored_stop = to_strip_index(span_stop + lags[-1]) + ALARM_TAIL_S * rate_hz
                is_ignored = (hop_stops > ignored_start) & (hop_stops < ignored_stop)
                target_values[is_ignored, self._targets.index(label)] = np.nan

        if onset and is_blow:
            label, onset_index = onset
            delays_s = (hop_stops - to_strip_index(onset_index)) / rate_hz
            is_alarm_due = (
                (delays_s >= MIN_ALARM_DELAY_S)
                & (delays_s <= MAX_ALARM_DELAY_S)
                & (hop_stops < valid_stop + hop_samples - MIN_VALID_HOP_SAMPLES)
            )
            target_values[is_alarm_due, self._targets.index(label)] = 1
        return waveform, target_values, (valid_start, valid_stop)

    def _add_repetitions(
        self, waveform: np.ndarray, clip: LabelledClip, start_index: int
    ) -> list[int]:
        """Add periodic copies of `clip` to `waveform`, which is its segment from `start_index`.

        Copies can precede and follow the original, so the labelled onset need not be the first.

        Returns:
            The lag of each copy in samples, in increasing order, including 0 for the original.
        """
        rng = self._rng
        period_samples = int(sample_log_uniform(rng, 0.35, 1.3) * self._rate_hz)
        start_period = -rng.integers(0, 5)
        stop_period = rng.integers(1, 5)
        lags = [period_samples * period for period in range(start_period, stop_period)]
        for lag in lags:
            if lag != 0:
                gain = np.float32(rng.uniform(0.5, 1.1))
                waveform += _read_padded_samples(clip, start_index - lag, len(waveform)) * gain
        return lags

    def _add_harmless_signal(
        self, waveform: np.ndarray, clip_index: int, max_level_db: float
    ) -> None:
        """Add a harmless excerpt to `waveform`, at most `max_level_db` relative to its clip."""
        (harmless_index,) = self._draw_clip_indices(self._harmless_cdf, 1)
        level_db = self._rng.uniform(-30, max_level_db)
        peak_rms = 10 ** (level_db / 20) * self._peak_rms[clip_index]
        gain = np.float32(peak_rms / max(self._peak_rms[harmless_index], 1e-6))
        waveform += self._draw_excerpt(harmless_index, len(waveform)).samples * gain

    def _add_noise_and_faults(
        self, waveforms: np.ndarray, is_harmless: np.ndarray, peak_rms: np.ndarray
    ) -> None:
        """Add machine noise, sensor faults and packet loss to `waveforms`, (strip, time)."""
        rng = self._rng
        sample_count = self._padded_samples
        augment.add_machinery_noise(rng, waveforms, peak_rms, self._noise_bank)

        has_packet_loss = []
        for waveform, is_strip_harmless in zip(waveforms, is_harmless, strict=True):
            loss_probability = PACKET_LOSS_PROBABILITY
            if is_strip_harmless and rng.random() < MACHINE_ONLY_PROBABILITY:
                noise_index = rng.integers(NOISE_BANK_SIZE)
                offset = rng.integers(sample_count)
                waveform[:] = self._noise_bank[noise_index, offset:][:sample_count]
                loss_probability = MACHINE_PACKET_LOSS_PROBABILITY
            has_packet_loss.append(rng.random() < loss_probability)

        augment.add_machinery_onsets(rng, waveforms, is_harmless, self._noise_bank)
        min_bandwidth_fraction = self._front_end.min_rate_hz / self._rate_hz
        augment.add_faults(rng, waveforms, is_harmless, min_bandwidth_fraction)
        for row in np.flatnonzero(has_packet_loss).tolist():
            augment.simulate_packet_loss(rng, waveforms[row], is_severe=False)

    def _compute_features(self, samples: np.ndarray) -> np.ndarray:
        """Convert `samples`, (time, strip), to features, (strip, group, frame, feature)."""
        strip_count = samples.shape[1]
        level_extractor = FeatureExtractor(self._front_end, self._rate_hz, strip_count)
        hop_levels_db = level_extractor.push(samples).compute_all_features()
        extract_features = ImpactFeatureExtractor(self._front_end.band_count, strip_count)
        # The extractor returns the features and the mean levels, and only the features are used.
        features = np.concatenate(
            [extract_features(levels_db[0])[0] for levels_db in hop_levels_db]
        )
        return np.ascontiguousarray(to_network_layout(features))


def _read_padded_samples(clip: LabelledClip, start_index: int, sample_count: int) -> np.ndarray:
    """Return a copy of `sample_count` samples of `clip`, from `start_index`, which can be negative.

    The clip is extended at each end with its edge value, so that the padding adds no step.
    """
    overlap_start = min(max(0, start_index), len(clip.samples) - 1)
    overlap_stop = max(1, start_index + sample_count)
    samples = clip.samples[overlap_start:overlap_stop]

    padding_samples = sample_count - len(samples)
    left_padding = min(max(0, -start_index), padding_samples)
    return np.pad(samples, (left_padding, padding_samples - left_padding), "edge")


def _find_detectable_strips(features: np.ndarray, target_values: np.ndarray) -> np.ndarray:
    """Return a mask, (strip,), of the strips whose blow exceeds the floor by `MIN_DETECTABLE_DB`.

    The level is the mean of two consecutive frames in one group of bands. It is measured in the
    hops at which an alarm is due, and in the hop before them.
    """
    group_levels_db = DB_PER_UNIT * features[..., ::2].mean(axis=3)
    frame_pair_levels_db = (group_levels_db + np.roll(group_levels_db, 1, axis=2)).max(axis=1) / 2
    hop_levels_db = frame_pair_levels_db.reshape(len(features), STRIP_HOPS, -1).max(axis=2)

    is_alarm_due = (target_values == 1).any(axis=2)
    is_measured = is_alarm_due | np.roll(is_alarm_due, -1, axis=1)
    return ((hop_levels_db > MIN_DETECTABLE_DB) & is_measured).any(axis=1)
