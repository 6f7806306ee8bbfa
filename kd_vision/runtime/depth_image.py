"""Reads distances from a depth image."""

from typing import NamedTuple

import numpy as np

from kd_vision.utils.array_types import Array
from kd_vision.utils.errors import UserError

NO_READING = 1e6  # meters; finite, so that it sorts last and is safe in arithmetic
PLAUSIBLE_METERS = (0.02, 150.0)
PLAUSIBILITY_STRIDE = 16


class DepthImage(NamedTuple):
    values: Array  # (height, width) uint16 or float32
    meters_per_unit: float

    def read_meters(self, points: Array) -> Array:
        """Return the depth at (2, ...) image points, from 0 to 1."""
        height, width = self.values.shape
        columns, rows = (points[0] * width).astype(np.intp), (points[1] * height).astype(np.intp)
        columns, rows = np.minimum(columns, width - 1), np.minimum(rows, height - 1)
        return self._convert_to_meters(self.values.take(rows * width + columns))

    def _convert_to_meters(self, values: Array) -> Array:
        """0, NaN, infinity and a saturated 16-bit value become NO_READING."""
        limit = 2**16 - 1 if values.dtype.kind == "u" else NO_READING / self.meters_per_unit
        meters = values.astype(float) * self.meters_per_unit
        return np.asarray(np.where((values > 0) & (values < limit), meters, NO_READING))

    def check_unit(self, distances: Array) -> None:
        """Raise if one of the objects' `distances`, and nearly all readings, are implausible."""
        low, high = PLAUSIBLE_METERS
        if all(low <= distance <= high for distance in distances.tolist()):
            return
        meters = self._convert_to_meters(self.values[::PLAUSIBILITY_STRIDE, ::PLAUSIBILITY_STRIDE])
        near, median, far = np.percentile([*meters[meters < NO_READING], *distances], [5, 50, 95])
        if near > high or far < low:
            raise UserError(
                f"the depth image's median of {median:.4g} m is implausible: set depth_scale to "
                "its meters per unit, such as 0.001 for millimeters"
            )
