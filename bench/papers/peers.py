"""The `peers` part: time a network or a paper's front end against the peer libraries.

The implementations run alternately, on one thread each, so their times are comparable.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from bench.harness.network_runners import (
    DATA_DESCRIPTION,
    SPACING_M,
    compare_latencies,
    count_channels_per_run,
    make_float_runner,
    make_network_input,
    make_network_runner,
    make_stream_input,
)
from bench.harness.rows import Row
from bench.harness.runtimes import RunnersByName, make_onnx_runner, make_pytorch_runner
from bench.harness.timed_models import TimedModel
from bench.papers.aecnn import AecnnPeers
from bench.papers.baselines import measure_baselines
from bench.papers.teresnet import TeresnetPeers
from bench.papers.wpd import WpdPeers, compare_with_pywavelets
from edge.front_ends.feature_extractor import FeatureExtractor
from edge.model.stream_network import FEATURES_INPUT_NAME
from export.networks.causal import CausalNetwork, HopStep
from export.networks.layers import as_network_input
from export.networks.streaming import compute_step_inputs
from export.quantise.convert import map_step_inputs_by_name
from export.tasks.registry import load_recipe

POINT_SENSOR_COUNT = 128
PAPER_PEERS: dict[str, type[TeresnetPeers | WpdPeers | AecnnPeers]] = {
    "teresnet-paper": TeresnetPeers,
    "wpd-paper": WpdPeers,
    "aecnn-paper": AecnnPeers,
}
EXTRA_BENCHMARKS: dict[str, Callable[[], Iterator[Row]]] = {
    "teresnet-paper": measure_baselines,
    "wpd-paper": compare_with_pywavelets,
}


def compare_network_runtimes(timed_model: TimedModel) -> Iterator[Row]:
    """Yield the time of one run of a shipped model's or a paper's network on each runtime."""
    run_float_network = make_float_runner(timed_model)
    assert timed_model.timing_bundle is not None
    assert run_float_network is not None

    model = timed_model.model
    network = load_recipe(timed_model.timing_bundle.manifest.name).new_network().eval()
    if isinstance(network, CausalNetwork):
        hop_indices = np.zeros((1, 1), int)
        step_inputs = compute_step_inputs(network, make_stream_input(model), hop_indices)
        inputs = map_step_inputs_by_name(step_inputs)
        network = HopStep(network)
    else:
        features = torch.from_numpy(make_network_input(model))
        inputs = {FEATURES_INPUT_NAME: as_network_input(features)}

    runners: RunnersByName = {
        "ours, int8": make_network_runner(model),
        "LiteRT, float32": run_float_network,
        "ONNX Runtime": partial(make_onnx_runner(network, inputs), *inputs.values()),
        "PyTorch": partial(make_pytorch_runner(network), *inputs.values()),
    }
    yield from compare_latencies("Network alone", runners, window_count=1)


def compare_front_ends(timed_model: TimedModel) -> Iterator[Row]:
    """Yield each implementation's time per window for the front end of a paper's recipe.

    The rows of the recipe's entry in `EXTRA_BENCHMARKS` follow, if it has one.
    """
    manifest = timed_model.model.manifest
    front_end = manifest.front_end
    if manifest.tracking.is_line:
        channel_count = count_channels_per_run(timed_model.model)
        window_count = 1
    else:
        channel_count = POINT_SENSOR_COUNT
        window_count = channel_count
    shape = (front_end.window_samples, channel_count)
    samples = np.random.default_rng(0).standard_normal(shape, np.float32)

    def run_extractor() -> np.ndarray:
        extractor = FeatureExtractor(front_end, front_end.rate_hz, channel_count, SPACING_M)
        windows = extractor.push(samples)
        return windows.compute_features(*np.nonzero(windows.novelty))

    # `WpdPeers` replaces the "ours" entry, which remains the first.
    peers = PAPER_PEERS[timed_model.name]()
    runners: RunnersByName = {"ours": run_extractor}
    runners |= peers.build_front_end_runners(np.ascontiguousarray(samples.T))
    our_row, *peer_rows = compare_latencies("Front end alone", runners, window_count)
    yield our_row
    yield from peer_rows

    speed_up = min(row.value for row in peer_rows) / our_row.value
    label = "Front end's speed-up over the fastest peer"
    yield Row(label, speed_up, "x", DATA_DESCRIPTION, at_least=1)

    if timed_model.name in EXTRA_BENCHMARKS:
        yield from EXTRA_BENCHMARKS[timed_model.name]()
