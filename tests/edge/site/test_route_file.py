"""Test that a route is the same in every format in which a surveyor can deliver it."""

import json
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.core.errors import SiteError
from edge.site.route import Landmark
from edge.site.route_file import read_route

pytest.importorskip("gpxpy")
pytest.importorskip("kml2geojson")

POINTS = [[10.0, 50.0], [10.0, 50.01], [10.01, 50.01], [10.02, 50.02], [10.03, 50.02]]
LENGTH_M = 3863
VALVE = Landmark("Valve <7>", 10.0, 50.005)


def format_kml(*geometries):
    """Return a KML document with a placemark for each of `geometries`, and one for `VALVE`."""
    placemarks = "".join(f"<Placemark>{geometry}</Placemark>" for geometry in geometries)
    return (
        '<?xml version="1.0"?><kml xmlns="http://www.opengis.net/kml/2.2"><Document><Folder>'
        f"{placemarks}<Placemark><name>Valve &lt;7&gt;</name>"
        "<Point><coordinates>10,50.005</coordinates></Point></Placemark></Folder></Document></kml>"
    )


def format_kml_line(points, tag="LineString"):
    coordinates = "\n".join(f"{longitude},{latitude},0" for longitude, latitude in points)
    return f"<{tag}><coordinates>{coordinates}</coordinates></{tag}>"


def format_gpx(template, point_tag):
    points = "".join(f'<{point_tag} lon="{x}" lat="{y}"/>' for x, y in POINTS)
    return (
        '<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1"><wpt lon="10" lat="50.005">'
        f"<name>Valve &lt;7&gt;</name></wpt>{template.format(points)}</gpx>"
    )


def write_route(path, text):
    if path.suffix == ".kmz":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("doc.kml", text)
    else:
        path.write_text(text)
    return path


DOCUMENTS = {
    "line.kml": format_kml(format_kml_line(POINTS)),
    "parts.KML": format_kml(format_kml_line(POINTS[:3]), format_kml_line(POINTS[:1:-1])),
    "line.kmz": format_kml(format_kml_line(POINTS)),
    "track.gpx": format_gpx("<trk><trkseg>{}</trkseg></trk>", "trkpt"),
    "route.gpx": format_gpx("<rte>{}</rte>", "rtept"),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_formats_give_the_same_route_and_landmarks(tmp_path, name):
    route = read_route(write_route(tmp_path / name, DOCUMENTS[name]), 0)
    assert route.length_m == pytest.approx(LENGTH_M, abs=2)
    assert route.interpolate_coordinates(556) == pytest.approx((50.005, 10), abs=1e-5)
    assert route.landmarks == [VALVE]


def test_polygon_is_a_closed_fence(tmp_path):
    ring = format_kml_line([*POINTS[:3], POINTS[0]], "LinearRing")
    text = format_kml(f"<Polygon><outerBoundaryIs>{ring}</outerBoundaryIs></Polygon>")
    route = read_route(write_route(tmp_path / "a.kml", text), 0)
    assert route.length_m > 3000
    assert route.interpolate_coordinates(route.length_m) == (50, 10)


@given(st.permutations(range(4)), st.lists(st.booleans(), min_size=4, max_size=4))
def test_parts_join_in_any_order_and_direction(tmp_path, part_indices, reversals):
    parts = [POINTS[index : index + 2][:: -1 if reversals[index] else 1] for index in part_indices]
    text = json.dumps({"type": "MultiLineString", "coordinates": parts})
    route = read_route(write_route(tmp_path / "a.geojson", text), 0)
    assert route.length_m == pytest.approx(LENGTH_M, abs=2)
    expected_start = POINTS[-1 if reversals[part_indices[0]] else 0]
    np.testing.assert_allclose((route.longitudes[0], route.latitudes[0]), expected_start)


def test_parts_that_do_not_join_are_rejected(tmp_path):
    text = format_kml(format_kml_line(POINTS[:2]), format_kml_line(POINTS[2:]))
    with pytest.raises(SiteError, match="the nearest is 715 m from an end"):
        read_route(write_route(tmp_path / "a.kml", text), 0)


@given(st.sampled_from(list(DOCUMENTS)), st.integers(0, 450), st.text("<>/,.e-0 x", max_size=4))
def test_damaged_document_is_read_or_rejected(tmp_path, name, offset, replacement):
    text = DOCUMENTS[name][:offset] + replacement + DOCUMENTS[name][offset + 3 :]
    with suppress(SiteError):
        assert np.isfinite(read_route(write_route(tmp_path / name, text), 0).length_m)
