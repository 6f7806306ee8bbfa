"""A training step: rendering, the forward and backward pass, and the optimizer's update."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from kd_vision.student.backbone import normalize_frames
from kd_vision.student.network import Prediction, Student
from kd_vision.training.config import LossConfig
from kd_vision.training.dataset.batch import Batch, map_tensors
from kd_vision.training.dataset.renderers import Renderer
from kd_vision.training.engine.optimizer import list_parameters
from kd_vision.training.engine.state import TrainingState
from kd_vision.training.losses.criterion import LossSettings, compute_losses
from kd_vision.training.utils import distributed
from kd_vision.training.utils.device import has_fast_bfloat16

MAX_GRADIENT_NORM = 10.0

Function = TypeVar("Function", bound=Callable[..., Any])


class StepResult(NamedTuple):
    """On a GPU, reading a tensor waits for the step."""

    loss_names: list[str]
    losses: Tensor
    skipped: Tensor  # 1 if the gradient was non-finite, so that no parameter changed


def predict_frames(
    student: Student, frames: Tensor, size_index: int, bfloat16: bool, input_gradients: bool = False
) -> Prediction:
    pixels = normalize_frames(frames, torch.bfloat16 if bfloat16 else torch.float32)
    if input_gradients:
        pixels.requires_grad_()
    with torch.autocast(frames.device.type, torch.bfloat16, bfloat16, cache_enabled=False):
        prediction: Prediction = student(pixels, size_index)
    return prediction


class StepRunner:
    """No step reads a tensor on the host. Valid until the student's tensors are replaced."""

    def __init__(
        self, state: TrainingState, renderer: Renderer, config: LossConfig, compiles: bool = False
    ) -> None:
        def wrap(function: Function) -> Function:
            return cast(Function, torch.compile(function, dynamic=False)) if compiles else function

        self._state, self._parameters = state, list_parameters(state.optimizer)
        self._render, self._predict = wrap(renderer.render_on_device), wrap(predict_frames)
        self._compute_losses = wrap(compute_losses)
        self._settings = LossSettings.from_config(config, state.device)
        self._bfloat16 = has_fast_bfloat16(state.device)

    def prepare_step(self, batch: Batch) -> None:
        """Do the one-time work for the batch's shape, which the time budget should not count."""

    def run_step(self, batch: Batch, learning_rate: float) -> StepResult:
        for group in self._state.optimizer.param_groups:
            group["lr"].fill_(group["lr_scale"] * learning_rate)
        return self._run_step(batch)

    def _run_step(self, batch: Batch) -> StepResult:
        batch = map_tensors(lambda tensor: tensor.to(self._state.device), batch)
        names, losses = self._compute_gradients(batch, self._get_size_index(batch))
        return StepResult(names, losses, self._apply_gradients())

    def _get_size_index(self, batch: Batch) -> int:
        long_side = max(batch.layout.width, batch.layout.height)
        return int(self._state.student.find_nearest_size(long_side))

    def _compute_gradients(self, batch: Batch, size_index: int) -> tuple[list[str], Tensor]:
        """Return the names and values of the loss terms."""
        state, batch = self._state, self._render(batch)
        assert batch.frames is not None
        prediction = self._predict(state.student, batch.frames, size_index, self._bfloat16)
        terms = self._compute_losses(prediction, batch, state.projections, self._settings)
        losses = torch.stack(list(terms.values()))
        state.optimizer.zero_grad()
        torch.autograd.backward(losses.sum())
        return list(terms), losses.detach()

    def _apply_gradients(self, dry_run: bool = False) -> Tensor:
        """Return a StepResult's `skipped`."""
        state = self._state
        if distributed.get_world_size() > 1:  # DistributedDataParallel breaks on pruning
            gradients = [p.grad for p in self._parameters if p.grad is not None]
            distributed.all_reduce_mean([*state.student.get_running_statistics(), *gradients])
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        skipped = (~norm.isfinite() | dry_run).float()
        # Fused optimizers read this attribute on the device, as they do for a GradScaler.
        state.optimizer.found_inf = skipped  # type: ignore[attr-defined]
        state.optimizer.step()
        return skipped
