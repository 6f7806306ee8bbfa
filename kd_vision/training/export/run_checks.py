"""Finds the reasons to distrust a finished run: too few steps or images, or no detections."""

from kd_vision.data.frame_selection import sample_evenly
from kd_vision.evaluation.evaluator import DetectionEvaluator
from kd_vision.evaluation.report import Comparison, RunProblems
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.model_file import ModelInfo
from kd_vision.training.dataset.splits import DatasetSplits

MIN_STEPS = 100
MIN_SCORED_IMAGES = 30
MIN_CHECKED_OBJECTS = 10  # a working model may miss all of fewer
CHECKED_TRAINING_IMAGES = 30
LONGER_RUN_ADVICE = "Run the same command with a larger --minutes or --epochs to continue."


def check_run(info: ModelInfo, comparison: Comparison, splits: DatasetSplits) -> RunProblems:
    """`info` is the metadata of the file that `comparison` scored."""
    warnings, steps, score = [], info.origin["steps"], info.origin["score"]
    if steps < MIN_STEPS:
        warnings.append(
            f"Training made only {steps} steps, and needs at least {MIN_STEPS}. {LONGER_RUN_ADVICE}"
        )
    advice = f"Give at least {MIN_SCORED_IMAGES} labelled images with --val, or more --data."
    if not score:
        warnings.append(f"The model has no score: its evaluation images have no object. {advice}")
    elif not (splits.val or splits.held_out):
        warnings.append(f"The score is from the training images, so it is too high. {advice}")
    elif score["images"] < MIN_SCORED_IMAGES:
        warnings.append(f"The score is unreliable: it is from {score['images']} images. {advice}")
    return RunProblems(warnings, _find_failure(info, comparison, splits))


def _find_failure(info: ModelInfo, comparison: Comparison, splits: DatasetSplits) -> str | None:
    threshold = info.get_score_threshold(info.size)
    detected_count, object_count = _count_objects(comparison.evaluator, threshold)
    if not detected_count and object_count < MIN_CHECKED_OBJECTS:
        examples = [example for example in splits.examples if not example.objects.ignored.all()]
        sets = splits.to_image_sets(sample_evenly(examples, CHECKED_TRAINING_IMAGES))
        evaluator = DetectionEvaluator(Detector(comparison.model, provider="cpu"), sets)
        detected_count, training_count = _count_objects(evaluator, threshold)
        object_count += training_count
    if detected_count:
        return None
    return (
        f"The model detects none of {object_count} objects at its stored score threshold of "
        f"{threshold:.2f}. {LONGER_RUN_ADVICE} If that fails too, check the labels and --size."
    )


def _count_objects(evaluator: DetectionEvaluator, threshold: float) -> tuple[int, int]:
    """Return the number of true positives, and of all objects."""
    matches = [match for _, match in evaluator.match_images(threshold)]
    detected_count = sum(len(match.true_positives) for match in matches)
    return detected_count, detected_count + sum(len(match.false_negatives) for match in matches)
