"""A camera's calibration: converts between image points and rays.

Points have their coordinates on the first axis. Image points are normalized to 0..1, so that one
calibration serves any resolution. A ray is x/z and y/z in the optical frame.
"""

from typing import Any

import numpy as np

from kd_vision.utils.array_types import Array
from kd_vision.utils.errors import UserError

COEFFICIENT_COUNTS = {"plumb_bob": 8, "rational_polynomial": 8, "equidistant": 4}
TABLE_ANGLES = np.linspace(0, np.radians(88), 2048)  # from the optical axis
MAX_TANGENTIAL_ITERATIONS, TANGENTIAL_TOLERANCE = 30, 5e-4
ASPECT_RATIO_TOLERANCE = 0.03


class LensDistortion:
    """Tabulates the radial distortion, to invert it.

    `cv2.undistortPoints` iterates, and does not converge near the edges of a wide-angle image.
    """

    def __init__(self, model: str, coefficients: Array) -> None:
        count = COEFFICIENT_COUNTS.get(model)
        if not count or coefficients[count:].any():
            raise UserError(
                f"the distortion model {model!r} with {len(coefficients)} coefficients is not "
                f"supported: use one of {', '.join(COEFFICIENT_COUNTS)}, or a rectified image"
            )
        coefficients, radii = np.pad(coefficients, (0, count))[:count], np.tan(TABLE_ANGLES)
        if model == "equidistant":
            self._tangential = 0.0, 0.0
            distorted = TABLE_ANGLES * np.polyval([*coefficients[::-1], 1], TABLE_ANGLES**2)
        else:
            k1, k2, p1, p2, k3, k4, k5, k6 = coefficients.tolist()
            self._tangential = p1, p2
            distorted = radii * np.polyval([k3, k2, k1, 1], radii**2)
            distorted /= np.polyval([k6, k5, k4, 1], radii**2)
        # The model is valid up to the radius at which it stops increasing.
        end = 1 + int(np.argmin([*(np.diff(distorted) > 0), False]))
        self._radii, self._distorted_radii = radii[:end], distorted[:end]

    def distort_rays(self, rays: Array) -> Array:
        """A ray beyond the model's valid radius gives NaN."""
        distorted = _map_radii(rays, self._radii, self._distorted_radii, np.nan)
        return distorted + self._compute_tangential(rays) if any(self._tangential) else distorted

    def undistort_points(self, points: Array, clamp: bool) -> Array:
        """A point beyond the valid radius gives the outermost ray if `clamp`, and otherwise NaN."""
        radial_points = points
        for _ in range(MAX_TANGENTIAL_ITERATIONS if any(self._tangential) else 0):
            rays = _map_radii(radial_points, self._distorted_radii, self._radii, None)
            previous, radial_points = radial_points, points - self._compute_tangential(rays)
            if np.abs(radial_points - previous).max(initial=0) < TANGENTIAL_TOLERANCE:
                break
        fill_value = None if clamp else np.nan
        return _map_radii(radial_points, self._distorted_radii, self._radii, fill_value)

    def _compute_tangential(self, rays: Array) -> Array:
        (x, y), (p1, p2) = rays, self._tangential
        offsets, squared_radii = rays * (2 * p2 * x + 2 * p1 * y), x * x + y * y
        offsets[0] += p2 * squared_radii
        offsets[1] += p1 * squared_radii
        return np.asarray(offsets)


def _map_radii(points: Array, source: Array, target: Array, fill_value: float | None) -> Array:
    radii = np.sqrt(points[0] ** 2 + points[1] ** 2) + 1e-12
    return np.asarray(points * (np.interp(radii, source, target, right=fill_value) / radii))


class CameraModel:
    def __init__(self, info: Any, is_rectified: bool) -> None:
        """`info` has the fields of sensor_msgs/CameraInfo. P describes a rectified image, and K
        and D a raw one."""
        use_projection = info.p[0] and (is_rectified or not info.k[0])
        matrix = np.reshape(info.p, (3, 4)) if use_projection else np.reshape(info.k, (3, 3))
        size, origin = np.array([info.width, info.height]), np.zeros(2)
        if info.roi.width and info.roi.height:
            size = np.array([info.roi.width, info.roi.height])
            origin = np.array([info.roi.x_offset, info.roi.y_offset])
        coefficients = np.array([] if is_rectified else info.d, float)
        is_finite = np.isfinite(matrix).all() and np.isfinite(coefficients).all()
        if not (is_finite and (matrix.diagonal()[:2] > 0).all() and size.all()):
            raise UserError("its CameraInfo has no focal length or no size: calibrate the camera")
        self.size = size[0] / (info.binning_x or 1), size[1] / (info.binning_y or 1)
        self._focal = (matrix.diagonal()[:2] / size).reshape(2, 1, 1)
        # Calibrations have their origin at the first pixel's center, and boxes at its corner.
        self._center = ((matrix[:2, 2] + 0.5 - origin) / size).reshape(2, 1, 1)
        # An equidistant lens is no pinhole, even with zero coefficients.
        is_fisheye = info.distortion_model == "equidistant" and not is_rectified
        self._distortion = (
            LensDistortion(info.distortion_model, coefficients)
            if is_fisheye or coefficients.any()
            else None
        )

    def unproject_points(self, points: Array, clamp: bool = False) -> Array:
        """Convert (2, n, m) image points to rays. `clamp` is as for `undistort_points`."""
        rays: Array = (points - self._center) / self._focal
        return self._distortion.undistort_points(rays, clamp) if self._distortion else rays

    def project_rays(self, rays: Array) -> Array:
        """Convert (2, n, m) rays to image points."""
        distorted = self._distortion.distort_rays(rays) if self._distortion else rays
        return np.asarray(distorted * self._focal + self._center)


def check_aspect_ratio(
    name: str, size: tuple[float, float], reference_name: str, reference_size: tuple[float, float]
) -> None:
    """Two sizes can describe one view only if they differ by a common scale."""
    (width, height), (reference_width, reference_height) = size, reference_size
    if abs(width * reference_height / (height * reference_width) - 1) > ASPECT_RATIO_TOLERANCE:
        raise UserError(
            f"the {width:g}x{height:g} {name} has another aspect ratio than the "
            f"{reference_width:g}x{reference_height:g} {reference_name}"
        )
