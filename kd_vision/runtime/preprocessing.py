"""Letterboxes a frame of any shape into the network's input."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from kd_vision.utils.array_types import Array, Boxes, Image
from kd_vision.utils.errors import UserError

SIZE_STEP = 32
SIZE_RANGE = (64, 4096)
PAD_VALUE = 114
# A frame may be downscaled by this additional factor if that saves a full step of padding.
MIN_EXTRA_SCALE = 0.98


class LetterboxGeometry(NamedTuple):
    """The resized image is at the input's top left corner, and padding fills the rest."""

    input_size: tuple[int, int]  # width, height
    resized_size: tuple[int, int]


def check_size(size: int) -> int:
    low, high = SIZE_RANGE
    if size % SIZE_STEP or not low <= size <= high:
        raise UserError(f"size must be a multiple of {SIZE_STEP} from {low} to {high}, not {size}")
    return size


def compute_letterbox(width: int, height: int, size: int) -> LetterboxGeometry:
    """`size` is the input's long side."""
    scale = size / max(width, height)
    input_width, input_height = (
        min(size, math.ceil(side * scale * MIN_EXTRA_SCALE / SIZE_STEP) * SIZE_STEP)
        if side < max(width, height)
        else size
        for side in (width, height)
    )
    scale = min(input_width / width, input_height / height)
    resized_size = max(1, round(width * scale)), max(1, round(height * scale))
    return LetterboxGeometry((input_width, input_height), resized_size)


def letterbox(image: Image, geometry: LetterboxGeometry) -> Array:
    """Return (1, height, width, 4) uint8: BGR, and a channel that the network ignores.

    ONNX Runtime's fast INT8 convolution needs a multiple of four channels.
    """
    (width, height), (resized_width, resized_height) = geometry
    if image.shape[:2] != (resized_height, resized_width):
        image = cv2.resize(image, geometry.resized_size, interpolation=cv2.INTER_LINEAR)
    image = cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)
    if geometry.resized_size != geometry.input_size:
        pad_bottom, pad_right = height - resized_height, width - resized_width
        image = cv2.copyMakeBorder(
            image, 0, pad_bottom, 0, pad_right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 4
        )
    return image[None]


def invert_letterbox(boxes: Boxes, geometry: LetterboxGeometry, image: Image) -> Boxes:
    """Map boxes from the network input's pixels to those of `image`, and clip them to it."""
    # Dividing first maps a box on the resized image's edge exactly onto the frame's edge.
    normalized = (boxes / np.array(geometry.resized_size * 2, np.float32)).clip(0, 1)
    return np.asarray(normalized * np.array(image.shape[1::-1] * 2, np.float32))
