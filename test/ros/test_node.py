"""Frames in and results out, through real DDS and a real process."""

import array
import json
import os
import signal
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from ament_index_python.packages import get_package_share_directory
from node_fixture import create_small_frame, get_class_names
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CompressedImage, Image
from support import IMAGE_DIRECTORY, ROOT, load_image, run_expecting_success

from kd_vision import Detector
from kd_vision.ros.messages import create_image_message, create_jpeg_message, read_detections
from kd_vision.ros.parameters import Parameters
from kd_vision.ros.topics import resolve_camera_topics
from kd_vision.runtime.compressed_image import decode_frame
from kd_vision.utils.errors import UserError


def test_the_node_publishes_the_detectors_boxes_with_the_images_header(start):
    image, detector = (
        cv2.resize(load_image("astronaut"), (1280, 720)),
        Detector(size=320, score=0.1),
    )
    frame = create_image_message(image[..., ::-1])
    frame.encoding, frame.header.frame_id = "rgb8", "front_optical"
    fixture = start("--params-file", ROOT / "config/detector.yaml", size=320, score_threshold=0.1)
    response = fixture.camera().request_detections(frame)
    detections, expected = read_detections(response, detector.classes), detector(image)
    assert detections.names.tolist() == expected.names.tolist() != []
    np.testing.assert_allclose(detections.boxes, expected.boxes, atol=1e-3)
    np.testing.assert_array_equal(detections.scores, expected.scores)
    assert response.header == frame.header
    assert all(item.header == frame.header and item.id == "" for item in response.detections)


def test_a_camera_may_change_its_size_and_encoding_while_it_runs(start):
    camera, bgr = start().camera(), load_image("astronaut")
    planes = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420).reshape(6, -1)
    nv12 = np.hstack([planes[:4].ravel(), planes[4:].T.ravel()]).reshape(768, 512)
    bayer = bgr[..., 1].copy()
    bayer[::2, ::2], bayer[1::2, 1::2] = bgr[::2, ::2, 2], bgr[1::2, 1::2, 0]
    rgb16 = (cv2.resize(bgr, (300, 300))[..., ::-1].astype(np.uint16) * 257).astype(">u2")
    encodings = {"nv12": (nv12, 512), "bayer_rggb8": (bayer, 512), "rgb16": (rgb16, 300)}
    _, top, _, bottom = Detector()(bgr).boxes[0] / 512
    for encoding, (pixels, side) in encodings.items():
        rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, 6)))
        frame = Image(width=side, height=side, encoding=encoding, step=rows.shape[1])
        frame.is_bigendian, frame.data = 1, array.array("B", rows.tobytes())
        response = camera.request_detections(frame)
        assert get_class_names(response)[0] == "person"
        assert response.detections[0].bbox.size_y == pytest.approx((bottom - top) * side, rel=0.1)


def test_invalid_frame_is_dropped_with_one_log_line_and_no_array(start):
    fixture = start()
    camera = fixture.camera(qos=10)
    assert (
        camera.request_detections(create_image_message(np.zeros((48, 64, 3), np.uint8))).detections
        == []
    )
    invalid_fields = (
        {"step": 1},
        {"height": 129},
        {"width": 0},
        {"encoding": "hsv"},
        {"width": 10**6},
    )
    for fields in invalid_fields:
        invalid = create_small_frame()
        for name, value in fields.items():
            setattr(invalid, name, value)
        camera.camera.publish(invalid)
        camera.spin_until(lambda: False, 0.1)
    assert all(response.header.stamp.sec for response in camera.received)
    assert get_class_names(camera.request_detections(create_small_frame()))
    assert "needs a step of at least 384" in fixture.log()
    assert fixture.log().count("dropped a frame") == 1
    (status,) = fixture.get_statuses()
    assert int(status["frames failed"]) + int(status["frames dropped"]) == len(invalid_fields)


def test_compressed_transport_follows_remapping_and_survives_a_corrupt_frame(start):
    fixture = start("-r", "image:=front/image_raw", image_transport="compressed")
    camera = fixture.camera(
        "front/image_raw/compressed", "front/detections", message_type=CompressedImage
    )
    jpeg = create_jpeg_message(load_image("astronaut"))
    assert get_class_names(camera.request_detections(jpeg))[0] == "person"
    camera.camera.publish(CompressedImage(format="jpeg", data=jpeg.data[:5000]))
    fixture.wait_until(lambda: "corrupt or truncated" in fixture.log())
    png = array.array("B", cv2.imencode(".png", load_image("astronaut")[..., 1])[1].tobytes())
    assert (
        get_class_names(camera.request_detections(CompressedImage(format="png", data=png)))[0]
        == "person"
    )


def test_busy_cameras_are_served_in_turn_each_on_its_newest_frame(start):
    fixture = start(size=1280, threads=1, image_topics=["a/image", "b/image"])
    cameras, frame = (
        [fixture.camera(f"{n}/image", f"{n}/detections", 200) for n in "ab"],
        create_small_frame(),
    )
    for camera in cameras:
        camera.request_detections(frame)
        camera.received.clear()
    for frame.header.stamp.sec in range(1, 201):
        for camera in cameras:
            camera.camera.publish(frame)
        time.sleep(0.002)
    fixture.wait_until(
        lambda: all(c.received and c.received[-1].header.stamp.sec == 200 for c in cameras)
    )
    first, second = (len(camera.received) for camera in cameras)
    assert max(first, second) < 100
    assert abs(first - second) <= 3
    for status in fixture.get_statuses():
        counts = [
            int(status[f"frames {message_type}"]) for message_type in ("in", "out", "dropped")
        ]
        assert counts[0] == counts[1] + counts[2] > 200
        assert (status["provider"], status["input size"]) == ("cpu", "1280x1280")


def test_debug_image_is_published_raw_and_compressed_on_subscription(start):
    fixture = start()
    camera, frame = fixture.camera(), create_image_message(load_image("astronaut"))
    frame.header.frame_id = "optical"
    for message_type, name in (
        (Image, "detections_image"),
        (CompressedImage, "detections_image/compressed"),
    ):
        debug_images = fixture.subscribe(message_type, name)
        fixture.wait_until(debug_images.__len__, lambda: camera.request_detections(frame))
        assert debug_images[0].header.frame_id == "optical"
        changed = cv2.absdiff(decode_frame(debug_images[0]), load_image("astronaut")).max(2) > 100
        assert 0.001 < changed.mean() < 0.2
    too_wide = create_image_message(np.zeros((2, 66000, 3), np.uint8))
    assert camera.request_detections(too_wide).header == too_wide.header
    fixture.wait_until(lambda: "no debug image: JPEG allows 65500" in fixture.log())
    assert camera.request_detections(frame).detections


def test_track_ids_persist_and_reset_when_simulated_time_jumps_back(start):
    fixture = start(tracking=True, use_sim_time=True, classes=["person"])
    camera, clock = fixture.camera(), fixture.publisher(Clock, "/clock")
    camera.request_detections(create_image_message(np.zeros((8, 8, 3), np.uint8)))

    def get_track_id(seconds, left):
        person = cv2.resize(load_image("astronaut"), (256, 256))
        frame = create_image_message(np.pad(person, ((0, 0), (left, 128 - left), (0, 0))))
        frame.header.stamp.sec, frame.header.stamp.nanosec = int(seconds), int(seconds % 1 * 1e9)
        clock.publish(Clock(clock=frame.header.stamp))
        camera.camera.publish(frame)
        responses = fixture.wait_until(
            lambda: [item for item in camera.received if item.header == frame.header]
        )
        return responses[0].detections[0].id

    ids = {get_track_id(50 + step / 10, 16 * step) for step in range(8)}
    assert len(ids) == 1
    assert "" not in ids
    assert get_track_id(1, 16 * 7) not in {"", *ids}
    assert fixture.get_statuses()[0]["level"] == 0
    fixture.node.destroy_publisher(clock)


def test_output_topics_follow_the_camera_topic_or_the_parameter():
    def resolve_topics(**values):
        return resolve_camera_topics(
            Parameters().with_values(values), lambda name: "/" + name.lstrip("/")
        )

    (front,) = resolve_topics(
        image_topics=["/front/image_raw/compressed"], depth_topics=["/front/depth"]
    )
    assert (front.detections, front.camera_info) == ("/front/detections", "/front/camera_info")
    assert (front.detections_3d, front.markers) == (
        "/front/detections_3d",
        "/front/detections_markers",
    )
    named = resolve_topics(image_topics=["left", "right"], detection_topics=["a", "b"])
    assert [item.debug_image for item in named] == ["/a_image", "/b_image"]
    with pytest.raises(UserError, match="cannot carry two"):
        resolve_topics(image_topics=["detections_image"])


def test_the_node_opens_no_connection_but_ross_own(start):
    fixture = start()
    fixture.camera().request_detections(create_small_frame())
    directory = Path(f"/proc/{fixture.process.pid}")
    links = {os.readlink(path) for path in (directory / "fd").iterdir()}  # noqa: PTH115
    streams = [line for name in ("tcp", "tcp6") for line in (directory / "net" / name).open()]
    assert any(link.startswith("socket:") for link in links)
    assert not links & {f"socket:[{line.split()[9]}]" for line in streams}


@pytest.mark.parametrize(("number", "busy"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_a_signal_ends_the_node_with_status_0_and_no_traceback(start, number, busy):
    fixture = start(size=1280)
    camera = fixture.camera()
    camera.request_detections(create_small_frame())
    for _ in range(5 * busy):
        camera.camera.publish(create_small_frame())
        time.sleep(0.005)
    fixture.process.send_signal(number)
    time.sleep(0.01)
    fixture.process.send_signal(number)  # under launch it comes twice
    assert fixture.process.wait(30) == 0
    assert "Traceback" not in fixture.log()


def test_demo_prints_detections_and_saves_an_image(tmp_path):
    stdout = run_expecting_success(
        "demo", "--source", IMAGE_DIRECTORY / "astronaut.jpg", cwd=tmp_path
    )
    assert "person" in stdout
    assert "frames per second" in stdout
    assert cv2.absdiff(cv2.imread(str(tmp_path / "demo.jpg")), load_image("astronaut")).max() > 100


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Detection2DArray", "214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968"),
        ("VisionInfo", "95d3116a17484ad91c9a2686e1d54890bbfc3ff6c6a2de137738c4950d45d284"),
        ("LabelInfo", "3d37df4015cdf660cc851c51897f2acd957e1ca6205ba0a99aebffb9406b0783"),
    ],
)
def test_vision_msgs_has_the_wire_format_of_the_real_package(name, expected):
    description = Path(get_package_share_directory("vision_msgs"), "msg", f"{name}.json")
    if not description.exists():
        pytest.skip("Humble has no type hashes")
    assert (
        json.loads(description.read_text())["type_hashes"][0]["hash_string"] == f"RIHS01_{expected}"
    )
