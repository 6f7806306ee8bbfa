from dataclasses import replace

import numpy as np
import onnx_graphs
import pytest
from support import build_splits, run_train_in_process, write_coco

from kd_vision import Detector, UserError
from kd_vision.evaluation.evaluator import DetectionEvaluator
from kd_vision.evaluation.report import Comparison
from kd_vision.training.config import TrainConfig
from kd_vision.training.export.run_checks import check_run

BOX = (8, 8, 40, 40)


def check_red_box_detector(directory, visible, steps=100, images=30, held_out_count=10):
    """`visible` says whether the training and the held-out images show their labelled box."""
    frames = {}
    for index in range(4 + held_out_count):
        frame = onnx_graphs.draw_red_box((64 + index, 64), BOX)
        frames[f"{index:02}.png"] = frame * np.uint8(visible[index >= 4]), [(0, BOX, False)]
    data = [write_coco(directory, frames, ["crate"])]
    splits = build_splits(TrainConfig(data=data, output=directory, teacher="none"))
    examples = [*splits.examples, *splits.held_out]
    splits = replace(splits, examples=examples[:4], held_out=examples[4:])
    detector = Detector(onnx_graphs.write_yolov8(directory / "model.onnx", ["crate"]))
    sets, description = splits.get_evaluation_sets()
    comparison = Comparison(
        detector.model.path, [], DetectionEvaluator(detector, sets), description
    )
    origin = {"steps": steps, "score": {"images": images} if images else None}
    return check_run(replace(detector.model.info, origin=origin), comparison, splits)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"steps": 99}, ["Training made only 99 steps"]),
        ({"images": 29}, ["The score is unreliable: it is from 29 images"]),
        ({"images": 0}, ["The model has no score"]),
        ({"held_out_count": 0}, ["The score is from the training images"]),
    ],
)
def test_check_run_warns_of_too_few_steps_or_evaluation_images(tmp_path, options, expected):
    warnings, failure = check_red_box_detector(tmp_path, (True, True), **options)
    assert failure is None
    for warning, prefix in zip(warnings, expected, strict=True):
        assert warning.startswith(prefix)


@pytest.mark.parametrize(
    ("visible", "held_out_count", "missed_count"),
    [((True, False), 10, 10), ((True, False), 2, None), ((False, False), 2, 6)],
)
def test_check_run_fails_only_if_enough_objects_were_all_missed(
    tmp_path, visible, held_out_count, missed_count
):
    failure = check_red_box_detector(tmp_path, visible, held_out_count=held_out_count).failure
    assert f"none of {missed_count} objects" in failure if missed_count else failure is None


def test_run_that_detects_nothing_fails_without_a_launch_command_and_keeps_its_files(
    shapes, tmp_path, capsys
):
    with pytest.raises(UserError, match="The model detects none of"):
        run_train_in_process(
            *("--data", shapes[0], "--teacher", "none", "--size", 64, "--sizes", 64),
            *("--minutes", 1e-6, "--cpu-int8", "--output", tmp_path),
        )
    stdout, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert "WARNING: Training made only 1 steps" in stdout
    assert "Do not deploy this model" in page
    assert "ros2 launch" not in stdout + page
    assert Detector(tmp_path).classes == ["disc", "<b>bar"]
