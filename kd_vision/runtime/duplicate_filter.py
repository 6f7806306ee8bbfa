"""Recognizes frames that are near-duplicates of recent ones."""

from collections import deque

import cv2
import numpy as np

from kd_vision.utils.array_types import Array, Image

THUMBNAIL_SIZE = (32, 32)
# Intensity levels in any thumbnail pixel: above sensor noise, and below a small moving object.
MIN_PIXEL_DIFFERENCE = 10
HISTORY_LENGTH = 200


class DuplicateFilter:
    def __init__(self) -> None:
        self._thumbnails: deque[Array] = deque(maxlen=HISTORY_LENGTH)
        self.duplicate_count = 0

    def __call__(self, image: Image) -> bool:
        """Return whether `image` is new, and if so remember it."""
        thumbnail = cv2.resize(image, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(np.int16)
        thumbnail -= round(thumbnail.mean())  # ignore exposure drift
        if (
            self._thumbnails
            and np.abs(np.array(self._thumbnails) - thumbnail).max((1, 2, 3)).min()
            <= MIN_PIXEL_DIFFERENCE
        ):
            self.duplicate_count += 1
            return False
        self._thumbnails.append(thumbnail)
        return True
