"""Runs a site's tracker and record builder on synthetic hits and footprints."""

import itertools
import math

from edge import load_model
from edge.alarms.site_records import AlarmRecordBuilder
from edge.alarms.zones import ZonedTracker
from edge.core.records import Footprint, Hit, MotionFrame
from edge.site.channel_map import ChannelMap
from edge.site.site_file import read_site

MANIFEST = load_model("perimeter").manifest


class SiteHarness:
    """A line of 400 channels with the given site settings, on which one hop lasts 1 s.

    Attributes:
        records: Every alarm record so far.
    """

    def __init__(self, spacing_m=5, **settings):
        self.channel_map = ChannelMap(read_site(None, **settings), None, 400, spacing_m)
        self.tracker = ZonedTracker(MANIFEST, 1, self.channel_map, itertools.count(1))
        self.time_s = 0
        self.records = []
        self._builder = AlarmRecordBuilder()

    def add_hits(self, *sources, duration_s=2):
        """Add a hit in each hop for each (label, channel) of `sources`, strongest first."""
        for _ in range(duration_s):
            start_s = self.time_s
            self.time_s += 1
            hits = [
                Hit(start_s, self.time_s, start_s, channel, label, logit=9 - index / 10)
                for index, (label, channel) in enumerate(sources)
            ]
            self._add_alarms(self.tracker.add(hits))
        return self

    def add_motion(self, *positions_m, is_interrupted=False):
        """Add one hop for each of `positions_m`, which is a position, a list of them, or None."""
        for hop_positions_m in positions_m:
            self.time_s += 1
            if not isinstance(hop_positions_m, list):
                hop_positions_m = [] if hop_positions_m is None else [hop_positions_m]
            footprints = [
                Footprint(x / 5 - 2, x / 5 + 2, x / 5, 15, 2, is_near_end=not 40 < x < 1960)
                for x in sorted(hop_positions_m)
            ]
            frame = MotionFrame(self.time_s, footprints, is_interrupted)
            self._add_alarms(self.tracker.add([], [frame]))
        return self

    def add_silence(self, duration_s):
        """Add hops without a footprint."""
        return self.add_motion(*[None] * duration_s)

    def finish(self):
        """End the stream."""
        self._add_alarms(self.tracker.expire_alarms(math.inf))
        return self

    def list_fields(self, *names, **filters):
        """Return the fields `names` of each record that has the values of `filters`."""
        records = [record for record in self.records if filters.items() <= record.items()]
        return [tuple(record[name] for name in names) for record in records]

    def _add_alarms(self, alarms):
        for alarm in alarms:
            self.records.append(self._builder.build_record(alarm, MANIFEST, self.channel_map))
