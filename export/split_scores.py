"""Scores the float and int8 networks on each split of the data, and rejects a poor int8 network."""

from collections.abc import Iterator

from calibration.scoring.proportion import Proportion
from calibration.scoring.score import Score
from edge import Model
from edge.core.errors import DataError
from export.tasks.base import Task
from export.training.checkpoint import LearningCurves
from export.training.fit import TEST_ACCURACY

# A bundle is rejected only if the accuracy lost to quantisation exceeds both of these limits. The
# first is in percentage points, and the second is a count of additional misclassified examples.
MAX_INT8_LOSS_POINTS = 0.5
MAX_INT8_LOSS_EXAMPLES = 2
# The split of the simulated examples, if the validation data also has real ones.
SIMULATED_SPLIT = "simulated_validation"
TEST_SPLIT = "test"

ScoresBySplit = dict[str, tuple[Score, Score]]
"""The float score and the int8 score, by the name of the split."""


class Int8LossError(DataError):
    """Quantisation made the network inadequate."""


def iter_split_scores(task: Task, model: Model) -> Iterator[tuple[str, Score]]:
    """Yield the name of each split that has data, with the score of `model` on it."""
    for split_name, score_model in (
        (task.evaluation_split, task.score_validation_set),
        (SIMULATED_SPLIT, task.score_added_simulated_set),
        (TEST_SPLIT, task.score_test_set),
    ):
        if score := score_model(model):
            yield split_name, score


def describe_split(task: Task, split_name: str) -> str:
    """Return the display name of a split, which states whether its data is real or simulated."""
    if split_name == SIMULATED_SPLIT:
        return f"{task.evaluation_split} (simulated)"
    is_real = task.job.data_set if split_name == TEST_SPLIT else task.is_validation_data_real
    if is_real:
        return f"{split_name} (real)"
    if task.job.background:
        return f"{split_name} (simulated threats on real noise)"
    if task.job.sounds_directory:
        return f"{split_name} (simulated, with real sounds)"
    return f"{split_name} (simulated)"


def summarise_score(task: Task, score: Score) -> str:
    """Describe `score` in one line. Labels that can coincide are described separately."""
    return score.format_label_summary() if task.has_coincident_labels else str(score)


def score_splits(task: Task, float_model: Model, int8_model: Model) -> ScoresBySplit:
    """Score both models on each split that has data.

    Raises:
        Int8LossError: The int8 model loses too much accuracy on the validation data.
        DataError: It detects nothing there.
    """
    int8_scores = dict(iter_split_scores(task, int8_model))
    scores = {
        split_name: (float_score, int8_scores[split_name])
        for split_name, float_score in iter_split_scores(task, float_model)
    }
    for split_name, score_pair in scores.items():
        if split_name != TEST_SPLIT:
            check_int8_loss(*score_pair)
    if not int8_scores[task.evaluation_split].true_positive_count:
        raise DataError(
            f"the int8 network has 0 true positives on the {task.evaluation_split} data; expected "
            "at least 1"
        )
    return scores


def check_int8_loss(float_score: Score, int8_score: Score) -> None:
    """Raise `Int8LossError` if quantisation reduced the accuracy by more than both limits.

    The limits are `MAX_INT8_LOSS_POINTS` and `MAX_INT8_LOSS_EXAMPLES`. `float_score` and
    `int8_score` must be measured on the same examples.
    """
    additional_error_count = int8_score.error_count - float_score.error_count
    loss_points = 100 * additional_error_count / int8_score.example_count
    if loss_points > MAX_INT8_LOSS_POINTS and additional_error_count > MAX_INT8_LOSS_EXAMPLES:
        raise Int8LossError(
            f"int8 accuracy is {loss_points:.2f} percentage points "
            f"({additional_error_count} examples) below float accuracy on the validation data; "
            f"expected at most {MAX_INT8_LOSS_POINTS} points or {MAX_INT8_LOSS_EXAMPLES} "
            "examples. Try another --seed or more data"
        )


def compute_score_metrics(scores: ScoresBySplit, curves: LearningCurves) -> dict[str, float]:
    """Return the entries of the manifest's `quality` table that derive from `scores`."""
    metrics: dict[str, float] = {}
    for split_name, (float_score, int8_score) in scores.items():
        metrics |= {
            f"{split_name}_examples": int8_score.example_count,
            f"{split_name}_float_accuracy": float_score.accuracy,
        }
        for metric_name, proportion in int8_score.compute_overall_metrics().items():
            metrics |= proportion.to_metrics(f"{split_name}_{metric_name}")
        for class_name, (_, *proportions) in int8_score.compute_class_metrics().items():
            metric_names = ("precision", "recall", "f1")
            for metric_name, proportion in zip(metric_names, proportions, strict=True):
                metrics |= proportion.to_metrics(f"{split_name}_{metric_name}_of_{class_name}")

    if TEST_ACCURACY in curves:
        _, test_score = scores["test"]
        example_count = test_score.example_count
        correct_count = max(curves[TEST_ACCURACY]) * example_count
        best_accuracy = Proportion.from_counts(correct_count, example_count)
        metrics |= best_accuracy.to_metrics("test_best_epoch_accuracy")
    return metrics
