"""Evaluates the daemon's health outside the detection thread, so that a stall is still reported.

The supervisor never waits for the disk or for an output. The relay, Modbus and systemd's watchdog
all depend on its evaluation.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

from edge.alarms.arming import ArmingEvaluator, ArmingState
from edge.alarms.permits import Permit, list_site_permits
from edge.alarms.site_records import OpenAlarm
from edge.core.board import BoardState
from edge.core.clock import Clocks, WallClock, format_utc_time
from edge.core.faults import FaultCondition
from edge.core.records import SEVERITIES, Record, Severity
from edge.outputs.interface import MAX_STATUS_AGE_S, Status
from edge.service import systemd
from edge.service.changes import SuppressionReporter
from edge.service.coverage import CoverageResult
from edge.service.feed_runner import FeedRunner
from edge.service.recent_counts import RecentCounts
from edge.service.reporter import Reporter
from edge.service.site_health import SiteHealth
from edge.storage.command_queue import PUBLISH_CHANGE_COMMAND, SAVE_MONITORED_TIME_COMMAND
from edge.storage.database import CLOCK_KEY
from edge.storage.journal import Journal
from edge.storage.journal_client import extract_permits, extract_suppressions

# The journal stores a trusted clock reading, from which the next run can detect a stale clock.
CLOCK_SAVE_INTERVAL_S = 3600.0
MONITORED_TIME_SAVE_INTERVAL_S = 120.0
DAY_S = 86_400
UNTRUSTED_CLOCK_MESSAGE = (
    "the system clock is not trusted, so scheduled zones stay armed, and dated suppressions and "
    "rules that lower a severity are not applied. "
    "Give the board network time or a battery-backed clock, or set trust_clock"
)


class FallibleStore(Protocol):
    """A store whose failure is reported as a fault."""

    @property
    def error_message(self) -> str | None:
        """The fault's message, or None if the store is working."""


class Supervisor:
    """Derives the arming state, faults and status from the daemon's components.

    Attributes:
        status: The latest status. Each update replaces the object, so any thread may read it.
        board_state: The board's state, which another thread replaces.
    """

    def __init__(
        self,
        feed_runner: FeedRunner,
        reporter: Reporter,
        journal: Journal,
        health: SiteHealth,
        clocks: Clocks,
        stores_by_fault_kind: Mapping[str, FallibleStore],
    ) -> None:
        self._feed_runner = feed_runner
        self._reporter = reporter
        self._journal = journal
        self._health = health
        self._clocks = clocks
        self._stores_by_fault_kind = stores_by_fault_kind
        self._arming_evaluator = ArmingEvaluator()
        self._suppression_reporter = SuppressionReporter(reporter, journal.commands, clocks)
        self._recent_counts = RecentCounts()
        self.status = Status()
        self.board_state = BoardState()

        last_reading = journal.settings.get(CLOCK_KEY)
        self._wall_clock = WallClock(clocks, last_reading, feed_runner.site.settings.trust_clock)
        self._clock_save_due_at_s = 0.0
        self._last_notified_heartbeat_s = 0.0
        # The start of the interval whose monitored time has not been saved yet, on both clocks.
        self._interval_start_monotonic_s = clocks.get_monotonic_time_s()
        self._interval_start_wall_s = clocks.get_wall_time_s()

    def update_status(self, output_errors: Mapping[str, str | None], is_last: bool = False) -> None:
        """Update the disarmed zones, the faults and `status`, and notify systemd.

        Args:
            output_errors: Each output's error message, or None if it is working, by output name.
            is_last: True for the final update, which saves the clock reading and the monitored
                time even if they are not due.
        """
        reporter = self._reporter
        feed_runner = self._feed_runner
        processor = feed_runner.stream_processor
        now_s = self._clocks.get_monotonic_time_s()
        journal = self._journal
        site = feed_runner.site

        is_clock_trusted = self._wall_clock.get_trusted_time_s() is not None
        clock_reading = self._wall_clock.read_clocks()
        if is_clock_trusted and (is_last or now_s >= self._clock_save_due_at_s):
            self._clock_save_due_at_s = now_s + CLOCK_SAVE_INTERVAL_S
            journal.set_setting(CLOCK_KEY, clock_reading)

        # Read the commands first, so that no change is published before it takes effect.
        change_commands = journal.commands.get_pending(PUBLISH_CHANGE_COMMAND)
        journal_settings = journal.settings
        permits = [*list_site_permits(site.settings), *extract_permits(journal_settings)]
        arming = self._arming_evaluator.evaluate_arming(
            site.settings,
            suppressions=extract_suppressions(journal_settings),
            permits=permits,
            now=clock_reading,
            is_clock_trusted=is_clock_trusted,
        )
        feed_runner.arming = arming
        self._suppression_reporter.publish_changes(change_commands, arming)

        heartbeat_at_s = feed_runner.heartbeat_at_s
        is_live = now_s - heartbeat_at_s < MAX_STATUS_AGE_S
        coverage = self._health.coverage.evaluate_coverage(
            now_s, arming, reporter.open_faults, is_live
        )
        journal.release_overdue()
        reporter.set_faults(
            not_watching=coverage.condition, **self._collect_fault_conditions(output_errors)
        )
        self._save_monitored_time(now_s, clock_reading.wall_s, is_last)
        self._notify_systemd(heartbeat_at_s, coverage)

        # Copy the open alarms, because the detection thread modifies the dictionary.
        open_alarms = list(processor.open_alarms.values()) if processor else []
        summary = reporter.summary
        sensitivity = self._health.sensitivity
        latest_s = feed_runner.latest_sample_s
        self.status = Status(
            last_progress_at_s=heartbeat_at_s,
            time=format_utc_time(clock_reading.wall_s),
            temperature_c=self.board_state.temperature_c,
            throttled=self.board_state.is_throttled,
            clock_trusted=is_clock_trusted,
            stream_s=feed_runner.time_s,
            latency_s=None if latest_s is None else round(clock_reading.wall_s - latest_s, 1),
            feed=summary.feed_counts,
            load=processor.overload_control.load if processor else 0.0,
            windows=summary.window_counts.analysed,
            windows_passed_gate=summary.window_counts.passed_gate,
            alarms=summary.alarm_count,
            notifications=reporter.alarm_notification_count,
            open_severities=Counter(alarm.severity for alarm in open_alarms),
            zones=site.zone_names,
            zone_severities=_collect_zone_severities(open_alarms),
            off_watch=dict(arming.disarmed_zones),
            permits=_describe_permits(permits, arming, clock_reading.wall_s),
            faults=reporter.open_faults,
            outputs=dict(output_errors),
            watched_share=coverage.monitored_fraction,
            fault_since=reporter.fault_since,
            fault_notified=reporter.fault_notified,
            commissioned=sensitivity.is_commissioned,
            sensitivity_loss_db=sensitivity.zone_losses_db,
            desensitised=sensitivity.desensitised_ranges,
            recent=self._recent_counts.update(now_s, summary),
            unwatched=_format_unmonitored_ranges(coverage, clock_reading.wall_s - now_s),
        )

    def _notify_systemd(self, heartbeat_at_s: float, coverage: CoverageResult) -> None:
        """Reset the watchdog if detection has made progress, and update the unit's status text."""
        if heartbeat_at_s > self._last_notified_heartbeat_s and not coverage.is_stalled:
            self._last_notified_heartbeat_s = heartbeat_at_s
            systemd.notify_systemd("WATCHDOG=1")

        message = coverage.condition.message if coverage.condition else None
        if message != self.status.faults.get("not_watching"):
            status_text = message or "watching"
            # Collapse whitespace, because a newline separates assignments in a notification.
            systemd.notify_systemd(f"STATUS={' '.join(status_text.split())}")

    def _collect_fault_conditions(
        self, output_errors: Mapping[str, str | None]
    ) -> dict[str, FaultCondition | str | None]:
        """Return the condition of each storage, output and clock fault, by kind."""
        output_failures = {name: error for name, error in output_errors.items() if error}
        output_message = "; ".join(f"{name}: {error}" for name, error in output_failures.items())
        is_waiting_for_clock = self._arming_evaluator.is_waiting_for_clock
        return {
            "journal_failing": self._describe_journal_failure(),
            "journal_lost": self._journal.loss_message,
            **{kind: store.error_message for kind, store in self._stores_by_fault_kind.items()},
            "output_failing": FaultCondition(output_message, frozenset(output_failures)),
            "clock_untrusted": UNTRUSTED_CLOCK_MESSAGE if is_waiting_for_clock else None,
        }

    def _describe_journal_failure(self) -> str | None:
        journal = self._journal
        error_message = journal.error_message
        if not error_message:
            return None
        message = f"{journal.state_directory}: {error_message}. Alarms are kept in memory only"
        if journal.dropped_count:
            message += ", and the oldest are being lost"
        return message

    def _save_monitored_time(self, now_s: float, wall_s: float, is_last: bool) -> None:
        """Journal the monitored time periodically, at midnight UTC, on request and at shutdown."""
        journal = self._journal
        elapsed_s = now_s - self._interval_start_monotonic_s
        since_s = self._interval_start_wall_s
        save_commands = journal.commands.get_pending(SAVE_MONITORED_TIME_COMMAND)
        is_new_day = wall_s // DAY_S != since_s // DAY_S
        is_due = elapsed_s >= MONITORED_TIME_SAVE_INTERVAL_S or is_new_day
        if not (elapsed_s and (is_due or save_commands or is_last)):
            return

        is_clock_stepped = abs(wall_s - since_s - elapsed_s) > elapsed_s / 2
        if is_clock_stepped:
            since_s = wall_s - elapsed_s
        monitored_times = self._health.coverage.drain_monitored_times(since_s, wall_s)
        journal.add_monitored_times(monitored_times)

        self._interval_start_monotonic_s = now_s
        self._interval_start_wall_s = wall_s
        for command in save_commands:
            journal.commands.complete_command(command)


def _collect_zone_severities(open_alarms: list[OpenAlarm]) -> dict[str, Severity]:
    """Return the highest severity of the `open_alarms` that have been in each zone."""
    sorted_alarms = sorted(open_alarms, key=lambda alarm: SEVERITIES.index(alarm.severity))
    # Copy each list of zones, because the detection thread appends to it.
    return {zone: alarm.severity for alarm in sorted_alarms for zone in list(alarm.zones) if zone}


def _describe_permits(permits: list[Permit], arming: ArmingState, now_s: float) -> list[Record]:
    """Return the permits that are in effect or are still to come, each with its `state`."""
    active_permits = set(arming.permits)
    return [
        permit.to_record("active" if permit in active_permits else "planned")
        for permit in permits
        if permit in active_permits or permit.until_s > now_s
    ]


def _format_unmonitored_ranges(
    coverage: CoverageResult, wall_offset_s: float
) -> list[dict[str, Any]]:
    """Convert the ranges for the status. `wall_offset_s` is Unix time minus monotonic time."""
    return [
        {
            "first": first_channel,
            "stop": stop_channel,
            "since": format_utc_time(round(wall_offset_s + since_s)),
        }
        for first_channel, stop_channel, since_s in coverage.unmonitored_ranges
    ]
