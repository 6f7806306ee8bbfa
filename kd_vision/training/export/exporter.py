"""From a trained student to both model files, each verified, calibrated and scored."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from kd_vision.compression.export import export_graph, write_model
from kd_vision.compression.quantization.calibration import Calibration
from kd_vision.compression.quantization.quantize import quantize
from kd_vision.compression.verification import ExportError, verify_graph
from kd_vision.data.sample import ImageSet
from kd_vision.evaluation.evaluator import (
    CANDIDATE_THRESHOLDS,
    FALLBACK_THRESHOLD,
    DetectionEvaluator,
)
from kd_vision.runtime.model_file import CPU_FILE, GPU_FILE, ModelInfo
from kd_vision.runtime.preprocessing import compute_letterbox, letterbox
from kd_vision.runtime.provenance import Provenance
from kd_vision.student.network import Student
from kd_vision.training.config import MAX_CALIBRATION_IMAGES, ModelFileConfig
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.export.graph_runner import load_graph_detector
from kd_vision.training.export.int8_selection import (
    Candidate,
    ImageCounts,
    choose_candidate,
    iter_int8_candidates,
)
from kd_vision.training.utils.device import get_thread_count
from kd_vision.training.utils.progress import log_info
from kd_vision.utils.array_types import Array

GPTQ_IMAGES = 48
INT8_CHECK_IMAGES = 300  # with fewer, noise would hide the cost of INT8
REFERENCE_PIXELS = 416 * 416  # larger inputs have more objects each, so fewer of them are used


class ModelExporter:
    def __init__(
        self,
        student: Student,
        size: int,
        splits: DatasetSplits,
        config: ModelFileConfig,
        provenance: Provenance,
        default_thresholds: Sequence[float] = (),
    ) -> None:
        """`size` is the default input size. `default_thresholds` apply if no image has labels."""
        self._student, self._splits, self._config = student.cpu().eval(), splits, config
        sizes = student.sizes.tolist()
        thresholds = list(default_thresholds) or [FALLBACK_THRESHOLD] * len(sizes)
        self._info = ModelInfo(splits.classes, size, sizes, thresholds, "FP32", provenance)
        order = np.random.default_rng(config.seed).permutation(len(splits.examples))
        self._shuffled = [splits.examples[i] for i in order]
        scale = min(1.0, REFERENCE_PIXELS / math.prod(splits.compute_input_shape(size)))
        calibration, rounding, accuracy_check = (
            math.ceil(scale * count)
            for count in (MAX_CALIBRATION_IMAGES, GPTQ_IMAGES, INT8_CHECK_IMAGES)
        )
        calibration = max(len(sizes), min(calibration, config.calibration_images, len(order)))
        self._counts = ImageCounts(calibration, min(rounding, calibration), accuracy_check)

    def write_files(self, directory: Path) -> ModelInfo:
        """Write both files, and return the CPU file's metadata."""
        splits, info, score = self._splits, self._info, None
        (precision, graph), int8_costs = self._choose_cpu_graph()
        if held_out := splits.to_image_sets(splits.held_out or splits.examples):
            evaluators = {
                size: self._evaluate(graph, held_out, size, for_ap=size == info.size)
                for size in info.sizes
            }
            thresholds = [evaluator.find_best_threshold() for evaluator in evaluators.values()]
            info = replace(info, score_thresholds=thresholds)
            score = evaluators[info.size].compute_score()
        evaluation_sets, description = splits.get_evaluation_sets()
        if splits.val:
            score = self._evaluate(graph, evaluation_sets, info.size).compute_score()

        gpu_graph, gpu_precision = self._create_gpu_graph()
        write_model(gpu_graph, replace(info, precision=gpu_precision), directory / GPU_FILE)
        provenance: Provenance = {
            **info.origin,
            "int8_cost": int8_costs,
            "score": score.to_stored(description) if score else None,
        }
        info = replace(info, precision=precision, origin=provenance)
        write_model(graph, info, directory / CPU_FILE)
        return info

    def _load_input(self, index: int) -> Array:
        """Return a training image as the network's input. Consecutive indices cycle the sizes."""
        size = self._info.sizes[index % len(self._info.sizes)]
        image = self._shuffled[index % len(self._shuffled)].sample.read()
        return letterbox(image, compute_letterbox(image.shape[1], image.shape[0], size))

    def _export_verified(self, dtype: torch.dtype) -> onnx.ModelProto:
        graph = export_graph(self._student, dtype)
        for index in range(len(self._info.sizes)):
            verify_graph(graph, self._student, self._load_input(index), dtype)
        return graph

    def _create_gpu_graph(self) -> tuple[onnx.ModelProto, str]:
        try:
            graph, precision = self._export_verified(torch.float16), "FP16"
        except ExportError as error:
            log_info(f"FP16 is too imprecise for this network, so the GPU file is FP32: {error}")
            graph, precision = self._export_verified(torch.float32), "FP32"
        if not self._config.gpu_int8:
            return graph, precision
        calibration = Calibration(graph, self._load_input, self._counts.calibration)
        graph = quantize(calibration, self._config.gpu_int8, tensorrt=True)
        return graph, f"{precision}, with INT8 attention"

    def _choose_cpu_graph(self) -> tuple[Candidate, dict[str, float]]:
        parts = sorted(set(self._config.cpu_int8))
        # Only a difference is measured, so training images may supplement the held-out ones.
        examples = [*self._splits.held_out, *self._shuffled[::-1]]
        labeled = [example for example in examples if example.annotated_classes.any()]
        sets = self._splits.to_image_sets(labeled[: self._counts.accuracy_check])
        return choose_candidate(
            self._export_verified(torch.float32),
            iter_int8_candidates(self._student, parts, self._load_input, self._counts),
            partial(self._evaluate, sets=sets, size=self._info.size) if sets and parts else None,
            self._config.int8_loss,
        )

    def _evaluate(
        self, graph: onnx.ModelProto, sets: Sequence[ImageSet], size: int, for_ap: bool = True
    ) -> DetectionEvaluator:
        detector = load_graph_detector(graph, replace(self._info, size=size), get_thread_count())
        if not for_ap:  # low-scoring boxes take a third of the time
            detector = detector.with_options(size, float(CANDIDATE_THRESHOLDS[0]))
        return DetectionEvaluator(detector, sets)
