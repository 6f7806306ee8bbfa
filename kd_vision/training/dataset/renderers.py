"""Renders a batch's frames: from images held on the GPU if they fit, or else with OpenCV."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from typing import TypeVar

import cv2
import numpy as np
import torch

from kd_vision.runtime.preprocessing import PAD_VALUE
from kd_vision.training.config import AugmentationConfig
from kd_vision.training.dataset.batch import Batch
from kd_vision.training.dataset.image_bank import (
    ImageBank,
    create_feature_map_bank,
    fill_bank,
    warp_feature_maps,
    warp_frames,
)
from kd_vision.training.dataset.layout import compute_tile_bounds
from kd_vision.training.labeling.pseudo_labels import Example
from kd_vision.training.utils.device import get_thread_count
from kd_vision.training.utils.progress import create_progress_bar
from kd_vision.utils.array_types import Image

MAX_DEVICE_MEMORY_FRACTION = 0.5  # of what is free; the rest is for the activations
UPLOAD_CHUNK_IMAGES = 256

Result = TypeVar("Result")


class Renderer:
    """A batch passes through both methods, and a subclass overrides one of them."""

    def render_on_host(self, batch: Batch) -> Batch:
        """Called by the data loader."""
        return batch

    def render_on_device(self, batch: Batch) -> Batch:
        """Called within the training step."""
        return batch


class DeviceRenderer(Renderer):
    def __init__(
        self, examples: Sequence[Example], config: AugmentationConfig, device: torch.device
    ) -> None:
        sizes = _list_reduced_sizes(examples, config.max_size)
        chunks = (
            _run_parallel(
                lambda index: _read_image(examples[index], sizes[index]),
                range(start, min(start + UPLOAD_CHUNK_IMAGES, len(examples))),
            )
            for start in range(0, len(examples), UPLOAD_CHUNK_IMAGES)
        )
        images = create_progress_bar(
            "Loading images", chain.from_iterable(chunks), total=len(examples), unit=""
        )
        pixels = torch.empty(int(np.prod(sizes, 1).sum()), 3, dtype=torch.uint8, device=device)
        self._images = fill_bank(pixels, sizes, images)
        self._feature_maps = create_feature_map_bank(examples, device)

    def render_on_device(self, batch: Batch) -> Batch:
        frames = warp_frames(self._images, batch.layout)
        return _complete_batch(batch, frames, self._feature_maps)


class HostRenderer(Renderer):
    """Decodes images on demand, and caches up to `image_memory` of them."""

    def __init__(self, examples: Sequence[Example], config: AugmentationConfig) -> None:
        self._examples, self._default_size = examples, config.size
        self._feature_maps = create_feature_map_bank(examples, torch.device("cpu"))
        self._images: dict[int, Image] = {}
        self._free_bytes = config.image_memory * 2**30

    def preload_images(self) -> None:
        """Fill the image cache, so that forked workers share it."""

        def load(index: int) -> None:
            if self._free_bytes > 0:
                self._load_image(index, self._default_size)

        _run_parallel(load, range(len(self._examples)))

    def render_on_host(self, batch: Batch) -> Batch:
        layout = batch.layout
        indices, origins, extents, nearest, color_transforms = (t.numpy() for t in layout[3:])
        low, high = compute_tile_bounds(layout.mosaic_centers.numpy(), layout.width, layout.height)
        size = max(layout.width, layout.height)
        loaded = _run_parallel(lambda index: self._load_image(index, size), indices[:, 0])
        images = dict(zip(indices[:, 0], loaded, strict=True))
        frames = np.empty((len(indices), layout.height, layout.width, 3), np.uint8)
        for tile in map(tuple, np.argwhere((high > low).all(-1))):
            image, (x1, y1), (x2, y2) = images[indices[tile]], low[tile], high[tile]
            step = extents[tile] / image.shape[1::-1]
            # Box coordinates refer to pixel edges, and OpenCV's to pixel centers.
            matrix = np.column_stack([np.diag(step), origins[tile] - low[tile] + (step - 1) / 2])
            flags = cv2.INTER_NEAREST if nearest[tile] else cv2.INTER_LINEAR
            frames[tile[0], y1:y2, x1:x2] = cv2.warpAffine(
                image, matrix, (x2 - x1, y2 - y1), flags=flags, borderValue=(PAD_VALUE,) * 3
            )
        for frame, transform in zip(frames, color_transforms, strict=True):
            cv2.transform(frame, transform, frame)
        return _complete_batch(batch, torch.from_numpy(frames), self._feature_maps)

    def _load_image(self, index: int, size: int) -> Image:
        """The cache holds each image as the default size needs it."""
        example = self._examples[index]
        cached_size, required_size = (
            _compute_reduced_size(example.size, long_side)
            for long_side in (self._default_size, max(size, self._default_size))
        )
        if required_size != cached_size:
            return _read_image(example, required_size)
        if (image := self._images.get(index)) is None:
            image = _read_image(example, cached_size)
            if self._free_bytes > 0:
                self._images[index] = image
                self._free_bytes -= image.nbytes
        return image


def create_renderer(
    examples: Sequence[Example], config: AugmentationConfig, device: torch.device
) -> Renderer:
    if device.type == "cuda":
        byte_count = 3 * np.prod(_list_reduced_sizes(examples, config.max_size), 1).sum()
        byte_count += sum(example.teacher_feature_map.nbytes for example in examples)
        torch.cuda.empty_cache()  # the teacher's activations
        if byte_count <= MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
            return DeviceRenderer(examples, config, device)
    return HostRenderer(examples, config)


def _complete_batch(batch: Batch, frames: torch.Tensor, feature_maps: ImageBank | None) -> Batch:
    warped = None if feature_maps is None else warp_feature_maps(feature_maps, batch.layout)
    return Batch(*batch[:-2], frames, warped)  # torch.compile mishandles `_replace`


def _compute_reduced_size(size: tuple[int, int], long_side: int) -> tuple[int, int]:
    """Halve `size` until it is below twice `long_side`, so that warping it does not alias."""
    factor = 2 ** max(0, math.floor(math.log2(max(size) / long_side)))
    return math.ceil(size[0] / factor), math.ceil(size[1] / factor)


def _list_reduced_sizes(examples: Sequence[Example], long_side: int) -> list[tuple[int, int]]:
    return [_compute_reduced_size(example.size, long_side) for example in examples]


def _read_image(example: Example, reduced_size: tuple[int, int]) -> Image:
    image = example.sample.read()
    while image.shape[1::-1] != reduced_size:
        image = cv2.resize(image, ((image.shape[1] + 1) // 2, (image.shape[0] + 1) // 2))
    return image


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    """It is never shut down: an exiting thread holds an OpenCV lock, which a fork inherits."""
    return ThreadPoolExecutor(get_thread_count())


def _run_parallel(function: Callable[[int], Result], indices: Iterable[int]) -> list[Result]:
    """A forked worker has one thread, and none of the pool's."""
    run = _get_thread_pool().map if get_thread_count() > 1 else map
    return list(run(function, indices))
