"""Cross-layer equalization of the channels that share one INT8 activation range.

In a residual sum or after a depthwise layer, channel magnitudes can differ thirtyfold, and the
small ones would round to zero. Scaling a channel in its producers, and inversely in its consumers,
preserves the network's function.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from kd_vision.compression.pruning.channel_groups import trace_student
from kd_vision.compression.quantization.sensitivity import observe_gradients
from kd_vision.student.network import Student
from kd_vision.utils.array_types import Array

# Effective levels on each side of zero. Ranges exceed the mean peak, and GPTQ cancels weight noise.
ACTIVATION_LEVELS, WEIGHT_LEVELS = 100, 128
SOFT_MAX_ORDER = 8
OPTIMIZATION_STEPS = 40


class _Stream(NamedTuple):
    writers: list[nn.Conv2d]
    readers: list[nn.Conv2d]


def _find_streams(student: Student) -> list[_Stream]:
    """Find feature maps between convolutions that pass only through ReLUs and additions."""
    nodes, get_layer = trace_student(student)

    def is_scale_invariant(node: fx.Node) -> bool:
        return node.target is operator.add or isinstance(get_layer(node), nn.Identity | nn.ReLU)

    streams, visited = [], set[fx.Node]()
    for start in nodes:
        if not isinstance(get_layer(start), nn.Conv2d) or start in visited:
            continue
        members, readers = [start], []
        for node in members:  # the list grows during iteration
            neighbors = [
                *filter(is_scale_invariant, node.users),
                *node.all_input_nodes * is_scale_invariant(node),
            ]
            members += [other for other in neighbors if other not in members]
            readers += [get_layer(user) for user in node.users if not is_scale_invariant(user)]
        visited.update(members)
        writers = [get_layer(node) for node in members if not is_scale_invariant(node)]
        ends = [[m for m in item if isinstance(m, nn.Conv2d)] for item in (writers, readers)]
        if ends == [writers, readers]:
            streams.append(_Stream(*ends))
    return streams


class _Statistics(NamedTuple):
    """Of one tensor, per channel."""

    peaks: Tensor
    variances: Tensor
    sensitivities: Tensor  # the output error per unit of noise variance


def _measure_tensor(x: Tensor, gradient: Tensor) -> Tensor:
    squared = x.abs().amax((0, 2, 3)).square(), x.var((0, 2, 3)), gradient.square().sum((0, 2, 3))
    return torch.stack(squared)


@torch.no_grad()
def equalize_channels(student: Student, tensors: Sequence[Array]) -> None:
    """`tensors` are network inputs. `student` must have its batch norms fused."""
    streams = _find_streams(student)
    sums: dict[tuple[nn.Module, str], Any] = defaultdict(float)

    def add_statistics(layer: nn.Module, x: Tensor, y: Tensor, dx: Tensor, dy: Tensor) -> None:
        sums[layer, "input"] += _measure_tensor(x, dx)
        sums[layer, "output"] += _measure_tensor(y, dy)

    layers = {layer: None for stream in streams for part in stream for layer in part}
    observe_gradients(student, list(layers), tensors, add_statistics)
    statistics = {}
    for key, total in sums.items():
        squared_peaks, variances, sensitivities = (total / len(tensors)).double() + 1e-12
        statistics[key] = _Statistics(squared_peaks.sqrt(), variances, sensitivities)
    scales = [_optimize_scale(stream, statistics) for stream in streams]
    for (writers, readers), scale in zip(streams, scales, strict=True):
        for writer in writers:
            writer.weight *= scale[:, None, None, None]
            if writer.bias is not None:
                writer.bias *= scale
        for reader in readers:
            reader.weight /= scale.reshape(reader.groups, -1, 1, 1)


def _optimize_scale(
    stream: _Stream, statistics: dict[tuple[nn.Module, str], _Statistics]
) -> Tensor:
    """Return the channel scales that minimize the output error from rounding noise.

    A large scale coarsens the other channels' activations, and a small one the readers' weights.
    """

    def compute_error(scale: Tensor) -> Tensor:
        errors = []
        for reader in stream.readers:
            peaks, variances, sensitivities = statistics[reader, "input"]
            step = (peaks * scale).norm(SOFT_MAX_ORDER) / ACTIVATION_LEVELS
            errors.append(step**2 * (sensitivities / scale**2).sum())
            if reader.groups == 1:
                weights = reader.weight.detach().abs().amax((2, 3)) / scale + 1e-12
                steps = weights.norm(SOFT_MAX_ORDER, 1) / WEIGHT_LEVELS
                energy = (variances * scale**2).sum() * reader.weight[0, 0].numel()
                errors.append(energy * steps**2 @ statistics[reader, "output"].sensitivities)
        return torch.stack(errors).sum()

    log_scale = torch.zeros(stream.writers[0].out_channels, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Rprop([log_scale], 0.2, step_sizes=(1e-3, 0.5))
    with torch.enable_grad():
        for _ in range(OPTIMIZATION_STEPS):
            optimizer.zero_grad()
            penalty = 1e-3 * log_scale.square().mean()  # bounds the scales of unused channels
            (compute_error(log_scale.exp()).log() + penalty).backward()
            optimizer.step()
    return log_scale.detach().exp().float()
