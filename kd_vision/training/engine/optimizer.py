"""Builds the optimizer, with a learning rate scale per parameter group."""

import torch
from torch import nn
from torch.optim import Optimizer

from kd_vision.student.backbone import get_early_layers
from kd_vision.student.network import Student
from kd_vision.training.config import OptimizerConfig
from kd_vision.training.engine.muon import MuonAdamW

MOMENTUM = 0.9
# Logits start at -7. At the base learning rate, a short run ends before they have converged.
CLASSIFIER_LR_SCALE = 5.0
# A mixer's output sums over all its states, so an update changes it more than other layers.
MIXER_OUTPUT_LR_SCALE = 0.1
# Up to stride 8, and after it. Pretrained features transfer less when all classes are new.
BACKBONE_LR_SCALES, NEW_CLASSES_BACKBONE_LR_SCALES = (0.0, 0.16), (0.3, 0.7)


def create_optimizer(
    student: Student, projections: nn.Module, config: OptimizerConfig, new_classes: bool
) -> Optimizer:
    """Create the optimizer, and freeze the parameters whose learning rate scale is 0.

    A checkpoint stores optimizer state by position, so the order of the groups and of their
    parameters is part of the run format.
    """
    device = student.sizes.device
    matrices = _find_weight_matrices(student) if config.optimiser == "muon" else set()
    groups: dict[tuple[float, bool, bool], list[nn.Parameter]] = {}
    for parameter, lr_scale in _get_lr_scales(student, projections, config, new_classes).items():
        parameter.requires_grad_(lr_scale > 0)
        if parameter.requires_grad:
            key = lr_scale, parameter.ndim == 4, parameter in matrices
            groups.setdefault(key, []).append(parameter)
    param_groups = [
        {
            "params": parameters,
            "lr": torch.zeros((), device=device),  # a tensor, which a CUDA graph reads anew
            "lr_scale": lr_scale,
            "orthogonalize": is_matrix,
            "weight_decay": config.weight_decay if is_kernel else 0.0,
        }
        for (lr_scale, is_kernel, is_matrix), parameters in groups.items()
    ]
    if config.optimiser == "sgd":
        optimizer = torch.optim.SGD(param_groups, momentum=MOMENTUM, nesterov=True, fused=True)
        # If the first step were skipped, the fused kernel would leave these uninitialized.
        for tensor in list_parameters(optimizer):
            optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
        return optimizer
    optimizer_type = MuonAdamW if config.optimiser == "muon" else torch.optim.AdamW
    capturable = device.type == "cuda"
    return optimizer_type(param_groups, betas=(MOMENTUM, 0.99), fused=True, capturable=capturable)


def list_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _find_weight_matrices(student: Student) -> set[torch.Tensor]:
    """Return the weights of the hidden layers that mix channels."""
    layers = [*student.backbone.modules(), *student.neck.modules()]
    stem = get_early_layers(student.backbone)[0]
    return {
        layer.weight
        for layer in layers
        if isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1
    } - {stem.weight}


def _get_lr_scales(
    student: Student, projections: nn.Module, config: OptimizerConfig, new_classes: bool
) -> dict[nn.Parameter, float]:
    early, late = NEW_CLASSES_BACKBONE_LR_SCALES if new_classes else BACKBONE_LR_SCALES
    early = early if config.early_rate is None else config.early_rate
    late = late if config.trunk_rate is None else config.trunk_rate
    scales = dict.fromkeys([*student.parameters(), *projections.parameters()], 1.0)
    scales |= dict.fromkeys(student.backbone.parameters(), late)
    for layer in get_early_layers(student.backbone):
        scales |= dict.fromkeys(layer.parameters(), early)
    for level in student.levels:
        scales |= dict.fromkeys(level.mixer.out.parameters(), MIXER_OUTPUT_LR_SCALE)
    scales |= dict.fromkeys(student.classifier.parameters(), CLASSIFIER_LR_SCALE)
    if len(student.sizes) == 1:
        return scales
    per_size = {p for module in student.get_per_size_modules() for p in module.parameters()}
    return {p: scale if p in per_size else 0.0 for p, scale in scales.items()}
