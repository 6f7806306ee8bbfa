"""Task-aligned assignment: each object gets the anchors with the best score and IoU.

No shape depends on a tensor's values, so the assignment compiles and replays in a CUDA graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kd_vision.student.backbone import STRIDES
from kd_vision.student.network import Prediction
from kd_vision.training.dataset.batch import Regions

ANCHORS_PER_OBJECT = 10
WINDOW_CELLS = 7  # the side of the square of candidates around a box's center, on each level
SCORE_POWER, IOU_POWER = 0.5, 6.0
MIN_CENTER_RADIUS = 6.0  # pixels, so that the smallest box still contains an anchor point
# Without this limit, fine levels win large objects by anchor count, and the deepest is not trained.
MAX_OBJECT_STRIDES = 6
IOU_RANKS = 2**20  # resolution of the IoU that decides between two objects
EPSILON = 1e-7
MIN_ALIGNMENT = 1e-30


class Assignment(NamedTuple):
    """Each tensor is (objects, ANCHORS_PER_OBJECT)."""

    anchors: Tensor  # indices into (samples * anchors)
    assigned: Tensor  # bool: false where an object has fewer anchors
    quality: Tensor  # the anchor's target score, from 0 to 1; 0 unless assigned


def compute_paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of each pair of boxes. The leading axes broadcast."""
    intersection_size = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(
        first[..., :2], second[..., :2]
    )
    intersection, first_area, second_area = (
        extent[..., 0].clamp(min=0) * extent[..., 1].clamp(min=0)
        for extent in (
            intersection_size,
            first[..., 2:] - first[..., :2],
            second[..., 2:] - second[..., :2],
        )
    )
    return intersection / (first_area + second_area - intersection + EPSILON)


def contains_points(boxes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return (boxes, points). `x` and `y` are (points,), or (boxes, points)."""
    centers = (boxes[:, :2, None] + boxes[:, 2:, None]) / 2
    radii = (boxes[:, 2:, None] - centers).clamp(min=MIN_CENTER_RADIUS)
    return ((x - centers[:, 0]).abs() < radii[:, 0]) & ((y - centers[:, 1]).abs() < radii[:, 1])


def gather_anchors(per_anchor: Tensor, anchors: Tensor) -> Tensor:
    """Index (samples, anchors, width) by indices into (samples * anchors), in float32."""
    # Converting first keeps the gradient's accumulation out of bfloat16.
    rows = per_anchor.flatten(0, 1).float().index_select(0, anchors.flatten())
    return rows.view(*anchors.shape, per_anchor.shape[-1])


def _find_candidates(
    boxes: Tensor, width: int, height: int, anchor_count: int
) -> tuple[Tensor, Tensor]:
    """Return (objects, candidates) twice: anchor indices, and whether each one is eligible."""
    window = torch.arange(WINDOW_CELLS**2, device=boxes.device)
    center_x, center_y = ((boxes[:, i, None] + boxes[:, i + 2, None]) / 2 for i in (0, 1))
    areas = (boxes[:, 2:3] - boxes[:, :1]) * (boxes[:, 3:] - boxes[:, 1:2])
    anchors, masks, first_anchor = [], [], anchor_count
    for stride in reversed(STRIDES):
        column_count, row_count = width // stride, height // stride
        first_anchor -= column_count * row_count
        if first_anchor < 0:  # the finest level is pruned
            break
        columns = (center_x / stride).long() + window % WINDOW_CELLS - WINDOW_CELLS // 2
        rows = (center_y / stride).long() + window // WINDOW_CELLS - WINDOW_CELLS // 2
        mask = contains_points(boxes, (columns + 0.5) * stride, (rows + 0.5) * stride)
        mask = mask & (columns >= 0) & (columns < column_count) & (rows >= 0) & (rows < row_count)
        if stride != STRIDES[-1]:
            mask = mask & (areas <= (MAX_OBJECT_STRIDES * stride) ** 2)
        anchors.append((first_anchor + rows * column_count + columns) * mask)
        masks.append(mask)
    return torch.cat(anchors, 1), torch.cat(masks, 1)


@torch.no_grad()
def assign_anchors(prediction: Prediction, objects: Regions, width: int, height: int) -> Assignment:
    """`width` and `height` are the input's."""
    sample_count, anchor_count = prediction.logits.shape[:2]
    anchors, eligible = _find_candidates(objects.boxes, width, height, anchor_count)
    anchors = anchors + objects.sample_indices[:, None] * anchor_count
    ious = compute_paired_iou(gather_anchors(prediction.boxes, anchors), objects.boxes[:, None])
    scores = prediction.logits.flatten(0, 1)[anchors, objects.class_ids[:, None]].float().sigmoid()
    alignment = (scores**SCORE_POWER * ious**IOU_POWER).clamp(min=MIN_ALIGNMENT)
    alignment, top = alignment.where(eligible & objects.valid[:, None], 0).topk(ANCHORS_PER_OBJECT)
    anchors, ious = anchors.gather(1, top), ious.gather(1, top)

    # An anchor that several objects selected goes to the one with the highest IoU. The row breaks
    # ties.
    rows = torch.arange(len(anchors), device=anchors.device)[:, None]
    priorities = ((ious * IOU_RANKS).long() * len(rows) + rows + 1) * (alignment > 0)
    winners = priorities.new_zeros(sample_count * anchor_count).scatter_reduce(
        0, anchors.flatten(), priorities.flatten(), "amax"
    )
    assigned = (winners[anchors] == priorities) & (alignment > 0)
    alignment, ious = alignment * assigned, ious * assigned
    relative_alignment = alignment / alignment.amax(1, keepdim=True).clamp(min=MIN_ALIGNMENT)
    return Assignment(anchors, assigned, relative_alignment * ious.amax(1, keepdim=True))
