"""Measures how reducing a cell's channels to one level affects detection, with and without fading.

The front end's method is compared with two alternatives: always using the cell's middle channel,
and running the network on every channel of the cell.
"""

from collections.abc import Iterator

import numpy as np

from bench.harness.rows import Row
from bench.perimeter.quality import DATA_DESCRIPTION, FIRST_SEED, draw_out_of_distribution_ground
from edge import Detector, Model
from edge.simulate.line import NOISE_RMS_COUNTS, Line
from edge.simulate.scene import Event

SITE_COUNT = 20
SPACING_M = 1.6
RATE_HZ = 250
CELL_CHANNELS = 3
THREAT_KINDS = ("hand digging", "spade", "engine", "breaker", "walking")
SEGMENT_LENGTH_M = 150
"""The length of line that contains one threat."""
THREAT_START_S = 12
THREAT_DURATION_S = 50
FADED_FRACTION = 1 / 3
FADE_DB = 18
"""The level of the noise that is added to a faded channel, relative to the line's normal noise."""


def measure_channel_pooling(model: Model, scale: float) -> Iterator[Row]:
    """Measure the detection rate of each strategy. `scale` multiplies `SITE_COUNT`."""
    site_count = max(2, round(SITE_COUNT * scale))
    for level_db, is_faded in ((15, False), (12, False), (15, True)):
        detections = [
            _evaluate_site(model, site_index, level_db, is_faded)
            for site_index in range(site_count)
        ]
        pooled_percent, middle_percent, all_percent = 100 * np.mean(detections, axis=(0, 2))

        row_label = (
            f"Detection rate with pooled channels, {site_count * len(THREAT_KINDS)} threats "
            f"at +{level_db} dB, {SPACING_M} m spacing"
        )
        if is_faded:
            row_label += f", a third of the channels faded by {FADE_DB} dB"
        yield Row(row_label, pooled_percent, "%", DATA_DESCRIPTION)
        row_label = "  with each cell's middle channel instead"
        yield Row(row_label, middle_percent, "%", DATA_DESCRIPTION)
        row_label = "  with each channel scored separately, by three networks"
        yield Row(row_label, all_percent, "%", DATA_DESCRIPTION)


def _evaluate_site(model: Model, site_index: int, level_db: float, is_faded: bool) -> np.ndarray:
    """Simulate one site, and return whether each strategy detects each of `THREAT_KINDS`.

    The result has shape (strategy, threat). The strategies are the front end's own, the
    middle channel and all channels, in that order.
    """
    seed = FIRST_SEED + 3000 + site_index
    rng = np.random.default_rng(seed)
    channel_count = round(len(THREAT_KINDS) * SEGMENT_LENGTH_M / SPACING_M)
    ground = draw_out_of_distribution_ground(rng)
    line = Line(channel_count, SPACING_M, RATE_HZ, seed=seed, ground=ground)
    threats = [
        line.event(
            kind,
            position_m=(segment_index + rng.uniform(0.4, 0.6)) * SEGMENT_LENGTH_M,
            start_s=THREAT_START_S,
            length_s=THREAT_DURATION_S,
            level_db=level_db,
        )
        for segment_index, kind in enumerate(THREAT_KINDS)
    ]

    samples = line.scene(THREAT_START_S + THREAT_DURATION_S, threats).samples().astype("f4")
    if is_faded:
        faded_mask = rng.random(channel_count) < FADED_FRACTION
        noise = rng.standard_normal((len(samples), faded_mask.sum()))
        samples[:, faded_mask] += NOISE_RMS_COUNTS * 10 ** (FADE_DB / 20) * noise

    # With a stride of `CELL_CHANNELS`, each cell has one channel, so there is nothing to pool.
    detections_by_offset = [
        _detect_threats(model, samples, threats, first_channel=offset, stride=CELL_CHANNELS)
        for offset in range(CELL_CHANNELS)
    ]
    pooled_detections = _detect_threats(model, samples, threats, first_channel=0, stride=1)
    return np.array(
        [pooled_detections, detections_by_offset[1], np.any(detections_by_offset, axis=0)]
    )


def _detect_threats(
    model: Model, samples: np.ndarray, threats: list[Event], *, first_channel: int, stride: int
) -> list[bool]:
    """Return whether each of `threats` is detected on the channels `first_channel::stride`."""
    samples = samples[:, first_channel::stride]
    detector = Detector(model, RATE_HZ, samples.shape[1], SPACING_M * stride)
    alarms = detector.push(samples) + detector.finish()

    def is_detected(threat: Event) -> bool:
        return any(
            abs(first_channel + alarm.channel * stride - threat.channel) <= threat.radius_channels
            for alarm in alarms
            if alarm.label == threat.label
        )

    return [is_detected(threat) for threat in threats]
