"""Measures the load and the latency of a directory feed, whose files arrive in real time.

The daemon runs with its journal, evidence and history. The reference is a scan of the same files.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bench.harness.rows import Row
from bench.perimeter.line_files import FILE_DURATION_S, START_S, write_line_files
from bench.perimeter.live import LINE_CHANNEL_COUNT
from edge import DasedgeError, Model
from edge.core.stream import FileCursor
from edge.scan.scan import Scan
from edge.service.feed_opening import read_file_cursor
from edge.testing.daemon_process import DaemonProcess

DATA_DESCRIPTION = "simulated"
NARROW_CHANNEL_COUNT = 1000
ARCHIVE_FILE_COUNT = 100_000
POLL_INTERVAL_S = 0.02
TIMEOUT_S = 120


class FeedResult(NamedTuple):
    """The measurements for the files after the first, which includes the start-up."""

    cpu_time_s: float
    duration_s: float
    max_delay_s: float
    """The longest time from a file's completion to the start of its analysis."""


def measure_directory_feed(model_name: str, model: Model, scale: float) -> Iterator[Row]:
    """Measure a 60 km line, and a short line whose directory also contains a large archive.

    `scale` multiplies the long line's channel count, and the number of files in the archive.
    """
    channel_count = round(LINE_CHANNEL_COUNT * scale)
    with tempfile.TemporaryDirectory() as work_directory:
        paths = write_line_files(Path(work_directory, "written"), channel_count)
        first_time_s = _measure_scan_time_s(model, paths[:1])
        scan_time_s = _measure_scan_time_s(model, paths) - first_time_s
        result = _run_feed(model_name, paths, Path(work_directory), archive_file_count=0)
    yield from _build_rows(f"Directory feed of {channel_count:,} channels", result)
    ratio = result.cpu_time_s / scan_time_s
    yield Row("  CPU time relative to a scan of the files", ratio, "x", DATA_DESCRIPTION, under=1.2)

    for file_count in (0, round(ARCHIVE_FILE_COUNT * scale)):
        with tempfile.TemporaryDirectory() as work_directory:
            paths = write_line_files(Path(work_directory, "written"), NARROW_CHANNEL_COUNT)
            result = _run_feed(model_name, paths, Path(work_directory), file_count)
        label = f"Directory feed of {NARROW_CHANNEL_COUNT:,} channels, {file_count:,} older files"
        yield from _build_rows(label, result)


def _build_rows(label: str, result: FeedResult) -> Iterator[Row]:
    yield Row(label, 100 * result.cpu_time_s / result.duration_s, "% of a core", DATA_DESCRIPTION)
    delay_label = "  longest delay from a file's completion to its analysis"
    yield Row(delay_label, result.max_delay_s, "s", DATA_DESCRIPTION, under=2)


def _measure_scan_time_s(model: Model, paths: list[Path]) -> float:
    """Return the CPU time of the faster of two scans of `paths`."""
    cpu_times_s = []
    for _ in range(2):
        started_s = time.process_time()
        list(Scan(model, paths).iter_reports())
        cpu_times_s.append(time.process_time() - started_s)
    return min(cpu_times_s)


def _run_feed(
    model_name: str, paths: list[Path], work_directory: Path, archive_file_count: int
) -> FeedResult:
    """Move each of `paths` into the directory of a running daemon, at the pace of the stream."""
    feed_directory = work_directory / "feed"
    state_directory = work_directory / "state"
    feed_directory.mkdir()
    for file_index in range(archive_file_count):
        archive_path = feed_directory / f"-{file_index}.h5"
        archive_path.touch()
        os.utime(archive_path, (START_S, START_S))
    paths[0].rename(feed_directory / paths[0].name)

    options = (f"--feed={feed_directory.as_uri()}", f"--state={state_directory}")
    delays_s = []
    with DaemonProcess(f"--model={model_name}", *options) as daemon:
        _wait_for_stream_time(state_directory, FILE_DURATION_S - 0.001)
        started_s = time.monotonic()
        initial_cpu_time_s = daemon.read_cpu_time_s()
        for file_index, path in enumerate(paths[1:], start=1):
            completed_s = time.monotonic()
            path.rename(feed_directory / path.name)
            _wait_for_file(state_directory, path.name)
            delays_s.append(time.monotonic() - completed_s)
            time.sleep(max(0, started_s + file_index * FILE_DURATION_S - time.monotonic()))
        _wait_for_stream_time(state_directory, len(paths) * FILE_DURATION_S - 0.001)
        cpu_time_s = daemon.read_cpu_time_s() - initial_cpu_time_s
        return FeedResult(cpu_time_s, time.monotonic() - started_s, max(delays_s))


def _wait_for_cursor(state_directory: Path, is_reached: Callable[[FileCursor], bool]) -> None:
    """Wait until the cursor in the journal satisfies `is_reached`."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while not ((cursor := read_file_cursor(state_directory)) and is_reached(cursor)):
        if time.monotonic() > deadline_s:
            raise DasedgeError(f"the daemon did not analyse a file within {TIMEOUT_S} s")
        time.sleep(POLL_INTERVAL_S)


def _wait_for_file(state_directory: Path, name: str) -> None:
    _wait_for_cursor(state_directory, lambda cursor: cursor.path.endswith(os.fsencode(name)))


def _wait_for_stream_time(state_directory: Path, elapsed_s: float) -> None:
    end_ns = 1e9 * (START_S + elapsed_s)
    _wait_for_cursor(state_directory, lambda cursor: cursor.next_time_ns >= end_ns)
