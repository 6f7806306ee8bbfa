"""Samples the depth image of another sensor at a camera's boxes, without warping the image."""

import numpy as np

from kd_vision.runtime.boxes_3d import get_box_points
from kd_vision.runtime.camera_model import CameraModel
from kd_vision.runtime.depth_image import NO_READING, DepthImage
from kd_vision.runtime.depth_layers import SAMPLE_GRID, find_nearest_layers
from kd_vision.runtime.rigid_transform import RigidTransform
from kd_vision.utils.array_types import Array, Boxes

MIN_DISTANCE_METERS = 0.2
MAX_PARALLAX_BOXES = 10  # limits the search, so that a tenth of the samples are on the object
MIN_SEARCH_HIT_FRACTION = 0.01
# A golden-ratio sequence spreads the inverse distances evenly over any part of the grid.
SEARCH_FRACTIONS = (np.arange(SAMPLE_GRID.shape[1]) * 0.618034 + 0.5) % 1


class DepthRegistration:
    """Where a point appears in the depth image depends on its distance, which is unknown.

    The samples therefore assume a distance, and a reading counts only if its own 3D point projects
    into the box.
    """

    def __init__(
        self, camera: CameraModel, depth_camera: CameraModel, depth_to_camera: RigidTransform
    ) -> None:
        self._camera, self._depth_camera = camera, depth_camera
        self._to_camera, self._to_depth = depth_to_camera, depth_to_camera.compute_inverse()

    def sample_depth(self, depth: DepthImage, boxes: Boxes, grid: Array) -> Array:
        """Return (n, m) depths along the camera's axis, at (2, m) fractions of each box."""
        rays = self._camera.unproject_points(get_box_points(boxes, SAMPLE_GRID), clamp=True)
        box_sizes = np.ptp(rays, axis=2).min(0)[:, None]
        baseline = max(float(np.linalg.norm(self._to_camera.translation)), 1e-9)
        max_inverse = np.minimum(1 / MIN_DISTANCE_METERS, MAX_PARALLAX_BOXES * box_sizes / baseline)
        candidates = self._read_in_boxes(depth, boxes, rays, max_inverse * SEARCH_FRACTIONS)
        layers = find_nearest_layers(candidates, MIN_SEARCH_HIT_FRACTION)
        inverse_distances = np.zeros((len(boxes), 1))
        inverse_distances[layers.rows, 0] = 1 / layers.median
        if grid is not SAMPLE_GRID:
            rays = self._camera.unproject_points(get_box_points(boxes, grid), clamp=True)
        return self._read_in_boxes(depth, boxes, rays, inverse_distances)

    def _read_in_boxes(
        self, depth: DepthImage, boxes: Boxes, rays: Array, inverse_distances: Array
    ) -> Array:
        with np.errstate(all="ignore"):  # a ray outside either camera's view gives NaN
            directions = self._to_depth.rotate_rays(rays)
            directions += self._to_depth.translation[:, None, None] * inverse_distances
            depth_rays = directions[:2] / directions[2]
            pixels = self._depth_camera.project_rays(depth_rays)
            is_valid = ((pixels >= 0) & (pixels < 1)).all(0) & (directions[2] > 0)
            meters = depth.read_meters(np.where(is_valid, pixels, 0))
            points = self._to_camera.rotate_rays(depth_rays) * meters
            points += self._to_camera.translation[:, None, None]
            pixels = self._camera.project_rays(points[:2] / points[2])
            corners = boxes.T[:, :, None]
            is_valid &= ((pixels >= corners[:2]) & (pixels <= corners[2:])).all(0)
            is_valid &= (meters < NO_READING) & (points[2] > 0)
        return np.asarray(np.where(is_valid, points[2], NO_READING))
