"""Combines the history and the journal into a report on one time interval and channel range.

The report explains why an alarm was or was not raised. It gives the peak scores, the unmonitored
and disarmed intervals, and the faults, changes and alarms.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge.core.clock import format_utc_time
from edge.core.errors import StateError
from edge.core.records import Record
from edge.model.manifest import as_score
from edge.storage.history_file import HistoryLayout, list_history_files, read_blocks
from edge.storage.history_view import HistoryView
from edge.storage.journal_client import FaultSpan, JournalClient, JournalQuery

MAX_VIEW_ROWS = 1200
MAX_VIEW_COLUMNS = 700


class ChannelSelection(NamedTuple):
    """Filters on the channels of a report. A cell must match every filter that is given.

    Both ranges are inclusive, and their limits may be in either order.
    """

    zone: str | None = None
    range_m: tuple[float, float] | None = None
    channel_range: tuple[int, int] | None = None

    def resolve_channels(self, layout: HistoryLayout) -> range:
        """Return the smallest channel range that covers every matching cell of `layout`.

        Raises:
            StateError: `zone` is not one of the layout's zones, or no cell matches.
        """
        first_channels = layout.first_channels
        channel_step = layout.channel_step
        is_selected = np.ones(len(first_channels), bool)

        if self.zone is not None:
            if self.zone not in layout.zones:
                raise StateError(f"the site had no zone named {self.zone!r} at that time")
            is_selected &= layout.zone_indices == layout.zones.index(self.zone)
        if self.range_m:
            half_cell_m = channel_step * (layout.spacing_m or 0) / 2
            is_selected &= layout.positions_m >= min(self.range_m) - half_cell_m
            is_selected &= layout.positions_m <= max(self.range_m) + half_cell_m
        if self.channel_range:
            is_selected &= first_channels > min(self.channel_range) - channel_step
            is_selected &= first_channels <= max(self.channel_range)

        if not is_selected.any():
            raise StateError(
                f"no channel matches {self._format_filters()}; "
                f"the history has channels 0 to {layout.channels - 1}"
            )
        start_channel, last_cell_channel = first_channels[is_selected][[0, -1]].tolist()
        return range(start_channel, min(last_cell_channel + channel_step, layout.channels))

    def _format_filters(self) -> str:
        filters = []
        if self.zone is not None:
            filters.append(f"zone {self.zone!r}")
        if self.range_m:
            filters.append(f"positions {min(self.range_m):g} to {max(self.range_m):g} m")
        if self.channel_range:
            filters.append(f"channels {min(self.channel_range)} to {max(self.channel_range)}")
        return " and ".join(filters)


@dataclass(frozen=True)
class HistoryReport:
    """A view of the history, with the journal's records for the same interval.

    `alarms` is limited to the view's channels. `faults` and `changes` cover the whole site.
    """

    view: HistoryView
    layout: HistoryLayout
    alarms: list[Record]
    faults: list[FaultSpan]
    changes: list[Record]

    def get_position_m(self, channel: int) -> float | None:
        """Return the position of the cell that contains `channel`, or None if it is unknown."""
        if not 0 <= channel < self.layout.channels:
            return None
        position_m = float(self.layout.positions_m[channel // self.layout.channel_step])
        return None if math.isnan(position_m) else round(position_m, 1)

    def find_peak_scores(self) -> list[Record]:
        """Return, for each scored label, the time and channel of its highest margin.

        The margin is the logit minus its threshold, so each result is the point that came closest
        to an alarm, or that exceeded its threshold by the most.
        """
        view = self.view
        peaks = []
        for label, curve in view.curves.by_label.items():
            margins = curve[:, 0] - curve[:, 1]
            if np.isnan(margins).all():
                continue
            peak_row = np.nanargmax(margins)
            logit, threshold, channel = curve[peak_row].tolist()
            peaks.append(
                {
                    "label": label,
                    "score": round(as_score(logit), 4),
                    "threshold": round(as_score(threshold), 4),
                    "time": format_utc_time(view.span_s[0] + (peak_row + 0.5) * view.row_s),
                    "channel": int(channel),
                    "position_m": self.get_position_m(int(channel)),
                }
            )
        return peaks

    def to_record(self) -> Record:
        """Return the report as the record that `edge-daemon history --json` prints."""
        view = self.view
        is_unmonitored = np.isnan(view.levels_db)

        def format_spans(row_mask: np.ndarray) -> list[list[str]]:
            return [
                [format_utc_time(start_s), format_utc_time(end_s)]
                for start_s, end_s in view.find_time_spans_s(row_mask)
            ]

        return {
            "type": "history",
            "since": format_utc_time(view.span_s[0]),
            "until": format_utc_time(view.span_s[1]),
            "channels": [view.channels[0], view.channels[-1]],
            "model_ids": list(view.model_ids),
            "watched_share": round(1 - float(is_unmonitored.mean()), 4),
            "unwatched": format_spans(is_unmonitored.all(axis=1)),
            "highest": self.find_peak_scores(),
            "disarmed": [
                {"zone": zone, "cause": cause, "spans": format_spans(row_mask)}
                for (zone, cause), row_mask in view.disarmed_row_masks.items()
            ],
            "faults": [fault.to_record() for fault in self.faults],
            "changes": self.changes,
            "alarms": self.alarms,
        }


def find_history_end_s(state_directory: Path) -> float:
    """Return the Unix time at which the history ends. Raise `StateError` if there is none."""
    for start_s, _ in reversed(list_history_files(state_directory)):
        end_times_s = [block.end_s for block in read_blocks(state_directory, start_s, math.inf)]
        if end_times_s:
            return max(end_times_s)
    raise StateError(f"{state_directory}: contains no history")


def find_nearest_layout(state_directory: Path, span_s: tuple[float, float]) -> HistoryLayout:
    """Return the layout of the first block between the two Unix times of `span_s`.

    If that interval has no blocks, the layout is taken from the file that starts nearest to it, so
    that the interval can be shown as unmonitored.

    Raises:
        StateError: The state directory contains no history.
    """
    start_times_s = [start_s for start_s, _ in list_history_files(state_directory)]
    start_times_s.sort(key=lambda start_s: abs(start_s - span_s[0]))
    fallback_spans_s = [(start_s, math.inf) for start_s in start_times_s]

    for since_s, until_s in (span_s, *fallback_spans_s):
        for block in read_blocks(state_directory, since_s, until_s):
            return block.layout
    raise StateError(f"{state_directory}: contains no history")


def build_history_report(
    state_directory: Path, span_s: tuple[float, float], selection: ChannelSelection
) -> HistoryReport:
    """Build the report for the channels in `selection`, between the two Unix times of `span_s`.

    Raises:
        StateError: There is no history or no journal, or `selection` matches no channel.
    """
    since_s, until_s = span_s
    layout = find_nearest_layout(state_directory, span_s)
    channels = selection.resolve_channels(layout)
    since = format_utc_time(since_s)
    until = format_utc_time(until_s)
    # The view has at most two rows for each stored row.
    row_count = min(MAX_VIEW_ROWS, math.ceil(2 * (until_s - since_s) / layout.row_s))

    journal = JournalClient(state_directory)
    span_alarms = journal.iter_alarms(JournalQuery(until=until), ends_since=since)
    alarms = [alarm for alarm in span_alarms if alarm["channel"] in channels]

    view = HistoryView(
        state_directory, span_s, channels, row_count=row_count, max_column_count=MAX_VIEW_COLUMNS
    )
    return HistoryReport(
        view=view,
        layout=layout,
        alarms=alarms,
        faults=journal.read_fault_spans(since_s, until_s),
        changes=journal.read_changes(JournalQuery(since=since, until=until)),
    )
