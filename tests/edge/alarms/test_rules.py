"""Tests severities, permits, and that one alarm never hides another."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.alarms.arming import ArmingEvaluator, ArmingState, DisarmStatus
from edge.alarms.permits import list_site_permits
from edge.core.clock import ClockReading, parse_time
from edge.core.errors import SiteError
from edge.service.monitored_time import MonitoredTimeAccumulator
from edge.site.channel_map import ChannelMap
from edge.site.loading import load_site
from edge.site.site_file import read_site
from tests.edge.alarms.site_harness import SiteHarness

ZONES = [{"name": "A", "channels": [0, 199]}, {"name": "B", "channels": [200, 399]}]
DAYTIME = {"time_zone": "Europe/Paris", "schedules": {"day": [{"from": "07:00", "to": "18:00"}]}}
PERMIT = {
    "from_m": 450,
    "to_m": 550,
    "labels": ["machinery"],
    "from": "2027-03-02T08:00:00",
    "until": "2027-03-02T17:00:00",
}


def set_time(harness, local_time, is_trusted=True):
    """Arm the site of `harness` as it is at `local_time` on 2027-03-02, in Paris."""
    site = harness.channel_map.site
    now = ClockReading(parse_time(f"2027-03-02T{local_time}+01:00"), 0, "")
    arming = ArmingEvaluator().evaluate_arming(site, (), list_site_permits(site), now, is_trusted)
    harness.tracker.set_arming(arming)
    return harness


def test_default_severities_all_notify():
    harness = SiteHarness().add_hits(("digging", 20), ("machinery", 120), ("walking", 220))
    assert harness.list_fields("severity", notify=True) == [
        ("critical",),
        ("critical",),
        ("warning",),
    ]


@pytest.mark.parametrize(
    ("local_time", "is_trusted", "expected_severity"),
    [("12:00", True, "info"), ("18:00", True, "warning"), ("12:00", False, "warning")],
)
def test_first_matching_rule_gives_the_severity(local_time, is_trusted, expected_severity):
    rules = [
        {"labels": ["digging"], "severity": "critical"},
        {"labels": ["walking"], "severity": "ignore"},
        {"zones": ["A"], "schedule": "day", "severity": "info"},
        {"severity": "warning"},
    ]
    harness = set_time(SiteHarness(zones=ZONES, rules=rules, **DAYTIME), local_time, is_trusted)
    harness.add_hits(("digging", 20), ("machinery", 120), ("machinery", 300), ("walking", 380))
    assert harness.list_fields("channel", "severity", "notify") == [
        (20, "critical", True),
        (120, expected_severity, expected_severity != "info"),
        (300, "warning", True),
    ]


def test_info_alarm_hides_no_walker_and_notifies_when_its_schedule_ends():
    rules = [{"labels": ["machinery"], "schedule": "day", "severity": "info"}]
    harness = set_time(SiteHarness(rules=rules, **DAYTIME), "17:59")
    harness.add_hits(("machinery", 100)).add_hits(("machinery", 100), ("walking", 103))
    set_time(harness, "18:00").add_hits(("machinery", 100), duration_s=1)
    assert harness.list_fields("id", "label", notify=True) == [(2, "walking"), (1, "machinery")]


def test_permit_records_only_its_labels_range_and_period():
    harness = set_time(SiteHarness(suppressions=[PERMIT], **DAYTIME), "08:00")
    harness.add_hits(("machinery", 108), duration_s=4)
    harness.add_hits(("machinery", 108), ("machinery", 113), ("digging", 95))
    assert harness.list_fields("label", "channel", "notify") == [
        ("machinery", 108, False),
        ("machinery", 113, True),
        ("digging", 95, True),
    ]
    assert harness.records[0]["permit"] == list_site_permits(harness.channel_map.site)[0].id

    for local_time, is_trusted in (("07:59", True), ("17:00", True), ("12:00", False)):
        harness = set_time(SiteHarness(suppressions=[PERMIT], **DAYTIME), "12:00")
        set_time(harness.add_hits(("machinery", 100)), local_time, is_trusted)
        assert harness.add_hits(("machinery", 100)).list_fields("id", notify=True) == [(2,)]


@pytest.mark.parametrize(("labels", "expected_mean_s"), [(None, 9), (["machinery"], 10)])
def test_monitored_time_follows_permits(labels, expected_mean_s):
    permits = [
        {"from_m": 0, "to_m": 95, "labels": labels, "until": "2030-01-01T00:00:00Z"},
        {"from_m": 1000, "to_m": 2000, "until": "2030-01-01T00:00:00Z"},
    ]
    site = read_site(None, zones=ZONES, suppressions=permits)
    accumulator = MonitoredTimeAccumulator(now_s=0)
    accumulator.set_channel_map(ChannelMap(site, None, 400, 5))
    arming = ArmingState(permits=tuple(list_site_permits(site)))
    is_armed = accumulator.accumulate_armed_time(0, arming)
    accumulator.accumulate_monitored_time(10.0 * is_armed, np.ones(400, bool))
    accumulator.accumulate_armed_time(10, arming)
    (total,) = accumulator.drain_totals(0, 10)
    assert (total.zone, total.armed_s, total.watched_s) == ("A", 10, 10)
    assert total.mean_watched_s == pytest.approx(expected_mean_s)


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"rules": [{"zones": ["C"], "severity": "info"}]}, "no zone is named 'C'"),
        ({"rules": [{"schedule": "x", "severity": "info"}]}, "no schedule is named 'x'"),
        ({"rules": [{"labels": ["car"], "severity": "info"}]}, "no model has the label 'car'"),
        ({"suppressions": [PERMIT | {"from_m": 48.45, "to_m": 48.55}]}, "expected metres"),
        ({"suppressions": [PERMIT | {"zone": "A"}]}, "received both"),
        ({"suppressions": [PERMIT | {"from": "2027-03-03T08:00:00"}]}, "a time after from"),
    ],
)
def test_invalid_rule_or_permit_is_rejected(settings, expected_text):
    feed = {"spacing_m": 5}
    with pytest.raises(SiteError, match=expected_text):
        load_site(read_site(None, models=["perimeter"], feed=feed, **DAYTIME, **settings))


@given(st.sampled_from(["digging", "machinery", "walking"]), st.integers(200, 399), st.booleans())
def test_activity_in_another_zone_always_notifies(label, channel, is_doubled_back):
    line = {"marks": [[0, 0], [199, 995], [200, 995], [399, 0]]} if is_doubled_back else {}
    pump = ("machinery", 399 - channel)
    harness = SiteHarness(zones=ZONES, line=line).add_hits(pump)
    harness.add_hits(pump, (label, channel), duration_s=3)
    assert harness.list_fields("zone", "label", notify=True) == [("A", "machinery"), ("B", label)]


def test_moving_alarm_notifies_every_100_m():
    harness = SiteHarness()
    for channel in range(10, 60, 4):
        harness.add_hits(("digging", channel), duration_s=5)
    assert harness.list_fields("id", "position_m", notify=True) == [(1, 50), (1, 150), (1, 250)]


def test_armed_zone_narrower_than_a_cell_raises_an_alarm():
    extents = {"before": [0, 99], "gate": [100, 100], "after": [101, 399]}
    zones = [{"name": name, "channels": channels} for name, channels in extents.items()]
    harness = SiteHarness(spacing_m=1, zones=zones)
    disarmed_zones = dict.fromkeys(["before", "after"], DisarmStatus("schedule"))
    harness.tracker.set_arming(ArmingState(disarmed_zones))
    assert harness.add_hits(("digging", 102)).list_fields("zone", notify=True) == [("gate",)]


def test_new_distance_marks_are_not_movement():
    harness = SiteHarness().add_hits(("machinery", 100), duration_s=12)
    harness.channel_map = ChannelMap(read_site(None, line={"marks": [[0, 5000]]}), None, 400, 5)
    harness.add_hits(("machinery", 100), duration_s=5)
    assert harness.list_fields("position_m", "speed_m_s", "notify")[-1] == (5500, None, False)
