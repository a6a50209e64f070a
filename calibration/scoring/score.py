"""Accumulates a model's outcomes on examples, and computes classification metrics from them.

An example is correct if the labels of its alarms are exactly the target labels that it contains.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from calibration.data.labels import BACKGROUND
from calibration.scoring.curve import DetectionCurve
from calibration.scoring.proportion import Proportion
from edge.model.manifest import Manifest, as_logit


class Outcome(NamedTuple):
    """The expected and predicted labels of one example. An empty set means background."""

    expected: frozenset[str]
    predicted: frozenset[str]
    name: str
    """The text that identifies the example in a report."""
    compute_features: Callable[[], np.ndarray] | None
    """Returns the features of the example's most representative window, for a report."""
    is_trial: bool = True
    """Whether the example counts towards the nuisance rate if it is harmless.

    It is False for an alarm outside all spans, and for a background span of a long recording,
    because the fraction of those that raise an alarm has no meaning.
    """


def format_class_name(labels: frozenset[str]) -> str:
    """Return the display name of a combination of `labels`, or `BACKGROUND` if it is empty."""
    return " + ".join(sorted(labels)) or BACKGROUND


@dataclass
class Score:
    """The outcomes of an evaluation.

    `precision`, `recall` and `f1` are micro-averaged over the labels, and are 0 where undefined.
    """

    outcomes: list[Outcome] = field(default_factory=list)
    curve: DetectionCurve | None = None
    """None if the examples were scored without a detector."""

    def add_windows(
        self, manifest: Manifest, expected: np.ndarray, logits: np.ndarray, features: np.ndarray
    ) -> "Score":
        """Add an outcome for each window that was scored without a detector, and return `self`.

        Args:
            manifest: The source of the labels and their thresholds.
            expected: Whether each window contains each label, with shape (window, label).
            logits: The network's outputs, with shape (window, label).
            features: The network's inputs, with shape (window, ...).
        """
        threshold_logits = [as_logit(threshold) for threshold in manifest.thresholds.values()]
        predicted = logits >= threshold_logits
        for index, (is_expected, is_predicted) in enumerate(zip(expected, predicted, strict=True)):
            self.add_outcome(
                expected=set(compress(manifest.labels, is_expected)),
                predicted=set(compress(manifest.labels, is_predicted)),
                name=f"window {self.example_count}",
                compute_features=partial(features.take, index, axis=0),
            )
        return self

    def add_outcome(
        self,
        expected: set[str],
        predicted: set[str],
        name: str = "",
        compute_features: Callable[[], np.ndarray] | None = None,
        is_trial: bool = True,
    ) -> None:
        """Add the outcome of one example. The parameters are the fields of `Outcome`."""
        outcome = Outcome(
            expected=frozenset(expected),
            predicted=frozenset(predicted),
            name=name,
            compute_features=compute_features,
            is_trial=is_trial,
        )
        self.outcomes.append(outcome)

    @property
    def example_count(self) -> int:
        """The number of outcomes."""
        return len(self.outcomes)

    @property
    def error_count(self) -> int:
        """The number of examples whose predicted labels differ from the expected labels."""
        return sum(outcome.expected != outcome.predicted for outcome in self.outcomes)

    @property
    def true_positive_count(self) -> int:
        """The number of labels that were both expected and predicted, over all examples."""
        return sum(len(outcome.expected & outcome.predicted) for outcome in self.outcomes)

    @property
    def miss_count(self) -> int:
        """The number of labels that were expected but not predicted, over all examples."""
        return sum(len(outcome.expected - outcome.predicted) for outcome in self.outcomes)

    @property
    def false_alarm_count(self) -> int:
        """The number of labels that were predicted but not expected, over all examples."""
        return sum(len(outcome.predicted - outcome.expected) for outcome in self.outcomes)

    @property
    def accuracy(self) -> float:
        """The fraction of examples that are correct. It requires at least one example."""
        return 1 - self.error_count / self.example_count

    @property
    def precision(self) -> float:
        """The fraction of predicted labels that were expected."""
        return self.true_positive_count / max(1, self.true_positive_count + self.false_alarm_count)

    @property
    def recall(self) -> float:
        """The fraction of expected labels that were predicted."""
        return self.true_positive_count / max(1, self.true_positive_count + self.miss_count)

    @property
    def f1(self) -> float:
        """The harmonic mean of `precision` and `recall`."""
        numerator = 2 * self.true_positive_count
        return numerator / max(1, numerator + self.miss_count + self.false_alarm_count)

    def compute_rates(self) -> dict[str, Proportion]:
        """Return the proportions "accuracy", "miss_rate" and "nuisance_rate".

        The miss rate is the fraction of threats that raise no alarm of any label. The nuisance rate
        is the fraction of harmless trials that raise an alarm.
        """
        threats = [outcome for outcome in self.outcomes if outcome.expected]
        harmless_trials = [
            outcome for outcome in self.outcomes if outcome.is_trial and not outcome.expected
        ]
        undetected_count = sum(not outcome.predicted for outcome in threats)
        nuisance_count = sum(bool(outcome.predicted) for outcome in harmless_trials)
        return {
            "accuracy": self.compute_overall_metrics()["accuracy"],
            "miss_rate": Proportion.from_counts(undetected_count, len(threats)),
            "nuisance_rate": Proportion.from_counts(nuisance_count, len(harmless_trials)),
        }

    def compute_overall_metrics(self) -> dict[str, Proportion]:
        """Return "accuracy", "precision", "recall" and "f1" over all labels, with intervals."""
        correct_count = self.example_count - self.error_count
        true_positive_count = self.true_positive_count
        predicted_count = true_positive_count + self.false_alarm_count
        expected_count = true_positive_count + self.miss_count
        label_error_count = self.miss_count + self.false_alarm_count
        return {
            "accuracy": Proportion.from_counts(correct_count, self.example_count),
            "precision": Proportion.from_counts(true_positive_count, predicted_count),
            "recall": Proportion.from_counts(true_positive_count, expected_count),
            "f1": Proportion.compute_f1(true_positive_count, label_error_count),
        }

    def compute_confusion_matrix(self) -> tuple[list[str], np.ndarray]:
        """Return the class names, and example counts with shape (expected class, predicted class).

        Each combination of labels that occurs is a class. `BACKGROUND` is first, if it occurs.
        """
        pair_counts = Counter(
            (format_class_name(outcome.expected), format_class_name(outcome.predicted))
            for outcome in self.outcomes
        )
        class_names = sorted(
            {name for pair in pair_counts for name in pair},
            key=lambda name: (name != BACKGROUND, name),
        )
        rows = [
            [pair_counts[expected_name, predicted_name] for predicted_name in class_names]
            for expected_name in class_names
        ]
        return class_names, np.array(rows)

    def compute_class_metrics(self) -> dict[str, tuple[int, Proportion, Proportion, Proportion]]:
        """Return the example count, precision, recall and F1 score of each class, by name."""
        class_names, confusion_matrix = self.compute_confusion_matrix()
        metrics = {}
        for class_name, correct_count, expected_count, predicted_count in zip(
            class_names,
            confusion_matrix.diagonal().tolist(),
            confusion_matrix.sum(axis=1).tolist(),
            confusion_matrix.sum(axis=0).tolist(),
            strict=True,
        ):
            precision = Proportion.from_counts(correct_count, predicted_count)
            recall = Proportion.from_counts(correct_count, expected_count)
            error_count = expected_count + predicted_count - 2 * correct_count
            f1 = Proportion.compute_f1(correct_count, error_count)
            metrics[class_name] = (expected_count, precision, recall, f1)
        return metrics

    def build_class_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and rows of a table of `compute_class_metrics`."""
        rows = []
        for class_name, metrics in self.compute_class_metrics().items():
            example_count, precision, recall, f1 = metrics
            rows.append([class_name, f"{example_count:,}", str(precision), str(recall), str(f1)])
        return ["Class", "Examples", "Precision", "Recall", "F1"], rows

    def compute_label_rates(self) -> dict[str, tuple[Proportion, Proportion]]:
        """Return each label's detection rate, and the rate at which it is raised when absent."""
        labels = {label for item in self.outcomes for label in item.expected | item.predicted}
        rates = {}
        for label in sorted(labels):
            counts = Counter(
                (label in item.expected, label in item.predicted) for item in self.outcomes
            )
            rates[label] = (
                Proportion.from_counts(
                    counts[True, True], counts[True, True] + counts[True, False]
                ),
                Proportion.from_counts(
                    counts[False, True], counts[False, True] + counts[False, False]
                ),
            )
        return rates

    def build_label_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and rows of a table of `compute_label_rates`."""
        rows = [
            [label, f"{sum(label in item.expected for item in self.outcomes):,}", *map(str, rates)]
            for label, rates in self.compute_label_rates().items()
        ]
        return ["Label", "Examples", "Detected", "Raised when absent"], rows

    def format_label_summary(self) -> str:
        """Describe each label's detection rate and the nuisance rate, in one line."""
        descriptions = [
            f"{label} {detection_rate.value:.1%}"
            for label, (detection_rate, _) in self.compute_label_rates().items()
            if not math.isnan(detection_rate.value)
        ]
        harmless_outcomes = [outcome for outcome in self.outcomes if not outcome.expected]
        nuisance_count = sum(bool(outcome.predicted) for outcome in harmless_outcomes)
        return (
            f"detected {', '.join(descriptions) or 'nothing'}; false alarms on {nuisance_count} of "
            f"{len(harmless_outcomes)} harmless examples ({self.example_count} examples in all)"
        )

    def list_errors(self) -> list[Outcome]:
        """Return the incorrect outcomes: the misses, then the false alarms, then wrong classes."""
        errors = [outcome for outcome in self.outcomes if outcome.expected != outcome.predicted]
        return sorted(errors, key=lambda error: (bool(error.predicted), bool(error.expected)))

    def __str__(self) -> str:
        errors = self.list_errors()
        undetected_count = sum(not error.predicted for error in errors)
        nuisance_count = sum(not error.expected for error in errors)
        wrong_class_count = len(errors) - undetected_count - nuisance_count
        return (
            f"accuracy {self.accuracy:.2%} on {self.example_count} examples ({undetected_count} "
            f"missed, {wrong_class_count} in a wrong class, {nuisance_count} false alarms)"
        )
