import pytest
import torch
from support import build_splits

from kd_vision.training.config import TrainConfig
from kd_vision.training.dataset.batch import BatchSpec
from kd_vision.training.dataset.layout import LayoutSampler
from kd_vision.training.dataset.loader import BatchDataset, load_batches
from kd_vision.training.dataset.renderers import DeviceRenderer, HostRenderer

SPECS = [BatchSpec(0, 64, 0), BatchSpec(1, 64, 1), BatchSpec(2, 128, 0.5)]
CPU = torch.device("cpu")


@pytest.fixture
def config(shapes):
    return TrainConfig(data=[shapes[0]], output=".", teacher="none", size=64, batch_size=40)


@pytest.fixture
def splits(config):
    return build_splits(config)


@pytest.mark.timeout(120)  # the failure mode is a deadlock
def test_loader_workers_yield_the_same_batches_as_the_main_process(splits, config):
    def load(workers):
        dataset = BatchDataset(LayoutSampler(splits, config), HostRenderer(splits.examples, config))
        return list(load_batches(dataset, SPECS, workers, CPU))

    expected = load(0)
    for _ in range(10):  # an inherited lock deadlocks only intermittently
        torch.testing.assert_close(load(2), expected, rtol=0, atol=0)


def test_batch_size_shrinks_above_the_default_input_size(splits, config):
    batches = [
        LayoutSampler(splits, config).sample_batch(BatchSpec(0, s, 0)) for s in (64, 128, 256)
    ]
    assert [len(batch.annotated_classes) for batch in batches] == [40, 10, 8]


def test_device_renderer_draws_the_same_frames_as_opencv(splits, config):
    config = config.model_copy(update={"size": 128})
    batch = LayoutSampler(splits, config).sample_batch(SPECS[2])
    actual = DeviceRenderer(splits.examples, config, CPU).render_on_device(batch).frames
    expected = HostRenderer(splits.examples, config).render_on_host(batch).frames
    # OpenCV also blends an image's outermost pixels with the padding.
    assert ((actual.int() - expected).abs() <= 3).float().mean() > 0.98
