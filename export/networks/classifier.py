"""A classifier of mutually exclusive classes, which `events` and `aecnn-paper` share.

Each of those recipes supplies a convolutional body, and this module adds the classification head.
"""

from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge.core.settings import Count, Counts, Settings


class ClassifierSettings(Settings, frozen=True, kw_only=True):
    """The `[network]` table of a classification recipe."""

    widths: Counts
    """The number of feature maps in each stage of the body."""
    attention: bool = False
    """Whether each stage ends with `SeamAttention`."""
    head_width: Count
    """The number of units in the hidden layer between the body and the outputs."""
    dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)]
    """The dropout probability of that hidden layer."""


class RectifiedPool(nn.MaxPool2d):
    """Max pooling combined with a ReLU.

    The two operations commute. Training pools first, which is faster. Evaluation applies the ReLU
    first, so that the int8 range does not have to cover negative values that are then discarded.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Rectify and pool `x`, which has shape (window, channel, height, width)."""
        if self.training:
            return super().forward(x).relu()
        return super().forward(x.relu())


class GlobalPool(nn.Module):
    """Reduction of each feature map to its maximum if `is_max_pool`, or else to its mean."""

    def __init__(self, is_max_pool: bool) -> None:
        super().__init__()
        self._is_max_pool = is_max_pool

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (window, channel, height, width), to shape (window, channel, 1, 1)."""
        return compute_global_max(x) if self._is_max_pool else x.mean((2, 3), keepdim=True)


def compute_global_max(x: Tensor) -> Tensor:
    """Return the maximum of each feature map of `x`, with shape (window, channel, 1, 1)."""
    return functional.max_pool2d(x, (int(x.shape[2]), int(x.shape[3])))


class Classifier(nn.Module):
    """A network that outputs each label's logit relative to the logit of the background class.

    A softmax is invariant to that subtraction. If there is no background class, the logits are
    relative to their mean, so the highest logit is never negative.

    Args:
        body: The layers that compute an embedding with shape (window, channel, 1, 1).
        settings: The sizes of the layers.
        label_count: The number of classes, excluding the background.
        has_background: Whether there is a background class.
    """

    def __init__(
        self,
        body: list[nn.Module],
        settings: ClassifierSettings,
        label_count: int,
        has_background: bool,
    ) -> None:
        super().__init__()
        self.has_background = has_background
        class_count = label_count + 1 if has_background else label_count

        self.body = nn.Sequential(*body)
        self.hidden = nn.Sequential(
            nn.Conv2d(settings.widths[-1], settings.head_width, kernel_size=1),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
        )
        self.head = nn.Conv2d(settings.head_width, class_count, kernel_size=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (window, channel, height, width), to logits, (window, label, 1, 1)."""
        return self.compute_label_logits(self.body(x))

    def compute_label_logits(self, embedding: Tensor) -> Tensor:
        """Map the body's output `embedding` to relative logits, (window, label, 1, 1)."""
        # The head is linear, so the subtraction can be applied to its parameters.
        assert self.head.bias is not None
        weight = self._subtract_reference_class(self.head.weight)
        bias = self._subtract_reference_class(self.head.bias)
        return functional.conv2d(self.hidden(embedding), weight, bias)

    def _subtract_reference_class(self, class_rows: Tensor) -> Tensor:
        """Return each label's row of a head parameter, minus the background's row or the mean."""
        if self.has_background:
            return class_rows[1:] - class_rows[:1]
        return class_rows - class_rows.mean(dim=0, keepdim=True)
