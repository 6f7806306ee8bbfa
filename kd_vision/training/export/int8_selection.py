"""Chooses the CPU file's graph: the fastest one whose AP loss is not significantly too large."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx

from kd_vision.compression.export import export_graph
from kd_vision.compression.quantization.calibration import Calibration, RangeRule
from kd_vision.compression.quantization.equalization import equalize_channels
from kd_vision.compression.quantization.gptq import round_weights
from kd_vision.compression.quantization.quantize import ModelPart, quantize
from kd_vision.compression.quantization.sensitivity import measure_output_errors
from kd_vision.evaluation.evaluator import DetectionEvaluator
from kd_vision.evaluation.significance import estimate_ap_difference_error
from kd_vision.student.fusion import fuse_batch_norms
from kd_vision.student.network import Student
from kd_vision.training.utils.progress import log_info
from kd_vision.utils.array_types import Array

EQUALIZATION_IMAGES = 24
CRITICAL_Z_SCORE = 1.645  # one-sided, at 95% confidence


class ImageCounts(NamedTuple):
    calibration: int
    rounding: int  # of those, for GPTQ
    accuracy_check: int


class Candidate(NamedTuple):
    precision: str
    graph: onnx.ModelProto


def iter_int8_candidates(
    student: Student,
    parts: Sequence[ModelPart],
    load_input: Callable[[int], Array],
    counts: ImageCounts,
) -> Iterator[Candidate]:
    """Yield calibrated graphs, the fastest first."""
    if not parts:
        return
    name = f"INT8 {' and '.join(parts)}"
    inputs = [load_input(index) for index in range(counts.rounding)]
    equalized = copy.deepcopy(student).eval()
    fuse_batch_norms(equalized)
    equalize_channels(equalized, inputs[:EQUALIZATION_IMAGES])
    calibration = Calibration(
        export_graph(round_weights(equalized, inputs)), load_input, counts.calibration
    )
    # The output error is far less noisy than AP, so it chooses between the two usual rules.
    rules: list[RangeRule] = ["average", "clipped"]
    graphs = [quantize(calibration, parts, rule) for rule in rules]
    errors = measure_output_errors(graphs, equalized, inputs)
    best_index = errors.index(min(errors))
    yield Candidate(name, graphs[best_index])
    yield Candidate(f"{name}, full ranges", quantize(calibration, parts, "full"))
    if len(parts) > 1:
        yield Candidate("INT8 backbone", quantize(calibration, ["backbone"], rules[best_index]))


def choose_candidate(
    float_graph: onnx.ModelProto,
    candidates: Iterator[Candidate],
    evaluate: Callable[[onnx.ModelProto], DetectionEvaluator] | None,
    max_cost: float,
) -> tuple[Candidate, dict[str, float]]:
    """Return the choice, and each tried precision's AP cost. `evaluate` is None without labels."""
    reference = evaluate(float_graph) if evaluate else None
    float_score = reference.compute_score() if reference else None
    costs: dict[str, float] = {}
    for candidate in candidates:
        name = candidate.precision
        if not (evaluate and reference and float_score):
            log_info(f"{name}: its AP against FP32 is not measured, as no object is labelled.")
            return candidate, costs
        evaluator = evaluate(candidate.graph)
        score = evaluator.compute_score()
        assert score
        costs[name] = round(float_score.ap - score.ap, 2)
        is_within_limit = costs[name] <= max_cost
        error = 0.0 if is_within_limit else estimate_ap_difference_error(reference, evaluator)
        details = "" if is_within_limit else f" (standard error {error:.2f}, {score.images} images)"
        log_info(f"{name}: {-costs[name]:+.2f} AP against FP32{details}")
        if costs[name] - CRITICAL_Z_SCORE * error <= max_cost:
            return candidate, costs
    if costs:
        log_info(f"INT8 costs more than int8_loss ({max_cost} AP), so the CPU file is FP32.")
    return Candidate("FP32", float_graph), costs
