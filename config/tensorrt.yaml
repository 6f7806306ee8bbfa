# The published precision mix, for TensorRT: model-fp16.onnx gets INT8 attention beside its FP16
# backbone and FP32 state matrices. Use with `train --config`; a finished run is only exported again.
gpu_int8: [attention]
