"""Converts detections and images to and from ROS messages."""

import array

import cv2
import numpy as np
from sensor_msgs.msg import CompressedImage
from sensor_msgs.msg import Image as ImageMessage
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray

from kd_vision.runtime.detections import Detections
from kd_vision.utils.array_types import Array, Image
from kd_vision.utils.errors import UserError

JPEG_QUALITY = 80
MAX_JPEG_SIDE = 65_500


def get_stamp_seconds(header: Header) -> float:
    return float(header.stamp.sec + header.stamp.nanosec / 1e9)


def read_detections(message: Detection2DArray, classes: list[str]) -> Detections:
    boxes = [detection.bbox for detection in message.detections]
    hypotheses = [detection.results[0].hypothesis for detection in message.detections]
    centers = np.reshape([(b.center.position.x, b.center.position.y) for b in boxes], (-1, 2))
    half_sizes = np.reshape([(box.size_x, box.size_y) for box in boxes], (-1, 2)) / 2
    return Detections(
        np.hstack([centers - half_sizes, centers + half_sizes]).astype(np.float32),
        np.array([hypothesis.score for hypothesis in hypotheses], np.float32),
        np.array([classes.index(hypothesis.class_id) for hypothesis in hypotheses], np.int64),
        np.array([hypothesis.class_id for hypothesis in hypotheses], str),
    )


def convert_to_byte_array(content: Array) -> "array.array[int]":
    return array.array("B", content.tobytes())  # rclpy validates other types byte by byte


def create_image_message(image: Image, header: Header | None = None) -> ImageMessage:
    height, width = image.shape[:2]
    return ImageMessage(
        header=header or Header(),
        height=height,
        width=width,
        encoding="bgr8",
        step=3 * width,
        data=convert_to_byte_array(image),
    )


def create_jpeg_message(image: Image, header: Header | None = None) -> CompressedImage:
    if max(image.shape) > MAX_JPEG_SIDE:
        raise UserError(f"JPEG allows {MAX_JPEG_SIDE} pixels a side, not {max(image.shape)}")
    _, content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return CompressedImage(
        header=header or Header(),
        format="bgr8; jpeg compressed bgr8",
        data=convert_to_byte_array(content),
    )
