"""Round a network's weights to the int8 grid in a way that minimises the change in its outputs.

The TFLite converter rounds each weight independently. Adjacent inputs are correlated and rarely
have zero mean, so those rounding errors accumulate. This module rounds the weights in sequence, and
compensates for each error in the remaining weights and the bias. The method is from Frantar et al.,
"GPTQ", 2022.
"""

import copy
import math
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from export.networks.layers import compute_float_logits

MAX_INT8_LEVEL = 127
# The maximum number of calibration windows from which the input moments are computed.
MAX_WINDOWS = 128
# The regularisation that is added to the diagonal of the moments, relative to the diagonal's mean.
# It limits compensation along input directions that the calibration windows happen not to contain.
DAMPING = 0.001


@torch.no_grad()
def with_rounded_weights(network: nn.Module, features: np.ndarray) -> nn.Module:
    """Return `network`, or a copy of it whose convolution weights lie on the int8 grid.

    `features` holds channels-last calibration inputs. The weights remain float32, and each rounded
    convolution gains a bias if it had none. Folding a batch norm scales whole output channels, so
    the converter derives the same grid afterwards.
    """
    if not any(map(_is_plain_convolution, network.modules())):
        return network
    rounded_network = copy.deepcopy(network)
    for layer, moments in _compute_input_moments(rounded_network, features).items():
        bias = torch.zeros(layer.out_channels) if layer.bias is None else layer.bias
        rows = torch.column_stack([layer.weight.flatten(1), bias]).double()
        _round_rows(rows, moments)
        layer.weight.copy_(rows[:, :-1].reshape(layer.weight.shape))
        layer.bias = nn.Parameter(rows[:, -1].float())
    return rounded_network


def _compute_input_moments(network: nn.Module, features: np.ndarray) -> dict[nn.Conv2d, Tensor]:
    """Return the sum of the outer products of the input patches, for each plain convolution.

    Each patch has a constant 1 appended, which is the input that corresponds to the bias.
    """
    moments_by_layer: dict[nn.Conv2d, Tensor] = {}

    def accumulate_moments(layer: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        assert not isinstance(layer.padding, str)
        patches = nn.functional.unfold(
            inputs[0],
            kernel_size=layer.kernel_size,
            dilation=layer.dilation,
            padding=layer.padding,
            stride=layer.stride,
        )
        patches = patches.transpose(1, 2).flatten(0, 1)
        patches = nn.functional.pad(patches, (0, 1), value=1)
        moments_by_layer[layer] = (patches.T @ patches).double() + moments_by_layer.get(layer, 0)

    layers = [layer for layer in network.modules() if _is_plain_convolution(layer)]
    hooks = [layer.register_forward_pre_hook(accumulate_moments) for layer in layers]
    window_stride = math.ceil(len(features) / MAX_WINDOWS)
    compute_float_logits(network, features[::window_stride])
    for hook in hooks:
        hook.remove()
    return moments_by_layer


def _is_plain_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Return whether this module can round `layer`. The converter rounds all other layers."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return (
        layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    )


def _round_rows(rows: Tensor, moments: Tensor) -> None:
    """Round each output channel's weights to its int8 grid, in place.

    Args:
        rows: The parameters, with shape (output channel, weight + 1). The last column is the bias,
            which absorbs errors and is not rounded.
        moments: The layer's input moments, with shape (weight + 1, weight + 1).
    """
    peaks, peak_columns = rows[:, :-1].abs().max(dim=1)
    quantisation_steps = peaks.clamp(min=torch.finfo(torch.float32).tiny) / MAX_INT8_LEVEL

    damped_moments = moments + DAMPING * moments.diagonal().mean() * torch.eye(len(moments))
    # Row n of this factor distributes the rounding error of column n over the later columns.
    cholesky_factor = torch.linalg.cholesky(damped_moments.inverse(), upper=True)

    for column in range(len(moments) - 1):
        levels = (rows[:, column] / quantisation_steps).round()
        levels = levels.clamp(-MAX_INT8_LEVEL, MAX_INT8_LEVEL)
        # The converter derives its step from each row's largest weight, so that weight must remain
        # at full scale.
        levels = torch.where(peak_columns == column, levels.sign() * MAX_INT8_LEVEL, levels)
        errors = (rows[:, column] - levels * quantisation_steps) / cholesky_factor[column, column]
        rows[:, column:] -= torch.outer(errors, cholesky_factor[column, column:])
