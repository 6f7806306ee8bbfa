"""A lifecycle node whose failed transitions log their cause and release their resources."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lifecycle_msgs.srv import ChangeState
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rosgraph_msgs.msg import Clock

from kd_vision.utils.errors import get_first_line


class ManagedNode(LifecycleNode):  # type: ignore[misc]
    """Destroys the publishers that `configure` creates, and the subscriptions of `activate`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._failure: Exception | None = None
        self._starting = False
        self._own_publishers: list[Any] = []
        for service in self.services:
            if service.srv_type is ChangeState:
                service.callback = partial(self._change_state, service.callback)

    def configure(self) -> None:
        raise NotImplementedError

    def activate(self) -> None:
        raise NotImplementedError

    def deactivate(self) -> None:
        raise NotImplementedError

    def clean_up(self) -> None:
        raise NotImplementedError

    def start(self) -> None:
        """Configure and activate, and re-raise the error of a failed transition."""
        self._starting = True
        for transition in (self.trigger_configure, self.trigger_activate):
            transition()
            if self._failure:
                raise self._failure
        self._starting = False

    def on_configure(self, _: object) -> Any:
        before = list(self.publishers)
        result = self._run_transition(self.configure)
        self._own_publishers = [entity for entity in self.publishers if entity not in before]
        if self._failure:
            self.on_cleanup(None)
        return result

    def on_activate(self, _: object) -> Any:
        result = self._run_transition(self.activate)
        if self._failure:
            self.on_deactivate(None)
        return result

    def on_deactivate(self, _: object) -> Any:
        self.deactivate()
        for entity in list(self.subscriptions):
            if entity.msg_type is not Clock:  # simulated time keeps its subscription
                self.destroy_subscription(entity)
        return TransitionCallbackReturn.SUCCESS

    def on_cleanup(self, _: object) -> Any:
        self.clean_up()
        while self._own_publishers:
            self.destroy_publisher(self._own_publishers.pop())
        return TransitionCallbackReturn.SUCCESS

    def on_shutdown(self, state: object) -> Any:
        self.on_deactivate(state)
        return self.on_cleanup(state)

    def _run_transition(self, step: Callable[[], None]) -> Any:
        self._failure = None
        try:
            step()
        except Exception as error:  # rclpy would discard it without logging
            self._failure = error
            if not self._starting:
                self.get_logger().error(f"Cannot {step.__name__}: {error}")
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def _change_state(self, change: Callable[..., Any], request: Any, response: Any) -> Any:
        """By default, rclpy exits the process on a request for an invalid transition."""
        try:
            return change(request, response)
        except RuntimeError as error:
            self.get_logger().error(f"Rejected a transition: {get_first_line(error)}")
            response.success = False
            return response
