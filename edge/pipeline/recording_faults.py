"""Converts the health reports of a recording to fault records.

A record marks each time at which a fault opens, spreads to more channels, or clears.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from edge.core.faults import CLEAR_MESSAGE, FIBRE_FAULT_KINDS, Fault, has_extent_grown
from edge.core.records import Record
from edge.health.channel_status import STATUS_MESSAGES, ChannelStatus
from edge.health.fault_messages import build_channel_condition, describe_fault, format_location
from edge.health.monitor import HealthReport
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import RecordingInfo
from edge.site.channel_map import ChannelMap

# `not_watching` opens when a channel's deficit reaches the maximum, in intervals, and clears at
# zero. As in the daemon, the deficit grows if a channel is valid for under two thirds of the time.
MAX_DEFICIT_INTERVALS = 16.0
RECOVERY_PER_VALID_INTERVAL = 0.5

_SPECIFIC_KINDS = (*FIBRE_FAULT_KINDS, "wrapping_phase")
_KINDS = (*_SPECIFIC_KINDS, "reduced_sensitivity", "not_commissioned", "not_watching")


class RecordingFaults:
    """The open faults of the stream `info`. With a site, messages use the line's channels."""

    def __init__(self, info: RecordingInfo, site_context: SiteContext | None) -> None:
        self._info = info if site_context else info.standalone_info
        self._site_context = site_context or SiteContext()
        self._deficits = np.zeros(info.channel_count, np.float32)
        # The channels in the latest record of each of `_KINDS`, and whether that fault is open.
        self._reported_masks = np.zeros((len(_KINDS), info.channel_count), bool)
        self._is_unmonitored = np.zeros(info.channel_count, bool)

    def process_reports(self, reports: Iterable[HealthReport]) -> list[Record]:
        """Return a record for each change. Its `start_s` is the stream time of the report."""
        records = []
        for report in reports:
            if not (report.has_findings or self._deficits.any() or self._reported_masks.any()):
                continue
            masks_by_kind = report.affected_channels | {
                "not_watching": self._find_unmonitored(report)
            }
            for kind, reported_mask in zip(_KINDS, self._reported_masks, strict=True):
                if kind in masks_by_kind and (
                    fault := self._update_fault(kind, masks_by_kind[kind], reported_mask, report)
                ):
                    records.append(fault.to_record() | {"start_s": round(report.end_s, 3)})
        return records

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the state as arrays, for a scan's checkpoint."""
        return {
            "fault_deficits": self._deficits,
            "fault_masks": self._reported_masks,
            "fault_is_unmonitored": self._is_unmonitored,
        }

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned for the same stream."""
        for name, array in self.get_state().items():
            array[:] = state[name]

    @cached_property
    def _channel_map(self) -> ChannelMap:
        return self._site_context.build_channel_map(self._info)

    def _find_unmonitored(self, report: HealthReport) -> np.ndarray:
        """Return the channels that stay invalid for a reason that no other fault names."""
        is_invalid = (report.statuses != ChannelStatus.VALID) & report.is_used
        for kind in _SPECIFIC_KINDS:
            is_invalid &= ~report.affected_channels.get(kind, np.False_)
        self._deficits += np.where(is_invalid, 1, -RECOVERY_PER_VALID_INTERVAL)
        self._deficits.clip(0, MAX_DEFICIT_INTERVALS, out=self._deficits)
        self._is_unmonitored |= self._deficits == MAX_DEFICIT_INTERVALS
        self._is_unmonitored &= self._deficits > 0
        return self._is_unmonitored

    def _update_fault(
        self, kind: str, is_affected: np.ndarray, reported_mask: np.ndarray, report: HealthReport
    ) -> Fault | None:
        """Return the change of the fault `kind`, if any, and update `reported_mask` in place."""
        was_open = bool(reported_mask.any())
        if not is_affected.any():
            reported_mask[:] = False
            return Fault(kind, "clear", CLEAR_MESSAGE) if was_open else None
        condition = build_channel_condition("", is_affected, self._channel_map)
        if was_open and not has_extent_grown(reported_mask, condition):
            return None

        reported_mask[:] = is_affected
        line_mask = self._map_to_line(is_affected)
        if kind == "not_watching":
            status = ChannelStatus(report.statuses[is_affected].max())
            location = format_location(line_mask, self._channel_map)
            message = f"not watching {location}: {STATUS_MESSAGES[status]}"
        else:
            line_report = report._replace(
                affected_channels={kind: line_mask},
                is_unaccepted_loud=self._map_to_line(report.is_unaccepted_loud),
            )
            message = describe_fault(kind, line_report, self._channel_map)
        return Fault(kind, "update" if was_open else "open", message, is_worse=was_open)

    def _map_to_line(self, channel_mask: np.ndarray) -> np.ndarray:
        line_mask = np.zeros(len(self._channel_map.positions_m), bool)
        covered_mask = line_mask[self._info.first_channel :]
        expanded_mask = channel_mask.repeat(self._info.channel_step)[: len(covered_mask)]
        covered_mask[: len(expanded_mask)] = expanded_mask
        return line_mask
