"""A write-behind cache of one of the journal's key-value tables.

The daemon's threads read and change settings, sessions and delivery cursors in memory, and the
journal's writer thread commits the changes later. No caller therefore waits for the disk.
"""

import threading
from collections.abc import Mapping
from typing import Generic, TypeVar

ValueT = TypeVar("ValueT")


class CachedTable(Generic[ValueT]):
    """The rows of one table, and the changes that have not been committed.

    Any thread may read `rows` and call `set_row`. The journal's writer thread uses the other
    members while it holds `lock`.

    Attributes:
        rows: The values by key, including unsaved ones, with new keys last. Each change replaces
            the dictionary, so it can be read without the lock.
        unsaved_rows: The uncommitted values by key. None marks a deletion.
    """

    def __init__(self, lock: threading.Condition) -> None:
        self._lock = lock
        self.rows: dict[str, ValueT] = {}
        self.unsaved_rows: dict[str, ValueT | None] = {}

    def set_row(self, key: str, value: ValueT | None) -> None:
        """Update `rows` now, and queue the change for commit. None deletes the key."""
        with self._lock:
            self.unsaved_rows[key] = value
            self.load_rows(self.rows)

    def load_rows(self, stored_rows: Mapping[str, ValueT]) -> None:
        """Replace `rows` with `stored_rows` and the unsaved changes."""
        merged_rows = {**stored_rows, **self.unsaved_rows}
        self.rows = {key: value for key, value in merged_rows.items() if value is not None}

    def mark_all_unsaved(self) -> None:
        """Queue every row for commit, so that a replacement file receives all of them."""
        self.unsaved_rows = {**self.rows, **self.unsaved_rows}

    def mark_saved(self, saved_rows: Mapping[str, ValueT | None]) -> None:
        """Record the commit of `saved_rows`. A row that changed meanwhile remains unsaved."""
        for key, value in saved_rows.items():
            if self.unsaved_rows[key] == value:
                del self.unsaved_rows[key]
