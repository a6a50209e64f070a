"""The schema of the `perimeter` recipe, against which its TOML file and overrides are validated."""

from typing import Annotated

import msgspec

from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.model.manifest import Probability
from export.networks.causal import CausalNetwork
from export.networks.perimeter import build_perimeter_network
from export.recipe import CausalRecipe, MixedTraining


class PerimeterTraining(MixedTraining, frozen=True, kw_only=True):
    """The `[training]` table of the `perimeter` recipe."""

    sounds: Annotated[int, msgspec.Meta(ge=48, le=20_000)]
    """The number of simulated sources from which strips are mixed."""
    site_sounds: Annotated[int, msgspec.Meta(ge=48, le=20_000)]
    """The upper limit on `sounds` when fine-tuning a trained model."""
    example_uses: Annotated[int, msgspec.Meta(ge=1, le=8)] = 1
    """The number of times that each strip is trained on, except when fine-tuning."""
    validation_examples: Annotated[int, msgspec.Meta(ge=16, le=65_536)]
    """The number of strips on which the thresholds are set."""
    false_window_fraction: Probability = msgspec.field(name="false_window_share")
    """Each threshold is raised until at most this fraction of those strips has a false hit."""
    lowest_thresholds: dict[str, Probability]
    """The minimum threshold of each label."""
    site_lowest_thresholds: dict[str, Probability]
    """The minimum threshold of each label when training on a site's background."""


class PerimeterRecipe(CausalRecipe, frozen=True, kw_only=True):
    """A recipe for a causal network that scores each cell of a line once per hop."""

    front_end: PerimeterFrontEnd
    training: PerimeterTraining

    def __post_init__(self) -> None:
        self.validate_hop(min_hop_s=0.5, max_hop_s=1.3)
        if not self.training.simulated_sites:
            raise ValueError(
                f"training.simulated_sites must be at least 1, got {self.training.simulated_sites}"
            )

    def build_causal_network(self, output_count: int) -> CausalNetwork:
        """Build the convolutional network."""
        return build_perimeter_network(self.network, self.front_end.feature_shape, output_count)
