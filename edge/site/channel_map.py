"""Maps each channel of a stream to its position, sensor, zone, neighbours and coordinates.

The detector reports only channel indices. This module combines the site file with the stream's
geometry, so that alarms and faults can be located, and nearby hits can be merged into one alarm.
"""

from functools import cached_property
from typing import Any

import numpy as np

from edge.core.errors import SiteError
from edge.core.stream import DistanceMarks
from edge.model.manifest import TrackingSettings
from edge.site.route import Route
from edge.site.settings import LineSettings, Site, Zone

NO_ZONE = -1
"""The zone index of a channel that belongs to no zone."""
MAX_LISTED_ZONES = 5
"""The maximum number of zone names in one message."""
COVERAGE_RADIUS_M = 15.0
COVERAGE_RADIUS_CHANNELS = 2
"""A position is covered if a channel is within either radius, so a zone's ends can be rounded."""


def compute_channel_positions(
    line: LineSettings, channel_count: int, spacing_m: float, source_marks: DistanceMarks = ()
) -> np.ndarray:
    """Compute the position of each channel along the route.

    The channels of a slack loop are still monitored, and all have the same position.

    Args:
        line: The site's distance marks and slack loops.
        channel_count: The number of channels in the stream.
        spacing_m: The length of fibre between adjacent channels.
        source_marks: The (channel, metres) pairs that the file or the feed provides. They are
            ignored if `line` has marks.

    Returns:
        The positions in metres, with shape (channel,).
    """
    mark_channels = [channel for channel, _ in line.marks]
    increments_m = np.full(max([channel_count - 1, *mark_channels]), spacing_m)
    origin_m = 0.0
    if source_marks and not mark_channels:
        source_positions_m = np.interp(np.arange(channel_count), *np.transpose(source_marks))
        origin_m = source_positions_m[0]
        increments_m = np.diff(source_positions_m)
    for first_channel, last_channel in line.slack:
        increments_m[first_channel:last_channel] = 0
    fibre_distances_m = np.append(0, np.cumsum(increments_m))
    if not mark_channels:
        return origin_m + fibre_distances_m

    mark_distances_m = fibre_distances_m[mark_channels]
    mark_positions_m = np.array([position_m for _, position_m in line.marks])
    interpolated_m = np.interp(fibre_distances_m, mark_distances_m, mark_positions_m)

    # Beyond the outermost marks, the position changes by the length of fibre, in the direction of
    # the nearest pair of marks whose positions differ.
    directions = np.sign(np.diff(mark_positions_m))
    if directions.any():
        start_direction, end_direction = directions[directions != 0][[0, -1]]
    else:
        start_direction = end_direction = 1
    extrapolated_m = start_direction * np.minimum(0, fibre_distances_m - mark_distances_m[0])
    extrapolated_m += end_direction * np.maximum(0, fibre_distances_m - mark_distances_m[-1])
    return (interpolated_m + extrapolated_m)[:channel_count]


def _join_first_items(items: list[str]) -> str:
    """Join the first `MAX_LISTED_ZONES` of `items` with commas, and append a count of the rest."""
    text = ", ".join(items[:MAX_LISTED_ZONES])
    omitted_count = len(items) - MAX_LISTED_ZONES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


class ChannelMap:
    """The position, sensor and zone of every channel of one stream.

    Args:
        site: The site's settings.
        route: The route that converts positions to coordinates, if the site has one.
        channel_count: The number of channels in the stream.
        spacing_m: The length of fibre between adjacent channels, or None for point sensors.
        marks: The (channel, metres) pairs that the file or the feed provides.

    Attributes:
        positions_m: The positions along the route, with shape (channel,). NaN means unknown.
        sensors: The site's sensors that the stream contains, by channel.
        zone_indices: Each channel's index in `site.zones`, or `NO_ZONE`, with shape (channel,).
        unmatched_entries: The sensors and zones that match no channel of the stream, each
            described as in "zone 'east'".
        out_of_range_entries: `unmatched_entries`, followed by each part of another zone that the
            stream does not cover, described as in "zone 'west' from 475 m to 5,000 m".

    Raises:
        SiteError: Two zones contain the same channel.
    """

    def __init__(
        self,
        site: Site,
        route: Route | None,
        channel_count: int,
        spacing_m: float | None,
        marks: DistanceMarks = (),
    ) -> None:
        self.site = site
        self.route = route
        self.spacing_m = spacing_m
        self.marks = marks
        self.positions_m = np.full(channel_count, np.nan)
        if spacing_m is not None:
            self.positions_m = compute_channel_positions(site.line, channel_count, spacing_m, marks)

        self.sensors = {
            sensor.channel: sensor for sensor in site.sensors if sensor.channel < channel_count
        }
        # The keys are both sensor names and group names, because a zone can list either.
        self._channels_by_name: dict[str, list[int]] = {}
        for channel, sensor in self.sensors.items():
            if sensor.position_m is not None:
                self.positions_m[channel] = sensor.position_m
            for name in filter(None, {sensor.name, sensor.group}):
                self._channels_by_name.setdefault(name, []).append(channel)
        self.unmatched_entries = [
            f"sensor {sensor.name!r}" for sensor in site.sensors if sensor.channel >= channel_count
        ]

        uncovered_parts: list[str] = []
        self.zone_indices = np.full(channel_count, NO_ZONE)
        for zone_index, zone in enumerate(site.zones):
            zone_channels = self._find_zone_channels(zone)
            overlapped_index = self.zone_indices[zone_channels].max(initial=NO_ZONE)
            if overlapped_index != NO_ZONE:
                raise SiteError(
                    f"zones[{zone_index}]: {zone.name!r} overlaps "
                    f"{site.zones[overlapped_index].name!r}; expected no channel in two zones"
                )
            self.zone_indices[zone_channels] = zone_index
            if len(zone_channels):
                uncovered_parts += self._describe_uncovered_parts(zone)
            else:
                self.unmatched_entries.append(f"zone {zone.name!r}")
        self.out_of_range_entries = self.unmatched_entries + uncovered_parts

    def get_zone(self, channel: int) -> Zone | None:
        """Return the zone that contains `channel`, or None if no zone does."""
        zone_index = self.zone_indices[channel]
        return None if zone_index == NO_ZONE else self.site.zones[zone_index]

    def get_position_m(self, channel: int) -> float | None:
        """Return the position of `channel`, rounded to a millimetre, or None if it is unknown."""
        position_m = float(self.positions_m[channel])
        return None if np.isnan(position_m) else round(position_m, 3)

    def format_channel(self, channel: int) -> str:
        """Format `channel` with its sensor name or its position, as in "channel 30 (150 m)"."""
        text = f"channel {channel}"
        if channel in self.sensors:
            return f"{text} ({self.sensors[channel].name})"
        position_m = self.get_position_m(channel)
        return text if position_m is None else f"{text} ({position_m:,.0f} m)"

    def format_zone_suffix(self, channel_mask: np.ndarray) -> str:
        """Format the zones of the selected channels as a message suffix, such as ", in A, B".

        `channel_mask` is boolean, with shape (channel,). The result is empty if no selected
        channel belongs to a zone.
        """
        zone_indices = [
            index for index in np.unique(self.zone_indices[channel_mask]) if index != NO_ZONE
        ]
        if not zone_indices:
            return ""
        return f", in {_join_first_items([self.site.zones[index].name for index in zone_indices])}"

    def describe_out_of_range_entries(self) -> str:
        """Format the first `out_of_range_entries` as a message, or return "" if there are none."""
        entries = self.out_of_range_entries
        return f"the feed has no channel for {_join_first_items(entries)}" if entries else ""

    def get_location_fields(self, channel: int) -> dict[str, Any]:
        """Return the location fields of an alarm record on `channel`, with None for unknown values.

        A sensor's configured coordinates take precedence over those from the route.
        """
        zone = self.get_zone(channel)
        sensor = self.sensors.get(channel)
        position_m = self.get_position_m(channel)

        coordinates_deg = None
        if self.route and position_m is not None:
            coordinates_deg = self.route.interpolate_coordinates(position_m)
        if sensor and sensor.latitude is not None and sensor.longitude is not None:
            coordinates_deg = sensor.latitude, sensor.longitude

        return {
            "position_m": position_m,
            "zone": zone.name if zone else None,
            "sensor": sensor.name if sensor else None,
            "latitude": coordinates_deg[0] if coordinates_deg else None,
            "longitude": coordinates_deg[1] if coordinates_deg else None,
        }

    def get_group_channels(self, channel: int) -> list[int]:
        """Return the channels in the sensor group of `channel`, or `[channel]` if it has none."""
        sensor = self.sensors.get(channel)
        return self._channels_by_name[sensor.group] if sensor and sensor.group else [channel]

    def find_region_boundaries(self, tracking: TrackingSettings) -> list[int]:
        """Find the first channel after each discontinuity in the positions.

        An interrogator can stream several separate regions of a fibre as consecutive channels. A
        discontinuity is a step that exceeds both `tracking.merge_m` and twice the channel spacing.
        Only a stream that provides marks has region boundaries.
        """
        if not (tracking.merge_m and self.spacing_m and self.marks):
            return []
        channels, steps_m = self._long_steps
        return channels[steps_m > tracking.merge_m].tolist()

    def find_neighbours(self, tracking: TrackingSettings, channel: int) -> list[int]:
        """Find the channels whose hits belong to the same incident as a hit on `channel`.

        They are the channels within the merge radius of `tracking`, by index or, within one zone,
        by position, and those in the same sensor group.

        Returns:
            Channel indices in order of their difference from `channel`, which is the first. Near
            an end of the line, the list includes indices that are outside the stream.
        """
        radius_channels = tracking.compute_merge_radius_channels(self.spacing_m)
        neighbours = set(range(channel - radius_channels, channel + radius_channels + 1))
        if tracking.merge_m and (self.site.line.marks or self.site.line.slack or self.marks):
            positions_m = self.positions_m
            position_m = positions_m[channel]
            if self.find_region_boundaries(tracking):
                # Channels with adjacent indices are far apart if a boundary lies between them.
                neighbours -= {
                    index
                    for index in neighbours
                    if 0 <= index < len(positions_m)
                    and abs(positions_m[index] - position_m) > 2 * tracking.merge_m
                }
            nearby_channels = self._find_channels_within(position_m, tracking.merge_m)
            is_same_zone = self.zone_indices[nearby_channels] == self.zone_indices[channel]
            neighbours.update(nearby_channels[is_same_zone].tolist())
        neighbours.update(self.get_group_channels(channel))
        return sorted(neighbours, key=lambda index: (abs(index - channel), index))

    def _find_channels_within(self, position_m: float, radius_m: float) -> np.ndarray:
        channels, sorted_positions_m = self._channels_by_position
        # The search is wider than the radius, so that rounding cannot exclude a channel.
        limits_m = (position_m - 2 * radius_m, position_m + 2 * radius_m)
        candidates = channels[slice(*np.searchsorted(sorted_positions_m, limits_m))]
        return candidates[np.abs(self.positions_m[candidates] - position_m) <= radius_m]

    @cached_property
    def _channels_by_position(self) -> tuple[np.ndarray, np.ndarray]:
        """The channels in order of position, and their positions."""
        channels = np.argsort(self.positions_m)
        return channels, self.positions_m[channels]

    @cached_property
    def _long_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """The channels that are over twice the spacing from their predecessors, and the steps."""
        steps_m = np.abs(np.diff(self.positions_m))
        indices = np.flatnonzero(steps_m > 2 * (self.spacing_m or 0))
        return indices + 1, steps_m[indices]

    @property
    def _coverage_radius_m(self) -> float:
        return max(COVERAGE_RADIUS_M, COVERAGE_RADIUS_CHANNELS * (self.spacing_m or 0))

    @cached_property
    def _gaps_m(self) -> np.ndarray:
        """The ranges of positions that have no channel and may be uncovered, with shape (gap, 2).

        They are the two unbounded ranges beyond the ends of the stream, and each step between
        adjacent positions that exceeds twice the coverage radius.
        """
        bounds_m = np.concatenate([[-np.inf], np.sort(self.positions_m), [np.inf]])
        is_gap = np.diff(bounds_m) > 2 * self._coverage_radius_m
        return np.column_stack([bounds_m[:-1][is_gap], bounds_m[1:][is_gap]])

    def _describe_uncovered_parts(self, zone: Zone) -> list[str]:
        """Describe each range of `zone` that has no channel, and extends beyond the radius."""
        radius_m = self._coverage_radius_m
        if zone.channels:
            channel_count = len(self.positions_m)
            last_channel = zone.channels[1]
            # A point sensor does not cover the site of the next one.
            radius_channels = radius_m / self.spacing_m if self.spacing_m else 0
            if last_channel - (channel_count - 1) <= radius_channels:
                return []
            return [f"zone {zone.name!r} from channel {channel_count} to channel {last_channel}"]

        # Point sensors are not expected to cover a continuous range of positions.
        if zone.from_m is None or zone.to_m is None or self.spacing_m is None:
            return []
        starts_m, stops_m = self._gaps_m.T
        is_uncovered = (zone.to_m > starts_m + radius_m) & (zone.from_m < stops_m - radius_m)
        ranges_m = self._gaps_m[is_uncovered].clip(zone.from_m, zone.to_m)
        return [
            f"zone {zone.name!r} from {start_m:,.0f} m to {stop_m:,.0f} m"
            for start_m, stop_m in ranges_m
        ]

    def _find_zone_channels(self, zone: Zone) -> np.ndarray:
        """Return the indices of the stream's channels that `zone` contains."""
        if zone.channels:
            first_channel, last_channel = zone.channels
            return np.arange(first_channel, min(last_channel + 1, len(self.positions_m)))
        if zone.from_m is not None and zone.to_m is not None:
            is_in_zone = (self.positions_m >= zone.from_m) & (self.positions_m < zone.to_m)
            return np.flatnonzero(is_in_zone)
        channels = [
            channel for name in zone.sensors for channel in self._channels_by_name.get(name, ())
        ]
        return np.array(channels, dtype=int)
