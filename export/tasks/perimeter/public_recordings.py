"""Sources and backgrounds from the public recordings of `--sounds`, which train the shipped model.

The recordings are few, so each is measured many times, with different speeds, cell sizes and
positions within a cell. docs/training.md describes the directory.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from edge.core.errors import DataError
from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions
from edge.simulate.ground import sample_log_uniform
from edge.simulate.line_signals import LineSignal
from export.tasks.perimeter.backgrounds import convert_to_background_power
from export.tasks.perimeter.band_powers import compute_hop_levels, simulate_in_parallel
from export.tasks.perimeter.source_powers import (
    BLOW_SOURCE_S,
    BLOW_TIMES_S,
    MIN_POWER,
    SOURCE_CELLS,
    SourcePower,
    measure_source,
)

RAILWAY_PATTERN = "railway/*.npy"
# Each railway record is measured at these (rate, spacing) pairs. The first is the true one.
RAILWAY_GEOMETRIES = ((500, 1.5), (500, 2.5), (400, 1.5), (625, 1.5), (625, 5.0), (750, 2.5))
SOURCE_RATE_HZ = 1000
FIBRE_SPACING_M = 1.25
FIBRE_MACHINE_S = 14
# For each pattern of recordings: the kind of source, and the count relative to the simulated ones.
SOURCE_PATTERNS = {
    "soils/*.npy": ("blow", 0.05),
    "hust/train/Hammer/*.npy": ("blow", 0.01),
    "hust/train/Air_pick/*.npy": ("breaker", 0.018),
    "hust/train/Excavator/*.npy": ("engine", 0.008),
}


def find_recordings(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted paths in `directory` that match `pattern`, or raise DataError for none."""
    paths = sorted(directory.glob(pattern))
    if not paths:
        raise DataError(f"--sounds {directory}: no file matches {pattern}; expected at least one")
    return paths


def split_railway_records(
    directory: Path, validation_groups: Sequence[str]
) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the training and the validation records, by names such as "railway/1001".

    Raises:
        DataError: There are no records, or one of `validation_groups` is not the name of a record.
    """
    paths = find_recordings(directory, RAILWAY_PATTERN)
    training_paths = {f"{path.parent.name}/{path.stem}": path for path in paths}
    if unknown_names := set(validation_groups) - set(training_paths):
        raise DataError(
            f"training.validation_groups has {min(unknown_names)!r:.80}; expected any of "
            f"{', '.join(training_paths)}"
        )
    validation_paths = {name: training_paths.pop(name) for name in sorted(set(validation_groups))}
    return training_paths, validation_paths


def _read_samples(path: Path) -> np.ndarray:
    return open_recording(path, FileOptions(SOURCE_RATE_HZ)).read_samples().astype(np.float32)


def measure_railway_backgrounds(
    front_end: PerimeterFrontEnd, paths: Sequence[Path]
) -> list[np.ndarray]:
    """Return the power, (frame, group, cell), of each record in each of `RAILWAY_GEOMETRIES`."""
    backgrounds = []
    for path in paths:
        samples = _read_samples(path)
        for rate_hz, spacing_m in RAILWAY_GEOMETRIES:
            levels_db = compute_hop_levels(front_end, samples, rate_hz, spacing_m)
            backgrounds.append(convert_to_background_power(front_end, levels_db[:, 0]))
    return backgrounds


def measure_recorded_sources(
    rng: np.random.Generator, front_end: PerimeterFrontEnd, directory: Path, source_count: int
) -> list[SourcePower]:
    """Return random variants of the sources in `directory`, for `source_count` simulated ones."""
    kinds = []
    clip_lists = []
    for pattern, (kind, fraction) in SOURCE_PATTERNS.items():
        clips = [_read_samples(path) for path in find_recordings(directory, pattern)]
        variant_count = max(1, round(fraction * source_count))
        kinds += [(kind, pattern.startswith("hust"))] * variant_count
        clip_lists += [clips] * variant_count

    def measure_variant(index: int, variant_rng: np.random.Generator) -> SourcePower:
        kind, is_fibre = kinds[index]
        measure = partial(_measure_fibre_source, kind) if is_fibre else _measure_soil_blow
        return measure(variant_rng, front_end, clip_lists[index])

    return simulate_in_parallel(measure_variant, "source", range(len(kinds)), rng.spawn(len(kinds)))


def _repeat_at_blow_times(clips: Sequence[np.ndarray], rate_hz: float) -> LineSignal:
    """Return a signal in which one of `clips`, each (time, channel), starts at each blow's time."""
    waveforms = np.zeros((round(BLOW_SOURCE_S * rate_hz), clips[0].shape[1]), np.float32)
    for clip, time_s in zip(clips, BLOW_TIMES_S, strict=True):
        waveforms[round(time_s * rate_hz) :][: len(clip)] += clip
    return LineSignal(waveforms, BLOW_TIMES_S)


def _measure_soil_blow(
    rng: np.random.Generator, front_end: PerimeterFrontEnd, blows: Sequence[np.ndarray]
) -> SourcePower:
    """Spread one of `blows`, (time, geophone), along a line, at a random speed and distance."""
    blow = blows[int(rng.integers(len(blows)))]
    geophone_count = blow.shape[1]
    fade_out = np.minimum(1, np.linspace(3, 0, len(blow)))[:, None]
    distances_cells = np.abs(np.arange(SOURCE_CELLS) - SOURCE_CELLS // 2)
    geophones = np.rint(rng.integers(4) + distances_cells * rng.uniform(0.7, 2)).astype(int)
    # The signal fades beyond the last geophone.
    gains = 0.6 ** np.maximum(0, geophones - geophone_count + 1)
    clip = (blow - blow.mean(axis=0)).take(geophones, axis=1, mode="clip") * fade_out * gains

    rate_hz = 50 * round(SOURCE_RATE_HZ * sample_log_uniform(rng, 0.7, 1.6) / 50)
    signal = _repeat_at_blow_times([clip / np.abs(clip).max()] * len(BLOW_TIMES_S), rate_hz)
    return measure_source(front_end, "blow", signal, rate_hz, front_end.cell_m)


def _measure_fibre_source(
    kind: str, rng: np.random.Generator, front_end: PerimeterFrontEnd, clips: Sequence[np.ndarray]
) -> SourcePower:
    """Assemble a source of `kind` from random `clips`, at a random offset within a cell."""
    if kind == "blow":
        indices = rng.integers(len(clips), size=len(BLOW_TIMES_S))
        signal = _repeat_at_blow_times([clips[index] for index in indices], SOURCE_RATE_HZ)
    else:
        indices = rng.integers(len(clips), size=FIBRE_MACHINE_S * SOURCE_RATE_HZ // len(clips[0]))
        signal = LineSignal(np.concatenate([clips[index] for index in indices]), np.empty(0))

    cell_channels = front_end.count_cell_channels(FIBRE_SPACING_M)
    offset = int(rng.integers(cell_channels))
    waveforms = np.pad(signal.waveforms, ((0, 0), (offset, cell_channels - offset)))
    source = measure_source(
        front_end, kind, signal._replace(waveforms=waveforms), SOURCE_RATE_HZ, FIBRE_SPACING_M
    )

    peak_cell = int(source.power.sum(axis=(0, 1)).argmax())
    padding_cells = SOURCE_CELLS // 2 - peak_cell
    cell_padding = (padding_cells, SOURCE_CELLS - source.power.shape[2] - padding_cells)
    power = np.pad(source.power, ((0, 0), (0, 0), cell_padding), constant_values=MIN_POWER)
    return replace(source, power=power, is_narrow=True)
