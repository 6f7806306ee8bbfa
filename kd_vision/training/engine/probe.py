"""Batches without an optimizer step, on which pruning measures entropy and channel importance."""

import torch

from kd_vision.training.config import TrainerConfig
from kd_vision.training.dataset.batch import BatchSpec, map_tensors
from kd_vision.training.dataset.loader import BatchDataset
from kd_vision.training.engine.state import TrainingState
from kd_vision.training.engine.step_runner import predict_frames
from kd_vision.training.losses.criterion import LossSettings, compute_losses
from kd_vision.training.utils.device import has_fast_bfloat16

BATCH_COUNT = 6
STEPS_PER_BATCH = 10  # under a time budget, a probe gets a batch per this many completed steps
FIRST_BATCH_NUMBER = 2**31  # above any batch number that a run trains on


def run_probe(dataset: BatchDataset, config: TrainerConfig, state: TrainingState) -> None:
    """Run forward passes, and backward passes down to the pixels if gradients are enabled."""
    first_number = FIRST_BATCH_NUMBER + state.progress.events_done * BATCH_COUNT
    affordable_count = BATCH_COUNT if config.epochs else state.progress.step // STEPS_PER_BATCH
    settings = LossSettings.from_config(config, state.device)
    for number in range(first_number, first_number + min(max(affordable_count, 1), BATCH_COUNT)):
        batch = dataset[BatchSpec(number, config.size, mosaic=0)]
        batch = dataset.renderer.render_on_device(map_tensors(lambda t: t.to(state.device), batch))
        assert batch.frames is not None
        prediction = predict_frames(
            state.student, batch.frames, 0, has_fast_bfloat16(state.device), input_gradients=True
        )
        terms = compute_losses(prediction, batch, state.projections, settings)
        if torch.is_grad_enabled():
            torch.stack(list(terms.values())).sum().backward()
