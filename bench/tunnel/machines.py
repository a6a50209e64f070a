"""Measures how well a point-sensor model separates running machines from passing trains.

Each signal is added to its own sensor of simulated noise. A machine must raise a `machinery` alarm,
also if it runs intermittently. A train must raise no alarm, also if trains pass regularly.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from bench.harness.duty_cycle import generate_duty_cycle
from bench.harness.rows import Row
from bench.perimeter.quality import TimedAlarm, collect_timed_alarms, iter_timed_alarms
from bench.tunnel.workload import Workload
from calibration.data.steady_noise import extract_steady_noises
from edge import Detector, Model
from edge.front_ends.streaming import MACHINERY
from edge.scan.pool import map_in_forked_processes
from edge.simulate.noise import generate_machinery_noise
from edge.simulate.point_signals import simulate_drill, simulate_passing_train

TRIAL_COUNT = 100
WARM_UP_S = 10
"""The duration of the noise before each signal starts."""
MACHINE_DURATION_S = 60
TRAIN_DURATION_S = 20
DETECTION_DEADLINE_S = 40
MACHINE_LEVEL_DB = 15
TRAIN_LEVEL_DB = 30

INTERMITTENT_TRIAL_COUNT = 50
INTERMITTENT_LEVELS_DB = (15, 30)
INTERMITTENT_DEADLINE_S = 90
DRILL_RUN_RANGE_S = (5, 20)
DRILL_PAUSE_RANGE_S = (5, 10)

TIMETABLE_SENSOR_COUNT = 20
TIMETABLE_TRAIN_COUNT = 15
TRAIN_INTERVAL_S = 120


def measure_machinery_detection(model: Model, workload: Workload, scale: float) -> Iterator[Row]:
    """Measure the detection rate and delay for machines, and the alarm count for trains.

    The machines are simulated drills. If `workload` is real, the steady noises in its clips are
    measured too. `scale` multiplies `TRIAL_COUNT`.
    """
    rng = np.random.default_rng(7)
    rate_hz = workload.rate_hz
    trial_count = round(TRIAL_COUNT * scale)
    warm_up_samples = round(WARM_UP_S * rate_hz)
    machine_samples = round(MACHINE_DURATION_S * rate_hz)

    def measure_delays_s(
        signals: list[np.ndarray], level_db: float, labels: set[str]
    ) -> np.ndarray:
        """Return the delay to each signal's first alarm with one of `labels`, or infinity."""
        sample_count = warm_up_samples + machine_samples
        samples = np.column_stack(
            [generate_machinery_noise(rng, sample_count, rate_hz) for _ in signals]
        )
        gain = 10 ** (level_db / 20)
        samples[warm_up_samples:][: len(signals[0])] += gain * np.column_stack(signals)

        timed_alarms = collect_timed_alarms(Detector(model, rate_hz, len(signals)), [samples])
        return _find_delays_s(timed_alarms, len(signals), labels)

    drills = [simulate_drill(rng, machine_samples, rate_hz) for _ in range(trial_count)]
    machine_sets = {"drills": (drills, "simulated")}
    if workload.data_description == "real":
        steady_noises = extract_steady_noises(
            rng,
            workload.clips,
            noise_count=trial_count,
            sample_count=machine_samples,
            rate_hz=rate_hz,
        )
        machine_sets["recorded machines"] = (steady_noises, "real events added to simulated noise")

    for set_name, (signals, data_description) in machine_sets.items():
        if signals:
            delays_s = measure_delays_s(signals, MACHINE_LEVEL_DB, {MACHINERY})
            detected_percent = 100 * np.mean(delays_s <= DETECTION_DEADLINE_S)
            row_label = (
                f"Detection rate within {DETECTION_DEADLINE_S} s "
                f"for {trial_count} {set_name} at +{MACHINE_LEVEL_DB} dB"
            )
            yield Row(row_label, detected_percent, "%", data_description, at_least=98)
            yield Row("  median delay", np.median(delays_s), "s", data_description)

    train_samples = round(TRAIN_DURATION_S * rate_hz)
    trains = [simulate_passing_train(rng, train_samples, rate_hz) for _ in range(trial_count)]
    delays_s = measure_delays_s(trains, TRAIN_LEVEL_DB, set(model.manifest.labels))
    row_label = f"Alarms from {trial_count} trains of {TRAIN_DURATION_S} s at +{TRAIN_LEVEL_DB} dB"
    yield Row(row_label, np.isfinite(delays_s).sum(), "", "simulated", under=1)

    yield from measure_intermittent_drills(model, rate_hz, scale)
    yield measure_regular_trains(model, rate_hz, scale)


def _find_delays_s(
    timed_alarms: Iterable[TimedAlarm], sensor_count: int, labels: set[str]
) -> np.ndarray:
    """Return the time from `WARM_UP_S` to each sensor's first alarm with one of `labels`.

    The result has shape (sensor,), and is infinite for a sensor without such an alarm.
    """
    delays_s = np.full(sensor_count, np.inf)
    for report_time_s, alarm in timed_alarms:
        if alarm.label in labels:
            delays_s[alarm.channel] = min(delays_s[alarm.channel], report_time_s - WARM_UP_S)
    return delays_s


def generate_intermittent_drill(trial_index: int, level_db: float, rate_hz: float) -> np.ndarray:
    """Return noise with unit RMS and a drill at `level_db` during its runs, with shape (time,).

    Even trials draw the durations of the run and the pause once, and odd trials for every cycle.
    """
    rng = np.random.default_rng([8, trial_index])
    is_running = generate_duty_cycle(
        rng,
        run_range_s=DRILL_RUN_RANGE_S,
        pause_range_s=DRILL_PAUSE_RANGE_S,
        duration_s=INTERMITTENT_DEADLINE_S,
        rate_hz=rate_hz,
        is_periodic=trial_index % 2 == 0,
    )
    drill = simulate_drill(rng, len(is_running), rate_hz)
    warm_up_samples = round(WARM_UP_S * rate_hz)
    samples = generate_machinery_noise(rng, warm_up_samples + len(drill), rate_hz)
    samples[warm_up_samples:] += 10 ** (level_db / 20) * drill * is_running
    return samples.astype(np.float32)


def measure_intermittent_drills(model: Model, rate_hz: float, scale: float) -> Iterator[Row]:
    """Measure the detection of drills that pause. `scale` multiplies `INTERMITTENT_TRIAL_COUNT`."""
    trial_count = math.ceil(INTERMITTENT_TRIAL_COUNT * scale)
    for level_db in INTERMITTENT_LEVELS_DB:
        generate_trial = partial(generate_intermittent_drill, level_db=level_db, rate_hz=rate_hz)
        samples = np.column_stack(list(map_in_forked_processes(generate_trial, range(trial_count))))
        timed_alarms = collect_timed_alarms(Detector(model, rate_hz, trial_count), [samples])
        delays_s = _find_delays_s(timed_alarms, trial_count, {MACHINERY})

        is_detected = np.isfinite(delays_s)  # The samples end at the deadline.
        row_label = (
            f"Detection rate within {INTERMITTENT_DEADLINE_S} s "
            f"for {trial_count} intermittent drills at +{level_db} dB"
        )
        yield Row(row_label, 100 * np.mean(is_detected), "%", "simulated", at_least=98)
        if is_detected.any():
            yield Row("  median delay", np.median(delays_s[is_detected]), "s", "simulated")


def iter_regular_trains(sensor_index: int, rate_hz: float) -> Iterator[np.ndarray]:
    """Yield one sensor's blocks of `TRAIN_INTERVAL_S`, each with shape (time,) and one train.

    The trains' level is drawn once, from +15 dB to `TRAIN_LEVEL_DB`. An even sensor repeats one
    train, and an odd sensor has a different train in each block.
    """
    rng = np.random.default_rng([9, sensor_index])
    # The noise is periodic, so it can be repeated without a discontinuity.
    noise = generate_machinery_noise(rng, round(TRAIN_INTERVAL_S * rate_hz), rate_hz)
    gain = 10 ** (rng.uniform(15, TRAIN_LEVEL_DB) / 20)
    start_index = round(rng.uniform(WARM_UP_S, TRAIN_INTERVAL_S - TRAIN_DURATION_S) * rate_hz)
    for train_index in range(TIMETABLE_TRAIN_COUNT):
        if train_index == 0 or sensor_index % 2:
            train = gain * simulate_passing_train(rng, int(TRAIN_DURATION_S * rate_hz), rate_hz)
        block = noise.astype(np.float32)
        block[start_index : start_index + len(train)] += train
        yield block


def measure_regular_trains(model: Model, rate_hz: float, scale: float) -> Row:
    """Count the alarms from regular trains. `scale` multiplies `TIMETABLE_SENSOR_COUNT`."""
    sensor_count = math.ceil(TIMETABLE_SENSOR_COUNT * scale)
    sensors = [iter_regular_trains(sensor_index, rate_hz) for sensor_index in range(sensor_count)]
    blocks = map(np.column_stack, zip(*sensors, strict=True))
    detector = Detector(model, rate_hz, sensor_count)
    timed_alarms = iter_timed_alarms(detector, blocks, push_interval_s=5)
    alarm_count = sum(alarm.state == "start" for _, alarm in timed_alarms)
    row_label = (
        f"Alarms from a train every {TRAIN_INTERVAL_S} s for "
        f"{TIMETABLE_TRAIN_COUNT * TRAIN_INTERVAL_S // 60} minutes, on {sensor_count} sensors"
    )
    return Row(row_label, alarm_count, "", "simulated", under=1)
