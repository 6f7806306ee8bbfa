from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from camera_support import IMAGE_SIZE, create_info, create_transform, project_points
from hypothesis import given
from hypothesis import strategies as st

from kd_vision.runtime.camera_model import CameraModel
from kd_vision.runtime.depth import DepthLocator
from kd_vision.runtime.depth_image import DepthImage
from kd_vision.utils.errors import UserError

LENSES = {
    "barrel": create_info(600, d=[-0.3, 0, 0, 0, 0]),
    "wide": create_info(380, d=[-0.32, 0.13, 0.002, -0.003, -0.02]),
    "pincushion": create_info(500, d=[0.2, 0.05, -0.004, 0.002, 0]),
    "rational": create_info(
        370, "rational_polynomial", [0.9, 0.1, 1e-3, -1e-3, 0, 1.25, 0.3, 0.01]
    ),
    "fisheye": create_info(290, "equidistant", [-0.01, 0.04, -0.04, 0.008]),
    "ideal fisheye": create_info(290, "equidistant", [0, 0, 0, 0]),
}
MAX_RADII = {"barrel": 1.0, "wide": 1.6, "rational": 3}  # where these models stop increasing


@pytest.mark.parametrize("name", LENSES)
def test_raw_image_position_is_within_a_thousandth_of_the_range_across_the_view(name):
    info, random = LENSES[name], np.random.default_rng(0)
    radii = np.tan(random.uniform(0, np.arctan(MAX_RADII.get(name, 8)), 3000))
    angles = random.uniform(0, 2 * np.pi, len(radii))
    points = 2 * np.array([radii * np.cos(angles), radii * np.sin(angles), np.ones_like(radii)]).T
    centers = project_points(info, points)
    is_visible = ((centers > 0) & (centers < 1)).all(1)
    points, centers = points[is_visible], centers[is_visible]
    assert np.abs(centers - 0.5).min(1).max() > 0.46  # the points reach the image's corners
    camera, boxes = CameraModel(info, False), np.hstack([centers - 0.01, centers + 0.01])
    located = DepthLocator(boxes, camera, DepthImage(np.full((48, 64), 2.0), 1)).compute_boxes()
    errors = np.linalg.norm(located.centers - points, axis=1) / np.linalg.norm(points, axis=1)
    assert errors.max() < 0.001
    projected = camera.project_rays(points.T[:2, None] / 2)
    np.testing.assert_allclose(projected[:, 0].T, centers, atol=1e-4)


def test_rectified_image_uses_p_and_ignores_the_distortion():
    rays = CameraModel(LENSES["barrel"], True).unproject_points(np.reshape([1, 0.5], (2, 1, 1)))
    assert rays.ravel() == pytest.approx([320 / 480, 0])


def test_region_of_interest_and_binning_give_the_full_frames_rays():
    roi = SimpleNamespace(x_offset=100, y_offset=50, width=400, height=200)
    full = CameraModel(LENSES["barrel"], False)
    cropped = CameraModel(create_info(600, d=LENSES["barrel"].d, roi=roi, binning_x=2), False)
    point = np.reshape([200, 200] / IMAGE_SIZE, (2, 1, 1))
    rays = cropped.unproject_points(np.reshape([0.25, 0.75], (2, 1, 1)))
    np.testing.assert_allclose(rays, full.unproject_points(point))
    assert cropped.size == (200, 200)


def test_point_beyond_the_lens_models_range_is_nan_or_clamped():
    camera, corner = CameraModel(create_info(d=[-0.3]), False), np.ones((2, 1, 1))
    assert np.isnan(camera.unproject_points(corner)).all()
    radius = np.linalg.norm(camera.unproject_points(corner, clamp=True))
    assert radius == pytest.approx(0.9**-0.5, abs=0.01)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        (create_info(0.0), "calibrate the camera"),
        (create_info(width=0), "calibrate the camera"),
        (create_info(d=[np.nan]), "calibrate the camera"),
        (create_info(model="double_sphere", d=[0.5, 0.5]), "'double_sphere' with 2 coefficients"),
        (
            create_info(model="rational_polynomial", d=[0.1] * 14),
            "14 coefficients is not supported",
        ),
    ],
)
def test_unusable_calibration_is_rejected(info, message):
    with pytest.raises(UserError, match=message):
        CameraModel(info, False)


@given(st.integers(0, 999))
def test_rigid_transform_matches_rodrigues_and_its_inverse_restores_points(seed):
    translation, rotation_vector, *points = np.random.default_rng(seed).normal(size=(6, 3))
    transform = create_transform(translation, rotation_vector)
    moved = transform.transform_points(np.array(points))
    np.testing.assert_allclose(moved, points @ cv2.Rodrigues(rotation_vector)[0].T + translation)
    np.testing.assert_allclose(transform.compute_inverse().transform_points(moved), points)
