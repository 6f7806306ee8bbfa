"""Recognizes frames that are shrunk so far that the model's usual objects vanish."""

import math
from collections.abc import Mapping
from typing import Any

from kd_vision.runtime.detector import Detector
from kd_vision.runtime.preprocessing import SIZE_RANGE, SIZE_STEP
from kd_vision.utils.errors import UserError

MIN_OBJECT_PIXELS = 8.0  # the finest stride
MAX_TRAINING_FRACTION = 0.6  # a model that trained on tiny objects still finds those
SUFFICIENT_OBJECT_PIXELS = 16.0
ASSUMED_OBJECT_PIXELS = 64.0  # in the frame; the middle of COCO's medium objects


def describe_downscaling(detector: Detector, frame_size: tuple[int, int]) -> str | None:
    """Return a warning, or None if the objects stay large enough."""
    origin: Mapping[str, Any] = detector.model.info.origin
    trained_pixels, frame_scale = origin.get("object_size"), origin.get("frame_scale")
    subject = "the objects that the model was trained on"
    if not (trained_pixels and frame_scale):
        trained_pixels, frame_scale = ASSUMED_OBJECT_PIXELS, 1.0
        subject = f"objects of {ASSUMED_OBJECT_PIXELS:.0f} pixels"
    pixels = trained_pixels / frame_scale * detector.size / max(frame_size)
    if pixels >= min(MIN_OBJECT_PIXELS, MAX_TRAINING_FRACTION * trained_pixels):
        return None
    size = detector.size * min(SUFFICIENT_OBJECT_PIXELS, trained_pixels) / pixels
    size = min(SIZE_STEP * math.ceil(round(size) / SIZE_STEP), SIZE_RANGE[1])
    advice = f"use size {size}"
    try:
        detector.model.adapter.check_size(size)
    except UserError:
        advice = f"export the model again at size {size}, because its input size is fixed"
    return (
        f"at size {detector.size}, a {frame_size[0]}x{frame_size[1]} frame shrinks {subject} to "
        f"{pixels:.1f} pixels, which is too small to detect. For such objects, {advice}."
    )
