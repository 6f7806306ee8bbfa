"""Arrays of different sizes in one tensor, from which a batch is warped in static shapes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kd_vision.runtime.preprocessing import PAD_VALUE
from kd_vision.training.dataset.batch import FEATURE_TARGET_STRIDE, TILE_COUNT, Layout
from kd_vision.training.labeling.feature_pca import FEATURE_MAP_CHANNELS
from kd_vision.training.labeling.pseudo_labels import Example
from kd_vision.utils.array_types import Array


class ImageBank(NamedTuple):
    """Images, or the teacher's feature maps."""

    values: Tensor  # (pixels, channels): each image in row-major order
    first_rows: Tensor  # (images,)
    sizes: Tensor  # (images, 2): width and height; 0 for a missing image


def fill_bank(
    values: Tensor, sizes: Sequence[tuple[int, int]], images: Iterable[Array]
) -> ImageBank:
    """Copy `images` into `values`, which must have a row per pixel."""
    first_rows = np.append(0, np.prod(sizes, 1).cumsum())
    for image, start, end in zip(images, first_rows, first_rows[1:], strict=False):
        if end > start:
            values[start:end] = torch.from_numpy(image).reshape(end - start, -1)
    return ImageBank(
        values, *(torch.tensor(column, device=values.device) for column in (first_rows[:-1], sizes))
    )


def create_feature_map_bank(examples: Sequence[Example], device: torch.device) -> ImageBank | None:
    """Return None if no example has a feature map."""
    maps = [example.teacher_feature_map for example in examples]
    sizes = [(feature_map.shape[1], feature_map.shape[0]) for feature_map in maps]
    if not (row_count := int(np.prod(sizes, 1).sum())):
        return None
    values = torch.empty(row_count, FEATURE_MAP_CHANNELS, dtype=torch.half, device=device)
    return fill_bank(values, sizes, maps)


def find_tiles(mosaic_centers: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return each point's index into (samples * tiles). The first axis of `x` and `y` is 1."""
    shape = (-1,) + (1,) * (x.ndim - 1)
    samples = torch.arange(len(mosaic_centers), device=x.device).view(shape)
    right, below = x >= mosaic_centers[:, 0].view(shape), y >= mosaic_centers[:, 1].view(shape)
    return TILE_COUNT * samples + right + 2 * below


def warp_frames(bank: ImageBank, layout: Layout) -> Tensor:
    """Return (samples, height, width, 3) uint8."""
    taps, inside = _find_taps(bank, layout, 1, allows_nearest=True)
    # With a tensor per channel, the compiler fuses all of this into one kernel.
    channels = [
        torch.where(inside, _sum_taps(bank.values[:, channel], taps), PAD_VALUE)
        for channel in range(3)
    ]
    transforms = layout.color_transforms[..., None, None]
    jittered = [
        sum((row[:, i] * channel for i, channel in enumerate(channels)), row[:, 3])
        for row in transforms.unbind(1)
    ]
    return torch.stack([(c + 0.5).clamp(0, 255).to(torch.uint8) for c in jittered], -1)


def warp_feature_maps(bank: ImageBank, layout: Layout) -> Tensor:
    """Return a Batch's `feature_maps`."""
    taps, inside = _find_taps(bank, layout, FEATURE_TARGET_STRIDE, allows_nearest=False)
    warped = _sum_taps(bank.values, [(rows, weights[..., None]) for rows, weights in taps])
    return torch.where(inside[..., None], warped, torch.nan).half()


def _sum_taps(values: Tensor, taps: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    first, *others = (values[rows] * weights for rows, weights in taps)
    return sum(others, first)


def _find_taps(
    bank: ImageBank, layout: Layout, stride: int, allows_nearest: bool
) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """Return the four bilinear taps as bank rows and weights, and the mask of covered positions.

    Every tensor is (samples, height / stride, width / stride).
    """
    device = bank.values.device
    x = (torch.arange(layout.width // stride, device=device)[None, None] + 0.5) * stride
    y = (torch.arange(layout.height // stride, device=device)[None, :, None] + 0.5) * stride
    tiles, images = find_tiles(layout.mosaic_centers, x, y), layout.image_indices.flatten()
    sizes, first_rows = bank.sizes[images], bank.first_rows[images][tiles]
    inside, axes = sizes[:, 0][tiles] > 0, []
    for axis, centers in enumerate((x, y)):
        origins, extents = (t[..., axis].flatten()[tiles] for t in (layout.origins, layout.extents))
        fractions, lengths = (centers - origins) / extents, sizes[:, axis][tiles]
        inside = inside & (fractions >= 0) & (fractions <= 1)
        # Box coordinates refer to pixel edges, and indices to pixel centers.
        coordinates = (fractions * lengths - 0.5).minimum(lengths - 1).clamp(min=0)
        if allows_nearest:
            coordinates = coordinates.round().where(layout.nearest.flatten()[tiles], coordinates)
        weights = coordinates.frac()
        axes.append([(coordinates.floor(), 1 - weights), (coordinates.ceil(), weights)])
    widths = sizes[:, 0][tiles]
    taps = [
        ((first_rows + row.long() * widths + column.long()) * inside, x_weights * y_weights)
        for column, x_weights in axes[0]
        for row, y_weights in axes[1]
    ]
    return taps, inside
