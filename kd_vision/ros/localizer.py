"""Holds a camera's detections until their depth and transforms arrive, and publishes 3D results."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from rclpy.node import Node
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from kd_vision.ros.calibration_input import CalibrationInput
from kd_vision.ros.depth_synchronizer import DepthSynchronizer
from kd_vision.ros.error_log import ErrorLog
from kd_vision.ros.messages import get_stamp_seconds
from kd_vision.ros.messages_3d import read_depth
from kd_vision.ros.on_demand import InputPendingError, OnDemandGroup
from kd_vision.ros.parameters import Parameters
from kd_vision.ros.publishers import CameraPublishers
from kd_vision.ros.subscription import AdaptiveSubscription
from kd_vision.ros.topics import Topics, is_rectified_topic
from kd_vision.ros.transform_buffer import TransformBuffer
from kd_vision.runtime.boxes_3d import transform_boxes
from kd_vision.runtime.camera_model import CameraModel, check_aspect_ratio
from kd_vision.runtime.depth import DepthLocator
from kd_vision.runtime.depth_registration import DepthRegistration
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.ground_plane import GroundLocator
from kd_vision.runtime.rigid_transform import IDENTITY
from kd_vision.utils.errors import UserError

INPUT_TIMEOUT_SECONDS = 1.0
MAX_PENDING_RESULTS = 64


class _PendingResult(NamedTuple):
    detections: Detections
    header: Header
    size: tuple[int, int]  # the image's width and height
    queued_at: float
    is_stamp_valid: bool  # neither zero, nor the previous image's


class Localizer:
    def __init__(
        self,
        node: Node,
        topics: Topics,
        publishers: CameraPublishers,
        transforms: TransformBuffer,
        errors: ErrorLog,
        get_parameters: Callable[[], Parameters],
    ) -> None:
        self._node, self._topics, self._publishers = node, topics, publishers
        self._transforms, self._errors, self._get_parameters = transforms, errors, get_parameters
        self._pending: deque[_PendingResult] = deque()
        self._previous_stamp = 0.0
        self._group = OnDemandGroup([self])
        self._calibration = CalibrationInput(node, topics.camera_info, self._group)
        self._depth = DepthSynchronizer(node, topics.depth, self._group) if topics.depth else None
        self._depth_calibration: CalibrationInput | None = None  # created if it is needed
        parameters = get_parameters()
        self._is_rectified = parameters.image_geometry == "rectified" or (
            parameters.image_geometry == "auto" and is_rectified_topic(topics.image)
        )
        self._is_depth_rectified = is_rectified_topic(topics.depth)
        transforms.consumers.append(self)
        if parameters.target_frame:
            transforms.start_listening("target_frame")

    def list_subscriptions(self, only_required: bool = False) -> list[AdaptiveSubscription]:
        """A CameraInfo is no longer required once it has been received."""
        calibrations = filter(None, (self._calibration, self._depth_calibration))
        return [
            *([self._depth.subscription] if self._depth else []),
            *(item.subscription for item in calibrations if not (only_required and item.info)),
        ]

    def has_pending_results(self) -> bool:
        return bool(self._pending)

    def add_result(self, detections: Detections, header: Header, size: tuple[int, int]) -> None:
        stamp = get_stamp_seconds(header)
        if stamp < self._previous_stamp:
            self._pending.clear()
        is_stamp_valid, self._previous_stamp = stamp not in (0, self._previous_stamp), stamp
        if self._publishers.has_3d_subscribers():
            self._pending.append(
                _PendingResult(detections, header, size, time.monotonic(), is_stamp_valid)
            )
            self.publish_ready()

    def publish_ready(self) -> None:
        """Publish pending results in order. One whose inputs time out is dropped."""
        while self._pending:
            result = self._pending[0]
            try:
                self._publish_result(result)
            except InputPendingError as error:
                waited = time.monotonic() - result.queued_at
                if waited < INPUT_TIMEOUT_SECONDS and len(self._pending) < MAX_PENDING_RESULTS:
                    return
                self._errors.report_error("no 3D", UserError(error))
            except Exception as error:  # no input may stop the node
                self._errors.report_error("no 3D", error)
            self._pending.popleft()

    def _publish_result(self, result: _PendingResult) -> None:
        parameters, header = self._get_parameters(), result.header
        depth_frame = self._depth and self._depth.find_frame(
            get_stamp_seconds(header), result.queued_at, result.is_stamp_valid
        )
        camera = self._calibration.get_camera_model(result.size, self._is_rectified)
        to_target, boxes_header = IDENTITY, header
        if parameters.target_frame:
            to_target = self._transforms.lookup_transform(parameters.target_frame, header)
            boxes_header = Header(stamp=header.stamp, frame_id=parameters.target_frame)
        boxes = result.detections.boxes / np.array(result.size * 2)
        locator: DepthLocator | GroundLocator
        if depth_frame:
            depth = read_depth(depth_frame, parameters.depth_scale)
            registration = self._create_registration(result, camera, depth_frame)
            locator = DepthLocator(boxes, camera, depth, registration)
            if not parameters.depth_scale:
                depth.check_unit(locator.layers.median)
            boxes_3d = transform_boxes(locator.compute_boxes(), to_target)
        else:
            locator = GroundLocator(boxes, camera, to_target, parameters.ground_height)
            boxes_3d = locator.compute_boxes()
        self._publishers.publish_boxes_3d(result.detections, boxes_3d, boxes_header)
        self._publishers.publish_points(result.detections, locator.compute_points, header)

    def _create_registration(
        self, result: _PendingResult, camera: CameraModel, depth_frame: Image
    ) -> DepthRegistration | None:
        """Return None if the depth image is aligned with the image."""
        frame_id, size = depth_frame.header.frame_id, (depth_frame.width, depth_frame.height)
        if frame_id.lstrip("/") in ("", result.header.frame_id.lstrip("/")):
            check_aspect_ratio("depth frame", size, "image", result.size)
            if self._is_rectified or not self._is_depth_rectified:
                return None
            rectified = self._calibration.get_camera_model(size, is_rectified=True)
            return DepthRegistration(camera, rectified, IDENTITY)
        self._transforms.start_listening(f"depth in the frame {frame_id}")
        topic = self._topics.depth_camera_info
        if not self._depth_calibration:
            self._depth_calibration = CalibrationInput(self._node, topic, self._group)
        to_depth = self._transforms.lookup_transform(frame_id, result.header)
        depth_camera = self._depth_calibration.get_camera_model(size, self._is_depth_rectified)
        info = self._depth_calibration.info
        if info and info.header.frame_id not in ("", frame_id):
            raise UserError(
                f"the CameraInfo on {topic} is for the frame {info.header.frame_id}, and the "
                f"depth image for {frame_id}: set depth_camera_info_topics"
            )
        return DepthRegistration(camera, depth_camera, to_depth.compute_inverse())
