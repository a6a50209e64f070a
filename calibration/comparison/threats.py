"""Selects the simulated threats that suit a model, and scales a threat to a segment of noise.

A site has no recordings of real threats, so models are compared on simulated threats that are added
to the site's noise.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edge.front_ends.wavelet_base import WaveletFrontEnd
from edge.model.manifest import Manifest
from edge.recordings.recording import RecordingInfo
from edge.simulate import events, line_signals, point_signals
from edge.simulate.ground import Ground
from edge.simulate.ground_events import synthesise_varied_waveforms
from edge.simulate.line_signals import LEVEL_WINDOW_S, BandHz, apply_band_pass, compute_peak_rms

# A threat near a buried fibre is simulated on the channels within this distance of it.
SOURCE_RADIUS_M = 80.0
# The maximum duration of walking near a buried fibre.
WALK_DURATION_S = 12.0
# The duration of the waveform of an impact on a point sensor.
IMPACT_DURATION_S = 2.0

WaveformGenerator = Callable[[np.random.Generator, str, int, float, float], np.ndarray]
"""A function of `(rng, kind, sample_count, rate_hz, spacing_m)` that simulates one threat.

Its result has shape (time, channel), and the source is at the middle channel.
"""


class ThreatFamily(NamedTuple):
    """The simulated threats for one type of sensor, and the dimensions of a trial with them."""

    labels_by_kind: dict[str, str]
    """The model label of each kind of threat, such as "digging" for "hand digging"."""
    generate_waveform: WaveformGenerator
    band_hz: BandHz
    """The frequency band in which the levels of the threat and the noise are measured."""
    warmup_s: float
    """The duration of noise that precedes the threat."""
    duration_s: float
    """The maximum duration of the threat."""
    radius_m: float = 0.0
    """The length of line to include on each side of the threat.

    The excerpt must be longer than a short line, which the front end processes differently.
    """
    radius_channels: int = 0
    """The minimum number of channels to include on each side of the threat."""

    def get_kinds(self, label: str) -> list[str]:
        """Return the kinds of threat that have `label`. The list is empty if none is simulated."""
        return [kind for kind, kind_label in self.labels_by_kind.items() if kind_label == label]


def _generate_buried_waveform(
    rng: np.random.Generator, kind: str, sample_count: int, rate_hz: float, spacing_m: float
) -> np.ndarray:
    if kind == "walking":
        sample_count = min(sample_count, round(WALK_DURATION_S * rate_hz))
    radius_channels = int(SOURCE_RADIUS_M / spacing_m)
    offsets_m = np.arange(-radius_channels, radius_channels + 1) * spacing_m
    geometry = line_signals.Geometry(Ground.generate_random(rng), offsets_m, sample_count, rate_hz)
    return line_signals.synthesise_line_signal(rng, kind, geometry).waveforms


def _generate_surface_waveform(
    rng: np.random.Generator, kind: str, sample_count: int, rate_hz: float, _spacing_m: float
) -> np.ndarray:
    return synthesise_varied_waveforms(rng, kind, sample_count, rate_hz)


def _generate_point_waveform(
    rng: np.random.Generator, kind: str, sample_count: int, rate_hz: float, _spacing_m: float
) -> np.ndarray:
    if kind == "drill":
        waveform = point_signals.simulate_drill(rng, sample_count, rate_hz)
    else:
        impact_samples = round(IMPACT_DURATION_S * rate_hz)
        waveform = point_signals.synthesise_point_signal(rng, kind, impact_samples, rate_hz)
    return waveform[:, None]


BURIED_THREATS = ThreatFamily(
    labels_by_kind=line_signals.THREAT_LABELS,
    generate_waveform=_generate_buried_waveform,
    band_hz=line_signals.LEVEL_BAND_HZ,
    warmup_s=15,
    duration_s=45,
    radius_m=160,
)
SURFACE_THREATS = ThreatFamily(
    labels_by_kind={kind: kind for kind in events.THREAT_GENERATORS},
    generate_waveform=_generate_surface_waveform,
    band_hz=events.LEVEL_BAND_HZ,
    warmup_s=2,
    duration_s=4,
    radius_channels=12,
)
POINT_THREATS = ThreatFamily(
    labels_by_kind={"hammer": "hammer", "drill": "machinery"},
    generate_waveform=_generate_point_waveform,
    band_hz=(100, 1500),
    warmup_s=10,
    duration_s=45,
)


def get_threat_family(manifest: Manifest) -> ThreatFamily:
    """Return the threats for the type of sensor that the model of `manifest` is designed for."""
    if isinstance(manifest.front_end, WaveletFrontEnd):
        return BURIED_THREATS
    return SURFACE_THREATS if manifest.tracking.exclusive else POINT_THREATS


def synthesise_threat(
    rng: np.random.Generator,
    family: ThreatFamily,
    kind: str,
    noise: np.ndarray,
    info: RecordingInfo,
    column_index: int,
) -> np.ndarray:
    """Simulate a threat at a level of 0 dB relative to `noise`.

    At 0 dB, the RMS of the threat's strongest 0.25 s equals the median RMS of the noise in the
    source's column. Both are measured in `family.band_hz`.

    Args:
        rng: The source of the threat's random parameters.
        family: The threat's family. The threat starts after its `warmup_s`.
        kind: A key of `family.labels_by_kind`.
        noise: The samples that the threat will be added to, with shape (time, channel).
        info: The sample rate and channel spacing of `noise`.
        column_index: The column of `noise` on which the threat is centred.

    Returns:
        The threat without the noise, as float32 with the shape of `noise`.
    """
    rate_hz = info.rate_hz
    sample_count = round(family.duration_s * rate_hz)
    waveforms = family.generate_waveform(rng, kind, sample_count, rate_hz, info.spacing_m or 0)

    # The parts of `waveforms` that extend beyond `noise` are cropped.
    start_index = round(family.warmup_s * rate_hz)
    source_column = waveforms.shape[1] // 2
    threat = np.zeros(noise.shape, np.float32)
    destination = threat[
        start_index : start_index + len(waveforms),
        max(0, column_index - source_column) : column_index + source_column + 1,
    ]
    row_count, column_count = destination.shape
    first_column = max(0, source_column - column_index)
    destination[:] = waveforms[:row_count, first_column : first_column + column_count]

    strongest_column = np.square(threat).sum(axis=0).argmax()
    threat_rms = compute_peak_rms(threat[:, strongest_column], rate_hz, family.band_hz)
    noise_rms = _compute_median_rms(noise[:, column_index], rate_hz, family.band_hz)
    return threat * np.float32(noise_rms / threat_rms)


def _compute_median_rms(signal: np.ndarray, rate_hz: float, band_hz: BandHz) -> float:
    """Return the median RMS of `signal`, (time,), in `band_hz` over windows of `LEVEL_WINDOW_S`."""
    # The signal is rebuilt from its increments, so that gaps and drift cause no discontinuity.
    increments = np.nan_to_num(np.diff(signal.astype(np.float64)))
    power = np.square(apply_band_pass(np.cumsum(increments - increments.mean()), rate_hz, band_hz))

    window_samples = math.ceil(LEVEL_WINDOW_S * rate_hz)
    window_count = len(power) // window_samples
    windows = power[: window_count * window_samples].reshape(-1, window_samples)
    return math.sqrt(np.median(windows.mean(axis=1)))
