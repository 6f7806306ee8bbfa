from functools import partial

import numpy as np
import onnx
import onnx_graphs as graphs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_graphs import SCORE, draw_red_box
from support import ROOT

from kd_vision import Detector, UserError
from kd_vision.runtime.adapters.class_lists import COCO_CLASSES
from kd_vision.runtime.adapters.serialized_graph import list_initializers, set_input_shape
from kd_vision.runtime.adapters.yolox import decode_boxes
from kd_vision.runtime.downscaling import describe_downscaling
from kd_vision.runtime.model_summary import summarize_model

NAMES = ["pallet", "crate"]
DYNAMIC = ("width", "height")
# The writer, the expected family, and whether the file stores its class names.
EXPORTS = {
    "yolox": (graphs.write_yolox, "YOLOX", False),
    "yolox decoded": (partial(graphs.write_yolox, decoded=True), "YOLOX", False),
    "v5": (graphs.write_yolov5, "YOLOv5", True),
    "v8": (graphs.write_yolov8, "Ultralytics YOLO", True),
    "v8 rectangle": (partial(graphs.write_yolov8, size=(128, 96)), "Ultralytics YOLO", True),
    "v8 dynamic": (
        partial(graphs.write_yolov8, size=DYNAMIC, imgsz="[96, 96]"),
        "Ultralytics YOLO",
        True,
    ),
    "v8 half": (
        partial(graphs.write_yolov8, dtype=onnx.TensorProto.FLOAT16),
        "Ultralytics YOLO",
        True,
    ),
    "26": (graphs.write_yolo26, "Ultralytics end-to-end YOLO", True),
    "ultralytics rt-detr": (graphs.write_ultralytics_rt_detr, "Ultralytics RT-DETR", True),
    "early ultralytics rt-detr": (
        partial(graphs.write_ultralytics_rt_detr, has_labels=False),
        "Ultralytics RT-DETR",
        True,
    ),
    "rt-detr": (partial(graphs.write_rt_detr, size=(128, 96)), "RT-DETR or D-FINE", False),
    "rf-detr": (graphs.write_rf_detr, "RF-DETR", True),
    "early rf-detr": (partial(graphs.write_rf_detr, has_metadata=False), "RF-DETR", False),
}
BOX = (90, 40, 250, 130)
FRAME = draw_red_box((320, 160), BOX)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "theirs.onnx"


@pytest.fixture(scope="module", params=EXPORTS)
def export(request, tmp_path_factory):
    """A detector for each type of export, and its expected family."""
    write_graph, family, stores_names = EXPORTS[request.param]
    path = write_graph(tmp_path_factory.mktemp("export") / "theirs.onnx", NAMES)
    return Detector(path, threads=1, class_names=None if stores_names else NAMES), family


def test_each_export_is_recognized_and_detects_nothing_in_an_empty_frame(export):
    detector, family = export
    assert summarize_model(detector.model)["family"] == f"{family}, third-party"
    assert detector.classes == NAMES
    assert detector(np.zeros((1, 700, 3), np.uint8)).boxes.shape == (0, 4)


@given(st.integers(100, 300), st.integers(100, 300), st.integers(0, 2**32 - 1))
def test_each_export_gives_the_box_in_the_frames_pixels(export, width, height, seed):
    start = (np.random.default_rng(seed).uniform(0, 0.6, 2) * (width, height)).astype(int)
    box = (*start, *start + np.array([width, height]) // 3)
    detections = export[0](draw_red_box((width, height), box))
    assert (detections.names.tolist(), detections.class_ids.tolist()) == (["crate"], [1])
    assert detections.scores == pytest.approx([SCORE], abs=1e-3)
    np.testing.assert_allclose(detections.boxes, [box], atol=max(width, height) / 96)


def test_yolox_boxes_are_relative_to_their_cell_in_row_major_order():
    rows = np.tile(np.float32([0.5, 0.25, 0, np.log(2)]), (32 + 8 + 2, 1))
    boxes = decode_boxes(rows, (64, 32), (8, 16, 32))
    expected = [[8, -6, 16, 10], [0, 2, 8, 18], [16, 4, 32, 36], [32, -24, 64, 40]]
    np.testing.assert_allclose(boxes[[1, 8, 32 + 5, 41]], expected, atol=1e-4)


def test_dense_family_applies_nms_per_class_without_box_voting(path):
    detector = Detector(graphs.write_yolov8(path, NAMES))
    rows = np.float32([[0, 9, 20, 20, 0.9, 0], [1, 9, 20, 20, 0.8, 0], [0, 9, 20, 20, 0, 0.7]])
    image = np.zeros((96, 96, 3), np.uint8)
    detections = detector.postprocess([rows.T[None]], detector.compute_geometry(96, 96), image)
    assert detections.names.tolist() == NAMES
    np.testing.assert_allclose(detections.boxes, [[0, 0, 10, 19]] * 2, atol=1e-4)


def test_yolox_runs_at_its_exported_shape_and_on_a_rectangle_at_other_sizes(path):
    detector = Detector(graphs.write_yolox(path, NAMES), class_names=NAMES)
    larger = detector.with_options(320)
    assert detector.compute_geometry(320, 160).input_size == (96, 96)
    assert larger.compute_geometry(320, 160).input_size == (320, 160)
    np.testing.assert_allclose(larger(FRAME).boxes, [BOX], atol=1e-2)


def test_fixed_input_rejects_another_size_and_accepts_its_own(path):
    detector = Detector(graphs.write_rf_detr(path, NAMES), size=112)
    with pytest.raises(UserError, match=r"size must be 112, not 320: .* fixed input of 112x112"):
        detector.with_options(320)


def test_downscaling_warning_advises_another_export_for_a_fixed_input(path):
    text = describe_downscaling(Detector(graphs.write_rf_detr(path, NAMES)), (1280, 720))
    assert text.endswith("export the model again at size 320, because its input size is fixed.")


@pytest.mark.parametrize(
    ("write_graph", "class_count"),
    [
        (graphs.write_yolox, 80),
        (graphs.write_rt_detr, 80),
        (partial(graphs.write_rf_detr, has_metadata=False), 91),
    ],
)
def test_unnamed_classes_are_cocos_if_their_count_is(path, write_graph, class_count):
    detector = Detector(write_graph(path, [""] * class_count))
    assert detector.classes == COCO_CLASSES == Detector().classes
    assert detector(FRAME).names.tolist() == ["toothbrush"]


def test_class_names_come_from_a_file_and_override_the_stored_ones(path, tmp_path):
    (names_path := tmp_path / "names.txt").write_bytes("\ufeff_\r\nwooden crate \r\n\r\n".encode())
    detections = Detector(graphs.write_yolov8(path, NAMES), class_names=names_path)(FRAME)
    assert (detections.names.tolist(), detections.class_ids.tolist()) == (["wooden crate"], [0])


@pytest.mark.parametrize(
    ("class_names", "message"),
    [
        (None, "no names for its 2 classes.*--class-names"),
        (["a", "b", "c"], "2 classes, but 3 class names"),
        (["a", "a"], "2 of its classes have the name 'a'"),
        (["missing.txt"], "cannot read the class names in missing.txt"),
    ],
)
def test_missing_or_invalid_class_names_are_rejected(path, class_names, message):
    with pytest.raises(UserError, match=message):
        Detector(graphs.write_yolox(path, NAMES), class_names=class_names)


def test_class_id_beyond_the_names_is_rejected_if_the_file_hides_its_class_count(path):
    graphs.write_rt_detr(path, NAMES, bias_name="renamed")
    assert Detector(path, class_names=NAMES)(FRAME).names.tolist() == ["crate"]
    with pytest.raises(UserError, match="class id 1, but has 1 names"):
        Detector(path, class_names=["pallet"])(FRAME)


def test_class_names_cannot_rename_the_classes_of_a_native_model():
    assert Detector(class_names=COCO_CLASSES[::-1]).classes == COCO_CLASSES
    with pytest.raises(UserError, match="stores its own class names"):
        Detector(class_names=NAMES)


def write_classifier(path, names):
    graph = graphs.GraphBuilder("pixels", (64, 64), graphs.RED)
    return graph.save(path, {"logits": graph.add("Mul", graph.score, np.ones((1, len(names))))})


@pytest.mark.parametrize(
    ("write_graph", "message"),
    [
        (write_classifier, r"inputs pixels 1x3x64x64 \(float\); outputs logits 1x2$"),
        (partial(graphs.write_yolov8, task="pose"), "task is pose.*output0 1x6x189"),
        (partial(graphs.write_yolox, decoded=True, objectness=1), "output 1x189x7"),
        (partial(graphs.write_yolov8, dtype=onnx.TensorProto.UINT8), r"1x3x96x96 \(uint8\)"),
    ],
)
def test_unknown_graph_is_rejected_with_its_shapes(path, write_graph, message):
    with pytest.raises(UserError, match=rf"theirs\.onnx.*{message}"):
        Detector(write_graph(path, NAMES))


def test_model_with_external_weights_is_rejected_with_the_remedy(path):
    model = onnx.load(graphs.write_yolov8(path, NAMES))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    with pytest.raises(UserError, match="weights in another file"):
        Detector(path)


def test_initializers_equal_those_that_the_onnx_package_reads():
    content = (ROOT / "models/model.onnx").read_bytes()
    tensors = onnx.load_from_string(content).graph.initializer
    expected = [(tensor.name, tuple(tensor.dims), tensor.data_type, False) for tensor in tensors]
    assert list_initializers(content) == expected


@given(st.lists(st.integers(0, 2**40) | st.text(min_size=1), min_size=1, max_size=5))
def test_set_input_shape_changes_only_shapes(tmp_path_factory, shape):
    path = graphs.write_rt_detr(tmp_path_factory.getbasetemp() / "shapes.onnx", NAMES)
    expected = onnx.load(path)
    expected.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("images", 1, shape))
    del expected.graph.value_info[:]
    for output in expected.graph.output:
        output.type.tensor_type.ClearField("shape")
    assert onnx.load_from_string(set_input_shape(path.read_bytes(), "images", shape)) == expected
