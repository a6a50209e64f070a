"""Measures a line model's detection rate and false alarms on simulated sites.

The sites with threats have soils outside the range used in training, so the results show how well
the model generalises.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from bench.harness.rows import Row
from calibration.scoring.evaluate import collect_ended_alarms
from edge import Alarm, Detector, Model
from edge.core.stream import Gap
from edge.scan.pool import map_in_forked_processes
from edge.simulate.ground import Ground
from edge.simulate.line import Line
from edge.simulate.scene import Event, Scene

DATA_DESCRIPTION = "simulated"
FIRST_SEED = 5_000_000
SITE_COUNT = 40
SITE_SPACINGS_AND_RATES = (
    (1.0, 250),
    (1.6, 1000),
    (2.0, 500),
    (4.0, 2000),
    (5.107, 625),
    (8.0, 400),
    (10.0, 250),
)
"""The (spacing_m, rate_hz) pairs through which the sites cycle."""
THREAT_KINDS = (
    "hand digging",
    "walking",
    "spade",
    "engine",
    "excavator",
    "breaker",
    "walking",
    "air pick",
    "boring",
)
NUISANCE_KINDS = ("vehicle", "bump", "train", "knock", "phase slip")
SEGMENT_LENGTH_M = 200
"""The length of line that contains one threat."""
THREAT_START_S = 10.0
THREAT_DURATION_S = 60.0
TRAFFIC_DURATION_S = 180
TRAFFIC_LEVEL_DB = 35

QUIET_KM_HOURS = 100
QUIET_CHANNEL_COUNT = 800
QUIET_SITE_DURATION_S = 900
QUIET_RATE_HZ = 250
QUIET_SPACINGS_M = (10.0, 5.0, 10.0, 1.6)
"""Mostly coarse spacings, at which a cell has no other channel to use when one fades."""

TimedAlarm = tuple[float, Alarm]
"""The stream time in seconds at which an alarm was reported, and the report."""


def draw_out_of_distribution_ground(rng: np.random.Generator) -> Ground:
    """Return soft, lossy soil or hard rock, with a wave speed outside the training range."""
    ground = Ground.generate_random(rng)
    if rng.random() < 0.5:
        return replace(ground, speed_m_s=rng.uniform(80, 110), quality_factor=rng.uniform(4, 12))
    return replace(ground, speed_m_s=rng.uniform(500, 900), quality_factor=rng.uniform(15, 50))


def iter_timed_alarms(
    detector: Detector, blocks: Iterable[np.ndarray | Gap], push_interval_s: float
) -> Iterator[TimedAlarm]:
    """Run `detector` on `blocks`, and lazily yield every alarm report with its stream time.

    Each array has shape (time, channel). It is pushed `push_interval_s` at a time, which is
    therefore the resolution of the times.
    """
    push_samples = round(detector.rate_hz * push_interval_s)

    def iter_alarms() -> Iterator[Alarm]:
        for block in blocks:
            if isinstance(block, Gap):
                yield from detector.skip(block.sample_count)
                continue
            for start_index in range(0, len(block), push_samples):
                yield from detector.push(block[start_index : start_index + push_samples])
        yield from detector.finish()

    return ((detector.time_s, alarm) for alarm in iter_alarms())


def collect_timed_alarms(detector: Detector, blocks: Iterable[np.ndarray]) -> list[TimedAlarm]:
    """Return all the reports of `iter_timed_alarms`, with a time resolution of 0.1 s."""
    return list(iter_timed_alarms(detector, blocks, push_interval_s=0.1))


def _collect_alarm_starts(model: Model, scene: Scene) -> list[TimedAlarm]:
    """Return the first report of each alarm that a new detector raises on `scene`."""
    detector = Detector(model, scene.rate_hz, scene.channel_count, scene.spacing_m)
    timed_alarms = collect_timed_alarms(detector, scene.blocks())
    return [(time_s, alarm) for time_s, alarm in timed_alarms if alarm.state == "start"]


def _matches_threat(alarm: Alarm, threat: Event) -> bool:
    """Return whether `alarm` has the label, position and time of `threat`."""
    return alarm.label == threat.label and threat.matches_alarm(alarm)


def _generate_site(rng: np.random.Generator, site_index: int) -> tuple[Line, np.ndarray]:
    """Return a line with one segment for each threat, and a position in metres in each segment."""
    spacing_m, rate_hz = SITE_SPACINGS_AND_RATES[site_index % len(SITE_SPACINGS_AND_RATES)]
    segment_count = len(THREAT_KINDS)
    line = Line(
        channels=round(segment_count * SEGMENT_LENGTH_M / spacing_m),
        spacing_m=spacing_m,
        rate_hz=rate_hz,
        seed=FIRST_SEED + site_index,
        ground=draw_out_of_distribution_ground(rng),
    )
    segment_fractions = rng.uniform(0.3, 0.7, segment_count)
    return line, (np.arange(segment_count) + segment_fractions) * SEGMENT_LENGTH_M


def _count_nuisance_alarms(model: Model, line: Line, positions_m: np.ndarray) -> int:
    """Count the alarms that one of each of `NUISANCE_KINDS` raises, at the first `positions_m`."""
    nuisances = [
        line.event(kind, position_m, start_s=4, length_s=20, level_db=25)
        for kind, position_m in zip(NUISANCE_KINDS, positions_m, strict=False)
    ]
    return len(_collect_alarm_starts(model, line.scene(28, nuisances)))


def _count_traffic_alarms(model: Model, line: Line) -> int:
    """Count the alarms that continuous traffic raises on one segment of `line`."""
    segment = replace(line, channels=round(SEGMENT_LENGTH_M / line.spacing_m))
    traffic = segment.event(
        "traffic",
        position_m=SEGMENT_LENGTH_M / 2,
        start_s=0,
        length_s=TRAFFIC_DURATION_S,
        level_db=TRAFFIC_LEVEL_DB,
    )
    return len(_collect_alarm_starts(model, segment.scene(TRAFFIC_DURATION_S, [traffic])))


def measure_simulated_detection(model: Model, scale: float) -> Iterator[Row]:
    """Measure the detection rate of each label, and the alarms that nuisances and traffic raise.

    The position error and the delay are measured for hand digging only. `scale` multiplies
    `SITE_COUNT`.
    """
    outcomes_by_label: dict[str, list[bool]] = {label: [] for label in model.manifest.labels}
    delays_s = []
    position_errors_m = []
    unmatched_alarm_count = 0
    nuisance_alarm_count = 0
    traffic_alarm_count = 0

    site_count = max(2, round(SITE_COUNT * scale))
    for site_index in range(site_count):
        rng = np.random.default_rng(FIRST_SEED + site_index)
        line, positions_m = _generate_site(rng, site_index)
        threats = [
            line.event(kind, position_m, THREAT_START_S + rng.random(), THREAT_DURATION_S)
            for kind, position_m in zip(THREAT_KINDS, positions_m, strict=True)
        ]
        scene = line.scene(THREAT_START_S + THREAT_DURATION_S + 4, threats)
        alarm_starts = _collect_alarm_starts(model, scene)

        for _, alarm in alarm_starts:
            if not any(_matches_threat(alarm, threat) for threat in threats):
                unmatched_alarm_count += 1
        for threat in threats:
            if threat.label not in outcomes_by_label:
                continue
            matches = [
                (time_s, alarm) for time_s, alarm in alarm_starts if _matches_threat(alarm, threat)
            ]
            outcomes_by_label[threat.label].append(bool(matches))
            if matches and threat.kind == "hand digging":
                report_time_s, alarm = matches[0]
                delays_s.append(report_time_s - threat.start_s)
                position_errors_m.append(abs(alarm.channel - threat.channel) * line.spacing_m)

        nuisance_alarm_count += _count_nuisance_alarms(model, line, rng.permutation(positions_m))
        traffic_alarm_count += _count_traffic_alarms(model, line)

    for label, outcomes in outcomes_by_label.items():
        if not outcomes:
            continue
        min_percent = 95 if label == "walking" else 98
        row_label = f"Detection rate for {len(outcomes)} {label} scenes at +15 dB"
        yield Row(row_label, 100 * np.mean(outcomes), "%", DATA_DESCRIPTION, at_least=min_percent)
    row_label = "Alarms in those scenes that match no threat"
    yield Row(row_label, unmatched_alarm_count, "", DATA_DESCRIPTION)
    row_label = f"Alarms from {site_count * len(NUISANCE_KINDS)} nuisances at +25 dB"
    yield Row(row_label, nuisance_alarm_count, "", DATA_DESCRIPTION)
    row_label = f"Alarms in {site_count * TRAFFIC_DURATION_S / 60:g} minutes of traffic"
    yield Row(row_label, traffic_alarm_count, "", DATA_DESCRIPTION)

    if delays_s:
        row_label = "Position error for hand digging, median"
        yield Row(row_label, np.median(position_errors_m), "m", DATA_DESCRIPTION)
        row_label = "Delay from first blow to alarm"
        yield Row(f"{row_label}, median", np.median(delays_s), "s", DATA_DESCRIPTION, under=8)
        yield Row(f"{row_label}, p90", np.percentile(delays_s, 90), "s", DATA_DESCRIPTION, under=8)


def measure_quiet_line_alarms(model: Model, scale: float) -> Iterator[Row]:
    """Count the alarms on lines that contain only noise, over `QUIET_KM_HOURS` * `scale` ** 2."""
    km_hours = 0.0
    lines: list[Line] = []
    while km_hours < QUIET_KM_HOURS * scale**2:
        spacing_m = QUIET_SPACINGS_M[len(lines) % len(QUIET_SPACINGS_M)]
        seed = FIRST_SEED + 1000 + len(lines)
        lines.append(Line(round(QUIET_CHANNEL_COUNT * scale), spacing_m, QUIET_RATE_HZ, seed))
        km_hours += lines[-1].channels * spacing_m / 1000 * QUIET_SITE_DURATION_S / 3600

    def count_alarms(line: Line) -> int:
        blocks = line.scene(QUIET_SITE_DURATION_S).blocks()
        return len(collect_ended_alarms(model, blocks, line.rate_hz, line.spacing_m))

    alarm_count = sum(map_in_forked_processes(count_alarms, lines))
    row_label = f"Alarms in {km_hours:,.0f} km-hours of quiet line"
    yield Row(row_label, alarm_count, "", DATA_DESCRIPTION, under=1)
