"""The plots in the export report. Each function returns the content of a PNG file."""

import io
import itertools
import math
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from calibration.scoring.curve import DetectionCurve
from calibration.wpd.plots import escape_mathtext
from export.tasks.base import Task
from export.training.checkpoint import LearningCurves

MISCLASSIFICATION_COLUMN_COUNT = 4


def plot_learning_curves(curves: LearningCurves) -> bytes:
    """Plot `curves` against the epoch, with one panel for losses and one for any accuracies."""
    quantities = [
        quantity for quantity in ("loss", "accuracy") if any(quantity in name for name in curves)
    ]
    figure = Figure((5 * len(quantities), 3.4), layout="constrained")
    panels = figure.subplots(1, len(quantities), squeeze=False)[0]

    for quantity, axes in zip(quantities, panels, strict=True):
        for name, values in curves.items():
            if quantity in name:
                axes.plot(range(1, len(values) + 1), values, marker=".", label=name)
        axes.set(xlabel="Epoch", yscale="log" if quantity == "loss" else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    return _encode_png(figure)


def plot_operating_curve(curve: DetectionCurve) -> bytes:
    """Plot the detection rate against the nuisance rate, at each threshold shift of `curve`."""
    shifts_logits = []
    nuisances_per_day = []
    detection_rates = []
    for shift_logits, detection_rate, nuisance_rate in curve.points():
        if nuisance_rate:
            shifts_logits.append(shift_logits)
            nuisances_per_day.append(nuisance_rate.per_day)
            detection_rates.append(detection_rate.value)

    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(nuisances_per_day, detection_rates, marker="o")
    for shift_logits, x, y in zip(shifts_logits, nuisances_per_day, detection_rates, strict=True):
        annotation = f"{shift_logits:+}" if shift_logits else "current"
        axes.annotate(annotation, xy=(x, y), xytext=(4, -10), textcoords="offset points")
    axes.set(
        xlabel=f"Nuisance alarms per {curve.unit} per day", ylabel="Threats detected, any label"
    )
    axes.grid(alpha=0.3)
    return _encode_png(figure)


def plot_confusion_matrix(class_names: Sequence[str], counts: np.ndarray) -> bytes:
    """Plot `counts`, (true class, predicted class), shaded by each entry's fraction of its row."""
    class_count = len(class_names)
    size_inches = 2.5 + 0.5 * class_count
    figure = Figure((size_inches, size_inches), layout="constrained")
    axes = figure.subplots()

    row_fractions = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if row_fractions[row, column] > 0.5 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)

    tick_labels = [escape_mathtext(name) for name in class_names]
    axes.set_xticks(range(class_count), tick_labels, rotation=40, ha="right")
    axes.set_yticks(range(class_count), tick_labels)
    axes.set(xlabel="Predicted class", ylabel="True class")
    return _encode_png(figure)


def plot_embedding(points: np.ndarray, true_classes: Sequence[str]) -> bytes:
    """Plot a t-SNE projection of `points`, (example, dimension), marked by `true_classes`.

    With three examples or fewer, the first two dimensions are plotted directly.
    """
    if points.shape[1] == 1:
        # A custom network's embedding is its logits. Plot a single logit against the example index.
        coordinates = np.column_stack([points, np.arange(len(points))])
    elif len(points) > 3:
        perplexity = min(30, (len(points) - 1) / 3)
        tsne = TSNE(perplexity=perplexity, init="random", random_state=0)
        coordinates = tsne.fit_transform(points)
    else:
        coordinates = points[:, :2]

    figure = Figure((7, 5), layout="constrained")
    axes = figure.subplots()
    for class_name, marker in zip(sorted(set(true_classes)), itertools.cycle("os^Dv<>P")):
        x, y = coordinates[np.array(true_classes) == class_name].T
        axes.scatter(x, y, s=14, marker=marker, label=escape_mathtext(class_name))
    axes.set(title="t-SNE, by true class", xticks=[], yticks=[])
    figure.legend(loc="outside right center")
    return _encode_png(figure)


def plot_attention(
    stages: Sequence[tuple[float, np.ndarray]], true_classes: Sequence[str]
) -> bytes:
    """Plot the mean attention weight of each feature map for each class, with a panel per stage.

    Args:
        stages: Each attention layer's `alpha`, and its weights with shape (example, feature map).
        true_classes: The class name of each example.
    """
    class_names = sorted(set(true_classes))
    figure = Figure((10, len(stages) * (0.7 + 0.22 * len(class_names))), layout="constrained")
    panels = figure.subplots(len(stages), squeeze=False)[:, 0]

    for stage_number, ((alpha, weights), axes) in enumerate(zip(stages, panels, strict=True), 1):
        class_means = [weights[np.array(true_classes) == name].mean(axis=0) for name in class_names]
        image = axes.imshow(class_means, aspect="auto", interpolation="nearest")
        figure.colorbar(image, pad=0.01)
        axes.set_yticks(range(len(class_names)), map(escape_mathtext, class_names))
        axes.set_title(f"Stage {stage_number}, alpha {alpha:.2f}: mean weight of each feature map")
    return _encode_png(figure)


def plot_misclassifications(task: Task, titled_features: Sequence[tuple[str, np.ndarray]]) -> bytes:
    """Plot a grid of network inputs, which `task.as_image` converts to images.

    Each entry of `titled_features` is a panel's title and one example's features.
    """
    front_end = task.recipe.front_end
    row_count = math.ceil(len(titled_features) / MISCLASSIFICATION_COLUMN_COUNT)
    figure = Figure((11, 2.5 * row_count + 0.4), layout="constrained")

    for panel_number, (title, features) in enumerate(titled_features, 1):
        axes = figure.add_subplot(row_count, MISCLASSIFICATION_COLUMN_COUNT, panel_number)
        image = task.as_image(features)
        extent = (0, front_end.compute_example_duration_s(image.shape[1]), 0, len(image))
        axes.imshow(image, cmap="magma", aspect="auto", origin="lower", extent=extent)
        axes.set_title(escape_mathtext(title), fontsize=8)

    figure.supxlabel("Time (s)")
    figure.supylabel(task.image_row_label)
    return _encode_png(figure)


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A class or file name may use characters that the font lacks. The page's text repeats it.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
