"""AP against latency over input sizes, for kd_vision and pretrained YOLOX, and the speedup."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from peers import Yolox, resize_to_camera
from speed import OURS, time_against_peers

from kd_vision import Detector
from kd_vision.cli.options import print_table
from kd_vision.data.sources import read_labeled
from kd_vision.evaluation.evaluator import SCORING_THRESHOLD, DetectionEvaluator, DetectorProtocol

ROUNDS = 20


class Point(NamedTuple):
    size: int
    milliseconds: float
    ap: float
    ap50: float


def interpolate_latency(curve: Sequence[Point], ap: float) -> float | None:
    """Return the latency at which `curve` reaches `ap`, or None outside its range.

    The interpolation is linear in log latency, on the curve's Pareto front.
    """
    front: list[Point] = []
    for point in sorted(curve, key=lambda point: point.milliseconds):
        if not front or point.ap > front[-1].ap:
            front.append(point)
    if not front[0].ap <= ap <= front[-1].ap:
        return None
    log_latencies = np.log([point.milliseconds for point in front])
    return float(np.exp(np.interp(ap, [point.ap for point in front], log_latencies)))


def save_plot(curves: dict[str, list[Point]], title: str, path: Path) -> None:
    figure = Figure((6.5, 4), layout="tight")
    axes = figure.subplots()
    for (name, curve), timed in zip(curves.items(), ("whole call", "network alone"), strict=True):
        sizes, latencies, aps, _ = zip(*curve, strict=True)
        axes.plot(latencies, aps, "o-", label=f"{name}, {timed}")
        for size, *position in zip(sizes, latencies, aps, strict=True):
            offset = (-16, 5) if name == OURS else (4, -12)
            axes.annotate(size, tuple(position), offset, textcoords="offset points", fontsize=8)
    axes.set(xlabel="milliseconds on one thread", ylabel="AP", xlim=0, ylim=0, title=title)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yolox", type=Path, help="yolox_nano.onnx")
    parser.add_argument("--data", type=Path, required=True, help="a labelled set")
    parser.add_argument("--model", type=Path)
    sizes = [160, 192, 256, 320, 416, 512, 640]
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes)
    parser.add_argument("--own-shape", action="store_true", help="time the set's shape, not 4:3")
    parser.add_argument("--output", type=Path, default="accuracy.png")
    args = parser.parse_args()
    labeled, peer = read_labeled(args.data), args.yolox.stem
    images = [sample.read() for sample in labeled.samples[:20]]
    if args.own_shape:
        images = [image for image in images if image.shape == images[0].shape]
    else:
        images = [resize_to_camera(image) for image in images]
    times = time_against_peers(args.model, [args.yolox], images, args.sizes, ROUNDS, threads=1)
    curves: dict[str, list[Point]] = {OURS: [], peer: []}
    for size in args.sizes:
        detectors: dict[str, DetectorProtocol] = {
            OURS: Detector(args.model, size=size, score=SCORING_THRESHOLD),
            peer: Yolox(args.yolox, size, SCORING_THRESHOLD),
        }
        for name, detector in detectors.items():
            score = DetectionEvaluator(detector, [labeled]).compute_score()
            assert score is not None
            curves[name].append(Point(size, times[size][name][0], score.ap, score.ap50))

    rows = [["size", f"{OURS}: ms", "AP", "AP50", f"{peer}: ms", "AP", "AP50", "at equal AP"]]
    for ours, theirs in zip(*curves.values(), strict=True):
        rows.append([str(ours.size)])
        for point in (ours, theirs):
            rows[-1] += [f"{point.milliseconds:.2f}", f"{point.ap:.1f}", f"{point.ap50:.1f}"]
        latency = interpolate_latency(curves[peer], ours.ap)
        rows[-1].append(f"{latency:.2f} ms, {latency / ours.milliseconds:.2f}x" if latency else "")
    print_table(rows)
    title = f"{len(labeled.samples)} images of {args.data.resolve().parent.name}"
    save_plot(curves, title, args.output)


if __name__ == "__main__":
    main()
