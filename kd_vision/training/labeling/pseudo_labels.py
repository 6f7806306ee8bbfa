"""An image's training targets, from its annotations and the teachers' predictions."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kd_vision.data.sample import Labels, Sample
from kd_vision.training.labeling.image_index import ImageRecord
from kd_vision.training.labeling.predictions import TeacherPredictions
from kd_vision.training.labeling.thresholds import ClassThresholds
from kd_vision.training.teachers.base import create_empty_feature_map
from kd_vision.training.utils.array_table import ArrayTable
from kd_vision.utils.array_types import Array, Boxes
from kd_vision.utils.boxes import pairwise_iou

MATCH_IOU = 0.5  # from which a teacher box supplies an annotated object's targets
DUPLICATE_IOU = 0.7  # from which a teacher box duplicates an annotated object under another class


@dataclass(frozen=True)
class Objects(ArrayTable):
    """A row per object."""

    boxes: Boxes
    class_ids: Array
    scores: Array  # 1 for an annotation
    ignored: Array  # bool: neither a positive nor background, for its class
    has_teacher_target: Array  # bool: the next two columns are valid
    teacher_logits: Array  # (n, classes + 1), the background last; -inf for a class it lacks
    teacher_features: Array  # (n, width)


@dataclass(frozen=True)
class Example:
    sample: Sample
    size: tuple[int, int]  # width, height
    objects: Objects
    annotated_classes: Array  # (classes,) bool: those whose absence from `objects` is background
    # (rows, columns, channels), covering the whole image
    teacher_feature_map: Array = field(default_factory=create_empty_feature_map)
    sampling_weight: float = 1  # relative to the other examples

    @property
    def present_classes(self) -> Array:
        """(classes,) bool: those with an object that is not ignored."""
        class_ids = self.objects.class_ids[~self.objects.ignored]
        return np.isin(np.arange(len(self.annotated_classes)), class_ids)


@dataclass(frozen=True)
class PseudoLabeler:
    """Creates the examples of one source."""

    class_ids: dict[str, int]  # of the classes that the source annotates, by the source's names
    thresholds: ClassThresholds

    @cached_property
    def _annotated(self) -> Array:
        """(classes,) bool."""
        return np.isin(np.arange(len(self.thresholds.positive)), list(self.class_ids.values()))

    @cached_property
    def _logit_shifts(self) -> Array:
        return np.append(self.thresholds.logit_shifts, 0).astype(np.float32)

    def __call__(self, image: ImageRecord, predictions: TeacherPredictions) -> Example:
        labels = image.sample.labels or Labels.from_rows([])
        predictions = replace(predictions, logits=predictions.logits + self._logit_shifts)
        objects = self._match_ground_truth(labels, image.size, predictions)
        if len(predictions) and not self._annotated.all():
            objects = Objects.concatenate(
                [objects, self._select_pseudo_labels(predictions, objects)]
            )
        annotated = self._annotated | self.thresholds.has_teacher
        return Example(image.sample, image.size, objects, annotated)

    def _select_pseudo_labels(
        self, predictions: TeacherPredictions, ground_truth: Objects
    ) -> Objects:
        """Return the teacher's boxes of the classes that the source does not annotate."""
        thresholds = self.thresholds
        rows, class_ids = np.nonzero(predictions.scores * ~self._annotated >= thresholds.ignore)
        candidates = predictions[rows]
        relative_scores = candidates.scores / thresholds.positive
        max_iou = pairwise_iou(candidates.boxes, ground_truth.boxes).max(1, initial=0)
        is_positive = (relative_scores.max(1) >= 1) & (class_ids == relative_scores.argmax(1))
        return Objects(
            boxes=candidates.boxes,
            class_ids=class_ids,
            scores=predictions.scores[rows, class_ids],
            ignored=~is_positive | (max_iou >= DUPLICATE_IOU),
            has_teacher_target=thresholds.distills[class_ids],
            teacher_logits=candidates.logits,
            teacher_features=candidates.features.astype(np.float16),
        )

    def _match_ground_truth(
        self, labels: Labels, size: tuple[int, int], predictions: TeacherPredictions
    ) -> Objects:
        """Return the annotated objects, each with the targets of its best-matching teacher box."""
        class_ids = np.array([self.class_ids.get(name, -1) for name in labels.names], int)
        kept = class_ids >= 0
        class_ids, boxes = class_ids[kept], labels.boxes[kept].clip(0, np.array(size * 2, "f"))
        matched = np.zeros(len(boxes), bool)
        logits = np.zeros((len(boxes), predictions.logits.shape[1]), np.float32)
        features = np.zeros((len(boxes), predictions.features.shape[1]), np.float16)
        if len(predictions):
            iou = pairwise_iou(boxes, predictions.boxes)
            match_quality = iou * (iou >= MATCH_IOU) * predictions.scores[:, class_ids].T
            matched = (match_quality.max(1) > 0.01) & self.thresholds.distills[class_ids]
            rows = match_quality[matched].argmax(1)
            logits[matched] = predictions.logits[rows]
            features[matched] = predictions.features[rows]
        scores = np.ones(len(boxes), np.float32)
        return Objects(boxes, class_ids, scores, labels.ignored[kept], matched, logits, features)
