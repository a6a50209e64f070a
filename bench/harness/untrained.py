"""Build a timing bundle, which contains untrained graphs, for each recipe.

`python -m bench.harness.untrained` regenerates the bundles in `bench/timing/`. Run it after a
change to a recipe's network.
"""

import io
import warnings

import numpy as np
import onnx
import torch
from msgspec.structs import replace
from torch import nn

from bench.harness.timed_models import ONNX_PARAMETERS_KEY, TIMING_DIRECTORY
from edge.model.bundle import FLOAT_GRAPH_KEY, Bundle, write_bundle
from edge.model.manifest import TIMING_FORMAT
from edge.simulate.events import THREAT_GENERATORS
from export.bundling import UNTRAINED_PROVENANCE, build_untuned_manifest
from export.networks.causal import CausalNetwork
from export.networks.layers import as_network_input
from export.quantise.convert import to_tflite
from export.tasks.perimeter.band_powers import STRIP_CELLS, STRIP_HOPS
from export.tasks.registry import RECIPE_DIRECTORY, load_recipe

# Periodic weights take as long to run as any other weights, and compress to a few kilobytes.
WEIGHT_PERIOD = 61
CALIBRATION_EXAMPLE_COUNT = 16
"""The number of random inputs from which the int8 quantisation ranges are estimated."""


def count_onnx_parameters(network: nn.Module, feature_shape: tuple[int, ...]) -> int:
    """Count the parameters in the traced ONNX graph of `network`, to verify PyTorch's count.

    `feature_shape` is the shape of one window. Batch normalisation statistics are not counted.
    """
    onnx_file = io.BytesIO()
    example_input = as_network_input(torch.zeros(1, *feature_shape))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (example_input,),
            onnx_file,  # type: ignore[arg-type]
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
            dynamo=False,
        )

    tensors = onnx.load_from_string(onnx_file.getvalue()).graph.initializer
    return sum(int(np.prod(tensor.dims)) for tensor in tensors if "running_" not in tensor.name)


def build_timing_bundle(recipe_name: str) -> Bundle:
    """Convert the untrained network of `recipe_name` to int8 and float32 graphs, in one bundle."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    recipe = load_recipe(recipe_name)
    recipe = replace(recipe, targets=recipe.targets or tuple(THREAT_GENERATORS))
    network = recipe.new_network().eval()
    _set_periodic_weights(network, rng)

    feature_shape = recipe.front_end.feature_shape
    example_shape = feature_shape
    if isinstance(network, CausalNetwork):
        # A stateful network is calibrated on whole strips, and not on single hops.
        cell_count = STRIP_CELLS if recipe.tracking.is_line else feature_shape[0]
        example_shape = (cell_count, STRIP_HOPS * feature_shape[1], feature_shape[-1])
    examples = rng.standard_normal((CALIBRATION_EXAMPLE_COUNT, *example_shape), np.float32)
    graphs = to_tflite(network, examples)

    manifest = build_untuned_manifest(recipe, network, UNTRAINED_PROVENANCE)
    arrays = {
        FLOAT_GRAPH_KEY: np.frombuffer(graphs.float32, np.uint8),
        ONNX_PARAMETERS_KEY: np.array(count_onnx_parameters(network, feature_shape)),
    }
    return Bundle(replace(manifest, format=TIMING_FORMAT), graphs.int8, arrays)


def _set_periodic_weights(network: nn.Module, rng: np.random.Generator) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            fan_in = layer.weight[0].numel()
            pattern = rng.normal(0, fan_in**-0.5, WEIGHT_PERIOD)
            weights = np.resize(pattern - pattern.mean(), layer.weight.shape)
            layer.weight.data[:] = torch.from_numpy(weights)
        # The biases are non-zero, because a layer whose output is always zero gets a quantisation
        # scale that makes the interpreter abort.
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d) and layer.bias is not None:
            layer.bias.data[:] = 1


if __name__ == "__main__":
    for recipe_path in RECIPE_DIRECTORY.glob("*.toml"):
        bundle_path = TIMING_DIRECTORY / f"{recipe_path.stem}.timing"
        write_bundle(build_timing_bundle(recipe_path.stem), bundle_path)
