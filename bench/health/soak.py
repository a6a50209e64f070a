"""The `soak` part: measure the daemon's memory over a long stream, to detect leaks.

The stream repeats one block of samples faster than real time, and is divided into ten intervals.
At the start of each interval but the first, the detector process is suspended while the feed
continues, so it must then recover from a backlog. Memory is read at the end of each interval.
"""

import itertools
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bench.harness.rows import Row
from bench.tunnel.workload import Workload
from edge import Model
from edge.feeds.decoders.native import MAX_FRAME_BYTES
from edge.simulate.line import Line
from edge.testing.daemon_process import DaemonProcess
from edge.testing.repetition import iter_dithered_blocks

LOOP_S = 120
"""The duration of the repeated block, in stream time."""
STALL_S = 3.0
"""The duration of each suspension, in wall-clock time."""
INTERVAL_COUNT = 10
MAX_GROWTH_PERCENT = 10
SENSOR_COUNT = 16
LINE = Line(64, spacing_m=5, rate_hz=250)
# These multiples of real time are well below the daemon's capacity, so it recovers from a stall.
SENSOR_PLAYBACK_SPEED = 20
LINE_PLAYBACK_SPEED = 50


def run_sensor_soak_test(
    model_name: str, model: Model, workload: Workload, hours: float
) -> Iterator[Row]:
    """Run a soak test of `hours` of stream time on point sensors, with the clips of `workload`.

    `model_name` is passed to the daemon, and `model` is the same model, loaded.
    """
    labels = model.manifest.labels
    harmless_clips = [clip for clip in workload.clips if clip.labels.isdisjoint(labels)]
    samples = replace(workload, clips=harmless_clips).make_sensor_samples(SENSOR_COUNT, LOOP_S)
    # The first sensor also receives threats, which raise thousands of alarms a day, each with an
    # evidence clip.
    samples[:, :1] = workload.make_sensor_samples(1, LOOP_S)
    return _run_soak_test(
        daemon_options=[f"--model={model_name}"],
        loop_samples=samples,
        rate_hz=workload.rate_hz,
        speed=SENSOR_PLAYBACK_SPEED,
        hours=hours,
        data_description=f"{workload.data_description}, {SENSOR_COUNT} sensors",
        max_memory_mb=80,
    )


def run_line_soak_test(model_name: str, hours: float) -> Iterator[Row]:
    """Run a soak test of `hours` of stream time on a simulated line with recurring digging."""
    digging = LINE.event("hand digging", 150, 30, 20, level_db=25)
    return _run_soak_test(
        daemon_options=[f"--model={model_name}", f"--spacing={LINE.spacing_m}"],
        loop_samples=LINE.scene(LOOP_S, [digging]).samples(),
        rate_hz=LINE.rate_hz,
        speed=LINE_PLAYBACK_SPEED,
        hours=hours,
        data_description=f"simulated, {LINE.channels} channels",
    )


def report_memory_use(
    resident_mb: Sequence[float], data_description: str, max_memory_mb: float | None = None
) -> Iterator[Row]:
    """Yield the first and last memory readings, and the largest growth relative to the first.

    Args:
        resident_mb: The daemon's resident memory at the end of each interval.
        data_description: The `data` field of the rows.
        max_memory_mb: The target for the last reading, or None for no target.
    """
    initial_mb = resident_mb[0]
    yield Row("Soak: resident memory after 10% of the stream", initial_mb, "MB", data_description)

    label = "Soak: resident memory at the end"
    yield Row(label, resident_mb[-1], "MB", data_description, under=max_memory_mb)

    growth_percent = 100 * (max(resident_mb) / initial_mb - 1)
    label = "Soak: maximum memory growth after the first 10%"
    yield Row(label, growth_percent, "%", data_description, under=MAX_GROWTH_PERCENT)


def _run_soak_test(
    *,
    daemon_options: list[str],
    loop_samples: np.ndarray,
    rate_hz: float,
    speed: float,
    hours: float,
    data_description: str,
    max_memory_mb: float | None = None,
) -> Iterator[Row]:
    """Send `loop_samples`, (time, channel), to a daemon repeatedly, at `speed` times real time."""
    interval_s = hours * (3600 / INTERVAL_COUNT)
    loops_per_interval = max(1, round(interval_s / LOOP_S))
    resident_mb = []

    def iter_blocks(daemon: DaemonProcess) -> Iterator[np.ndarray]:
        for interval_index in range(INTERVAL_COUNT):
            if interval_index > 0:
                daemon.process.send_signal(signal.SIGSTOP)
                threading.Timer(STALL_S, daemon.process.send_signal, [signal.SIGCONT]).start()
            yield from itertools.repeat(loop_samples, loops_per_interval)
            resident_mb.append(daemon.read_resident_mb())

    with DaemonProcess("--feed=udp://127.0.0.1:0", *daemon_options) as daemon:
        blocks = iter_dithered_blocks(iter_blocks(daemon))
        daemon.send_blocks(blocks, rate_hz, speed, frame_bytes=MAX_FRAME_BYTES // 4)
        analysed_hours = daemon.stop_and_count_analysed_samples() / rate_hz / 3600

    data_description += f" at {speed:g}x real time, {INTERVAL_COUNT - 1} stalls of {STALL_S:g} s"
    label = "Soak: stream duration analysed"
    yield Row(label, analysed_hours, "h", data_description, at_least=0.99 * hours)
    yield from report_memory_use(resident_mb, data_description, max_memory_mb)
