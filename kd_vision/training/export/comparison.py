"""Scores and times the teachers, the dense student and the exported file on the same images."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from kd_vision.compression.export import export_graph
from kd_vision.data.frame_selection import allocate_quotas, sample_evenly
from kd_vision.data.sample import ImageSet
from kd_vision.evaluation.evaluator import (
    SCORING_THRESHOLD,
    DetectionEvaluator,
    DetectorProtocol,
    Score,
)
from kd_vision.evaluation.latency import measure_call_milliseconds
from kd_vision.evaluation.report import Comparison, ComparisonRow, SideBySide
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.model_file import CPU_FILE
from kd_vision.student.weights import DENSE_FILE, load_weights
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.export.graph_runner import load_graph_detector
from kd_vision.training.export.provenance import shorten_path
from kd_vision.training.export.third_party_baseline import ThirdPartyBaseline
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.predictions import map_to_classes
from kd_vision.training.teachers.base import Teacher
from kd_vision.training.teachers.onnx_file import OnnxTeacher
from kd_vision.utils.array_types import Array, Image

SCORED_IMAGES = 60  # a teacher takes up to a second for each
TIMED_IMAGES = 3
# An ONNX teacher is scored on as many more images as it processes in this time.
ONNX_SCORING_SECONDS, MAX_SCORED_IMAGES = 15, 500


class TeacherDetector:
    """Adapts a teacher to DetectorProtocol. It uses neither TTA nor the cache."""

    def __init__(
        self, teacher: Teacher, columns: Array, classes: list[str], synonyms: list[str]
    ) -> None:
        self.teacher, self._columns, self.synonyms = teacher, columns[columns >= 0], synonyms
        self.classes = [classes[i] for i in np.flatnonzero(columns >= 0)]
        self.call_seconds: list[float] = []

    def __call__(self, image: Image) -> Detections:
        start = time.perf_counter()
        predictions = map_to_classes(self.teacher, self.teacher(image), self._columns)
        self.call_seconds.append(time.perf_counter() - start)
        return predictions.to_detections(self.classes)


def compare_models(
    ensemble: TeacherEnsemble, splits: DatasetSplits, run_directory: Path, pruned: bool
) -> Comparison:
    all_sets, description = splits.get_evaluation_sets()
    samples = [sample for image_set in all_sets for sample in image_set.samples]
    images = [sample.read() for sample in sample_evenly(samples, TIMED_IMAGES)]
    exported = Detector(run_directory / CPU_FILE, score=SCORING_THRESHOLD, provider="cpu")
    all_columns = ensemble.find_columns(splits.classes)
    baseline, image_count = None, SCORED_IMAGES
    if ensemble.teachers and isinstance(first := ensemble.teachers[0], OnnxTeacher):
        baseline = ThirdPartyBaseline(first, all_columns[0], exported, images)
        if len(ensemble.teachers) == 1:
            affordable_count = int(1000 * ONNX_SCORING_SECONDS / baseline.milliseconds)
            image_count = min(max(affordable_count, SCORED_IMAGES), MAX_SCORED_IMAGES)
    sets = _sample_sets(all_sets, image_count)
    # A teacher is not scored against its own pseudo-labels.
    teacher_sets = [] if splits.model_labeled and not splits.val else sets
    rows = []
    for teacher, columns in zip(ensemble.teachers, all_columns, strict=True):
        if baseline and isinstance(teacher, OnnxTeacher):
            rows.append(baseline.create_row(_compute_score(baseline, teacher_sets)))
        else:
            adapter = TeacherDetector(teacher, columns, splits.classes, ensemble.synonyms)
            rows.append(_measure_teacher(adapter, teacher_sets, images))

    def measure_student(name: str, detector: Detector, parameters: float) -> DetectionEvaluator:
        evaluator = DetectionEvaluator(detector, sets)
        milliseconds = measure_call_milliseconds(detector, images)
        file_bytes = detector.model.file_bytes
        score = evaluator.compute_score()
        rows.append(ComparisonRow(name, score, int(parameters), file_bytes, milliseconds))
        return evaluator

    info, stages = exported.model.info, exported.model.info.origin["stages"]
    if (dense_path := run_directory / DENSE_FILE).exists():
        graph = export_graph(load_weights(dense_path))
        dense = load_graph_detector(graph, replace(info, precision="FP32"))
        name = "dense student, FP32, when pruning began" if pruned else "dense student, FP32"
        measure_student(name, dense, stages[0]["parameters"])
    name = f"exported file, {info.precision}"
    evaluator = measure_student(name, exported, stages[-1]["parameters"])
    side_by_side = SideBySide(rows[0], rows[-1], baseline.detect_examples()) if baseline else None
    return Comparison(run_directory / CPU_FILE, rows, evaluator, description, side_by_side)


def _sample_sets(sets: list[ImageSet], image_count: int) -> list[ImageSet]:
    quotas = allocate_quotas([len(image_set.samples) for image_set in sets], image_count)
    return [
        replace(image_set, samples=sample_evenly(image_set.samples, quota))
        for image_set, quota in zip(sets, quotas, strict=True)
    ]


def _compute_score(detector: DetectorProtocol, sets: list[ImageSet]) -> Score | None:
    if not DetectionEvaluator.can_score(detector, sets):
        return None
    return DetectionEvaluator(detector, sets).compute_score()


def _measure_teacher(
    detector: TeacherDetector, sets: list[ImageSet], images: list[Image]
) -> ComparisonRow:
    score = _compute_score(detector, sets)
    for image in images[len(detector.call_seconds) :]:
        detector(image)
    parameters = list(detector.teacher.network.parameters())
    return ComparisonRow(
        name=f"teacher, {shorten_path(detector.teacher.name)}",
        score=score,
        parameters=sum(parameter.numel() for parameter in parameters),
        file_bytes=sum(parameter.nbytes for parameter in parameters),
        milliseconds=1000 * median(detector.call_seconds),
    )
