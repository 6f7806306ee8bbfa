"""COCO-style average precision, and the score threshold with the best F1."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol, cast

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from kd_vision.data.sample import ImageSet, Labels, Sample
from kd_vision.evaluation.matching import MatchResult, match_detections
from kd_vision.runtime.detections import Detections
from kd_vision.runtime.provenance import StoredScore
from kd_vision.utils.array_types import Array, Image
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError

SCORING_THRESHOLD = 0.001  # AP needs the low-confidence boxes too
CANDIDATE_THRESHOLDS = np.arange(10, 91) / 100
FALLBACK_THRESHOLD = 0.3


@dataclass(frozen=True)
class Score:
    """In points out of 100, over the classes that both the model and the labels have."""

    ap: float
    ap50: float
    images: int
    ap_per_class: dict[str, float]
    unscored_classes: list[str]  # labelled, but unknown to the model

    def to_stored(self, image_description: str) -> StoredScore:
        return cast(StoredScore, asdict(self) | {"on": image_description})


class DetectorProtocol(Protocol):
    """The interface that evaluation needs: a `Detector`, or an adapter for another model."""

    classes: list[str]
    synonyms: list[str]

    def __call__(self, image: Image) -> Detections: ...


class DetectionEvaluator:
    """Runs a detector on labelled sets, and computes metrics from the results."""

    def __init__(self, detector: DetectorProtocol, sets: Sequence[ImageSet]) -> None:
        """`detector` should report boxes down to SCORING_THRESHOLD."""
        self._classes = detector.classes
        names = ClassNames(detector.synonyms)
        labeled = names.merge_lists(*(image_set.classes for image_set in sets))
        scored = names.find_indices(labeled, self._classes)
        self._unscored = [name for name in labeled if name not in scored]
        if not self.can_score(detector, sets):
            raise UserError(
                f"{sets[0].source} labels none of the model's classes: it has "
                f"{', '.join(labeled[:8])}, and the model {', '.join(self._classes[:8])}"
            )
        self._samples = [sample for image_set in sets for sample in image_set.samples]
        self._images: list[tuple[Detections, Labels, Array]] = []
        for image_set in sets:
            ids = names.find_indices(image_set.classes, self._classes)
            for sample in image_set.samples:
                assert sample.labels is not None
                detections = detector(sample.read())
                true_ids = np.array([ids.get(name, -1) for name in sample.labels.names], int)
                # Detections of a class that this set does not annotate cannot be scored.
                detections = detections[np.isin(detections.class_ids, list(ids.values()))]
                self._images.append((detections, sample.labels, true_ids))

    @staticmethod
    def can_score(detector: DetectorProtocol, sets: Sequence[ImageSet]) -> bool:
        names = ClassNames(detector.synonyms)
        return any(names.find_indices(image_set.classes, detector.classes) for image_set in sets)

    def match_images(self, threshold: float) -> list[tuple[Sample, MatchResult]]:
        return [
            (sample, match_detections(detections[detections.scores >= threshold], labels, true_ids))
            for sample, (detections, labels, true_ids) in zip(
                self._samples, self._images, strict=True
            )
        ]

    @property
    def image_count(self) -> int:
        return len(self._images)

    def compute_score(self, indices: Sequence[int] | None = None) -> Score | None:
        """Score all images, or those at `indices`. Return None if they have no object to detect."""
        images = self._images if indices is None else [self._images[i] for i in indices]
        truths: list[dict[str, Any]] = []
        results: list[dict[str, Any]] = []
        for image_id, (detections, labels, true_ids) in enumerate(images, 1):
            for box, class_id, crowd in zip(labels.boxes, true_ids, labels.ignored, strict=True):
                if class_id >= 0:
                    truths.append(
                        _create_coco_entry(
                            len(truths), image_id, class_id, box.tolist(), bool(crowd)
                        )
                    )
            for (_, score, corners), class_id in zip(
                detections.rows(), detections.class_ids, strict=True
            ):
                results.append(
                    _create_coco_entry(len(results), image_id, class_id, corners) | {"score": score}
                )
        if all(truth["iscrowd"] for truth in truths):
            return None
        dataset = {
            "images": [{"id": i + 1} for i in range(len(images))],
            "categories": [{"id": i, "name": name} for i, name in enumerate(self._classes)],
        }
        evaluator = COCOeval_faster(
            COCO(dataset | {"annotations": truths}),
            COCO(dataset | {"annotations": results}),
            "bbox",
        )
        evaluator.evaluate()
        evaluator.accumulate()
        # (IoU thresholds, recalls, classes), for all areas and 100 boxes; -1 for an absent class.
        precision = 100 * evaluator.eval["precision"][..., 0, -1]
        present = np.flatnonzero(precision[0, 0] >= 0)
        return Score(
            float(precision[..., present].mean()),
            float(precision[0][:, present].mean()),
            len(images),
            {self._classes[i]: float(precision[..., i].mean()) for i in present},
            self._unscored,
        )

    def find_best_threshold(self) -> float:
        """Return the score threshold with the highest F1 at IoU 0.5, over all classes."""
        true_positives, false_positives, object_count = (
            np.zeros(len(CANDIDATE_THRESHOLDS)),
            np.zeros(len(CANDIDATE_THRESHOLDS)),
            0,
        )
        for _, match in self.match_images(CANDIDATE_THRESHOLDS[0]):
            true_positives += (match.true_positives.scores[:, None] >= CANDIDATE_THRESHOLDS).sum(0)
            false_positives += (match.false_positives.scores[:, None] >= CANDIDATE_THRESHOLDS).sum(
                0
            )
            object_count += len(match.true_positives) + len(match.false_negatives)
        if not true_positives.any():
            return FALLBACK_THRESHOLD
        f1 = 2 * true_positives / (true_positives + false_positives + object_count)
        # The F1 curve is flat and noisy at its peak, so take the median of the near-best
        # thresholds.
        return round(float(np.median(CANDIDATE_THRESHOLDS[f1 >= 0.98 * f1.max()])), 2)


def _create_coco_entry(
    index: int, image_id: int, class_id: int, box: list[float], crowd: bool = False
) -> dict[str, Any]:
    x1, y1, x2, y2 = box
    return {
        "id": index + 1,
        "image_id": image_id,
        "category_id": int(class_id),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "area": (x2 - x1) * (y2 - y1),
        "iscrowd": int(crowd),
    }
