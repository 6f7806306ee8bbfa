"""Options and output formatting that several commands use."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence

from kd_vision.data.sample import Frame
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.providers import PROVIDER_CHOICES

MODEL_HELP = "a model file, a run directory, or a third-party ONNX detector"


def add_model_options(parser: ArgumentParser) -> None:
    parser.add_argument("--model", metavar="FILE", help=MODEL_HELP)
    add_class_names_option(parser)
    parser.add_argument("--size", type=int, metavar="PIXELS", help="the input's long side")
    parser.add_argument(
        "--threads",
        type=int,
        metavar="N",
        help="CPU threads (default: 1 for small inputs, 2 for large)",
    )
    parser.add_argument("--provider", choices=PROVIDER_CHOICES, default="auto")


def add_class_names_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--class-names",
        nargs="+",
        metavar="NAME",
        help="a third-party detector's classes in the order of their ids, or a .txt file of them",
    )


def load_detector(args: Namespace, score: float | None = None) -> Detector:
    """`args` has the options of `add_model_options`."""
    return Detector(
        args.model,
        size=args.size,
        score=score,
        threads=args.threads,
        provider=args.provider,
        class_names=args.class_names,
    )


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def format_detections(frame: Frame, detections: Detections) -> str:
    """Format as `a.jpg: 2 person (0.91), dog (0.55)`, with each class's highest score.

    Tracked objects are listed one by one, with their ids.
    """
    best = {name: score for name, score, _ in reversed(detections.rows())}
    entries = [
        f"{f'{count} ' if count > 1 else ''}{name} ({best[name]:.2f})"
        for name, count in Counter(detections.names.tolist()).items()
    ]
    if detections.track_ids is not None:
        entries = detections.format_captions()
    location = f"{frame.source} {frame.topic}".strip()
    if frame.fps:
        location += f" frame {frame.number}"
    return f"{location}: {', '.join(entries) or 'nothing'}"
