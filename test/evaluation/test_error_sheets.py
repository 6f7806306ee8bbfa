import cv2
import numpy as np
import onnx_graphs
import pytest
from support import run_expecting_error, run_expecting_success, write_coco

from kd_vision import Detector
from kd_vision.data.sources import read_labeled
from kd_vision.evaluation.error_sheets import TILE_SIZE, create_error_sheet, rank_errors
from kd_vision.evaluation.evaluator import DetectionEvaluator

RED_BOX, FRAME_SIZE = (100, 20, 160, 80), (192, 96)


@pytest.fixture
def model(tmp_path):
    return onnx_graphs.write_yolox(tmp_path / "theirs.onnx", ["crate"])


@pytest.fixture
def labels(tmp_path):
    """The model finds the first image's object. It misses a small and a large one in the others."""
    frame = onnx_graphs.draw_red_box(FRAME_SIZE, RED_BOX)
    images = {
        "found.png": (frame, [(0, RED_BOX, False)]),
        "small.png": (frame, [(0, (0, 0, 9, 9), False)]),
        "large.png": (np.zeros_like(frame), [(0, (0, 0, *FRAME_SIZE), False)]),
    }
    return write_coco(tmp_path / "set", images, ["crate"])


def test_errors_are_ranked_by_score_and_then_by_area(model, labels):
    evaluator = DetectionEvaluator(Detector(model, class_names=["crate"]), [read_labeled(labels)])
    matches = evaluator.match_images(0.3)
    missed = rank_errors(matches, "false_negatives")
    assert [error.sample.path.name for error in missed] == ["large.png", "small.png"]
    assert create_error_sheet(missed, "false_negatives").shape[1] // TILE_SIZE == 2
    assert create_error_sheet([], "false_negatives").shape[1] // TILE_SIZE == 1

    sample, match = next(pair for pair in matches if len(pair[1].false_positives))
    three = match.false_positives[np.zeros(3, int)]
    three.scores[:] = 0.5, 0.75, 0.25
    ranked = rank_errors([(sample, match._replace(false_positives=three))], "false_positives")
    assert [error.error.scores[0] for error in ranked] == [0.75, 0.5, 0.25]


def test_evaluate_writes_crops_of_the_errors_and_replaces_only_its_own(model, labels, tmp_path):
    arguments = "evaluate", "--data", labels, "--model", model, "--class-names", "crate"
    arguments += "--errors", tmp_path / "errors"
    stdout = run_expecting_success(*arguments)
    assert "1 of 1 false positives at score 0.30" in stdout
    assert "2 of 2 false negatives" in stdout
    sheet = cv2.imread(str(path := tmp_path / "errors/false-positives.jpg"))
    np.testing.assert_allclose(sheet[TILE_SIZE // 2, TILE_SIZE // 2], onnx_graphs.RED, atol=5)

    cv2.imwrite(str(path), sheet)
    assert "not an output of kd_vision" in run_expecting_error(*arguments)
