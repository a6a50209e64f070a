"""Test that a causal network gives the same outputs on a whole strip and as a stream of hops."""

import numpy as np
import pytest
import torch

from edge.front_ends.framer import iter_window_batches
from edge.front_ends.perimeter_floor import NoiseFloor
from edge.front_ends.perimeter_scorer import PADDING_CELLS, LineHopScorer
from edge.model.scorer import Scorer
from edge.simulate.line import Line
from export.bundling import find_matching_shipped_bundle, load_weights
from export.networks.layers import compute_float_logits
from export.networks.streaming import FloatStream
from export.tasks.perimeter.band_powers import STRIP_CELLS, STRIP_HOPS, iter_hop_levels
from export.tasks.perimeter.strips import Strip, build_batch
from export.tasks.registry import load_recipe
from tests.helpers import simulate_line_samples

RECIPE = load_recipe("perimeter")
CHANNEL_COUNT = STRIP_CELLS + 1
SPACING_M = 5
RATE_HZ = 250
LABEL_COUNT = 3
OUTPUT_COUNT = RECIPE.front_end.count_network_outputs(RECIPE.targets)


@pytest.fixture(scope="module")
def network():
    """The float network of the shipped `perimeter` bundle."""
    network = RECIPE.new_network()
    load_weights(find_matching_shipped_bundle(RECIPE, network), network)
    return network.eval()


@pytest.fixture(scope="module")
def samples():
    """A scene of 115 s that contains digging, walking and traffic, with shape (time, channel)."""
    # Each event is (kind, position_m, start_s, length_s, level_db).
    events = [("spade", 60, 5, 100, 22), ("walking", 180, 30, 20, 22), ("traffic", 120, 0, 115, 25)]
    return simulate_line_samples(Line(CHANNEL_COUNT, SPACING_M, RATE_HZ, seed=3), 115, *events)


@pytest.fixture(scope="module")
def features(samples):
    """The features that training computes from `samples`, with shape (1, cell, frame, feature)."""
    hop_levels = list(iter_hop_levels(RECIPE.front_end, [samples], RATE_HZ, SPACING_M))
    levels_db = np.concatenate([hop[0, :, :, :STRIP_CELLS] for hop in hop_levels[:STRIP_HOPS]])
    target_values = np.zeros((STRIP_HOPS, STRIP_CELLS, OUTPUT_COUNT), "f4")
    strip = Strip(levels_db, target_values, floor_db=None)
    return build_batch(RECIPE.front_end, RECIPE.targets, [strip])[0]


def compute_strip_outputs(network, features):
    """Run `network` on the whole strip, and return outputs with shape (cell, hop, output)."""
    return compute_float_logits(network, features).reshape(features.shape[1], -1, OUTPUT_COUNT)


def compute_stream_outputs(stream, features):
    """Run `stream` on each hop in turn, and return outputs with shape (cell, hop, output)."""
    hops = np.split(features, STRIP_HOPS, axis=2)
    return np.stack([stream(np.ascontiguousarray(hop))[0] for hop in hops], axis=1)


def test_float_stream_matches_whole_strip(network, features):
    outputs = compute_stream_outputs(FloatStream(network, 1, STRIP_CELLS), features)
    np.testing.assert_allclose(outputs, compute_strip_outputs(network, features), atol=1e-3)


def test_int8_stream_approximates_whole_strip(perimeter, network, features):
    expected = compute_strip_outputs(network, features)[..., :LABEL_COUNT]
    stream = perimeter.open_stream(1, STRIP_CELLS)
    logits = compute_stream_outputs(stream, features)[..., :LABEL_COUNT]

    errors = np.abs(logits - expected)
    assert expected.max() > 3
    assert errors[np.abs(expected) < 5].max() < 0.7
    assert errors.mean() < 0.15


def test_training_pipeline_matches_runtime_pipeline(
    perimeter, network, samples, features, monkeypatch
):
    # These steps adjust the network's outputs, and are not part of training.
    for method_name in ("_apply_discounts", "_add_accumulated_evidence"):
        monkeypatch.setattr(LineHopScorer, method_name, lambda *_: None)
    scorer = Scorer(perimeter, CHANNEL_COUNT, SPACING_M)
    batches = iter_window_batches(RECIPE.front_end, [samples], RATE_HZ, SPACING_M)
    logits = np.concatenate([scorer.score_batch(batch).scores.logits for batch in batches])

    inner_cells = slice(PADDING_CELLS, STRIP_CELLS - PADDING_CELLS)
    strip_outputs = compute_strip_outputs(network, features)
    expected = strip_outputs[inner_cells, 2:, :LABEL_COUNT].swapaxes(0, 1)
    assert np.abs(logits[2:STRIP_HOPS, inner_cells] - expected).mean() < 0.15


def test_receptive_field_is_64_past_hops_and_padding_cells(network):
    cell_index = 20
    hop_index = 80
    hop_frames = 8
    feature_count = RECIPE.front_end.feature_shape[2]
    features = (
        torch.randn(1, feature_count, 41, 800, generator=torch.Generator().manual_seed(0)) / 4
    )
    features.requires_grad_()

    # The receptive field of an output is the set of inputs whose gradient is not zero.
    network(features)[0, :, cell_index, hop_index].sum().backward()
    cell_indices, frame_indices = np.nonzero(features.grad[0].abs().sum(dim=0).numpy())

    assert cell_indices.min() == cell_index - PADDING_CELLS
    assert cell_indices.max() == cell_index + PADDING_CELLS
    assert frame_indices.min() // hop_frames == hop_index - 64
    assert frame_indices.max() == (hop_index + 1) * hop_frames - 1


def test_noise_floor_adapts_to_level_step_unless_frozen():
    frozen_cell = 10
    constant_cell = 50
    adapting_cell = 80
    floor = NoiseFloor.create_empty(1, 4, 100)
    levels_db = np.zeros((1, 8, 4, 100), "f4")
    is_frozen_cell = (np.arange(100) == frozen_cell)[None]

    for hop_index in range(2000):
        levels_db[..., [frozen_cell, adapting_cell]] = 20 if hop_index >= 100 else 0
        # This is the first group's level relative to the floor, in units of 32 dB.
        above_floor_db = 32 * floor.process_hop(levels_db)[0, 0, 1, 0]
        floor.freeze_cells(is_frozen_cell & (hop_index >= 112))

    assert above_floor_db[frozen_cell] == pytest.approx(19, abs=0.6)
    assert above_floor_db[constant_cell] == pytest.approx(0, abs=0.6)
    assert above_floor_db[adapting_cell] == pytest.approx(0, abs=0.6)
