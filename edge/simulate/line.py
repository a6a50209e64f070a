"""Simulates a buried fibre of any length, for the `perimeter` model.

A `Line` generates the optical noise of an interrogator, and adds the threats and nuisances of
`line_signals.py` to it. It works one block at a time, so a scene can have any duration.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edge.dsp.block_filter import BlockFilter
from edge.simulate.ground import Ground
from edge.simulate.journeys import JOURNEYS
from edge.simulate.line_signals import (
    LEVEL_BAND_HZ,
    THREAT_LABELS,
    Geometry,
    normalise_waveforms,
    synthesise_line_signal,
)
from edge.simulate.scene import Event, Patch, Scene, add_patches

# This is the nominal noise level in `LEVEL_BAND_HZ`, to which the levels of events are relative.
NOISE_RMS_COUNTS = 20
NOISE_FILTER_TAPS = 32
# This is the target size of a block, summed over all channels.
NOISE_BLOCK_SAMPLES = 1 << 21
MOVING_KINDS = ("vehicle", "bump", "train", "traffic")
WHOLE_LINE_KINDS = ("rain", "laser glitch")
# An event's signal is simulated up to this distance along the fibre from its position.
STATIONARY_SIGNAL_RADIUS_M = 80.0
MOVING_SIGNAL_RADIUS_M = 250.0
# An alarm matches a stationary event if it is within this distance of the event's position.
LOCATION_TOLERANCE_M = 25.0
# A long event of these kinds is generated in episodes of this duration. Each episode has a new
# strike rate and source position.
EPISODE_DURATIONS_S = {"hand digging": 30.0, "air pick": 30.0, "walking": 30.0, "rain": 4.0}
DEMO_KINDS = (
    "hand digging",
    "vehicle",
    "walking",
    "pump",
    "excavator",
    "train",
    "air pick",
    "bump",
)


@dataclass(frozen=True)
class Line:
    """A simulated buried fibre, which creates events and the scenes that contain them."""

    channels: int
    """The number of channels."""
    spacing_m: float = 5.0
    rate_hz: float = 1000.0
    seed: int = 0
    """Determines the soil, the noise, the laser and the waveform of each event."""
    ground: Ground | None = None
    """The soil, or None to draw one from `seed`."""

    def event(
        self,
        kind: str,
        position_m: float,
        start_s: float,
        length_s: float,
        level_db: float = 15,
        speed_m_s: float | None = None,
    ) -> Event:
        """Create an event to pass to `scene`.

        Args:
            kind: A key of `line_signals.SIGNAL_GENERATORS`, such as "hand digging", or of
                `journeys.JOURNEYS`, such as "tractor".
            position_m: The distance along the fibre from channel 0 to the source.
            start_s: The start time within the scene.
            length_s: The duration of the event.
            level_db: The highest RMS over any 0.25 s of the event, relative to the line's nominal
                noise level. Both are measured from 10 to 100 Hz.
            speed_m_s: For a key of `JOURNEYS`, the signed speed. The vehicle reaches `position_m`
                halfway through the event.
        """
        event = Event(
            label=THREAT_LABELS.get(kind, kind),
            channel=round(position_m / self.spacing_m),
            start_s=start_s,
            end_s=start_s + length_s,
            radius_channels=self._compute_radius_channels(kind, LOCATION_TOLERANCE_M),
            kind=kind,
            level_db=level_db,
        )
        if journey := JOURNEYS.get(kind):
            speed_m_s = speed_m_s or journey.default_speed_m_s
            radius_m = abs(speed_m_s) * length_s / 2 + STATIONARY_SIGNAL_RADIUS_M
            radius_channels = int(radius_m / self.spacing_m)
            return replace(
                event, label=journey.label, speed_m_s=speed_m_s, radius_channels=radius_channels
            )
        return event

    def scene(self, duration_s: float, events: Sequence[Event] = ()) -> Scene:
        """Create a scene of `duration_s` that contains `events`, with samples in int16 counts."""
        sample_count = round(duration_s * self.rate_hz)
        return Scene(
            rate_hz=self.rate_hz,
            channel_count=self.channels,
            truth=tuple(events),
            blocks=partial(self._iter_blocks, sample_count, events),
            spacing_m=self.spacing_m,
        )

    def iter_patches(self, events: Sequence[Event]) -> Iterator[Patch]:
        """Yield one patch for each episode of `events`, in order of time.

        The waveforms contain no noise, and their unit is the line's nominal noise level.
        """
        ground = self.ground or Ground.generate_random(np.random.default_rng([self.seed, 1]))

        episodes = []
        for event_index, event in enumerate(events):
            start_times_s = np.arange(event.start_s, event.end_s - 0.5, _get_episode_s(event))
            episodes += [(float(start_s), event_index) for start_s in start_times_s]

        for start_s, event_index in sorted(episodes):
            event = events[event_index]
            radius_channels = self._compute_radius_channels(event.kind, STATIONARY_SIGNAL_RADIUS_M)
            radius_channels = max(radius_channels, event.radius_channels)
            first_channel = max(0, event.channel - radius_channels)
            stop_channel = min(self.channels, event.channel + radius_channels + 1)
            channel_offsets = np.arange(first_channel, stop_channel) - event.channel
            duration_s = min(_get_episode_s(event), event.end_s - start_s)
            geometry = Geometry(
                ground=ground,
                axial_offsets_m=channel_offsets * self.spacing_m,
                sample_count=round(duration_s * self.rate_hz),
                rate_hz=self.rate_hz,
            )

            rng = np.random.default_rng([self.seed, 2, event_index, round(start_s)])
            if journey := JOURNEYS.get(event.kind):
                waveforms = journey.simulate(rng, geometry, event.speed_m_s)
                waveforms = normalise_waveforms(waveforms, self.rate_hz)
            else:
                waveforms = synthesise_line_signal(rng, event.kind, geometry).waveforms
            yield Patch(
                start_index=round(start_s * self.rate_hz),
                first_channel=first_channel,
                waveforms=waveforms * 10 ** (event.level_db / 20),
            )

    def _compute_radius_channels(self, kind: str, stationary_radius_m: float) -> int:
        """Return the radius of an event of `kind`. A stationary one has `stationary_radius_m`."""
        if kind in WHOLE_LINE_KINDS:
            return self.channels
        radius_m = MOVING_SIGNAL_RADIUS_M if kind in MOVING_KINDS else stationary_radius_m
        return int(radius_m / self.spacing_m)

    def _iter_blocks(self, sample_count: int, events: Sequence[Event]) -> Iterator[np.ndarray]:
        """Yield the sum of the noise and `events`, as int16 blocks of shape (time, channel)."""
        rng = np.random.default_rng([self.seed, 0])
        sensitivities = rng.lognormal(0, 0.25, self.channels)
        channel_gains = (NOISE_RMS_COUNTS * sensitivities).astype(np.float32)

        noise_blocks = self._iter_noise_blocks(rng, sample_count)
        for block in add_patches(noise_blocks, self.iter_patches(events)):
            block *= channel_gains
            np.rint(block, out=block)
            np.clip(block, -32767, 32767, out=block)
            yield block.astype(np.int16)

    def _iter_noise_blocks(
        self, rng: np.random.Generator, sample_count: int
    ) -> Iterator[np.ndarray]:
        """Yield `sample_count` time steps of noise, as float32 blocks of shape (time, channel).

        Each channel has independent noise, whose level rises during optical fading. Laser noise,
        mains hum and drift are common to all channels.
        """
        channel_count = self.channels
        channel_filter = _create_noise_filter(rng, self.rate_hz)
        laser_filter = _create_noise_filter(rng, self.rate_hz)
        laser_gain, hum_gain, drift_gain = 10 ** rng.uniform([-1, -1.5, -1], [0.9, 0.3, 1])
        hum_hz = rng.choice([50, 60])
        drift_frequencies_hz = rng.uniform(0.02, 0.5, 2)

        is_fading = rng.random(channel_count) < 0.05
        fade_depths = np.where(is_fading, rng.uniform(1, 8, channel_count), 0)
        fade_frequencies_hz = rng.uniform(0.002, 0.03, channel_count)
        fade_phases_cycles = rng.random(channel_count)

        # The rows are the gains of the laser noise, two phases of hum, and two drift frequencies.
        mixing_matrix = np.concatenate(
            [
                np.full((1, channel_count), laser_gain),
                rng.normal(0, hum_gain, (2, channel_count)),
                rng.normal(0, drift_gain, (2, channel_count)),
            ]
        ).astype(np.float32)

        # A block lasts at most 1 s, and is a whole number of the noise filters' hops.
        max_block_samples = np.clip(
            NOISE_BLOCK_SAMPLES / channel_count, NOISE_FILTER_TAPS, self.rate_hz
        )
        samples_per_block = NOISE_FILTER_TAPS * int(max_block_samples / NOISE_FILTER_TAPS)

        for start_index in range(0, sample_count, samples_per_block):
            times_s = (start_index + np.arange(samples_per_block)) / self.rate_hz
            block = channel_filter(
                rng.standard_normal((samples_per_block, channel_count), np.float32)
            )
            block = block.reshape(samples_per_block, -1)
            fading = np.sin(np.pi * (fade_frequencies_hz * times_s[0] + fade_phases_cycles)) ** 8
            block *= (1 + fade_depths * fading).astype(np.float32)

            laser_noise = laser_filter(rng.standard_normal((samples_per_block, 1), np.float32))
            hum_cycles = np.add.outer(hum_hz * times_s, [0, 0.25])
            drift_cycles = np.outer(times_s, drift_frequencies_hz)
            tones = np.sin(2 * np.pi * np.column_stack([hum_cycles, drift_cycles]))
            common_noise = np.column_stack([laser_noise.ravel(), tones])
            block += common_noise.astype(np.float32) @ mixing_matrix
            yield block[: sample_count - start_index]


def perimeter_scene(seed: int = 0, duration_s: float = 30.0, channels: int = 400) -> Scene:
    """Build a scene that cycles through the threats and nuisances of `DEMO_KINDS`.

    The line has `channels` channels at 5 m and 1 kHz. It is divided into equal segments, each of
    which has one event per minute. `seed` determines the site, and the events' positions and
    levels.
    """
    line = Line(channels, seed=seed)
    rng = np.random.default_rng(seed)
    length_m = channels * line.spacing_m
    segment_count = int(np.clip(length_m // 250, 1, len(DEMO_KINDS)))

    events = []
    for slot_index, slot_start_s in enumerate(np.arange(1, duration_s - 15, 60)):
        for segment_index in range(segment_count):
            kind = DEMO_KINDS[(slot_index * segment_count + segment_index) % len(DEMO_KINDS)]
            position_m = (segment_index + rng.uniform(0.4, 0.6)) * length_m / segment_count
            start_s = round(float(slot_start_s + 1.2 * segment_index), 2)
            # An excavator lasts longer, because it is not recognisable until its second cycle.
            max_length_s = 45 if kind == "excavator" else 18
            event = line.event(
                kind=kind,
                position_m=position_m,
                start_s=start_s,
                length_s=min(max_length_s, duration_s - start_s),
                level_db=rng.uniform(18, 28),
            )
            events.append(event)
    return line.scene(duration_s, events)


def _get_episode_s(event: Event) -> float:
    """Return the maximum duration of one episode of `event`, which may be the whole event."""
    return EPISODE_DURATIONS_S.get(event.kind, event.end_s - event.start_s)


def _create_noise_filter(rng: np.random.Generator, rate_hz: float) -> BlockFilter:
    """Create a filter that gives white noise a random slope, and unit RMS in `LEVEL_BAND_HZ`."""
    frequencies_hz = np.fft.rfftfreq(NOISE_FILTER_TAPS, 1 / rate_hz)
    corner_hz = rng.uniform(10, 100)
    gains = (1 + (frequencies_hz / corner_hz) ** 2) ** rng.uniform(-0.6, 0.2)
    taps = np.fft.fftshift(np.fft.irfft(gains)) * np.hanning(NOISE_FILTER_TAPS)

    fft_length = 4096
    response_hz = np.fft.rfftfreq(fft_length, 1 / rate_hz)
    is_in_band = (response_hz >= LEVEL_BAND_HZ[0]) & (response_hz <= LEVEL_BAND_HZ[1])
    taps /= np.sqrt(np.mean(np.abs(np.fft.rfft(taps, fft_length)) ** 2 * is_in_band))

    rows = [np.pad(taps, (shift, NOISE_FILTER_TAPS - shift)) for shift in range(NOISE_FILTER_TAPS)]
    return BlockFilter(
        np.array(rows, np.float32), hop=NOISE_FILTER_TAPS, padding_rows=NOISE_FILTER_TAPS
    )
