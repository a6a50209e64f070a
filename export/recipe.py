"""The schema of the recipe keys that several tasks share.

Each field is a key of a recipe's TOML file. Each task subclasses `Recipe` to add its own keys, and
docs/training.md lists all of them.
"""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace
from torch import nn

from edge.core.settings import Count, Positive, Settings
from edge.front_ends.registry import AnyFrontEnd
from edge.model.manifest import TrackingSettings
from export.networks.causal import CausalNetwork, CausalSettings
from export.networks.custom import CustomNetwork, CustomNetworkSettings, build_label_matrix
from export.networks.custom_causal import CustomCausalNetwork
from export.networks.streaming import StreamingNetwork

# The encoder of a causal network has three layers of stride 2, so it reduces 8 frames to one hop.
CAUSAL_HOP_FRAMES = 8

TrainingT = TypeVar("TrainingT", bound="MixedTraining")
ExampleCount = Annotated[int, msgspec.Meta(ge=64, le=65_536)]


class TrainingSettings(Settings, frozen=True, kw_only=True):
    """The keys of the `[training]` table that every recipe has."""

    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    epochs: Count
    batch_size: Annotated[int, msgspec.Meta(ge=2)]
    learning_rate: Positive
    weight_decay: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    decoupled_decay: bool = True
    """Whether Adam applies `weight_decay` as AdamW does, instead of as an L2 penalty."""
    one_cycle: bool = False
    """Whether the learning rate has a warm-up and a cosine decay. The last epoch is then kept."""
    halve_on_plateau: bool = True
    """Whether a plateau in the validation loss halves the learning rate, without `one_cycle`."""
    validation_groups: tuple[str, ...] = ()
    """The groups to hold out for validation. If it is empty, `seed` selects them."""


class MixedTraining(TrainingSettings, frozen=True, kw_only=True):
    """The `[training]` table of recipes that synthesise new examples in each epoch.

    These recipes can mix simulated threats into a background, and so support site training.
    """

    examples_per_epoch: ExampleCount
    simulated_sites: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 0
    site_epochs: Count = 10
    """The number of epochs when fine-tuning a trained model."""
    site_learning_rate: Positive = 0.001
    """The learning rate when fine-tuning a trained model."""

    @property
    def batches_per_epoch(self) -> int:
        """The number of whole batches in `examples_per_epoch`, and at least 1."""
        return max(1, self.examples_per_epoch // self.batch_size)

    def with_fine_tuning_schedule(self: TrainingT) -> TrainingT:
        """Return a copy that trains for `site_epochs` at `site_learning_rate`."""
        return replace(self, epochs=self.site_epochs, learning_rate=self.site_learning_rate)


class Recipe(Settings, frozen=True, kw_only=True):
    """The definition of a model's front end, network, training and tracking."""

    name: str
    targets: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    """The labels that raise alarms."""
    tracking: TrackingSettings
    front_end: AnyFrontEnd
    training: TrainingSettings
    custom_network: CustomNetworkSettings | None = msgspec.field(name="own_network", default=None)
    """The user's PyTorch module. `load_recipe` sets it from `network.module`."""
    output_classes: tuple[str, ...] = ()
    """The class of each output of the user's stateless network. The default is `targets`."""

    @classmethod
    def fill_defaults(cls, settings: dict[str, Any]) -> None:
        """Add the keys whose defaults depend on other keys to `settings`, before validation."""

    def new_network(self, background: bool = True) -> nn.Module:
        """Build the recipe's network, with initial weights from PyTorch's global generator.

        `background` specifies whether the classes include a background class. It applies only
        where the classes are mutually exclusive.
        """
        if self.custom_network is None:
            return self.build_default_network(background)
        return CustomNetwork(
            self.custom_network,
            feature_shape=self.front_end.feature_shape,
            label_matrix=build_label_matrix(
                self.output_classes or self.targets, self.targets, background
            ),
            has_background=background,
        )

    def build_default_network(self, has_background: bool) -> nn.Module:
        """Build the network that `new_network` returns if the recipe has no `network.module`."""
        raise NotImplementedError


class CausalRecipe(Recipe, frozen=True, kw_only=True):
    """A recipe whose network is stateful."""

    network: CausalSettings
    training: MixedTraining

    def new_network(self, background: bool = True) -> StreamingNetwork:
        """Build the network. `background` is ignored, because the labels are not exclusive."""
        output_count = self.front_end.count_network_outputs(self.targets)
        if self.custom_network is None:
            return self.build_causal_network(output_count)
        return CustomCausalNetwork(
            self.custom_network, self.front_end.feature_shape, output_count, self.tracking.is_line
        )

    def build_causal_network(self, output_count: int) -> CausalNetwork:
        """Build the network that `new_network` returns if the recipe has no `network.module`."""
        raise NotImplementedError

    def validate_hop(self, min_hop_s: float, max_hop_s: float) -> None:
        """Check that the recipe is compatible with a causal network that runs once per hop.

        Raises:
            ValueError: The recipe has `output_classes`, or its hop does not have
                `CAUSAL_HOP_FRAMES` frames, or its hop is outside `min_hop_s` to `max_hop_s`.
        """
        if self.output_classes:
            raise ValueError(
                "output_classes is only for a stateless network; order this one's labels in targets"
            )

        hop_frames = self.front_end.feature_shape[1]
        if hop_frames != CAUSAL_HOP_FRAMES:
            raise ValueError(
                f"front_end.hop_frames is {hop_frames}; this network requires {CAUSAL_HOP_FRAMES}"
            )

        hop_s = self.front_end.hop_s
        if not min_hop_s <= hop_s <= max_hop_s:
            raise ValueError(
                f"the front_end settings give a hop of {hop_s:g} s; expected {min_hop_s} to "
                f"{max_hop_s} s"
            )
