"""YOLOX's exports, with or without `--decode_in_inference`."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from kd_vision.runtime.adapters.input_format import InputFormat
from kd_vision.runtime.adapters.probe import GraphProbe, probe_graph
from kd_vision.runtime.adapters.serialized_graph import set_input_shape
from kd_vision.runtime.adapters.third_party import (
    Candidates,
    ThirdPartyAdapter,
    contains_probabilities,
    convert_centers_to_corners,
    find_strides,
)
from kd_vision.runtime.preprocessing import LetterboxGeometry
from kd_vision.utils.array_types import Array, Boxes
from kd_vision.utils.errors import UserError

RESIZE_PROBE_SIZE = (128, 64)


class YoloxAdapter(ThirdPartyAdapter):
    """A row per anchor point: the box, the objectness, and the class probabilities."""

    family = "YOLOX"
    input_format = InputFormat("top-left letterbox", "BGR", std=(1, 1, 1))
    score_threshold, nms_iou = 0.3, 0.65

    @classmethod
    def recognize(cls, probe: GraphProbe) -> bool:
        rows, *others = probe.outputs.values()
        return (
            not others
            and rows.ndim == 2
            and bool(find_strides(len(rows), probe.image_input.size))
            and contains_probabilities(rows[:, 5:])
            # YOLOv6 has the same shape and another input format. Its objectness is always 1.
            and 0 <= rows[:, 4].min() < 1
        )

    def __init__(self, probe: GraphProbe) -> None:
        super().__init__(probe)
        (rows,) = probe.outputs.values()
        self.class_count = rows.shape[1] - 5
        self._strides = find_strides(len(rows), self.image_input.size)
        self.stride = self._strides[-1]
        # Decoded centers span the input, and raw ones are offsets of about one cell.
        self._is_decoded = rows[:, :2].max() > self.size / 2
        if not self._is_decoded:
            self._make_input_dynamic()

    def _make_input_dynamic(self) -> None:
        """YOLOX's exporter fixes the input's sides, although the graph rarely depends on them."""
        shape = (1, 3, "height", "width")
        content = set_input_shape(self.content, self.image_input.name, shape)
        with suppress(UserError):
            (rows,) = probe_graph(content, RESIZE_PROBE_SIZE).outputs.values()
            if find_strides(len(rows), RESIZE_PROBE_SIZE) == self._strides:
                self.content = content
                self.image_input = replace(self.image_input, is_dynamic=True)

    def compute_geometry(self, width: int, height: int, size: int) -> LetterboxGeometry:
        if size == self.size:  # the exported shape, as in the publisher's own inference
            return self.input_format.compute_geometry((width, height), self.image_input.size, None)
        return super().compute_geometry(width, height, size)

    def decode(self, outputs: list[Array], input_size: tuple[int, int]) -> Candidates:
        (rows,) = outputs
        boxes = (
            convert_centers_to_corners(rows)
            if self._is_decoded
            else decode_boxes(rows, input_size, self._strides)
        )
        return Candidates(boxes, rows[:, 4:5] * rows[:, 5:])


def decode_boxes(rows: Array, input_size: tuple[int, int], strides: tuple[int, ...]) -> Boxes:
    """Raw rows begin with the center's offset from its cell and the log size, both in strides."""
    cells, cell_strides = _create_grid(input_size, strides)
    boxes = np.hstack([rows[:, :2] + cells, np.exp(np.minimum(rows[:, 2:4], 20))])
    return convert_centers_to_corners(boxes * cell_strides)


@lru_cache(maxsize=16)
def _create_grid(input_size: tuple[int, int], strides: tuple[int, ...]) -> tuple[Array, Array]:
    """Return each anchor point's column and row, (n, 2), and its stride, (n, 1)."""
    width, height = input_size
    levels = [np.indices((height // s, width // s))[::-1].reshape(2, -1).T for s in strides]
    cell_strides = np.repeat(strides, [len(level) for level in levels])[:, None]
    return np.vstack(levels).astype(np.float32), cell_strides.astype(np.float32)
