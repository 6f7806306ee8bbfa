"""Publishers and subscriptions that obey the standard `qos_overrides` parameters."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rclpy.callback_groups import CallbackGroup
from rclpy.node import Node
from rclpy.publisher import Publisher, PublisherEventCallbacks
from rclpy.qos import QoSPolicyKind, QoSProfile
from rclpy.qos_overriding_options import QoSOverridingOptions
from rclpy.subscription import Subscription, SubscriptionEventCallbacks

from kd_vision.ros.parameters import read_override
from kd_vision.utils.errors import UserError, get_first_line

POLICIES = ("reliability", "durability", "history", "depth", "deadline")


def _create_override_options(node: Node, topic: str, role: str) -> QoSOverridingOptions:
    """Declare only overridden policies: rclpy would pin the others to their first values."""
    prefix = f"qos_overrides.{topic}.{role}"
    overridden = [name for name in POLICIES if read_override(node, f"{prefix}.{name}") is not None]
    return QoSOverridingOptions([QoSPolicyKind[name.upper()] for name in overridden])


@contextmanager
def _translate_errors(topic: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # rclpy's errors for an invalid override have no narrower base class
        raise UserError(f"cannot open {topic}: {get_first_line(error)}") from error


# Both functions disable rclpy's default event handlers. Each handler slows every executor
# iteration, and a subscription would warn of a QoS mismatch that it is about to correct.


def create_publisher(node: Node, message_type: type, topic: str, qos: QoSProfile) -> Publisher:
    with _translate_errors(topic):
        return node.create_publisher(
            message_type,
            topic,
            copy.copy(qos),
            event_callbacks=PublisherEventCallbacks(use_default_callbacks=False),
            qos_overriding_options=_create_override_options(node, topic, "publisher"),
        )


def create_subscription(
    node: Node,
    message_type: type,
    topic: str,
    qos: QoSProfile,
    callback: Callable[..., Any],
    group: CallbackGroup | None = None,
    is_raw: bool = False,
) -> Subscription:
    with _translate_errors(topic):
        return node.create_subscription(
            message_type,
            topic,
            callback,
            copy.copy(qos),
            callback_group=group,
            raw=is_raw,
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
            qos_overriding_options=_create_override_options(node, topic, "subscription"),
        )
