"""The `demo` command."""

from argparse import ArgumentParser
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from kd_vision.cli.options import add_model_options, format_detections, load_detector
from kd_vision.data.image_file import check_image_suffix, get_sample_paths, write_image
from kd_vision.data.sources import ALL_SPLITS, iter_frames, list_input_files, read_parts
from kd_vision.ros.demo import start_remote_detector
from kd_vision.runtime.drawing import create_contact_sheet
from kd_vision.utils.outputs import OutputGuard

MAX_FRAMES = 300
SHOWN_FRAMES = 6
TIMED_FRAMES = 100


def run(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--source", type=Path, nargs="+", help="your own images or video")
    parser.add_argument("--output", type=Path, default="demo.jpg", metavar="IMAGE")
    add_model_options(parser)
    args = parser.parse_args(arguments)
    parts = read_parts(args.source or get_sample_paths(), ALL_SPLITS)
    check_image_suffix(OutputGuard(list_input_files(parts)).check_path(args.output))
    frames = islice(iter_frames(parts), MAX_FRAMES)
    detector = load_detector(args)
    kept, stride = [], 1
    with start_remote_detector(detector) as request_detections:
        for index, frame in enumerate(frames):
            detections, _ = request_detections(frame.image)
            print(format_detections(frame, detections), flush=True)
            if index % stride == 0:
                kept.append((frame.image, detections))
            if len(kept) > SHOWN_FRAMES:  # subsample while streaming, to span the whole source
                kept, stride = kept[::2], 2 * stride
        seconds = median(
            request_detections(image)[1] for image, _ in islice(cycle(kept), TIMED_FRAMES)
        )
    if index + 1 == MAX_FRAMES:
        print(f"Stopped at the demo's limit of {MAX_FRAMES} frames. `detect` reads all.")
    print(f"{1 / seconds:.0f} frames per second: {1000 * seconds:.1f} ms from publish to receipt")
    write_image(args.output, create_contact_sheet(kept))
    print(f"Saved {args.output}")
