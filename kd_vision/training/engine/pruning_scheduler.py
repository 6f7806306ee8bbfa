"""The owner of every structural change to the student: pruning, and the per-size routers."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from kd_vision.compression.pruning.channels import CHANNEL_STEP, prune_channels
from kd_vision.compression.pruning.cost import Cost
from kd_vision.compression.pruning.heads import (
    compute_head_entropies,
    freeze_heads,
    prune_heads,
    restore_frozen_heads,
    select_heads_to_prune,
)
from kd_vision.compression.pruning.refit import refit_early_layers
from kd_vision.compression.pruning.sparsify import sparsify, update_block_masks
from kd_vision.compression.stages import describe_stage
from kd_vision.runtime.provenance import CompressionStage
from kd_vision.student.backbone import STRIDES
from kd_vision.student.mixer import HEAD_STATES
from kd_vision.training.config import PruningConfig
from kd_vision.training.engine import schedule
from kd_vision.training.engine.state import TrainingState
from kd_vision.training.utils.progress import log_info

SPARSITY_STEP = 0.1
MIN_HEADS = 2
SMALL_OBJECT_STATES = 64
REFIT_STEPS_PER_STEP = 6
MAX_REFIT_STEPS = {"cpu": 3000, "cuda": 1000}  # one costs 1% of a training step, or 5% on a GPU

Event = Callable[[TrainingState], None]


class PruningScheduler:
    """`probe` runs a few batches through a state's student, and backward if gradients are on."""

    def __init__(
        self, config: PruningConfig, small_objects: bool, only_large_objects: bool, probe: Event
    ) -> None:
        self._prunes_level = config.prune and only_large_objects
        self._config, self._small_objects, self._probe = config, small_objects, probe
        step_count = math.ceil(config.sparsity / SPARSITY_STEP - 1e-9)
        sparsify_at = np.linspace(*schedule.SPARSIFICATION_SPAN, step_count, endpoint=False)
        prune_at = np.linspace(*schedule.CHANNEL_PRUNING_SPAN, schedule.CHANNEL_PRUNING_ROUNDS)
        # A checkpoint stores the number of completed events, so their order is part of its format.
        self._events: list[tuple[float, Event]] = [
            *((at, partial(self._sparsify, i)) for i, at in enumerate(sparsify_at, 1)),
            (schedule.HEAD_PRUNING_SPAN[0], self._freeze_heads),
            (schedule.HEAD_PRUNING_SPAN[1], self._prune_heads),
            *((at, partial(self._prune_channels, i)) for i, at in enumerate(prune_at, 1)),
        ]

    def will_prune(self, state: TrainingState) -> bool:
        return self._config.prune and not state.progress.began_pruned

    def has_events(self, state: TrainingState) -> bool:
        """Whether some pruning is still to come."""
        return self.will_prune(state) and state.progress.events_done < len(self._events)

    def apply_due_events(self, state: TrainingState, fraction: float, sizes: Sequence[int]) -> bool:
        """Call before each step, with the completed `fraction` and the current router `sizes`.

        Returns whether parameters changed, so that the optimizer and the EMA must be rebuilt.
        """
        student, progress, changed = state.student, state.progress, False
        # Dense weights keep every level, since other runs start from them.
        is_first_pruned_step = progress.began_pruned and progress.step == 0
        if self._prunes_level and is_first_pruned_step and student.strides == STRIDES:
            _prune_finest_level(state)
            changed = True
        for due_fraction, event in self._events[progress.events_done :]:
            if due_fraction > fraction or not self.will_prune(state):
                break
            event(state)
            progress.events_done += 1
            changed = True
        if progress.frozen:
            output_scale = 1 - schedule.get_span_fraction(schedule.HEAD_PRUNING_SPAN, fraction)
            restore_frozen_heads(student, progress.frozen, output_scale)
        if student.sizes.tolist() != sizes:
            if not changed:  # otherwise the EMA still has the previous shapes
                student.load_state_dict(state.ema.module.state_dict())
            student.set_input_sizes(sizes)
            update_block_masks(student, sparse=not progress.is_dense)
            changed = True
        if self._config.prune and fraction >= (schedule.PER_SIZE_START + 1) / 2:
            # The entries that 16 x 16 blocks gained have trained long enough to be ranked.
            for model in (student, state.ema.module):
                sparsify(model, self._config.sparsity)
        return changed

    def _sparsify(self, step_number: int, state: TrainingState) -> None:
        sparsify(state.student, min(step_number * SPARSITY_STEP, self._config.sparsity))

    def _freeze_heads(self, state: TrainingState) -> None:
        _record_stage(state, "sparse state matrices")
        with torch.no_grad():
            entropies = compute_head_entropies(state.student, partial(self._probe, state))
        min_heads = SMALL_OBJECT_STATES // HEAD_STATES if self._small_objects else MIN_HEADS
        heads = [select_heads_to_prune(entropy, min_heads) for entropy in entropies]
        state.progress.frozen = freeze_heads(state.student, heads)

    def _prune_heads(self, state: TrainingState) -> None:
        prune_heads(state.student, state.progress.frozen)
        update_block_masks(state.student, sparse=True)  # 16 x 16 blocks now pair other heads
        state.progress.frozen = []
        heads = _record_stage(state, "heads pruned")["heads"]
        log_info(f"Heads left at strides 8, 16 and 32: {heads}")

    def _prune_channels(self, round_number: int, state: TrainingState) -> None:
        config, dense, latest = self._config, state.progress.stages[0], state.progress.stages[-1]
        # The first rounds prune most, which leaves the most training time for recovery.
        fraction = 1 - (1 - round_number / schedule.CHANNEL_PRUNING_ROUNDS) ** 1.5
        widths = [
            max(1, round(width * (1 - fraction * (1 - kept)) / CHANNEL_STEP)) * CHANNEL_STEP
            for width, kept in zip(dense["channels"], config.channels_kept, strict=True)
        ]
        budget = Cost(
            fraction * config.parameters_kept * dense["parameters"]
            + (1 - fraction) * latest["parameters"],
            fraction * config.work_kept * dense["work"] + (1 - fraction) * latest["work"],
        )
        steps = min(MAX_REFIT_STEPS[state.device.type], REFIT_STEPS_PER_STEP * state.progress.step)
        with refit_early_layers(state.student, steps):
            probe = partial(self._probe, state)
            prune_channels(state.student, widths, budget, self._small_objects, probe)
        if round_number == schedule.CHANNEL_PRUNING_ROUNDS:
            remaining = _record_stage(state, "channels pruned")["parameters"]
            log_info(f"Parameters left: {remaining:,} of {dense['parameters']:,}")


def _prune_finest_level(state: TrainingState) -> None:
    state.student.remove_finest_level()
    _record_stage(state, f"stride {STRIDES[0]} pruned")
    log_info(
        f"The objects are too large for the level at stride {STRIDES[0]}, so it is pruned. "
        "--init shipped-pruned --no-prune keeps it."
    )


def _record_stage(state: TrainingState, name: str) -> CompressionStage:
    state.progress.stages.append(describe_stage(name, state.student))
    return state.progress.stages[-1]
