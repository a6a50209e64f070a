"""Synthesis of training strips as random mixtures of background, nuisances, threats and faults.

Every strip is a new mixture, so that the network cannot memorise its examples. Power arrays have
shape (frame, group, cell).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge.dsp.stft import DB_PER_LN_POWER
from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.front_ends.perimeter_scorer import COMMON_VIEW_CELLS
from edge.front_ends.streaming import ABSENT_LEVEL_DB
from edge.simulate.ground import sample_log_uniform
from export.tasks.perimeter import faults
from export.tasks.perimeter.band_powers import (
    STRIP_CELLS,
    STRIP_HOPS,
    compute_median_group_power,
    compute_median_power,
    convert_db_to_gain,
)
from export.tasks.perimeter.labelled_nuisances import LabelledNuisance, render_nuisance
from export.tasks.perimeter.mixture import Mixture
from export.tasks.perimeter.nuisances import NuisanceMixer
from export.tasks.perimeter.source_powers import SourcePower
from export.tasks.perimeter.source_renderer import SourceRenderer
from export.tasks.perimeter.strips import Strip
from export.tasks.perimeter.threats import ThreatMixer

# The probability that a strip uses a site's recorded background, and a public one.
SITE_BACKGROUND_PROBABILITY = 0.6
PUBLIC_BACKGROUND_PROBABILITY = 0.17
# The probabilities that road traffic is added to a simulated and to a recorded background.
ROAD_PROBABILITY = 0.62
RECORDED_ROAD_PROBABILITY = 0.2
# The probability that a simulated background has ambient ground noise above its optical noise.
AMBIENT_PROBABILITY = 0.5
# The probability that it has rained for long enough to be part of the noise floor.
STEADY_RAIN_PROBABILITY = 0.08
# Element i is the probability that the highest i groups are removed, as if the feed's rate were too
# low for them. Some backgrounds already lack them.
ABSENT_GROUP_PROBABILITIES = (0.86, 0.1, 0.04)
# An absent group is mixed with this background power, under which no source is detectable.
MASKING_POWER = 1e14
# The probability that a strip starts with a converged noise floor, instead of an empty one.
CONVERGED_FLOOR_PROBABILITY = 0.5
# The probabilities that a strip contains both ends of the line or, failing that, one end.
SHORT_LINE_PROBABILITY = 0.14
LINE_END_PROBABILITY = 0.35
# This fraction of the short lines has the length of the view that retains the common mode.
COMMON_VIEW_FRACTION = 0.25
# The probability that a strip contains one of the site's labelled nuisances, if there are any.
LABELLED_NUISANCE_PROBABILITY = 0.5


class Backgrounds(NamedTuple):
    """The powers of the lines on which strips are mixed."""

    simulated: Sequence[np.ndarray]
    recorded: Sequence[np.ndarray] = ()
    recorded_probability: float = SITE_BACKGROUND_PROBABILITY
    """The probability that a strip uses one of `recorded`, if there are any."""


class LineStripSampler:
    """Synthesises random training strips.

    Args:
        rng: The generator of all random draws.
        front_end: The front end that computed the powers.
        target_labels: The model's labels, in the order of the network's outputs.
        sources: Simulated threats and nuisances, including at least one of each kind.
        backgrounds: The simulated and recorded backgrounds.
        labelled_nuisances: The nuisances that a site's operators have labelled.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        front_end: PerimeterFrontEnd,
        target_labels: Sequence[str],
        sources: Sequence[SourcePower],
        backgrounds: Backgrounds,
        labelled_nuisances: Sequence[LabelledNuisance] = (),
    ) -> None:
        self._rng = rng
        self._front_end = front_end
        self._target_labels = target_labels
        self._backgrounds = backgrounds
        self._labelled_nuisances = labelled_nuisances
        self._road_powers = [source.power for source in sources if source.kind == "traffic"]
        self._rain_sources = [source for source in sources if source.kind == "rain"]
        self._renderer = SourceRenderer(rng, front_end)
        self._nuisance_mixer = NuisanceMixer(rng, self._renderer, sources)
        self._threat_mixer = ThreatMixer(rng, self._renderer, sources)

    def draw_strip(self) -> Strip:
        """Synthesise one strip. Its levels and targets are NaN in cells that are off the line."""
        rng = self._rng
        backgrounds = self._backgrounds
        is_recorded = bool(backgrounds.recorded) and rng.random() < backgrounds.recorded_probability
        power, noise_power = self._draw_background(is_recorded)
        absent_groups = self._draw_absent_groups(power, noise_power)
        is_raining = rng.random() < STEADY_RAIN_PROBABILITY
        if is_raining:
            power += self._draw_steady_rain(power)
        power[:, absent_groups] = MASKING_POWER

        sensitivities = convert_db_to_gain(rng.normal(0, rng.uniform(0, 3.5), STRIP_CELLS))
        road_power = None
        if rng.random() < (RECORDED_ROAD_PROBABILITY if is_recorded else ROAD_PROBABILITY):
            road_power = self._draw_traffic(power, sensitivities)
            power += road_power

        mixture = Mixture(
            self._front_end, self._target_labels, power, sensitivities * self._draw_line_mask()
        )
        mixture.is_quiet = road_power is None and not (is_recorded or is_raining)
        mixture.has_octaves = absent_groups.start > self._front_end.band_group_count
        mixture.has_all_groups = absent_groups.start == self._front_end.group_count
        if road_power is not None:
            mixture.vehicle_power += self._renderer.band_weights @ road_power
        floor_db = None
        if rng.random() < CONVERGED_FLOOR_PROBABILITY:
            floor_db = self._draw_converged_floor_db(power, mixture.is_quiet)
            mixture.is_floor_known = True

        # Without the octaves, a fade resembles a narrow machine, so it needs more examples.
        for _ in range(1 if mixture.has_octaves else 2):
            faults.simulate_fading(rng, power, noise_power, self._renderer.frame_s)
        is_on_line = mixture.is_on_line
        nuisance_mask = self._add_sources(mixture) if is_on_line.any() else None
        target_values = mixture.build_target_values(has_unknown_vehicles=is_recorded)

        levels_db = np.log(power + np.float32(1e-20)) * DB_PER_LN_POWER
        faults.inject_faults(rng, levels_db, target_values, self._front_end.hop_frames)
        levels_db[:, :, ~is_on_line] = np.nan
        levels_db[:, absent_groups] = ABSENT_LEVEL_DB
        target_values[:, ~is_on_line] = np.nan
        if floor_db is not None and not np.isfinite(floor_db[:, is_on_line]).all():
            floor_db = None
        return Strip(levels_db, target_values, floor_db, nuisance_mask)

    def _add_sources(self, mixture: Mixture) -> np.ndarray | None:
        """Add nuisances and threats to `mixture`, and return any labelled nuisance's mask."""
        self._nuisance_mixer.add_nuisances(mixture)
        nuisance_mask = None
        if self._labelled_nuisances and self._rng.random() < LABELLED_NUISANCE_PROBABILITY:
            nuisance_power, nuisance_mask = render_nuisance(
                self._rng, self._labelled_nuisances, len(mixture.power)
            )
            self._renderer.mix_signal(mixture.power, nuisance_power * mixture.line_gains)
        self._threat_mixer.add_threats(mixture)
        return nuisance_mask

    def _draw_crop(self, powers: Sequence[np.ndarray]) -> np.ndarray:
        """Return a random strip-sized copy of one of `powers`, randomly mirrored along the line.

        An array that is shorter or narrower than a strip is extended by reflection.
        """
        rng = self._rng
        power = powers[int(rng.integers(len(powers)))]

        def draw_indices(length: int, count: int) -> np.ndarray:
            indices = np.pad(np.arange(length), max(0, count - length), "symmetric")
            return indices[rng.integers(len(indices) - count + 1) :][:count]

        frames = draw_indices(len(power), self._renderer.frame_count)
        cells = draw_indices(power.shape[2], STRIP_CELLS)[:: rng.choice([-1, 1])]
        return power.take(frames, axis=0).take(cells, axis=2)

    def _draw_background(self, is_recorded: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the power of a background, and a power like its optical noise, for fading."""
        rng = self._rng
        noise_power = self._draw_crop(self._backgrounds.simulated)
        if is_recorded:
            power = self._draw_recorded_background()
            # The optical noise is matched to the recording's quietest group, which it dominates.
            noise_medians = compute_median_group_power(noise_power)
            noise_medians[noise_medians == 0] = np.inf
            group_ratios = compute_median_group_power(power) / noise_medians
            is_present = group_ratios > 0
            noise_power *= np.fmin.reduce(np.where(is_present, group_ratios, np.nan))
            power += np.nan_to_num(noise_power) * (is_present * np.float32(rng.uniform(0, 1) ** 3))
        else:
            power = noise_power.copy()
            if rng.random() < AMBIENT_PROBABILITY:
                power += self._draw_ambient_noise(noise_power)
        # Reversing the noise in time decorrelates it from the noise in `power`.
        return power, np.nan_to_num(noise_power[::-1])

    def _draw_ambient_noise(self, noise_power: np.ndarray) -> np.ndarray:
        """Return ground noise, which falls with frequency and is correlated between cells."""
        rng = self._rng
        renderer = self._renderer
        mean_power = np.nan_to_num(np.fmax.reduce(noise_power[::64], axis=0)).mean(axis=1)
        levels_db = rng.uniform(-3, 17) - rng.uniform(3, 10) * np.arange(len(mean_power))
        spectral_tilt = renderer.draw_spectral_tilt(std_db=1.5)
        gains = (mean_power * convert_db_to_gain(levels_db))[:, None] * spectral_tilt
        gains = gains * convert_db_to_gain(rng.normal(0, rng.uniform(0, 3), STRIP_CELLS))

        fluctuations = renderer.draw_fluctuations()
        shared_cells = (np.arange(STRIP_CELLS) + rng.integers(4)) // rng.integers(2, 6)
        shared_fluctuations = fluctuations[::-1].take(shared_cells, axis=2)
        fluctuations += shared_fluctuations * np.float32(rng.uniform(0, 2))
        envelope = renderer.draw_envelope(sample_log_uniform(rng, 1, 20), rng.uniform(0, 3))
        return fluctuations * envelope * (gains / 2)

    def _draw_recorded_background(self) -> np.ndarray:
        """Return an augmented crop of the recorded background.

        A few minutes of recording must represent days of operation. The augmentation therefore
        varies the dynamic range and the amount of activity beyond what was recorded.
        """
        rng = self._rng
        power = self._draw_crop(self._backgrounds.recorded) ** np.float32(rng.uniform(0.9, 1.15))
        if rng.random() < 0.4:
            gains = self._renderer.draw_spectral_tilt(std_db=2)
            gains *= convert_db_to_gain(rng.uniform(-10, 3))
            power += self._draw_crop(self._backgrounds.recorded) * gains * (power > 0)
        return power

    def _draw_absent_groups(self, power: np.ndarray, noise_power: np.ndarray) -> slice:
        """Return the highest groups, which a random feed, `power` or `noise_power` lacks."""
        front_end = self._front_end
        absent_count = self._rng.choice(
            len(ABSENT_GROUP_PROBABILITIES), p=ABSENT_GROUP_PROBABILITIES
        )
        has_power = (power[::16] > 0) & (noise_power[::16] > 0)
        measured_count = int(has_power.any(axis=(0, 2)).sum())
        present_count = min(front_end.group_count - absent_count, measured_count)
        return slice(max(front_end.band_group_count, present_count), None)

    def _compute_line_power(self, power: np.ndarray) -> np.floating:
        """Return the median in-band power of the median cell of `power`."""
        return np.median(np.nan_to_num(compute_median_power(self._front_end, power)))

    def _draw_steady_rain(self, background_power: np.ndarray) -> np.ndarray:
        """Return the power of rain, at a random level relative to `background_power`."""
        renderer = self._renderer
        rain_power = renderer.render_rain(renderer.choose_source(self._rain_sources))
        level_gain = convert_db_to_gain(self._rng.uniform(-6, 20))
        return rain_power * (self._compute_line_power(background_power) * level_gain)

    def _draw_traffic(self, background_power: np.ndarray, sensitivities: np.ndarray) -> np.ndarray:
        """Return the power of road traffic, at a random level relative to `background_power`."""
        renderer = self._renderer
        traffic_power = self._draw_crop(self._road_powers)
        traffic_power *= renderer.draw_spectral_tilt(std_db=2)

        upper_quartile_power = np.quantile(renderer.band_weights @ traffic_power[::7], 0.75)
        line_power = self._compute_line_power(background_power)
        level_gain = convert_db_to_gain(self._rng.uniform(-8, 16))
        traffic_power *= sensitivities * line_power / upper_quartile_power * level_gain
        return traffic_power

    def _draw_line_mask(self) -> np.ndarray:
        """Return a mask, (cell,), of the strip's cells that lie between the ends of the line."""
        rng = self._rng
        cell_indices = np.arange(STRIP_CELLS)
        if rng.random() < SHORT_LINE_PROBABILITY:
            half_length_cells = sample_log_uniform(rng, 0.5, 17)
            if rng.random() < COMMON_VIEW_FRACTION:
                half_length_cells = COMMON_VIEW_CELLS / 2
            return np.abs(cell_indices - (STRIP_CELLS - 0.5) / 2) < half_length_cells
        if rng.random() < LINE_END_PROBABILITY:
            is_on_line = cell_indices >= rng.integers(4, 24)
            return is_on_line[:: rng.choice([-1, 1])]
        return np.ones(STRIP_CELLS, bool)

    def _draw_converged_floor_db(self, power: np.ndarray, is_quiet: bool) -> np.ndarray:
        """Return a noise floor, (group, cell), for the background `power`.

        Random errors represent changes in traffic, weather or fading since the floor converged.
        """
        rng = self._rng
        # Estimate the floor as the 30th percentile of the mean level of every second hop.
        hop_power = power.reshape(STRIP_HOPS, -1, *power.shape[1:])[::2]
        hop_log_power = np.log(hop_power).mean(axis=1)
        percentile_index = int(0.3 * len(hop_log_power))
        floor_db = np.sort(hop_log_power, axis=0)[percentile_index] * DB_PER_LN_POWER

        cell_errors_db = rng.normal(0, 3 * rng.random() ** 3, STRIP_CELLS)
        line_error_db = rng.normal(0, 1.5)
        if not is_quiet and rng.random() < 0.1:
            # The traffic has grown faster than the floor may rise.
            line_error_db -= rng.uniform(0, 9)
        group_errors_db = rng.normal(0, 0.7, (len(floor_db), 1))
        floor_db += cell_errors_db + line_error_db
        return floor_db + group_errors_db
