"""A subscription that adapts to its publishers' message type and QoS."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from rclpy.node import Node
from rclpy.qos import (
    DurabilityPolicy,
    QoSCompatibility,
    QoSProfile,
    ReliabilityPolicy,
    qos_check_compatible,
)
from rclpy.subscription import Subscription

from kd_vision.ros import qos
from kd_vision.ros.on_demand import OnDemandGroup, take_messages

INPUT_TIMEOUT_SECONDS = 3.0
HAS_SEQUENCE_NUMBERS = hasattr(Subscription, "CallbackType")  # since Iron


def get_type_name(message_type: type) -> str:
    return f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"


class AdaptiveSubscription:
    """`message_types` lists the accepted types, in order of preference.

    With `is_raw`, `on_message` receives each message as CDR bytes.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        message_types: Sequence[type],
        on_message: Callable[[Any], None],
        group: OnDemandGroup | None = None,
        depth: int = 1,
        is_raw: bool = False,
    ) -> None:
        self._group, self._depth, self._is_raw = group, depth, is_raw
        self._node, self.topic, self._on_message = node, topic, on_message
        self._message_types = {
            get_type_name(message_type): message_type for message_type in message_types
        }
        self.received = 0
        # Published, and overwritten or lost before they were read. None without sequence numbers,
        # as on Humble and with Cyclone DDS.
        self.missed: int | None = None
        self._last_message_time, self._publisher_count = time.monotonic(), 1
        self._requested: tuple[str, QoSProfile] | None = None
        self._subscription: Subscription | None = None
        self.match_publishers()

    def close(self) -> None:
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._subscription = None

    def match_publishers(self) -> None:
        """Be reliable if every publisher is: best effort loses most large frames."""
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        type_names = [
            name for name in self._message_types if any(p.topic_type == name for p in publishers)
        ]
        if self._requested and not type_names:
            return
        name = (type_names or list(self._message_types))[0]
        offered = [entry.qos_profile for entry in publishers if entry.topic_type == name]
        self._publisher_count = len(offered)
        # With depth 1, DDS drops the frames that arrive during inference without deserializing
        # them.
        requested = QoSProfile(depth=self._depth)
        if any(entry.reliability == ReliabilityPolicy.BEST_EFFORT for entry in offered):
            requested.reliability = ReliabilityPolicy.BEST_EFFORT
        # A message that was latched before the subscription would otherwise never arrive.
        latched = DurabilityPolicy.TRANSIENT_LOCAL
        may_repeat = self._requested and self.received and self._requested[1].durability != latched
        if offered and all(entry.durability == latched for entry in offered) and not may_repeat:
            requested.durability = latched
        if (name, requested) != self._requested:
            self.close()
            self._requested, self._sequence = (name, requested), 0
            callback = self._count_and_receive if HAS_SEQUENCE_NUMBERS else self._receive
            message_type = self._message_types[name]
            self._subscription = qos.create_subscription(
                self._node, message_type, self.topic, requested, callback, self._group, self._is_raw
            )

    def take_queued(self) -> None:
        """Deliver the messages for which an OnDemandGroup has not woken the executor."""
        if self._subscription:
            for message in take_messages(self._subscription):
                self._receive(message)

    def get_timeout_reason(self) -> str | None:
        """Explain why no message has arrived for INPUT_TIMEOUT_SECONDS, or return None."""
        if (
            time.monotonic() - self._last_message_time < INPUT_TIMEOUT_SECONDS
            or not self._subscription
        ):
            return None
        reason = self._explain_timeout(self._subscription.qos_profile)
        return f"No message received on {self.topic}: {reason}"

    def _explain_timeout(self, profile: QoSProfile) -> str:
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        for entry in (matching := [p for p in publishers if p.topic_type in self._message_types]):
            compatibility, reason = qos_check_compatible(entry.qos_profile, profile)
            if compatibility == QoSCompatibility.ERROR:
                reason = reason.replace("ERROR: ", "").strip("; ")
                return f"its QoS does not match ({reason}). See this node's qos_overrides"
        if matching and profile.reliability == ReliabilityPolicy.BEST_EFFORT:
            return (
                "its publisher sends nothing, or DDS loses it, as it does large best-effort "
                "frames that do not fit net.core.rmem_max: see docs/deploying.md"
            )
        if matching:
            return "its publisher sends nothing"
        others = [
            name
            for name, type_names in self._node.get_topic_names_and_types()
            if name != self.topic and not self._message_types.keys().isdisjoint(type_names)
            if any(
                p.node_name != self._node.get_name()
                for p in self._node.get_publishers_info_by_topic(name)
            )
        ]
        types = ", ".join(sorted({entry.topic_type for entry in publishers}))
        cause = (
            f"it carries {types}, not {' or '.join(self._message_types)}"
            if types
            else "it has no publisher"
        )
        return f"{cause}. Topics of an accepted type: {', '.join(others) or 'none'}"

    def _count_and_receive(self, message: Any, info: dict[str, Any]) -> None:
        sequence = info.get("publication_sequence_number") or 0
        if sequence and self._publisher_count <= 1:  # each publisher has its own sequence
            gap = max(0, sequence - self._sequence - 1) if self._sequence else 0
            self.missed = (self.missed or 0) + gap
        self._sequence = sequence
        self._receive(message)

    def _receive(self, message: Any) -> None:
        self.received += 1
        self._last_message_time = time.monotonic()
        self._on_message(message)
