"""Starts a node in a subprocess, and exchanges messages with it over DDS on localhost."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import QoSProfile
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from kd_vision.utils.errors import UserError

TIMEOUT_SECONDS = 60.0
RESEND_SECONDS = 1.0
STOP_TIMEOUT_SECONDS = 10.0


def restrict_discovery_to_localhost() -> None:
    """Isolate this process and its children from ROS nodes on other hosts."""
    for name in ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "ROS_LOCALHOST_ONLY"):
        os.environ.pop(name, None)
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    # Domain ids 215 to 232 are safe on Linux, and rarely used.
    os.environ["ROS_DOMAIN_ID"] = str(215 + os.getpid() % 17)


@contextmanager
def start_node_process(
    ros_arguments: Sequence[str], output: IO[bytes] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    command = [sys.executable, "-m", "kd_vision", "detector_node", "--ros-args", *ros_arguments]
    with subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(STOP_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def create_client_node(namespace: str = "/") -> Iterator[Node]:
    context = rclpy.Context()
    context.init([])
    node = Node(f"probe_{os.getpid()}", namespace=namespace, context=context)
    executor = SingleThreadedExecutor(context=context)
    executor.add_node(node)
    try:
        yield node
    finally:
        executor.shutdown()
        node.destroy_node()
        context.try_shutdown()


class DetectorClient:
    """Publishes frames as a camera, and subscribes to their detections."""

    def __init__(
        self,
        node: Node,
        process: "subprocess.Popen[bytes]",
        topics: tuple[str, str],
        qos: QoSProfile | int = 1,
        message_type: type = Image,
    ) -> None:
        self._node, self._process, self._executor = node, process, node.executor
        self.received: list[Detection2DArray] = []
        self.camera = node.create_publisher(message_type, topics[0], qos)
        node.create_subscription(Detection2DArray, topics[1], self.received.append, 100)

    def spin_until(self, predicate: Callable[[], object], seconds: float = TIMEOUT_SECONDS) -> bool:
        deadline = time.monotonic() + seconds
        while not predicate() and time.monotonic() < deadline:
            if self._process.poll() is not None:
                raise UserError(f"the node stopped with status {self._process.returncode}")
            self._executor.spin_once(0.05)
        return bool(predicate())

    def request_detections(self, frame: Image) -> Detection2DArray:
        """Stamp and publish a frame, and resend it until its detections arrive."""
        frame.header.stamp = self._node.get_clock().now().to_msg()
        self.received.clear()

        def get_responses() -> list[Detection2DArray]:
            return [
                response
                for response in self.received
                if response.header.stamp == frame.header.stamp
            ]

        if self.spin_until(self.camera.get_subscription_count):
            for _ in range(int(TIMEOUT_SECONDS / RESEND_SECONDS)):
                self.camera.publish(frame)
                if self.spin_until(get_responses, RESEND_SECONDS):
                    return get_responses()[0]
        raise UserError(describe_timeout(rclpy.get_rmw_implementation_identifier()))


def describe_timeout(middleware: str) -> str:
    text = f"the node did not respond within {TIMEOUT_SECONDS:.0f} seconds, over {middleware}"
    if "zenoh" in middleware:
        text += ", whose processes need a router: start `ros2 run rmw_zenoh_cpp rmw_zenohd`"
    return text
