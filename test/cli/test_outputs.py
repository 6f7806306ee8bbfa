"""No command replaces a file that it reads, or that it did not write."""

import os
import resource
import shutil
import tempfile
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path

import cv2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    IMAGE_DIRECTORY,
    ROOT,
    call_expecting_error,
    load_image,
    run_expecting_error,
    run_expecting_success,
    write_coco,
    write_file,
    write_video,
)

from kd_vision.cli import detect
from kd_vision.training.run_directory import lock_output_directory
from kd_vision.utils.errors import UserError

FRAME = cv2.resize(load_image("astronaut"), (160, 120))
PATHS = [
    f"{directory}{name}"
    for directory in ("", "sub/")
    for name in ("a.mp4", "a.jpg", "a.detections.jpg", "a-000000.detections.jpg", "a.jsonl")
]


def run_detect(*arguments):
    detect.run(ArgumentParser(), [*map(str, arguments), "--size", "64"])


def spell_path(path, spelling, root):
    link = root / f"link{path.suffix}"
    if spelling == "dots":
        return root / "sources/../sources" / path.relative_to(root / "sources")
    if spelling == "relative":
        return os.path.relpath(path)
    if spelling == "hard link" and path.is_file():
        link.hardlink_to(path)
    else:
        link.symlink_to(path)
    return link


@settings(max_examples=30)
@given(
    names=st.sets(st.sampled_from(PATHS), min_size=2),
    output=st.sampled_from([*PATHS, "", "sub"]),
    spelling=st.sampled_from(["dots", "relative", "hard link", "symbolic link"]),
    lists_files=st.booleans(),
)
def test_detect_changes_no_file_of_any_source_tree(names, output, spelling, lists_files):
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "sources")
        (root / "sub").mkdir(parents=True)
        paths = [root / name for name in sorted(names)]
        for path in paths:
            if path.suffix == ".mp4":
                write_video(path, [FRAME], "mp4v")
            else:
                write_file(path, FRAME if path.suffix == ".jpg" else "notes")
        contents = [path.read_bytes() for path in paths]
        media = [path for path in paths if path.suffix != ".jsonl"]
        target = spell_path(root / output, spelling, root.parent)
        with suppress(UserError):
            run_detect(*(media if lists_files and media else [root]), "--output", target)
        assert [path.read_bytes() for path in paths] == contents


def test_detect_replaces_its_own_output_and_does_not_read_it(tmp_path):
    write_file(tmp_path / "a.jpg", FRAME)
    for output in ("out", "a.mp4", "a.jsonl") * 2:
        run_detect(tmp_path, "--output", tmp_path / output)
    assert len((tmp_path / "a.jsonl").read_text().splitlines()) == 1
    with pytest.raises(UserError, match="would overwrite the input"):
        run_detect(tmp_path / "a.mp4", "--output", tmp_path / "a.mp4")


def test_unsupported_output_suffix_does_not_create_a_directory(tmp_path):
    with pytest.raises(UserError, match=r"check\.mkv must be"):
        run_detect(IMAGE_DIRECTORY, "--output", tmp_path / "check.mkv")
    assert not list(tmp_path.iterdir())


def test_failed_video_write_is_an_error_and_keeps_the_previous_file(tmp_path):
    run_detect(IMAGE_DIRECTORY, "--output", video := tmp_path / "a.mp4")
    content = video.read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    run_expecting_error("detect", IMAGE_DIRECTORY, "--output", video, preexec_fn=limit_file_size)
    assert video.read_bytes() == content
    assert list(tmp_path.iterdir()) == [video]


def test_evaluate_replaces_neither_the_model_nor_the_labels(tmp_path):
    labels = write_coco(tmp_path, {"a.jpg": (FRAME, [(0, (5, 5, 90, 90), False)])}, ["person"])
    model = Path(shutil.copy(ROOT / "models/model.onnx", tmp_path))
    arguments = "evaluate", "--model", model, "--data", labels, "--output"
    for path in (model, labels):
        content = path.read_bytes()
        run_expecting_error(*arguments, path)
        assert path.read_bytes() == content
    for _ in range(2):
        run_expecting_success(*arguments, tmp_path / "score.json")


@pytest.mark.parametrize(
    ("command", "name"),
    [("train", "run.json"), ("train", "checkpoint.pt"), ("label", "contact_sheet.jpg")],
)
def test_trainer_keeps_a_foreign_file_in_its_output_directory(command, name, tmp_path):
    (tmp_path / name).write_text("mine")
    line = call_expecting_error(command, "--data", IMAGE_DIRECTORY, "--output", tmp_path)
    assert f"{name} exists, and is not an output of kd_vision" in line
    assert (tmp_path / name).read_text() == "mine"


def test_label_refuses_a_directory_that_a_run_has_locked(tmp_path):
    with lock_output_directory(tmp_path):
        line = run_expecting_error("label", "--data", IMAGE_DIRECTORY, "--output", tmp_path)
    assert "another kd_vision command" in line
