"""Locates detections without depth: each stands where its box's bottom edge meets the ground."""

import math

import numpy as np

from kd_vision.runtime.boxes_3d import (
    CLOUD_GRID,
    MIN_SIZE_METERS,
    Boxes3D,
    ObjectPoints,
    get_box_points,
)
from kd_vision.runtime.camera_model import CameraModel
from kd_vision.runtime.rigid_transform import RigidTransform
from kd_vision.utils.array_types import Boxes
from kd_vision.utils.errors import UserError

# Nearer to the horizon, a pitch error of 0.1 degrees changes the distance by over 10%.
MIN_DEPRESSION_DEGREES = 1.0
MAX_FORESHORTENING = 3.0  # an object's height over its apparent one
# The bottom edge's midpoint, left and right ends, and the top edge's midpoint.
KEY_POINTS = np.array([[0.5, 0, 1, 0.5], [1, 1, 1, 0]])


class GroundLocator:
    """One frame's objects. `boxes` are normalized to the image.

    The ground is the plane z = `ground_height` of the target frame, whose z axis must point up.
    """

    def __init__(
        self,
        boxes: Boxes,
        camera: CameraModel,
        camera_to_target: RigidTransform,
        ground_height: float,
    ) -> None:
        self._transform, origin = camera_to_target, camera_to_target.translation
        altitude = origin[2] - ground_height
        if altitude <= 0:
            raise UserError(
                f"the camera is at z = {origin[2]:.2f} m in target_frame, "
                f"which is not above ground_height ({ground_height:g} m)"
            )
        rays = camera.unproject_points(get_box_points(boxes, KEY_POINTS), clamp=True)
        directions = camera_to_target.rotate_rays(rays).T  # (key point, box, xyz)
        min_descent = math.sin(math.radians(MIN_DEPRESSION_DEGREES))
        bottoms = directions[0]
        rows = np.flatnonzero(-bottoms[:, 2] >= min_descent * np.linalg.norm(bottoms, axis=1))
        directions = directions[:, rows]
        # The key points at the depth of the ground contact, relative to the camera.
        bottom, left, right, top = directions * (altitude / -directions[0, :, 2:])
        self._width_vectors = right - left
        widths, apparent_heights = np.linalg.norm([right - left, top - bottom], axis=2)
        # The top edge's ray passes over the contact at the object's height. From straight above,
        # that is ill-conditioned, and the apparent height replaces it.
        top_ranges = np.maximum(np.hypot(top[:, 0], top[:, 1]), 1e-9)
        heights = altitude + top[:, 2] * np.hypot(bottom[:, 0], bottom[:, 1]) / top_ranges
        is_plausible = (heights > 0) & (heights <= MAX_FORESHORTENING * apparent_heights)
        heights = np.where(is_plausible, heights, apparent_heights)
        positions, upward = bottom + origin, heights[:, None] * [0, 0, 1]
        sizes = np.maximum(np.array([widths, widths, heights]).T, MIN_SIZE_METERS)
        self._boxes = Boxes3D(rows, positions, positions + upward / 2, positions + upward, sizes)

    def compute_boxes(self) -> Boxes3D:
        """Return upright boxes in the target frame, as deep as they are wide."""
        return self._boxes

    def compute_points(self) -> ObjectPoints:
        """Return a grid on the upright rectangle over each box's bottom edge."""
        boxes, (across, upward) = self._boxes, CLOUD_GRID[:, :, None]
        points = boxes.positions[:, None] + (across - 0.5) * self._width_vectors[:, None]
        points += upward * (boxes.tops - boxes.positions)[:, None]
        points = self._transform.compute_inverse().transform_points(points.reshape(-1, 3))
        return ObjectPoints(boxes.rows.repeat(len(across)), points)
