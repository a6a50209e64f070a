"""Builds the pipeline for a recording, from a model and an optional site.

Scans, plots, `score_windows`, the console's evidence and calibration all start here, so they apply
the same thresholds, site head, zones and health checks as the daemon.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from edge.alarms.policy import has_vehicle_labels
from edge.alarms.tracker import Tracker
from edge.alarms.zones import compute_min_shift_logits, compute_zone_threshold_logits
from edge.core.errors import StreamError
from edge.core.records import Alarm, Hit, MotionFrame
from edge.core.stream import Source
from edge.health.baseline import Baseline
from edge.health.geometry import Geometry
from edge.health.monitor import HealthMonitor
from edge.health.sampler import HealthSampler
from edge.loop import Detector
from edge.model.loading import Model
from edge.model.manifest import Manifest
from edge.model.peaks import PeakAccumulator
from edge.pipeline.health_stage import HealthStage, list_bands, uses_whole_spectrum
from edge.pipeline.pipeline import Pipeline
from edge.pipeline.site_context import SiteContext, SiteTracker
from edge.recordings.recording import RecordingInfo


class _IdleTracker(Tracker):
    """A tracker that ignores every hit."""

    def add(self, hits: list[Hit], motion_frames: Sequence[MotionFrame] = ()) -> list[Alarm]:
        return []


def create_pipeline(
    model: Model,
    info: RecordingInfo,
    site_context: SiteContext | None = None,
    *,
    should_track: bool = True,
    should_check_health: bool = True,
    is_gate_enabled: bool = True,
    threshold_shift_logits: float = 0.0,
    peaks: PeakAccumulator | None = None,
) -> Pipeline[Detector]:
    """Create the pipeline for one recorded stream. Its hits use the recording's channel indices.

    Args:
        model: The model to run.
        info: The recording's metadata.
        site_context: If given, the pipeline uses the site's zones, sensor groups and baseline, and
            the recording's position on the line. Alarms then use the line's channel indices.
        should_track: If false, there are no alarms. The caller may pass the hits to its own
            trackers, from `create_tracker`.
        should_check_health: If false, there are no health reports. An evidence clip has none.
        is_gate_enabled: If false, the network scores every window.
        threshold_shift_logits: An offset that is added to the thresholds for hits.
        peaks: An accumulator that receives the logits of every window.

    Raises:
        StreamError: The model does not support the recording's rate, channel count or spacing.
    """
    manifest = model.manifest
    tracker: Tracker = _IdleTracker(manifest, hop_s=0, spacing_m=None)
    if should_track:
        tracker = create_tracker(manifest, info, site_context, alarm_ids=itertools.count(1))
    detector = Detector(
        model,
        info.rate_hz,
        info.channel_count,
        info.spacing_m,
        gate=is_gate_enabled,
        tracker=tracker,
        peaks=peaks,
    )
    if site_context:
        _apply_site(detector, info, site_context, threshold_shift_logits)
    else:
        detector.set_model(model, threshold_shift_logits)

    has_health = should_check_health and not info.is_evidence
    health = _create_health_stage(manifest, info, site_context) if has_health else None
    return Pipeline(detector, health)


def validate_duration(model: Model, info: RecordingInfo) -> None:
    """Raise StreamError, which states the duration that `model` needs, if `info` is too short."""
    min_sample_count = model.manifest.front_end.compute_min_input_samples(info.rate_hz)
    if info.sample_count < min_sample_count:
        duration_s = info.sample_count / info.rate_hz
        min_duration_s = float(min_sample_count) / info.rate_hz
        raise StreamError(
            f"the input has {info.sample_count} time steps ({duration_s:g} s), but the model needs "
            f"at least {min_duration_s:g} s; expected shape: (time, channel)"
        )


def create_tracker(
    manifest: Manifest,
    info: RecordingInfo,
    site_context: SiteContext | None,
    alarm_ids: Iterator[int] | None = None,
) -> Tracker:
    """Create the tracker for a recording's hits. The arguments are those of `create_pipeline`."""
    alarm_ids = alarm_ids or itertools.count(1)
    if site_context:
        return SiteTracker(manifest, info, site_context, alarm_ids)
    if info.marks:
        # An empty site provides a channel map that uses the file's distances.
        return SiteTracker(manifest, info.standalone_info, SiteContext(), alarm_ids)
    hop_s = manifest.front_end.compute_hop_s(info.rate_hz)
    return Tracker(manifest, hop_s, info.spacing_m, alarm_ids, channel_count=info.channel_count)


def compute_threshold_logits(
    manifest: Manifest, info: RecordingInfo, site_context: SiteContext | None
) -> np.ndarray:
    """Return the thresholds that `create_tracker` applies, with shape (channel, label)."""
    if not site_context:
        return manifest.compute_threshold_logits(info.channel_count)
    line_logits = compute_zone_threshold_logits(manifest, site_context.build_channel_map(info))
    return line_logits[info.first_channel :: info.channel_step][: info.channel_count]


def create_health_sampler(info: RecordingInfo, start_index: int = 0) -> HealthSampler:
    """Create the sampler for the recording `info`, whose first block is at `start_index`."""
    return HealthSampler(
        info.rate_hz,
        info.channel_count,
        is_wrapped_phase=info.carries == "wrapped_phase",
        start_index=start_index,
    )


def _apply_site(
    detector: Detector, info: RecordingInfo, site_context: SiteContext, shift_logits: float
) -> None:
    channel_map = site_context.build_channel_map(info)
    first_channel = info.first_channel

    def get_sensor_group(channel: int) -> list[int]:
        line_channels = channel_map.get_group_channels(first_channel + channel)
        return [line_channel - first_channel for line_channel in line_channels]

    shift_logits += compute_min_shift_logits(site_context.site)
    has_vehicles = has_vehicle_labels(site_context.site)
    detector.set_model(detector.model, shift_logits, get_sensor_group, has_vehicles)
    detector.set_line_mapping(first_channel, info.channel_step, len(channel_map.positions_m))


def _create_health_stage(
    manifest: Manifest, info: RecordingInfo, site_context: SiteContext | None
) -> HealthStage:
    source = Source(0, info.channel_count, info.rate_hz, info.spacing_m, info.standalone_info.marks)
    geometry = Geometry(source, manifest.tracking.is_line)
    bands = list_bands([manifest])
    baseline = Baseline.create_empty(geometry, bands)
    # Without distance marks, a part of a line cannot be matched with the baseline.
    is_located = info.marks or (info.first_channel, info.channel_step) == (0, 1)
    if site_context and site_context.baseline and is_located:
        baseline = site_context.baseline.project_onto_stream(geometry, bands)

    # A file's unit may differ from that of the live feed.
    monitor = HealthMonitor(
        geometry, baseline, uses_whole_spectrum([manifest]), has_other_gain=True
    )
    return HealthStage(create_health_sampler(info), monitor, [manifest], should_skip_outages=True)
