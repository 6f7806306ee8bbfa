"""For any camera QoS, frames arrive, or the node reports the cause."""

import os
from pathlib import Path

import cv2
import pytest
from node_fixture import LATCHED, create_small_frame, get_class_names
from rclpy.qos import ReliabilityPolicy, qos_profile_sensor_data
from std_msgs.msg import String
from support import load_image

from kd_vision.ros.dds_profile import apply_default_dds_profile
from kd_vision.ros.detector_client import describe_timeout
from kd_vision.ros.messages import create_image_message
from kd_vision.ros.subscription import AdaptiveSubscription


def test_reliability_follows_a_publisher_that_starts_late_and_restarts(start):
    fixture = start()
    fixture.wait_until(lambda: "Active" in fixture.log())

    def get_reliabilities():
        readers = fixture.node.get_subscriptions_info_by_topic(fixture.topic("image"))
        return [reader.qos_profile.reliability for reader in readers]

    for qos, expected in (
        (qos_profile_sensor_data, ReliabilityPolicy.BEST_EFFORT),
        (1, ReliabilityPolicy.RELIABLE),
    ):
        camera = fixture.camera(qos=qos)
        fixture.wait_until(lambda: get_reliabilities() == [expected])  # noqa: B023
        assert get_class_names(camera.request_detections(create_small_frame()))
        fixture.node.destroy_publisher(camera.camera)


@pytest.mark.skipif(
    int(Path("/proc/sys/net/core/rmem_max").read_text()) < 2**22,
    reason="needs net.core.rmem_max of 4 MB",
)
def test_a_best_effort_camera_with_default_dds_loses_no_large_frame(start):
    camera = start().camera(qos=qos_profile_sensor_data)
    camera.request_detections(
        frame := create_image_message(cv2.resize(load_image("astronaut"), (1280, 720)))
    )
    for _ in range(20):
        camera.received.clear()
        camera.camera.publish(frame)
        assert camera.spin_until(lambda: camera.received, 10)


@pytest.mark.parametrize("name", ["FASTRTPS_DEFAULT_PROFILES_FILE", "ROS_LOCALHOST_ONLY"])
def test_default_dds_profile_does_not_override_user_settings(name, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: "1"})
    apply_default_dds_profile()
    assert os.environ == {name: "1"}


def test_a_frame_that_was_latched_before_the_node_came_is_served(start):
    camera = start().camera(qos=LATCHED)
    camera.camera.publish(create_small_frame())
    assert camera.spin_until(lambda: camera.received)


def test_qos_overrides_apply_and_each_input_timeout_is_explained(start):
    topics = [f"/silent/{name}/image" for name in ("none", "text", "strict", "idle")]
    overrides = {
        "qos_overrides./silent/strict/image.subscription.reliability": "reliable",
        "qos_overrides./silent/idle/detections.publisher.reliability": "best_effort",
    }
    fixture = start(image_topics=topics, **overrides)
    fixture.publisher(String, topics[1])
    fixture.camera(topics[2], qos=qos_profile_sensor_data)
    fixture.camera(topics[3])
    fixture.camera("usb/image_raw")
    reasons = (
        "it has no publisher",
        "it carries std_msgs/msg/String",
        "its QoS does not match",
        "its publisher sends nothing",
    )
    fixture.wait_until(lambda: all(reason in fixture.log() for reason in reasons))
    statuses = fixture.get_statuses()
    for status, reason in zip(statuses, reasons, strict=True):
        assert status["level"] == 1
        assert reason in status["message"]
    assert fixture.topic("usb/image_raw") in statuses[0]["message"]
    (writer,) = fixture.node.get_publishers_info_by_topic("/silent/idle/detections")
    assert writer.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT


@pytest.mark.parametrize(("numbers", "expected"), [([None, None], None), ([5, 6, 9], 2)])
def test_dropped_count_is_unknown_without_sequence_numbers(ros, numbers, expected):
    subscription = AdaptiveSubscription(ros, "/sequence_test", [String], lambda _: None)
    subscription._publisher_count = 1
    for number in numbers:  # rclpy gives None under Cyclone DDS
        subscription._count_and_receive(String(), {"publication_sequence_number": number})
    subscription.close()
    assert (subscription.received, subscription.missed) == (len(numbers), expected)


def test_client_timeout_names_the_router_only_under_zenoh():
    assert "rmw_zenohd" in describe_timeout("rmw_zenoh_cpp")
    assert "router" not in describe_timeout("rmw_fastrtps_cpp")
