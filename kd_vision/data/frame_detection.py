"""Runs a detector on the frames of sources."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from kd_vision.data.sample import Frame
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.stream import FrameTask
from kd_vision.runtime.tracking import Tracker
from kd_vision.utils.array_types import Array

IMAGE_FILE_FPS = 10.0


def detect_in_frames(
    detector: Detector, frames: Iterable[Frame], class_mask: Array, tracking: bool
) -> Iterator[tuple[Frame, Detections]]:
    """For tracking, each recording is one sequence, and so are consecutive image files."""
    tracker = Tracker() if tracking else None
    for _, sequence in groupby(frames, lambda frame: frame.fps and (frame.source, frame.topic)):
        if tracker:
            tracker.reset()
        for index, frame in enumerate(sequence):
            stamp = frame.number / frame.fps if frame.fps else index / IMAGE_FILE_FPS
            yield (
                frame,
                FrameTask(detector, frame.image, class_mask, tracker, stamp).run().detections,
            )
