"""Reads every file of a data set once, to summarise its contents and report its defects.

Unreadable and duplicate files are removed here, before training or evaluation starts.
"""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from calibration.data.labels import LabelledFile
from calibration.data.layouts import DataSet
from edge.core.errors import DataError, MissingRateError, RecordingError
from edge.core.text import escape_unprintable, format_table
from edge.front_ends.base import FrontEnd

log = logging.getLogger(__name__)

# A larger fraction of unreadable files indicates a problem with the whole data set, so it is an
# error.
MAX_UNREADABLE_FRACTION = 0.2
MAX_REPORTED_SKIPS = 10


class RecordingShape(NamedTuple):
    """The sample rate and dimensions of one recording."""

    rate_hz: float
    channel_count: int
    sample_count: int


@dataclass(frozen=True)
class Inventory:
    """The usable files of a data set, and the reasons for which the others were skipped."""

    data_set: DataSet
    """The data set without the skipped files."""
    shapes: dict[Path, RecordingShape]
    skip_reasons: list[str]
    """One message for each skipped file, which starts with the file's path."""
    has_sample_rate: bool = True
    """False if the true sample rate is unknown, and the rates in `shapes` are placeholders."""

    @property
    def file_counts_by_rate_hz(self) -> Counter[float]:
        """The number of usable files at each sample rate."""
        return Counter(shape.rate_hz for shape in self.shapes.values())

    def build_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and rows of a table of each label's file and group counts by split."""
        splits = (self.data_set.train, self.data_set.test)
        labels = {label for files in splits for file in files for label in file.labels}

        rows = []
        for label in sorted(labels):
            row = [label]
            for files in splits:
                file_groups = [file.group for file in files if label in file.labels]
                row += [f"{len(file_groups):,}", f"{len(set(file_groups)):,}"]
            rows.append(row)
        return ["Class", "Training files", "Groups", "Test files", "Groups"], rows

    def format_notes(self) -> list[str]:
        """Return printable lines: a summary of the files, any warnings, and the skipped files."""
        notes = [self._format_file_summary()]
        if len(self.file_counts_by_rate_hz) > 1:
            notes.append(
                "Warning: the files have mixed rates. If a sample rate is specific to one class, "
                "a model learns to classify by that rate"
            )

        training_groups = {file.group for file in self.data_set.train}
        test_groups = {file.group for file in self.data_set.test}
        shared_groups = training_groups & test_groups
        if shared_groups:
            notes.append(
                f"Warning: {len(shared_groups):,} group(s) are in both the train and test splits, "
                "so training data leaks into the test results"
            )

        notes += [f"Skipped {reason}" for reason in self.skip_reasons[:MAX_REPORTED_SKIPS]]
        if len(self.skip_reasons) > MAX_REPORTED_SKIPS:
            notes.append(f"Skipped {len(self.skip_reasons) - MAX_REPORTED_SKIPS:,} more")
        return [escape_unprintable(note) for note in notes]

    def _format_file_summary(self) -> str:
        if self.has_sample_rate:
            rate_summary = ", ".join(
                f"{file_count:,} at {rate_hz:g} Hz"
                for rate_hz, file_count in self.file_counts_by_rate_hz.most_common()
            )
        else:
            rate_summary = f"{len(self.shapes):,} at an unknown rate"

        sample_counts = [shape.sample_count for shape in self.shapes.values()]
        channel_counts = [shape.channel_count for shape in self.shapes.values()]
        return (
            f"Files: {rate_summary}; {_format_value_range(sample_counts)} time steps of "
            f"{_format_value_range(channel_counts)} channel(s)"
        )

    def __str__(self) -> str:
        return "\n".join([format_table(*self.build_table()), *self.format_notes()])


def build_inventory(data_set: DataSet) -> Inventory:
    """Read every file of `data_set`, and skip those that are unreadable or duplicates.

    If a recording is in both splits, the copy in the test split is retained.

    Raises:
        DataError: No file can be read, or more than one file and more than
            `MAX_UNREADABLE_FRACTION` of the files cannot be read.
        MissingRateError: Neither a file nor `data_set` has a sample rate.
    """
    shapes: dict[Path, RecordingShape] = {}
    paths_by_digest: dict[bytes, Path] = {}
    read_errors: list[str] = []
    duplicate_messages: list[str] = []

    def select_usable_files(files: list[LabelledFile]) -> list[LabelledFile]:
        usable_files = []
        for file in files:
            try:
                shape, digest = _read_shape_and_digest(file, data_set.rate_hz)
            except MissingRateError:
                raise
            except RecordingError as error:
                read_errors.append(str(error))
                continue

            if digest in paths_by_digest:
                duplicate_messages.append(f"{file.path}: a duplicate of {paths_by_digest[digest]}")
            else:
                paths_by_digest[digest] = file.path
                shapes[file.path] = shape
                usable_files.append(file)
        return usable_files

    # The first copy of a recording is the one that is retained, so the test split is read first.
    test_files = select_usable_files(data_set.test)
    training_files = select_usable_files(data_set.train)

    file_count = len(data_set.train) + len(data_set.test)
    if not shapes or len(read_errors) > max(1, MAX_UNREADABLE_FRACTION * file_count):
        raise DataError(
            f"{len(read_errors):,} of {file_count:,} files cannot be read; expected at most "
            f"{MAX_UNREADABLE_FRACTION:.0%}. First error: {read_errors[0]}"
        )
    return Inventory(
        data_set=replace(data_set, train=training_files, test=test_files),
        shapes=shapes,
        skip_reasons=read_errors + duplicate_messages,
    )


def drop_short_files(inventory: Inventory, front_end: FrontEnd) -> DataSet:
    """Return the data set of `inventory` without the files that are shorter than one window.

    Each dropped file is logged and added to `inventory.skip_reasons`. If half or more of the files
    are too short for `front_end`, none is dropped, so that reading them raises an error later.
    """
    short_paths = set()
    for path, shape in inventory.shapes.items():
        min_sample_count = front_end.min_samples * front_end.compute_input_ratio(shape.rate_hz)
        if shape.sample_count < min_sample_count:
            short_paths.add(path)

    data_set = inventory.data_set
    if 2 * len(short_paths) >= len(inventory.shapes):
        return data_set

    for path in sorted(short_paths):
        shape = inventory.shapes[path]
        skip_reason = (
            f"{path}: the file holds {shape.sample_count / shape.rate_hz:g} s, which is shorter "
            f"than the {front_end.min_duration_s:g} s window"
        )
        inventory.skip_reasons.append(skip_reason)
        log.warning("Skipped %s", skip_reason)
    return replace(
        data_set,
        train=[file for file in data_set.train if file.path not in short_paths],
        test=[file for file in data_set.test if file.path not in short_paths],
    )


def _read_shape_and_digest(
    file: LabelledFile, rate_hz: float | None
) -> tuple[RecordingShape, bytes]:
    """Read all of `file`, and return its shape and a hash of its samples."""
    recording = file.open_recording(rate_hz)
    sample_hash = hashlib.sha1()
    for block in recording.iter_blocks():
        sample_hash.update(block.tobytes())
    shape = RecordingShape(recording.rate_hz, recording.channel_count, recording.sample_count)
    return shape, sample_hash.digest()


def _format_value_range(values: list[int]) -> str:
    """Format `values` as "MIN to MAX", or as one number if they are all equal."""
    return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))
