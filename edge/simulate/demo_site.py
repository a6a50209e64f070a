"""Creates a fictional site for a scene, so that the demo's console has zones and a map."""

import json
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from edge.core.records import VEHICLE_LABELS
from edge.model.manifest import Manifest
from edge.simulate.line import Line
from edge.simulate.scene import Scene
from edge.site.route import EARTH_RADIUS_M
from edge.site.settings import Site
from edge.site.site_file import read_site

ZONE_NAMES = ("Pump station", "Farm track", "River crossing", "Rail crossing", "Valve yard")
ROUTE_SEGMENT_COUNT = 60


def has_pipeline_demo(manifest: Manifest) -> bool:
    """Return whether the model of `manifest` can raise the alarms of `build_pipeline_scene`."""
    return manifest.front_end.can_track_vehicles and "machinery" in manifest.labels


def build_pipeline_scene(seed: int) -> Scene:
    """Build 40 s of a 2 km line, whose events show the severities, a permit and vehicles."""
    line = Line(400, seed=seed)
    events = [
        line.event("hand digging", 150, start_s=2, length_s=18, level_db=24),
        line.event("stopping car", 700, start_s=1, length_s=30, level_db=24, speed_m_s=11),
        line.event("pump", 880, start_s=8, length_s=30, level_db=24),
        line.event("walking", 1080, start_s=12, length_s=18, level_db=24),
        replace(line.event("train", 1400, start_s=10, length_s=18, level_db=26), label="vehicle"),
        line.event("knock", 1750, start_s=10, length_s=5, level_db=24),
        line.event("air pick", 1900, start_s=16, length_s=18, level_db=24),
    ]
    return line.scene(40, events)


def _build_pipeline_settings() -> dict[str, Any]:
    """Return the rules and the permit for `build_pipeline_scene`."""
    permit = {
        "from_m": 820,
        "to_m": 940,
        "labels": ["machinery"],
        "until": datetime.now(timezone.utc).replace(microsecond=0) + timedelta(days=7),
        "reason": "Dewatering, permit 114",
    }
    return {
        "trust_clock": True,
        "vehicles": {"stop_s": 15},
        "rules": [
            {"zones": ["Farm track"], "labels": ["vehicle_stop"], "severity": "critical"},
            {"zones": ["Rail crossing"], "labels": ["vehicle"], "severity": "info"},
        ],
        "suppressions": [permit],
    }


def create_demo_site(
    output_directory: Path, model_name: str, scene: Scene, console_port: int | None
) -> Site:
    """Create the settings of a site that receives `scene` on a free loopback UDP port.

    A scene of point sensors gets named sensors in two zones. A scene of a line gets a route, and
    zones of equal length. If it has vehicles, it also gets rules and a permit.

    Args:
        output_directory: The directory in which to write a line's `route.geojson`.
        model_name: The name or path of the bundle to run.
        scene: The scene that determines the channel count and spacing.
        console_port: The console's port, or None for no console.
    """
    console = None if console_port is None else {"port": console_port}
    overrides: dict[str, Any] = {"console": console}

    if scene.spacing_m is None:
        sensor_names = [f"Ring {channel + 1}" for channel in range(scene.channel_count)]
        overrides["sensors"] = [
            {"channel": channel, "name": name} for channel, name in enumerate(sensor_names)
        ]
        overrides["zones"] = [
            {"name": "North bore", "sensors": sensor_names[:2]},
            {"name": "South bore", "sensors": sensor_names[2:]},
        ]
    else:
        length_m = scene.channel_count * scene.spacing_m
        zone_ranges_m = pairwise(np.linspace(0, length_m, len(ZONE_NAMES) + 1).tolist())
        overrides["zones"] = [
            {"name": name, "from_m": from_m, "to_m": to_m}
            for name, (from_m, to_m) in zip(ZONE_NAMES, zone_ranges_m, strict=True)
        ]
        route_path = output_directory / "route.geojson"
        _write_route(route_path, length_m)
        overrides["line"] = {"route": str(route_path)}
    if any(event.label in VEHICLE_LABELS and event.speed_m_s for event in scene.truth):
        overrides |= _build_pipeline_settings()

    feed = {"url": "udp://127.0.0.1:0", "spacing_m": scene.spacing_m}
    return read_site(None, name="Simulated site", models=[model_name], feed=feed, **overrides)


def _write_route(path: Path, length_m: float) -> None:
    """Write a curved GeoJSON route of `length_m` that runs east from latitude 0, longitude 0."""
    headings_rad = 0.5 * np.cos(np.linspace(0, 9, ROUTE_SEGMENT_COUNT))
    segment_length_deg = np.degrees(length_m / ROUTE_SEGMENT_COUNT / EARTH_RADIUS_M)

    # Each point is a complex number: its longitude is the real part, and its latitude is the
    # imaginary part.
    segments = np.exp(1j * headings_rad) * segment_length_deg
    points = np.append(0, np.cumsum(segments)).tolist()
    coordinates = [[point.real, point.imag] for point in points]
    path.write_text(json.dumps({"type": "LineString", "coordinates": coordinates}))
