"""Depthwise convolutions whose backward pass stays on oneDNN's fast kernels.

On a CPU, oneDNN has no fast weight gradient for kernels wider than 3, and in bfloat16 no fast input
gradient for a stride of 2. With the default kernels, those layers take 40% of a training step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), stride, (gradient,) = ctx.saved_tensors, ctx.stride, gradients
        channels, _, size, _ = weight.shape
        pad = size // 2
        dilated = gradient
        if stride > 1:
            dilated = torch.zeros_like(x)
            dilated[:, :, ::stride, ::stride] = gradient
        input_gradient = conv2d_input(x.shape, weight, dilated, 1, pad, 1, channels)

        def compute_weight_gradient(shift: int) -> Tensor:
            shifted = functional.pad(x, (1 - shift, 1 + shift)) if shift else x
            padding = (pad, 0 if shift else 1)
            columns: Tensor = conv2d_weight(
                shifted, (channels, 1, size, 3), gradient, stride, padding, 1, channels
            )
            return columns

        if size == 3:
            return input_gradient, compute_weight_gradient(0), None
        return (
            input_gradient,
            torch.cat([compute_weight_gradient(-1), compute_weight_gradient(1)[..., 1:]], -1),
            None,
        )


class _DepthwiseConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and self.training and self.bias is None):
            return super().forward(input)
        output: Tensor = _Depthwise.apply(input, self.weight.to(input.dtype), self.stride[0])
        return output


def replace_depthwise_convolutions(model: nn.Module) -> None:
    for conv in model.modules():
        if type(conv) is nn.Conv2d and conv.groups == conv.in_channels == conv.out_channels:
            geometry = (conv.kernel_size[0], conv.padding[0], conv.stride[0], conv.dilation[0])
            if geometry in ((5, 2, 1, 1), (5, 2, 2, 1), (3, 1, 2, 1)):
                conv.__class__ = _DepthwiseConv
