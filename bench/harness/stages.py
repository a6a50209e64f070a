"""The `stages` part: any model's size, latency per stage, throughput and daemon footprint.

The input is random noise, so the part needs no recordings and runs on a board's base install.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from bench.harness.durations import TIME_BUDGET_S, make_time_limited_case, measure_durations_s
from bench.harness.network_runners import (
    DATA_DESCRIPTION,
    SPACING_M,
    count_channels_per_run,
    count_windows_per_run,
    make_float_runner,
    make_network_runner,
)
from bench.harness.rows import Row
from bench.harness.timed_models import ONNX_PARAMETERS_KEY, TimedModel
from bench.harness.timing_comparison import compare_throughput
from calibration.scoring.evaluate import build_feature_probe
from edge import Detector, Model
from edge.front_ends.feature_extractor import FeatureExtractor
from edge.model.loading import StreamingModel, WindowedModel
from edge.testing.daemon_process import DaemonProcess

THROUGHPUT_HOP_SAMPLES = 1 << 20
"""The maximum number of samples in one hop of the throughput test, summed over its channels."""
MAX_THROUGHPUT_CHANNELS = 1024
NOISE_HOP_COUNT = 4
INT8_NETWORK_STAGE = "Network, int8"
STAGE_NAMES = (
    "Streaming transform",
    "Windowing and gate",
    "Feature extraction",
    INT8_NETWORK_STAGE,
)


def iter_noise_hops(model: Model, channel_count: int) -> Iterator[np.ndarray]:
    """Cycle endlessly through `NOISE_HOP_COUNT` hops of int16 noise, each (time, channel)."""
    shape = (NOISE_HOP_COUNT, model.manifest.front_end.hop_samples, channel_count)
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    return itertools.cycle((20 * noise).astype(np.int16))


def report_model_size(timed_model: TimedModel) -> Iterator[Row]:
    """Yield the model's parameter count and FLOPs with their cross-checks, and its time scales."""
    manifest = timed_model.model.manifest
    graph_counts = timed_model.graph_counts

    yield Row("Parameters", manifest.parameters, "", "")
    if timed_model.timing_bundle:
        onnx_parameter_count = int(timed_model.timing_bundle.arrays[ONNX_PARAMETERS_KEY])
        yield Row("  counted in the ONNX graph", onnx_parameter_count, "", "")
    label = "  weights in the int8 graph, with batch norms and pooling folded in"
    yield Row(label, graph_counts.weight_count, "", "")

    yield Row("Network FLOPs per window", manifest.window_flops, "", "")
    yield Row("  counted in the int8 graph", graph_counts.flops, "", "")

    yield Row("Window length", 1000 * manifest.front_end.window_s, "ms", "")
    if manifest.receptive_field_s > manifest.front_end.window_s:
        yield Row("Receptive field", manifest.receptive_field_s, "s", "")
    yield Row("Hop length", 1000 * manifest.front_end.hop_s, "ms", "")


def measure_stages(timed_model: TimedModel) -> Iterator[Row]:
    """Yield each stage's latency per hop, the throughput, and the daemon's start-up and memory.

    The daemon is measured only for a trained model, because it refuses to load a timing bundle.
    """
    model = timed_model.model
    channel_count = count_channels_per_run(model)

    durations_by_stage = _measure_stage_durations_s(model, channel_count)
    run_float_network = make_float_runner(timed_model)
    if run_float_network:
        durations_by_stage["Network, float32"] = measure_durations_s(run_float_network)
    durations_by_stage[f"End to end, {channel_count} channel(s)"] = measure_durations_s(
        _make_detector_runner(model, channel_count, is_gate_enabled=False)
    )
    for stage_name, durations_s in durations_by_stage.items():
        for percentile in (50, 99):
            latency_ms = 1000 * np.percentile(durations_s, percentile)
            yield Row(f"{stage_name}, p{percentile}", latency_ms, "ms", DATA_DESCRIPTION)

    flops_per_run = timed_model.graph_counts.flops * count_windows_per_run(model)
    gflops_per_s = flops_per_run / np.median(durations_by_stage[INT8_NETWORK_STAGE]) / 1e9
    yield Row("Network, int8, arithmetic throughput", gflops_per_s, "GFLOP/s", DATA_DESCRIPTION)

    yield from _measure_throughput(model, channel_count)
    if timed_model.is_trained:
        yield from _measure_daemon(timed_model, channel_count)


def _measure_stage_durations_s(model: Model, channel_count: int) -> dict[str, np.ndarray]:
    """Map each of `STAGE_NAMES` to its wall-clock durations, with one duration for each hop."""
    front_end = model.manifest.front_end
    hops = iter_noise_hops(model, channel_count)
    extractor = FeatureExtractor(front_end, front_end.rate_hz, channel_count, SPACING_M)
    # Push hops until the extractor has produced a valid window.
    while np.all(np.isnan(extractor.push(next(hops)).novelty)):
        pass

    run_network = make_network_runner(model)
    first_window_index = np.zeros(1, int)
    # A stateful model's features are relative to its noise floor, and the probe computes them
    # without running the network. In both uses, `len` is a callback that does no work.
    subtract_floor: Callable[[np.ndarray], object] = len
    if isinstance(model, StreamingModel):
        hop_db = extractor.push(next(hops)).compute_all_features()[0]
        subtract_floor = build_feature_probe(model.manifest, hop_db, len)
    durations_by_hop = []

    def time_one_hop() -> None:
        timestamps_s = [time.perf_counter()]

        def map_and_time_lanes(transform: Callable[[Any], Any], lanes: Iterable[Any]) -> list[Any]:
            lane_outputs = list(map(transform, lanes))
            timestamps_s.append(time.perf_counter())
            return lane_outputs

        windows = extractor.push(next(hops), map_and_time_lanes)
        timestamps_s.append(time.perf_counter())
        subtract_floor(windows.compute_features(first_window_index, first_window_index)[0])
        timestamps_s.append(time.perf_counter())
        run_network()
        timestamps_s.append(time.perf_counter())
        durations_by_hop.append(np.diff(timestamps_s))

    measure_durations_s(time_one_hop, 2 * TIME_BUDGET_S)
    # The first hop is the warm-up call.
    durations_s = np.array(durations_by_hop[1:])
    return dict(zip(STAGE_NAMES, durations_s.T, strict=True))


def _make_detector_runner(
    model: Model, channel_count: int, *, is_gate_enabled: bool
) -> Callable[[], object]:
    """Return a function that pushes one hop to a detector, which has analysed its first window."""
    hops = iter_noise_hops(model, channel_count)
    rate_hz = model.manifest.front_end.rate_hz
    detector = Detector(model, rate_hz, channel_count, SPACING_M, gate=is_gate_enabled)
    while not detector.windows.analysed:
        detector.push(next(hops))
    return lambda: detector.push(next(hops))


def _measure_throughput(model: Model, channels_per_run: int) -> Iterator[Row]:
    """Yield the throughput on a stream whose channel count is a multiple of `channels_per_run`."""
    front_end = model.manifest.front_end
    has_gate = model.manifest.gate_threshold is not None

    max_channels = min(MAX_THROUGHPUT_CHANNELS, THROUGHPUT_HOP_SAMPLES // front_end.hop_samples)
    if not has_gate and isinstance(model, WindowedModel):
        # These are the papers' recipes, which are slow on a board.
        max_channels //= 4
    channel_count = channels_per_run * max(1, max_channels // channels_per_run)
    channel_seconds_per_hop = channel_count * front_end.hop_s

    gate_settings = {"gate forced open": False}
    if has_gate:
        gate_settings["gate enabled"] = True
    cases = {}
    for setting_name, is_gate_enabled in gate_settings.items():
        push_hop = _make_detector_runner(model, channel_count, is_gate_enabled=is_gate_enabled)
        cases[setting_name] = make_time_limited_case(push_hop, channel_seconds_per_hop)

    for setting_name, channels_per_core in compare_throughput(cases).items():
        label = f"Channels per core at {front_end.rate_hz:,g} Hz, {setting_name}"
        yield Row(label, channels_per_core, "", DATA_DESCRIPTION)
        megasamples_per_s = channels_per_core * front_end.rate_hz / 1e6
        yield Row(f"Throughput, {setting_name}", megasamples_per_s, "M samples/s", DATA_DESCRIPTION)


def _measure_daemon(timed_model: TimedModel, channel_count: int) -> Iterator[Row]:
    """Yield a daemon's start-up time, and its memory after enough hops for its first window."""
    front_end = timed_model.model.manifest.front_end
    hop_count = 2 + front_end.min_samples // front_end.hop_samples
    hops = itertools.islice(iter_noise_hops(timed_model.model, channel_count), hop_count)

    options = ["--feed=udp://127.0.0.1:0", f"--model={timed_model.name}", f"--spacing={SPACING_M}"]
    with DaemonProcess(*options) as daemon:
        daemon.send_blocks(hops, front_end.rate_hz, speed=max(1, front_end.min_duration_s))
        yield Row("Daemon's start-up time", daemon.startup_s, "s", "")
        label = f"Daemon's resident memory, {channel_count} channel(s)"
        yield Row(label, daemon.read_resident_mb(), "MB", DATA_DESCRIPTION)
