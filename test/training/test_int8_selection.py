import numpy as np
import pytest

from kd_vision.data.sources import read_labeled
from kd_vision.evaluation.evaluator import DetectionEvaluator
from kd_vision.runtime.detections import Detections
from kd_vision.training.export.int8_selection import Candidate, choose_candidate


class ReplayDetector:
    """Returns the labels of each image in turn, except for `missed_images`."""

    synonyms = ()

    def __init__(self, image_set, missed_images):
        self.classes = list(image_set.classes)
        self._samples, self._missed_images = enumerate(image_set.samples), missed_images

    def __call__(self, image):
        index, sample = next(self._samples)
        names = np.array(sample.labels.names)
        class_ids = np.array([self.classes.index(name) for name in names])
        detections = Detections(sample.labels.boxes, np.ones(len(names)), class_ids, names)
        return detections[:0] if index in self._missed_images else detections


@pytest.mark.parametrize(
    ("missed_images", "expected"),
    [
        ([[3], []], "0"),  # 4 AP, but all from one image
        ([range(12), []], "1"),
        ([range(12), range(8)], "FP32"),
    ],
)
def test_candidate_is_rejected_only_for_a_significant_loss(missed_images, expected, shapes):
    image_set = read_labeled(shapes[1])
    candidates = (Candidate(str(index), missed) for index, missed in enumerate(missed_images))
    choice, costs = choose_candidate(
        [], candidates, lambda m: DetectionEvaluator(ReplayDetector(image_set, m), [image_set]), 1
    )
    assert costs["0"] > 1
    assert choice.precision == expected
