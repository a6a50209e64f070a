"""Tests that the parts of a zone that a stream does not cover are reported."""

import pytest

from edge.core.errors import SiteError
from edge.core.stream import Source
from edge.simulate.demo_site import create_demo_site
from edge.simulate.line import perimeter_scene
from edge.simulate.tunnel import tunnel_scene
from edge.site.channel_map import ChannelMap
from edge.site.loading import build_declared_source, load_site
from edge.site.site_file import read_site
from edge.testing.daemon_process import DaemonProcess
from tests.helpers import (
    REPOSITORY_ROOT,
    filter_by_type,
    pack_frames,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)

# The regions of these 96 channels are 1,000 m to 1,235 m, and 2,000 m to 2,235 m.
REGION_MARKS = ((0, 1000), (47, 1235), (48, 2000), (95, 2235))
LONG_ZONE_TOML = '[[zones]]\nname = "Pipeline"\nfrom_m = 0\nto_m = 5000'
LONG_ZONE_MESSAGE = "the feed has no channel for zone 'Pipeline' from 595 m to 5,000 m"


def find_uncovered_ranges(extent, spacing_m=5, marks=(), **site_overrides):
    """Return the entries for one zone on 96 channels, without their common prefix."""
    site = read_site(None, zones=[{"name": "a", **extent}], **site_overrides)
    entries = ChannelMap(site, None, 96, spacing_m, marks).out_of_range_entries
    return [entry.removeprefix("zone 'a' from ") for entry in entries]


@pytest.mark.parametrize(
    ("from_m", "to_m", "options", "expected_ranges"),
    [
        (0, 5000, {}, ["475 m to 5,000 m"]),
        (-15, 490, {}, []),
        (-16, 491, {}, ["-16 m to 0 m", "475 m to 491 m"]),
        (0, 970, {"spacing_m": 10}, []),
        (0, 971, {"spacing_m": 10}, ["950 m to 971 m"]),
        (0, 110, {"spacing_m": 1}, []),
        (1000, 2240, {"marks": REGION_MARKS}, ["1,235 m to 2,000 m"]),
        (0, 1500, {"marks": REGION_MARKS}, ["0 m to 1,000 m", "1,235 m to 1,500 m"]),
        (1000, 1250, {"marks": REGION_MARKS}, []),
        (1985, 2250, {"marks": REGION_MARKS}, []),
        (0, 500, {"marks": ((0, 0), (47, 235), (48, 265), (95, 500))}, []),
        (0, 900, {"line": {"marks": [[0, 900], [95, 425]]}}, ["0 m to 425 m"]),
        (0, 480, {"line": {"slack": [[10, 30]]}}, ["375 m to 480 m"]),
    ],
)
def test_uncovered_parts_of_zone_in_metres(from_m, to_m, options, expected_ranges):
    assert find_uncovered_ranges({"from_m": from_m, "to_m": to_m}, **options) == expected_ranges


@pytest.mark.parametrize(
    ("last_channel", "spacing_m", "expected_ranges"),
    [
        (98, 5, []),
        (99, 5, ["channel 96 to channel 99"]),
        (95, None, []),
        (96, None, ["channel 96 to channel 96"]),
    ],
)
def test_uncovered_part_of_zone_in_channels(last_channel, spacing_m, expected_ranges):
    assert find_uncovered_ranges({"channels": [0, last_channel]}, spacing_m) == expected_ranges


def test_point_sensor_need_not_cover_its_whole_zone():
    sensors = [{"channel": 0, "name": "shaft", "position_m": 500}]
    assert not find_uncovered_ranges({"from_m": 0, "to_m": 1000}, spacing_m=None, sensors=sensors)


def test_only_zone_without_any_channel_prevents_loading():
    zones = [{"name": "works", "channels": [0, 9]}, {"name": "next", "channels": [10, 19]}]
    source = Source(stream_id=0, channel_count=4, rate_hz=4000)
    channel_map = load_site(read_site(None, zones=zones)).build_channel_map(source)
    assert channel_map.out_of_range_entries == [
        "zone 'next'",
        "zone 'works' from channel 4 to channel 9",
    ]

    load_site(read_site(None, zones=zones[:1], feed={"channels": 4}))
    with pytest.raises(SiteError, match="zone 'next' lies outside the feed"):
        load_site(read_site(None, zones=zones, feed={"channels": 4}))


def test_check_and_daemon_report_zone_past_end_of_feed(tmp_path, line):
    site_path = write_site_file(
        tmp_path, LONG_ZONE_TOML, feed="spacing_m = 5\nchannels = 120", models='"perimeter"'
    )
    result = run_command("edge-daemon", "check", site_path)
    assert result.returncode == 1
    assert f"FAIL zones: {LONG_ZONE_MESSAGE}\n" in result.stdout

    with DaemonProcess(str(site_path)) as daemon:
        send_datagrams(daemon.url, pack_frames(line[:1000], rate_hz=1000))
        wait_until(lambda: "site_mismatch" in str(daemon.records))
    messages = {
        fault["kind"]: fault["message"] for fault in filter_by_type(daemon.records, "fault")
    }
    assert messages["site_mismatch"] == LONG_ZONE_MESSAGE


@pytest.mark.parametrize("name", ["pipeline", "tunnel"])
def test_example_site_is_covered(name):
    site = load_site(read_site(REPOSITORY_ROOT / f"deploy/sites/{name}.toml"))
    assert site.settings.zones
    assert not site.build_channel_map(build_declared_source(site)).out_of_range_entries


@pytest.mark.parametrize(
    ("model_name", "create_scene"), [("perimeter", perimeter_scene), ("tunnel", tunnel_scene)]
)
def test_demo_site_is_covered(tmp_path, model_name, create_scene):
    scene = create_scene()
    site = create_demo_site(tmp_path, model_name, scene, console_port=None)
    assert not ChannelMap(site, None, scene.channel_count, scene.spacing_m).out_of_range_entries
