"""Tests that `FeedRunner` recovers from a site mismatch without a restart of the sender."""

import numpy as np

from edge.core.clock import Clocks
from edge.core.stream import SampleBlock, Source, StreamStart
from edge.service.core import DaemonCore
from edge.site.loading import load_site
from edge.site.site_file import read_site
from tests.helpers import filter_alarm_starts


def load_perimeter_site(zones):
    """Load a site whose channel spacing comes from the feed. The feed is never opened."""
    feed_settings = {"url": "optodas://127.0.0.1:1"}
    return load_site(read_site(None, models=["perimeter"], feed=feed_settings, zones=zones))


def test_corrected_site_is_monitored_without_a_new_stream(tmp_path, line):
    """The first site's zones overlap, which is detectable only from the stream's spacing."""
    zones = [{"name": "a", "from_m": 0, "to_m": 600}, {"name": "b", "channels": [5, 9]}]
    invalid_site = load_perimeter_site(zones)
    corrected_site = load_perimeter_site(zones[:1])
    feed = [
        StreamStart(Source(0, 120, 1000, 5)),
        *(SampleBlock(block, 10**18) for block in np.split(line, 30)),
    ]

    with DaemonCore(invalid_site, tmp_path, (), Clocks()) as core:
        feed_runner = core.feed_runner
        iterations = feed_runner.run(feed)
        next(iterations)
        assert "overlaps" in core.reporter.open_faults["site_mismatch"]

        feed_runner.apply_site(corrected_site)
        list(iterations)
        assert not core.reporter.open_faults

    alarms = filter_alarm_starts(core.journal.terminal_queue)
    assert ("digging", "a") in {(alarm["label"], alarm["zone"]) for alarm in alarms}
