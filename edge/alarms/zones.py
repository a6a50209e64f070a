"""A tracker that applies a site's zones, rules and permits, and adds the alarms of vehicles.

Hits that a zone rejects are dropped before they join an incident. Otherwise, an incident in a
suppressed zone could absorb the hits of an adjacent armed zone and prevent its alarm.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import permutations
from operator import attrgetter

import numpy as np

from edge.alarms.arming import ArmingState
from edge.alarms.policy import AlarmPolicy
from edge.alarms.tracker import Tracker
from edge.alarms.vehicles import VehicleAlarms
from edge.core.records import Alarm, Hit, MotionFrame, Severity, SiteAlarm, is_more_severe
from edge.model.manifest import Manifest
from edge.site.channel_map import ChannelMap
from edge.site.settings import SENSITIVITY_LOGITS, Site

# The lists of neighbours are cached for this many channels.
CACHED_CHANNELS = 4096
# The network can produce hits up to this far beyond the channels that receive a signal.
LEAKAGE_RADIUS_M = 15.0


def compute_min_shift_logits(site: Site) -> float:
    """Return the threshold shift of the most sensitive zone of `site`, which is at most zero.

    The scorer must shift its thresholds by this amount, so that it emits every hit that any zone
    would accept.
    """
    zone_shifts_logits = [SENSITIVITY_LOGITS[zone.sensitivity] for zone in site.zones]
    return min([0.0, *zone_shifts_logits])


def compute_zone_threshold_logits(manifest: Manifest, channel_map: ChannelMap) -> np.ndarray:
    """Return the thresholds that apply while every zone is armed, with shape (channel, label).

    Each is the threshold from `manifest`, shifted by the sensitivity of the channel's zone in
    `channel_map`. It is infinite for a label that the zone excludes.
    """
    labels = manifest.labels
    zone_shifts = []
    for zone in channel_map.site.zones:
        enabled_labels = zone.labels or labels
        shift = SENSITIVITY_LOGITS[zone.sensitivity]
        zone_shifts.append([shift if label in enabled_labels else np.inf for label in labels])
    # A channel in no zone has the index `NO_ZONE` (-1), which selects this last row.
    zone_shifts.append([0.0] * len(labels))

    channel_shifts = np.array(zone_shifts)[channel_map.zone_indices]
    return manifest.compute_threshold_logits(len(channel_shifts)) + channel_shifts


def _remove_leaked_hits(hits: list[Hit], boundary_channel: int, radius_channels: int) -> list[Hit]:
    """Return `hits` without those that leaked across a region boundary.

    The channels on the two sides of `boundary_channel` are adjacent in the stream but physically
    distant. If both sides have a hit within `radius_channels` of the boundary, with the same label
    and window, the weaker hit is leakage from the stronger.
    """
    boundary_hits = [
        hit for hit in hits if -radius_channels <= hit.channel - boundary_channel < radius_channels
    ]
    leaked_hits = set()
    for hit, other_hit in permutations(boundary_hits, 2):
        if (
            (hit.channel < boundary_channel) != (other_hit.channel < boundary_channel)
            and hit.end_s == other_hit.end_s
            and hit.label == other_hit.label
            and hit.logit < other_hit.logit
        ):
            leaked_hits.add(hit)
    return [hit for hit in hits if hit not in leaked_hits] if leaked_hits else hits


class ZonedTracker(Tracker):
    """A `Tracker` that takes its zones, rules and channel positions from `channel_map`.

    Its reports are `SiteAlarm` objects. Every zone is initially armed.
    """

    def __init__(
        self, manifest: Manifest, hop_s: float, channel_map: ChannelMap, alarm_ids: Iterator[int]
    ) -> None:
        super().__init__(manifest, hop_s, channel_map.spacing_m, alarm_ids)
        self._policy = AlarmPolicy(channel_map)
        self._vehicle_alarms = VehicleAlarms(self._policy, alarm_ids)
        self.apply_site(manifest, channel_map)

    def apply_site(self, manifest: Manifest, channel_map: ChannelMap) -> None:
        """Use the thresholds of `manifest` and the zones of `channel_map`. Open alarms continue."""
        self._boundary_channels = channel_map.find_region_boundaries(manifest.tracking)
        self._vehicle_alarms.boundary_channels = self._boundary_channels
        self._channel_map = channel_map
        self._policy.set_channel_map(channel_map)
        self._threshold_logits = compute_zone_threshold_logits(manifest, channel_map)
        self._cell_channels = manifest.front_end.compute_layout(channel_map.spacing_m).cell_channels

        find_neighbours = partial(channel_map.find_neighbours, manifest.tracking)
        self._find_neighbours = lru_cache(CACHED_CHANNELS)(find_neighbours)

    def set_arming(self, arming: ArmingState) -> None:
        """Apply `arming` to the next hits."""
        self._policy.set_arming(arming)

    def add(self, hits: list[Hit], motion_frames: Sequence[MotionFrame] = ()) -> list[Alarm]:
        """Track `hits` and `motion_frames` together, in time order."""
        alarms: list[Alarm] = []
        start_index = 0
        for frame in motion_frames:
            stop_index = bisect_right(hits, frame.end_s, key=attrgetter("end_s"))
            alarms += self._add_hits(hits[start_index:stop_index])
            alarms += self._vehicle_alarms.add_frame(frame)
            start_index = stop_index
        return alarms + self._add_hits(hits[start_index:])

    def expire_alarms(self, now_s: float) -> list[Alarm]:
        """Also end the alarms of vehicles, if their frames have stopped."""
        return super().expire_alarms(now_s) + self._vehicle_alarms.expire_alarms(now_s)

    def _add_hits(self, hits: list[Hit]) -> list[Alarm]:
        """Drop leaked and rejected hits, locate the rest within sensor groups, and track them."""
        hits = [hit for hit in hits if not self._vehicle_alarms.is_caused_by_vehicle(hit)]
        for boundary_channel in self._boundary_channels:
            radius_channels = math.ceil(LEAKAGE_RADIUS_M / (self._channel_map.spacing_m or 1))
            hits = _remove_leaked_hits(hits, boundary_channel, radius_channels)

        cell_hits = (cell_hit for hit in hits for cell_hit in self._split_hit(hit))
        return super().add([self._move_to_strongest_channel(hit) for hit in cell_hits])

    def _split_hit(self, hit: Hit) -> Iterable[Hit]:
        """Return an accepted hit for each zone and permit that the cell of `hit` overlaps."""
        first_channel = hit.channel - self._cell_channels // 2
        stop_channel = min(first_channel + self._cell_channels, len(self._threshold_logits))
        channels = range(max(0, first_channel), stop_channel)

        hits_by_part: dict[tuple[str | None, str | None], Hit] = {}
        for channel in sorted(channels, key=lambda channel: abs(channel - hit.channel)):
            if accepted_hit := self._classify_hit(hit, channel):
                hits_by_part.setdefault((accepted_hit.zone, accepted_hit.permit), accepted_hit)
        return hits_by_part.values()

    def _classify_hit(self, hit: Hit, channel: int) -> Hit | None:
        """Return `hit` on `channel` with its zone, severity and permit, or None to reject it."""
        decision = self._policy.classify_activity(channel, hit.label)
        if decision is None:
            return None
        hit = hit._replace(
            channel=channel, zone=decision.zone, severity=decision.severity, permit=decision.permit
        )
        return hit if self._should_accept_hit(hit) else None

    def _move_to_strongest_channel(self, hit: Hit) -> Hit:
        """Return `hit` moved to its `strongest_channel`, unless it is less severe there."""
        if hit.strongest_channel is None:
            return hit
        moved_hit = self._classify_hit(hit, hit.strongest_channel)
        if moved_hit is None or is_more_severe(hit.severity, moved_hit.severity):
            return hit
        return moved_hit

    def _iter_nearby_channels(self, channel: int) -> Iterable[int]:
        return self._find_neighbours(channel)

    def _complete_alarm(self, alarm: Alarm, severity: Severity, hit: Hit) -> Alarm:
        return SiteAlarm(**vars(alarm), severity=severity, permit=hit.permit)
