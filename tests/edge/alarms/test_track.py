"""Tests the track and speed that `Track` adds to an alarm's records."""

import pytest

from edge.alarms.track import MAX_POINTS, Track
from edge.core.records import Alarm
from edge.site.channel_map import ChannelMap
from edge.site.settings import Site


def track_channels(channels, spacing_m):
    """Add one report every 5 s to a new track, and return the record fields of the last."""
    channel_map = ChannelMap(Site(), None, 1000, spacing_m)
    track = Track()
    for index, channel in enumerate(channels):
        alarm = Alarm(1, "update", "walking", 0.9, channel, None, start_s=0, end_s=5.0 * index)
        fields = track.add(alarm, channel_map)
    return fields


def test_moving_alarm_has_speed_direction_and_bounded_track():
    fields = track_channels([900 - 7 * index for index in range(120)], spacing_m=1)

    assert fields["speed_m_s"] == pytest.approx(-1.4)
    assert fields["direction"] == "decreasing"
    assert fields["track"][0] == [0, 900]
    assert fields["track"][-1] == [595, 67]
    assert len(fields["track"]) <= MAX_POINTS


@pytest.mark.parametrize(
    ("channels", "spacing_m"), [([50, 55, 45, 50, 60], 1), ([0, 50, 99], None)]
)
def test_alarm_with_stationary_or_unknown_position_has_no_speed(channels, spacing_m):
    assert track_channels(channels, spacing_m)["speed_m_s"] is None
