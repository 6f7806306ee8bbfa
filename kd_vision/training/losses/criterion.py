"""The loss terms of a batch, in static shapes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kd_vision.student.mixer import to_tokens
from kd_vision.student.network import Prediction
from kd_vision.training.config import LossConfig
from kd_vision.training.dataset.batch import Batch, TeacherTargets
from kd_vision.training.dataset.image_bank import find_tiles
from kd_vision.training.losses.assigner import (
    Assignment,
    assign_anchors,
    contains_points,
    gather_anchors,
)
from kd_vision.training.losses.functional import (
    box_loss,
    classification_loss,
    contrastive_loss,
    feature_map_loss,
    response_loss,
)
from kd_vision.training.losses.projections import Projections


class LossSettings(NamedTuple):
    """As tensors, so that another value needs no new compilation."""

    hard_weight: Tensor
    box_weight: Tensor
    response_weight: Tensor
    contrastive_weight: Tensor
    pair_weight: Tensor
    resolved_map_weight: Tensor
    temperature: Tensor

    @classmethod
    def from_config(cls, config: LossConfig, device: torch.device) -> "LossSettings":
        return cls(*(torch.tensor(float(getattr(config, f)), device=device) for f in cls._fields))


def compute_losses(
    prediction: Prediction, batch: Batch, projections: Projections, settings: LossSettings
) -> dict[str, Tensor]:
    """Return the weighted loss terms. Their keys are stored in checkpoints."""
    objects = batch.positives
    assignment = assign_anchors(prediction, objects, batch.layout.width, batch.layout.height)
    anchors, assigned, quality = assignment
    positive_indices = anchors * prediction.logits.shape[-1] + objects.class_ids[:, None]
    classification = classification_loss(
        prediction.logits, _create_loss_mask(prediction, batch), positive_indices, assigned, quality
    )
    box = box_loss(gather_anchors(prediction.boxes, anchors), objects.boxes[:, None]) * quality
    terms = {"hard": settings.hard_weight * classification, "box": settings.box_weight * box.sum()}
    if batch.teacher_targets is not None:
        terms |= _compute_object_distillation(
            prediction, assignment, batch.teacher_targets, projections, settings
        )
    terms = {name: term / quality.sum().clamp(min=1) for name, term in terms.items()}

    if batch.feature_maps is not None:
        # Strides 16 and 32 regress the teacher's feature map. Their anchors are the last ones.
        stride_16 = batch.feature_maps.float().permute(0, 3, 1, 2)
        targets = torch.cat(
            [to_tokens(stride_16), to_tokens(functional.avg_pool2d(stride_16, 2))], 1
        )
        projected = projections.to_feature_map(prediction.features[:, -targets.shape[1] :].float())
        terms["map"] = settings.resolved_map_weight * feature_map_loss(projected, targets)
    return terms


def _create_loss_mask(prediction: Prediction, batch: Batch) -> Tensor:
    """Return (samples, anchors, classes): where a class is annotated, and not ignored."""
    sample_count, anchor_count, class_count = prediction.logits.shape
    x, y = prediction.anchor_points.unbind(-1)
    tiles = find_tiles(batch.layout.mosaic_centers, x[None], y[None])
    ignored = batch.ignored
    inside = contains_points(ignored.boxes, x, y) & ignored.valid[:, None]
    ignore_counts = x.new_zeros(sample_count * class_count, anchor_count).index_add(
        0, ignored.sample_indices * class_count + ignored.class_ids, inside.float()
    )
    is_background = ignore_counts.view(sample_count, class_count, anchor_count).mT == 0
    return batch.annotated_classes.flatten(0, 1)[tiles] & is_background


def _compute_object_distillation(
    prediction: Prediction,
    assignment: Assignment,
    teacher: TeacherTargets,
    projections: Projections,
    settings: LossSettings,
) -> dict[str, Tensor]:
    anchors, quality = assignment.anchors, assignment.quality * teacher.valid[:, None]
    temperature = settings.temperature
    response = response_loss(
        gather_anchors(prediction.logits, anchors), teacher.logits[:, None], temperature
    )
    # An object's feature is the quality-weighted mean over its anchors, and has their total weight.
    weights = quality.sum(1)
    pooled = (gather_anchors(prediction.features, anchors) * quality[..., None]).sum(1)
    contrastive = contrastive_loss(
        projections.to_object_features(pooled / weights.clamp(min=1e-6)[:, None]),
        teacher.features.float(),
        teacher.partners.where(weights[teacher.partners] > 0, -1),
        settings.pair_weight,
    )
    return {
        "response": settings.response_weight * temperature**2 * (response * quality).sum(),
        "contrastive": settings.contrastive_weight * (contrastive * weights).sum(),
    }
