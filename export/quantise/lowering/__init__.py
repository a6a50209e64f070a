"""Lowers an ONNX graph with static shapes to TensorFlow operations, for the TFLite converter.

ONNX is channels-first and TFLite is channels-last. General converters infer each tensor's layout
from its shape, which fails for recurrent and attention layers. Here every tensor carries its axis
order, so the layout is always known, and a transpose is emitted only where an operator needs one.
"""
