"""Run a stateless int8 TFLite network in batches.

The interpreter comes from `ai_edge_litert` if it is installed, and otherwise from `tflite_runtime`,
because boards differ in which of them is available.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

# Resizing an interpreter takes as long as scoring hundreds of windows, so there is a separate
# interpreter for each of these batch sizes.
BATCH_SIZES = (1, 4, 16, 64)
# These operators fix the batch size in the graph. A user's custom network may contain them.
FIXED_BATCH_OPERATORS = {
    "BROADCAST_TO", "GATHER", "PACK", "RESHAPE", "RESIZE_BILINEAR", "SLICE", "STRIDED_SLICE",
    "TILE", "TRANSPOSE", "TRANSPOSE_CONV", "UNPACK",
}  # fmt: skip

_first_interpreter_created = threading.Event()


def import_interpreter_class() -> Any:
    """Import and return the installed `Interpreter` class.

    The import is deferred, so that a process which is forked before the first use does not inherit
    the library.
    """
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ModuleNotFoundError:
        from tflite_runtime.interpreter import Interpreter  # type: ignore[no-redef]
    return Interpreter


def create_interpreter(tflite: bytes) -> Any:
    """Create a single-threaded interpreter for the network `tflite`, with allocated tensors."""
    # The first interpreter's C++ code prints an XNNPACK banner to standard error, and has no option
    # to disable it. Redirection affects every thread, so it is not repeated for later interpreters.
    stderr_context = nullcontext() if _first_interpreter_created.is_set() else _suppress_stderr()
    with stderr_context:
        interpreter = import_interpreter_class()(model_content=tflite, num_threads=1)
        interpreter.allocate_tensors()
    _first_interpreter_created.set()
    return interpreter


def has_fixed_batch_size(interpreter: Any) -> bool:
    """Return whether the graph of `interpreter` can run only with a batch size of 1."""
    operators = interpreter._get_ops_details()
    if any(operator["op_name"] in FIXED_BATCH_OPERATORS for operator in operators):
        return True

    # The converter omits a reshape where broadcasting has the same effect for a batch of 1.
    ranks = {tensor["index"]: len(tensor["shape"]) for tensor in interpreter.get_tensor_details()}
    computed_indices = {index for operator in operators for index in operator["outputs"]}
    computed_indices.update(tensor["index"] for tensor in interpreter.get_input_details())
    return any(
        len({ranks[index] for index in operator["inputs"] if index in computed_indices}) > 1
        for operator in operators
        if operator["op_name"] != "DELEGATE"
    )


def get_quantisation(tensor_details: dict[str, Any]) -> tuple[float, int]:
    """Return the scale and the zero point of a tensor, which are 1 and 0 if it is float32."""
    return tensor_details["quantization"] if tensor_details["dtype"] == np.int8 else (1.0, 0)


def quantise_tensor(values: np.ndarray, tensor_details: dict[str, Any]) -> np.ndarray:
    """Quantise float32 `values` to a contiguous int8 array, saturating at the limits of int8.

    `tensor_details` is the interpreter's description of the input tensor, which gives its scale and
    zero point. The values for a float32 tensor are not changed.
    """
    if tensor_details["dtype"] == np.float32:
        return np.ascontiguousarray(values, np.float32)
    scale, zero_point = tensor_details["quantization"]
    quantised = values * np.float32(1 / scale)
    quantised += np.float32(zero_point)
    np.clip(np.rint(quantised, out=quantised), -128, 127, out=quantised)
    return np.ascontiguousarray(quantised.astype(np.int8))


class _InterpreterCache(threading.local):
    """The current thread's interpreters. An interpreter owns its tensors, so it is not shared."""

    def __init__(self) -> None:
        self.by_batch_size: dict[int, Any] = {}


class Network:
    """A stateless int8 network, which any number of threads may share.

    Integer arithmetic is exact, so a window's logits do not depend on the batch that contains it.

    Attributes:
        output_count: The number of outputs per window.
        logit_step: The quantisation step of the outputs.
        max_logit: The largest logit that an output can represent.

    Raises:
        ValueError: `tflite` is invalid, or its input or output does not have `dtype`, which is
            float32 only for the comparison of a bundle's two graphs.
    """

    def __init__(self, tflite: bytes, dtype: type = np.int8) -> None:
        self._tflite = tflite
        interpreter = create_interpreter(tflite)
        self._interpreters = _InterpreterCache()
        self._interpreters.by_batch_size[1] = interpreter

        (self._input_details,) = interpreter.get_input_details()
        (self._output_details,) = interpreter.get_output_details()
        validate_tensor_type(self._input_details, dtype)
        validate_tensor_type(self._output_details, dtype)

        self._batch_sizes = (1,) if has_fixed_batch_size(interpreter) else BATCH_SIZES
        self._input_shape = tuple(self._input_details["shape"][1:])

        output_scale, self._output_zero_point = get_quantisation(self._output_details)
        self.output_count = int(np.prod(self._output_details["shape"]))
        self.logit_step: float = output_scale
        self.max_logit: float = (127 - self._output_zero_point) * self.logit_step

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        """Return the logits, (window, output), of float32 `features`, (window, *feature_shape)."""
        inputs = quantise_tensor(features, self._input_details)
        inputs = inputs.reshape(len(features), *self._input_shape)
        outputs = np.empty((len(inputs), self.output_count), np.float32)

        offset = 0
        for batch_size in reversed(self._batch_sizes):
            while len(inputs) - offset >= batch_size:
                batch_slice = slice(offset, offset + batch_size)
                outputs[batch_slice] = self._run_batch(inputs[batch_slice])
                offset += batch_size
        return (outputs - self._output_zero_point) * np.float32(self.logit_step)

    def _get_interpreter(self, batch_size: int) -> Any:
        """Return this thread's interpreter for `batch_size`, and create it if necessary."""
        interpreters = self._interpreters.by_batch_size
        if batch_size not in interpreters:
            interpreter = import_interpreter_class()(model_content=self._tflite, num_threads=1)
            interpreters[batch_size] = interpreter
            batch_shape = (batch_size, *self._input_shape)
            interpreter.resize_tensor_input(self._input_details["index"], batch_shape)
            interpreter.allocate_tensors()
        return interpreters[batch_size]

    def _run_batch(self, batch: np.ndarray) -> np.ndarray:
        """Return the int8 outputs, (window, output), for one `batch` of int8 inputs."""
        interpreter = self._get_interpreter(len(batch))
        interpreter.set_tensor(self._input_details["index"], batch)
        interpreter.invoke()
        return interpreter.get_tensor(self._output_details["index"]).reshape(len(batch), -1)


def validate_tensor_type(tensor_details: dict[str, Any], expected_dtype: type) -> None:
    """Raise ValueError unless the input or output in `tensor_details` has `expected_dtype`."""
    dtype = tensor_details["dtype"]
    if dtype != expected_dtype:
        raise ValueError(
            f"the network's inputs and outputs must be {np.dtype(expected_dtype).name}, but tensor "
            f"{tensor_details['name']!r:.60} is {np.dtype(dtype).name}"
        )


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2 to the null device, which also silences native code."""
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
