"""Generates the threat suite's scenes from real blows and walks. docs/benchmarks.md defines them.

A scene has shape (time, channel), with 17 channels and the source at the middle one. The sample
rate and the channel spacing default to those of the street recording.
"""

from pathlib import Path

import numpy as np
from scipy import ndimage, signal

from edge.core.errors import DataError
from edge.recordings.readers import open_recording
from edge.simulate.line_signals import apply_band_pass, compute_peak_rms

RATE_HZ = 625
SPACING_M = 5.107
RADIUS_CHANNELS = 8
"""The number of channels on each side of a scene's source."""
GEOPHONE_RATE_HZ = 1000
GEOPHONE_SPACING_M = 2
ACTIVITY_DURATION_S = 90
"""The maximum duration of an engine or a sequence of blows."""
ACCEPTED_LABELS_BY_KIND = {
    "quick": {"digging"},
    "slow": {"digging"},
    "breaker": {"machinery", "digging"},
    "engine": {"machinery", "digging"},
    "walk": {"walking"},
}
"""The alarm labels that count as a detection. The index of each key seeds that kind's trials."""
SCENE_NAMES_BY_KIND = {
    "quick": "quick blows",
    "slow": "slow blows",
    "breaker": "breakers",
    "engine": "engines",
    "walk": "walks",
}
"""The names that row labels use."""
EXCAVATION_KINDS = ("quick", "slow", "breaker", "engine")
EXCAVATION_LABELS = {"digging", "machinery"}
CHANNEL_OFFSETS = np.arange(-RADIUS_CHANNELS, RADIUS_CHANNELS + 1)
"""The index of each of a scene's channels, relative to its source."""


class ThreatSuite:
    """Generates random scenes from strikes/ and walks/ in `data_directory`.

    Attributes:
        rate_hz: The sample rate of the scenes.
        spacing_m: The channel spacing of the scenes.
        blows: One scene for each blow. Each channel holds the geophone that is closest to the
            channel's distance from the source, or the last geophone if that is beyond the array.
        walks: The walks at `rate_hz`, each with shape (time, 1).

    Raises:
        DataError: If strikes/ or walks/ has no recordings.
    """

    def __init__(
        self, data_directory: Path, rate_hz: int = RATE_HZ, spacing_m: float = SPACING_M
    ) -> None:
        self.rate_hz = rate_hz
        self.spacing_m = spacing_m
        self._source_distances_m = np.abs(CHANNEL_OFFSETS) * spacing_m
        geophone_indices = np.rint(self._source_distances_m / GEOPHONE_SPACING_M).astype(int)
        self.blows = [
            resample_to_line_rate(
                blow.take(geophone_indices, axis=1, mode="clip"), GEOPHONE_RATE_HZ, rate_hz
            )
            for blow in load_strikes(data_directory)
        ]
        recordings = [open_recording(path) for path in sorted(data_directory.glob("walks/*.flac"))]
        self.walks = [
            resample_to_line_rate(recording.read_samples(), recording.rate_hz, rate_hz)
            for recording in recordings
        ]
        if not (self.blows and self.walks):
            raise DataError(
                f"{data_directory}: has {len(self.blows)} files that match strikes/*.npy and "
                f"{len(self.walks)} that match walks/*.flac; expected at least one of each"
            )

    def generate_scene(self, rng: np.random.Generator, kind: str) -> np.ndarray:
        """Return a scene at an arbitrary level. `kind` is a key of `ACCEPTED_LABELS_BY_KIND`."""
        if kind == "walk":
            walk = self.walks[rng.integers(len(self.walks))]
            return walk * np.exp(-self._source_distances_m / 8)

        blow = self.draw_blow(rng)
        if kind == "engine":
            return apply_response(generate_engine_force(rng, self.rate_hz), blow)
        intervals_s = _draw_blow_intervals_s(rng, kind)
        return synthesise_blow_sequence(blow, intervals_s, rng, rate_hz=self.rate_hz)

    def draw_blow(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random element of `blows`, with shape (time, channel)."""
        return self.blows[rng.integers(len(self.blows))]


def load_strikes(data_directory: Path) -> list[np.ndarray]:
    """Load the blows in strikes/, each starting 0.1 s before its impact.

    Each has shape (time, geophone), with the geophones in order of distance from the source.
    """
    blows = []
    for path in sorted(data_directory.glob("strikes/*.npy")):
        # The file name gives the source's position. The geophone array starts at 0 m, so a source
        # at a positive position is beyond its last geophone.
        geophone_step = -1 if "+" in path.name else 1
        blows.append(np.load(path)[400:, ::geophone_step])
    return blows


def apply_response(force: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Return the full convolution of `force`, (time,), with `response`, (time, channel)."""
    return signal.oaconvolve(force[:, None], response, axes=0)


def generate_engine_force(
    rng: np.random.Generator, rate_hz: int, duration_s: int = ACTIVITY_DURATION_S
) -> np.ndarray:
    """Return three harmonics of a 20 to 35 Hz fundamental plus white noise, with shape (time,)."""
    time_s = np.arange(duration_s * rate_hz)[:, None] / rate_hz
    cycles = time_s * rng.uniform(20, 35) * np.arange(1, 4) + rng.random(3)
    tones = np.sin(2 * np.pi * cycles) @ rng.uniform(0.3, 1, 3)
    return tones + rng.uniform(0.2, 1) * rng.standard_normal(len(tones))


def _draw_blow_intervals_s(rng: np.random.Generator, kind: str) -> np.ndarray:
    """Return the intervals between the blows of a "quick", "slow" or "breaker" scene.

    The last two kinds have enough intervals to last for at least `ACTIVITY_DURATION_S`.
    """
    if kind == "quick":
        return rng.uniform(1.5, 3, 7)
    if kind == "slow":
        return rng.uniform(5, 12) * rng.uniform(0.8, 1.2, ACTIVITY_DURATION_S)
    return np.full(25 * ACTIVITY_DURATION_S, 1 / rng.uniform(8, 25))


def synthesise_blow_sequence(
    blow: np.ndarray,
    intervals_s: np.ndarray,
    rng: np.random.Generator,
    *,
    rate_hz: int = RATE_HZ,
    duration_s: float = ACTIVITY_DURATION_S,
) -> np.ndarray:
    """Repeat `blow`, with shape (time, channel), at `intervals_s` for up to `duration_s`.

    Each repeat has a random amplitude of 0.7 to 1.
    """
    times_s = np.cumsum([0, *intervals_s])
    onset_indices = np.rint(times_s[times_s < duration_s] * rate_hz).astype(int)
    impulses = np.bincount(onset_indices, rng.uniform(0.7, 1, len(onset_indices)))
    return apply_response(impulses, blow)


def resample_to_line_rate(samples: np.ndarray, rate_hz: float, line_rate_hz: int) -> np.ndarray:
    """Remove the mean of `samples`, shaped (time, channel), and resample them to `line_rate_hz`."""
    return signal.resample_poly(
        samples - samples.mean(axis=0), line_rate_hz, round(rate_hz), axis=0
    )


def compute_median_rms(noise: np.ndarray, rate_hz: int = RATE_HZ) -> np.ndarray:
    """Return each channel's median RMS over sliding windows of 0.25 s, from 10 to 100 Hz.

    `noise` has shape (time, channel), and is sampled at `rate_hz`.
    """
    power = ndimage.uniform_filter1d(apply_band_pass(noise, rate_hz) ** 2, rate_hz // 4, axis=0)
    return np.sqrt(np.median(power, axis=0))


def scale_scene(scene: np.ndarray, peak_rms: float, rate_hz: int) -> np.ndarray:
    """Return `scene`, shaped (time, channel), scaled so that its middle channel has `peak_rms`.

    `peak_rms` is the RMS of the strongest 0.25 s, from 10 to 100 Hz.
    """
    return scene * (peak_rms / compute_peak_rms(scene[:, scene.shape[1] // 2], rate_hz))


def add_scene(
    samples: np.ndarray,
    scene: np.ndarray,
    *,
    channel: int,
    start_s: float,
    peak_rms: float,
    rate_hz: int = RATE_HZ,
) -> None:
    """Add a scene to `samples` in place, discarding any part that lies outside them.

    Args:
        samples: The noise, with shape (time, channel).
        scene: The scene, which is not modified.
        channel: The channel of `samples` on which the scene is centred.
        start_s: The time in `samples` at which the scene starts.
        peak_rms: The level of the scene, as `scale_scene` defines it.
        rate_hz: The sample rate of `samples` and `scene`.
    """
    scene = scale_scene(scene, peak_rms, rate_hz)

    start_index = round(start_s * rate_hz)
    first_channel = max(0, channel - RADIUS_CHANNELS)
    target = samples[start_index:, first_channel : channel + RADIUS_CHANNELS + 1]

    first_scene_channel = max(0, RADIUS_CHANNELS - channel)
    cropped_scene = scene[: len(target), first_scene_channel:][:, : target.shape[1]]
    target[: len(cropped_scene)] += cropped_scene
