"""Records the order in which a directory's files were written, for eviction under a quota.

Neither modification times nor the times in file names give that order, because clocks can step
back. A log beside the directory, `DIRECTORY.order`, therefore lists the file names, oldest first.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from edge.core.errors import WriteError
from edge.core.files import write_text

ORDER_LOG_SUFFIX = ".order"


def append_to_write_order(path: Path) -> None:
    """Record `path` as the newest file of its directory, which is created if necessary.

    Call this before writing the file, so that a crash cannot leave a new file unlisted.

    Raises:
        OSError: The log cannot be written.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with _get_log_path(path.parent).open("ab") as file:
        # The leading newline ends any line that a power failure truncated.
        file.write(b"\n" + os.fsencode(path.name))
        file.flush()
        os.fsync(file.fileno())


def sort_by_write_order(
    directory: Path, paths: Iterable[Path], fallback_key: Callable[[Path], int]
) -> list[Path]:
    """Return `paths`, which are files in `directory`, in the order of their last write.

    Files that the log does not list are older than the log, so they come first, in the order of
    `fallback_key`.

    Raises:
        OSError: The log exists, but cannot be read.
    """
    names = []
    with suppress(FileNotFoundError):
        names = os.fsdecode(_get_log_path(directory).read_bytes()).split("\n")
    indices_by_name = {name: index for index, name in enumerate(names)}
    return sorted(paths, key=lambda path: (indices_by_name.get(path.name, -1), fallback_key(path)))


def compact_write_order(directory: Path, retained_paths: Iterable[Path]) -> None:
    """Replace the log of `directory` with `retained_paths`, oldest first, after an eviction."""
    # If this fails, the log is still correct, because the names of deleted files are ignored.
    with suppress(WriteError):
        write_text(_get_log_path(directory), "\n".join(path.name for path in retained_paths))


def _get_log_path(directory: Path) -> Path:
    return directory.with_name(directory.name + ORDER_LOG_SUFFIX)
