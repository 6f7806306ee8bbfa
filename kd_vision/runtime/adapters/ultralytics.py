"""Ultralytics' exports: YOLOv5, YOLOv8 and YOLO11, the end-to-end YOLO26, and its RT-DETR."""

import re

import numpy as np

from kd_vision.runtime.adapters.input_format import InputFormat
from kd_vision.runtime.adapters.probe import GraphProbe, parse_literal
from kd_vision.runtime.adapters.third_party import (
    Candidates,
    ThirdPartyAdapter,
    contains_probabilities,
    convert_centers_to_corners,
    find_strides,
)
from kd_vision.utils.array_types import Array

V5_ANCHORS_PER_CELL = 3


class UltralyticsAdapter(ThirdPartyAdapter):
    """The metadata has the class names and the stride, unless another tool has removed it."""

    input_format = InputFormat("centered letterbox")
    score_threshold = 0.25

    def __init__(self, probe: GraphProbe) -> None:
        super().__init__(probe)
        self.stored_names = _read_names(probe)
        self.class_count = self._count_classes(_get_rows(probe))
        if probe.metadata.get("stride") == "64":
            self.stride = 64

    def _count_classes(self, rows: Array) -> int | None:
        return len(self.stored_names) or None


class YoloV5Adapter(UltralyticsAdapter):
    """A row per anchor box: center, size, objectness and the class probabilities."""

    family, nms_iou = "YOLOv5", 0.6

    @classmethod
    def recognize(cls, probe: GraphProbe) -> bool:
        rows = _get_rows(probe)
        has_anchors = find_strides(len(rows) / V5_ANCHORS_PER_CELL, probe.image_input.size)
        return bool(has_anchors) and rows.shape[1] > 5 and contains_probabilities(rows[:, 4:])

    def _count_classes(self, rows: Array) -> int:
        return int(rows.shape[1]) - 5

    def decode(self, outputs: list[Array], input_size: tuple[int, int]) -> Candidates:
        (rows,) = outputs
        return Candidates(convert_centers_to_corners(rows), rows[:, 4:5] * rows[:, 5:])


class YoloV8Adapter(UltralyticsAdapter):
    """A column per anchor point: center, size and the class probabilities."""

    family, nms_iou = "Ultralytics YOLO", 0.7

    @classmethod
    def recognize(cls, probe: GraphProbe) -> bool:
        rows = _get_rows(probe).T
        has_anchors = find_strides(len(rows), probe.image_input.size)
        return bool(has_anchors) and contains_probabilities(rows[:, 4:])

    def _count_classes(self, rows: Array) -> int:
        return len(rows) - 4

    def decode(self, outputs: list[Array], input_size: tuple[int, int]) -> Candidates:
        rows = outputs[0].T
        return Candidates(convert_centers_to_corners(rows), rows[:, 4:])


class EndToEndAdapter(UltralyticsAdapter):
    """A row per detection: corners, score and class id. An export with `nms=True` is the same."""

    family = "Ultralytics end-to-end YOLO"

    @classmethod
    def recognize(cls, probe: GraphProbe) -> bool:
        # Other publishers use this shape with other input formats, so the metadata is required.
        return "names" in probe.metadata and _has_label_column(_get_rows(probe))

    def decode(self, outputs: list[Array], input_size: tuple[int, int]) -> Candidates:
        (rows,) = outputs
        return Candidates(rows[:, :4], self.expand_labels(rows[:, 5], rows[:, 4]))


class UltralyticsRtDetrAdapter(UltralyticsAdapter):
    """A row per query: normalized center and size, then score and class id, or all class scores."""

    family = "Ultralytics RT-DETR"
    input_format = InputFormat("stretch")

    @classmethod
    def recognize(cls, probe: GraphProbe) -> bool:
        description = probe.metadata.get("head") or probe.metadata.get("description", "")
        is_rt_detr = re.search(r"(?i)rt-?detr", description.split(" model")[0])
        return bool(is_rt_detr) and contains_probabilities(_get_rows(probe)[:, 4:5])

    def __init__(self, probe: GraphProbe) -> None:
        self._has_labels = _has_label_column(_get_rows(probe))
        super().__init__(probe)

    def _count_classes(self, rows: Array) -> int | None:
        return super()._count_classes(rows) if self._has_labels else rows.shape[1] - 4

    def decode(self, outputs: list[Array], input_size: tuple[int, int]) -> Candidates:
        (rows,) = outputs
        scores = self.expand_labels(rows[:, 5], rows[:, 4]) if self._has_labels else rows[:, 4:]
        return Candidates(convert_centers_to_corners(rows) * np.float32(input_size * 2), scores)


def _get_rows(probe: GraphProbe) -> Array:
    """Return the detection output, or an empty matrix if the graph has other outputs."""
    rows, *others = probe.outputs.values()
    # Early YOLOv5 exports also output each level's raw (anchors, height, width, values) map.
    is_detector = rows.ndim == 2 and all(other.ndim == 4 for other in others)
    return rows if is_detector else np.zeros((0, 0))


def _has_label_column(rows: Array) -> bool:
    return rows.shape[1] == 6 and not (rows[:, 5] % 1).any() and contains_probabilities(rows[:, 4])


def _read_names(probe: GraphProbe) -> list[str]:
    names = parse_literal(probe.metadata.get("names", ""))
    if isinstance(names, dict):
        names = [names.get(index, "") for index in range(len(names))]
    return list(map(str, names)) if isinstance(names, list) else []
