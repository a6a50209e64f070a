"""Runs the edge loop and the health checks together, so that no caller scores unchecked samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from edge import loop
from edge.core.records import Alarm, Hit, MotionFrame
from edge.core.stream import Gap, SampleBlock
from edge.dsp.quantity import StrainRateConverter
from edge.health.monitor import HealthReport
from edge.health.sampler import HealthSample
from edge.loop import Detection, DetectorProtocol, LoopStep, OtherT
from edge.pipeline.health_stage import HealthStage

DetectorT = TypeVar("DetectorT", bound=DetectorProtocol[Detection])


@dataclass(frozen=True)
class PipelineStep:
    """One input item, and all that the pipeline derived from it."""

    item: SampleBlock | Gap | None
    """None at the end of the stream. Samples are strain rate, and valid until the next step."""
    detections: list[Detection]
    health_reports: list[HealthReport]

    @property
    def hits(self) -> list[Hit]:
        """The scores that reached their thresholds, in time order."""
        batches = (detection.batch for detection in self.detections)
        return [hit for batch in batches if batch for hit in batch.hits]

    @property
    def motion_frames(self) -> list[MotionFrame]:
        """The footprints of possible vehicles, in time order."""
        batches = (detection.batch for detection in self.detections)
        return [frame for batch in batches if batch for frame in batch.motion_frames]

    @property
    def alarms(self) -> list[Alarm]:
        """The alarm reports, in time order."""
        return [alarm for detection in self.detections for alarm in detection.alarms]


@dataclass
class Pipeline(Generic[DetectorT]):
    """Converts one stream to scores, alarms and channel status."""

    detector: DetectorT
    health: HealthStage | None
    """None for an excerpt or a synthetic signal, which is not the record of a working site."""

    def run(
        self, items: Iterable[SampleBlock | Gap | OtherT], converter: StrainRateConverter
    ) -> Iterator[PipelineStep | OtherT]:
        """Process the stream's `items`, whose samples `converter` turns into strain rate.

        Yields:
            A step for each block and gap, and a last one for the end of the stream. Any other item
            is yielded unchanged and in order.
        """
        sampler = self.health.sampler if self.health else None
        for step in loop.run_stream(items, converter, self.detector, sampler):
            if isinstance(step, LoopStep):
                yield self.complete_step(step.item, step.results, step.health_samples)
            else:
                yield step

    def run_blocks(self, blocks: Iterable[np.ndarray]) -> Iterator[PipelineStep]:
        """Process contiguous `blocks` of strain rate, each with shape (time, channel)."""
        items = (SampleBlock(block, time_ns=0) for block in blocks)
        for step in self.run(items, StrainRateConverter("strain_rate")):
            assert isinstance(step, PipelineStep)
            yield step

    def complete_step(
        self,
        item: SampleBlock | Gap | None,
        detections: list[Detection],
        health_samples: list[HealthSample],
    ) -> PipelineStep:
        """Run the last stage. A scan calls this with the samples that its workers measured."""
        reports = self.health.process_samples(detections, health_samples) if self.health else []
        return PipelineStep(item, detections, reports)
