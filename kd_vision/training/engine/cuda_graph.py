"""Replays a step as one CUDA graph: the network is so small that kernel launches would dominate."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kd_vision.training.config import LossConfig
from kd_vision.training.dataset.batch import Batch, map_tensors
from kd_vision.training.dataset.renderers import Renderer
from kd_vision.training.engine.state import TrainingState
from kd_vision.training.engine.step_runner import StepResult, StepRunner
from kd_vision.training.utils import distributed

MIN_ROW_CAPACITY = 256
ROW_CAPACITY_MARGIN = 1.4
WARMUP_STEPS = 2  # they compile, select cuDNN's kernels and create the optimizer's state


class StaticBatch:
    """Tensors at fixed addresses for batches of one shape. The tables have spare rows."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        def allocate_rows(column: Tensor) -> Tensor:
            row_count = max(ROW_CAPACITY_MARGIN * len(column), MIN_ROW_CAPACITY)
            shape = 2 ** math.ceil(math.log2(row_count)), *column.shape[1:]
            return column.new_zeros(shape, device=device)

        self.batch = map_tensors(partial(torch.empty_like, device=device), batch)._replace(
            positives=map_tensors(allocate_rows, batch.positives),
            ignored=map_tensors(allocate_rows, batch.ignored),
            teacher_targets=map_tensors(allocate_rows, batch.teacher_targets),
        )
        self.load_batch(batch)

    def has_capacity(self, batch: Batch) -> bool:
        pairs = (batch.positives, self.batch.positives), (batch.ignored, self.batch.ignored)
        return all(len(table.valid) <= len(static.valid) for table, static in pairs)

    def load_batch(self, batch: Batch) -> None:
        """The spare rows keep earlier values, and are marked as invalid."""
        self.batch.positives.valid.zero_()
        self.batch.ignored.valid.zero_()
        map_tensors(lambda static, new: static[: len(new)].copy_(new, True), self.batch, batch)


class CudaGraphStepRunner(StepRunner):
    """With several processes, the graph ends before the gradients are averaged."""

    def __init__(
        self, state: TrainingState, renderer: Renderer, config: LossConfig, compiles: bool = False
    ) -> None:
        super().__init__(state, renderer, config, compiles)
        self._graphs: dict[tuple[int, ...], tuple[StaticBatch, Callable[[], StepResult]]] = {}
        # Steps never overlap, so the graphs of all shapes share their memory.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._autotunes = compiles  # it takes seconds per shape

    def prepare_step(self, batch: Batch) -> None:
        entry = self._graphs.get(_get_shape(batch))
        if entry is None or not entry[0].has_capacity(batch):
            static = StaticBatch(batch, self._state.device)
            torch.backends.cudnn.benchmark = self._autotunes
            self._graphs[_get_shape(batch)] = static, self._capture_step(static.batch)
            torch.backends.cudnn.benchmark = False

    def _run_step(self, batch: Batch) -> StepResult:
        self.prepare_step(batch)
        static, replay = self._graphs[_get_shape(batch)]
        static.load_batch(batch)
        return replay()

    def _capture_step(self, batch: Batch) -> Callable[[], StepResult]:
        size_index, graph = self._get_size_index(batch), torch.cuda.CUDAGraph()
        includes_update = distributed.get_world_size() == 1
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for _ in range(WARMUP_STEPS):
                self._compute_gradients(batch, size_index)
                if includes_update:
                    self._apply_gradients(dry_run=True)
        # The capture mode is thread-local, because the loader's thread keeps pinning memory.
        with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            names, losses = self._compute_gradients(batch, size_index)
            skipped = self._apply_gradients() if includes_update else None
        gradients = [parameter.grad for parameter in self._parameters]

        def replay() -> StepResult:
            graph.replay()
            if skipped is not None:
                return StepResult(names, losses, skipped)
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
            return StepResult(names, losses, self._apply_gradients())

        return replay


def _get_shape(batch: Batch) -> tuple[int, ...]:
    return len(batch.annotated_classes), batch.layout.width, batch.layout.height
