"""Publishes /diagnostics as in REP 107, and logs why an input has timed out."""

import time
from collections.abc import Sequence
from statistics import median

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node
from rclpy.qos import QoSProfile

from kd_vision.ros import qos
from kd_vision.ros.camera_pipeline import CameraPipeline
from kd_vision.ros.served_model import ServedModel

PERIOD_SECONDS = 1.0


class Diagnostics:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._publisher = qos.create_publisher(
            node, DiagnosticArray, "/diagnostics", QoSProfile(depth=10)
        )
        self._logged: set[str] = set()
        self._reported_at = time.monotonic()

    def report(self, cameras: Sequence[CameraPipeline], model: ServedModel | None) -> None:
        """Publish a status per camera, or a single one if the node is not active."""
        now, timeout_reasons = (
            time.monotonic(),
            [camera.get_timeout_reasons() for camera in cameras],
        )
        elapsed, self._reported_at = now - self._reported_at, now
        reasons = {reason for camera_reasons in timeout_reasons for reason in camera_reasons}
        for reason in sorted(reasons - self._logged):
            self._node.get_logger().warning(reason)
        self._logged = reasons
        name = self._node.get_fully_qualified_name().removeprefix("/")
        statuses = [DiagnosticStatus(name=name, message="not active", hardware_id="none")]
        if model and cameras:
            statuses = [
                _create_status(name, camera, timeouts, model, elapsed)
                for camera, timeouts in zip(cameras, timeout_reasons, strict=True)
            ]
        message = DiagnosticArray(status=statuses)
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)


def _create_status(
    node: str,
    camera: CameraPipeline,
    timeout_reasons: list[str],
    model: ServedModel,
    elapsed: float,
) -> DiagnosticStatus:
    statistics, frames, detector = camera.statistics, camera.frames, model.current
    latencies, statistics.latencies = statistics.latencies, []
    level, text = (
        DiagnosticStatus.OK,
        "detecting" if statistics.published else "waiting for a frame",
    )
    if timeout_reasons:
        level, text = DiagnosticStatus.WARN, ". ".join(timeout_reasons)
    elif error := camera.errors.get_recent_error():
        level = DiagnosticStatus.WARN if latencies else DiagnosticStatus.ERROR
        text = error
    elif model.budget and model.budget.exceeded:
        level, text = DiagnosticStatus.WARN, "over the latency budget, even at the smallest size"
    shape = (
        detector.compute_geometry(*statistics.frame_size).input_size
        if statistics.frame_size
        else ()
    )
    values = {
        "frames in": frames.received + (frames.missed or 0),
        "frames out": statistics.published,
        "frames dropped": "unknown" if frames.missed is None else frames.missed,
        "frames skipped": statistics.skipped,
        "frames failed": statistics.failed,
        "rate (Hz)": f"{len(latencies) / elapsed:.1f}",
        "latency (ms)": f"{1000 * median(latencies):.2f}" if latencies else "",
        "worst latency (ms)": f"{1000 * max(latencies):.2f}" if latencies else "",
        "provider": detector.backend.provider,
        "size": detector.size,
        "input size": "x".join(map(str, shape)),
        "model": detector.model.path,
    }
    if camera.capture:
        values["frames captured"] = camera.capture.saved_counts[camera.topics.image]
        values["capture"] = camera.capture.pause_reason or "on"
    return DiagnosticStatus(
        level=level,
        name=f"{node}: {camera.topics.image}",
        message=text,
        hardware_id=camera.topics.image,
        values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
    )
