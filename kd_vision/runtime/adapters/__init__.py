"""Preprocessing and decoding for each family of ONNX detectors."""
