"""The teachers that are fitted to labelled examples. They supply pseudo-labels only."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from kd_vision.training.teachers.base import Teacher, TeacherOutput
from kd_vision.training.teachers.open_vocabulary import OwlTeacher, suppress_duplicates
from kd_vision.training.teachers.student import StudentTeacher
from kd_vision.utils.array_types import Array, Image


def _drop_features(output: TeacherOutput) -> TeacherOutput:
    return replace(output, features=np.zeros((len(output.boxes), 0), np.float16))


class FewShotStudentTeacher(StudentTeacher):
    distills = False

    def __init__(self, weights: Path) -> None:
        super().__init__("a student trained on the examples", weights)

    def get_resize_scale(self, width: int, height: int) -> tuple[float, float]:
        """Report no downscaling, to get no tiles: it knows objects only at the examples' scale."""
        return 1, 1

    def decode_entry(self, entry: TeacherOutput) -> TeacherOutput:
        return _drop_features(entry)


class EmbeddingClassifierTeacher(Teacher):
    """A linear classifier on an OWL model's box embeddings. It shares that model's cache."""

    distills = False

    def __init__(
        self, encoder: OwlTeacher, classes: list[str], weights: Array, biases: Array
    ) -> None:
        """`weights` is (width, classes)."""
        self.name = f"a classifier on the box embeddings of {Path(encoder.name).name}"
        self.classes = list(classes)
        self._encoder, self._weights, self._biases = encoder, weights, biases

    @property
    def network(self) -> nn.Module:
        network: nn.Module = self._encoder.network
        return network

    @property
    def preprocessing(self) -> list[Any]:
        return self._encoder.preprocessing

    @cached_property
    def fingerprint(self) -> str:
        return self._encoder.fingerprint

    def get_resize_scale(self, width: int, height: int) -> tuple[float, float]:
        return self._encoder.get_resize_scale(width, height)

    def encode_image(self, image: Image) -> TeacherOutput:
        return self._encoder.encode_image(image)

    def decode_entry(self, entry: TeacherOutput) -> TeacherOutput:
        logits = entry.features.astype(np.float32) @ self._weights + self._biases
        kept = suppress_duplicates(entry.boxes, logits, entry.features, self.min_score)
        return _drop_features(self._create_output(*kept))

    def __call__(self, image: Image) -> TeacherOutput:
        return self.decode_entry(self.encode_image(image))
