"""Tests the parsing and validation of site files, feed URLs, distance marks and routes.

Users write these inputs by hand, so each invalid one must cause an error that identifies it.
"""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge import DasedgeError
from edge.core.errors import FeedError
from edge.site.channel_map import compute_channel_positions
from edge.site.feed_url import parse_feed_url
from edge.site.loading import load_site
from edge.site.route_file import read_route
from edge.site.settings import LineSettings
from edge.site.site_file import read_site
from tests.helpers import REPOSITORY_ROOT, assert_one_line_error, run_command, write_site_file

ZONE_TOML = '[[zones]]\nname = "a"\nfrom_m = 0\nto_m = 100\n'
EXAMPLE_SITE_PATHS = sorted((REPOSITORY_ROOT / "deploy/sites").glob("*.toml"))


@given(st.sampled_from(["", "udp://", "serial:///", "udp://h:1?"]), st.text("ab:/?=&[]%1\0 "))
def test_arbitrary_url_is_parsed_or_raises_feed_error(prefix, suffix):
    try:
        assert parse_feed_url(prefix + suffix).scheme in ("udp", "serial")
    except FeedError as error:
        assert str(error).startswith(prefix)


@pytest.mark.parametrize("path", EXAMPLE_SITE_PATHS, ids=lambda path: path.stem)
def test_example_site_file_loads(path):
    assert load_site(read_site(path)).models


@pytest.mark.parametrize(
    ("feed_toml", "tables_toml", "expected_pattern"),
    [
        ("spacng_m = 5", "", "spacng_m"),
        ("spacing_m = -1", "", "feed.spacing_m"),
        ("spacing_m = nan", "", "feed.spacing_m"),
        ("", ZONE_TOML, "feed.spacing_m is not set"),
        ("spacing_m = 5", ZONE_TOML + ZONE_TOML, "appears 2 times"),
        ("spacing_m = 5", ZONE_TOML + ZONE_TOML.replace('"a"', '"b"'), "overlaps"),
        ("spacing_m = 5", ZONE_TOML + 'labels = ["hamer"]', r"zones.0..labels"),
        ("spacing_m = 5", ZONE_TOML + 'schedule = "night"', r"zones.0..schedule"),
        ("spacing_m = 5", ZONE_TOML.replace("100", "-1"), "from_m must be less"),
        ("channels = 2", '[[zones]]\nname = "a"\nchannels = [5, 6]', "feed.channels"),
        ("", "[schedules]\nnight = [{}]", "time_zone"),
        ("", '[schedules]\nnight = [{from = "25:00"}]', "from"),
        ("", "[line]\nmarks = [[5, 0], [4, 9]]", "line.marks"),
        ("", '[mqtt]\nhost = "h"\nusername = "u"\npassword = "hunter2"', "mqtt.password"),
        ("", '[console]\nhost = "0.0.0.0"', "needs a token"),
    ],
)
def test_validation_error_names_key_and_omits_secret(
    tmp_path, feed_toml, tables_toml, expected_pattern
):
    with pytest.raises(DasedgeError, match=expected_pattern) as error_info:
        load_site(read_site(write_site_file(tmp_path, tables_toml, feed_toml)))
    assert "hunter2" not in str(error_info.value)


def test_malformed_site_file_causes_one_line_error(tmp_path):
    site_path = tmp_path / "site.toml"
    site_path.write_text("[feed")
    assert_one_line_error(run_command("edge-daemon", "run", site_path), "site.toml")


@given(st.data())
def test_mutated_example_is_read_or_raises_error_that_names_file(tmp_path, data):
    lines = data.draw(st.sampled_from(EXAMPLE_SITE_PATHS)).read_text().splitlines()
    line_index = data.draw(st.integers(0, len(lines) - 1))
    value = data.draw(st.sampled_from(["0", "-1", "[]", "{}", '""', "[[1]]", "1e99", "true"]))
    assignment = data.draw(st.sampled_from(["", f"= {value}"]))
    lines[line_index] = lines[line_index].partition("=")[0] + assignment
    site_path = tmp_path / "site.toml"
    site_path.write_text("\n".join(lines))

    try:
        assert read_site(site_path).models
    except DasedgeError as error:
        assert "site.toml" in str(error)


def test_slack_adds_no_distance_and_marks_determine_positions():
    line = LineSettings(marks=((2, 100), (12, 80)), slack=((4, 9),))
    positions_m = compute_channel_positions(line, channel_count=14, spacing_m=2.0)
    assert positions_m.tolist() == [104, 102, 100, 96, 92, 92, 92, 92, 92, 92, 88, 84, 80, 78]


def test_route_converts_positions_to_coordinates(tmp_path):
    # The route runs 11,120 m north and then 11,086 m east.
    geometry = {"type": "LineString", "coordinates": [[10, 60, 5], [10, 60.1, 9], [10.2, 60.1, 0]]}
    feature = {"type": "Feature", "geometry": geometry}
    route_path = tmp_path / "a.geojson"
    route_path.write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    start_m = 1000

    route = read_route(route_path, start_m)

    first_midpoint_deg = route.interpolate_coordinates(start_m + 5560)
    second_midpoint_deg = route.interpolate_coordinates(start_m + 11_120 + 5543)
    assert first_midpoint_deg == pytest.approx((60.05, 10), abs=1e-4)
    assert second_midpoint_deg == pytest.approx((60.1, 10.1), abs=1e-4)
    assert route.interpolate_coordinates(50_000) is None
