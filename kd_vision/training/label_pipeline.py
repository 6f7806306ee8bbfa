"""The `label` pipeline: writes the pseudo-labels as a COCO set, for review and correction."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from kd_vision.data.formats.coco import write_coco
from kd_vision.data.frame_selection import sample_evenly
from kd_vision.data.sample import Labels, Sample
from kd_vision.data.sources import list_input_files, read_parts
from kd_vision.runtime.detections import Detections
from kd_vision.training.config import LabelConfig
from kd_vision.training.dataset.builder import (
    LabeledExamples,
    OpenedSources,
    open_sources,
    pseudo_label,
)
from kd_vision.training.few_shot.selection import add_few_shot_teacher
from kd_vision.training.labeling.contact_sheet import SHEET_FILE, write_contact_sheet
from kd_vision.training.labeling.image_index import temporary_frame_directory
from kd_vision.training.labeling.pseudo_labels import Example
from kd_vision.training.run_directory import lock_output_directory
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import log_heartbeat, log_info
from kd_vision.utils.atomic import write_atomically
from kd_vision.utils.errors import UserError
from kd_vision.utils.outputs import OutputGuard

LABELS_FILE, IMAGE_DIRECTORY = "annotations.json", "images"
SHEET_IMAGES = 24


def write_pseudo_labels(config: LabelConfig) -> None:
    """`config.output` is a directory, or the JSON file in one."""
    names_file = config.output.suffix.lower() == ".json"
    path = config.output if names_file else config.output / LABELS_FILE
    image_directory = path.parent / IMAGE_DIRECTORY
    if path.exists():  # it may contain manual corrections
        raise UserError(f"{path} exists: choose another --output")
    sheet_path = path.with_name(f"{path.stem}-{SHEET_FILE}" if names_file else SHEET_FILE)
    with (
        distributed.init_process_group(),
        lock_output_directory(path.parent),
        temporary_frame_directory(path.parent) as frame_directory,
    ):
        with log_heartbeat("Opening the sources"):
            parts = read_parts(config.data, topics=config.topics)
        OutputGuard(list_input_files(parts)).check_path(sheet_path)
        sources = add_few_shot_teacher(open_sources(config, parts, [], frame_directory), config)
        labeled = pseudo_label(sources, config, require_all_classes=False)
        classes, missing = labeled.classes, labeled.missing
        candidates = missing.candidates if missing else []
        if missing and len(missing.classes) == len(classes):
            # Without annotations.json, the next attempt can have the same --output.
            write_contact_sheet(sheet_path, candidates)
            raise UserError(missing.describe(sheet_path))
        if not distributed.is_main_process():
            return
        with log_heartbeat("Writing the images"):
            results = _copy_examples(sources, labeled, image_directory)
            write_contact_sheet(sheet_path, [*sample_evenly(results, SHEET_IMAGES), *candidates])
    teachers = " and ".join(Path(teacher.name).name for teacher in sources.ensemble.teachers)
    description = f"Model-labelled by {teachers}" if teachers else "Converted by kd_vision"
    write_coco(path, [sample for sample, _ in results], classes, description)
    counts = Counter(name for _, detections in results for name in detections.names.tolist())
    log_info(", ".join(f"{counts[name]} {name}" for name in classes))
    log_info(f"Wrote {path}, with {len(results)} images. Review {sheet_path}")
    if missing:
        log_info(f"Warning: {missing.describe(sheet_path)}")


def _copy_examples(
    sources: OpenedSources, labeled: LabeledExamples, directory: Path
) -> list[tuple[Sample, Detections]]:
    """Return each copy with its labels, and its positives.

    COCO JSON annotates every class in every image, so this omits an annotated image that lacks a
    class and that the teachers did not reach.
    """
    images, skipped = sources.image_index.images, set(labeled.skipped_images)
    results: list[tuple[Sample, Detections]] = []
    for index, example in zip(labeled.image_indices, labeled.examples, strict=True):
        if index in skipped and not example.annotated_classes.all():
            continue
        image = images[index]
        # The number preserves the order, and the digest makes the name unique.
        copy = directory / f"{len(results):05}-{image.digest[:6]}-{image.sample.path.name}"
        _copy_image(image.sample.path, copy)
        labels = _get_labels(example, labeled.classes)
        sample = replace(image.sample, path=copy, labels=labels, size=image.size)
        results.append((sample, _get_positives(example, labeled.classes)))
    if omitted_count := len(labeled.examples) - len(results):
        log_info(f"Omitted {omitted_count} partly labelled images. --label-minutes allows more.")
    return results


def _copy_image(source: Path, target: Path) -> None:
    content = source.read_bytes()
    if not target.exists():
        write_atomically(target, content)
    elif target.read_bytes() != content:
        raise UserError(f"{target} exists with other content: choose another --output")


def _get_labels(example: Example, classes: list[str]) -> Labels:
    """Return the positives and the source's own ignored boxes, whose score is 1."""
    objects = example.objects[~example.objects.ignored | (example.objects.scores == 1)]
    return Labels(objects.boxes, tuple(classes[i] for i in objects.class_ids), objects.ignored)


def _get_positives(example: Example, classes: list[str]) -> Detections:
    objects = example.objects[~example.objects.ignored]
    return Detections(
        objects.boxes, objects.scores, objects.class_ids, np.array(classes)[objects.class_ids]
    )
