"""Passes the health samples, and the levels in each model's own band, to the health monitor.

Noise masks threats only in the band that a model uses. A streaming front end has already measured
that band, without the laser noise that it removes, so its levels are reused.
"""

import hashlib
import math
from collections import deque
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from edge.front_ends.base import FrontEnd
from edge.front_ends.streaming import ABSENT_LEVEL_DB, StreamingFrontEnd
from edge.health.baseline import INCREMENTS_BAND
from edge.health.monitor import HealthMonitor, HealthReport
from edge.health.sampler import HealthSample, HealthSampler
from edge.loop import Detection
from edge.model.manifest import Manifest
from edge.model.scorer import ScoredBatch

# A health sample uses the last hop that ended this long before it. Every front end has produced
# that hop by then, so the result does not depend on the block boundaries.
HOP_LAG_S = 1.0
MAX_HOP_AGE_S = 4.0


def list_bands(manifests: Sequence[Manifest]) -> tuple[str, ...]:
    """Return the names of the baseline's bands for a site that runs the models of `manifests`."""
    return (INCREMENTS_BAND, *map(_compute_band_name, _list_streaming_front_ends(manifests)))


def uses_whole_spectrum(manifests: Sequence[Manifest]) -> bool:
    """Return whether any model measures no band of its own, so that the increments stand for it."""
    return not all(isinstance(manifest.front_end, StreamingFrontEnd) for manifest in manifests)


def _list_streaming_front_ends(manifests: Sequence[Manifest]) -> list[FrontEnd]:
    front_ends = dict.fromkeys(manifest.front_end for manifest in manifests)
    return [front_end for front_end in front_ends if isinstance(front_end, StreamingFrontEnd)]


def _compute_band_name(front_end: FrontEnd) -> str:
    # Stored baselines contain this digest, so it must not change for an existing front end.
    return hashlib.sha1(msgspec.json.encode(front_end)).hexdigest()[:8]


class _HopLevels:
    """The recent hops of one front end, each as its end time and its level in every cell."""

    def __init__(self, channel_count: int, cell_channels: int) -> None:
        self._channel_count = channel_count
        self._cell_channels = cell_channels
        self.hops: deque[tuple[float, np.ndarray]] = deque()

    def add_batch(self, batch: ScoredBatch) -> None:
        assert batch.scores is not None and batch.scores.levels_db is not None
        levels_db = batch.scores.levels_db
        is_present = levels_db[0, 0, :, 0] != ABSENT_LEVEL_DB
        if not is_present.all():
            levels_db = levels_db[:, :, is_present]

        cell_count = math.ceil(self._channel_count / self._cell_channels)
        first_cell = batch.window_batch.channels.start // self._cell_channels
        means_db = np.full((len(levels_db), cell_count), np.nan, np.float32)
        active_db = means_db[:, first_cell : first_cell + levels_db.shape[3]]
        active_db[:] = levels_db.mean(axis=(1, 2))[:, : active_db.shape[1]]
        self.hops.extend(zip(batch.window_batch.spans_s[:, 1].tolist(), means_db, strict=True))

    def find_levels_db(self, time_s: float) -> np.ndarray:
        """Return each channel's level for a health sample at `time_s`, or NaN if there is none."""
        self.discard_hops(time_s - HOP_LAG_S)
        if not (self.hops and HOP_LAG_S <= time_s - self.hops[0][0] < MAX_HOP_AGE_S):
            return np.full(self._channel_count, np.nan, np.float32)
        return self.hops[0][1].repeat(self._cell_channels)[: self._channel_count]

    def discard_hops(self, time_s: float) -> None:
        """Discard the hops before the last one that ends at or before `time_s`."""
        while len(self.hops) > 1 and self.hops[1][0] <= time_s:
            self.hops.popleft()


class HealthStage:
    """The health checks of one stream.

    Args:
        sampler: The stream's sampler, which the edge loop runs.
        monitor: A monitor whose baseline has the bands that `list_bands` gives for `manifests`.
        manifests: The manifests of the models that analyse the stream.
        should_skip_outages: Whether to ignore the intervals in which every channel is constant or
            missing. A recording's reader already reports those.
    """

    def __init__(
        self,
        sampler: HealthSampler,
        monitor: HealthMonitor,
        manifests: Sequence[Manifest],
        should_skip_outages: bool = False,
    ) -> None:
        self.sampler = sampler
        self.monitor = monitor
        self._should_skip_outages = should_skip_outages
        source = monitor.geometry.source
        self._levels_by_front_end = {
            front_end: _HopLevels(
                source.channel_count, front_end.compute_layout(source.spacing_m).cell_channels
            )
            for front_end in _list_streaming_front_ends(manifests)
        }

    def process_samples(
        self, detections: list[Detection], health_samples: list[HealthSample]
    ) -> list[HealthReport]:
        """Return a report for each of `health_samples`, given the `detections` up to the last."""
        for detection in detections:
            hop_levels = self._levels_by_front_end.get(detection.detector.model.manifest.front_end)
            if hop_levels and detection.batch:
                hop_levels.add_batch(detection.batch)

        reports = []
        all_levels = self._levels_by_front_end.values()
        for sample in health_samples:
            band_levels_db = [hop_levels.find_levels_db(sample.end_s) for hop_levels in all_levels]
            if not self._should_skip_outages or np.isfinite(sample.snapshot.level_db).any():
                reports.append(self.monitor.process_sample(sample, band_levels_db))

        for hop_levels in all_levels:
            if hop_levels.hops:
                hop_levels.discard_hops(hop_levels.hops[-1][0] - MAX_HOP_AGE_S)
        return reports

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the state of every part except the sampler, for a scan's checkpoint."""
        state = self.monitor.get_state()
        for index, hop_levels in enumerate(self._levels_by_front_end.values()):
            state[f"hop_ends_s_{index}"] = np.array([end_s for end_s, _ in hop_levels.hops])
            state[f"hop_levels_db_{index}"] = np.array([levels for _, levels in hop_levels.hops])
        return state

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned for the same stream."""
        self.monitor.restore_state(state)
        for index, hop_levels in enumerate(self._levels_by_front_end.values()):
            end_times_s = state[f"hop_ends_s_{index}"].tolist()
            hop_levels.hops = deque(zip(end_times_s, state[f"hop_levels_db_{index}"], strict=True))
