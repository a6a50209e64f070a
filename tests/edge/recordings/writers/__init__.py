"""Write a reference recording in every supported format, for the reader contract tests.

Each writer uses the format's own library or its documented layout, so that the tests compare the
readers with an independent implementation. A writer returns `FileOptions` only if its file cannot
be opened without them.
"""

from tests.edge.recordings.writers.hdf5_formats import write_febus
from tests.edge.recordings.writers.other_formats import write_segy
from tests.edge.recordings.writers.registry import (
    WRITERS,
    ReferenceRecording,
    list_writers_storing,
    write_recording,
)

__all__ = [
    "WRITERS",
    "ReferenceRecording",
    "list_writers_storing",
    "write_febus",
    "write_recording",
    "write_segy",
]
