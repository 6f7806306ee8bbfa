"""A detector node in its own process and namespace, and ways to talk to it over DDS."""

import json
from itertools import count

import cv2
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image
from support import load_image

from kd_vision.ros.detector_client import DetectorClient, start_node_process
from kd_vision.ros.messages import create_image_message

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
NAMESPACES = (f"/test{n}" for n in count())


def create_small_frame(name="astronaut"):
    return create_image_message(cv2.resize(load_image(name), (128, 128)))


def get_class_names(response):
    return [item.results[0].hypothesis.class_id for item in response.detections]


class NodeFixture:
    def __init__(self, stack, node, directory, arguments, parameters):
        self.node, self.namespace = node, next(NAMESPACES)
        log = directory / f"{self.namespace[1:]}.log"
        self.log = log.read_text
        arguments = ["-r", f"__ns:={self.namespace}", *map(str, arguments)]
        for name, value in parameters.items():
            arguments += ["-p", f"{name}:={json.dumps(value)}"]
        stack.callback(self._destroy_entities)
        output = stack.enter_context(log.open("wb"))
        self.process = stack.enter_context(start_node_process(arguments, output))
        self._wait = self.camera("unused/image", "unused/detections").spin_until
        self._reports = self.subscribe(DiagnosticArray, "/diagnostics")

    def _destroy_entities(self):
        for item in list(self.node.publishers):
            if item.topic_name.startswith(self.namespace):
                self.node.destroy_publisher(item)
        for item in list(self.node.subscriptions):
            self.node.destroy_subscription(item)

    def topic(self, name):
        return name if name.startswith("/") else f"{self.namespace}/{name}"

    def camera(self, image="image", output="detections", qos=1, message_type=Image):
        return DetectorClient(
            self.node, self.process, (self.topic(image), self.topic(output)), qos, message_type
        )

    def publisher(self, message_type, name, qos=10):
        return self.node.create_publisher(message_type, self.topic(name), qos)

    def subscribe(self, message_type, name, qos=10):
        received = []
        self.node.create_subscription(message_type, self.topic(name), received.append, qos)
        return received

    def wait_until(self, predicate, action=lambda: None, poll_seconds=0.05):
        """Fails with the node's log after 30 seconds."""
        for _ in range(int(30 / poll_seconds)):
            action()
            if self._wait(predicate, poll_seconds):
                return predicate()
        raise AssertionError(self.log())

    def get_statuses(self):
        """Return the next diagnostics: per camera, the values with `level` and `message`."""
        self._wait(lambda: False, 0.05)
        self._reports.clear()
        node_name = f"{self.namespace[1:]}/detector"
        (report, *_) = self.wait_until(
            lambda: [item for item in self._reports if item.status[0].name.startswith(node_name)]
        )
        return [
            {"level": ord(item.level), "message": item.message}
            | {pair.key: pair.value for pair in item.values}
            for item in report.status
        ]

    def call_service(self, service_type, name, **request):
        client = self.node.create_client(service_type, self.topic(f"detector/{name}"))
        self.wait_until(client.service_is_ready)
        future = client.call_async(service_type.Request(**request))
        self.wait_until(future.done)
        self.node.destroy_client(client)
        return future.result()

    def set_parameters(self, **values):
        """Return the reason for a rejection, or None."""
        changes = [Parameter(name, value=v).to_parameter_msg() for name, v in values.items()]
        (result,) = self.call_service(SetParameters, "set_parameters", parameters=changes).results
        return None if result.successful else result.reason

    def change_state(self, transition):
        number = getattr(Transition, f"TRANSITION_{transition.upper()}")
        return self.call_service(
            ChangeState, "change_state", transition=Transition(id=number)
        ).success

    def get_state(self):
        return self.call_service(GetState, "get_state").current_state.label
