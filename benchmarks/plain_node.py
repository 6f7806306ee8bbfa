"""A minimal rclpy node around a detector. Without weights it detects nothing, and times only DDS.

Usage: plain_node.py [WEIGHTS.pt SIZE], where the `ultralytics` package can be imported.
"""

import sys
from importlib import import_module

import numpy as np
import rclpy
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from kd_vision.ros.dds_profile import apply_default_dds_profile
from kd_vision.ros.detection_serialization import serialize_detections_2d
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.raw_image import decode_raw
from kd_vision.utils.allocator import FRAME_MEGABYTES, reuse_large_buffers


def main(weights: str = "", size: str = "") -> None:
    reuse_large_buffers(FRAME_MEGABYTES)  # as kd_vision's node does
    apply_default_dds_profile()
    model = import_module("ultralytics").YOLO(weights) if weights else None
    rclpy.init()
    node = rclpy.create_node("plain")
    publisher = node.create_publisher(Detection2DArray, "c0/detections", 10)

    def on_frame(frame: Image) -> None:
        rows = np.zeros((0, 6), np.float32)
        if model:
            results = model.predict(decode_raw(frame), imgsz=int(size), conf=0.5, verbose=False)
            rows = results[0].boxes.data.numpy()
        class_ids = rows[:, 5].astype(int)
        detections = Detections(rows[:, :4], rows[:, 4], class_ids, class_ids.astype(str))
        publisher.publish(serialize_detections_2d(detections, frame.header))

    node.create_subscription(Image, "c0/image", on_frame, 1)
    rclpy.spin(node)


if __name__ == "__main__":
    main(*sys.argv[1:])
