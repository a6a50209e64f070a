"""Lists each example's float and int8 predictions, for `edge-calibrate evaluate --predictions`.

The rows and the summary are built from the same outcomes, so they cannot disagree. The scores come
from a second pass without the gate, because a window that the gate rejects has no score.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from calibration.data.labels import Span
from calibration.scoring.curve import DetectionCurve
from calibration.scoring.evaluate import (
    EvaluationCase,
    Example,
    compute_match_radius_m,
    evaluate_case,
)
from calibration.scoring.score import Outcome, Score, format_class_name
from edge.core.delimited import format_csv
from edge.core.files import write_text
from edge.core.records import Alarm
from edge.model.batch_scorer import locate_first_cells
from edge.model.loading import Model
from edge.model.manifest import as_score
from edge.pipeline.recording_pipeline import create_pipeline

PRECISIONS = ("float", "int8")
EXAMPLE_COLUMNS = ("file", "kind", "start_s", "end_s", "start_m", "end_m", "label", "expected")
# Without a byte order mark, Excel decodes a CSV file with the locale's code page.
BYTE_ORDER_MARK = "\ufeff"
# The number of decimal places of every number in the file.
DECIMAL_COUNT = 6


@dataclass
class PredictionRow:
    """One example, with the results of each precision."""

    file_name: str
    example: Example
    span: Span
    """The example's label and limits. For an alarm, the limits include its position."""
    expected: frozenset[str]
    predictions: dict[str, frozenset[str]]
    """The predicted labels by precision. An alarm has only the precisions that raised it."""
    peak_scores: dict[tuple[str, str], float] = field(default_factory=dict)
    """The highest score by precision and label. It has no entry if no window was scored."""

    def update_peak_score(self, precision: str, label: str, score: float) -> None:
        """Store `score` in `peak_scores`, unless a higher score is already stored."""
        key = (precision, label)
        self.peak_scores[key] = max(score, self.peak_scores.get(key, 0.0))

    def merge_results(self, other: "PredictionRow") -> None:
        """Add the results of `other`, which is the same example at another precision."""
        self.predictions |= other.predictions
        self.peak_scores |= other.peak_scores


def evaluate_with_predictions(
    model: Model, float_model: Model | None, cases: Iterable[EvaluationCase]
) -> tuple[Score, list[PredictionRow]]:
    """Return the result of `evaluate` for the int8 `model`, and a row for each example.

    The rows that have an int8 prediction correspond to the score's outcomes, in order. Each other
    row is an alarm outside all spans that only `float_model` raised.
    """
    models = {"int8": model, "float": float_model} if float_model else {"int8": model}
    curve = DetectionCurve()
    score = Score(curve=curve)
    rows = []
    for case in cases:
        file_name = case.name or case.open_recording().path.name
        results = evaluate_case(model, case, curve)
        score.outcomes += [outcome for _, outcome in results]
        case_rows = [_create_row(file_name, "int8", *result) for result in results]

        if float_model:
            float_results = evaluate_case(float_model, case, DetectionCurve())
            float_rows = [_create_row(file_name, "float", *result) for result in float_results]
            radius_channels = model.manifest.tracking.compute_merge_radius_channels(case.spacing_m)
            _merge_float_rows(case_rows, float_rows, radius_channels)

        for precision, precision_model in models.items():
            peak_logits = _compute_peak_logits(precision_model, case, case_rows)
            for row, row_logits in zip(case_rows, peak_logits, strict=True):
                for label, logit in zip(model.manifest.labels, row_logits, strict=True):
                    if logit > -math.inf:
                        row.update_peak_score(precision, label, as_score(logit))
        rows += case_rows
    return score, rows


def _create_row(
    file_name: str, precision: str, example: Example, outcome: Outcome
) -> PredictionRow:
    predictions = {precision: outcome.predicted}
    row = PredictionRow(file_name, example, example.span, outcome.expected, predictions)
    if example.kind == "alarm":
        (alarm,) = example.alarms
        # An alarm reports its last position, so a moving source can have its peak elsewhere.
        row.update_peak_score(precision, alarm.label, alarm.score)
        if alarm.position_m is not None:
            row.span = replace(row.span, start_m=alarm.position_m, end_m=alarm.position_m)
    return row


def _merge_float_rows(
    rows: list[PredictionRow], float_rows: Sequence[PredictionRow], radius_channels: int
) -> None:
    """Add the predictions of `float_rows` to the int8 `rows` of the same recording.

    A float alarm outside all spans is paired with at most one such int8 alarm, preferably one with
    the same label. If it has no counterpart, its row is appended to `rows`.
    """
    unpaired_rows = {index: row for index, row in enumerate(rows) if row.example.kind == "alarm"}
    unpaired_float_rows = []
    for index, float_row in enumerate(float_rows):
        if float_row.example.kind == "alarm":
            unpaired_float_rows.append(float_row)
        else:
            rows[index].merge_results(float_row)

    for requires_equal_labels in (True, False):
        remaining_float_rows = []
        for float_row in unpaired_float_rows:
            (float_alarm,) = float_row.example.alarms
            for index, row in unpaired_rows.items():
                (alarm,) = row.example.alarms
                is_label_accepted = alarm.label == float_alarm.label or not requires_equal_labels
                if is_label_accepted and _is_coincident(alarm, float_alarm, radius_channels):
                    unpaired_rows.pop(index).merge_results(float_row)
                    break
            else:
                remaining_float_rows.append(float_row)
        unpaired_float_rows = remaining_float_rows
    rows += unpaired_float_rows


def _is_coincident(first: Alarm, second: Alarm, radius_channels: int) -> bool:
    """Return whether two alarms overlap in time, and are at most `radius_channels` apart."""
    overlaps_in_time = first.start_s <= second.end_s and second.start_s <= first.end_s
    return overlaps_in_time and abs(first.channel - second.channel) <= radius_channels


def _compute_peak_logits(
    model: Model, case: EvaluationCase, rows: Sequence[PredictionRow]
) -> np.ndarray:
    """Return the highest logits of the windows that overlap each row, with shape (row, label)."""
    manifest = model.manifest
    recording = case.open_recording()
    info = replace(recording.info.standalone_info, spacing_m=case.spacing_m, marks=())
    pipeline = create_pipeline(
        model, info, should_track=False, should_check_health=False, is_gate_enabled=False
    )

    cell_channels, tile_cells = manifest.front_end.compute_layout(case.spacing_m)
    cell_masks = [
        np.logical_or.reduceat(
            _compute_channel_mask(model, row, info.channel_count, case.spacing_m),
            np.arange(0, info.channel_count, cell_channels),
        )
        for row in rows
    ]
    # The last tile can extend beyond the end of the line.
    cell_masks = [np.pad(mask, (0, tile_cells)) for mask in cell_masks]
    starts_s = np.array([row.span.start_s for row in rows])
    ends_s = np.array([row.span.end_s for row in rows])

    peak_logits = np.full((len(rows), len(manifest.labels)), -np.inf)
    for step in pipeline.run_blocks(recording.iter_blocks()):
        for batch in (detection.batch for detection in step.detections):
            if batch is None or batch.scores is None:
                continue
            first_cells = locate_first_cells(batch.window_batch, batch.scores, tile_cells)
            cells = first_cells[:, None] + np.arange(batch.scores.logits.shape[1])
            window_spans_s = batch.window_batch.spans_s[batch.scores.window_indices]
            window_starts_s, window_ends_s = window_spans_s.T
            is_in_batch = (starts_s <= window_ends_s.max()) & (ends_s >= window_starts_s.min())
            for index in np.flatnonzero(is_in_batch):
                overlaps = (window_starts_s <= ends_s[index]) & (window_ends_s >= starts_s[index])
                logits = batch.scores.logits[overlaps[:, None] & cell_masks[index][cells]]
                peak_logits[index] = np.fmax.reduce(np.vstack([peak_logits[index], logits]))
    return peak_logits


def _compute_channel_mask(
    model: Model, row: PredictionRow, channel_count: int, spacing_m: float | None
) -> np.ndarray:
    """Return whether each channel is within the tracker's merge radius of the example of `row`."""
    channels = np.arange(channel_count)
    if row.example.kind == "alarm":
        radius_channels = model.manifest.tracking.compute_merge_radius_channels(spacing_m)
        return np.abs(channels - row.example.alarms[0].channel) <= radius_channels

    radius_m = compute_match_radius_m(model.manifest, spacing_m)
    positions_m = channels * (spacing_m or 0)
    return (positions_m >= row.span.start_m - radius_m) & (positions_m <= row.span.end_m + radius_m)


def write_predictions(path: Path, rows: Iterable[PredictionRow], labels: Sequence[str]) -> None:
    """Write `rows` to the CSV file `path` atomically. `labels` are those of the model, in order.

    Raises:
        WriteError: The file cannot be written.
    """
    header = [
        *EXAMPLE_COLUMNS,
        *(f"{precision}_prediction" for precision in PRECISIONS),
        *(f"{precision}_score_{label}" for precision in PRECISIONS for label in labels),
    ]
    cell_rows = [_format_cells(row, labels) for row in rows]
    write_text(path, BYTE_ORDER_MARK + format_csv(header, cell_rows))


def _format_cells(row: PredictionRow, labels: Sequence[str]) -> list[object]:
    """Return the cells of `row` in the order of the header, with None for an empty cell."""
    span = row.span
    times_s = (span.start_s, span.end_s) if math.isfinite(span.end_s) else (math.nan, math.nan)
    cells: list[object] = [row.file_name, row.example.kind]
    cells += map(_round_finite_number, (*times_s, span.start_m, span.end_m))
    cells += [span.label, format_class_name(row.expected)]

    for precision in PRECISIONS:
        predicted_labels = row.predictions.get(precision)
        cells.append(None if predicted_labels is None else format_class_name(predicted_labels))
    for precision in PRECISIONS:
        scores = (row.peak_scores.get((precision, label), math.nan) for label in labels)
        cells += map(_round_finite_number, scores)
    return cells


def _round_finite_number(number: float) -> float | None:
    """Round `number` to `DECIMAL_COUNT` decimal places, or return None if it is not finite."""
    return round(float(number), DECIMAL_COUNT) if math.isfinite(number) else None
