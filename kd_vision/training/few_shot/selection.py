"""Chooses between the few-shot methods by cross-validation, and adds the winner as a teacher."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kd_vision.evaluation.evaluator import FALLBACK_THRESHOLD
from kd_vision.training.config import LabelConfig
from kd_vision.training.dataset.builder import OpenedSources
from kd_vision.training.few_shot.cross_validation import Validation, cross_validate
from kd_vision.training.few_shot.embedding_training import EmbeddingClassifierFitter
from kd_vision.training.few_shot.examples import (
    FOLD_COUNT,
    AnnotatedImage,
    collect_examples,
    find_present_classes,
    order_by_class_coverage,
)
from kd_vision.training.few_shot.student_training import StudentFitter
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.inference import TeacherRunner
from kd_vision.training.teachers.base import Teacher
from kd_vision.training.teachers.factory import open_box_encoder
from kd_vision.training.teachers.open_vocabulary import OwlTeacher
from kd_vision.training.utils.progress import log_heartbeat, log_info
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError

MAX_VALIDATION_IMAGES = 40
ENCODER_CALLS_PER_MINUTE = 6  # of `label_minutes`: about a tenth of it, on two cores
MIN_ENCODER_CALLS = 20
LOW_AP50 = 50


class _Candidate(NamedTuple):
    method: str
    fit_teacher: Callable[[Sequence[int]], Teacher]
    validation: Validation


def add_few_shot_teacher(sources: OpenedSources, config: LabelConfig) -> OpenedSources:
    """Return `sources` with a teacher for its `few_shot_classes`."""
    if not sources.few_shot_classes:
        return sources
    start, classes = time.monotonic(), list(sources.few_shot_classes)
    images = collect_examples(sources.image_index, classes, ClassNames(config.synonyms))
    if not images or not (has_class := find_present_classes(images)).any(0).all():
        raise UserError(
            f"the labelled objects of {', '.join(classes)} must be in images that are not in the "
            "val set, to serve as examples"
        )
    images = [images[index] for index in order_by_class_coverage(has_class)]
    log_info(f"Teaching {', '.join(classes)} by example, from {len(images)} labelled images")
    candidates = _validate_methods(images, classes, config, sources.ensemble)
    # Without a score, the first one wins: the classifier needs fewer examples.
    best = max(candidates, key=lambda c: c.validation.score.ap if c.validation.score else 0)
    if best.validation.score and not best.validation.score.ap50:
        raise UserError(
            f"no teacher detects {', '.join(best.validation.thresholds)} in examples that it was "
            "not fitted to: label more images, or raise --label-minutes"
        )
    teacher = best.fit_teacher(())
    _set_thresholds(teacher, best.validation)
    return sources._replace(
        ensemble=TeacherEnsemble([*sources.ensemble.teachers, teacher], config),
        spent_seconds=time.monotonic() - start,
    )


def _validate_methods(
    images: Sequence[AnnotatedImage],
    classes: list[str],
    config: LabelConfig,
    ensemble: TeacherEnsemble,
) -> list[_Candidate]:
    """Every method is validated on the same prefix of `images`."""
    fitters: dict[str, Callable[[Sequence[int]], Teacher]] = {}
    validation_images = images[:MAX_VALIDATION_IMAGES]
    with log_heartbeat("Computing the examples' box embeddings"):
        if encoder := open_box_encoder(config, ensemble.teachers):
            validation_images = _limit_encoder_calls(validation_images, encoder, config)
            fitter = EmbeddingClassifierFitter(encoder, validation_images, classes, config)
            fitters["embeddings"] = log_heartbeat("Fitting the classifier")(fitter.fit_teacher)
    if config.example_teacher != "embeddings":
        fitters["student"] = StudentFitter(images, classes, config).fit_teacher
    candidates = []
    for method, fit_teacher in fitters.items():
        validation = cross_validate(fit_teacher, validation_images, classes, config)
        if score := validation.score:
            log_info(
                f"--example-teacher {method}: AP {score.ap:.1f}, AP50 {score.ap50:.1f} in "
                f"{FOLD_COUNT}-fold cross-validation on {score.images} examples"
            )
        candidates.append(_Candidate(method, fit_teacher, validation))
    return candidates


def _limit_encoder_calls(
    images: Sequence[AnnotatedImage], encoder: OwlTeacher, config: LabelConfig
) -> Sequence[AnnotatedImage]:
    """Return the prefix that the budget affords. It has every class, in two images if it can."""
    runner = TeacherRunner(encoder, config)
    calls = np.cumsum([len(runner.get_transforms(image.unlabeled_record)) for image in images])
    max_calls = max(MIN_ENCODER_CALLS, ENCODER_CALLS_PER_MINUTE * config.label_minutes)
    image_counts = find_present_classes(images).cumsum(0)
    covers_classes = (image_counts >= image_counts[-1].clip(max=FOLD_COUNT)).all(1)
    return images[: max(int((calls <= max_calls).sum()), int(covers_classes.argmax()) + 1)]


def _set_thresholds(teacher: Teacher, validation: Validation) -> None:
    score, thresholds = validation
    teacher.validated_thresholds = [thresholds.get(n, FALLBACK_THRESHOLD) for n in teacher.classes]
    pairs = zip(teacher.classes, teacher.validated_thresholds, strict=True)
    listed = ", ".join(f"{name} (threshold {threshold:.2f})" for name, threshold in pairs)
    log_info(f"The teacher of {listed} is {teacher.name}")
    if untested := [name for name in teacher.classes if name not in thresholds]:
        log_info(
            f"Warning: {', '.join(untested)} cannot be cross-validated, which needs the class in "
            f"{FOLD_COUNT} or more labelled images. Review the pseudo-labels with `label`."
        )
    if score and score.ap50 < LOW_AP50:
        log_info(
            f"Warning: the teacher's AP50 is only {score.ap50:.1f}, so many pseudo-labels will be "
            "wrong. Label more images, or raise --label-minutes."
        )
