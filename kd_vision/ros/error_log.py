"""A camera's errors: throttled in the log, and kept for the diagnostics."""

import math
import time

from rclpy.node import Node

from kd_vision.utils.errors import describe_error

THROTTLE_SECONDS = 5.0


class ErrorLog:
    def __init__(self, node: Node, topic: str) -> None:
        self._node, self._topic = node, topic
        self._logged_at: dict[str, float] = {}
        self._latest = "", -math.inf

    def report_error(self, consequence: str, error: Exception) -> None:
        """Each `consequence`, such as "no 3D", is throttled separately."""
        if not self._node.context.ok():
            raise error  # a signal has shut down the context, which the process handles
        text, now = f"{consequence}: {describe_error(error)}", time.monotonic()
        self._latest = text, now
        if now - self._logged_at.get(consequence, -math.inf) >= THROTTLE_SECONDS:
            self._logged_at[consequence] = now
            self._node.get_logger().error(f"{self._topic}: {text}")

    def get_recent_error(self) -> str:
        text, reported_at = self._latest
        return text if time.monotonic() - reported_at < THROTTLE_SECONDS else ""
