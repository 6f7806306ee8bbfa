"""The per-class score thresholds that turn teacher predictions into pseudo-labels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kd_vision.training.config import TeacherConfig, split_assignment
from kd_vision.training.teachers.base import SOFTMAX_POSITIVE_THRESHOLD, Teacher
from kd_vision.training.teachers.factory import find_class_id
from kd_vision.training.teachers.open_vocabulary import OpenVocabularyTeacher
from kd_vision.training.teachers.presence import (
    ClassEvidence,
    compute_positive_threshold,
    is_class_present,
)
from kd_vision.utils.array_types import Array

IGNORE_FRACTION = 0.5  # of a positive threshold that is set for one class


class ClassThresholds(NamedTuple):
    """Each array has an entry per class."""

    has_teacher: Array  # bool
    distills: Array  # bool: the teacher's logits and features are targets too
    positive: Array  # boxes above it are pseudo-labels
    ignore: Array  # the loss ignores boxes between it and `positive`
    logit_shifts: Array  # map a sigmoid teacher's positive threshold to that of a softmax teacher

    @classmethod
    def create_disabled(cls, class_count: int) -> "ClassThresholds":
        """Return thresholds under which no class has a teacher."""
        disabled, unreachable = np.zeros(class_count, bool), np.full(class_count, np.inf)
        return cls(
            disabled, disabled.copy(), unreachable, unreachable.copy(), np.zeros(class_count)
        )


def read_class_scores(config: TeacherConfig, classes: Sequence[str]) -> dict[int, float]:
    """Return `class_scores` by class id. Raises UserError for a name that is not in `classes`."""
    return {
        find_class_id("class_scores", name, classes, config): float(score)
        for name, score in map(split_assignment, config.class_scores)
    }


def compute_class_thresholds(
    teachers: Sequence[Teacher],
    columns: Array,
    classes: Sequence[str],
    evidence: Mapping[int, ClassEvidence],
    config: TeacherConfig,
) -> ClassThresholds:
    """`columns` is (teachers, classes). `evidence` has the classes of open-vocabulary teachers.

    A prompted class that counts as absent gets no teacher, unless its threshold is given.
    """
    thresholds = ClassThresholds.create_disabled(len(classes))
    class_scores = read_class_scores(config, classes)
    for teacher_index, class_id in np.argwhere(columns >= 0).tolist():
        teacher, requested = teachers[teacher_index], class_scores.get(class_id, config.sure_score)
        positive, ignore = teacher.get_default_thresholds()
        if isinstance(teacher, OpenVocabularyTeacher):
            if not (requested or is_class_present(evidence[class_id], teacher.usual_threshold)):
                continue
            positive = compute_positive_threshold(evidence[class_id], teacher.usual_threshold)
            ignore = IGNORE_FRACTION * positive
        elif teacher.validated_thresholds:
            positive = teacher.validated_thresholds[columns[teacher_index, class_id]]
            ignore = IGNORE_FRACTION * positive
        positive = requested or positive
        if class_id in class_scores:
            ignore = min(ignore, IGNORE_FRACTION * positive)
        thresholds.has_teacher[class_id], thresholds.distills[class_id] = True, teacher.distills
        thresholds.positive[class_id] = positive
        thresholds.ignore[class_id] = min(config.unsure_score or ignore, positive)
        if not teacher.softmax:
            softmax_odds = SOFTMAX_POSITIVE_THRESHOLD / (1 - SOFTMAX_POSITIVE_THRESHOLD)
            thresholds.logit_shifts[class_id] = np.log(softmax_odds * (1 - positive) / positive)
    return thresholds
