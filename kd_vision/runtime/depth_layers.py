"""Separates an object's depth samples from those of the background and of outliers."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from kd_vision.runtime.boxes_3d import create_grid
from kd_vision.runtime.depth_image import NO_READING
from kd_vision.utils.array_types import Array

GRID_SIZE = 14
# The object is most likely at a box's center, so the samples are the quantiles of a Gaussian.
SAMPLE_GRID = create_grid(
    np.array([NormalDist(0.5, 0.21).inv_cdf((i + 0.5) / GRID_SIZE) for i in range(GRID_SIZE)])
)
# A layer's thickness is a fraction of its distance, plus a base.
LAYER_RELATIVE_THICKNESS, LAYER_BASE_METERS = 0.1, 0.05
MIN_LAYER_FRACTION = 0.2  # of the largest layer's samples, for a nearer layer to be chosen
LAYER_QUANTILES = np.array([[0.05], [0.5], [0.95]])


class DepthLayers(NamedTuple):
    """A row per box with enough readings. Distances are in meters."""

    rows: Array  # indices of the input boxes
    near: Array
    median: Array
    far: Array


def find_nearest_layers(samples: Array, min_valid_fraction: float) -> DepthLayers:
    """For each row of (n, m) depth samples, find the nearest layer that has enough of them."""
    sample_count = samples.shape[1]
    meters = np.sort(samples)
    rows = np.flatnonzero(meters[:, int(min_valid_fraction * sample_count)] < NO_READING)
    meters, indices = meters[rows], np.arange(len(rows) * sample_count).reshape(-1, sample_count)
    # Offsets keep the rows apart, so that one search serves all of them.
    keys = meters + 2 * NO_READING * indices[:, :1]
    limits = keys + (LAYER_RELATIVE_THICKNESS * meters + LAYER_BASE_METERS)
    ends = keys.ravel().searchsorted(limits)
    counts = (ends - indices) * (meters < NO_READING)
    first = indices[:, 0] + (counts >= MIN_LAYER_FRACTION * counts.max(1)[:, None]).argmax(1)
    # That layer may cover only the object's front, so take the largest layer that starts in it.
    starts = indices[:, 0] + (counts * (indices < ends.take(first)[:, None])).argmax(1)
    quantile_indices = starts + (LAYER_QUANTILES * counts.take(starts)).astype(np.intp)
    return DepthLayers(rows, *meters.take(quantile_indices))
