"""Links the footprints of successive hops into paths, one for each moving source.

Each path predicts its next position, and takes the nearest footprint. Established paths choose
first. A path that gets none continues on its prediction for a few seconds, which carries it through
a weak part of the fibre, or past another vehicle.
"""

import math
from bisect import bisect_left
from operator import attrgetter

from edge.alarms.vehicle_path import VehiclePath
from edge.core.records import Footprint, MotionFrame

# The time without a footprint after which a path ends.
VEHICLE_TIMEOUT_S = 6.5
CANDIDATE_TIMEOUT_S = 3.5
EXIT_TIMEOUT_S = 1.5
MAX_SPEED_M_S = 45.0
# The error of a prediction may be this distance, plus this speed and this fraction of the path's.
POSITION_TOLERANCE_M = 15.0
SPEED_TOLERANCE_M_S = 2.0
SPEED_TOLERANCE_FRACTION = 0.4
# The footprint of a source that is longer than this, such as a train, can split into parts.
MAX_COMPACT_LENGTH_M = 50.0
LENGTH_POINTS = 4
# A path whose footprint has been this long is that of a train or a tram.
MIN_TRAIN_LENGTH_M = 70.0
# A vehicle's centre may appear to move back by this distance plus this fraction of its length.
MAX_REVERSAL_M = 5.0
REVERSAL_LENGTH_FRACTION = 0.15
# A footprint whose level differs more from the path's recent peak is that of another source.
MAX_LEVEL_CHANGE_DB = 25.0


class PathLinker:
    """Maintains the paths on a line whose channels are `spacing_m` apart.

    Attributes:
        paths: The paths that have not ended.
    """

    def __init__(self, spacing_m: float) -> None:
        self._spacing_m = spacing_m
        self.paths: list[VehiclePath] = []

    def link_frame(self, frame: MotionFrame) -> list[VehiclePath]:
        """Extend the paths with `frame`, and return those that have ended."""
        ended_paths = self.expire_paths(frame.end_s)
        footprints = frame.footprints.copy()
        self.paths.sort(key=lambda path: (not path.is_vehicle, -len(path.points)))
        for path in self.paths:
            if footprint := self._pop_footprint(path, footprints, frame.end_s):
                path.add_footprint(frame.end_s, footprint)

        stopped_paths = [path for path in self.paths if path.is_vehicle and path.is_stationary]
        self.paths = [path for path in self.paths if path not in stopped_paths]
        self.paths += [VehiclePath(frame.end_s, item, self._spacing_m) for item in footprints]
        return ended_paths + stopped_paths

    def expire_paths(self, now_s: float) -> list[VehiclePath]:
        """Remove and return the paths that have had no footprint for their timeout."""
        ended_paths: list[VehiclePath] = []
        open_paths: list[VehiclePath] = []
        for path in self.paths:
            timeout_s = VEHICLE_TIMEOUT_S if path.is_vehicle else CANDIDATE_TIMEOUT_S
            if path.is_leaving and path.max_length_m <= MIN_TRAIN_LENGTH_M:
                timeout_s = EXIT_TIMEOUT_S
            has_ended = now_s - path.points[-1].time_s > timeout_s
            (ended_paths if has_ended else open_paths).append(path)
        self.paths = open_paths
        return ended_paths

    def _pop_footprint(
        self, path: VehiclePath, footprints: list[Footprint], time_s: float
    ) -> Footprint | None:
        """Remove the footprint that continues `path` from `footprints`, and return it."""
        spacing_m = self._spacing_m
        last_time_s, _, last_footprint = path.points[-1]
        elapsed_s = time_s - last_time_s
        speed_m_s = path.local_speed_m_s
        centre = last_footprint.centre_channel + speed_m_s * elapsed_s / spacing_m

        tolerance_m_s = SPEED_TOLERANCE_M_S + SPEED_TOLERANCE_FRACTION * abs(speed_m_s)
        if len(path.points) == 1:
            tolerance_m_s = MAX_SPEED_M_S
        recent_footprints = [point.footprint for point in list(path.points)[-LENGTH_POINTS:]]
        length_m = spacing_m * max(
            item.stop_channel - item.start_channel for item in recent_footprints
        )
        is_long = length_m > MAX_COMPACT_LENGTH_M
        radius_m = POSITION_TOLERANCE_M + tolerance_m_s * elapsed_s + is_long * length_m / 2
        radius = radius_m / spacing_m

        start_index = bisect_left(footprints, centre - radius, key=attrgetter("stop_channel"))
        stop_index = bisect_left(footprints, centre + radius, key=attrgetter("start_channel"))
        reference_db = max(item.level_db for item in recent_footprints)
        indices = [
            index
            for index in range(start_index, stop_index)
            if abs(footprints[index].level_db - reference_db) < MAX_LEVEL_CHANGE_DB
            and not self._is_reversal(path, footprints[index])
        ]
        if not indices:
            return None
        if not is_long:
            indices = [min(indices, key=lambda i: abs(footprints[i].centre_channel - centre))]
        return _merge_footprints([footprints.pop(index) for index in reversed(indices)][::-1])

    def _is_reversal(self, path: VehiclePath, footprint: Footprint) -> bool:
        """Return whether `footprint` is well behind the furthest point of a vehicle's `path`."""
        if not path.is_vehicle:
            return False
        direction = math.copysign(1, path.speed_m_s)
        if path.max_length_m > MIN_TRAIN_LENGTH_M:
            # The centre of a train's footprint moves erratically, so only its extent is tested.
            last_footprint = path.points[-1].footprint
            if direction > 0:
                return footprint.stop_channel < last_footprint.start_channel
            return footprint.start_channel > last_footprint.stop_channel
        front = max(direction * point.footprint.centre_channel for point in path.points)
        lag_channels = front - direction * footprint.centre_channel
        lag_channels -= REVERSAL_LENGTH_FRACTION * (
            footprint.stop_channel - footprint.start_channel
        )
        return lag_channels * self._spacing_m > MAX_REVERSAL_M


def _merge_footprints(parts: list[Footprint]) -> Footprint:
    """Return the footprint that spans `parts`, which are in order of channel."""
    lengths = [part.stop_channel - part.start_channel for part in parts]
    moment = sum(part.centre_channel * length for part, length in zip(parts, lengths, strict=True))
    return parts[0]._replace(
        stop_channel=parts[-1].stop_channel,
        centre_channel=moment / sum(lengths),
        level_db=max(part.level_db for part in parts),
        logit=max(part.logit for part in parts),
        is_stop_clipped=parts[-1].is_stop_clipped,
        is_near_end=any(part.is_near_end for part in parts),
    )
