"""Plots scanned recordings, for `edge-daemon scan --plot`.

Each recording has a waterfall with its alarms, above a panel of scores.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge.core.errors import DasedgeError
from edge.core.files import write_figure
from edge.core.records import Record
from edge.dsp.levels import subtract_common_mode_db, subtract_median_db
from edge.model.loading import Model
from edge.model.peaks import ScoreCurves
from edge.pipeline.site_context import SiteContext
from edge.plots.common import FIGURE_DPI, LEVEL_RANGE_DB, configure_position_axis, draw_scores
from edge.recordings.concatenation import RecordingPart
from edge.scan.plot_data import MAX_COLUMNS, MAX_ROWS, PlotData, count_waterfall_rows
from edge.scan.scan import Scan
from edge.site.channel_map import ChannelMap

MAX_PLOTTED_STREAMS = 6
# With more alarms than this in one waterfall, they are marked but have no text.
MAX_ANNOTATED_ALARMS = 40


def plot_scan(
    scans: Sequence[Scan],
    alarms: Sequence[Record],
    models: Sequence[Model],
    site_context: SiteContext | None,
    path: Path,
) -> None:
    """Write a plot of the first `MAX_PLOTTED_STREAMS` streams of a scan.

    Args:
        scans: The scan of each of `models`, which has collected `PlotData`.
        alarms: The `end` record of each alarm.
        models: The models whose scores are drawn.
        site_context: The site whose positions and thresholds apply, if any.
        path: The output file, whose suffix selects the format.

    Raises:
        DasedgeError: No stream has `PlotData`.
    """
    streams = scans[0].streams
    plotted_streams = [
        parts
        for parts in streams[:MAX_PLOTTED_STREAMS]
        if _get_plot_data(scans[0], parts).level_rows
    ]
    if not plotted_streams:
        raise DasedgeError(f"nothing was analysed, so {path} is not drawn")

    stream_count = len(plotted_streams)
    figure = Figure((12, 1 + 6.5 * stream_count**0.8), layout="constrained")
    all_axes = figure.subplots(2 * stream_count, height_ratios=[2, 1] * stream_count)
    axes_pairs = all_axes.reshape(-1, 2)

    for parts, (level_axes, score_axes) in zip(plotted_streams, axes_pairs, strict=True):
        info = parts[0].info
        if site_context is None:
            # Without a site, channel indices are counted from the file's first channel.
            info = info.standalone_info
        channel_map = (site_context or SiteContext()).build_channel_map(info)
        duration_s = parts[-1].stop_index / info.rate_hz
        files = {str(part.info.path) for part in parts}
        stream_alarms = [alarm for alarm in alarms if alarm["file"] in files]

        # The upper panel shows the levels and the alarms.
        lower_edge = info.to_line_channel(0) - 0.5
        upper_edge = info.to_line_channel(info.channel_count) - 0.5
        image = level_axes.imshow(
            _assemble_waterfall_db(parts, _get_plot_data(scans[0], parts)).T,
            cmap="magma",
            vmin=LEVEL_RANGE_DB[0],
            vmax=LEVEL_RANGE_DB[1],
            aspect="auto",
            origin="lower",
            extent=(0, duration_s, lower_edge, upper_edge),
            interpolation="nearest",
        )
        figure.colorbar(image, label="dB above the channel's median level", pad=0.01)
        radius_channels = max(0.5, (upper_edge - lower_edge) / 30)
        _mark_alarms(level_axes, stream_alarms, radius_channels)
        title = info.path.name
        if len(files) > 1:
            title += f" and {len(files) - 1:,} more"
        level_axes.set_title(f"{title}: {len(stream_alarms):,} alarm(s)", parse_math=False)
        get_position_m = partial(_get_position_m, channel_map)
        configure_position_axis(level_axes, get_position_m, info.first_channel)

        # The lower panel shows the scores and the thresholds.
        hop_s = max(model.manifest.front_end.hop_s for model in models)
        row_count = min(MAX_ROWS, math.ceil(duration_s / hop_s))
        curves = ScoreCurves(row_count)
        for model, scan in zip(models, scans, strict=True):
            plot_data = _get_plot_data(scan, parts)
            _add_score_peaks(curves, plot_data, model.manifest.labels, duration_s / row_count)
        draw_scores(score_axes, curves, np.linspace(0, duration_s, row_count + 1))
        score_axes.sharex(level_axes)
        score_axes.set(xlabel="Time (s)", xlim=(0, duration_s))

    if len(streams) > stream_count:
        figure.suptitle(f"The first {stream_count} of {len(streams):,} recordings")
    write_figure(figure, path, FIGURE_DPI)


def _get_position_m(channel_map: ChannelMap, channel: int) -> float | None:
    """Return the position of `channel`, or None for a tick that lies outside the line."""
    if 0 <= channel < len(channel_map.positions_m):
        return channel_map.get_position_m(channel)
    return None


def _mark_alarms(axes: Axes, alarms: Sequence[Record], radius_channels: float) -> None:
    """Outline each alarm with a box that extends `radius_channels` to each side of its channel."""
    axes.autoscale(enable=False)
    for alarm in alarms:
        span_s = (alarm["start_s"], alarm["end_s"])
        lower_edge = alarm["channel"] - radius_channels
        upper_edge = alarm["channel"] + radius_channels
        axes.fill_between(span_s, lower_edge, upper_edge, facecolor="none", edgecolor="cyan")
        if len(alarms) <= MAX_ANNOTATED_ALARMS:
            axes.annotate(
                f"#{alarm['id']} {alarm['label']}",
                xy=(span_s[0], upper_edge),
                xytext=(2, -11),
                textcoords="offset points",
                color="cyan",
                parse_math=False,
            )


def _get_plot_data(scan: Scan, parts: list[RecordingPart]) -> PlotData:
    """Return what `scan` collected for the stream of `parts`, which it may not have reached."""
    for stream, details in zip(scan.streams, scan.stream_details, strict=True):
        if stream[0].info.path == parts[0].info.path:
            return details.plot_data
    return PlotData()


def _add_score_peaks(
    curves: ScoreCurves, plot_data: PlotData, labels: Sequence[str], row_s: float
) -> None:
    """Add the score peaks of `plot_data` to `curves`, whose rows last `row_s` each."""
    previous_row = 0
    for time_s, label_peaks in plot_data.score_peaks:
        row = max(0, math.ceil(time_s / row_s - 1e-6) - 1)
        # Hops and rows are not aligned, so a single row between two windows is filled too.
        rows = slice(row - 1 if row == previous_row + 2 else row, row + 1)
        for label, peak in zip(labels, label_peaks, strict=True):
            logits, thresholds, channels = peak.reshape(3, 1, 1)
            curves.add(rows, [label], logits, thresholds, channels[0])
        previous_row = row


def _assemble_waterfall_db(parts: list[RecordingPart], plot_data: PlotData) -> np.ndarray:
    """Return a stream's levels, (row, column), relative to each column's median. A gap is NaN."""
    info = parts[0].info
    row_count = count_waterfall_rows(info.rate_hz, parts[-1].stop_index)
    image_db = np.full((row_count, min(info.channel_count, MAX_COLUMNS)), np.nan, np.float32)
    for row, levels_db in plot_data.level_rows:
        np.fmax(image_db[row], levels_db, out=image_db[row])
    return subtract_common_mode_db(subtract_median_db(image_db))
