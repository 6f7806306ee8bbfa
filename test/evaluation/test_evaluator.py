import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import run_expecting_success, write_coco

from kd_vision import Detections, Detector
from kd_vision.data.sources import read_labeled
from kd_vision.evaluation.evaluator import DetectionEvaluator


def test_evaluate_agrees_with_pycocotools_crowds_included(shapes, shapes_run, tmp_path):
    document = json.loads(shapes[1].read_text())
    for annotation in document["annotations"][::5]:
        annotation["iscrowd"] = 1
    labels = shapes[1].with_name("with_crowds.json")
    labels.write_text(json.dumps(document))
    model = "--model", shapes_run[0]
    run_expecting_success("evaluate", "--data", labels, *model, "--output", tmp_path / "score.json")
    detector = Detector(shapes_run[0], score=0.001)  # `detect` would round boxes and scores

    ids = {category["name"]: category["id"] for category in document["categories"]}
    results = [
        {
            "image_id": image_id,
            "category_id": ids[name],
            "score": score,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
        }
        for image_id, sample in enumerate(read_labeled(labels).samples, 1)
        for name, score, (x1, y1, x2, y2) in detector(sample.read()).rows()
    ]
    truth = COCO(labels)
    reference = COCOeval(truth, truth.loadRes(results), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    score = json.loads((tmp_path / "score.json").read_text())
    assert 5 < score["ap"] < 99
    assert [score["ap"], score["ap50"]] == pytest.approx(100 * reference.stats[:2], abs=0.01)


class ScriptedDetector:
    def __init__(self, *rows):
        self.classes, self.synonyms, self.rows = ["couch", "dog"], [], rows

    def __call__(self, image):
        ids = np.array([row[0] for row in self.rows], int)
        boxes = np.float32([[x, 0, x + 10, 10] for _, x, _ in self.rows]).reshape(-1, 4)
        return Detections(
            boxes, np.float32([row[2] for row in self.rows]), ids, np.array(self.classes)[ids]
        )


@pytest.fixture
def two_sofas(tmp_path):
    objects = [(0, (0, 0, 10, 10), False), (0, (20, 0, 30, 10), False), (1, (40, 0, 50, 10), False)]
    images = {"a.png": (np.zeros((10, 99, 3), np.uint8), objects)}
    return [read_labeled(write_coco(tmp_path, images, ["sofa", "pallet"]))]


def test_score_covers_common_classes_and_lists_the_others(two_sofas):
    score = DetectionEvaluator(
        ScriptedDetector((1, 60, 0.9), (0, 0, 0.8), (0, 20, 0.7)), two_sofas
    ).compute_score()
    assert (score.ap, score.unscored_classes) == (pytest.approx(100), ["pallet"])


def test_detector_without_detections_scores_0(two_sofas):
    assert DetectionEvaluator(ScriptedDetector(), two_sofas).compute_score().ap == 0


def test_best_threshold_separates_true_from_false_positives(two_sofas):
    evaluator = DetectionEvaluator(
        ScriptedDetector((0, 0, 0.9), (0, 20, 0.6), (0, 0, 0.4), (0, 60, 0.3)), two_sofas
    )
    assert evaluator.find_best_threshold() == pytest.approx(0.5, abs=0.011)
