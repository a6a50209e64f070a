"""Counts the `digging` and `machinery` alarms from weather, traffic and faults of the optics.

`nuisance_sources` generates the streams. The data directory must contain street/. The `quiet` part
measures a line without any of these nuisances.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.harness.rows import Row
from bench.perimeter import nuisance_sources as sources
from bench.perimeter.quality import DATA_DESCRIPTION
from bench.perimeter.streams import Stream, count_excavation_alarms, create_trial_rng
from bench.perimeter.street import load_street_samples
from bench.perimeter.threats import compute_median_rms
from edge import Model
from edge.scan.pool import map_in_forked_processes

TRIAL_COUNT = 6


class NuisanceSet(NamedTuple):
    """The trials of one kind of nuisance."""

    name: str
    """The start of the row label. It also seeds the trials."""
    generate_stream: Callable[[np.random.Generator, int], Stream]
    """Generates the stream of the trial with a given index."""
    data_description: str = DATA_DESCRIPTION


def measure_nuisance_alarms(model: Model, data_directory: Path, scale: float) -> Iterator[Row]:
    """Measure every set of `list_nuisance_sets`. `scale` multiplies `TRIAL_COUNT`."""
    for nuisance_set in list_nuisance_sets(data_directory):
        yield measure_nuisance_set(model, nuisance_set, scale)


def list_nuisance_sets(data_directory: Path) -> list[NuisanceSet]:
    """Load the street in `data_directory`, and return the sets in the order of the report."""
    street = load_street_samples(data_directory)
    median_rms = compute_median_rms(street)
    build_up_minutes = sources.BUILD_UP_DURATION_S // 60

    nuisance_sets = [NuisanceSet("Fading", sources.generate_fading_stream)]
    for extent, is_whole_line in (("the whole line", True), ("part of the line", False)):
        generate_step = partial(sources.generate_gain_step_stream, is_whole_line=is_whole_line)
        generate_rain = partial(sources.generate_rain_stream, is_whole_line=is_whole_line)
        nuisance_sets += [
            NuisanceSet(f"Gain steps on {extent}", generate_step),
            NuisanceSet(f"Sudden rain on {extent}", partial(generate_rain, is_sudden=True)),
            NuisanceSet(
                f"Rain that builds up over {build_up_minutes} minutes on {extent}",
                partial(generate_rain, is_sudden=False),
            ),
        ]
    return [
        *nuisance_sets,
        NuisanceSet("Lost packets", sources.generate_packet_loss_stream),
        NuisanceSet("A long, slow train", sources.generate_train_stream),
        NuisanceSet(
            f"Rush hour, rising by {sources.RUSH_HOUR_RISE_DB} dB over {build_up_minutes} minutes",
            lambda rng, _: sources.generate_rush_hour_stream(rng, street, median_rms),
            data_description="real events added to simulated noise",
        ),
        NuisanceSet(
            f"The street, repeated to {sources.REPEATED_STREET_DURATION_S // 60} minutes",
            lambda rng, _: sources.generate_repeated_street_stream(rng, street),
            data_description="real",
        ),
    ]


def measure_nuisance_set(model: Model, nuisance_set: NuisanceSet, scale: float) -> Row:
    """Count the alarms in `scale` times `TRIAL_COUNT` trials, which are the same for any model."""

    def count_trial_alarms(trial_index: int) -> int:
        rng = create_trial_rng(nuisance_set.name, trial_index)
        stream = nuisance_set.generate_stream(rng, trial_index)
        return count_excavation_alarms(stream.iter_alarms(model))

    trial_count = math.ceil(TRIAL_COUNT * scale)
    alarm_count = sum(map_in_forked_processes(count_trial_alarms, range(trial_count)))
    row_label = f"{nuisance_set.name}: `digging` and `machinery` alarms in {trial_count} trial(s)"
    return Row(row_label, alarm_count, "", nuisance_set.data_description, under=1)
