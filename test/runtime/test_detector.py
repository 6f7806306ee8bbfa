import json
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    IMAGE_DIRECTORY,
    ROOT,
    build_command,
    load_image,
    read_lines,
    run_expecting_success,
)

from kd_vision import Detector, UserError
from kd_vision.runtime import providers
from kd_vision.runtime.model_file import find_model
from kd_vision.runtime.postprocessing import postprocess_predictions
from kd_vision.runtime.preprocessing import compute_letterbox
from kd_vision.utils.boxes import pairwise_iou

BUNDLED_MODEL = ROOT / "models" / "model.onnx"


@pytest.fixture(scope="module")
def detector():
    return Detector()


def test_bundled_model_detects_the_astronaut_in_frame_coordinates(detector):
    assert len(detector.classes) == 80
    for scale in (0.5, 1, 3):
        detections = detector(cv2.resize(load_image("astronaut"), None, fx=scale, fy=scale))
        assert detections.names[0] == detector.classes[detections.class_ids[0]] == "person"
        assert pairwise_iou(detections.boxes[:1] / scale, np.array([[20, 15, 365, 512]])) > 0.6


def test_fp16_file_matches_the_int8_file(detector):
    fp16, int8 = Detector(BUNDLED_MODEL.with_name("model-fp16.onnx"), provider="cpu"), detector
    first, second = fp16(load_image("astronaut")), int8(load_image("astronaut"))
    assert pairwise_iou(first.boxes[:1], second.boxes[:1]) > 0.85


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(2, 60))
def test_letterbox_has_the_requested_long_side_and_under_one_step_of_padding(width, height, steps):
    geometry = compute_letterbox(width, height, 32 * steps)
    assert max(geometry.input_size) == 32 * steps
    for side, filled in zip(*geometry, strict=True):
        assert side % 32 == 0
        assert 0 <= side - filled < max(32, 0.021 * side)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2000), (900, 40), (1080, 1920)])
def test_detector_clips_boxes_to_a_frame_of_any_shape(shape):
    detections = Detector(score=0)(cv2.resize(load_image("astronaut"), shape[::-1]))
    assert len(detections)
    assert (detections.boxes >= 0).all()
    assert (detections.boxes[:, 2:] <= shape[::-1]).all()
    assert (np.diff(detections.scores) <= 0).all()


def test_nms_is_per_class():
    boxes = np.float32([[0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 10], [50, 50, 60, 60]])
    logits = np.float32([[1, 0], [1, 0], [0, 1], [1, 0]])
    _, scores, class_ids = postprocess_predictions(
        boxes, np.float32([0.5, 0.75, 0.25, 0.1]), logits, 0.2, 0.6, (99, 99)
    )
    assert (scores.tolist(), class_ids.tolist()) == ([0.75, 0.25], [0, 1])


def test_box_voting_returns_the_weighted_mean_of_overlapping_anchors():
    boxes = np.float32([[0, 0, 10, y] for y in (10, 14, 8, 12, 30)])
    scores = np.float32([0.8, 0.6, 0.15, 0.7, 0.45])  # the third scores too low to vote
    logits = np.float32([[1, 0], [1, 0], [1, 0], [0, 1], [1, 0]])
    detections = postprocess_predictions(boxes, scores, logits, 0.75, 0.6, (99, 99))[0]
    np.testing.assert_allclose(detections, [[0, 0, 10, 0.6 * 10 + 0.4 * 14]], rtol=1e-6)


def test_box_that_voting_moves_onto_another_is_demoted_below_the_threshold():
    boxes = np.float32([[x, 0, x + 10, 10] for x in (0, 3, 1.5)])  # the first two have IoU 0.54
    inputs = boxes, np.float32([0.9, 0.8, 0.7]), np.ones((3, 1))
    assert postprocess_predictions(*inputs, 0.3, 0.6, (99, 99))[1] == pytest.approx([0.9])


def test_demoted_box_keeps_its_unvoted_coordinates_at_a_low_threshold():
    boxes = np.float32([[x, 0, x + 10, 10] for x in (0, 3.5, 1.4)])
    inputs = boxes, np.float32([0.9, 0.8, 0.7]), np.ones((3, 1))
    detections, scores, _ = postprocess_predictions(*inputs, 0.1, 0.6, (99, 99))
    assert scores == pytest.approx([0.9, 0.2])
    np.testing.assert_array_equal(detections[1], boxes[1])


@given(st.integers(0, 2**32 - 1), st.integers(1, 300), st.sampled_from([0.45, 0.6, 0.75]))
def test_no_two_boxes_of_a_class_overlap_above_the_nms_threshold(seed, anchor_count, nms_iou):
    random = np.random.default_rng(seed)
    boxes = np.float32(random.normal((20, 20, 70, 70), 8, (anchor_count, 4)))
    scores, logits = random.random(anchor_count, "f"), random.random((anchor_count, 2))
    boxes, _, class_ids = postprocess_predictions(boxes, scores, logits, 0.1, nms_iou, (99, 99))
    overlaps = np.triu(pairwise_iou(boxes, boxes) * (class_ids[:, None] == class_ids), 1)
    assert overlaps.max(initial=0) <= nms_iou + 1e-6


def test_the_detector_publishes_no_duplicate_boxes_at_a_low_threshold(detector):
    detections = detector.with_options(None, 0.01)(load_image("astronaut"))
    same_class = detections.class_ids[:, None] == detections.class_ids
    overlaps = np.triu(pairwise_iou(detections.boxes, detections.boxes) * same_class, 1)
    assert 0 < overlaps.max() <= detector.model.info.nms_iou + 1e-6


@pytest.mark.parametrize("score", [0.1, 0.3, 0.5])
def test_higher_score_threshold_drops_boxes_without_moving_any(detector, score):
    all_detections, confident = (
        detector.with_options(None, s)(load_image("astronaut")) for s in (0.02, score)
    )
    assert 0 < len(confident) < len(all_detections)
    np.testing.assert_allclose(
        confident.boxes, all_detections.boxes[all_detections.scores >= score], atol=1e-3
    )


def test_threads_and_strided_views_give_the_same_boxes(detector):
    frames = [load_image(name) for name in ("astronaut", "chelsea", "coffee")] * 4
    expected = [detector(frame).boxes for frame in frames]
    strided_views = [frame[:, ::-1].copy()[:, ::-1] for frame in frames]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(
            [detections.boxes for detections in pool.map(detector, strided_views)], expected
        )


@pytest.mark.parametrize(
    "frame", [None, np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3)), np.zeros((0, 9, 3), np.uint8)]
)
def test_detector_rejects_input_that_is_not_a_bgr_frame(detector, frame):
    with pytest.raises(UserError, match="a frame must be"):
        detector(frame)


@given(st.floats(0, 1, exclude_max=True))
def test_model_checksum_detects_any_flipped_bit(tmp_path_factory, position):
    content = bytearray(BUNDLED_MODEL.read_bytes())
    content[int(position * len(content))] ^= 1
    (path := tmp_path_factory.getbasetemp() / "flipped.onnx").write_bytes(content)
    with pytest.raises(UserError, match=r"flipped\.onnx"):
        Detector(path)


def test_loading_a_newer_or_foreign_model_names_the_cause(tmp_path):
    model = onnx.load(BUNDLED_MODEL)
    for metadata, message in (
        ({"kd_vision": json.dumps({"format_version": 99}), "kd_vision_sha256": ""}, "upgrade"),
        ({}, "inputs image 1x.x.x4 .uint8"),
    ):
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, tmp_path / "other.onnx")
        with pytest.raises(UserError, match=message):
            Detector(tmp_path / "other.onnx")


def test_find_model_selects_the_file_for_the_provider():
    names = [
        find_model(BUNDLED_MODEL.parent, provider).name for provider in ("cpu", "cuda", "tensorrt")
    ]
    assert names == ["model.onnx", "model-fp16.onnx", "model-fp16.onnx"]


@pytest.mark.skipif(
    providers.list_providers("auto") != ["cpu"], reason="this machine may have a GPU"
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_provider_that_fails_to_start_is_reported(monkeypatch):
    with pytest.raises(UserError, match="install onnxruntime-gpu"):
        Detector(provider="cuda")
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(providers.onnxruntime, "get_available_providers", lambda: listed)
    with pytest.raises(UserError, match="provider cuda"):
        Detector(provider="cuda")
    automatic = Detector()
    assert automatic.provider_note.startswith("cpu (provider cuda")
    assert automatic.model.path == BUNDLED_MODEL


def test_runtime_commands_do_not_import_the_trainer():
    code = (
        "import os, sys\n"
        "from kd_vision.cli import benchmark, demo, detect, evaluate, info\n"
        "import kd_vision.ros.process\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], {'torch', 'onnx', 'timm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 set()\n"


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_a_cpu_without_vnni_gives_the_same_boxes(tmp_path):
    arguments = (
        "detect",
        IMAGE_DIRECTORY / "astronaut.jpg",
        "--size",
        256,
        "--provider",
        "cpu",
        "--output",
    )
    run_expecting_success(*arguments, tmp_path / "here.jsonl")
    emulated = [
        "qemu-x86_64",
        "-cpu",
        "Haswell",
        *build_command(*arguments, tmp_path / "haswell.jsonl"),
    ]
    subprocess.run(emulated, check=True, capture_output=True)
    here, haswell = (
        read_lines(tmp_path / f"{n}.jsonl")[0]["detections"][0] for n in ("here", "haswell")
    )
    assert haswell["box"] == pytest.approx(here["box"], abs=1)
    assert haswell["score"] == pytest.approx(here["score"], abs=0.01)
