"""Converts every layer that docs/own-network.md lists, and compares it with PyTorch.

One conversion takes seconds, so the layers are parallel branches of one network.
"""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from edge.model.network import create_interpreter, get_quantisation, quantise_tensor
from export.networks.layers import as_network_input
from export.quantise.convert import to_tflite
from export.quantise.float_layers import list_float_layers

# The axes have equal lengths, so that a confusion of two axes changes values instead of shapes.
FEATURE_SHAPE = (6, 6, 6)


class Applied(nn.Module):
    """Calls `function` with the input and any `layers`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def on_sequence(layer, call=lambda layer, x: layer(x)):
    return Applied(lambda x, layer: call(layer, x[:, :, 0]), layer)


def on_recurrent(layer):
    def collect_outputs(layer, x):
        outputs, state = layer(x)
        final_state = torch.cat(state) if isinstance(state, tuple) else state
        return torch.cat([outputs.flatten(1), final_state.transpose(0, 1).flatten(1)], 1)

    return on_sequence(layer, collect_outputs)


def with_statistics(layer):
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def create_layers():
    """Return the test's layers by name. A suffix after an underscore denotes a variant."""
    torch.manual_seed(0)
    activations = [
        nn.GELU(), nn.GLU(1), nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh(),
        nn.LeakyReLU(), nn.LogSoftmax(2), nn.PReLU(6), nn.ReLU(), nn.ReLU6(),
        nn.Sigmoid(), nn.SiLU(), nn.Softmax(1), nn.Softplus(), nn.Tanh(),
    ]  # fmt: skip
    image_layers = [
        nn.Conv2d(6, 4, (3, 2), stride=(2, 1), padding=(1, 0)),
        nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1),
        nn.Linear(6, 5),
        nn.MaxPool2d(3, 2, padding=1, ceil_mode=True),
        nn.AvgPool2d(3, 2, padding=1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveMaxPool2d(1),
        with_statistics(nn.BatchNorm2d(6)),
        nn.GroupNorm(2, 6),
        nn.InstanceNorm2d(6),
        nn.LayerNorm((6, 6)),
        nn.Dropout(),
        nn.Flatten(),
        nn.ReplicationPad2d((2, 0, 0, 1)),
    ]
    sequence_layers = [
        nn.Conv1d(6, 4, 3, dilation=2, padding=2),
        nn.ConvTranspose1d(6, 4, 4, stride=2, padding=1),
        nn.MaxPool1d(2),
        nn.AvgPool1d(4, 3, ceil_mode=True),
        nn.AdaptiveAvgPool1d(2),
        with_statistics(nn.BatchNorm1d(6)),
        nn.TransformerEncoderLayer(6, 2, 16, batch_first=True),
        nn.TransformerEncoder(
            nn.TransformerEncoderLayer(6, 3, 16, 0, "gelu", batch_first=True, norm_first=True),
            num_layers=2,
            enable_nested_tensor=False,
        ),
    ]
    layers = {type(layer).__name__: layer for layer in (*activations, *image_layers)}
    layers |= {type(layer).__name__: on_sequence(layer) for layer in sequence_layers}
    return layers | {
        # The converter may leave a layer in float if it is adjacent to no layer with weights.
        "ReflectionPad2d": nn.Sequential(nn.Linear(6, 6), nn.ReflectionPad2d((1, 2, 0, 1))),
        "Upsample": nn.Sequential(nn.Linear(6, 6), nn.Upsample(scale_factor=2, mode="bilinear")),
        "ZeroPad2d": nn.Sequential(nn.Linear(6, 6), nn.ZeroPad2d((1, 0, 0, 2))),
        "ELU": nn.Sequential(nn.Linear(6, 6), nn.ELU(0.7)),
        "SELU": nn.Sequential(nn.Linear(6, 6), nn.SELU()),
        "Mish": nn.Sequential(nn.Linear(6, 6), nn.Mish()),
        "Conv2d_depthwise": nn.Conv2d(6, 12, 3, padding=2, dilation=2, groups=6),
        "Conv2d_grouped": nn.Conv2d(6, 4, 2, padding="same", groups=2),
        "Conv3d": Applied(lambda x, layer: layer(x[:, None]), nn.Conv3d(1, 2, 3, padding=1)),
        "Upsample_nearest": nn.Upsample(scale_factor=(1, 3)),
        "RNN": on_recurrent(nn.RNN(6, 6, batch_first=True)),
        "GRU": on_recurrent(nn.GRU(6, 6, num_layers=2, batch_first=True)),
        "LSTM": on_recurrent(nn.LSTM(6, 6, bidirectional=True, batch_first=True)),
        "MultiheadAttention": on_sequence(
            nn.MultiheadAttention(6, 2, batch_first=True), lambda layer, x: layer(x, x, x)[0]
        ),
        "_arithmetic": Applied(lambda x: (x - x.mean(1, True)) * x[:, :1] / 3 + x.abs() ** 2),
        "_division": Applied(lambda x: x / (1 + x.square()).sqrt()),
        "_erf": Applied(torch.erf),
        "_einsum": Applied(lambda x: torch.einsum("bcht,bdht->bcd", x, x)),
        "_reductions": Applied(lambda x: x.amax((2, 3)) + x.sum((1, 3)) + x.mean((1, 2))),
        "_shapes": Applied(
            lambda x: torch.stack(x.permute(0, 3, 1, 2).chunk(2, 2), 1).flip(2)[:, :, 1::2, -1]
        ),
    }


class ParallelLayers(nn.ModuleDict):
    def forward(self, x):
        return tuple(layer(x) for layer in self.values())


NETWORK = ParallelLayers(create_layers()).eval()
FEATURES = np.random.default_rng(0).standard_normal((16, *FEATURE_SHAPE), np.float32)


@pytest.fixture(scope="module")
def graphs():
    return to_tflite(NETWORK, FEATURES)


def run_graph(graph):
    """Return the outputs of `graph` for the first example, by the name of the layer."""
    runner = create_interpreter(graph).get_signature_runner()
    inputs = quantise_tensor(FEATURES[:1], runner.get_input_details()["features"])
    outputs = runner(features=inputs)
    results = {}
    for index, name in enumerate(NETWORK):
        scale, zero_point = get_quantisation(runner.get_output_details()[f"output_{index}"])
        results[name] = scale * (outputs[f"output_{index}"].astype(np.float32) - zero_point)
    return results


def test_each_layer_matches_pytorch_in_float_and_in_int8(graphs, subtests):
    float_outputs = run_graph(graphs.float32)
    int8_outputs = run_graph(graphs.int8)
    for name, layer in NETWORK.items():
        with subtests.test(name), torch.no_grad():
            expected = layer(as_network_input(torch.from_numpy(FEATURES))).movedim(1, -1).numpy()
            np.testing.assert_allclose(float_outputs[name], expected[:1], atol=1e-3)
            assert np.abs(int8_outputs[name] - expected[:1]).mean() < 0.06 * expected.std()

    with subtests.test("only the documented layers stay in float"):
        float_layers = list_float_layers(graphs.int8, graphs.node_layers)
        names = {re.search(r"layer (\w+)", layer.description)[1] for layer in float_layers}
        assert names == {"Conv3d", "Mish", "Softplus"}
        assert all(layer.value_count and 0 < layer.time_fraction <= 1 for layer in float_layers)

    with subtests.test("the interpreter of 32-bit boards runs the graph"):
        python = os.environ.get("DASEDGE_TFLITE_RUNTIME_PYTHON")
        if not python:
            pytest.skip("requires DASEDGE_TFLITE_RUNTIME_PYTHON: run the tests with make test")
        program = (
            "import sys; from edge.model.network import create_interpreter; "
            "create_interpreter(sys.stdin.buffer.read())"
        )
        assert subprocess.run([python, "-c", program], input=graphs.int8).returncode == 0


def test_documented_layers_are_the_tested_layers():
    page = (Path(__file__).parents[3] / "docs" / "own-network.md").read_text()
    section = page.partition("## Supported layers")[2].partition("\n## ")[0]
    table = "\n".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`([A-Z]\w+)`", table)) == {name for name in NETWORK if "_" not in name}
