"""Chooses the input size and the training crop from the sizes of the objects."""

import math

import numpy as np

from kd_vision.runtime.preprocessing import SIZE_RANGE, SIZE_STEP
from kd_vision.training.config import DEFAULT_SIZE
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.utils.progress import log_info

MIN_MEDIAN_OBJECT_PIXELS = 20  # 2.5 cells of the finest level
MAX_UNCROPPED_PIXELS = 640 * 480
MIN_CROP_SIZE = 416
LARGE_OBJECT_QUANTILE = 0.95  # a crop is twice as large as such an object


def _round_up(pixels: float) -> int:
    return math.ceil(round(pixels) / SIZE_STEP) * SIZE_STEP


def compute_input_size(splits: DatasetSplits) -> int:
    """Return the smallest size that resolves the objects, from the default to the frames' own."""
    default_pixels = splits.compute_median_object_size(DEFAULT_SIZE)
    required = _round_up(DEFAULT_SIZE * MIN_MEDIAN_OBJECT_PIXELS / max(default_pixels, 1))
    frame_side = _round_up(splits.median_side)
    return max(DEFAULT_SIZE, min(required, frame_side, SIZE_RANGE[1]))


def choose_input_size(splits: DatasetSplits) -> int:
    """Return a run's `compute_input_size`, and log the reason."""
    size = compute_input_size(splits)
    default_pixels = splits.compute_median_object_size(DEFAULT_SIZE)
    reason = f"the median object is {splits.compute_median_object_size(size):.0f} px there"
    if size > DEFAULT_SIZE:
        reason += f", and only {default_pixels:.0f} px at {DEFAULT_SIZE}"
    log_info(f"Input size {size}: {reason}. --size overrides this; a smaller one is faster.")
    return size


def choose_crop_size(splits: DatasetSplits, size: int) -> int | None:
    """Return the side of the square crops to train on, or None to train on whole frames."""
    width, height = splits.compute_input_shape(size)
    object_side = np.quantile(splits.compute_object_extents(size).max(1), LARGE_OBJECT_QUANTILE)
    crop_size = max(MIN_CROP_SIZE, _round_up(2 * object_side))
    saves_half = 2 * min(width, crop_size) * min(height, crop_size) <= width * height
    return crop_size if width * height > MAX_UNCROPPED_PIXELS and saves_half else None
