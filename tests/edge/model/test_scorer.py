"""Test the state of `Scorer` for both kinds of model, and its selection of the site head."""

import numpy as np
import pytest
from msgspec.structs import replace

from edge import load_model
from edge.front_ends.framer import iter_window_batches
from edge.model.loading import StreamingModel
from edge.model.scorer import Scorer

CHANNEL_COUNT = 12
SPACING_M = 5.0
DURATION_S = 12


def iter_noise_batches(model):
    front_end = model.manifest.front_end
    shape = (DURATION_S, round(front_end.rate_hz), CHANNEL_COUNT)
    blocks = np.random.default_rng(0).standard_normal(shape)
    return iter_window_batches(front_end, blocks, front_end.rate_hz, SPACING_M)


def create_scorer(model):
    return Scorer(model, CHANNEL_COUNT, SPACING_M, gate=False)


def copy_state(scorer):
    return {name: array.copy() for name, array in scorer.get_state().items()}


@pytest.mark.parametrize("model_name", ["tunnel", "perimeter", "events"])
def test_new_scorer_continues_from_the_state_of_another(model_name):
    model = load_model(model_name)
    scorer = create_scorer(model)

    for batch in iter_noise_batches(model):
        resumed_scorer = create_scorer(model)
        resumed_scorer.restore_state(copy_state(scorer))
        expected_logits = scorer.score_batch(batch).scores.logits
        np.testing.assert_array_equal(
            resumed_scorer.score_batch(batch).scores.logits, expected_logits
        )
    assert scorer.window_counts.analysed > 0


@pytest.mark.parametrize("model_name", ["tunnel", "perimeter"])
def test_reset_discards_the_noise_floor(model_name):
    model = load_model(model_name)
    scorer = create_scorer(model)
    empty_floor = scorer.floor.copy()
    for batch in iter_noise_batches(model):
        scorer.score_batch(batch)
    assert not np.array_equal(scorer.floor.floor_db, empty_floor.floor_db, equal_nan=True)

    scorer.reset_state()
    np.testing.assert_equal(vars(scorer.floor), vars(empty_floor))


def test_windowed_scorer_has_no_floor_and_an_empty_state():
    model = load_model("events")
    scorer = create_scorer(model)
    scorer.score_batch(next(iter_noise_batches(model)))

    assert scorer.floor is None
    assert scorer.get_state() == {}


@pytest.mark.parametrize(
    ("line_channel_count", "expected_cells"), [(100, [2, 3]), (101, [])], ids=["same", "other"]
)
def test_site_head_scores_its_ranges_only_on_the_training_line(
    perimeter, line_channel_count, expected_cells
):
    manifest = replace(perimeter.manifest, site_head_ranges=((14, 17),), line_channels=100)
    label_count = len(manifest.labels)
    base_output_count = manifest.front_end.count_network_outputs(manifest.labels)

    def run_constant_network(features):
        outputs = np.full((*features.shape[:2], base_output_count + label_count), -5, np.float32)
        outputs[..., base_output_count:] = 5
        return outputs

    model = StreamingModel(manifest=manifest, open_stream=lambda *_: run_constant_network)
    scorer = create_scorer(model)
    scorer.set_line_mapping(first_channel=10, channel_step=2, line_channel_count=line_channel_count)

    hits = [hit for batch in iter_noise_batches(model) for hit in scorer.score_batch(batch).hits]
    assert sorted({hit.channel for hit in hits}) == expected_cells
