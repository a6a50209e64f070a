"""Stores the detectors' noise floors across restarts.

Without its stored floor, a detector that starts while a machine is running would estimate the
machine's signal as background, and would raise no alarm for it.
"""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from edge.core.errors import WriteError
from edge.core.files import open_atomic, read_arrays
from edge.front_ends.base import FrontEnd
from edge.front_ends.streaming import Floor
from edge.loop import Detector
from edge.storage.floor_migration import derive_previous_front_end, restore_previous_floor

# A new floor is saved after the minimum interval. The interval then grows with the floor's age, up
# to the maximum, to limit the wear on a board's flash memory.
MIN_SAVE_INTERVAL_S = 5.0
MAX_SAVE_INTERVAL_S = 600.0


class _SaveSchedule(NamedTuple):
    """Where and when one detector's floor is saved next. Both times are stream times."""

    path: Path
    since_s: float
    """When the floor was attached or last reset."""
    due_s: float


class FloorStore:
    """Restores the noise floors of attached detectors, and saves them periodically.

    There is one file for each combination of front end, cell layout, measured quantity, channel
    count and sample rate.

    Attributes:
        error_message: The fault message that names a damaged file, or None. Its initial value
            carries the fault over from the previous run.
    """

    def __init__(self, state_directory: Path, error_message: str | None = None) -> None:
        self._state_directory = state_directory
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="dasedge-floor")
        self._latest_floors: dict[Path, Floor] = {}
        self._schedules: dict[Detector, _SaveSchedule] = {}
        self.error_message = error_message

    def attach_detector(self, detector: Detector, quantity: str) -> None:
        """Restore the stored floor into a new `detector`, and schedule its saves.

        `quantity` is the feed's `carries` setting. A detector that has no floor is ignored.
        """
        if detector.floor is None:
            return
        front_end = detector.model.manifest.front_end
        path = self._build_path(detector, front_end, quantity)
        previous_path = self._build_path(detector, derive_previous_front_end(front_end), quantity)
        self._schedule_save(detector, path, since_s=detector.time_s)

        if path in self._latest_floors:
            detector.floor.restore(vars(self._latest_floors[path]))
        # Path.exists would raise if the directory is not accessible.
        elif os.path.exists(path):  # noqa: PTH110
            self._load_floor(path, detector.floor.restore)
        elif os.path.exists(previous_path):  # noqa: PTH110
            self._load_floor(previous_path, partial(restore_previous_floor, detector.floor))

    def _load_floor(self, path: Path, restore: Callable[[dict[str, np.ndarray]], None]) -> None:
        """Pass the arrays in `path` to `restore`, or set `error_message` if they are unusable."""
        try:
            restore(read_arrays(path))
        except (ValueError, KeyError, IndexError):
            self.error_message = (
                f"{path} was damaged, so a machine that was already running is treated as "
                "background. Check the line, then run edge-daemon commission"
            )

    def find_machine_channels(self, channel_count: int) -> np.ndarray:
        """Return whether `relearn_floors` would absorb a detected machine, as (channel,)."""
        has_machine = np.zeros(channel_count, bool)
        for detector in self._schedules:
            assert detector.floor is not None
            layout = detector.model.manifest.front_end.compute_layout(detector.spacing_m)
            cell_mask = detector.floor.find_machine_cells()
            has_machine |= cell_mask.repeat(layout.cell_channels)[:channel_count]
        return has_machine

    def relearn_floors(self) -> None:
        """Make every attached detector estimate its floor again, and clear `error_message`."""
        self.error_message = None
        for detector, schedule in self._schedules.items():
            detector.relearn_floor()
            self._schedule_save(detector, schedule.path, since_s=detector.time_s)

    def save_due_floors(self) -> None:
        """Queue a write of each floor whose save interval has elapsed in stream time."""
        for detector, schedule in self._schedules.items():
            if detector.time_s >= schedule.due_s:
                self._schedule_save(detector, schedule.path, schedule.since_s)
                self._save_floor(detector, schedule.path)

    def release_detector(self, detector: Detector) -> None:
        """Detach `detector` if it is attached, and queue a final write of its floor."""
        if schedule := self._schedules.pop(detector, None):
            self._save_floor(detector, schedule.path)

    def close(self) -> None:
        """Wait until the queued floors are written, and stop the writer thread."""
        self._writer.shutdown()

    def _schedule_save(self, detector: Detector, path: Path, since_s: float) -> None:
        age_s = detector.time_s - since_s
        interval_s = min(max(MIN_SAVE_INTERVAL_S, age_s), MAX_SAVE_INTERVAL_S)
        self._schedules[detector] = _SaveSchedule(path, since_s, detector.time_s + interval_s)

    def _save_floor(self, detector: Detector, path: Path) -> None:
        """Copy the floor for the writer thread, so that the disk cannot delay detection."""
        assert detector.floor is not None
        self._latest_floors[path] = detector.floor.copy()
        self._writer.submit(self._write_floor, path)

    def _write_floor(self, path: Path) -> None:
        # The journal already reports a failing disk.
        with suppress(WriteError), open_atomic(path) as file:
            np.savez(file, **vars(self._latest_floors[path]))

    def _build_path(self, detector: Detector, front_end: FrontEnd, quantity: str) -> Path:
        # Stored floors are found by this digest, so the JSON form of `key` must not change.
        key = (front_end, front_end.compute_layout(detector.spacing_m), quantity)
        digest = hashlib.sha1(msgspec.json.encode(key)).hexdigest()[:8]
        file_name = f"floor-{detector.channels}-channels-{detector.rate_hz:g}-hz-{digest}.npz"
        return self._state_directory / file_name
