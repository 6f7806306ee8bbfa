import re
import shutil

import cv2
import pytest
from support import (
    IMAGE_DIRECTORY,
    ROOT,
    call_expecting_error,
    load_image,
    read_lines,
    run_expecting_error,
    run_expecting_success,
)

from kd_vision import Detector
from kd_vision.data.sources import read_frames

ASTRONAUT = IMAGE_DIRECTORY / "astronaut.jpg"


def test_detect_writes_a_line_per_frame_that_matches_the_python_api(tmp_path):
    run_expecting_success(
        "detect",
        IMAGE_DIRECTORY,
        "--size",
        320,
        "--score",
        0.2,
        "--output",
        tmp_path / "new/a.jsonl",
    )
    lines = read_lines(tmp_path / "new/a.jsonl")
    assert len(lines) == 3
    expected = [
        {
            "class": name,
            "score": pytest.approx(score, abs=1e-4),
            "box": pytest.approx(box, abs=0.01),
        }
        for name, score, box in Detector(size=320, score=0.2)(load_image("astronaut")).rows()
    ]
    assert expected
    assert lines[0] == {"source": str(ASTRONAUT), "frame": 0, "detections": expected}


def test_detect_writes_and_reads_video(tmp_path):
    run_expecting_success("detect", IMAGE_DIRECTORY, "--output", video := tmp_path / "a.mp4")
    assert [frame.image.shape for frame in read_frames([video])] == [(512, 512, 3)] * 3
    run_expecting_success("detect", video, "--output", tmp_path / "a.jsonl")
    assert [line["frame"] for line in read_lines(tmp_path / "a.jsonl")] == [0, 1, 2]
    assert "overwrite" in run_expecting_error("detect", video, "--output", video)


def test_detect_keeps_images_with_equal_names_and_replaces_no_source(tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        shutil.copy(ASTRONAUT, tmp_path / directory)
    run_expecting_success("detect", tmp_path, "--output", tmp_path / "a")
    drawn = list((tmp_path / "a").glob("*.detections.jpg"))
    assert len(drawn) == 2
    assert cv2.absdiff(cv2.imread(str(drawn[0])), load_image("astronaut")).max() > 100
    assert (tmp_path / "a/astronaut.jpg").read_bytes() == ASTRONAUT.read_bytes()


def test_a_failed_detect_leaves_the_earlier_output_as_it_was(tmp_path):
    (tmp_path / "bad.jpg").write_text("not a picture")
    run_expecting_success("detect", IMAGE_DIRECTORY, "--output", output := tmp_path / "a.jsonl")
    earlier = output.read_text()
    line = run_expecting_error("detect", ASTRONAUT, tmp_path / "bad.jpg", "--output", output)
    assert "bad.jpg is not a readable image" in line
    assert output.read_text() == earlier
    assert len(list(tmp_path.iterdir())) == 2


def test_info_shows_the_classes_the_sizes_and_what_each_step_removed():
    text = run_expecting_success("info")
    for expected in ("toothbrush", "416 (default)", "INT8", "12/12/12", "2/4/4"):
        assert expected in text


def test_benchmark_times_every_stage_at_every_size():
    text = run_expecting_success("benchmark", "--seconds", 0.01)
    sizes = re.findall(r"^(\d+) +\d+x\d+(?: +[\d.]+){7}$", text, re.MULTILINE)
    assert list(map(int, sizes)) == Detector().model.info.sizes


@pytest.fixture(scope="module")
def invalid_inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mistakes")
    for name in ("empty", "corrupt"):
        (directory / name).mkdir()
    shutil.copytree(IMAGE_DIRECTORY, directory / "pictures")
    (directory / "cut.onnx").write_bytes((ROOT / "models/model.onnx").read_bytes()[:100_000])
    (directory / "cut.png").write_bytes(
        cv2.imencode(".png", load_image("coffee"))[1].tobytes()[:99_999]
    )
    for name in ("corrupt/bad.jpg", "bad.mp4", "bad.json", "bad.mcap"):
        (directory / name).write_text("not what its name says")
    (directory / "typo.yaml").write_text("minuts: 3")
    return directory


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("detect pictures --model gone.onnx", "gone.onnx does not exist"),
        ("detect pictures --model cut.onnx", "cut.onnx is corrupt"),
        ("info empty", "contains no model.onnx"),
        ("detect empty", "empty contains no images"),
        ("detect corrupt", "bad.jpg is not a readable image"),
        ("detect cut.png", "cut.png is not a readable image"),
        ("detect bad.mp4", "bad.mp4 is not a readable video"),
        ("detect gone.jpg", "gone.jpg does not exist"),
        ("detect pictures --size 100", "multiple of 32"),
        ("detect pictures --score 50", "from 0 to 1"),
        ("detect pictures --colour", "--colour"),
        ("evaluate --data pictures", "has no labels"),
        ("evaluate --data bad.json", "bad.json is not COCO JSON"),
        ("find", "no command 'find'"),
        ("demo --source empty", "empty contains no images"),
        ("train --data pictures", "--output is required"),
        ("train --data empty --output run", "empty contains no images"),
        ("train --data corrupt --output run", "bad.jpg is not a readable image"),
        (
            "train --data pictures --output run --classes persn --prompted-teacher none",
            "Did you mean person?",
        ),
        ("train --data pictures --output run --val pictures", "has no labels"),
        ("label --data pictures --output bad.json", "bad.json exists"),
        ("detect bad.mcap", "cannot read the bag bad.mcap"),
        ("train --data pictures --output run --teacher none", "no teacher supplies"),
        ("train --data pictures --output run --minutes 1 --epochs 1", "not both"),
        ("train --data pictures --output run --minutes -1", "minutes cannot be '-1'"),
        ("train --data pictures --output run --config typo.yaml", "did you mean minutes"),
        ("detector_node --ros-args -p model:=gone.onnx", "gone.onnx does not exist"),
        ("detector_node --ros-args -p model:=cut.onnx", "cut.onnx is corrupt"),
        ("detector_node --ros-args -p size:=big", "size must be an integer"),
        ("detector_node --ros-args -p image_topics:=[left,right]", "both publish on /detections"),
        ("detector_node --ros-args -p image_topics:=[a//b]", "not a topic name"),
    ],
)
def test_invalid_input_gives_one_error_line_that_names_it(
    arguments, cause, invalid_inputs, ros, monkeypatch
):
    monkeypatch.chdir(invalid_inputs)
    is_run_setting = arguments.startswith("train --data pictures --output run")
    get_error = call_expecting_error if is_run_setting else run_expecting_error
    assert cause in get_error(*arguments.split())
