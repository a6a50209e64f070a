"""Opens an ONNX graph on ONNX Runtime, with the settings that the export and the bench share."""

import onnxruntime


def create_session(graph: bytes) -> onnxruntime.InferenceSession:
    """Return a single-threaded session for the serialised ONNX `graph`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    # Errors are also raised as exceptions, so only fatal errors are logged.
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(graph, options)
