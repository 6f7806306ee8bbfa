"""A rotation and a translation between two coordinate frames."""

import math
from collections.abc import Sequence

import numpy as np

from kd_vision.utils.array_types import Array


class RigidTransform:
    """Maps points of a source frame into a target frame, as a TF transform does."""

    def __init__(self, translation: Sequence[float], quaternion: Sequence[float]) -> None:
        """`quaternion` is x, y, z, w."""
        norm = math.hypot(*quaternion)
        x, y, z, w = self.quaternion = tuple(float(part) / norm for part in quaternion)
        self.translation = np.array(translation, float)
        self.rotation = 2 * np.array(
            [
                [0.5 - y * y - z * z, x * y - z * w, x * z + y * w],
                [x * y + z * w, 0.5 - x * x - z * z, y * z - x * w],
                [x * z - y * w, y * z + x * w, 0.5 - x * x - y * y],
            ]
        )

    def transform_points(self, points: Array) -> Array:
        """`points` has the shape (..., 3)."""
        return np.asarray(points @ self.rotation.T + self.translation)

    def rotate_rays(self, rays: Array) -> Array:
        """Convert (2, n, m) rays of a camera's frame to (3, n, m) directions in the target's."""
        directions = self.rotation[:, :2] @ rays.reshape(2, -1) + self.rotation[:, 2:]
        return np.asarray(directions.reshape(3, *rays.shape[1:]))

    def compute_inverse(self) -> "RigidTransform":
        x, y, z, w = self.quaternion
        return RigidTransform((-self.translation @ self.rotation).tolist(), (-x, -y, -z, w))


IDENTITY = RigidTransform((0, 0, 0), (0, 0, 0, 1))
