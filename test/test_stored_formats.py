"""Files that a released version wrote must open unchanged. See fixtures/README.md."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from support import IMAGE_DIRECTORY, ROOT, run_expecting_success

from kd_vision import Detector
from kd_vision.data.sources import read_parts
from kd_vision.runtime.model_file import load_model
from kd_vision.student.backbone import normalize_frames
from kd_vision.student.weights import load_weights, save_weights
from kd_vision.training.config import LabelConfig, TrainConfig
from kd_vision.training.dataset.builder import open_sources, pseudo_label
from kd_vision.training.engine.checkpoint import load_checkpoint, save_checkpoint
from kd_vision.training.engine.optimizer import list_parameters
from kd_vision.training.labeling.cache import TeacherCache

RELEASE = ROOT / "test/fixtures/release_0_1_0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
RUN_SETTINGS = json.loads((RELEASE / "run/run.json").read_text())["settings"]
IMAGE = cv2.imread(str(RELEASE / "data/images/00.png"))


@pytest.fixture
def release_copy(tmp_path, monkeypatch):
    """A writable copy of the files, as the working directory and the teacher cache."""
    directory = shutil.copytree(RELEASE, tmp_path / "release")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
    return directory


def test_released_model_file_gives_the_same_detections_and_provenance():
    detections = Detector(RELEASE / "model.onnx")(IMAGE)
    names, scores, boxes = zip(*EXPECTED["detections"], strict=True)
    assert detections.names.tolist() == list(names)
    np.testing.assert_allclose(detections.scores, scores, atol=0.01)
    np.testing.assert_allclose(detections.boxes, boxes, atol=1)
    summary = run_expecting_success("info", RELEASE / "model.onnx")
    for text in ("11 images from data/labels.json", "channels pruned", "AP against FP32"):
        assert text in summary


@pytest.mark.parametrize("name", ["dense", "final"])
@torch.no_grad()
def test_released_weights_give_the_same_outputs_and_are_saved_identically(name, tmp_path):
    paths = RELEASE / f"{name}.safetensors", tmp_path / "saved.safetensors"
    student = load_weights(paths[0]).eval()
    prediction = student(normalize_frames(torch.from_numpy(IMAGE[None])))
    np.testing.assert_allclose(prediction.logits[0, ::25], EXPECTED[name]["logits"], atol=2e-3)
    np.testing.assert_allclose(prediction.boxes[0, ::25], EXPECTED[name]["boxes"], atol=0.02)

    save_weights(student, paths[1])
    torch.testing.assert_close(*map(safetensors.torch.load_file, paths), rtol=0, atol=0)
    released, saved = (json.loads(safe_open(path, "pt").metadata()["kd_vision"]) for path in paths)
    assert saved == released


def test_released_checkpoint_keeps_its_parameter_order_and_is_saved_identically(tmp_path):
    paths = RELEASE / "run/checkpoint.pt", tmp_path / "checkpoint.pt"
    state = load_checkpoint(paths[0], TrainConfig(**RUN_SETTINGS))
    assert state.progress.frozen
    sums = [parameter.sum().item() for parameter in list_parameters(state.optimizer)]
    assert sums == pytest.approx(EXPECTED["parameter_sums"], abs=2e-3)

    save_checkpoint(state, paths[1])
    released, saved = (torch.load(path, "cpu", weights_only=True) for path in paths)
    assert saved.keys() == released.keys()
    for key in ("student", "average", "projection"):
        torch.testing.assert_close(saved[key], released[key], rtol=0, atol=0)
    torch.testing.assert_close(saved["optimiser"]["state"], released["optimiser"]["state"])
    torch.testing.assert_close(saved["record"].pop("frozen"), released["record"].pop("frozen"))
    assert saved["record"] == released["record"]
    groups = (content["optimiser"]["param_groups"] for content in (saved, released))
    for saved_group, released_group in zip(*groups, strict=True):
        del released_group["lr"]  # the schedule sets it before each step
        assert saved_group.items() >= released_group.items()


def test_released_run_resumes_in_the_middle_of_pruning(release_copy):
    stdout = run_expecting_success(
        *("train", "--data", "data/labels.json", "--output", "run", "--size", 96, "--epochs", 60),
        *("--init", "dense.safetensors", "--teacher", "dense.safetensors"),
        *("--early-rate", 0.3, "--trunk-rate", 1, "--parameters-kept", 0.7, "--work-kept", 0.8),
        *("--calibration-images", 8, "--int8-loss", 100),
    )
    assert "12 images cached, 0 to label" in stdout
    assert f"Resuming at step {EXPECTED['step']}" in stdout
    released, resumed = (load_model(Path(d, "model.onnx")).info.origin for d in (".", "run"))
    assert resumed.keys() >= released.keys()
    assert resumed["steps"] == released["steps"]
    assert resumed["stages"][:3] == released["stages"][:3]
    assert [s["stage"] for s in resumed["stages"]] == [s["stage"] for s in released["stages"]]
    assert set(Detector("run")(IMAGE).names[:2]) == {"disc", "square"}


def test_every_released_setting_still_exists():
    assert RUN_SETTINGS.keys() <= TrainConfig.model_fields.keys()


@pytest.mark.parametrize(
    "settings",
    [
        {"teacher_size": 96, "teacher_tiles": 1, "teacher_flip": True},
        {"teacher": "google/owlvit-base-patch32", "teacher_tiles": 2, "teacher_flip": False},
    ],
)
def test_released_teacher_cache_is_hit(settings, release_copy, monkeypatch):
    monkeypatch.setattr(TeacherCache, "write_entry", lambda *_: pytest.fail("cache miss"))
    data = [IMAGE_DIRECTORY / "chelsea.jpg"]
    config = LabelConfig(data=data, output="labels", classes=["cat"], **settings)
    (example,) = pseudo_label(
        open_sources(config, read_parts(config.data), [], release_copy), config
    ).examples
    assert example.objects.scores.max() > 0.3
