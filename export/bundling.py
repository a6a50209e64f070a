"""Build a verified bundle from a trained network, and load a bundle's weights into a network.

A bundle stores the float weights beside the int8 graph, so that it can be fine-tuned later.
"""

import logging
from functools import partial

import numpy as np
import torch
from torch import nn

from edge import Model
from edge.core.errors import DataError
from edge.front_ends.base import FrontEnd
from edge.model.bundle import FLOAT_GRAPH_KEY, Bundle, read_bundle
from edge.model.loading import (
    StreamingModel,
    WindowedModel,
    build_verified_model,
    compute_reference_features,
    find_bundle,
    list_shipped_models,
)
from edge.model.manifest import Manifest, Provenance
from export.networks.causal import CausalNetwork
from export.networks.layers import compute_float_logits, count_flops, count_parameters
from export.networks.onnx_network import OnnxNetwork
from export.networks.streaming import FloatStream, StreamingNetwork, measure_memory_hops
from export.recipe import Recipe

# A bundle stores each `state_dict` entry as an array whose name is this prefix and the entry's key.
WEIGHTS_PREFIX = "weights/"
UNTRAINED_PROVENANCE = Provenance(data="", simulated=True, seed=0)

log = logging.getLogger(__name__)


def build_untuned_manifest(recipe: Recipe, network: nn.Module, provenance: Provenance) -> Manifest:
    """Build the manifest of `network`, with no gate and a threshold of 0.5 for every label."""
    feature_shape = recipe.front_end.feature_shape
    lags_hops: tuple[int, ...] = ()
    memory_hops = None
    if isinstance(network, StreamingNetwork):
        lags_hops = network.lags_hops
        if not isinstance(network, CausalNetwork):
            memory_hops = measure_memory_hops(network, feature_shape)
    return Manifest(
        name=recipe.name,
        front_end=recipe.front_end,
        gate_threshold=None,
        thresholds=dict.fromkeys(recipe.targets, 0.5),
        tracking=recipe.tracking,
        trained_on=provenance,
        parameters=network.graph.count_parameters()
        if isinstance(network, OnnxNetwork)
        else count_parameters(network),
        window_flops=count_flops(network, feature_shape),
        lags_hops=lags_hops,
        memory_hops=memory_hops,
    )


def extract_weights(bundle: Bundle) -> dict[str, torch.Tensor]:
    """Return the float weights of `bundle` as a `state_dict`, which is empty if it has none."""
    return {
        name.removeprefix(WEIGHTS_PREFIX): torch.tensor(array)
        for name, array in bundle.arrays.items()
        if name.startswith(WEIGHTS_PREFIX)
    }


def load_weights(bundle: Bundle, network: nn.Module) -> None:
    """Load the float weights of `bundle` into `network`, except those of a site head.

    The site head is discarded because each training run derives it from that run's verdicts.

    Raises:
        DataError: The names or shapes of the weights do not match `network`.
    """
    weights = extract_weights(bundle)
    manifest = bundle.manifest
    if manifest.site_head_ranges:
        # The site head is the last output of each label in the `head` layer.
        label_count = len(manifest.labels)
        weights |= {
            name: tensor[:-label_count]
            for name, tensor in weights.items()
            if name.removeprefix("body.").startswith("head.")
        }

    if not _is_compatible(weights, network):
        raise DataError(
            f"the weights of {bundle.model_id} do not match the layers of this recipe's network; "
            "give the recipe and the --set options that the bundle was trained with"
        )
    log.info("starting from %s", bundle.model_id)
    network.load_state_dict(weights)


def find_matching_shipped_bundle(recipe: Recipe, network: nn.Module) -> Bundle | None:
    """Return the shipped bundle that `recipe` would train, or None if there is none.

    A bundle matches if it has the recipe's front end and targets, and weights that fit `network`.
    """
    for model_name in list_shipped_models():
        bundle = read_bundle(find_bundle(model_name))
        if (
            bundle.manifest.front_end == recipe.front_end
            and bundle.manifest.labels == recipe.targets
            and _is_compatible(extract_weights(bundle), network)
        ):
            return bundle
    return None


def build_verified_bundle(model: Model, float_graph: bytes, network: nn.Module) -> Bundle:
    """Assemble a bundle with its self-test arrays, and run the self-test.

    Args:
        model: The int8 model, with its final manifest. It computes the reference logits.
        float_graph: The float32 TFLite graph, which `edge-calibrate evaluate` compares with it.
        network: The float network, whose weights are stored for fine-tuning.
    """
    front_end = model.manifest.front_end
    samples = _generate_reference_samples(front_end)
    features = compute_reference_features(front_end, samples)
    arrays = {
        "reference_samples": samples,
        "reference_features": features,
        "reference_logits": model.compute_reference_logits(features),
        FLOAT_GRAPH_KEY: np.frombuffer(float_graph, np.uint8),
    }
    for name, tensor in network.state_dict().items():
        arrays[WEIGHTS_PREFIX + name] = tensor.contiguous().numpy()

    assert model.tflite is not None
    bundle = Bundle(model.manifest, model.tflite, arrays)
    build_verified_model(bundle)
    return bundle


def build_float_model(manifest: Manifest, network: nn.Module) -> Model:
    """Build a `Model` that runs `network` in PyTorch, for comparison with the int8 model."""
    if isinstance(network, StreamingNetwork):
        return StreamingModel(manifest=manifest, open_stream=partial(FloatStream, network))
    return WindowedModel(manifest=manifest, compute_logits=partial(compute_float_logits, network))


def _is_compatible(weights: dict[str, torch.Tensor], network: nn.Module) -> bool:
    """Return whether `weights` has the same keys and shapes as the `state_dict` of `network`."""
    network_weights = network.state_dict()
    if network_weights.keys() != weights.keys():
        return False
    return all(network_weights[name].shape == weights[name].shape for name in network_weights)


def _generate_reference_samples(front_end: FrontEnd) -> np.ndarray:
    """Generate the self-test's input, as int32 with shape (time, 3).

    The channels hold a decaying impact, its integral and no signal, each with added white noise.
    The samples are synthetic so that a bundle never contains part of a user's recording.
    """
    rng = np.random.default_rng(0)
    sample_count = front_end.min_samples + front_end.delay_samples + front_end.hop_samples // 2

    # The impact starts after 40% of the samples.
    time_since_onset = (np.arange(sample_count) / sample_count - 0.4) * (1 + sample_count // 1000)
    decay = np.exp(-8 * np.abs(time_since_onset))
    impact = rng.normal(0, 20, sample_count) * decay * (time_since_onset > 0)

    signals = np.stack([impact, np.cumsum(impact) / 4, np.zeros(sample_count)], axis=1)
    return np.rint(20 * (signals + rng.standard_normal(signals.shape))).astype(np.int32)
