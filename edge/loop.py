"""The edge loop: converts blocks of samples to alarms.

    feed or files -> strain rate -> front end -> gate -> int8 network -> tracker -> alarms

`split_streams` divides a feed into streams. `run_stream` converts one stream to strain rate and
passes it to a `Detector`, whose `analyse_batches` runs the remaining stages. `edge.pipeline` adds
the health checks. The loop stores and sends nothing: its callers do that with the steps it yields.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from edge.alarms.tracker import Tracker
from edge.core.errors import StreamError
from edge.core.records import Alarm, WindowCounts
from edge.core.stream import Gap, SampleBlock, Source, StreamStart, make_nan_block, validate_block
from edge.dsp.quantity import StrainRateConverter
from edge.front_ends.feature_extractor import MapFunction
from edge.front_ends.framer import Framer, WindowBatch
from edge.front_ends.streaming import Floor
from edge.health.sampler import HealthSample, HealthSampler
from edge.model.loading import Model, ModelSource, resolve_model
from edge.model.peaks import PeakAccumulator
from edge.model.scorer import ScoredBatch, Scorer, SensorGroupLookup

ResultT = TypeVar("ResultT", covariant=True)
OtherT = TypeVar("OtherT")


class DetectorProtocol(Protocol[ResultT]):
    """The interface of a `Detector`, a site's `DetectorSet` or a scan worker's partial detector."""

    def analyse_block(self, block: np.ndarray, /) -> Iterable[ResultT]:
        """Process the next `block` of samples, with shape (time, channel)."""

    def analyse_gap(self, sample_count: int, /) -> Iterable[ResultT]:
        """Advance over `sample_count` missing time steps."""

    def analyse_end(self) -> Iterable[ResultT]:
        """Process the buffered samples at the end of the stream."""


@dataclass(frozen=True)
class LoopStep(Generic[ResultT]):
    """One input item, and the results that the detector returned for it."""

    item: SampleBlock | Gap | None
    """None at the end of the stream. Samples are strain rate, and valid until the next step."""
    results: list[ResultT]
    health_samples: list[HealthSample]


class Detection(NamedTuple):
    """What one detector derived from one batch of windows, or from the passage of time."""

    detector: "Detector"
    alarms: list[Alarm]
    batch: ScoredBatch | None = None


def split_streams(
    items: Iterable[StreamStart | OtherT],
) -> Iterator[tuple[Source | None, Iterator[OtherT]]]:
    """Split a feed's `items` at each `StreamStart`, and yield each stream's source and items.

    Items that precede the first start have the source None. Consume each stream before the next.
    """
    stream_index = 0
    current_source: Source | None = None

    def get_stream_key(item: StreamStart | OtherT) -> tuple[int, Source | None]:
        nonlocal stream_index, current_source
        if isinstance(item, StreamStart):
            stream_index += 1  # The index separates consecutive streams with equal sources.
            current_source = item.source
        return stream_index, current_source

    for (_, source), stream_items in itertools.groupby(items, get_stream_key):
        yield source, (item for item in stream_items if not isinstance(item, StreamStart))


def run_stream(
    items: Iterable[SampleBlock | Gap | OtherT],
    converter: StrainRateConverter,
    detector: DetectorProtocol[ResultT] | None,
    sampler: HealthSampler | None = None,
) -> Iterator[LoopStep[ResultT] | OtherT]:
    """Pass one stream's `items` through `converter`, and then `detector` and `sampler`, if given.

    Yields:
        A `LoopStep` for each block and gap, and a last one for the end of the stream. Any other
        item, such as a fault, is yielded unchanged and in order.
    """
    for item in items:
        if isinstance(item, SampleBlock):
            strain_rate = converter(item.samples)
            yield LoopStep(
                item=SampleBlock(strain_rate, item.time_ns),
                results=list(detector.analyse_block(strain_rate)) if detector else [],
                health_samples=sampler.push(strain_rate, item.samples) if sampler else [],
            )
        elif isinstance(item, Gap):
            converter.reset()
            yield LoopStep(
                item=item,
                results=list(detector.analyse_gap(item.sample_count)) if detector else [],
                health_samples=sampler.skip(item.sample_count) if sampler else [],
            )
        else:
            yield item
    yield LoopStep(None, list(detector.analyse_end()) if detector else [], health_samples=[])


class Detector:
    """Converts one stream to alarms, which do not depend on how the stream is split into blocks.

    `push`, `skip` and `finish` return the alarm reports that they cause. The methods that yield a
    `Detection` also provide the scores, and must be iterated to their end before the next call.

    Args:
        model: A model, a shipped model's name, or the path of a bundle.
        rate_hz: The stream's sample rate. The stream is resampled to the model's rate.
        channels: The stream's channel count.
        spacing_m: The channel spacing, which a model for a line of fibre requires.
        gate: Whether to apply the model's gate. If False, the network scores every window.
        map: The function that distributes the work. A thread pool's `map` uses more cores.
        tracker: A replacement for the default tracker, such as a site's `ZonedTracker`.
        start_s: The stream time of the first sample.
        windows: Existing window counters to increment.
        peaks: An accumulator that receives the highest scores, for a site's history.
    """

    def __init__(
        self,
        model: ModelSource,
        rate_hz: float,
        channels: int = 1,
        spacing_m: float | None = None,
        *,
        gate: bool = True,
        map: MapFunction = map,
        tracker: Tracker | None = None,
        start_s: float = 0.0,
        windows: WindowCounts | None = None,
        peaks: PeakAccumulator | None = None,
    ) -> None:
        if spacing_m is not None and not 0 < spacing_m < math.inf:
            raise StreamError(f"spacing_m is {spacing_m}; expected a positive, finite distance")
        model = resolve_model(model)
        self.model = model
        self.map = map
        self.rate_hz = float(rate_hz)
        self.channels = channels
        self.spacing_m = spacing_m

        manifest = model.manifest
        self._framer = Framer(
            manifest.front_end, self.rate_hz, channels, spacing_m=spacing_m, start_s=start_s
        )
        self._scorer = Scorer(
            model, channels, spacing_m, gate=gate, window_counts=windows, peaks=peaks
        )
        hop_s = self._framer.hop_s
        self._tracker = tracker or Tracker(manifest, hop_s, spacing_m, channel_count=channels)
        self.windows = self._scorer.window_counts

    def push(self, block: ArrayLike) -> list[Alarm]:
        """Process the next `block`, shaped (time, channel), in any unit. NaN means missing."""
        return _collect_alarms(self.analyse_block(block))

    def skip(self, steps: int) -> list[Alarm]:
        """Advance over `steps` missing time steps, so that later times remain correct."""
        if steps < 0:
            raise StreamError(f"steps is {steps}; expected zero or more time steps to skip")
        return _collect_alarms(self.analyse_gap(steps))

    def finish(self) -> list[Alarm]:
        """Analyse the buffered samples, and end every open alarm."""
        return _collect_alarms(self.analyse_end())

    def analyse_batches(self, window_batches: Iterable[WindowBatch]) -> Iterator[Detection]:
        """Run the stages after the front end on `window_batches`."""
        for window_batch in window_batches:  # Iteration runs the front end.
            batch = self._scorer.score_batch(window_batch, self.map)  # The gate and the network.
            alarms = self._tracker.add(batch.hits, batch.motion_frames)
            alarms += self._tracker.expire_alarms(float(window_batch.spans_s[-1, 1]))
            yield Detection(self, alarms, batch)

    def analyse_block(self, block: ArrayLike) -> Iterator[Detection]:
        """Yield the scores and the alarms that `push` would produce."""
        samples = validate_block(block, self.channels)
        return self.analyse_batches(self._framer.push(samples, self.map))

    def analyse_gap(self, sample_count: int) -> Iterator[Detection]:
        """Process a short gap as NaN samples. A longer gap restarts the front end."""
        if sample_count <= self._framer.min_input_samples:
            yield from self.analyse_block(make_nan_block(sample_count, self.channels))
        else:
            yield from self.restart_run(self._framer.active_channels, sample_count)
            yield Detection(self, self._tracker.expire_alarms(self.time_s))

    def analyse_end(self) -> Iterator[Detection]:
        """Yield the scores and the alarms that `finish` would produce."""
        yield from self.restart_run(self._framer.active_channels)
        yield Detection(self, self._tracker.expire_alarms(math.inf))

    def restart_run(self, channels: range, lost_sample_count: int = 0) -> Iterator[Detection]:
        """Analyse the buffered samples, and then only `channels`. Blocks keep their full width."""
        return self.analyse_batches(self._framer.restart_run(channels, lost_sample_count, self.map))

    def set_model(
        self,
        model: Model,
        threshold_shift_logits: float = 0.0,
        get_sensor_group: SensorGroupLookup | None = None,
        should_find_vehicles: bool = False,
    ) -> None:
        """Continue with `model`, which must have the same front end and labels.

        `threshold_shift_logits` is added to every threshold. `get_sensor_group` maps a point
        sensor's channel to the channels of its group, among which a hit is located.
        """
        self.model = model
        self._scorer.set_model(
            model, threshold_shift_logits, get_sensor_group, should_find_vehicles
        )

    @property
    def time_s(self) -> float:
        """The stream time of the next sample."""
        return self._framer.time_s

    def drain_scored_time_s(self) -> np.ndarray:
        """Return the stream time scored since the previous call, with shape (channel,)."""
        return self._scorer.drain_scored_window_counts() * self._framer.hop_s

    def compute_replay_start_s(self, start_s: float) -> float:
        """Return the stream time at which a clip must begin to reproduce an alarm at `start_s`."""
        return self._framer.align_to_hop_s(start_s - self.model.manifest.front_end.warm_up_s)

    @property
    def floor(self) -> Floor | None:
        """The current noise floor, or None if the model has none."""
        return self._scorer.floor

    def relearn_floor(self) -> None:
        """Reset the noise floor, so that any steady signal that is present becomes background."""
        self._scorer.reset_state()

    def set_line_mapping(self, first_channel: int, channel_step: int, channel_count: int) -> None:
        """Declare the stream's position on a line of `channel_count` channels, for a site head."""
        self._scorer.set_line_mapping(first_channel, channel_step, channel_count)

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the noise floor and the network's state, for a scan's checkpoint."""
        return self._scorer.get_state()

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from a `state` that `get_state` returned."""
        self._scorer.restore_state(state)


def _collect_alarms(detections: Iterable[Detection]) -> list[Alarm]:
    return [alarm for detection in detections for alarm in detection.alarms]
