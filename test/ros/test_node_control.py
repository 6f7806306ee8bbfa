"""Parameters, the lifecycle and the latency budget of a running node."""

import array
import re
import resource
import shutil
import time
from pathlib import Path

import cv2
import numpy as np
from node_fixture import LATCHED, create_small_frame, get_class_names
from rcl_interfaces.srv import DescribeParameters
from sensor_msgs.msg import CompressedImage
from support import ROOT, load_image
from vision_msgs.msg import LabelInfo, VisionInfo

from kd_vision import Detector
from kd_vision.ros.messages import create_image_message, create_jpeg_message
from kd_vision.runtime.compressed_image import decode_frame


def test_live_parameters_apply_and_invalid_values_are_rejected(start):
    fixture = start()
    camera = fixture.camera()
    frame = create_image_message(
        np.hstack([load_image("astronaut")[:300], load_image("chelsea")[:300]])
    )
    default_names = get_class_names(camera.request_detections(frame))
    assert fixture.set_parameters(score_threshold=0.02) is None
    assert len(get_class_names(camera.request_detections(frame))) > len(default_names)
    assert fixture.set_parameters(classes=["Cat"]) is None
    assert set(get_class_names(camera.request_detections(frame))) == {"cat"}
    assert fixture.set_parameters(size=320) is None
    before = camera.request_detections(frame).detections[0].bbox
    for value, reason in (
        ({"size": 333}, "size"),
        ({"size": 32}, "from 64"),
        ({"score_threshold": -0.5}, "from 0 to 1"),
        ({"score_threshold": "high"}, "must be a number"),
        ({"classes": ["unicorn"]}, "'unicorn', which the model lacks"),
        ({"model": "~run/model.onnx"}, "~run/model.onnx does not exist"),
        ({"threads": 2}, "read-only"),
    ):
        assert reason in fixture.set_parameters(**value)
    assert camera.request_detections(frame).detections[0].bbox == before
    assert fixture.get_statuses()[0]["size"] == "320"
    (size,) = fixture.call_service(
        DescribeParameters, "describe_parameters", names=["size"]
    ).descriptors
    assert "long side" in size.description
    assert size.integer_range[0].step == 32


def test_size_or_frame_that_exhausts_memory_fails_alone(start):
    fixture = start(size=128, threads=1)
    camera, pid = fixture.camera(), fixture.process.pid
    camera.request_detections(create_small_frame())
    used_kilobytes = int(re.findall(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    limit = 1024 * used_kilobytes + 150 * 2**20
    resource.prlimit(pid, resource.RLIMIT_DATA, (limit, limit))
    assert "alloc" in fixture.set_parameters(size=4096).lower()
    huge = array.array("B", cv2.imencode(".png", np.zeros((8000, 8000), np.uint8))[1].tobytes())
    fixture.node.destroy_publisher(camera.camera)
    camera = fixture.camera(message_type=CompressedImage)
    fixture.wait_until(camera.camera.get_subscription_count)
    fixture.wait_until(
        lambda: "dropped a frame" in fixture.log(),
        lambda: camera.camera.publish(CompressedImage(format="png", data=huge)),
        0.5,
    )
    response = camera.request_detections(create_jpeg_message(load_image("astronaut")))
    assert get_class_names(response)[0] == "person"


def test_model_swap_updates_latched_labels_and_a_corrupt_file_is_rejected(
    start, shapes, shapes_run, tmp_path
):
    fixture = start()
    camera = fixture.camera()
    assert get_class_names(camera.request_detections(create_small_frame()))[0] == "person"
    labels = fixture.subscribe(LabelInfo, "label_info", LATCHED)
    infos = fixture.subscribe(VisionInfo, "vision_info", LATCHED)
    fixture.wait_until(lambda: labels and infos)
    assert len(labels[0].class_map) == 80
    (tmp_path / "cut.onnx").write_bytes((ROOT / "models/model.onnx").read_bytes()[:9999])
    assert "cut.onnx is corrupt" in fixture.set_parameters(model=str(tmp_path / "cut.onnx"))
    assert get_class_names(camera.request_detections(create_small_frame()))[0] == "person"

    assert (
        fixture.set_parameters(model=str(shutil.copy(shapes_run[0] / "model.onnx", tmp_path)))
        is None
    )

    scene = create_image_message(cv2.imread(str(shapes[1].parent / "images/000.png")))
    assert get_class_names(camera.request_detections(scene))[0] in ("disc", "<b>bar")
    fixture.wait_until(lambda: len(labels) == len(infos) == 2)
    assert [item.class_name for item in labels[1].class_map] == ["disc", "<b>bar"]
    assert infos[1].database_version > infos[0].database_version


def test_max_rate_limits_the_frames_that_are_served(start):
    fixture = start(size=128)
    camera, frame = fixture.camera(), create_small_frame()
    camera.request_detections(frame)
    assert fixture.set_parameters(max_rate=5) is None
    camera.received.clear()
    start_time = time.monotonic()
    fixture.wait_until(
        lambda: len(camera.received) >= 6, lambda: camera.camera.publish(frame), 0.01
    )
    assert len(camera.received) <= 2 + 5 * (time.monotonic() - start_time)
    assert int(fixture.get_statuses()[0]["frames skipped"])


def test_latency_budget_selects_the_largest_size_and_warns_when_exceeded(start):
    fixture = start(latency_budget_ms=5000)
    camera = fixture.camera()
    for width, size in ((400, "416"), (640, "640")):  # and never far larger than the frames
        camera.request_detections(create_image_message(np.zeros((64, width, 3), np.uint8)))
        assert fixture.get_statuses()[0]["size"] == size
    assert fixture.set_parameters(latency_budget_ms=0.01) is None
    for _ in range(12):
        camera.request_detections(create_small_frame())
    (status,) = fixture.get_statuses()
    assert (status["size"], status["level"]) == ("320", 1)
    assert "over the latency budget" in status["message"]


def test_an_inactive_node_takes_no_frames_and_every_transition_works_again(start):
    fixture = start(autostart=False)
    camera = fixture.camera()
    assert fixture.get_state() == "unconfigured"
    assert not fixture.change_state("activate")
    for _ in range(2):
        assert fixture.change_state("configure")
        assert fixture.get_statuses()[0]["message"] == "not active"
        assert not camera.camera.get_subscription_count()
        assert fixture.change_state("activate")
        assert get_class_names(camera.request_detections(create_small_frame()))
        assert fixture.change_state("deactivate")
        fixture.wait_until(lambda: not camera.camera.get_subscription_count())
        assert fixture.change_state("cleanup")
    assert fixture.change_state("unconfigured_shutdown")
    assert fixture.get_state() == "finalized"


def test_failed_configure_logs_its_cause_and_can_be_retried(start):
    fixture = start(autostart=False, model="gone.onnx")
    assert not fixture.change_state("configure")
    assert "gone.onnx does not exist" in fixture.log()
    assert fixture.set_parameters(model="") is None
    assert fixture.change_state("configure")


def test_node_captures_an_uncertain_frame_and_warns_once_of_downscaling(start, tmp_path):
    frame = create_jpeg_message(cv2.resize(load_image("astronaut"), (3200, 3200)))
    image = decode_frame(frame)
    score = float(Detector(size=128, score=0.01)(image).scores[0])
    directory = tmp_path / "captures"
    fixture = start(size=128, score_threshold=0.99 * score, capture_directory=str(directory))
    camera = fixture.camera(message_type=CompressedImage)
    for _ in range(3):
        camera.request_detections(frame)
    (path,) = fixture.wait_until(lambda: list(directory.glob("test*.jpg")))
    assert fixture.get_statuses()[0]["capture"] == "on"
    assert cv2.imread(str(path)).shape == image.shape
    assert fixture.log().count("too small to detect") == 1
    fixture.process.terminate()
    assert fixture.process.wait(30) == 0
