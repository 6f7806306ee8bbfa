"""The node's CDR writer, against rclpy's reader."""

import numpy as np
from builtin_interfaces.msg import Time
from hypothesis import given
from hypothesis import strategies as st
from rclpy.serialization import deserialize_message
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray

from kd_vision.ros.detection_serialization import serialize_detections_2d, serialize_detections_3d
from kd_vision.runtime.boxes_3d import Boxes3D
from kd_vision.runtime.detections import Detections

NAMES = st.text("ab é猫", max_size=9)


def read_fields(message, names):
    return [getattr(message, name) for name in names]


@given(NAMES, st.lists(NAMES, max_size=5), st.booleans(), st.integers(-(2**31), 2**31 - 1))
def test_serialized_arrays_deserialize_to_their_values(frame_id, names, is_tracked, seconds):
    random, count = np.random.default_rng(0), len(names)
    header = Header(frame_id=frame_id, stamp=Time(sec=seconds, nanosec=999_999_999))
    indices = np.arange(count)
    detections = Detections(
        random.random((count, 4), "f"),
        random.random(count, "f"),
        indices,
        np.array(names, str),
        31**indices if is_tracked else None,
    )
    boxes = Boxes3D(indices, *random.random((4, count, 3)), (0.1, 0.2, 0.3, 0.4))
    array_2d = deserialize_message(serialize_detections_2d(detections, header), Detection2DArray)
    content = serialize_detections_3d(detections, boxes, header)
    array_3d = deserialize_message(content, Detection3DArray)
    for array in (array_2d, array_3d):
        assert array.header == header
        assert [item.id for item in array.detections] == detections.format_track_ids()
        for item, (name, score, _) in zip(array.detections, detections.rows(), strict=True):
            (result,) = item.results
            assert item.header == header
            assert read_fields(result.hypothesis, ["class_id", "score"]) == [name, score]
            assert not result.pose.covariance.any()
    for index, (x1, y1, x2, y2) in enumerate(detections.boxes.tolist()):
        item_2d, item_3d = array_2d.detections[index], array_3d.detections[index]
        box, pose = item_2d.bbox, item_3d.results[0].pose.pose
        assert read_fields(box.center.position, "xy") == [(x1 + x2) / 2, (y1 + y2) / 2]
        assert (box.center.theta, box.size_x, box.size_y) == (0, x2 - x1, y2 - y1)
        assert item_2d.results[0].pose.pose == type(pose)()
        assert read_fields(pose.position, "xyz") == boxes.positions[index].tolist()
        assert read_fields(item_3d.bbox.center.position, "xyz") == boxes.centers[index].tolist()
        assert read_fields(item_3d.bbox.size, "xyz") == boxes.sizes[index].tolist()
        assert pose.orientation == item_3d.bbox.center.orientation
        assert read_fields(pose.orientation, "xyzw") == [0.1, 0.2, 0.3, 0.4]
