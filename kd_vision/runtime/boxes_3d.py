"""The result type of 3D localization, and the points at which a 2D box is sampled for it."""

from typing import NamedTuple

import numpy as np

from kd_vision.runtime.rigid_transform import IDENTITY, RigidTransform
from kd_vision.utils.array_types import Array, Boxes

MIN_SIZE_METERS = 0.01


class Boxes3D(NamedTuple):
    """A row per located object, in meters."""

    rows: Array  # indices of the input boxes
    positions: Array  # (n, 3): the measured point, on the visible surface or on the ground
    centers: Array  # (n, 3)
    tops: Array  # (n, 3): the center of the upper face
    sizes: Array  # (n, 3), along the axes of `orientation`
    orientation: tuple[float, ...] = IDENTITY.quaternion  # of every box


class ObjectPoints(NamedTuple):
    """Points on the located objects, in the camera's optical frame."""

    rows: Array  # each point's input box
    points: Array  # (n, 3)


def transform_boxes(boxes: Boxes3D, transform: RigidTransform) -> Boxes3D:
    """`boxes` must be aligned with the axes of the transform's source frame."""
    if transform is IDENTITY:
        return boxes
    positions, centers, tops = transform.transform_points(
        np.array([boxes.positions, boxes.centers, boxes.tops])
    )
    return Boxes3D(boxes.rows, positions, centers, tops, boxes.sizes, transform.quaternion)


def create_grid(fractions: Array) -> Array:
    """Return the (2, m * m) combinations of m fractions of a box's width and height."""
    return np.reshape(np.meshgrid(fractions, fractions), (2, -1))


def get_box_points(boxes: Boxes, fractions: Array) -> Array:
    """Return the (2, n, m) points at (2, m) fractions of each box's width and height."""
    corners = boxes.T[:, :, None]
    return np.asarray(corners[:2] + (corners[2:] - corners[:2]) * fractions[:, None])


CLOUD_GRID = create_grid((np.arange(16) + 0.5) / 16)
