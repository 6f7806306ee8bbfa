"""Pruning, quantization and ONNX export of a student."""
