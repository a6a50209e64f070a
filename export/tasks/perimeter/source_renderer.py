"""Rendering of simulated sources onto a strip, with random augmentation.

Each source is reused in many strips, so the augmentation makes every use of it different.
"""

from collections.abc import Sequence

import numpy as np

from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.simulate.ground import sample_log_uniform
from export.tasks.perimeter.band_powers import (
    STRIP_CELLS,
    STRIP_HOPS,
    compute_band_weights,
    compute_frame_duration_s,
    convert_db_to_gain,
    count_frame_coefficients,
)
from export.tasks.perimeter.source_powers import SourcePower

# The tables of random fluctuations are this many times as long as a strip.
TABLE_STRIPS = 4


class SourceRenderer:
    """Renders and augments sources, using `rng` for all random draws.

    All powers have shape (frame, group, cell). A `coupling` parameter holds the sensitivity of each
    cell as a power gain, with shape (cell,). It is zero for cells that are off the line.

    Attributes:
        frame_count: The number of frames in a strip.
        frame_s: The duration of one frame.
        band_weights: The weights, (group,), that convert group powers to in-band power.
    """

    def __init__(self, rng: np.random.Generator, front_end: PerimeterFrontEnd) -> None:
        self._rng = rng
        self._front_end = front_end
        self.frame_count = STRIP_HOPS * front_end.hop_frames
        self.frame_s = compute_frame_duration_s(front_end)
        self.band_weights = compute_band_weights(front_end)

        # A frame has only a few coefficients, so the power of noise fluctuates, and two independent
        # signals have a non-zero sample correlation. Drawing these for every strip would be slow.
        coefficient_counts = count_frame_coefficients(front_end)[:, None]
        table_shape = (TABLE_STRIPS * self.frame_count, front_end.group_count, STRIP_CELLS)
        beta_parameters = (coefficient_counts - 1) / 2
        correlations = 2 * rng.beta(beta_parameters, beta_parameters, table_shape) - 1
        self._correlations = correlations.astype(np.float32)
        fluctuations = rng.gamma(coefficient_counts / 2, 2 / coefficient_counts, table_shape)
        self._fluctuations = fluctuations.astype(np.float32)

    def mix_signal(self, power: np.ndarray, signal_power: np.ndarray) -> None:
        """Add `signal_power` to `power` in place, with a random interference term."""
        offset = self._rng.integers((TABLE_STRIPS - 1) * len(power))
        interference = np.sqrt(signal_power * power)
        interference *= self._correlations[offset : offset + len(power)]
        # The factor is slightly under 2, so that the two signals never cancel completely.
        interference *= np.float32(1.99)
        power += interference
        power += signal_power

    def draw_fluctuations(self) -> np.ndarray:
        """Return the power of noise that has a mean of 1, and is independent in every cell.

        The fluctuations are sometimes smaller, as they are in a cell of several channels.
        """
        offset = self._rng.integers((TABLE_STRIPS - 1) * self.frame_count)
        depth = np.float32(self._rng.choice([1, self._rng.uniform(0.5, 1)]))
        return self._fluctuations[offset : offset + self.frame_count] * depth + (1 - depth)

    def draw_envelope(self, interval_s: float, std_db: float) -> np.ndarray:
        """Return power gains, (frame, 1, 1), that take a random level every `interval_s`."""
        knot_positions = np.arange(self.frame_count) * self.frame_s / interval_s
        knots_db = self._rng.normal(0, std_db, int(knot_positions[-1]) + 2)
        envelope_db = np.interp(knot_positions, range(len(knots_db)), knots_db)
        return convert_db_to_gain(envelope_db)[:, None, None]

    def choose_source(self, sources: Sequence[SourcePower]) -> SourcePower:
        """Return one of `sources`, chosen uniformly at random."""
        return sources[int(self._rng.integers(len(sources)))]

    def draw_spectral_tilt(self, std_db: float) -> np.ndarray:
        """Return power gains, (group, 1), made of a random slope and a random offset per group.

        `std_db` is the standard deviation of the offsets, and of the slope's gain at either end.
        """
        rng = self._rng
        group_count = self._front_end.group_count
        band_group_count = self._front_end.band_group_count
        slope = np.linspace(-1, 1, band_group_count)[
            np.arange(group_count).clip(max=band_group_count - 1)
        ]
        tilt_db = slope * rng.normal(0, std_db) + rng.normal(0, std_db, group_count)
        # The upper octaves vary far more, with the soil, the cable and the feed's filters.
        octave_steps_db = rng.normal(0, 2 * std_db, group_count - band_group_count)
        tilt_db[band_group_count:] += np.cumsum(octave_steps_db)
        return convert_db_to_gain(tilt_db)[:, None]

    def render_source(
        self,
        source_power: SourcePower,
        cell_index: int,
        frame_span: tuple[int, int],
        coupling: np.ndarray,
        is_steady: bool,
    ) -> np.ndarray:
        """Return the power of a strip that contains only one source, at a nominal level of 0 dB.

        Args:
            source_power: The source, which is randomly mirrored along the line.
            cell_index: The strip's cell on which the source is centred.
            frame_span: The source's start and stop frames, which may lie outside the strip.
            coupling: The power gain of each cell.
            is_steady: Whether the source repeats to fill `frame_span`, instead of occurring once.
        """
        rng = self._rng
        power = source_power.power[:, :, :: rng.choice([-1, 1])]
        source_frame_count, _, source_cell_count = power.shape
        source_radius_cells = source_cell_count // 2
        cell_offsets = np.arange(STRIP_CELLS) - cell_index
        source_cells = (cell_offsets + source_radius_cells).clip(0, source_cell_count - 1)

        # The frequency response varies with position, so each group of each cell has its own gain.
        # A narrow recorded source varies less, since only its colour distinguishes it from fading.
        variation = 0.35 if source_power.is_narrow else 1.0
        spectral_tilt = self.draw_spectral_tilt(std_db=2.5 * variation)
        cell_gains_db = rng.normal(0, rng.uniform(0, 2), (1, STRIP_CELLS))
        gains = spectral_tilt * convert_db_to_gain(cell_gains_db)
        gains = gains * convert_db_to_gain(
            rng.normal(0, variation * rng.uniform(0.5, 3.5), gains.shape)
        )
        # The source is tapered by 4 dB per cell, starting 3 cells before the edge of its array.
        taper_db = -4 * np.maximum(0, np.abs(cell_offsets) - source_radius_cells + 3)
        gains *= coupling * convert_db_to_gain(taper_db)

        start_frame, stop_frame = frame_span
        strip_frames = np.arange(max(0, start_frame), min(stop_frame, self.frame_count))
        source_frames = strip_frames - start_frame
        if is_steady:
            # The loop excludes the first and last 8 frames of the source.
            source_frames = 8 + source_frames % (source_frame_count - 16)
        is_within_source = source_frames < source_frame_count
        strip_frames = strip_frames[is_within_source]
        source_frames = source_frames[is_within_source]

        strip_power = np.zeros((self.frame_count, *gains.shape), np.float32)
        strip_power[strip_frames] = power[source_frames].take(source_cells, axis=2) * gains
        return strip_power

    def render_rain(self, rain: SourcePower) -> np.ndarray:
        """Return the power of `rain` on a whole strip, with a mean in-band power of about 1.

        Drops are independent between cells, so each cell reads a random sequence of the source's
        cells. Repeating the source instead would make its heavy drops periodic, like digging.
        """
        rng = self._rng
        cell_sequence = np.concatenate(np.moveaxis(rain.power[8:-8], 2, 0))
        first_frames = rng.integers(len(cell_sequence), size=STRIP_CELLS)
        frames = np.arange(self.frame_count)[:, None] + first_frames
        power = cell_sequence.take(frames, axis=0, mode="wrap").swapaxes(1, 2)

        gains = self.draw_spectral_tilt(std_db=2.5) / (self.band_weights @ cell_sequence.mean(0))
        return power * (gains * convert_db_to_gain(rng.normal(0, rng.uniform(0, 2.5), STRIP_CELLS)))

    def draw_onset_ramp(self, start_frame: int) -> np.ndarray:
        """Return power gains, (frame, 1, 1), that rise to 1 after `start_frame`.

        A machine usually reaches full power within 8 s, but sometimes rises by 20 dB over 20 to
        100 s.
        """
        elapsed_frames = np.arange(self.frame_count, dtype=np.float32) - start_frame
        elapsed_s = elapsed_frames[:, None, None] * self.frame_s
        if self._rng.random() < 0.15:
            rise_s = self._rng.uniform(20, 100)
            return convert_db_to_gain(20 * np.minimum(0, elapsed_s / rise_s - 1))
        rise_s = sample_log_uniform(self._rng, 0.1, 8)
        return np.square(np.clip(elapsed_s / rise_s, 0, 1))

    def draw_attenuated_coupling(self, cell_index: int, coupling: np.ndarray) -> np.ndarray:
        """Return a copy of `coupling`, sometimes attenuated with distance from `cell_index`.

        This represents soil that attenuates more than any simulated soil, and trenches that block
        the signal.
        """
        rng = self._rng
        cell_offsets = np.arange(STRIP_CELLS) - cell_index
        attenuated_coupling = coupling.copy()
        if rng.random() < 0.25:
            gains_db = -rng.uniform(2, 24) * np.sqrt(np.abs(cell_offsets))
            attenuated_coupling *= convert_db_to_gain(gains_db)
        if rng.random() < 0.15:
            lower_offset = -rng.integers(4, 12)
            upper_offset = rng.integers(4, 12)
            attenuated_coupling *= (cell_offsets > lower_offset) & (cell_offsets < upper_offset)
        return attenuated_coupling

    def draw_narrow_coupling(self, cell_index: int, coupling: np.ndarray) -> np.ndarray:
        """Return `coupling` for a source that reaches only one or two cells near `cell_index`."""
        distances_cells = np.abs(np.arange(STRIP_CELLS) - cell_index + self._rng.uniform(-0.5, 0.5))
        gains_db = -self._rng.uniform(5, 25) * (distances_cells - distances_cells.min())
        return coupling * convert_db_to_gain(np.maximum(gains_db, -100))

    def reduce_attenuation(self, signal_power: np.ndarray, reduction_fraction: float) -> np.ndarray:
        """Return `signal_power` with less attenuation along the line.

        Each cell's attenuation in dB, relative to the cell with the most energy, is reduced by
        `reduction_fraction` of its value.
        """
        cell_energy = self.band_weights @ signal_power.sum(axis=0) + np.float32(1e-20)
        relative_energy = np.maximum(cell_energy / cell_energy.max(), 1e-9)
        return signal_power * relative_energy ** -np.float32(reduction_fraction)

    def simulate_ground_reverberation(self, impact_power: np.ndarray) -> np.ndarray:
        """Return the reverberation that soft ground adds to `impact_power`.

        It lasts for up to a second, is lower in frequency than the impacts, and covers more cells.
        """
        rng = self._rng
        frame_count, group_count, _ = impact_power.shape
        reverberation = np.zeros_like(impact_power)
        for lag_frames in range(rng.integers(3, 9)):
            lag_gain = np.float32(rng.lognormal(-0.15 * lag_frames, 0.5))
            reverberation[lag_frames:] += impact_power[: frame_count - lag_frames] * lag_gain

        roll_off_db = np.arange(group_count)[:, None] * rng.uniform(0, 8)
        reduction_fraction = rng.uniform(0, 0.9)
        group_gains = convert_db_to_gain(rng.uniform(-14, 6) - roll_off_db)
        return self.reduce_attenuation(reverberation, reduction_fraction) * group_gains

    def simulate_slab_resonance(
        self, footstep_power: np.ndarray, coupling: np.ndarray
    ) -> np.ndarray:
        """Return a replacement for `footstep_power` in which the footsteps are on a slab.

        The slab resonates between footsteps. It transmits them to the ground at a fixed position,
        which is near the cell with the most energy.
        """
        rng = self._rng
        group_count = footstep_power.shape[1]
        slab_cell = footstep_power[::3].sum(axis=(0, 1)).argmax()
        direct_power = footstep_power[:, :, slab_cell]

        resonance = np.zeros_like(direct_power)
        decay_frames = sample_log_uniform(rng, 0.1, 0.6) / self.frame_s
        for lag_frames in range(1, 14):
            lag_gain = np.float32(np.exp(-lag_frames / decay_frames) / decay_frames)
            resonance[lag_frames:] += direct_power[:-lag_frames] * lag_gain
        resonance *= convert_db_to_gain(rng.normal(0, rng.uniform(0.5, 3), resonance.shape))
        group_gains = convert_db_to_gain(rng.uniform(-8, 3) + rng.normal(0, 3, group_count))
        slab_power = direct_power + resonance * group_gains

        distances_cells = np.abs(np.arange(STRIP_CELLS) - slab_cell + rng.uniform(-0.4, 0.4))
        attenuation_db_per_cell = sample_log_uniform(rng, 2.5, 12)
        cell_gains = convert_db_to_gain(-attenuation_db_per_cell * distances_cells)
        return slab_power[:, :, None] * coupling * cell_gains
