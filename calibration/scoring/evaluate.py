"""Evaluates a model on labelled recordings.

Evaluation uses the same framer, scorer and tracker as the daemon, so it counts the alarms that a
deployed bundle would raise, and not the scores of individual windows.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from calibration.data.clips import LabelledClip
from calibration.data.labels import BACKGROUND, LabelledFile, Span
from calibration.data.layouts import DataSet
from calibration.scoring.curve import SHIFTS_LOGITS, DetectionCurve
from calibration.scoring.nuisance import (
    DAY_S,
    compute_monitored_extent,
    count_nuisance_alarms,
    list_ended_durations_s,
)
from calibration.scoring.score import Outcome, Score
from edge.core.records import Alarm
from edge.front_ends.base import Windows
from edge.front_ends.feature_extractor import FeatureExtractor
from edge.front_ends.streaming import HopScorer, StreamingFrontEnd
from edge.loop import Detector
from edge.model.loading import Model, WindowedModel
from edge.model.manifest import Manifest, as_logit
from edge.pipeline.recording_pipeline import create_pipeline, create_tracker
from edge.recordings.recording import Recording
from edge.recordings.validation import create_array_recording

# A recording of at most this duration that has one label is scored as one example, regardless of
# the limits of its spans.
MAX_CLIP_S = 10.0
# For a stateful model, a report shows this many cells to each side of the highest-level cell.
REPORT_RADIUS_CELLS = 12
# For other models, it shows the highest-scoring of this many windows with the highest novelty.
MAX_REPORT_WINDOWS = 256
# The label of the span that represents an alarm outside all labelled spans.
_UNLABELLED = ""


class EvaluationCase(NamedTuple):
    """A recording to evaluate, and its ground truth."""

    open_recording: Callable[[], Recording]
    """Opens the recording. The report calls it again, as some formats use memory while open."""
    spans: Sequence[Span]
    spacing_m: float | None = None
    name: str | None = None
    """The name in reports, such as a relative path. It defaults to the recording's file name."""
    start_index: int = 0
    """The index in the file of the recording's first sample, if the recording is a partition."""


class Example(NamedTuple):
    """The part of a recording that one outcome describes."""

    kind: Literal["clip", "span", "alarm"]
    """A whole clip, a labelled span of a longer recording, or an alarm outside all spans."""
    span: Span
    alarms: list[Alarm]
    """The final report of each alarm in `span`."""


def file_cases(
    model: Model, files: Iterable[LabelledFile], data: DataSet
) -> Iterator[EvaluationCase]:
    """Return an iterator over the evaluation case of each of `files`.

    A file is validated against `model` when its case is opened. `data` supplies the default sample
    rate and the channel spacing.
    """
    front_end = model.manifest.front_end

    def create_case(file: LabelledFile) -> EvaluationCase:
        open_recording = partial(
            file.open_validated, front_end, front_end.min_samples, data.rate_hz, data.spacing_m
        )
        return EvaluationCase(
            open_recording,
            file.spans,
            data.spacing_m,
            name=file.relative_path,
            start_index=file.sample_range.start if file.sample_range else 0,
        )

    return map(create_case, files)


def iter_clip_cases(model: Model, clips: Iterable[LabelledClip]) -> Iterator[EvaluationCase]:
    """Yield an evaluation case for each of `clips`, which must be at the sample rate of `model`.

    A case's label is the alphabetically first that the clip and the model share, or `BACKGROUND`.
    """
    manifest = model.manifest
    rate_hz = manifest.front_end.rate_hz
    for clip_index, clip in enumerate(clips):
        display_path = Path(f"clip {clip_index}, of {clip.group}")
        label = min(clip.labels & set(manifest.labels), default=BACKGROUND)
        open_recording = partial(create_array_recording, display_path, clip.samples, rate_hz)
        yield EvaluationCase(open_recording, [Span(label)])


def collect_ended_alarms(
    model: Model, blocks: Iterable[np.ndarray], rate_hz: float, spacing_m: float | None = None
) -> list[Alarm]:
    """Run a new detector over `blocks`, and return the final report of each alarm.

    `blocks` must contain at least one array, and each has shape (time, channel).
    """
    block_iterator = iter(blocks)
    first_block = next(block_iterator)
    detector = Detector(model, rate_hz, first_block.shape[1], spacing_m)

    reports = []
    for block in itertools.chain([first_block], block_iterator):
        reports += detector.push(block)
    reports += detector.finish()
    return [report for report in reports if report.state == "end"]


def evaluate(model: Model, cases: Iterable[EvaluationCase]) -> Score:
    """Run `model` on `cases`, and return the outcome of each example and the detection curve.

    An example is a whole clip, a labelled span of a longer recording, or an alarm that is outside
    all spans.
    """
    curve = DetectionCurve()
    outcomes = [outcome for case in cases for _, outcome in evaluate_case(model, case, curve)]
    return Score(outcomes, curve)


def evaluate_case(
    model: Model, case: EvaluationCase, curve: DetectionCurve
) -> list[tuple[Example, Outcome]]:
    """Run `model` on `case`, add its counts to `curve`, and return its examples and outcomes.

    The labelled examples are first, in the order of `case.spans`. They do not depend on `model`.
    """
    manifest = model.manifest
    recording = case.open_recording()
    duration_s = recording.sample_count / recording.rate_hz
    is_clip = len({span.label for span in case.spans}) == 1 and duration_s <= MAX_CLIP_S
    spans = [Span(case.spans[0].label)] if is_clip else case.spans
    threat_spans = [span for span in spans if span.label in manifest.labels]

    radius_m = compute_match_radius_m(manifest, case.spacing_m)
    alarms_by_shift = _detect_alarms_by_shift(model, recording, case.spacing_m)

    unit, extent = compute_monitored_extent(manifest, recording.channel_count, case.spacing_m)
    curve.unit = unit
    curve.exposure_days += extent * _compute_uncovered_s(threat_spans, duration_s) / DAY_S
    _add_curve_counts(curve, manifest, alarms_by_shift, threat_spans, radius_m)

    results = []
    unshifted_alarms = alarms_by_shift[SHIFTS_LOGITS.index(0)]
    for example in _list_examples(unshifted_alarms, spans, radius_m, is_clip):
        span = example.span
        name = case.name or recording.path.name
        if start_s := case.start_index / recording.rate_hz + span.start_s:
            name += f" at {start_s:g} s"
        outcome = Outcome(
            expected=frozenset({span.label} & set(manifest.labels)),
            predicted=frozenset(_select_predicted_labels(manifest, example.alarms)),
            name=name,
            compute_features=partial(_compute_report_features, model, case, span),
            is_trial=is_clip or span.label not in (_UNLABELLED, BACKGROUND),
        )
        results.append((example, outcome))
    return results


def compute_match_radius_m(manifest: Manifest, spacing_m: float | None) -> float:
    """Return the maximum distance from a span of an alarm that is matched to that span."""
    return manifest.tracking.compute_merge_radius_channels(spacing_m) * (spacing_m or 0)


def _detect_alarms_by_shift(
    model: Model, recording: Recording, spacing_m: float | None
) -> list[list[Alarm]]:
    """Return the final report of each alarm, for each threshold shift in `SHIFTS_LOGITS`.

    The network runs only once, with the lowest thresholds, and each shift has its own tracker.
    """
    manifest = model.manifest
    front_end = manifest.front_end
    info = dataclasses.replace(recording.info.standalone_info, spacing_m=spacing_m, marks=())
    pipeline = create_pipeline(
        model,
        info,
        should_track=False,
        should_check_health=False,
        threshold_shift_logits=min(SHIFTS_LOGITS),
    )

    # A recording of a single window cannot produce the consecutive hits that confirm an alarm.
    if info.sample_count / info.rate_hz < front_end.window_s + front_end.compute_hop_s(
        info.rate_hz
    ):
        manifest = replace(manifest, tracking=replace(manifest.tracking, confirm_windows=1))
    trackers = [create_tracker(manifest, info, site_context=None) for _ in SHIFTS_LOGITS]

    threshold_logits = {label: as_logit(score) for label, score in manifest.thresholds.items()}
    reports_by_shift: list[list[Alarm]] = [[] for _ in trackers]
    for step in pipeline.run_blocks(recording.iter_blocks()):
        hits = step.hits
        for reports, tracker, shift in zip(reports_by_shift, trackers, SHIFTS_LOGITS, strict=True):
            shifted_hits = [hit for hit in hits if hit.logit >= threshold_logits[hit.label] + shift]
            reports += tracker.add(shifted_hits)

    return [
        [report for report in reports + tracker.expire_alarms(math.inf) if report.state == "end"]
        for reports, tracker in zip(reports_by_shift, trackers, strict=True)
    ]


def _compute_uncovered_s(spans: Sequence[Span], duration_s: float) -> float:
    """Return the total time from 0 to `duration_s` that lies outside all `spans`."""
    uncovered_s = 0.0
    covered_until_s = 0.0
    for start_s, end_s in sorted((span.start_s, span.end_s) for span in spans):
        uncovered_s += max(0, start_s - covered_until_s)
        covered_until_s = max(covered_until_s, end_s)
    return uncovered_s + max(0, duration_s - covered_until_s)


def _is_alarm_in_span(alarm: Alarm, span: Span, radius_m: float) -> bool:
    """Return whether `alarm` overlaps `span` in time and is within `radius_m` of it."""
    overlaps_in_time = alarm.start_s <= span.end_s and alarm.end_s >= span.start_s
    position_m = alarm.position_m or 0
    return overlaps_in_time and span.start_m - radius_m <= position_m <= span.end_m + radius_m


def _add_curve_counts(
    curve: DetectionCurve,
    manifest: Manifest,
    alarms_by_shift: list[list[Alarm]],
    threat_spans: Sequence[Span],
    radius_m: float,
) -> None:
    """Add one recording's threats, detections and nuisance alarms to `curve`."""
    curve.threat_count += len(threat_spans)
    for shift_index, alarms in enumerate(alarms_by_shift):
        for span in threat_spans:
            span_alarms = [alarm for alarm in alarms if _is_alarm_in_span(alarm, span, radius_m)]
            predicted_labels = _select_predicted_labels(manifest, span_alarms)
            curve.detection_counts[shift_index] += bool(predicted_labels)
            curve.correct_label_counts[shift_index] += span.label in predicted_labels

        nuisance_alarms = [
            alarm
            for alarm in alarms
            if not any(_is_alarm_in_span(alarm, span, radius_m) for span in threat_spans)
        ]
        durations_s = list_ended_durations_s(nuisance_alarms)
        curve.nuisance_counts[shift_index] += count_nuisance_alarms(durations_s)


def _list_examples(
    alarms: list[Alarm], spans: Sequence[Span], radius_m: float, is_clip: bool
) -> list[Example]:
    """Return an example for each of `spans`, and then one for each alarm that is in no span."""
    examples = []
    matched_alarms = set()
    for span in spans:
        span_alarms = [alarm for alarm in alarms if _is_alarm_in_span(alarm, span, radius_m)]
        examples.append(Example("clip" if is_clip else "span", span, span_alarms))
        matched_alarms.update(span_alarms)

    for alarm in alarms:
        if alarm not in matched_alarms:
            alarm_span = Span(_UNLABELLED, alarm.start_s, alarm.end_s)
            examples.append(Example("alarm", alarm_span, [alarm]))
    return examples


def _select_predicted_labels(manifest: Manifest, alarms: list[Alarm]) -> set[str]:
    """Return the labels of `alarms`, or only the dominant one if labels are mutually exclusive."""
    if manifest.tracking.exclusive and alarms:
        dominant_alarm = max(alarms, key=lambda alarm: alarm.end_s - alarm.start_s + alarm.score)
        return {dominant_alarm.label}
    return {alarm.label for alarm in alarms}


def _compute_report_features(model: Model, case: EvaluationCase, span: Span) -> np.ndarray:
    """Return the network's input where the signal in `span` is strongest, for the report."""
    front_end = model.manifest.front_end
    recording = case.open_recording()
    rate_hz = recording.rate_hz
    margin_samples = math.ceil(front_end.compute_min_input_samples(rate_hz))
    max_sample_count = max(8 * margin_samples, MAX_CLIP_S * rate_hz)
    start_index = max(0, round(span.start_s * rate_hz) - margin_samples)
    stop_index = min(
        recording.sample_count,
        span.end_s * rate_hz + margin_samples,
        start_index + max_sample_count,
    )

    # The padding flushes the last samples through the resampler and the filters.
    extractor = FeatureExtractor(front_end, rate_hz, recording.channel_count, case.spacing_m)
    padding_samples = math.ceil(extractor.lookahead_input_samples + extractor.delay_input_samples)
    sample_range = range(start_index, int(stop_index))
    windows = extractor.push(
        np.pad(recording.read_samples(sample_range), ((0, padding_samples), (0, 0)), "edge")
    )

    if isinstance(model, WindowedModel):
        return _select_strongest_window(model, windows)
    return _select_strongest_cells(model.manifest, windows)


def _select_strongest_cells(manifest: Manifest, windows: Windows) -> np.ndarray:
    """Return the features around the highest-level cell, with shape (cell, frame, feature)."""
    levels_db = windows.compute_all_features()
    hop_features: list[np.ndarray] = []
    probe = build_feature_probe(
        manifest, levels_db[0], on_features=lambda features: hop_features.append(features.copy())
    )
    for hop_db in levels_db:
        probe(hop_db)

    # The shape is (line, cell, frame, feature).
    features = np.concatenate(hop_features, axis=2)
    cell_levels = features.max(axis=3).sum(axis=2)
    line_index, cell_index = np.unravel_index(cell_levels.argmax(), cell_levels.shape)
    start_cell = max(0, cell_index - REPORT_RADIUS_CELLS)
    stop_cell = cell_index + REPORT_RADIUS_CELLS + 1
    return features[line_index, start_cell:stop_cell].copy()


def _select_strongest_window(model: WindowedModel, windows: Windows) -> np.ndarray:
    """Return the features of the highest-scoring window among those with the highest novelty."""
    novelty_order = np.argsort(-np.nan_to_num(windows.novelty), axis=None, kind="stable")
    window_indices, tile_indices = np.unravel_index(
        novelty_order[:MAX_REPORT_WINDOWS], windows.novelty.shape
    )
    features = windows.compute_features(window_indices, tile_indices)
    return features[model.compute_logits(features).max(axis=1).argmax()]


def build_feature_probe(
    manifest: Manifest, hop_db: np.ndarray, on_features: Callable[[np.ndarray], object]
) -> HopScorer:
    """Build a hop scorer whose network is a stub that exposes its input and returns zero logits.

    Args:
        manifest: The manifest of a stateful model.
        hop_db: The levels of one hop, with shape (view, frame, band, cell). Only the shape is used.
        on_features: Called for each hop with the network's input, which has shape
            (line, cell, frame, feature). It must copy the array to retain it.
    """
    front_end = manifest.front_end
    assert isinstance(front_end, StreamingFrontEnd)

    def run_stub_network(features: np.ndarray) -> np.ndarray:
        on_features(features)
        cell_count = features.shape[1] if manifest.tracking.is_line else 1
        output_count = front_end.count_network_outputs(manifest.labels)
        return np.zeros((len(features), cell_count, output_count), np.float32)

    floor = front_end.create_empty_floor(hop_db.shape[-1])
    return front_end.create_hop_scorer(
        manifest.labels, lambda *_: run_stub_network, floor, len(hop_db)
    )
