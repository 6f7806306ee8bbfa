"""A depth subscription that finds the depth frame for an image, by timestamp."""

import time
from collections import deque
from typing import NamedTuple

from rclpy.node import Node
from sensor_msgs.msg import Image

from kd_vision.ros.messages import get_stamp_seconds
from kd_vision.ros.on_demand import InputPendingError, OnDemandGroup
from kd_vision.ros.subscription import AdaptiveSubscription
from kd_vision.utils.errors import UserError

EXACT_STAMP_TOLERANCE_SECONDS = 0.01  # use at once
MAX_STAMP_TOLERANCE_SECONDS = 0.06  # a depth frame beyond it is not used
CLOSER_DEPTH_TIMEOUT_SECONDS = 0.1  # how long to wait for a closer timestamp
MAX_LEAD_SECONDS = 1.0  # a depth frame further ahead may precede a jump back in time
MAX_RECEIPT_OFFSET_SECONDS = 0.25  # replaces the stamps' tolerance if they do not advance
QUEUE_LENGTH = 8


class _DepthFrame(NamedTuple):
    message: Image
    stamp: float
    received_at: float


class DepthSynchronizer:
    def __init__(self, node: Node, topic: str, group: OnDemandGroup) -> None:
        self._frames: deque[_DepthFrame] = deque(maxlen=QUEUE_LENGTH)
        self.subscription = AdaptiveSubscription(
            node, topic, [Image], self._add_frame, group, QUEUE_LENGTH
        )

    def _add_frame(self, message: Image) -> None:
        stamp = get_stamp_seconds(message.header)
        if self._frames and stamp <= self._frames[-1].stamp:
            self._frames.clear()  # time jumped back, or the stamps are constant
        self._frames.append(_DepthFrame(message, stamp, time.monotonic()))

    def find_frame(self, stamp: float, queued_at: float, is_stamp_valid: bool) -> Image:
        """`queued_at` is the monotonic time since which the image's result has waited."""
        self.subscription.take_queued()
        if not self._frames:
            raise InputPendingError(f"no depth frame received on {self.subscription.topic}")
        nearest = min(self._frames, key=lambda frame: abs(frame.stamp - stamp))
        offset, age = abs(nearest.stamp - stamp), abs(nearest.received_at - queued_at)
        if not is_stamp_valid and age > MAX_RECEIPT_OFFSET_SECONDS:
            raise InputPendingError(
                f"the image's stamp is zero or constant, and the depth frame is {age:.1f} s old"
            )
        is_final = 0 < self._frames[-1].stamp - stamp < MAX_LEAD_SECONDS  # none closer can follow
        has_timed_out = time.monotonic() - queued_at > CLOSER_DEPTH_TIMEOUT_SECONDS
        if offset <= EXACT_STAMP_TOLERANCE_SECONDS or (
            offset <= MAX_STAMP_TOLERANCE_SECONDS and (is_final or has_timed_out)
        ):
            # No later image is closer to an earlier frame, and a freed buffer is reused while it
            # is still in the CPU's cache.
            while self._frames[0] is not nearest:
                self._frames.popleft()
            return nearest.message
        error_type = UserError if is_final else InputPendingError
        raise error_type(f"the nearest depth frame's stamp is {offset:.2f} s off")
