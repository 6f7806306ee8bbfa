"""Test-time augmentation for teachers: tiling and horizontal flips."""

import math
from typing import NamedTuple

import numpy as np

from kd_vision.training.teachers.base import Teacher
from kd_vision.utils.array_types import Array, Boxes, Image

TILE_OVERLAP = 0.25
MAX_TILE_COLUMNS = 4
MIN_RESIZE_SCALE, MAX_ASPECT_DISTORTION = 0.55, 1.5  # beyond either limit, an image is also tiled
EDGE_MARGIN_FRACTION = 0.01  # of a tile's side


class TtaTransform(NamedTuple):
    region: tuple[int, int, int, int]
    flipped: bool

    @classmethod
    def from_size(cls, size: tuple[int, int]) -> "TtaTransform":
        return cls((0, 0, *size), False)

    def apply(self, image: Image) -> Image:
        x1, y1, x2, y2 = self.region
        return np.ascontiguousarray(image[y1:y2, x1:x2][:, :: -1 if self.flipped else 1])

    def invert_boxes(self, boxes: Boxes) -> Boxes:
        x1, y1, x2, _ = self.region
        if self.flipped:
            boxes = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (x2 - x1, 0) * 2
        return np.asarray(boxes + (x1, y1) * 2, np.float32)

    def find_truncated_boxes(self, boxes: Boxes, size: tuple[int, int]) -> Array:
        """Return a mask of the boxes that touch a tile edge inside the image."""
        region = np.array(self.region)
        margins = EDGE_MARGIN_FRACTION * np.tile(region[2:] - region[:2], 2)
        return np.asarray(((np.abs(boxes - region) < margins) & (region != (0, 0, *size))).any(1))


def create_tta_transforms(
    teacher: Teacher, size: tuple[int, int], tiles: int | None, flip: bool | None
) -> list[TtaTransform]:
    """The untransformed image is first.

    `tiles` counts along the long side, and None is automatic.
    """
    regions = [(0, 0, *size)]
    columns = _choose_tile_columns(teacher, size) if tiles is None else tiles
    if columns > 1:
        sides = _compute_tile_size(size, columns)
        xs, ys = (
            _compute_tile_starts(image_side, tile_side)
            for image_side, tile_side in zip(size, sides, strict=True)
        )
        regions += [(x, y, x + sides[0], y + sides[1]) for y in ys for x in xs]
    if flip is None:  # tiles already give several predictions per object, at several times the cost
        flip = columns == 1
    flips = (False, True) if flip else (False,)
    return [TtaTransform(region, flipped) for region in regions for flipped in flips]


def _choose_tile_columns(teacher: Teacher, size: tuple[int, int]) -> int:
    for columns in range(1, MAX_TILE_COLUMNS):
        low, high = sorted(teacher.get_resize_scale(*_compute_tile_size(size, columns)))
        if low >= MIN_RESIZE_SCALE and high <= MAX_ASPECT_DISTORTION * low:
            return columns
    return MAX_TILE_COLUMNS


def _compute_tile_size(size: tuple[int, int], columns: int) -> tuple[int, int]:
    side = math.ceil(max(size) / (columns - (columns - 1) * TILE_OVERLAP))
    return min(side, size[0]), min(side, size[1])


def _compute_tile_starts(image_side: int, tile_side: int) -> list[int]:
    steps = math.ceil((image_side - tile_side) / (tile_side * (1 - TILE_OVERLAP)) - 0.01)
    return [round(start) for start in np.linspace(0, image_side - tile_side, steps + 1)]
