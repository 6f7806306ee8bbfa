"""The teacher interface."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kd_vision.utils.array_types import Array, Boxes, Image

SOFTMAX_POSITIVE_THRESHOLD, SOFTMAX_IGNORE_THRESHOLD = 0.7, 0.3
SIGMOID_POSITIVE_THRESHOLD, SIGMOID_IGNORE_THRESHOLD = (
    0.45,
    0.25,
)  # focal loss gives lower scores
MAX_BOXES = 100


def create_empty_feature_map() -> Array:
    return np.zeros((0, 0, 0), np.float16)


@dataclass(frozen=True)
class TeacherOutput:
    """A teacher's output for one image: a row per object, and an optional feature map."""

    boxes: Boxes
    logits: Array  # (n, classes + 1) float16, the background last, which is 0 for a sigmoid head
    features: Array  # (n, width) float16
    feature_map: Array = field(
        default_factory=create_empty_feature_map
    )  # (rows, columns, width) float16


class TeacherInput(NamedTuple):
    """A preprocessed image. Those whose `pixels` have equal shapes may form a batch."""

    pixels: Array  # in the teacher's own layout
    image_size: tuple[int, int]  # width and height of the original
    content_size: tuple[int, int]  # of `pixels` without the padding


DeferredEntry = Callable[[], TeacherOutput]  # thread-safe postprocessing


def get_image_size(image: Image) -> tuple[int, int]:
    return image.shape[1], image.shape[0]


def compute_softmax(logits: Array) -> Array:
    exponentials = np.exp(logits.astype(np.float32) - logits.max(-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))


class Teacher(ABC):
    name: str
    classes: list[str]  # in logit order; an empty name marks an unused logit
    softmax = False
    validated_thresholds: Sequence[float] = ()  # positive ones, per class, from cross-validation
    distills = True  # whether its logits and features are targets, besides its pseudo-labels
    min_score = 0.05  # below any threshold, so that changing one needs no new inference
    batch_size = 1  # the most inputs that `encode_batch` receives

    @property
    @abstractmethod
    def network(self) -> nn.Module:
        """The unmodified network."""

    @property
    @abstractmethod
    def preprocessing(self) -> list[Any]:
        """Every setting that affects the output, for the fingerprint."""

    @abstractmethod
    def get_resize_scale(self, width: int, height: int) -> tuple[float, float]:
        """Return the x and y scale that preprocessing applies to an image of this size."""

    @abstractmethod
    def __call__(self, image: Image) -> TeacherOutput: ...

    def encode_image(self, image: Image) -> TeacherOutput:
        """Return the cache entry: the slow part of the output, which no class name affects."""
        return self(image)

    def preprocess_image(self, image: Image) -> TeacherInput:
        """Return an input of `encode_batch`. It is thread-safe."""
        return TeacherInput(image, get_image_size(image), get_image_size(image))

    def encode_batch(self, inputs: Sequence[TeacherInput]) -> list[DeferredEntry]:
        """Run `encode_image` for inputs of equal shape."""
        entries = [self.encode_image(teacher_input.pixels) for teacher_input in inputs]
        return [partial(entries.__getitem__, index) for index in range(len(entries))]

    def decode_entry(self, entry: TeacherOutput) -> TeacherOutput:
        """Return the output for an entry of `encode_image`."""
        return entry

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the function `encode_image`."""
        return self._hash_network([*self.preprocessing, self.min_score])

    @property
    def output_fingerprint(self) -> str | None:
        """Identifies the decoded outputs, if an earlier version cached those."""
        return None

    def _hash_network(self, settings: list[Any]) -> str:
        digest = hashlib.sha256(json.dumps(settings).encode())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def scores(self, logits: Array) -> Array:
        """Return (n, classes), from 0 to 1."""
        if self.softmax:
            return compute_softmax(logits)[:, :-1]
        return np.asarray(np.exp(-np.logaddexp(0, -logits[:, :-1].astype(np.float32))))

    def get_default_thresholds(self) -> tuple[float, float]:
        """Return the positive and ignore thresholds."""
        return (
            (SOFTMAX_POSITIVE_THRESHOLD, SOFTMAX_IGNORE_THRESHOLD)
            if self.softmax
            else (SIGMOID_POSITIVE_THRESHOLD, SIGMOID_IGNORE_THRESHOLD)
        )

    def _create_output(self, boxes: Tensor, logits: Tensor, features: Tensor) -> TeacherOutput:
        """Keep the top rows above `min_score`. Only a softmax's `logits` include the background."""
        logits = logits.float().clamp(-1e4, 1e4)
        if not self.softmax:
            logits = nn.functional.pad(logits, (0, 1))
        max_scores = torch.from_numpy(self.scores(logits.cpu().numpy())).amax(-1)
        kept = max_scores.topk(min(MAX_BOXES, len(max_scores))).indices.sort().values
        kept = kept[max_scores[kept] >= self.min_score]
        return TeacherOutput(
            boxes.float().cpu()[kept].numpy(),
            logits.half().cpu()[kept].numpy(),
            features.half().cpu()[kept].numpy(),
        )
