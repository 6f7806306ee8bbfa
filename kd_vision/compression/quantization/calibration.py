"""Calibrates the INT8 range of each activation tensor."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnxruntime import quantization

from kd_vision.runtime.model_file import INPUT
from kd_vision.utils.array_types import Array

MOMENTUM = 0.01  # per batch
# Activations peak on objects. Averaging per-image extremes would clip half of those peaks.
BATCH_SIZE = 16
# High-frequency background texture can raise the extremes tenfold, in up to half of the images.
CLIPPING_QUANTILE, CLIPPING_MARGIN = 0.25, 1.3
OPERATORS = [
    "Conv",
    "Relu",
    "Clip",
    "Add",
    "Mul",
    "MatMul",
    "Gemm",
    "Resize",
    "GlobalAveragePool",
    "Concat",
]

# A moving average of each batch's extremes; that, clipped near typical ones; the global extremes.
RangeRule = Literal["average", "clipped", "full"]


class CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, tensors: Iterable[Array]) -> None:
        self._feeds = ({INPUT: tensor} for tensor in tensors)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


class Calibration:
    """A float graph, and the extremes of its tensors on each calibration input."""

    def __init__(
        self, graph: onnx.ModelProto, load_input: Callable[[int], Array], count: int
    ) -> None:
        self.graph, self.example_input = graph, load_input(0)
        rows = []
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(graph, source := Path(directory, "float.onnx"))
            calibrator = quantization.create_calibrator(
                source, OPERATORS, Path(directory, "augmented.onnx")
            )
            for index in range(count):
                calibrator.calibrate_tensors_range = None  # otherwise it accumulates
                calibrator.collect_data(CalibrationReader([load_input(index)]))
                rows.append(calibrator.compute_data())
        self._extremes = {
            name: np.array([row[name].range_value for row in rows]).reshape(-1, 2)
            for name in rows[0]
        }

    def compute_ranges(self, rule: RangeRule) -> dict[str, Array]:
        """Return each tensor's minimum and maximum for quantization."""
        return {
            name: _compute_range(extremes, rule).astype(extremes.dtype)
            for name, extremes in self._extremes.items()
        }


def _compute_range(extremes: Array, rule: RangeRule) -> Array:
    """`extremes` is (inputs, 2)."""
    batch_count = 1 if rule == "full" else max(1, len(extremes) // BATCH_SIZE)
    batch_ranges = [(batch.min(), batch.max()) for batch in np.array_split(extremes, batch_count)]
    average: Array = np.average(batch_ranges, 0, (1 - MOMENTUM) ** np.arange(batch_count)[::-1])
    if rule != "clipped":
        return average
    limits = CLIPPING_MARGIN * np.quantile(np.abs(extremes), CLIPPING_QUANTILE, 0)
    return np.asarray(average.clip(-limits, limits))
