"""Generate random faults of the sensor, the link and the daemon, and apply them to a stream.

`bench.health.scenario` combines these faults with an attack, to check that no fault hides an attack
without being reported.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edge.core.stream import Source
from edge.feeds.frames import DecodeResult, Frame, RejectedPackets

FULL_SCALE = 32_767
"""The largest magnitude of an int16 sample."""
MIN_START_S = 8.0
MIN_DURATION_S = 2.0
MAX_DURATION_S = 90.0
FIRST_START_PROBABILITY = 0.2
"""The probability that a fault of a channel range is already present at the first start."""
MAX_CUT_RAMP_S = 20.0
NOISE_LEAD_S = 110.0
"""In-band noise starts this long before the attack. A shorter rise is treated as traffic."""


class InjectedFault(NamedTuple):
    """A fault that is active from `start_s` until `stop_s`, in stream time."""

    kind: str
    """One of `FAULT_KINDS`."""
    start_s: float
    stop_s: float
    channels: slice
    """The affected channels. Only the kinds in `CHANNEL_RANGE_CORRUPTIONS` use this range."""
    severity: float
    """A value from 0 to 1, which each kind maps to its own parameter, such as a period."""


class _Segment(NamedTuple):
    """The samples that a fault affects, with the other inputs of a corruption function."""

    samples: np.ndarray
    """A float copy of the original samples, with shape (time, channel)."""
    severity: float
    time_s: np.ndarray
    """Each sample's time since the start of the fault, with shape (time, 1)."""
    rng: np.random.Generator
    rate_hz: float

    @property
    def centred_samples(self) -> np.ndarray:
        return self.samples - self.samples.mean(axis=0)


_CorruptionFunction = Callable[[_Segment], np.ndarray | float]
"""Returns the replacement samples, in any shape that broadcasts to (time, channel)."""


def _generate_random_phase(segment: _Segment) -> np.ndarray:
    return segment.rng.integers(-FULL_SCALE, FULL_SCALE, segment.samples.shape)


def _generate_one_count_noise(segment: _Segment) -> np.ndarray:
    return segment.samples[0] + segment.rng.integers(-1, 2, segment.samples.shape)


def _insert_dropouts(segment: _Segment) -> np.ndarray:
    """Set the last four fifths of each period to zero."""
    valid_duration_s = 0.2 + 2 * segment.severity
    is_valid = segment.time_s % (5 * valid_duration_s) < valid_duration_s
    return segment.samples * is_valid


def _add_high_noise(segment: _Segment) -> np.ndarray:
    """Add low-pass noise that is 35 to 55 dB above the median difference of adjacent samples."""
    background_level = float(np.median(np.abs(np.diff(segment.samples, axis=0))))
    noise_rms = background_level * 10 ** (1.75 + segment.severity)

    # The filter is a moving sum of `tap_count` samples of white noise.
    tap_count = 4
    sample_count, channel_count = segment.samples.shape
    white_shape = (sample_count + tap_count, channel_count)
    white_noise = segment.rng.normal(0, noise_rms / tap_count**0.5, white_shape)
    noise = white_noise[:sample_count]
    for offset in range(1, tap_count):
        noise = noise + white_noise[offset : offset + sample_count]
    return segment.samples + noise


def _replay_buffer(segment: _Segment) -> np.ndarray:
    """Repeat the start of the segment, with a period of 0.02 to 10 s."""
    period_samples = np.searchsorted(segment.time_s[:, 0], 0.02 * 500**segment.severity)
    return np.resize(segment.samples[:period_samples], segment.samples.shape)


def _fade_to_dark(segment: _Segment) -> np.ndarray:
    """Replace the signal with white noise that is 25 to 45 dB weaker, over 0 to 20 s."""
    increments_rms = np.median(np.diff(segment.samples, axis=0).std(axis=0))
    dark_rms = increments_rms / 2**0.5 * 10 ** (-segment.rng.uniform(25, 45) / 20)
    progress = np.minimum(1, segment.time_s / (1e-3 + MAX_CUT_RAMP_S * segment.severity**2))
    gain = 10 ** (-2.5 * progress) * (progress < 1)
    return segment.centred_samples * gain + segment.rng.normal(0, dark_rms, segment.samples.shape)


def _add_in_band_noise(segment: _Segment) -> np.ndarray:
    """Add noise in the lowest fifth of the spectrum, 15 to 45 dB above the background there."""
    spectrum = np.fft.rfft(segment.centred_samples, axis=0)
    frequencies_hz = np.fft.rfftfreq(len(segment.samples), 1 / segment.rate_hz)
    is_in_band = (frequencies_hz > 5) & (frequencies_hz < segment.rate_hz / 5)
    amplitude = np.median(np.abs(spectrum[is_in_band])) * 10 ** (0.75 + 1.5 * segment.severity)
    phases = np.exp(2j * np.pi * segment.rng.random(spectrum.shape))
    noise = np.fft.irfft(amplitude * phases * is_in_band[:, None], len(segment.samples), axis=0)
    return segment.samples + noise


def compute_long_replay_s(severity: float) -> float:
    """Return the length of a long replayed buffer, from 11 s to 10 minutes."""
    return 11 * (600 / 11) ** severity


def _wrap_phase(segment: _Segment) -> np.ndarray:
    """Integrate the signal, add a drift, and wrap the result to the int16 range."""
    phase = np.cumsum(segment.centred_samples, axis=0) * 30 + 2e5 * segment.time_s
    return (phase + 2**15) % 2**16 - 2**15


CHANNEL_RANGE_CORRUPTIONS: dict[str, _CorruptionFunction] = {
    "random phase": _generate_random_phase,
    "one-count noise": _generate_one_count_noise,
    "zeros": lambda _: 0,
    "stuck": lambda segment: segment.samples[0],
    "dropouts": _insert_dropouts,
    "clipped": lambda segment: segment.centred_samples * 1e4,
    "high noise": _add_high_noise,
    "channel range replayed": _replay_buffer,
    "cut": _fade_to_dark,
    "in-band noise": _add_in_band_noise,
}
"""The sensor faults that affect only `InjectedFault.channels`."""
WHOLE_FEED_CORRUPTIONS: dict[str, _CorruptionFunction] = {
    "whole fibre cut": _generate_random_phase,
    "buffer replayed": _replay_buffer,
    "phase wraps": _wrap_phase,
}
"""The sensor faults that affect every channel."""
LINK_FAULT_KINDS = (
    "no packets",
    "restart loop",
    "restart loop with pauses",
    "index wraps",
    "index stuck",
    "huge index",
    "fewer channels",
    "invalid packets",
    "packet loss",
    "clock in 1970",
    "rate changes",
)
"""The faults of the sender and the network, which `apply_link_faults` implements."""
HUNG_INTAKE_KIND = "intake hangs"
LONG_REPLAY_KIND = "long buffer replayed"
"""From `start_s`, the feed repeats the samples that preceded that time."""
COMMISSION_KIND = "commission"
"""An operator runs `commission` at `start_s`, whatever the state of the site."""
RESTART_FAULTS = {
    "daemon restarts": None,
    "journal damaged": "journal*",
    "baseline damaged": "baseline*",
}
"""The faults that restart the daemon at `start_s`, with a glob of the state files to corrupt."""
FAULT_KINDS = (
    *CHANNEL_RANGE_CORRUPTIONS,
    *WHOLE_FEED_CORRUPTIONS,
    *LINK_FAULT_KINDS,
    HUNG_INTAKE_KIND,
    *RESTART_FAULTS,
    LONG_REPLAY_KIND,
    COMMISSION_KIND,
)


def generate_fault(
    rng: np.random.Generator,
    duration_s: float,
    channel_count: int,
    attack_channel: int,
    radius_channels: int,
    kind: str | None = None,
) -> InjectedFault:
    """Draw a random fault. Its channel range usually covers the attack, which it may then hide.

    Args:
        rng: The source of randomness.
        duration_s: The stream's duration. The fault starts in its first half.
        channel_count: The stream's number of channels.
        attack_channel: The attack's centre channel.
        radius_channels: The attack's radius. The range extends up to three radii to each side of
            its centre, or else to the last channel.
        kind: The kind of fault. By default, it is random.
    """
    start_s = rng.uniform(MIN_START_S, duration_s / 2)

    centre_channel = attack_channel if rng.random() < 0.7 else int(rng.integers(channel_count))
    channels_before, channels_after = rng.integers(0, 3 * radius_channels + 1, 2).tolist()
    first_channel = max(0, centre_channel - channels_before)
    stop_channel = centre_channel + channels_after + 1 if rng.random() < 0.7 else None

    stop_s = start_s + rng.uniform(MIN_DURATION_S, MAX_DURATION_S)
    kind = kind or str(rng.choice(FAULT_KINDS))
    if kind == "cut":
        stop_channel = None
    # At the first start, the other channels are the only reference, so most must be intact.
    is_minority = 2 * len(range(channel_count)[first_channel:stop_channel]) <= channel_count
    can_precede_start = kind == "fewer channels" or (
        kind in CHANNEL_RANGE_CORRUPTIONS and is_minority
    )
    if rng.random() < FIRST_START_PROBABILITY and can_precede_start:
        start_s = 0.0
    return InjectedFault(
        kind=kind,
        start_s=start_s,
        stop_s=stop_s,
        channels=slice(first_channel, stop_channel),
        severity=rng.random(),
    )


def corrupt_samples(
    samples: np.ndarray, rate_hz: float, fault: InjectedFault, rng: np.random.Generator
) -> None:
    """Apply `fault` in place to the whole stream's `samples`, which have shape (time, channel).

    A fault of the link or of the daemon leaves the samples unchanged.
    """
    start_index = round(fault.start_s * rate_hz)
    stop_index = round(fault.stop_s * rate_hz)
    if fault.kind == LONG_REPLAY_KIND:
        period_samples = round(compute_long_replay_s(fault.severity) * rate_hz)
        buffer = samples[max(0, start_index - period_samples) : start_index]
        samples[start_index:stop_index] = np.resize(buffer, samples[start_index:stop_index].shape)
        return
    if fault.kind in CHANNEL_RANGE_CORRUPTIONS:
        corrupt_segment = CHANNEL_RANGE_CORRUPTIONS[fault.kind]
        channels = fault.channels
    elif fault.kind in WHOLE_FEED_CORRUPTIONS:
        corrupt_segment = WHOLE_FEED_CORRUPTIONS[fault.kind]
        channels = slice(None)
    else:
        return

    affected_samples = samples[start_index:stop_index, channels]
    time_s = np.arange(len(affected_samples))[:, None] / rate_hz
    replacement = corrupt_segment(
        _Segment(affected_samples.astype(float), fault.severity, time_s, rng, rate_hz)
    )
    affected_samples[:] = np.clip(np.rint(replacement), -FULL_SCALE, FULL_SCALE)


def apply_link_faults(
    frame: Frame, now_s: float, active_faults: list[InjectedFault], rng: np.random.Generator
) -> list[DecodeResult]:
    """Return what the decoder produces instead of `frame`, which is an empty list if it is lost.

    Args:
        frame: The frame that a healthy sender would send.
        now_s: The stream time at the end of the frame.
        active_faults: The faults that are active at `now_s`. Those in `LINK_FAULT_KINDS` are
            applied in order, and the others are ignored.
        rng: The source of randomness for packet loss.
    """
    stream_id = frame.source.stream_id
    channel_count = frame.source.channel_count
    rate_hz = frame.source.rate_hz
    start_index = frame.start_index
    time_ns = frame.time_ns
    sample_count = len(frame.samples)

    for fault in active_faults:
        kind = fault.kind
        # Restarts and index wraps recur every 1 to 7 s, after a whole number of frames.
        period_samples = sample_count * round((1 + 6 * fault.severity) * rate_hz / sample_count)
        if kind in ("restart loop", "restart loop with pauses"):
            stream_id = frame.start_index // period_samples + 1
            start_index = frame.start_index % period_samples

        is_paused = kind == "restart loop with pauses" and start_index > period_samples / 4
        if kind == "no packets" or is_paused:
            return []
        if kind == "packet loss" and rng.random() < fault.severity:
            return []
        if kind == "invalid packets":
            return [RejectedPackets("invalid packet")]

        if kind == "index wraps":
            start_index %= period_samples
        elif kind == "index stuck":
            start_index = round(fault.start_s * rate_hz)
        elif kind == "huge index":
            start_index += 2**63
        elif kind == "fewer channels":
            channel_count = max(1, int(fault.severity * channel_count))
        elif kind == "clock in 1970":
            time_ns = round(1e9 * now_s)

    samples = frame.samples[:, :channel_count]
    if any(fault.kind == "rate changes" for fault in active_faults):
        samples = _change_rate(samples, rate_hz)
        stream_id += 1000
    received_frame = Frame(
        source=Source(stream_id, channel_count, rate_hz * len(samples) / sample_count),
        start_index=start_index * len(samples) // sample_count % 2**64,
        first_channel=0,
        samples=samples,
        time_ns=time_ns,
        packet_count=1,
        samples_per_packet=len(samples),
    )
    return [received_frame]


def _change_rate(samples: np.ndarray, rate_hz: float) -> np.ndarray:
    """Halve the rate of a line. Double that of point sensors, whose model needs a high rate."""
    if rate_hz < 1000:
        return ((samples[::2] + samples[1::2].astype(float)) / 2).round().astype(samples.dtype)
    return samples.repeat(2, axis=0)
