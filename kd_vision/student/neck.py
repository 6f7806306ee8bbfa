"""One level of the feature pyramid, and the layers that it is built from."""

import torch
from torch import Tensor, nn

from kd_vision.student.architecture import Architecture
from kd_vision.student.backbone import create_bounded_relu
from kd_vision.student.mixer import Mixer
from kd_vision.student.router import Router

KERNEL_SIZES = (3, 5, 5)  # per level: deep levels are cheap, and need a wider receptive field


def _create_pointwise(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)]


def _create_near_identity(inputs: int, outputs: int) -> list[nn.Module]:
    """Initialize near the identity, so that the pretrained features reach the head intact."""
    conv, norm = _create_pointwise(inputs, outputs)
    with torch.no_grad():
        conv.get_parameter("weight").mul_(0.2)[:, :, 0, 0] += 0.6 * torch.eye(outputs, inputs)
    return [conv, norm]


def _create_depthwise(channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    center = kernel_size // 2
    conv = nn.Conv2d(channels, channels, kernel_size, stride, center, groups=channels, bias=False)
    with torch.no_grad():  # also near the identity
        conv.weight.mul_(0.15)[:, :, center, center] += 0.3
    return conv


def _create_separable(inputs: int, outputs: int, kernel_size: int) -> list[nn.Module]:
    depthwise = _create_depthwise(inputs, kernel_size)
    return [depthwise, *_create_near_identity(inputs, outputs), create_bounded_relu()]


class _ResidualBranch(nn.Sequential):
    """Layers that end in a batch norm with a small initial scale, added to `residual`."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        nn.init.constant_(layers[-1].get_parameter("weight"), 0.1)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        summed: Tensor = residual + super().forward(x)
        return summed


def upsample_nearest(x: Tensor) -> Tensor:
    """Upsample by 2 with two concatenations: ONNX Runtime's INT8 Resize is much slower."""
    channels, height, width = x.shape[1], x.shape[2], x.shape[3]
    rows = torch.cat([x.permute(0, 2, 3, 1)] * 2, 3).reshape(-1, height, 2 * width * channels)
    return torch.cat([rows] * 2, 2).reshape(-1, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


class NeckLevel(nn.Module):
    """One level of the neck, with its own mixer, router and head tower."""

    def __init__(self, index: int, inputs: int, architecture: Architecture) -> None:
        super().__init__()
        finer_width, width, coarser_width = (None, *architecture.widths, None)[index : index + 3]
        assert width
        kernel_size, head_width = KERNEL_SIZES[index], architecture.head_width
        self.lateral = nn.Sequential(*_create_pointwise(inputs, width))
        self.top_down = None
        if coarser_width:
            self.top_down = nn.Sequential(*_create_near_identity(coarser_width, width))
        self.local = nn.Sequential(*_create_separable(width, width, kernel_size))
        self.mixer = Mixer(width, architecture.heads)
        self.router = Router(width)
        self.bottom_up = self.refine = None
        if finer_width:
            self.bottom_up = _ResidualBranch(
                _create_depthwise(finer_width, 3, 2), *_create_pointwise(finer_width, width)
            )
            inner = [create_bounded_relu(), _create_depthwise(2 * width, 2 * index + 1)]
            self.refine = _ResidualBranch(
                *_create_pointwise(width, 2 * width), *inner, *_create_pointwise(2 * width, width)
            )
        self.head_tower = nn.Sequential(*_create_separable(width, head_width, kernel_size))
        for _ in range(architecture.head_depth - 1):
            self.head_tower.extend(_create_separable(head_width, head_width, kernel_size))

    def forward(self, feature: Tensor, coarser: Tensor | None, size_index: int | Tensor) -> Tensor:
        """Run the level's top-down part. `Student` runs the bottom-up part and the head tower."""
        x = self.lateral(feature)
        if self.top_down is not None:
            x = x + upsample_nearest(self.top_down(coarser))
        x = self.local(x.relu())
        routed: Tensor = self.router(x + self.mixer(x, size_index), size_index)
        return routed
