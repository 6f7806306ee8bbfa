"""Aliases for the array types that the package uses."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Image = Array  # (height, width, 3) uint8, BGR
Boxes = Array  # (n, 4) float32: x1, y1, x2, y2 in pixels
