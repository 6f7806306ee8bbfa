"""What the trainer takes from its inputs, and what it keeps out of its outputs."""

import shutil

import numpy as np
from support import IMAGE_DIRECTORY, ROOT, load_image, write_coco

from kd_vision.data.sources import read_labeled, read_parts
from kd_vision.training.config import LabelConfig
from kd_vision.training.export.provenance import shorten_path
from kd_vision.training.label_pipeline import write_pseudo_labels
from kd_vision.training.labeling.image_index import index_images
from kd_vision.training.teachers.factory import open_teacher

OBJECTS = [(0, (10, 10, 90, 90), False), (0, (100, 100, 200, 200), True)]


def test_val_image_with_other_metadata_is_excluded_from_training(tmp_path):
    images = {f"{name}.png": (load_image(name), OBJECTS) for name in ("coffee", "chelsea")}
    train = write_coco(tmp_path / "train", images, ["a"])
    val = write_coco(tmp_path / "val", {"other.bmp": images["coffee.png"]}, ["a"])
    index = index_images(read_parts([train]), [read_labeled(val)], 10, tmp_path / "frames")
    assert [image.sample.path.name for image in index.images] == ["chelsea.png"]


def test_label_keeps_ignored_boxes_ignored(tmp_path):
    source = write_coco(tmp_path / "set", {"a.jpg": (load_image("coffee"), OBJECTS)}, ["a"])
    write_pseudo_labels(LabelConfig(data=[source], output=tmp_path / "out", teacher="none"))
    (sample,) = read_labeled(tmp_path / "out/annotations.json").samples
    assert sample.labels.ignored.tolist() == [False, True]
    np.testing.assert_allclose(sample.labels.boxes, [box for _, box, _ in OBJECTS])


def test_provenance_has_no_directory_of_a_file():
    assert shorten_path(IMAGE_DIRECTORY / "coffee.jpg") == "coffee.jpg"


def test_bundled_weights_teach_at_their_training_size(tmp_path):
    teacher = open_teacher(str(shutil.copy(ROOT / "models/final.safetensors", tmp_path)), 480, [])
    assert teacher.get_resize_scale(832, 832) == (0.5, 0.5)
