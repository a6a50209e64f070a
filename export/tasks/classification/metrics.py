"""The loss and the window-level accuracy of a network for mutually exclusive classes."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional

from calibration.data.labels import BACKGROUND
from edge.core.errors import DataError
from export.networks.aecnn import compute_triplet_loss
from export.networks.classifier import Classifier
from export.networks.custom import CustomNetwork
from export.networks.layers import as_network_input, compute_float_logits
from export.tasks.classification.examples import ClassificationSampler
from export.tasks.classification.recipe import ClassificationRecipe

# An imported network is rejected if another order of its outputs is this much more accurate.
MAX_REORDERING_GAIN = 0.2


def _prepend_background_logit(label_logits: Tensor, has_background: bool) -> Tensor:
    """Map (window, label) to (window, class), with any background first as zero."""
    return functional.pad(label_logits, (int(has_background), 0))


def compute_joint_loss(
    recipe: ClassificationRecipe, network: nn.Module, features: Tensor, class_indices: Tensor
) -> Tensor:
    """Return the cross-entropy of one batch, plus its triplet loss if `recipe` enables that.

    Args:
        recipe: Defines the label smoothing and the triplet loss.
        network: A `Classifier` or a `CustomNetwork`.
        features: The inputs, with shape (window, *feature_shape).
        class_indices: The true classes, with shape (window,). Background is 0, if it is present.
    """
    assert isinstance(network, Classifier | CustomNetwork)
    settings = recipe.training
    embeddings = network.body(as_network_input(features))
    label_logits = network.compute_label_logits(embeddings).flatten(1)
    class_logits = _prepend_background_logit(label_logits, network.has_background)
    loss = functional.cross_entropy(class_logits, class_indices, label_smoothing=settings.smoothing)
    if settings.triplet_loss:
        # The embeddings are normalised, because shrinking them to zero would minimise the loss.
        unit_embeddings = functional.normalize(embeddings.flatten(1))
        loss = loss + compute_triplet_loss(unit_embeddings, class_indices, settings.triplet_margin)
    return loss


def _compute_class_logits(
    network: nn.Module, sampler: ClassificationSampler
) -> tuple[Tensor, Tensor]:
    """Return the logits, (excerpt, class), and the true classes of the excerpts' middle windows."""
    logit_batches = []
    class_index_batches = []
    for build_batch in sampler.plan_evaluation_batches():
        features, class_indices = build_batch()
        logit_batches.append(compute_float_logits(network, features))
        class_index_batches.append(class_indices)
    label_logits = torch.from_numpy(np.concatenate(logit_batches))
    class_logits = _prepend_background_logit(label_logits, sampler.class_names[0] == BACKGROUND)
    return class_logits, torch.from_numpy(np.concatenate(class_index_batches))


def evaluate_network(network: nn.Module, sampler: ClassificationSampler) -> tuple[float, float]:
    """Return the cross-entropy and the accuracy on the excerpts of `sampler`."""
    class_logits, class_indices = _compute_class_logits(network, sampler)
    loss = functional.cross_entropy(class_logits, class_indices)
    accuracy = (class_logits.argmax(dim=1) == class_indices).double().mean()
    return loss.item(), accuracy.item()


def validate_class_order(
    network: nn.Module, sampler: ClassificationSampler, output_classes: Sequence[str]
) -> None:
    """Raise `DataError` if the outputs of `network` are evidently not ordered as `output_classes`.

    A file of weights does not name its classes, and a wrong order would mislabel every alarm.
    """
    class_logits, class_indices = _compute_class_logits(network, sampler)
    class_names = sampler.class_names
    counts = np.zeros((len(class_names), len(class_names)))
    np.add.at(counts, (class_logits.argmax(dim=1), class_indices), 1 / len(class_indices))
    predicted_indices, true_indices = linear_sum_assignment(counts, maximize=True)
    best_accuracy = counts[predicted_indices, true_indices].sum()
    if best_accuracy > counts.trace() + MAX_REORDERING_GAIN:
        true_names = {
            class_names[predicted_index]: class_names[true_index]
            for predicted_index, true_index in zip(predicted_indices, true_indices, strict=True)
        }
        best_order = [true_names.get(name.casefold(), name) for name in output_classes]
        raise DataError(
            f"the network classifies {counts.trace():.0%} of the validation windows correctly with "
            f"its outputs in the order {list(output_classes)}, but {best_accuracy:.0%} in another; "
            f'if that is its order, give --set "output_classes={best_order}"'
        )
