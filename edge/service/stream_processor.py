"""Runs the pipeline on one stream, together with the services that a live site needs.

It locates and publishes alarms, captures evidence clips, builds the history and the waterfall,
applies the health reports, and controls overload.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from edge.alarms.arming import ArmingState
from edge.alarms.site_records import AlarmRecordBuilder
from edge.core.clock import Clocks, format_utc_time
from edge.core.records import VEHICLE, Alarm, Record
from edge.core.stream import Gap, SampleBlock, Source, is_all_finite
from edge.health.sampler import HealthSampler
from edge.loop import Detection, Detector, OtherT
from edge.outputs.interface import StreamView
from edge.pipeline.pipeline import Pipeline, PipelineStep
from edge.service.detector_set import DetectorSet
from edge.service.feed_opening import create_feed_converter
from edge.service.history_rows import HistoryRowBuilder
from edge.service.overload import OverloadControl
from edge.service.reporter import Reporter
from edge.service.site_health import SiteHealth
from edge.service.tap import SampleTap
from edge.site.loading import LoadedSite
from edge.storage.clip_store import ClipId, ClipStore
from edge.storage.evidence import ClipExtractor
from edge.storage.floor_store import FloorStore
from edge.storage.history_store import HistoryStore
from edge.storage.sample_buffer import MAX_SLICE_S, SampleBuffer, plan_buffer
from edge.storage.waterfall import Waterfall


@dataclass
class StreamServices:
    """What a `StreamProcessor` uses that outlives its stream. A sender's restart ends a stream."""

    reporter: Reporter
    health: SiteHealth
    clocks: Clocks
    clip_store: ClipStore
    floor_store: FloorStore
    history_store: HistoryStore
    tap: SampleTap
    is_gate_enabled: bool
    """If False, every window is sent to the network."""
    alarm_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    """The ids that all trackers draw from. The journal replaces them with persistent ids."""
    _waterfall: Waterfall | None = None

    def prepare_waterfall(self, rate_hz: float, channel_count: int) -> Waterfall:
        """Return the waterfall for a new stream, which continues the last if its shape is equal."""
        if self._waterfall is None or self._waterfall.stream_shape != (rate_hz, channel_count):
            self._waterfall = Waterfall(rate_hz, channel_count, self.clocks.get_monotonic_time_s)
        self._waterfall.start_stream()
        return self._waterfall


class StreamProcessor:
    """Processes one stream from its first sample to its end.

    Args:
        site: The initial site.
        source: The stream's description.
        start_s: The stream time of the first sample.
        services: The recipients of the stream's alarms, faults, clips and history.

    Attributes:
        open_alarms: The alarms that have not ended, by the id that their tracker assigned.

    Raises:
        DasedgeError: `site` is incompatible with the stream.
    """

    def __init__(
        self, site: LoadedSite, source: Source, start_s: float, services: StreamServices
    ) -> None:
        self.source = source
        self._reporter = services.reporter
        self._health = services.health
        self._clip_store = services.clip_store
        self._floor_store = services.floor_store
        self._tap = services.tap
        self._get_wall_time_s = services.clocks.get_wall_time_s
        self._monotonic_clock = services.clocks.get_monotonic_time_s
        # The stream time at which the current block or gap starts.
        self._item_start_s = start_s
        self._busy_since_s = self._monotonic_clock()

        spacing_m = site.settings.feed.spacing_m or source.spacing_m
        self.overload_control = OverloadControl(source.channel_count, spacing_m, self._busy_since_s)
        create_detector = partial(
            Detector,
            gate=services.is_gate_enabled,
            map=self.overload_control.map,
            windows=self._reporter.summary.window_counts,
        )
        self.detectors = DetectorSet(
            source=source,
            start_s=start_s,
            create_detector=create_detector,
            alarm_ids=services.alarm_ids,
            floor_store=services.floor_store,
        )

        self._source_with_spacing = source._replace(spacing_m=spacing_m)
        is_wrapped_phase = site.settings.feed.carries == "wrapped_phase"
        self._sampler = HealthSampler(
            source.rate_hz, source.channel_count, is_wrapped_phase, start_s
        )
        self._pipeline = Pipeline(self.detectors, health=None)
        self._channel_statuses = np.zeros(source.channel_count, np.uint8)
        self._history_builder: HistoryRowBuilder | None = None
        if site.settings.history.quota_mb > 0:
            self._history_builder = HistoryRowBuilder(source, start_s, services.history_store)
        self._arming = ArmingState()
        self.apply_site(site)
        self._health.start_stream()

        self._waterfall: Waterfall | None = None
        if site.settings.console:
            self._waterfall = services.prepare_waterfall(source.rate_hz, source.channel_count)
        self._clip_extractor: ClipExtractor | None = None
        # The plan and dtype with which the extractor's sample buffer was allocated.
        self._buffer_configuration: object = None
        self._record_builder = AlarmRecordBuilder()
        self.open_alarms = self._record_builder.open_alarms
        # The fields `time`, `raised`, `first_notified` and `clips` of each open alarm.
        self._stored_fields: dict[int, Record] = {}
        # The Unix time of stream time zero. Each block resets it, so drift cannot accumulate.
        self._origin_s = 0.0

    @property
    def view(self) -> StreamView:
        """The parts of the stream's state that the console displays."""
        buffer = self._clip_extractor.buffer if self._clip_extractor else None
        return StreamView(self.source, self.channel_map, self._waterfall, buffer)

    def apply_site(self, site: LoadedSite) -> None:
        """Use the models, zones and settings of `site` from the next block on.

        Raises:
            DasedgeError: `site` is incompatible with the stream. Nothing is changed.
        """
        self.channel_map = site.build_channel_map(self.source)
        self._site = site
        self._should_replan_buffer = True
        peak_accumulators = self.detectors.set_models(list(site.models.values()), self.channel_map)
        self._pipeline.health = self._health.apply_site(
            site, self._source_with_spacing, self.channel_map, self._sampler
        )
        if self._history_builder:
            self._history_builder.apply_site(site, self.channel_map, peak_accumulators)

    def set_arming(self, arming: ArmingState) -> None:
        """Apply `arming` from the next block on."""
        self._arming = arming
        self.detectors.set_arming(arming)

    def run(self, items: Iterable[SampleBlock | Gap | OtherT]) -> Iterator[PipelineStep | OtherT]:
        """Run the pipeline on `items`, and yield each step after handling it.

        Blocks longer than `MAX_SLICE_S` are split into several steps. Items that are neither
        blocks nor gaps are yielded unchanged.
        """
        converter = create_feed_converter(
            self._site.settings.feed, self._source_with_spacing.spacing_m
        )
        for step in self._pipeline.run(self._split_blocks(items), converter):
            if isinstance(step, PipelineStep):
                if isinstance(step.item, SampleBlock):
                    self._handle_block(step.item, step)
                elif step.item is not None:
                    self._handle_gap(step.item, step)
                else:
                    self._handle_stream_end(step)
                self._tap.put(step.item, self._source_with_spacing, self._site.stored_rate_hz)
            yield step

    def flush_history(self) -> None:
        """Save the buffered history rows. Call this after a few seconds without samples."""
        if self._history_builder:
            self._history_builder.flush()

    def end_alarms(self) -> None:
        """End every open alarm, and save the clips that are waiting for more samples."""
        self._publish_alarms(self.detectors.analyse_end(), should_flush_clips=True)

    def _split_blocks(
        self, items: Iterable[SampleBlock | Gap | OtherT]
    ) -> Iterator[SampleBlock | Gap | OtherT]:
        """Split each block into slices of at most `MAX_SLICE_S`."""
        rate_hz = self.source.rate_hz
        slice_sample_count = max(1, int(MAX_SLICE_S * rate_hz))
        for item in items:
            # The time spent waiting for `item` does not count towards the load.
            self._busy_since_s = self._monotonic_clock()
            if isinstance(item, SampleBlock):
                for offset in range(0, len(item.samples), slice_sample_count):
                    samples = item.samples[offset:][:slice_sample_count]
                    yield SampleBlock(samples, item.time_ns + int(1e9 * offset / rate_hz))
            else:
                yield item

    def _handle_block(self, block: SampleBlock, step: PipelineStep) -> None:
        self._origin_s = block.time_ns / 1e9 - self._item_start_s
        if self._site.settings.evidence.quota_mb or self._waterfall:
            clip_extractor = self._prepare_clip_extractor(block.samples)
            clip_extractor.push(block.samples)
            stop_time_s = self._origin_s + self.detectors.time_s
            clip_extractor.buffer.stop_row_and_time = (clip_extractor.buffer.stop_row, stop_time_s)

        self._publish_alarms(step.detections)
        self._floor_store.save_due_floors()
        self._record_health(len(block.samples), step)
        self._update_waterfall_and_history(block)
        self._update_overload_control()

    def _handle_gap(self, gap: Gap, step: PipelineStep) -> None:
        # Publish the alarms first, while the samples before a long gap are still in the buffer.
        is_long_gap = gap.sample_count > MAX_SLICE_S * self.source.rate_hz
        self._publish_alarms(step.detections, should_flush_clips=is_long_gap)

        if gap.is_shed:
            self.overload_control.record_shed_interval(
                self._item_start_s, self.detectors.time_s, self._monotonic_clock()
            )
            self._reporter.set_faults(overload=self.overload_control.fault_message)
        if self._clip_extractor:
            self._clip_extractor.buffer.skip(gap.sample_count)
        self._record_health(0, step)
        self._update_waterfall_and_history(gap)
        self._update_overload_control()

    def _handle_stream_end(self, step: PipelineStep) -> None:
        self._publish_alarms(step.detections, should_flush_clips=True)
        self._reporter.set_faults(overload=None)
        self._health.save_fingerprints()
        self.flush_history()
        self.overload_control.shutdown_pool()
        self.detectors.close()

    def _record_health(self, sample_count: int, step: PipelineStep) -> None:
        reports = step.health_reports
        self._health.record_step(sample_count / self.source.rate_hz, reports, self.detectors)
        if reports:
            self._channel_statuses = reports[-1].statuses

    def _update_waterfall_and_history(self, item: SampleBlock | Gap) -> None:
        if self._waterfall:
            self._waterfall.process_item(item, self._health.coverage.is_unmonitored)
        if self._history_builder:
            self._history_builder.process_item(
                item, self._origin_s, self._channel_statuses, self._arming.disarmed_zones
            )

    def _update_overload_control(self) -> None:
        """Record the current item's processing time, and apply any change of active channels."""
        control = self.overload_control
        detectors = self.detectors
        now_s = self._monotonic_clock()
        control.record_busy_time(
            busy_s=now_s - self._busy_since_s,
            now_s=now_s,
            stream_s=detectors.time_s,
            window_s=detectors.window_s,
        )
        self._busy_since_s = now_s
        self._item_start_s = detectors.time_s

        if control.active_channels != detectors.active_channels:
            self._publish_alarms(detectors.set_active_channels(control.active_channels))
        self._reporter.set_faults(overload=control.fault_message)

    def _prepare_clip_extractor(self, samples: np.ndarray) -> ClipExtractor:
        """Return the clip extractor, replacing it if the buffer's plan or dtype must change."""
        buffer_dtype = self._clip_extractor.buffer.dtype if self._clip_extractor else None
        # A block with missing samples is always floating-point, so it does not show that the
        # stream's dtype has changed.
        has_new_dtype = samples.dtype != buffer_dtype and (
            buffer_dtype is None or is_all_finite(samples)
        )
        if has_new_dtype or self._should_replan_buffer:
            self._should_replan_buffer = False
            dtype = samples.dtype if has_new_dtype or buffer_dtype is None else buffer_dtype
            plan = plan_buffer(self._site, self.source, dtype.itemsize)
            if (plan, dtype) != self._buffer_configuration:
                self._publish_alarms([], should_flush_clips=True)
                buffer = SampleBuffer(plan, self.source.rate_hz, self.source.channel_count, dtype)
                self._buffer_configuration = (plan, dtype)
                self._clip_extractor = ClipExtractor(buffer, self._item_start_s, self._clip_store)
        assert self._clip_extractor is not None
        return self._clip_extractor

    def _publish_alarms(
        self, detections: list[Detection], should_flush_clips: bool = False
    ) -> None:
        """Publish the alarms of `detections`, and start the clips that they need.

        If `should_flush_clips` is True, also save the clips that are waiting for more samples.
        """
        alarms = [
            (alarm, detection.detector) for detection in detections for alarm in detection.alarms
        ]
        records = self._reporter.publish_records(
            [self._build_alarm_record(alarm, detector) for alarm, detector in alarms]
        )
        for record, (alarm, detector) in zip(records, alarms, strict=True):
            if self._clip_extractor and _needs_clip(record):
                self._clip_extractor.start_capture(
                    clip_id=ClipId(record["id"], record["clips"]),
                    alarm=alarm,
                    origin_s=self._origin_s,
                    detector=detector,
                    channel_map=self.channel_map,
                )
        if self._clip_extractor and should_flush_clips:
            self._clip_extractor.advance_captures(should_flush=True)

    def _build_alarm_record(self, alarm: Alarm, detector: Detector) -> Record:
        """Return the record of `alarm`, with its UTC times, its model and its number of clips."""
        model = detector.model
        record = self._record_builder.build_record(alarm, model.manifest, self.channel_map)
        if alarm.state == "start":
            self._stored_fields[alarm.id] = {
                "time": format_utc_time(self._origin_s + alarm.start_s),
                "raised": format_utc_time(self._origin_s + detector.time_s),
                "clips": 0,
            }
        stored_fields = self._stored_fields[alarm.id]
        record["reported"] = format_utc_time(self._get_wall_time_s())
        if record["notify"]:
            stored_fields.setdefault("first_notified", record["reported"])
        stored_fields["clips"] += _needs_clip(record)
        if alarm.state == "end":
            del self._stored_fields[alarm.id]
        return record | stored_fields | {"model": model.manifest.name, "model_id": model.model_id}


def _needs_clip(record: Record) -> bool:
    """Return whether the alarm `record` starts a clip. A passing vehicle has at most one."""
    if record["label"] == VEHICLE:
        return record["state"] == "start" and record["notify"]
    return record["state"] == "start" or record["notify"]
