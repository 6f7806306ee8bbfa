from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from support import ROOT

from kd_vision.compression.export import export_graph
from kd_vision.compression.quantization.calibration import Calibration
from kd_vision.compression.quantization.quantize import quantize
from kd_vision.compression.verification import ExportError, verify_graph
from kd_vision.runtime.providers import onnxruntime


def create_frame(height, width, level=255):
    return np.random.default_rng(0).integers(0, level, (1, height, width, 4), np.uint8)


def infer_element_types(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def count_optimized_operators(path, tmp_path):
    """Count the operators that ONNX Runtime runs, after its fusions."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    for name in ("height", "width"):
        options.add_free_dimension_override_by_name(name, 128)
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)


def assert_states_and_boxes_are_fp32(model):
    types, nodes = infer_element_types(model), model.graph.node
    producers = {output: node.op_type for node in nodes for output in node.output}
    recurrences = [node for node in nodes if node.name.endswith("/mixer/MatMul_1")]
    assert len(recurrences) == 3
    for node in (*recurrences, *(node for node in nodes if node.op_type == "Exp")):
        assert {types[name] for name in (*node.input, *node.output)} == {TensorProto.FLOAT}
        assert "DequantizeLinear" not in [producers.get(name) for name in node.input]
    assert types["boxes"] == TensorProto.FLOAT


def test_one_graph_serves_any_shape_with_the_nearest_sizes_routers(student):
    student.set_input_sizes([64, 128, 1056])
    for module in student.get_per_size_modules():
        for parameter in module.parameters():
            parameter.data += torch.randn_like(parameter) / 4
    graph = export_graph(student)
    for shape in ((32, 64), (96, 32), (128, 96), (64, 1088)):
        verify_graph(graph, student, create_frame(*shape), torch.float32)
    student.levels[0].router.expand_bias.data[1] += 2
    with pytest.raises(ExportError, match="off by"):
        verify_graph(graph, student, create_frame(128, 96), torch.float32)


@pytest.mark.parametrize("name", ["model.onnx", "model-fp16.onnx"])
def test_bundled_file_is_standard_onnx_with_fp32_state_matrices(name):
    model = onnx.load(ROOT / "models" / name, load_external_data=False)
    onnx.checker.check_model(model, full_check=True)
    assert len(model.graph.input) == 1
    assert {node.domain for node in model.graph.node} == {""}
    assert not {node.op_type for node in model.graph.node} & {"Loop", "Scan", "If"}
    assert_states_and_boxes_are_fp32(model)
    types = infer_element_types(model)
    kernels = {types[node.input[1]] for node in model.graph.node if node.op_type == "Conv"}
    assert kernels == {TensorProto.FLOAT16 if "fp16" in name else TensorProto.FLOAT}


def test_every_convolution_runs_in_int8_with_weights_that_cannot_saturate(shapes_run, tmp_path):
    path = shapes_run[0] / "model.onnx"
    weights = [t for t in onnx.load(path).graph.initializer if t.data_type == TensorProto.INT8]
    largest = max(np.abs(numpy_helper.to_array(t).astype(int)).max() for t in weights)
    assert 0 < 2 * 255 * largest < 2**15

    operators = count_optimized_operators(path, tmp_path)
    assert operators["QLinearConv"] > 60
    assert not operators["Conv"] + operators["FusedConv"]
    assert not operators["ArgMin"] + operators["Gather"], "the choice of size is folded away"


@pytest.mark.parametrize("parts", [["attention", "backbone"], ["backbone"], ["attention"]])
def test_quantize_leaves_no_layer_of_a_requested_part_in_float(student, parts, tmp_path):
    graph = quantize(Calibration(export_graph(student), lambda _: create_frame(64, 64), 1), parts)
    onnx.save(graph, path := tmp_path / "model.onnx")
    operators = count_optimized_operators(path, tmp_path)

    def count_convolutions(module):
        return sum(isinstance(layer, torch.nn.Conv2d) for layer in module.modules())

    in_mixers = sum(count_convolutions(level.mixer) for level in student.levels)
    residual_count = sum(getattr(m, "has_skip", False) for m in student.backbone.modules())
    expected = {
        "attention": Counter(QLinearConv=in_mixers, QLinearMatMul=3),
        "backbone": Counter(
            QLinearConv=count_convolutions(student) - in_mixers,
            QGemm=6,  # the classifier and the regressor, per level
            QLinearAdd=residual_count + 9,  # 3 mixers, 2 top-down, 2 bottom-up and 2 refine sums
            QLinearGlobalAveragePool=3,
            QLinearMul=3,
        ),
    }
    total = sum((expected[part] for part in parts), Counter())
    assert {name: operators[name] for name in total} == total


def calibrate_maximum(outlier_indices, rule="average"):
    """Calibrate a ReLU on 160 inputs whose value is 1, or 100 at `outlier_indices`."""
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>g (float[1] image) => (float[1] y) {y=Relu(image)}'
    )
    calibration = Calibration(
        graph, lambda i: np.float32([100 if i in outlier_indices else 1]), 160
    )
    return calibration.compute_ranges(rule)["y"][1]


def test_calibration_is_a_moving_average_of_each_batchs_extremes():
    last_weight = 0.01 / (1 - 0.99**10)
    assert calibrate_maximum([159]) == pytest.approx(1 + 99 * last_weight)
    assert calibrate_maximum(range(5, 160, 16)) == pytest.approx(100)


def test_full_ranges_include_one_outlier_and_clipped_ones_exclude_many():
    assert calibrate_maximum([7], "full") == 100
    assert calibrate_maximum(range(0, 160, 2), "clipped") == pytest.approx(1.3)


def test_the_tensorrt_mix_has_symmetric_int8_attention_in_an_fp16_backbone(student):
    half = export_graph(student, torch.float16)
    model = quantize(
        Calibration(half, lambda _: create_frame(64, 64), 4), ["attention"], tensorrt=True
    )
    onnx.checker.check_model(model, full_check=True)
    assert_states_and_boxes_are_fp32(model)
    constants = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    dequantizers = {n.output[0]: n for n in model.graph.node if n.op_type == "DequantizeLinear"}
    zero_points = [constants[node.input[2]] for node in dequantizers.values()]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zero_points)
    for node in model.graph.node:
        if node.op_type == "Conv":
            assert (node.input[1] in dequantizers) == ("/mixer/" in node.name)
