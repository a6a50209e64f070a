"""Synthesise training batches in worker processes, with the same result for any number of them.

Synthesis is Python code that holds the interpreter's lock, so threads could not keep a GPU busy.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from edge.core.blas import limit_blas_threads
from edge.core.cpu import count_usable_cores

# A batch is repeated at intervals of this many new batches, so that the optimiser's momentum does
# not contain it twice.
REPEAT_INTERVAL = 12

Arrays = tuple[np.ndarray, np.ndarray]


def count_loader_cores() -> int:
    """Return the number of cores that load batches. Without a GPU, the others run the network."""
    return max(1, count_usable_cores() - 1) if torch.cuda.is_available() else 1


class _SeededBatches(Dataset[Arrays]):
    """The batches of `draw_batch`, each of which depends only on a seed and on its own index."""

    def __init__(self, rng: np.random.Generator, draw_batch: Callable[[], Arrays]) -> None:
        self._rng = rng
        self._draw_batch = limit_blas_threads(draw_batch)
        self._seed = int(rng.integers(1 << 62))

    def __getitem__(self, index: int) -> Arrays:
        # Each worker has its own copy of the generator, which all parts of `draw_batch` share.
        batch_rng = np.random.default_rng([self._seed, index])
        self._rng.bit_generator.state = batch_rng.bit_generator.state
        return self._draw_batch()


def iter_seeded_batches(
    rng: np.random.Generator, draw_batch: Callable[[], Arrays], batch_count: int
) -> Iterator[Arrays]:
    """Start the workers, and return an iterator over `batch_count` results of `draw_batch`.

    Args:
        rng: The only generator that `draw_batch` uses. One seed is drawn from it.
        draw_batch: A function that returns features and target values. The workers inherit it.
        batch_count: The number of batches.
    """
    loader = DataLoader(
        _SeededBatches(rng, draw_batch),
        batch_size=None,
        sampler=range(batch_count),
        num_workers=count_loader_cores(),
        multiprocessing_context="fork",
    )
    return ((features.numpy(), target_values.numpy()) for features, target_values in loader)


def repeat_batches(batches: Iterable[Arrays], use_count: int) -> Iterator[Arrays]:
    """Yield `use_count` batches for each of `batches`: that one, and then some earlier ones.

    Synthesising a batch takes far longer than a GPU needs to train on it, and a small network does
    not memorise an example from a few uses.
    """
    recent_batches: deque[Arrays] = deque(maxlen=REPEAT_INTERVAL * (use_count - 1) + 1)
    for features, target_values in batches:
        # The copies release the workers' shared memory, of which a container may have little.
        recent_batches.appendleft((features.copy(), target_values.copy()))
        for use_index in range(use_count):
            yield recent_batches[use_index * REPEAT_INTERVAL % len(recent_batches)]
