"""Applies a site's channel map, zones and arming to a recording.

A replay then reports the alarms that the daemon would have raised, even if the recording covers
only some of the line's channels.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from edge.alarms.arming import ArmingEvaluator, ArmingState, DisarmStatus
from edge.alarms.permits import Permit, list_site_permits
from edge.alarms.zones import ZonedTracker
from edge.core.clock import ClockReading
from edge.core.errors import RecordingError
from edge.core.records import Alarm, Footprint, Hit, MotionFrame
from edge.health.baseline import Baseline
from edge.model.manifest import Manifest
from edge.recordings.recording import RecordingInfo
from edge.site.channel_map import ChannelMap
from edge.site.loading import compute_min_channel_count
from edge.site.route import Route
from edge.site.settings import Site


class PastSuppression(NamedTuple):
    """An operator's suppression of `zone`, in Unix time. `until_s` is exclusive."""

    zone: str
    since_s: float
    until_s: float


@dataclass(frozen=True)
class SiteContext:
    """The site data that a replay needs. It is picklable, so it can be sent to workers."""

    site: Site = field(default_factory=Site)
    route: Route | None = None
    suppressions: tuple[PastSuppression, ...] = ()
    permits: tuple[Permit, ...] = ()
    """The operators' permits, each of which ends when it expired or was lifted."""
    baseline: Baseline | None = None
    """The baseline in the site's state directory, if there is one."""

    def validate_channel_count(self, info: RecordingInfo) -> None:
        """Raise `RecordingError` if the recording's line does not have `feed.channels` channels.

        An evidence clip that does not store its line's channel count is always accepted.
        """
        expected_count = self.site.feed.channels
        channel_count = info.line_channel_count or info.channel_count
        if expected_count and channel_count != expected_count and not _is_line_size_unknown(info):
            raise RecordingError(
                f"{info.path}: has {channel_count:,} channel(s), but the site's feed.channels "
                f"is {expected_count:,}"
            )

    def build_channel_map(self, info: RecordingInfo) -> ChannelMap:
        """Build the channel map of the whole line, of which the recording may cover only a part."""
        line_info = info.full_line_info
        channel_count = line_info.channel_count
        if _is_line_size_unknown(info):
            site_channel_count = self.site.feed.channels or compute_min_channel_count(self.site)
            channel_count = max(channel_count, site_channel_count)
        return ChannelMap(
            self.site, self.route, channel_count, line_info.spacing_m, line_info.marks
        )

    def compute_arming(self, unix_s: float) -> ArmingState:
        """Return the arming state that the site file and the operators had set at `unix_s`."""
        arming = ArmingEvaluator().evaluate_arming(
            self.site,
            suppressions=(),
            permits=(*list_site_permits(self.site), *self.permits),
            now=ClockReading(unix_s, 0, ""),
            is_clock_trusted=True,
        )
        disarmed_by_operator = {
            suppression.zone: DisarmStatus("suppressed", source="operator")
            for suppression in self.suppressions
            if suppression.since_s <= unix_s < suppression.until_s
        }
        return arming._replace(disarmed_zones={**arming.disarmed_zones, **disarmed_by_operator})


def _is_line_size_unknown(info: RecordingInfo) -> bool:
    """Return whether this is an evidence clip that does not store its line's channel count."""
    return info.is_evidence and not info.line_channel_count


class SiteTracker(ZonedTracker):
    """A tracker whose hits use a recording's channel indices, and whose alarms use the line's.

    Schedules and permits follow the recording's timestamps. If it has none, every zone is armed.
    """

    def __init__(
        self,
        manifest: Manifest,
        info: RecordingInfo,
        site_context: SiteContext,
        alarm_ids: Iterator[int],
    ) -> None:
        self.channel_map = site_context.build_channel_map(info)
        self._recording_info = info
        self._site_context = site_context
        hop_s = manifest.front_end.compute_hop_s(info.rate_hz)
        super().__init__(manifest, hop_s, self.channel_map, alarm_ids)

    def add(self, hits: list[Hit], motion_frames: Sequence[MotionFrame] = ()) -> list[Alarm]:
        """Track `hits` and `motion_frames`, updating the arming for each second of stream time."""
        hits_by_second = defaultdict[int, list[Hit]](list)
        frames_by_second = defaultdict[int, list[MotionFrame]](list)
        for hit in hits:
            hits_by_second[math.ceil(hit.end_s)].append(self._map_hit_to_line(hit))
        for frame in motion_frames:
            footprints = [self._map_footprint_to_line(item) for item in frame.footprints]
            frames_by_second[math.ceil(frame.end_s)].append(frame._replace(footprints=footprints))

        alarms = []
        start_ns = self._recording_info.start_ns
        for second in sorted({*hits_by_second, *frames_by_second}):
            if start_ns is not None:
                self.set_arming(self._site_context.compute_arming(start_ns / 1e9 + second))
            alarms += super().add(hits_by_second[second], frames_by_second[second])
        return alarms

    def _map_footprint_to_line(self, footprint: Footprint) -> Footprint:
        info = self._recording_info
        return footprint._replace(
            start_channel=info.first_channel + info.channel_step * footprint.start_channel,
            stop_channel=info.first_channel + info.channel_step * footprint.stop_channel,
            centre_channel=info.first_channel + info.channel_step * footprint.centre_channel,
        )

    def _map_hit_to_line(self, hit: Hit) -> Hit:
        to_line_channel = self._recording_info.to_line_channel
        strongest_channel = hit.strongest_channel
        if strongest_channel is not None:
            strongest_channel = to_line_channel(strongest_channel)
        return hit._replace(
            channel=to_line_channel(hit.channel), strongest_channel=strongest_channel
        )
