"""The detector node: connects the cameras, one shared model and the publishers."""

from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import NameValidationException
from rclpy.parameter import Parameter
from rclpy.validate_topic_name import validate_topic_name

from kd_vision.ros.camera_pipeline import CameraPipeline
from kd_vision.ros.diagnostics import PERIOD_SECONDS, Diagnostics
from kd_vision.ros.inference_pool import InferencePool
from kd_vision.ros.label_publisher import LabelPublisher
from kd_vision.ros.lifecycle import ManagedNode
from kd_vision.ros.parameters import Parameters
from kd_vision.ros.publishers import CameraPublishers
from kd_vision.ros.served_model import ServedModel
from kd_vision.ros.topics import resolve_camera_topics
from kd_vision.ros.transform_buffer import TransformBuffer
from kd_vision.runtime.frame_capture import FrameCapture
from kd_vision.runtime.tracking import Tracker
from kd_vision.utils.errors import UserError, describe_error, get_first_line

POLL_SECONDS = 0.25
# Changing these needs no warm-up, so that `ground_height` can follow the terrain.
LOCALIZER_PARAMETERS = {"depth_scale", "ground_height"}


class DetectorNode(ManagedNode):
    def __init__(self) -> None:
        super().__init__("detector")
        self._requested = Parameters.declare(self)
        self._topics = resolve_camera_topics(self._requested, self._resolve_topic)
        self._trackers = [Tracker() for _ in self._topics]
        self._model: ServedModel | None = None
        self._camera_publishers: list[CameraPublishers] = []
        self._cameras: list[CameraPipeline] = []
        self._transforms = TransformBuffer(self)
        self._capture: FrameCapture | None = None
        self._pool = InferencePool(self) if len(self._topics) > 1 else None
        diagnostics = Diagnostics(self)
        steady = Clock(clock_type=ClockType.STEADY_TIME)  # simulated time may pause or jump back
        self.create_timer(POLL_SECONDS, self._poll_inputs, clock=steady)
        self.create_timer(
            PERIOD_SECONDS, lambda: diagnostics.report(self._cameras, self._model), clock=steady
        )
        self.add_on_set_parameters_callback(self._on_set_parameters)
        if self._requested.autostart:
            self.start()

    def configure(self) -> None:
        model = ServedModel(self._requested)
        if directory := self._requested.capture_directory:
            self._capture = FrameCapture(
                directory, self._requested.capture_quota_mb, self.get_logger().warning
            )
        self._camera_publishers = [CameraPublishers(self, topics) for topics in self._topics]
        self._label_publisher = LabelPublisher(self)
        self._install_model(model)

    def activate(self) -> None:
        for topics, publishers, tracker in zip(
            self._topics, self._camera_publishers, self._trackers, strict=True
        ):
            self._cameras.append(
                CameraPipeline(
                    self,
                    topics,
                    publishers,
                    tracker,
                    self._transforms,
                    self._capture,
                    self._pool,
                    self._get_model,
                )
            )
        routes = ", ".join(f"{topics.image} -> {topics.detections}" for topics in self._topics)
        self.get_logger().info(f"Active: {routes}")

    def deactivate(self) -> None:
        self._finish_frames()
        self._cameras, self._transforms = [], TransformBuffer(self)

    def clean_up(self) -> None:
        if self._capture:
            self._capture.close()
        self._model, self._camera_publishers, self._capture = None, [], None

    def _finish_frames(self) -> None:
        """A frame must finish with the model, tracks and publishers that it started with."""
        if self._pool:
            self._pool.finish_all_frames()

    def _get_model(self) -> ServedModel:
        assert self._model
        return self._model

    def _install_model(self, model: ServedModel) -> None:
        self._model, detector = model, model.current
        self._label_publisher.publish_changes(detector)
        self.get_logger().info(
            f"{detector.model.path} at size {detector.size}, scores from {detector.score:.2f}, "
            f"on {detector.provider_note}"
        )

    def _on_set_parameters(self, changes: list[Parameter]) -> SetParametersResult:
        """Apply the changes only after the new model has loaded and run."""
        self._finish_frames()
        values = {change.name: change.value for change in changes}
        try:
            requested = self._requested.with_values(values)
            # Setting `model` to the same path reloads a file that has changed.
            if self._model and values.keys() <= LOCALIZER_PARAMETERS:
                self._model.parameters = requested
            elif "model" in values or requested != self._requested:
                reloads = values.keys() & {"model", "class_names"}
                loaded = self._model.detector if self._model and not reloads else None
                model = ServedModel(requested, loaded)
                if self._model:
                    self._install_model(model)
        except Exception as error:  # no value may stop the node
            self.get_logger().error(f"Rejected: {describe_error(error)}")
            return SetParametersResult(successful=False, reason=describe_error(error))
        if values.keys() & {"model", "class_names", "tracking"}:
            for tracker in self._trackers:
                tracker.reset()
        self._requested = requested
        return SetParametersResult(successful=True)

    def _poll_inputs(self) -> None:
        if self._pool:
            self._pool.finish_ready_frames()  # in case the middleware lost the guard's trigger
        self._transforms.take_transforms()
        for camera in self._cameras:
            camera.poll_inputs()
        if self._model:
            self._label_publisher.publish_changes(
                self._model.current
            )  # each size of a budget has its own threshold

    def _resolve_topic(self, topic: str) -> str:
        try:
            validate_topic_name(topic)
            return str(self.resolve_topic_name(topic))
        except (NameValidationException, RuntimeError) as error:
            raise UserError(f"{topic!r} is not a topic name: {get_first_line(error)}") from error
