"""The latency and AP after each compression step, from pairs of runs with and without pruning."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch
from peers import time_interleaved
from speed import create_whole_call

from kd_vision import Detector
from kd_vision.cli.options import print_table
from kd_vision.compression.export import export_graph, write_model
from kd_vision.compression.pruning.cost import CostModel
from kd_vision.compression.pruning.heads import freeze_heads, prune_heads
from kd_vision.data.sources import read_labeled
from kd_vision.evaluation.evaluator import SCORING_THRESHOLD, DetectionEvaluator
from kd_vision.runtime.model_file import CPU_FILE, load_model
from kd_vision.student.weights import FINAL_FILE, load_weights

STEPS = ("dense, FP32", "sparse, heads pruned", "channels pruned", "INT8")
UNTRAINED = STEPS[1]  # the dense network with the pruned one's head counts; only timed


def write_step_files(
    dense_run: Path, pruned_run: Path, directory: Path
) -> dict[str, tuple[Path, float]]:
    """Each step's model file and parameter count."""
    dense, fewer_heads, pruned = (
        load_weights(run / FINAL_FILE).eval() for run in (dense_run, dense_run, pruned_run)
    )
    pairs = zip(dense.levels, pruned.levels, strict=True)
    surplus = [torch.arange(after.mixer.heads, before.mixer.heads) for before, after in pairs]
    prune_heads(fewer_heads, freeze_heads(fewer_heads, surplus))
    files = {}
    for step, student in zip(STEPS, (dense, fewer_heads, pruned), strict=False):
        info = load_model((pruned_run if student is pruned else dense_run) / CPU_FILE).info
        write_model(export_graph(student), replace(info, precision="FP32"), directory / step)
        files[step] = directory / step, CostModel(student).compute_total().parameters
    return files | {STEPS[3]: (pruned_run / CPU_FILE, files[STEPS[2]][1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dense", type=Path, nargs="+", required=True, help="--no-prune runs")
    parser.add_argument("--pruned", type=Path, nargs="+", required=True, help="a run for each")
    parser.add_argument("--data", type=Path, required=True, help="a labelled set")
    args = parser.parse_args()
    labeled = read_labeled(args.data)
    images = [sample.read() for sample in labeled.samples[:20]]
    figures: dict[tuple[str, str], list[float]] = {}
    for dense_run, pruned_run in zip(args.dense, args.pruned, strict=True):
        with tempfile.TemporaryDirectory() as directory:
            files = write_step_files(dense_run, pruned_run, Path(directory))
            calls = {
                (step, f"ms{threads}"): create_whole_call(Detector(path, threads=threads), images)
                for step, (path, _) in files.items()
                for threads in (1, 2)
            }
            measurements = time_interleaved(calls, rounds=8)
            for step, (path, parameters) in files.items():
                measurements[step, "parameters"] = parameters
                if step != UNTRAINED:
                    score = DetectionEvaluator(
                        Detector(path, score=SCORING_THRESHOLD), [labeled]
                    ).compute_score()
                    assert score is not None
                    measurements[step, "ap"], measurements[step, "ap50"] = score.ap, score.ap50
        for key, value in measurements.items():
            figures.setdefault(key, []).append(value)

    rows = [["step", "parameters", "1 thread", "2 threads", "AP (each run)", "AP50 (each run)"]]
    for step in STEPS:
        count, dense_count = (mean(figures[name, "parameters"]) for name in (step, STEPS[0]))
        rows.append([step, f"{count:,.0f} ({count / dense_count - 1:+.1%})"])
        for key in ("ms1", "ms2"):
            ms, dense_ms = (mean(figures[name, key]) for name in (step, STEPS[0]))
            rows[-1].append(f"{ms:.2f} ms ({dense_ms / ms:.2f}x)")
        for key in ("ap", "ap50"):
            values = figures.get((step, key))
            rows[-1].append(
                f"{mean(values):.1f} ({' '.join(f'{x:.1f}' for x in values)})" if values else ""
            )
    print_table(rows)


if __name__ == "__main__":
    main()
