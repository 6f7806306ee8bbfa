"""The loss functions, on plain tensors."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kd_vision.training.losses.assigner import EPSILON, compute_paired_iou


def response_loss(student: Tensor, teacher: Tensor, temperature: Tensor | float) -> Tensor:
    """Return KL(teacher || student) at a temperature, per row.

    `student` is (..., classes), and its background logit is 0. `teacher` is (..., classes + 1), the
    background last. A class that is -inf there is excluded from both softmaxes.
    """
    unknown = teacher.isinf()
    log_student, log_teacher = (
        functional.log_softmax(logits.masked_fill(unknown, -1e4) / temperature, -1)
        for logits in (functional.pad(student, (0, 1)), teacher)
    )
    return (log_teacher.exp() * (log_teacher - log_student)).sum(-1)


def contrastive_loss(
    student: Tensor, teacher: Tensor, partners: Tensor, weight: Tensor | float
) -> Tensor:
    """Return |t(x) - s(x)|^2 + weight |t(x) - s(x+)|^2 on unit vectors, per row.

    `partners` holds each row's x+: the row of the same object in another sample, or -1.
    """
    student, teacher = (functional.normalize(features, dim=-1) for features in (student, teacher))
    same_sample, paired = (
        (teacher - candidate).square().sum(-1)
        for candidate in (student, student.index_select(0, partners.clamp(min=0)))
    )
    return same_sample + weight * paired * (partners >= 0)


def feature_map_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean of |t - s|^2 over the positions where `teacher` is not NaN."""
    valid = ~teacher[..., :1].isnan()
    return torch.where(valid, student - teacher, 0).square().sum() / valid.sum().clamp(min=1)


def classification_loss(
    logits: Tensor, loss_mask: Tensor, indices: Tensor, assigned: Tensor, targets: Tensor
) -> Tensor:
    """Return binary cross-entropy, summed over `loss_mask` and the `assigned` ones of `indices`.

    `indices` are into the flattened logits. The target is 0 elsewhere, so no dense target tensor is
    built.
    """
    logits, loss_mask = logits.float().flatten(), loss_mask.flatten()
    selected = logits.index_select(0, indices.flatten()).view_as(indices)
    outside_mask = functional.softplus(selected) * (assigned & ~loss_mask[indices])
    as_background = (functional.softplus(logits) * loss_mask).sum() + outside_mask.sum()
    return as_background - (selected * targets).sum()


def box_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """Return 1 - complete IoU, per pair of boxes. The leading axes broadcast.

    torchvision's complete_box_iou_loss is NaN for a box of zero size, which the head can predict.
    """
    iou = compute_paired_iou(predicted, true)
    enclosing_size = torch.maximum(predicted[..., 2:], true[..., 2:]) - torch.minimum(
        predicted[..., :2], true[..., :2]
    )
    center_offset = (predicted[..., :2] + predicted[..., 2:] - true[..., :2] - true[..., 2:]) / 2
    distance = center_offset.square().sum(-1) / (enclosing_size.square().sum(-1) + EPSILON)
    predicted_angle, true_angle = (
        torch.atan2(*(boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3).unbind(-1))
        for boxes in (predicted, true)
    )
    aspect_term = 4 / math.pi**2 * (predicted_angle - true_angle) ** 2
    alpha = (aspect_term / (1 - iou + aspect_term + EPSILON)).detach()
    return 1 - iou + distance + alpha * aspect_term
