"""The reference recording, and the table of the functions that write it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

import numpy as np

from edge.recordings.recording import FileOptions
from tests.helpers import EPOCH_S

LOCAL_TIME_ZONE = timezone(timedelta(hours=-5))


class RegisteredWriter(NamedTuple):
    """A writer function, the suffix of its file, and the kinds of metadata that the file stores."""

    write_file: Callable
    suffix: str
    metadata_kinds: set[str]


WRITERS: dict[str, RegisteredWriter] = {}


@dataclass
class ReferenceRecording:
    """The samples and metadata that a writer stores, and that a reader must return."""

    samples: np.ndarray
    """The samples, with shape (time, channel)."""
    rate_hz: int = 1000
    sample_indices: np.ndarray = None
    """The sample index of each row. A jump is a gap, and the default has none."""
    positions_m: np.ndarray = None
    """The position of each channel. The default is every 5 m from 0."""
    attributes: dict = field(default_factory=dict)
    """Attributes of the sample array, such as `units`."""

    def __post_init__(self):
        row_count, self.channel_count = self.samples.shape
        if self.sample_indices is None:
            self.sample_indices = np.arange(row_count)
        if self.positions_m is None:
            self.positions_m = 5.0 * np.arange(self.channel_count)

        self.elapsed_s = self.sample_indices / self.rate_hz
        self.unix_s = EPOCH_S + self.elapsed_s
        elapsed_ns = np.rint(self.sample_indices * 1e9 / self.rate_hz).astype("i8")
        self.unix_ns = EPOCH_S * 10**9 + elapsed_ns
        self.spacing_m = float(self.positions_m[1] - self.positions_m[0])
        self.local_start_time = datetime.fromtimestamp(EPOCH_S, LOCAL_TIME_ZONE)


def register_writer(suffix, *metadata_kinds):
    """Return a decorator that adds a function `write_NAME` to `WRITERS` as `NAME`.

    Args:
        suffix: The suffix of the file that the function writes.
        metadata_kinds: The metadata that the file stores: "rate", "start" (the start time),
            "timestamps", "spacing", "origin" (the spacing and the position of channel 0) and
            "distances" (one per channel).
    """

    def register_function(write_file):
        writer_name = write_file.__name__.removeprefix("write_")
        WRITERS[writer_name] = RegisteredWriter(write_file, suffix, set(metadata_kinds))
        return write_file

    return register_function


def write_recording(writer_name, directory, reference):
    """Write `reference` in `directory`, and return the path and the options that open the file."""
    writer = WRITERS[writer_name]
    path = directory / f"a{writer.suffix}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = writer.write_file(path, reference) or FileOptions()
    rate_hz = None if "rate" in writer.metadata_kinds else reference.rate_hz
    return path, options._replace(rate_hz=rate_hz)


def list_writers_storing(metadata_kind):
    """Return the names of the writers whose files store `metadata_kind`."""
    return [name for name, writer in WRITERS.items() if metadata_kind in writer.metadata_kinds]
