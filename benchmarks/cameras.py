"""Simulated cameras that send frames to a node's process over DDS, and time its responses."""

import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cv2
from rclpy.node import Node
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray

from kd_vision.evaluation.latency import load_sample_frames
from kd_vision.ros.detector_client import create_client_node, start_node_process
from kd_vision.ros.messages import create_image_message, get_stamp_seconds
from kd_vision.utils.array_types import Array

Process = subprocess.Popen[bytes]


class Cameras:
    output: tuple[type, str] = Detection2DArray, "detections"
    is_output_raw = False

    def __init__(self, node: Node, process: Process, size: tuple[int, int], count: int) -> None:
        self._node, self._process = node, process
        self.images = self.create_images(size)
        self._frames = [create_image_message(image) for image in self.images]
        self._publishers = [node.create_publisher(Image, f"c{i}/image", 1) for i in range(count)]
        self.sent = self.object_count = 0
        self.round_trips: list[float] = []  # milliseconds from publishing to receipt
        self._answered: set[int] = set()
        for index in range(count):
            callback = partial(self._on_detections, index)
            topic = f"c{index}/{self.output[1]}"
            node.create_subscription(self.output[0], topic, callback, 100, raw=self.is_output_raw)
        while len(self._answered) < count:
            assert process.poll() is None, "the node stopped"
            self.run(30, 1 / 30)

    def create_images(self, size: tuple[int, int]) -> list[Array]:
        return [cv2.resize(image, size) for image in load_sample_frames()]

    def publish_other_inputs(self, index: int, header: Header) -> None:
        """Called before camera `index` publishes the frame with `header`."""

    def read_response(self, response: Any) -> tuple[float, int]:
        """Return its stamp in seconds, and its number of objects."""
        return get_stamp_seconds(response.header), len(response.detections)

    def _on_detections(self, index: int, response: Any) -> None:
        stamp, object_count = self.read_response(response)
        self.round_trips.append(1000 * (time.time() - stamp))
        self._answered.add(index)
        self.object_count += object_count

    def publish(self) -> None:
        """Publish one frame, on each camera in turn."""
        frame = self._frames[self.sent % len(self._frames)]
        frame.header.stamp = self._node.get_clock().now().to_msg()
        index = self.sent % len(self._publishers)
        self.publish_other_inputs(index, frame.header)
        self._publishers[index].publish(frame)
        self.sent += 1

    def spin_until(self, deadline: float, trips: float = float("inf")) -> None:
        """Spin until the monotonic time `until`, or until that many responses have arrived."""
        self._node.executor.spin_once(0)
        while (remaining := deadline - time.monotonic()) > 0 and len(self.round_trips) < trips:
            self._node.executor.spin_once(remaining)

    def run(self, rate: float, duration: float) -> None:
        """Reset the counters, and publish at `rate` on each camera."""
        self.sent, self.object_count, self.round_trips = 0, 0, []
        start, period = time.monotonic(), 1 / rate / len(self._publishers)
        while self.sent * period < duration:
            self.publish()
            self.spin_until(start + self.sent * period)

    def get_cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def get_executor_seconds(self) -> float:
        """Return the CPU time of the node's main thread, without the middleware's threads."""
        return int(Path(f"/proc/{self._process.pid}/schedstat").read_text().split()[0]) / 1e9

    def get_megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def start_detector_node(
    cameras: int = 1, namespace: str = "/", **parameters: Any
) -> AbstractContextManager[Process]:
    parameters["image_topics"] = f"[{','.join(f'c{i}/image' for i in range(cameras))}]"
    pairs = [word for name, value in parameters.items() for word in ("-p", f"{name}:={value}")]
    return start_node_process([*pairs, "-r", f"__ns:={namespace}", "--log-level", "error"])


@contextmanager
def connect_cameras(
    started: AbstractContextManager[Process],
    size: Sequence[int] = (640, 480),
    count: int = 1,
    camera_type: type[Cameras] = Cameras,
    namespace: str = "/",
) -> Iterator[Cameras]:
    with started as process, create_client_node(namespace) as node:
        yield camera_type(node, process, (size[0], size[1]), count)
