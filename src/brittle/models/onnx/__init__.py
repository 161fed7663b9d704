"""ONNX files as differentiable, batched torch modules that are checked against ONNX Runtime.

The converter is hand-written because searches need one constant-folded fx graph for any batch size.
"""

from brittle.models.onnx.loading import load_dense_in_runtime, load_in_runtime, load_onnx

__all__ = ["load_dense_in_runtime", "load_in_runtime", "load_onnx"]
