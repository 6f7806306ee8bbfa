"""Serializes detection arrays to CDR, which rclpy publishes as it is.

Its own conversion takes about 50 microseconds an object, field by field. Here, each object's
numbers are one row of an array.
"""

import struct
from functools import cache

import numpy as np
from rclpy.serialization import deserialize_message
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray

from kd_vision.runtime.boxes_3d import Boxes3D
from kd_vision.runtime.detections import Detections
from kd_vision.utils.array_types import Array
from kd_vision.utils.errors import UserError

LITTLE_ENDIAN_CDR = b"\0\1\0\0"
SINGLE_RESULT = struct.pack("<I", 1)
# The float64 fields of a detection: score, pose, a covariance of zeros, and the bounding box.
POSITION, ORIENTATION, BOX_START = slice(1, 4), slice(4, 8), 44


def serialize_detections_2d(detections: Detections, header: Header) -> bytes:
    """Return a Detection2DArray."""
    boxes, numbers = detections.boxes.astype(float), np.zeros((len(detections), BOX_START + 5))
    numbers[:, ORIENTATION] = 0, 0, 0, 1
    box = numbers[:, BOX_START:]  # center, angle, size
    box[:, :2], box[:, 3:] = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    return _serialize_array(detections, numbers, header)


def serialize_detections_3d(detections: Detections, boxes: Boxes3D, header: Header) -> bytes:
    """Return a Detection3DArray. `detections` has a row for each row of `boxes`."""
    numbers = np.zeros((len(detections), BOX_START + 10))
    box = numbers[:, BOX_START:]  # center, orientation, size
    numbers[:, POSITION], box[:, :3], box[:, 7:] = boxes.positions, boxes.centers, boxes.sizes
    numbers[:, ORIENTATION] = box[:, 3:7] = boxes.orientation
    return _serialize_array(detections, numbers, header)


def _serialize_array(detections: Detections, numbers: Array, header: Header) -> bytes:
    numbers[:, 0] = detections.scores
    stamp = struct.pack("<iI", header.stamp.sec, header.stamp.nanosec)
    header_bytes = stamp + _serialize_string(header.frame_id)
    content = bytearray(header_bytes + struct.pack("<I", len(detections)))
    rows = numbers.astype("<f8", copy=False)
    for name, row, track in zip(
        detections.names.tolist(), rows, detections.format_track_ids(), strict=True
    ):
        content += header_bytes + SINGLE_RESULT + _serialize_string(name)
        content += bytes(len(content) % 8) + row.tobytes() + _serialize_string(track)
    return LITTLE_ENDIAN_CDR + content


def _serialize_string(text: str) -> bytes:
    """The result is padded to a multiple of four bytes, the least that a next field needs."""
    encoded = text.encode()
    return struct.pack("<I", len(encoded) + 1) + encoded + bytes(4 - len(encoded) % 4)


@cache
def check_message_layouts() -> None:
    """Raise if the installed vision_msgs has other fields than those that are written here."""
    ones, ids = np.ones((1, 3)), np.array([7])
    detections = Detections(np.ones((1, 4)), np.ones(1), ids, np.array(["a"]), ids)
    boxes = Boxes3D(ids, ones, ones, ones, ones)
    for message_type, content in (
        (Detection2DArray, serialize_detections_2d(detections, Header())),
        (Detection3DArray, serialize_detections_3d(detections, boxes, Header())),
    ):
        # The id is the last field, so any other layout displaces it.
        if [item.id for item in deserialize_message(content, message_type).detections] != ["7"]:
            raise UserError(f"{message_type.__name__} has unknown fields: install vision_msgs 4")
