"""The recipe and the training task of `aecnn-paper`, which implements STFT-AECNN.

As in the paper, all lengths are in samples, and the front end never resamples.
"""

import numpy as np
from msgspec.structs import replace
from torch import nn

from calibration.data.inventory import Inventory
from edge.core.errors import DataError
from edge.front_ends.aecnn import AecnnFrontEnd
from export.networks.aecnn import build_aecnn_body
from export.tasks.classification.recipe import ClassificationRecipe
from export.tasks.classification.task import ClassificationTask, select_highest_variance_image

# A recording within these limits is a clip, and is used whole as one window. A longer or wider
# recording is divided into windows of the recipe's length or width.
MAX_CLIP_WINDOWS = 3
MAX_CLIP_CHANNELS = 64
# The lowest sample rate that the bundle accepts, as a fraction of the training data's rate.
MIN_RATE_FRACTION = 0.75


class AecnnRecipe(ClassificationRecipe, frozen=True, kw_only=True):
    """The keys of a recipe whose front end is `stacked-stft`."""

    front_end: AecnnFrontEnd

    def build_body(self) -> list[nn.Module]:
        """Build the paper's convolutional stages."""
        return build_aecnn_body(self.network, self.front_end.feature_shape)


class AecnnTask(ClassificationTask):
    """Trains STFT-AECNN."""

    recipe: AecnnRecipe
    recipe_type = AecnnRecipe

    def fit_recipe_to_data(self, inventory: Inventory) -> None:
        """Also raise DataError if the recordings have more than one sample rate."""
        rates_hz = list(inventory.file_counts_by_rate_hz)
        if len(rates_hz) > 1:
            raise DataError(
                f"the recordings have mixed rates, from {min(rates_hz):g} to {max(rates_hz):g} Hz, "
                "but this recipe never resamples; use files of one sample rate, or the events "
                "recipe"
            )
        super().fit_recipe_to_data(inventory)

    def fit_front_end(self, rate_hz: float, sample_count: int, channel_count: int) -> AecnnFrontEnd:
        """Fit the window to a whole clip. The STFT frame keeps its length in samples."""
        front_end = self.recipe.front_end
        if sample_count < front_end.frame_samples:
            raise DataError(
                f"the recordings have {sample_count} time steps, but front_end.frame_samples "
                f"needs at least {front_end.frame_samples}. Expected shape: (time, channel). If "
                "the shape is correct, lower front_end.frame_samples and frame_hop_samples"
            )

        length_samples = sample_count
        if sample_count > MAX_CLIP_WINDOWS * front_end.length_samples:
            length_samples = front_end.length_samples
        stack_channels = channel_count
        if channel_count > MAX_CLIP_CHANNELS:
            stack_channels = front_end.stack_channels

        return replace(
            front_end,
            length_samples=length_samples,
            stride_samples=length_samples // 2,
            rate_hz=rate_hz,
            min_rate_hz=MIN_RATE_FRACTION * rate_hz if self.job.is_rate_known else 1,
            stack_channels=stack_channels,
        )

    def as_image(self, features: np.ndarray) -> np.ndarray:
        """Return the most variable channel of `features`, (bin, frame, channel)."""
        return select_highest_variance_image(features.transpose(2, 0, 1))
