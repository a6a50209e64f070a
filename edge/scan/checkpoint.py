"""Stores the results of a scan's completed tasks, so that the same command can resume the scan."""

import base64
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from edge.core.errors import WriteError
from edge.core.files import open_atomic, read_arrays
from edge.scan.worker import ChunkResult

# The key of the state file's entry that names the task after which the state was saved.
STATE_TASK_ID_KEY = "task_id"


class _SavedTask(msgspec.Struct):
    """One line of the checkpoint file.

    Every field of `ChunkResult` has a default, so results with other field names would decode as
    zero counts. If those names change, rename a field here too: older lines are then rejected.
    """

    task_id: str
    chunk_results: list[ChunkResult]


def _encode_value(value: object) -> str | bytes:
    """Convert a path to text, or an array to the bytes of a `.npy` file."""
    if not isinstance(value, np.ndarray):
        return str(value)
    file = io.BytesIO()
    np.save(file, value)
    return file.getvalue()


def _decode_value(value_type: type, text: str) -> object:
    """Reverse `_encode_value`. JSON holds bytes as Base64 `text`."""
    if value_type is np.ndarray:
        return np.load(io.BytesIO(base64.b64decode(text)))
    return Path(text)


class ScanCheckpoint:
    """A JSON Lines file with one line per completed task, in task order.

    A `.npz` file beside it holds the state of the ordered stages. Read and write errors
    are ignored, because without a checkpoint a scan only repeats work. If `path` is None, nothing
    is stored.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._retained_bytes = 0

    def iter_saved_tasks(self) -> Iterator[tuple[str, list[ChunkResult]]]:
        """Yield the id and results of each saved task, up to the first invalid or partial line.

        A task is retained only once the caller advances the iterator past it. The next call of
        `append_task` removes all other tasks from the file.
        """
        self._retained_bytes = 0
        if self._path is None:
            return
        with suppress(OSError, msgspec.DecodeError), self._path.open("rb") as file:
            for line in file:
                saved_task = msgspec.json.decode(line, type=_SavedTask, dec_hook=_decode_value)
                if not line.endswith(b"\n"):
                    return
                yield saved_task.task_id, saved_task.chunk_results
                self._retained_bytes += len(line)

    def append_task(self, task_id: str, results: list[ChunkResult]) -> None:
        """Write the `results` of one task, one for each of its jobs, after the retained tasks."""
        if self._path is None:
            return
        with suppress(OSError, UnicodeError):
            line = msgspec.json.encode(_SavedTask(task_id, results), enc_hook=_encode_value) + b"\n"
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.truncate(self._retained_bytes)
                self._retained_bytes += file.write(line)

    def load_state(self) -> dict[str, np.ndarray]:
        """Return the saved streaming state, or an empty dict if it is missing or damaged.

        The entry `STATE_TASK_ID_KEY` holds the id of the task after which it was saved.
        """
        with suppress(ValueError):
            return read_arrays(self._path.with_suffix(".npz")) if self._path else {}
        return {}

    def save_state(self, task_id: str, state: dict[str, np.ndarray]) -> None:
        """Replace the saved streaming state with `state`, as it is after the task `task_id`."""
        if self._path is None:
            return
        with suppress(WriteError), open_atomic(self._path.with_suffix(".npz")) as file:
            np.savez(file, **{STATE_TASK_ID_KEY: task_id}, **state)  # type: ignore[arg-type]

    def delete_files(self) -> None:
        """Delete the task file and the state file, once the scan is complete."""
        if self._path is None:
            return
        with suppress(OSError):
            self._path.unlink()
            self._path.with_suffix(".npz").unlink()
