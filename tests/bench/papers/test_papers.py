"""Test that the peers compute the same features as the front ends, and test the verdict rules."""

import numpy as np
import pytest
import torch

from bench.harness.selective_pywt import compute_pywt_bands
from bench.harness.timed_models import load_timed_model
from bench.papers.aecnn import AecnnPeers
from bench.papers.baselines import build_resnet_1d, build_resnet_2d
from bench.papers.claims import UNCHECKABLE, evaluate_claims, load_papers
from bench.papers.teresnet import TeresnetPeers
from calibration.scoring.proportion import Proportion
from edge import load_model
from edge.dsp.packet_tree import decompose_bands
from edge.model.loading import compute_reference_features
from export.networks.layers import count_parameters


@pytest.mark.parametrize("method_name", ["compute_torch_stft", "compute_matrix_stft"])
def test_pytorch_stft_matches_teresnet_front_end(method_name):
    peers = TeresnetPeers()
    windows = np.random.default_rng(0).standard_normal((3, 512)).astype("f4")
    peer_features = getattr(peers, method_name)(torch.from_numpy(windows))
    expected_features = compute_reference_features(peers.front_end, windows.T)
    np.testing.assert_allclose(peer_features, expected_features, atol=1e-4)


def test_pywavelets_bands_match_perimeter_decomposition():
    tile = np.random.default_rng(0).standard_normal((2048, 4)).astype("f4")
    front_end = load_model("perimeter").manifest.front_end
    peer_bands = compute_pywt_bands(tile.T.copy(), front_end.wavelet, 6, front_end.bands)
    expected_bands = decompose_bands(tile, front_end.taps, 6, front_end.bands)
    np.testing.assert_allclose(peer_bands.transpose(1, 2, 0), expected_bands, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "peers_class"), [("teresnet-paper", TeresnetPeers), ("aecnn-paper", AecnnPeers)]
)
def test_scipy_stft_matches_front_end(recipe, peers_class):
    front_end = load_timed_model(recipe).model.manifest.front_end
    signals = np.random.default_rng(0).standard_normal((12, front_end.window_samples)).astype("f4")
    expected_features = compute_reference_features(front_end, signals.T)
    if recipe == "aecnn-paper":
        # The 12 channels form one window, whose axes are (bin, frame, channel).
        expected_features = expected_features[0].transpose(2, 1, 0)

    peer_features = peers_class().compute_scipy_stft(signals)
    np.testing.assert_allclose(peer_features, expected_features, atol=1e-3)


def evaluate_with_metrics(recipe, **metrics):
    """Return the paper's findings by description, given the same `metrics` for every variant."""
    shipped_metrics = {"test_accuracy": 1}
    findings = evaluate_claims(recipe, load_papers()[recipe], lambda _: metrics, shipped_metrics)
    return {finding.what: finding for finding in findings}


def test_only_size_claims_are_evaluated_without_paper_data():
    findings = evaluate_with_metrics("teresnet-paper", parameters=31_545, network_ms=0.001, flops=1)
    assert findings["Parameters"].verdict == "differs"
    assert findings["Accuracy"].verdict == UNCHECKABLE
    assert findings["Accuracy"].shipped_model is None
    assert findings["Time for one window"].verdict == "other hardware"
    assert findings["Change in time relative to LCANet"].paper_recipe is None


@pytest.mark.parametrize(
    ("correct_count", "example_count", "expected_verdict"),
    [(3052, 3084, "differs"), (3081, 3084, "reproduced"), (60, 60, "too few examples")],
)
def test_accuracy_claim_is_evaluated_by_error_rate(correct_count, example_count, expected_verdict):
    """The paper claims an accuracy of 99.94% on 3,084 examples."""
    accuracy = Proportion.from_counts(correct_count, example_count)
    metrics = accuracy.to_metrics("test_best_epoch_accuracy")
    findings = evaluate_with_metrics("aecnn-paper", test_examples=example_count, **metrics)
    assert findings["Accuracy, at the best test epoch"].verdict == expected_verdict


def test_baseline_parameter_counts_match_paper():
    assert count_parameters(build_resnet_1d()) == 3_844_930
    assert count_parameters(build_resnet_2d()) == 11_168_193
