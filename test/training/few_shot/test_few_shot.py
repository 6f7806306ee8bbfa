"""Teaching by example."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import write_shapes

from kd_vision.data.sources import read_labeled, read_parts
from kd_vision.evaluation.matching import match_detections
from kd_vision.runtime.detections import Detections
from kd_vision.training.config import LabelConfig, TrainConfig
from kd_vision.training.dataset.builder import open_sources
from kd_vision.training.dataset.sampler import RepeatFactorSampler
from kd_vision.training.dataset.splits import ANNOTATED_FRACTION, split_few_shot
from kd_vision.training.few_shot import student_training
from kd_vision.training.few_shot.examples import order_by_class_coverage, split_folds
from kd_vision.training.label_pipeline import write_pseudo_labels
from kd_vision.training.train_pipeline import prepare_run
from kd_vision.utils.errors import UserError

CLASSES = ["disc", "<b>bar"]
PRESENCE_TABLES = arrays(bool, st.tuples(st.integers(1, 30), st.integers(1, 4)))


@pytest.fixture(autouse=True)
def small_students(monkeypatch):
    monkeypatch.setattr(student_training, "compute_input_size", lambda _: 96)


def compute_f1(labels, true_labels):
    """Both are lists with each image's Labels."""
    matched_count = total_count = 0
    for predicted, true in zip(labels, true_labels, strict=True):
        ids, true_ids = (np.array([*map(CLASSES.index, x.names)], int) for x in (predicted, true))
        detections = Detections(predicted.boxes, np.ones(len(ids)), ids, np.array(CLASSES)[ids])
        matched_count += len(match_detections(detections, true, true_ids).true_positives)
        total_count += len(ids) + len(true_ids)
    return 2 * matched_count / total_count


def test_train_pseudo_labels_with_a_student_and_reuses_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(student_training, "FOLD_STEPS", 45)
    monkeypatch.setattr(student_training, "FINAL_STEPS", 45)
    examples, frames = write_shapes(tmp_path / "a", 6, 0), write_shapes(tmp_path / "b", 40, 1)
    flags = {"data": [frames.parent / "images", examples], "example_teacher": "student"}
    config = TrainConfig(**flags, output=tmp_path / "run", size=128)

    sources, splits, state, _ = prepare_run(config, tmp_path)

    stdout = capsys.readouterr().out
    assert re.search(r"student: AP [\d.]+, AP50 [\d.]+ in 2-fold", stdout)
    assert re.search(r"Pseudo-labels: [1-9]\d* disc, [1-9]\d* <b>bar", stdout)
    annotated = [example for example in splits.examples if example.sample.labels]
    assert len(annotated) == 6
    assert all(example.sampling_weight > 1 for example in annotated)
    assert splits.model_labeled
    assert (splits.compute_object_extents(128) > 0).all()
    (teacher,) = sources.ensemble.teachers
    assert state.ema.module.classifier.weight.equal(teacher.network.classifier.weight)
    assert state.student.sizes.tolist() == [128]
    assert not any(example.objects.has_teacher_target.any() for example in splits.examples)

    write_pseudo_labels(LabelConfig(**flags, output=tmp_path / "labels"))

    assert "Training a student" not in capsys.readouterr().out
    labels, true_labels = (
        [sample.labels for sample in read_labeled(path).samples[:40]]
        for path in (tmp_path / "labels/annotations.json", frames)
    )
    assert compute_f1(labels, true_labels) > 0.7

    for count in (20, 300):  # the examples keep their fraction of the samples
        pool = [replace(annotated[0], sampling_weight=1)] * (6 + count)
        training, held_out = split_few_shot(pool, [True] * 6 + [False] * count)
        indices = np.array(RepeatFactorSampler(training, 0.05, 0).sample_indices(0, 3000))
        assert (indices < 6).mean() == pytest.approx(ANNOTATED_FRACTION, abs=0.02)
        assert held_out


def test_auto_prefers_the_embeddings_to_an_untrained_student(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(student_training, "FOLD_STEPS", 1)
    examples, frames = write_shapes(tmp_path / "a", 2, 1), write_shapes(tmp_path / "b", 1, 3)
    assert all(
        set(sample.labels.names) == set(CLASSES) for sample in read_labeled(examples).samples
    )
    data = [frames.parent / "images", examples]

    write_pseudo_labels(LabelConfig(data=data, output=tmp_path, teacher_flip=False))

    stdout = capsys.readouterr().out
    scores = dict(re.findall(r"--example-teacher (\w+): AP ([\d.]+)", stdout))
    assert float(scores["embeddings"]) > float(scores["student"])
    assert "is a classifier on the box embeddings of owlvit-base-patch32" in stdout
    (labeled, *_), (true,) = (
        read_labeled(p).samples for p in (tmp_path / "annotations.json", frames)
    )
    assert compute_f1([labeled.labels], [true.labels]) > 0.6


def test_method_that_detects_nothing_in_cross_validation_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(student_training, "FOLD_STEPS", 1)
    data = [
        write_shapes(tmp_path / "a", 4, 4),
        write_shapes(tmp_path / "b", 1, 3).parent / "images",
    ]
    with pytest.raises(UserError, match=r"no teacher detects .* label more images"):
        write_pseudo_labels(LabelConfig(data=data, output=tmp_path, example_teacher="student"))


@pytest.mark.parametrize("flags", [{"teacher": "none"}, {"example_teacher": "none"}])
def test_unlabeled_source_is_rejected_if_teaching_by_example_is_disabled(flags, shapes, tmp_path):
    config = LabelConfig(data=[shapes[0], shapes[1].parent / "images"], output=tmp_path, **flags)
    with pytest.raises(UserError, match="no labels for the classes, and no teacher supplies them"):
        open_sources(config, read_parts(config.data), [], tmp_path)


def test_fully_labeled_sources_need_no_few_shot_teacher(shapes, tmp_path):
    config = LabelConfig(data=shapes, output=tmp_path)
    assert not open_sources(config, read_parts(config.data), [], tmp_path).few_shot_classes


@given(PRESENCE_TABLES)
def test_folds_partition_the_images_and_share_the_rarest_class(has_class):
    folds = split_folds(has_class)
    assert sorted(index for fold in folds for index in fold) == list(range(len(has_class)))
    counts = np.where(has_class.any(0), has_class.sum(0), np.inf)
    if 2 <= counts.min() < np.inf and (counts == counts.min()).sum() == 1:
        assert all(has_class[fold, counts.argmin()].any() for fold in folds)


@given(PRESENCE_TABLES)
def test_class_coverage_order_begins_with_every_class(has_class):
    order = order_by_class_coverage(has_class)
    assert sorted(order) == list(range(len(has_class)))
    assert (has_class[order[: has_class.shape[1] + 1]].any(0) == has_class.any(0)).all()
