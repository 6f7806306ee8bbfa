"""Maps a teacher's outputs to the student's classes, and merges them across TTA transforms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kd_vision.runtime.detections import Detections
from kd_vision.training.labeling.tta import TtaTransform
from kd_vision.training.teachers.base import Teacher, TeacherOutput
from kd_vision.training.utils.array_table import ArrayTable
from kd_vision.utils.array_types import Array, Boxes
from kd_vision.utils.boxes import pairwise_iou

MERGE_IOU = 0.55  # between boxes from two transforms
MIN_SCORE = 0.01  # for a teacher whose `min_score` is not lower


@dataclass(frozen=True)
class TeacherPredictions(ArrayTable):
    boxes: Boxes
    scores: Array  # (n, classes)
    logits: Array  # (n, classes + 1), the background last; -inf for another teacher's class
    features: Array  # (n, width)

    @classmethod
    def create_empty(cls, classes: int, feature_width: int = 0) -> "TeacherPredictions":
        widths = 4, classes, classes + 1, feature_width
        return cls(*(np.zeros((0, width), np.float32) for width in widths))

    def to_detections(self, classes: Sequence[str]) -> Detections:
        """Give each box its highest-scoring class."""
        rows = self[np.argsort(-self.scores.max(1), kind="stable")]
        class_ids = rows.scores.argmax(1)
        return Detections(rows.boxes, rows.scores.max(1), class_ids, np.array(classes)[class_ids])


def map_to_classes(
    teacher: Teacher, teacher_output: TeacherOutput, columns: Array
) -> TeacherPredictions:
    """`columns` is the teacher's index of each student class, or -1."""
    logits, known = teacher_output.logits.astype(np.float32), columns >= 0
    # Under a softmax, the classes that the student lacks are merged into the background.
    others = np.delete(logits, columns[known], axis=1) if teacher.softmax else logits[:, -1:]
    background = np.logaddexp.reduce(others, axis=1, keepdims=True)
    class_logits = np.hstack([np.where(known, logits[:, columns], -np.inf), background])
    scores = teacher.scores(logits)[:, columns] * known
    return TeacherPredictions(teacher_output.boxes, scores, class_logits, teacher_output.features)[
        scores.max(1) >= min(MIN_SCORE, teacher.min_score)
    ]


def merge_tta_predictions(
    tta_predictions: Sequence[TeacherPredictions],
    transforms: Sequence[TtaTransform],
    size: tuple[int, int],
) -> TeacherPredictions:
    """Return a row per object. Its score is the mean over flips, in its best-scoring region."""
    if len(transforms) == 1:
        return tta_predictions[0]
    parts = []
    for predictions, transform in zip(tta_predictions, transforms, strict=True):
        boxes = transform.invert_boxes(predictions.boxes)
        parts.append(
            replace(predictions, boxes=boxes)[~transform.find_truncated_boxes(boxes, size)]
        )
    candidates = TeacherPredictions.concatenate(parts)
    transform_indices = np.repeat(np.arange(len(transforms)), [len(part) for part in parts])
    flip_count = 1 + any(transform.flipped for transform in transforms)
    max_scores, class_ids = candidates.scores.max(1), candidates.scores.argmax(1)
    overlap = pairwise_iou(candidates.boxes, candidates.boxes) * (class_ids[:, None] == class_ids)
    np.fill_diagonal(overlap, 2)
    unmerged, anchors = np.ones(len(candidates), bool), []
    for anchor in np.argsort(-max_scores, kind="stable"):
        if not unmerged[anchor]:
            continue
        neighbors = np.flatnonzero(unmerged & (overlap[anchor] >= MERGE_IOU))
        neighbors = neighbors[np.argsort(-overlap[anchor, neighbors], kind="stable")]
        members = neighbors[
            np.unique(transform_indices[neighbors], return_index=True)[1]
        ]  # the highest IoU from each transform
        unmerged[members] = False
        by_region = np.zeros(
            (len(transforms) // flip_count, candidates.scores.shape[1]), np.float32
        )
        np.add.at(
            by_region,
            transform_indices[members] // flip_count,
            candidates.scores[members] / flip_count,
        )
        candidates.boxes[anchor] = np.average(candidates.boxes[members], 0, max_scores[members])
        candidates.scores[anchor] = by_region.max(0)
        anchors.append(anchor)
    return candidates[np.array(anchors, int)]
