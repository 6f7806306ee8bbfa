"""Fits a logistic regression to an OWL model's box embeddings of the examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kd_vision.training.config import TeacherConfig
from kd_vision.training.few_shot.examples import AnnotatedImage
from kd_vision.training.labeling.inference import TeacherRunner
from kd_vision.training.teachers.few_shot import EmbeddingClassifierTeacher
from kd_vision.training.teachers.open_vocabulary import OwlTeacher
from kd_vision.training.utils import distributed
from kd_vision.training.utils.array_table import ArrayTable
from kd_vision.utils.array_types import Array
from kd_vision.utils.boxes import box_area, box_intersection, pairwise_iou

POSITIVE_IOU = 0.5
L2_PENALTY = 0.1  # on the summed loss, with embeddings scaled to a mean squared norm of 1
MAX_ITERATIONS = 60
INITIAL_BIAS = -5.0


@dataclass(frozen=True)
class Proposals(ArrayTable):
    """A row per box that the encoder predicts."""

    embeddings: Array  # (n, width)
    targets: Array  # (n, classes): the IoU with an object of the class, or 0 below POSITIVE_IOU
    loss_mask: Array  # (n, classes) bool


class EmbeddingClassifierFitter:
    def __init__(
        self,
        encoder: OwlTeacher,
        images: Sequence[AnnotatedImage],
        classes: list[str],
        config: TeacherConfig,
    ) -> None:
        """Run `encoder` on `images`, with the transforms that it will get on unlabelled frames."""
        self._encoder, self._classes = encoder, classes
        self._runner = TeacherRunner(encoder, config)
        self._proposals = distributed.map_sharded(self._collect_proposals, images)

    def _collect_proposals(self, image: AnnotatedImage) -> Proposals:
        record, objects = image.unlabeled_record, image.example.objects
        transforms = self._runner.get_transforms(record)
        entries = self._runner.get_entries(record, transforms)
        pairs = zip(transforms, entries, strict=True)
        boxes = np.vstack([transform.invert_boxes(entry.boxes) for transform, entry in pairs])
        iou = pairwise_iou(boxes, objects.boxes)
        iou *= (iou >= POSITIVE_IOU) & ~objects.ignored
        is_inside = box_intersection(boxes[:, None], objects.boxes) > box_area(boxes)[:, None] / 2
        is_ignored = is_inside & objects.ignored
        by_class = [objects.class_ids == class_id for class_id in range(len(self._classes))]
        return Proposals(
            np.vstack([entry.features for entry in entries]),
            np.column_stack([iou[:, columns].max(1, initial=0) for columns in by_class]),
            np.column_stack([~is_ignored[:, columns].any(1) for columns in by_class])
            & image.example.annotated_classes,
        )

    def fit_teacher(self, excluded: Sequence[int] = ()) -> EmbeddingClassifierTeacher:
        """`excluded` are indices of the images to leave out."""
        parts = [part for index, part in enumerate(self._proposals) if index not in excluded]
        weights, biases = fit_logistic_regression(Proposals.concatenate(parts))
        return EmbeddingClassifierTeacher(self._encoder, self._classes, weights, biases)


def fit_logistic_regression(proposals: Proposals) -> tuple[Array, Array]:
    """Return (width, classes) weights and (classes,) biases, for the unscaled embeddings."""
    inputs, targets, loss_mask = (torch.tensor(a).float() for a in vars(proposals).values())
    mean = inputs.mean(0)
    inputs -= mean
    scale = inputs.square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs /= scale
    weights = torch.zeros(inputs.shape[1], targets.shape[1], requires_grad=True)
    biases = torch.full(targets.shape[1:], INITIAL_BIAS, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, biases], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(
            inputs @ weights + biases, targets, loss_mask, reduction="sum"
        )
        loss = loss + L2_PENALTY * weights.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    unscaled = weights.detach() / scale
    return unscaled.numpy(), (biases.detach() - mean @ unscaled).numpy()
