"""Test the STFT-AECNN front end against SciPy, and the sample rates that it accepts."""

import numpy as np
import pytest
import scipy.signal
from msgspec.structs import replace

from edge.core.errors import StreamError
from edge.front_ends.feature_extractor import FeatureExtractor
from edge.model.loading import compute_reference_features
from tests.helpers import load_recipe_front_end


def test_features_match_scipy_spectrograms():
    front_end = load_recipe_front_end("aecnn-paper")
    samples = np.random.default_rng(0).integers(7900, 8100, (10_000, 12)).astype("u2")

    padded_signals = np.pad(samples.T.astype(float), ((0, 0), (49, 49)), "reflect")
    _, _, spectra = scipy.signal.stft(
        padded_signals, fs=1, window="hann", nperseg=198, noverlap=98, boundary=None, padded=False
    )
    # SciPy divides the spectra by the sum of the Hann window, which is 99.
    expected_features = np.log1p(np.abs(spectra) * 99)
    expected_features -= expected_features.min(axis=(1, 2), keepdims=True)
    expected_features /= expected_features.max(axis=(1, 2), keepdims=True)

    (features,) = compute_reference_features(front_end, samples)
    np.testing.assert_allclose(features.transpose(2, 0, 1), expected_features, atol=5e-3)


def test_rate_is_accepted_without_resampling_only_near_the_nominal_rate():
    front_end = replace(load_recipe_front_end("aecnn-paper"), rate_hz=1000, min_rate_hz=500)

    for rate_hz in (500, 2000):
        extractor = FeatureExtractor(front_end, rate_hz, channel_count=12)
        assert extractor.window_input_samples == front_end.window_samples
    with pytest.raises(StreamError, match="too low"):
        FeatureExtractor(front_end, rate_hz=499, channel_count=12)
    with pytest.raises(StreamError, match="expected at most 2000 Hz"):
        FeatureExtractor(front_end, rate_hz=2001, channel_count=12)
