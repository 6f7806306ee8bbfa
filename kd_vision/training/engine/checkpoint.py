"""Serializes a training state, to a file or to the other processes.

This module maps attribute names to the keys of run format 1.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from kd_vision.student.weights import (
    FORMAT_VERSION,
    describe_student,
    get_format_version,
    get_stored_state,
    rebuild_student,
)
from kd_vision.training.config import OptimizerConfig
from kd_vision.training.engine.state import TrainingProgress, TrainingState
from kd_vision.training.losses.projections import Projections
from kd_vision.training.utils import distributed
from kd_vision.training.utils.device import select_device
from kd_vision.utils.atomic import write_atomically
from kd_vision.utils.errors import UserError, get_first_line
from kd_vision.utils.format_version import check_format_version

STORED_PROJECTION_NAMES = {"to_object_features": "to_objects", "to_feature_map": "to_map"}


def save_checkpoint(state: TrainingState, path: Path) -> None:
    """Only the main process writes."""
    if distributed.is_main_process():
        write_atomically(path, _serialize_state(state))


def load_checkpoint(path: Path, config: OptimizerConfig) -> TrainingState:
    try:
        content = torch.load(path, select_device(), weights_only=True)
    except (RuntimeError, pickle.UnpicklingError, EOFError) as error:
        raise UserError(f"the checkpoint {path} is corrupt: {get_first_line(error)}") from error
    check_format_version(f"the checkpoint {path}", content["format_version"], FORMAT_VERSION)
    return _restore_state(content, config)


def broadcast_state(state: TrainingState, config: OptimizerConfig) -> TrainingState:
    """Return the main process's state in every process: they may have pruned differently."""
    if distributed.get_world_size() == 1:
        return state
    content = io.BytesIO(distributed.broadcast_object(_serialize_state(state)))
    return _restore_state(torch.load(content, state.device, weights_only=True), config)


def _get_stored_projections(projections: Projections) -> dict[str, torch.Tensor]:
    return {
        f"{stored_name}.{key}": tensor
        for name, stored_name in STORED_PROJECTION_NAMES.items()
        for key, tensor in projections.get_submodule(name).state_dict().items()
    }


def _describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    content = optimizer.state_dict()
    for group in content["param_groups"]:
        group.update(share=group.pop("lr_scale"), lr=float(group["lr"]))
    return content


def _serialize_state(state: TrainingState) -> bytes:
    content = {
        "format_version": get_format_version(state.student),
        "description": describe_student(state.student),
        "record": vars(state.progress) | {"averaged_steps": state.ema.update_count},
        "student": get_stored_state(state.student),
        "average": get_stored_state(state.ema.module),
        "projection": _get_stored_projections(state.projections),
        "optimiser": _describe_optimizer(state.optimizer),
    }
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def _restore_state(content: dict[str, Any], config: OptimizerConfig) -> TrainingState:
    progress = dict(content["record"])
    ema_update_count = progress.pop("averaged_steps")
    teacher_width, student_width = content["projection"]["to_objects.weight"].shape
    state = TrainingState(
        rebuild_student(content["description"], content["student"]),
        Projections(student_width, teacher_width),
        TrainingProgress(**progress),
        config,
    )
    for tensors, stored in (
        (get_stored_state(state.ema.module), content["average"]),
        (_get_stored_projections(state.projections), content["projection"]),
    ):
        for key, tensor in tensors.items():
            tensor.copy_(stored[key])
    state.ema.update_count = ema_update_count
    # The groups follow from the settings and the device, so the stored ones are not read.
    initial = state.optimizer.state_dict()
    state.optimizer.load_state_dict(
        initial | {"state": initial["state"] | content["optimiser"]["state"]}
    )
    return state
