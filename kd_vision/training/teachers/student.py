"""A trained student as the teacher of a smaller one."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from kd_vision.runtime.postprocessing import apply_nms
from kd_vision.runtime.preprocessing import compute_letterbox, invert_letterbox, letterbox
from kd_vision.student.backbone import normalize_model_input
from kd_vision.student.network import Student
from kd_vision.student.weights import find_training_size, load_weights
from kd_vision.training.teachers.base import Teacher, TeacherOutput
from kd_vision.training.utils.device import select_device
from kd_vision.utils.array_types import Image

MAX_CANDIDATES = 1000
NMS_IOU = 0.6


class StudentTeacher(Teacher):
    """It runs at the input size that it was trained at."""

    def __init__(self, name: str, weights: Path) -> None:
        self._student = load_weights(weights).eval().to(select_device())
        self.name, self.classes = name, self._student.classes
        self._size = find_training_size(weights, self._student)

    @property
    def network(self) -> Student:
        return self._student

    @property
    def preprocessing(self) -> list[Any]:
        return [self._size]

    def get_resize_scale(self, width: int, height: int) -> tuple[float, float]:
        return (self._size / max(width, height),) * 2

    @torch.no_grad()
    def __call__(self, image: Image) -> TeacherOutput:
        geometry = compute_letterbox(image.shape[1], image.shape[0], self._size)
        prediction = self._student(
            normalize_model_input(letterbox(image, geometry)).to(select_device())
        )
        boxes, logits, features = (tensor[0].cpu() for tensor in prediction[:3])
        scores, class_ids = logits.sigmoid().max(-1)
        anchors = scores.topk(min(MAX_CANDIDATES, len(scores))).indices
        corners = torch.from_numpy(invert_letterbox(boxes[anchors].numpy(), geometry, image))
        # A box in the padding is clipped to a line, and an untrained head can invert one.
        has_area = (corners[:, 2:] > corners[:, :2]).all(1)
        anchors, corners = anchors[has_area], corners[has_area]
        rows = apply_nms(
            corners.numpy(), scores[anchors].numpy(), np.asarray(class_ids[anchors]), NMS_IOU
        )
        return self._create_output(corners[rows], logits[anchors[rows]], features[anchors[rows]])
