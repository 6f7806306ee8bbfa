from contextlib import nullcontext

import numpy as np
import pytest
from camera_support import create_info, create_transform, project_points, render_depth
from hypothesis import given
from hypothesis import strategies as st

from kd_vision.runtime.boxes_3d import transform_boxes
from kd_vision.runtime.camera_model import CameraModel
from kd_vision.runtime.depth import DepthLocator
from kd_vision.runtime.depth_image import DepthImage
from kd_vision.runtime.depth_registration import DepthRegistration
from kd_vision.runtime.rigid_transform import IDENTITY, RigidTransform
from kd_vision.utils.errors import UserError

CAMERA = CameraModel(create_info(800, width=640, height=480), True)  # 1 wide, 0.75 high at z = 1
BOX = np.array([[0.5, 0.2, 0.9, 0.8]])


@given(
    meters=st.floats(0.4, 8),
    filled=st.floats(0.2, 1),
    holes=st.floats(0, 0.6),
    hole=st.sampled_from([0, np.nan, np.inf]),
)
def test_depth_estimate_ignores_holes_background_and_outliers(meters, filled, holes, hole):
    random = np.random.default_rng(0)
    depth = np.full((200, 200), 1.5 * meters + 1)
    depth[40:160, round(140 - 40 * filled) : round(140 + 40 * filled)] = meters
    depth[random.random(depth.shape) < 0.02] = 0.1
    depth[random.random(depth.shape) < holes] = hole
    locator = DepthLocator(BOX, CAMERA, DepthImage(depth, 1))
    boxes_3d, points = locator.compute_boxes(), locator.compute_points().points
    assert boxes_3d.centers[0] == pytest.approx([0.2 * meters, 0, meters])
    assert boxes_3d.sizes[0, :2] == pytest.approx([0.4 * meters, 0.45 * meters])
    assert len(points) > 10
    assert points[:, 2] == pytest.approx(meters)
    assert np.abs(points[:, 0] / meters - 0.2).max() < 0.2 * filled + 0.01


@pytest.mark.parametrize("no_reading", [0, 65535])
def test_object_without_valid_depth_is_omitted(no_reading):
    depth = np.full((200, 200), 5000, np.uint16)
    depth[45:155, 104:176] = no_reading
    locator = DepthLocator(np.vstack([BOX, [0, 0, 0.2, 0.2]]), CAMERA, DepthImage(depth, 0.001))
    assert locator.compute_boxes().rows.tolist() == [1]
    assert locator.compute_boxes().centers[0, 2] == pytest.approx(5)
    assert set(locator.compute_points().rows) == {1}


@pytest.mark.parametrize("registration", [None, DepthRegistration(CAMERA, CAMERA, IDENTITY)])
def test_frame_without_detections_gives_empty_results(registration):
    locator = DepthLocator(BOX[:0], CAMERA, DepthImage(np.ones((9, 12)), 1), registration)
    assert transform_boxes(locator.compute_boxes(), IDENTITY).centers.shape == (0, 3)
    assert locator.compute_points().points.shape == (0, 3)


@pytest.mark.parametrize(
    ("background", "distance", "is_plausible"),
    [(4000, 1500, False), (0.004, 0.002, False), (20, 300, True), (1000, 5, True)],
)
def test_depth_unit_is_rejected_only_if_the_whole_frame_is_implausible(
    background, distance, is_plausible
):
    with nullcontext() if is_plausible else pytest.raises(UserError, match="set depth_scale"):
        DepthImage(np.full((96, 96), background, np.float32), 1).check_unit(np.array([distance]))


@given(st.integers(0, 9999), st.sampled_from([0.015, 0.06, 0.25]), st.sampled_from([0, -0.2]))
def test_depth_of_another_sensor_is_registered_within_one_percent(seed, baseline, k1):
    random = np.random.default_rng(seed)
    offset = baseline * np.array([random.choice([-1, 1]), *random.uniform(-0.4, 0.4, 2)])
    depth_to_camera = create_transform(offset, random.uniform(-0.06, 0.06, 3))
    center = random.uniform(1, 4) * np.array([*random.uniform(-0.25, 0.25, 2), 1])
    half_size = np.array([*random.uniform(0.04, 0.15, 2), 0])
    corners = center - half_size, center + half_size
    info, depth_info = create_info(600, d=[k1, 0, 0, 0]), create_info(380)
    values = render_depth(depth_info.k.reshape(3, 3), (640, 480), depth_to_camera, corners, 7)
    values[random.random(values.shape) < 0.2] = np.nan
    camera = CameraModel(info, False)
    locator = DepthLocator(
        project_points(info, corners).reshape(1, 4),
        camera,
        DepthImage(values, 1),
        DepthRegistration(camera, CameraModel(depth_info, False), depth_to_camera),
    )
    assert np.linalg.norm(locator.compute_boxes().centers[0] - center) < 0.01 * center[2]
    points = locator.compute_points().points
    assert len(points) > 128
    assert (np.abs(points - center) < half_size + 0.01).all()


def test_object_outside_the_depth_sensors_view_is_omitted():
    backward = DepthRegistration(CAMERA, CAMERA, RigidTransform((0, 0, 0), (0, 1, 0, 0)))
    locator = DepthLocator(BOX, CAMERA, DepthImage(np.ones((48, 64)), 1), backward)
    assert locator.compute_boxes().rows.tolist() == []


def test_transformed_box_has_the_cameras_orientation_and_its_top_above_it():
    boxes_3d = DepthLocator(BOX, CAMERA, DepthImage(np.full((9, 12), 2.0), 1)).compute_boxes()
    moved = transform_boxes(boxes_3d, RigidTransform((10, 20, 1), (-0.5, 0.5, -0.5, 0.5)))
    assert moved.centers[0] == pytest.approx([12, 19.6, 1])
    assert moved.tops[0] == pytest.approx([12, 19.6, 1.45])
    assert moved.orientation == (-0.5, 0.5, -0.5, 0.5)
