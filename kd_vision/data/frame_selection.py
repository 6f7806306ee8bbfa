"""Selects the unlabelled frames to pseudo-label. Only thumbnails stay in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from kd_vision.data.image_file import write_image
from kd_vision.data.sample import ImageSet, Recording, Sample
from kd_vision.runtime.duplicate_filter import DuplicateFilter
from kd_vision.utils.array_types import Image

# times `max_count`, so that enough frames remain of a mostly static recording
OVERSAMPLING_FACTOR = 3
DESCRIPTOR_SIZE = (16, 16)
MAX_DIVERSITY_RANKS = 2000  # each costs a pass over all descriptors

Item = TypeVar("Item")


class Selection(NamedTuple):
    samples: list[Sample]
    duplicate_count: int


def compute_descriptor(image: Image) -> bytes:
    """Return a thumbnail for `rank_by_diversity`."""
    return cv2.resize(image, DESCRIPTOR_SIZE, interpolation=cv2.INTER_AREA).tobytes()


def rank_by_diversity(descriptors: Sequence[bytes]) -> list[int]:
    """Return every index, so that each prefix is a diverse subset (farthest-point sampling).

    The first is the most typical image, and each next one differs most from all before it.
    """
    if not descriptors:
        return []
    vectors = np.array([np.frombuffer(d, np.uint8) for d in descriptors], np.float32)
    vectors -= vectors.mean(1, keepdims=True)  # ignore exposure drift
    vectors -= vectors.mean(0)
    squared_norms = np.square(vectors).sum(1)
    distances, ranking = np.full(len(vectors), np.inf), [int(squared_norms.argmin())]
    while True:
        last = ranking[-1]
        to_last = squared_norms + squared_norms[last] - 2 * (vectors @ vectors[last])
        distances = np.minimum(distances, to_last)
        distances[last] = -np.inf
        if len(ranking) == min(len(vectors), MAX_DIVERSITY_RANKS):
            return [*ranking, *np.argsort(-distances)[: len(vectors) - len(ranking)].tolist()]
        ranking.append(int(distances.argmax()))


def sample_evenly(items: Sequence[Item], max_count: int) -> list[Item]:
    count = min(max_count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def allocate_quotas(sizes: Sequence[int], total: int) -> list[int]:
    """Split `total` evenly, and redistribute what a small source cannot use."""
    quotas = [0] * len(sizes)
    for allocated_count, index in enumerate(np.argsort(sizes, kind="stable").tolist()):
        quotas[index] = max(
            1, min(sizes[index], (total - sum(quotas)) // (len(sizes) - allocated_count))
        )
    return quotas


def select_files(image_set: ImageSet, max_count: int) -> Selection:
    duplicate_filter = DuplicateFilter()
    candidates = sample_evenly(image_set.samples, OVERSAMPLING_FACTOR * max_count)
    kept = [s for s, image in image_set.iter_images(candidates) if duplicate_filter(image)]
    return Selection(sample_evenly(kept, max_count), duplicate_filter.duplicate_count)


def select_frames(recording: Recording, max_count: int, directory: Path) -> Selection:
    """Write the selected frames to `directory`, for random access."""
    duplicate_filter, kept = DuplicateFilter(), list[Path]()
    step = max(1, recording.count // (OVERSAMPLING_FACTOR * max_count))

    def is_requested(number: int) -> bool:
        return number % step == 0

    for frame in recording.iter_frames(is_requested):
        if duplicate_filter(frame.image):
            kept.append(directory / f"{recording.stem}-{frame.number:06}.jpg")
            write_image(kept[-1], frame.image, signature=b"")
        # a video's declared frame count may be wrong
        if len(kept) > 2 * OVERSAMPLING_FACTOR * max_count:
            kept, step = _delete_unselected(kept, kept[::2]), 2 * step
    return Selection(
        [*map(Sample, _delete_unselected(kept, sample_evenly(kept, max_count)))],
        duplicate_filter.duplicate_count,
    )


def _delete_unselected(paths: list[Path], selected: list[Path]) -> list[Path]:
    for path in set(paths) - set(selected):
        path.unlink()
    return selected
