"""Mixing of simulated nuisances into a strip: sources that must not raise an alarm.

Power arrays have shape (frame, group, cell).
"""

from collections.abc import Sequence

import numpy as np

from edge.simulate.ground import sample_log_uniform
from export.tasks.perimeter import moving_sources
from export.tasks.perimeter.band_powers import STRIP_CELLS, STRIP_HOPS, convert_db_to_gain
from export.tasks.perimeter.mixture import Mixture, scale_to_level
from export.tasks.perimeter.source_powers import SourcePower
from export.tasks.perimeter.source_renderer import SourceRenderer
from export.tasks.perimeter.strike_sequences import compose_knock, compose_road_joint

# The mean of the Poisson-distributed number of nuisances.
NUISANCES_PER_STRIP = 1.9
# A machine is not a threat if its level is as low as that of a car waiting at traffic lights, or
# if it runs as briefly. To count as low, its level above the background must be under both limits:
# the first applies to the in-band power, and the second to each group. On a quiet line, both are
# lower by QUIET_LINE_DB.
MAX_HARMLESS_MACHINE_DB = 6.0
MAX_HARMLESS_GROUP_DB = 12.0
QUIET_LINE_DB = 4.5
MAX_HARMLESS_MACHINE_S = 7.0
# On a line of at most this many cells, weather cannot be distinguished from a machine.
MAX_TINY_LINE_CELLS = 5


class NuisanceMixer:
    """Adds random nuisances to strips.

    Args:
        rng: The generator of all random draws.
        renderer: A renderer that uses the same generator.
        sources: Simulated sources, including at least one of each kind.
    """

    def __init__(
        self, rng: np.random.Generator, renderer: SourceRenderer, sources: Sequence[SourcePower]
    ) -> None:
        self._rng = rng
        self._renderer = renderer

        def select_sources(*kinds: str) -> list[SourcePower]:
            return [source for source in sources if source.kind in kinds and not source.is_narrow]

        machines = select_sources("breaker", "engine", "boring", "pump")
        engines = select_sources("engine", "boring")
        # Each entry is (relative frequency, method, sources).
        self._nuisance_types = [
            (0.08, self._add_brief_machine, machines),
            (0.13, self._add_low_level_machine, machines),
            (0.07, self._add_rain, select_sources("rain")),
            (0.06, self._add_hum, engines),
            (0.12, self._add_knock, select_sources("blow")),
            (0.10, self._add_road_joint, select_sources("distant blow")),
            (0.09, self._add_optical_glitch, select_sources("phase slip", "laser glitch")),
            (0.11, self._add_simulated_vehicles, select_sources("vehicle", "bump", "train")),
            (0.14, self._add_vehicle, engines),
            (0.10, self._add_train, engines),
        ]

    def add_nuisances(self, mixture: Mixture) -> None:
        """Add a random number of nuisances, each of which may start before the strip."""
        rng = self._rng
        frame_count = self._renderer.frame_count
        probabilities = [probability for probability, _, _ in self._nuisance_types]
        for _ in range(rng.poisson(NUISANCES_PER_STRIP)):
            type_index = rng.choice(len(probabilities), p=probabilities)
            _, add_nuisance, sources = self._nuisance_types[type_index]
            add_nuisance(
                mixture,
                self._renderer.choose_source(sources),
                int(rng.choice(np.flatnonzero(mixture.coupling))),
                int(rng.integers(-frame_count // 8, frame_count)),
            )

    def _add_with_cue(
        self,
        mixture: Mixture,
        kind: str,
        power: np.ndarray,
        cell_index: int,
        strike_frames: np.ndarray,
    ) -> None:
        """Add an event that is too short for an alarm, but that is evidence if it recurs."""
        power *= convert_db_to_gain(self._rng.uniform(5, 42))
        level_weights = mixture.get_level_weights(cell_index, is_high_band=False)
        mixture.add_targets(kind, power, level_weights, strike_frames)
        mixture.power += power

    def _add_brief_machine(
        self, mixture: Mixture, source: SourcePower, cell_index: int, start_frame: int
    ) -> None:
        duration_s = self._rng.uniform(1, MAX_HARMLESS_MACHINE_S)
        frame_span = (start_frame, start_frame + int(duration_s / self._renderer.frame_s))
        power = self._renderer.render_source(
            source, cell_index, frame_span, mixture.coupling, is_steady=True
        )
        self._add_with_cue(mixture, "brief machine", power, cell_index, np.empty(0, int))

    def _add_knock(
        self, mixture: Mixture, source: SourcePower, cell_index: int, start_frame: int
    ) -> None:
        renderer = self._renderer
        knock = compose_knock(self._rng, source, renderer.frame_s)
        power = renderer.render_source(
            knock, cell_index, (start_frame, renderer.frame_count), mixture.coupling, False
        )
        self._add_with_cue(mixture, "knock", power, cell_index, knock.strike_frames + start_frame)

    def _add_low_level_machine(
        self, mixture: Mixture, source: SourcePower, cell_index: int, start_frame: int
    ) -> None:
        """Add a machine that is 0 to 6 dB below the limit of a harmless level."""
        renderer = self._renderer
        stop_frame = start_frame + int(self._rng.uniform(20, 150) / renderer.frame_s)
        coupling = renderer.draw_attenuated_coupling(cell_index, mixture.coupling)
        power = renderer.render_source(
            source, cell_index, (start_frame, stop_frame), coupling, is_steady=True
        )

        # Estimate the machine's mean while it runs, (group, cell), from a subset of the frames.
        running_frame_count = np.count_nonzero(power[::4, 0, cell_index])
        mean_power = power[::4].sum(axis=0) / max(1, running_frame_count)
        in_band_ratios = np.nan_to_num(renderer.band_weights @ mean_power / mixture.median_power)
        ratio_to_limit = max(
            mixture.compute_group_ratios(mean_power).max()
            / convert_db_to_gain(MAX_HARMLESS_GROUP_DB),
            in_band_ratios.max() / convert_db_to_gain(MAX_HARMLESS_MACHINE_DB),
        )
        margin_db = self._rng.uniform(-6, 0) - QUIET_LINE_DB * mixture.is_quiet
        mixture.power += power * (
            convert_db_to_gain(margin_db) / max(ratio_to_limit, np.float32(1e-9))
        )

    def _add_rain(
        self, mixture: Mixture, source: SourcePower, _cell_index: int, start_frame: int
    ) -> None:
        """Add rain on the whole strip, with gusts that vary its level."""
        rng = self._rng
        renderer = self._renderer
        frame_count = renderer.frame_count
        if np.count_nonzero(mixture.coupling) <= MAX_TINY_LINE_CELLS:
            return
        stop_frame = start_frame + int(rng.integers(frame_count // 8, 2 * frame_count))
        power = renderer.render_rain(source) * mixture.coupling
        power[max(0, stop_frame) :] = 0

        gust_frames = int(sample_log_uniform(rng, 2, 10) / renderer.frame_s)
        gust_count = frame_count // gust_frames + 1
        broadband_gusts_db = rng.normal(0, rng.uniform(0, 5), (gust_count, 1, 1))
        group_gusts_db = rng.normal(0, rng.uniform(0, 2), (gust_count, power.shape[1], 1))
        gusts_db = broadband_gusts_db + group_gusts_db
        power *= convert_db_to_gain(np.repeat(gusts_db, gust_frames, axis=0)[:frame_count])

        onset_ramp = renderer.draw_onset_ramp(start_frame)
        mixture.power += power * (onset_ramp * convert_db_to_gain(rng.uniform(-4, 24)))

    def _add_hum(
        self, mixture: Mixture, source: SourcePower, _cell_index: int, start_frame: int
    ) -> None:
        """Add a steady signal on the whole strip, such as mains hum or a distant factory.

        The network cannot locate such a signal, so `find_wide_source_centres` assesses it instead.
        """
        rng = self._rng
        renderer = self._renderer
        if np.count_nonzero(mixture.coupling) <= MAX_TINY_LINE_CELLS:
            return
        spectrum = source.power[:, :, source.power.shape[2] // 2].mean(axis=0)[:, None]
        spectrum = spectrum * renderer.draw_spectral_tilt(std_db=4)
        slope_db = np.linspace(0, rng.normal(0, 5), STRIP_CELLS)
        cell_gains_db = slope_db + rng.normal(0, rng.uniform(0, 2.5), (len(spectrum), STRIP_CELLS))
        gains = spectrum * mixture.coupling * convert_db_to_gain(cell_gains_db + rng.uniform(0, 25))

        envelope = renderer.draw_onset_ramp(start_frame)
        envelope[max(0, start_frame) + rng.integers(40, renderer.frame_count) :] = 0
        depth = np.float32(rng.random())
        mixture.power += (renderer.draw_fluctuations() * depth + (1 - depth)) * envelope * gains

    def _add_road_joint(
        self, mixture: Mixture, source: SourcePower, cell_index: int, _start_frame: int
    ) -> None:
        """Add a fixed source of impacts off the line, with the rolling noise of its traffic."""
        rng = self._rng
        renderer = self._renderer
        frame_count = renderer.frame_count
        joint, rolling_envelope = compose_road_joint(
            rng, source, frame_count * renderer.frame_s, renderer.frame_s
        )
        power = renderer.render_source(joint, cell_index, (0, frame_count), mixture.coupling, False)

        peak_profile = power.max(axis=0)
        rolling_gain = convert_db_to_gain(rng.uniform(-28, -10)) * renderer.draw_spectral_tilt(2)
        rolling_power = renderer.reduce_attenuation(peak_profile[None], rng.uniform(0, 0.6))
        envelope = np.resize(rolling_envelope, frame_count).astype(np.float32)[:, None, None]
        power += renderer.draw_fluctuations() * envelope * (rolling_power * rolling_gain)
        level_weights = mixture.get_level_weights(cell_index, is_high_band=False)
        scale_to_level(power, level_weights, rng.uniform(9, 30))
        mixture.power += power

    def _add_optical_glitch(
        self, mixture: Mixture, source: SourcePower, cell_index: int, start_frame: int
    ) -> None:
        # A faded channel has repeated phase slips.
        is_repeating = source.kind == "phase slip" and self._rng.random() < 0.4
        frame_span = (start_frame, self._renderer.frame_count)
        power = self._renderer.render_source(
            source, cell_index, frame_span, mixture.coupling, is_steady=is_repeating
        )
        mixture.power += power * convert_db_to_gain(self._rng.uniform(5, 70))

    def _add_simulated_vehicles(
        self, mixture: Mixture, source: SourcePower, cell_index: int, start_frame: int
    ) -> None:
        """Add cars or a train whose waveforms were simulated, and which may cross a bump."""
        frame_span = (start_frame, self._renderer.frame_count)
        power = self._renderer.render_source(
            source, cell_index, frame_span, mixture.coupling, is_steady=False
        )
        power *= convert_db_to_gain(self._rng.uniform(5, 45))
        mixture.power += power
        mixture.vehicle_power += self._renderer.band_weights @ power

    def _add_vehicle(
        self, mixture: Mixture, source: SourcePower, cell_index: int, _start_frame: int
    ) -> None:
        """Add a car or a tractor. One that stops may leave its engine running."""
        rng = self._rng
        renderer = self._renderer
        should_stop = rng.random() < 0.25
        positions, speeds = moving_sources.draw_track(
            rng, renderer, moving_sources.VEHICLE_SPEED_RANGE, should_stop
        )
        power = moving_sources.render_moving_source(rng, renderer, source, positions, 0)
        power *= mixture.coupling
        level_weights = mixture.get_level_weights(cell_index, is_high_band=False)
        scale_to_level(power, level_weights, rng.uniform(8, rng.choice([22, 42])))

        is_moving = (speeds > 0)[:, None, None]
        if should_stop and rng.random() < 0.5:
            idle_power = power * ~is_moving
            mixture.add_targets("engine", idle_power, level_weights, np.empty(0, int))
            # The alarm is optional while the vehicle slows down.
            is_slow = speeds[:: len(speeds) // STRIP_HOPS] < moving_sources.VEHICLE_SPEED_RANGE[0]
            is_near = np.abs(np.arange(STRIP_CELLS) - positions[-1]) < 6
            mixture.mask_machinery_targets(is_slow[:, None] & is_near)
            mixture.power += idle_power
        power *= is_moving
        mixture.power += power
        mixture.vehicle_power += renderer.band_weights @ power

    def _add_train(
        self, mixture: Mixture, source: SourcePower, cell_index: int, _start_frame: int
    ) -> None:
        rng = self._rng
        renderer = self._renderer
        positions, _ = moving_sources.draw_track(
            rng, renderer, moving_sources.TRAIN_SPEED_RANGE, should_stop=False
        )
        length_cells = sample_log_uniform(rng, 8, 170)
        # Either end of the train, or its centre, passes during the strip.
        positions += length_cells * rng.choice([-0.5, -0.5, 0, 0.5, 0.5])
        power = moving_sources.render_moving_source(rng, renderer, source, positions, length_cells)
        power *= mixture.coupling
        level_weights = mixture.get_level_weights(cell_index, is_high_band=False)
        scale_to_level(power, level_weights, rng.uniform(15, rng.choice([38, 60])))
        mixture.power += power
        mixture.vehicle_power += renderer.band_weights @ power
