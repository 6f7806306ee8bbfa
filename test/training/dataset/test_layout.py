from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import build_splits

from kd_vision.data.sample import Label, Labels, Sample
from kd_vision.data.sources import read_labeled
from kd_vision.training.config import TrainConfig
from kd_vision.training.dataset.batch import BatchSpec
from kd_vision.training.dataset.layout import LayoutSampler, find_positive_pairs
from kd_vision.training.dataset.renderers import DeviceRenderer, HostRenderer
from kd_vision.training.dataset.sampler import RepeatFactorSampler
from kd_vision.training.dataset.splits import DatasetSplits, split_held_out
from kd_vision.training.labeling.feature_pca import FEATURE_MAP_CHANNELS
from kd_vision.training.labeling.image_index import ImageRecord
from kd_vision.training.labeling.predictions import TeacherPredictions
from kd_vision.training.labeling.pseudo_labels import PseudoLabeler
from kd_vision.training.labeling.thresholds import ClassThresholds


def create_predictions(*objects):
    """Each is a box, and its probabilities for the classes and the background."""
    boxes, probabilities = map(np.float32, zip(*objects, strict=True))
    features = np.arange(len(boxes), dtype=np.float16)[:, None]
    return TeacherPredictions(boxes, probabilities[:, :-1], np.log(probabilities + 1e-6), features)


def create_example(sample, class_ids, has_teacher, predictions=None, size=(99, 99)):
    ones, taught = np.ones(len(has_teacher)), np.array(has_teacher)
    thresholds = ClassThresholds(taught, taught, 0.7 * ones, 0.3 * ones, 0 * ones)
    labeler = PseudoLabeler(class_ids, thresholds)
    return labeler(
        ImageRecord(sample, size, ""),
        predictions or TeacherPredictions.create_empty(len(has_teacher)),
    )


def create_examples(*names):
    """An example per name, with one object of that class."""
    labels = (Labels.from_rows([Label(name, (0, 0, 9, 9))]) for name in names)
    return [
        create_example(Sample(i, x), {"a": 0, "b": 1}, [False] * 2) for i, x in enumerate(labels)
    ]


def test_pseudo_labeler_splits_boxes_into_positive_ignored_and_background():
    output = create_predictions(
        *(([10 * i, 0, 10 * i + 9, 9], [p, 1 - p]) for i, p in enumerate([0.9, 0.5, 0.1]))
    )
    objects = create_example(Sample("x"), {}, [True], output).objects
    assert objects.boxes[:, 0].tolist() == [0, 10]
    assert objects.ignored.tolist() == [False, True]


def test_the_teacher_supplies_only_the_classes_that_a_set_does_not_label():
    labels = Labels.from_rows([Label("sofa", (0, 0, 50, 50)), Label("unwanted", (1, 1, 9, 9))])
    output = create_predictions(
        ([60, 60, 90, 90], [0.9, 0, 0, 0.1]),  # a couch that the annotations contradict
        ([1, 1, 50, 50], [0.9, 0, 0, 0.1]),  # the labelled couch
        ([60, 0, 90, 30], [0, 0.9, 0, 0.1]),  # a cup
        ([0, 0, 50, 51], [0, 0.9, 0, 0.1]),  # the couch again, called a cup
    )
    example = create_example(Sample("x", labels), {"sofa": 0}, [True, True, False], output)
    objects = example.objects[~example.objects.ignored]
    assert objects.boxes.tolist() == [[0, 0, 50, 50], [60, 0, 90, 30]]
    assert objects.class_ids.tolist() == [0, 1]
    assert objects.teacher_features[:, 0].tolist() == [1, 2]
    assert example.annotated_classes.tolist() == [True, True, False]


def test_no_val_image_is_trained_on_or_held_out(shapes, tmp_path):
    config = TrainConfig(data=list(shapes), output=".", teacher="none")
    splits = build_splits(config, [read_labeled(shapes[1])])
    training, held_out = (
        {e.sample.path for e in part} for part in (splits.examples, splits.held_out)
    )
    assert training | held_out <= set((shapes[0].parent / "images").iterdir())
    assert len(training) > 50
    assert held_out
    assert not training & held_out


@given(st.integers(40, 600))
def test_held_out_frames_are_contiguous_blocks_not_adjacent_to_training_frames(count):
    training, held_out = (
        np.array([e.sample.path for e in part])
        for part in split_held_out(create_examples(*"ab" * (count // 2)))
    )
    assert np.abs(training[:, None] - held_out).min() > 1
    assert (np.diff(held_out) > 1).sum() < 4
    assert 0.06 < len(held_out) / count < 0.1


def test_the_only_image_of_a_class_is_never_held_out():
    training, _ = split_held_out(create_examples(*"a" * 49, "b"))
    assert training[-1].objects.class_ids.tolist() == [1]


def test_sampler_repeats_rare_classes_and_otherwise_yields_each_image_once():
    examples = create_examples(*"a" * 399, "b")
    assert sorted(RepeatFactorSampler(examples, 0, seed=0).sample_indices(400, 400)) == list(
        range(400)
    )
    assert RepeatFactorSampler(examples, 0.04, seed=0).sample_indices(0, 4000).count(
        399
    ) == pytest.approx(40, abs=3)


def sample_batch(example, config, *spec):
    return LayoutSampler(DatasetSplits(["a"], [example], [], []), config).sample_batch(
        BatchSpec(*spec)
    )


def render_batch(on_device, example, config, *spec):
    renderer = (
        DeviceRenderer([example], config, torch.device("cpu"))
        if on_device
        else HostRenderer([example], config)
    )
    return renderer.render_on_device(renderer.render_on_host(sample_batch(example, config, *spec)))


def test_positive_pair_is_the_same_object_in_another_sample():
    pairs = find_positive_pairs(np.array([7, 7, 7, 8, 9, 9]), np.array([0, 0, 1, 1, 2, 2]))
    assert pairs.tolist() == [2, 2, 0, -1, -1, -1]


@given(
    on_device=st.booleans(),
    width=st.integers(60, 700),
    height=st.integers(60, 500),
    mosaic=st.sampled_from([0, 1]),
    step=st.integers(0, 99),
)
def test_augmented_boxes_cover_their_objects(
    tmp_path_factory, on_device, width, height, mosaic, step
):
    path = tmp_path_factory.getbasetemp() / "white_box.png"
    image = np.zeros((height, width, 3), np.uint8)
    x1, y1, x2, y2 = box = width // 5, height // 3, width // 2, 3 * height // 4
    image[y1:y2, x1:x2, 2] = 255
    cv2.imwrite(str(path), image)
    sample = Sample(path, Labels.from_rows([Label("red", box)]))
    example = create_example(sample, {"red": 0}, [False], size=(width, height))
    config = TrainConfig(data=["."], output=".", size=128, batch_size=8)

    batch = render_batch(on_device, example, config, step, 128, mosaic)

    _, boxes, _, sample_indices = map(
        np.concatenate, zip(batch.positives, batch.ignored, strict=True)
    )
    assert len(boxes) >= 8
    for sample_index, frame in enumerate(batch.frames.numpy()):
        red = frame[..., 2].astype(int) - frame[..., 1] > 70
        within, around = np.zeros((2, *red.shape), bool)
        for left, top, right, bottom in boxes[sample_indices == sample_index].round().astype(int):
            within[top + 2 : max(bottom - 2, 0), left + 2 : max(right - 2, 0)] = True
            around[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = True
        assert red[within].all()
        assert not red[~around].any()


@given(on_device=st.booleans(), mosaic=st.sampled_from([0, 1]), step=st.integers(0, 99))
def test_teacher_feature_map_is_warped_with_its_image(tmp_path_factory, on_device, mosaic, step):
    path = tmp_path_factory.getbasetemp() / "red_corner.png"
    image = np.full((200, 300, 3), (0, 255, 0), np.uint8)
    teacher_feature_map = np.zeros((20, 30, FEATURE_MAP_CHANNELS), np.float16)
    image[:80, :100], teacher_feature_map[:8, :10] = (0, 0, 255), 1
    cv2.imwrite(str(path), image)
    sample = Sample(path, Labels.from_rows([Label("red", (0, 0, 100, 80))]))
    example = create_example(sample, {"red": 0}, [False], size=(300, 200))
    config = TrainConfig(data=["."], output=".", size=256)

    example = replace(example, teacher_feature_map=teacher_feature_map)
    batch = render_batch(on_device, example, config, step, 256, mosaic)

    redness = (batch.frames[..., 2].int() - batch.frames[..., 1]).numpy()
    around = np.stack([redness[:, y::16, x::16] for y in (7, 8) for x in (7, 8)])
    values = batch.feature_maps[..., 0].numpy()
    assert (values > 0.99).any()
    assert around.max(0)[values > 0.99].min() > 70
    assert around.min(0)[values < 0.01].max() < -70
    assert np.mean(np.isnan(values) == (np.abs(around).max(0) < 70)) > 0.95  # but for edges


def create_small_object(directory, side):
    """An example with one object, a tenth as wide as the image."""
    cv2.imwrite(str(path := directory / "a.png"), np.zeros((side, side, 3), np.uint8))
    box = np.array([0.45, 0.45, 0.55, 0.55]) * side
    sample = Sample(path, Labels.from_rows([Label("a", tuple(box))]))
    return create_example(sample, {"a": 0}, [False], size=(side, side))


@pytest.mark.parametrize(("zoom", "ratio"), [(0, 1), (1, 1.8), (2, 1.8**2)])
def test_zoom_widens_the_range_of_scales(tmp_path, zoom, ratio):
    config = TrainConfig(data=["."], output=".", batch_size=200, zoom=zoom)
    boxes = sample_batch(
        create_small_object(tmp_path, 100), config, 0, 128, 0
    ).positives.boxes.numpy()
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    assert sides.max() / sides.min() == pytest.approx(ratio, rel=0.11)


@pytest.mark.parametrize(("side", "single_image"), [(544, False), (1088, True)])
def test_sizes_above_1024_use_mosaics_of_small_images_at_native_scale(tmp_path, side, single_image):
    example = create_small_object(tmp_path, side)
    config = TrainConfig(data=["."], output=".", batch_size=2)
    boxes = sample_batch(example, config, 0, 1088, 0).positives.boxes
    assert len(boxes) == (2 if single_image else 8)
    assert np.median(np.diff(boxes[:, ::2])) == pytest.approx(side / 10, rel=0.35)
