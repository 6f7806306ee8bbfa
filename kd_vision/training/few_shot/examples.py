"""Collects the images that annotate the few-shot classes, and splits them into folds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kd_vision.training.labeling.image_index import ImageIndex, ImageRecord
from kd_vision.training.labeling.predictions import TeacherPredictions
from kd_vision.training.labeling.pseudo_labels import Example, PseudoLabeler
from kd_vision.training.labeling.thresholds import ClassThresholds
from kd_vision.utils.array_types import Array
from kd_vision.utils.class_names import ClassNames

FOLD_COUNT = 2  # each fold costs the training of a student


class AnnotatedImage(NamedTuple):
    record: ImageRecord
    example: Example  # its annotations, over the few-shot classes

    @property
    def unlabeled_record(self) -> ImageRecord:
        """The record for which a teacher runs as it does on an unlabelled frame."""
        sample = replace(self.record.sample, labels=None)
        return self.record._replace(sample=sample, annotated_classes=())


def collect_examples(
    index: ImageIndex, classes: Sequence[str], names: ClassNames
) -> list[AnnotatedImage]:
    """Return the images of every source that annotates one of `classes`."""
    images = []
    predictions = TeacherPredictions.create_empty(len(classes))
    for image_set, records in zip(index.sets, index.records, strict=True):
        if class_ids := names.find_indices(image_set.classes, classes):
            labeler = PseudoLabeler(class_ids, ClassThresholds.create_disabled(len(classes)))
            images += [AnnotatedImage(record, labeler(record, predictions)) for record in records]
    return images


def find_present_classes(images: Sequence[AnnotatedImage]) -> Array:
    """Return (images, classes) bool: whether the image has an object of the class."""
    return np.array([image.example.present_classes for image in images])


def order_by_class_coverage(has_class: Array) -> list[int]:
    """Return every image index, so that each prefix has as many images per class as it can.

    The classes take turns, and the images without an object take one more.
    """
    groups = np.column_stack([has_class, ~has_class.any(1)])
    order = np.random.default_rng(0).permutation(len(groups))
    turns = np.where(groups[order], groups[order].cumsum(0), len(groups) + 1).min(1)
    return list(order[np.argsort(turns, kind="stable")].tolist())


def split_folds(has_class: Array) -> list[list[int]]:
    """Return the image indices of each fold, with each class spread over the folds."""
    folds: list[list[int]] = [[] for _ in range(FOLD_COUNT)]
    image_counts = np.where(has_class, has_class.sum(0), len(has_class) + 1)
    for index in np.argsort(image_counts.min(1), kind="stable").tolist():
        rarest = image_counts[index].argmin()
        counts = [
            (has_class[fold, rarest].sum() * has_class[index, rarest], len(fold)) for fold in folds
        ]
        folds[counts.index(min(counts))].append(index)
    return folds
