"""Generates event waveforms from the recorded impacts and nuisances of `edge-export --sounds`.

They are mixed into the simulated classes, so that the network also learns from real signals.
docs/training.md describes the directory's contents.
"""

from pathlib import Path

import numpy as np
from scipy import signal

from calibration.data.layouts import read_split
from edge.core.errors import DataError
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions
from edge.simulate import events
from edge.simulate.ground import sample_log_uniform
from edge.simulate.ground_events import augment_impact, repeat_impact, synthesise_varied_waveforms

# The sample rate of the files that do not store one, such as the geophone arrays in `soils`.
ARRAY_RATE_HZ = 1000
# The kinds of event that have recordings, and the probability that such an event uses one.
RECORDED_KINDS = ("digging", "knocking", "machine")
RECORDED_PROBABILITY = 0.4
# The other nuisance labels are excluded because they resemble a class: rain and fire resemble
# `watering`, and a clock resembles `knocking`.
NUISANCE_LABELS = ("vacuum", "drag", "helicopter", "dog-bark", "baby-cry")
# An extracted impact has at most this duration, and starts this long before its peak.
IMPACT_DURATION_S = 0.9
IMPACT_PRE_PEAK_S = 0.08

SampledWaveform = tuple[np.ndarray, float]
"""Samples with shape (time, channel), and their sample rate in Hz."""


class RecordedWaveforms:
    """Holds the recordings of `directory` in memory, and generates events from them.

    Raises:
        DataError: `directory` lacks the recordings for one of `RECORDED_KINDS`.
    """

    def __init__(self, directory: Path) -> None:
        self._array_impacts: list[SampledWaveform] = [
            (open_recording(path, FileOptions(ARRAY_RATE_HZ)).read_samples(), ARRAY_RATE_HZ)
            for path in sorted(directory.glob("soils/*.npy"))
        ]
        self._buried_impacts = _read_labelled_waveforms(directory / "hust", ("hammer",))
        self._knocks = _read_labelled_waveforms(directory / "taps", ("hammer",))
        self._nuisances = _read_labelled_waveforms(directory / "taps", NUISANCE_LABELS)
        # Repetition gives each of these clips three times the probability of being drawn.
        self._nuisances += 3 * _read_labelled_waveforms(directory / "everyday", NUISANCE_LABELS)
        if not (self._array_impacts and self._buried_impacts and self._knocks and self._nuisances):
            raise DataError(
                f"{directory}: --sounds needs soils/, hust/, taps/ and everyday/ subdirectories "
                "that contain recordings"
            )

    def generate_waveforms(
        self, rng: np.random.Generator, kind: str, sample_count: int, rate_hz: float
    ) -> np.ndarray:
        """Generate an event of `kind`, from a recording or else from the simulator.

        This is an `EventWaveformGenerator`, like `events.synthesise_event_waveforms`.

        Returns:
            `sample_count` samples at `rate_hz` and at unit level, with shape (time, channel). The
            source is at the centre channel.
        """
        if kind not in RECORDED_KINDS or rng.random() > RECORDED_PROBABILITY:
            return synthesise_varied_waveforms(rng, kind, sample_count, rate_hz)
        if kind == "machine":
            return self._generate_nuisance(rng, sample_count, rate_hz)

        if kind == "knocking":
            samples = _draw_waveform(rng, self._knocks, rate_hz, pitch_range=(0.6, 1.2))
            impact = _extract_impact(samples, rate_hz)
        elif rng.random() < 0.15:
            samples = _draw_waveform(rng, self._buried_impacts, rate_hz, pitch_range=(0.7, 1.3))
            impact = _extract_impact(samples, rate_hz)
        else:
            impact = self._draw_array_impact(rng, rate_hz)
        if impact.ndim == 1:
            impact = events.simulate_propagation(rng, np.pad(impact, (0, 256)), rate_hz)
        if kind == "digging":
            impact = augment_impact(rng, impact, rate_hz)

        min_interval_s = 0.4 if kind == "knocking" else 1.2
        interval_s = rng.uniform(min_interval_s, 3)
        return repeat_impact(
            rng, impact, sample_count=sample_count, rate_hz=rate_hz, interval_s=interval_s
        )

    def _generate_nuisance(
        self, rng: np.random.Generator, sample_count: int, rate_hz: float
    ) -> np.ndarray:
        """Propagate the segment around a recorded nuisance's peak to the adjacent channels."""
        samples = _draw_waveform(rng, self._nuisances, rate_hz, pitch_range=(0.5, 1.2))[:, 0]
        peak_index = int(np.abs(samples).argmax())
        start_index = max(0, peak_index - sample_count // 2)
        padded_samples = np.pad(samples, (0, sample_count), "reflect")
        segment = padded_samples[start_index : start_index + sample_count]
        return events.simulate_propagation(rng, segment, rate_hz)

    def _draw_array_impact(self, rng: np.random.Generator, rate_hz: float) -> np.ndarray:
        """Map one impact on a geophone array to channels on both sides of the source.

        The array is mirrored about one of its first nine geophones, and the channel spacing is
        0.5, 1 or 2 times the geophone spacing.

        Returns:
            An array with shape (time, channel).
        """
        samples = _draw_waveform(rng, self._array_impacts, rate_hz, pitch_range=(0.4, 1.9))
        geophone_count = samples.shape[1]
        centre_geophone = rng.integers(rng.choice([3, 9]))
        spacing_ratio = rng.choice([0.5, 1, 1, 2])
        array_offsets = centre_geophone + np.abs(events.CHANNEL_OFFSETS) * spacing_ratio

        # Beyond the array, the last geophone's signal is halved for each further geophone spacing.
        geophone_indices = array_offsets.astype(int).clip(max=geophone_count - 1)
        gains = 0.5 ** np.maximum(0, array_offsets - geophone_count + 1)
        return samples[:, geophone_indices] * gains


def _read_labelled_waveforms(directory: Path, labels: tuple[str, ...]) -> list[SampledWaveform]:
    """Read the training and test files that have any of `labels`, if `directory` exists."""
    if not directory.is_dir():
        return []

    waveforms: list[SampledWaveform] = []
    for file in read_split(directory, "train") + read_split(directory, "test"):
        if not file.labels.isdisjoint(labels):
            recording = file.open_recording(ARRAY_RATE_HZ)
            waveforms.append((recording.read_samples().astype(np.float32), recording.rate_hz))
    return waveforms


def _draw_waveform(
    rng: np.random.Generator,
    waveforms: list[SampledWaveform],
    rate_hz: float,
    pitch_range: tuple[float, float],
) -> np.ndarray:
    """Choose one of `waveforms`, remove its mean, and resample it to `rate_hz`.

    Its frequencies are multiplied by a factor that is drawn log-uniformly from `pitch_range`.
    """
    pitch_factor = sample_log_uniform(rng, *pitch_range)
    samples, source_rate_hz = waveforms[rng.integers(len(waveforms))]
    down_factor = 20
    up_factor = max(1, round(down_factor * rate_hz / source_rate_hz / pitch_factor))
    return signal.resample_poly(samples - samples.mean(axis=0), up_factor, down_factor, axis=0)


def _extract_impact(samples: np.ndarray, rate_hz: float) -> np.ndarray:
    """Return the segment, (time,), around the largest increment of `samples`, (time, channel).

    The segment fades in and out, so that the recording's noise does not start or stop abruptly.
    """
    flat_index = np.abs(np.diff(samples, axis=0)).argmax()
    peak_index, channel = np.unravel_index(flat_index, samples.shape)
    pre_peak_samples = min(int(peak_index), round(IMPACT_PRE_PEAK_S * rate_hz))
    start_index = peak_index - pre_peak_samples
    impact = samples[start_index : start_index + round(IMPACT_DURATION_S * rate_hz), channel]

    sample_count = len(impact)
    knot_indices = [-1, pre_peak_samples / 2, sample_count / 2, sample_count]
    envelope = np.interp(np.arange(sample_count), knot_indices, [0, 1, 1, 0])
    return impact * envelope
