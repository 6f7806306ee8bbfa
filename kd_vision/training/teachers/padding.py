"""Pads a ResNet's inputs to a few shapes, without changing its output.

cuDNN builds new plans for each input shape, and a set of photos has hundreds of shapes. If the
padding is zeroed before each spatial operation, it acts as that operation's own zero padding.
"""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

SHORT_SIDE_STEP, LONG_SIDE_STEP = 32, 128  # multiples of a ResNet's largest stride


def is_plain_resnet(backbone_config: Any) -> bool:
    """Variants with average pooling or channel attention would mix the padding into the image."""
    timm_name = getattr(backbone_config, "backbone", None) or ""
    return backbone_config.model_type == "resnet" or bool(re.fullmatch(r"resnet\d+", timm_name))


def pad_to_bucket(pixels: Tensor) -> Tensor:
    """Pad (channels, height, width) at the right and the bottom."""
    height, width = pixels.shape[1:]
    right, bottom = (
        -side % (LONG_SIDE_STEP if side > min(width, height) else SHORT_SIDE_STEP)
        for side in (width, height)
    )
    return nn.functional.pad(pixels, (0, right, 0, bottom))


def create_pixel_mask(pixels: Tensor, content_sizes: list[tuple[int, int]]) -> Tensor:
    """Return (batch, height, width) bool, false in the padding of `pixels`."""
    widths, heights = torch.tensor(content_sizes, device=pixels.device).T[..., None, None]
    rows, columns = (torch.arange(side, device=pixels.device) for side in pixels.shape[2:])
    return torch.logical_and(rows[:, None] < heights, columns < widths)


@contextmanager
def mask_padding(model: nn.Module, pixel_mask: Tensor) -> Iterator[None]:
    """Zero the padding before each spatial layer. Max pooling follows a ReLU, so 0 is neutral."""

    def apply_mask(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        stride = pixel_mask.shape[1] // inputs[0].shape[2]
        return inputs[0] * pixel_mask[:, None, ::stride, ::stride]

    with ExitStack() as hooks:
        for layer in model.modules():
            is_spatial_conv = isinstance(layer, nn.Conv2d) and math.prod(layer.kernel_size) > 1
            if is_spatial_conv or isinstance(layer, nn.MaxPool2d):
                hooks.enter_context(layer.register_forward_pre_hook(apply_mask))
        yield
