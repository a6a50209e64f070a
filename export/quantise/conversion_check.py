"""Checks that converted graphs run, and that the float graph computes what the network does.

A user's network is also converted before it is trained, so that an error does not follow a long
training run.
"""

import logging
import math

import numpy as np
from torch import nn

from edge.model.network import Network
from edge.model.stream_network import StreamNetwork
from export.networks.custom_causal import TRIAL_CELL_COUNT
from export.networks.layers import compute_float_logits
from export.networks.streaming import StreamingNetwork
from export.quantise.convert import ConversionError, ConvertedGraphs, to_tflite

# The permitted difference from the network's outputs, relative to the largest of them.
OUTPUT_TOLERANCE = 5e-3
MAX_COMPARED_EXAMPLES = 64
TRIAL_EXAMPLE_COUNT = 5
TRIAL_HOP_COUNT = 8

log = logging.getLogger(__name__)


def check_conversion(
    network: nn.Module, feature_shape: tuple[int, ...], is_line: bool = False
) -> ConvertedGraphs:
    """Convert `network`, and check its graphs on random features with shape `feature_shape`.

    Raises:
        ConversionError: The network cannot be converted or run.
    """
    log.info("checking that the custom network converts, before training it")
    if isinstance(network, StreamingNetwork):
        cell_count, hop_frames, feature_count = feature_shape
        cell_count = TRIAL_CELL_COUNT if is_line else cell_count
        feature_shape = (cell_count, TRIAL_HOP_COUNT * hop_frames, feature_count)
    shape = (TRIAL_EXAMPLE_COUNT, *feature_shape)
    features = np.random.default_rng(0).standard_normal(shape, np.float32)
    graphs = to_tflite(network, features, is_line=is_line)
    validate_graphs(network, graphs, features, is_line)
    return graphs


def validate_graphs(
    network: nn.Module, graphs: ConvertedGraphs, features: np.ndarray, is_line: bool
) -> None:
    """Run both of `graphs` on the first of `features`, and compare the float graph to `network`.

    Raises:
        ConversionError: A graph fails to run, or the float graph's outputs differ.
    """
    features = features[:TRIAL_EXAMPLE_COUNT]
    try:
        _run_graph(network, graphs.int8, np.int8, features, is_line)
        outputs = _run_graph(network, graphs.float32, np.float32, features, is_line)
    except (RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ConversionError(f"the converted network fails to run: {reason:.200}") from error

    expected_outputs = compute_float_logits(network, features)
    difference = np.abs(outputs - expected_outputs).max()
    if not difference <= OUTPUT_TOLERANCE * max(1, np.abs(expected_outputs).max()):
        raise ConversionError(
            f"the converted network's outputs differ from the original's by {difference:.3g}; "
            "expected a network that is deterministic, and whose control flow does not depend on "
            "its input"
        )


def measure_int8_error_logits(
    network: nn.Module, graphs: ConvertedGraphs, features: np.ndarray, is_line: bool
) -> float:
    """Return the RMS difference between the int8 and float outputs, on a sample of `features`."""
    features = features[:: math.ceil(len(features) / MAX_COMPARED_EXAMPLES)]
    int8_outputs = _run_graph(network, graphs.int8, np.int8, features, is_line)
    float_outputs = _run_graph(network, graphs.float32, np.float32, features, is_line)
    return math.sqrt(np.square(int8_outputs - float_outputs).mean())


def _run_graph(
    network: nn.Module, graph: bytes, dtype: type, features: np.ndarray, is_line: bool
) -> np.ndarray:
    """Return the outputs of `graph`, in the shape that `compute_float_logits` returns."""
    if not isinstance(network, StreamingNetwork):
        return Network(graph, dtype).compute_logits(features)
    line_count, cell_count, frame_count, _ = features.shape
    stream = StreamNetwork(
        graph, network.lags_hops, line_count, cell_count if is_line else None, dtype
    )
    hops = np.split(features, frame_count // network.hop_frames, axis=2)
    return np.stack([stream(hop) for hop in hops], axis=2).reshape(line_count, -1)
