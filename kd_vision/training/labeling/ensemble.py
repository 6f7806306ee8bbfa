"""Combines the teachers' outputs into predictions over the student's classes.

Outputs are read from the cache one image at a time. Those of a large set take gigabytes, and
holding them all would fragment the heap, which slows every training step.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from kd_vision.training.config import TeacherConfig
from kd_vision.training.labeling.batching import BatchQueue
from kd_vision.training.labeling.feature_pca import compress_feature_maps
from kd_vision.training.labeling.image_index import ImageRecord
from kd_vision.training.labeling.inference import TeacherRunner
from kd_vision.training.labeling.predictions import (
    TeacherPredictions,
    map_to_classes,
    merge_tta_predictions,
)
from kd_vision.training.labeling.tta import TtaTransform
from kd_vision.training.teachers.base import Teacher, create_empty_feature_map
from kd_vision.training.teachers.open_vocabulary import OpenVocabularyTeacher
from kd_vision.training.teachers.presence import (
    ClassEvidence,
    ReferenceComparison,
    summarize_evidence,
)
from kd_vision.training.utils import distributed
from kd_vision.training.utils.thread_pool import create_thread_pool
from kd_vision.utils.array_types import Array
from kd_vision.utils.class_names import ClassNames


class TeacherEnsemble:
    """A class that several teachers have belongs to the last of them.

    Methods that take `indices` work on those of `images`, across the processes. An image keeps its
    process, and so its cache, whichever others are selected.
    """

    def __init__(self, teachers: Sequence[Teacher], config: TeacherConfig) -> None:
        self.teachers, self.synonyms, self._config = list(teachers), config.synonyms, config
        self._runners = [TeacherRunner(teacher, config) for teacher in teachers]

    def report_pending(self, images: Sequence[ImageRecord], indices: Sequence[int]) -> float:
        """Log each teacher's estimated time, and return the total in seconds."""
        shard = [images[index] for index in distributed.shard_indices(indices)]
        return sum(runner.report_pending(shard) for runner in self._runners)

    def count_calls(self, image: ImageRecord) -> int:
        """Return the highest number of TTA transforms among the teachers."""
        return max((len(runner.get_transforms(image)) for runner in self._runners), default=0)

    def is_cached(self, image: ImageRecord) -> bool:
        return not any(runner.find_uncached(image) for runner in self._runners)

    def cache_outputs(self, images: Iterable[ImageRecord]) -> None:
        """Store every teacher's entries. `images` is consumed slightly ahead of the inference."""
        with create_thread_pool() as pool:
            queues = [BatchQueue(runner, pool) for runner in self._runners]
            for image in images:
                for queue in queues:
                    queue.add_image(image)
            for queue in queues:
                queue.flush()

    def detect_classes(self, images: Sequence[ImageRecord], indices: Sequence[int]) -> list[str]:
        """Return the first teacher's classes that reach the positive threshold in some image."""
        runner, teacher = self._runners[0], self.teachers[0]

        def compute_max_scores(index: int) -> Array:
            image = images[index]
            (output,) = runner.get_outputs(image, [TtaTransform.from_size(image.size)])
            return np.asarray(teacher.scores(output.logits).max(0, initial=0))

        max_scores = np.max(distributed.map_indices(compute_max_scores, indices), 0)
        threshold = self._config.sure_score or teacher.get_default_thresholds()[0]
        classes = (teacher.classes[i] for i in np.flatnonzero(max_scores >= threshold))
        return ClassNames(self.synonyms).merge_lists(list(filter(None, classes)))

    def find_columns(self, classes: Sequence[str]) -> Array:
        """Return (teachers, classes): each teacher's logit index of each class, or -1."""
        names = ClassNames(self.synonyms)
        columns = np.full((len(self.teachers), len(classes)), -1)
        for teacher_index, teacher in enumerate(self.teachers):
            for name, column in names.find_indices(classes, teacher.classes).items():
                columns[:, classes.index(name)] = -1
                columns[teacher_index, classes.index(name)] = column
        return columns

    def predict(self, image: ImageRecord, columns: Array) -> TeacherPredictions:
        """Concatenate the teachers' predictions. Each teacher has its own feature columns."""
        pairs = zip(self._runners, columns, strict=True)
        parts = [_predict(runner, image, teacher_columns) for runner, teacher_columns in pairs]
        if not parts:
            return TeacherPredictions.create_empty(columns.shape[1])
        if len(parts) == 1:
            return parts[0]
        offsets = np.cumsum([0, *(part.features.shape[1] for part in parts)])
        for index, part in enumerate(parts):
            padding = (0, 0), (offsets[index], offsets[-1] - offsets[index + 1])
            parts[index] = replace(part, features=np.pad(part.features, padding))
        return TeacherPredictions.concatenate(parts)

    def collect_evidence(
        self, images: Sequence[ImageRecord], indices: Sequence[int], columns: Array
    ) -> dict[int, ClassEvidence]:
        """Return the evidence for each class of an open-vocabulary teacher, by class id."""
        evidence: dict[int, ClassEvidence] = {}
        for runner, teacher_columns in zip(self._runners, columns, strict=True):
            if isinstance(runner.teacher, OpenVocabularyTeacher):
                by_column = _collect_evidence(runner, runner.teacher, images, indices)
                evidence |= {i: by_column[c] for i, c in enumerate(teacher_columns) if c >= 0}
        return evidence

    def load_feature_maps(
        self, images: Sequence[ImageRecord], skipped: Collection[int] = ()
    ) -> list[Array]:
        """Return the first teacher's feature maps, reduced by PCA. Those of `skipped` are empty."""
        if not self._runners or not self.teachers[0].distills:
            return [create_empty_feature_map()] * len(images)

        def read_feature_map(index: int) -> Array:
            if index in skipped:
                return create_empty_feature_map()
            image = images[index]
            (output,) = self._runners[0].get_outputs(image, [TtaTransform.from_size(image.size)])
            return output.feature_map

        return compress_feature_maps(range(len(images)), read_feature_map)


def _collect_evidence(
    runner: TeacherRunner,
    teacher: OpenVocabularyTeacher,
    images: Sequence[ImageRecord],
    indices: Sequence[int],
) -> list[ClassEvidence]:
    """Return the evidence for each of the teacher's own classes."""
    columns = np.arange(len(teacher.classes))

    def measure_image(index: int) -> tuple[Array, ReferenceComparison | None]:
        predictions = _predict(runner, images[index], columns)
        comparison = teacher.compare_with_references(runner.read_cached_entries(images[index]))
        return predictions.scores.max(0, initial=0), comparison

    max_scores, comparisons = zip(*distributed.map_indices(measure_image, indices), strict=True)
    return summarize_evidence(np.array(max_scores), comparisons)


def _predict(runner: TeacherRunner, image: ImageRecord, columns: Array) -> TeacherPredictions:
    if not (transforms := runner.get_transforms(image)):
        return TeacherPredictions.create_empty(len(columns))
    outputs = runner.get_outputs(image, transforms)
    mapped = [map_to_classes(runner.teacher, output, columns) for output in outputs]
    return merge_tta_predictions(mapped, transforms, image.size)
