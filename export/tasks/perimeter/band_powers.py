"""The band powers from which training strips are mixed, and the functions that measure them.

The powers of uncorrelated signals add, so mixing powers costs a fraction of mixing waveforms. Power
arrays have shape (frame, group, cell), and are computed by the front end that detection uses. The
weighted sum of the groups (see `compute_band_weights`) is the in-band power. An in-band power of 1
is the median noise of a line. A group that lies above a recording's Nyquist frequency has power 0.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from edge.dsp import screen
from edge.dsp.stft import DB_PER_LN_POWER
from edge.front_ends.framer import iter_window_batches
from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.scan.pool import map_in_forked_processes
from export.progress import create_progress_bar

# The size of a strip, which is one training example.
STRIP_CELLS = 48
STRIP_HOPS = 112
# The duration of a simulated background or road.
BACKGROUND_S = 150

ResultT = TypeVar("ResultT")


def convert_db_to_gain(level_db: np.ndarray | float) -> np.ndarray:
    """Convert `level_db` to a float32 gain of power, not of amplitude."""
    return np.exp(np.asarray(level_db, np.float32) / DB_PER_LN_POWER)


def compute_frame_duration_s(front_end: PerimeterFrontEnd) -> float:
    """Return the duration of one frame of `front_end`, in seconds."""
    return front_end.hop_s / front_end.hop_frames


def compute_centre_frequencies_hz(front_end: PerimeterFrontEnd) -> np.ndarray:
    """Return the geometric centre of each group of `front_end`, with shape (group,)."""
    band_count = 2**front_end.level
    lower_edges = [*front_end.group_edges[:-1], band_count // 4, band_count // 2]
    upper_edges = [*front_end.group_edges[1:], band_count // 2, band_count]
    centre_bands = np.sqrt(np.multiply(lower_edges, upper_edges))[: front_end.group_count]
    return centre_bands * front_end.rate_hz / 2 / band_count


def count_frame_coefficients(front_end: PerimeterFrontEnd) -> np.ndarray:
    """Return the number of coefficients of one channel in a frame of each group, (group,)."""
    band_counts = np.diff(front_end.group_edges) * front_end.frame_coefficients
    octave_count = front_end.hop_samples // front_end.hop_frames // screen.OCTAVE_STRIDE_SAMPLES
    return np.append(band_counts, [octave_count] * 2)[: front_end.group_count]


def compute_group_weights(front_end: PerimeterFrontEnd) -> np.ndarray:
    """Return the weights, (group,), that convert each group's power to the signal's mean square.

    The front end transforms the first difference of the signal. Each weight therefore inverts the
    power gain of differencing at the centre frequency of its group.
    """
    cycles_per_sample = compute_centre_frequencies_hz(front_end) / front_end.rate_hz
    frame_samples = front_end.hop_samples / front_end.hop_frames
    return ((2 * np.sin(np.pi * cycles_per_sample)) ** -2 / frame_samples).astype(np.float32)


def compute_band_weights(front_end: PerimeterFrontEnd) -> np.ndarray:
    """Return `compute_group_weights`, with zero for the upper octaves, which a feed may lack."""
    weights = compute_group_weights(front_end)
    weights[front_end.band_group_count :] = 0
    return weights


def compute_median_power(front_end: PerimeterFrontEnd, power: np.ndarray) -> np.ndarray:
    """Return each cell's median in-band power, from every fifth frame of `power`.

    `power` has shape (frame, group, cell). The result is NaN for a cell that has no valid frame.
    """
    # NaN sorts last, so the valid frames of each cell come first.
    sorted_power = np.sort(compute_band_weights(front_end) @ power[::5], axis=0)
    valid_counts = np.count_nonzero(~np.isnan(sorted_power), axis=0)
    return sorted_power[valid_counts // 2, np.arange(sorted_power.shape[1])]


def compute_median_group_power(power: np.ndarray) -> np.ndarray:
    """Return the median, (group, cell), of every sixteenth frame of `power`, which may be NaN."""
    return np.sort(power[::16], axis=0)[len(power) // 32]


def iter_hop_levels(
    front_end: PerimeterFrontEnd,
    blocks: Iterable[np.ndarray],
    rate_hz: float,
    spacing_m: float | None,
) -> Iterator[np.ndarray]:
    """Yield each hop's levels in dB, (view, frame, group, cell), up to the last sample.

    `blocks` are consecutive arrays of samples with shape (time, channel). Only the groups that the
    network receives are included.
    """
    for batch in iter_window_batches(front_end, blocks, rate_hz, spacing_m):
        yield from batch.windows.compute_all_features()[:, :, :, : front_end.group_count]


def compute_hop_levels(
    front_end: PerimeterFrontEnd, samples: np.ndarray, rate_hz: float, spacing_m: float | None
) -> np.ndarray:
    """Return the levels in dB of `samples`, (time, channel), as (hop, view, frame, group, cell)."""
    return np.array(list(iter_hop_levels(front_end, [samples], rate_hz, spacing_m)))


def simulate_in_parallel(
    simulate: Callable[..., ResultT], progress_unit: str, *argument_lists: Sequence[Any]
) -> list[ResultT]:
    """Return `list(map(simulate, *argument_lists))`, computed on all cores with a progress bar."""
    calls = list(zip(*argument_lists, strict=True))
    results = map_in_forked_processes(lambda arguments: simulate(*arguments), calls)
    return list(create_progress_bar(results, "simulating", len(calls), unit=progress_unit))
