"""Produces labelled tiles from recordings or from simulated lines.

A tile is a block of time by channels, which is the unit that the wavelet paper classifies. Band
ranking, prefilter fitting and training all read tiles.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calibration.data.labels import BACKGROUND, LabelledFile, Span
from calibration.data.layouts import DataSet
from calibration.data.resampling import iter_resampled_increments
from edge.dsp.increments import Differencer
from edge.dsp.sliding_window import SlidingWindow
from edge.front_ends.base import FrontEnd
from edge.recordings.recording import Recording
from edge.simulate.line import Line

# The paper's tile shape.
TILE_SAMPLES = 6400
TILE_CHANNELS = 128
# The channel spacing of a simulated site, and the number of tiles that it produces.
TILE_SPACING_M = 1.6
TILES_PER_SITE = 20
# A tile takes a span's label if their overlap in time is at least this fraction of the shorter one.
MIN_OVERLAP_FRACTION = 0.5
# The kind of event in each tile of a simulated site, where "" is noise alone. As in the paper, a
# tenth of the tiles contain digging by hand, and the rest contain footsteps or noise.
SIMULATED_KINDS = (
    "hand digging",
    "",
    *("walking", "") * 4,
    "hand digging",
    *("walking", "") * 4,
    "walking",
)


@dataclass(frozen=True)
class Tile:
    """One labelled example."""

    group: str
    """The group of the tile's recording. A data split never divides a group."""
    labels: set[str]
    """The labels of the spans that overlap the tile, or `BACKGROUND` if there are none."""
    increments: np.ndarray
    """The first difference of the samples at the model's rate, with shape (time, channel)."""
    source_rate_hz: float = math.inf
    """The sample rate of the recording before resampling. It is infinite for a simulated tile."""


def iter_recorded_tiles(
    files: Sequence[LabelledFile], front_end: FrontEnd, shape: tuple[int, int], data_set: DataSet
) -> Iterator[Tile]:
    """Divide each file into tiles that do not overlap, and yield them with their labels.

    A tile is skipped if it overlaps a label's spans by less than `MIN_OVERLAP_FRACTION`.

    Args:
        files: The labelled recordings.
        front_end: The front end to whose sample rate the recordings are resampled.
        shape: A tile's sample count at that rate, and its channel count. A tile at the end of the
            line can have fewer channels.
        data_set: Supplies the rate of files that have none, and the spacing for spans in metres.
    """
    sample_count, channel_count = shape
    spacing_m = data_set.spacing_m or 0
    for file in files:
        recording = file.open_validated(
            front_end, sample_count, data_set.rate_hz, data_set.spacing_m
        )
        input_ratio = front_end.compute_input_ratio(recording.rate_hz)
        tile_s = float(sample_count * input_ratio / recording.rate_hz)

        for window_index, window in enumerate(_iter_windows(recording, front_end, sample_count)):
            for first_channel in range(0, recording.channel_count, channel_count):
                stop_channel = first_channel + channel_count
                overlaps = _compute_label_overlaps(
                    file.spans,
                    window_index=window_index,
                    tile_s=tile_s,
                    start_m=first_channel * spacing_m,
                    end_m=(stop_channel - 1) * spacing_m,
                )
                if min(overlaps.values(), default=1) >= MIN_OVERLAP_FRACTION:
                    labels = set(overlaps) or {BACKGROUND}
                    increments = window[:, first_channel:stop_channel]
                    yield Tile(file.group, labels, increments, recording.rate_hz)


def _iter_windows(
    recording: Recording, front_end: FrontEnd, sample_count: int
) -> Iterator[np.ndarray]:
    """Yield consecutive windows of increments at the front end's rate, as (time, channel)."""
    rate_hz = recording.rate_hz
    last_row = recording.read_samples(range(recording.sample_count)[-2:])[-1:]
    padding_blocks = []
    if rate_hz != front_end.rate_hz:
        # The resampler needs later samples, so the last row is repeated to complete the last tile.
        padding_blocks.append(last_row.repeat(round(0.1 * rate_hz), axis=0))

    blocks = itertools.chain(recording.iter_blocks(), padding_blocks)
    sliding_window = SlidingWindow(sample_count, sample_count)
    for increments in iter_resampled_increments(blocks, rate_hz, front_end):
        yield from sliding_window.push(increments)


def _compute_label_overlaps(
    spans: Sequence[Span], window_index: int, tile_s: float, start_m: float, end_m: float
) -> dict[str, float]:
    """Return the total overlap of each label's spans with one tile.

    A span's overlap is a fraction of its duration or of `tile_s`, whichever is shorter. Spans that
    lie outside `start_m` to `end_m` are ignored.
    """
    start_s = window_index * tile_s
    end_s = (window_index + 1) * tile_s
    overlaps: dict[str, float] = {}
    for span in spans:
        overlap_s = min(span.end_s, end_s) - max(span.start_s, start_s)
        if overlap_s > 0 and span.start_m <= end_m and span.end_m >= start_m:
            overlap_fraction = overlap_s / min(tile_s, span.end_s - span.start_s)
            overlaps[span.label] = overlaps.get(span.label, 0.0) + overlap_fraction
    return overlaps


def iter_simulated_tiles(
    seed: int, tile_count: int, rate_hz: float, shape: tuple[int, int]
) -> Iterator[Tile]:
    """Yield simulated tiles of the kinds in `SIMULATED_KINDS`. Each simulated site is one group.

    Args:
        seed: The seed of the sites and their events.
        tile_count: The number of tiles, which is rounded up to a multiple of `TILES_PER_SITE`.
        rate_hz: The sample rate.
        shape: A tile's sample count and channel count.
    """
    sample_count, channel_count = shape
    tile_s = sample_count / rate_hz
    for site_index in range(math.ceil(tile_count / TILES_PER_SITE)):
        rng = np.random.default_rng([seed, site_index])
        line = Line(channel_count, TILE_SPACING_M, rate_hz, seed=int(rng.integers(1 << 62)))
        events_by_tile = {}
        for tile_index, kind in enumerate(SIMULATED_KINDS):
            if kind:
                events_by_tile[tile_index] = line.event(
                    kind,
                    position_m=rng.uniform(0, channel_count - 1) * TILE_SPACING_M,
                    start_s=tile_index * tile_s,
                    length_s=tile_s,
                    level_db=rng.uniform(15, 35),
                )

        differencer = Differencer()
        sliding_window = SlidingWindow(sample_count, sample_count)
        blocks = line.scene(TILES_PER_SITE * tile_s, list(events_by_tile.values())).blocks()
        windows = (window for block in blocks for window in sliding_window.push(differencer(block)))
        for tile_index, window in enumerate(windows):
            label = events_by_tile[tile_index].label if tile_index in events_by_tile else BACKGROUND
            yield Tile(f"simulated-{site_index}", {label}, window)
