"""Tests that a user's causal module streams correctly, in float and in int8."""

import numpy as np
import pytest
import torch
from torch import nn

from edge.core.errors import DataError
from edge.model.stream_network import StreamNetwork
from export.networks.layers import compute_float_logits
from export.networks.onnx_network import load_onnx_step
from export.networks.streaming import compute_streamed_outputs, measure_memory_hops
from export.quantise.convert import to_tflite
from export.quantise.float_layers import list_float_layers
from export.tasks.registry import load_recipe


class SensorNetwork(nn.Module):
    """Has both usual forms of a causal convolution, and then a recurrent layer."""

    def __init__(self, input_shape, output_count, layer="GRU"):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.ConstantPad1d((4, 0), 0),
            nn.Conv1d(input_shape[0] * input_shape[1], 8, 8, stride=4),
            nn.ReLU(),
            nn.Conv1d(8, 8, 3, padding=2),
        )
        self.recurrent = getattr(nn, layer)(8, 8, num_layers=2, batch_first=True)
        self.head = nn.Linear(8, output_count)

    def forward(self, x):
        x = self.encoder(x.flatten(1, 2))[..., :-2]
        return self.head(self.recurrent(x.transpose(1, 2))[0][:, 1::2]).transpose(1, 2)


class LineNetwork(nn.Module):
    def __init__(self, input_shape, output_count, padding=(8, 0), radius=2, is_recurrent=False):
        super().__init__()
        self.encoder = nn.Conv2d(input_shape[0], 8, (2 * radius + 1, 8), (1, 8), (radius, 0))
        self.padding = padding
        self.memory = nn.Conv2d(8, 8, (1, 3), dilation=4)
        self.recurrent = nn.LSTM(8, 8, batch_first=True) if is_recurrent else None
        self.head = nn.Conv2d(8, output_count, 1)

    def forward(self, x):
        x = self.encoder(x).relu()
        x = x + self.memory(nn.functional.pad(x, self.padding))
        if self.recurrent:
            line_count, _, cell_count, hop_count = x.shape
            x, _ = self.recurrent(x.permute(0, 2, 3, 1).flatten(0, 1))
            x = x.reshape(line_count, cell_count, hop_count, -1).permute(0, 3, 1, 2)
        return self.head(x)


def create_network(recipe_name, arguments="{}"):
    torch.manual_seed(0)
    class_name = "SensorNetwork" if recipe_name == "tunnel" else "LineNetwork"
    override = f"network={{module='{__file__}:{class_name}', arguments={arguments}}}"
    recipe = load_recipe(recipe_name, [override])
    return recipe.new_network(), recipe.front_end.feature_shape


def draw_strips(line_count, cell_count, feature_shape):
    shape = (line_count, cell_count, 20 * feature_shape[1], feature_shape[2])
    return np.random.default_rng(cell_count).standard_normal(shape, np.float32)


@pytest.mark.parametrize("layer", ["GRU", "LSTM", "RNN"])
def test_stream_of_hops_matches_the_whole_strip(layer):
    network, feature_shape = create_network("tunnel", f"{{layer='{layer}'}}")
    strips = torch.from_numpy(draw_strips(3, feature_shape[0], feature_shape)).permute(0, 3, 1, 2)
    torch.testing.assert_close(compute_streamed_outputs(network, strips), network(strips))


def test_memory_of_a_convolutional_network_is_its_padding():
    assert measure_memory_hops(*create_network("perimeter")) == 8


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [("{padding=[7, 1]}", "expected a causal module"), ("{radius=13}", "at most 25 cells")],
)
def test_module_that_reads_the_future_or_distant_cells_is_rejected(arguments, expected_text):
    with pytest.raises(DataError, match=expected_text):
        create_network("perimeter", arguments)


@pytest.mark.parametrize(
    ("recipe_name", "arguments", "float_operators"),
    [("tunnel", "{}", ()), ("perimeter", "{is_recurrent=true}", {"LSTM"})],
)
def test_converted_graphs_run_on_another_number_of_lines_and_cells(
    tmp_path, recipe_name, arguments, float_operators
):
    network, feature_shape = create_network(recipe_name, arguments)
    is_line = recipe_name == "perimeter"
    calibration_strips = draw_strips(16, 48 if is_line else feature_shape[0], feature_shape)
    graphs = to_tflite(network, calibration_strips, None, is_line, float_operators)
    descriptions = [item.description for item in list_float_layers(graphs.int8, graphs.node_layers)]
    assert ("layer recurrent (LSTM)" in descriptions) == bool(descriptions) == is_line

    cell_count = 70 if is_line else None
    strips = draw_strips(3, cell_count or feature_shape[0], feature_shape)
    expected = compute_float_logits(network, strips)
    stream = StreamNetwork(graphs.int8, network.lags_hops, 3, cell_count)
    outputs = np.stack([stream(hop) for hop in np.split(strips, 20, axis=2)], axis=2)
    assert np.abs(outputs.reshape(3, -1) - expected).mean() < 0.05 * expected.std()

    (tmp_path / "step.onnx").write_bytes(graphs.onnx)
    imported = load_onnx_step(tmp_path / "step.onnx", feature_shape, outputs.shape[-1], is_line)
    np.testing.assert_allclose(compute_float_logits(imported, strips), expected, atol=1e-4)
