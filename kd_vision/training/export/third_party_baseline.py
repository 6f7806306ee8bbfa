"""The user's own ONNX detector as the baseline that the exported file is compared with."""

from dataclasses import replace

import numpy as np

from kd_vision.evaluation.evaluator import SCORING_THRESHOLD, Score
from kd_vision.evaluation.latency import measure_call_milliseconds
from kd_vision.evaluation.report import ComparisonRow
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.detector import Detector
from kd_vision.training.export.provenance import shorten_path
from kd_vision.training.teachers.onnx_file import OnnxTeacher
from kd_vision.utils.array_types import Array, Image


class ThirdPartyBaseline:
    """Runs with its own post-processing and the student's threads, on the student's classes."""

    def __init__(
        self, teacher: OnnxTeacher, columns: Array, student: Detector, images: list[Image]
    ) -> None:
        """`columns` is the teacher's id of each student class, or -1. `images` are for timing."""
        self._teacher, self._student, self._images = teacher, student, images
        width, height = student.compute_geometry(*images[0].shape[1::-1]).input_size
        self._detector = Detector(
            teacher.detector.model.path,
            score=SCORING_THRESHOLD,
            threads=student.backend.get_thread_count(width * height),
            provider="cpu",
            class_names=teacher.detector.model.requested_names,
        )
        self._student_ids = np.flatnonzero(columns >= 0)  # by index in `classes`
        self._class_ids = np.full(len(teacher.classes), -1)  # by the teacher's id
        self._class_ids[columns[self._student_ids]] = np.arange(len(self._student_ids))
        self.classes = [student.classes[i] for i in self._student_ids]
        self.synonyms = student.synonyms
        self.milliseconds = measure_call_milliseconds(self._detector, images)

    def __call__(self, image: Image) -> Detections:
        return self._map_classes(self._detector(image))

    def _map_classes(self, detections: Detections) -> Detections:
        class_ids = self._class_ids[detections.class_ids]
        names = np.array(self.classes)[class_ids]
        return replace(detections, class_ids=class_ids, names=names)[class_ids >= 0]

    def create_row(self, score: Score | None) -> ComparisonRow:
        adapter = self._teacher.adapter
        return ComparisonRow(
            name=f"your detector, {shorten_path(self._teacher.name)} "
            f"({adapter.family}, {adapter.precision}, size {adapter.size})",
            score=score,
            parameters=adapter.parameter_count,
            file_bytes=self._detector.model.file_bytes,
            milliseconds=self.milliseconds,
        )

    def detect_examples(self) -> list[tuple[Image, Detections, Detections]]:
        """Return each image with both models' detections, which share the student's class ids."""
        examples = []
        for image in self._images:
            detections = self._map_classes(self._detector.with_options()(image))
            detections = replace(detections, class_ids=self._student_ids[detections.class_ids])
            examples.append((image, detections, self._student.with_options()(image)))
        return examples
