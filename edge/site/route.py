"""The route of a fibre, which converts positions along it to coordinates.

Alarms carry the resulting latitude and longitude, so that they can be shown on a map.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

EARTH_RADIUS_M = 6_371_009
MAX_OVERRUN_FRACTION = 0.02
"""How far a position may lie beyond an end of the route, as a fraction of the route's length.

A fibre is slightly longer than its trench. A position with a larger overrun has no coordinates.
"""


class Landmark(NamedTuple):
    """A named point beside the route, such as a valve. The coordinates are in degrees."""

    name: str
    longitude: float
    latitude: float


class Route:
    """A polyline on the Earth's surface, parameterised by the distance along it.

    Args:
        coordinates_deg: The vertices, with shape (point, 2). The columns are longitude and
            latitude.
        start_m: The position of the first vertex.
        landmarks: The named points that the map shows.

    Attributes:
        positions_m: The position of each vertex, with shape (point,).
        length_m: The sum of the great-circle distances between consecutive vertices.
        longitudes: The longitudes in degrees, with shape (point,). They are unwrapped, so that
            interpolation works across the antimeridian.
        latitudes: The latitudes in degrees, with shape (point,).
    """

    def __init__(
        self, coordinates_deg: np.ndarray, start_m: float = 0.0, landmarks: Sequence[Landmark] = ()
    ) -> None:
        segment_lengths_m = compute_distances_m(coordinates_deg[:-1], coordinates_deg[1:])
        self.landmarks = landmarks
        self.positions_m = start_m + np.append(0, np.cumsum(segment_lengths_m))
        self.length_m = float(segment_lengths_m.sum())
        self.longitudes = np.unwrap(coordinates_deg[:, 0], period=360)
        self.latitudes = coordinates_deg[:, 1]

    def interpolate_coordinates(self, position_m: float) -> tuple[float, float] | None:
        """Return the latitude and the longitude at `position_m`, in degrees to six decimals.

        A position beyond an end of the route gets the coordinates of that end, or None if the
        overrun exceeds `MAX_OVERRUN_FRACTION`.
        """
        overrun_m = max(self.positions_m[0] - position_m, position_m - self.positions_m[-1])
        if overrun_m > MAX_OVERRUN_FRACTION * self.length_m:
            return None
        latitude = float(np.interp(position_m, self.positions_m, self.latitudes))
        unwrapped_longitude = float(np.interp(position_m, self.positions_m, self.longitudes))
        longitude = (unwrapped_longitude + 180) % 360 - 180
        return round(latitude, 6), round(longitude, 6)


def compute_distances_m(start_deg: np.ndarray, end_deg: np.ndarray) -> np.ndarray:
    """Return great-circle distances. The last axis of each argument is (longitude, latitude)."""
    start_rad = np.radians(start_deg)
    end_rad = np.radians(end_deg)
    haversines = np.sin((end_rad - start_rad) / 2) ** 2
    longitude_weights = np.cos(start_rad[..., 1]) * np.cos(end_rad[..., 1])
    haversine = haversines[..., 1] + longitude_weights * haversines[..., 0]
    return 2 * EARTH_RADIUS_M * np.arcsin(np.sqrt(np.minimum(haversine, 1)))
