"""Calibrations and synthetic scenes for the 3D tests. OpenCV's projection is the reference."""

from types import SimpleNamespace

import cv2
import numpy as np

from kd_vision.runtime.rigid_transform import RigidTransform

WIDTH, HEIGHT = 640, 480
IMAGE_SIZE = np.array([WIDTH, HEIGHT])
# An optical frame that looks along its parent's x axis, with z up.
FORWARD_QUATERNION = (-0.5, 0.5, -0.5, 0.5)


def create_info(focal=400.0, model="plumb_bob", d=(), **fields):
    """The fields of a CameraInfo. P's focal length is 0.8 of K's."""
    k = np.array([[focal, 0, 325], [0, 1.02 * focal, 236], [0, 0, 1]])
    p = np.array([[0.8 * focal, 0, 319.5, 0], [0, 0.8 * focal, 239.5, 0], [0, 0, 1, 0]])
    roi = SimpleNamespace(width=0, height=0)
    defaults = {"width": WIDTH, "height": HEIGHT, "binning_x": 0, "binning_y": 0, "roi": roi}
    return SimpleNamespace(
        k=k.ravel(), p=p.ravel(), d=list(d), distortion_model=model, **defaults | fields
    )


def project_points(info, points):
    """Return the normalized raw image points of (n, 3) points in the optical frame."""
    project = (
        cv2.fisheye.projectPoints if info.distortion_model == "equidistant" else cv2.projectPoints
    )
    points, zero = np.array(points, float).reshape(-1, 1, 3), np.zeros((3, 1))
    pixels, _ = project(
        points, zero, zero, info.k.reshape(3, 3), np.array(info.d or [0] * 4, float)
    )
    return (pixels.reshape(-1, 2) + 0.5) / IMAGE_SIZE


def create_transform(translation, rotation_vector):
    angle = np.linalg.norm(rotation_vector)
    vector_part = np.multiply(rotation_vector, 0.5 * np.sinc(angle / 2 / np.pi))
    return RigidTransform(translation, (*vector_part, np.cos(angle / 2)))


def render_depth(matrix, size, sensor_to_camera, corners, wall_meters):
    """A pinhole sensor's view of a rectangle, between two `corners` at one z, before a wall."""
    columns, rows = np.meshgrid(*map(np.arange, size))
    rays = np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(matrix).T
    directions, origin = rays @ sensor_to_camera.rotation.T, sensor_to_camera.translation
    near, far = ((z - origin[2]) / directions[..., 2] for z in (corners[0][2], wall_meters))
    hits = (origin + directions * near[..., None])[..., :2]
    is_object = ((hits >= corners[0][:2]) & (hits <= corners[1][:2])).all(2)
    return np.where(is_object, near, far).astype(np.float32)
