"""INT8 quantization of a student and its ONNX graph."""
