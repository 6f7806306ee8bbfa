"""Ablation of the method: equal runs from the ImageNet backbone, each with one change.

It takes the flags of `train`, and needs --val and --epochs. A second call resumes from --output.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from kd_vision.cli.config_flags import parse_config
from kd_vision.cli.options import print_table
from kd_vision.compression.export import export_graph
from kd_vision.data.sources import read_labeled
from kd_vision.evaluation.evaluator import SCORING_THRESHOLD, DetectionEvaluator
from kd_vision.runtime.model_file import ModelInfo
from kd_vision.student.network import Student
from kd_vision.student.weights import load_weights, save_weights
from kd_vision.training.config import TrainConfig
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.engine.model_factory import create_state, load_initial_student
from kd_vision.training.engine.trainer import Trainer
from kd_vision.training.export.graph_runner import load_graph_detector
from kd_vision.training.run_directory import CHECKPOINT_FILE
from kd_vision.training.train_pipeline import prepare_run
from kd_vision.utils.allocator import TENSOR_MEGABYTES, reuse_large_buffers
from kd_vision.utils.atomic import write_atomically

SCORING_PROCESSES = 3


def disable_mixers(student: Student) -> None:
    """A mixer's last layer is initialized to zero, and stays there without gradients."""
    for level in student.levels:
        for parameter in level.mixer.out.parameters():
            parameter.register_hook(lambda gradient: gradient * 0)


def zero_state_matrices(student: Student) -> None:
    for level in student.levels:
        level.mixer.state_matrix.mask.zero_()


class Variant(NamedTuple):
    settings: dict[str, Any]
    change: Callable[[Student], None] = lambda _: None


VARIANTS = {
    "whole": Variant({}),
    "no-teacher": Variant({"map_weight": 0, "contrastive_weight": 0, "response_weight": 0}),
    "no-mixer": Variant({}, disable_mixers),
    "no-state-matrix": Variant({}, zero_state_matrices),
    "no-pair-term": Variant({"pair_weight": 0}),
    "adamw": Variant({"optimiser": "adamw", "trunk_rate": 0.12, "early_rate": 0.03}),
}


def train_variant(variant: Variant, splits: DatasetSplits, config: TrainConfig, path: Path) -> None:
    config = config.model_copy(update=variant.settings)
    state = create_state(load_initial_student(config), splits, config)
    variant.change(state.student)
    with tempfile.TemporaryDirectory() as directory:
        state = Trainer(state, splits, config, Path(directory, CHECKPOINT_FILE)).run()
    save_weights(state.ema.module, path)


def score_weights(path: Path, val: Path) -> list[float]:
    """Return the FP32 graph's AP and AP50, which are cached beside the weights."""
    if not (score_path := path.with_suffix(".json")).exists():
        student = load_weights(path)
        (size,) = student.sizes.tolist()
        info = ModelInfo(student.classes, size, [size], [SCORING_THRESHOLD], "FP32")
        detector = load_graph_detector(export_graph(student), info, 1)
        score = DetectionEvaluator(detector, [read_labeled(val)]).compute_score()
        assert score is not None
        write_atomically(score_path, json.dumps([score.ap, score.ap50]).encode())
    return list(json.loads(score_path.read_bytes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args, flags = parser.parse_known_args(sys.argv[1:])
    config = parse_config(TrainConfig, argparse.ArgumentParser(), flags)
    if not (config.val and config.epochs and config.init == "trunk"):
        parser.error("--val, --epochs and --init trunk are required")
    reuse_large_buffers(TENSOR_MEGABYTES)
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(SCORING_PROCESSES, get_context("spawn")) as pool,
    ):
        run_config = config.model_copy(update={"output": Path(directory)})
        splits, scores = prepare_run(run_config, Path(directory, "frames")).splits, {}
        for seed in args.seeds:
            for name in args.variants:
                if not (path := config.output / f"{name}-{seed}.safetensors").exists():
                    seeded = config.model_copy(update={"seed": seed})
                    train_variant(VARIANTS[name], splits, seeded, path)
                scores[name, seed] = pool.submit(score_weights, path, config.val)
        rows = [["variant", "AP (range)", "AP50 (range)"]]
        for name in args.variants:
            columns = zip(*(scores[name, seed].result() for seed in args.seeds), strict=True)
            rows.append([name, *(f"{mean(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in columns)])
    print_table(rows)


if __name__ == "__main__":
    main()
