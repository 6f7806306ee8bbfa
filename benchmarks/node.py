"""The node's latency, frame rate, load and memory, from a camera's publish to a receipt."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
from cameras import Cameras, Process, connect_cameras, start_detector_node
from depth_cameras import CrowdCameras, compute_crowd_parameters, connect_depth_cameras

from kd_vision import Detector
from kd_vision.ros.detector_client import restrict_discovery_to_localhost
from kd_vision.utils.array_types import Array

RATE = 30


@contextmanager
def start_plain_node(*arguments: object) -> Iterator[Process]:
    script = Path(__file__).with_name("plain_node.py")
    with subprocess.Popen([sys.executable, script, *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.kill()


def measure_start(_: argparse.Namespace) -> None:
    seconds, peaks = [], []
    for _attempt in range(5):
        start_time = time.monotonic()
        with connect_cameras(start_detector_node()) as cameras:
            seconds.append(time.monotonic() - start_time)
            cameras.run(RATE, 0.5)
            peaks.append(cameras.get_megabytes("VmHWM"))
    print(f"First detection after {min(seconds):.2f} to {max(seconds):.2f} s; {max(peaks):.0f} MB")


def measure_latency(args: argparse.Namespace) -> None:
    detector = Detector()
    for size in ((640, 480), (1920, 1080)):
        round_trips, call_times = [], []
        with connect_cameras(start_detector_node(), size) as cameras:
            for _ in range(args.seconds):
                cameras.run(RATE, 0.5)
                round_trips += cameras.round_trips
                # at the camera's rate, for equally cold CPU caches
                for image in cameras.images * 5:
                    time.sleep(1 / RATE)
                    start_time = time.perf_counter()
                    detector(image)
                    call_times.append(1000 * (time.perf_counter() - start_time))
            peak = cameras.get_megabytes("VmHWM")
        with connect_cameras(start_plain_node(), size) as cameras:
            cameras.run(RATE, args.seconds / 2)
        total, call = median(round_trips), median(call_times)
        print(
            f"{size[0]}x{size[1]}: {total:.1f} ms, less Detector's {call:.1f}, is "
            f"{total - call:.1f} ms added; an empty node takes "
            f"{median(cameras.round_trips):.1f} ms; {peak:.0f} MB"
        )


def measure_max_rate(cameras: Cameras, seconds: float) -> float:
    """Raise the camera's rate from the node's own, and return the highest output rate."""
    cameras.run(10, 1)
    rate, best = 1000 / median(cameras.round_trips), 0.0
    while True:
        cameras.run(rate, seconds / 4)
        served = len(cameras.round_trips) / (seconds / 4)
        best = max(best, served)
        if served < 0.8 * rate or rate > 2000:
            return best
        rate *= 1.3


def measure_peer(args: argparse.Namespace) -> None:
    if not args.peer:
        return
    for size in (320, 640):
        rates = []
        for node in (start_detector_node(size=size), start_plain_node(args.peer, size)):
            with connect_cameras(node) as cameras:
                rates.append(measure_max_rate(cameras, args.seconds))
        ours, theirs = rates
        print(f"Size {size}: {ours:.0f} frames/s, and the peer {theirs:.0f}: {ours / theirs:.1f}x")


def measure_load(args: argparse.Namespace) -> None:
    for count in (4, 1):
        with connect_cameras(start_detector_node(count, size=320), count=count) as cameras:
            cameras.spin_until(time.monotonic() + 0.3)
            before = cameras.get_cpu_seconds()
            cameras.run(RATE, args.seconds)
            cameras.spin_until(time.monotonic() + 0.3)
            busy, dropped = cameras.get_cpu_seconds(), 1 - len(cameras.round_trips) / cameras.sent
            load_fraction = (busy - before) / args.seconds
            print(f"Cameras: {count}; {dropped:.1%} dropped, {load_fraction:.1%} of a core")
            if count == 1:
                time.sleep(args.seconds)
                print(f"Idle: {(cameras.get_cpu_seconds() - busy) / args.seconds:.1%} of a core")


def measure_3d_cost(args: argparse.Namespace) -> None:
    """Two nodes take turns, so that both see the same load. Needs tf2_ros."""
    with (
        connect_cameras(
            start_detector_node(1, "/plain", **compute_crowd_parameters()),
            camera_type=CrowdCameras,
            namespace="/plain",
        ) as plain,
        connect_depth_cameras(1) as full,
    ):
        costs: list[list[Array]] = [[], []]
        for _ in range(2 * args.seconds):
            for cameras, samples in zip((plain, full), costs, strict=True):
                before = np.array([cameras.get_executor_seconds(), cameras.get_cpu_seconds()])
                cameras.run(RATE, 0.5)
                cameras.spin_until(time.monotonic() + 0.1, cameras.sent)
                after = cameras.get_executor_seconds(), cameras.get_cpu_seconds()
                samples.append(1000 * (after - before) / len(cameras.round_trips))
    base, added = np.median(costs[0], 0)[0], np.subtract(costs[1], costs[0])
    print(
        f"{full.object_count / len(full.round_trips):.1f} objects: tracking, 3D and target_frame "
        f"add {np.median(added[:, 0]):.2f} ms of the executor's CPU time to {base:.2f} ms a frame, "
        f"and {added[:, 1].mean():.1f} ms with the middleware's threads"
    )


def measure_3d_load(args: argparse.Namespace) -> None:
    """Needs tf2_ros."""
    with connect_depth_cameras(4) as cameras:
        cameras.spin_until(time.monotonic() + 1.5)
        before = cameras.get_cpu_seconds()
        cameras.run(RATE, args.seconds)
        cameras.spin_until(time.monotonic() + 0.3)
        print(
            f"Four cameras with tracking, 3D and target_frame: "
            f"{1 - len(cameras.round_trips) / cameras.sent:.1%} without a 3D result, "
            f"{(cameras.get_cpu_seconds() - before) / args.seconds:.1%} of a core"
        )


def measure_overload(args: argparse.Namespace) -> None:
    with connect_cameras(start_detector_node(size=1280, threads=1)) as cameras:
        cameras.run(10, 2)
        frame = median(cameras.round_trips)
        cameras.run(10_000 / frame, args.seconds)
        median_latency, worst = np.percentile(cameras.round_trips, [50, 99]) / frame
        print(
            f"At {10_000 / frame:.0f} Hz, with {frame:.1f} ms a frame: a latency of "
            f"{median_latency:.1f} frame times, and {worst:.1f} at the 99th percentile; "
            f"{len(cameras.round_trips)} served"
        )


def measure_memory(args: argparse.Namespace) -> None:
    with connect_cameras(start_detector_node(size=128, tracking=True), (160, 120)) as cameras:
        sizes = []
        for _ in range(10):
            cameras.round_trips = []
            while (count := len(cameras.round_trips)) < args.frames / 10:
                cameras.publish()
                cameras.spin_until(time.monotonic() + 1, count + 1)
            sizes.append(f"{cameras.get_megabytes():.1f}")
    print(f"MB after each tenth of {args.frames:,} frames: {' '.join(sizes)}")


def main() -> None:
    parts = {
        f.__name__.removeprefix("measure_"): f
        for f in (
            measure_start,
            measure_latency,
            measure_peer,
            measure_load,
            measure_3d_cost,
            measure_3d_load,
            measure_overload,
            measure_memory,
        )
    }
    default_parts = [name for name in parts if find_spec("tf2_ros") or not name.startswith("3d")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=default_parts)
    parser.add_argument("--peer", metavar="WEIGHTS.pt", help="needs `ultralytics` on PYTHONPATH")
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--frames", type=int, default=100_000, help="for the memory's part")
    args = parser.parse_args()
    restrict_discovery_to_localhost()
    for name in args.only:
        parts[name](args)


if __name__ == "__main__":
    main()
