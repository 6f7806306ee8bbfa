import time

import numpy as np
import pytest
from builtin_interfaces.msg import Time
from sensor_msgs.msg import CameraInfo

from kd_vision.ros.calibration_input import CalibrationInput
from kd_vision.ros.on_demand import OnDemandGroup

TOPIC, SIZE, TIMEOUT_SECONDS = "/calibration_test", (100, 100), 10


def test_camera_model_is_reused_for_a_new_stamp_and_rebuilt_for_a_new_focal_length(ros):
    publisher = ros.create_publisher(CameraInfo, TOPIC, 1)
    calibration = CalibrationInput(ros, TOPIC, OnDemandGroup([]))
    subscription, models = calibration.subscription, []
    for seconds, focal in enumerate((100.0, 100.0, 200.0)):
        info = CameraInfo(width=100, height=100, k=np.diag([focal, focal, 1]).ravel())
        info.header.stamp = Time(sec=seconds)
        count, deadline = subscription.received, time.monotonic() + TIMEOUT_SECONDS
        while subscription.received == count and time.monotonic() < deadline:
            publisher.publish(info)
            time.sleep(0.01)
            subscription.take_queued()
        assert subscription.received > count
        models.append(calibration.get_camera_model(SIZE, is_rectified=False))
    subscription.close()
    ros.destroy_publisher(publisher)
    assert models[0] is models[1]
    rays = [model.unproject_points(np.ones((2, 1, 1))) for model in models[1:]]
    assert rays[0] == pytest.approx(2 * rays[1])
