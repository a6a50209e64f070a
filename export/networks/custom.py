"""Load the PyTorch module that a recipe names in `network.module`, and adapt it for training.

Loading the module executes the user's code.
"""

import importlib
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import field
from torch import Tensor, nn

from calibration.data.labels import BACKGROUND
from edge.core.errors import DataError
from edge.core.settings import Settings
from export.networks.layers import as_network_input


class CustomNetworkSettings(Settings, frozen=True, kw_only=True):
    """The location and constructor arguments of a user's network class."""

    module: str
    """The class, as "file.py:Class" or "package.module:Class"."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Additional keyword arguments for the constructor."""
    directory: str = field(name="folder")
    """The directory against which a relative file or a module name is resolved."""


class CustomNetwork(nn.Module):
    """A wrapper that gives a user's module the interface of `Classifier`.

    The user's module is the `body`, so its logits also serve as the embedding.

    Args:
        settings: The class to instantiate, and its arguments.
        feature_shape: The shape of one window's features, with the channels last.
        label_matrix: The result of `build_label_matrix`.
        has_background: Whether there is a background class.

    Raises:
        DataError: The module fails to load or run, has no parameters, or has the wrong output
            shape.
    """

    def __init__(
        self,
        settings: CustomNetworkSettings,
        feature_shape: tuple[int, ...],
        label_matrix: np.ndarray,
        has_background: bool,
    ) -> None:
        super().__init__()
        self.has_background = has_background
        self._label_matrix = label_matrix
        output_count = len(label_matrix)

        self.body = create_module(settings, feature_shape, output_count)
        with translate_module_errors(settings), torch.no_grad():
            example_input = as_network_input(torch.zeros(2, *feature_shape))
            output_shape = tuple(self.body.eval()(example_input).shape)
            if output_shape not in ((2, output_count), (2, output_count, 1, 1)):
                raise DataError(
                    f"it returned shape {output_shape} for 2 windows; expected logits with shape "
                    f"(window, {output_count})"
                )

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (window, channel, height, width), to one logit per window and label."""
        return self.compute_label_logits(self.body(x))

    def compute_label_logits(self, outputs: Tensor) -> Tensor:
        """Map the module's `outputs` to each label's logit, relative to the reference class."""
        if np.array_equal(self._label_matrix, np.eye(len(self._label_matrix))):
            return outputs
        return outputs.flatten(1) @ torch.from_numpy(self._label_matrix).to(outputs.device)


def build_label_matrix(
    output_classes: Sequence[str], targets: Sequence[str], has_background: bool
) -> np.ndarray:
    """Return the matrix, (output, target), that maps a network's outputs to the targets' logits.

    The logits are relative to the background's output, or to zero if the network has no such
    output. If there is no background class, they are relative to their mean.

    Raises:
        DataError: `output_classes` does not list each target exactly once.
    """
    names = [name.casefold() for name in output_classes]
    if sorted(names) not in (sorted(targets), sorted([BACKGROUND, *targets])):
        raise DataError(
            f"output_classes is {names!s:.200}; expected each of {list(targets)!s:.200} once, and "
            f"optionally {BACKGROUND}"
        )
    matrix = np.equal.outer(names, list(targets)).astype(np.float32)
    if BACKGROUND in names:
        matrix[names.index(BACKGROUND)] = -1
    elif not has_background:
        matrix -= 1 / len(names)
    return matrix


@contextmanager
def translate_module_errors(settings: CustomNetworkSettings) -> Iterator[None]:
    """Convert any exception from the user's code to a `DataError` that names the module."""
    try:
        yield
    except Exception as error:
        type_name = "" if isinstance(error, DataError) else f"{type(error).__name__}: "
        raise DataError(f"network.module {settings.module}: {type_name}{error}") from error


def create_module(
    settings: CustomNetworkSettings, feature_shape: tuple[int, ...], output_count: int
) -> nn.Module:
    """Instantiate the user's class for features whose channels-last shape is `feature_shape`.

    Raises:
        DataError: The class fails to load or to construct, or has no parameters.
    """
    input_shape = tuple(as_network_input(torch.zeros(1, *feature_shape)).shape[1:])
    with translate_module_errors(settings):
        module = _load_network_class(settings)(input_shape, output_count, **settings.arguments)
        if not list(module.parameters()):
            raise DataError("it has no parameters; expected at least one")
    return module


def _load_network_class(settings: CustomNetworkSettings) -> Any:
    """Execute the file or import the module in `settings.module`, and return the named class."""
    file_or_module, _, class_name = settings.module.rpartition(":")
    if not file_or_module:
        raise ValueError('expected "file.py:Class" or "package.module:Class"')

    # Extend the import path, so that the user's code can import the modules in its directory.
    path = Path(settings.directory, file_or_module)
    import_directory = str(path.parent)
    if import_directory not in sys.path:
        sys.path.append(import_directory)

    if path.suffix == ".py":
        return runpy.run_path(str(path))[class_name]
    return getattr(importlib.import_module(file_or_module), class_name)
