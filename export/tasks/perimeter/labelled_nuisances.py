"""Extraction of a site's labelled nuisances from alarm clips, for mixing into any background.

Unlike simulated sources, these nuisances are neither mirrored nor given a random spectral tilt.
Their spectrum and spatial profile are all that distinguishes them from a similar threat at the same
position.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calibration.data.labels import LabelledFile
from edge.dsp.stft import DB_PER_LN_POWER
from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.recordings.clip import read_clip
from edge.recordings.recording import Recording
from export.tasks.perimeter.band_powers import (
    STRIP_CELLS,
    STRIP_HOPS,
    compute_band_weights,
    convert_db_to_gain,
    iter_hop_levels,
)

# A nuisance includes this many cells on each side of its centre.
RADIUS_CELLS = 8
# Nuisances whose centres are at most this far apart are attributed to the same source.
SAME_SOURCE_RADIUS_CELLS = 3
# In this many hops at each end of a clip, the wavelet filters are only partly filled.
PARTIAL_HOPS = 2
# This many hops at the start of a clip precede its alarm, and so contain only the background.
PRE_ALARM_HOPS = 6
# The standard deviation of the random gain that is applied to each rendered nuisance.
LEVEL_STD_DB = 4.0
# The spatial profile is estimated from the frames whose power is at or above this quantile.
HIGH_LEVEL_QUANTILE = 0.85
# The profile is this quantile over those frames. A passing vehicle can only add power to a cell, so
# a low quantile excludes it.
SPATIAL_PROFILE_QUANTILE = 0.4
# A frame is set to zero unless its in-band power exceeds this multiple of the background's median.
MIN_DETECTABLE_POWER = 2.0
# The ranges of the length of a rendered event, and of the fragments from which it may be assembled.
EVENT_FRAME_RANGE = (60, 500)
FRAGMENT_FRAME_RANGE = (8, 40)
# The probability that an event is assembled from fragments, instead of from whole clips.
FRAGMENTATION_PROBABILITY = 0.6


class LabelledNuisance(NamedTuple):
    """The signal of one alarm that an operator labelled as a nuisance."""

    power: np.ndarray
    """The power that it adds to a background whose median in-band power is 1.

    The shape is (frame, group, cell), with `RADIUS_CELLS` cells on each side of its centre.
    """
    channel: int
    """The first channel of its centre cell, in the line's channel numbers."""
    cell_channels: int
    """The number of the line's channels in each cell."""
    line_channel_count: int

    @property
    def channel_range(self) -> tuple[int, int]:
        """The first and last channels of the line that are within `RADIUS_CELLS` of `channel`."""
        radius_channels = RADIUS_CELLS * self.cell_channels
        first_channel = max(0, self.channel - radius_channels)
        last_channel = min(self.channel + radius_channels, self.line_channel_count - 1)
        return first_channel, last_channel


def extract_nuisances(
    files: Sequence[LabelledFile], front_end: PerimeterFrontEnd, default_channel_count: int | None
) -> list[LabelledNuisance]:
    """Extract one nuisance from each alarm clip that is long enough.

    Args:
        files: The clips of alarms that were labelled as nuisances.
        front_end: The front end that computes the powers.
        default_channel_count: The line's channel count, for clips from earlier releases that do not
            store it. If it is None, the line is assumed to end at the clip's last channel.

    Returns:
        The nuisances whose line has the same channel count as that of the last one.
    """
    nuisances = []
    for file in files:
        nuisance = _extract_nuisance(file.open_recording(None), front_end, default_channel_count)
        if nuisance is not None:
            nuisances.append(nuisance)
    return [
        nuisance
        for nuisance in nuisances
        if nuisance.line_channel_count == nuisances[-1].line_channel_count
    ]


def _extract_nuisance(
    clip: Recording, front_end: PerimeterFrontEnd, default_channel_count: int | None
) -> LabelledNuisance | None:
    """Return the nuisance in `clip`, or None if the clip is too short."""
    hop_levels = iter_hop_levels(front_end, clip.iter_blocks(), clip.rate_hz, clip.spacing_m)
    levels_db = np.array([hop_db[0] for hop_db in hop_levels])
    if len(levels_db) <= PRE_ALARM_HOPS + 2 * PARTIAL_HOPS:
        return None
    band_weights = compute_band_weights(front_end)
    excess_power = _compute_excess_power(levels_db, band_weights)

    cell_channels = front_end.count_cell_channels(clip.spacing_m)
    alarm_channel = read_clip(clip.path).alarm_channel
    if alarm_channel is None:
        centre_cell = int(np.quantile(band_weights @ excess_power, 0.9, axis=0).argmax())
    else:
        centre_cell = (alarm_channel - clip.first_channel) // clip.channel_step // cell_channels

    # After this padding, `centre_cell` is the index of the first cell within the radius.
    padded_power = np.pad(excess_power, ((0, 0), (0, 0), (RADIUS_CELLS, RADIUS_CELLS)))
    local_power = padded_power[:, :, centre_cell:][:, :, : 2 * RADIUS_CELLS + 1]
    line_channel_count = (
        clip.line_channel_count or default_channel_count or clip.full_line_info.channel_count
    )
    return LabelledNuisance(
        power=_extract_central_source(local_power, band_weights),
        channel=clip.to_line_channel(centre_cell * cell_channels),
        cell_channels=cell_channels * clip.channel_step,
        line_channel_count=line_channel_count,
    )


def _compute_excess_power(levels_db: np.ndarray, band_weights: np.ndarray) -> np.ndarray:
    """Subtract the pre-alarm background from a clip's `levels_db`, (hop, frame, group, cell).

    Returns:
        The remaining power, (frame, group, cell), relative to each cell's median in-band power
        before the alarm. It is zero in a cell that has no data before the alarm.
    """
    power = np.nan_to_num(np.exp((levels_db - np.nanmax(levels_db)) / DB_PER_LN_POWER))
    pre_alarm_power = power[PARTIAL_HOPS:PRE_ALARM_HOPS].reshape(-1, *power.shape[2:])
    alarm_power = power[PRE_ALARM_HOPS:-PARTIAL_HOPS].reshape(-1, *power.shape[2:])

    median_power = np.median(band_weights @ pre_alarm_power, axis=0)
    excess_power = np.maximum(0, alarm_power - np.median(pre_alarm_power, axis=0))
    return excess_power / np.where(median_power, median_power, np.inf)


def _extract_central_source(power: np.ndarray, band_weights: np.ndarray) -> np.ndarray:
    """Approximate `power`, (frame, group, cell), as a single source at its centre.

    The result is the power of the middle three cells over time, multiplied by the spatial profile
    of the highest-level frames. Without this step, the clip's noise and traffic would be mixed in
    too, and the network would learn to recognise the nuisance by those.
    """
    centre_power = power[:, :, RADIUS_CELLS - 1 : RADIUS_CELLS + 2].sum(axis=2, keepdims=True)
    in_band_power = centre_power[..., 0] @ band_weights
    is_high_level = in_band_power >= np.quantile(in_band_power, HIGH_LEVEL_QUANTILE)
    frame_profiles = power[is_high_level] / (centre_power[is_high_level] + 1e-9)
    spatial_profile = np.quantile(frame_profiles, SPATIAL_PROFILE_QUANTILE, axis=0)

    is_detectable = in_band_power > MIN_DETECTABLE_POWER
    return (centre_power * spatial_profile * is_detectable[:, None, None]).astype(np.float32)


def render_nuisance(
    rng: np.random.Generator, nuisances: Sequence[LabelledNuisance], frame_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Render one event from `nuisances` at a random time and cell of a strip of `frame_count`.

    Returns:
        The event's power, with shape (frame, group, cell), and a mask with shape (hop, cell). The
        mask extends to the end of the strip, because the event can remain in the network's
        streaming state.
    """
    event_power = _assemble_event(rng, nuisances)
    start_frame = rng.integers(frame_count // 16, 3 * frame_count // 4)
    centre_cell = rng.integers(STRIP_CELLS)
    event_power = event_power[: frame_count - start_frame]

    event_frame_count, group_count, event_cell_count = event_power.shape
    frames = slice(start_frame, start_frame + event_frame_count)
    padded_shape = (frame_count, group_count, STRIP_CELLS + 2 * RADIUS_CELLS)
    padded_power = np.zeros(padded_shape, np.float32)
    padded_power[frames, :, centre_cell : centre_cell + event_cell_count] = event_power
    gain = convert_db_to_gain(rng.normal(0, LEVEL_STD_DB))
    power = padded_power[:, :, RADIUS_CELLS:-RADIUS_CELLS] * gain

    start_hop = start_frame * STRIP_HOPS // frame_count
    masked_cells = slice(max(0, centre_cell - RADIUS_CELLS), centre_cell + RADIUS_CELLS + 1)
    nuisance_mask = np.zeros((STRIP_HOPS, STRIP_CELLS), bool)
    nuisance_mask[start_hop:, masked_cells] = True
    return power, nuisance_mask


def _assemble_event(rng: np.random.Generator, nuisances: Sequence[LabelledNuisance]) -> np.ndarray:
    """Concatenate random parts of the `nuisances` of one source into a power of random length.

    The parts are recombined because the source's next occurrence will have a different rhythm.
    """
    reference = nuisances[int(rng.integers(len(nuisances)))]
    radius_channels = SAME_SOURCE_RADIUS_CELLS * reference.cell_channels
    nearby_nuisances = [
        nuisance
        for nuisance in nuisances
        if abs(nuisance.channel - reference.channel) <= radius_channels
    ]
    event_frame_count = rng.integers(*EVENT_FRAME_RANGE)
    is_fragmented = rng.random() < FRAGMENTATION_PROBABILITY

    parts: list[np.ndarray] = []
    while sum(len(part) for part in parts) < event_frame_count:
        nuisance = nearby_nuisances[rng.integers(len(nearby_nuisances))]
        offset_cells = (nuisance.channel - reference.channel) // nuisance.cell_channels
        padded_power = np.pad(nuisance.power, ((0, 0), (0, 0), (RADIUS_CELLS, RADIUS_CELLS)))
        power = np.roll(padded_power, offset_cells, axis=2)[:, :, RADIUS_CELLS:-RADIUS_CELLS]
        start_frame = rng.integers(len(power))
        stop_frame = start_frame + rng.integers(*FRAGMENT_FRAME_RANGE)
        parts.append(power[start_frame:stop_frame] if is_fragmented else power)
    return np.concatenate(parts)[:event_frame_count]
