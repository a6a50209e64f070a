"""Test the synthesis of `perimeter` strips, and the public recordings that it can include."""

import numpy as np
import pytest

from edge.core.errors import DataError
from export.tasks.perimeter import public_recordings
from export.tasks.perimeter.backgrounds import simulate_backgrounds
from export.tasks.perimeter.examples import Backgrounds, LineStripSampler
from export.tasks.perimeter.source_powers import SOURCE_CELLS, simulate_source_powers
from export.tasks.perimeter.strips import build_batch
from export.tasks.registry import load_recipe

RECIPE = load_recipe("perimeter")
# These settings apply when a bundle of format 3 is fine-tuned.
FORMAT_3_OVERRIDES = [
    "front_end.screens_all_channels=false",
    "front_end.accumulates_evidence=false",
]


@pytest.mark.parametrize(
    ("overrides", "feature_count", "output_count"), [([], 12, 9), (FORMAT_3_OVERRIDES, 8, 6)]
)
def test_strips_have_finite_features_and_a_target_for_each_output(
    overrides, feature_count, output_count
):
    front_end = load_recipe("perimeter", overrides).front_end
    rng = np.random.default_rng(0)
    sources = simulate_source_powers(rng, front_end, source_count=1, cell_m=5)
    backgrounds = Backgrounds(simulate_backgrounds(rng, front_end, site_count=1))
    sampler = LineStripSampler(rng, front_end, RECIPE.targets, sources, backgrounds)

    strips = [sampler.draw_strip() for _ in range(24)]
    features, target_values = build_batch(front_end, RECIPE.targets, strips)
    assert features.shape[-1] == feature_count
    assert np.isfinite(features).all()
    assert target_values.shape[-1] == output_count
    assert (target_values > 0).any(axis=(0, 1, 2)).all()


def test_recorded_sources_peak_near_their_middle_cell(real_data):
    sources = public_recordings.measure_recorded_sources(
        np.random.default_rng(0), RECIPE.front_end, real_data, source_count=1
    )
    assert [source.is_narrow for source in sources] == [False, True, True, True]
    for source in sources:
        assert source.power.sum(axis=(0, 1)).argmax() == pytest.approx(SOURCE_CELLS // 2, abs=2)


def test_railway_records_are_held_out_by_name(tmp_path):
    with pytest.raises(DataError, match=r"no file matches railway/\*\.npy"):
        public_recordings.split_railway_records(tmp_path, ())

    (tmp_path / "railway").mkdir()
    for name in ("1.npy", "2.npy"):
        (tmp_path / "railway" / name).touch()
    training, validation = public_recordings.split_railway_records(tmp_path, ["railway/2"])
    assert list(training) == ["railway/1"]
    assert list(validation) == ["railway/2"]
    with pytest.raises(DataError, match="has 'railway/3'"):
        public_recordings.split_railway_records(tmp_path, ["railway/3"])
