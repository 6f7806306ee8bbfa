"""Error-compensated weight rounding, as in GPTQ (Frantar et al., 2022).

The 7-bit weights are rounded one input at a time, and the remaining inputs' weights compensate for
each error on calibration data.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kd_vision.compression.quantization.sensitivity import observe_gradients
from kd_vision.student.network import Student
from kd_vision.utils.array_types import Array

LEVELS = 64  # on each side of zero: the quantizer's reduced range
PATCH_COUNT = 12_000  # per layer
DAMPING = 0.003


def get_quantized_layers(student: Student) -> list[nn.Conv2d | nn.Linear]:
    convolutions = [module for module in student.modules() if isinstance(module, nn.Conv2d)]
    return [*convolutions, student.classifier, student.regressor]


@torch.no_grad()
def round_weights(student: Student, tensors: Sequence[Array]) -> Student:
    """Return a copy whose weights lie on the INT8 grid. `tensors` are network inputs.

    `student` must have its batch norms fused.
    """
    student = copy.deepcopy(student)
    layers = get_quantized_layers(student)
    moments: dict[nn.Module, Any] = defaultdict(float)
    generator = torch.Generator().manual_seed(0)

    def add_moments(layer: nn.Module, x: Tensor, _y: Tensor, _dx: Tensor, gradient: Tensor) -> None:
        # Most positions are background, so sample them by their effect on the detections.
        importance = gradient.square().sum(1).flatten() + 1e-20
        samples = torch.multinomial(
            importance, PATCH_COUNT // len(tensors), True, generator=generator
        )
        positions, counts = samples.unique(return_counts=True)
        patches = _extract_patches(layer, x, positions, gradient.shape[-1])
        patches = functional.pad(patches, (0, 0, 0, 1), value=1).double()  # 1 is the bias's input
        moments[layer] += (patches * (counts * importance.sum().double())) @ patches.mT

    observe_gradients(student, layers, tensors, add_moments)
    for layer in layers:
        normalized = moments[layer] / moments[layer][0, -1, -1]
        mean = normalized[:, :-1, -1:]
        weight = layer.weight.reshape(len(mean), -1, mean.shape[1])
        rounded = round_rows(weight, normalized[:, :-1, :-1] - mean @ mean.mT)
        # The bias has 32 bits, and absorbs the mean error.
        correction = ((weight - rounded) @ mean.float()).flatten()
        layer.bias = nn.Parameter(correction if layer.bias is None else layer.bias + correction)
        layer.weight.copy_(rounded.reshape(layer.weight.shape))
    return student


def _extract_patches(layer: nn.Module, x: Tensor, positions: Tensor, output_width: int) -> Tensor:
    """Return the layer's inputs at these output positions, as (groups, inputs, positions)."""
    if not isinstance(layer, nn.Conv2d):
        return x[positions].T[None]
    assert not isinstance(layer.padding, str)
    size, stride = layer.kernel_size[0], layer.stride[0]
    padded = functional.pad(x[0], layer.padding[::-1] * 2)
    windows = padded.unfold(1, size, stride).unfold(2, size, stride)
    patches = windows[:, positions // output_width, positions % output_width]
    return patches.permute(0, 2, 3, 1).reshape(layer.groups, -1, len(positions))


def round_rows(weight: Tensor, moments: Tensor) -> Tensor:
    """`weight` is (groups, outputs, inputs), and `moments` its inputs' (groups, inputs, inputs)."""
    # Inputs with a high variance go first, when the most weights can still compensate.
    order = moments.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True)
    weight, moments = weight[..., order].double(), moments[:, order][..., order].double()
    largest = weight.abs().amax(-1, keepdim=True).clamp(min=1e-12)
    levels = weight / largest * LEVELS
    # The quantizer derives a row's scale from its largest weight, which must not change.
    pinned = torch.where(weight.abs() == largest, levels, torch.nan)
    energy = moments.diagonal(dim1=1, dim2=2)
    damping = DAMPING * (energy + 0.01 * energy.mean(1, keepdim=True)) + 1e-9
    factor = torch.linalg.cholesky((moments + damping.diag_embed()).inverse(), upper=True)
    for i in range(weight.shape[-1]):
        column = levels[..., i]
        quantized = torch.where(pinned[..., i].isnan(), column.round(), pinned[..., i])
        error = (column - quantized.clamp(-LEVELS, LEVELS)) / factor[:, i, i, None]
        levels[..., i:] -= error[..., None] * factor[:, None, i, i:]
    return (levels.round() * largest / LEVELS)[..., order.argsort()].float()
