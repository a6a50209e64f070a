"""Run a model's network on random input, so that it can be timed without its front end.

One run scores one window. For a stateful line model, it scores one hop of `STREAM_CELL_COUNT`
cells, and each cell counts as one window.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from bench.harness.durations import make_time_limited_case, measure_median_s
from bench.harness.rows import Row
from bench.harness.timed_models import TimedModel
from bench.harness.timing_comparison import compare_throughput
from edge import Model
from edge.front_ends.perimeter_scorer import PADDING_CELLS
from edge.model.bundle import FLOAT_GRAPH_KEY
from edge.model.loading import StreamingModel, WindowedModel
from edge.model.network import create_interpreter

DATA_DESCRIPTION = "simulated noise"
SPACING_M = 1.6
"""The channel spacing of the streams on which models are timed."""
STREAM_CELL_COUNT = 128


def count_windows_per_run(model: Model) -> int:
    """Return the number of windows that one run of the network of `model` scores."""
    is_streamed_line = isinstance(model, StreamingModel) and model.manifest.tracking.is_line
    return STREAM_CELL_COUNT if is_streamed_line else 1


def count_channels_per_run(model: Model) -> int:
    """Return the number of channels that one run of the network scores, at `SPACING_M`."""
    front_end = model.manifest.front_end
    cell_count = max(1, count_windows_per_run(model) - 2 * PADDING_CELLS)
    channel_count = cell_count * math.prod(front_end.compute_layout(SPACING_M))
    return getattr(front_end, "stack_channels", channel_count)


def make_network_input(model: Model, window_count: int = 1) -> np.ndarray:
    """Return random float32 features with shape (window_count, *feature_shape)."""
    shape = (window_count, *model.manifest.front_end.feature_shape)
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def make_stream_input(model: Model) -> np.ndarray:
    """Return random features for one hop of a stateful network: (1, cell, frame, feature)."""
    features = make_network_input(model, count_windows_per_run(model))
    return features.reshape(1, -1, *features.shape[2:])


def make_network_runner(model: Model) -> Callable[[], object]:
    """Return a function that runs the network of `model` once."""
    if isinstance(model, StreamingModel):
        cell_count = STREAM_CELL_COUNT if model.manifest.tracking.is_line else None
        return partial(model.open_stream(1, cell_count), make_stream_input(model))
    assert isinstance(model, WindowedModel)
    return partial(model.compute_logits, make_network_input(model))


def make_float_runner(timed_model: TimedModel) -> Callable[[], object] | None:
    """Return a function that runs the float32 network once, or None if there is no such graph."""
    if timed_model.timing_bundle is None:
        float_model = timed_model.float_model
        return make_network_runner(float_model) if float_model else None

    # The float graph of a timing bundle need not have the signature that `StreamNetwork` requires.
    interpreter = create_interpreter(timed_model.timing_bundle.arrays[FLOAT_GRAPH_KEY].tobytes())
    window_count = count_windows_per_run(timed_model.model)
    inputs_by_index = {}
    for input_details in interpreter.get_input_details():
        input_index = input_details["index"]
        shape = input_details["shape"]
        if window_count > 1:
            shape[1] = window_count
        interpreter.resize_tensor_input(input_index, shape)
        rng = np.random.default_rng(0)
        inputs_by_index[input_index] = rng.uniform(-1, 1, shape).astype(np.float32)
    interpreter.allocate_tensors()
    output_indices = [details["index"] for details in interpreter.get_output_details()]

    def run_graph() -> object:
        for index, values in inputs_by_index.items():
            interpreter.set_tensor(index, values)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return run_graph


def compare_latencies(
    label: str, runners: Mapping[str, Callable[[], object]], window_count: int
) -> Iterator[Row]:
    """Yield the CPU time of one call of each runner, divided by `window_count`."""
    cases = {name: make_time_limited_case(run, window_count) for name, run in runners.items()}
    for name, windows_per_s in compare_throughput(cases).items():
        yield Row(f"{label}, {name}", 1000 / windows_per_s, "ms", DATA_DESCRIPTION)


def measure_network_latency_s(model: Model) -> float:
    """Return the median wall-clock time per window of the int8 network of `model`."""
    return measure_median_s(make_network_runner(model)) / count_windows_per_run(model)
