"""Which prompted classes count as present, and their thresholds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kd_vision.training.config import TeacherConfig
from kd_vision.training.labeling.thresholds import compute_class_thresholds
from kd_vision.training.teachers.factory import open_teacher
from kd_vision.training.teachers.presence import ClassEvidence
from kd_vision.utils.errors import UserError

CLASSES = ["forklift", "pallet"]


@pytest.fixture(scope="module")
def owl():
    return open_teacher("google/owlvit-base-patch32", 320, CLASSES)  # it loads no weights


def compute_thresholds(teacher, max_scores, chance_score, is_outscored=False, **flags):
    evidence = ClassEvidence(max_scores, np.full(len(max_scores), is_outscored), chance_score)
    return compute_class_thresholds(
        [teacher], np.array([[0, 1]]), CLASSES, {0: evidence, 1: evidence}, TeacherConfig(**flags)
    )


def count_positive_images(teacher, max_scores, *arguments, **flags):
    """`max_scores` has each image's only box."""
    thresholds = compute_thresholds(teacher, max_scores, *arguments, **flags)
    return (max_scores >= thresholds.positive[0]).sum()


@pytest.mark.parametrize("chance_score", [0.15, np.inf])
@pytest.mark.parametrize("frames", [24, 300, 1500])
def test_prompt_with_only_chance_scores_counts_as_absent(owl, frames, chance_score):
    absent = np.random.default_rng(0).uniform(0.02, 0.25, frames)
    absent[: frames // 300] = 0.4
    rare = np.where(np.arange(frames) % 50 == 10, 0.5, absent)

    assert count_positive_images(owl, absent, chance_score) == 0
    assert count_positive_images(owl, rare, chance_score) >= (rare == 0.5).sum()
    assert 0.2 <= compute_thresholds(owl, rare, chance_score).positive[0] < 0.5


@given(st.floats(0.005, 0.08), st.integers(10, 200))
def test_low_scoring_class_is_kept_if_the_scene_scores_low_throughout(owl, chance_score, frames):
    background = np.linspace(0.1, 1, frames) * chance_score
    has_object = np.arange(frames) % 4 == 0
    scores = np.where(has_object, max(3 * chance_score, 0.04), background)

    assert count_positive_images(owl, scores, chance_score) == has_object.sum()
    assert count_positive_images(owl, background, chance_score) == 0


def test_high_scores_on_boxes_that_a_common_noun_fits_better_count_as_absent(owl):
    scores = np.full(20, 0.5)
    assert count_positive_images(owl, scores, 0.05, is_outscored=False) == 20
    assert count_positive_images(owl, scores, 0.05, is_outscored=True) == 0


@pytest.mark.parametrize(("sure_score", "positive_count"), [(0.1, 2), (0.3, 1), (0.6, 0)])
def test_sure_score_replaces_the_presence_check(owl, sure_score, positive_count):
    scores = np.array([0.1, 0.42])
    assert count_positive_images(owl, scores, 0.2, True, sure_score=sure_score) == positive_count


def test_class_score_applies_to_its_class_alone(owl):
    flags = {"class_scores": ["Pallet=0.04"], "sure_score": 0.5}
    thresholds = compute_thresholds(owl, np.array([0.01, 0.05]), 0.1, **flags)
    assert thresholds.positive.tolist() == [0.5, 0.04]
    assert thresholds.ignore[1] == 0.02
    with pytest.raises(UserError, match=r"class_scores names 'palet'.* Did you mean pallet"):
        compute_thresholds(owl, np.zeros(2), 0.1, class_scores=["palet=0.1"])
