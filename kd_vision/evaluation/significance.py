"""The sampling error of a difference in AP."""

import math

import numpy as np

from kd_vision.evaluation.evaluator import DetectionEvaluator

JACKKNIFE_GROUPS = 10


def estimate_ap_difference_error(first: DetectionEvaluator, second: DetectionEvaluator) -> float:
    """Return the standard error for two detectors on the same images, by a grouped jackknife.

    It is infinite if fewer than two images have objects.
    """
    group_count = min(JACKKNIFE_GROUPS, first.image_count)
    differences = []
    for group in range(group_count):
        indices = [index for index in range(first.image_count) if index % group_count != group]
        first_score, second_score = first.compute_score(indices), second.compute_score(indices)
        if not (first_score and second_score):
            return math.inf
        differences.append(first_score.ap - second_score.ap)
    return float(np.std(differences)) * math.sqrt(group_count - 1)
