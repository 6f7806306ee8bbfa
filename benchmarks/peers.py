"""Runs peer detectors' ONNX files, each in its fastest precision."""

import logging
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import

import cv2
import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from kd_vision.runtime.adapters.class_lists import COCO_CLASSES
from kd_vision.runtime.adapters.yolox import YoloxAdapter, decode_boxes
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.postprocessing import postprocess_predictions
from kd_vision.runtime.preprocessing import compute_letterbox, invert_letterbox, letterbox
from kd_vision.utils.array_types import Array, Image

BLOCK_CALLS = 5
INT8_OPERATORS = ["Conv", "Sigmoid", "Mul", "Add", "Concat", "Split", "MaxPool", "Resize"]


def time_interleaved(calls: Mapping[Any, Callable[[int], object]], rounds: int) -> dict[Any, float]:
    """Return median milliseconds. Interleaving the calls cancels drift in the machine's speed."""
    times: dict[Any, list[float]] = {name: [] for name in calls}
    for round_number in range(rounds):
        for name, call in calls.items():
            call(0)  # warms the CPU caches after the other calls
            for index in range(round_number * BLOCK_CALLS, (round_number + 1) * BLOCK_CALLS):
                start = perf_counter()
                call(index)
                times[name].append(perf_counter() - start)
    return {name: 1000 * float(np.median(values)) for name, values in times.items()}


def to_planar_tensor(image: Image, size: int) -> Array:
    """(1, 3, height, width) float32 BGR from 0 to 255, in the rectangle that kd_vision uses."""
    tensor = letterbox(image, compute_letterbox(image.shape[1], image.shape[0], size))
    return np.ascontiguousarray(tensor[..., :3].transpose(0, 3, 1, 2), np.float32)


def create_session(model: bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # An idle session must not spin while the next one is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Random weights give denormal numbers, which would slow a peer unfairly.
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def load_with_shape(path: Path, shape: Sequence[int]) -> onnx.ModelProto:
    """Load the model with a fixed input shape, and fold the constants that depend on it."""
    model = onnx.load(path)
    for dimension, value in zip(
        model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True
    ):
        dimension.dim_value = value
    for output in model.graph.output:
        for index, dimension in enumerate(output.type.tensor_type.shape.dim):
            dimension.dim_param = f"{output.name}_{index}"
    del model.graph.value_info[:]
    if model.opset_import[0].version < 13:  # per-channel INT8 needs it
        model = onnx.version_converter.convert_version(model, 13)
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = f"{directory}/fixed.onnx", 3
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def create_precision_variants(path: Path, tensors: Sequence[Array]) -> dict[str, bytes]:
    """The peer in FP32, in INT8, and in INT8 with a float first layer, which is often faster."""
    model = load_with_shape(path, tensors[0].shape)
    variants = {"FP32": model.SerializeToString()}
    stem = next(node.name for node in model.graph.node if node.op_type == "Conv")

    class Reader:
        def __init__(self) -> None:
            self._feeds = iter([{model.graph.input[0].name: tensor} for tensor in tensors[:4]])

        def get_next(self) -> dict[str, Array] | None:
            return next(self._feeds, None)

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, source := Path(directory, "float.onnx"))
        for name, excluded in (("INT8", []), ("INT8, float stem", [stem])):
            quantization.quantize_static(
                source,
                result := Path(directory, "int8.onnx"),
                Reader(),
                op_types_to_quantize=INT8_OPERATORS,
                nodes_to_exclude=excluded,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
            variants[name] = result.read_bytes()
    return variants


def create_network_call(
    model: bytes, tensors: Sequence[Array], threads: int
) -> Callable[[int], object]:
    """Return a call of the network alone, on preprocessed tensors."""
    session = create_session(model, threads)
    name = session.get_inputs()[0].name
    return lambda index: session.run(None, {name: tensors[index % len(tensors)]})


class Yolox:
    """Pretrained YOLOX in FP32, its most accurate form, for scoring.

    Unlike `Detector(path)`, it gets the rectangle that it is timed on, and kd_vision's box voting.
    """

    def __init__(self, path: Path, size: int, score: float) -> None:
        self.classes, self.synonyms = COCO_CLASSES, list[str]()
        self._path, self._size, self._score = path, size, score
        self._sessions: dict[tuple[int, ...], Any] = {}

    def __call__(self, image: Image) -> Detections:
        tensor = to_planar_tensor(image, self._size)
        if tensor.shape not in self._sessions:
            model = load_with_shape(self._path, tensor.shape).SerializeToString()
            self._sessions[tensor.shape] = create_session(model, threads=2)
        session = self._sessions[tensor.shape]
        rows = session.run(None, {session.get_inputs()[0].name: tensor})[0][0]
        geometry = compute_letterbox(image.shape[1], image.shape[0], self._size)
        boxes, scores, class_ids = postprocess_predictions(
            decode_boxes(rows, geometry.input_size, (8, 16, 32)),
            rows[:, 4] * rows[:, 5:].max(1),
            rows[:, 5:],
            self._score,
            YoloxAdapter.nms_iou,
            geometry.resized_size,
        )
        boxes = invert_letterbox(boxes, geometry, image)
        return Detections(boxes, scores, class_ids, np.array(self.classes)[class_ids])


def resize_to_camera(image: Image) -> Image:
    return cv2.resize(image, (640, 480))
