"""Defines a path that stands for several files, which together are one recording.

Workers receive only a recording's path, and open it again. The path therefore carries the list.
"""

from collections.abc import Sequence
from pathlib import Path, PosixPath
from typing import Any


class MergedPath(PosixPath):
    """The path of the first of `members`. A path that is derived from it has no members."""

    members: tuple[Path, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return MergedPath, (str(self),), {"members": self.members}


def create_merged_path(members: Sequence[Path]) -> MergedPath:
    """Return the path that stands for `members`."""
    path = MergedPath(members[0])
    path.members = tuple(members)
    return path


def list_member_files(path: Path) -> tuple[Path, ...]:
    """Return the files that `path` stands for, which is usually only itself."""
    return path.members if isinstance(path, MergedPath) and path.members else (path,)
