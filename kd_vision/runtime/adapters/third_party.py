"""What the adapters for third-party detectors share: sizes, class columns and box selection."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kd_vision.runtime.adapters.base import Adapter
from kd_vision.runtime.adapters.input_format import InputFormat
from kd_vision.runtime.adapters.probe import GraphProbe
from kd_vision.runtime.postprocessing import MAX_DETECTIONS, apply_nms
from kd_vision.runtime.preprocessing import SIZE_STEP, LetterboxGeometry, check_size
from kd_vision.utils.array_types import Array, Boxes, Image
from kd_vision.utils.errors import UserError

MAX_NMS_CANDIDATES = 5000
PYRAMID_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))  # the default, P6 and P2


class Candidates(NamedTuple):
    boxes: Boxes
    class_scores: Array  # (n, classes), from 0 to 1

    def select(self, rows: Array) -> "Candidates":
        return Candidates(self.boxes[rows], self.class_scores[rows])


class ThirdPartyAdapter(Adapter):
    """Reproduces a publisher's preprocessing and post-processing, so it applies no box voting."""

    family: str
    input_format: InputFormat
    score_threshold: float  # the publisher's default
    nms_iou: float | None = None  # None: the family needs no NMS
    class_count: int | None  # of the graph's output; None if the file does not show it
    stored_names: Sequence[str] = ()  # one per class of the output, if the file has them
    stride: int = SIZE_STEP  # the sides of a dynamic input are multiples of it

    def __init__(self, probe: GraphProbe) -> None:
        self.content, self.image_input = probe.content, probe.image_input
        self.parameter_count, self.precision = probe.parameter_count, probe.precision
        self.output_names = list(probe.outputs)[:1]
        self.size = max(self.image_input.size)
        self._columns: Array | slice = slice(None)

    @classmethod
    @abstractmethod
    def recognize(cls, probe: GraphProbe) -> bool:
        """Whether the graph belongs to this family."""

    @abstractmethod
    def decode(self, outputs: list[Array], input_size: tuple[int, int]) -> Candidates:
        """Convert float32 `outputs`, without their batch axis, to boxes in the input's pixels."""

    def assign_names(self, names: Sequence[str]) -> list[str]:
        """Take a name per class of the output, and return the model's classes.

        Call it once, before any frame. A class with an empty name is not reported.
        """
        self.class_count = len(names)
        if not all(names):
            self._columns = np.flatnonzero([bool(name) for name in names])
        return list(filter(None, names))

    def check_size(self, size: int) -> int:
        if size == self.size:
            return size
        if not self.image_input.is_dynamic:
            width, height = self.image_input.size
            raise UserError(
                f"size must be {self.size}, not {size}: this {self.family} file has a fixed input "
                f"of {width}x{height}. Export it again for another size"
            )
        return check_size(size)

    def compute_geometry(self, width: int, height: int, size: int) -> LetterboxGeometry:
        if not self.image_input.is_dynamic:
            return self.input_format.compute_geometry((width, height), self.image_input.size, None)
        return self.input_format.compute_geometry((width, height), (size, size), self.stride)

    def create_tensor(self, image: Image, geometry: LetterboxGeometry) -> Array:
        tensor = self.input_format.create_tensor(image, geometry)
        return tensor.astype(self.image_input.dtype, copy=False)

    def get_input_size(self, tensor: Array) -> tuple[int, int]:
        return tensor.shape[3], tensor.shape[2]

    def create_feeds(self, tensor: Array) -> dict[str, Array]:
        return self.image_input.create_feeds(tensor)

    def postprocess(
        self, outputs: list[Array], geometry: LetterboxGeometry, threshold: float
    ) -> tuple[Boxes, Array, Array]:
        boxes, class_scores = self.select_candidates(outputs, geometry, threshold)
        return boxes, class_scores.max(1), class_scores.argmax(1)

    def select_candidates(
        self, outputs: list[Array], geometry: LetterboxGeometry, threshold: float
    ) -> Candidates:
        """Return the detections with all their class scores, in the resized image's pixels."""
        outputs = [output[0].astype(np.float32, copy=False) for output in outputs]
        boxes, class_scores = self.decode(outputs, geometry.input_size)
        boxes = boxes - np.array(self.input_format.compute_offset(geometry) * 2, np.float32)
        candidates = Candidates(boxes, class_scores[:, self._columns])
        scores = candidates.class_scores.max(1)
        rows = np.flatnonzero((scores >= threshold) & (scores > 0) & np.isfinite(boxes).all(1))
        rows = rows[np.argsort(-scores[rows], kind="stable")[:MAX_NMS_CANDIDATES]]
        if self.nms_iou:
            # The publishers clip after NMS, and `apply_nms` needs non-negative coordinates.
            shifted = boxes[rows] - boxes[rows].min(initial=0)
            class_ids = candidates.class_scores[rows].argmax(1)
            rows = rows[apply_nms(shifted, scores[rows], class_ids, self.nms_iou)]
        clipped = boxes[rows].clip(0, np.array(geometry.resized_size * 2, np.float32))
        has_area = (clipped[:, 2:] > clipped[:, :2]).all(1)
        return candidates.select(rows[has_area][:MAX_DETECTIONS])

    def expand_labels(self, labels: Array, scores: Array) -> Array:
        """Return (n, classes) scores for a family that outputs one label and score per box."""
        assert self.class_count
        if labels.max(initial=0) >= self.class_count:
            raise UserError(
                f"the model gave class id {labels.max():.0f}, but has {self.class_count} names"
            )
        return np.asarray((labels[:, None] == np.arange(self.class_count)) * scores[:, None])


def convert_centers_to_corners(boxes: Array) -> Boxes:
    """Convert rows of center x, center y, width and height."""
    centers, half_sizes = boxes[:, :2], boxes[:, 2:4] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes])


def find_strides(anchor_count: float, input_size: tuple[int, int]) -> tuple[int, ...]:
    """Return the strides of the feature pyramid with that many anchor points, or () if none has."""
    width, height = input_size
    for strides in PYRAMID_STRIDES:
        if anchor_count == sum((width // stride) * (height // stride) for stride in strides):
            return strides
    return ()


def contains_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)
