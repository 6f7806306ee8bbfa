"""Non-blocking TF lookups, shared by the cameras. tf2_ros is imported on first use."""

from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.time import Time
from std_msgs.msg import Header

from kd_vision.ros import qos
from kd_vision.ros.messages import get_stamp_seconds
from kd_vision.ros.on_demand import Consumer, InputPendingError, OnDemandGroup, take_messages
from kd_vision.runtime.rigid_transform import RigidTransform
from kd_vision.utils.errors import UserError, get_first_line

QUEUE_DEPTH = 500
TIME_JUMP_SECONDS = 1.0


class TransformBuffer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.consumers: list[Consumer] = []
        self._subscriptions: list[Any] = []
        self._latest_stamps: dict[str, float] = {}

    def start_listening(self, purpose: str) -> None:
        """`purpose` names what needs TF, for the error if it is not installed."""
        if self._subscriptions:
            return
        try:
            import tf2_ros
            from tf2_msgs.msg import TFMessage
        except ImportError as error:
            raise UserError(
                f"{purpose} needs tf2_ros: install the ROS package tf2_ros_py ({error})"
            ) from error
        self._buffer, self._lookup_error = tf2_ros.Buffer(), tf2_ros.TransformException
        subscribe = partial(
            qos.create_subscription, self._node, TFMessage, group=OnDemandGroup(self.consumers)
        )
        latched = QoSProfile(depth=QUEUE_DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._subscriptions = [
            subscribe("/tf", QoSProfile(depth=QUEUE_DEPTH), self._add_transforms),
            subscribe("/tf_static", latched, self._add_static_transforms),
        ]

    def take_transforms(self) -> None:
        for subscription in self._subscriptions:
            for message in take_messages(subscription):
                subscription.callback(message)

    def lookup_transform(self, target_frame: str, source: Header) -> RigidTransform:
        """Return the transform from `source.frame_id` at `source.stamp`."""
        if not source.frame_id:
            raise UserError(f"the image has no frame_id, so it has no transform to {target_frame}")
        self.take_transforms()
        try:
            transform = self._buffer.lookup_transform_core(
                target_frame.lstrip("/"), source.frame_id.lstrip("/"), Time.from_msg(source.stamp)
            ).transform
        except self._lookup_error as error:
            raise InputPendingError(
                f"no transform from {source.frame_id} to {target_frame}: {get_first_line(error)}"
            ) from error
        offset, rotation = transform.translation, transform.rotation
        return RigidTransform(
            (offset.x, offset.y, offset.z), (rotation.x, rotation.y, rotation.z, rotation.w)
        )

    def _add_transforms(self, message: Any) -> None:
        for transform in message.transforms:
            frame, stamp = transform.child_frame_id, get_stamp_seconds(transform.header)
            if stamp < self._latest_stamps.get(frame, stamp) - TIME_JUMP_SECONDS:
                # A bag looped, and tf2 would reject its transforms as old. Static ones stay.
                self._buffer.clear()
                self._latest_stamps.clear()
            self._latest_stamps[frame] = stamp
            self._buffer.set_transform(transform, "/tf")

    def _add_static_transforms(self, message: Any) -> None:
        for transform in message.transforms:
            self._buffer.set_transform_static(transform, "/tf_static")
