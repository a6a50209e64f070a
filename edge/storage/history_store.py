"""Writes history files to the state directory, and deletes old files to stay within a quota.

A background thread does the compression and writing, so that the disk cannot delay detection.
"""

import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edge.core.files import DISK_RESERVE_BYTES, get_free_bytes
from edge.storage import history_file
from edge.storage.history_file import HISTORY_DIRECTORY_NAME, MAX_FILE_DURATION_S, HistoryLayout
from edge.storage.write_order import append_to_write_order, compact_write_order, sort_by_write_order

MAX_QUEUED_BLOCKS = 64
# Calls to fsync are infrequent, because each one rewrites a whole metadata page on a flash card.
SYNC_INTERVAL_S = 30.0
# A new file is started when the current file reaches the quota divided by this number.
FILES_PER_QUOTA = 16
# The history requires more free space than the journal and the evidence clips, so that it is the
# first to be cut back when the disk fills.
MIN_FREE_BYTES = 2 * DISK_RESERVE_BYTES


class HistoryStore:
    """An asynchronous writer of history blocks, whose files total at most `quota_bytes`.

    Attributes:
        error_message: The reason why rows are being lost, or None after a successful write.
    """

    def __init__(self, state_directory: Path, quota_bytes: float) -> None:
        self._state_directory = state_directory
        self._history_directory = state_directory / HISTORY_DIRECTORY_NAME
        self._quota_bytes = quota_bytes
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="dasedge-history")
        self._queue_slots = threading.Semaphore(MAX_QUEUED_BLOCKS)
        self._file: BinaryIO | None = None
        self._file_layout: HistoryLayout | None = None
        self._file_start_s = -math.inf
        self._synced_at_s = -math.inf
        self.error_message: str | None = None

    def save_block(
        self,
        layout: HistoryLayout,
        start_s: float,
        rows: list[np.ndarray],
        disarmed_zones: dict[str, str],
    ) -> None:
        """Queue a block for writing. If the queue is full, drop it and set `error_message`.

        Args:
            layout: The layout of the rows. A different layout object starts a new file.
            start_s: The Unix time at which the first row starts.
            rows: Consecutive rows of uint8 codes, each with shape (plane, cell).
            disarmed_zones: The cause for each disarmed zone, by zone name.
        """
        if self._queue_slots.acquire(blocking=False):
            self._writer.submit(self._write_block, layout, start_s, rows, disarmed_zones)
        else:
            self.error_message = (
                "history rows are being lost, because the disk is too slow: "
                f"the write queue is at its limit of {MAX_QUEUED_BLOCKS} blocks"
            )

    def close(self) -> None:
        """Wait until the queued blocks are written, then sync and close the current file."""
        self._writer.shutdown()
        self._close_file()

    def _write_block(
        self,
        layout: HistoryLayout,
        start_s: float,
        rows: list[np.ndarray],
        disarmed_zones: dict[str, str],
    ) -> None:
        try:
            file = self._ensure_open_file(layout, start_s)
            frame = history_file.encode_block_frame(
                np.array(rows), start_s, layout.row_s, disarmed_zones
            )
            file.write(frame)
            file.flush()
            if time.monotonic() - self._synced_at_s >= SYNC_INTERVAL_S:
                self._synced_at_s = time.monotonic()
                os.fsync(file.fileno())
            self.error_message = None
        except OSError as error:
            self.error_message = f"the history cannot be written: {error.strerror or error}"
            self._close_file()
        finally:
            self._queue_slots.release()

    def _ensure_open_file(self, layout: HistoryLayout, start_s: float) -> BinaryIO:
        """Return the current file if it can take a block at `start_s`, or else start a new file."""
        file = self._file
        max_file_bytes = self._quota_bytes / FILES_PER_QUOTA
        if (
            file
            and layout is self._file_layout
            and 0 <= start_s - self._file_start_s < MAX_FILE_DURATION_S
            and file.tell() < max_file_bytes
            and os.fstat(file.fileno()).st_nlink  # A deleted file has no links.
            and get_free_bytes(self._state_directory) > MIN_FREE_BYTES
        ):
            return file

        self._close_file()
        # Allow for the new file, whose last block may take it past `max_file_bytes`.
        self._prune_files(max_total_bytes=self._quota_bytes - 1.5 * max_file_bytes)

        file_name = history_file.format_file_name(start_s, os.urandom(3).hex())
        path = self._history_directory / file_name
        append_to_write_order(path)
        self._file = path.open("xb")
        self._file_layout = layout
        self._file_start_s = start_s
        self._file.write(history_file.encode_frame(layout))
        return self._file

    def _prune_files(self, max_total_bytes: float) -> None:
        """Delete the oldest files until at most `max_total_bytes` remain and the disk has space."""
        files = history_file.list_history_files(self._state_directory)
        file_stats = {path: path.stat() for _, path in files}
        total_bytes = sum(stat.st_size for stat in file_stats.values())
        shortfall_bytes = MIN_FREE_BYTES - get_free_bytes(self._state_directory)
        # A shortfall this large suggests that another program is filling the disk, in which case
        # deleting the whole history would not help.
        if shortfall_bytes >= total_bytes / 2:
            raise OSError(f"the free disk space is below the minimum of {MIN_FREE_BYTES >> 20} MB")

        excess_bytes = max(total_bytes - max_total_bytes, shortfall_bytes)
        if excess_bytes <= 0:
            return

        paths = sort_by_write_order(
            self._history_directory,
            paths=file_stats,
            fallback_key=lambda path: file_stats[path].st_mtime_ns,
        )
        retained_paths = []
        for path in paths:
            if excess_bytes > 0:
                path.unlink(missing_ok=True)
                excess_bytes -= file_stats[path].st_size
            else:
                retained_paths.append(path)
        compact_write_order(self._history_directory, retained_paths)

    def _close_file(self) -> None:
        file = self._file
        self._file = None
        if file:
            with suppress(OSError), file:
                file.flush()
                os.fsync(file.fileno())
