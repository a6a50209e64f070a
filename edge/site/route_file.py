"""Reads a route and its named points from a GeoJSON, KML, KMZ or GPX file.

Every format is first converted to GeoJSON objects, so the rules for selecting and joining lines are
the same for all of them.
"""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

import msgspec
import numpy as np

from edge.core.errors import SiteError, require_extra
from edge.core.files import read_text
from edge.site.route import Landmark, Route, compute_distances_m

MAX_ROUTE_BYTES = 32 << 20
MAX_ROUTE_ITEMS = 4_000_000
"""The limit on JSON items. A point with an elevation is four items: an array and three numbers."""
MAX_XML_TAGS = 600_000
MAX_PARTS = 5000
MAX_LANDMARKS = 10_000
MAX_NAME_LENGTH = 80
MAX_JOIN_GAP_M = 10.0
"""The distance within which two parts of a route count as joined end to end."""

_Point = Annotated[list[float], msgspec.Meta(min_length=2)]
_LineString = Annotated[list[_Point], msgspec.Meta(min_length=2)]
_Polygon = Annotated[list[Any], msgspec.Meta(min_length=1)]


class _GeoJsonObject(msgspec.Struct):
    """A GeoJSON geometry, feature or collection."""

    type: str
    coordinates: Any = None
    properties: dict[str, Any] | None = None
    geometry: "_GeoJsonObject | None" = None
    geometries: "list[_GeoJsonObject]" = []
    features: "list[_GeoJsonObject]" = []


def read_route(path: Path, start_m: float) -> Route:
    """Read the file at `path` as a route whose first point has the position `start_m`.

    Raises:
        SiteError: The file is unreadable or too large, its coordinates are not WGS 84 degrees, or
            it has neither lines that join end to end nor a single polygon.
        DasedgeError: The file's format needs the `routes` extra, which is not installed.
    """
    try:
        geometries = list(_iter_geometries(_read_document(path), name=""))
        coordinates_deg = _join_parts(_select_parts(geometries))
        landmarks = _list_landmarks(geometries)
    except OSError as error:
        raise SiteError(f"line.route: {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise SiteError(f"line.route: {path}: {error}") from error
    return Route(coordinates_deg, start_m, landmarks)


def _read_document(path: Path) -> _GeoJsonObject:
    suffix = path.suffix.lower()
    if suffix not in (".kml", ".kmz", ".gpx"):
        text = read_text(path, MAX_ROUTE_BYTES, MAX_ROUTE_ITEMS, item_delimiters=",[{")
        if not text.lstrip().startswith("{"):
            raise ValueError("expected GeoJSON, or a file whose suffix is .kml, .kmz or .gpx")
        return msgspec.json.decode(text, type=_GeoJsonObject)

    content = _read_xml_bytes(path)
    try:
        document = minidom.parseString(content)
    except (ExpatError, LookupError) as error:
        raise ValueError(f"the XML is malformed: {error}") from error
    with require_extra("routes", f"line.route: {path}: reading {suffix[1:].upper()}"):
        features = _convert_gpx(document) if suffix == ".gpx" else _convert_kml(document)
    return msgspec.convert({"type": "FeatureCollection", "features": features}, _GeoJsonObject)


def _read_xml_bytes(path: Path) -> bytes:
    """Return the content of a KML or GPX file, or of the first KML file in a KMZ archive."""
    if path.suffix.lower() == ".kmz":
        content = _read_kmz_document(path)
    else:
        with path.open("rb") as file:
            content = file.read(MAX_ROUTE_BYTES + 1)
    if len(content) > MAX_ROUTE_BYTES or content.count(b"<") > MAX_XML_TAGS:
        raise ValueError(
            f"the XML exceeds the limit of {MAX_ROUTE_BYTES >> 20} MB or {MAX_XML_TAGS:,} tags"
        )
    return content.lstrip()


def _read_kmz_document(path: Path) -> bytes:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            names = [name for name in archive.namelist() if name.lower().endswith(".kml")]
            content = archive.open(names[0]).read(MAX_ROUTE_BYTES + 1) if names else None
        except Exception as error:  # zipfile and its decompressors raise unrelated types.
            raise ValueError(f"the KMZ archive is damaged: {error}") from error
    if content is None:
        raise ValueError("the KMZ archive contains no .kml file")
    return content


def _convert_kml(document: minidom.Document) -> list[Any]:
    from kml2geojson import main

    # The library finds elements by their unprefixed names.
    for element in document.getElementsByTagName("*"):
        if element.prefix and element.prefix != "gx":
            element.tagName = element.localName
    return main.build_feature_collection(document)["features"]


def _convert_gpx(document: minidom.Document) -> list[Any]:
    """Return the waypoints, and the track segments or, if there are none, the routes."""
    import gpxpy
    from gpxpy.gpx import GPXException

    try:
        gpx = gpxpy.parse(document.toxml())
    except GPXException as error:
        raise ValueError(f"the GPX is invalid: {error}") from error
    segments = [segment.points for track in gpx.tracks for segment in track.segments]
    point_lists: list[Any] = [points for points in segments if len(points) > 1]
    point_lists = point_lists or [route.points for route in gpx.routes]

    features: list[Any] = [
        {
            "type": "LineString",
            "coordinates": [[point.longitude, point.latitude] for point in points],
        }
        for points in point_lists
    ]
    for waypoint in gpx.waypoints:
        geometry = {"type": "Point", "coordinates": [waypoint.longitude, waypoint.latitude]}
        features.append(
            {"type": "Feature", "geometry": geometry, "properties": {"name": waypoint.name}}
        )
    return features


def _iter_geometries(node: _GeoJsonObject, name: str) -> Iterator[tuple[str, Any, str]]:
    """Yield the type, the unvalidated coordinates and the name of each single geometry."""
    properties = {key.casefold(): value for key, value in (node.properties or {}).items()}
    name = str(properties.get("name") or name)
    for child in filter(None, [node.geometry, *node.geometries, *node.features]):
        yield from _iter_geometries(child, name)

    if node.type.startswith("Multi"):
        for coordinates in msgspec.convert(node.coordinates, list):
            yield node.type.removeprefix("Multi"), coordinates, name
    elif node.coordinates is not None:
        yield node.type, node.coordinates, name


def _select_parts(geometries: list[tuple[str, Any, str]]) -> list[np.ndarray]:
    """Return the vertices of every line or, if there is none, of the only polygon's boundary."""
    lines = [coordinates for kind, coordinates, _ in geometries if kind == "LineString"]
    polygons = [coordinates for kind, coordinates, _ in geometries if kind == "Polygon"]
    if not lines and len(polygons) != 1:
        raise ValueError(
            f"the file has no line and {len(polygons)} polygons; expected lines or one polygon"
        )
    if len(lines) > MAX_PARTS:
        raise ValueError(f"the file has {len(lines):,} lines; expected at most {MAX_PARTS:,}")
    lines = lines or msgspec.convert(polygons[0], _Polygon)[:1]
    return [_validate_points(msgspec.convert(line, _LineString)) for line in lines]


def _validate_points(points: list[list[float]]) -> np.ndarray:
    """Return the longitude and the latitude of `points`, with shape (point, 2)."""
    coordinates_deg = np.array([point[:2] for point in points])
    is_valid = (np.abs(coordinates_deg) <= (180, 90)).all(axis=1)
    if not is_valid.all():
        raise ValueError(
            f"the point {coordinates_deg[is_valid.argmin()].tolist()} is out of range; expected "
            "[longitude, latitude] in WGS 84 degrees"
        )
    return coordinates_deg


def _join_parts(parts: list[np.ndarray]) -> np.ndarray:
    """Join `parts`, in any order and direction, into one line with the first part's direction."""
    # The shape is (part, end, 2), where end 0 is the part's first point.
    ends_deg = np.array([part[[0, -1]] for part in parts])
    is_joined = np.arange(len(parts)) == 0
    chain = [parts[0]]
    smallest_gap_m = np.inf

    # The chain is extended from its last point, and is then reversed to extend its other end.
    for _ in range(2):
        while not is_joined.all():
            gaps_m = compute_distances_m(ends_deg, chain[-1][-1])
            gaps_m[is_joined] = np.inf
            part_index, end_index = divmod(int(gaps_m.argmin()), 2)
            if gaps_m.min() > MAX_JOIN_GAP_M:
                smallest_gap_m = min(smallest_gap_m, gaps_m.min())
                break
            is_joined[part_index] = True
            chain.append(parts[part_index][::-1] if end_index else parts[part_index])
        chain = [part[::-1] for part in reversed(chain)]

    if not is_joined.all():
        raise ValueError(
            f"{(~is_joined).sum()} of its {len(parts)} lines do not continue the first, and the "
            f"nearest is {smallest_gap_m:,.0f} m from an end; expected lines that join end to end "
            f"within {MAX_JOIN_GAP_M:g} m, with no branch"
        )
    return np.concatenate(chain)


def _list_landmarks(geometries: list[tuple[str, Any, str]]) -> list[Landmark]:
    points = [(name, point) for kind, point, name in geometries if kind == "Point" and name]
    if len(points) > MAX_LANDMARKS:
        raise ValueError(
            f"the file has {len(points):,} named points; expected at most {MAX_LANDMARKS:,}"
        )
    landmarks = []
    for name, point in points:
        ((longitude, latitude),) = _validate_points([msgspec.convert(point, _Point)]).tolist()
        landmarks.append(Landmark(name[:MAX_NAME_LENGTH], longitude, latitude))
    return landmarks
