"""The keys of the `tunnel` recipe, which are validated before any data is read."""

from typing import Annotated

import msgspec

from edge.front_ends.tunnel import TunnelFrontEnd, select_network_labels
from edge.model.manifest import Probability
from export.networks.causal import CausalNetwork
from export.networks.tunnel import build_tunnel_network
from export.recipe import CausalRecipe, MixedTraining


class TunnelTraining(MixedTraining, frozen=True, kw_only=True):
    """The `training` table of `tunnel`."""

    sounds: Annotated[int, msgspec.Meta(ge=48, le=20_000)]
    """The number of simulated clips that each contain one blow or one nuisance."""
    threshold: Probability
    """The alarm threshold of the network's labels. Site training can raise it."""
    hold_out: bool = True
    """If false, every recording is trained on, and validation uses simulated clips."""


class TunnelRecipe(CausalRecipe, frozen=True, kw_only=True):
    """The keys of a recipe whose front end is `sensor-levels`."""

    front_end: TunnelFrontEnd
    training: TunnelTraining

    def __post_init__(self) -> None:
        self.validate_hop(min_hop_s=0.15, max_hop_s=0.6)
        if not self.network_targets:
            raise ValueError(
                "targets must include a label for the network, because machinery is not learnt; "
                f"got {list(self.targets)!s:.200}"
            )

    @property
    def network_targets(self) -> list[str]:
        """The targets that the network is trained on, which are all except `machinery`."""
        return select_network_labels(self.targets)

    def build_causal_network(self, output_count: int) -> CausalNetwork:
        """Build the convolutional network, with one output for each of `network_targets`."""
        return build_tunnel_network(self.network, self.front_end.feature_shape, output_count)
