"""The `tunnel` front end: the log spectrogram of each point sensor, scored one hop at a time.

A stateful network detects impacts, such as hammer blows. A duration counter in `tunnel_floor`
detects machines.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from edge.core.settings import Count
from edge.dsp.increments import Differencer, GapFillingDifferencer
from edge.dsp.sliding_window import SlidingWindow
from edge.dsp.stft import FoldedStft, build_band_matrix, build_dft_matrix, convert_power_to_db
from edge.front_ends.base import Layout, Stage
from edge.front_ends.streaming import (
    DB_PER_UNIT,
    MACHINERY,
    Floor,
    HopScorer,
    HopScores,
    StreamingFrontEnd,
    StreamNetworkFactory,
    normalise_levels,
)
from edge.front_ends.tunnel_floor import MAX_ACCUMULATED_S, SensorFloor

# This many adjacent bands, with two features each, are packed into the network's last axis, because
# XNNPACK's int8 kernels process 8 values at a time.
FOLDED_BANDS = 4
# Impacts are measured against a short-term floor, so that they are detected even beside a machine.
# Each hop moves that floor by RISE_RATE or FALL_RATE times its difference from the mean level. A
# positive difference is first limited to MAX_RISE_DB.
RISE_RATE = 0.12
FALL_RATE = 0.5
MAX_RISE_DB = 15.0
# The lowest frame of a hop is about this far below the hop's mean level.
MIN_TO_MEAN_OFFSET_DB = 3.0
# The tracked peak level decays by PEAK_FALL_DB per hop. The reference level of the second feature
# is PEAK_OFFSET_DB below that peak.
PEAK_FALL_DB = 2.0
PEAK_OFFSET_DB = 48.0
# The network recognises an impact within IMPACT_HOPS. An impact reaches its peak level within
# ATTACK_FRAMES of its onset.
IMPACT_HOPS = 4
ATTACK_FRAMES = 4
# The decay rate of an impact in concrete.
RING_DOWN_DB_PER_S = 110.0


class TunnelFrontEnd(
    StreamingFrontEnd, tag="sensor-levels", omit_defaults=True, frozen=True, kw_only=True
):
    """Computes levels in dB for each hop, with shape (1, frame, band, sensor).

    A frame is the summed power of two half-overlapping STFT segments, as in Welch's method.
    """

    frame_samples: Count
    """The length of one STFT segment, which is also the offset between consecutive frames."""
    hop_frames: Count
    """The number of frames in a hop."""
    band_edges: tuple[int, ...]
    """STFT bin indices. Band i covers bins from `band_edges[i]` to `band_edges[i + 1] - 1`."""
    accumulates_evidence: bool = False
    """Whether `machinery` includes machines that pause, or whose level grows slowly."""

    max_accumulated_s = MAX_ACCUMULATED_S
    lane_channels = 64

    def __post_init__(self) -> None:
        if self.frame_samples % 2 or self.frame_samples > 4096:
            raise ValueError(
                f"frame_samples must be even and at most 4096, got {self.frame_samples}"
            )

        bin_count = self.frame_samples // 2 + 1
        bounded_edges = (0, *self.band_edges, bin_count + 1)
        is_increasing = all(lower < upper for lower, upper in pairwise(bounded_edges))
        if self.band_count < 1 or not is_increasing:
            raise ValueError(
                f"band_edges must be two or more increasing STFT bin indices from 1 to "
                f"{bin_count}, got {list(self.band_edges)!s:.200}"
            )
        if self.band_count % FOLDED_BANDS:
            raise ValueError(
                f"band_edges must define a multiple of {FOLDED_BANDS} bands, got {self.band_count}"
            )

    @property
    def limitations(self) -> str | None:
        """The sources that a bundle from release 0.3.0 misses."""
        if self.accumulates_evidence:
            return None
        return "machines that pause; train a new bundle with edge-export tunnel, without --from"

    @property
    def band_count(self) -> int:
        """The number of bands that `band_edges` defines."""
        return len(self.band_edges) - 1

    @property
    def hop_samples(self) -> int:
        """`hop_frames` in samples."""
        return self.hop_frames * self.frame_samples

    @property
    def window_samples(self) -> int:
        """One hop, plus the half segment that overlaps the next hop."""
        return self.hop_samples + self.frame_samples // 2

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The axes are (group, frame, feature), for one sensor of `to_network_layout`."""
        return self.band_count // FOLDED_BANDS, self.hop_frames, 2 * FOLDED_BANDS

    def compute_last_window_index(self, fractional_hops: float) -> int:
        """Include a window for the synthetic decay, even if the run ends exactly with a window."""
        return math.floor(fractional_hops) + 1

    def create_differencer(self) -> Differencer:
        """Create a differencer that fills isolated missing samples."""
        return GapFillingDifferencer()

    def create_channel_stages(
        self, differencer: Differencer | None, layout: Layout, ratio: Fraction
    ) -> list[Stage]:
        """Create stages that return levels in dB, with shape (hop, sensor, 1, frame, band)."""
        # Only the DFT rows that contribute to a band are computed.
        band_matrix = build_band_matrix(self.frame_samples, self.band_edges).T
        is_row_used = band_matrix.any(axis=0)
        dft_matrix = build_dft_matrix(self.frame_samples)[is_row_used]
        bin_count = len(dft_matrix) // 2
        band_matrix = np.ascontiguousarray(band_matrix[:, is_row_used][:, :bin_count])

        hop_segments = 2 * self.hop_frames
        segment_buffer = SlidingWindow(hop_segments, hop_segments)

        def compute_hop_levels_db(spectra: np.ndarray) -> np.ndarray:
            """Convert `spectra`, (segment, 2 * bin, sensor), to the levels of whole hops."""
            parts = spectra.reshape(len(spectra), 2, bin_count, spectra.shape[2])
            bin_power = np.einsum("spbc,spbc->sbc", parts, parts)
            segment_power = segment_buffer.push(band_matrix @ bin_power)
            even_power = segment_power[:, ::2]
            odd_power = segment_power[:, 1::2]
            frame_power = even_power + odd_power
            if np.isnan(frame_power.min(initial=0)):
                # If one segment of a frame is missing, the other segment is counted twice.
                is_missing = np.isnan(frame_power)
                np.copyto(frame_power, 2 * np.fmax(even_power, odd_power), where=is_missing)
            return convert_power_to_db(frame_power)[:, None].transpose(0, 4, 1, 2, 3)

        return [FoldedStft(dft_matrix, self.frame_samples // 2, differencer), compute_hop_levels_db]

    def count_network_outputs(self, labels: Sequence[str]) -> int:
        """Return one output for each label except `machinery`."""
        return len(select_network_labels(labels))

    def create_empty_floor(self, cell_count: int) -> Floor:
        """Create a `SensorFloor`. Each cell is one sensor."""
        return SensorFloor.create_empty(self.band_count, cell_count)

    def create_hop_scorer(
        self,
        labels: Sequence[str],
        open_stream: StreamNetworkFactory,
        floor: Floor,
        view_count: int,
    ) -> HopScorer:
        """Create a `SensorHopScorer`. `view_count` is always 1 for this front end."""
        assert isinstance(floor, SensorFloor)
        return SensorHopScorer(
            labels=labels,
            open_stream=open_stream,
            floor=floor,
            hop_s=self.hop_s,
            hop_frames=self.hop_frames,
            white_noise_db=self._compute_white_noise_db(),
            accumulates_evidence=self.accumulates_evidence,
        )

    def _compute_white_noise_db(self) -> np.ndarray:
        """Return the relative levels of white noise, with shape (band, 1).

        They increase with frequency, because levels are computed from increments.
        """
        band_edges = np.array(self.band_edges, np.float32)
        centre_bins = (band_edges[:-1] + band_edges[1:] - 1) / 2
        cycles_per_sample = centre_bins / self.frame_samples
        return convert_power_to_db(np.square(np.sin(np.pi * cycles_per_sample)))[:, None]


def compute_mean_levels_db(levels_db: np.ndarray) -> tuple[np.ndarray, bool]:
    """Average `levels_db`, (frame, band, sensor), over its valid frames.

    Returns:
        The means with shape (band, sensor), which are NaN where no frame is valid; and whether
        any level is missing.
    """
    mean_db = levels_db.mean(axis=0)
    has_missing = bool(np.isnan(mean_db.min()))
    if has_missing:
        valid_counts = (~np.isnan(levels_db)).sum(axis=0, dtype=np.float32)
        divisors = np.where(valid_counts, valid_counts, np.float32("nan"))
        mean_db = np.nansum(levels_db, axis=0) / divisors
    return mean_db, has_missing


class ImpactFeatureExtractor:
    """Computes each band's level relative to its short-term floor and to the recent peak.

    A scan's checkpoint stores every attribute under its name.

    Attributes:
        floor_db: The short-term floor, with shape (band, sensor). NaN until the first valid hop.
        peak_db: The decaying peak level over all bands, with shape (sensor,).
    """

    def __init__(self, band_count: int, sensor_count: int) -> None:
        self.floor_db = np.full((band_count, sensor_count), np.nan, np.float32)
        self.peak_db = np.full(sensor_count, np.nan, np.float32)

    def __call__(self, levels_db: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Process one hop's `levels_db`, with shape (frame, band, sensor).

        Returns:
            The features, (frame, band, 2, sensor), relative first to the floor and then to the
            peak; and the hop's mean levels, (band, sensor).
        """
        frame_count, band_count, sensor_count = levels_db.shape
        mean_db, has_missing = compute_mean_levels_db(levels_db)

        is_uninitialised = np.isnan(self.floor_db)
        if is_uninitialised.any():
            initial_floor_db = np.fmin.reduce(levels_db) + np.float32(MIN_TO_MEAN_OFFSET_DB)
            np.copyto(self.floor_db, initial_floor_db, where=is_uninitialised)
        hop_peak_db = np.fmax.reduce(levels_db.reshape(-1, sensor_count))
        np.fmax(self.peak_db - np.float32(PEAK_FALL_DB), hop_peak_db, out=self.peak_db)

        features = np.empty((frame_count, band_count, 2, sensor_count), np.float32)
        np.subtract(levels_db, self.floor_db, out=features[:, :, 0])
        np.subtract(levels_db, self.peak_db - np.float32(PEAK_OFFSET_DB), out=features[:, :, 1])

        # The minimum selects RISE_RATE for a positive excess, and FALL_RATE for a negative one.
        excess_db = np.minimum(mean_db - self.floor_db, np.float32(MAX_RISE_DB))
        change_db = np.minimum(np.float32(RISE_RATE) * excess_db, np.float32(FALL_RATE) * excess_db)
        self.floor_db += np.nan_to_num(change_db) if has_missing else change_db
        return normalise_levels(features, has_missing), mean_db


def to_network_layout(features: np.ndarray) -> np.ndarray:
    """Rearrange `features` from (frame, band, 2, sensor) to (sensor, group, frame, feature).

    A group is `FOLDED_BANDS` adjacent bands, and the last axis holds both features of each.
    """
    frame_count, band_count, _, sensor_count = features.shape
    grouped_features = features.reshape(frame_count, band_count // FOLDED_BANDS, -1, sensor_count)
    return grouped_features.transpose(3, 1, 0, 2)


def select_network_labels(labels: Sequence[str]) -> list[str]:
    """Return the `labels` that the network scores, which are all except `machinery`."""
    return [label for label in labels if label != MACHINERY]


class SensorHopScorer:
    """The `HopScorer` for point sensors.

    Args:
        labels: The model's labels. `floor` scores `machinery`, and the network scores the others.
        open_stream: Creates the network, which processes each sensor as a separate line.
        floor: The long-term noise floor and duration counter.
        hop_s: The duration of a hop.
        hop_frames: The number of frames in a hop.
        white_noise_db: The relative levels of white noise, with shape (band, 1).
        accumulates_evidence: See `TunnelFrontEnd`.
    """

    def __init__(
        self,
        labels: Sequence[str],
        open_stream: StreamNetworkFactory,
        floor: SensorFloor,
        hop_s: float,
        hop_frames: int,
        white_noise_db: np.ndarray,
        accumulates_evidence: bool,
    ) -> None:
        band_count, sensor_count = floor.floor_db.shape
        self._floor = floor
        self._hop_s = hop_s
        self._white_noise_db = white_noise_db
        self._accumulates_evidence = accumulates_evidence
        self._is_network_label = np.array([label != MACHINERY for label in labels])
        self._extractor = ImpactFeatureExtractor(band_count, sensor_count)
        # The floor-relative feature of each frame of the last IMPACT_HOPS, averaged over the bands.
        self._recent_envelope = np.zeros((IMPACT_HOPS * hop_frames, sensor_count), np.float32)
        self._last_frame_db = np.full((band_count, sensor_count), np.nan, np.float32)
        self.network = open_stream(sensor_count, None)
        self.state_arrays = {
            "recent": self._recent_envelope,
            "last_db": self._last_frame_db,
            **vars(self._extractor),
        }

    def __call__(self, levels_db: np.ndarray, is_run_end: bool = False) -> HopScores:
        """Score one hop. At the end of a run, the signal is extended with a synthetic decay."""
        measured_db = levels_db[0]
        hop_db = measured_db
        decay_hop_db = None
        if is_run_end:
            hop_db, decay_hop_db = self._extend_with_ring_down(measured_db)
        self._last_frame_db[:] = measured_db[-1]
        features, mean_db = self._extractor(hop_db)

        # The long-term floor persists after the run, so it must exclude the synthetic frames.
        floor = self._floor
        measured_mean_db = compute_mean_levels_db(measured_db)[0] if is_run_end else mean_db
        machine_logits, machine_levels_db = floor.process_hop(
            measured_mean_db, self._hop_s, self._white_noise_db, self._accumulates_evidence
        )

        is_network_label = self._is_network_label
        impact_ages_s, impact_levels_db = self._measure_recent_impact(features)
        ages_s = np.where(is_network_label, impact_ages_s[:, None], floor.age_s[:, None])
        signal_levels_db = np.where(
            is_network_label, impact_levels_db[:, None], machine_levels_db[:, None]
        )

        impact_logits = self._compute_impact_logits(features)
        if decay_hop_db is not None:
            decay_features, _ = self._extractor(decay_hop_db)
            impact_logits = np.maximum(impact_logits, self._compute_impact_logits(decay_features))

        logits = np.repeat(machine_logits[:, None], len(is_network_label), axis=1)
        logits[:, is_network_label] = impact_logits
        logits[np.isnan(mean_db[0])] = -np.inf
        return HopScores(logits, ages_s, signal_levels_db)

    def _compute_impact_logits(self, features: np.ndarray) -> np.ndarray:
        """Advance the network by one hop, and return logits with shape (sensor, network label)."""
        return self.network(to_network_layout(features))[:, 0]

    def _measure_recent_impact(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append one hop's `features` to the recent envelope, and measure the envelope's peak.

        Returns:
            The time in seconds from the impact's onset to the start of this hop, and the peak's
            level in dB above the short-term floor. Both have shape (sensor,).
        """
        envelope = self._recent_envelope
        frame_count = len(features)
        envelope[:-frame_count] = envelope[frame_count:]
        np.mean(features[:, :, 0], axis=1, out=envelope[-frame_count:])

        age_frames = len(envelope) - frame_count - envelope.argmax(axis=0) + ATTACK_FRAMES
        ages_s = age_frames * self._hop_s / frame_count
        return ages_s, DB_PER_UNIT * envelope.max(axis=0)

    def _extend_with_ring_down(self, measured_db: np.ndarray) -> list[np.ndarray]:
        """Return a run's last hop and one further hop, in which the signal decays to the floor.

        The network recognises an impact by its decay, so it would otherwise miss an impact that is
        truncated by the end of the run. Each hop has shape (frame, band, sensor), and only the
        missing frames of `measured_db` are replaced.
        """
        frames_db = np.concatenate([measured_db, np.full_like(measured_db, np.nan)])
        decay_per_frame_db = RING_DOWN_DB_PER_S * self._hop_s / len(measured_db)

        previous_db = self._last_frame_db
        for frame_db in frames_db:
            # A level stops decaying at the floor, and a level below the floor does not rise.
            decayed_db = np.fmax(previous_db - decay_per_frame_db, self._extractor.floor_db)
            np.copyto(frame_db, np.minimum(previous_db, decayed_db), where=np.isnan(frame_db))
            previous_db = frame_db
        return np.split(frames_db, 2)
