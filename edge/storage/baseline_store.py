"""Stores the site's baseline, and detects its loss.

A daemon that restarted without its baseline would measure a cut fibre or a broken sensor as normal.
The journal therefore lists the baseline's file, so that a missing file can be reported as a fault.
"""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from edge.core.errors import StateError, WriteError
from edge.core.files import open_atomic, read_arrays
from edge.health.baseline import Baseline
from edge.health.geometry import Geometry
from edge.storage.baseline_migration import read_version_1_baseline, select_version_1_file
from edge.storage.database import BASELINES_KEY, CHANNEL_COUNT_KEY
from edge.storage.journal import Journal

FILE_NAME = "baseline.npz"
FORMAT_VERSION = 2


def read_baseline(state_directory: Path) -> Baseline | None:
    """Return the baseline in `state_directory`, or None if its file is missing or damaged.

    Raises:
        StateError: A later release wrote the file.
    """
    path = state_directory / FILE_NAME
    with suppress(KeyError, TypeError, ValueError):
        arrays = read_arrays(path)
        if (version := int(arrays["version"])) > FORMAT_VERSION:
            raise StateError(
                f"{path}: baseline format {version} is newer than this dasedge reads "
                f"(up to {FORMAT_VERSION})"
            )
        return Baseline.from_arrays(arrays)
    return None


class BaselineStore:
    """The one baseline of a site, which applies to every sample rate and channel count.

    Attributes:
        baseline: The stored baseline, or None before one has been measured or if it was lost.
        error_message: The fault message if the baseline was lost, else None.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._path = journal.state_directory / FILE_NAME
        self.baseline = read_baseline(journal.state_directory)
        self._written_baseline = self.baseline
        self.error_message: str | None = None
        if not self.baseline and self._should_exist(self._path):
            self._report_loss(self._path)

    def load_baseline(self, geometry: Geometry, bands: tuple[str, ...]) -> Baseline:
        """Return the baseline for a stream. It has no levels if none is stored."""
        if not (self.baseline or self.error_message):
            self._migrate_version_1(geometry)
        if self.baseline:
            return self.baseline.project_onto_stream(geometry, bands)
        return Baseline.create_empty(geometry, bands)

    def replace_baseline(self, baseline: Baseline) -> None:
        """Store a commissioned `baseline`, and clear `error_message`.

        The file is written by the next `flush`, so that the disk cannot delay detection.
        """
        self.baseline = baseline
        self.error_message = None

    def refine_baseline(self, baseline: Baseline, geometry: Geometry) -> None:
        """Store a `baseline` that the monitor has improved, unless that would lose information.

        After a loss, the line may already be cut. A stream of another format or extent would
        replace levels that an operator accepted.
        """
        stored = self.baseline
        if self.error_message or (
            stored
            and (
                stored.compute_max_shift_db(geometry)
                or stored.find_uncovered_channels(geometry).any()
            )
        ):
            return
        self.baseline = baseline

    def flush(self) -> None:
        """Write the baseline if it has changed, or if its file has been deleted."""
        baseline = self.baseline
        if not baseline:
            return
        # The journal already reports a failing disk.
        with suppress(WriteError, OSError):
            if baseline is not self._written_baseline or not self._path.exists():
                with open_atomic(self._path) as file:
                    np.savez(file, version=FORMAT_VERSION, **baseline.to_arrays())  # type: ignore[arg-type]
                self._written_baseline = baseline
            self._register_file()

    def _migrate_version_1(self, geometry: Geometry) -> None:
        settings = self._journal.settings
        path = select_version_1_file(
            self._journal.state_directory,
            registered_names=settings.get(BASELINES_KEY, []),
            channel_count=settings.get(CHANNEL_COUNT_KEY),
            rate_hz=geometry.source.rate_hz,
        )
        if path:
            self.baseline = read_version_1_baseline(path, geometry)
        if not self.baseline and (path or self._journal.loss_message):
            self._report_loss(path or self._path)

    def _should_exist(self, path: Path) -> bool:
        # Path.exists would raise if the directory is not accessible.
        return os.path.exists(path) or path.name in self._journal.settings.get(BASELINES_KEY, [])  # noqa: PTH110

    def _report_loss(self, path: Path) -> None:
        self._register_file()
        state = "damaged" if os.path.exists(path) else "missing"  # noqa: PTH110
        self.error_message = (
            f"{path} is {state}, so a cut fibre or a broken sensor anywhere on the site may go "
            "undetected. Check the fibre and the sensors, then run edge-daemon commission"
        )

    def _register_file(self) -> None:
        """Record in the journal that the baseline's file should exist."""
        if self._journal.settings.get(BASELINES_KEY) != [FILE_NAME]:
            self._journal.set_setting(BASELINES_KEY, [FILE_NAME])
