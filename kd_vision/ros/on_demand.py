"""Subscriptions that are read when a result needs them, and not for each message.

An executor iteration costs more than most messages, and takes only one message per subscription:
between long inferences, /tf would fall ever further behind.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from rclpy.callback_groups import CallbackGroup
from rclpy.subscription import Subscription


class Consumer(Protocol):
    def has_pending_results(self) -> bool: ...

    def publish_ready(self) -> None: ...


class OnDemandGroup(CallbackGroup):  # type: ignore[misc]
    """Its subscriptions wake the executor only while one of `consumers` waits for an input."""

    def __init__(self, consumers: Sequence[Consumer]) -> None:
        super().__init__()
        self._consumers = consumers

    def can_execute(self, _: object) -> bool:
        return any(consumer.has_pending_results() for consumer in self._consumers)

    def beginning_execution(self, _: object) -> bool:
        return True

    def ending_execution(self, _: object) -> None:
        for consumer in self._consumers:
            consumer.publish_ready()


def take_messages(subscription: Subscription) -> Iterator[Any]:
    """Yield the queued messages without blocking, as `rclpy.wait_for_message` takes one."""
    with subscription.handle:
        for _ in range(subscription.qos_profile.depth or 1):
            taken = subscription.handle.take_message(subscription.msg_type, subscription.raw)
            if not taken:
                return
            yield taken[0]


class InputPendingError(Exception):
    """An input that a result needs has not arrived yet. The message says which."""
