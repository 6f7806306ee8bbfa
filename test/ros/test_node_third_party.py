import pytest
from node_fixture import get_class_names

from kd_vision.ros.messages import create_image_message

onnx_graphs = pytest.importorskip(
    "onnx_graphs", reason="needs the `train` extra", exc_type=ImportError
)


def test_node_serves_a_third_party_detector_and_renames_its_classes(start, tmp_path):
    path = onnx_graphs.write_rf_detr(tmp_path / "theirs.onnx", ["a", "b"], has_metadata=False)
    fixture = start(model=str(path), class_names=["pallet", "crate"])
    camera = fixture.camera()
    frame = create_image_message(onnx_graphs.draw_red_box((224, 112), (20, 10, 120, 60)))
    response = camera.request_detections(frame)
    box = response.detections[0].bbox
    assert get_class_names(response) == ["crate"]
    assert (box.center.position.x, box.size_x, box.size_y) == pytest.approx((70, 100, 50), abs=0.01)
    assert fixture.get_statuses()[0]["input size"] == "112x112"

    assert "2 classes, but 1 class names" in fixture.set_parameters(class_names=["box"])
    assert fixture.set_parameters(class_names=["pallet", "box"]) is None
    assert get_class_names(camera.request_detections(frame)) == ["box"]
