"""Finds the labelled recordings of a data set, in any of three directory layouts.

Labels come from a labels.csv file, from one directory for each class, or from the label.txt lists
of the public BJTU data set. docs/training.md describes the layouts.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calibration.data.labels import LABELS_FILE, LabelledFile, Span, read_labels
from calibration.data.tables import MAX_TABLE_BYTES, MAX_TABLE_CELLS
from edge.core.errors import DataError, RecordingError
from edge.core.files import read_text
from edge.core.limits import is_mismatch
from edge.recordings.discovery import find_recordings
from edge.recordings.registry import find_format_by_suffix

SPLITS = ("train", "test")
BJTU_LIST_FILE = "label.txt"
# The BJTU files do not store a sample rate. Their authors state that all were resampled to this.
BJTU_RATE_HZ = 10_000.0
# Maps the names of BJTU's class directories to labels.
BJTU_LABELS = {
    "dig": "digging",
    "knock": "knocking",
    "water": "watering",
    "shake": "shaking",
    "walk": "walking",
}
_BJTU_STEM_PATTERN = re.compile(r"(?P<session>(?P<day>\d{6})_.*)_single_data_\d+")
# The groups are the file's relative path, its class directory, and the class number.
_BJTU_LINE_PATTERN = re.compile(r"/?(([^/]+)/.+?)\s+(\d+)")
# Matches the numeric prefix of a class directory's name, such as the "02_" of "02_dig".
_NUMERIC_PREFIX_PATTERN = re.compile(r"^\d+[_ -](?=.)")


@dataclass(frozen=True)
class DataSet:
    """The labelled files of a training split and a test split, either of which may be empty."""

    name: str
    train: list[LabelledFile]
    test: list[LabelledFile]
    rate_hz: float | None
    """The sample rate of files that do not store one."""
    spacing_m: float | None
    """The channel spacing, which maps spans that are given in metres to channels."""


def open_data_set(
    folder: Path,
    rate_hz: float | None,
    spacing_m: float | None,
    allow_spacing_mismatch: bool = False,
    dataset: str | None = None,
) -> DataSet:
    """List the labelled files of a data set, and determine its sample rate and channel spacing.

    Args:
        folder: The data set's root directory.
        rate_hz: The sample rate of files that do not store one. For BJTU files, it defaults to
            `BJTU_RATE_HZ`.
        spacing_m: The channel spacing, which is used if the first file does not store one.
        allow_spacing_mismatch: Whether a stored spacing that contradicts `spacing_m` replaces it,
            instead of raising an error.
        dataset: The name of the array to read from each file.

    Raises:
        DataError: The directory has no valid labels, or `spacing_m` contradicts the first file.
    """

    def list_files(split: str) -> list[LabelledFile]:
        # Unlike `Path.relative_to`, `relpath` accepts a listed file that is outside `folder`.
        return [
            replace(
                file,
                dataset=dataset,
                relative_path=Path(os.path.relpath(file.path, folder)).as_posix(),
            )
            for file in read_split(folder, split)
        ]

    training_files = list_files("train")
    test_files = list_files("test")
    all_files = training_files + test_files
    if not all_files:
        raise DataError(
            f"{folder}: contains no labelled recordings; expected a {LABELS_FILE}, a "
            f"{BJTU_LIST_FILE}, or one subdirectory of recordings for each class"
        )

    # Only BJTU files have a `day`.
    if rate_hz is None and all(file.day for file in all_files):
        rate_hz = BJTU_RATE_HZ

    first_file = all_files[0]
    stored_spacing_m = _read_stored_spacing_m(first_file, rate_hz)
    if is_mismatch(spacing_m, stored_spacing_m) and not allow_spacing_mismatch:
        raise DataError(
            f"{first_file.path}: its channel spacing is {stored_spacing_m:g} m, which contradicts "
            f"--spacing {spacing_m:g}"
        )

    return DataSet(
        name=folder.resolve().name,
        train=training_files,
        test=test_files,
        rate_hz=rate_hz,
        spacing_m=stored_spacing_m or spacing_m,
    )


def _read_stored_spacing_m(file: LabelledFile, rate_hz: float | None) -> float | None:
    if find_format_by_suffix(file.path).may_lack_rate:
        return None
    try:
        return file.open_recording(rate_hz).spacing_m
    except RecordingError:
        # `build_inventory` reports unreadable files.
        return None


def merge_data_sets(data_sets: Sequence[DataSet]) -> DataSet:
    """Concatenate the splits of `data_sets`.

    Groups with the same name are assumed to be the same location or day, and become one group. If
    there are several data sets, each file's `relative_path` is prefixed with its data set's name.

    Raises:
        DataError: The data sets differ in `rate_hz` or `spacing_m`.
    """
    reference = data_sets[0]
    for data_set in data_sets:
        if (data_set.rate_hz, data_set.spacing_m) != (reference.rate_hz, reference.spacing_m):
            raise DataError(
                f"--data {data_set.name} has {_format_rate_and_spacing(data_set)}; expected "
                f"{_format_rate_and_spacing(reference)}, as in --data {reference.name}"
            )

    def add_prefix(file: LabelledFile, data_set: DataSet) -> LabelledFile:
        if len(data_sets) == 1 or file.relative_path is None:
            return file
        return replace(file, relative_path=f"{data_set.name}/{file.relative_path}")

    return replace(
        reference,
        name=" + ".join(data_set.name for data_set in data_sets),
        train=[add_prefix(file, data_set) for data_set in data_sets for file in data_set.train],
        test=[add_prefix(file, data_set) for data_set in data_sets for file in data_set.test],
    )


def _format_rate_and_spacing(data_set: DataSet) -> str:
    rate_text = "unspecified" if data_set.rate_hz is None else f"{data_set.rate_hz} Hz"
    spacing_text = "unspecified" if data_set.spacing_m is None else f"{data_set.spacing_m} m"
    return f"sample rate {rate_text} and spacing {spacing_text}"


def read_split(directory: Path, split: str) -> list[LabelledFile]:
    """Return the files of the "train" or "test" `split` of the data set in `directory`.

    If `directory` has no subdirectories for the splits, all its files are in the "train" split.
    """
    if not directory.is_dir():
        raise DataError(f"{directory}: no such directory")
    is_test_split = split == "test"
    split_directory = _find_entry(directory, split)
    test_directory = _find_entry(directory, "test")
    root_labels_path = _find_entry(directory, LABELS_FILE)

    # A split's own labels.csv takes precedence over one in the root directory.
    if split_directory and (split_labels_path := _find_entry(split_directory, LABELS_FILE)):
        return read_labels(split_labels_path)

    if root_labels_path:
        test_directory = test_directory or directory / "test"
        return [
            file
            for file in read_labels(root_labels_path)
            if file.path.is_relative_to(test_directory) == is_test_split
        ]

    if split_directory is None:
        if is_test_split:
            return []
        if test_directory:
            return _read_class_directories(directory)
        split_directory = directory

    list_path = _find_entry(split_directory, BJTU_LIST_FILE)
    return _read_bjtu_list(list_path) if list_path else _read_class_directories(split_directory)


def _find_entry(directory: Path, name: str) -> Path | None:
    """Return the entry of `directory` whose case-folded name is `name`, if there is one."""
    entries = directory.iterdir() if directory.is_dir() else ()
    return next((entry for entry in entries if entry.name.casefold() == name), None)


def _read_class_directories(directory: Path) -> list[LabelledFile]:
    """List the recordings in the subdirectories of `directory`, each of which is one class.

    Each subdirectory of a class directory is a group. Any other file is a group of its own.
    """
    files = []
    for class_directory in sorted(directory.iterdir()):
        name = class_directory.name
        if not class_directory.is_dir() or name.casefold() in SPLITS or name.startswith("."):
            continue

        label = _NUMERIC_PREFIX_PATTERN.sub("", name)
        for path in find_recordings(class_directory):
            path_parts = path.relative_to(class_directory).parts
            group = path_parts[0] if len(path_parts) > 1 else f"{name}/{path.name}"
            files.append(_create_labelled_file(path, label, group))
    return files


def _read_bjtu_list(path: Path) -> list[LabelledFile]:
    """Read a label.txt, whose lines each have a path relative to it and then a class number."""
    try:
        lines = read_text(path, MAX_TABLE_BYTES, MAX_TABLE_CELLS, item_delimiters="\n").splitlines()
    except ValueError as error:
        raise DataError(f"{path}: {error}") from error

    files = []
    directory_names_by_class: dict[str, str] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        match = _BJTU_LINE_PATTERN.fullmatch(line.strip().replace("\\", "/"))
        if match is None:
            raise DataError(
                f"{path}, line {line_number}: expected /CLASS/FILE followed by a class number"
            )

        relative_path, directory_name, class_number = match.groups()
        expected_name = directory_names_by_class.setdefault(class_number, directory_name)
        if directory_name != expected_name:
            raise DataError(
                f"{path}, line {line_number}: class {class_number} has the directory "
                f"{directory_name!r}; expected {expected_name!r}, as on an earlier line"
            )

        class_name = _NUMERIC_PREFIX_PATTERN.sub("", directory_name).casefold()
        label = BJTU_LABELS.get(class_name, class_name)
        files.append(_create_labelled_file(path.parent / relative_path, label, group=relative_path))
    return files


def _create_labelled_file(path: Path, label: str, group: str) -> LabelledFile:
    """Return the file at `path` with a single span of `label` that covers all of it.

    The recording session in a BJTU file name replaces `group`, because the files of one session are
    too similar to be divided between training and validation.
    """
    day = ""
    if match := _BJTU_STEM_PATTERN.fullmatch(path.stem):
        group = match["session"]
        day = match["day"]
    return LabelledFile(path, group.casefold(), spans=(Span(label.casefold()),), day=day)
