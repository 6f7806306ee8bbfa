"""The pretrained convolutional backbone, from timm."""

import logging
from typing import Any

import timm
import torch
from torch import nn

from kd_vision.student.fusion import fuse_batch_norms
from kd_vision.utils.array_types import Array

STRIDES = (8, 16, 32)
# The network input is (BGR - PIXEL_ZERO_POINT) * PIXEL_SCALE. With one zero point and scale for all
# channels, a uint8 frame is already a quantized tensor, which the INT8 file reads directly.
PIXEL_ZERO_POINT = 114
PIXEL_SCALE = 1 / 64
ACTIVATION_LIMIT = 16


def create_backbone(name: str, pretrained: bool) -> Any:
    """Return a module that outputs the feature maps at STRIDES."""
    logging.getLogger("timm").setLevel(logging.ERROR)  # it would warn of the unused classifier
    backbone: Any = timm.create_model(
        name, pretrained=pretrained, features_only=True, out_indices=(-3, -2, -1)
    )
    if tuple(backbone.feature_info.reduction()) != STRIDES:
        raise ValueError(f"its last three strides are not {STRIDES}")
    early = get_early_layers(backbone)
    # The early layers keep their pretrained batch norm statistics.
    fuse_batch_norms(backbone, early)
    _fold_input_normalization(early[0], backbone.pretrained_cfg)
    modules = list(backbone.named_modules())
    for name, module in modules[
        list(backbone.modules()).index(_get_last_early_module(backbone)) + 1 :
    ]:
        if type(module) is nn.ReLU:
            backbone.set_submodule(name, create_bounded_relu())
    return backbone


def create_bounded_relu() -> nn.Module:
    """Return a clipped ReLU: high-frequency texture can raise deep activations a hundredfold.

    One such frame would inflate the INT8 ranges, or overflow FP16.
    """
    return nn.Hardtanh(0, ACTIVATION_LIMIT)


@torch.no_grad()
def _fold_input_normalization(stem: nn.Conv2d, pretraining: dict[str, Any]) -> None:
    """Adapt the stem from its pretrained RGB normalization to the student's BGR input."""
    mean, std = (255 * torch.tensor(pretraining[key]) for key in ("mean", "std"))
    per_level = stem.weight / std[:, None, None]
    assert stem.bias is not None
    stem.bias += (per_level * (PIXEL_ZERO_POINT - mean)[:, None, None]).sum((1, 2, 3))
    stem.weight.copy_(per_level.flip(1) / PIXEL_SCALE)


def get_early_layers(backbone: Any) -> list[nn.Conv2d]:
    """Return the convolutions up to the stride-8 output, in order."""
    last, modules = _get_last_early_module(backbone), list(backbone.modules())
    return [m for m in modules[: modules.index(last) + 1] if isinstance(m, nn.Conv2d)]


def _get_last_early_module(backbone: Any) -> Any:
    name: str = backbone.feature_info.module_name()[0]
    # Some of timm's feature wrappers flatten `stages.1` to `stages_1`.
    name = name if name in dict(backbone.named_modules()) else name.replace(".", "_", 1)
    return list(backbone.get_submodule(name).modules())[-1]


def normalize_frames(frames: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Convert (batch, height, width, channels) uint8 to the network's channels-last input."""
    return ((frames.to(dtype) - PIXEL_ZERO_POINT) * PIXEL_SCALE).permute(0, 3, 1, 2)


def normalize_model_input(tensor: Array) -> torch.Tensor:
    """Convert a model file's four-channel input to the network's input."""
    return normalize_frames(torch.from_numpy(tensor[..., :3]))
