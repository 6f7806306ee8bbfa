from types import SimpleNamespace

import numpy as np
from support import build_splits, write_coco

from kd_vision import Detector
from kd_vision.student.weights import load_weights
from kd_vision.training.config import TrainConfig
from kd_vision.training.engine import trainer
from kd_vision.training.engine.checkpoint import load_checkpoint
from kd_vision.training.engine.model_factory import create_state, load_initial_student
from kd_vision.training.train_pipeline import train_detector


def test_pruning_leaves_a_short_time_budget_to_the_training_steps(shapes, tmp_path, monkeypatch):
    """The simulated clock advances by one second for each batch, of a step or of a probe."""
    config = TrainConfig(
        data=[shapes[0]], output=tmp_path, teacher="none", init="shipped-dense",
        size=64, batch_size=2, minutes=12 / 60, checkpoint_seconds=1e6,
    )  # fmt: skip
    batch_numbers, sample_batch = [], trainer.LayoutSampler.sample_batch

    def count_batch(sampler, spec):
        batch_numbers.append(spec.number)
        return sample_batch(sampler, spec)

    clock = SimpleNamespace(monotonic=batch_numbers.__len__, process_time=batch_numbers.__len__)
    monkeypatch.setattr(trainer.LayoutSampler, "sample_batch", count_batch)
    monkeypatch.setattr(trainer, "time", clock)
    splits = build_splits(config)
    state = create_state(load_initial_student(config), splits, config)
    progress = trainer.Trainer(state, splits, config, tmp_path / "checkpoint.pt").run().progress
    assert progress.stages[-1]["stage"] == "channels pruned"
    assert progress.step == 12
    # One batch is prefetched, one probes the heads, and one each round of channels.
    assert len(batch_numbers) == 12 + 1 + 1 + 5


def test_run_on_large_objects_prunes_the_finest_level_and_still_detects_them(tmp_path):
    images = {}
    for index in range(8):
        pixels, (x, y) = np.zeros((128, 128, 3), np.uint8), (8 + 5 * index, 44 - 4 * index)
        pixels[y : y + 70, x : x + 70] = 255
        images[f"{index}.png"] = pixels, [(0, (x, y, x + 70, y + 70), False)]
    config = TrainConfig(
        data=[write_coco(tmp_path, images, ["square"])], output=tmp_path / "run", teacher="none",
        size=128, sizes=[128], batch_size=4, epochs=20, calibration_images=2, int8_loss=100,
    )  # fmt: skip
    info = train_detector(config).info
    assert [len(stage["heads"]) for stage in info.origin["stages"]] == [3, 3, 2, 2]
    assert load_weights(config.output / "final.safetensors").strides == (16, 32)
    assert load_checkpoint(config.output / "checkpoint.pt", config).student.strides == (16, 32)
    detections = Detector(config.output)(pixels)
    np.testing.assert_allclose(detections.boxes[0], (x, y, x + 70, y + 70), atol=8)
