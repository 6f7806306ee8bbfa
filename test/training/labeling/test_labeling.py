"""The two default teachers, the cache, and test-time augmentation."""

import shutil
import weakref

import cv2
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import IMAGE_DIRECTORY, load_image

from kd_vision.data.sample import Sample
from kd_vision.data.sources import read_parts
from kd_vision.training.config import LabelConfig, TeacherConfig
from kd_vision.training.dataset.builder import (
    LabelingPlan,
    OpenedSources,
    open_sources,
    pseudo_label,
)
from kd_vision.training.labeling.cache import TeacherCache
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.feature_pca import FEATURE_MAP_CHANNELS, compress_feature_maps
from kd_vision.training.labeling.image_index import create_record, index_images
from kd_vision.training.labeling.predictions import (
    TeacherPredictions,
    map_to_classes,
    merge_tta_predictions,
)
from kd_vision.training.labeling.tta import TtaTransform, create_tta_transforms
from kd_vision.training.teachers.base import (
    TeacherOutput,
    compute_softmax,
    create_empty_feature_map,
)
from kd_vision.training.teachers.factory import open_teacher
from kd_vision.utils.boxes import pairwise_iou
from kd_vision.utils.errors import UserError
from kd_vision.utils.paths import get_cache_directory

DETR, OWL = "facebook/detr-resnet-50", "google/owlvit-base-patch32"


@pytest.fixture(scope="module")
def teacher():
    return open_teacher(DETR, 320, [])


def assert_detects(teacher, image, expected, tolerance):
    output = teacher(image)
    assert "cup" in [teacher.classes[i] for i in expected["labels"]]
    overlaps = pairwise_iou(expected["boxes"].numpy(), output.boxes)
    assert overlaps.max(1).min() > 0.93
    scores = teacher.scores(output.logits)[overlaps.argmax(1), expected["labels"]]
    assert scores == pytest.approx(expected["scores"].numpy(), abs=tolerance)


@torch.no_grad()
def test_detr_teacher_matches_the_transformers_pipeline(teacher):
    image, processor = load_image("coffee"), transformers.AutoImageProcessor.from_pretrained(DETR)
    size = {"shortest_edge": 320, "longest_edge": 1333}
    output = teacher.network(**processor(image[..., ::-1].copy(), size=size, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0.9, [image.shape[:2]])
    assert_detects(teacher, image, expected, 0.05)


@torch.no_grad()
def test_owl_teacher_matches_the_transformers_pipeline():
    image, processor = load_image("coffee"), transformers.AutoProcessor.from_pretrained(OWL)
    owl, text = (
        open_teacher(OWL, 320, ["Tea_spoon", "cup"]),
        ["a photo of a tea spoon", "a photo of a cup"],
    )
    output = owl.network(**processor(image[..., ::-1].copy(), [text], return_tensors="pt"))
    (expected,) = processor.post_process_grounded_object_detection(output, 0.15, [image.shape[:2]])
    labels, scores = expected["labels"], expected["scores"]
    rows = [
        int((scores * (labels == label)).argmax()) for label in labels.unique()
    ]  # OWL predicts duplicates
    assert_detects(owl, image, {k: expected[k][rows] for k in ("boxes", "labels", "scores")}, 0.05)


def test_the_teachers_other_classes_count_as_background(teacher):
    output = TeacherOutput(np.zeros((1, 4)), np.log([[0.1, 0.2, 0.3, 0.4]]), np.zeros((1, 1)))
    logits = map_to_classes(teacher, output, np.array([2, -1, 0])).logits
    assert compute_softmax(logits)[0] == pytest.approx([0.3, 0, 0.1, 0.6])


def test_cache_is_keyed_by_content_and_never_returns_a_stale_entry(teacher, tmp_path):
    image = create_record(Sample(shutil.copy(IMAGE_DIRECTORY / "chelsea.jpg", tmp_path / "a.jpg")))
    untransformed, directory = TtaTransform((0, 0, *image.size), False), tmp_path / "cache"
    labeled = teacher(load_image("chelsea"))
    TeacherCache(teacher.fingerprint, directory).write_entry(image, untransformed, labeled)

    cache = TeacherCache((again := open_teacher(DETR, 320, [])).fingerprint, directory)
    moved = create_record(Sample(IMAGE_DIRECTORY / "chelsea.jpg"))
    np.testing.assert_equal(vars(cache.read_entry(moved, untransformed)), vars(labeled))

    for other in (untransformed._replace(flipped=True), TtaTransform((0, 0, 99, 99), False)):
        assert cache.read_entry(image, other) is None
    assert (
        TeacherCache(open_teacher(DETR, 352, []).fingerprint, directory).read_entry(
            image, untransformed
        )
        is None
    )
    del again.fingerprint
    again.network.class_labels_classifier.bias.data[0] += 1
    assert TeacherCache(again.fingerprint, directory).read_entry(image, untransformed) is None
    shutil.copy(IMAGE_DIRECTORY / "coffee.jpg", image.sample.path)
    assert cache.read_entry(create_record(image.sample), untransformed) is None

    (entry,) = directory.rglob("*.safetensors")
    entry.write_bytes(entry.read_bytes()[:200])
    assert cache.read_entry(image, untransformed) is None


@given(st.integers(200, 4000), st.integers(200, 2500), st.integers(1, 4), st.floats(0, 1))
def test_tta_merge_returns_an_object_once_in_image_coordinates(
    teacher, width, height, tiles, position
):
    size = np.array([width, height])
    corner = np.round(position * (size - 30))
    box, transforms = (
        np.hstack([corner, corner + 30]),
        create_tta_transforms(teacher, (width, height), tiles, True),
    )

    def predict(transform):
        x1, y1, x2, y2 = transform.region
        local_box = box.clip((x1, y1) * 2, (x2, y2) * 2) - (x1, y1) * 2
        if transform.flipped:
            local_box[[0, 2]] = x2 - x1 - local_box[[2, 0]]
        output = TeacherPredictions(
            local_box[None], np.float32([[0.9]]), np.zeros((1, 2)), np.zeros((1, 1))
        )
        return output[(local_box[None, 2:] > local_box[:2]).all(1)]

    one = merge_tta_predictions([*map(predict, transforms)], transforms, (width, height))
    np.testing.assert_allclose(one.boxes, [box], atol=0.01)
    assert one.scores[0] == pytest.approx(0.9)


def test_tta_tiles_only_frames_that_would_be_downscaled_much(teacher):
    assert len(create_tta_transforms(teacher, (640, 480), None, False)) == 1
    assert len(create_tta_transforms(teacher, (3840, 2160), None, False)) > 4


def test_tta_by_default_flips_only_frames_without_tiles(teacher):
    assert [
        transform.flipped for transform in create_tta_transforms(teacher, (640, 480), None, None)
    ] == [
        False,
        True,
    ]
    assert not any(
        transform.flipped for transform in create_tta_transforms(teacher, (3840, 2160), None, None)
    )


def test_every_teacher_logs_its_time_estimate_before_any_inference(
    teacher, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stdout, teachers = [], [teacher, open_teacher(DETR, 160, [])]
    monkeypatch.setattr(
        TeacherCache, "write_entry", lambda *_: stdout.append(capsys.readouterr().out)
    )
    ensemble = TeacherEnsemble(teachers, TeacherConfig(teacher_flip=False))
    image_index = index_images(read_parts([IMAGE_DIRECTORY / "chelsea.jpg"]), [], 2, tmp_path)
    config = LabelConfig(data=["."], output=".")

    pseudo_label(OpenedSources(image_index, ["cat"], ensemble, LabelingPlan(False, False)), config)

    assert stdout[0].count("1 to label: about") == 2


def test_feature_maps_are_similar_where_the_images_are(teacher, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cat, cup = (cv2.resize(load_image(name), (320, 320)) for name in ("chelsea", "coffee"))
    for name, pair in (("a.png", (cat, cup)), ("b.png", (cup, cat))):
        cv2.imwrite(str(tmp_path / name), np.hstack(pair))
    images = [create_record(Sample(tmp_path / name)) for name in ("a.png", "b.png")]
    ensemble = TeacherEnsemble([teacher], TeacherConfig())
    for image in images:
        ensemble.predict(image, ensemble.find_columns(["cat"]))

    first, second = feature_maps = np.float32(ensemble.load_feature_maps(images))

    assert first.shape == (10, 20, FEATURE_MAP_CHANNELS)
    assert np.square(feature_maps).sum(-1).mean() == pytest.approx(1, abs=0.01)
    assert np.square(first - np.roll(second, 10, 1)).mean() < np.square(first - second).mean() / 3
    flipped = TtaTransform.from_size(images[0].size)._replace(flipped=True)
    assert (
        TeacherCache(teacher.fingerprint, get_cache_directory())
        .read_entry(images[0], flipped)
        .feature_map.size
        == 0
    )


def test_pseudo_labeling_reads_each_entry_once_and_keeps_none_in_memory(tmp_path, monkeypatch):
    images = shutil.copytree(IMAGE_DIRECTORY, tmp_path / "images")
    no_tta = {"teacher_size": 160, "teacher_tiles": 1, "teacher_flip": False}
    config = LabelConfig(data=[images], output=tmp_path, classes=["cat"], **no_tta)
    sources = open_sources(config, read_parts(config.data), [], tmp_path / "frames")
    pseudo_label(sources, config)  # fills the cache
    read_entry, references, live_counts = TeacherCache.read_entry, [], []

    def read_and_track(*arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        output = read_entry(*arguments)
        references.append(weakref.ref(output))
        return output

    monkeypatch.setattr(TeacherCache, "read_entry", read_and_track)
    examples = pseudo_label(sources, config).examples

    assert len(references) == len(examples) == 3
    assert max(live_counts) == 0


def test_feature_pca_pads_narrow_maps_and_keeps_empty_ones():
    random = np.random.default_rng(0)
    feature_maps = [random.normal(5, 1, (9, 9, 8)).astype(np.float16), create_empty_feature_map()]
    mapped, unmapped = compress_feature_maps([0, 1], feature_maps.__getitem__)
    assert (mapped.shape, unmapped.size) == ((9, 9, FEATURE_MAP_CHANNELS), 0)
    assert np.float32(mapped).mean((0, 1)) == pytest.approx(0, abs=1e-3)
    (blank,) = compress_feature_maps([0], lambda _: np.full((9, 9, 8), 3, np.float16))
    assert not blank.any()


def test_open_teacher_rejects_a_model_that_is_not_a_detector(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="bert model, and not a detector"):
        open_teacher(str(tmp_path), 320, [])
