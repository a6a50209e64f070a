"""Allocates persistent alarm ids that are never reused, without blocking on the disk.

Ids are reserved in advance in a file beside the journal, so the sequence continues after a crash
and after the loss of the journal.
"""

import os
from contextlib import suppress
from pathlib import Path

from edge.core.files import write_text
from edge.storage.clip_store import list_clip_ids

RESERVATION_FILE_NAME = "last-id"
RESERVED_ID_COUNT = 1000
# When no sequential id can be recorded on the disk, a random id at or above this value is used.
FIRST_RANDOM_ID = 10**15


def find_max_recorded_id(state_directory: Path) -> int | None:
    """Return the highest sequential id in the reservation file and the clips' file names.

    Random ids are ignored. The result is None if neither source has a sequential id.
    """
    recorded_ids = list_clip_ids(state_directory)
    with suppress(OSError, ValueError):
        recorded_ids.append(int((state_directory / RESERVATION_FILE_NAME).read_bytes()))
    return max((alarm_id for alarm_id in recorded_ids if alarm_id < FIRST_RANDOM_ID), default=None)


class AlarmIdAllocator:
    """A sequence of alarm ids, backed by the reservation file in `state_directory`.

    `resolve_id` does no disk I/O. The journal's writer thread calls the other methods.
    """

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / RESERVATION_FILE_NAME
        self._last_used_id = 0
        self._last_reserved_id = 0
        self._alarm_ids_by_incident: dict[int, int] = {}

    def resolve_id(self, incident_id: int, state: str, is_disk_writable: bool) -> int:
        """Return the incident's persistent alarm id, which its `start` record allocates."""
        if state == "start":
            self._alarm_ids_by_incident[incident_id] = self._allocate_id(is_disk_writable)
        if state == "end":
            return self._alarm_ids_by_incident.pop(incident_id)
        return self._alarm_ids_by_incident[incident_id]

    def _allocate_id(self, is_disk_writable: bool) -> int:
        """Return the next sequential id.

        The id is random instead if `is_disk_writable` is false or the reservation is exhausted.
        """
        if not is_disk_writable or self._last_used_id >= self._last_reserved_id:
            return FIRST_RANDOM_ID + int.from_bytes(os.urandom(6), "big")
        self._last_used_id += 1
        return self._last_used_id

    def resume_after_id(self, last_used_id: int) -> None:
        """Continue the sequence after `last_used_id`.

        The call is ignored once ids have been reserved, because the in-memory counter is then more
        accurate than any value that is read from the disk.
        """
        if not self._last_reserved_id:
            self._last_used_id = last_used_id

    def reserve_ids(self) -> None:
        """Renew the reservation if over a tenth of it has been used, or if its file is missing.

        Raises:
            WriteError: The reservation file cannot be written.
        """
        remaining_count = self._last_reserved_id - self._last_used_id
        if remaining_count < 0.9 * RESERVED_ID_COUNT or not self._path.exists():
            last_reserved_id = self._last_used_id + RESERVED_ID_COUNT
            write_text(self._path, str(last_reserved_id))
            self._last_reserved_id = last_reserved_id

    def release_unused_ids(self) -> None:
        """Shrink the reservation to the last used id, so that the next run skips no ids."""
        self._last_reserved_id = self._last_used_id
        write_text(self._path, str(self._last_used_id))
