"""Measures the detection of sparse, slow, wide, narrow and high-frequency sources on white noise.

Each trial has its own line and detector, because a model may compare a cell with the rest of the
line. `scene_sources` generates the trials. The data directory must contain strikes/, walks/ and
hust/test/.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from bench.harness.rows import Row
from bench.perimeter import scene_sources as sources
from bench.perimeter.quality import DATA_DESCRIPTION as SIMULATED_DATA_DESCRIPTION
from bench.perimeter.scene_sources import SceneTrial
from bench.perimeter.streams import count_excavation_alarms, create_trial_rng, report_detections
from bench.perimeter.street import QUIET_DATA_DESCRIPTION
from bench.perimeter.threats import EXCAVATION_LABELS, RATE_HZ, SPACING_M, ThreatSuite
from edge import Model
from edge.scan.pool import map_in_forked_processes

TRIAL_COUNT = 50
RAMP_TRIAL_COUNT = 20
NARROW_TRIAL_COUNT = 24
FIBRE_TRIAL_COUNT = 32
FIBRE_PLACEMENT_COUNT = 8
"""The four offsets within a cell, in both directions."""

# Trials cycle through each of these. Their lengths are odd, because the generators alternate
# between two variants.
RATES_AND_SPACINGS = ((RATE_HZ, SPACING_M), (1000, 5.0), (250, 4.0))
WIDE_RATES_AND_SPACINGS = ((250, 5.0), (RATE_HZ, SPACING_M), (1000, 10.0))
HIGH_BAND_SPACINGS_M = (SPACING_M, 4.0, 2.5)

NARROW_RATES_AND_SPACINGS = ((1000, 1.25), (1000, 1.6))
FIBRE_CLASSES = {"air pick": "Air_pick", "excavator": "Excavator", "hammer": "Hammer"}
"""The subdirectory of hust/test for each name that row labels use."""

ArgumentT = TypeVar("ArgumentT")
GenerateTrial = Callable[[np.random.Generator, int], SceneTrial]
"""Generates the trial with a given index."""


class SceneSet(NamedTuple):
    """The trials of one kind of scene, and how to report them."""

    name: str
    """The start of the row label. It also seeds the trials."""
    generate_trial: GenerateTrial
    trial_count: int = TRIAL_COUNT
    """The number of trials at full scale."""
    trial_multiple: int = 1
    """The trial count is rounded up to a multiple of this, so that it covers every placement."""
    data_description: str = QUIET_DATA_DESCRIPTION
    min_percent: float = 98
    should_count_alarms: bool = False
    """Whether trials run to their end, instead of stopping at the first detection."""


def measure_scene_detection(model: Model, data_directory: Path, scale: float) -> Iterator[Row]:
    """Measure every set of `list_scene_sets`. `scale` multiplies the trial counts."""
    for scene_set in list_scene_sets(data_directory):
        yield from measure_scene_set(model, scene_set, scale)


def list_scene_sets(data_directory: Path) -> list[SceneSet]:
    """Load the recordings in `data_directory`, and return the sets in the order of the report."""
    suites = [ThreatSuite(data_directory, *pair) for pair in RATES_AND_SPACINGS]
    wide_suites = [ThreatSuite(data_directory, *pair) for pair in WIDE_RATES_AND_SPACINGS]
    scene_sets = [
        SceneSet(
            name=f"Sparse blows at +{sources.SPARSE_LEVEL_DB} dB",
            generate_trial=_bind_arguments(sources.generate_sparse_trial, suites),
            should_count_alarms=True,
        ),
        SceneSet(
            name=f"Intermittent engine at +{sources.INTERMITTENT_LEVEL_DB} dB",
            generate_trial=_bind_arguments(sources.generate_intermittent_trial, suites),
            should_count_alarms=True,
        ),
        SceneSet(
            name=f"Ramp of {sources.RAMP_DB_PER_MINUTE} dB a minute to +{sources.RAMP_END_DB} dB",
            generate_trial=_bind_arguments(sources.generate_ramp_trial, suites),
            trial_count=RAMP_TRIAL_COUNT,
        ),
        SceneSet(
            name=f"Wide engine at +{sources.WIDE_LEVEL_DB} dB",
            generate_trial=_bind_arguments(sources.generate_wide_trial, wide_suites),
            should_count_alarms=True,
        ),
    ]

    for name, has_bursts in (("steady", False), ("bursts", True)):
        generate_high_band = partial(sources.generate_high_band_trial, has_bursts=has_bursts)
        scene_set = SceneSet(
            name=f"High band at +{sources.HIGH_BAND_LEVEL_DB} dB, {name}",
            generate_trial=_bind_arguments(generate_high_band, HIGH_BAND_SPACINGS_M),
            data_description=SIMULATED_DATA_DESCRIPTION,
        )
        scene_sets.append(scene_set)

    for name, class_name in FIBRE_CLASSES.items():
        scene_set = SceneSet(
            name=f"Real fibre: {name}",
            generate_trial=partial(
                sources.generate_fibre_trial,
                clips=sources.load_fibre_clips(data_directory, class_name),
                has_pauses=name == "hammer",
            ),
            trial_count=FIBRE_TRIAL_COUNT,
            trial_multiple=FIBRE_PLACEMENT_COUNT,
            min_percent=100,
        )
        scene_sets.append(scene_set)

    for rate_hz, spacing_m in NARROW_RATES_AND_SPACINGS:
        suite = ThreatSuite(data_directory, rate_hz, spacing_m)
        for name, is_engine in (("blows", False), ("engine", True)):
            generate_trial = partial(
                sources.generate_narrow_trial, suite=suite, is_engine=is_engine
            )
            scene_set = SceneSet(
                name=f"Narrow {name} at +{sources.NARROW_LEVEL_DB} dB, {spacing_m} m spacing",
                generate_trial=generate_trial,
                trial_count=NARROW_TRIAL_COUNT,
                trial_multiple=sources.count_cell_channels(spacing_m),
                data_description=f"{QUIET_DATA_DESCRIPTION}, with a simulated width",
            )
            scene_sets.append(scene_set)
    return scene_sets


def _bind_arguments(
    generate_trial: Callable[[np.random.Generator, int, ArgumentT], SceneTrial],
    arguments: Sequence[ArgumentT],
) -> GenerateTrial:
    """Bind the last parameter of `generate_trial` to each of `arguments` in successive trials."""
    return lambda rng, index: generate_trial(rng, index, arguments[index % len(arguments)])


def measure_scene_set(model: Model, scene_set: SceneSet, scale: float) -> Iterator[Row]:
    """Run `scale` times the trials of `scene_set`, which are the same for every model."""

    def run_trial(trial_index: int) -> tuple[float | None, int]:
        """Return the delay, and the alarm count if `scene_set.should_count_alarms`."""
        rng = create_trial_rng(scene_set.name, trial_index)
        stream, truth = scene_set.generate_trial(rng, trial_index)
        if not scene_set.should_count_alarms:
            return truth.find_delay_s(stream.iter_alarms(model), EXCAVATION_LABELS), 0
        alarms = list(stream.iter_alarms(model))
        return truth.find_delay_s(alarms, EXCAVATION_LABELS), count_excavation_alarms(alarms)

    multiple = scene_set.trial_multiple
    trial_count = multiple * math.ceil(scene_set.trial_count * scale / multiple)
    results = map_in_forked_processes(run_trial, range(trial_count))
    delays_s, alarm_counts = zip(*results, strict=True)

    description = scene_set.data_description
    yield from report_detections(scene_set.name, delays_s, description, scene_set.min_percent)
    if scene_set.should_count_alarms:
        yield Row("  separate alarms per trial, mean", np.mean(alarm_counts), "", description)
        yield Row("  separate alarms per trial, maximum", max(alarm_counts), "", description)
