"""Measures the cost of the history of a 60 km line: CPU load, disk space and read time."""

import itertools
import math
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from bench.harness.rows import Row
from bench.harness.timing_comparison import TimingCase, compare_throughput
from bench.perimeter import threats
from bench.perimeter.live import LINE_CHANNEL_COUNT
from bench.perimeter.street import load_street_samples
from edge.core.clock import Clocks
from edge.core.errors import DasedgeError
from edge.core.stream import SampleBlock, Source
from edge.service.core import DaemonCore
from edge.service.stream_processor import StreamProcessor
from edge.site.loading import load_site
from edge.site.site_file import read_site
from edge.storage import history_file
from edge.storage.history_file import MAX_FILE_DURATION_S, HistoryLayout, read_blocks
from edge.storage.history_view import HistoryView
from edge.testing.line_workload import RATE_HZ, SPACING_M, LineWorkload

DAY_S = 86_400
START_TIME_S = 1.8e9
"""The Unix time of the first sample."""
STREET_COPY_COUNT = 20
WRITE_TIMEOUT_S = 60
STREET_DURATION_S = 180
ROUND_DURATION_S = 10
"""The stream time that one timed round processes."""
BLOCK_SAMPLES = 50
HISTORY_BLOCK_S = 10
"""The stream time that one block of a history file covers."""
HISTORY_QUOTA_MB = 2000


def measure_history_cost(
    model_name: str, data_directory: Path | None, scale: float
) -> Iterator[Row]:
    """Measure the CPU load that recording the history adds, and the size and read time of one day.

    Args:
        model_name: The name or path of the model.
        data_directory: The directory that contains street/. If None, only the load is measured.
        scale: The factor by which to multiply the channel count of the load measurement.
    """
    channel_count = round(LINE_CHANNEL_COUNT * scale)
    loop_samples = np.concatenate(list(LineWorkload(channel_count).iter_blocks(1, [])))
    with ExitStack() as stack:
        cases = {}
        for case_name, quota_mb in (("enabled", HISTORY_QUOTA_MB), ("disabled", 0)):
            source = Source(0, channel_count, RATE_HZ, SPACING_M)
            processor, _ = _create_processor(stack, model_name, source, quota_mb)
            loop_blocks = np.array_split(loop_samples, len(loop_samples) // BLOCK_SAMPLES)
            progress = processor.run(_add_timestamps(itertools.cycle(loop_blocks), RATE_HZ))
            cases[case_name] = TimingCase(partial(_process_round, progress), ROUND_DURATION_S)
        throughputs = compare_throughput(cases, round_count=9)

    load_percent = 100 / throughputs["enabled"] - 100 / throughputs["disabled"]
    row_label = f"Load of recording the history of {channel_count:,} channels"
    yield Row(row_label, load_percent, "% of a core", "simulated", under=2)
    if data_directory:
        yield from _measure_street_history(model_name, data_directory)


def _create_processor(
    stack: ExitStack, model_name: str, source: Source, history_quota_mb: float
) -> tuple[StreamProcessor, Path]:
    """Return a processor that stores no evidence, and its state directory, which `stack` owns."""
    state_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    site_settings = read_site(
        None,
        models=[model_name],
        feed={"spacing_m": source.spacing_m},
        history={"quota_mb": history_quota_mb},
        evidence={"quota_mb": 0},
    )
    site = load_site(site_settings)
    core = stack.enter_context(DaemonCore(site, state_directory, output_names=(), clocks=Clocks()))
    processor = StreamProcessor(site, source, start_s=0, services=core.services)
    return processor, state_directory


def _add_timestamps(blocks: Iterator[np.ndarray], rate_hz: float) -> Iterator[SampleBlock]:
    """Yield `blocks` with consecutive timestamps that start at `START_TIME_S`."""
    sample_count = 0
    for block in blocks:
        yield SampleBlock(block, round(1e9 * (START_TIME_S + sample_count / rate_hz)))
        sample_count += len(block)


def _process_round(progress: Iterator[object]) -> None:
    """Advance `progress`, which yields once for each block, by `ROUND_DURATION_S` of stream."""
    deque(itertools.islice(progress, ROUND_DURATION_S * RATE_HZ // BLOCK_SAMPLES), maxlen=0)


def _measure_street_history(model_name: str, data_directory: Path) -> Iterator[Row]:
    """Record the history of the street, and measure a day of it tiled to 60 km.

    The recorded line consists of adjacent copies of the street that start at different times, so
    that there is traffic on every channel.
    """
    street_samples = load_street_samples(data_directory)
    sample_count = STREET_DURATION_S * threats.RATE_HZ
    offsets = np.linspace(0, len(street_samples) - sample_count, STREET_COPY_COUNT).astype(int)
    line_samples = np.hstack([street_samples[offset : offset + sample_count] for offset in offsets])
    channel_count = line_samples.shape[1]

    with ExitStack() as stack:
        source = Source(0, channel_count, threats.RATE_HZ, threats.SPACING_M)
        processor, state_directory = _create_processor(stack, model_name, source, HISTORY_QUOTA_MB)
        for _ in processor.run(_add_timestamps(iter([line_samples]), threats.RATE_HZ)):
            pass

        # Another thread writes the history, so wait until every block is on disk.
        history_blocks = list(read_blocks(state_directory, 0, math.inf))
        deadline_s = time.monotonic() + WRITE_TIMEOUT_S
        while len(history_blocks) < STREET_DURATION_S // HISTORY_BLOCK_S:
            if time.monotonic() > deadline_s:
                raise DasedgeError(f"the history was not written within {WRITE_TIMEOUT_S} s")
            time.sleep(0.1)
            history_blocks = list(read_blocks(state_directory, 0, math.inf))

        tile_count = round(LINE_CHANNEL_COUNT * SPACING_M / (channel_count * threats.SPACING_M))
        tiled_blocks = [np.tile(block.decode_rows(), tile_count) for block in history_blocks]
        tiled_layout = _repeat_layout(history_blocks[0].layout, tile_count)
        yield from _measure_day(state_directory / "day", tiled_layout, tiled_blocks)


def _repeat_layout(layout: HistoryLayout, tile_count: int) -> HistoryLayout:
    """Return `layout` with its cells repeated `tile_count` times."""
    columns = np.vstack([layout.positions_m, layout.zone_indices, layout.thresholds])
    compressed_columns = history_file.pack_array(np.tile(columns, tile_count).astype("<f4"))
    return replace(
        layout, channels=layout.channels * tile_count, compressed_columns=compressed_columns
    )


def _measure_day(
    state_directory: Path, layout: HistoryLayout, blocks: list[np.ndarray]
) -> Iterator[Row]:
    """Write one day of history that repeats `blocks`, and measure its size and its read time.

    Each of `blocks` holds uint8 codes with shape (row, plane, cell).
    """
    history_directory = state_directory / history_file.HISTORY_DIRECTORY_NAME
    history_directory.mkdir(parents=True)
    block_cycle = itertools.cycle(blocks)
    total_bytes = 0
    for file_start_s in np.arange(START_TIME_S, START_TIME_S + DAY_S, MAX_FILE_DURATION_S).tolist():
        file_end_s = file_start_s + MAX_FILE_DURATION_S
        frames = (
            history_file.encode_block_frame(next(block_cycle), block_start_s, layout.row_s, {})
            for block_start_s in np.arange(file_start_s, file_end_s, HISTORY_BLOCK_S).tolist()
        )
        path = history_directory / history_file.format_file_name(file_start_s, "0")
        total_bytes += path.write_bytes(history_file.encode_frame(layout) + b"".join(frames))
    row_label = "  size of one day for 60 km, with street traffic on every channel"
    yield Row(row_label, total_bytes / 1e6, "MB", "real", under=1000)

    for span_name, duration_s in (("ten minutes", 600), ("one day", DAY_S)):
        initial_cpu_time_s = time.process_time()
        HistoryView(
            state_directory,
            span_s=(START_TIME_S, START_TIME_S + duration_s),
            channels=range(layout.channels),
            row_count=600,
            max_column_count=1000,
        )
        cpu_time_s = time.process_time() - initial_cpu_time_s
        yield Row(f"  CPU time to read {span_name} as an image", cpu_time_s, "s", "real")
