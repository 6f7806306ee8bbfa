"""The `detect` command."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from kd_vision.cli.options import add_model_options, format_detections, load_detector
from kd_vision.data.frame_detection import detect_in_frames
from kd_vision.data.result_writers import write_results
from kd_vision.data.sources import ALL_SPLITS, iter_frames, list_input_files, read_parts
from kd_vision.runtime.stream import create_class_mask
from kd_vision.utils.outputs import OutputGuard


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("sources", type=Path, nargs="+", metavar="SOURCE")
    add_model_options(parser)
    parser.add_argument("--score", type=float, metavar="S", help="the lowest score to report")
    parser.add_argument("--output", type=Path, metavar="FILE.jsonl|FILE.mp4|DIR")
    parser.add_argument("--topics", nargs="+", default=[], help="of a bag (default: every camera)")
    parser.add_argument("--track", action="store_true", help="give each object an id")
    parser.add_argument(
        "--classes", nargs="+", default=[], metavar="NAME", help="those to report (default: all)"
    )
    args = parser.parse_intermixed_args(arguments)
    parts = read_parts(args.sources, ALL_SPLITS, args.topics)
    detector = load_detector(args, score=args.score)
    class_mask = create_class_mask(detector, args.classes, "--classes")
    results = detect_in_frames(detector, iter_frames(parts), class_mask, args.track)
    if args.output:
        write_results(args.output, results, OutputGuard(list_input_files(parts)))
        print(f"Wrote {args.output}")
    else:
        for result in results:
            print(format_detections(*result))
