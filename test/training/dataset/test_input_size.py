import numpy as np
import pytest
from support import build_splits, write_coco

from kd_vision.training.config import TrainConfig
from kd_vision.training.dataset.batch import BatchSpec
from kd_vision.training.dataset.input_size import choose_crop_size, choose_input_size
from kd_vision.training.dataset.layout import LayoutSampler
from kd_vision.training.dataset.renderers import HostRenderer
from kd_vision.training.train_pipeline import prepare_run
from kd_vision.utils.errors import UserError


def create_splits(directory, frame_size, object_side, **settings):
    pixels = np.zeros((*frame_size[::-1], 3), np.uint8)
    pixels[100 : 100 + object_side, 100 : 100 + object_side] = 255
    objects = [(0, (100, 100, 100 + object_side, 100 + object_side), False)]
    source = write_coco(directory, {f"{i}.png": (pixels, objects) for i in range(3)}, ["square"])
    config = TrainConfig(data=[source], output=directory / "run", teacher="none", **settings)
    return build_splits(config), config


@pytest.mark.parametrize(
    ("frame_size", "object_side", "expected"),
    [
        ((1920, 1080), 400, 416),
        ((1920, 1080), 30, 1280),
        ((640, 480), 8, 640),
        ((320, 240), 8, 416),
    ],
)
def test_input_size_resolves_the_objects_without_exceeding_the_frames(
    frame_size, object_side, expected, tmp_path, capsys
):
    assert choose_input_size(create_splits(tmp_path, frame_size, object_side)[0]) == expected
    assert f"Input size {expected}: the median object is" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("size", "object_side", "expected"),
    [(640, 30, None), (1280, 30, 416), (1280, 360, 480), (1280, 700, None)],
)
def test_crops_apply_to_large_inputs_and_contain_the_objects(size, object_side, expected, tmp_path):
    assert choose_crop_size(create_splits(tmp_path, (1920, 1080), object_side)[0], size) == expected


def test_crops_and_whole_frames_show_objects_at_the_scale_of_inference(tmp_path):
    splits, config = create_splits(tmp_path, (1920, 1080), 30, size=1280)
    sampler, renderer = LayoutSampler(splits, config, 416), HostRenderer(splits.examples, config)
    for whole_frames, expected_shape in ((False, (8, 416, 416)), (True, (3, 736, 1280))):
        batch = renderer.render_on_host(sampler.sample_batch(BatchSpec(0, 1280, 0.5, whole_frames)))
        assert batch.frames.shape[:3] == expected_shape
        boxes = batch.positives.boxes
        assert np.median(boxes[:, 2:] - boxes[:, :2]) == pytest.approx(20, rel=0.3)
        for (x, y), index in zip(
            (boxes[:, :2] + boxes[:, 2:]) / 2, batch.positives.sample_indices, strict=True
        ):
            assert batch.frames[index, int(y), int(x)].min() > 130


def test_run_stores_its_chosen_size_and_resumes_with_it(tmp_path):
    _, config = create_splits(tmp_path, (1920, 1080), 30)
    config.output.mkdir()
    for _ in range(2):
        run = prepare_run(config, tmp_path / "frames")
        assert run.config.size == run.state.student.training_size == 1280
    with pytest.raises(UserError, match="has size 1280, not 416"):
        prepare_run(config.model_copy(update={"size": 416}), tmp_path / "frames")
