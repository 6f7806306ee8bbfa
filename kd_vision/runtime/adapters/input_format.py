"""Converts frames to the planar float tensors that third-party detectors take."""

import math
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from kd_vision.runtime.preprocessing import PAD_VALUE, LetterboxGeometry
from kd_vision.utils.array_types import Array, Image


@dataclass(frozen=True)
class InputFormat:
    resize: Literal["centered letterbox", "top-left letterbox", "stretch"]
    channels: Literal["RGB", "BGR"] = "RGB"
    mean: tuple[float, ...] = (0, 0, 0)  # a value is (pixel - mean) / std
    std: tuple[float, ...] = (255, 255, 255)
    antialias: bool = False

    def compute_geometry(
        self, frame_size: tuple[int, int], max_size: tuple[int, int], stride: int | None
    ) -> LetterboxGeometry:
        """With a `stride`, a letterbox is padded to a multiple of it, and else to `max_size`."""
        if self.resize == "stretch":
            return LetterboxGeometry(max_size, max_size)
        scale = min(max_size[0] / frame_size[0], max_size[1] / frame_size[1])
        # Ultralytics rounds, and YOLOX truncates.
        to_integer = round if self.resize == "centered letterbox" else int
        width, height = (max(1, to_integer(side * scale)) for side in frame_size)
        if stride:
            max_size = math.ceil(width / stride) * stride, math.ceil(height / stride) * stride
        return LetterboxGeometry(max_size, (width, height))

    def compute_offset(self, geometry: LetterboxGeometry) -> tuple[int, int]:
        """Return the position of the resized image in the input."""
        if self.resize != "centered letterbox":
            return 0, 0
        (width, height), (resized_width, resized_height) = geometry
        return (width - resized_width) // 2, (height - resized_height) // 2

    def create_tensor(self, image: Image, geometry: LetterboxGeometry) -> Array:
        """Return (1, 3, height, width) float32."""
        (width, height), (resized_width, resized_height) = geometry
        if self.antialias:  # INTER_AREA averages pixels only if neither axis is enlarged
            reduced_size = min(resized_width, image.shape[1]), min(resized_height, image.shape[0])
            image = cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA)
        image = cv2.resize(image, geometry.resized_size, interpolation=cv2.INTER_LINEAR)
        left, top = self.compute_offset(geometry)
        bottom, right = height - resized_height - top, width - resized_width - left
        image = cv2.copyMakeBorder(
            image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3
        )
        planes = cv2.split(image)[:: -1 if self.channels == "RGB" else 1]
        tensor = np.empty((1, 3, height, width), np.float32)
        for plane, output, mean, std in zip(planes, tensor[0], self.mean, self.std, strict=True):
            np.subtract(plane, mean, out=output, dtype=np.float32)
            output /= std
        return tensor
