import numpy as np
import onnx_graphs
import pytest
from onnx_graphs import SCORE, draw_red_box
from support import ROOT, run_train_in_process, write_coco

from kd_vision import Detector, UserError
from kd_vision.training.config import TeacherConfig
from kd_vision.training.teachers.factory import choose_teachers

NAMES = ["pallet", "crate"]


def open_onnx_teacher(path, names=NAMES):
    (teacher,) = choose_teachers(
        TeacherConfig(teacher=str(path), teacher_class_names=names), [], []
    )
    return teacher


def test_teacher_merges_the_rows_of_one_box_into_its_class_scores(tmp_path):
    teacher = open_onnx_teacher(onnx_graphs.write_rt_detr(tmp_path / "theirs.onnx", NAMES))
    output = teacher(draw_red_box((192, 96), (20, 10, 120, 60)))
    np.testing.assert_allclose(output.boxes, [(20, 10, 120, 60)], atol=1e-3)
    np.testing.assert_allclose(teacher.scores(output.logits), [(SCORE / 2, SCORE)], atol=1e-3)
    assert teacher(np.zeros((96, 96, 3), np.uint8)).logits.shape == (0, 3)


def test_fingerprint_changes_with_the_graph_and_the_reported_classes(tmp_path):
    first, second = (
        onnx_graphs.write_yolox(tmp_path / f"{objectness}.onnx", NAMES, objectness=objectness)
        for objectness in (0.9, 0.95)
    )
    settings = (first, NAMES), (first, NAMES), (second, NAMES), (first, ["_", "crate"])
    fingerprints = [open_onnx_teacher(*setting).fingerprint for setting in settings]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3


@pytest.mark.parametrize(
    ("path", "message"),
    [("gone.onnx", "does not exist"), (ROOT / "models/model.onnx", "name its run directory")],
)
def test_missing_file_or_exported_student_is_rejected_as_a_teacher(path, message):
    with pytest.raises(UserError, match=message):
        open_onnx_teacher(path, [])


def test_onnx_detector_teaches_a_student_and_the_report_compares_them(tmp_path, capsys):
    # The bundled weights have this class, which takes fewer steps to adapt than a new one.
    names, random, sets = ["pallet", "stop sign"], np.random.default_rng(0), []
    for name, count in (("train", 24), ("val", 6)):
        starts = random.integers(0, 30, (count, 2))
        boxes = np.hstack([starts, starts + random.integers(20, 34, (count, 2))]).tolist()
        images = {
            f"{i}.png": (draw_red_box((64, 64), box), [(0, box, False)])
            for i, box in enumerate(boxes)
        }
        sets.append(write_coco(tmp_path / name, images, ["stop sign"]))
    teacher = onnx_graphs.write_yolox(tmp_path / "theirs.onnx", names, size=(64, 64))
    run_train_in_process(
        *("--data", sets[0].parent / "images", "--val", sets[1], "--teacher", teacher),
        *("--teacher-class-names", *names, "--size", 64, "--sizes", 64, "--epochs", 14),
        *("--batch-size", 4, "--cpu-int8", "--output", tmp_path / "run"),
    )
    student = Detector(tmp_path / "run")
    assert student.classes == ["stop sign"]
    assert student.model.info.origin["score"]["ap50"] > 50
    page = (tmp_path / "run/report.html").read_text()
    assert "your detector, theirs.onnx (YOLOX, FP32, size 64)" in page
    for text in (capsys.readouterr().out, page):
        assert "and 100.0, on 6 images" in text
