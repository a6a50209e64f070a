"""The band powers of the backgrounds on which training strips are mixed.

A background is a simulated line without any events, or a segment of a threat-free recording. Its
power has shape (frame, group, cell), and is relative to each cell's median in-band power.
"""

import heapq
import logging
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from calibration.data.background import Background
from edge.core.errors import DataError
from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.simulate.ground import sample_log_uniform
from edge.simulate.line import Line
from export.tasks.perimeter.band_powers import (
    BACKGROUND_S,
    STRIP_CELLS,
    STRIP_HOPS,
    compute_band_weights,
    compute_hop_levels,
    compute_median_power,
    convert_db_to_gain,
    iter_hop_levels,
    simulate_in_parallel,
)

# Simulated sites cycle through these channel spacings.
SITE_SPACINGS_M = (5.0, 1.6, 5.0, 2.5, 5.0, 1.6, 5.0, 1.25)
# The fraction of simulated sites that lose packets, and the sample rate of those sites.
LOSSY_SITE_FRACTION = 0.2
LOSSY_RATE_HZ = 1000
# This fraction of all sites has a lower rate, which covers only part of the highest group.
RESAMPLED_SITE_FRACTION = 0.35
RESAMPLED_RATE_RATIO = 0.625
# This fraction of all sites has the lowest rate that the front end accepts.
MIN_RATE_SITE_FRACTION = 0.18
# Memory limits for a recorded background, in array elements: the segments that are retained for
# training, and the levels that are buffered while those segments are selected.
MAX_RETAINED_VALUES = 100_000_000
MAX_BUFFERED_VALUES = 60_000_000
# The maximum width of a segment of a recorded background.
SEGMENT_CELLS = 96

log = logging.getLogger(__name__)


def convert_to_background_power(front_end: PerimeterFrontEnd, levels_db: np.ndarray) -> np.ndarray:
    """Convert `levels_db`, (hop, frame, group, cell), to power relative to each cell's median.

    Two hops are discarded at each end, where the wavelet filters are only partly filled.
    """
    levels_db = levels_db[2:-2].reshape(-1, *levels_db.shape[2:])
    peak_db = np.fmax.reduce(levels_db, axis=(0, 1))
    power = convert_db_to_gain(levels_db - peak_db)
    return power / compute_median_power(front_end, power)


def simulate_backgrounds(
    rng: np.random.Generator, front_end: PerimeterFrontEnd, site_count: int
) -> list[np.ndarray]:
    """Return the power, (frame, group, cell), of `site_count` simulated lines without any events.

    Some of the lines lose packets, and some retain their laser noise.
    """
    spacings_m = np.resize(SITE_SPACINGS_M, site_count).tolist()
    simulate_site = partial(_simulate_background, front_end)
    return simulate_in_parallel(simulate_site, "site", spacings_m, rng.spawn(site_count))


def _simulate_background(
    front_end: PerimeterFrontEnd, spacing_m: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the power of one simulated line of `STRIP_CELLS` cells."""
    # Only half of the sites have the first spacing, so their probability of loss is doubled.
    is_lossy = rng.random() < 2 * LOSSY_SITE_FRACTION and spacing_m == SITE_SPACINGS_M[0]
    channel_count = STRIP_CELLS * front_end.count_cell_channels(spacing_m)
    rate_hz = LOSSY_RATE_HZ if is_lossy else front_end.min_storage_rate_hz
    rate_draw = rng.random()
    if rate_draw < MIN_RATE_SITE_FRACTION:
        rate_hz = front_end.min_rate_hz
    elif rate_draw < MIN_RATE_SITE_FRACTION + RESAMPLED_SITE_FRACTION:
        rate_hz = max(front_end.min_rate_hz, RESAMPLED_RATE_RATIO * rate_hz)
    line = Line(channel_count, spacing_m, rate_hz, seed=int(rng.integers(1 << 62)))
    samples = line.scene(BACKGROUND_S).samples()
    if is_lossy:
        samples = samples.astype(np.float32)
        _drop_random_packets(rng, samples)

    levels_db = compute_hop_levels(front_end, samples, rate_hz, spacing_m)
    # The last view retains the laser noise, and the first has it removed.
    view_index = -1 if rng.random() < 0.2 else 0
    return convert_to_background_power(front_end, levels_db[:, view_index])


def _drop_random_packets(rng: np.random.Generator, samples: np.ndarray) -> None:
    """Set random packets of `samples`, (time, channel), to NaN in place.

    The loss starts at a random time. It affects either all channels or a random range of them.
    """
    sample_count, channel_count = samples.shape
    packet_samples = int(sample_log_uniform(rng, 1, 100))
    packet_count = sample_count // packet_samples + 1
    is_lost = rng.random(packet_count) < sample_log_uniform(rng, 0.003, 0.2)
    is_lost[: int(rng.uniform(0, 0.6) * packet_count)] = False

    # Each lost packet has one of up to 20 ranges of channels.
    range_count = rng.choice([1, 20])
    first_channels = np.maximum(0, rng.integers(-channel_count, channel_count - 8, range_count))
    stop_channels = first_channels + rng.integers(4, 2 * channel_count, range_count)
    for packet_index in np.flatnonzero(is_lost):
        range_index = packet_index % range_count
        channels = slice(first_channels[range_index], stop_channels[range_index])
        samples[packet_index * packet_samples :][:packet_samples, channels] = np.nan


def extract_recorded_backgrounds(
    rng: np.random.Generator, front_end: PerimeterFrontEnd, background: Background
) -> list[np.ndarray]:
    """Return the power, (frame, group, cell), of segments of a site's recorded `background`.

    All segments are returned if they fit in `MAX_RETAINED_VALUES`. Otherwise, half of that limit is
    filled with the most active segments, and half with a random sample of the others.

    Raises:
        DataError: All the samples of `background` are constant or NaN.
    """
    # Both lists are min-heaps of (priority, segment index, power). The index resolves ties, so that
    # arrays are never compared.
    active_heap: list[tuple[float, int, np.ndarray]] = []
    random_heap: list[tuple[float, int, np.ndarray]] = []
    band_weights = compute_band_weights(front_end)
    for segment_index, power in enumerate(_iter_background_segments(front_end, background)):
        # A frame of a cell is active if it is more than 10 dB above the cell's median.
        activity = np.count_nonzero(band_weights @ power > 10) / power.size
        heap_capacity = max(1, MAX_RETAINED_VALUES // 2 // power.size)
        heapq.heappush(active_heap, (activity, segment_index, power))
        if len(active_heap) > heap_capacity:
            # The least active segment moves to the other heap, with a random priority.
            heapq.heappush(random_heap, (rng.random(), *heapq.heappop(active_heap)[1:]))
        if len(random_heap) > heap_capacity:
            heapq.heappop(random_heap)
    if not active_heap:
        raise DataError(
            "--background has no signal: its samples are all constant or NaN; expected a "
            "recording of the line's noise"
        )

    segments = [power for _, _, power in active_heap + random_heap]
    total_count = segment_index + 1
    if len(segments) < total_count:
        log.info("training on %d of the background's %d segments", len(segments), total_count)
    return segments


def _iter_background_segments(
    front_end: PerimeterFrontEnd, background: Background
) -> Iterator[np.ndarray]:
    """Split `background` by time and by cell, and yield the power of each segment that has data.

    Each time interval fits in `MAX_BUFFERED_VALUES`, unless it would then be shorter than a strip.
    """
    line_info = background.info
    cell_channels = front_end.count_cell_channels(line_info.spacing_m)
    cell_count = math.ceil(line_info.channel_count / cell_channels)
    hop_count = int(background.duration_s / front_end.compute_hop_s(line_info.rate_hz))
    value_count = hop_count * front_end.hop_frames * front_end.group_count * cell_count
    required_interval_count = math.ceil(value_count / MAX_BUFFERED_VALUES)
    interval_count = max(1, min(required_interval_count, hop_count // STRIP_HOPS))
    cell_range_count = math.ceil(cell_count / SEGMENT_CELLS)

    hop_levels = iter_hop_levels(
        front_end, background.iter_blocks(), line_info.rate_hz, line_info.spacing_m
    )
    for _ in range(interval_count):
        interval_db = np.array([next(hop_levels)[0] for _ in range(hop_count // interval_count)])
        for segment_db in np.array_split(interval_db, cell_range_count, axis=3):
            power = convert_to_background_power(front_end, segment_db)
            if not np.isnan(power).all():
                yield power
