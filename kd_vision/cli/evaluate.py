"""The `evaluate` command."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from kd_vision.cli.options import add_model_options, load_detector
from kd_vision.data.image_file import write_image
from kd_vision.data.sources import list_input_files, read_labeled
from kd_vision.evaluation.error_sheets import (
    MAX_TILES,
    SHEET_FILES,
    create_error_sheet,
    rank_errors,
)
from kd_vision.evaluation.evaluator import SCORING_THRESHOLD, DetectionEvaluator
from kd_vision.utils.atomic import write_atomically
from kd_vision.utils.errors import UserError
from kd_vision.utils.outputs import OutputGuard


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="SOURCE", help="a labelled set")
    add_model_options(parser)
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="also write the scores")
    parser.add_argument(
        "--errors",
        type=Path,
        metavar="DIR",
        help="also write images of the worst false positives and false negatives",
    )
    args = parser.parse_args(arguments)
    detector, image_set = load_detector(args, score=SCORING_THRESHOLD), read_labeled(args.data)
    guard = OutputGuard([detector.model.path, *list_input_files([image_set])])
    if args.output:
        guard.check_path(args.output)
        if args.output.suffix.lower() != ".json":
            raise UserError(f"--output {args.output} must be a .json file")
    if args.errors:
        if any(path.is_file() for path in (args.errors, *args.errors.parents)):
            raise UserError(f"--errors {args.errors} must be a directory")
        for name in SHEET_FILES.values():
            guard.check_path(args.errors / name, "--errors")
    evaluator = DetectionEvaluator(detector, [image_set])
    score = evaluator.compute_score()
    if score is None:
        raise UserError(f"{args.data} has no object of the model's classes")
    print(
        f"AP {score.ap:.1f}, AP50 {score.ap50:.1f} on {score.images} images and "
        f"{len(score.ap_per_class)} classes, at size {detector.size}"
    )
    if score.unscored_classes:
        print(f"Not scored, as the model lacks them: {', '.join(score.unscored_classes)}")
    if args.output:
        write_atomically(
            args.output, json.dumps(asdict(score) | {"size": detector.size}, indent=1).encode()
        )
    if args.errors:
        threshold = detector.model.info.get_score_threshold(detector.size)
        _write_error_sheets(evaluator, threshold, args.errors)


def _write_error_sheets(evaluator: DetectionEvaluator, threshold: float, directory: Path) -> None:
    matches = evaluator.match_images(threshold)
    for error_type, name in SHEET_FILES.items():
        errors = rank_errors(matches, error_type)
        write_image(directory / name, create_error_sheet(errors, error_type))
        print(
            f"Wrote {directory / name}: the worst {min(len(errors), MAX_TILES)} of {len(errors)} "
            f"{error_type.replace('_', ' ')} at score {threshold:.2f}"
        )
