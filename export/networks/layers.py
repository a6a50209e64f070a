"""The layers and inference functions that the networks share.

The layers use only two-dimensional convolutions and no reshape, so that the converted graph accepts
any batch size and runs entirely on XNNPACK.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

IntPair = tuple[int, int]

# The maximum number of feature values in one inference batch. A CPU's batch must fit its cache.
CPU_BATCH_VALUE_COUNT = 1 << 19
GPU_BATCH_VALUE_COUNT = 1 << 24


def build_convolution(
    in_channels: int,
    out_channels: int,
    kernel_size: IntPair,
    stride: IntPair = (1, 1),
    dilation: IntPair = (1, 1),
    padding: IntPair | None = None,
) -> nn.Sequential:
    """Build a convolution without a bias, followed by batch normalisation.

    The parameters are those of `nn.Conv2d`, and each pair is (height, width). The default `padding`
    preserves the input's size for an odd kernel with a stride of 1.
    """
    if padding is None:
        padding = (kernel_size[0] // 2 * dilation[0], kernel_size[1] // 2 * dilation[1])
    convolution = nn.Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        bias=False,
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """A basic ResNet block, which has two convolutions and a shortcut.

    The parameters are those of `build_convolution`. `stride` applies only to the first convolution.
    The shortcut is a 1x1 convolution if the block changes the shape, and an identity otherwise.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair,
        dilation: IntPair = (1, 1),
    ) -> None:
        super().__init__()
        self.first = build_convolution(
            in_channels, out_channels, kernel_size, stride=stride, dilation=dilation
        )
        self.second = build_convolution(out_channels, out_channels, kernel_size, dilation=dilation)

        self.shortcut: nn.Module
        if in_channels == out_channels and stride == (1, 1):
            self.shortcut = nn.Identity()
        else:
            self.shortcut = build_convolution(
                in_channels, out_channels, kernel_size=(1, 1), stride=stride
            )

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to `x`, which has shape (window, channel, height, width)."""
        # PyTorch 2.13 corrupts memory when it computes the gradient of a strided 1x1 convolution
        # whose input is channels-last and has few channels. A channels-first copy avoids that.
        shortcut_input = x.contiguous() if self.training and x.shape[1] < 16 else x
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(shortcut_input))


class PooledClassifier(nn.Module):
    """A convolutional body, followed by global average pooling and a linear head.

    The pooling and the head are applied as one convolution, because a mean would be converted to a
    reshape that fixes the batch size.

    Args:
        body: The layers that compute feature maps.
        feature_shape: The shape of one window's features, with the channels last.
        label_count: The number of logits for each window.
    """

    def __init__(
        self, body: nn.Sequential, feature_shape: tuple[int, ...], label_count: int
    ) -> None:
        super().__init__()
        self.body = body

        with torch.no_grad():
            example_output = body.eval()(as_network_input(torch.zeros(1, *feature_shape)))
        _, channel_count, *feature_map_size = example_output.shape
        self._feature_map_size = feature_map_size
        self.head = nn.Conv2d(channel_count, label_count, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (window, channel, height, width), to logits, (window, label, 1, 1)."""
        map_size = self._feature_map_size
        weight = self.head.weight * torch.full(map_size, 1 / math.prod(map_size), device=x.device)
        return nn.functional.conv2d(self.body(x), weight, self.head.bias)


def as_network_input(features: Tensor) -> Tensor:
    """Return a view of a front end's `features` with shape (window, channel, height, width).

    `features` has shape (window, height, width, channel), or (window, width, channel) for a height
    of 1.
    """
    if features.ndim == 3:
        features = features.unsqueeze(1)
    return features.permute(0, 3, 1, 2)


def run_forward_pass(network: nn.Module, features: Tensor) -> Tensor:
    """Run `network` on channels-last `features`, and return logits, (window, cell * label).

    The logits are in the same order as the output of the TFLite interpreter.
    """
    return network(as_network_input(features)).movedim(1, -1).flatten(1)


def compute_float_logits(network: nn.Module, features: np.ndarray) -> np.ndarray:
    """Apply `run_forward_pass` to `features` in batches, without gradients.

    This leaves `network` in evaluation mode. The result has shape (window, cell * label).
    """
    with torch.inference_mode():
        # An imported ONNX graph has no parameters, and runs on the CPU.
        device = next(network.parameters(), torch.empty(0)).device
        value_count = CPU_BATCH_VALUE_COUNT if device.type == "cpu" else GPU_BATCH_VALUE_COUNT
        batch_size = max(1, value_count // features[0].size)
        batches = torch.from_numpy(features).split(batch_size)
        batch_logits = [run_forward_pass(network.eval(), batch.to(device)) for batch in batches]
        return torch.cat(batch_logits).cpu().numpy()


def count_parameters(network: nn.Module) -> int:
    """Return the number of scalar parameters in `network`, which excludes its buffers."""
    return sum(parameter.numel() for parameter in network.parameters())


def count_flops(network: nn.Module, feature_shape: tuple[int, ...]) -> int:
    """Count the multiplications and additions in the convolutions of `network`, for one window."""
    with FlopCounterMode(display=False) as counter:
        run_forward_pass(network.eval(), torch.zeros(1, *feature_shape))
    return counter.get_total_flops()
