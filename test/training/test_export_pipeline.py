import json
import shutil

import numpy as np
import pytest
from support import IMAGE_DIRECTORY, ROOT, run_expecting_error, run_expecting_success

from kd_vision import Detector
from kd_vision.data.sources import read_labeled
from kd_vision.runtime.model_file import load_model

FAST = ("--calibration-images", 16, "--int8-loss", 5)


def read_info(directory, name="model.onnx"):
    return load_model(directory / name).info


def test_export_of_a_run_reproduces_its_model_files(shapes, shapes_run, tmp_path):
    run_directory = shapes_run[0]
    before = {path: path.read_bytes() for path in run_directory.glob("*.*")}
    data = "--data", shapes[0], "--val", shapes[1]
    stdout = run_expecting_success("export", run_directory, *data, "--output", tmp_path, *FAST)

    expected, actual = read_info(run_directory), read_info(tmp_path)
    assert (actual.size, actual.sizes) == (128, [96, 128, 160])
    assert actual.precision == expected.precision
    assert actual.score_thresholds == pytest.approx(expected.score_thresholds, abs=0.05)
    assert actual.origin["score"]["ap"] == pytest.approx(expected.origin["score"]["ap"], abs=3)
    assert actual.origin["steps"] == expected.origin["steps"]
    assert "on 24 val images" in stdout
    assert read_info(tmp_path, "model-fp16.onnx").precision == "FP16"
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["model-fp16.onnx", "model.onnx"]
    assert {path: path.read_bytes() for path in run_directory.glob("*.*")} == before


def test_export_of_a_weights_file_offers_the_requested_sizes(shapes, shapes_run, tmp_path):
    weights = shutil.copy(shapes_run[0] / "final.safetensors", tmp_path / "copy.safetensors")
    output = tmp_path / "output"
    sizes = "--size", 160, "--sizes", 64
    run_expecting_success("export", weights, "--data", shapes[0], "--output", output, *sizes, *FAST)

    info = read_info(output)
    assert (info.size, info.sizes, len(info.score_thresholds)) == (160, [64, 160], 2)
    assert str(tmp_path).encode() not in (output / "model.onnx").read_bytes()
    assert "copy.safetensors" in run_expecting_success("info", output)
    run_expecting_success(
        "evaluate", "--data", shapes[1], "--model", output, "--output", tmp_path / "score.json"
    )
    assert json.loads((tmp_path / "score.json").read_text())["ap50"] > 70


def test_export_without_labels_keeps_the_runs_thresholds(shapes, shapes_run, tmp_path):
    images = shapes[0].parent / "images"
    stdout = run_expecting_success(
        "export", shapes_run[0], "--data", images, "--output", tmp_path, *FAST
    )

    info = read_info(tmp_path)
    assert info.score_thresholds == read_info(shapes_run[0]).score_thresholds
    assert (info.origin["score"], info.origin["int8_cost"]) == (None, {})
    assert "labels none of the classes" in stdout
    image = read_labeled(shapes[1]).samples[0].read()
    expected, actual = (Detector(model)(image)[:1] for model in (shapes_run[0], tmp_path))
    assert len(expected) == 1
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=3)


def test_export_never_replaces_a_model_file(tmp_path):
    (tmp_path / "model-fp16.onnx").write_text("existing")
    message = run_expecting_error(
        "export", ROOT / "models", "--data", IMAGE_DIRECTORY, "--output", tmp_path
    )
    assert "model-fp16.onnx exists" in message
    assert (tmp_path / "model-fp16.onnx").read_text() == "existing"


def test_export_rejects_calibration_on_the_val_set(shapes, shapes_run, tmp_path):
    data = "--data", shapes[1], "--val", shapes[1]
    assert "also in the val set" in run_expecting_error(
        "export", shapes_run[0], *data, "--output", tmp_path
    )


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (IMAGE_DIRECTORY, "has no final.safetensors"),
        (ROOT / "models/model.onnx", "as kd_vision weights"),
    ],
)
def test_export_names_an_invalid_weights_path(weights, expected, tmp_path):
    assert expected in run_expecting_error(
        "export", weights, "--data", IMAGE_DIRECTORY, "--output", tmp_path
    )
