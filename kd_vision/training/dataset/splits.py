"""The training, held-out and validation splits of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kd_vision.data.sample import ImageSet, Labels
from kd_vision.runtime.preprocessing import compute_letterbox
from kd_vision.training.labeling.pseudo_labels import Example
from kd_vision.utils.array_types import Array

HELD_OUT_FRACTION = 0.08
MAX_HELD_OUT = 300
MAX_BLOCKS = 4  # adjacent frames are correlated, so contiguous blocks are held out
MIN_BLOCK_LENGTH, MAX_GAP_LENGTH = 10, 5  # frames
MAX_SCARCE_IMAGES = 100
ANNOTATED_FRACTION = 0.25  # of the training samples, in a few-shot run
MAX_SAMPLING_WEIGHT = 50  # limits the overfitting of one or two images
SMALL_OBJECT_PIXELS = 10.5
LARGE_OBJECT_PIXELS, LARGE_OBJECT_FRACTION = 48, 0.99  # three cells at stride 16


@dataclass(frozen=True)
class DatasetSplits:
    classes: list[str]
    examples: list[Example]
    held_out: list[Example]  # for score thresholds, and for the score if there is no `val`
    val: list[ImageSet]
    model_labeled: bool = False  # some labels are pseudo-labels
    held_out_name: str = "held-out images"

    def to_image_sets(self, examples: Sequence[Example]) -> list[ImageSet]:
        """Group examples for evaluation, into a set per combination of annotated classes."""
        sets: dict[tuple[str, ...], ImageSet] = {}
        for example in (example for example in examples if example.annotated_classes.any()):
            classes = tuple(
                name
                for name, annotated in zip(self.classes, example.annotated_classes, strict=True)
                if annotated
            )
            objects, path = example.objects, example.sample.path
            names = tuple(self.classes[i] for i in objects.class_ids)
            sample = replace(example.sample, labels=Labels(objects.boxes, names, objects.ignored))
            sets.setdefault(classes, ImageSet(path.parent, [], classes)).samples.append(sample)
        return list(sets.values())

    def get_evaluation_sets(self) -> tuple[list[ImageSet], str]:
        """Return the sets that the run's score is measured on, and their description."""
        if self.val:
            return self.val, "val images"
        description = self.held_out_name if self.held_out else "training images"
        agreement = ", as agreement with the teacher" if self.model_labeled else ""
        return self.to_image_sets(self.held_out or self.examples), description + agreement

    @cached_property
    def median_side(self) -> float:
        """Of the training images' long sides, in pixels."""
        return float(np.median([max(example.size) for example in self.examples]))

    @cached_property
    def _median_aspect(self) -> float:
        return float(np.median([example.size[0] / example.size[1] for example in self.examples]))

    @cached_property
    def _relative_extents(self) -> Array:
        objects = [example.objects for example in self.examples]
        long_sides = np.repeat([max(e.size) for e in self.examples], list(map(len, objects)))
        boxes = np.concatenate([rows.boxes for rows in objects]) / long_sides[:, None]
        boxes = boxes[~np.concatenate([rows.ignored for rows in objects])]
        return np.asarray(boxes[:, 2:] - boxes[:, :2])

    def compute_input_shape(self, size: int) -> tuple[int, int]:
        """Return the network input's width and height for an image of the median aspect ratio."""
        return compute_letterbox(round(1000 * self._median_aspect) or 1, 1000, size).input_size

    def compute_object_extents(self, size: int) -> Array:
        """Return (objects, 2): each training box's width and height at input size `size`."""
        return self._relative_extents * size

    def compute_median_object_size(self, size: int) -> float:
        """Return the median of sqrt(box area), in pixels at input size `size`."""
        return float(np.median(np.sqrt(self.compute_object_extents(size).prod(1))))

    def has_small_objects(self, size: int) -> bool:
        return self.compute_median_object_size(size) < SMALL_OBJECT_PIXELS

    def has_only_large_objects(self, size: int) -> bool:
        sides = np.sqrt(self.compute_object_extents(size).prod(1))
        return bool(np.mean(sides > LARGE_OBJECT_PIXELS) >= LARGE_OBJECT_FRACTION)


def count_objects(examples: Sequence[Example], class_count: int) -> list[int]:
    class_ids = [example.objects.class_ids[~example.objects.ignored] for example in examples]
    return list(np.bincount(np.concatenate(class_ids), minlength=class_count))


def split_few_shot(
    examples: list[Example], is_annotated: Sequence[bool]
) -> tuple[list[Example], list[Example]]:
    """Like `split_held_out`, but scarce annotated images all train, and are oversampled."""
    pairs = list(zip(examples, is_annotated, strict=True))
    annotated, others = ([e for e, flag in pairs if flag == value] for value in (True, False))
    if len(annotated) >= max(len(others), MAX_SCARCE_IMAGES) or not annotated or len(others) < 2:
        return split_held_out(examples)
    training, held_out = split_held_out(others)
    weight = ANNOTATED_FRACTION / (1 - ANNOTATED_FRACTION) * len(training) / len(annotated)
    weight = min(max(weight, 1), MAX_SAMPLING_WEIGHT)
    return [*(replace(e, sampling_weight=weight) for e in annotated), *training], held_out


def split_held_out(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Hold out evenly spaced contiguous blocks. The frames adjacent to them join neither split."""
    target_count = min(max(1, round(HELD_OUT_FRACTION * len(examples))), MAX_HELD_OUT)
    block_count = min(max(1, target_count // MIN_BLOCK_LENGTH), MAX_BLOCKS)
    length = target_count // block_count
    gap = min(math.ceil((length - 1) / 5), MAX_GAP_LENGTH)
    ends = np.linspace(0, len(examples), block_count + 1)[1:].astype(int)
    held_out = {i for end in ends for i in range(end - length, end)}
    excluded = {i for end in ends for i in range(end - length - gap, end + gap)}
    class_count = len(examples[0].annotated_classes)
    absent = np.equal(
        count_objects([e for i, e in enumerate(examples) if i not in excluded], class_count), 0
    )
    # An image returns to training if one of its classes would otherwise be absent from it.
    excluded -= {
        i for i, e in enumerate(examples) if absent[e.objects.class_ids[~e.objects.ignored]].any()
    }
    training = [example for i, example in enumerate(examples) if i not in excluded]
    return training, [examples[i] for i in sorted(held_out & excluded)]
