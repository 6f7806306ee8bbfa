"""From recordings without labels to a model, with real teachers."""

import json
import re

import cv2
import numpy as np
from node_fixture import get_class_names
from support import (
    IMAGE_DIRECTORY,
    load_checkpoint,
    load_image,
    run_expecting_error,
    run_expecting_success,
    write_bag,
)

from kd_vision.data.sources import read_labeled
from kd_vision.ros.messages import create_image_message
from kd_vision.utils.boxes import pairwise_iou

QUICK = "--teacher-size", 320, "--no-teacher-flip"


def test_a_bag_becomes_a_model_whose_detections_the_node_publishes(start, tmp_path):
    frames = [load_image(n)[m:, m:] for m in range(0, 60, 12) for n in ("astronaut", "chelsea")]
    bag = write_bag(tmp_path / "drive", {"/image/compressed": [*frames, frames[0]]}, "mcap")
    arguments = "train", "--data", bag, *QUICK, "--size", 160, "--batch-size", 8
    arguments += "--map-weight", 8
    directory = tmp_path / "run"

    stdout = run_expecting_success(
        *arguments, "--classes", "Cat", "person", "--epochs", 80, "--output", directory
    )

    assert "took 10 of 11 frames, and skipped 1 near-duplicates" in stdout
    assert re.search(r"10 to label: about \d+", stdout)
    assert stdout.rstrip().endswith(" image:=/image/compressed")
    assert "have 2 of the 2 classes" in stdout
    assert re.search(r"AP50 [\d.]+ on 1 held-out images, as agreement with the teacher", stdout)
    assert {"response", "contrastive", "map"} < load_checkpoint(directory)["record"]["losses"][
        0
    ].keys()
    assert "teacher, facebook/detr-resnet-50" in (directory / "report.html").read_text()
    assert not list(directory.glob(".frames*"))
    camera = start(model=str(directory)).camera()
    for name, expected in (("chelsea", "Cat"), ("astronaut", "person")):
        assert (
            get_class_names(
                camera.request_detections(create_image_message(cv2.flip(load_image(name), 1)))
            )[0]
            == expected
        )


def test_class_without_pseudo_labels_stops_the_run_before_training(tmp_path):
    arguments = "train", "--data", IMAGE_DIRECTORY, *QUICK, "--output", tmp_path
    message = run_expecting_error(*arguments, "--classes", "cat", "forklift")
    assert "pseudo-label for 'forklift'" in message
    assert f"{tmp_path}/contact_sheet.jpg shows the best candidates (forklift 0." in message
    assert cv2.imread(str(tmp_path / "contact_sheet.jpg")).shape[1] > 400
    assert not (tmp_path / "checkpoint.pt").exists()


def test_label_gives_each_class_its_teacher_and_writes_a_set_that_train_reads(tmp_path):
    stdout = run_expecting_success(
        *("label", "--data", IMAGE_DIRECTORY, *QUICK, "--output", tmp_path),
        *("--classes", "cat", "human face"),
    )
    assert "detr-resnet-50 teaches cat" in stdout
    assert "owlvit-base-patch32, prompted, teaches human face" in stdout
    astronaut, cat, coffee = read_labeled(tmp_path / "annotations.json").samples
    assert astronaut.labels.names == ("human face",)
    assert pairwise_iou(astronaut.labels.boxes, np.float32([[178, 70, 272, 180]])) > 0.6
    assert "cat" in cat.labels.names
    assert not coffee.labels.names
    assert (
        "Model-labelled"
        in json.loads((tmp_path / "annotations.json").read_text())["info"]["description"]
    )
    assert cv2.imread(str(tmp_path / "contact_sheet.jpg")).shape[1] > 1000


def test_trained_run_as_teacher_pseudo_labels_its_own_classes(shapes, shapes_run, tmp_path):
    images = shapes[1].parent / "images"
    run_expecting_success(
        "label", "--data", images, "--teacher", shapes_run[0], "--output", tmp_path
    )
    pseudo_labeled, true = read_labeled(tmp_path / "annotations.json"), read_labeled(shapes[1])
    assert set(pseudo_labeled.classes) == set(true.classes)
    pairs = zip(pseudo_labeled.samples, true.samples, strict=True)
    overlaps = [
        pairwise_iou(b.labels.boxes, a.labels.boxes).max(1, initial=0).mean() for a, b in pairs
    ]
    assert np.mean(overlaps) > 0.6
