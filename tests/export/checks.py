"""Options and bundle assertions that the training tests share."""

import contextlib
import logging
import sys
from types import SimpleNamespace

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner

from edge.model.bundle import read_bundle
from edge.model.loading import find_bundle
from export.command import main as export_command

SHORT_TRAINING_OPTIONS = ["--set=training.epochs=4", "--set=training.examples_per_epoch=2048"]


class CurrentStderrHandler(logging.Handler):
    def emit(self, record):
        print(record.getMessage(), file=sys.stderr)


def run_export(*arguments, cwd="."):
    """Run `edge-export` like `run_command`, but in this process, which has imported PyTorch."""
    logger = logging.getLogger("export")
    handler = CurrentStderrHandler()
    logger.addHandler(handler)
    try:
        with contextlib.chdir(cwd):
            arguments = [str(argument) for argument in arguments]
            result = CliRunner().invoke(export_command, arguments, catch_exceptions=False)
    finally:
        logger.removeHandler(handler)
    return SimpleNamespace(returncode=result.exit_code, stdout=result.stdout, stderr=result.stderr)


def assert_fine_tuned_from(bundle_path, shipped_model_name):
    """Assert that the bundle's first kernel is close to the shipped model's, but not equal to it.

    The lower bound is needed because the shipped model passes most checks without any training.
    """
    base_arrays = read_bundle(find_bundle(shipped_model_name)).arrays
    tuned_arrays = read_bundle(find_bundle(bundle_path)).arrays
    kernel_name = next(
        name for name, array in base_arrays.items() if array.ndim == 4 and "weights" in name
    )

    base_kernel = base_arrays[kernel_name]
    difference = tuned_arrays[kernel_name] - base_kernel
    relative_change = np.linalg.norm(difference) / np.linalg.norm(base_kernel)
    assert 1e-4 < relative_change < 0.7


def assert_fully_delegated_int8(bundle_path):
    """Assert that the bundle's graph has only integer tensors, and runs as one XNNPACK node."""
    interpreter = Interpreter(model_content=read_bundle(bundle_path).tflite)
    interpreter.allocate_tensors()
    assert {tensor["dtype"] for tensor in interpreter.get_tensor_details()} <= {np.int8, np.int32}

    operators = interpreter._get_ops_details()
    (delegate,) = [operator for operator in operators if operator["op_name"] == "DELEGATE"]
    delegate_inputs = set(delegate["inputs"])
    graph_inputs = {tensor["index"] for tensor in interpreter.get_input_details()}
    graph_outputs = {tensor["index"] for tensor in interpreter.get_output_details()}
    assert graph_inputs <= delegate_inputs
    # If the first layer is stateful, its state output is the graph's input tensor itself.
    assert graph_outputs - delegate_inputs <= set(delegate["outputs"])
