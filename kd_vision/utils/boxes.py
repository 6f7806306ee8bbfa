"""Box areas and intersection over union."""

import numpy as np

from kd_vision.utils.array_types import Array, Boxes


def box_area(boxes: Boxes) -> Array:
    return np.asarray(np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(-1))


def box_intersection(first: Boxes, second: Boxes) -> Array:
    """Return the intersection areas, row by row."""
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    return box_area(np.concatenate([np.maximum(first[..., :2], second[..., :2]), bottom_right], -1))


def pairwise_iou(first: Boxes, second: Boxes) -> Array:
    """Return the IoU matrix, of shape (len(first), len(second))."""
    return paired_iou(first[:, None], second)


def paired_iou(first: Boxes, second: Boxes) -> Array:
    """Return the IoU, row by row."""
    intersection = box_intersection(first, second)
    return np.asarray(
        intersection / np.maximum(box_area(first) + box_area(second) - intersection, 1e-9)
    )
