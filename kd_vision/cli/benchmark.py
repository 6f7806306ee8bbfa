"""The `benchmark` command."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import astuple
from itertools import islice
from pathlib import Path

from kd_vision.cli.options import add_model_options, load_detector, print_table
from kd_vision.data.sources import read_frames
from kd_vision.evaluation.latency import load_sample_frames, time_stages

MAX_FRAMES = 20


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    add_model_options(parser)
    parser.add_argument("--source", type=Path, nargs="+", help="your own images or video")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each size (default 2)")
    args = parser.parse_args(arguments)
    if not 0 < args.seconds <= 3600:
        parser.error(f"--seconds must be above 0 and at most 3600, not {args.seconds}")
    images = [
        f.image for f in islice(read_frames(args.source or []), MAX_FRAMES)
    ] or load_sample_frames()
    height, width = images[0].shape[:2]
    detector = load_detector(args)
    print(f"{detector.model.path} ({detector.model.info.precision}) on {detector.provider_note}")
    print(f"Median milliseconds on {width}x{height} frames\n")
    rows = [
        [
            "size",
            "input",
            "threads",
            "JPEG decode",
            "resize",
            "network",
            "NMS",
            "whole call",
            "frames/s",
        ]
    ]
    for size in [args.size] if args.size else detector.model.info.sizes:
        resized = detector.with_options(size)
        timing = time_stages(resized, images, args.seconds)
        input_width, input_height = resized.compute_geometry(width, height).input_size
        rows.append(
            [
                str(size),
                f"{input_width}x{input_height}",
                str(detector.backend.get_thread_count(input_width * input_height)),
            ]
        )
        rows[-1] += [*(f"{t:.2f}" for t in astuple(timing)), f"{1000 / timing.call:.0f}"]
    print_table(rows)
    print("\nA whole call is resize, network and NMS. A raw camera frame needs no decoding.")
