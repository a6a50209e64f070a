"""Tests the wavelet paper's band ranking and prefilter.

The statistics and the prefilter's logits are computed in numpy, so they are compared with SciPy and
scikit-learn.
"""

import numpy as np
import pytest
import scipy.spatial
import scipy.stats
from click.testing import CliRunner

from calibration.command import main
from calibration.wpd import prefilter
from calibration.wpd.bands import compute_jensen_shannon_divergence, compute_psnr_db
from tests.helpers import parse_records, run_command


def test_psnr_of_a_two_level_image_is_the_papers_lower_bound():
    assert compute_psnr_db(np.tile([0.0, 1.0], (1, 50, 50))) == pytest.approx(6.02, abs=0.01)


def test_jensen_shannon_divergence_matches_scipy():
    values = np.arange(160.0)
    shifted_values = values + 80
    bin_edges = np.quantile([values, shifted_values], np.linspace(0, 1, 17))
    histograms = [np.histogram(sample, bin_edges)[0] for sample in (values, shifted_values)]
    expected = scipy.spatial.distance.jensenshannon(*histograms, base=2) ** 2

    assert compute_jensen_shannon_divergence(values, shifted_values) == pytest.approx(expected)
    assert compute_jensen_shannon_divergence(values, values) == 0
    assert compute_jensen_shannon_divergence(values, values + 999) == 1


def simulate_band_stds(seed):
    """Return standard deviations, (tile, band), and which tiles have the target in bands 2 to 4."""
    rng = np.random.default_rng(seed)
    is_target = rng.random(600) < 0.2
    band_stds = rng.lognormal(0, 0.2, (600, 10))
    band_stds[is_target, 2:5] *= 1.8
    return band_stds, is_target


def test_numpy_prefilter_matches_scikit_learn():
    pipeline = prefilter.fit_pipeline(
        simulate_band_stds(seed=0), component_count=8, degree=4, class_weight=800
    )
    band_stds, _ = simulate_band_stds(seed=1)

    logits = prefilter.as_prefilter(pipeline).compute_logits(band_stds)
    np.testing.assert_allclose(logits, pipeline.decision_function(band_stds), atol=1e-8)


def test_grid_search_meets_the_target_recall():
    band_stds, is_target = simulate_band_stds(seed=1)
    fit = prefilter.search_prefilter_grid(
        training=simulate_band_stds(seed=0),
        validation=(band_stds, is_target),
        grid=([1, 3], [1, 2], [1, 100]),
        target_recall=0.98,
    )

    has_passed = fit.prefilter.compute_logits(band_stds) > 0
    assert has_passed[is_target].mean() == fit.recall
    assert fit.recall >= 0.98
    assert 1 - has_passed.mean() == pytest.approx(fit.drop_rate)
    assert fit.drop_rate > 0.6


def test_bands_ranks_the_target_band_first_and_excludes_leakage_bands(tmp_path):
    rng = np.random.default_rng(0)
    time_s = np.arange(6400) / 1000
    # 35.2 Hz is the centre of band 4.
    tone_burst = np.sin(2 * np.pi * 35.2 * time_s) * np.exp(-(((time_s - 3) / 0.15) ** 2))
    label_rows = ["file,label"]
    for tile_index in range(12):
        is_target = tile_index % 2 == 1
        tile = rng.standard_normal((6400, 16))
        if is_target:
            tile[:, 8] += 5 * tone_burst
        np.save(tmp_path / f"{tile_index}.npy", tile)
        label_rows.append(f"{tile_index}.npy,{'Dig' if is_target else 'noise'}")
    (tmp_path / "labels.csv").write_text("\n".join(label_rows))
    arguments = ["bands", "--data", tmp_path, "--rate=1000"]
    plot_path = tmp_path / "a.png"

    result = run_command(
        "edge-calibrate", *arguments, "--target=dig", "--json", "--plot", plot_path
    )
    bands = parse_records(result.stdout)
    assert bands[0]["band"] == 4
    assert bands[0]["divergence"] == pytest.approx(1)
    assert [band["band"] for band in bands if band["rank"] is None] == [60, 61, 62, 63]
    assert plot_path.stat().st_size > 10_000

    # No tile has the default target label, which is "digging".
    assert "the labels are dig, noise" in run_command("edge-calibrate", *arguments).stderr


def test_bands_above_the_nyquist_frequency_of_upsampled_files_have_no_rank(tmp_path):
    rng = np.random.default_rng(0)
    for label in ("digging", "background"):
        (tmp_path / label).mkdir()
        np.save(tmp_path / label / "a.npy", rng.standard_normal((1600, 16)))

    result = CliRunner().invoke(main, ["bands", "--data", str(tmp_path), "--rate=250", "--json"])

    # The Nyquist frequency of 125 Hz is the upper edge of band 15.
    bands = parse_records(result.stdout)
    assert sorted(band["band"] for band in bands if band["rank"]) == list(range(16))
    assert [band["exclusion"] for band in bands] == [None] * 16 + ["above Nyquist"] * 48
