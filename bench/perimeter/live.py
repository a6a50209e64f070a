"""Measures the daemon's load, memory and detection delay on a live 60 km line.

The daemon runs as a subprocess and receives its feed over loopback UDP. `field` reuses
`LiveLineBenchmark` to measure the optional features.
"""

import importlib.util
import math
import struct
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.rows import Row
from bench.harness.selective_pywt import compute_pywt_bands
from bench.harness.timing_comparison import TimingCase, compare_throughput
from edge.feeds.sender import ETHERNET_DATAGRAM_BYTES, LinkImpairment, send_blocks
from edge.site.feed_url import parse_feed_url
from edge.storage.database import encode_json
from edge.testing.daemon_process import DaemonProcess
from edge.testing.line_workload import RATE_HZ, SPACING_M, LineWorkload

DATA_DESCRIPTION = "simulated"
LINE_CHANNEL_COUNT = 37_500
ZONE_CHANNELS = 125
PACKET_CHANNELS = 716
"""The number of channels in one packet of `FEED_LAYOUT_TOML`."""
JUMBO_DATAGRAM_BYTES = 8972
UDP_URL = "udp://127.0.0.1:0"
TCP_URL = "tcp://127.0.0.1:0?listen=1"
LOSS_FRACTION = 0.01

DEFAULT_RUN_DURATION_S = 35.0
LONG_RUN_DURATION_S = 90.0
"""Only a run of this duration fills the evidence buffer."""
DIGGING_DURATION_S = 23.0
"""The duration of the digging event at the end of each run."""
LOAD_MEASUREMENT_S = 20.0
"""The stream time at the end of a run over which the CPU load is measured."""

PEER_CHANNEL_FRACTION = 0.04
"""The fraction of the channels on which PyWavelets is timed. The time is scaled to the line."""
PEER_CHUNK_CHANNELS = 16
PEER_SAMPLE_COUNT = 16_384
PEER_WAVELET_ARGUMENTS = ("db12", 6, tuple(range(1, 11)))
"""The wavelet, level and bands for `compute_pywt_bands`."""

FEED_LAYOUT_TOML = f"""[feed.layout]
sync = "5aa5"
header_bytes = 8
sample_type = "int16"
counter = {{ offset = 2, bytes = 2 }}
fragment = {{ offset = 4, bytes = 4 }}
packet_channels = {PACKET_CHANNELS}
"""

DaemonContextFactory = Callable[[DaemonProcess], AbstractContextManager[object]]


@dataclass(frozen=True)
class LiveRunResult:
    """The measurements of one run of the daemon."""

    cpu_load_percent: float
    """The percentage of one core that both processes use during the last `LOAD_MEASUREMENT_S`."""
    peak_mb: float
    """The sum of both processes' peak resident memory."""
    lost_sample_count: int
    """The number of time steps that were sent but not analysed."""
    alarm_starts: list[dict[str, Any]]
    """The JSON record of each alarm's start."""
    detection_delays_s: list[float]
    """The stream time from the start of the digging event to each alarm that matches it."""


class LiveLineBenchmark:
    """Sends a simulated line that ends with one digging event to a new daemon for each run.

    Args:
        model_name: The name of a shipped model, or the path of a bundle.
        scale: The factor by which to multiply `LINE_CHANNEL_COUNT`. If it is not 1, the stream is
            sent at five times real time.
    """

    def __init__(self, model_name: str, scale: float) -> None:
        self.channel_count = round(LINE_CHANNEL_COUNT * scale)
        self.workload = LineWorkload(self.channel_count)
        # The site file is in a temporary directory, so a bundle's path must be absolute.
        model_path = Path(model_name)
        self._model_name = str(model_path.absolute()) if model_path.is_file() else model_name
        self._playback_speed = 1 if scale == 1 else 5

    def run(
        self,
        site_tables: str = "",
        *options: str,
        context_factory: DaemonContextFactory = nullcontext,
        frame_bytes: int = ETHERNET_DATAGRAM_BYTES,
        duration_s: float = DEFAULT_RUN_DURATION_S,
        should_offload: bool = False,
        sample_type: str = "int16",
        url: str = UDP_URL,
        loss_fraction: float = 0.0,
    ) -> LiveRunResult:
        """Start a daemon, send it the line, stop it, and return the measurements.

        Args:
            site_tables: TOML tables to add to the site file. If they include `FEED_LAYOUT_TOML`,
                the sender uses that layout instead of native frames.
            *options: Additional command-line options for the daemon.
            context_factory: Creates a context that is active while the daemon runs.
            frame_bytes: The maximum size of a native frame.
            duration_s: The stream's duration.
            should_offload: Whether the sender passes batches of datagrams to the kernel, which
                stands in for a network card's receive offload.
            sample_type: The type in which the samples are sent.
            url: The feed's URL.
            loss_fraction: The fraction of the packets that the sender omits, at random.
        """
        digging = self.workload.line.event(
            "hand digging",
            position_m=0.7 * self.channel_count * SPACING_M,
            start_s=duration_s - DIGGING_DURATION_S,
            length_s=DIGGING_DURATION_S,
            level_db=18,
        )
        blocks = (
            block.astype(sample_type, copy=False)
            for block in self.workload.iter_blocks(duration_s, [digging])
        )
        encode_packets = _encode_layout_packets if FEED_LAYOUT_TOML in site_tables else None
        measurement_start_index = (duration_s - LOAD_MEASUREMENT_S) * RATE_HZ

        with tempfile.TemporaryDirectory() as site_directory:
            site_path = Path(site_directory, "site.toml")
            site_path.write_text(self._format_site_file(site_tables, url))
            with DaemonProcess(str(site_path), *options) as daemon, context_factory(daemon):
                send_progress = send_blocks(
                    blocks,
                    RATE_HZ,
                    parse_feed_url(daemon.url),
                    speed=self._playback_speed,
                    impairment=LinkImpairment(loss_fraction),
                    frame_bytes=frame_bytes,
                    encode_packets=encode_packets,
                    should_offload=should_offload,
                )
                send_start_s = time.monotonic()
                initial_cpu_time_s = 0.0
                for totals in send_progress:
                    if not initial_cpu_time_s and totals.sample_count >= measurement_start_index:
                        initial_cpu_time_s = daemon.read_cpu_time_s()

                cpu_time_s = daemon.read_cpu_time_s() - initial_cpu_time_s
                peak_mb = daemon.read_peak_resident_mb()
                analysed_sample_count = daemon.stop_and_count_analysed_samples()

        alarm_starts = [record for record in daemon.records if record.get("state") == "start"]
        detection_delays_s = [
            (alarm["seen_s"] - send_start_s) * self._playback_speed - digging.start_s
            for alarm in alarm_starts
            if alarm["label"] == "digging"
            and abs(alarm["channel"] - digging.channel) <= digging.radius_channels
        ]
        return LiveRunResult(
            cpu_load_percent=100 * cpu_time_s / LOAD_MEASUREMENT_S,
            peak_mb=peak_mb,
            lost_sample_count=round(duration_s * RATE_HZ) - analysed_sample_count,
            alarm_starts=alarm_starts,
            detection_delays_s=detection_delays_s,
        )

    def _format_site_file(self, site_tables: str, url: str) -> str:
        """Return a site file with the model, the feed, `site_tables` and equally sized zones."""
        zone_tables = "".join(
            "[[zones]]\n"
            f'name = "{first_channel}"\n'
            f"channels = [{first_channel}, {first_channel + ZONE_CHANNELS - 1}]\n"
            for first_channel in range(0, self.channel_count, ZONE_CHANNELS)
        )
        return (
            f"models = [{encode_json(self._model_name)}]\n"
            'state = "."\n'
            "[feed]\n"
            f'url = "{url}"\n'
            f"rate_hz = {RATE_HZ}\n"
            f"channels = {self.channel_count}\n"
            f"spacing_m = {SPACING_M}\n"
            f"{site_tables}\n"
            f"{zone_tables}"
        )


def _encode_layout_packets(start_index: int, samples: np.ndarray) -> list[bytes]:
    """Encode int16 `samples`, with shape (time, channel), as packets of `FEED_LAYOUT_TOML`."""
    return [
        struct.pack("<HHI", 0xA55A, sample_index % 2**16, fragment_index)
        + row[first_channel:][:PACKET_CHANNELS].tobytes()
        for sample_index, row in enumerate(samples, start_index)
        for fragment_index, first_channel in enumerate(range(0, len(row), PACKET_CHANNELS))
    ]


def report_live_run(
    description: str,
    result: LiveRunResult,
    max_load_percent: float | None = None,
    max_memory_mb: float = 700,
) -> Iterator[Row]:
    """Yield the rows for one run's CPU load, lost time steps and peak memory.

    Args:
        description: The run's configuration, which completes the label of the first row.
        result: The run's measurements.
        max_load_percent: The target for the load, or None if there is no target.
        max_memory_mb: The target for the peak memory.
    """
    yield Row(
        f"Daemon's load, {description}",
        result.cpu_load_percent,
        "% of a core",
        DATA_DESCRIPTION,
        under=max_load_percent,
    )
    yield Row("  time steps lost", result.lost_sample_count, "", DATA_DESCRIPTION, under=1)
    yield Row("  peak resident memory", result.peak_mb, "MB", DATA_DESCRIPTION, under=max_memory_mb)


def _compare_with_pywavelets(
    run_daemon: Callable[[], LiveRunResult], channel_count: int
) -> tuple[LiveRunResult, float]:
    """Call `run_daemon`, and return its result and its speed-up over PyWavelets.

    PyWavelets computes only the wavelet bands. It is timed immediately before and after the run,
    and the two times are averaged. The speed-up is NaN if PyWavelets is not installed.
    """
    if importlib.util.find_spec("pywt") is None:
        return run_daemon(), math.nan

    shape = (round(PEER_CHANNEL_FRACTION * channel_count), PEER_SAMPLE_COUNT)
    signals = np.random.default_rng(0).standard_normal(shape, np.float32)
    chunks = np.array_split(signals, len(signals) // PEER_CHUNK_CHANNELS)
    peer_case = TimingCase(
        lambda: [compute_pywt_bands(chunk, *PEER_WAVELET_ARGUMENTS) for chunk in chunks],
        signals.size / RATE_HZ,
    )

    throughput_before = compare_throughput({"peer": peer_case})["peer"]
    result = run_daemon()
    throughput_after = compare_throughput({"peer": peer_case})["peer"]
    peer_load_percent = 100 * channel_count * (1 / throughput_before + 1 / throughput_after) / 2
    return result, peer_load_percent / result.cpu_load_percent


def _measure_ungated_run(
    benchmark: LiveLineBenchmark, description: str, *, has_peer: bool, **run_options: Any
) -> Generator[Row, None, LiveRunResult]:
    """Run the daemon with `--no-gate`, yield the rows with their targets, and return the result."""
    run_daemon = partial(benchmark.run, "", "--no-gate", **run_options)
    if has_peer:
        result, speed_up = _compare_with_pywavelets(run_daemon, benchmark.channel_count)
    else:
        result = run_daemon()
        speed_up = math.nan
    yield from report_live_run(description, result, max_load_percent=15, max_memory_mb=300)
    if not math.isnan(speed_up):
        row_label = "  speed-up over PyWavelets computing only ten bands"
        yield Row(row_label, speed_up, "x", DATA_DESCRIPTION, at_least=7.7)
    return result


def measure_live_daemon(model_name: str, scale: float, *, has_peer: bool) -> Iterator[Row]:
    """Measure the daemon with separate int16 datagrams, and then with each other kind of feed.

    The first run also checks that the digging event is detected, and that nothing else is.
    `model_name` and `scale` are passed to `LiveLineBenchmark`. `has_peer` enables the comparison
    with PyWavelets, which computes the bands of the shipped model.
    """
    benchmark = LiveLineBenchmark(model_name, scale)
    description = f"{benchmark.channel_count:,} channels, every cell scored"
    result = yield from _measure_ungated_run(
        benchmark, description, has_peer=has_peer, duration_s=LONG_RUN_DURATION_S
    )

    matching_alarm_count = len(result.detection_delays_s)
    other_alarm_count = len(result.alarm_starts) - matching_alarm_count
    row_label = "  alarms that match the simulated digging"
    yield Row(row_label, matching_alarm_count, "", DATA_DESCRIPTION, at_least=1)
    yield Row("  other alarms", other_alarm_count, "", DATA_DESCRIPTION, under=1)
    if result.detection_delays_s:
        row_label = "  delay from first blow to alarm output"
        yield Row(row_label, result.detection_delays_s[0], "s", DATA_DESCRIPTION, under=8)

    yield from _measure_ungated_run(
        benchmark, "with receive offload", has_peer=has_peer, should_offload=True
    )
    yield from report_live_run("with jumbo frames", benchmark.run(frame_bytes=JUMBO_DATAGRAM_BYTES))

    row_label = "  load per byte, relative to int16 datagrams"
    for description, run, size_ratio in (
        ("with float32 samples", partial(benchmark.run, sample_type="float32"), 2),
        ("over TCP", partial(benchmark.run, url=TCP_URL), 1),
    ):
        other_result = run()
        yield from report_live_run(description, other_result)
        load_ratio = other_result.cpu_load_percent / size_ratio / result.cpu_load_percent
        yield Row(row_label, load_ratio, "x", DATA_DESCRIPTION, under=1.3)

    # Many of these time steps are incomplete, so they are not expected to count as analysed.
    lossy_result = benchmark.run(loss_fraction=LOSS_FRACTION)
    load_row, _, memory_row = report_live_run("with 1% of the datagrams lost", lossy_result)
    yield from (load_row, memory_row)
    detection_count = len(lossy_result.detection_delays_s)
    row_label = "  alarms that match the digging despite the loss"
    yield Row(row_label, detection_count, "", DATA_DESCRIPTION, at_least=1)
