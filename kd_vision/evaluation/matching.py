"""Matches one image's detections to its ground truth."""

from typing import NamedTuple

import numpy as np

from kd_vision.data.sample import Labels
from kd_vision.runtime.detections import Detections
from kd_vision.utils.array_types import Array
from kd_vision.utils.boxes import box_area, box_intersection, pairwise_iou

MATCH_IOU = 0.5
MATCH_COLORS = {  # BGR, by field of MatchResult
    "true_positives": (90, 220, 90),
    "false_positives": (110, 110, 255),
    "false_negatives": (40, 200, 255),
}


class MatchResult(NamedTuple):
    """A detection inside an ignored object is neither a true nor a false positive."""

    true_positives: Detections
    false_positives: Detections
    false_negatives: Detections  # the unmatched objects, each with a score of 0


def match_detections(detections: Detections, labels: Labels, true_ids: Array) -> MatchResult:
    """`true_ids` is each object's index in the detector's classes, or -1."""
    same_class = detections.class_ids[:, None] == true_ids
    overlap = pairwise_iou(detections.boxes, labels.boxes) * (same_class & ~labels.ignored)
    inside = (
        box_intersection(detections.boxes[:, None], labels.boxes)
        > box_area(detections.boxes)[:, None] / 2
    )
    in_ignored_region = (inside & same_class & labels.ignored).any(1)
    matched, missed = np.zeros(len(detections), bool), (true_ids >= 0) & ~labels.ignored
    for row in range(len(detections)):
        if overlap[row].max(initial=0) >= MATCH_IOU:
            target = overlap[row].argmax()
            matched[row], missed[target], overlap[:, target] = True, False, 0
    scores = np.zeros(len(true_ids), np.float32)
    objects = Detections(labels.boxes, scores, true_ids, np.array(labels.names, str))
    return MatchResult(
        detections[matched], detections[~matched & ~in_ignored_region], objects[missed]
    )
