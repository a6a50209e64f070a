"""Build a runnable `Model` from a bundle, and run the bundle's self-test.

The self-test runs stored reference inputs through the front end and the network. It detects a
corrupt bundle, or a machine that computes different results, before detection starts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from edge.core.errors import BundleError, StreamError
from edge.front_ends.base import FrontEnd
from edge.front_ends.feature_extractor import FeatureExtractor
from edge.front_ends.streaming import StreamingFrontEnd, StreamNetworkFactory
from edge.model.bundle import FLOAT_GRAPH_KEY, Bundle, compute_short_hash, read_bundle
from edge.model.manifest import Manifest
from edge.model.network import Network
from edge.model.stream_network import StreamNetwork

SHIPPED_MODEL_DIRECTORY = Path(__file__).parent.parent / "models"
BUNDLE_SUFFIX = ".dasedge"
# The channel spacing of the self-test's reference samples.
REFERENCE_SPACING_M = 5.0
# The self-test's tolerance for features, as a fraction of the largest reference magnitude.
FEATURE_TOLERANCE = 1e-3
# The self-test's tolerance for logits, in int8 quantisation steps. The two supported interpreters
# round differently, so their outputs differ by a few steps.
LOGIT_TOLERANCE_STEPS = 8
DEFAULT_MODEL = "tunnel"
# A stream with a channel spacing is probably a line of fibre, on which DEFAULT_MODEL would miss
# digging. Such a stream therefore has no default model.
MODEL_REQUIRED_MESSAGE = (
    "a stream with a channel spacing needs a named model: perimeter for a buried fibre, events for "
    "a fibre at the surface or on a fence, tunnel for point sensors, or a bundle file. Give --model"
)


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A manifest and a runnable network. Any number of detectors and threads may share a model.

    A model is a `WindowedModel` or a `StreamingModel`, according to its front end.
    """

    manifest: Manifest
    max_logit: float = math.inf
    """The largest logit that the network's quantised output can represent."""
    bundle: Bundle | None = None
    """The source of the model, from which another process can build the same model."""

    @abstractmethod
    def compute_reference_logits(self, features: np.ndarray) -> np.ndarray:
        """Run the model on the `features` that `compute_reference_features` returns."""

    def with_manifest(self, manifest: Manifest) -> "Model":
        """Return a model with the same network and `manifest`. The bundle's digest is cleared."""
        bundle = replace(self.bundle, manifest=manifest, digest="") if self.bundle else None
        return replace(self, manifest=manifest, bundle=bundle)

    @property
    def model_id(self) -> str:
        """The bundle's name, creation date and digest, or only the name if there is no bundle."""
        return self.bundle.model_id if self.bundle else self.manifest.name

    @property
    def network_id(self) -> str:
        """A short hash of the network. It is equal for bundles that differ only in thresholds."""
        return compute_short_hash(self.tflite or b"")

    @property
    def tflite(self) -> bytes | None:
        """The network as a TFLite flatbuffer, or None if there is no bundle."""
        return self.bundle.tflite if self.bundle else None


@dataclass(frozen=True, kw_only=True)
class WindowedModel(Model):
    """A model whose stateless network scores each window independently."""

    compute_logits: Callable[[np.ndarray], np.ndarray]
    """Runs the network: (window, *feature_shape) to (window, cell * label)."""

    def compute_reference_logits(self, features: np.ndarray) -> np.ndarray:
        """Return logits with shape (window, cell * label)."""
        return self.compute_logits(features)


@dataclass(frozen=True, kw_only=True)
class StreamingModel(Model):
    """A model whose stateful network scores the hops of a stream in order."""

    open_stream: StreamNetworkFactory
    """Creates an instance of the network, with its own state."""

    @property
    def front_end(self) -> StreamingFrontEnd:
        """The manifest's front end."""
        front_end = self.manifest.front_end
        assert isinstance(front_end, StreamingFrontEnd)
        return front_end

    def compute_reference_logits(self, features: np.ndarray) -> np.ndarray:
        """Return logits with shape (hop, cell, label), starting from an empty noise floor."""
        hop_scorer = self.front_end.create_hop_scorer(
            labels=self.manifest.labels,
            open_stream=self.open_stream,
            floor=self.front_end.create_empty_floor(cell_count=features.shape[-1]),
            view_count=features.shape[1],
        )
        return np.array([hop_scorer(levels_db).logits for levels_db in features])


def list_shipped_models() -> list[str]:
    """Return the names of the models that are installed with the package, in sorted order."""
    return sorted(path.stem for path in SHIPPED_MODEL_DIRECTORY.glob(f"*{BUNDLE_SUFFIX}"))


def find_bundle(name_or_path: str | Path) -> Path:
    """Return the path of a shipped model or a bundle file. A shipped name takes precedence.

    Raises:
        BundleError: `name_or_path` is neither a shipped model's name nor an existing path.
    """
    shipped_names = list_shipped_models()
    if name_or_path in shipped_names:
        return SHIPPED_MODEL_DIRECTORY / f"{name_or_path}{BUNDLE_SUFFIX}"
    if not Path(name_or_path).exists():
        raise BundleError(
            f"{name_or_path}: no such bundle file or shipped model ({', '.join(shipped_names)})"
        )
    return Path(name_or_path)


def load_model(name_or_path: str | Path) -> Model:
    """Load and self-test a shipped model, such as "tunnel", or a bundle file.

    Raises:
        BundleError: The bundle does not exist, cannot be read, or fails its self-test.
    """
    path = find_bundle(name_or_path)
    bundle = read_bundle(path)
    try:
        return build_verified_model(bundle)
    except (KeyError, IndexError, RuntimeError, StreamError, ValueError) as error:
        one_line_reason = " ".join(str(error).split())
        raise BundleError(f"{path}: the bundle fails its self-test: {one_line_reason}") from error


ModelSource = Model | str | Path
"""A loaded model, a shipped model's name, or the path of a bundle."""


def resolve_model(model: ModelSource) -> Model:
    """Return `model` if it is loaded, and otherwise load it."""
    return load_model(model) if isinstance(model, str | Path) else model


def build_unverified_model(bundle: Bundle) -> tuple[Model, float]:
    """Build the model in `bundle`, without comparing it with the bundle's references.

    Returns:
        The model, and the quantisation step of its int8 logits.

    Raises:
        ValueError: The network is invalid, or its output count does not match the labels.
    """
    manifest = bundle.manifest
    network: Network | StreamNetwork
    model: Model
    if isinstance(manifest.front_end, StreamingFrontEnd):
        open_stream = partial(StreamNetwork, bundle.tflite, manifest.lags_hops)
        network = open_stream(line_count=1, cell_count=None)
        model = StreamingModel(
            manifest=manifest, max_logit=network.max_logit, bundle=bundle, open_stream=open_stream
        )
    else:
        network = Network(bundle.tflite)
        model = WindowedModel(
            manifest=manifest,
            max_logit=network.max_logit,
            bundle=bundle,
            compute_logits=network.compute_logits,
        )

    expected_output_count = _count_expected_outputs(manifest)
    if network.output_count != expected_output_count:
        raise ValueError(
            f"the network's output count is {network.output_count}, but the manifest's labels "
            f"require {expected_output_count}"
        )
    return model, network.logit_step


def load_float_model(bundle: Bundle) -> Model | None:
    """Return the network of `bundle` before quantisation, or None if it has no float graph."""
    if FLOAT_GRAPH_KEY not in bundle.arrays:
        return None
    manifest = bundle.manifest
    graph = bundle.arrays[FLOAT_GRAPH_KEY].tobytes()
    if isinstance(manifest.front_end, StreamingFrontEnd):
        open_stream = partial(StreamNetwork, graph, manifest.lags_hops, dtype=np.float32)
        return StreamingModel(manifest=manifest, open_stream=open_stream)
    network = Network(graph, np.float32)
    return WindowedModel(manifest=manifest, compute_logits=network.compute_logits)


def _count_expected_outputs(manifest: Manifest) -> int:
    """Return the number of outputs per tile that `manifest` requires of its network."""
    front_end = manifest.front_end
    tile_cells = front_end.compute_layout(REFERENCE_SPACING_M).tile_cells
    output_count = tile_cells * front_end.count_network_outputs(manifest.labels)
    if manifest.site_head_ranges:
        output_count += len(manifest.labels)
    return output_count


def build_verified_model(bundle: Bundle) -> Model:
    """Build the model in `bundle`, and run its self-test.

    Raises:
        ValueError: This machine does not reproduce the bundle's reference features or logits.
    """
    model, logit_step = build_unverified_model(bundle)

    expected_features = bundle.arrays["reference_features"]
    features = compute_reference_features(
        bundle.manifest.front_end, bundle.arrays["reference_samples"]
    )
    feature_error = math.inf
    if features.shape == expected_features.shape:
        feature_error = np.abs(features - expected_features).max()
    max_feature_error = FEATURE_TOLERANCE * np.abs(expected_features).max()
    # Both comparisons are negated, so that an error of NaN fails the test.
    if not feature_error <= max_feature_error:
        raise ValueError(
            "the front end does not reproduce its reference features: the error is "
            f"{feature_error:.3g}, expected at most {max_feature_error:.3g}"
        )

    logits = model.compute_reference_logits(expected_features)
    logit_error = np.abs(logits - bundle.arrays["reference_logits"]).max()
    max_logit_error = LOGIT_TOLERANCE_STEPS * logit_step
    if not logit_error <= max_logit_error:
        raise ValueError(
            "the network does not reproduce its reference outputs: the error is "
            f"{logit_error:.3g} logits, expected at most {max_logit_error:.3g}"
        )
    return model


def compute_reference_features(front_end: FrontEnd, samples: np.ndarray) -> np.ndarray:
    """Return the features of every complete window of `samples` that contain no NaN.

    `samples` has shape (time, channel), a sample rate of `front_end.rate_hz`, and a channel spacing
    of `REFERENCE_SPACING_M`. The first axis of the result indexes (window, tile) pairs.
    """
    extractor = FeatureExtractor(
        front_end, front_end.rate_hz, samples.shape[1], REFERENCE_SPACING_M
    )
    features = extractor.push(samples).compute_all_features()
    has_missing = np.isnan(features.reshape(len(features), -1)).any(axis=1)
    return features[~has_missing]
