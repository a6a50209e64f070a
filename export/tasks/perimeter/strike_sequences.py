"""Composition of rhythms from the few blows that a source holds.

Digging, isolated knocks and the impacts of a road joint all use the same kind of blow. The network
must therefore distinguish them by their rhythm and their context, as it must on a real line.
"""

from dataclasses import replace

import numpy as np

from edge.simulate import forces
from edge.simulate.ground import sample_log_uniform
from export.tasks.perimeter.band_powers import convert_db_to_gain
from export.tasks.perimeter.source_powers import SourcePower

# A blow's power starts this many frames before its strike frame, and lasts for BLOW_FRAMES.
LEAD_FRAMES = 3
BLOW_FRAMES = 15
# For each rhythm of digging: its probability, and the range of its mean interval in seconds.
RHYTHMS = {
    "hand digging": (0.45, (1.1, 3.0)),
    "spade": (0.37, (3.0, 12.0)),
    "sparse blows": (0.18, (12.0, 60.0)),
}


def compose_strikes(
    rng: np.random.Generator,
    blows: SourcePower,
    kind: str,
    strike_frames: np.ndarray,
    levels_db: np.ndarray,
) -> SourcePower:
    """Return a source of `kind` with one of `blows` at each of `strike_frames`, at `levels_db`."""
    strike_frames = strike_frames + LEAD_FRAMES
    power = np.zeros((strike_frames.max() + BLOW_FRAMES, *blows.power.shape[1:]), np.float32)
    blow_frames = rng.choice(blows.strike_frames, len(strike_frames))
    for strike_frame, blow_frame, gain in zip(
        strike_frames, blow_frames, convert_db_to_gain(levels_db), strict=True
    ):
        blow_power = blows.power[max(0, blow_frame - LEAD_FRAMES) :][:BLOW_FRAMES]
        power[strike_frame - LEAD_FRAMES :][: len(blow_power)] += gain * blow_power
    return replace(blows, kind=kind, power=power, strike_frames=strike_frames)


def compose_digging(
    rng: np.random.Generator, blows: SourcePower, duration_s: float, frame_s: float
) -> SourcePower:
    """Compose up to `duration_s` of digging, whose kind is a random key of `RHYTHMS`."""
    kind = str(rng.choice(list(RHYTHMS), p=[probability for probability, _ in RHYTHMS.values()]))
    _, interval_range_s = RHYTHMS[kind]
    if kind == "hand digging":
        duration_s = rng.uniform(12, 40)
    times_s = forces.generate_strike_times(
        rng, duration_s, rng.uniform(*interval_range_s), jitter_fraction=rng.uniform(0.05, 0.4)
    )
    if kind == "spade" and rng.random() < 0.3:
        times_s = forces.insert_pauses(rng, times_s, work_range_s=(40, 90), pause_range_s=(8, 25))

    levels_db = rng.normal(0, rng.uniform(0, 2), len(times_s))
    return compose_strikes(rng, blows, kind, (times_s / frame_s).astype(int), levels_db)


def compose_knock(rng: np.random.Generator, blows: SourcePower, frame_s: float) -> SourcePower:
    """Compose one or two isolated impacts, such as those of a dropped object or a slammed door."""
    times_s = np.array([0, sample_log_uniform(rng, 0.2, 15)])[: rng.integers(1, 3)]
    levels_db = rng.normal(0, 2, len(times_s))
    return compose_strikes(rng, blows, "knock", (times_s / frame_s).astype(int), levels_db)


def compose_road_joint(
    rng: np.random.Generator, blows: SourcePower, duration_s: float, frame_s: float
) -> tuple[SourcePower, np.ndarray]:
    """Compose the impacts of traffic on a road that lies too far from the fibre to be tracked.

    Returns:
        The impacts, which are irregular in time and level, and often in pairs; and the envelope,
        (frame,), of the vehicles' rolling noise, in which a typical vehicle peaks at 1.
    """
    vehicle_count = 2 + rng.poisson(duration_s / sample_log_uniform(rng, 2.5, 18))
    times_s = rng.uniform(0, duration_s, vehicle_count)
    levels_db = rng.normal(0, rng.uniform(2.5, 6), vehicle_count)
    has_pair = rng.random(vehicle_count) < rng.uniform(0.3, 1)
    pair_times_s = (times_s + rng.uniform(0.12, 0.7, vehicle_count))[has_pair]
    pair_levels_db = (levels_db + rng.normal(0, 2, vehicle_count))[has_pair]
    joint = compose_strikes(
        rng,
        blows,
        kind="road joint",
        strike_frames=(np.append(times_s, pair_times_s) / frame_s).astype(int),
        levels_db=np.append(levels_db, pair_levels_db),
    )

    frame_times_s = (np.arange(len(joint.power)) - LEAD_FRAMES) * frame_s
    relative_times = (frame_times_s[:, None] - times_s) / rng.uniform(0.7, 3)
    return joint, np.exp(-np.square(relative_times)) @ convert_db_to_gain(levels_db)
