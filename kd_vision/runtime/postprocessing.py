"""From anchor predictions to detections: thresholding, NMS and box voting."""

import cv2
import numpy as np

from kd_vision.utils.array_types import Array, Boxes
from kd_vision.utils.boxes import paired_iou

MAX_CANDIDATES = 1500
MAX_DETECTIONS = 300
VOTING_SCORE_FRACTION = 0.25  # of a kept box's score, which an anchor must exceed to vote
DUPLICATE_SCORE_DECAY = 0.25


def postprocess_predictions(
    boxes: Boxes,
    scores: Array,
    classes: Array,
    threshold: float,
    iou_threshold: float,
    size: tuple[int, int],
) -> tuple[Boxes, Array, Array]:
    """Return boxes, scores and class ids by descending score, clipped to `size` (width, height).

    `classes` holds either the logits, (anchors, classes), or their argmax, (anchors,).
    """
    anchors = np.flatnonzero(scores >= VOTING_SCORE_FRACTION * threshold)
    if len(anchors) > MAX_CANDIDATES:
        anchors = anchors[np.argpartition(scores[anchors], -MAX_CANDIDATES)[-MAX_CANDIDATES:]]
    boxes = np.minimum(np.maximum(boxes[anchors], 0), np.array(size * 2, np.float32))
    extents = boxes[:, 2:] - boxes[:, :2]
    has_area = np.minimum(extents[:, 0], extents[:, 1]) > 0
    if not has_area.all():
        anchors, boxes = anchors[has_area], boxes[has_area]
    scores, classes = scores[anchors], classes[anchors]
    class_ids = classes.argmax(1) if classes.ndim == 2 else classes.astype(np.int64)
    rows = np.flatnonzero(scores >= threshold)
    rows = rows[apply_nms(boxes[rows], scores[rows], class_ids[rows], iou_threshold)]
    rows = rows[:MAX_DETECTIONS]
    voted = _apply_box_voting(rows, boxes, scores, class_ids, iou_threshold)
    boxes, scores, class_ids = boxes[rows], scores[rows], class_ids[rows]
    distinct = apply_nms(voted, scores, class_ids, iou_threshold)
    if len(distinct) == len(rows):
        return voted, scores, class_ids
    # Voting moved some boxes onto a higher-scoring one. They keep their unvoted coordinates with a
    # decayed score, which removes them at usual thresholds and preserves the recall at low ones.
    decayed = DUPLICATE_SCORE_DECAY * scores
    boxes[distinct], decayed[distinct] = voted[distinct], scores[distinct]
    rows = apply_nms(boxes, decayed, class_ids, iou_threshold)
    rows = rows[decayed[rows] >= threshold]
    return boxes[rows], decayed[rows], class_ids[rows]


def _apply_box_voting(
    kept: Array, boxes: Boxes, scores: Array, class_ids: Array, iou_threshold: float
) -> Boxes:
    """Replace each kept box by the weighted mean of the same-class boxes that overlap it."""
    min_scores = VOTING_SCORE_FRACTION * scores[kept]
    rows, voters = np.nonzero((class_ids[kept, None] == class_ids) & (scores > min_scores[:, None]))
    kept_boxes, votes = boxes[kept], boxes[voters]
    overlapping = (paired_iou(kept_boxes[rows], votes) >= iou_threshold) | (voters == kept[rows])
    weights = (scores[voters] - min_scores[rows]) * overlapping
    # Averaging offsets leaves an edge exactly unchanged when all voters agree on it.
    group_starts = np.searchsorted(rows, np.arange(len(kept)))
    offsets = np.add.reduceat(weights[:, None] * (votes - kept_boxes[rows]), group_starts)
    return np.asarray(kept_boxes + offsets / np.add.reduceat(weights, group_starts)[:, None])


def apply_nms(boxes: Boxes, scores: Array, class_ids: Array, iou_threshold: float) -> Array:
    """Return the indices that per-class NMS keeps, by descending score."""
    # Offsetting boxes by class id makes one class-agnostic pass equal to per-class NMS.
    corners = boxes[:, :2] + class_ids[:, None] * (float(boxes.max(initial=0)) + 1)
    rectangles = np.hstack([corners, boxes[:, 2:] - boxes[:, :2]])
    indices = cv2.dnn.NMSBoxes(rectangles, scores, 0.0, iou_threshold)  # type: ignore[arg-type]
    return np.asarray(indices, np.int64).reshape(-1)
