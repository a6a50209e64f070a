"""Work permits: suppressions that are limited to a range, to some labels or to a future period.

Unlike the suppression of a whole zone, a permit does not discard activity. The activity is
journalled with the severity `info`, so that an operator can see when the crew came and left.
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

import msgspec
import numpy as np

from edge.core.clock import ClockReading, format_utc_time, parse_time
from edge.core.records import Record, build_suppression_record
from edge.site.channel_map import ChannelMap
from edge.site.local_time import to_unix_s
from edge.site.settings import Site, Suppression

SITE_FILE_SOURCE = "site file"
ID_LENGTH = 8


class Permit(msgspec.Struct, frozen=True, kw_only=True):
    """A permit from the site file or an operator. The journal stores it under these field names."""

    id: str
    zone: str | None
    from_m: float | None
    to_m: float | None
    """The end of the range, which is inclusive. A permit has either a range or a zone."""
    labels: tuple[str, ...] | None
    since_s: float | None
    """The Unix time of the start. None means any time before `until_s`."""
    until_s: float
    reason: str
    source: str = SITE_FILE_SOURCE
    operator: str | None = None
    started_at: ClockReading | None = None
    """The clocks at the creation of a permit that started immediately."""

    @classmethod
    def from_record(cls, record: Record) -> "Permit":
        """Reverse `to_record`."""
        return cls(
            id=record["permit"],
            zone=record["zone"],
            from_m=record["from_m"],
            to_m=record["to_m"],
            labels=record["labels"] and tuple(record["labels"]),
            since_s=record["from"] and parse_time(record["from"]),
            until_s=parse_time(record["until"]),
            reason=record["reason"],
            source=record["source"],
            operator=record["operator"],
        )

    def resolve_time_s(self, now: ClockReading, is_clock_trusted: bool) -> float | None:
        """Return the Unix time by which to evaluate the permit, or None if it is unknown.

        A permit that started immediately is timed by the uptime, so it needs no wall clock.
        """
        if self.started_at and self.started_at.boot_id == now.boot_id:
            return self.started_at.wall_s + now.uptime_s - self.started_at.uptime_s
        return now.wall_s if is_clock_trusted else None

    def includes_time(self, unix_s: float) -> bool:
        """Return whether the permit is in effect at `unix_s`."""
        return (self.since_s is None or self.since_s <= unix_s) and unix_s < self.until_s

    def select_channels(self, channel_map: ChannelMap) -> np.ndarray:
        """Return whether the permit covers each channel, with shape (channel,)."""
        if self.from_m is not None and self.to_m is not None:
            return (channel_map.positions_m >= self.from_m) & (channel_map.positions_m <= self.to_m)
        zones = channel_map.site.zones
        zone_indices = [index for index, zone in enumerate(zones) if zone.name == self.zone]
        return np.isin(channel_map.zone_indices, zone_indices)

    def to_record(self, state: str) -> Record:
        """Return the `suppression` record that reports the permit's change to `state`."""
        until = format_utc_time(self.until_s)
        return build_suppression_record(state, self.zone, self.reason, self.source, until) | {
            "permit": self.id,
            "from_m": self.from_m,
            "to_m": self.to_m,
            "labels": self.labels and list(self.labels),
            "from": None if self.since_s is None else format_utc_time(self.since_s),
            "operator": self.operator,
        }


def create_permit(suppression: Suppression, site: Site) -> Permit:
    """Convert `suppression`, in the time zone of `site`. Its content determines its id."""
    return Permit(
        id=hashlib.sha1(msgspec.json.encode(suppression)).hexdigest()[:ID_LENGTH],
        zone=suppression.zone,
        from_m=suppression.from_m,
        to_m=suppression.to_m,
        labels=suppression.labels,
        since_s=to_unix_s(suppression.start, site) if suppression.start else None,
        until_s=to_unix_s(suppression.until, site),
        reason=suppression.reason,
    )


def list_site_permits(site: Site) -> list[Permit]:
    """Return the permits in the site file, including future and expired ones."""
    return list(_create_permits(site.suppressions, site.time_zone))


@lru_cache(maxsize=4)
def _create_permits(suppressions: tuple[Suppression, ...], time_zone: str | None) -> list[Permit]:
    site = Site(time_zone=time_zone)
    return [create_permit(entry, site) for entry in suppressions if entry.is_permit]


def select_disarmed_channels(permits: Iterable[Permit], channel_map: ChannelMap) -> np.ndarray:
    """Return whether one of `permits` covers every label on each channel, with shape (channel,)."""
    is_disarmed = np.zeros(len(channel_map.positions_m), bool)
    for permit in permits:
        if permit.labels is None:
            is_disarmed |= permit.select_channels(channel_map)
    return is_disarmed
