"""The `perimeter` network and its loss.

The network is causal. For every cell and hop, it outputs each label's logit and age, and the
logits of any cues. The age is the time since the activity began, from which the detector estimates
an alarm's start time.
"""

import torch
from torch import Tensor, nn

from edge.core.errors import DataError
from export.networks.causal import CausalLayer, CausalNetwork, CausalSettings
from export.networks.layers import as_network_input

# The dilation along the fibre, by lag in hops. The layers with these lags also convolve along the
# fibre, so that the network can distinguish moving sources from stationary ones.
CELL_DILATIONS = {1: 2, 4: 3}
# Nearly all negatives in a strip are easy, so this many with the highest losses, for each strip and
# label, form a separate term of the loss.
HARD_NEGATIVE_COUNT = 12
# The age has a quantile loss, so that the estimated start precedes the true start in this fraction
# of cases.
AGE_QUANTILE = 0.6
# The weights of the loss terms, relative to the term for the positives.
NEGATIVE_WEIGHT = 10.0
HARD_NEGATIVE_WEIGHT = 0.6
AGE_WEIGHT = 0.2
CUE_WEIGHT = 0.4


def build_perimeter_network(
    settings: CausalSettings, feature_shape: tuple[int, ...], output_count: int
) -> CausalNetwork:
    """Build the network for features whose `feature_shape` is (cell, frame, feature).

    The network maps (line, feature, cell, frame) to (line, output, cell, hop). Its receptive field
    extends to `edge.front_ends.perimeter_scorer.PADDING_CELLS` cells on each side.
    """
    first_width, second_width, state_width, neck_width = settings.widths
    encoder_layers = [
        CausalLayer((feature_shape[2], first_width), kernel_size=(3, 2), stride=2),
        CausalLayer((first_width, second_width), kernel_size=(3, 4), stride=2),
        CausalLayer((second_width, state_width), kernel_size=(3, 2), stride=2, cell_dilation=2),
    ]

    lagged_layers = []
    for layer_index in range(settings.memory_layers):
        lag_hops = 2**layer_index
        cell_taps = 3 if lag_hops in CELL_DILATIONS else 1
        lagged_layers.append(
            CausalLayer(
                (state_width, state_width),
                kernel_size=(cell_taps, 2),
                cell_dilation=CELL_DILATIONS.get(lag_hops, 1),
                lag_hops=lag_hops,
            )
        )

    neck = CausalLayer((state_width, neck_width), kernel_size=(3, 1), cell_dilation=3)
    head = nn.Conv2d(neck_width, output_count, kernel_size=1)
    return CausalNetwork(encoder_layers + lagged_layers, neck, head)


@torch.no_grad()
def add_site_head_outputs(network: nn.Module, label_count: int) -> None:
    """Append the site head to the outputs of `network`, in place.

    The site head is a second logit for each label, initialised as a copy of the first.

    Raises:
        DataError: `network` is a user's module whose last layer is not a suitable `head`.
    """
    old_head = getattr(network, "head", None)
    if not (isinstance(old_head, nn.Conv2d) and old_head.kernel_size == (1, 1)):
        raise DataError(
            "training on nuisance verdicts adds outputs to the network; expected a module whose "
            "last layer is an attribute `head`, which is a Conv2d with a kernel size of 1"
        )
    output_count = old_head.out_channels + label_count
    head = nn.Conv2d(old_head.in_channels, output_count, kernel_size=1)
    parameter_pairs = zip(head.parameters(), old_head.parameters(), strict=True)
    for new_parameter, old_parameter in parameter_pairs:
        new_parameter[:] = torch.cat([old_parameter, old_parameter[:label_count]])
    network.head = head


def compute_strip_loss(
    label_count: int,
    cue_count: int,
    base_network: nn.Module | None,
    network: nn.Module,
    features: Tensor,
    target_values: Tensor,
) -> Tensor:
    """Compute the weighted sum of the detection, cue and age losses on a batch of strips.

    Args:
        label_count: The number of labels.
        cue_count: The number of cues, which may be 0.
        base_network: The network before site training, or None if there is no site head. Where the
            primary logits have no target, as at a labelled nuisance, they are trained to match
            this network. The nuisance is then suppressed only by the site head.
        network: The network that is being trained.
        features: The input, with shape (strip, cell, frame, feature).
        target_values: The targets, with shape (strip, cell, hop, output). The outputs are the
            primary logits, the ages, the cues and any site head's logits. A logit's target is 1 or
            0. NaN marks an output that has no target.
    """
    # Each of these tensors has shape (strip, cell * hop, label or cue).
    boundaries = [label_count, 2 * label_count, 2 * label_count + cue_count]
    logits, ages, cues, site_logits = _compute_outputs(network, features).tensor_split(
        boundaries, 2
    )
    targets, true_ages, cue_targets, site_targets = target_values.flatten(1, 2).tensor_split(
        boundaries, 2
    )

    age_loss = _compute_age_loss(ages, true_ages)
    detection_loss = _compute_detection_loss(logits, targets)
    if cue_count:
        # Each cue is a separate term, because vehicles are far more common than the other cues.
        cue_losses = map(_compute_detection_loss, cues.split(1, 2), cue_targets.split(1, 2))
        detection_loss = detection_loss + CUE_WEIGHT / cue_count * sum(cue_losses)

    if base_network is not None:
        detection_loss = detection_loss + _compute_detection_loss(site_logits, site_targets)
        with torch.no_grad():
            base_network = base_network.to(features.device)
            base_logits = _compute_outputs(base_network, features)[..., :label_count]
        # Weight each output without a target by the higher of the two networks' threat scores.
        weights = targets.isnan() * torch.maximum(base_logits, logits.detach()).sigmoid()
        drift_losses = nn.functional.smooth_l1_loss(logits, base_logits, reduction="none")
        drift_loss = (drift_losses * weights).sum() / weights.sum().clamp(min=1)
        detection_loss = detection_loss + drift_loss
    return detection_loss + AGE_WEIGHT * age_loss


def _compute_outputs(network: nn.Module, features: Tensor) -> Tensor:
    """Return the outputs of `network`, with shape (strip, cell * hop, output)."""
    return network(as_network_input(features)).permute(0, 2, 3, 1).flatten(1, 2)


def _compute_age_loss(ages: Tensor, true_ages: Tensor) -> Tensor:
    """Compute the mean quantile loss of `ages`, wherever `true_ages` is not NaN."""
    has_age = ~true_ages.isnan()
    # A positive error means that the estimated start is later than the true start.
    errors = (true_ages.nan_to_num() - ages) * has_age
    losses = torch.maximum(AGE_QUANTILE * errors, (AGE_QUANTILE - 1) * errors)
    return losses.sum() / has_age.sum().clamp(min=1)


def _compute_detection_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the weighted cross-entropy of `logits`, ignoring the `targets` that are NaN."""
    losses = nn.functional.binary_cross_entropy_with_logits(
        logits, targets.nan_to_num(), reduction="none"
    )
    is_threat = targets == 1
    is_harmless = targets == 0

    # These weights give each threat about the same total weight, regardless of its duration.
    weights = is_threat * (is_threat.sum(dim=1, keepdim=True) + 4) ** -0.85
    positive_loss = (losses * weights).sum() / weights.sum().clamp(min=1)
    hard_negative_loss = (losses * is_harmless).topk(HARD_NEGATIVE_COUNT, dim=1).values.mean()
    negative_loss = (losses * is_harmless).mean()
    return (
        positive_loss + NEGATIVE_WEIGHT * negative_loss + HARD_NEGATIVE_WEIGHT * hard_negative_loss
    )
