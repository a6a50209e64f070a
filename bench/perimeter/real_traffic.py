"""Measures `vehicle` on the real `railway` and `street` recordings.

Neither has ground truth. The trains' directions are model-labelled from their waterfalls. The
street's reference is model-labelled by a slant stack, which shares no code with the tracker.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.signal

from bench.harness.rows import Row
from bench.perimeter import railway, threats
from bench.perimeter.vehicles import list_final_reports, run_site_pipeline
from edge import Model
from edge.core.errors import DataError
from edge.core.records import VEHICLE, VEHICLE_STOP, VehicleAlarm
from edge.recordings.recording import RecordingInfo

DATA_DESCRIPTION = "real, model-labelled"
TRAIN_DIRECTIONS = {"1001": 1, "1003": -1, "1005": -1, "1007": -1}
TRAIN_END_S = 35.0
STACK_BAND_HZ = (20, 100)
STACK_FRAME_SAMPLES = 80
STACK_SPEEDS_M_S = np.geomspace(4, 35, 60)
# A reference vehicle is a peak of the stack that is this prominent, and this far from the next.
MIN_PROMINENCE_DB = 3.0
MIN_HEADWAY_S = 2.0
MATCH_TOLERANCE_S = 2.5


def measure_real_traffic(model: Model, data_directory: Path) -> Iterator[Row]:
    """Measure the trains' directions, and the agreement of the street's tracks with the stack."""
    street_paths = sorted(data_directory.glob("street/*.npy"))
    train_paths = [data_directory / f"railway/{name}.npy" for name in TRAIN_DIRECTIONS]
    if not (street_paths and all(path.exists() for path in train_paths)):
        raise DataError(f"{data_directory}: expected the recordings in street/ and railway/")

    correct_count = 0
    for path, direction in zip(train_paths, TRAIN_DIRECTIONS.values(), strict=True):
        alarms = _detect_vehicles(model, np.load(path), railway.RATE_HZ, railway.SPACING_M)
        speeds_m_s = [a.speed_m_s for a in alarms if a.speed_m_s and a.start_s < TRAIN_END_S]
        correct_count += np.sign(speeds_m_s).tolist() == [direction]
    label = "Trains on railway with one track in the right direction, of 4"
    yield Row(label, correct_count, "", DATA_DESCRIPTION, at_least=4)

    samples = np.concatenate([np.load(path) for path in street_paths])
    alarms = _detect_vehicles(model, samples, threats.RATE_HZ, threats.SPACING_M)
    passes = [
        _project_to_centre(a, samples.shape[1])
        for a in alarms
        if a.label == VEHICLE and a.speed_m_s
    ]
    reference = _find_stack_peaks(samples)
    speed_errors = _match_passes(passes, reference)
    for label, value in (
        (
            f"Slant-stack vehicles on street that have a track, of {len(reference)}",
            100 * len(speed_errors) / len(reference),
        ),
        (
            f"  tracks that have a slant-stack vehicle, of {len(passes)}",
            100 * len(speed_errors) / len(passes),
        ),
        ("  median difference in speed", 100 * np.median(speed_errors)),
    ):
        yield Row(label, value, "%", DATA_DESCRIPTION)
    stop_count = sum(alarm.label == VEHICLE_STOP for alarm in alarms)
    yield Row("  vehicle_stop alarms in its 8 minutes", stop_count, "", "real")


def _detect_vehicles(
    model: Model, samples: np.ndarray, rate_hz: float, spacing_m: float
) -> list[VehicleAlarm]:
    info = RecordingInfo(Path("traffic"), rate_hz, samples.shape[1], len(samples), spacing_m)
    alarms = list_final_reports(run_site_pipeline(model, [samples.astype(np.float32)], info))
    return [alarm for alarm in alarms if isinstance(alarm, VehicleAlarm)]


def _project_to_centre(alarm: VehicleAlarm, channel_count: int) -> tuple[float, float]:
    """Return the time at which the vehicle is at the centre of the line, and its speed."""
    centre = (channel_count - 1) / 2
    time_s, channel = min(alarm.path, key=lambda point: abs(point[1] - centre))
    speed_m_s = alarm.speed_m_s or 1
    # A point has the time at which its hop ends, and the filters add about another second.
    return time_s - 1.5 + (centre - channel) * threats.SPACING_M / speed_m_s, speed_m_s


def _find_stack_peaks(samples: np.ndarray) -> list[tuple[float, float]]:
    """Return the time at the line's centre and the speed of each peak of the slant stack."""
    sos = scipy.signal.butter(4, STACK_BAND_HZ, "bandpass", fs=threats.RATE_HZ, output="sos")
    filtered = scipy.signal.sosfiltfilt(sos, samples, axis=0)
    frame_count = len(samples) // STACK_FRAME_SAMPLES
    frames = filtered[: frame_count * STACK_FRAME_SAMPLES].reshape(
        frame_count, STACK_FRAME_SAMPLES, -1
    )
    levels_db = 10 * np.log10(np.square(frames).mean(axis=1))
    levels_db -= np.median(levels_db, axis=0)

    frame_s = STACK_FRAME_SAMPLES / threats.RATE_HZ
    times_s = frame_s * (np.arange(frame_count) + 0.5)
    offsets_m = threats.SPACING_M * (np.arange(samples.shape[1]) - (samples.shape[1] - 1) / 2)
    speeds_m_s = np.concatenate([-STACK_SPEEDS_M_S, STACK_SPEEDS_M_S])
    stack_db = np.zeros((len(speeds_m_s), frame_count))
    for row_db, speed_m_s in zip(stack_db, speeds_m_s, strict=True):
        for offset_m, channel_db in zip(offsets_m, levels_db.T, strict=True):
            row_db += np.interp(times_s + offset_m / speed_m_s, times_s, channel_db) / len(
                offsets_m
            )

    peak_frames, _ = scipy.signal.find_peaks(
        stack_db.max(axis=0), prominence=MIN_PROMINENCE_DB, distance=MIN_HEADWAY_S / frame_s
    )
    return [(times_s[frame], speeds_m_s[stack_db[:, frame].argmax()]) for frame in peak_frames]


def _match_passes(
    passes: list[tuple[float, float]], reference: list[tuple[float, float]]
) -> list[float]:
    """Pair the (time, speed) items one to one, and return each pair's relative speed difference."""
    unmatched = passes.copy()
    speed_errors = []
    for time_s, speed_m_s in reference:
        candidates = [item for item in unmatched if item[1] * speed_m_s > 0]
        match = min(candidates, key=lambda item: abs(item[0] - time_s), default=None)
        if match and abs(match[0] - time_s) <= MATCH_TOLERANCE_S:
            unmatched.remove(match)
            speed_errors.append(abs(match[1] / speed_m_s - 1))
    return speed_errors
