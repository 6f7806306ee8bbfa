"""Each expected value is computed with `math`, from the loss's definition."""

from math import atan, exp, inf, log, pi, sqrt
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from kd_vision.student.network import Prediction
from kd_vision.training.config import TrainConfig
from kd_vision.training.dataset.batch import Batch, Layout, Regions, TeacherTargets
from kd_vision.training.losses.assigner import assign_anchors
from kd_vision.training.losses.criterion import LossSettings, compute_losses
from kd_vision.training.losses.functional import (
    box_loss,
    classification_loss,
    contrastive_loss,
    response_loss,
)


def kl(teacher, student, temperature):
    p, q = ([exp(z / temperature) for z in logits] for logits in (teacher, student))
    return sum(a / sum(p) * log(a / sum(p) / (b / sum(q))) for a, b in zip(p, q, strict=True))


def cross_entropy(logit, target):
    p = 1 / (1 + exp(-logit))
    return -target * log(p) - (1 - target) * log(1 - p)


@pytest.mark.parametrize(
    ("student", "teacher"), [([-1.0], [3.0, 0.5]), ([0.5, -2.0, 1.0], [4.0, 1.0, -1.0, 2.0])]
)
@pytest.mark.parametrize("temperature", [1, 3])
def test_response_is_the_kl_divergence_with_a_background(student, teacher, temperature):
    actual = response_loss(tensor([student]), tensor([teacher]), temperature).item()
    assert actual == pytest.approx(kl(teacher, [*student, 0], temperature), rel=1e-4)
    assert actual > 0.01


def test_response_loss_has_no_gradient_for_a_class_that_the_teacher_lacks():
    student = tensor([[0.5, 7.0]], requires_grad=True)
    loss = response_loss(student, tensor([[2.0, -inf, 1.0]]), 2)
    assert loss.item() == pytest.approx(kl([2, 1], [0.5, 0], 2), rel=1e-3)
    assert torch.autograd.grad(loss, student)[0][0, 1] == 0


def test_contrastive_loss_compares_both_samples_with_the_teachers_unit_vector():
    student, teacher = tensor([[3.0, 0], [0, 2], [1, 1]]), tensor([[5.0, 0], [5, 0], [0, -1]])
    actual = contrastive_loss(student, teacher, tensor([1, 0, -1]), 0.25)
    assert actual.tolist() == pytest.approx([0 + 0.25 * 2, 2 + 0.25 * 0, 2 + sqrt(2)])


@pytest.mark.parametrize("classes", [1, 3])
def test_classification_loss_is_cross_entropy_over_the_loss_mask(classes):
    logits = torch.linspace(-3, 2, 4 * classes).reshape(4, classes)
    loss_mask = torch.ones(4, classes)
    loss_mask[[1, 3], 0] = 0  # an ignored region, in which anchor 1 was still assigned
    expected = sum(
        cross_entropy(logits[anchor, c].item(), 0.8 if (anchor, c) == (1, 0) else 0)
        for anchor in range(4)
        for c in range(classes)
        if (anchor, c) != (3, 0)
    )
    indices, assigned = tensor([1, 3]) * classes, tensor([True, False])
    actual = classification_loss(logits, loss_mask.bool(), indices, assigned, tensor([0.8, 0]))
    assert actual.item() == pytest.approx(expected)


def test_box_loss_is_one_minus_complete_iou():
    iou, distance = 4 / (8 + 12 - 4), (1 + 4) / (16 + 36)
    shape = 4 / pi**2 * (atan(4 / 2) - atan(2 / 6)) ** 2
    actual = box_loss(
        tensor([[0.0, 0, 4, 2], [1, 1, 5, 9]]), tensor([[2.0, 0, 4, 6], [1, 1, 5, 9]])
    )
    expected = 1 - iou + distance + shape**2 / (1 - iou + shape)
    assert actual.tolist() == pytest.approx([expected, 0], abs=1e-6)


SIDE = 64
ANCHORS = tensor(
    [
        (x + s / 2, y + s / 2, s)
        for s in (8, 16, 32)
        for y in range(0, SIDE, s)
        for x in range(0, SIDE, s)
    ]
)
LEFT, RIGHT = 0, 7  # the first row's first and last anchor
IDENTITY_PROJECTIONS = SimpleNamespace(
    to_object_features=torch.nn.Identity(), to_feature_map=torch.nn.Identity()
)


def create_prediction(classes):
    """LEFT has the box (0, 0, 20, 10). Only LEFT and RIGHT have a score above 0."""
    boxes, logits = torch.zeros(1, len(ANCHORS), 4), torch.full((1, len(ANCHORS), classes), -99.0)
    boxes[0, LEFT] = tensor([0, 0, 20, 10])
    logits[0, [LEFT, RIGHT]] = torch.linspace(1, -2, 2 * classes).reshape(2, classes)
    features = ANCHORS[None, :, 2:] / 16 * tensor([1.0, 0])
    return Prediction(boxes, logits, features, ANCHORS[:, :2], ANCHORS[:, 2])


def create_regions(boxes):
    zeros = torch.zeros(len(boxes), dtype=torch.int64)
    return Regions(zeros == 0, tensor(boxes).float().reshape(-1, 4), zeros, zeros)


def create_batch(annotated, positives=(), ignored=()):
    annotated = tensor(annotated).bool()
    layout = Layout(SIDE, SIDE, tensor([[50, 50]]), *[None] * 5)
    return Batch(layout, annotated.expand(1, 4, -1), *map(create_regions, (positives, ignored)))


def compute_terms(prediction, batch, **settings):
    settings = LossSettings.from_config(TrainConfig(data=["."], output=".", **settings), "cpu")
    terms = compute_losses(prediction, batch, IDENTITY_PROJECTIONS, settings)
    return {name: term.item() for name, term in terms.items()}


@pytest.mark.parametrize("classes", [1, 3])
def test_compute_losses_applies_each_configured_weight(classes):
    weights = {"response_weight": 0.3, "contrastive_weight": 0.7, "hard_weight": 2, "box_weight": 5}
    prediction, teacher = create_prediction(classes), [4.0, *[1.0] * classes]
    targets = TeacherTargets(tensor([True]), tensor([teacher]), tensor([[0.0, 3]]), tensor([-1]))
    batch = create_batch([True] * classes, [[0, 0, 20, 10]])._replace(teacher_targets=targets)
    first, *others = prediction.logits[0, [LEFT, RIGHT]].flatten().tolist()
    expected = {
        "hard": 2 * (cross_entropy(first, 1) + sum(cross_entropy(z, 0) for z in others)),
        "box": 0,
        "response": 0.3 * 3**2 * kl(teacher, [*prediction.logits[0, LEFT].tolist(), 0], 3),
        "contrastive": 0.7 * 2,
    }
    actual = compute_terms(prediction, batch, temperature=3, **weights)
    assert actual == pytest.approx(expected, abs=1e-4)


def test_feature_map_loss_covers_strides_16_and_32_where_a_target_exists():
    feature_maps = torch.full((1, 4, 4, 2), torch.nan)
    feature_maps[0, :2, :3] = tensor([5, 1])  # six anchors at stride 16, which cover one at 32
    prediction, batch = (
        create_prediction(1),
        create_batch([True])._replace(feature_maps=feature_maps),
    )
    expected = 3 * (6 * (4**2 + 1) + (3**2 + 1)) / 7
    assert compute_terms(prediction, batch, map_weight=3)["map"] == pytest.approx(expected)
    feature_maps[:] = torch.nan
    assert compute_terms(prediction, batch, map_weight=3)["map"] == 0


@pytest.mark.parametrize(
    ("flags", "weight"), [({}, 0), ({"init": "trunk"}, 8), ({"init": "trunk", "map_weight": 0}, 0)]
)
def test_feature_map_loss_is_on_by_default_only_for_a_bare_backbone(flags, weight):
    assert TrainConfig(data=["."], output=".", **flags).resolved_map_weight == weight


def test_ignored_boxes_and_unannotated_classes_are_not_background():
    prediction = create_prediction(2)
    batch = create_batch([True, False], ignored=[[0, 0, 20, 10]] * 2)
    expected = cross_entropy(prediction.logits[0, RIGHT, 0].item(), 0)
    assert compute_terms(prediction, batch)["hard"] == pytest.approx(expected)


def test_each_mosaic_tile_uses_its_own_annotated_classes():
    prediction, batch = create_prediction(2), create_batch([[1, 1], [1, 0], [0, 0], [0, 0]])
    logits = prediction.logits[0, [LEFT, RIGHT]].flatten()[:3].tolist()
    expected = sum(cross_entropy(z, 0) for z in logits)
    assert compute_terms(prediction, batch)["hard"] == pytest.approx(expected)


def test_batch_without_objects_has_only_a_background_loss():
    terms = compute_terms(create_prediction(1), create_batch([True]))
    assert sum(terms.values()) == pytest.approx(cross_entropy(1, 0) + cross_entropy(-2, 0))


def test_assigner_gives_every_object_anchors_and_no_anchor_two_objects(student):
    prediction = student(torch.randn(2, 3, 96, 128))
    boxes = tensor([[7.0, 7, 9, 9], [30, 20, 120, 90], [40, 30, 100, 80], [30, 20, 120, 90]])
    objects = Regions(torch.ones(4).bool(), boxes, tensor([0, 1, 2, 1]), tensor([0, 0, 0, 1]))
    anchors, assigned, _ = assign_anchors(prediction, objects, 128, 96)
    assert assigned.any(1).all()
    assert len(anchors[assigned].unique()) == assigned.sum()
    assert (anchors // len(prediction.strides) == objects.sample_indices[:, None]).all()


@given(st.lists(st.lists(st.integers(0, SIDE), min_size=4, max_size=4), min_size=1, max_size=5))
def test_assigned_anchors_are_distinct_and_inside_their_box(corners):
    boxes = tensor(corners).float().view(-1, 2, 2).sort(1).values.flatten(1)
    prediction = create_prediction(1)._replace(boxes=ANCHORS[None, :, :2].repeat(1, 1, 2))
    prediction.boxes.add_(tensor([-9, -9, 9, 9]))
    anchors, assigned, quality = assign_anchors(
        prediction, create_regions(boxes.tolist()), SIDE, SIDE
    )
    assert assigned.any()
    assert len(anchors[assigned].unique()) == assigned.sum()
    assert ((quality >= 0) & (quality <= assigned)).all()
    points, owners = ANCHORS[anchors[assigned], :2], boxes[assigned.nonzero()[:, 0]]
    assert ((owners[:, :2] - 6 < points) & (points < owners[:, 2:] + 6)).all()
