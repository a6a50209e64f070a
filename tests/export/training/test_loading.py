"""Test that the batches of a training run do not depend on the number of loader processes."""

from collections import Counter

import numpy as np

from export.training import loading


def draw_batches(monkeypatch, worker_count, seed):
    monkeypatch.setattr(loading, "count_loader_cores", lambda: worker_count)
    rng = np.random.default_rng(seed)
    batches = loading.iter_seeded_batches(rng, lambda: (rng.random(3), rng.random(2)), 6)
    return [features.tolist() for features, _ in batches]


def test_batches_depend_only_on_the_seed(monkeypatch):
    batches = draw_batches(monkeypatch, worker_count=1, seed=0)
    assert len({tuple(batch) for batch in batches}) == 6
    assert draw_batches(monkeypatch, worker_count=2, seed=0) == batches
    assert draw_batches(monkeypatch, worker_count=1, seed=1) != batches


def test_each_batch_is_used_the_requested_number_of_times():
    batches = [(np.array([index]), np.zeros(1)) for index in range(200)]
    use_counts = Counter(features.item() for features, _ in loading.repeat_batches(batches, 3))
    assert use_counts.total() == 600
    assert {use_counts[index] for index in range(30, 170)} == {3}
