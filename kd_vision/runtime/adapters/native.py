"""The adapter for kd_vision's own model files."""

from collections.abc import Sequence

from kd_vision.runtime.adapters.base import Adapter
from kd_vision.runtime.postprocessing import postprocess_predictions
from kd_vision.runtime.preprocessing import (
    LetterboxGeometry,
    check_size,
    compute_letterbox,
    letterbox,
)
from kd_vision.utils.array_types import Array, Boxes


class NativeAdapter(Adapter):
    check_size = staticmethod(check_size)
    compute_geometry = staticmethod(compute_letterbox)
    create_tensor = staticmethod(letterbox)

    def __init__(self, input_name: str, output_names: Sequence[str], nms_iou: float) -> None:
        self._input_name, self.output_names, self._nms_iou = input_name, output_names, nms_iou

    def get_input_size(self, tensor: Array) -> tuple[int, int]:
        return tensor.shape[2], tensor.shape[1]

    def create_feeds(self, tensor: Array) -> dict[str, Array]:
        return {self._input_name: tensor}

    def postprocess(
        self, outputs: list[Array], geometry: LetterboxGeometry, threshold: float
    ) -> tuple[Boxes, Array, Array]:
        boxes, scores, classes = (output[0] for output in outputs)
        return postprocess_predictions(
            boxes, scores, classes, threshold, self._nms_iou, geometry.resized_size
        )
