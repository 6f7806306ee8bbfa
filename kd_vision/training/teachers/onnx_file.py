"""A third-party ONNX detector as a teacher."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from kd_vision.runtime.adapters.third_party import ThirdPartyAdapter
from kd_vision.runtime.detector import Detector
from kd_vision.runtime.preprocessing import invert_letterbox
from kd_vision.training.teachers.base import Teacher, TeacherOutput
from kd_vision.training.utils.device import get_thread_count
from kd_vision.utils.array_types import Image
from kd_vision.utils.errors import UserError

MIN_PROBABILITY = 1e-4  # stands for the class scores that a graph does not output


class OnnxTeacher(Teacher):
    """It runs at its exported size. A graph outputs no features, so it has no contrastive loss."""

    def __init__(self, name: str, path: Path, class_names: Sequence[str]) -> None:
        self.detector = Detector(path, threads=get_thread_count(), class_names=class_names)
        adapter = self.detector.model.adapter
        if not isinstance(adapter, ThirdPartyAdapter):
            raise UserError(f"the teacher {name} is an exported student: name its run directory")
        self.name, self.classes, self.adapter = name, self.detector.classes, adapter

    @property
    def network(self) -> nn.Module:
        """The weights are in ONNX Runtime. `preprocessing` has their checksum."""
        return nn.Module()

    @property
    def preprocessing(self) -> list[Any]:
        model = self.detector.model
        return [model.checksum, model.info.preprocessing, model.info.nms_iou]

    def get_resize_scale(self, width: int, height: int) -> tuple[float, float]:
        resized_width, resized_height = self.detector.compute_geometry(width, height).resized_size
        return resized_width / width, resized_height / height

    def __call__(self, image: Image) -> TeacherOutput:
        geometry, tensor = self.detector.preprocess(image)
        outputs = self.detector.infer(tensor)
        candidates = self.adapter.select_candidates(outputs, geometry, self.min_score)
        # An end-to-end detector repeats a box for each of its likely classes.
        boxes, rows = np.unique(candidates.boxes, axis=0, return_inverse=True)
        scores = np.zeros((len(boxes), len(self.classes)), np.float32)
        np.maximum.at(scores, rows.reshape(-1), candidates.class_scores)
        return self._create_output(
            torch.from_numpy(invert_letterbox(boxes, geometry, image)),
            torch.from_numpy(scores).logit(MIN_PROBABILITY),
            torch.zeros(len(boxes), 0),
        )
