"""A camera's publishers."""

from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile
from sensor_msgs.msg import CompressedImage, PointCloud2
from sensor_msgs.msg import Image as ImageMessage
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import MarkerArray

from kd_vision.ros import qos
from kd_vision.ros.detection_serialization import (
    check_message_layouts,
    serialize_detections_2d,
    serialize_detections_3d,
)
from kd_vision.ros.messages import create_image_message, create_jpeg_message
from kd_vision.ros.messages_3d import (
    create_cloud_message,
    create_marker_message,
)
from kd_vision.ros.topics import Topics
from kd_vision.runtime.boxes_3d import Boxes3D, ObjectPoints
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.drawing import draw_detections
from kd_vision.utils.array_types import Image

# Message type and queue depth, by field of `Topics`. Reliable QoS matches any subscriber.
PUBLISHER_TYPES = {
    "detections": (Detection2DArray, 10),
    "debug_image": (ImageMessage, 1),
    "compressed_debug_image": (CompressedImage, 1),
    "detections_3d": (Detection3DArray, 10),
    "markers": (MarkerArray, 1),
    "points": (PointCloud2, 5),
}
BOX_ENCODERS: dict[str, Callable[[Detections, Boxes3D, Header], Any]] = {
    "detections_3d": serialize_detections_3d,
    "markers": create_marker_message,
}
DEBUG_IMAGE_ENCODERS = {
    "debug_image": create_image_message,
    "compressed_debug_image": create_jpeg_message,
}


class CameraPublishers:
    def __init__(self, node: Node, topics: Topics) -> None:
        check_message_layouts()
        self._publishers = {
            name: qos.create_publisher(node, message_type, topic, QoSProfile(depth=depth))
            for name, (message_type, depth) in PUBLISHER_TYPES.items()
            if (topic := getattr(topics, name))
        }

    def has_subscribers(self, name: str) -> bool:
        return bool(self._publishers[name].get_subscription_count())

    def publish(self, name: str, message: Any) -> None:
        self._publishers[name].publish(message)

    def publish_detections(self, detections: Detections, header: Header) -> None:
        self.publish("detections", serialize_detections_2d(detections, header))

    def has_3d_subscribers(self) -> bool:
        return any(map(self.has_subscribers, (*BOX_ENCODERS, "points")))

    def publish_boxes_3d(self, detections: Detections, boxes: Boxes3D, header: Header) -> None:
        for name in filter(self.has_subscribers, BOX_ENCODERS):
            self.publish(name, BOX_ENCODERS[name](detections[boxes.rows], boxes, header))

    def publish_points(
        self, detections: Detections, compute_points: Callable[[], ObjectPoints], header: Header
    ) -> None:
        if self.has_subscribers("points"):
            self.publish("points", create_cloud_message(detections, compute_points(), header))

    def publish_debug_images(self, image: Image, detections: Detections, header: Header) -> None:
        if subscribed := list(filter(self.has_subscribers, DEBUG_IMAGE_ENCODERS)):
            annotated = draw_detections(image, detections)
            for name in subscribed:
                self.publish(name, DEBUG_IMAGE_ENCODERS[name](annotated, header))
