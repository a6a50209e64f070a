"""Loads a network that was trained elsewhere, from `--weights` or `--onnx`."""

import logging
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from calibration.data.labels import BACKGROUND
from edge.core.errors import DataError
from edge.model.bundle import read_bundle
from edge.model.loading import BUNDLE_SUFFIX
from export.bundling import extract_weights
from export.networks.custom import CustomNetwork
from export.networks.layers import as_network_input
from export.networks.onnx_network import load_onnx_classifier, load_onnx_step
from export.quantise.convert import unwrap_custom_module
from export.recipe import CausalRecipe, Recipe

# The keys under which training frameworks store the weights in a checkpoint.
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")

log = logging.getLogger(__name__)


class NetworkFile(NamedTuple):
    """The file of a trained network."""

    path: Path
    is_onnx: bool


def load_trained_network(
    file: NetworkFile, recipe: Recipe, untrained_network: nn.Module, has_background: bool
) -> tuple[nn.Module, tuple[str, ...]]:
    """Return the network in `file`, and the class of each of its outputs.

    Args:
        file: An ONNX graph, or weights for `untrained_network`.
        recipe: The recipe, with its final front end and targets.
        untrained_network: The network that the recipe would train.
        has_background: Whether the classes include a background class.

    Raises:
        DataError: The file is invalid, or does not match the recipe.
    """
    front_end = recipe.front_end
    network: nn.Module
    classes = recipe.targets
    if not file.is_onnx:
        network, classes = _load_weights(file.path, recipe, untrained_network, has_background)
    elif isinstance(recipe, CausalRecipe):
        output_count = front_end.count_network_outputs(recipe.targets)
        network = load_onnx_step(
            file.path, front_end.feature_shape, output_count, recipe.tracking.is_line
        )
    else:
        network, classes = load_onnx_classifier(
            file.path,
            front_end.feature_shape,
            recipe.targets,
            recipe.output_classes,
            has_background,
        )
    if not isinstance(recipe, CausalRecipe):
        log.info("reading the outputs of %s in the order: %s", file.path, ", ".join(classes))
    return network.eval(), classes


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a `state_dict` from a PyTorch, safetensors, `.npz` or bundle file, without running code.

    Raises:
        DataError: The file is unreadable, contains pickled objects, or has no tensors.
    """
    if path.suffix == BUNDLE_SUFFIX:
        return extract_weights(read_bundle(path))
    try:
        if path.suffix == ".npz":
            return {name: torch.from_numpy(array) for name, array in np.load(path).items()}
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(path):
            raise DataError(f"{path}: not a PyTorch, safetensors or .npz file") from error
        raise DataError(
            f"{path}: the file holds objects other than tensors, and loading them could run code; "
            "save the weights with torch.save(network.state_dict(), path)"
        ) from error
    except Exception as error:  # Each format raises its own exception types.
        reason = str(error).partition("\n")[0]
        raise DataError(f"{path}: cannot read the weights: {reason:.200}") from error

    if isinstance(content, Mapping):
        content = next((content[key] for key in CHECKPOINT_KEYS if key in content), content)
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, content.values())):
        raise DataError(
            f"{path}: expected a state_dict, either alone or under one of the keys "
            f"{', '.join(CHECKPOINT_KEYS)}"
        )
    return dict(content)


def _load_weights(
    path: Path, recipe: Recipe, network: nn.Module, has_background: bool
) -> tuple[nn.Module, tuple[str, ...]]:
    weights = read_weights(path)
    classes = recipe.output_classes or recipe.targets
    mismatch = _copy_weights(weights, unwrap_custom_module(network))
    if mismatch and isinstance(network, CustomNetwork) and not recipe.output_classes:
        # A classifier usually has an output for the background too.
        classes = (BACKGROUND, *recipe.targets)
        network = replace(recipe, output_classes=classes).new_network(has_background)
        if _copy_weights(weights, unwrap_custom_module(network)) is None:
            mismatch = None
    if mismatch:
        raise DataError(
            f"{path}: {mismatch}; give the network.module and the other recipe keys that the "
            "weights were trained with"
        )

    if isinstance(network, CustomNetwork):
        with torch.no_grad():
            features = 10 * torch.randn(32, *recipe.front_end.feature_shape)
            outputs = network.body.eval()(as_network_input(features))
        is_normalised = outputs.shape[1] == 1 or (outputs.sum(dim=1) - 1).abs().max() < 1e-4
        if is_normalised and outputs.min() >= 0 and outputs.max() <= 1:
            raise DataError(
                "network.module returns probabilities; expected logits, so remove its last "
                "softmax or sigmoid"
            )
    return network, classes


def _copy_weights(weights: Mapping[str, Tensor], module: nn.Module) -> str | None:
    """Copy `weights` into `module`, or else return a description of the first mismatch."""
    expected_weights = module.state_dict()
    # Wrappers such as `DataParallel` add the same prefix to every name.
    while weights.keys() != expected_weights.keys():
        prefixes = {name.partition(".")[0] for name in weights}
        if len(prefixes) != 1 or not all("." in name for name in weights):
            break
        weights = {name.partition(".")[2]: tensor for name, tensor in weights.items()}

    for name, expected in expected_weights.items():
        if name not in weights:
            return f"the tensor {name} is missing"
        if weights[name].shape != expected.shape:
            return (
                f"{name} has shape {tuple(weights[name].shape)}; expected {tuple(expected.shape)}"
            )
        if not weights[name].isfinite().all():
            return f"{name} contains NaN or infinity"
    for name in weights:
        if name not in expected_weights:
            return f"the network has no tensor {name!r:.80}"
    module.load_state_dict(weights)
    return None
