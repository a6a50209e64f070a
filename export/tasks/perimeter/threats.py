"""Mixing of simulated threats into a strip. Power arrays have shape (frame, group, cell)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge.simulate.ground import sample_log_uniform
from export.tasks.perimeter import moving_sources
from export.tasks.perimeter.band_powers import STRIP_HOPS
from export.tasks.perimeter.mixture import THREAT_LABELS, Mixture, scale_to_level
from export.tasks.perimeter.source_powers import HIGH_BAND_KINDS, SourcePower
from export.tasks.perimeter.source_renderer import SourceRenderer
from export.tasks.perimeter.strike_sequences import compose_digging

# Element i is the probability that i threats are drawn for a strip.
THREAT_COUNT_PROBABILITIES = (0.08, 0.17, 0.3, 0.3, 0.15)
LABEL_PROBABILITIES = {"digging": 0.45, "machinery": 0.26, "walking": 0.29}
# Levels are relative to the median background. Most threats are between their label's minimum and
# the typical level, and the remainder are between the typical and maximum levels.
MIN_THREAT_LEVEL_DB = {"digging": 8.0, "machinery": 12.0, "walking": 10.0}
TYPICAL_THREAT_LEVEL_DB = 20.0
MAX_THREAT_LEVEL_DB = 52.0
# The probability that a threat reaches only a few metres of fibre. On a quiet line, the
# typical levels of such a threat are lower by NARROW_LEVEL_DB, because pooling attenuates it.
NARROW_PROBABILITY = 0.17
NARROW_LEVEL_DB = 4.5
# On a quiet line, the typical levels of other digging are lower by up to this much.
QUIET_DIGGING_DB = 5.0
# The probabilities that a machine pauses repeatedly, and that it creeps along the line.
INTERMITTENT_PROBABILITY = 0.15
TRENCHER_PROBABILITY = 0.08
BLOW_KINDS = ("blow", "high-band blow")


def _is_identifiable(source: SourcePower, mixture: Mixture) -> bool:
    """Return whether the feed of `mixture` has the groups that identify `source` as a threat."""
    if source.kind in HIGH_BAND_KINDS:
        return mixture.has_all_groups
    # A recorded air pick is narrow, steady and almost white in the low bands, as a fade is.
    return mixture.has_octaves or not (source.is_narrow and source.kind == "breaker")


class ThreatMixer:
    """Adds random threats to strips.

    Args:
        rng: The generator of all random draws.
        renderer: A renderer that uses the same generator.
        sources: Simulated sources, including at least one for each key of `LABEL_PROBABILITIES`.
    """

    def __init__(
        self, rng: np.random.Generator, renderer: SourceRenderer, sources: Sequence[SourcePower]
    ) -> None:
        self._rng = rng
        self._renderer = renderer
        labels_by_kind = THREAT_LABELS | dict.fromkeys(BLOW_KINDS, "digging")
        self._sources_by_label = {
            label: [source for source in sources if labels_by_kind.get(source.kind) == label]
            for label in LABEL_PROBABILITIES
        }

    def add_threats(self, mixture: Mixture) -> None:
        """Add up to four threats. Threats with the same label are over 14 cells apart."""
        rng = self._rng
        line_cells = np.flatnonzero(mixture.coupling)
        threat_count = rng.choice(len(THREAT_COUNT_PROBABILITIES), p=THREAT_COUNT_PROBABILITIES)
        labels = rng.choice(
            list(LABEL_PROBABILITIES), threat_count, p=list(LABEL_PROBABILITIES.values())
        )

        occupied_cells: dict[str, list[int]] = {label: [] for label in MIN_THREAT_LEVEL_DB}
        # Machines are added first, so that they are part of the background against which the
        # detectability of blows and footsteps is evaluated.
        for label in sorted(labels, key=lambda label: label != "machinery"):
            source = self._renderer.choose_source(self._sources_by_label[label])
            cell_index = int(rng.choice(line_cells))
            if label == "digging" and occupied_cells["machinery"] and rng.random() < 0.5:
                cell_near_machine = occupied_cells["machinery"][0] + rng.integers(-3, 4)
                cell_index = int(np.clip(cell_near_machine, line_cells[0], line_cells[-1]))

            is_separated = all(abs(cell_index - cell) > 14 for cell in occupied_cells[label])
            if mixture.coupling[cell_index] and is_separated and _is_identifiable(source, mixture):
                occupied_cells[label].append(cell_index)
                self._add_threat(mixture, source, cell_index)

    def _add_threat(self, mixture: Mixture, source: SourcePower, cell_index: int) -> None:
        """Mix `source` into `mixture` at `cell_index`, at a random time and level."""
        rng = self._rng
        renderer = self._renderer
        is_high_band = source.kind in HIGH_BAND_KINDS
        if source.kind == "walking":
            duration_s = sample_log_uniform(rng, 4.5, 24)
        else:
            duration_s = rng.uniform(30, 200)
        if source.kind in BLOW_KINDS:
            source = compose_digging(rng, source, min(duration_s, 115), renderer.frame_s)
        label = THREAT_LABELS[source.kind]
        is_machine = label == "machinery"
        max_start_fraction = 0.85 if label == "walking" else 0.7
        start_frame = max(0, int(rng.uniform(-0.1, max_start_fraction) * renderer.frame_count))

        # A machine that runs from the start of a stream becomes part of the noise floor, as it does
        # when a line is commissioned. It therefore has no positive targets.
        is_at_start = start_frame < 4 * renderer.frame_count // STRIP_HOPS
        is_background = is_machine and is_at_start and not mixture.is_floor_known
        if is_background or (is_machine and mixture.is_floor_known and rng.random() < 0.15):
            # The machine starts before the strip and runs throughout it.
            start_frame = -renderer.frame_count
            duration_s = 1000
        duration_frames = int(duration_s / renderer.frame_s)

        is_narrow = source.is_narrow or (label != "walking" and rng.random() < NARROW_PROBABILITY)
        if is_machine and not (is_narrow or is_background) and rng.random() < TRENCHER_PROBABILITY:
            source = replace(source, kind="trencher")
        frame_span = (start_frame, start_frame + duration_frames)
        power = self._render_threat(source, cell_index, frame_span, mixture.coupling, is_narrow)

        is_high_level = rng.random() < 0.3
        if is_high_level:
            level_db = rng.uniform(TYPICAL_THREAT_LEVEL_DB, MAX_THREAT_LEVEL_DB)
        else:
            level_db = rng.uniform(MIN_THREAT_LEVEL_DB[label], TYPICAL_THREAT_LEVEL_DB)
            if is_narrow and mixture.is_quiet and (mixture.has_octaves or not is_machine):
                level_db -= NARROW_LEVEL_DB
            elif label == "digging" and mixture.is_quiet:
                level_db -= rng.uniform(0, QUIET_DIGGING_DB)

        is_short_line = not mixture.coupling[[0, -1]].any()
        if is_high_level and is_short_line and rng.random() < 0.4:
            # On a short line, a high-level threat can have the same power in every cell.
            power[:] = power[:, :, cell_index, None] * (mixture.coupling > 0)
        if is_machine:
            power *= renderer.draw_onset_ramp(start_frame)
            if not is_background and rng.random() < INTERMITTENT_PROBABILITY:
                power *= self._draw_duty_cycle(start_frame)
        elif label == "walking":
            # The walker's distance from the fibre varies.
            power *= renderer.draw_envelope(interval_s=3, std_db=rng.uniform(0, 6))

        level_weights = mixture.get_level_weights(cell_index, is_high_band)
        scale_to_level(power, level_weights, level_db)
        if not is_background:
            strike_frames = source.strike_frames[source.strike_frames < duration_frames]
            mixture.add_targets(source.kind, power, level_weights, strike_frames + start_frame)
        renderer.mix_signal(mixture.power, power)

    def _render_threat(
        self,
        source: SourcePower,
        cell_index: int,
        frame_span: tuple[int, int],
        coupling: np.ndarray,
        is_narrow: bool,
    ) -> np.ndarray:
        """Return the power of `source` on the strip, with random effects of the ground."""
        rng = self._rng
        renderer = self._renderer
        label = THREAT_LABELS[source.kind]
        if source.kind == "trencher":
            positions, _ = moving_sources.draw_track(
                rng, renderer, moving_sources.TRENCHER_SPEED_RANGE, should_stop=False
            )
            positions += cell_index - positions[len(positions) // 2]
            power = moving_sources.render_moving_source(rng, renderer, source, positions, 0)
            return power * coupling

        if not is_narrow:
            source_coupling = renderer.draw_attenuated_coupling(cell_index, coupling)
        elif source.is_narrow:
            source_coupling = coupling
        else:
            source_coupling = renderer.draw_narrow_coupling(cell_index, coupling)
        power = renderer.render_source(
            source, cell_index, frame_span, source_coupling, is_steady=label == "machinery"
        )
        if is_narrow or source.kind in HIGH_BAND_KINDS:
            return power

        if rng.random() < 0.17:
            # Firm ground attenuates the signal less.
            power = renderer.reduce_attenuation(power, rng.uniform(0.2, 0.7))
        if label == "digging" and rng.random() < 0.2:
            power += renderer.simulate_ground_reverberation(power)
        if label == "walking" and rng.random() < 0.5:
            power = renderer.simulate_slab_resonance(power, coupling)
        return power

    def _draw_duty_cycle(self, start_frame: int) -> np.ndarray:
        """Return gains, (frame, 1, 1), for runs of 2.5 to 12 s and pauses of 5 to 35 s."""
        renderer = self._renderer
        durations_s = self._rng.uniform((2.5, 5), (12, 35), (STRIP_HOPS // 7 + 1, 2))
        times_s = (np.arange(renderer.frame_count) - max(0, start_frame)) * renderer.frame_s
        is_running = np.searchsorted(np.cumsum(durations_s), times_s) % 2 == 0
        return is_running[:, None, None]
