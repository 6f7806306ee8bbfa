"""The mutable state of a training run."""

from dataclasses import dataclass, field

import torch

from kd_vision.compression.pruning.heads import FrozenHeads
from kd_vision.runtime.provenance import CompressionStage
from kd_vision.student.network import Student
from kd_vision.training.config import OptimizerConfig
from kd_vision.training.engine.ema import ModelEma
from kd_vision.training.engine.optimizer import create_optimizer, list_parameters
from kd_vision.training.losses.projections import Projections
from kd_vision.training.utils.device import select_device


@dataclass
class TrainingProgress:
    """The plain data of the state. The field names are part of the run format."""

    new_classes: bool = False  # the initial weights had classes, and none of this run's
    began_pruned: bool = False
    step: int = 0
    seconds: float = 0.0
    events_done: int = 0  # of the pruning scheduler
    frozen: FrozenHeads = field(default_factory=list)
    stages: list[CompressionStage] = field(default_factory=list)
    losses: list[dict[str, float]] = field(default_factory=list)  # a row per logging interval

    @property
    def is_dense(self) -> bool:
        return not (self.began_pruned or self.events_done)


class TrainingState:
    """The student, and the objects that hold references to its tensors."""

    def __init__(
        self,
        student: Student,
        projections: Projections,
        progress: TrainingProgress,
        config: OptimizerConfig,
    ) -> None:
        self.device = select_device()
        self.student, self.projections = student, projections.to(self.device)
        self.progress, self._config = progress, config
        self._build()

    def rebuild_optimizer_and_ema(self) -> None:
        """Call after replacing tensors. The others keep their momentum, and the EMA restarts."""
        previous = self.optimizer.state
        self._build()
        parameters = list_parameters(self.optimizer)
        self.optimizer.state.update({p: previous[p] for p in parameters if p in previous})

    def _build(self) -> None:
        student = self.student
        student.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # With several input sizes, the shared layers are frozen, batch norm statistics included.
        student.train(len(student.sizes) == 1).zero_grad()
        self.optimizer = create_optimizer(
            student, self.projections, self._config, self.progress.new_classes
        )
        self.ema = ModelEma(student)
