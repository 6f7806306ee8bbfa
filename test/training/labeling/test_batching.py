"""Teacher inference in batches, on tiny random models."""

import shutil

import cv2
import numpy as np
import pytest
import torch
import transformers as hf
from support import load_image

from kd_vision.data.sample import Sample
from kd_vision.training.config import TeacherConfig
from kd_vision.training.labeling import batching
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.image_index import create_record
from kd_vision.training.labeling.inference import TeacherRunner
from kd_vision.training.teachers.factory import open_teacher
from kd_vision.utils.errors import UserError

SHORT_SIDE, BATCH_SIZE = 70, 3
SIZES = [(90, 60), (101, 60), (60, 90), (80, 60), (60, 60), (150, 60)]
CONFIG = TeacherConfig(teacher_tiles=1, teacher_flip=True)
TRANSFORMER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 10}
TRANSFORMER |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_labels": 2}
PADDED = {
    "size": {"max_height": 96, "max_width": 96},
    "pad_size": {"height": 96, "width": 96},
    "do_pad": True,
}


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths = [tmp_path / f"{index}.png" for index in range(len(SIZES))]
    for path, size in zip(paths, SIZES, strict=True):
        cv2.imwrite(str(path), cv2.resize(load_image("coffee"), size))
    return [create_record(Sample(path)) for path in paths]


@torch.no_grad()
def create_teacher(directory, family="Detr", **processor_options):
    torch.manual_seed(0)
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4)
    config = getattr(hf, f"{family}Config")(**TRANSFORMER, backbone_config=backbone)
    model = getattr(hf, f"{family}ForObjectDetection")(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):  # without them, zero padding would stay zero in every layer
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(directory)
    getattr(hf, f"{family}ImageProcessor")(**processor_options).save_pretrained(directory)
    teacher = open_teacher(str(directory), SHORT_SIDE, [])
    teacher.min_score, teacher.batch_size, teacher._dtype = 0, BATCH_SIZE, torch.float32
    return teacher


def record_batch_shapes(teacher):
    shapes = []
    teacher._model.register_forward_pre_hook(
        lambda _, __, inputs: shapes.append(tuple(inputs["pixel_values"].shape)), with_kwargs=True
    )
    return shapes


@pytest.mark.parametrize(
    ("family", "processor_options"), [("Detr", {}), ("Detr", PADDED), ("ConditionalDetr", {})]
)
def test_batched_entries_equal_those_of_single_images(family, processor_options, images, tmp_path):
    teacher = create_teacher(tmp_path / "teacher", family, **processor_options)
    TeacherEnsemble([teacher], CONFIG).cache_outputs(images)

    runner = TeacherRunner(teacher, CONFIG)
    for image in images:
        entries = runner.read_cached_entries(image)
        for transform, entry in zip(runner.get_transforms(image), entries, strict=True):
            expected = teacher(transform.apply(image.sample.read()))
            assert len(entry.boxes) == TRANSFORMER["num_queries"]
            assert bool(entry.feature_map.size) != transform.flipped
            names = ["boxes", "logits", "features", *["feature_map"] * (not transform.flipped)]
            for name in names:
                actual = getattr(entry, name)
                np.testing.assert_allclose(actual, getattr(expected, name), rtol=2e-3, atol=1e-3)


def test_detr_batches_are_full_and_have_one_shape_per_bucket(images, tmp_path):
    teacher = create_teacher(tmp_path / "teacher")
    shapes = record_batch_shapes(teacher)

    TeacherEnsemble([teacher], CONFIG).cache_outputs(images)

    buckets = [(96, 96), (96, 128), (96, 128), (96, 256), (128, 96)]
    assert sorted(shapes) == [(BATCH_SIZE, 3, *bucket) for bucket in buckets]


def test_oldest_partial_batch_runs_when_too_many_are_open(images, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "MAX_OPEN_BATCHES", 1)
    teacher = create_teacher(tmp_path / "teacher")
    shapes = record_batch_shapes(teacher)
    ensemble = TeacherEnsemble([teacher], TeacherConfig(teacher_tiles=1, teacher_flip=False))

    ensemble.cache_outputs(images)

    assert [shape[2:] for shape in shapes[:3]] == [(96, 128), (128, 96), (96, 128)]
    assert all(map(ensemble.is_cached, images))


def test_copies_of_an_image_share_their_entries(images, tmp_path):
    ensemble = TeacherEnsemble([create_teacher(tmp_path / "teacher")], CONFIG)
    copy = create_record(Sample(shutil.copy(images[0].sample.path, tmp_path / "copy.png")))

    ensemble.cache_outputs([images[0], copy])

    assert sum(path.is_file() for path in (tmp_path / "cache").rglob("*")) == 2


def test_error_of_a_worker_thread_reaches_the_caller(images, tmp_path):
    ensemble = TeacherEnsemble([create_teacher(tmp_path / "teacher")], CONFIG)
    images[2].sample.path.write_bytes(b"corrupt")
    with pytest.raises(UserError, match=r"2\.png is not a readable image"):
        ensemble.cache_outputs(images)
