"""Scores a few-shot method on examples that it was not fitted to, and sets its thresholds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kd_vision.evaluation.evaluator import DetectionEvaluator, Score
from kd_vision.runtime.detections import Detections
from kd_vision.training.config import TeacherConfig
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.few_shot.examples import AnnotatedImage, find_present_classes, split_folds
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.image_index import compute_pixel_digest
from kd_vision.training.teachers.base import Teacher
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import log_heartbeat
from kd_vision.utils.array_types import Array, Image


class Validation(NamedTuple):
    """Both fields omit a class that is in one fold only, as it cannot be tested."""

    score: Score | None
    thresholds: dict[str, float]  # with the best F1


class _OutOfFoldDetector:
    """Adapts stored detections to DetectorProtocol."""

    def __init__(self, classes: list[str], detections: dict[str, Detections]) -> None:
        self.classes, self.synonyms, self._detections = classes, list[str](), detections

    def __call__(self, image: Image) -> Detections:
        return self._detections[compute_pixel_digest(image)]


def cross_validate(
    fit_teacher: Callable[[Sequence[int]], Teacher],
    images: Sequence[AnnotatedImage],
    classes: list[str],
    config: TeacherConfig,
) -> Validation:
    """`fit_teacher` takes the indices of the `images` that it must leave out."""
    has_class = find_present_classes(images)
    folds = split_folds(has_class)
    is_testable = np.all([has_class[fold].any(0) for fold in folds], 0)
    if not is_testable.any():
        return Validation(None, {})
    detections: dict[str, Detections] = {}
    for fold in folds:
        ensemble = TeacherEnsemble([fit_teacher(fold)], config)
        with log_heartbeat("Cross-validating"):
            detections |= _detect_objects(ensemble, [images[index] for index in fold], classes)
    detector = _OutOfFoldDetector(classes, detections)

    def evaluate_classes(class_mask: Array) -> DetectionEvaluator:
        examples = [
            replace(image.example, annotated_classes=image.example.annotated_classes & class_mask)
            for image in images
        ]
        return DetectionEvaluator(
            detector, DatasetSplits(classes, [], [], []).to_image_sets(examples)
        )

    with log_heartbeat("Cross-validating"):
        thresholds = {
            classes[i]: evaluate_classes(np.arange(len(classes)) == i).find_best_threshold()
            for i in np.flatnonzero(is_testable)
        }
        return Validation(evaluate_classes(is_testable).compute_score(), thresholds)


def _detect_objects(
    ensemble: TeacherEnsemble, images: Sequence[AnnotatedImage], classes: list[str]
) -> dict[str, Detections]:
    """Return each image's detections, by its pixel digest."""
    columns = ensemble.find_columns(classes)

    def detect_image(image: AnnotatedImage) -> tuple[str, Detections]:
        predictions = ensemble.predict(image.unlabeled_record, columns)
        return image.record.pixel_digest, predictions.to_detections(classes)

    return dict(distributed.map_sharded(detect_image, images))
