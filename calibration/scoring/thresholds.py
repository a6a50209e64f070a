"""Sets a newly trained model's alarm and gate thresholds from its peak scores on validation data.

`channel_thresholds` raises them afterwards for the nuisances of a particular site.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from calibration.scoring.evaluate import EvaluationCase
from edge.front_ends.base import Windows
from edge.front_ends.feature_extractor import FeatureExtractor
from edge.model.loading import Model, WindowedModel
from edge.model.manifest import Manifest, as_logit, as_score

CANDIDATE_LOGITS = np.linspace(-4, 8, 241)
# Errors are counted with a sigmoid of this width, so that a threshold with a margin costs less.
SIGMOID_WIDTH_LOGITS = 1.0
# The cost of a missed threat, relative to that of a false alarm.
MISS_COST = 1.5
# The gate threshold is this fraction of the lowest novelty that a detected threat needs to pass.
GATE_MARGIN = 0.85


class PeakLogits(NamedTuple):
    """The highest logits of validation examples, from which thresholds are selected."""

    logits: np.ndarray
    """Shape (example, label), or (example, 1) for one threshold that all labels share."""
    is_threat: np.ndarray
    """Shape (example,)."""
    false_positive_rate: float | None = None
    """The fraction of harmless examples that may exceed a threshold.

    If it is None, the threshold minimises the total cost of misses and false alarms instead.
    """


def calibrate_thresholds(
    manifest: Manifest, min_thresholds: Mapping[str, float], peaks: PeakLogits | None
) -> Manifest:
    """Return a copy of `manifest` with a new alarm threshold for each label.

    Args:
        manifest: The manifest whose labels need thresholds.
        min_thresholds: The lowest permitted threshold by label, as a score. The default is 0.5.
        peaks: The validation results. If it is None, each threshold is set to its minimum.
    """
    logits = np.array([as_logit(min_thresholds.get(label, 0.5)) for label in manifest.labels])
    if peaks is not None:
        logits = np.maximum(logits, _select_threshold_logits(peaks))

    thresholds = {
        label: round(as_score(logit), 9)
        for label, logit in zip(manifest.labels, logits, strict=True)
    }
    return replace(manifest, thresholds=thresholds)


def _select_threshold_logits(peaks: PeakLogits) -> np.ndarray:
    """Return a threshold logit for each column of `peaks.logits`."""
    harmless_logits = peaks.logits[~peaks.is_threat]
    if peaks.false_positive_rate is not None:
        return np.quantile(harmless_logits, 1 - peaks.false_positive_rate, axis=0)

    # Negating both arguments counts the threats that are below each candidate.
    miss_counts = _count_soft_exceedances(-peaks.logits[peaks.is_threat], -CANDIDATE_LOGITS)
    false_alarm_counts = _count_soft_exceedances(harmless_logits, CANDIDATE_LOGITS)
    costs = MISS_COST * miss_counts + false_alarm_counts
    return CANDIDATE_LOGITS[costs.argmin(axis=0)]


def _count_soft_exceedances(logits: np.ndarray, threshold_logits: np.ndarray) -> np.ndarray:
    """Count the `logits` above each threshold, with a sigmoid in place of a step function.

    `logits` has shape (example, label), and the result has shape (threshold, label).
    """
    margins = logits - threshold_logits[:, None, None]
    return (0.5 + 0.5 * np.tanh(margins / (2 * SIGMOID_WIDTH_LOGITS))).sum(axis=1)


def apply_confirmation(logits: np.ndarray, manifest: Manifest) -> np.ndarray:
    """Replace each logit with its minimum over the last `confirm_windows` windows, in place.

    The result exceeds a threshold only where the tracker would have enough consecutive hits for an
    alarm. `logits` has shape (window, ...), and is also returned.
    """
    for _ in range(1, manifest.tracking.confirm_windows):
        logits[1:] = np.minimum(logits[1:], logits[:-1])
    return logits


def compute_peak_logits(model: Model, cases: Iterable[EvaluationCase]) -> PeakLogits:
    """Return the highest logit of any label for each example in `cases`.

    An example is a threat span, or the remainder of a recording. The logits have shape
    (example, 1), so all labels get the same threshold.
    """
    peaks = [(example.is_threat, example.logits.max()) for example in _iter_examples(model, cases)]
    threat_flags, peak_logits = zip(*peaks, strict=True)
    return PeakLogits(logits=np.array(peak_logits)[:, None], is_threat=np.array(threat_flags))


def calibrate_gate(model: Model, cases: Iterable[EvaluationCase]) -> Manifest:
    """Return the model's manifest with a gate that passes every threat it detects in `cases`.

    The gate is disabled if the network detects none of the threats.
    """
    threshold_logit = as_logit(min(model.manifest.thresholds.values()))
    # A threat passes the gate if any one of its hits does, so its highest novelty is what matters.
    threat_novelties = [
        example.novelty[example.logits >= threshold_logit].max()
        for example in _iter_examples(model, cases)
        if example.is_threat and example.logits.max() >= threshold_logit
    ]

    gate_threshold = None
    if threat_novelties:
        gate_threshold = round(GATE_MARGIN * float(min(threat_novelties)), 3)
    return replace(model.manifest, gate_threshold=gate_threshold)


class _ScoredExample(NamedTuple):
    """The windows of a threat span, or of a recording's remainder. Arrays have shape (window,)."""

    is_threat: bool
    logits: np.ndarray
    novelty: np.ndarray


def _iter_examples(model: Model, cases: Iterable[EvaluationCase]) -> Iterator[_ScoredExample]:
    """Yield each case's harmless remainder and then its threats, omitting any without windows."""
    manifest = model.manifest
    front_end = manifest.front_end
    for case in cases:
        recording = case.open_recording()
        extractor = FeatureExtractor(
            front_end, recording.rate_hz, recording.channel_count, case.spacing_m
        )
        block_results = [
            _score_windows(model, extractor.push(block)) for block in recording.iter_blocks()
        ]
        block_logits, block_novelties = zip(*block_results, strict=True)
        logits = apply_confirmation(np.concatenate(block_logits), manifest)
        novelty = np.concatenate(block_novelties)

        start_times_s = np.arange(len(logits)) * extractor.hop_input_samples / recording.rate_hz
        threat_masks = [
            (start_times_s > span.start_s - front_end.window_s) & (start_times_s < span.end_s)
            for span in case.spans
            if span.label in manifest.labels
        ]
        is_harmless = np.ones(len(logits), bool)
        for mask in threat_masks:
            is_harmless &= ~mask

        if is_harmless.any():
            yield _ScoredExample(
                is_threat=False, logits=logits[is_harmless], novelty=novelty[is_harmless]
            )
        for mask in threat_masks:
            if mask.any():
                yield _ScoredExample(is_threat=True, logits=logits[mask], novelty=novelty[mask])


def _score_windows(model: Model, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's highest logit over all tiles and labels, and that tile's novelty."""
    assert isinstance(model, WindowedModel)
    logits = np.full(windows.novelty.shape, -np.inf)
    for window_index, is_tile_valid in enumerate(~np.isnan(windows.novelty)):
        if is_tile_valid.any():
            tile_indices = np.flatnonzero(is_tile_valid)
            window_indices = np.full(len(tile_indices), window_index)
            features = windows.compute_features(window_indices, tile_indices)
            logits[window_index, is_tile_valid] = model.compute_logits(features).max(axis=1)

    peak_indices = (np.arange(len(logits)), logits.argmax(axis=1))
    return logits[peak_indices], windows.novelty[peak_indices]
