"""Stores the replay detector's fingerprints across a restart.

Without them, a restart would hide a frozen interrogator until its buffer, which can be ten minutes
long, had repeated again.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from edge.core.errors import WriteError
from edge.core.files import open_atomic, read_arrays

FILE_NAME = "fingerprints.npz"


class FingerprintStore:
    """The file in `state_directory`. Its loss only delays the detection of a replay.

    Attributes:
        initial_arrays: The contents of the file at start-up, or {} if it is missing or damaged.
    """

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / FILE_NAME
        self._pending_arrays: Mapping[str, np.ndarray] = {}
        self._written_arrays: Mapping[str, np.ndarray] = self._pending_arrays
        self.initial_arrays: Mapping[str, np.ndarray] = {}
        with suppress(ValueError):
            self.initial_arrays = read_arrays(self._path)

    def set_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copy `arrays` for the next `flush`, so that the disk cannot delay detection."""
        self._pending_arrays = {name: array.copy() for name, array in arrays.items()}

    def flush(self) -> None:
        """Write the arrays, if they have changed."""
        arrays = self._pending_arrays
        if arrays is self._written_arrays:
            return
        self._written_arrays = arrays
        # The journal already reports a failing disk.
        with suppress(WriteError), open_atomic(self._path) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
