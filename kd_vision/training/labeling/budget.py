"""Spends the labelling time on the images that need a teacher most."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import accumulate, zip_longest

import numpy as np

from kd_vision.data.frame_selection import rank_by_diversity
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.image_index import ImageIndex, ImageRecord
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import create_progress_bar, format_duration, log_info
from kd_vision.utils.class_names import ClassNames

MIN_IMAGES = 8  # labelled after the deadline too, so that a run always has something to train on
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE, MAX_SAMPLE_CALLS = 24, 100, 200


def rank_images(index: ImageIndex, classes: Sequence[str], names: ClassNames) -> list[int]:
    """Return the indices of `index.images`, in labelling order.

    The sources take turns, and an unlabelled one gives its most diverse frames first. Sources that
    annotate every class are last, as a teacher adds only distillation targets to those.
    """
    incomplete: list[list[int]] = []
    complete: list[list[int]] = []
    offsets = accumulate(map(len, index.records), initial=0)
    for image_set, images, offset in zip(index.sets, index.records, offsets, strict=False):
        if image_set.classes:
            ranking = np.random.default_rng(0).permutation(len(images)).tolist()
        else:
            ranking = rank_by_diversity([image.descriptor for image in images])
        is_complete = 0 < len(classes) == len(names.find_indices(classes, image_set.classes))
        (complete if is_complete else incomplete).append([offset + rank for rank in ranking])
    turns = [*zip_longest(*incomplete), *zip_longest(*complete)]
    return [image_index for turn in turns for image_index in turn if image_index is not None]


def choose_sample_size(ensemble: TeacherEnsemble, ranked_images: Sequence[ImageRecord]) -> int:
    """Return the number of images after which a missing class is reported.

    It depends on no clock, so a second attempt with other prompts finds its sample in the cache.
    """
    calls = accumulate(map(ensemble.count_calls, ranked_images[:MAX_SAMPLE_SIZE]))
    return max(sum(total <= MAX_SAMPLE_CALLS for total in calls), MIN_SAMPLE_SIZE)


class LabelingBudget:
    """Runs the teachers until a deadline. A cached image costs nothing, and is never left out."""

    def __init__(
        self,
        ensemble: TeacherEnsemble,
        images: Sequence[ImageRecord],
        order: Sequence[int],
        deadline: float,
        exact_frame_count: bool,
    ) -> None:
        """Log the estimated time for the `images` in `order`. `deadline` is on `time.monotonic`.

        With `exact_frame_count`, it does not apply to unlabelled frames.
        """
        self._ensemble, self._images, self._deadline = ensemble, images, deadline
        unlabeled = [index for index in order if not images[index].annotated_classes]
        self._required = {
            *order[:MIN_IMAGES],
            *(unlabeled if exact_frame_count else unlabeled[:MIN_IMAGES]),
        }
        seconds = ensemble.report_pending(images, order)
        remaining_seconds = max(deadline - time.monotonic(), 0)
        if seconds > remaining_seconds and len(self._required) < len(order):
            scope = "of the labelled images " if exact_frame_count else ""
            log_info(
                f"Labelling {scope}stops after {format_duration(remaining_seconds)}. "
                "--label-minutes allows more."
            )

    def run_teachers(self, indices: Sequence[int]) -> list[int]:
        """Cache the teachers' outputs for `indices`, in order, and return those that have them."""
        shard = distributed.shard_indices(indices)
        pending = [index for index in shard if not self._ensemble.is_cached(self._images[index])]
        skipped: list[int] = []
        with closing(self._iter_affordable_images(pending, skipped)) as images:
            self._ensemble.cache_outputs(images)
        all_skipped = set[int]().union(*distributed.all_gather_object(skipped))
        return [index for index in indices if index not in all_skipped]

    def _iter_affordable_images(
        self, pending: Sequence[int], skipped: list[int]
    ) -> Generator[ImageRecord, None, None]:
        """Show the progress, and append the indices that miss the deadline to `skipped`."""
        required_count, start = len(self._required.intersection(pending)), time.monotonic()
        options = {"total": len(pending), "unit": "image", "disable": not pending}
        with create_progress_bar("Labelling", None, **options) as bar:
            for position, index in enumerate(pending, 1):
                if index not in self._required and time.monotonic() > self._deadline:
                    skipped.append(index)
                    continue
                yield self._images[index]
                done_count, now = position - len(skipped), time.monotonic()
                required_count -= index in self._required
                affordable_count = (self._deadline - now) * done_count / max(now - start, 1e-6)
                remaining_count = min(
                    max(affordable_count, required_count), len(pending) - position
                )
                bar.total = done_count + int(remaining_count)
                bar.update()
