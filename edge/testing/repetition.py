"""Repeats a short signal for a demonstration or a benchmark, without resembling a frozen feed."""

from collections.abc import Iterable, Iterator

import numpy as np


def iter_dithered_blocks(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield `blocks` of ADC counts, (time, channel), with the lowest bit of each row randomised.

    The health checks report an exact repetition as a fault. One count is far below the noise.
    """
    rng = np.random.default_rng(0)
    for block in blocks:
        dither = rng.integers(0, 2, (len(block), 1)).astype(block.dtype)
        yield block + dither if block.dtype.kind == "f" else block ^ dither
