"""The labelling budget, the frames that it selects, and the early check for missing classes."""

import json
import re
import shlex

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, write_shapes

from kd_vision.data.frame_selection import compute_descriptor, rank_by_diversity
from kd_vision.data.sources import read_labeled, read_parts
from kd_vision.training.config import LabelConfig, TrainConfig
from kd_vision.training.dataset.builder import open_sources, pseudo_label
from kd_vision.training.label_pipeline import write_pseudo_labels
from kd_vision.training.labeling.budget import MIN_IMAGES
from kd_vision.training.labeling.image_index import index_images
from kd_vision.training.train_pipeline import prepare_run
from kd_vision.utils.errors import UserError

RELEASE = ROOT / "test/fixtures/release_0_1_0"
# A small, fast teacher of `disc` and `square`, and images that it detects them in.
TEACHER = {"teacher": str(RELEASE / "dense.safetensors"), "teacher_flip": False, "teacher_tiles": 1}
FRAMES, FRAME_COUNT = RELEASE / "data/images", 12
NO_TIME = 1e-9


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def label_sources(directory, data=(FRAMES,), **flags):
    config = LabelConfig(data=data, output=directory, **TEACHER, **flags)
    return pseudo_label(open_sources(config, read_parts(config.data), [], directory), config)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=6), st.integers(0, 99))
def test_diversity_ranking_visits_every_scene_before_it_repeats_one(frame_counts, seed):
    random = np.random.default_rng(seed)
    scenes = random.integers(0, 240, (len(frame_counts), 16, 16, 3), np.uint8)
    scene_ids = np.repeat(np.arange(len(scenes)), frame_counts)
    frames = scenes[scene_ids] + random.integers(0, 10, (len(scene_ids), 16, 16, 3), np.uint8)

    ranking = rank_by_diversity([*map(compute_descriptor, frames)])

    assert sorted(ranking) == list(range(len(frames)))
    assert len(set(scene_ids[ranking[: len(scenes)]])) == len(scenes)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(2, 12))
def test_explicit_max_frames_is_exact_when_a_source_has_duplicates(
    tmp_path_factory, distinct_counts, max_frames
):
    random, directories = np.random.default_rng(0), []
    for distinct_count in distinct_counts:
        directories.append(tmp_path_factory.mktemp("source"))
        images = random.integers(0, 256, (distinct_count, 32, 32, 3), np.uint8)
        for number in range(6):
            cv2.imwrite(str(directories[-1] / f"{number}.png"), images[number % distinct_count])

    index = index_images(read_parts(directories), [], max_frames, directories[0], True)

    digests = {image.digest for image in index.images}
    assert len(digests) == len(index.images) == min(max_frames, sum(distinct_counts))


def test_spent_budget_leaves_out_frames_unless_they_are_cached_or_requested(tmp_path, capsys):
    limited = label_sources(tmp_path, label_minutes=NO_TIME)
    assert len(limited.examples) == MIN_IMAGES
    assert f"covered {MIN_IMAGES} of {FRAME_COUNT} images" in capsys.readouterr().out
    assert len(label_sources(tmp_path, label_minutes=NO_TIME, max_frames=11).examples) == 11
    assert len(label_sources(tmp_path, label_minutes=NO_TIME).examples) >= 11
    assert len(label_sources(tmp_path).examples) == FRAME_COUNT


def test_labeled_images_beyond_the_budget_keep_only_their_annotations(tmp_path):
    data = [write_shapes(tmp_path / "set", MIN_IMAGES + 3, seed=0)]
    classes = ["<b>bar", "square"]
    labeled = label_sources(tmp_path, data, classes=classes, label_minutes=NO_TIME)

    assert len(labeled.examples) == MIN_IMAGES + 3
    assert len(labeled.skipped_images) == 3
    assert len({example.objects.teacher_features.shape[1] for example in labeled.examples}) == 1
    for index, example in enumerate(labeled.examples):
        assert example.annotated_classes.tolist() == [True, index not in labeled.skipped_images]


def test_resumed_run_keeps_its_frames_although_more_are_cached(tmp_path):
    flags = {"data": [FRAMES], "output": tmp_path / "run", "size": 96, "label_minutes": NO_TIME}
    config = TrainConfig(**flags, **TEACHER)

    def list_frames():
        splits = prepare_run(config, tmp_path).splits
        return [example.sample.path for example in [*splits.examples, *splits.held_out]]

    first = list_frames()
    assert len(label_sources(tmp_path).examples) == FRAME_COUNT
    assert list_frames() == first
    assert len(first) == MIN_IMAGES


def test_missing_class_stops_label_after_the_sample_and_the_next_step_works(tmp_path, cache):
    flags = {"data": [FRAMES], "output": tmp_path / "out", "sample_frames": 4, "sure_score": 0.999}
    flags |= TEACHER | {"classes": ["disc"]}
    with pytest.raises(UserError, match="'disc' in a sample of 4 images") as error:
        write_pseudo_labels(LabelConfig(**flags))
    assert len(list(cache.rglob("*.safetensors"))) == 4
    assert cv2.imread(str(tmp_path / "out/contact_sheet.jpg")) is not None

    class_scores = shlex.split(re.search(r"--class-scores (.+?)\. ", str(error.value))[1])
    write_pseudo_labels(LabelConfig(**flags, class_scores=class_scores))

    samples = read_labeled(tmp_path / "out/annotations.json").samples
    assert len(samples) == FRAME_COUNT
    assert any(sample.labels.names for sample in samples)


def test_label_continues_for_the_other_classes_if_one_is_missing(tmp_path, capsys):
    flags = {"classes": ["disc", "square"], "class_scores": ["square=0.999", "disc=0.1"]}
    write_pseudo_labels(
        LabelConfig(data=[FRAMES], output=tmp_path, sample_frames=4, **flags, **TEACHER)
    )
    assert "Warning: no label or pseudo-label for 'square' in a sample" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "annotations.json").read_text())["images"]) == FRAME_COUNT
