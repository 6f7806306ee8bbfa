"""The detector with the node's parameters applied: size, threshold and classes."""

import re
import time

import numpy as np

from kd_vision.ros.parameters import Parameters
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.latency_budget import LatencyBudget
from kd_vision.runtime.raw_image import check_pixel_count
from kd_vision.runtime.stream import FrameTask, create_class_mask
from kd_vision.runtime.tracking import Tracker
from kd_vision.utils.array_types import Image
from kd_vision.utils.errors import UserError

TIMED_CALLS = 3


class ServedModel:
    """Construction validates the parameters and warms up every session, or raises."""

    def __init__(self, parameters: Parameters, loaded: Detector | None = None) -> None:
        self.parameters = parameters
        self.detector = loaded or Detector(
            parameters.model,
            size=parameters.size or None,
            threads=parameters.threads or None,
            provider=parameters.provider,
            class_names=parameters.class_names,
        )
        info = self.detector.model.info
        self._class_mask = create_class_mask(self.detector, parameters.classes, "classes")
        sizes = [parameters.size or info.size]
        if parameters.latency_budget_ms:
            largest = parameters.size or info.sizes[-1]
            sizes = [*(size for size in info.sizes if size < largest), largest]
        score = None if parameters.score_threshold == -1 else parameters.score_threshold
        self._by_size = {size: self.detector.with_options(size, score) for size in sizes}
        blank_frames = [
            _create_blank_frame(shape) for shape in parameters.warm_up_frames or ["640x480"]
        ]
        for detector in self._by_size.values():
            for frame in blank_frames:
                detector(frame)
        self.budget: LatencyBudget | None = None
        if parameters.latency_budget_ms:
            self._costs = {
                size: _measure_latency(detector, blank_frames[0])
                for size, detector in self._by_size.items()
            }
            self._reset_budget(parameters.size)

    def _reset_budget(self, side: int) -> None:
        """Limit the budget to the first size that covers `side`: upscaling adds no detail."""
        self._longest_side = side
        max_size = min((size for size in self._costs if size >= side), default=side)
        costs = {size: cost for size, cost in self._costs.items() if size <= max_size}
        self.budget = LatencyBudget(self.parameters.latency_budget_ms / 1000, costs)

    @property
    def current(self) -> Detector:
        return self._by_size[self.budget.size if self.budget else next(iter(self._by_size))]

    def create_task(self, image: Image, tracker: Tracker, stamp: float) -> FrameTask:
        if self.budget and max(image.shape) > self._longest_side:
            self._reset_budget(max(image.shape))
        return FrameTask(
            self.current,
            image,
            self._class_mask,
            tracker if self.parameters.tracking else None,
            stamp,
            check_uncertainty=bool(self.parameters.capture_directory),
        )


def _create_blank_frame(shape: str) -> Image:
    if not (sides := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", shape)):
        raise UserError(f"warm_up_frames takes shapes such as 640x480, not {shape!r}")
    width, height = map(int, sides.groups())
    check_pixel_count(width, height, "warm-up")
    return np.zeros((height, width, 3), np.uint8)


def _measure_latency(detector: Detector, image: Image) -> float:
    timestamps = [time.perf_counter()]
    for _ in range(TIMED_CALLS):
        detector(image)
        timestamps.append(time.perf_counter())
    return float(np.diff(timestamps).min())
