"""Builds the fault records that name a file."""

from edge.core.errors import DasedgeError
from edge.core.faults import Fault
from edge.core.records import Record
from edge.recordings.recording import RecordingInfo


def make_file_fault(file: object, kind: str, message: str) -> Record:
    """Return the record of an open fault, with the path `file` in its `file` field."""
    return Fault(kind, "open", message).to_record() | {"file": str(file)}


def list_file_faults(info: RecordingInfo) -> list[Record]:
    """Return fault records for the gaps and overlaps within the file that `info` describes."""
    return [
        make_file_fault(info.path, kind, f"{info.path}: {message}") for kind, message in info.faults
    ]


def make_failure_record(file: object, error: DasedgeError) -> Record:
    """Return the `not_analysed` fault record for the path `file`, with `error` as its message."""
    return make_file_fault(file, "not_analysed", str(error))
