"""Tests the validation of recipes, and the settings that `load_recipe` derives from others."""

import pytest

from edge.core.errors import DataError
from export.tasks.registry import RECIPE_DIRECTORY, TASK_TYPES_BY_KIND, load_recipe


@pytest.mark.parametrize(
    ("training_overrides", "expected_epochs"),
    [(["epochs=3"], 3), (["epochs=3", "site_epochs=2"], 2)],
)
def test_epochs_override_applies_to_fine_tuning_unless_site_epochs_is_set(
    training_overrides, expected_epochs
):
    recipe = load_recipe("perimeter", [f"training.{override}" for override in training_overrides])
    assert recipe.training.with_fine_tuning_schedule().epochs == expected_epochs


def test_wpd_recipe_ranks_bands_unless_they_are_specified():
    assert load_recipe("wpd-paper").training.ranks_bands
    assert not load_recipe("wpd-paper", ["front_end.bands=[2,4]"]).training.ranks_bands


@pytest.mark.parametrize("kind", ["no-such-kind", "log-bands", "packet-levels"])
def test_unknown_front_end_kind_error_lists_valid_kinds(kind):
    """The runtime opens `log-bands` and `packet-levels` bundles, but no task trains them."""
    with pytest.raises(DataError, match=r"front_end\.kind must be one of") as exception_info:
        load_recipe("tunnel", [f"front_end.kind='{kind}'"])

    message = str(exception_info.value)
    assert f"got '{kind}'" in message
    for valid_kind in TASK_TYPES_BY_KIND:
        assert valid_kind in message


def test_recipe_copied_from_an_earlier_design_keeps_its_site_epochs(tmp_path):
    recipe_text = (RECIPE_DIRECTORY / "perimeter.toml").read_text()
    recipe_text = recipe_text.replace("screens_all_channels = true", "")
    recipe_path = tmp_path / "copy.toml"
    recipe_path.write_text(recipe_text.replace("\nepochs =", "\nepochs = 100 #"))

    training = load_recipe(str(recipe_path)).training
    assert (training.epochs, training.site_epochs) == (100, 12)
