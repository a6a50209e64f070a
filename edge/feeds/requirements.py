"""The conditions that a site's settings and models impose on its feed.

The intake process uses them to reject an unsuitable stream without loading any network.
"""

from collections.abc import Iterable
from typing import NamedTuple

from edge.core.errors import StreamError
from edge.core.limits import RATE_TOLERANCE, is_mismatch
from edge.core.stream import Source
from edge.front_ends.base import FrontEnd
from edge.front_ends.feature_extractor import validate_stream_for_front_end
from edge.model.loading import MODEL_REQUIRED_MESSAGE
from edge.model.manifest import Manifest
from edge.site.feed_url import resolve_feed_url
from edge.site.settings import FeedSettings, Site

# Packets accumulate between reads for at most this fraction of the shortest hop of any model.
BATCH_HOP_FRACTION = 1 / 6


class FeedRequirements(NamedTuple):
    """A site's feed settings, and the front end of each of its models."""

    feed: FeedSettings
    front_ends: tuple[FrontEnd, ...]
    is_default_model: bool = False
    """Whether the user chose no model. The default is for point sensors, which have no spacing."""
    has_schedules: bool = False

    @property
    def batch_interval_s(self) -> float:
        """The time for which packets may accumulate between reads.

        Batching saves CPU time, because a burst of packets costs little more than one packet.
        """
        return BATCH_HOP_FRACTION * min(front_end.hop_s for front_end in self.front_ends)

    def validate_source(self, source: Source) -> None:
        """Raise StreamError if `source` contradicts the settings, or a model cannot process it."""
        feed = self.feed
        if self.is_default_model and source.spacing_m:
            raise StreamError(MODEL_REQUIRED_MESSAGE)
        if feed.channels not in (None, source.channel_count):
            raise StreamError(
                f"the feed has {source.channel_count} channels, but --channels or feed.channels "
                f"is {feed.channels}"
            )
        if is_mismatch(feed.rate_hz, source.rate_hz, RATE_TOLERANCE):
            raise StreamError(
                f"the feed's sample rate is {source.rate_hz:g} Hz, but --rate or feed.rate_hz is "
                f"{feed.rate_hz:g}"
            )
        if is_mismatch(feed.spacing_m, source.spacing_m):
            raise StreamError(
                f"the feed's channel spacing is {source.spacing_m:g} m, but --spacing or "
                f"feed.spacing_m is {feed.spacing_m:g}"
            )

        for front_end in self.front_ends:
            validate_stream_for_front_end(front_end, source.rate_hz, source.channel_count)
            # This raises if the front end does not support the spacing.
            front_end.compute_layout(feed.spacing_m or source.spacing_m)


def build_feed_requirements(feed: FeedSettings, manifests: Iterable[Manifest]) -> FeedRequirements:
    """Combine the `feed` settings with the front ends in the models' `manifests`.

    Raises:
        DasedgeError: If no stream could satisfy both the settings and the models.
    """
    front_ends = tuple(manifest.front_end for manifest in manifests)
    for front_end in front_ends:
        # An unset rate or channel count is validated when a stream arrives.
        rate_hz = feed.rate_hz or front_end.rate_hz
        channel_count = feed.channels or 1
        validate_stream_for_front_end(front_end, rate_hz, channel_count)
        if not resolve_feed_url(feed).has_spacing_metadata:
            # This raises if the front end does not support the spacing.
            front_end.compute_layout(feed.spacing_m)
    return FeedRequirements(feed, front_ends)


def build_site_requirements(site: Site, manifests: Iterable[Manifest]) -> FeedRequirements:
    """Return the result of `build_feed_requirements` with the other settings of `site` applied."""
    return build_feed_requirements(site.feed, manifests)._replace(
        is_default_model=not site.models, has_schedules=any(zone.schedule for zone in site.zones)
    )
