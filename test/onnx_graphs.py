"""Tiny ONNX graphs with the inputs, outputs and metadata of third-party detectors.

Each detects the red region of its input as its last class, so it fails on a wrong channel order,
scale or offset. The box is computed in the graph, and encoded as the family encodes it.
"""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SCORE = 0.8
RED = (0, 0, 255)
IMAGENET_RED = ((1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225)


def draw_red_box(frame_size, box):
    frame = np.full((*frame_size[::-1], 3), 60, np.uint8)
    frame[box[1] : box[3], box[0] : box[2]] = RED
    return frame


class GraphBuilder:
    def __init__(self, input_name, input_size, red, dtype=TensorProto.FLOAT):
        """`red` is the input's value at a red pixel. `input_size` may have symbolic sides."""
        self.nodes, self.initializers = [], []
        self.inputs = [helper.make_tensor_value_info(input_name, dtype, [1, 3, *input_size[::-1]])]
        self.pixels = self.add("Cast", input_name, to=TensorProto.FLOAT)
        difference = self.add("Abs", self.add("Sub", self.pixels, np.float32(red)[:, None, None]))
        distance = self.add("ReduceMax", difference, axes=[0, 1], keepdims=0)
        is_red = self.add("Less", distance, 0.3 * np.ptp(red))
        mask = self.add("Cast", is_red, to=TensorProto.FLOAT)
        starts, extents = [], []
        for axis in (0, 1):
            profile = self.add("ReduceMax", mask, axes=[axis], keepdims=0)
            starts.append(self.add("Cast", self.add("ArgMax", profile), to=TensorProto.FLOAT))
            extents.append(self.add("ReduceSum", profile))
        start, self.extent = self.concat(*starts), self.concat(*extents)
        self.center = self.add("Add", start, self.add("Div", self.extent, 2.0))
        self.corners = self.concat(start, self.add("Add", start, self.extent))
        self.found = self.add("Min", extents[0], 1.0)
        self.score = self.add("Mul", self.found, SCORE)
        shape = self.add("Gather", self.add("Shape", self.pixels), np.int64([3, 2]))
        self.size = self.add("Cast", shape, to=TensorProto.FLOAT)

    def add_constant(self, value, name=None):
        array = np.asarray(value)
        array = array if array.dtype == np.int64 else array.astype(np.float32)
        name = name or f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def add(self, operator, *inputs, **attributes):
        names = [item if isinstance(item, str) else self.add_constant(item) for item in inputs]
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def concat(self, *parts):
        return self.add("Concat", *parts, axis=0)

    def normalize_box(self):
        return self.concat(*(self.add("Div", v, self.size) for v in (self.center, self.extent)))

    def create_anchor_weights(self, anchors_per_cell=1):
        """Return a weight per anchor of strides 8, 16 and 32: 1 for the first, and else 0."""
        cells = self.add("ReduceProd", self.add("Div", self.size, 32.0))
        padding = self.add("Sub", self.add("Mul", cells, 21.0 * anchors_per_cell), 1.0)
        pads = self.concat(np.int64([0]), self.add("Cast", padding, to=TensorProto.INT64))
        return self.add("Pad", [1.0], pads)

    def repeat_row(self, row, weights):
        """Return (1, weights, values)."""
        return self.add("Mul", self.add("Reshape", weights, np.int64([1, -1, 1])), row)

    def save(self, path, outputs, metadata=None):
        for name, value in outputs.items():
            self.nodes.append(helper.make_node("Identity", [value], [name]))
        values = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "tiny", self.inputs, values, self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        helper.set_model_props(model, metadata or {})
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path


def create_one_hot(class_count):
    return np.eye(class_count)[-1]


def create_ultralytics_metadata(names, **fields):
    return {"names": str(dict(enumerate(names))), "stride": "32", "task": "detect"} | fields


def write_yolox(path, names, size=(96, 96), decoded=False, objectness=0.9):
    graph = GraphBuilder("images", size, RED)
    if decoded:
        box = graph.concat(graph.center, graph.extent)
    else:
        log_extent = graph.add("Log", graph.add("Div", graph.add("Max", graph.extent, 1.0), 8.0))
        box = graph.concat(graph.add("Div", graph.center, 8.0), log_extent)
    class_scores = graph.add("Mul", graph.score, create_one_hot(len(names)) / objectness)
    rows = graph.repeat_row(graph.concat(box, [0.0], class_scores), graph.create_anchor_weights())
    rows = graph.add("Add", rows, objectness * np.eye(5 + len(names))[4])
    if decoded:  # the other anchors are at their cells, which makes the graph's size fixed
        offsets = np.zeros((21 * size[0] * size[1] // 32**2, 5 + len(names)))
        offsets[-1, :2] = np.subtract(size, 16)
        rows = graph.add("Add", rows, offsets)
    return graph.save(path, {"output": rows})


def write_yolov5(path, names, size=(96, 96)):
    graph = GraphBuilder("images", size, (1, 0, 0))
    class_scores = graph.add("Mul", graph.score, create_one_hot(len(names)) / 0.9)
    row = graph.concat(graph.center, graph.extent, [0.9], class_scores)
    rows = graph.repeat_row(row, graph.create_anchor_weights(anchors_per_cell=3))
    return graph.save(path, {"output0": rows}, {"names": str(names), "stride": "32"})


def write_yolov8(path, names, size=(96, 96), dtype=TensorProto.FLOAT, **metadata):
    graph = GraphBuilder("images", size, (1, 0, 0), dtype)
    class_scores = graph.add("Mul", graph.score, create_one_hot(len(names)))
    row = graph.concat(graph.center, graph.extent, class_scores)
    columns = graph.add(
        "Transpose", graph.repeat_row(row, graph.create_anchor_weights()), perm=[0, 2, 1]
    )
    outputs = {"output0": graph.add("Cast", columns, to=dtype)}
    return graph.save(path, outputs, create_ultralytics_metadata(names, **metadata))


def write_yolo26(path, names, size=(96, 96)):
    graph = GraphBuilder("images", size, (1, 0, 0))
    row = graph.concat(graph.corners, graph.score, [len(names) - 1.0])
    outputs = {"output0": graph.repeat_row(row, np.eye(30)[0])}
    return graph.save(path, outputs, create_ultralytics_metadata(names, end2end="True"))


def write_ultralytics_rt_detr(path, names, size=(96, 96), has_labels=True):
    graph = GraphBuilder("images", size, (1, 0, 0))
    if has_labels:
        scores, metadata = graph.concat(graph.score, [len(names) - 1.0]), {"head": "RTDETRDecoder"}
    else:  # a real network's sigmoid is never exactly 0
        scores = graph.add("Max", graph.add("Mul", graph.score, create_one_hot(len(names))), 1e-3)
        metadata = {"description": "Ultralytics rt-detr-l model trained on coco.yaml"}
    rows = graph.repeat_row(graph.concat(graph.normalize_box(), scores), np.eye(30)[0])
    return graph.save(path, {"output0": rows}, create_ultralytics_metadata(names, **metadata))


def write_rt_detr(path, names, size=(96, 96), bias_name="model.decoder.dec_score_head.2.bias"):
    """Its second detection is the same box as class 0, with half the score."""
    graph = GraphBuilder("images", size, (1, 0, 0))
    graph.inputs.append(
        helper.make_tensor_value_info("orig_target_sizes", TensorProto.INT64, [1, 2])
    )
    scale = graph.add(
        "Div", graph.add("Cast", "orig_target_sizes", to=TensorProto.FLOAT), graph.size
    )
    corners = graph.add("Mul", graph.corners, graph.add("Concat", scale, scale, axis=1))
    bias = graph.add("ReduceSum", graph.add_constant(np.zeros(len(names)), bias_name))
    outputs = {
        "labels": graph.add_constant(np.int64([[len(names) - 1, 0]])),
        "boxes": graph.repeat_row(corners, [1.0, 1.0]),
        "scores": graph.add("Mul", graph.add("Add", graph.score, bias), [[1, 0.5]]),
    }
    return graph.save(path, outputs)


def write_rf_detr(path, names, size=(112, 112), has_metadata=True):
    """With metadata, it has an unnamed class before the others, which scores highest."""
    graph = GraphBuilder("input", size, IMAGENET_RED)
    logit = 20 + np.log(SCORE / (1 - SCORE))
    row = np.r_[[30.0] * has_metadata, logit * create_one_hot(len(names))]
    logits = graph.repeat_row(graph.add("Mul", graph.found, row), np.eye(30)[0])
    outputs = {
        "dets": graph.repeat_row(graph.normalize_box(), np.eye(30)[0]),
        "labels": graph.add("Sub", logits, 20.0),
    }
    fields = {
        "class_id_to_name": dict(enumerate(names, 1)),
        "means": [0.485, 0.456, 0.406],
        "stds": [0.229, 0.224, 0.225],
        "num_select": 30,
    }
    return graph.save(
        path, outputs, {"rfdetr_inference": json.dumps(fields)} if has_metadata else {}
    )
