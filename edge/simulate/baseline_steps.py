"""Simulates steps in the baseline of adjacent channels, which the `events` model must ignore.

A step lasts a few milliseconds, and the baseline then stays at its new value. In a spectrogram it
resembles a short impact. The BJTU background contains such a step, but the simulator's stationary
noise does not, and the glitches of the augmentation last only one sample.
"""

import numpy as np

from edge.simulate import events
from edge.simulate.ground import sample_log_uniform

BASELINE_STEP = "baseline step"
"""The name of this kind of nuisance."""
RINGING_PROBABILITY = 0.6


def simulate_baseline_step(
    rng: np.random.Generator, sample_count: int, rate_hz: float
) -> np.ndarray:
    """Simulate one step at the middle of `sample_count` samples at `rate_hz`.

    Returns:
        An array of shape (time, channel), scaled by `events.normalise_peak_level`. The step is
        largest on the central channel.
    """
    times_s = (np.arange(sample_count) - sample_count // 2) / rate_hz
    elapsed_s = np.maximum(times_s, 0)

    # A change has a fast part, and a slow part that can precede it.
    fast_rise = 0.5 + 0.5 * np.tanh(times_s / sample_log_uniform(rng, 0.0005, 0.008))
    slow_times_s = times_s + rng.uniform(0, 0.01)
    slow_rise = 0.5 + 0.5 * np.tanh(slow_times_s / sample_log_uniform(rng, 0.005, 0.04))
    signal = fast_rise + slow_rise * rng.uniform(0, 1)

    if rng.random() < RINGING_PROBABILITY:
        envelope = np.exp(-elapsed_s / sample_log_uniform(rng, 0.005, 0.025))
        ringing = np.sin(2 * np.pi * sample_log_uniform(rng, 50, 250) * elapsed_s) * envelope
        signal += ringing * rng.uniform(0, 0.4)

    # The baseline returns slowly to zero, so that the waveform has its peak at the step, and has
    # no discontinuity between its two ends.
    signal *= 1 - elapsed_s / elapsed_s[-1]

    # Fading gives each channel a random gain and sign.
    distances_channels = np.abs(events.CHANNEL_OFFSETS)
    channel_gains = np.exp(-distances_channels / sample_log_uniform(rng, 0.5, 8))
    channel_gains *= np.where(distances_channels, rng.uniform(-1, 1, len(distances_channels)), 1)
    return events.normalise_peak_level(np.outer(signal, channel_gains), rate_hz)
