"""Reduces a teacher's feature maps to their principal components."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from kd_vision.training.teachers.base import create_empty_feature_map
from kd_vision.training.utils import distributed
from kd_vision.utils.array_types import Array

FEATURE_MAP_CHANNELS = 64
SAMPLED_IMAGES = 500
MIN_VARIANCE = 1e-6


def compress_feature_maps(
    images: Sequence[int], read_feature_map: Callable[[int], Array]
) -> list[Array]:
    """Return (rows, columns, FEATURE_MAP_CHANNELS) float16 per index, of mean squared norm 1.

    The full feature maps of a large set do not fit in memory, so each is read when it is needed, by
    the process that labelled its image.
    """
    stride = max(1, len(images) // SAMPLED_IMAGES)
    sampled = (
        read_feature_map(images[i])
        for i in distributed.shard_by_rank(range(len(images)))
        if i % stride == 0
    )
    moments = sum(
        distributed.all_gather_object(
            sum(_compute_moments(feature_map) for feature_map in sampled if feature_map.size)
        )
    )
    if not isinstance(moments, np.ndarray):
        return [create_empty_feature_map()] * len(images)
    mean, basis = map(torch.from_numpy, _compute_principal_axes(moments))

    def compress(image: int) -> Array:
        feature_map = read_feature_map(image)
        if not feature_map.size:
            return feature_map
        # torch converts float16 several times faster than NumPy.
        projected = torch.from_numpy(feature_map).float().sub(mean) @ basis
        return projected.half().numpy()

    return distributed.map_sharded(compress, images)


def _compute_moments(feature_map: Array) -> Array:
    """Return the second moments. An appended constant 1 also yields the sums and the count."""
    vectors = feature_map.reshape(-1, feature_map.shape[-1]).astype(np.float64)
    vectors = np.pad(vectors, ((0, 0), (0, 1)), constant_values=1)
    return np.asarray(vectors.T @ vectors)


def _compute_principal_axes(moments: Array) -> tuple[Array, Array]:
    """Return the mean, and the axes as columns, half whitened so that none dominates the loss."""
    moments = moments / moments[-1, -1]
    mean = moments[-1, :-1]
    variances, axes = np.linalg.eigh(moments[:-1, :-1] - np.outer(mean, mean))
    deviations, axes = (
        variances[-FEATURE_MAP_CHANNELS:].clip(MIN_VARIANCE) ** 0.5,
        axes[:, -FEATURE_MAP_CHANNELS:],
    )
    # An eigenvector's sign is arbitrary, and a resumed run needs the same one.
    axes = axes * np.sign(axes[np.abs(axes).argmax(0), np.arange(len(deviations))])
    basis = np.pad(
        axes / np.sqrt(deviations * deviations.sum()),
        ((0, 0), (0, FEATURE_MAP_CHANNELS - len(deviations))),
    )
    return mean.astype(np.float32), basis.astype(np.float32)
