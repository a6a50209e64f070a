"""Measures `vehicle` and `vehicle_stop` on simulated journeys, and the load of tracking them."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from bench.harness.rows import Row
from bench.perimeter.live import LINE_CHANNEL_COUNT
from bench.perimeter.quality import FIRST_SEED
from edge import Model
from edge.alarms.policy import AlarmPolicy
from edge.alarms.vehicles import VehicleAlarms
from edge.core.records import (
    VEHICLE,
    VEHICLE_LABELS,
    VEHICLE_STOP,
    Alarm,
    MotionFrame,
    VehicleAlarm,
)
from edge.model.footprints import find_footprints
from edge.pipeline.pipeline import PipelineStep
from edge.pipeline.recording_pipeline import create_pipeline
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import RecordingInfo
from edge.scan.pool import map_in_forked_processes
from edge.simulate.ground import sample_log_uniform
from edge.simulate.line import Line
from edge.site.channel_map import ChannelMap
from edge.site.site_file import read_site
from edge.testing.line_workload import SPACING_M as LINE_SPACING_M

DATA_DESCRIPTION = "simulated"
SITE = read_site(None, rules=[{"labels": VEHICLE_LABELS, "severity": "warning"}])
SPACING_M = 5.0
CHANNEL_COUNT = 80
LENGTH_M = SPACING_M * CHANNEL_COUNT
# A passing vehicle starts and ends this far beyond the line.
APPROACH_M = 60.0
START_S = 15.0
LEVEL_DB = 15
PASS_COUNT = 300
TRIAL_COUNT = 100
LOAD_DURATION_S = 90


def run_site_pipeline(
    model: Model, blocks: Iterable[np.ndarray], info: RecordingInfo
) -> Iterator[PipelineStep]:
    """Process `blocks` on a site that reports every vehicle."""
    pipeline = create_pipeline(model, info, SiteContext(SITE), should_check_health=False)
    return pipeline.run_blocks(blocks)


def list_final_reports(steps: Iterable[PipelineStep]) -> list[Alarm]:
    """Return the `end` report of each alarm."""
    return [alarm for step in steps for alarm in step.alarms if alarm.state == "end"]


def _run_trial(model: Model, scene_name: str, trial_index: int) -> tuple[float, list[Alarm]]:
    """Simulate one journey on a new line, and return its signed speed and its alarms."""
    seed = FIRST_SEED + trial_index
    rng = np.random.default_rng([seed, *scene_name.encode()])
    line = Line(CHANNEL_COUNT, SPACING_M, float(rng.choice([250, 500, 1000])), seed)
    kind = scene_name
    level_db: float = LEVEL_DB
    direction = rng.choice([-1, 1])
    position_m = LENGTH_M / 2
    length_s = 60.0
    tail_s = 10.0
    if scene_name == "car":
        speed_m_s = sample_log_uniform(rng, 3, 35)
        length_s = (LENGTH_M + 2 * APPROACH_M) / speed_m_s
        tail_s += SITE.vehicles.stop_s
    elif scene_name in ("stopping car", "idling car"):
        speed_m_s = sample_log_uniform(rng, 3, 25)
        position_m += direction * rng.uniform(0, 120)
        length_s = 120 if scene_name == "idling car" else 60
    elif scene_name == "crossing car":
        speed_m_s = rng.uniform(3, 20)
        length_s = 30
    else:
        kind = "tractor"
        speed_m_s = rng.uniform(2, 4) if scene_name == "tractor" else rng.uniform(0.1, 0.9)
        level_db = rng.uniform(15, 30)

    speed_m_s *= direction
    event = line.event(kind, position_m, START_S, length_s, level_db, speed_m_s)
    scene = line.scene(START_S + length_s + tail_s, [event])
    info = RecordingInfo(Path(scene_name), line.rate_hz, CHANNEL_COUNT, 0, SPACING_M)
    return speed_m_s, list_final_reports(run_site_pipeline(model, scene.blocks(), info))


def measure_vehicles(model: Model, scale: float) -> Iterator[Row]:
    """Run each kind of journey. `scale` multiplies the number of trials."""

    def run_trials(scene_name: str, count: int) -> list[tuple[float, list[Alarm]]]:
        trial_indices = range(max(2, round(count * scale)))
        return list(map_in_forked_processes(partial(_run_trial, model, scene_name), trial_indices))

    def compute_percent(results: list[tuple[float, list[Alarm]]], *labels: str) -> float:
        is_raised = [any(alarm.label in labels for alarm in alarms) for _, alarms in results]
        return 100 * float(np.mean(is_raised))

    passes = run_trials("car", PASS_COUNT)
    speed_errors = []
    for speed_m_s, alarms in passes:
        vehicles = [alarm for alarm in alarms if alarm.label == VEHICLE]
        if len(vehicles) == 1 and isinstance(vehicles[0], VehicleAlarm) and vehicles[0].speed_m_s:
            speed_errors.append(abs(vehicles[0].speed_m_s / speed_m_s - 1))
    make_row = partial(Row, unit="%", data=DATA_DESCRIPTION)
    label = f"Lone cars at +15 dB and 3 to 35 m/s with exactly one track, of {len(passes)}"
    yield make_row(label, 100 * len(speed_errors) / len(passes), at_least=98)
    yield make_row("  median speed error", 100 * np.median(speed_errors), under=10)
    yield make_row("  reported as a stop", compute_percent(passes, VEHICLE_STOP), under=1)

    stops = run_trials("stopping car", 2 * TRIAL_COUNT)
    label = f"Cars that stop at +15 dB, and raise vehicle_stop, of {len(stops)}"
    yield make_row(label, compute_percent(stops, VEHICLE_STOP), at_least=95)
    idling = run_trials("idling car", TRIAL_COUNT // 2)
    label = f"Cars that stop and idle for a minute, and raise vehicle_stop, of {len(idling)}"
    yield make_row(label, compute_percent(idling, VEHICLE_STOP), at_least=95)
    yield make_row("  that also raise machinery", compute_percent(idling, "machinery"))

    tractors = run_trials("tractor", 2 * TRIAL_COUNT)
    label = f"Tractors at 2 to 4 m/s labelled digging, machinery or walking, of {len(tractors)}"
    yield make_row(label, compute_percent(tractors, *model.manifest.labels), under=5)
    yield make_row("  labelled vehicle", compute_percent(tractors, VEHICLE))
    trenchers = run_trials("trencher", TRIAL_COUNT // 2)
    label = f"Engines at 0.1 to 0.9 m/s labelled machinery, of {len(trenchers)}"
    yield make_row(label, compute_percent(trenchers, "machinery"))
    yield make_row("  labelled vehicle", compute_percent(trenchers, VEHICLE))
    crossings = run_trials("crossing car", TRIAL_COUNT)
    label = f"Cars that cross the line at +15 dB, and raise vehicle, of {len(crossings)}"
    yield make_row(label, compute_percent(crossings, VEHICLE))
    yield from _measure_load(model)


def _measure_load(model: Model) -> Iterator[Row]:
    """Time the added stages on a 60 km line that repeats the evidence of a simulated 2 km line."""
    line = Line(400, SPACING_M, 250, FIRST_SEED)
    speeds_m_s = (-12, 20)
    events = [line.event("car", 1000, 5, LOAD_DURATION_S - 10, 20, speed) for speed in speeds_m_s]
    info = RecordingInfo(Path("load"), line.rate_hz, line.channels, 0, SPACING_M)
    steps = run_site_pipeline(model, line.scene(LOAD_DURATION_S, events).blocks(), info)
    batches = [detection.batch for step in steps for detection in step.detections]
    hops = [
        hop for batch in batches if batch and batch.scores for hop in batch.scores.vehicle_evidence
    ]

    cell_channels = round(SPACING_M / LINE_SPACING_M)
    cell_count = LINE_CHANNEL_COUNT // cell_channels
    line_hops = [np.tile(hop, 40)[:, :cell_count] for hop in hops if hop is not None]
    policy = AlarmPolicy(ChannelMap(SITE, None, LINE_CHANNEL_COUNT, LINE_SPACING_M))
    vehicle_alarms = VehicleAlarms(policy, iter(range(1 << 30)))
    hop_s = model.manifest.front_end.hop_s
    started_s = time.process_time()
    for hop_index, (cue_logits, excess_db) in enumerate(line_hops):
        footprints = find_footprints(cue_logits, excess_db, 0, cell_channels)
        vehicle_alarms.add_frame(MotionFrame(hop_index * hop_s, footprints))
    load_percent = 100 * (time.process_time() - started_s) / (len(line_hops) * hop_s)
    label = "Added load of tracking one vehicle per km on a 60 km line"
    yield Row(label, load_percent, "% of a core", DATA_DESCRIPTION, under=1)
