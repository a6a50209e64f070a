"""Test the training and the conversion check of a custom network from `network.module`."""

import numpy as np
import onnxruntime
import pytest

import edge
from edge.core.errors import DataError
from edge.model.bundle import read_bundle
from edge.model.loading import load_float_model
from edge.simulate.tunnel import tunnel_scene
from export.quantise.conversion_check import check_conversion
from export.tasks.registry import load_recipe
from tests.export.checks import run_export
from tests.helpers import detect_alarms, list_alarm_starts

MODULE_SOURCE = """
import torch
from torch import nn

class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).abs()

class Cumulative(nn.Module):
    def forward(self, x):
        return x.cumsum(3)

class SmallNetwork(nn.Module):
    def __init__(self, input_shape, label_count, activation="nn.ReLU", output_count=None):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(input_shape[0], 16, (1, 5)),
            nn.BatchNorm2d(16),
            eval(activation)(),
            nn.Conv2d(16, 16, (1, 5), padding="same", groups=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.head = nn.Linear(16, output_count or label_count)

    def forward(self, x):
        return self.head(self.features(x))
"""


@pytest.fixture
def module_override(tmp_path):
    """The recipe override that selects the network in `MODULE_SOURCE`."""
    (tmp_path / "nets.py").write_text(MODULE_SOURCE)
    return f"network.module='{tmp_path}/nets.py:SmallNetwork'"


def test_custom_network_trains_on_single_long_recording(tmp_path, module_override, samples):
    scene = tunnel_scene(seed=1, duration_s=600, channels=1)
    np.save(tmp_path / "a.npy", scene.samples())
    rows = "".join(f"a.npy,{event.label},{event.start_s},{event.end_s}\n" for event in scene.truth)
    (tmp_path / "labels.csv").write_text(f"file,label,start_s,end_s\n{rows}")

    result = run_export(
        "teresnet-paper",
        "--data=.",
        "--rate=4000",
        "--out=custom.dasedge",
        f"--set={module_override}",
        "--set=training={epochs=8,learning_rate=0.01,validation_groups=['a.npy from 0 s']}",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr

    bundle_path = tmp_path / "custom.dasedge"
    model = edge.load_model(bundle_path)
    assert len(model.manifest.trained_on.training_groups) == 4
    assert model.manifest.quality["validation_recall"] > 0.8
    assert len(list_alarm_starts(detect_alarms(model, samples))) >= 2
    assert (tmp_path / "custom.tflite").read_bytes() == read_bundle(bundle_path).tflite
    assert "per sensor per day" in (tmp_path / "custom.html").read_text().lower()

    # The ONNX graph takes channels-first input, and must agree with the int8 model.
    features = edge.score_windows(model, samples[:999], 4000, features=True).features[0]
    session = onnxruntime.InferenceSession(tmp_path / "custom.onnx")
    (onnx_logits,) = session.run(None, {"features": features[:1, None].transpose(0, 3, 1, 2)})
    assert onnx_logits == pytest.approx(model.compute_logits(features)[:1], abs=1)
    float_logits = load_float_model(model.bundle).compute_logits(features)
    assert onnx_logits == pytest.approx(float_logits[:1], abs=1e-3)


@pytest.mark.parametrize(
    ("recipe_name", "arguments", "expected_pattern"),
    [
        (
            "teresnet-paper",
            "{activation='Spectrum'}",
            r"layer features.2 \(Spectrum\) cannot be converted",
        ),
        ("teresnet-paper", "{output_count=3}", r"logits with shape \(window, 1\)"),
        ("wpd-paper", "{depth=3}", "unexpected keyword argument 'depth'"),
        ("tunnel", "{}", r"expected \(line, output, cell, hop\)"),
        (
            "teresnet-paper",
            "{activation='Cumulative'}",
            r"^layer features.2 \(Cumulative\) cannot be converted to TFLite: .* CumSum",
        ),
    ],
)
def test_unsupported_network_is_rejected_before_training(
    module_override, recipe_name, arguments, expected_pattern
):
    with pytest.raises(DataError, match=expected_pattern):
        recipe = load_recipe(recipe_name, [module_override, f"network.arguments={arguments}"])
        check_conversion(recipe.new_network(), recipe.front_end.feature_shape)
