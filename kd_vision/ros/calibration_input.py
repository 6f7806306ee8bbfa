"""A CameraInfo subscription, and the camera model that its latest message gives."""

from rclpy.node import Node
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo

from kd_vision.ros.on_demand import InputPendingError, OnDemandGroup
from kd_vision.ros.subscription import AdaptiveSubscription
from kd_vision.runtime.camera_model import CameraModel, check_aspect_ratio

STAMP_END_OFFSET = 12  # in CDR: four bytes of encapsulation, and eight of the header's stamp


class CalibrationInput:
    def __init__(self, node: Node, topic: str, group: OnDemandGroup) -> None:
        self.info: CameraInfo | None = None
        self._content = b""
        self._values: tuple[object, ...] = ()
        self._models: dict[bool, CameraModel] = {}
        self.subscription = AdaptiveSubscription(
            node, topic, [CameraInfo], self._set_info, group, is_raw=True
        )

    def _set_info(self, serialized: bytes) -> None:
        """A camera repeats its calibration with each frame, which is not deserialized again."""
        if (content := serialized[STAMP_END_OFFSET:]) == self._content:
            return
        self._content, info = content, deserialize_message(serialized, CameraInfo)
        # The bytes can also differ in their padding, which must not rebuild the models.
        values = (
            *(info.k.tobytes(), info.p.tobytes(), info.d, info.distortion_model),
            *(info.width, info.height, info.binning_x, info.binning_y, info.roi),
        )
        if values != self._values:
            self._values, self._models = values, {}
        self.info = info

    def get_camera_model(self, size: tuple[int, int], is_rectified: bool) -> CameraModel:
        """Return the model for an image of `size` (width, height)."""
        self.subscription.take_queued()
        topic = self.subscription.topic
        if not self.info:
            raise InputPendingError(f"no CameraInfo received on {topic}")
        if is_rectified not in self._models:
            self._models[is_rectified] = CameraModel(self.info, is_rectified)
        model = self._models[is_rectified]
        check_aspect_ratio(f"CameraInfo on {topic}", model.size, "image", size)
        return model
