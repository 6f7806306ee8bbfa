"""A training batch, as nested tuples of tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

TILE_COUNT = 4  # per sample, in row-major order. Without a mosaic, the last three are empty.
FEATURE_TARGET_STRIDE = 16

Nested = TypeVar("Nested")


class BatchSpec(NamedTuple):
    """Together with the seed, it determines a batch."""

    number: int
    size: int  # the samples' long side
    mosaic: float  # the probability of a four-image mosaic
    whole_frames: bool = False  # disables cropping


class Layout(NamedTuple):
    """Where each tile's image lies in its sample. Coordinates are x and y, in its pixels."""

    width: int
    height: int
    mosaic_centers: Tensor  # (samples, 2): where the tiles meet
    image_indices: Tensor  # (samples, tiles)
    origins: Tensor  # (samples, tiles, 2): the image's first corner
    extents: Tensor  # (samples, tiles, 2): from there to its last; negative if flipped
    nearest: Tensor  # (samples, tiles) bool: nearest-neighbor instead of bilinear interpolation
    color_transforms: Tensor  # (samples, 3, 4): affine, on BGR


class Regions(NamedTuple):
    """A row per box."""

    valid: Tensor  # bool: false for a row that only pads the table to a static length
    boxes: Tensor
    class_ids: Tensor
    sample_indices: Tensor


class TeacherTargets(NamedTuple):
    """A row per positive."""

    valid: Tensor  # bool: the teacher detected this object
    logits: Tensor  # (n, classes + 1), the background last; -inf for a class that it lacks
    features: Tensor  # (n, width)
    partners: Tensor  # the row of the same object in another sample, or -1


class Batch(NamedTuple):
    layout: Layout
    annotated_classes: Tensor  # (samples, tiles, classes) bool
    positives: Regions
    ignored: Regions  # neither a positive nor background, for their class
    teacher_targets: TeacherTargets | None = None  # None in a run that has none
    # A renderer fills in these two.
    frames: Tensor | None = None  # (samples, height, width, 3) uint8
    # (samples, rows, columns, channels) at FEATURE_TARGET_STRIDE; NaN where there is no target
    feature_maps: Tensor | None = None


def map_tensors(function: Callable[..., Tensor], nested: Nested, *others: Any) -> Nested:
    """Apply `function` to each tensor of `nested`, and its counterparts in `others`."""
    if isinstance(nested, Tensor):
        return cast(Nested, function(nested, *others))
    if isinstance(nested, tuple):
        fields = zip(nested, *others, strict=True)
        return cast(Nested, type(nested)(*(map_tensors(function, *field) for field in fields)))
    return nested
