"""From the user's sources to a validated list of image files. Recordings are extracted here."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kd_vision.data.frame_selection import (
    Selection,
    allocate_quotas,
    compute_descriptor,
    sample_evenly,
    select_files,
    select_frames,
)
from kd_vision.data.sample import ImageSet, Labels, Recording, Sample
from kd_vision.data.sources import SourcePart
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import create_progress_bar, log_info
from kd_vision.training.utils.thread_pool import create_thread_pool, map_in_chunks
from kd_vision.utils.array_types import Image


class ImageRecord(NamedTuple):
    sample: Sample
    size: tuple[int, int]  # width, height
    digest: str  # of the file's bytes
    pixel_digest: str = ""  # equal for files that differ only in their metadata
    descriptor: bytes = b""  # of an unlabelled image, for `rank_by_diversity`
    annotated_classes: tuple[str, ...] = ()  # those of its source


@dataclass(frozen=True)
class ImageIndex:
    sets: list[ImageSet]
    records: list[list[ImageRecord]]  # per set, without the images that are also in `val`
    val: list[ImageSet]
    topics: list[str]  # of the bags' cameras

    @property
    def images(self) -> list[ImageRecord]:
        return [image for images in self.records for image in images]

    def compute_fingerprint(self) -> str:
        """Hash the images and labels. `run.json` stores the result, so it must stay the same."""
        digest = hashlib.sha256()
        for image_set, images in zip(self.sets, self.records, strict=True):
            digest.update(repr(image_set.classes).encode())
            for image in images:
                labels = image.sample.labels or Labels.from_rows([])
                digest.update(f"{image.digest}{labels.names}".encode())
                digest.update(labels.boxes.tobytes() + labels.ignored.tobytes())
        return digest.hexdigest()[:16]


@contextmanager
def temporary_frame_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a directory for extracted frames. It is hidden, so that no source includes it."""
    directory = output_directory / f".kd_vision-frames-{distributed.get_rank()}"
    shutil.rmtree(directory, ignore_errors=True)  # left by a killed run
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def index_images(
    parts: Sequence[SourcePart],
    val: Sequence[ImageSet],
    max_frames: int,
    frame_directory: Path,
    exact_frame_count: bool = False,
) -> ImageIndex:
    """Select and validate the images of `parts`, and exclude those that are also in `val`.

    With `exact_frame_count`, other sources replace the frames that one source lacks.
    """
    val_digests = {image.pixel_digest for images in _create_records(val) for image in images}
    topics = list(dict.fromkeys(p.topic for p in parts if isinstance(p, Recording) and p.topic))
    if len(topics) > 1:
        log_info("The bags have several cameras, and all are used. --topics selects among them.")
    sets = _select_images(parts, max_frames, frame_directory, exact_frame_count)
    records = _create_records(sets)
    kept = [
        [image for image in images if image.pixel_digest not in val_digests] for images in records
    ]
    if leak_count := sum(map(len, records)) - sum(map(len, kept)):
        log_info(f"Excluded {leak_count} training images that are also in the val set.")
    return ImageIndex(sets, kept, list(val), topics)


def _select_images(
    parts: Sequence[SourcePart], max_frames: int, directory: Path, exact_frame_count: bool
) -> list[ImageSet]:
    """Keep labelled sets complete. The others divide `max_frames`, without near-duplicates."""
    frame_counts = {
        index: part.count or max_frames if isinstance(part, Recording) else len(part.samples)
        for index, part in enumerate(parts)
        if isinstance(part, Recording) or not part.classes
    }
    selections = _select_unlabeled(parts, frame_counts, max_frames, directory, exact_frame_count)
    is_capped = sum(len(selection.samples) for selection in selections.values()) >= max_frames
    sets = []
    for index, part in enumerate(parts):
        if isinstance(part, ImageSet) and index not in selections:
            sets.append(part)
            continue
        (samples, duplicate_count), frame_count = selections[index], frame_counts[index]
        if frame_count > 1:
            has_more = is_capped and len(samples) + duplicate_count < frame_count
            log_info(
                f"{part if isinstance(part, Recording) else part.source}: took {len(samples)} of "
                f"{frame_count} frames, and skipped {duplicate_count} near-duplicates."
                + (" --max-frames allows more." if has_more else "")
            )
        sets.append(ImageSet(part.source, samples))
    return sets


def _select_unlabeled(
    parts: Sequence[SourcePart],
    frame_counts: dict[int, int],
    max_frames: int,
    directory: Path,
    exact_frame_count: bool,
) -> dict[int, Selection]:
    """`frame_counts` and the result are keyed by the index in `parts`."""
    selections = {index: Selection([], 0) for index in frame_counts}
    indices = list(frame_counts)
    if exact_frame_count:  # every quota is at least 1
        indices = sample_evenly(indices, max_frames)
    capacities, quotas = {index: frame_counts[index] for index in indices}, dict[int, int]()
    while True:
        allocated = allocate_quotas(list(capacities.values()), max_frames)
        for index, quota in zip(indices, allocated, strict=True):
            if quota not in (quotas.get(index), len(selections[index].samples)):
                selections[index] = _select_from_part(parts[index], quota, directory / str(index))
            quotas[index] = quota
        counts = {index: len(selections[index].samples) for index in indices}
        exhausted = {index: count for index, count in counts.items() if count < quotas[index]}
        if not exact_frame_count or exhausted.items() <= capacities.items():
            return selections
        capacities |= exhausted


def _select_from_part(part: SourcePart, max_count: int, directory: Path) -> Selection:
    if isinstance(part, ImageSet):
        return select_files(part, max_count)
    shutil.rmtree(directory, ignore_errors=True)  # the frames of an earlier quota
    return select_frames(part, max_count, directory)


def create_record(sample: Sample) -> ImageRecord:
    pixels = sample.read()
    return ImageRecord(
        sample,
        size=(pixels.shape[1], pixels.shape[0]),
        digest=hashlib.sha256(sample.path.read_bytes()).hexdigest()[:32],
        pixel_digest=compute_pixel_digest(pixels),
        descriptor=b"" if sample.labels else compute_descriptor(pixels),
    )


def compute_pixel_digest(pixels: Image) -> str:
    return hashlib.sha1(pixels.data).hexdigest()


def _create_records(sets: Sequence[ImageSet]) -> list[list[ImageRecord]]:
    """Decode each image once, so that a corrupt one is reported before any long step."""
    samples = [sample for image_set in sets for sample in image_set.samples]
    with create_thread_pool() as pool:
        results = map_in_chunks(pool, create_record, samples)
        bar = create_progress_bar("Checking images", results, total=len(samples), unit="")
        records = iter(list(bar))
    return [
        [next(records)._replace(annotated_classes=image_set.classes) for _ in image_set.samples]
        for image_set in sets
    ]
