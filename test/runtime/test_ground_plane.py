import numpy as np
import pytest
from camera_support import FORWARD_QUATERNION, create_info, project_points
from hypothesis import given
from hypothesis import strategies as st

from kd_vision.runtime.camera_model import CameraModel
from kd_vision.runtime.ground_plane import GroundLocator
from kd_vision.runtime.rigid_transform import RigidTransform
from kd_vision.utils.errors import UserError

INFO = create_info(d=[-0.2, 0.05, 0, 0])
CAMERA = CameraModel(INFO, False)


def create_pitched_camera(position, pitch_degrees):
    """Looks along +y, and down by the pitch."""
    half_angle = np.radians(-90 - pitch_degrees) / 2
    return RigidTransform(position, (np.sin(half_angle), 0, 0, np.cos(half_angle)))


@given(st.floats(8, 65), st.floats(5, 100), st.floats(-50, 50))
def test_person_is_placed_on_the_ground_with_their_size(pitch, altitude, ground_height):
    pose = create_pitched_camera((3, 4, ground_height + altitude), pitch)
    foot = np.array([3, 4 + altitude / np.tan(np.radians(pitch)), ground_height])
    outline = foot + np.array([[-0.3, 0, 0], [0, 0, 1.8], [0.3, 0, 0], [0, 0, 0]])
    pixels = project_points(INFO, pose.compute_inverse().transform_points(outline))
    locator = GroundLocator(pixels[range(4), [0, 1, 0, 1]][None], CAMERA, pose, ground_height)
    boxes_3d = locator.compute_boxes()
    assert boxes_3d.positions[0] == pytest.approx(foot, abs=0.01)
    assert boxes_3d.centers[0] == pytest.approx(foot + np.array([0, 0, 0.9]), abs=0.01)
    assert boxes_3d.sizes[0] == pytest.approx([0.6, 0.6, 1.8], abs=0.01)
    offsets = pose.transform_points(locator.compute_points().points) - boxes_3d.centers[0]
    assert np.abs(offsets).max(0) == pytest.approx([0.28, 0, 0.84], abs=0.02)


def test_camera_that_looks_straight_down_gives_positions_and_bounded_sizes():
    corners = np.random.default_rng(0).uniform(0, 0.95, (200, 2))
    boxes, pose = np.hstack([corners, corners + 0.05]), create_pitched_camera((0, 0, 20), 90)
    boxes_3d = GroundLocator(boxes, CAMERA, pose, 0).compute_boxes()
    pixels = project_points(INFO, pose.compute_inverse().transform_points(boxes_3d.positions))
    np.testing.assert_allclose(pixels, corners + np.array([0.025, 0.05]), atol=1e-4)
    assert (boxes_3d.sizes[:, 2] < 3 * boxes_3d.sizes[:, 0]).all()


def test_box_that_ends_at_or_above_the_horizon_is_omitted():
    boxes = np.array([[0.4, 0.1, 0.6, bottom] for bottom in (0.3, 0.495, 0.8)])
    pose = RigidTransform((0, 0, 1), FORWARD_QUATERNION)
    assert GroundLocator(boxes, CAMERA, pose, 0).compute_boxes().rows.tolist() == [2]
    assert GroundLocator(boxes[:1], CAMERA, pose, 0).compute_points().points.shape == (0, 3)


def test_camera_below_the_ground_is_rejected():
    with pytest.raises(UserError, match=r"z = 1\.00 m .* ground_height \(2 m\)"):
        GroundLocator(np.zeros((0, 4)), CAMERA, RigidTransform((0, 0, 1), FORWARD_QUATERNION), 2)
