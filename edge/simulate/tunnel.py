"""Simulates point sensors on a tunnel wall, for the `tunnel` model.

The threats are hammer blows, and the nuisances are thuds, dragged objects and passing machines.
Each signal is noise that has the spectrum and envelope of its label, filtered by the wall's modes.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from edge.simulate.noise import generate_machinery_noise, generate_shaped_noise
from edge.simulate.scene import Event, Patch, Scene, add_patches

RATE_HZ = 4000
THREAT_LABEL = "hammer"
# The events of `tunnel_scene` cycle through these labels.
LABEL_SEQUENCE = (THREAT_LABEL, "thud", THREAT_LABEL, "drag", THREAT_LABEL, "machine")
EVENT_INTERVAL_S = 2.0
# Events on one sensor are about this far apart or more, so that each blow raises a separate alarm.
MIN_CHANNEL_INTERVAL_S = 8.0
NOISE_LOOP_SAMPLES = 1 << 16
# Later passes of the loop get this much dither, because an exact repeat counts as a frozen feed.
DITHER_COUNTS = 1
NOISE_RMS_COUNTS = 20
OFFSET_COUNTS = 8000


def tunnel_scene(seed: int = 0, duration_s: float = 20.0, channels: int = 4) -> Scene:
    """Build a scene of `duration_s` in which threats and nuisances alternate on `channels` sensors.

    The samples are int16 ADC counts at 4 kHz. They are generated one second at a time, so the scene
    can have any duration. `seed` determines the events and the noise.
    """
    rng = np.random.default_rng(seed)
    interval_s = max(EVENT_INTERVAL_S, MIN_CHANNEL_INTERVAL_S / channels)
    channel_order = rng.permutation(channels)

    events = []
    for event_index, slot_start_s in enumerate(np.arange(0.5, duration_s - 2.5, interval_s)):
        label = LABEL_SEQUENCE[event_index % len(LABEL_SEQUENCE)]
        channel = int(channel_order[event_index % channels])
        start_s = round(float(slot_start_s + rng.uniform(0, 0.5)), 3)
        event_duration_s = 1.0 if label in (THREAT_LABEL, "thud") else 2.0
        events.append(Event(label, channel, start_s, end_s=start_s + event_duration_s))
    return build_scene_from_events(events, seed, duration_s, channels)


def build_scene_from_events(
    events: Sequence[Event], seed: int, duration_s: float, channel_count: int
) -> Scene:
    """Build a scene of int16 ADC counts at `RATE_HZ` that contains the given events.

    Args:
        events: The events, sorted by `start_s`. Their `level_db` is ignored: each gets a random
            level of 18 to 32 dB above the noise.
        seed: Determines the noise, and the waveform and level of each event.
        duration_s: The duration of the scene.
        channel_count: The number of sensors.
    """
    sample_count = round(duration_s * RATE_HZ)
    truth = tuple(events)
    blocks = partial(_iter_blocks, seed, sample_count, channel_count, truth)
    return Scene(RATE_HZ, channel_count, truth, blocks)


def synthesise_tunnel_signal(rng: np.random.Generator, label: str, sample_count: int) -> np.ndarray:
    """Synthesise one event whose `label` is in `LABEL_SEQUENCE`.

    Returns:
        A signal of `sample_count` samples at `RATE_HZ`, with shape (time,). Its onset is at the
        first sample, and its peak RMS is about 1.
    """
    if label == THREAT_LABEL:
        low_cutoff_hz = rng.uniform(150, 500)
        high_cutoff_hz = rng.uniform(900, 2500)
    elif label == "thud":
        low_cutoff_hz = rng.uniform(15, 40)
        high_cutoff_hz = rng.uniform(60, 140)
    else:
        low_cutoff_hz = rng.uniform(30, 150)
        high_cutoff_hz = rng.uniform(200, 900)
    envelope = _generate_envelope(rng, label, sample_count)

    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / RATE_HZ) + 1e-3
    knots_hz = np.linspace(0, RATE_HZ / 2, 40)
    mode_gains = np.exp(np.interp(frequencies_hz, knots_hz, rng.normal(0, 0.35, 40)))
    power_attenuation = 1 + (low_cutoff_hz / frequencies_hz) ** 2
    power_attenuation *= 1 + (frequencies_hz / high_cutoff_hz) ** 4
    gains = mode_gains / np.sqrt(power_attenuation)
    return generate_shaped_noise(rng, gains, sample_count) * envelope


def _generate_envelope(rng: np.random.Generator, label: str, sample_count: int) -> np.ndarray:
    """Generate the amplitude envelope of an event with `label`, with shape (time,)."""
    if label in (THREAT_LABEL, "thud"):
        times_s = np.arange(sample_count) / RATE_HZ
        return -np.expm1(-times_s / 0.003) * np.exp(-times_s / rng.uniform(0.04, 0.13))

    progress = np.arange(sample_count) / sample_count
    if label == "drag":
        fluctuation = np.interp(progress, np.linspace(0, 1, 30), rng.uniform(0.5, 1, 30))
        return np.minimum(1, 4 * np.sin(np.pi * progress)) * fluctuation
    return np.sin(np.pi * progress) ** 2


def _iter_blocks(
    seed: int, sample_count: int, channel_count: int, events: tuple[Event, ...]
) -> Iterator[np.ndarray]:
    """Yield the sum of the noise and `events`, as int16 blocks of shape (time, channel)."""
    # Every channel reads the same looped noise, from a different offset.
    rng = np.random.default_rng([seed, 1])
    noise_loop = generate_machinery_noise(rng, NOISE_LOOP_SAMPLES, RATE_HZ)
    noise_loop += rng.normal(0, 0.3, NOISE_LOOP_SAMPLES)
    noise_loop = noise_loop.astype(np.float32)
    loop_offsets = rng.integers(0, NOISE_LOOP_SAMPLES, channel_count)
    dither_rng = np.random.default_rng([seed, 2])

    def iter_noise_blocks() -> Iterator[np.ndarray]:
        for start_index in range(0, sample_count, RATE_HZ):
            indices = np.arange(start_index, min(sample_count, start_index + RATE_HZ))
            noise = noise_loop.take((indices[:, None] + loop_offsets) % NOISE_LOOP_SAMPLES)
            repeated_noise = noise[max(0, NOISE_LOOP_SAMPLES - start_index) :]
            dither = dither_rng.uniform(-DITHER_COUNTS, DITHER_COUNTS, repeated_noise.shape)
            repeated_noise += dither / NOISE_RMS_COUNTS
            yield noise

    patches = (_synthesise_patch(rng, event) for event in events)
    for block in add_patches(iter_noise_blocks(), patches):
        yield np.rint(block * NOISE_RMS_COUNTS + OFFSET_COUNTS).astype(np.int16)


def _synthesise_patch(rng: np.random.Generator, event: Event) -> Patch:
    """Synthesise `event` on its one channel, at a random level of 18 to 32 dB above the noise."""
    sample_count = round((event.end_s - event.start_s) * RATE_HZ)
    signal = synthesise_tunnel_signal(rng, event.label, sample_count)
    gain = 10 ** (rng.uniform(18, 32) / 20)
    return Patch(round(event.start_s * RATE_HZ), event.channel, signal[:, None] * gain)
