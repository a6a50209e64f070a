"""Runs all of a site's models on one stream, behind the interface of a single detector.

A reload can replace the models while the stream continues, without a gap in monitoring.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import numpy as np

from edge.alarms.arming import ArmingState
from edge.alarms.policy import has_vehicle_labels
from edge.alarms.zones import ZonedTracker, compute_min_shift_logits
from edge.core.stream import Source
from edge.loop import Detection, Detector
from edge.model.loading import Model
from edge.model.peaks import PeakAccumulator
from edge.site.channel_map import ChannelMap
from edge.storage.floor_store import FloorStore

# A replaced model keeps running for this many windows of the new models, so that the stream is
# monitored while they warm up.
HANDOVER_WINDOWS = 1.5


class DetectorSet:
    """One `Detector` for each model of a site. Call `set_models` before pushing samples.

    Args:
        source: The stream's description.
        start_s: The stream time of the first sample.
        create_detector: A factory that accepts the arguments of `Detector`, and supplies the
            options that all models have in common.
        alarm_ids: The id sequence that all trackers draw from.
        floor_store: The store that loads and saves each detector's noise floor.

    Attributes:
        active_channels: The channels that are being analysed.
        window_s: The longest duration of samples that a model needs to produce its first score.
    """

    def __init__(
        self,
        source: Source,
        start_s: float,
        create_detector: Callable[..., Detector],
        alarm_ids: Iterator[int],
        floor_store: FloorStore,
    ) -> None:
        self._source = source
        self._create_detector = create_detector
        self._alarm_ids = alarm_ids
        self._floor_store = floor_store
        self._start_s = start_s
        self._sample_count = 0
        self.active_channels = range(source.channel_count)
        self.window_s = 0.0

        self._trackers: dict[Detector, ZonedTracker] = {}
        self._peak_accumulators: dict[Detector, PeakAccumulator] = {}
        # The stream time at which each replaced detector is removed.
        self._removal_times_s: dict[Detector, float] = {}
        self._surplus_scored_s: dict[Detector, np.ndarray] = {}

    @property
    def time_s(self) -> float:
        """The stream time of the next sample."""
        return self._start_s + self._sample_count / self._source.rate_hz

    def set_models(self, models: list[Model], channel_map: ChannelMap) -> list[PeakAccumulator]:
        """Run `models` from now on, with the zones and sensors of `channel_map`.

        A model inherits the state of a running detector that has the same front end, labels and
        tracking settings. The other running detectors are removed after `HANDOVER_WINDOWS`.

        Returns:
            The accumulator of each model's highest scores, in the order of `models`.
        """
        self.window_s = max(model.manifest.front_end.min_duration_s for model in models)
        shift_logits = compute_min_shift_logits(channel_map.site)
        has_vehicles = has_vehicle_labels(channel_map.site)
        unassigned_detectors = [
            detector for detector in self._trackers if detector not in self._removal_times_s
        ]

        peak_accumulators = []
        for model in models:
            detector = _pop_compatible_detector(unassigned_detectors, model)
            if detector is None:
                detector = self._add_detector(model, channel_map)
            detector.set_model(model, shift_logits, channel_map.get_group_channels, has_vehicles)
            peak_accumulators.append(self._peak_accumulators[detector])

        for detector, tracker in self._trackers.items():
            tracker.apply_site(detector.model.manifest, channel_map)
        removal_time_s = self.time_s + HANDOVER_WINDOWS * self.window_s
        self._removal_times_s |= dict.fromkeys(unassigned_detectors, removal_time_s)
        return peak_accumulators

    def set_arming(self, arming: ArmingState) -> None:
        """Apply `arming` to the next hits of every tracker."""
        for tracker in self._trackers.values():
            tracker.set_arming(arming)

    def analyse_block(self, samples: np.ndarray) -> list[Detection]:
        """Analyse `samples`, with shape (time, channel), with every detector."""
        self._sample_count += len(samples)
        return self._collect_detections(lambda detector: detector.analyse_block(samples))

    def analyse_gap(self, sample_count: int) -> list[Detection]:
        """Advance past a gap of `sample_count` samples."""
        self._sample_count += sample_count
        return self._collect_detections(lambda detector: detector.analyse_gap(sample_count))

    def analyse_end(self) -> list[Detection]:
        """Analyse the buffered samples, and end every open alarm."""
        return self._collect_detections(Detector.analyse_end)

    def set_active_channels(self, channels: range) -> list[Detection]:
        """Analyse the buffered samples, and from now on only `channels`."""
        self.active_channels = channels
        return self._collect_detections(lambda detector: detector.restart_run(channels))

    def drain_scored_time_s(self) -> np.ndarray:
        """Return the time that every model has scored since the last call, shape (channel,)."""
        scored_s_by_detector = {
            detector: detector.drain_scored_time_s() + self._surplus_scored_s.get(detector, 0)
            for detector in self._trackers
        }
        min_scored_s = reduce(np.minimum, scored_s_by_detector.values())
        # The models' hops are not aligned, so carry each model's surplus over to the next call.
        self._surplus_scored_s = {
            detector: np.minimum(scored_s - min_scored_s, self.window_s)
            for detector, scored_s in scored_s_by_detector.items()
        }
        return min_scored_s

    def close(self) -> None:
        """Release every detector from the floor store."""
        for detector in self._trackers:
            self._floor_store.release_detector(detector)

    def _add_detector(self, model: Model, channel_map: ChannelMap) -> Detector:
        channel_count = self._source.channel_count
        rate_hz = self._source.rate_hz
        hop_s = model.manifest.front_end.compute_hop_s(rate_hz)
        tracker = ZonedTracker(model.manifest, hop_s, channel_map, self._alarm_ids)
        peak_accumulator = PeakAccumulator(model.manifest, channel_count, channel_map.spacing_m)
        detector = self._create_detector(
            model,
            rate_hz,
            channel_count,
            channel_map.spacing_m,
            tracker=tracker,
            start_s=self.time_s,
            peaks=peak_accumulator,
        )

        self._trackers[detector] = tracker
        self._peak_accumulators[detector] = peak_accumulator
        self._floor_store.attach_detector(detector, channel_map.site.feed.carries)
        if len(self.active_channels) < channel_count:
            list(detector.restart_run(self.active_channels))
        return detector

    def _collect_detections(
        self, operation: Callable[[Detector], Iterable[Detection]]
    ) -> list[Detection]:
        """Apply `operation` to each detector, and remove those whose handover has ended."""
        detections: list[Detection] = []
        for detector, tracker in list(self._trackers.items()):
            detections += operation(detector)
            if self.time_s >= self._removal_times_s.get(detector, math.inf):
                detections.append(Detection(detector, tracker.expire_alarms(math.inf)))
                self._floor_store.release_detector(detector)
                del self._trackers[detector]
                del self._peak_accumulators[detector]
                del self._removal_times_s[detector]
        return detections


def _pop_compatible_detector(detectors: list[Detector], model: Model) -> Detector | None:
    """Remove and return the first of `detectors` whose state `model` can inherit, if any."""
    for detector in detectors:
        if _get_compatibility_key(detector.model) == _get_compatibility_key(model):
            detectors.remove(detector)
            return detector
    return None


def _get_compatibility_key(model: Model) -> tuple[object, ...]:
    return model.manifest.front_end, model.manifest.labels, model.manifest.tracking
