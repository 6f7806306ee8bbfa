"""Simulated panning cameras that see ten people, with and without depth and TF."""

import struct
from contextlib import AbstractContextManager
from typing import Any

import cv2
import numpy as np
from cameras import Cameras, Process, connect_cameras, start_detector_node
from geometry_msgs.msg import TransformStamped
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection3DArray

from kd_vision import Detector
from kd_vision.evaluation.latency import load_sample_frames
from kd_vision.ros.messages import convert_to_byte_array
from kd_vision.utils.array_types import Array

INPUT_SIZE, OBJECT_COUNT = 320, 10


def create_crowd_images(size: tuple[int, int]) -> list[Array]:
    person = cv2.resize(load_sample_frames()[0][:, :380], (100, 180), interpolation=cv2.INTER_AREA)
    tile = cv2.copyMakeBorder(person, 30, 30, 14, 14, cv2.BORDER_CONSTANT, value=(150,) * 3)
    crowd = cv2.resize(np.tile(tile, (2, OBJECT_COUNT // 2, 1)), size)
    return [np.roll(crowd, shift, 1) for shift in (-10, 0, 10)]


def compute_crowd_parameters() -> dict[str, Any]:
    """Return the node's parameters, with the threshold at which it finds OBJECT_COUNT objects."""
    detector, images = Detector(size=INPUT_SIZE, score=0.01), create_crowd_images((640, 480))
    scores = np.sort(np.concatenate([detector(image).scores for image in images]))
    return {"size": INPUT_SIZE, "score_threshold": float(scores[-OBJECT_COUNT * len(images)])}


class CrowdCameras(Cameras):
    def create_images(self, size: tuple[int, int]) -> list[Array]:
        return create_crowd_images(size)


class DepthCameras(CrowdCameras):
    """Each frame comes with aligned depth, a CameraInfo with distortion, and a transform."""

    output = Detection3DArray, "detections_3d"
    # These results are counted and not timed, and deserializing them takes the node's CPU time.
    is_output_raw = True

    def __init__(self, node: Node, process: Process, size: tuple[int, int], count: int) -> None:
        from tf2_msgs.msg import TFMessage

        width, height = size
        depth = np.random.default_rng(0).integers(1900, 2100, (height, width), np.uint16)
        self._depth = Image(width=width, height=height, encoding="16UC1", step=2 * width)
        self._depth.data = convert_to_byte_array(depth)
        self._info = CameraInfo(width=width, height=height, distortion_model="plumb_bob")
        self._info.k = np.array([width, 0, width / 2, 0, width, height / 2, 0, 0, 1])
        self._info.d = [-0.1, 0.05, 0.001, 0.001, 0.0]
        transform = TransformStamped(header=Header(frame_id="map"), child_frame_id="optical")
        self._transforms = TFMessage(transforms=[transform])
        self._tf_publisher = node.create_publisher(TFMessage, "/tf", 100)
        self._input_publishers = [
            (
                node.create_publisher(Image, f"c{index}/depth", 1),
                node.create_publisher(CameraInfo, f"c{index}/camera_info", 1),
            )
            for index in range(count)
        ]
        super().__init__(node, process, size, count)

    def read_response(self, response: Any) -> tuple[float, int]:
        seconds, nanoseconds, frame_id_length = struct.unpack_from("<iII", response, 4)
        (object_count,) = struct.unpack_from("<I", response, 16 + (frame_id_length + 3) // 4 * 4)
        return seconds + nanoseconds / 1e9, object_count

    def publish_other_inputs(self, index: int, header: Header) -> None:
        header.frame_id = "optical"
        self._transforms.transforms[0].header.stamp = header.stamp
        self._tf_publisher.publish(self._transforms)
        messages = self._depth, self._info
        for publisher, message in zip(self._input_publishers[index], messages, strict=True):
            message.header = header
            publisher.publish(message)


def connect_depth_cameras(count: int) -> AbstractContextManager[Cameras]:
    depth_topics = f"[{','.join(f'c{index}/depth' for index in range(count))}]"
    node = start_detector_node(
        count,
        tracking=True,
        target_frame="map",
        depth_topics=depth_topics,
        **compute_crowd_parameters(),
    )
    return connect_cameras(node, count=count, camera_type=DepthCameras)
