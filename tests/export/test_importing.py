"""Tests `--weights` and `--onnx`, and the recovery of a training run whose conversion fails."""

import os

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import edge
from edge.core.errors import DataError
from export.importing import NetworkFile, load_trained_network
from export.networks.layers import as_network_input, compute_float_logits
from export.quantise.convert import ConversionError, to_onnx
from export.tasks.registry import load_recipe
from tests.export.checks import run_export

TONES_HZ = {"high": 300, "low": 100}


class SequenceNetwork(nn.Module):
    def __init__(self, input_shape, output_count):
        super().__init__()
        self.embedding = nn.Conv1d(input_shape[0] * input_shape[1], 8, 12, stride=12)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.head = nn.Linear(8, output_count)

    def forward(self, x):
        x = self.attention(self.embedding(x.flatten(1, 2)).transpose(1, 2))
        return self.head(self.lstm(self.gru(x)[0])[0][:, -1])


class CommandInjection:
    def __reduce__(self):
        return os.mkdir, ("executed",)


MODULE_OVERRIDE = f"network.module='{__file__}:SequenceNetwork'"
RECIPE = load_recipe("events", [MODULE_OVERRIDE, "targets=['a', 'b']"])
FEATURES = np.random.default_rng(0).standard_normal((4, *RECIPE.front_end.feature_shape), "f4")
INPUTS = as_network_input(torch.from_numpy(FEATURES))


def load_network(path, recipe=RECIPE):
    file = NetworkFile(path, is_onnx=path.suffix == ".onnx")
    return load_trained_network(file, recipe, recipe.new_network(), has_background=True)[0]


@pytest.mark.parametrize("name", ["a.pt", "checkpoint.pth", "a.safetensors", "a.npz", "a.onnx"])
def test_each_format_gives_logits_relative_to_the_background_output(tmp_path, name):
    module = SequenceNetwork(INPUTS.shape[1:], 3).eval()
    path = tmp_path / name
    if name == "checkpoint.pth":
        torch.save({"epoch": 3, "state_dict": nn.DataParallel(module).state_dict()}, path)
    elif name == "a.safetensors":
        safetensors.torch.save_file(module.state_dict(), path)
    elif name == "a.npz":
        np.savez(path, **module.state_dict())
    elif name == "a.onnx":
        path.write_bytes(to_onnx(nn.Sequential(module, nn.Softmax(1)), {"x": INPUTS[:1]}))
    else:
        torch.save(module.state_dict(), path)

    outputs = module(INPUTS).detach().numpy()
    logits = compute_float_logits(load_network(path), FEATURES)
    np.testing.assert_allclose(logits, outputs[:, 1:] - outputs[:, :1], atol=1e-5)


def test_pickled_code_is_not_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"weight": CommandInjection()}, tmp_path / "a.pt")
    with pytest.raises(DataError, match="could run code"):
        load_network(tmp_path / "a.pt")
    assert not (tmp_path / "executed").exists()


def test_mismatched_files_are_rejected_with_their_cause(tmp_path):
    torch.save(SequenceNetwork(INPUTS.shape[1:], 5).state_dict(), tmp_path / "a.pt")
    with pytest.raises(DataError, match=r"head.weight has shape \(5, 8\); expected \(2, 8\)"):
        load_network(tmp_path / "a.pt")
    (tmp_path / "a.onnx").write_bytes(to_onnx(nn.Linear(3, 2), {"x": torch.zeros(1, 3)}))
    with pytest.raises(DataError, match=r"has shape \(1, 3\); expected one input"):
        load_network(tmp_path / "a.onnx")
    (tmp_path / "a.onnx").write_text("not a graph")
    with pytest.raises(DataError, match="not a usable ONNX graph"):
        load_network(tmp_path / "a.onnx")


def test_training_survives_a_failed_conversion_and_is_exported_from_its_weights(
    tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    times_s = np.arange(1000)[:, None] / 1000
    for label, tone_hz in TONES_HZ.items():
        (tmp_path / "data" / label).mkdir(parents=True)
        for index in range(20):
            tone = 30 * np.sin(2 * np.pi * tone_hz * times_s) * (times_s > rng.uniform(0.2, 0.5))
            np.save(tmp_path / "data" / label / f"{index}.npy", tone + rng.normal(size=(1000, 2)))
    monkeypatch.chdir(tmp_path)
    arguments = ["events", "--data=data", "--rate=1000", f"--set={MODULE_OVERRIDE}"]
    arguments += ["--set=training={epochs=12,examples_per_epoch=512,learning_rate=0.02}"]
    arguments += ["--out=a.dasedge"]

    def fail_conversion(*_arguments, **_options):
        raise ConversionError("layer gru (GRU) cannot be converted")

    with monkeypatch.context() as patch:
        patch.setattr("export.tasks.base.check_conversion", lambda *_: None)
        patch.setattr("export.build.to_tflite", fail_conversion)
        assert "add --weights a.weights.pt" in run_export(*arguments).stderr
    # The data has no background, so simulated noise is added. It must be scored separately.
    scores_text = (tmp_path / "a.scores.txt").read_text()
    assert "validation (real), float: accuracy 100.00% on 8 examples" in scores_text
    assert "validation (simulated), float" in scores_text

    result = run_export(
        *arguments, "--weights=a.weights.pt", "--set=output_classes=['low', 'high']"
    )
    assert "output_classes=['high', 'low']" in result.stderr

    result = run_export(*arguments, "--weights=a.weights.pt")
    assert result.returncode == 0, result.stderr
    assert "validation (real), int8:  accuracy 100.00% on 8 examples" in result.stderr
    alarms = edge.scan_recording("a.dasedge", np.load("data/low/0.npy"), rate_hz=1000)
    assert {alarm.label for alarm in alarms} == {"low"}
    assert "Learning curves" not in (tmp_path / "a.html").read_text()
