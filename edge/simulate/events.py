"""Simulates a fibre at the surface or on a fence, for the `events` model.

It spreads the source signals of `event_sources.py` over adjacent channels, and adds them to the
noise of an interrogator. The model classifies five kinds of threat, and must ignore the nuisances.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from edge.simulate import event_sources
from edge.simulate.ground import sample_log_uniform
from edge.simulate.line_signals import compute_peak_rms
from edge.simulate.noise import generate_machinery_noise, generate_shaped_noise
from edge.simulate.scene import Event, Patch, Scene, add_patches

RATE_HZ = 4000
SPACING_M = 10.0
# The levels of events and of noise are measured in this band.
LEVEL_BAND_HZ = (10, 1000)
# An event's signal extends over this many channels on each side of its source.
RADIUS_CHANNELS = 6
# This is the offset of each of an event's channels from its central channel.
CHANNEL_OFFSETS = np.arange(-RADIUS_CHANNELS, RADIUS_CHANNELS + 1)
NOISE_RMS_COUNTS = 16
# A scene's noise repeats after this duration, and after this many channels.
NOISE_LOOP_S = 8.0
MAX_NOISE_CHANNELS = 48

SignalGenerator = Callable[[np.random.Generator, int, float], np.ndarray]
"""A function of `rng`, `sample_count` and `rate_hz` that returns a signal of shape (time,)."""

# The threats are in order of priority.
THREAT_GENERATORS: dict[str, SignalGenerator] = {
    "digging": event_sources.simulate_digging,
    "shaking": event_sources.simulate_shaking,
    "knocking": event_sources.simulate_knocking,
    "watering": event_sources.simulate_watering,
    "walking": event_sources.simulate_walking,
}
NUISANCE_GENERATORS: dict[str, SignalGenerator] = {
    "machine": event_sources.simulate_machine,
    "vehicle": event_sources.simulate_vehicle,
}


def synthesise_event_waveforms(
    rng: np.random.Generator, kind: str, sample_count: int, rate_hz: float
) -> np.ndarray:
    """Synthesise one event on the channels around its source.

    Args:
        rng: The random generator.
        kind: A key of `THREAT_GENERATORS` or `NUISANCE_GENERATORS`.
        sample_count: The number of time steps.
        rate_hz: The sample rate.

    Returns:
        An array of shape (time, 2 * RADIUS_CHANNELS + 1), scaled by `normalise_peak_level`.
    """
    generate_signal = (THREAT_GENERATORS | NUISANCE_GENERATORS)[kind]
    return simulate_propagation(rng, generate_signal(rng, sample_count, rate_hz), rate_hz)


def simulate_propagation(
    rng: np.random.Generator, source_signal: np.ndarray, rate_hz: float
) -> np.ndarray:
    """Spread `source_signal`, of shape (time,), over channels with random attenuation and delay.

    Returns:
        An array of shape (time, 2 * RADIUS_CHANNELS + 1), scaled by `normalise_peak_level`. The
        source is nearest to the central channel.
    """
    sample_count = len(source_signal)
    distances_channels = np.abs(CHANNEL_OFFSETS + rng.uniform(-0.5, 0.5))
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / rate_hz)[:, None]

    # Attenuation increases with distance and with frequency.
    decay_channels = rng.uniform(0.7, 2.5)
    corner_hz = sample_log_uniform(rng, 300, 3000)
    attenuation_nepers = distances_channels / decay_channels * (1 + frequencies_hz / corner_hz)

    # Each channel has a different sensitivity and frequency response.
    channel_nepers = rng.normal(0, 0.25, len(distances_channels))
    ripple_hz = rng.uniform(30, 300)
    attenuation_nepers += channel_nepers * (
        1 + np.cos(frequencies_hz / ripple_hz + 9 * distances_channels)
    )

    delay_per_channel_s = rng.uniform(0, 0.006)
    gains = np.exp(
        -attenuation_nepers - 2j * np.pi * frequencies_hz * distances_channels * delay_per_channel_s
    )
    waveforms = np.fft.irfft(np.fft.rfft(source_signal)[:, None] * gains, sample_count, axis=0)
    return normalise_peak_level(waveforms, rate_hz)


def normalise_peak_level(waveforms: np.ndarray, rate_hz: float) -> np.ndarray:
    """Scale `waveforms`, of shape (time, channel), to a peak level of 1, and convert to float32.

    The peak level is the highest RMS in `LEVEL_BAND_HZ` over any 0.25 s of the channel that has
    the most energy.
    """
    peak_channel = np.square(waveforms).sum(axis=0).argmax()
    peak_rms = compute_peak_rms(waveforms[:, peak_channel], rate_hz, LEVEL_BAND_HZ)
    return (waveforms / peak_rms).astype(np.float32)


@dataclass(frozen=True)
class SurfaceLine:
    """A simulated fibre at the surface or on a fence, whose channels are `SPACING_M` apart."""

    channel_count: int = 12
    rate_hz: float = RATE_HZ
    seed: int = 0
    """Determines the noise, and the waveform of each event."""

    def build_scene(self, duration_s: float, events: Sequence[Event] = ()) -> Scene:
        """Build a scene of `duration_s` that contains `events`, with samples in int16 counts.

        An event's `level_db` is its peak level relative to the noise, both in `LEVEL_BAND_HZ`.
        """
        sample_count = round(duration_s * self.rate_hz)
        return Scene(
            rate_hz=self.rate_hz,
            channel_count=self.channel_count,
            truth=tuple(events),
            blocks=partial(self._iter_blocks, sample_count, events),
            spacing_m=SPACING_M,
        )

    def generate_noise(self, sample_count: int, channel_count: int) -> np.ndarray:
        """Generate periodic noise: independent detector noise, plus sources common to all channels.

        Returns:
            A float32 array of shape (sample_count, channel_count). The median channel has unit RMS
            in `LEVEL_BAND_HZ`.
        """
        rng = np.random.default_rng([self.seed, 0])
        frequencies_hz = np.fft.rfftfreq(sample_count, 1 / self.rate_hz)

        common_noise = self._generate_common_noise(rng, frequencies_hz, sample_count)
        source_gains = 10 ** rng.uniform([-0.5, -1.3, -1.5, -3], [1.2, 0.3, 0.3, 0])
        mixing_matrix = source_gains[:, None] * rng.standard_normal((4, channel_count))
        mixing_matrix *= rng.random(channel_count)

        detector_noise = rng.standard_normal((sample_count, channel_count), np.float32)
        detector_noise *= np.float32(np.sqrt(max(1, self.rate_hz / 2 / LEVEL_BAND_HZ[1])))
        if rng.random() < 0.3:
            # The noise of an interrogator that measures phase or strain rate is not white.
            gains = (0.1 + frequencies_hz[:, None] / 100) ** rng.uniform(-0.7, 0.7)
            detector_noise = np.fft.irfft(
                np.fft.rfft(detector_noise, axis=0) * gains, sample_count, axis=0
            ).astype(np.float32)
        noise = detector_noise + common_noise @ mixing_matrix

        is_in_band = (frequencies_hz >= LEVEL_BAND_HZ[0]) & (frequencies_hz <= LEVEL_BAND_HZ[1])
        band_energies = np.square(np.abs(np.fft.rfft(noise, axis=0)[is_in_band])).sum(axis=0)
        band_powers = band_energies * 2 / sample_count**2
        return (noise / np.sqrt(np.median(band_powers))).astype(np.float32)

    def _generate_common_noise(
        self, rng: np.random.Generator, frequencies_hz: np.ndarray, sample_count: int
    ) -> np.ndarray:
        """Generate drift, low-frequency noise, fan tones and machinery, with shape (time, 4)."""
        drift_gains = (0.3 + frequencies_hz) ** -rng.uniform(1.2, 2.5)
        drift = generate_shaped_noise(rng, drift_gains, sample_count)

        corner_hz = rng.uniform(5, 40)
        low_band_gains = (frequencies_hz + 1) / (1 + (frequencies_hz / corner_hz) ** 3)
        low_band_noise = generate_shaped_noise(rng, low_band_gains, sample_count)

        fan_gains = np.zeros(len(frequencies_hz))
        for harmonic_hz in sample_log_uniform(rng, 45, 140) * np.arange(1, 7):
            peak_gain = rng.random() ** 2 / harmonic_hz
            half_width_hz = rng.uniform(0.3, 4)
            fan_gains += peak_gain / (1 + ((frequencies_hz - harmonic_hz) / half_width_hz) ** 2)

        machinery_noise = generate_machinery_noise(rng, sample_count, self.rate_hz)
        fan_noise = generate_shaped_noise(rng, fan_gains, sample_count)
        return np.column_stack([drift, low_band_noise, fan_noise, machinery_noise])

    def _iter_patches(self, events: Sequence[Event]) -> Iterator[Patch]:
        """Yield the signal of each event in order of time, in units of the noise's RMS."""
        for event_index, event in sorted(enumerate(events), key=lambda pair: pair[1].start_s):
            rng = np.random.default_rng([self.seed, 1, event_index])
            sample_count = round((event.end_s - event.start_s) * self.rate_hz)
            gain = 10 ** (event.level_db / 20)
            waveforms = (
                synthesise_event_waveforms(rng, event.label, sample_count, self.rate_hz) * gain
            )

            # Discard the channels that lie beyond either end of the line.
            first_channel = event.channel - RADIUS_CHANNELS
            yield Patch(
                start_index=round(event.start_s * self.rate_hz),
                first_channel=max(0, first_channel),
                waveforms=waveforms[:, max(0, -first_channel) : self.channel_count - first_channel],
            )

    def _iter_noise_blocks(self, sample_count: int) -> Iterator[np.ndarray]:
        """Yield `sample_count` time steps of looped noise, in blocks of shape (time, channel)."""
        noise_loop = self.generate_noise(
            sample_count=min(sample_count, round(NOISE_LOOP_S * self.rate_hz)),
            channel_count=min(self.channel_count, MAX_NOISE_CHANNELS),
        )
        loop_channels = np.arange(self.channel_count) % noise_loop.shape[1]
        samples_per_block = max(64, (1 << 20) // self.channel_count)

        for start_index in range(0, sample_count, samples_per_block):
            indices = range(start_index, min(sample_count, start_index + samples_per_block))
            yield noise_loop.take(indices, axis=0, mode="wrap")[:, loop_channels]

    def _iter_blocks(self, sample_count: int, events: Sequence[Event]) -> Iterator[np.ndarray]:
        """Yield the sum of the noise and `events`, as int16 blocks of shape (time, channel)."""
        rng = np.random.default_rng([self.seed, 2])
        for block in add_patches(self._iter_noise_blocks(sample_count), self._iter_patches(events)):
            # Dither stops the looped noise from repeating exactly, which indicates a frozen sensor.
            offsets = 8000 + rng.uniform(-0.5, 0.5, (len(block), 1)).astype(np.float32)
            yield _quantise_counts(block * NOISE_RMS_COUNTS + offsets)


def make_surface_event(
    kind: str, channel: int, start_s: float, duration_s: float, level_db: float
) -> Event:
    """Make an event for `SurfaceLine.build_scene`.

    Args:
        kind: A key of `THREAT_GENERATORS` or `NUISANCE_GENERATORS`, which is also the label.
        channel: The channel that is nearest to the source.
        start_s: The start time within the scene.
        duration_s: The duration of the event.
        level_db: The peak level relative to the noise, both in `LEVEL_BAND_HZ`.
    """
    return Event(
        label=kind,
        channel=channel,
        start_s=start_s,
        end_s=start_s + duration_s,
        radius_channels=RADIUS_CHANNELS,
        kind=kind,
        level_db=level_db,
    )


def build_events_scene(seed: int = 0, duration_s: float = 30.0, channels: int = 96) -> Scene:
    """Build a scene that cycles through every kind of event, each at a different position.

    The scene has `channels` channels at 10 m and 4 kHz, and an event starts every 4 s. `seed`
    determines the levels, the waveforms and the noise.
    """
    rng = np.random.default_rng(seed)
    kinds = [*THREAT_GENERATORS, *NUISANCE_GENERATORS]
    # The positions are permuted so that consecutive events are far apart.
    position_fractions = np.linspace(0.1, 0.9, len(kinds))[[0, 3, 6, 2, 5, 1, 4]]
    positions_channels = position_fractions * (channels - 1)

    events = []
    for event_index, start_s in enumerate(np.arange(1, duration_s - 3, 4)):
        kind_index = event_index % len(kinds)
        event = make_surface_event(
            kind=kinds[kind_index],
            channel=round(positions_channels[kind_index]),
            start_s=float(start_s),
            duration_s=3,
            level_db=rng.uniform(15, 25),
        )
        events.append(event)
    return SurfaceLine(channels, seed=seed).build_scene(duration_s, events)


def _quantise_counts(values: np.ndarray) -> np.ndarray:
    """Round and clip `values` in place, and return them as int16."""
    np.rint(values, out=values)
    np.clip(values, -32767, 32767, out=values)
    return values.astype(np.int16)
