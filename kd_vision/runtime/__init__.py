"""Runs a model file. Depends only on NumPy, OpenCV and ONNX Runtime."""
