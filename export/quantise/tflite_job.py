"""The script that `export.quantise.convert` runs in a subprocess, to isolate TensorFlow.

The working directory must contain request.json, the graphs float.onnx and rounded.onnx, and
calibration.npz with the channels-last examples of each input. The script writes float.tflite and
int8.tflite. If a node is unsupported, it writes failure.json instead.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tensorflow.lite.python.convert import deduplicate_readonly_buffers, mlir_quantize

from edge.model.stream_network import OUTPUT_TEMPLATE
from export.quantise import flatbuffer
from export.quantise.lowering.graph import NodeError, lower_graph
from export.quantise.onnx_graph import list_output_nodes


def create_converter(model: onnx.ModelProto, examples: Mapping[str, np.ndarray]) -> Any:
    """Lower `model` for one of `examples` at a time, and return its converter."""

    def compute_outputs(*inputs: Any) -> dict[str, Any]:
        outputs = lower_graph(model, inputs)
        return {OUTPUT_TEMPLATE.format(index): output for index, output in enumerate(outputs)}

    signature = [
        tf.TensorSpec((1, *batch.shape[1:]), name=name) for name, batch in examples.items()
    ]
    # A module gives the graph a signature, by which the runtime finds its inputs and outputs.
    module = tf.Module()
    module.function = tf.function(compute_outputs, input_signature=signature, autograph=False)
    function = module.function.get_concrete_function()
    return tf.lite.TFLiteConverter.from_concrete_functions([function], module)


def quantise_graph(
    model: onnx.ModelProto,
    converter: Any,
    examples: Mapping[str, np.ndarray],
    float_nodes: set[int],
) -> bytes:
    """Convert to int8, except for `float_nodes` and the operators that have no int8 kernel."""

    def iter_examples() -> Iterator[dict[str, np.ndarray]]:
        for inputs in zip(*examples.values(), strict=True):
            yield {name: example[None] for name, example in zip(examples, inputs, strict=True)}

    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = iter_examples
    # The ranges are adjusted between the calibration and the quantisation.
    converter._experimental_calibrate_only = True
    graph = flatbuffer.parse_graph(converter.convert())
    flatbuffer.name_outputs(graph, list_output_nodes(model))
    flatbuffer.clip_saturating_ranges(graph)
    flatbuffer.match_state_ranges(graph)
    flatbuffer.expose_unused_tensors(graph)

    int8_graph = mlir_quantize(
        flatbuffer.serialise_graph(graph),
        input_data_type=tf.int8,
        output_data_type=tf.int8,
        denylisted_nodes=flatbuffer.list_tensor_names(graph, float_nodes),
        # tflite-runtime, which 32-bit boards use, has no per-channel dense layer and no int8 LOG.
        denylisted_ops=["LOG"],
        disable_per_channel_for_dense_layers=True,
    )
    graph = flatbuffer.parse_graph(deduplicate_readonly_buffers(int8_graph))
    flatbuffer.hide_unused_tensors(graph)
    flatbuffer.store_states_in_float(graph)
    return flatbuffer.serialise_graph(graph)


def main() -> None:
    """Convert the graphs in the working directory."""
    request = json.loads(Path("request.json").read_text())
    examples = dict(np.load("calibration.npz"))
    rounded_model = onnx.load("rounded.onnx")
    try:
        converter = create_converter(rounded_model, examples)
    except NodeError as error:
        Path("failure.json").write_text(json.dumps([error.node_index, str(error)]))
        return
    Path("float.tflite").write_bytes(create_converter(onnx.load("float.onnx"), examples).convert())
    Path("int8.tflite").write_bytes(
        quantise_graph(rounded_model, converter, examples, set(request["float_nodes"]))
    )


if __name__ == "__main__":
    main()
