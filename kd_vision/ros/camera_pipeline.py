"""Processes one camera's frames in the active node, from subscription to publication."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from kd_vision.ros.error_log import ErrorLog
from kd_vision.ros.inference_pool import GetOutputs, InferencePool
from kd_vision.ros.localizer import Localizer
from kd_vision.ros.messages import get_stamp_seconds
from kd_vision.ros.publishers import CameraPublishers
from kd_vision.ros.served_model import ServedModel
from kd_vision.ros.subscription import AdaptiveSubscription
from kd_vision.ros.topics import COMPRESSED_SUFFIX, Topics
from kd_vision.ros.transform_buffer import TransformBuffer
from kd_vision.runtime.compressed_image import decode_frame
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.downscaling import describe_downscaling
from kd_vision.runtime.frame_capture import FrameCapture
from kd_vision.runtime.stream import FrameTask
from kd_vision.runtime.tracking import Tracker


@dataclass
class CameraStatistics:
    published: int = 0
    skipped: int = 0  # because of max_rate
    failed: int = 0
    frame_size: tuple[int, int] | None = None
    latencies: list[float] = field(default_factory=list)  # seconds, since the last diagnostics


class CameraPipeline:
    def __init__(
        self,
        node: Node,
        topics: Topics,
        publishers: CameraPublishers,
        tracker: Tracker,
        transforms: TransformBuffer,
        capture: FrameCapture | None,
        pool: InferencePool | None,
        get_model: Callable[[], ServedModel],
    ) -> None:
        self._publishers, self._tracker, self._get_model = publishers, tracker, get_model
        self.topics, self.statistics, self._pool = topics, CameraStatistics(), pool
        self.errors = ErrorLog(node, topics.image)
        self.capture, self._logger = capture, node.get_logger()
        self._downscaling_warnings: set[tuple[str, tuple[int, int]]] = set()
        self._next_frame_time = -math.inf
        self._localizer: Localizer | None = None
        if topics.detections_3d:
            self._localizer = Localizer(
                node, topics, publishers, transforms, self.errors, lambda: get_model().parameters
            )
        message_types = [Image, CompressedImage]
        if topics.image.endswith(COMPRESSED_SUFFIX):
            message_types.reverse()
        self.frames = AdaptiveSubscription(node, topics.image, message_types, self._start_frame)

    def poll_inputs(self) -> None:
        """Run the periodic work that no message triggers."""
        self.frames.match_publishers()
        if self._localizer:
            for subscription in self._localizer.list_subscriptions():
                subscription.match_publishers()
                subscription.take_queued()
            self._localizer.publish_ready()

    def get_timeout_reasons(self) -> list[str]:
        inputs = self._localizer.list_subscriptions(only_required=True) if self._localizer else []
        return [reason for item in (self.frames, *inputs) if (reason := item.get_timeout_reason())]

    def _start_frame(self, frame: Any) -> None:
        start, model = time.monotonic(), self._get_model()
        if self._is_rate_limited(start, model.parameters.max_rate):
            self.statistics.skipped += 1
            return
        try:
            stamp = get_stamp_seconds(frame.header)
            task = model.create_task(decode_frame(frame), self._tracker, stamp)
        except Exception as error:  # no frame may stop the node
            self._drop_frame(error)
            return
        finish = partial(self._finish_frame, task, frame.header, start)
        # Overlapping frames delay each other, which a budget would answer with a smaller size.
        if self._pool and not model.budget:
            self._pool.submit_frame(task.run_network, finish)
        else:
            finish(task.run_network)

    def _drop_frame(self, error: Exception) -> None:
        """Publish no array: an empty one would mean that the frame has no objects."""
        self.statistics.failed += 1
        self.errors.report_error("dropped a frame", error)

    def _finish_frame(
        self, task: FrameTask, header: Header, start: float, get_outputs: GetOutputs
    ) -> None:
        image, model, statistics = task.image, self._get_model(), self.statistics
        try:
            detections, is_uncertain = task.compute_result(get_outputs())
        except Exception as error:  # no frame may stop the node
            self._drop_frame(error)
            return
        self._publishers.publish_detections(detections, header)
        end, size = time.monotonic(), (image.shape[1], image.shape[0])
        statistics.published, statistics.frame_size = statistics.published + 1, size
        statistics.latencies.append(end - start)
        if model.budget:
            model.budget.record(end - start, end)
        if self._localizer:
            self._localizer.add_result(detections, header, size)
        if is_uncertain and self.capture:
            self.capture.submit_frame(self.topics.image, image)
        self._warn_of_downscaling(model.current, size)
        try:
            self._publishers.publish_debug_images(image, detections, header)
        except Exception as error:
            self.errors.report_error("no debug image", error)

    def _warn_of_downscaling(self, detector: Detector, size: tuple[int, int]) -> None:
        """Each model and frame size is logged at most once, also under a latency budget."""
        key = detector.model.checksum, size
        if key not in self._downscaling_warnings and (text := describe_downscaling(detector, size)):
            self._downscaling_warnings.add(key)
            self._logger.warning(f"{self.topics.image}: {text}")

    def _is_rate_limited(self, now: float, max_rate: float) -> bool:
        """Up to half a period carries over, so that jitter does not skip every other frame."""
        if not max_rate:
            return False
        self._next_frame_time = min(
            self._next_frame_time, now + 1 / max_rate
        )  # max_rate may have increased
        if now < self._next_frame_time:
            return True
        self._next_frame_time = max(self._next_frame_time, now - 0.5 / max_rate) + 1 / max_rate
        return False
