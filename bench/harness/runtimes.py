"""Run a PyTorch network on the peer runtimes, PyTorch and ONNX Runtime.

For a fair comparison with the int8 interpreter, each runtime uses one thread, and has batch
normalisation folded into the convolutions.
"""

import time
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from torch import Tensor, nn

from edge.front_ends.windowed_stft import WindowedStftFrontEnd
from edge.model.stream_network import FEATURES_INPUT_NAME
from export.networks.layers import as_network_input
from export.onnx_session import create_session
from export.quantise.convert import to_onnx

NetworkRunner = Callable[..., object]
"""Runs a network on the tensors that it receives as positional arguments."""
RunnersByName = dict[str, Callable[[], object]]
"""Maps each implementation's name to a function that runs it once."""


def make_pytorch_runner(network: nn.Module) -> NetworkRunner:
    """Optimise `network` for inference, and return a function that runs it.

    This modifies `network` in place, and limits PyTorch to one thread for the whole process.
    """
    torch.set_num_threads(1)
    for module in network.eval().modules():
        if isinstance(module, nn.Sequential):
            _fold_batch_norms(module)
    return torch.inference_mode()(network.to(memory_format=torch.channels_last))


def _fold_batch_norms(layers: nn.Sequential) -> None:
    for index in range(1, len(layers)):
        previous_layer = layers[index - 1]
        layer = layers[index]
        if isinstance(previous_layer, nn.Conv2d) and isinstance(layer, nn.BatchNorm2d):
            layers[index - 1] = nn.utils.fuse_conv_bn_eval(previous_layer, layer)
            layers[index] = nn.Identity()


def make_onnx_batch_runner(
    network: nn.Module, feature_shape: tuple[int, ...], batch_size: int
) -> NetworkRunner:
    """Return an ONNX Runtime runner for batches of `batch_size` windows of `feature_shape`."""
    example_batch = as_network_input(torch.zeros(batch_size, *feature_shape))
    return make_onnx_runner(network, {FEATURES_INPUT_NAME: example_batch})


def make_onnx_runner(network: nn.Module, example_inputs: Mapping[str, Tensor]) -> NetworkRunner:
    """Export `network` to ONNX, and return a function that runs it on ONNX Runtime.

    The function's arguments must have the order and the shapes of `example_inputs`.
    """
    session = create_session(to_onnx(network, example_inputs))

    def run_session(*inputs: Tensor) -> object:
        named_inputs = zip(example_inputs, inputs, strict=True)
        arrays = {name: tensor.contiguous().numpy() for name, tensor in named_inputs}
        return session.run(None, arrays)

    return run_session


def select_fastest_runner(runners: Iterable[Callable[[], object]]) -> Callable[[], object]:
    """Return the one of the equivalent `runners` that takes the least CPU time after a warm-up."""

    def measure_warm_run_s(run: Callable[[], object]) -> float:
        run()
        start_s = time.process_time()
        run()
        return time.process_time() - start_s

    return min(runners, key=measure_warm_run_s)


def compute_scipy_magnitudes(
    signals: np.ndarray, front_end: WindowedStftFrontEnd, taper: np.ndarray
) -> np.ndarray:
    """Compute STFT magnitudes with `scipy.fft`, which is faster than `scipy.signal.stft`.

    Args:
        signals: Samples with shape (channel, time).
        front_end: Provides the frame length and the frame hop.
        taper: The window function, with one value for each sample of a frame.

    Returns:
        Magnitudes with shape (channel, frame, bin).
    """
    frames = sliding_window_view(signals, front_end.frame_samples, axis=1)
    return np.abs(fft.rfft(frames[:, :: front_end.frame_hop_samples] * taper))
