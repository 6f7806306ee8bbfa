"""Measures the latency of each stage of a detector call."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import cv2
import numpy as np

from kd_vision.data.image_file import get_sample_paths, read_image
from kd_vision.runtime.detector import Detector
from kd_vision.utils.array_types import Image

WARM_UP_CALLS = 3
CALL_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class StageLatencies:
    """Median milliseconds. `call` is resize, network and NMS together."""

    decode: float
    resize: float
    network: float
    nms: float
    call: float


def load_sample_frames() -> list[Image]:
    """Return the bundled images at 640x480."""
    return [cv2.resize(read_image(path), (640, 480)) for path in get_sample_paths()]


def measure_call_milliseconds(detector: Detector, images: Sequence[Image]) -> float:
    """Time the whole call briefly, at the model's default size and score threshold."""
    return time_stages(detector.with_options(), images, CALL_TIMING_SECONDS).call


def time_stages(detector: Detector, images: Sequence[Image], seconds: float) -> StageLatencies:
    jpegs = [cv2.imencode(".jpg", image)[1] for image in images]
    for image in [*images] * WARM_UP_CALLS:
        detector(image)
    rows: list[list[float]] = []
    for jpeg in cycle(jpegs):
        timestamps = [time.perf_counter()]
        decoded = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
        assert decoded is not None
        timestamps.append(time.perf_counter())
        geometry, tensor = detector.preprocess(decoded)
        timestamps.append(time.perf_counter())
        outputs = detector.infer(tensor)
        timestamps.append(time.perf_counter())
        detector.postprocess(outputs, geometry, decoded)
        rows.append([*timestamps, time.perf_counter()])
        if len(rows) >= len(jpegs) and rows[-1][-1] - rows[0][0] >= seconds:
            break
    stages = 1000 * np.diff(rows)
    return StageLatencies(*np.median(np.column_stack([stages, stages[:, 1:].sum(1)]), 0).tolist())
