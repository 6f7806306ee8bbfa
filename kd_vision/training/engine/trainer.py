"""The training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path

import torch

from kd_vision.student.weights import DENSE_FILE, save_weights
from kd_vision.training.config import DEFAULT_MINUTES, TrainerConfig
from kd_vision.training.dataset.batch import Batch, BatchSpec
from kd_vision.training.dataset.input_size import choose_crop_size
from kd_vision.training.dataset.layout import LayoutSampler
from kd_vision.training.dataset.loader import BatchDataset, choose_worker_count, load_batches
from kd_vision.training.dataset.renderers import create_renderer
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.engine import schedule
from kd_vision.training.engine.checkpoint import broadcast_state, save_checkpoint
from kd_vision.training.engine.cuda_graph import CudaGraphStepRunner
from kd_vision.training.engine.probe import run_probe
from kd_vision.training.engine.pruning_scheduler import PruningScheduler
from kd_vision.training.engine.state import TrainingState
from kd_vision.training.engine.step_runner import StepRunner
from kd_vision.training.engine.tensorboard_logger import TensorBoardLogger
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import create_progress_bar, log_heartbeat, log_info
from kd_vision.utils.errors import UserError

MAX_IDLE_SECONDS = 5
# Of the time budget, for one change of the structure. The rest of its time extends the run.
MAX_STRUCTURE_FRACTION = 0.005
LOG_INTERVAL_STEPS = 25
MAX_NON_FINITE_STEPS = 20
BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar}| {remaining} left{postfix}"


def _measure_seconds(function: Callable[[], None]) -> float:
    start, cpu_start = time.monotonic(), time.process_time()
    function()
    # A long call that used little CPU time was suspended, for example by Ctrl-Z.
    return min(time.monotonic() - start, max(MAX_IDLE_SECONDS, time.process_time() - cpu_start))


class Trainer:
    def __init__(
        self,
        state: TrainingState,
        splits: DatasetSplits,
        config: TrainerConfig,
        checkpoint_path: Path,
    ) -> None:
        """The dense weights and the TensorBoard logs are written beside `checkpoint_path`."""
        self.state, self._config, self._checkpoint_path = state, config, checkpoint_path
        if crop_size := choose_crop_size(splits, config.size):
            log_info(f"Training on {crop_size} px crops of the frames at size {config.size}.")
        renderer = create_renderer(splits.examples, config, state.device)
        self._dataset = BatchDataset(LayoutSampler(splits, config, crop_size), renderer)
        self._runner: StepRunner | None = None
        self._runner_size = 0  # of the progressive resizing
        self._global_batch_size = config.batch_size * distributed.get_world_size()
        sample_count = (config.epochs or 0) * len(splits.examples)
        self._total_steps = math.ceil(sample_count / self._global_batch_size)
        self._unlogged_losses: list[dict[str, float]] = []
        self._non_finite_steps = 0
        small_objects = splits.has_small_objects(config.size)
        probe = partial(run_probe, self._dataset, config)
        self._scheduler = PruningScheduler(
            config, small_objects, splits.has_only_large_objects(config.size), probe
        )
        if small_objects and self._scheduler.will_prune(state):
            log_info(
                f"Small objects: the median is {splits.compute_median_object_size(config.size):.0f}"
                f" px at size {config.size}, so the first three layers keep their channels, and "
                "each mixer keeps at least 64 states."
            )

    @log_heartbeat("Training")
    def run(self) -> TrainingState:
        """Train until the budget is spent, and return the final state. Its EMA is the result."""
        config, saved_at = self._config, time.monotonic()
        self.state = broadcast_state(self.state, config)
        device, logger = self.state.device, None
        worker_count = choose_worker_count(config.workers, device)
        with ExitStack() as stack:
            initial = min(self._get_fraction(), 1)
            bar = create_progress_bar("Training", total=1, initial=initial, bar_format=BAR_FORMAT)
            stack.enter_context(bar)
            batches = load_batches(self._dataset, self._iter_batch_specs(), worker_count, device)
            self._batch = next(stack.enter_context(closing(batches)))
            if distributed.is_main_process():
                logger = TensorBoardLogger(
                    self._checkpoint_path.parent, self.state.progress.step + 1
                )
                stack.callback(logger.close)
            while (fraction := self._get_fraction()) < 1:
                structure_seconds = _measure_seconds(partial(self._prepare_step, fraction))
                step_seconds = _measure_seconds(partial(self._run_step, fraction, batches))
                self._advance_clock(step_seconds, structure_seconds)
                if self.state.progress.step % LOG_INTERVAL_STEPS == 0:
                    bar.set_postfix_str(self._log_losses(logger), refresh=False)
                bar.update(min(self._get_fraction(), 1) - bar.n)
                if time.monotonic() - saved_at > config.checkpoint_seconds:
                    save_checkpoint(self.state, self._checkpoint_path)
                    saved_at = time.monotonic()
            if self._unlogged_losses:
                self._log_losses(logger)
        self._update_structure(1)  # a very short run may have skipped events
        save_checkpoint(self.state, self._checkpoint_path)
        return self.state

    def _get_fraction(self, step: int | None = None) -> float:
        """Return the spent fraction of the budget. Under `minutes`, `step` has no effect."""
        progress = self.state.progress
        if self._total_steps:
            return (progress.step if step is None else step) / self._total_steps
        return progress.seconds / 60 / (self._config.minutes or DEFAULT_MINUTES)

    def _iter_batch_specs(self) -> Iterator[BatchSpec]:
        config = self._config
        for step in count(self.state.progress.step):
            fraction = self._get_fraction(step)
            size = schedule.get_input_size(config, fraction)
            if config.large_size and (step + 1) % schedule.LARGE_SIZE_INTERVAL == 0:
                size = config.large_size
            sizes = schedule.get_router_sizes(config, fraction)
            yield BatchSpec(
                number=step * distributed.get_world_size() + distributed.get_rank(),
                size=sizes[step % len(sizes)] if len(sizes) > 1 else size,
                mosaic=config.mosaic if fraction < schedule.MOSAIC_END else 0,
                whole_frames=len(sizes) > 1,  # the per-size routers pool over the whole frame
            )

    def _advance_clock(self, step_seconds: float, structure_seconds: float) -> None:
        if not self._total_steps:
            budget_seconds = 60 * (self._config.minutes or DEFAULT_MINUTES)
            structure_seconds = min(structure_seconds, MAX_STRUCTURE_FRACTION * budget_seconds)
        elapsed = torch.tensor(step_seconds + structure_seconds, dtype=torch.float64)
        distributed.all_reduce_mean([elapsed])  # all processes prune and stop at the same step
        self.state.progress.step += 1
        self.state.progress.seconds += elapsed.item()

    def _update_structure(self, fraction: float) -> None:
        state, config = self.state, self._config
        dense_end = schedule.SPARSIFICATION_SPAN[0] if config.prune else 1
        if fraction >= dense_end and state.progress.is_dense and distributed.is_main_process():
            save_weights(state.ema.module, self._checkpoint_path.with_name(DENSE_FILE))
        sizes = schedule.get_router_sizes(config, fraction)
        if self._scheduler.apply_due_events(state, fraction, sizes):
            state.rebuild_optimizer_and_ema()
            self.state, self._runner = broadcast_state(state, config), None

    def _prepare_step(self, fraction: float) -> None:
        self._update_structure(fraction)
        state, config = self.state, self._config
        size = schedule.get_input_size(config, fraction)
        if self._runner is None or size != self._runner_size:
            is_cuda = state.device.type == "cuda"
            # Every other phase is too short to repay a compilation.
            is_main_phase = size == config.size and len(state.student.sizes) == 1
            compiles = config.compile and is_main_phase and not self._scheduler.has_events(state)
            runner_type = CudaGraphStepRunner if is_cuda else StepRunner
            self._runner = runner_type(state, self._dataset.renderer, config, compiles and is_cuda)
            self._runner_size = size
        self._runner.prepare_step(self._batch)

    def _run_step(self, fraction: float, batches: Iterator[Batch]) -> None:
        assert self._runner is not None
        prunes = self._scheduler.will_prune(self.state)
        learning_rate = schedule.get_learning_rate(self._config, fraction, prunes)
        result = self._runner.run_step(self._batch, learning_rate)
        self._batch = next(batches)  # while a GPU runs the step
        if result.skipped:
            self._skip_non_finite_step()
            return
        self._non_finite_steps = 0
        losses = zip(result.loss_names, result.losses.tolist(), strict=True)
        self._unlogged_losses.append(dict(losses))
        self.state.ema.update()

    def _skip_non_finite_step(self) -> None:
        self._non_finite_steps += 1
        if self._non_finite_steps >= MAX_NON_FINITE_STEPS:
            raise UserError(
                f"the gradient norm was non-finite for {MAX_NON_FINITE_STEPS} consecutive steps: "
                f"start a new run with a lower learning_rate than {self._config.learning_rate:g}"
            )
        # The forward pass may have made the running statistics non-finite.
        student, ema = self.state.student, self.state.ema.module
        torch._foreach_copy_(student.get_running_statistics(), ema.get_running_statistics())

    def _log_losses(self, logger: TensorBoardLogger | None) -> str:
        """Record the interval's mean losses, and return a summary for the progress bar."""
        progress, losses = self.state.progress, defaultdict[str, float](float)
        for row in self._unlogged_losses:  # fewer than the interval after a resume, and at the end
            for name, loss in row.items():
                losses[name] += loss / len(self._unlogged_losses)
        self._unlogged_losses = []
        progress.losses.append({"minutes": progress.seconds / 60, **losses})
        if logger:
            logger.log_losses(losses, progress.step)
        throughput = progress.step * self._global_batch_size / progress.seconds
        return f"loss {sum(losses.values()):.2f}, {throughput:.0f} images/s"
