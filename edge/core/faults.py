"""Defines the fault kinds, and converts error conditions to open, update and clear reports.

A fault reports a failure of the system itself. Reporting only changes of state means that a
lasting condition produces one record instead of one for each check. docs/health.md describes each
kind.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from edge.core.fault_timer import FaultTimer
from edge.core.records import Severity

CLEAR_MESSAGE = "no longer seen"
"""The message of every `clear` report."""

# The index of each kind determines its Modbus bit, so append new kinds at the end.
FAULT_KINDS = (
    "silent_feed",
    "data_loss",
    "overload",
    "fibre_cut",
    "dead_channels",
    "frozen_channels",
    "saturated_channels",
    "wrong_rate",
    "output_failing",
    "disk_full",
    "journal_failing",
    "bad_site_file",
    "clock_untrusted",
    "unusable_feed",
    "feed_mismatch",
    "feed_unavailable",
    "rate_shortfall",
    "two_senders",
    "stream_changed",
    "site_mismatch",
    "evidence_lost",
    "floor_lost",
    "not_watching",
    "intake_restarted",
    "journal_lost",
    "baseline_lost",
    "sender_clock",
    "wrapping_phase",
    "history_lost",
    "reduced_sensitivity",
    "not_commissioned",
    "maintenance_failing",
    "feed_delayed",
    "site_offline",
)
FIBRE_FAULT_KINDS = ("fibre_cut", "dead_channels", "frozen_channels", "saturated_channels")
# Restarting the daemon does not remove the cause of these faults, so they remain open across a
# restart until the samples show that the cause has ended.
PERSISTENT_FAULT_KINDS = (
    *FIBRE_FAULT_KINDS,
    "floor_lost",
    "not_watching",
    "reduced_sensitivity",
    "not_commissioned",
)
# While one of these is open, an attack could be missed. Every other fault is a warning.
CRITICAL_FAULT_KINDS = (
    *FIBRE_FAULT_KINDS,
    "silent_feed",
    "overload",
    "unusable_feed",
    "feed_mismatch",
    "feed_unavailable",
    "site_mismatch",
    "not_watching",
    "reduced_sensitivity",
    "site_offline",
    "not_analysed",
)


def get_fault_severity(kind: str) -> Severity:
    """Return the severity of every record of the fault `kind`."""
    return "critical" if kind in CRITICAL_FAULT_KINDS else "warning"


@dataclass(frozen=True)
class Fault:
    """A change in the state of one fault. `kind` is one of `FAULT_KINDS`."""

    kind: str
    state: Literal["open", "update", "clear"]
    message: str
    is_worse: bool = False
    """Whether an update adds channels or other parts to those that the fault already affected."""

    def to_record(self) -> dict[str, Any]:
        """Return the JSON-serialisable `fault` record."""
        return {
            "type": "fault",
            "kind": self.kind,
            "state": self.state,
            "message": self.message,
            "severity": get_fault_severity(self.kind),
            "notify": self.state == "open" or self.is_worse,
        }


class FaultCondition(NamedTuple):
    """A fault's message, with the extent from which a change for the worse is recognised."""

    message: str
    extent: np.ndarray | frozenset[str]
    """A mask of the affected channels, or the names of the affected parts."""
    tolerance_channels: int = 0
    """The distance by which the edge of a range of channels may move without being worse."""


def has_extent_grown(extent: np.ndarray | frozenset[str], condition: FaultCondition) -> bool:
    """Return whether `condition` affects anything outside the earlier `extent`."""
    new_extent = condition.extent
    if isinstance(extent, frozenset) or isinstance(new_extent, frozenset):
        return not set(new_extent) <= set(extent)
    if extent.shape != new_extent.shape:
        return True
    radius = condition.tolerance_channels
    is_nearby = np.convolve(extent, np.ones(2 * radius + 1))[radius:][: len(extent)] > 0
    return bool((new_extent & ~is_nearby).any())


class FaultTracker:
    """Tracks the open faults, and queues a `Fault` whenever one opens, changes or clears.

    Attributes:
        messages: The current message of each open fault, by kind.
    """

    def __init__(self) -> None:
        self.messages: dict[str, str] = {}
        # The part of each fault's extent about which an operator has been notified.
        self._notified_extents: dict[str, Any] = {}
        self._timers: dict[str, FaultTimer] = {}
        self._changes: list[Fault] = []

    def set_conditions(self, conditions: Mapping[str, FaultCondition | str | None]) -> None:
        """Open, update or clear the fault of each kind in `conditions`.

        A fault remains open until its condition is set to None or its message to "". Kinds that are
        absent from `conditions` are unaffected. A plain message never makes a fault worse.
        """
        for kind, condition in conditions.items():
            message = condition.message if isinstance(condition, FaultCondition) else condition
            previous_message = self.messages.get(kind)
            if not message:
                self._notified_extents.pop(kind, None)
                if self.messages.pop(kind, None):
                    self._changes.append(Fault(kind, "clear", CLEAR_MESSAGE))
                continue

            # A message may contain a file name that is not valid Unicode, which JSON cannot
            # represent.
            message = message.encode(errors="backslashreplace").decode()
            is_new_message = message != previous_message
            is_worse = False
            if isinstance(condition, FaultCondition):
                is_worse = self._update_extent(kind, condition, is_new_message)
            if is_new_message:
                self.messages[kind] = message
                state: Literal["open", "update"] = "update" if previous_message else "open"
                self._changes.append(Fault(kind, state, message, is_worse and state == "update"))

    def report_transient(
        self, kind: str, message: str, now_s: float, hold_s: float, should_replace: bool = False
    ) -> None:
        """Open a fault for an intermittent condition, or keep it open, for `hold_s` after `now_s`.

        If a fault of this `kind` is already open, it retains its message unless `should_replace`.
        """
        if not should_replace:
            message = self.messages.get(kind, message)
        timer = self._timers.setdefault(kind, FaultTimer(should_replace_message=True))
        timer.report_fault(message, now_s, hold_s)
        self.set_conditions({kind: timer.last_message})

    def drain_changes(self, now_s: float = 0.0) -> list[Fault]:
        """Return and remove the queued changes, after clearing the faults expired at `now_s`."""
        self.set_conditions(
            {kind: timer.get_message(now_s) for kind, timer in self._timers.items()}
        )
        changes = self._changes
        self._changes = []
        return changes

    def _update_extent(self, kind: str, condition: FaultCondition, is_new_message: bool) -> bool:
        """Store the extent of `condition`, and return whether it has grown."""
        extent = self._notified_extents.get(kind)
        if extent is not None and not is_new_message:
            return False
        if extent is None or has_extent_grown(extent, condition):
            self._notified_extents[kind] = condition.extent
            return True
        # A part that has recovered is removed, so that its next failure is reported.
        self._notified_extents[kind] = extent & condition.extent
        return False
