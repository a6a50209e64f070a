"""Recovers the journal from a crash of the daemon, and from a damaged or deleted file.

A crash leaves alarms and faults open, so the next run closes them. A damaged file is moved rather
than deleted, because its records may still be recoverable.
"""

import math
import tempfile
import time
from pathlib import Path

from edge.core.clock import format_utc_time
from edge.core.errors import CorruptStateError
from edge.core.fault_timer import FaultTimer
from edge.core.records import Record
from edge.storage.database import JOURNAL_FILE_NAME
from edge.storage.event_log import create_event_fields

# How long `loss_message` reports that a damaged journal was replaced.
LOSS_FAULT_DURATION_S = 600.0
# This limits the rate of replacement, in case the disk corrupts every new file.
MIN_QUARANTINE_INTERVAL_S = 2.0


def build_closing_record(open_record: Record, wall_s: float) -> Record:
    """Return the `end` or `clear` record of an alarm or fault that the previous run left open."""
    fields: Record
    if open_record["type"] == "alarm":
        fields = {"state": "end", "notify": False, "interrupted": True}
    else:
        now = format_utc_time(wall_s)
        fields = {"state": "clear", "message": "the daemon restarted", "time": now}
    return open_record | fields | create_event_fields()


def check_file_presence(state_directory: Path, has_recorded_ids: bool) -> None:
    """Raise `CorruptStateError` if the journal is empty, or is missing although ids were used."""
    path = state_directory / JOURNAL_FILE_NAME
    if path.exists() and not path.stat().st_size:
        raise CorruptStateError("the file was emptied")
    if not path.exists() and has_recorded_ids:
        raise CorruptStateError("the file was deleted")


class JournalRecovery:
    """Quarantines the damaged journals of `state_directory`, and reports their loss."""

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._loss_timer = FaultTimer(should_replace_message=True)
        self._quarantined_at_s = -math.inf

    @property
    def loss_message(self) -> str | None:
        """The fault message if the journal was replaced within `LOSS_FAULT_DURATION_S`, or None."""
        return self._loss_timer.get_message(time.monotonic())

    def quarantine_journal(self, reason: str) -> None:
        """Move the closed journal's files, if there are any, to a new `damaged-*` subdirectory.

        Raises:
            CorruptStateError: The previous call was less than `MIN_QUARANTINE_INTERVAL_S` ago.
        """
        if time.monotonic() - self._quarantined_at_s < MIN_QUARANTINE_INTERVAL_S:
            raise CorruptStateError(reason)

        message = f"the journal was damaged ({reason}), and a new one has been created"
        if paths := list(self._state_directory.glob(f"{JOURNAL_FILE_NAME}*")):
            directory = Path(tempfile.mkdtemp(prefix="damaged-", dir=self._state_directory))
            for path in paths:
                path.rename(directory / path.name)
            message += f". The old files are in {directory}"
        self._quarantined_at_s = time.monotonic()
        self._loss_timer.report_fault(message, self._quarantined_at_s, LOSS_FAULT_DURATION_S)
