"""Builds the API's JSON views of the site, the live signal and the history.

Each view is reduced to about the resolution of a screen, so that its size does not grow with the
length of the line. page/api-types.js describes the fields that the page reads.
"""

import base64
import math
import time
import warnings
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import numpy as np

from edge.core.errors import StateError
from edge.core.records import Record
from edge.dsp.levels import MAX_FRAME_SAMPLES, compute_spectrogram_db, pool_maxima
from edge.outputs.interface import SiteView, StreamView
from edge.site.channel_map import NO_ZONE, ChannelMap
from edge.site.local_time import get_time_zone
from edge.site.route import Route
from edge.storage.history_report import find_nearest_layout
from edge.storage.history_view import HistoryView
from edge.storage.waterfall import MAX_LEVEL_DB, MIN_LEVEL_DB, quantise_levels

MAX_ROUTE_POINTS = 1500
TRACE_POINT_COUNT = 200
SPECTROGRAM_COLUMN_COUNT = 240
SPECTROGRAM_ROW_COUNT = 65
SPECTROGRAM_RANGE_DB = (-3.0, 25.0)
MARGIN_RANGE_LOGITS = (-4.0, 4.0)
"""The range of the history's score image, relative to the alarm threshold."""
MAX_NEAR_MISSES = 20
MAX_NOISE_SCALE_FRACTION = 0.3
"""The largest fraction of a trace's full scale that the median amplitude can occupy."""


def encode_image(pixels: np.ndarray) -> Record:
    """Encode the uint8 array `pixels`, with shape (height, width), as base64 in row-major order."""
    height, width = pixels.shape
    return {"width": width, "height": height, "bytes": base64.b64encode(pixels.tobytes()).decode()}


def build_site_view(view: SiteView, state_directory: Path) -> Record:
    """Build the response of `GET site`.

    If `view` has no stream, the geometry is that of the latest history in `state_directory`.
    """
    loaded_site = view.site
    site = loaded_site.settings
    manifests = loaded_site.manifests
    stream = view.stream

    models = [
        {
            "name": manifest.name,
            "id": model_id,
            "trained_on": manifest.trained_on.data,
            "simulated": manifest.trained_on.simulated,
            "has_gate": manifest.gate_threshold is not None,
        }
        for manifest, model_id in zip(manifests, loaded_site.model_ids, strict=True)
    ]
    if stream:
        geometry = _describe_stream_geometry(stream.channel_map)
    else:
        geometry = _read_stored_geometry(state_directory)

    landmarks = loaded_site.route.landmarks if loaded_site.route else ()
    return {
        "name": site.name,
        "time_zone": site.time_zone,
        # An ISO 8601 timestamp ends with the six characters of its offset, such as "+01:00".
        "utc_offset": datetime.now(get_time_zone(site)).isoformat()[-6:],
        "is_line": any(manifest.tracking.is_line for manifest in manifests),
        "has_feed": stream is not None,
        "rate_hz": stream.source.rate_hz if stream else None,
        **geometry,
        "labels": loaded_site.labels,
        "models": models,
        "zones": [zone.name for zone in site.zones],
        "sensors": site.sensors,
        "route": _decimate_route(loaded_site.route) if loaded_site.route else None,
        "landmarks": [landmark._asdict() for landmark in landmarks],
    }


def _decimate_route(route: Route) -> list[list[float]]:
    """Return up to `MAX_ROUTE_POINTS` vertices, each as [longitude, latitude, position_m]."""
    point_count = len(route.positions_m)
    indices = np.linspace(0, point_count - 1, min(point_count, MAX_ROUTE_POINTS)).astype(int)
    columns = (route.longitudes, route.latitudes, route.positions_m)
    return np.column_stack(columns)[indices].round(6).tolist()


def _describe_stream_geometry(channel_map: ChannelMap) -> Record:
    positions_m = channel_map.positions_m
    knots = _find_position_knots(np.arange(len(positions_m)), positions_m, tolerance_m=1e-6)
    zone_names = [zone.name for zone in channel_map.site.zones]
    return {
        "channels": len(positions_m),
        "spacing_m": channel_map.spacing_m,
        "zone_runs": _find_zone_ranges(zone_names, channel_map.zone_indices),
        "positions": knots if channel_map.spacing_m else None,
    }


def _read_stored_geometry(state_directory: Path) -> Record:
    try:
        layout = find_nearest_layout(state_directory, (time.time(), math.inf))
    except StateError:
        return {"channels": 0, "spacing_m": None, "zone_runs": [], "positions": None}
    # The stored positions are float32, whose rounding errors must not become knots.
    knots = _find_position_knots(layout.middle_channels, layout.positions_m, tolerance_m=0.05)
    zone_indices = layout.zone_indices.repeat(layout.channel_step)[: layout.channels]
    return {
        "channels": layout.channels,
        "spacing_m": layout.spacing_m,
        "zone_runs": _find_zone_ranges(layout.zones, zone_indices),
        "positions": knots if layout.spacing_m else None,
    }


def _find_zone_ranges(zone_names: Sequence[str], zone_indices: np.ndarray) -> list[Record]:
    """Find each range of consecutive channels that have the same index into `zone_names`."""
    boundaries = (np.flatnonzero(np.diff(zone_indices)) + 1).tolist()
    return [
        {"name": zone_names[zone_indices[first_channel]], "first": first_channel, "stop": stop}
        for first_channel, stop in pairwise([0, *boundaries, len(zone_indices)])
        if zone_indices[first_channel] != NO_ZONE
    ]


def _find_position_knots(
    channels: np.ndarray, positions_m: np.ndarray, tolerance_m: float
) -> list[list[float]]:
    """Find the pairs of `channels` and `positions_m` between which the position is linear."""
    interior_indices = np.flatnonzero(np.abs(np.diff(positions_m, 2)) > tolerance_m) + 1
    indices = (0, *interior_indices, len(positions_m) - 1)
    return [[int(channels[index]), float(positions_m[index])] for index in indices]


def build_waterfall_view(stream: StreamView, channels: range, width: int, after_row: int) -> Record:
    """Build the response of `GET waterfall` for the live stream.

    Args:
        stream: The current stream, which must have a waterfall.
        channels: The channels to include.
        width: The maximum number of columns. Each column is the maximum of its channels.
        after_row: The `rows` value of the previous response, or 0. Only newer rows are included.

    Returns:
        The image of the levels, oldest row first, with the total number of rows so far and the Unix
        time at which the newest row ends.
    """
    waterfall = stream.waterfall
    assert waterfall is not None
    row_count, until_s, pixels = waterfall.read_rows(
        after_row, slice(channels.start, channels.stop), width
    )
    return {
        "rows": row_count,
        "row_s": waterfall.row_s,
        "span_s": waterfall.span_s,
        "until_s": until_s,
        "range_db": (MIN_LEVEL_DB, MAX_LEVEL_DB),
        "image": encode_image(pixels),
    }


def build_history_view(
    state_directory: Path, span_s: tuple[float, float], channels: range, max_shape: tuple[int, int]
) -> Record:
    """Build the response of `GET waterfall` for an interval of the stored history.

    Args:
        state_directory: The directory that contains the history.
        span_s: The start and the end of the interval, in Unix seconds.
        channels: The channels to include. The range is clipped to those that the history has.
        max_shape: The maximum (row, column) size of the images. The history's resolution also
            limits them, to two rows for each stored row and one column for each channel.

    Returns:
        Images of the levels, the scores and the disarmed zones, oldest row first, and the near
        misses.

    Raises:
        StateError: No history is stored, or it has none of `channels`.
    """
    layout = find_nearest_layout(state_directory, span_s)
    stored_channels = range(layout.channels)[channels.start : channels.stop]
    if not stored_channels:
        raise StateError(
            f"channel {channels.start} is out of range; the history has {layout.channels} "
            "channel(s)"
        )

    since_s, until_s = span_s
    max_row_count, max_column_count = max_shape
    view = HistoryView(
        state_directory=state_directory,
        span_s=span_s,
        channels=stored_channels,
        row_count=min(max_row_count, math.ceil(2 * (until_s - since_s) / layout.row_s)),
        max_column_count=max_column_count,
    )
    # NaN marks an unmonitored pixel, so a monitored pixel that has no score gets the lowest value.
    margins = np.where(np.isnan(view.levels_db), np.nan, np.nan_to_num(view.margins, nan=-np.inf))
    disarmed_image = None
    if view.is_disarmed.any():
        disarmed_image = encode_image(view.is_disarmed.astype(np.uint8))

    return {
        "since_s": since_s,
        "until_s": until_s,
        "row_s": view.row_s,
        "first": stored_channels.start,
        "stop": stored_channels.stop,
        "range_db": (MIN_LEVEL_DB, MAX_LEVEL_DB),
        "range_logits": MARGIN_RANGE_LOGITS,
        "image": encode_image(quantise_levels(view.levels_db, MIN_LEVEL_DB, MAX_LEVEL_DB)),
        "scores": encode_image(quantise_levels(margins, *MARGIN_RANGE_LOGITS)),
        "disarmed": disarmed_image,
        "near_misses": view.find_near_misses()[:MAX_NEAR_MISSES],
    }


def build_signal_view(
    stream: StreamView, trace_channels: range, spectrogram_channel: int, duration_s: float
) -> Record | None:
    """Build the response of `GET signal` from the newest samples in the stream's buffer.

    Args:
        stream: The current stream.
        trace_channels: The channels to return as trace envelopes.
        spectrogram_channel: The channel to return as a spectrogram.
        duration_s: The duration to include. It is reduced to what the buffer contains.

    Returns:
        The traces and the spectrogram, or None if there is no buffer or it has too few samples.
    """
    buffer = stream.buffer
    if buffer is None:
        return None
    stop_row, until_s = buffer.stop_row_and_time
    channel_step = buffer.channel_step
    start_row = max(buffer.safe_start_row, stop_row - round(duration_s * buffer.rate_hz))
    if stop_row - start_row < max(TRACE_POINT_COUNT, 2 * MAX_FRAME_SAMPLES):
        return None

    trace_columns = slice(
        trace_channels.start // channel_step, math.ceil(trace_channels.stop / channel_step)
    )
    trace_samples = buffer.read_rows(start_row, stop_row, trace_columns)
    column = spectrogram_channel // channel_step
    (spectrogram_signal,) = buffer.read_rows(start_row, stop_row, slice(column, column + 1)).T
    return {
        "duration_s": (stop_row - start_row) / buffer.rate_hz,
        "until_s": until_s,
        "rate_hz": buffer.rate_hz,
        "traces": compute_trace_envelopes(trace_samples),
        "spectrogram": render_spectrogram(spectrogram_signal, buffer.rate_hz),
    }


def compute_trace_envelopes(samples: np.ndarray) -> list[list[list[int]]]:
    """Compute each channel's maximum and minimum in `TRACE_POINT_COUNT` equal time intervals.

    Each channel is centred on its median. All channels share one scale, on which noise alone stays
    within about `MAX_NOISE_SCALE_FRACTION` of the full scale.

    Args:
        samples: The samples, with shape (time, channel).

    Returns:
        Percentages of the full scale, from -100 to 100, with shape (channel, 2, point). The second
        axis is the maxima and then the minima.
    """
    interval_starts = np.arange(TRACE_POINT_COUNT) * len(samples) // TRACE_POINT_COUNT
    maxima = np.fmax.reduceat(samples, interval_starts).astype(float)
    minima = np.fmin.reduceat(samples, interval_starts).astype(float)
    with warnings.catch_warnings():
        # nanmedian warns about a channel whose samples are all NaN.
        warnings.simplefilter("ignore", RuntimeWarning)
        centres = np.nanmedian(maxima + minima, axis=0) / 2
        envelopes = np.nan_to_num([maxima, minima] - centres)

    amplitudes = np.abs(envelopes)
    full_scale = max(amplitudes.max(), np.median(amplitudes) / MAX_NOISE_SCALE_FRACTION) or 1
    return np.rint(100 * envelopes / full_scale).astype(int).transpose(2, 0, 1).tolist()


def render_spectrogram(signal: np.ndarray, rate_hz: float) -> Record:
    """Render `signal`, with shape (time,) and sample rate `rate_hz`, as an encoded image.

    Time increases from left to right. The top row is the Nyquist frequency, and the bottom is 0 Hz.
    """
    levels_db = compute_spectrogram_db(signal, rate_hz)
    levels_db = pool_maxima(levels_db, SPECTROGRAM_COLUMN_COUNT, axis=0)
    levels_db = pool_maxima(levels_db, SPECTROGRAM_ROW_COUNT, axis=1)
    return encode_image(quantise_levels(levels_db.T[::-1], *SPECTROGRAM_RANGE_DB))
