"""Runs the node as a process: initialization, spinning and clean shutdown."""

import signal
from collections.abc import Sequence
from contextlib import suppress

import cv2
import rclpy
from rclpy.executors import ExternalShutdownException

from kd_vision.ros.dds_profile import apply_default_dds_profile
from kd_vision.ros.node import DetectorNode
from kd_vision.utils.allocator import FRAME_MEGABYTES, reuse_large_buffers
from kd_vision.utils.errors import UserError, get_first_line


def run_node(arguments: Sequence[str]) -> None:
    """Returns on SIGINT or SIGTERM. `arguments` are ROS's own, from `--ros-args`."""
    reuse_large_buffers(FRAME_MEGABYTES)
    apply_default_dds_profile()
    cv2.setNumThreads(1)  # a resize is too short to benefit from threads
    # rclpy's handlers shut down the context and then call these, which must not raise
    # KeyboardInterrupt.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        rclpy.init(args=["detector_node", *arguments])
    except RuntimeError as error:
        raise UserError(f"bad ROS arguments: {get_first_line(error)}") from error
    try:
        with suppress(ExternalShutdownException):
            rclpy.spin(DetectorNode())
    except Exception:
        # A signal can shut down the context during any ROS call, which then raises.
        if rclpy.ok():
            raise
    finally:
        rclpy.try_shutdown()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # under launch, Ctrl-C arrives twice
