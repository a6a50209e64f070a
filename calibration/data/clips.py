"""Builds short single-sensor clips at a model's sample rate, with the onset of each event.

The point-sensor models are trained and evaluated on these clips. They come from labelled
recordings, from a site's background, or from the simulator.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calibration.data.background import Background
from calibration.data.labels import BACKGROUND, LabelledFile, Span
from calibration.data.resampling import resample_to_model_rate
from edge.core.errors import DataError
from edge.front_ends.base import FrontEnd
from edge.simulate.noise import generate_machinery_noise
from edge.simulate.point_signals import POINT_SIGNAL_GENERATORS, synthesise_point_signal
from edge.simulate.tunnel import LABEL_SEQUENCE, RATE_HZ, synthesise_tunnel_signal, tunnel_scene

# The duration of a clip that is extracted from a site's background.
SITE_CLIP_S = 2.5
SIMULATED_GROUP = "simulated"
# A longer signal is divided into clips of equal length.
MAX_CLIP_S = 8.0
# Onset detection compares the energy in windows of this duration before and after each sample.
RISE_WINDOW_S = 0.03
MIN_ONSET_INTERVAL_S = 0.5
# Each labelled span is extended by this margin at both ends.
SPAN_MARGIN_S = 0.05


@dataclass(frozen=True)
class LabelledClip:
    """A short signal from one sensor, with its events. Times are indices into `samples`."""

    group: str
    samples: np.ndarray
    """Shape (time,), normalised to zero mean and a peak of one."""
    onsets: tuple[tuple[str, int], ...] = ()
    """The label and sample index of each onset."""
    spans: tuple[tuple[str, int, int], ...] = ()
    """The label, start index and stop index of each event, which may extend outside the clip."""

    @property
    def labels(self) -> set[str]:
        """The labels of `spans`, or `BACKGROUND` if there are none."""
        return {label for label, _, _ in self.spans} or {BACKGROUND}


def load_clips(
    files: Sequence[LabelledFile],
    front_end: FrontEnd,
    rate_hz: float | None = None,
    spacing_m: float | None = None,
) -> list[LabelledClip]:
    """Load every channel of `files` into memory as clips.

    Args:
        files: The labelled recordings.
        front_end: The front end to whose sample rate the signals are resampled.
        rate_hz: The sample rate of files that do not store one.
        spacing_m: The channel spacing, which maps spans that are given in metres to channels.
    """
    clips: list[LabelledClip] = []
    for file in files:
        recording = file.open_validated(front_end, front_end.window_samples, rate_hz, spacing_m)
        signals = resample_to_model_rate(recording.iter_blocks(), recording.rate_hz, front_end)
        # The resampling ratio may be rounded, so this can differ slightly from `front_end.rate_hz`.
        output_rate_hz = recording.rate_hz / float(front_end.compute_input_ratio(recording.rate_hz))

        for channel, signal in enumerate(signals.T):
            position_m = channel * (spacing_m or 0)
            spans = [span for span in file.spans if span.start_m <= position_m <= span.end_m]
            clips += _split_into_clips(file.group, signal, spans, output_rate_hz)
    return clips


def extract_background_clips(
    rng: np.random.Generator, background: Background, front_end: FrontEnd, clip_count: int
) -> list[LabelledClip]:
    """Extract `clip_count` clips from random channels and times of `background`.

    The clips are resampled for `front_end`, and a simulated event is added to every second one.
    """
    segments = _read_random_segments(rng, background, clip_count)
    signals = resample_to_model_rate([segments], background.info.rate_hz, front_end)

    clips: list[LabelledClip] = []
    for clip_index, signal in enumerate(signals.T):
        spans = [_add_simulated_event(rng, signal, front_end.rate_hz)] if clip_index % 2 else []
        clips += _split_into_clips(background.name, signal, spans, front_end.rate_hz)
    return clips


def _read_random_segments(
    rng: np.random.Generator, background: Background, segment_count: int
) -> np.ndarray:
    """Read single-channel segments in one pass over `background`, with shape (time, segment)."""
    sample_count = round(SITE_CLIP_S * background.info.rate_hz)
    max_start_index = len(background.sample_range) - sample_count
    start_indices = rng.integers(max_start_index + 1, size=segment_count)
    stop_indices = start_indices + sample_count
    channels = rng.integers(background.info.channel_count, size=segment_count)

    segments = np.empty((sample_count, segment_count))
    block_start = 0
    for block in background.iter_blocks():
        block_stop = block_start + len(block)
        overlaps_block = (start_indices < block_stop) & (stop_indices > block_start)
        for index in np.flatnonzero(overlaps_block).tolist():
            read_start = max(0, start_indices[index] - block_start)
            read_stop = stop_indices[index] - block_start
            fragment = block[read_start:read_stop, channels[index]]
            write_start = max(0, block_start - start_indices[index])
            segments[write_start : write_start + len(fragment), index] = fragment
        block_start = block_stop
    return segments


def _add_simulated_event(rng: np.random.Generator, signal: np.ndarray, rate_hz: float) -> Span:
    """Add a random event of 1 s to `signal`, (time,) at `rate_hz`, in place. Return its span."""
    label = rng.choice(LABEL_SEQUENCE)
    start_s = rng.uniform(0.3, 1)
    # The simulator supports only RATE_HZ, so its signal is resampled in the frequency domain.
    spectrum = np.fft.rfft(synthesise_tunnel_signal(rng, label, RATE_HZ), norm="forward")
    waveform = np.fft.irfft(spectrum, round(rate_hz), norm="forward")
    level_db = rng.uniform(8, 30)

    start_index = round(start_s * rate_hz)
    stop_index = start_index + len(waveform)
    signal[start_index:stop_index] += waveform * signal.std() * 10 ** (level_db / 20)
    return Span(str(label), start_s, start_s + 1)


def simulate_site_clips(seed: int, front_end: FrontEnd, site_count: int) -> list[LabelledClip]:
    """Simulate clips from `site_count` tunnels, each of which is a group with its own noise.

    Raises:
        DataError: `front_end.rate_hz` differs from the simulator's sample rate.
    """
    clips: list[LabelledClip] = []
    for site_index in range(site_count):
        scene = tunnel_scene(seed * site_count + site_index + 1000, duration_s=15)
        if scene.rate_hz != front_end.rate_hz:
            raise DataError(
                f"front_end.rate_hz is {front_end.rate_hz:g} Hz, but the simulator supports only "
                f"{scene.rate_hz:g} Hz; pass --data"
            )

        group = f"{SIMULATED_GROUP}-{site_index}"
        for channel, signal in enumerate(scene.samples().T):
            events = [event for event in scene.truth if event.channel == channel]
            spans = [Span(event.label, event.start_s, event.end_s) for event in events]
            clips += _split_into_clips(group, signal.astype(np.float64), spans, scene.rate_hz)
    return clips


def simulate_point_source_clips(
    rng: np.random.Generator, rate_hz: float, clip_count: int
) -> list[LabelledClip]:
    """Simulate `clip_count` clips at `rate_hz`, each of one event on low-level noise.

    The events cycle through the kinds in `POINT_SIGNAL_GENERATORS`: blows and harmless transients.
    """
    onset_index = round(1.5 * rate_hz)
    event_samples = round(2.5 * rate_hz)
    kinds = np.resize(list(POINT_SIGNAL_GENERATORS), clip_count).tolist()

    clips = []
    for kind in kinds:
        noise = generate_machinery_noise(rng, onset_index + event_samples, rate_hz)
        signal = noise * 10 ** rng.uniform(-2.5, -0.3)
        signal[onset_index:] += synthesise_point_signal(rng, kind, event_samples, rate_hz)
        clip = LabelledClip(
            group=SIMULATED_GROUP,
            samples=(signal / np.abs(signal).max()).astype(np.float32),
            onsets=((kind, onset_index),),
            spans=((kind, onset_index, onset_index + event_samples // 4),),
        )
        clips.append(clip)
    return clips


def describe_clips(clips: Sequence[LabelledClip]) -> str:
    """Return a one-line summary of the number of `clips`, their groups and their labels."""
    label_counts = Counter(label for clip in clips for label in clip.labels)
    label_summary = ", ".join(f"{count} {label}" for label, count in sorted(label_counts.items()))
    group_count = len({clip.group for clip in clips})
    return f"{len(clips)} clips in {group_count} group(s): {label_summary}"


def find_onsets(signal: np.ndarray, start_index: int, stop_index: int, rate_hz: float) -> list[int]:
    """Find the onsets in `signal[start_index:stop_index]`, where `signal` has shape (time,).

    An onset is a peak in the rise of the signal's level that exceeds half of the largest rise.
    Onsets are at least `MIN_ONSET_INTERVAL_S` apart.

    Returns:
        The onsets' indices into `signal`, in ascending order.
    """
    window_samples = max(1, round(RISE_WINDOW_S * rate_hz))
    segment = signal[max(0, start_index - window_samples) : stop_index + window_samples]
    cumulative_energy = np.cumsum(np.square(np.diff(segment, prepend=0)))
    cumulative_energy[:] -= cumulative_energy[0]

    # These indices are relative to `segment`, which starts up to one window before the span.
    span_offset = min(start_index, window_samples)
    indices = np.arange(span_offset, span_offset + stop_index - start_index)
    window_stops = np.minimum(indices + window_samples, len(cumulative_energy) - 1)
    window_starts = np.maximum(indices - window_samples, 0)
    energy_after = cumulative_energy[window_stops] - cumulative_energy[indices]
    energy_before = cumulative_energy[indices] - cumulative_energy[window_starts]
    rise = np.sqrt(energy_after) - np.sqrt(energy_before)

    min_interval_samples = round(MIN_ONSET_INTERVAL_S * rate_hz)
    min_rise = max(rise.max() / 2, 0)
    onset_indices = []
    while rise.max() > min_rise:
        peak_index = int(rise.argmax())
        onset_indices.append(start_index + peak_index)
        rise[max(0, peak_index - min_interval_samples) : peak_index + min_interval_samples] = 0
    return sorted(onset_indices)


def _split_into_clips(
    group: str, signal: np.ndarray, spans: list[Span], rate_hz: float
) -> Iterator[LabelledClip]:
    """Divide `signal`, with shape (time,), into normalised clips of at most `MAX_CLIP_S`."""
    signal = signal - signal.mean()
    sample_spans = []
    onsets = []
    for span in spans:
        if span.label != BACKGROUND:
            span_start = max(0, int((span.start_s - SPAN_MARGIN_S) * rate_hz))
            span_stop = int(min(len(signal), (span.end_s + SPAN_MARGIN_S) * rate_hz))
            sample_spans.append((span.label, span_start, span_stop))
            onset_indices = find_onsets(signal, span_start, span_stop, rate_hz)
            onsets += [(span.label, onset_index) for onset_index in onset_indices]

    clip_count = math.ceil(len(signal) / (MAX_CLIP_S * rate_hz))
    for clip_index in range(clip_count):
        clip_start = len(signal) * clip_index // clip_count
        clip_stop = len(signal) * (clip_index + 1) // clip_count
        clip_onsets = tuple(
            (label, onset_index - clip_start)
            for label, onset_index in onsets
            if clip_start <= onset_index < clip_stop
        )
        clip_spans = tuple(
            (label, span_start - clip_start, span_stop - clip_start)
            for label, span_start, span_stop in sample_spans
            if span_start < clip_stop and span_stop > clip_start
        )

        # A clip that contains only the tail of an event is neither an example of it nor background.
        span_labels = {label for label, _, _ in clip_spans}
        onset_labels = {label for label, _ in clip_onsets}
        if span_labels == onset_labels:
            samples = _normalise_clip(signal[clip_start:clip_stop])
            yield LabelledClip(group, samples, clip_onsets, clip_spans)


def _normalise_clip(samples: np.ndarray) -> np.ndarray:
    """Return `samples` as float32 with zero mean and a peak of one, or zeros if it is constant."""
    samples = samples - samples.mean()
    return (samples / (np.abs(samples).max() or 1)).astype(np.float32)
