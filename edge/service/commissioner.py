"""Executes an operator's `commission` command on the next few seconds of live samples.

The command either succeeds at once or fails. A request that waited could accept a cut that happened
after the operator had checked the site.
"""

import numpy as np

from edge.core.clock import Clocks
from edge.core.errors import CommissioningError
from edge.core.records import Record
from edge.core.stream import FileCursor
from edge.health.commissioning import Acceptance
from edge.health.fault_messages import format_location
from edge.health.geometry import list_channel_ranges
from edge.health.snapshot_history import CONFIRM_SNAPSHOTS
from edge.service.coverage import MAX_REPORTED_RANGES
from edge.service.reporter import Reporter
from edge.service.sensitivity import describe_channel_range
from edge.service.site_health import SiteHealth
from edge.site.channel_map import ChannelMap
from edge.storage.command_queue import COMMISSION_COMMAND, Command, CommandQueue
from edge.storage.floor_store import FloorStore

# The command fails if no health report arrives for this long.
SILENCE_TIMEOUT_S = 3.5


class Commissioner:
    """Answers each pending command in `commands`. Only the detection thread calls it."""

    def __init__(
        self,
        commands: CommandQueue,
        health: SiteHealth,
        floor_store: FloorStore,
        reporter: Reporter,
        clocks: Clocks,
    ) -> None:
        self._commands = commands
        self._health = health
        self._floor_store = floor_store
        self._reporter = reporter
        self._clocks = clocks
        self._command_id = ""
        self._command_time_s = 0.0
        self._first_report_count = 0
        self._last_report_count = 0
        self._last_progress_at_s = 0.0

    def poll_commands(self, is_streaming: bool, cursor: FileCursor | None) -> None:
        """Advance the oldest pending command.

        Args:
            is_streaming: False between two streams.
            cursor: The position of a directory feed, whose samples can be older than the command.
        """
        commands = self._commands.get_pending(COMMISSION_COMMAND)
        if not commands:
            return
        command = commands[0]
        report_count = self._health.report_count
        now_s = self._clocks.get_monotonic_time_s()

        is_new = command.id != self._command_id
        if is_new or report_count != self._last_report_count:
            self._last_progress_at_s = now_s
        # All the samples must follow the command, and belong to one stream.
        if is_new:
            self._command_time_s = self._clocks.get_wall_time_s()
        is_earlier = cursor and cursor.completed_s - cursor.remaining_s < self._command_time_s
        if is_new or is_earlier or not is_streaming:
            self._first_report_count = report_count
        self._command_id = command.id
        self._last_report_count = report_count

        timeout_s = SILENCE_TIMEOUT_S + (cursor.allowance_s if cursor else 0)
        if report_count - self._first_report_count >= CONFIRM_SNAPSHOTS:
            self._commission_site(command)
        elif now_s - self._last_progress_at_s > timeout_s:
            error = f"no usable samples have arrived for {timeout_s:g} s"
            self._commands.complete_command(command, {"error": error})

    def _commission_site(self, command: Command) -> None:
        try:
            acceptance = self._health.monitor.measure_baseline()
        except CommissioningError as error:
            self._commands.complete_command(command, {"error": str(error)})
            return

        # A machine becomes background even if its level is not an outlier.
        acceptance.is_loud[self._floor_store.find_machine_channels(len(acceptance.is_loud))] = True

        record = _build_record(acceptance, self._health.channel_map)
        if self._commands.complete_command(command, record):
            self._reporter.publish_records([record])
            self._health.accept_baseline(acceptance)
            self._floor_store.relearn_floors()


def _build_record(acceptance: Acceptance, channel_map: ChannelMap) -> Record:
    """Return the `commissioned` record, whose `reason` states everything that was accepted."""
    is_unused = ~acceptance.baseline.is_used
    channel_count = len(is_unused)
    last_channel = (acceptance.end_channel or channel_count) - 1
    masks_by_name = {"unused": is_unused, "loud": acceptance.is_loud, "weak": acceptance.is_weak}

    subject = "the fibre ends" if channel_map.spacing_m else "the feed ends"
    clauses = [f"{subject} at {channel_map.format_channel(last_channel)}"]
    for name, mask in masks_by_name.items():
        clauses.append(f"{name}: {format_location(mask, channel_map) or 'none'}")
    return {
        "type": "commissioned",
        "channels": channel_count,
        "last_channel": last_channel,
        "end_m": channel_map.get_position_m(last_channel),
        **{name: _list_ranges(mask, channel_map) for name, mask in masks_by_name.items()},
        "reason": "; ".join(clauses),
    }


def _list_ranges(channel_mask: np.ndarray, channel_map: ChannelMap) -> list[Record]:
    channel_ranges = list_channel_ranges(channel_mask, MAX_REPORTED_RANGES)
    return [describe_channel_range(first, stop, channel_map) for first, stop in channel_ranges]
