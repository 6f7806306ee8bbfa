"""Explains a class that has no label and no pseudo-label, with its best candidates."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kd_vision.data.sample import Sample
from kd_vision.runtime.detections import Detections
from kd_vision.training.config import MIN_CLASS_SCORE
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.image_index import ImageRecord
from kd_vision.training.teachers.factory import suggest_name
from kd_vision.training.utils import distributed

CANDIDATE_IMAGES, CANDIDATES_PER_IMAGE = 6, 3
SUGGESTED_SCORE_FRACTION = 0.5  # of the best candidate's score


class MissingClass(NamedTuple):
    name: str
    candidates: list[tuple[Sample, Detections]]  # the highest score first
    hint: str  # similar class names of the teachers


def find_candidates(
    class_ids: Sequence[int],
    classes: list[str],
    ensemble: TeacherEnsemble,
    images: Sequence[ImageRecord],
    indices: Sequence[int],
) -> list[MissingClass]:
    """Search the cached outputs of the `images` at `indices`."""
    columns = ensemble.find_columns(classes)

    def detect_candidates(index: int) -> list[Detections]:
        predictions, results = ensemble.predict(images[index], columns), []
        for class_id in class_ids:
            scores = predictions.scores[:, class_id]
            rows = np.argsort(-scores, kind="stable")[:CANDIDATES_PER_IMAGE]
            rows = rows[scores[rows] >= max(scores.max(initial=0) / 2, MIN_CLASS_SCORE)]
            ids = np.full(len(rows), class_id)
            names = np.array(classes)[ids]
            results.append(Detections(predictions.boxes[rows], scores[rows], ids, names))
        return results

    by_class = zip(*distributed.map_indices(detect_candidates, indices), strict=True)
    alternatives = [n for teacher in ensemble.teachers for n in teacher.classes if n not in classes]
    missing = []
    for class_id, by_image in zip(class_ids, by_class, strict=True):
        pairs = zip(indices, by_image, strict=True)
        candidates = [
            (images[index].sample, detections) for index, detections in pairs if detections
        ]
        candidates.sort(key=lambda candidate: -candidate[1].scores[0])
        hint = suggest_name(classes[class_id], alternatives, 0.8)
        missing.append(MissingClass(classes[class_id], candidates[:CANDIDATE_IMAGES], hint))
    return missing


class MissingClasses(NamedTuple):
    classes: list[MissingClass]
    image_count: int  # that the teachers labelled
    is_sample: bool  # more images remain

    @property
    def candidates(self) -> list[tuple[Sample, Detections]]:
        return [candidate for entry in self.classes for candidate in entry.candidates]

    def summarize(self) -> str:
        names = ", ".join(repr(entry.name) for entry in self.classes)
        scope = "a sample of" if self.is_sample else "the"
        return f"no label or pseudo-label for {names} in {scope} {self.image_count} images."

    def describe(self, sheet_path: Path | None = None) -> str:
        """Return the problem and the next steps. `sheet_path` shows the `candidates`."""
        sentences = [self.summarize(), *(entry.hint for entry in self.classes if entry.hint)]
        best = {e.name: float(e.candidates[0][1].scores[0]) for e in self.classes if e.candidates}
        next_step = "Describe"
        if best and sheet_path:
            listed = ", ".join(f"{name} {score:.2f}" for name, score in best.items())
            assignments = shlex.join(
                f"{name}={max(SUGGESTED_SCORE_FRACTION * score, MIN_CLASS_SCORE):.2g}"
                for name, score in best.items()
            )
            sentences.append(
                f"{sheet_path} shows the best candidates ({listed}). "
                f"If they are correct, add --class-scores {assignments}."
            )
            next_step = "Otherwise describe"
        sentences.append(
            f"{next_step} the object with --prompts {shlex.quote(self.classes[0].name + '=TEXT')}, "
            "add a few images that label it to --data, or remove the class."
        )
        if self.is_sample:
            sentences.append(f"If it is only rare, set --sample-frames above {self.image_count}.")
        return " ".join(sentences)
