"""Samples a batch's augmentation and its boxes: crop, scale, flip, mosaic and color jitter.

No pixel is read here, and every step is vectorized over the batch, so one core keeps a GPU busy.
"""

import numpy as np
import torch

from kd_vision.compression.pruning.sparsify import WIDE_BLOCKS_ABOVE
from kd_vision.runtime.preprocessing import SIZE_STEP
from kd_vision.training.config import AugmentationConfig
from kd_vision.training.dataset.batch import (
    TILE_COUNT,
    Batch,
    BatchSpec,
    Layout,
    Regions,
    TeacherTargets,
)
from kd_vision.training.dataset.sampler import RepeatFactorSampler
from kd_vision.training.dataset.splits import DatasetSplits
from kd_vision.training.labeling.pseudo_labels import Objects
from kd_vision.utils.array_types import Array
from kd_vision.utils.boxes import box_area

SINGLE_IMAGE_ZOOM = (0.75, 1.35)
MOSAIC_ZOOM = (0.55, 1.2)
NATIVE_ZOOM = (0.45, 0.65)  # an image roughly fills its tile
ASPECT_JITTER = 0.1
# Bilinear warping blurs every sample, and camera frames are sharper than that.
NEAREST_PROBABILITY = 0.35
MIN_VISIBLE_FRACTION = 0.35  # an object with less of its area in the crop is ignored
MIN_SIDE_PIXELS = 2  # a thinner object is ignored
SAMPLES_PER_REPEAT = 8  # without mosaics, one in this many repeats an image, for positive pairs
MIN_LARGE_BATCH_SIZE = 8
MIN_WHOLE_FRAME_BATCH_SIZE = 3  # in a run that otherwise trains on crops
GRAYSCALE_MATRIX = np.tile([0.114, 0.587, 0.299], (3, 1))
TILE_POSITIONS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)], bool)  # column and row


def compute_tile_bounds(mosaic_centers: Array, width: int, height: int) -> tuple[Array, Array]:
    """Return (samples, tiles, 2) twice: each tile's first and last corner."""
    centers = mosaic_centers[:, None]
    return np.where(TILE_POSITIONS, centers, 0), np.where(TILE_POSITIONS, (width, height), centers)


def find_positive_pairs(identities: Array, sample_indices: Array) -> Array:
    """Return, per row, a row with the same identity in another sample, or -1.

    `sample_indices` must be sorted.
    """
    order = np.argsort(identities, kind="stable")
    first = order[np.searchsorted(identities[order], identities, "left")]
    last = order[np.searchsorted(identities[order], identities, "right") - 1]
    partners = np.where(sample_indices[first] != sample_indices, first, last)
    return np.where(sample_indices[partners] != sample_indices, partners, -1)


class LayoutSampler:
    """A batch depends only on the seed and its BatchSpec, so a resumed run repeats them."""

    def __init__(
        self, splits: DatasetSplits, config: AugmentationConfig, crop_size: int | None = None
    ) -> None:
        """With `crop_size`, samples are crops of that side, at the scale of the whole frame."""
        self._splits, self._config, self._crop_size = splits, config, crop_size
        examples = splits.examples
        self._sampler = RepeatFactorSampler(examples, config.rare_share, config.seed)
        self._image_sizes = np.array([example.size for example in examples])
        self._annotated_classes = np.array([example.annotated_classes for example in examples])
        self._objects = objects = Objects.concatenate([example.objects for example in examples])
        self._first_rows = np.cumsum([0, *(len(example.objects) for example in examples)])
        self._has_teacher_targets = bool(objects.has_teacher_target.any())
        weights = self._sampler.repeat_factors[objects.class_ids] ** 2 * ~objects.ignored
        self._cumulative_weights = np.append(0, weights.cumsum())

    def sample_batch(self, spec: BatchSpec) -> Batch:
        """Return a batch without frames."""
        random = np.random.default_rng([self._config.seed, 1, spec.number])
        count, width, height = self._get_batch_shape(spec)
        mosaic, mosaic_zooms = self._get_mosaic_settings(spec)
        indices = self._sampler.sample_indices(spec.number * self._config.batch_size, count)
        if not mosaic and (repeats := count // SAMPLES_PER_REPEAT):
            indices[-repeats:] = indices[:repeats]
        # Tiles reuse the batch's images, which needs no decoding and creates positive pairs.
        others = [random.permutation(indices) for _ in range(TILE_COUNT - 1)]
        image_indices = np.column_stack([indices, *others])
        is_mosaic = random.random((count, 1)) < mosaic
        fractions = np.where(is_mosaic, random.uniform(0.3, 0.7, (count, 2)), 1)
        centers = (fractions * (width, height)).astype(int)
        bounds = compute_tile_bounds(centers, width, height)
        low, high = np.log(np.where(is_mosaic, mosaic_zooms, SINGLE_IMAGE_ZOOM)).T[..., None]
        jitter = self._config.zoom * random.uniform(-1, 1, image_indices.shape)
        long_sides = spec.size * np.exp((low + high + jitter * (high - low)) / 2)
        origins, extents = self._place_images(image_indices, long_sides, bounds, random)
        columns = (
            centers,
            image_indices,
            origins.astype(np.float32),
            extents.astype(np.float32),
            random.random(image_indices.shape) < NEAREST_PROBABILITY,
            _sample_color_jitter(count, random).astype(np.float32),
        )
        return Batch(
            Layout(width, height, *map(torch.from_numpy, columns)),
            torch.from_numpy(self._annotated_classes[image_indices]),
            *self._create_targets(image_indices, origins, extents, bounds),
        )

    def _get_batch_shape(self, spec: BatchSpec) -> tuple[int, int, int]:
        """Return the sample count, width and height."""
        batch_size, pixel_count = self._config.batch_size, spec.size**2
        # Above the default size, the batch shrinks to keep its memory use constant.
        count = max(MIN_LARGE_BATCH_SIZE, batch_size * self._config.size**2 // pixel_count)
        count, max_side = min(count, batch_size), self._crop_size or spec.size
        if self._crop_size and spec.whole_frames:
            affordable_count = count * self._crop_size**2 // pixel_count
            count = min(count, max(MIN_WHOLE_FRAME_BATCH_SIZE, affordable_count))
            max_side = spec.size
        width, height = (
            max(min(side, max_side), 2 * SIZE_STEP)
            for side in self._splits.compute_input_shape(spec.size)
        )
        return count, width, height

    def _get_mosaic_settings(self, spec: BatchSpec) -> tuple[float, tuple[float, float]]:
        """Return the probability of a mosaic, and the zoom range of its tiles."""
        if self._crop_size:
            return spec.mosaic, MOSAIC_ZOOM if spec.whole_frames else SINGLE_IMAGE_ZOOM
        if spec.size > max(WIDE_BLOCKS_ABOVE, SINGLE_IMAGE_ZOOM[1] * self._splits.median_side):
            # This size targets many small, sharp objects, which upscaled images do not have.
            return 1, NATIVE_ZOOM
        return spec.mosaic, MOSAIC_ZOOM

    def _place_images(
        self,
        image_indices: Array,
        long_sides: Array,
        bounds: tuple[Array, Array],
        random: np.random.Generator,
    ) -> tuple[Array, Array]:
        """Return the `origins` and `extents` of a Layout."""
        sizes, tile_sizes = self._image_sizes[image_indices], bounds[1] - bounds[0]
        scales = (long_sides / sizes.max(-1))[..., None]
        scales = scales * np.exp(random.uniform(-0.5, 0.5, sizes.shape) * ASPECT_JITTER)
        extents = sizes * scales
        free_space = tile_sizes - extents
        offsets = random.random(sizes.shape) * free_space
        # A uniform crop is mostly background, so center it near an object.
        start, end = (self._cumulative_weights[self._first_rows[image_indices + i]] for i in (0, 1))
        has_object = end > start
        draws = (start + random.random(start.shape) * (end - start))[has_object]
        boxes = self._objects.boxes[np.searchsorted(self._cumulative_weights, draws, "right") - 1]
        centered = tile_sizes * random.uniform(0.2, 0.8, sizes.shape)
        centered[has_object] -= (boxes[:, :2] + boxes[:, 2:]) / 2 * scales[has_object]
        is_cropped = has_object[..., None] & (free_space < 0)
        offsets = np.where(is_cropped, centered.clip(np.minimum(free_space, 0), 0), offsets)
        flipped = (random.random(start.shape) < 0.5 * self._config.flip)[..., None] & (True, False)
        origins = bounds[0] + np.where(flipped, tile_sizes - offsets, offsets)
        return origins, np.where(flipped, -extents, extents)

    def _create_targets(
        self, image_indices: Array, origins: Array, extents: Array, bounds: tuple[Array, Array]
    ) -> tuple[Regions, Regions, TeacherTargets | None]:
        """Return the positives, the ignored regions and the teacher's targets."""
        objects, first_rows = self._objects, self._first_rows[image_indices].ravel()
        counts = self._first_rows[image_indices + 1].ravel() - first_rows
        counts *= (bounds[1] > bounds[0]).all(-1).ravel()
        tiles = np.repeat(np.arange(len(counts)), counts)
        rows = np.arange(len(tiles)) + (first_rows - counts.cumsum() + counts)[tiles]
        scales, offsets, low, high = (
            array.reshape(-1, 1, 2)[tiles]
            for array in (extents / self._image_sizes[image_indices], origins, *bounds)
        )
        corners = np.sort(objects.boxes[rows].reshape(-1, 2, 2) * scales + offsets, 1)
        boxes = corners.clip(low, high).reshape(-1, 4).astype(np.float32)
        areas = box_area(boxes)
        ignored = objects.ignored[rows] | ((boxes[:, 2:] - boxes[:, :2]).min(1) < MIN_SIDE_PIXELS)
        ignored |= areas < MIN_VISIBLE_FRACTION * box_area(corners.reshape(-1, 4))
        is_positive, samples = ~ignored & (areas > 0), tiles // TILE_COUNT
        columns = areas > 0, boxes, objects.class_ids[rows], samples
        positives, ignored_regions = (
            Regions(*(torch.from_numpy(column[mask]) for column in columns))
            for mask in (is_positive, ignored & (areas > 0))
        )
        if not self._has_teacher_targets:
            return positives, ignored_regions, None
        rows = rows[is_positive]
        teacher_columns = (
            objects.has_teacher_target[rows],
            objects.teacher_logits[rows],
            objects.teacher_features[rows],
            find_positive_pairs(rows, samples[is_positive]),
        )
        return positives, ignored_regions, TeacherTargets(*map(torch.from_numpy, teacher_columns))


def _sample_color_jitter(count: int, random: np.random.Generator) -> Array:
    """Return (count, 3, 4): saturation, white balance, contrast and brightness as one transform."""
    saturation = np.exp(random.uniform(-0.4, 0.4, (count, 1, 1)))
    gain = np.exp(random.uniform(-0.3, 0.25, (count, 1, 1)))
    balance = gain * np.exp(random.uniform(-0.05, 0.05, (count, 3, 1)))
    mixing = balance * (saturation * np.eye(3) + (1 - saturation) * GRAYSCALE_MATRIX)
    return np.concatenate([mixing, random.uniform(-15, 15, (count, 1, 1)).repeat(3, 1)], 2)
