"""Locates detections in the camera's optical frame, from a depth image."""

import numpy as np

from kd_vision.runtime.boxes_3d import (
    CLOUD_GRID,
    MIN_SIZE_METERS,
    Boxes3D,
    ObjectPoints,
    get_box_points,
)
from kd_vision.runtime.camera_model import CameraModel
from kd_vision.runtime.depth_image import DepthImage
from kd_vision.runtime.depth_layers import SAMPLE_GRID, find_nearest_layers
from kd_vision.runtime.depth_registration import DepthRegistration
from kd_vision.utils.array_types import Array, Boxes

MIN_VALID_FRACTION = 0.12  # below it, the valid samples are mostly background
# The center, and the midpoints of the left, right, top and bottom edges.
KEY_POINTS = np.array([[0.5, 0, 1, 0.5, 0.5], [0.5, 0.5, 0.5, 0, 1]])


class DepthLocator:
    """One frame's objects. `boxes` are normalized to the image.

    Without `registration`, the depth image must be aligned with the camera's.
    """

    def __init__(
        self,
        boxes: Boxes,
        camera: CameraModel,
        depth: DepthImage,
        registration: DepthRegistration | None = None,
    ) -> None:
        self._boxes, self._camera = boxes, camera
        self._depth, self._registration = depth, registration
        self.layers = find_nearest_layers(
            self._sample_depth(boxes, SAMPLE_GRID), MIN_VALID_FRACTION
        )

    def _sample_depth(self, boxes: Boxes, grid: Array) -> Array:
        if self._registration:
            return self._registration.sample_depth(self._depth, boxes, grid)
        return self._depth.read_meters(get_box_points(boxes, grid))

    def compute_boxes(self) -> Boxes3D:
        """Each center is on the visible surface, on the ray through the 2D box's center."""
        rows, near, distances, far = self.layers
        points = get_box_points(self._boxes[rows], KEY_POINTS)
        x, y = self._camera.unproject_points(points, clamp=True) * distances[:, None]
        centers = np.array([x[:, 0], y[:, 0], distances]).T
        tops = np.array([x[:, 3], y[:, 3], distances]).T
        sizes = np.array([x[:, 2] - x[:, 1], y[:, 4] - y[:, 3], far - near]).T
        return Boxes3D(rows, centers, centers, tops, np.maximum(sizes, MIN_SIZE_METERS))

    def compute_points(self) -> ObjectPoints:
        """Return the samples that are in each object's depth layer."""
        rows, near, _, far = self.layers
        meters = self._sample_depth(self._boxes[rows], CLOUD_GRID)
        rays = self._camera.unproject_points(get_box_points(self._boxes[rows], CLOUD_GRID))
        is_kept = np.isfinite(rays[0]) & (meters >= near[:, None] - MIN_SIZE_METERS)
        is_kept &= meters <= far[:, None] + MIN_SIZE_METERS
        points = np.dstack([*(rays * meters), meters])
        return ObjectPoints(rows[is_kept.nonzero()[0]], points[is_kept])
