"""Tests `GapFillingDifferencer` against its definition, for any division into blocks."""

import numpy as np
import pytest

from edge.core.stream import make_nan_block
from edge.dsp.increments import GapFillingDifferencer


@pytest.mark.parametrize("seed", range(10))
def test_increments_are_those_of_the_filled_samples(seed):
    rng = np.random.default_rng(seed)
    blocks = []
    for sample_count in rng.choice([1, 2, 3, 40], 60):
        integers = rng.integers(-32_768, 32_767, (sample_count, 5), np.int16)
        incomplete = np.where(rng.random(integers.shape) < 0.2, np.float32("nan"), integers)
        blocks.append([integers, incomplete, make_nan_block(sample_count, 5)][rng.integers(3)])

    samples = np.concatenate(blocks)
    filled = np.where(np.isnan(samples), np.r_[samples[:1], samples[:-1]], samples)
    differencer = GapFillingDifferencer()
    increments = np.concatenate([differencer(block) for block in blocks])
    np.testing.assert_array_equal(increments, np.diff(filled, axis=0, prepend=filled[:1]))
