"""The training loop that every recipe shares. It runs on a GPU if one is available.

`fit_network` is the loop itself. `fit_epochs` and `fit_causal_network` configure it for window
classifiers and for causal networks.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from edge.core.errors import DataError
from edge.core.heap import configure_heap_retention
from export.networks.layers import compute_float_logits, run_forward_pass
from export.progress import create_progress_bar
from export.recipe import MixedTraining, TrainingSettings
from export.training.checkpoint import Checkpoint, LearningCurves, TrainingProgress
from export.training.loading import count_loader_cores
from export.training.muon import MuonWithAdam

# In a one-cycle schedule, the linear warm-up would reach the full learning rate after this fraction
# of the run.
WARM_UP_FRACTION = 0.1

# The names of the metrics in `LearningCurves`.
TRAINING_LOSS = "training loss"
VALIDATION_LOSS = "validation loss"
VALIDATION_ACCURACY = "validation accuracy"
TEST_ACCURACY = "test accuracy"

Batch = tuple[np.ndarray, np.ndarray]
"""Features with shape (example, *feature_shape), and their target values.

The target values are either class indices, or 1, 0 or NaN for each output. NaN is ignored.
"""
LossFunction = Callable[[nn.Module, Tensor, Tensor], Tensor]
"""A function that maps a network, a batch's features and its target values to a scalar loss."""


def fit_epochs(
    network: nn.Module,
    settings: TrainingSettings,
    draw_epoch: Callable[[], Batch],
    validation_batch: Batch | None = None,
) -> LearningCurves:
    """Train `network` in place on independent labels, with one whole epoch in memory at a time.

    Args:
        network: A network with one logit per label. Its loss is the binary cross-entropy.
        settings: The schedule and the optimiser's settings.
        draw_epoch: A function that returns all the examples of one epoch. Their target values have
            shape (example, output).
        validation_batch: The examples on which to measure the validation loss after each epoch.

    Returns:
        The losses after each epoch.
    """

    def plan_batches(_epoch_index: int) -> list[Callable[[], Batch]]:
        examples = draw_epoch()
        example_count = len(examples[0])
        batch_count = max(1, example_count // settings.batch_size)
        rows_by_batch = torch.randperm(example_count).tensor_split(batch_count)
        return [partial(_select_rows, examples, rows.numpy()) for rows in rows_by_batch]

    def compute_loss(module: nn.Module, features: Tensor, target_values: Tensor) -> Tensor:
        return _compute_binary_loss(run_forward_pass(module, features), target_values)

    def evaluate_epoch() -> dict[str, float]:
        if validation_batch is None:
            return {}
        features, target_values = validation_batch
        logits = compute_float_logits(network, features)
        loss = _compute_binary_loss(torch.from_numpy(logits), torch.from_numpy(target_values))
        return {VALIDATION_LOSS: loss.item()}

    return fit_network(
        network,
        settings,
        plan_batches=plan_batches,
        compute_loss=compute_loss,
        evaluate_epoch=evaluate_epoch,
    )


def fit_causal_network(
    network: nn.Module,
    settings: MixedTraining,
    draw_batch: Callable[[int], Batch],
    compute_loss: LossFunction,
) -> LearningCurves:
    """Train a causal `network` in place with Muon, on newly synthesised strips in every batch.

    One core is reserved for synthesising the strips, and PyTorch uses the others. `draw_batch` is
    called from one thread, in order, so it may use a shared generator on any device.

    Args:
        network: The network to train.
        settings: The schedule and the optimiser's settings.
        draw_batch: A function that synthesises a batch with the given number of strips.
        compute_loss: The loss function.

    Returns:
        The training loss after each epoch.
    """
    batch_loaders = [partial(draw_batch, settings.batch_size)] * settings.batches_per_epoch
    thread_count = torch.get_num_threads()

    configure_heap_retention()
    network.to(memory_format=torch.channels_last)
    torch.set_num_threads(max(1, thread_count - 1))
    try:
        return fit_network(
            network,
            settings,
            plan_batches=lambda _epoch_index: batch_loaders,
            compute_loss=compute_loss,
            evaluate_epoch=dict,  # There are no validation metrics.
            create_optimiser=MuonWithAdam,
            are_loaders_independent=False,
        )
    finally:
        torch.set_num_threads(thread_count)


def _create_adam(network: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    return torch.optim.Adam(
        network.parameters(),
        lr=settings.learning_rate,
        weight_decay=settings.weight_decay,
        decoupled_weight_decay=settings.decoupled_decay,
        fused=True,
    )


def fit_network(
    network: nn.Module,
    settings: TrainingSettings,
    plan_batches: Callable[[int], Sequence[Callable[[], Batch]]],
    compute_loss: LossFunction,
    evaluate_epoch: Callable[[], dict[str, float]],
    checkpoint: Checkpoint | None = None,
    create_optimiser: Callable[[nn.Module, TrainingSettings], torch.optim.Optimizer] = _create_adam,
    are_loaders_independent: bool = True,
) -> LearningCurves:
    """Train `network` in place, and leave it on the CPU in evaluation mode.

    The network ends with the weights of the epoch that `find_selected_epoch` returns, or with those
    of the last epoch if it returns None.

    Args:
        network: The network to train.
        settings: The schedule and the optimiser's settings.
        plan_batches: A function that takes an epoch's index, and returns one loader function for
            each of its batches. The loaders run in worker threads.
        compute_loss: The loss function.
        evaluate_epoch: A function that returns additional metrics, by name, after each epoch.
        checkpoint: The checkpoint to resume from and to save to.
        create_optimiser: A function that creates the optimiser for `network`.
        are_loaders_independent: Whether the loaders may run concurrently. They must not if they
            share a random generator, because the run would not be repeatable.

    Returns:
        The training loss and the metrics of `evaluate_epoch`, after each epoch.

    Raises:
        DataError: The loss became infinite or NaN.
        DasedgeError: The checkpoint cannot be used, or its stop event was set.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # By default, cuDNN may choose algorithms whose results differ between runs.
    torch.backends.cudnn.deterministic = True
    network.to(device)
    optimiser = create_optimiser(network, settings)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=5)
    components = {"network": network, "optimiser": optimiser, "on_plateau": scheduler}
    progress = checkpoint.restore_state(components) if checkpoint else TrainingProgress()
    worker_count = count_loader_cores() if are_loaders_independent else 1

    with create_progress_bar(
        desc="training", unit="epoch", total=settings.epochs, initial=progress.epoch
    ) as progress_bar:
        while progress.epoch < settings.epochs:
            batch_loaders = plan_batches(progress.epoch)
            batch_count = len(batch_loaders)
            network.train()
            for batch in _iter_prefetched_batches(batch_loaders[progress.batch :], worker_count):
                if settings.one_cycle:
                    learning_rate = _compute_one_cycle_rate(settings, progress, batch_count)
                    optimiser.param_groups[0]["lr"] = learning_rate

                features, target_values = (torch.from_numpy(array).to(device) for array in batch)
                loss = compute_loss(network, features, target_values)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()

                progress.loss_sum += loss.item()
                progress.batch += 1
                if not math.isfinite(progress.loss_sum):
                    raise DataError(
                        f"training diverged: the loss is {progress.loss_sum}, but must be finite; "
                        "lower training.learning_rate, or site_learning_rate if fine-tuning"
                    )
                if checkpoint:
                    checkpoint.save_if_due(components, progress)

            metrics = {TRAINING_LOSS: progress.loss_sum / batch_count, **evaluate_epoch()}
            for name, value in metrics.items():
                progress.curves.setdefault(name, []).append(value)
            if VALIDATION_LOSS in metrics and not settings.one_cycle:
                if settings.halve_on_plateau:
                    scheduler.step(metrics[VALIDATION_LOSS])
                if find_best_epoch(progress.curves) == progress.epoch:
                    progress.best_weights = copy.deepcopy(network.state_dict())

            progress.epoch += 1
            progress.batch = 0
            progress.loss_sum = 0.0
            progress_bar.set_postfix(loss=f"{metrics[TRAINING_LOSS]:.4f}", refresh=False)
            progress_bar.update()

    if checkpoint:
        checkpoint.save_state(components, progress)
    if progress.best_weights:
        network.load_state_dict(progress.best_weights)
    network.cpu().eval()
    return progress.curves


def find_best_epoch(curves: LearningCurves) -> int:
    """Return the index of the epoch in `curves` with the highest validation accuracy.

    The lowest validation loss breaks a tie, and decides alone if accuracy was not measured. Test
    metrics are never used.
    """
    losses = curves[VALIDATION_LOSS]
    accuracies = curves.get(VALIDATION_ACCURACY, [0.0] * len(losses))
    return min(range(len(losses)), key=lambda epoch: (-accuracies[epoch], losses[epoch]))


def find_selected_epoch(settings: TrainingSettings, curves: LearningCurves) -> int | None:
    """Return the index of the epoch that validation selected, or None if the last epoch is kept.

    The last epoch is kept if `curves` has no validation loss, or if `settings.one_cycle` is set.
    """
    if VALIDATION_LOSS in curves and not settings.one_cycle:
        return find_best_epoch(curves)
    return None


def seed_generators(settings: TrainingSettings) -> np.random.Generator:
    """Seed PyTorch's global generator from `settings.seed`, and return a seeded numpy generator."""
    torch.manual_seed(settings.seed)
    return np.random.default_rng(settings.seed)


def _iter_prefetched_batches(
    batch_loaders: Sequence[Callable[[], Batch]], worker_count: int
) -> Iterator[Batch]:
    """Yield the result of each loader in order, while threads load the next `worker_count`."""
    with ThreadPoolExecutor(worker_count) as executor:
        futures = deque(executor.submit(loader) for loader in batch_loaders[:worker_count])
        for loader in batch_loaders[worker_count:]:
            futures.append(executor.submit(loader))
            yield futures.popleft().result()
        yield from (future.result() for future in futures)


def _select_rows(examples: Batch, rows: np.ndarray) -> Batch:
    features, target_values = examples
    return features[rows], target_values[rows]


def _compute_binary_loss(logits: Tensor, target_values: Tensor) -> Tensor:
    """Compute the mean binary cross-entropy of `logits`, ignoring the targets that are NaN."""
    has_target = ~target_values.isnan()
    return nn.functional.binary_cross_entropy_with_logits(
        logits[has_target], target_values[has_target]
    )


def _compute_one_cycle_rate(
    settings: TrainingSettings, progress: TrainingProgress, batch_count: int
) -> float:
    """Return the learning rate at the midpoint of the next batch, of `batch_count` per epoch."""
    completed_fraction = (progress.epoch + (progress.batch + 0.5) / batch_count) / settings.epochs
    warm_up_factor = completed_fraction / WARM_UP_FRACTION
    decay_factor = 0.5 + 0.5 * math.cos(math.pi * completed_fraction)
    return settings.learning_rate * min(warm_up_factor, decay_factor)
