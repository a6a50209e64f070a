"""Tests how `ZonedTracker` applies a site's zones and sensor groups to synthetic hits."""

import itertools

import numpy as np

from edge import load_model
from edge.alarms.arming import ArmingState, DisarmStatus
from edge.alarms.zones import ZonedTracker
from edge.core.records import Hit
from edge.site.channel_map import ChannelMap
from edge.site.site_file import read_site

ADJACENT_ZONES = [{"name": "works", "channels": [0, 9]}, {"name": "next", "channels": [10, 19]}]


def make_hit(start_s, channel, label, logit):
    return Hit(
        start_s=start_s,
        end_s=start_s + 8,
        onset_s=start_s,
        channel=channel,
        label=label,
        logit=logit,
    )


def track_hits(hits, zones, disarmed_zones=(), model_name="perimeter", **site_settings):
    """Track `hits` on 100 channels 5 m apart, and return each report's (id, state, channel)."""
    site = read_site(None, zones=zones, **site_settings)
    tracker = ZonedTracker(
        load_model(model_name).manifest,
        hop_s=1,
        channel_map=ChannelMap(site, None, 100, 5),
        alarm_ids=itertools.count(1),
    )
    tracker.set_arming(ArmingState(dict.fromkeys(disarmed_zones, DisarmStatus("schedule"))))
    return [(alarm.id, alarm.state, alarm.channel) for alarm in tracker.add(hits)]


def test_disarmed_zone_does_not_absorb_hits_of_adjacent_zone():
    hits = []
    for start_s in (0, 1):
        hits.append(make_hit(start_s, channel=9, label="digging", logit=9))
        hits.append(make_hit(start_s, channel=11, label="digging", logit=5))

    assert track_hits(hits, ADJACENT_ZONES) == [(1, "start", 9), (1, "update", 11)]
    assert track_hits(hits, ADJACENT_ZONES, disarmed_zones={"works"}) == [(1, "start", 11)]


def test_entering_zone_causes_one_immediate_update():
    hits = [
        make_hit(start_s, channel, label="walking", logit=9)
        for start_s, channel in enumerate([9, 9, 10, 9, 10])
    ]
    assert track_hits(hits, ADJACENT_ZONES) == [(1, "start", 9), (1, "update", 10)]


def test_zone_sensitivity_and_labels_determine_accepted_hits():
    threshold = load_model("perimeter").manifest.thresholds["walking"]
    threshold_logit = np.log(1 / (1 / threshold - 1))

    for zone_settings, logit, expected_alarm_count in [
        ({}, threshold_logit - 0.5, 0),
        ({"sensitivity": "high"}, threshold_logit - 0.5, 1),
        ({"sensitivity": "low"}, threshold_logit + 0.5, 0),
        ({"labels": ["digging"]}, 9, 0),
    ]:
        hits = [make_hit(start_s, channel=5, label="walking", logit=logit) for start_s in (0, 1)]
        reports = track_hits(hits, zones=[ADJACENT_ZONES[0] | zone_settings])
        assert len(reports) == expected_alarm_count


def test_sensors_in_one_group_raise_one_alarm():
    sensors = [{"channel": channel, "name": f"s{channel}", "group": "ring"} for channel in (0, 7)]
    hits = [make_hit(0, channel, label="hammer", logit=9 - channel / 9) for channel in (0, 1, 7)]

    reports = track_hits(hits, zones=[], model_name="tunnel", sensors=sensors)
    assert reports == [(1, "start", 0), (2, "start", 1)]
