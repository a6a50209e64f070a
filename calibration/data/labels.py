"""Defines labelled files and their spans, and reads them from labels.csv.

The file may be written by hand or saved by a spreadsheet. docs/training.md specifies its format.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calibration.data.tables import parse_number, read_table
from edge.core.errors import DataError, StreamError
from edge.front_ends.base import FrontEnd
from edge.front_ends.feature_extractor import validate_stream_for_front_end
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions, Recording

BACKGROUND = "background"
LABELS_FILE = "labels.csv"
COLUMNS = ("file", "label", "start_s", "end_s", "start_m", "end_m", "group")


@dataclass(frozen=True)
class Span:
    """A labelled range of time and position. The default limits cover the whole recording."""

    label: str
    start_s: float = 0.0
    end_s: float = math.inf
    start_m: float = -math.inf
    end_m: float = math.inf


@dataclass(frozen=True)
class LabelledFile:
    """A recording, or a partition of one, with its labelled spans."""

    path: Path
    group: str
    """The name of a set of files that a data split never separates."""
    spans: tuple[Span, ...]
    day: str = ""
    """The recording date as YYMMDD for a file of the BJTU data set, and otherwise empty."""
    rate_hz: float | None = None
    """A default sample rate for this file, which overrides that of its data set."""
    sample_range: range | None = None
    """The sample indices of a partition. The times in `spans` are relative to its start."""
    dataset: str | None = None
    """The value of `--dataset`, which selects an array within the file."""
    relative_path: str | None = None
    """The POSIX path relative to the data set's root directory, if the file is in a data set."""

    @property
    def labels(self) -> set[str]:
        """The labels of `spans`."""
        return {span.label for span in self.spans}

    def open_recording(self, rate_hz: float | None) -> Recording:
        """Open the file, or only its `sample_range` if that is set.

        `rate_hz` is used if neither the file's metadata nor `self.rate_hz` gives a sample rate.
        """
        options = FileOptions(self.rate_hz or rate_hz, dataset=self.dataset, are_defaults=True)
        recording = open_recording(self.path, options)
        partition = self.sample_range
        if partition is None:
            return recording

        def read_partition(sample_range: range) -> Iterator[np.ndarray]:
            file_range = partition[sample_range.start : sample_range.stop : sample_range.step]
            return recording.read(file_range)

        return replace(recording, sample_count=len(partition), read=read_partition)

    def open_validated(
        self,
        front_end: FrontEnd,
        min_sample_count: int,
        rate_hz: float | None,
        spacing_m: float | None,
    ) -> Recording:
        """Open the recording, and validate it against a front end and against `spans`.

        Args:
            front_end: The front end that must accept the recording's rate and channel count.
            min_sample_count: The minimum length, in samples at `front_end.rate_hz`.
            rate_hz: The default sample rate, as for `open_recording`.
            spacing_m: The channel spacing, which is required if a span is given in metres.

        Raises:
            DataError: The recording is unsuitable for `front_end`, or a span cannot be located.
        """
        recording = self.open_recording(rate_hz)
        try:
            validate_stream_for_front_end(front_end, recording.rate_hz, recording.channel_count)
        except StreamError as error:
            raise DataError(
                f"{self.path}: {error}; to train on this file, lower front_end.rate_hz and "
                "front_end.min_rate_hz, or use the events recipe"
            ) from error

        min_input_samples = int(min_sample_count * front_end.compute_input_ratio(recording.rate_hz))
        if recording.sample_count < min_input_samples:
            raise DataError(
                f"{self.path}: has {recording.sample_count} time steps, but the model's window "
                f"needs at least {min_input_samples}. Expected shape: (time, channel). To train on "
                "this file, shorten the window in the recipe's front_end, or use the events "
                "recipe, which fits its window to the data"
            )

        for span in self.spans:
            duration_s = recording.sample_count / recording.rate_hz
            if span.start_s >= duration_s:
                raise DataError(
                    f"{self.path}: a span has start_s = {span.start_s:g}; expected less than the "
                    f"recording's duration of {duration_s:g} s"
                )
            if spacing_m is None and math.isfinite(span.end_m):
                raise DataError(
                    f"{self.path}: a span has start_m and end_m, but the channel spacing is "
                    "unknown; pass --spacing"
                )
        return recording


def read_labels(path: Path) -> list[LabelledFile]:
    """Read the labels.csv file at `path`, and return its files in order of first appearance.

    Labels and group names are case-folded. A file without a group is a group of its own.

    Raises:
        DataError: The table is malformed or empty, or lists a file that does not exist.
    """
    groups_by_path: dict[Path, str] = {}
    spans_by_path: dict[Path, list[Span]] = {}
    for line_number, row in read_table(path, ("file", "label"), COLUMNS):
        try:
            if not row["file"] or not row["label"]:
                raise ValueError("the file or label cell is empty; expected a value in both")
            file_path = path.parent / row["file"].replace("\\", "/")
            if not file_path.is_file():
                raise ValueError(f"no such file: {row['file']!r}")

            group = row.get("group", "").casefold() or str(file_path.relative_to(path.parent))
            existing_group = groups_by_path.setdefault(file_path, group)
            if existing_group != group:
                raise ValueError(
                    f"group is {group!r}, but {row['file']!r} is already in group "
                    f"{existing_group!r}"
                )
            spans_by_path.setdefault(file_path, []).append(_parse_span(row))
        except (OSError, ValueError) as error:
            raise DataError(f"{path}, line {line_number}: {error}") from error

    if not spans_by_path:
        raise DataError(f"{path}: lists no recordings")
    return [
        LabelledFile(file_path, groups_by_path[file_path], tuple(spans))
        for file_path, spans in spans_by_path.items()
    ]


def _parse_span(row: dict[str, str]) -> Span:
    bounds: dict[str, float] = {}
    for start_column, end_column in (("start_s", "end_s"), ("start_m", "end_m")):
        has_start = bool(row.get(start_column))
        has_end = bool(row.get(end_column))
        if has_start != has_end:
            raise ValueError(f"expected both {start_column} and {end_column}, or neither")

        if has_start:
            bounds[start_column] = parse_number(row, start_column)
            bounds[end_column] = parse_number(row, end_column)
            if not 0 <= bounds[start_column] <= bounds[end_column] < math.inf:
                raise ValueError(
                    f"{start_column} is {row[start_column]} and {end_column} is {row[end_column]}; "
                    f"expected 0 <= {start_column} <= {end_column}"
                )
    return Span(row["label"].casefold(), **bounds)
