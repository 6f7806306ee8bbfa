"""Runs one teacher through its cache."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from kd_vision.training.config import TeacherConfig
from kd_vision.training.labeling.cache import TeacherCache
from kd_vision.training.labeling.image_index import ImageRecord
from kd_vision.training.labeling.tta import TtaTransform, create_tta_transforms
from kd_vision.training.teachers.base import Teacher, TeacherOutput, create_empty_feature_map
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import format_duration, log_info
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.paths import get_cache_directory


class TeacherRunner:
    def __init__(self, teacher: Teacher, config: TeacherConfig) -> None:
        self.teacher, self._config = teacher, config

    @cached_property
    def _cache(self) -> TeacherCache:
        # Not built in __init__: the fingerprint loads the teacher's weights.
        return TeacherCache(self.teacher.fingerprint, get_cache_directory())

    def get_transforms(self, image: ImageRecord) -> list[TtaTransform]:
        """Use TTA only where the teacher's boxes are an image's only labels.

        The list is empty if the teacher has nothing to add to the image's annotations.
        """
        if not self.teacher.distills:
            classes = list(filter(None, self.teacher.classes))
            names = ClassNames(self._config.synonyms)
            if len(names.find_indices(classes, image.annotated_classes)) == len(classes):
                return []
        elif image.sample.labels:
            return [TtaTransform.from_size(image.size)]
        tiles, flip = self._config.teacher_tiles, self._config.teacher_flip
        return create_tta_transforms(self.teacher, image.size, tiles, flip)

    def find_uncached(self, image: ImageRecord) -> list[TtaTransform]:
        return [
            transform
            for transform in self.get_transforms(image)
            if not self._cache.has_entry(image, transform)
            and not self._read_stored_output(image, transform)
        ]

    def get_entries(
        self, image: ImageRecord, transforms: Sequence[TtaTransform]
    ) -> list[TeacherOutput]:
        """Return an entry per transform. Those that are not cached are computed and stored."""
        pixels, entries = None, []
        for transform in transforms:
            entry = self._cache.read_entry(image, transform)
            if entry is None:
                pixels = image.sample.read() if pixels is None else pixels
                entry = self.teacher.encode_image(transform.apply(pixels))
                entry = self.store_entry(image, transform, entry)
            entries.append(entry)
        return entries

    def store_entry(
        self, image: ImageRecord, transform: TtaTransform, entry: TeacherOutput
    ) -> TeacherOutput:
        """Return the entry as stored: only the untransformed image keeps its feature map."""
        if transform != TtaTransform.from_size(image.size):
            entry = replace(entry, feature_map=create_empty_feature_map())
        self._cache.write_entry(image, transform, entry)
        return entry

    def get_outputs(
        self, image: ImageRecord, transforms: Sequence[TtaTransform]
    ) -> list[TeacherOutput]:
        """Return the teacher's output per transform."""
        return [
            self._read_stored_output(image, transform)
            or self.teacher.decode_entry(*self.get_entries(image, [transform]))
            for transform in transforms
        ]

    def read_cached_entries(self, image: ImageRecord) -> list[TeacherOutput]:
        """Return the image's entries without any inference, so some may be absent."""
        entries = (self._cache.read_entry(image, t) for t in self.get_transforms(image))
        return [entry for entry in entries if entry]

    def _read_stored_output(
        self, image: ImageRecord, transform: TtaTransform
    ) -> TeacherOutput | None:
        """Return the decoded output that an earlier version cached, if there is no newer entry."""
        if not self.teacher.output_fingerprint or self._cache.has_entry(image, transform):
            return None
        cache = TeacherCache(self.teacher.output_fingerprint, get_cache_directory())
        return cache.read_entry(image, transform)

    def report_pending(self, shard: Sequence[ImageRecord]) -> float:
        """Log the remaining work of all processes, and return the seconds that `shard` needs."""
        shard = [image for image in shard if self.get_transforms(image)]
        missing_counts = [len(self.find_uncached(image)) for image in shard]
        pending_count = sum(distributed.all_gather_object(sum(map(bool, missing_counts))))
        cached_count = sum(distributed.all_gather_object(len(shard))) - pending_count
        message = f"{self.teacher.name}: {cached_count} images cached, {pending_count} to label"
        seconds = 0.0
        if any(missing_counts):
            seconds = sum(missing_counts) * self._measure_call_seconds(shard[0])
            message += f": about {format_duration(seconds)}"
        log_info(message)
        return seconds

    def _measure_call_seconds(self, image: ImageRecord) -> float:
        pixels = self.get_transforms(image)[-1].apply(image.sample.read())
        inputs = [self.teacher.preprocess_image(pixels)] * self.teacher.batch_size
        self.teacher.encode_batch(inputs)  # the first call loads and warms up the model
        start = time.perf_counter()
        self.teacher.encode_batch(inputs)
        return (time.perf_counter() - start) / len(inputs)
