"""Saves a trained float network whose export failed, so that the training run is not lost."""

import logging

import torch

from edge.core.files import open_atomic, write_text
from edge.core.text import format_table
from export.bundling import build_float_model
from export.quantise.convert import unwrap_custom_module
from export.split_scores import describe_split, iter_split_scores, summarise_score
from export.tasks.base import Task

log = logging.getLogger(__name__)


def save_float_results(task: Task) -> str:
    """Write the weights and the scores of `task.network`, and return a sentence that names them."""
    weights_path = task.job.get_sibling_path(".weights.pt")
    with open_atomic(weights_path) as file:
        torch.save(unwrap_custom_module(task.network).state_dict(), file)
    log.info("saved the float weights in %s; scoring them", weights_path)

    model = build_float_model(task.build_manifest(), task.network)
    model = model.with_manifest(task.tune_thresholds(model))
    sections = []
    for split_name, score in iter_split_scores(task, model):
        summary = f"{describe_split(task, split_name)}, float: {summarise_score(task, score)}"
        log.info("%s", summary)
        sections.append(f"{summary}\n{format_table(*score.build_class_table())}\n")

    scores_path = task.job.get_sibling_path(".scores.txt")
    write_text(scores_path, "\n".join(sections))
    return (
        f"The float weights are in {weights_path}, and their scores are in {scores_path}; to "
        f"export them without training, add --weights {weights_path}"
    )
