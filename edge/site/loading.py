"""Loads a site's models and route, and validates the site's settings against them.

`site_file` checks only the settings themselves. The checks here also need the bundles, so that an
unknown label or an unsupported sample rate is reported before any stream arrives.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from edge.core.errors import SiteError
from edge.core.faults import FAULT_KINDS
from edge.core.records import VEHICLE_LABELS
from edge.core.stream import Source
from edge.front_ends.feature_extractor import validate_stream_for_front_end
from edge.model.loading import DEFAULT_MODEL, MODEL_REQUIRED_MESSAGE, Model, load_model
from edge.model.manifest import Manifest
from edge.site.channel_map import ChannelMap
from edge.site.feed_url import resolve_feed_url
from edge.site.route import Route
from edge.site.route_file import read_route
from edge.site.settings import Site

MACHINERY_EXAMPLES_BY_LABEL = {"digging": "breakers, engines and boring rigs", "hammer": "drills"}
"""Machines that a user may expect each label to include, but that the models label `machinery`."""


@dataclass(frozen=True)
class LoadedSite:
    """A site's settings, with the models and the route that they refer to."""

    settings: Site
    models: dict[str, Model]
    """The models, by the name or path with which the site file refers to them."""
    route: Route | None

    @property
    def manifests(self) -> list[Manifest]:
        """The manifest of each model, in the order of the site file."""
        return [model.manifest for model in self.models.values()]

    @property
    def model_names(self) -> str:
        """The models' names as one comma-separated string."""
        return ", ".join(manifest.name for manifest in self.manifests)

    @property
    def model_ids(self) -> list[str]:
        """The id of each model, in the order of the site file."""
        return [model.model_id for model in self.models.values()]

    @cached_property
    def stored_rate_hz(self) -> float:
        """The lowest sample rate at which a recording retains every band that the models use."""
        return max(manifest.front_end.min_storage_rate_hz for manifest in self.manifests)

    @cached_property
    def zone_names(self) -> tuple[str, ...]:
        """The name of each zone, in the order of the site file."""
        return tuple(zone.name for zone in self.settings.zones)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The labels that the models can raise, each model's in order of priority."""
        labels = [label for manifest in self.manifests for label in manifest.labels]
        if any(manifest.front_end.can_track_vehicles for manifest in self.manifests):
            labels += VEHICLE_LABELS
        return tuple(dict.fromkeys(labels))

    @property
    def is_simulated(self) -> bool:
        """Whether any model was trained only on simulated data."""
        return any(manifest.trained_on.simulated for manifest in self.manifests)

    @property
    def warnings(self) -> list[str]:
        """Messages that describe how this site, although it is valid, could miss events."""
        messages = [manifest.warning for manifest in self.manifests if manifest.warning]

        if channel_count := self.settings.feed.channels:
            for manifest in self.manifests:
                if mismatch := manifest.describe_channel_mismatch(channel_count):
                    messages.append(mismatch)

        if any("machinery" in manifest.labels for manifest in self.manifests):
            for zone in self.settings.zones:
                if not zone.labels or "machinery" in zone.labels:
                    continue
                messages += [
                    f"zone {zone.name!r} lists {label} but not machinery, so {machines} raise no "
                    "alarm there"
                    for label, machines in MACHINERY_EXAMPLES_BY_LABEL.items()
                    if label in zone.labels
                ]
        return messages

    def build_channel_map(self, source: Source) -> ChannelMap:
        """Validate the stream `source` against every model, and build its channel map.

        The site's `feed.spacing_m` takes precedence over the spacing that `source` reports.

        Raises:
            DasedgeError: A model does not support the stream's sample rate, channel count or
                spacing, or two zones contain the same channel.
        """
        spacing_m = self.settings.feed.spacing_m or source.spacing_m
        for model in self.models.values():
            front_end = model.manifest.front_end
            validate_stream_for_front_end(front_end, source.rate_hz, source.channel_count)
            # The layout is computed only because that raises an error for an unusable spacing.
            front_end.compute_layout(spacing_m)
        return ChannelMap(
            site=self.settings,
            route=self.route,
            channel_count=source.channel_count,
            spacing_m=spacing_m,
            marks=source.marks,
        )

    def build_fallback_channel_map(self, channel_count: int, spacing_m: float | None) -> ChannelMap:
        """Build a channel map for a geometry that need not be that of a valid stream.

        The models do not validate `channel_count` and `spacing_m`. If any zones overlap in this
        geometry, the map has no zones.
        """
        try:
            return ChannelMap(self.settings, self.route, channel_count, spacing_m)
        except SiteError:
            site_without_zones = replace(self.settings, zones=())
            return ChannelMap(site_without_zones, self.route, channel_count, spacing_m)


def resolve_model_names(site: Site) -> tuple[str, ...]:
    """Return the names or paths of the models of `site`, or the default model if it lists none.

    Raises:
        SiteError: The site lists no models and its channels have a spacing. The default model is
            for point sensors.
    """
    if site.models:
        return site.models
    # The files of a directory feed may have no spacing, so each is checked when it arrives.
    url = resolve_feed_url(site.feed)
    if site.feed.spacing_m or (url.has_spacing_metadata and not url.is_directory):
        raise SiteError(f"{MODEL_REQUIRED_MESSAGE}, or models in the site file")
    return (DEFAULT_MODEL,)


def load_site(site: Site) -> LoadedSite:
    """Load the models and the route of `site`, and validate its settings against them.

    Raises:
        DasedgeError: A model or the route cannot be loaded, or the settings are inconsistent.
    """
    models = {name: load_model(name) for name in resolve_model_names(site)}
    line = site.line
    route = read_route(Path(line.route), line.route_start_m) if line.route else None
    loaded_site = LoadedSite(site, models, route)

    _validate_labels(loaded_site)
    _validate_zone_extents(site)
    _validate_geometry(loaded_site)
    return loaded_site


def _validate_labels(loaded_site: LoadedSite) -> None:
    """Raise SiteError if an entry of the site file lists a label that no model raises."""
    site = loaded_site.settings
    for key in ("zones", "rules", "suppressions", "notifications"):
        valid_labels = {*loaded_site.labels, *(FAULT_KINDS if key == "notifications" else ())}
        for index, entry in enumerate(getattr(site, key)):
            if unknown_labels := set(entry.labels or ()) - valid_labels:
                raise SiteError(
                    f"{key}[{index}].labels: no model has the label {min(unknown_labels)!r}; "
                    f"expected one of {', '.join(sorted(loaded_site.labels))}"
                )


def _validate_zone_extents(site: Site) -> None:
    """Raise SiteError if two zones that are defined in metres overlap."""
    extents = sorted(
        (zone.from_m, zone.to_m, zone.name) for zone in site.zones if zone.from_m is not None
    )
    for (_, previous_to_m, previous_name), (from_m, _, name) in pairwise(extents):
        if previous_to_m is not None and from_m < previous_to_m:
            raise SiteError(
                f"zones: {name!r} overlaps {previous_name!r}; its from_m is {from_m}, expected at "
                f"least {previous_to_m}"
            )


def _validate_geometry(loaded_site: LoadedSite) -> None:
    """Raise DasedgeError if the declared feed does not suit the line, the zones or the models."""
    site = loaded_site.settings
    line = site.line
    feed = site.feed
    has_spacing = feed.spacing_m is not None or resolve_feed_url(feed).has_spacing_metadata
    has_sensor_positions = any(sensor.position_m is not None for sensor in site.sensors)
    has_ranges = any(zone.from_m is not None for zone in site.zones)
    has_ranges |= any(entry.from_m is not None for entry in site.suppressions)
    uses_positions = has_ranges or line.route
    needs_spacing = line.marks or line.slack or (uses_positions and not has_sensor_positions)
    if needs_spacing and not has_spacing:
        raise SiteError(
            "feed.spacing_m is not set, but it is required by [line] and by zones in metres"
        )

    # If only the stream reports the spacing, the channel map is validated when the stream arrives.
    if feed.spacing_m is not None or not has_spacing:
        channel_map = loaded_site.build_channel_map(build_declared_source(loaded_site))
        # A partly covered zone is only a fault, so that its covered part is still monitored.
        if feed.channels and channel_map.unmatched_entries:
            raise SiteError(
                f"{channel_map.unmatched_entries[0]} lies outside the feed; feed.channels is "
                f"{feed.channels:,}"
            )


def compute_min_channel_count(site: Site) -> int:
    """Compute the smallest channel count that includes every channel index in `site`.

    The indices are those of the sensors, the marks, and the zones that are defined by channel.
    """
    channels = [sensor.channel for sensor in site.sensors]
    channels += [channel for channel, _ in site.line.marks]
    channels += [zone.channels[1] for zone in site.zones if zone.channels]
    return max(channels, default=0) + 1


def build_declared_source(loaded_site: LoadedSite) -> Source:
    """Describe the stream that the `[feed]` table of `loaded_site` declares.

    Without `feed.channels`, the channel count is the smallest that the other keys require. Without
    `feed.rate_hz`, the sample rate is the highest of the front ends' rates.
    """
    site = loaded_site.settings
    front_end_rate_hz = max(manifest.front_end.rate_hz for manifest in loaded_site.manifests)
    return Source(
        stream_id=0,
        channel_count=site.feed.channels or compute_min_channel_count(site),
        rate_hz=site.feed.rate_hz or front_end_rate_hz,
    )
