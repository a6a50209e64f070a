"""The schema of a bundle's `manifest.json`, which holds every setting of a model.

Each field is stored under its own name, unless `msgspec.field(name=...)` gives another. Changing
the meaning of a field requires a new `FORMAT_VERSION`.
"""

import math
from typing import Annotated

import msgspec
import numpy as np

from edge.core.clock import format_utc_time
from edge.core.limits import MAX_CHANNELS
from edge.core.settings import Count, Positive, Settings
from edge.front_ends.registry import AnyFrontEnd

BUNDLE_FORMAT = "dasedge-bundle"
# The format of a bundle with an untrained network, which only benchmarks load.
TIMING_FORMAT = "dasedge-timing"
FORMAT_VERSION = 4
SIMULATED_NOTE = "This model was trained on simulated data only."

Probability = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Channel = Annotated[int, msgspec.Meta(ge=0, lt=MAX_CHANNELS)]
_OptionalDate = Annotated[str, msgspec.Meta(pattern=r"^(\d{4}-\d\d-\d\d)?$")]


class TrackingSettings(Settings, frozen=True, kw_only=True):
    """The rules by which the tracker combines hits into alarms."""

    confirm_windows: Count
    """The number of consecutive windows above the threshold that start an alarm."""
    hold_s: Positive
    """The time without a window above the threshold after which an alarm ends."""
    merge_m: Annotated[float, msgspec.Meta(ge=0, le=10_000)] = 0.0
    """Hits within this distance of each other belong to one incident. Zero for point sensors."""
    merge_channels: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 0
    """Hits within this many channels also belong to one incident, regardless of the spacing."""
    exclusive: bool = False
    """Whether the labels are mutually exclusive, instead of being scored independently."""

    @property
    def is_line(self) -> bool:
        """Whether the channels are adjacent positions on a line, instead of point sensors."""
        return bool(self.merge_m or self.merge_channels)

    def compute_merge_radius_channels(self, spacing_m: float | None) -> int:
        """Return the merge radius in channels. `merge_m` is ignored if `spacing_m` is None."""
        distance_channels = round(self.merge_m / spacing_m) if spacing_m else 0
        return max(self.merge_channels, distance_channels)


class Provenance(Settings, frozen=True, kw_only=True):
    """A record of the data that a model was trained on."""

    data: str
    """A description of the training data, for display."""
    simulated: bool
    """Whether all the training data was simulated."""
    training_groups: tuple[str, ...] = ()
    """The names of the groups of recordings that were used for training."""
    validation_groups: tuple[str, ...] = ()
    """The names of the groups of recordings that were held out for validation."""
    seed: int
    """The random seed of the training run."""


class ChannelThreshold(Settings, frozen=True, kw_only=True):
    """A higher threshold for one label, from `first_channel` to `last_channel` inclusive."""

    label: str
    first_channel: Channel
    last_channel: Channel
    threshold: Probability


class Manifest(Settings, frozen=True, kw_only=True):
    """The settings and metadata of one model."""

    format: str = BUNDLE_FORMAT
    format_version: int = FORMAT_VERSION
    name: str
    creation_date: _OptionalDate = msgspec.field(name="made", default="")
    """The UTC date as YYYY-MM-DD, or an empty string if it is unknown."""
    front_end: AnyFrontEnd
    gate_threshold: float | None
    """The novelty that a window must exceed to reach the network, or None for no gate."""
    thresholds: dict[str, Probability]
    """The score at which each label produces a hit, in the order of the network's outputs."""
    tracking: TrackingSettings
    trained_on: Provenance
    parameters: int
    """The number of parameters in the network."""
    window_flops: int
    """The number of floating-point operations that the network performs for one window."""
    lags_hops: tuple[Annotated[int, msgspec.Meta(ge=1, le=1024)], ...] = ()
    """For a stateful network, the delay of each causal layer's past input."""
    memory_hops: Annotated[int, msgspec.Meta(ge=0, le=1024)] | None = None
    """The number of past hops that affect a stateful network, if it is not the sum of the lags."""
    quality: dict[str, float] = {}  # noqa: RUF012
    """The validation metrics, by name."""
    channel_thresholds: tuple[ChannelThreshold, ...] = msgspec.field(
        name="place_thresholds", default=()
    )
    """Per-channel thresholds. They can raise a label's threshold, but cannot lower it."""
    site_head_ranges: tuple[tuple[Channel, Channel], ...] = msgspec.field(
        name="taught_places", default=()
    )
    """The first and last channel of each range that is scored by the network's site head.

    The site head is a second set of outputs. Only it is trained on the nuisances that an operator
    labelled, because such a nuisance may be indistinguishable from a threat at another position.
    """
    site_head_labels: tuple[tuple[str, ...], ...] = ()
    """For each of `site_head_ranges`, the labels that the site head scores. Empty means all.

    The other labels keep their primary logits, which include the accumulated evidence.
    """
    line_channels: int = 0
    """The channel count of the line for which the three preceding fields were fitted.

    They are ignored for any other channel count, because they would apply to the wrong positions.
    """

    def __post_init__(self) -> None:
        for channel_threshold in self.channel_thresholds:
            if channel_threshold.label not in self.thresholds:
                raise ValueError(
                    f"place_thresholds contains the label {channel_threshold.label!r:.40}; "
                    "expected one of the labels in thresholds"
                )

        if len(self.site_head_labels) not in (0, len(self.site_head_ranges)):
            raise ValueError(
                f"site_head_labels has {len(self.site_head_labels)} entries; expected one for each "
                f"of the {len(self.site_head_ranges)} entries of taught_places"
            )

    def with_creation_date(self, unix_s: float) -> "Manifest":
        """Return a copy whose `creation_date` is the UTC date of the Unix time `unix_s`."""
        return msgspec.structs.replace(self, creation_date=format_utc_time(unix_s)[:10])

    def compute_override_logits(self, channel_count: int) -> np.ndarray:
        """Return `channel_thresholds` as logits, with shape (channel, label).

        The result is -inf where there is no per-channel threshold, and everywhere if
        `channel_count` differs from `line_channels`. Where ranges overlap, the highest applies.
        """
        logits = np.full((channel_count, len(self.thresholds)), -np.inf)
        if channel_count != self.line_channels:
            return logits

        for override in self.channel_thresholds:
            label_index = self.labels.index(override.label)
            range_logits = logits[override.first_channel : override.last_channel + 1, label_index]
            np.maximum(range_logits, as_logit(override.threshold), out=range_logits)
        return logits

    def compute_threshold_logits(self, channel_count: int) -> np.ndarray:
        """Return the thresholds as logits, (channel, label), including per-channel thresholds."""
        label_logits = [as_logit(threshold) for threshold in self.thresholds.values()]
        return np.maximum(self.compute_override_logits(channel_count), label_logits)

    def describe_channel_mismatch(self, channel_count: int) -> str | None:
        """Return a message if `channel_count` disables per-channel settings, or else None."""
        has_channel_settings = self.channel_thresholds or self.site_head_ranges
        if not has_channel_settings or channel_count == self.line_channels:
            return None
        return (
            f"the per-channel thresholds and training of model {self.name} are disabled: the "
            f"bundle has line_channels = {self.line_channels:,}, and the stream has "
            f"{channel_count:,} channels"
        )

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels, in the order of the network's outputs."""
        return tuple(self.thresholds)

    @property
    def receptive_field_s(self) -> float:
        """The duration of signal that can affect one score, other than through the noise floor."""
        front_end = self.front_end
        memory_hops = sum(self.lags_hops) if self.memory_hops is None else self.memory_hops
        network_field_s = front_end.window_s + memory_hops * front_end.hop_s
        return max(front_end.max_accumulated_s, network_field_s)

    @property
    def warning(self) -> str | None:
        """A message that describes what a legacy front end cannot detect, or None."""
        limitations = self.front_end.limitations
        if limitations is None:
            return None
        return f"model {self.name} is of an older design, and cannot detect {limitations}"


def as_score(logit: float) -> float:
    """Convert `logit` to a score from 0 to 1, with a logistic function that cannot overflow."""
    return 0.5 + 0.5 * math.tanh(logit / 2)


def as_logit(score: float) -> float:
    """Convert `score`, which must be strictly between 0 and 1, to a logit."""
    return math.log(score / (1 - score))
