"""A frame of a stream, for the node and for `detect`: detection, tracking and the class filter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kd_vision.runtime.detections import Detections
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.tracking import Tracker
from kd_vision.utils.array_types import Array, Image
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError

# Both are relative to the score threshold.
LOW_CONFIDENCE_FRACTION = 0.5
UNCERTAINTY_MARGIN = 0.2


class FrameResult(NamedTuple):
    detections: Detections
    is_uncertain: bool  # a score is near the threshold, or a track flickers


def create_class_mask(detector: Detector, names: Sequence[str], setting: str) -> Array:
    """Return a flag per class of the model. No `names` selects all; `setting` is for errors."""
    requested = list(filter(None, names))
    indices = ClassNames(detector.synonyms).find_indices(requested, detector.classes)
    for name in requested:
        if name not in indices:
            raise UserError(
                f"{setting} names {name!r}, which the model lacks: "
                f"it has {', '.join(detector.classes)}"
            )
    mask = np.full(len(detector.classes), not requested)
    mask[list(indices.values())] = True
    return mask


class FrameTask:
    """One frame, in three steps: construction, `run_network` and `compute_result`.

    Only `run_network` may be called from another thread.
    """

    def __init__(
        self,
        detector: Detector,
        image: Image,
        class_mask: Array,
        tracker: Tracker | None = None,
        stamp: float = 0.0,
        check_uncertainty: bool = False,
    ) -> None:
        self.image, self._class_mask, self._threshold = image, class_mask, detector.score
        self._tracker, self._stamp, self._check_uncertainty = tracker, stamp, check_uncertainty
        if tracker or check_uncertainty:
            min_score = LOW_CONFIDENCE_FRACTION * detector.score
            detector = detector.with_options(detector.size, min_score)
        self._detector = detector
        self._geometry, self._tensor = detector.preprocess(image)

    def run_network(self) -> list[Array]:
        return self._detector.infer(self._tensor)

    def compute_result(self, outputs: list[Array]) -> FrameResult:
        """The class filter follows tracking, so that a track survives a frame of another class."""
        tracker, threshold, is_uncertain = self._tracker, self._threshold, False
        detections = self._detector.postprocess(outputs, self._geometry, self.image)
        if tracker:
            detections = tracker.update(detections, threshold, self._stamp, self.image)
        is_selected = self._class_mask[detections.class_ids]
        if self._check_uncertainty:
            is_near = np.abs(detections.scores - threshold) < UNCERTAINTY_MARGIN * threshold
            is_flickering = tracker and self._class_mask[tracker.flickering_class_ids].any()
            is_uncertain = bool(is_flickering or is_near[is_selected].any())
        return FrameResult(detections[is_selected & (detections.scores >= threshold)], is_uncertain)

    def run(self) -> FrameResult:
        """Run the remaining steps in the calling thread."""
        return self.compute_result(self.run_network())
