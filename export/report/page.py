"""Assemble the sections of the export report into one self-contained HTML page."""

from typing import Any

import numpy as np
import torch
from torch import nn

from calibration.comparison.comparison import Comparison
from calibration.report.page import HtmlPage
from calibration.scoring.score import Outcome, Score, format_class_name
from edge.model.manifest import SIMULATED_NOTE
from export.build import ExportResult
from export.networks.aecnn import SeamAttention
from export.networks.layers import compute_float_logits
from export.report import figures
from export.split_scores import TEST_SPLIT, describe_split
from export.tasks.base import Task
from export.training.fit import find_selected_epoch

MAX_PLOTTED_MISCLASSIFICATIONS = 12
MAX_LISTED_ERRORS = 500
MAX_LISTED_GROUPS = 12
# The maximum number of examples in the embedding and attention plots.
MAX_PLOTTED_EXAMPLES = 400


def render_report(export: ExportResult, comparison: Comparison | None) -> str:
    """Return the HTML report of `export`, including any `comparison` with its base model.

    The bundle must already have been written to the job's `output_path`, because the report gives
    the size of that file.
    """
    manifest = export.bundle.manifest
    page = HtmlPage(f"{export.bundle.model_id}, trained on {manifest.trained_on.data}")
    if manifest.trained_on.simulated:
        page.add_warning(f"{SIMULATED_NOTE} All results in this report are for simulated data.")
    elif export.task.job.background:
        page.add_warning("The noise is real, but all results in this report use simulated threats.")

    if export.task.job.network_file:
        page.add_warning(
            "The network was trained elsewhere. These results are optimistic if it was trained on "
            "any of the data that they are measured on."
        )

    split_name = TEST_SPLIT if TEST_SPLIT in export.scores else export.task.evaluation_split
    split_title = describe_split(export.task, split_name)
    _, int8_score = export.scores[split_name]

    if comparison:
        _add_comparison_section(page, comparison)
    _add_nuisance_section(page, export)
    if export.task.has_coincident_labels:
        page.add_heading(f"Detection by label: {split_title}, int8")
        page.add_table(*int8_score.build_label_table())
        if int8_score.curve is None:
            page.add_paragraph(
                "These examples are scored by the network alone, without the detector's rules "
                "that suppress nuisances."
            )
    _add_quantisation_section(page, export)
    _add_data_section(page, export)
    if export.curves:
        _add_training_section(page, export)
    for title, table in export.task.report_tables.items():
        page.add_heading(title)
        page.add_table(*table)
    _add_score_sections(page, export.task, split_title, int8_score)
    _add_example_sections(page, export.task, int8_score)
    _add_error_list(page, int8_score)
    _add_size_section(page, export)
    return page.render_html()


def _add_comparison_section(page: HtmlPage, comparison: Comparison) -> None:
    page.add_heading(f"Before and after: {' -> '.join(comparison.model_ids)}")
    page.add_paragraph(f"{comparison.format_verdict()}.")
    if comparison.clip_results:
        page.add_paragraph("The labelled clips were part of the training data.")
    for title, table in comparison.build_tables().items():
        page.add_paragraph(title)
        page.add_table(*table)


def _add_nuisance_section(page: HtmlPage, export: ExportResult) -> None:
    if not export.nuisance_rates:
        return
    page.add_heading("Nuisance alarms on the held-out background")
    rows = [(label, str(rate)) for label, rate in export.nuisance_rates.items()]
    page.add_table(("Label", "Nuisance rate"), rows)
    page.add_paragraph(
        "The thresholds were raised until this background produced no alarm, so measure the rate "
        "again on a longer recording, with edge-calibrate thresholds."
    )


def _add_quantisation_section(page: HtmlPage, export: ExportResult) -> None:
    """Add a table that compares the float and int8 networks on each split."""
    titles_by_rate = {
        "accuracy": "Accuracy",
        "miss_rate": "Miss rate",
        "nuisance_rate": "Nuisance rate",
    }
    if export.task.has_coincident_labels:
        # An accuracy over combinations of labels describes neither detection nor nuisances.
        del titles_by_rate["accuracy"]

    rows = []
    for split_name, scores in export.scores.items():
        split_title = describe_split(export.task, split_name)
        for precision, score in zip(("float", "int8"), scores, strict=True):
            rates = score.compute_rates()
            rate_texts = [str(rates[name]) for name in titles_by_rate]
            rows.append([split_title, precision, f"{score.example_count:,}", *rate_texts])

    page.add_heading("Float against int8")
    page.add_table(("Data", "Network", "Examples", *titles_by_rate.values()), rows)
    page.add_paragraph(
        "A miss is a threat that raised no alarm of any label. A nuisance is an alarm on a "
        "harmless clip or span. The brackets give 95% confidence intervals, which assume that the "
        "examples are independent, so results for a new location or day may lie outside them. "
        "The test data was not used to select the model or its thresholds. Real data is the files "
        "that were given with --data."
    )


def _add_data_section(page: HtmlPage, export: ExportResult) -> None:
    job = export.task.job
    page.add_heading("Data and split")
    if job.inventory:
        page.add_table(*job.inventory.build_table())
        for note in job.inventory.format_notes():
            page.add_paragraph(note)
    if job.background and job.held_out:
        page.add_paragraph(
            f"Examples were drawn from {job.background.duration_s:,.0f} s of background, and the "
            f"thresholds were set on the next {job.held_out.duration_s:,.0f} s."
        )

    provenance = export.bundle.manifest.trained_on
    groups_by_split = {
        "Training": provenance.training_groups,
        "Validation": provenance.validation_groups,
    }
    for split_name, groups in groups_by_split.items():
        if groups:
            group_names = ", ".join(groups[:MAX_LISTED_GROUPS])
            ellipsis = ", ..." if len(groups) > MAX_LISTED_GROUPS else ""
            page.add_paragraph(f"{split_name}, {len(groups):,} group(s): {group_names}{ellipsis}")
    page.add_paragraph(f"The random seed was {provenance.seed}.")


def _add_training_section(page: HtmlPage, export: ExportResult) -> None:
    page.add_heading("Learning curves")
    page.add_image(figures.plot_learning_curves(export.curves), "Loss and accuracy by epoch")
    epoch_index = find_selected_epoch(export.task.recipe.training, export.curves)
    if epoch_index is None:
        page.add_paragraph("The bundle has the weights of the last epoch.")
    else:
        page.add_paragraph(
            f"The bundle has the weights of epoch {epoch_index + 1}, which had the best "
            "validation result."
        )


def _add_score_sections(page: HtmlPage, task: Task, split_title: str, int8_score: Score) -> None:
    """Add the per-class metrics, and the operating curve if the data supports one."""
    if not task.has_coincident_labels:
        page.add_heading(f"By class: {split_title}, int8")
        page.add_table(*int8_score.build_class_table())
        class_names, counts = int8_score.compute_confusion_matrix()
        page.add_image(figures.plot_confusion_matrix(class_names, counts), "Confusion matrix")

    curve = int8_score.curve
    if curve and curve.threat_count and curve.exposure_days:
        page.add_heading(f"Detection against nuisance alarms: {split_title}, int8")
        page.add_table(*curve.build_table())
        page.add_image(
            figures.plot_operating_curve(curve), "Detection rate against nuisance alarm rate"
        )


def _add_example_sections(page: HtmlPage, task: Task, score: Score) -> None:
    """Add the embedding, attention weights and misclassifications of a sample of the examples."""
    outcomes = _sample_outcomes(score)
    features = [outcome.compute_features() for outcome in outcomes if outcome.compute_features]
    true_classes = [format_class_name(outcome.expected) for outcome in outcomes]
    peak_logits, embedding, attention_stages = _capture_activations(task.network, features)

    page.add_heading("Embedding")
    page.add_image(
        figures.plot_embedding(embedding, true_classes), "t-SNE of the network's embedding"
    )
    if attention_stages:
        page.add_heading("Attention")
        page.add_image(
            figures.plot_attention(attention_stages, true_classes),
            "Mean attention weights by class",
        )

    # Examples that raised no alarm sort first. Within each kind, the most confident sort first.
    error_indices = [
        index for index, outcome in enumerate(outcomes) if outcome.expected != outcome.predicted
    ]
    error_indices.sort(
        key=lambda index: (bool(outcomes[index].predicted), -abs(peak_logits[index]))
    )
    error_numbers = {id(error): number for number, error in enumerate(score.list_errors(), 1)}
    titled_features = []
    for index in error_indices[:MAX_PLOTTED_MISCLASSIFICATIONS]:
        predicted_class = format_class_name(outcomes[index].predicted)
        # A plot's font lacks many scripts, so the panel refers to the list for the example's name.
        number = error_numbers[id(outcomes[index])]
        title = f"Error {number}\n{true_classes[index]} classified as {predicted_class}"
        titled_features.append((title, features[index]))

    page.add_heading("Worst misclassifications")
    if titled_features:
        alt_text = "; ".join(title for title, _ in titled_features)
        page.add_image(figures.plot_misclassifications(task, titled_features), alt_text)
    else:
        page.add_paragraph("No example was misclassified.")


def _add_error_list(page: HtmlPage, score: Score) -> None:
    errors = score.list_errors()
    if not errors:
        return
    rows = [
        (str(number), error.name, *map(format_class_name, (error.expected, error.predicted)))
        for number, error in enumerate(errors[:MAX_LISTED_ERRORS], 1)
    ]
    page.add_heading("Errors")
    page.add_paragraph(f"The table lists {len(rows):,} of the {len(errors):,} error(s).")
    page.add_table(("Error", "Example", "True class", "Predicted class"), rows)


def _add_size_section(page: HtmlPage, export: ExportResult) -> None:
    manifest = export.bundle.manifest
    front_end = manifest.front_end
    job = export.task.job
    thresholds_text = ", ".join(
        f"{label} {threshold:.3f}" for label, threshold in manifest.thresholds.items()
    )
    rows = [
        ("Parameters", f"{manifest.parameters:,}"),
        ("Network FLOPs per window", f"{manifest.window_flops:,}"),
        ("int8 network", f"{len(export.bundle.tflite) / 1000:,.0f} kB"),
        ("Bundle", f"{job.output_path.stat().st_size / 1000:,.0f} kB"),
        ("Window", f"{manifest.receptive_field_s:g} s, every {front_end.hop_s:g} s"),
        ("Sample rate", f"{front_end.rate_hz:g} Hz" if job.is_rate_known else "not given"),
        ("Thresholds", thresholds_text),
    ]
    page.add_heading("Size")
    page.add_table((), rows)


def _sample_outcomes(score: Score) -> list[Outcome]:
    """Select up to `MAX_PLOTTED_EXAMPLES` outcomes, reserving a quarter of that for errors."""
    shuffled_indices = np.random.default_rng(0).permutation(score.example_count)
    outcomes = [score.outcomes[index] for index in shuffled_indices]
    errors = [outcome for outcome in outcomes if outcome.expected != outcome.predicted]
    correct_outcomes = [outcome for outcome in outcomes if outcome.expected == outcome.predicted]
    return (errors[: MAX_PLOTTED_EXAMPLES // 4] + correct_outcomes)[:MAX_PLOTTED_EXAMPLES]


def _capture_activations(
    network: nn.Module, features: list[np.ndarray]
) -> tuple[list[float], np.ndarray, list[tuple[float, np.ndarray]]]:
    """Run `network` on each example in `features`, and record its intermediate values.

    Returns:
        The highest logit of each example; the embeddings, with shape (example, feature map); and
        each attention layer's `alpha` with its weights, which have shape (example, feature map).
    """
    embeddings: list[torch.Tensor] = []
    weights_by_layer: dict[SeamAttention, list[torch.Tensor]] = {
        module: [] for module in network.modules() if isinstance(module, SeamAttention)
    }

    def record_embedding(_layer: nn.Module, _inputs: Any, output: torch.Tensor) -> None:
        # The embedding is the maximum of each feature map.
        embeddings.append(output.reshape(*output.shape[:2], -1).amax(2))

    def record_attention(layer: SeamAttention, inputs: tuple[torch.Tensor]) -> None:
        weights_by_layer[layer].append(layer.compute_attention(*inputs).flatten(1))

    # The embedding of an ONNX graph is its output.
    embedding_layer = getattr(network, "neck", None) or getattr(network, "body", network)
    hooks = [embedding_layer.register_forward_hook(record_embedding)]
    hooks += [layer.register_forward_pre_hook(record_attention) for layer in weights_by_layer]
    # The examples are not batched, because the strips of a line differ in size.
    peak_logits = [
        float(compute_float_logits(network, example[None]).max()) for example in features
    ]
    for hook in hooks:
        hook.remove()

    attention_stages = [
        (layer.alpha.item(), torch.cat(weights).numpy())
        for layer, weights in weights_by_layer.items()
    ]
    return peak_logits, torch.cat(embeddings).numpy(), attention_stages
