import json
import resource
import shutil
import subprocess
import time
from itertools import count

import cv2
import numpy as np
import pytest
import torch
from support import (
    NO_INT8,
    ROOT,
    build_command,
    build_splits,
    load_checkpoint,
    load_image,
    run_expecting_error,
    run_expecting_success,
    write_coco,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kd_vision import Detector
from kd_vision.runtime.model_file import load_model
from kd_vision.student.weights import load_weights
from kd_vision.training.config import TrainConfig
from kd_vision.training.engine import checkpoint, step_runner
from kd_vision.training.engine.model_factory import (
    create_state,
    find_initial_weights,
    load_initial_student,
)
from kd_vision.training.train_pipeline import train_detector
from kd_vision.utils.errors import UserError


def read_provenance(directory):
    return load_model(directory / "model.onnx").info.origin


def test_new_classes_are_learned_and_the_printed_score_is_the_files(shapes, shapes_run, tmp_path):
    directory, stdout = shapes_run
    run_expecting_success(
        "evaluate", "--data", shapes[1], "--model", directory, "--output", tmp_path / "score.json"
    )
    score = json.loads((tmp_path / "score.json").read_text())
    assert score["ap50"] > 70
    assert f"AP {score['ap']:.1f}, AP50 {score['ap50']:.1f} on 24 val images" in stdout


def test_run_from_dense_weights_is_compressed_and_saves_them(shapes_run):
    directory = shapes_run[0]
    dense, *_, last = read_provenance(directory)["stages"]
    assert last["parameters"] <= 0.38 * dense["parameters"]
    assert last["state_sparsity"] == pytest.approx(0.7, abs=0.01)
    assert all(heads in (2, 4, 6, 8, 10) for heads in last["heads"])
    assert last["channels"] == [48, 64, 48]
    assert Detector(directory).model.info.sizes == [96, 128, 160]
    for level in load_weights(directory / "final.safetensors").levels:
        assert not torch.equal(level.router.expand[0], level.router.expand[2])
    assert [
        level.mixer.heads for level in load_weights(directory / "dense.safetensors").levels
    ] == [12] * 3


def test_run_from_pruned_weights_keeps_their_shape(shapes_arguments, shapes_run, tmp_path):
    weights = shapes_run[0] / "final.safetensors"
    stdout = run_expecting_success(
        *shapes_arguments, "--epochs", 4, "--init", weights, "--output", tmp_path, NO_INT8
    )
    assert "pruned already" in stdout
    before, after = read_provenance(shapes_run[0]), read_provenance(tmp_path)
    assert [after["stages"][i] for i in (0, -1)] == [before["stages"][i] for i in (0, -1)]
    assert after["score"]["ap50"] > 70
    assert not (tmp_path / "dense.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "small_objects", "expected"),
    [
        ({}, False, "final"),
        ({}, True, "dense"),
        ({"prune": False}, False, "dense"),
        ({"parameters_kept": 1}, False, "dense"),
        ({"init": "shipped-dense"}, False, "dense"),
        ({"init": "shipped-pruned"}, True, "final"),
    ],
)
def test_initial_weights_are_pruned_unless_the_run_needs_dense_ones(flags, small_objects, expected):
    path = find_initial_weights(TrainConfig(data=["."], output=".", **flags), small_objects)
    assert path == ROOT / "models" / f"{expected}.safetensors"


def test_init_from_a_run_prefers_its_dense_weights_to_its_final_ones(tmp_path):
    config = TrainConfig(data=["."], output=".", init=str(tmp_path))
    for name in ("final.safetensors", "dense.safetensors"):
        (tmp_path / name).touch()
        assert find_initial_weights(config, small_objects=False) == tmp_path / name


@pytest.mark.parametrize(
    ("name", "flags", "learns"),
    [("solder", {}, True), ("cat", {}, False), ("solder", {"early_rate": 0}, False)],
)
def test_early_layers_are_trained_only_if_all_classes_are_new(name, flags, learns, tmp_path):
    images = {f"{i}.png": (load_image("chelsea")[i:], [(0, (9, 9, 99, 99), False)]) for i in (0, 1)}
    data = [write_coco(tmp_path, images, [name])]
    config = TrainConfig(data=data, output=tmp_path, teacher="none", **flags)
    state = create_state(load_initial_student(config), build_splits(config), config)
    checkpoint.save_checkpoint(state, tmp_path / "checkpoint.pt")
    for item in (state, checkpoint.load_checkpoint(tmp_path / "checkpoint.pt", config)):
        assert item.student.backbone.conv_stem.weight.requires_grad == learns


def test_report_escapes_class_names_and_the_model_file_has_no_local_path(shapes, shapes_run):
    page = (shapes_run[0] / "report.html").read_text()
    assert "&lt;b&gt;bar" in page
    assert "<b>" not in page
    for part in (
        "dense student",
        "exported file",
        "<h2>Best images",
        "ros2 launch",
        "channels pruned",
    ):
        assert part in page
    assert str(shapes[0].parents[1]).encode() not in (shapes_run[0] / "model.onnx").read_bytes()


def wait_for_step(process, directory, step):
    deadline, path = time.monotonic() + 600, directory / "checkpoint.pt"
    while not (path.exists() and load_checkpoint(directory)["record"]["step"] >= step):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.3)


def test_run_resumed_after_two_kills_equals_an_uninterrupted_run(
    shapes_arguments, shapes_run, tmp_path
):
    arguments = [*shapes_arguments, "--output", tmp_path, "--checkpoint-seconds", 0.3, NO_INT8]
    steps = load_checkpoint(shapes_run[0])["record"]["step"]
    for fraction in (0.16, 0.5):  # while heads are frozen, and after channel pruning
        with subprocess.Popen(build_command(*arguments), stdout=subprocess.DEVNULL) as process:
            try:
                wait_for_step(process, tmp_path, fraction * steps)
            finally:
                process.kill()
    assert not (tmp_path / "model.onnx").exists()
    assert "Resuming at step" in run_expecting_success(*arguments)
    resumed, uninterrupted = (
        load_checkpoint(tmp_path)["average"],
        load_checkpoint(shapes_run[0])["average"],
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    resumed_losses, losses = (
        [row["box"] for row in load_checkpoint(directory)["record"]["losses"]]
        for directory in (tmp_path, shapes_run[0])
    )
    assert resumed_losses == pytest.approx(losses, rel=0.3)  # means, over fewer steps


def test_resume_accepts_a_longer_budget_and_rejects_other_settings_or_data(
    shapes, shapes_arguments, shapes_run, tmp_path
):
    directory = shutil.copytree(shapes_run[0], tmp_path / "run")
    arguments = [*shapes_arguments, "--output", directory, NO_INT8]
    assert "has size 128, not 160" in run_expecting_error(*arguments, "--size", 160)
    changed = shutil.copytree(shapes[0].parent, tmp_path / "changed") / "labels.json"
    cv2.imwrite(str(changed.parent / "images/000.png"), np.zeros((120, 160, 3), np.uint8))
    assert "other images or labels" in run_expecting_error(
        *(changed if a == shapes[0] else a for a in arguments)
    )

    run_expecting_success(*arguments, "--epochs", 27, "--config", ROOT / "config/tensorrt.yaml")
    assert read_provenance(directory)["steps"] > read_provenance(shapes_run[0])["steps"]
    assert read_provenance(directory)["score"]["ap50"] > 70
    assert "INT8 attention" in Detector(directory / "model-fp16.onnx").model.info.precision

    (directory / "checkpoint.pt").unlink()
    assert "no run to resume" in run_expecting_error(*arguments)


def test_sgd_config_trains_and_reports_the_small_object_rule(shapes, tmp_path):
    document = json.loads(shapes[0].read_text())
    images = {}
    for entry in document["images"]:  # at size 96, a wide margin makes the shapes 9 px
        pixels = cv2.imread(str(shapes[0].parent / "images" / entry["file_name"]))
        boxes = [a["bbox"] for a in document["annotations"] if a["image_id"] == entry["id"]]
        objects = [(0, (x, y, x + w, y + h), False) for x, y, w, h in boxes]
        images[entry["file_name"]] = np.pad(pixels, ((0, 0), (0, 160), (0, 0))), objects
    stdout = run_expecting_success(
        *("train", "--data", write_coco(tmp_path, images, ["shape"]), "--output", tmp_path / "run"),
        *("--config", ROOT / "config/sgd.yaml", "--init", "trunk", "--teacher", "none"),
        *("--size", 96, "--epochs", 30, "--batch-size", 8, NO_INT8),
    )
    assert "Small objects" in stdout
    saved, provenance = load_checkpoint(tmp_path / "run"), read_provenance(tmp_path / "run")
    assert saved["optimiser"]["param_groups"][0]["momentum"] == 0.9
    assert min(provenance["stages"][-1]["heads"]) >= 8
    assert len(saved["average"]["trunk.conv_stem.weight"]) == 32
    assert provenance["score"]["ap50"] > 30


def test_tensorboard_reads_the_losses(shapes_run):
    (events := EventAccumulator(str(shapes_run[0] / "tensorboard"))).Reload()
    rows = load_checkpoint(shapes_run[0])["record"]["losses"]
    logged = [event.value for event in events.Scalars("loss/box")]
    assert logged == pytest.approx([row["box"] for row in rows])
    assert len(logged) > 2
    assert events.Scalars("loss/box")[-1].step == load_checkpoint(shapes_run[0])["record"]["step"]


def test_full_disk_gives_one_error_line_and_preserves_all_files(
    shapes_arguments, shapes_run, tmp_path
):
    directory = shutil.copytree(shapes_run[0], tmp_path / "run")

    def read_contents():
        return {
            path.name: path.read_bytes()
            for path in directory.glob("*.*")
            if path.name != "run.json"
        }

    def allow_only_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))

    before, arguments = read_contents(), [*shapes_arguments, "--output", directory, "--epochs", 25]
    assert "too large" in run_expecting_error(*arguments, preexec_fn=allow_only_small_files)
    assert read_contents() == before


def test_non_finite_steps_are_skipped_and_then_stop_the_run(shapes, tmp_path, monkeypatch):
    config = TrainConfig(
        data=[shapes[0]], output=tmp_path, teacher="none", size=64, epochs=99, batch_size=2
    ).model_copy(update={"checkpoint_seconds": 0})
    steps, real = count(), step_runner.normalize_frames
    monkeypatch.setattr(
        step_runner, "normalize_frames", lambda *a: real(*a) * (torch.nan if next(steps) > 2 else 1)
    )
    with pytest.raises(UserError, match="non-finite for 20 consecutive steps"):
        train_detector(config)
    saved = load_checkpoint(tmp_path)
    assert saved["record"]["averaged_steps"] == 3
    for part in ("student", "average"):
        assert all(tensor.isfinite().all() for tensor in saved[part].values())
