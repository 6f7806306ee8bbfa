"""Publishes the model's classes and identity, latched for late subscribers."""

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import Header
from vision_msgs.msg import LabelInfo, VisionClass, VisionInfo

from kd_vision import __version__
from kd_vision.ros import qos
from kd_vision.runtime.detector import Detector


class LabelPublisher:
    def __init__(self, node: Node) -> None:
        self._node = node
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._labels, self._info = (
            qos.create_publisher(node, message_type, node.resolve_topic_name(name), latched)
            for message_type, name in ((LabelInfo, "label_info"), (VisionInfo, "vision_info"))
        )
        self._published: tuple[str, float] = "", 0
        self._version = 0

    def publish_changes(self, detector: Detector) -> None:
        """Publish the messages whose content has changed."""
        (checksum, score), model = self._published, detector.model
        self._published = model.checksum, detector.score
        if self._published == (checksum, score):
            return
        header = Header(stamp=self._node.get_clock().now().to_msg())
        classes = [VisionClass(class_id=i, class_name=n) for i, n in enumerate(detector.classes)]
        self._labels.publish(
            LabelInfo(header=header, class_map=classes, threshold=float(detector.score))
        )
        if model.checksum != checksum:
            self._version += 1
            self._info.publish(
                VisionInfo(
                    header=header,
                    method=f"kd_vision {__version__}",
                    database_location=str(model.path.absolute()),
                    database_version=self._version,
                )
            )
