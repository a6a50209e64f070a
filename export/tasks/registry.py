"""Loads and validates recipes, and maps each front-end kind to the task that trains it.

A new kind of model is registered in `TASK_TYPES_BY_KIND`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import pywt

from edge.core.errors import DataError
from edge.core.files import read_toml
from edge.core.settings import merge_tables
from export.recipe import MixedTraining, Recipe, TrainingSettings
from export.tasks.aecnn import AecnnTask
from export.tasks.base import Task
from export.tasks.events import EventsTask
from export.tasks.perimeter.task import PerimeterTask
from export.tasks.teresnet import TeresnetTask
from export.tasks.tunnel.task import TunnelTask
from export.tasks.wpd import WpdTask

RECIPE_DIRECTORY = Path(__file__).parent.parent / "recipes"
MAX_RECIPE_BYTES = 1 << 20
TASK_TYPES_BY_KIND: dict[str, type[Task]] = {
    "sensor-levels": TunnelTask,
    "cell-levels": PerimeterTask,
    "stacked-bands": EventsTask,
    "window-stft": TeresnetTask,
    "wavelet-tiles": WpdTask,
    "stacked-stft": AecnnTask,
}


def load_recipe(name_or_path: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe, apply `overrides` to it, and validate the result.

    Args:
        name_or_path: The name of a shipped recipe, or the path of a TOML file.
        overrides: Lines of TOML, such as "network.dilations=[1,1,1]". Later lines take precedence.

    Returns:
        An instance of the `Recipe` subclass for the front end's kind. Its targets are case-folded
        and deduplicated.

    Raises:
        DataError: The recipe does not exist, or it or an override is invalid.
    """
    path = _find_recipe_path(name_or_path)

    error_prefix = str(path)
    try:
        settings: dict[str, Any] = {"name": path.stem} | read_toml(path, MAX_RECIPE_BYTES)
        override_settings: dict[str, Any] = {}
        for override in overrides:
            error_prefix = f"--set {override}"
            merge_tables(override_settings, msgspec.toml.decode(override))
        merge_tables(settings, override_settings)

        error_prefix = f"recipe {name_or_path}"
        recipe = _build_recipe(settings, override_settings, path.parent)
    except (ValueError, msgspec.DecodeError) as error:
        raise DataError(f"{error_prefix}: {error}") from error

    targets = tuple(dict.fromkeys(target.casefold() for target in recipe.targets))
    return msgspec.structs.replace(recipe, targets=targets)


def get_task_type(recipe: Recipe) -> type[Task]:
    """Return the `Task` subclass that trains `recipe`."""
    return TASK_TYPES_BY_KIND[str(recipe.front_end.__struct_config__.tag)]


def _find_recipe_path(name_or_path: str) -> Path:
    """Return a recipe's path. A shipped recipe takes precedence over a file of the same name."""
    shipped_paths = {path.stem: path for path in RECIPE_DIRECTORY.glob("*.toml")}
    path = shipped_paths.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        shipped_names = ", ".join(sorted(shipped_paths))
        raise DataError(f"{name_or_path}: no such recipe file or shipped recipe ({shipped_names})")
    return path


def _build_recipe(
    settings: dict[str, Any], override_settings: dict[str, Any], recipe_directory: Path
) -> Recipe:
    """Add the derived keys to `settings`, which includes `override_settings`, and validate it."""
    front_end = msgspec.convert(settings.get("front_end"), dict[str, Any])
    kind = str(front_end.get("kind"))
    if "kind" in front_end and kind not in TASK_TYPES_BY_KIND:
        valid_kinds = ", ".join(sorted(TASK_TYPES_BY_KIND))
        raise ValueError(f"front_end.kind must be one of {valid_kinds}; got {kind!r:.80}")
    # A recipe that omits `kind` is validated as `window-stft`.
    recipe_type = TASK_TYPES_BY_KIND.get(kind, TeresnetTask).recipe_type

    if "wavelet" in front_end:
        wavelet = pywt.Wavelet(str(front_end["wavelet"]))
        settings["front_end"]["taps"] = [wavelet.dec_lo, wavelet.dec_hi]

    # A module path from `--set` is relative to the working directory, and not to the recipe.
    is_module_overridden = "module" in override_settings.get("network", ())
    module_directory = Path() if is_module_overridden else recipe_directory
    _extract_custom_network(settings, module_directory)

    recipe_type.fill_defaults(settings)
    recipe = msgspec.convert(settings, recipe_type)
    training = _resolve_site_epochs(recipe.training, settings, override_settings)
    return msgspec.structs.replace(recipe, training=training)


def _read_shipped_settings(front_end: dict[str, Any]) -> dict[str, Any]:
    """Return the shipped recipe that has the design of `front_end`, or an empty table."""
    design_keys = ("kind", "screens_all_channels")
    for path in RECIPE_DIRECTORY.glob("*.toml"):
        settings = read_toml(path, MAX_RECIPE_BYTES)
        if all(
            settings["front_end"].get(key) == (front_end.get(key) or None) for key in design_keys
        ):
            return settings
    return {}


def _extract_custom_network(settings: dict[str, Any], module_directory: Path) -> None:
    """Move `network.module` and `network.arguments` to the `own_network` table of `settings`.

    A custom network replaces the recipe's layers, so the other `network` keys become optional.
    They default to the values of the shipped recipe with the same front end.
    """
    network = settings.get("network")
    if not (isinstance(network, dict) and "module" in network):
        return

    custom_network = {key: network.pop(key) for key in ("module", "arguments") if key in network}
    settings["own_network"] = custom_network | {"folder": str(module_directory.absolute())}
    settings["network"] = _read_shipped_settings(settings["front_end"]).get("network", {}) | network


def _resolve_site_epochs(
    training: TrainingSettings,
    settings: dict[str, Any],
    override_settings: dict[str, Any],
) -> TrainingSettings:
    """Copy `epochs` to `site_epochs` if the user set only `epochs`, so that fine-tuning uses it."""
    shipped_training = _read_shipped_settings(settings["front_end"]).get("training", {})

    def is_set_by_user(key: str) -> bool:
        is_overridden = key in override_settings.get("training", ())
        return is_overridden or settings["training"].get(key) != shipped_training.get(key)

    if (
        isinstance(training, MixedTraining)
        and is_set_by_user("epochs")
        and not is_set_by_user("site_epochs")
    ):
        return msgspec.structs.replace(training, site_epochs=training.epochs)
    return training
