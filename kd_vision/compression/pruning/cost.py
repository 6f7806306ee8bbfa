"""Estimates a network's parameters and compute. Timing would make runs non-reproducible."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from kd_vision.compression.pruning.channel_groups import ChannelGroup
from kd_vision.compression.pruning.surgery import forward_pre_hooks
from kd_vision.student.network import Student

# In multiply-adds of a dense INT8 convolution, fitted to ONNX Runtime's x86-64 profile.
DEPTHWISE_FACTOR = 10
COST_PER_OUTPUT = 30
INPUT_SIDE = 64


class Cost(NamedTuple):
    parameters: float
    compute: float  # of the convolutions, per input pixel


class CostModel:
    @torch.no_grad()
    def __init__(self, student: Student) -> None:
        self._student = student
        self._output_densities: dict[nn.Module, float] = {}  # outputs per channel and input pixel

        def hook(conv: nn.Module, x: Tensor) -> None:
            assert isinstance(conv, nn.Conv2d)
            self._output_densities[conv] = (x.shape[-1] / conv.stride[0] / INPUT_SIDE) ** 2

        training = student.training
        with forward_pre_hooks([m for m in student.modules() if isinstance(m, nn.Conv2d)], hook):
            student.eval().compute_head_features(
                torch.zeros(1, 3, INPUT_SIDE, INPUT_SIDE, device=student.sizes.device), 0
            )
        student.train(training)

    def _estimate_compute(self, conv: nn.Module, with_outputs: bool = True) -> float:
        assert isinstance(conv, nn.Conv2d)
        products = conv.weight.numel() * (DEPTHWISE_FACTOR if conv.groups > 1 else 1)
        return self._output_densities[conv] * (
            products + with_outputs * COST_PER_OUTPUT * conv.out_channels
        )

    def compute_total(self) -> Cost:
        parameters = sum(parameter.numel() for parameter in self._student.parameters())
        return Cost(parameters, round(sum(map(self._estimate_compute, self._output_densities))))

    def compute_per_channel(self, group: ChannelGroup) -> Cost:
        tensors = [axis.tensor for axis in group.all_axes]
        parameters = sum(t.numel() for t in tensors if isinstance(t, nn.Parameter))
        producers = {
            axis.module: None for axis in group.axes if axis.module in self._output_densities
        }
        compute = sum(map(self._estimate_compute, producers)) + sum(
            self._estimate_compute(r, False) for r in group.readers
        )
        return Cost(parameters / group.width, compute / group.width)
