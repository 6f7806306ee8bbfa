"""Times kd_vision's whole call against each peer's network alone, interleaved in one run."""

import argparse
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from peers import (
    create_network_call,
    create_precision_variants,
    resize_to_camera,
    time_interleaved,
    to_planar_tensor,
)

from kd_vision import Detector
from kd_vision.cli.options import print_table
from kd_vision.data.sources import read_frames
from kd_vision.utils.array_types import Image

OURS = "kd_vision"


def create_whole_call(detector: Detector, images: Sequence[Image]) -> Callable[[int], object]:
    return lambda index: detector(images[index % len(images)])


def time_against_peers(
    model: Path | None,
    peers: Sequence[Path],
    images: Sequence[Image],
    sizes: Sequence[int],
    rounds: int,
    threads: int,
) -> dict[int, dict[str, tuple[float, str]]]:
    """Return each model's milliseconds and fastest precision, per size. All are interleaved."""
    calls = {}
    for size in sizes:
        detector = Detector(model, size=size, threads=threads, provider="cpu")
        calls[size, OURS, detector.model.info.precision] = create_whole_call(detector, images)
        tensors = [to_planar_tensor(image, size) for image in images]
        for peer in peers:
            for precision, content in create_precision_variants(peer, tensors).items():
                calls[size, peer.stem, precision] = create_network_call(content, tensors, threads)
    results: dict[int, dict[str, tuple[float, str]]] = {size: {} for size in sizes}
    for (size, name, precision), milliseconds in time_interleaved(calls, rounds).items():
        result = milliseconds, precision
        results[size][name] = min(result, results[size].get(name, result))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, nargs="+", help="ONNX files with an NCHW float input")
    parser.add_argument("--frames", type=Path, required=True, help="real images, or a video")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[320, 640])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    images = [resize_to_camera(frame.image) for frame in islice(read_frames([args.frames]), 20)]
    rows = [["size", "threads", f"{OURS}, whole call", *(peer.stem for peer in args.peers)]]
    for threads in args.threads:
        results = time_against_peers(
            args.model, args.peers, images, args.sizes, args.rounds, threads
        )
        for size, times in results.items():
            ours, _ = times.pop(OURS)
            columns = [
                f"{ms:.2f} ms, {ms / ours:.2f}x ({precision})" for ms, precision in times.values()
            ]
            rows.append([str(size), str(threads), f"{ours:.2f} ms", *columns])
    print_table(rows)


if __name__ == "__main__":
    main()
