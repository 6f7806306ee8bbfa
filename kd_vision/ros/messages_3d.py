"""Reads depth images from ROS messages, and creates markers and point clouds."""

import io
from contextlib import redirect_stderr
from functools import cache
from typing import Any

import numpy as np
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Point, Pose, Quaternion, Vector3
from sensor_msgs.msg import Image, PointCloud2, PointField
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker, MarkerArray

from kd_vision.ros.messages import convert_to_byte_array
from kd_vision.runtime.boxes_3d import Boxes3D, ObjectPoints
from kd_vision.runtime.depth_image import DepthImage
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.drawing import get_class_color
from kd_vision.runtime.raw_image import read_unpadded_rows
from kd_vision.utils.errors import UserError

# REP 118: each encoding's dtype, and its meters per unit.
DEPTH_ENCODINGS = {"16UC1": ("u2", 0.001), "mono16": ("u2", 0.001), "32FC1": ("f4", 1.0)}
MARKER_LIFETIME = Duration(sec=1)
TEXT_METERS = 0.1
POINT_DTYPE = np.dtype([("position", "<f4", 3), ("class_id", "<u4")])
POINT_FIELDS = [
    *(
        PointField(name=name, offset=4 * i, datatype=PointField.FLOAT32, count=1)
        for i, name in enumerate("xyz")
    ),
    PointField(name="class_id", offset=12, datatype=PointField.UINT32, count=1),
]


@cache
def _load_cv_bridge() -> Any:
    try:
        with redirect_stderr(io.StringIO()):  # a NumPy 1 build prints a traceback under NumPy 2
            from cv_bridge import CvBridge, getCvType  # noqa: F401 - the second is its native part
    except ImportError:  # absent from the ROS wheels, or built for another Python
        return None
    return CvBridge()


def read_depth(message: Image, meters_per_unit: float) -> DepthImage:
    """If `meters_per_unit` is 0, the encoding's applies."""
    if message.encoding not in DEPTH_ENCODINGS:
        raise UserError(f"a depth image must be 16UC1 or 32FC1, not {message.encoding!r}")
    code, meters = DEPTH_ENCODINGS[message.encoding]
    dtype = np.dtype((">" if message.is_bigendian else "<") + code)
    rows = read_unpadded_rows(message, dtype.itemsize)
    # cv_bridge misreads padded rows, and under NumPy 2 cannot swap bytes.
    if _load_cv_bridge() and dtype.isnative and message.step == rows.shape[1]:
        values = _load_cv_bridge().imgmsg_to_cv2(message, "passthrough")
    else:
        values = np.ascontiguousarray(rows).view(dtype)
    return DepthImage(values, meters_per_unit or meters)


def create_marker_message(detections: Detections, boxes: Boxes3D, header: Header) -> MarkerArray:
    """Create a box and a caption per object, which replace all earlier markers."""
    markers = [Marker(header=header, action=Marker.DELETEALL)]
    orientation = Quaternion(**dict(zip("xyzw", boxes.orientation, strict=True)))
    vectors = np.stack([boxes.centers, boxes.tops, boxes.sizes], 1).tolist()
    rows = zip(detections.format_captions(), detections.class_ids.tolist(), vectors, strict=True)
    for number, (caption, class_id, values) in enumerate(rows):
        blue, green, red = get_class_color(class_id)
        center, top, size = (dict(zip("xyz", vector, strict=True)) for vector in values)
        common_fields = {"header": header, "id": number, "lifetime": MARKER_LIFETIME}
        markers += [
            Marker(
                **common_fields,
                ns="boxes",
                type=Marker.CUBE,
                pose=Pose(position=Point(**center), orientation=orientation),
                scale=Vector3(**size),
                color=ColorRGBA(r=red, g=green, b=blue, a=0.4),
            ),
            Marker(
                **common_fields,
                ns="captions",
                type=Marker.TEXT_VIEW_FACING,
                text=caption,
                pose=Pose(position=Point(**top), orientation=orientation),
                scale=Vector3(z=TEXT_METERS),
                color=ColorRGBA(r=red, g=green, b=blue, a=1.0),
            ),
        ]
    return MarkerArray(markers=markers)


def create_cloud_message(
    detections: Detections, cloud: ObjectPoints, header: Header
) -> PointCloud2:
    points = np.empty(len(cloud.rows), POINT_DTYPE)
    points["position"], points["class_id"] = cloud.points, detections.class_ids[cloud.rows]
    return PointCloud2(
        header=header,
        height=1,
        width=len(points),
        fields=POINT_FIELDS,
        point_step=points.itemsize,
        row_step=points.nbytes,
        data=convert_to_byte_array(points),
        is_dense=True,
    )
