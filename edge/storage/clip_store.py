"""Writes evidence clips to the state directory, and deletes old clips to stay within a quota.

A background thread does the writing, so that the disk cannot delay detection.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edge.core.errors import DasedgeError
from edge.core.fault_timer import FaultTimer
from edge.core.files import DISK_RESERVE_BYTES, get_free_bytes
from edge.core.records import VEHICLE, Record
from edge.recordings.clip import SUFFIX, Clip, parse_evidence_id, write_clip
from edge.storage.journal_client import JournalClient, JournalQuery
from edge.storage.write_order import append_to_write_order, compact_write_order, sort_by_write_order

EVIDENCE_DIRECTORY_NAME = "evidence"
MAX_QUEUED_BYTES = 64 << 20
# An eviction frees this additional fraction of the quota, so that the next clips need no eviction.
EVICTION_HEADROOM_FRACTION = 0.02
# The minimum time for which a lost clip is reported.
LOSS_FAULT_DURATION_S = 600.0


class ClipId(NamedTuple):
    """Identifies a clip. An alarm has a further clip for each later notification."""

    alarm_id: int
    number: int = 1


def get_clip_path(state_directory: Path, alarm_id: int, number: int = 1) -> Path:
    """Return the path of clip `number` of alarm `alarm_id`, whether or not the file exists."""
    number_suffix = f"-{number}" if number > 1 else ""
    return state_directory / EVIDENCE_DIRECTORY_NAME / f"alarm-{alarm_id}{number_suffix}{SUFFIX}"


def find_clip_paths(state_directory: Path, alarm: Record) -> dict[int, Path]:
    """Return the stored clips of the journal's record `alarm`, by number, oldest first."""
    numbers = range(1, max(1, alarm.get("clips", 1)) + 1)
    paths = {number: get_clip_path(state_directory, alarm["id"], number) for number in numbers}
    return {number: path for number, path in paths.items() if path.exists()}


def list_clip_ids(state_directory: Path) -> list[int]:
    """Return the ids of the alarms that have a clip in `state_directory`, in no fixed order."""
    paths = state_directory.glob(f"{EVIDENCE_DIRECTORY_NAME}/*")
    return [alarm_id for alarm_id in map(parse_evidence_id, paths) if alarm_id is not None]


class ClipStore:
    """An asynchronous writer of evidence clips. A `quota_bytes` of zero disables it."""

    def __init__(self, state_directory: Path, quota_bytes: float) -> None:
        self._state_directory = state_directory
        self._quota_bytes = quota_bytes
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="dasedge-evidence")
        self._queue_lock = threading.Lock()
        self._queued_bytes = 0
        self._stored_bytes = 0
        # The size of each stored clip in bytes, oldest first. It is read at the first write.
        self._file_sizes: dict[Path, int] | None = None
        self._loss_timer = FaultTimer(should_replace_message=True)
        self._is_failing = False

    @property
    def error_message(self) -> str | None:
        """The fault message for the latest lost clip, or None.

        It is cleared once `LOSS_FAULT_DURATION_S` has passed and another clip has been saved.
        """
        if self._is_failing:
            return self._loss_timer.last_message
        return self._loss_timer.get_message(time.monotonic())

    @property
    def is_busy(self) -> bool:
        """Whether the write queue is over a quarter full, so that new clips should be deferred."""
        return self._queued_bytes > MAX_QUEUED_BYTES // 4

    def save_clip(self, clip_id: ClipId, clip: Clip) -> None:
        """Queue `clip` for writing, to replace any earlier version of `clip_id`.

        If the queue is full, the clip is dropped and `error_message` is set.
        """
        if not self._quota_bytes:
            return
        with self._queue_lock:
            if self._queued_bytes + clip.samples.nbytes > MAX_QUEUED_BYTES:
                self._record_loss(
                    clip_id.alarm_id,
                    f"the write queue would exceed {MAX_QUEUED_BYTES >> 20} MB, because alarms "
                    "were raised faster than their clips could be written",
                )
                return
            self._queued_bytes += clip.samples.nbytes
        self._writer.submit(self._write_clip, clip_id, clip)

    def close(self) -> None:
        """Wait until the queued clips are written, and stop the writer thread."""
        self._writer.shutdown()

    def _record_loss(self, alarm_id: int, reason: object) -> None:
        message = f"the clip of alarm {alarm_id} could not be saved: {reason}"
        self._loss_timer.report_fault(message, time.monotonic(), LOSS_FAULT_DURATION_S)
        self._is_failing = True

    def _write_clip(self, clip_id: ClipId, clip: Clip) -> None:
        path = get_clip_path(self._state_directory, *clip_id)
        try:
            file_sizes = self._load_file_sizes(path.parent)
            self._ensure_capacity(file_sizes, path, clip.samples.nbytes)
            append_to_write_order(path)
            write_clip(clip, path)
            self._stored_bytes -= file_sizes.pop(path, 0)
            file_sizes[path] = path.stat().st_size
            self._stored_bytes += file_sizes[path]
            self._is_failing = False
        except (OSError, DasedgeError) as error:
            self._record_loss(clip_id.alarm_id, getattr(error, "strerror", None) or error)
        with self._queue_lock:
            self._queued_bytes -= clip.samples.nbytes

    def _load_file_sizes(self, directory: Path) -> dict[Path, int]:
        """Return `_file_sizes`. The first call scans `directory` and deletes partial files."""
        if self._file_sizes is None:
            for partial_path in directory.glob(".*.partial"):
                partial_path.unlink()
            paths = sort_by_write_order(
                directory,
                paths=directory.glob(f"*{SUFFIX}"),
                fallback_key=lambda path: parse_evidence_id(path) or 0,
            )
            self._file_sizes = {path: path.stat().st_size for path in paths}
            self._stored_bytes = sum(self._file_sizes.values())
        return self._file_sizes

    def _ensure_capacity(
        self, file_sizes: dict[Path, int], new_path: Path, required_bytes: int
    ) -> None:
        """Delete clips until a file of `required_bytes` at `new_path` fits in the quota.

        The clips of passing vehicles are deleted first, and clips with a verdict last. Otherwise,
        the oldest are deleted first.
        """
        # Clips are never deleted to free disk space, because another program may be using it up.
        available_bytes = get_free_bytes(self._state_directory) - DISK_RESERVE_BYTES
        if required_bytes > min(self._quota_bytes, available_bytes):
            raise DasedgeError(
                f"its {required_bytes / 1e6:.3g} MB exceed the available disk space or "
                f"evidence.quota_mb = {self._quota_bytes / 1e6:g}"
            )

        other_clips_bytes = self._stored_bytes - file_sizes.get(new_path, 0)
        excess_bytes = other_clips_bytes + required_bytes - self._quota_bytes
        if excess_bytes <= 0:
            return

        excess_bytes += EVICTION_HEADROOM_FRACTION * self._quota_bytes
        vehicle_ids = self._read_alarm_ids(JournalQuery(label=VEHICLE, limit=2 * len(file_sizes)))
        ids_with_verdict = self._read_alarm_ids(JournalQuery(only="judged"))
        priorities = dict.fromkeys(vehicle_ids, -1) | dict.fromkeys(ids_with_verdict, 1)
        # The sort is stable, so each group stays in order of age.
        for path in sorted(file_sizes, key=lambda path: priorities.get(parse_evidence_id(path), 0)):
            if excess_bytes > 0 and path != new_path:
                path.unlink(missing_ok=True)
                excess_bytes -= file_sizes[path]
                self._stored_bytes -= file_sizes.pop(path)
        compact_write_order(new_path.parent, file_sizes)

    def _read_alarm_ids(self, query: JournalQuery) -> list[int | None]:
        """Return the ids of the alarms that match `query`, or none if the journal is unreadable."""
        with suppress(DasedgeError):
            return [
                alarm["id"] for alarm in JournalClient(self._state_directory).iter_alarms(query)
            ]
        return []
