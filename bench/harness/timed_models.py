"""Load a model to benchmark, from either a trained bundle or a timing bundle.

A timing bundle contains a recipe's untrained int8 and float32 graphs. Their outputs are
meaningless, but they let a board time the network without training it or installing PyTorch.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from edge import Model, load_model
from edge.core.errors import BundleError
from edge.model.bundle import Bundle, read_bundle
from edge.model.loading import (
    StreamingModel,
    WindowedModel,
    find_bundle,
    list_shipped_models,
    load_float_model,
)
from edge.model.manifest import TIMING_FORMAT
from edge.model.network import Network
from export.quantise.graph_counts import GraphCounts, count_flops_and_weights

TIMING_DIRECTORY = Path(__file__).parent.parent / "timing"
PAPER_RECIPES = ("teresnet-paper", "wpd-paper", "aecnn-paper")
# This is a key of a timing bundle's `arrays`.
ONNX_PARAMETERS_KEY = "onnx_parameters"


@dataclass(frozen=True)
class TimedModel:
    """A loaded model, with the additional data that the benchmarks need."""

    name: str
    """The name or path that was passed to `load_timed_model`."""
    model: Model
    graph_counts: GraphCounts
    timing_bundle: Bundle | None
    """The timing bundle of the model's recipe, or None for a user's model."""

    @property
    def is_user_model(self) -> bool:
        """Whether `model` is neither a shipped model nor one of `PAPER_RECIPES`."""
        return self.timing_bundle is None

    @cached_property
    def float_model(self) -> Model | None:
        """The float32 network in the model's own bundle, or None if there is none."""
        if self.model.bundle is None:
            return None
        try:
            float_model = load_float_model(self.model.bundle)
            if isinstance(float_model, StreamingModel):
                # A stateful graph is not parsed until a stream is opened.
                float_model.open_stream(1, None)
        except (RuntimeError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise BundleError(f"{self.name}: the float graph is invalid: {reason}") from error
        return float_model

    @property
    def is_trained(self) -> bool:
        """Whether `model` was loaded from a trained bundle, and not from a timing bundle."""
        return self.model.manifest.format != TIMING_FORMAT


@cache
def load_timed_model(name: str) -> TimedModel:
    """Load `name`, which is a shipped model's name, one of `PAPER_RECIPES`, or a bundle's path."""
    timing_bundle: Bundle | None
    if name in PAPER_RECIPES:
        timing_bundle = _read_timing_bundle(name)
        tflite = timing_bundle.tflite
        model: Model = WindowedModel(
            manifest=timing_bundle.manifest, compute_logits=Network(tflite).compute_logits
        )
    else:
        model = load_model(name)
        assert model.bundle is not None
        tflite = model.bundle.tflite
        shipped_name = _find_shipped_name(model.bundle)
        timing_bundle = _read_timing_bundle(shipped_name) if shipped_name else None

    return TimedModel(
        name=name,
        model=model,
        graph_counts=count_flops_and_weights(tflite),
        timing_bundle=timing_bundle,
    )


def _read_timing_bundle(recipe_name: str) -> Bundle:
    return read_bundle(TIMING_DIRECTORY / f"{recipe_name}.timing", TIMING_FORMAT)


def _find_shipped_name(bundle: Bundle) -> str | None:
    """Return the name of the shipped model that has the manifest and network of `bundle`."""
    for name in list_shipped_models():
        if read_bundle(find_bundle(name)).digest == bundle.digest:
            return name
    return None
