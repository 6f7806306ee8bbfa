"""The steps from the user's sources to labelled dataset splits."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kd_vision.data.sample import ImageSet
from kd_vision.data.sources import SourcePart
from kd_vision.training.config import LabelConfig, TeacherConfig, split_assignment
from kd_vision.training.dataset.splits import (
    DatasetSplits,
    count_objects,
    split_few_shot,
    split_held_out,
)
from kd_vision.training.labeling.budget import LabelingBudget, choose_sample_size, rank_images
from kd_vision.training.labeling.ensemble import TeacherEnsemble
from kd_vision.training.labeling.image_index import ImageIndex, index_images
from kd_vision.training.labeling.missing_classes import MissingClasses, find_candidates
from kd_vision.training.labeling.predictions import TeacherPredictions
from kd_vision.training.labeling.pseudo_labels import Example, PseudoLabeler
from kd_vision.training.labeling.thresholds import (
    ClassThresholds,
    compute_class_thresholds,
    read_class_scores,
)
from kd_vision.training.teachers.factory import MAX_LISTED_CLASSES, NONE, choose_teachers
from kd_vision.training.utils import distributed
from kd_vision.training.utils.progress import log_heartbeat, log_info
from kd_vision.utils.class_names import ClassNames
from kd_vision.utils.errors import UserError


class LabelingPlan(NamedTuple):
    """The decisions that a resumed run repeats. The field names are keys of `run.json`."""

    exact_frame_count: bool
    by_example: bool
    # The indices in the image index that get no teacher. None leaves them to the time budget.
    skipped_images: Sequence[int] | None = None

    @classmethod
    def from_config(cls, config: LabelConfig) -> "LabelingPlan":
        by_example = NONE not in (config.teacher.lower(), config.example_teacher)
        return cls("max_frames" in config.model_fields_set, by_example)


class OpenedSources(NamedTuple):
    image_index: ImageIndex
    classes: list[str]  # empty if the teacher's detections will decide them
    ensemble: TeacherEnsemble
    plan: LabelingPlan
    few_shot_classes: Sequence[str] = ()  # those for `add_few_shot_teacher`
    spent_seconds: float = 0  # of `label_minutes`


class LabeledExamples(NamedTuple):
    classes: list[str]
    examples: list[Example]
    image_indices: list[int]  # of each example, in the image index
    skipped_images: list[int]  # as in LabelingPlan
    model_labeled: bool  # some labels are pseudo-labels
    missing: MissingClasses | None  # if they stopped the labelling, `examples` is only a sample


@log_heartbeat("Reading the sources")
def open_sources(
    config: LabelConfig,
    parts: Sequence[SourcePart],
    val: Sequence[ImageSet],
    frame_directory: Path,
    plan: LabelingPlan | None = None,
) -> OpenedSources:
    """Run every step and check that needs no teacher inference. `plan` is a resumed run's."""
    plan, names = plan or LabelingPlan.from_config(config), ClassNames(config.synonyms)
    classes, ensemble = resolve_classes(parts, config)
    few_shot_classes = _find_few_shot_classes(parts, classes, ensemble) if plan.by_example else []
    for part in parts:
        part_classes = part.classes if isinstance(part, ImageSet) else ()
        if not (ensemble.teachers or few_shot_classes or names.find_indices(part_classes, classes)):
            raise UserError(
                f"{part.source} has no labels for the classes, and no teacher supplies them: "
                "remove `none` from the teacher settings, or the source from --data"
            )
        if not part_classes and part.source.is_dir():
            _suggest_label_file(part.source)
    if classes:
        read_class_scores(config, classes)
        check_val_classes(val, classes, names)
    index = index_images(parts, val, config.max_frames, frame_directory, plan.exact_frame_count)
    return OpenedSources(index, classes, ensemble, plan, few_shot_classes)


def resolve_classes(
    parts: Sequence[SourcePart], config: TeacherConfig
) -> tuple[list[str], TeacherEnsemble]:
    """Return the requested classes, or else the annotated and prompted ones, and the teachers."""
    names = ClassNames(config.synonyms)
    image_sets = [part for part in parts if isinstance(part, ImageSet)]
    annotated = names.merge_lists(*map(_list_used_classes, image_sets))
    prompted = [[split_assignment(prompt)[0]] for prompt in config.prompts]
    classes = names.merge_lists(config.classes) or names.merge_lists(annotated, *prompted)
    return classes, TeacherEnsemble(choose_teachers(config, classes, annotated), config)


def _find_few_shot_classes(
    parts: Sequence[SourcePart], classes: Sequence[str], ensemble: TeacherEnsemble
) -> list[str]:
    """Return the classes that no teacher has, and that some source does not annotate."""
    names, has_teacher = ClassNames(ensemble.synonyms), (ensemble.find_columns(classes) >= 0).any(0)
    annotated = [
        names.find_indices(classes, part.classes if isinstance(part, ImageSet) else ())
        for part in parts
    ]
    return [
        name
        for name, is_taught in zip(classes, has_teacher, strict=True)
        if not is_taught and not all(name in part_classes for part_classes in annotated)
    ]


def check_val_classes(val: Sequence[ImageSet], classes: Sequence[str], names: ClassNames) -> None:
    for val_set in val:
        if not names.find_indices(val_set.classes, classes):
            raise UserError(f"the val set {val_set.source} labels none of the model's classes")


@log_heartbeat("Labelling")
def pseudo_label(
    sources: OpenedSources, config: LabelConfig, require_all_classes: bool = True
) -> LabeledExamples:
    """Combine each image's annotations with the teachers' predictions, within `label_minutes`.

    Labelling stops after `sample_frames` if a class is missing from them, or without
    `require_all_classes`, if every class is.
    """
    index, classes, ensemble, plan = sources[:4]
    images, names = index.images, ClassNames(config.synonyms)
    deadline = time.monotonic() + 60 * config.label_minutes - sources.spent_seconds
    order = rank_images(index, classes, names)
    if plan.skipped_images is not None:
        skipped = set(plan.skipped_images)
        order, deadline = [i for i in order if i not in skipped], math.inf
    budget = LabelingBudget(ensemble, images, order, deadline, plan.exact_frame_count)
    annotated = names.merge_lists(*map(_list_used_classes, index.sets))
    if plan.skipped_images is None and len(names.find_indices(classes, annotated)) < len(classes):
        size = config.sample_frames or choose_sample_size(ensemble, [images[i] for i in order])
        # If the budget ends within the sample, the sample is the result.
        if size < len(order) and len(budget.run_teachers(order[:size])) == size:
            sample = _create_examples(sources, classes, order[:size], config, is_sample=True)
            if missing := sample.missing:
                if require_all_classes or len(missing.classes) == len(classes):
                    return sample
                log_info(f"Warning: {missing.summarize()} Continuing for the other classes.")
    indices = budget.run_teachers(order)
    if len(indices) < len(order):
        log_info(
            f"--label-minutes ({config.label_minutes:g}) covered {len(indices)} of {len(order)} "
            "images, the most diverse first."
        )
    classes = classes or ensemble.detect_classes(images, indices)
    if not classes:
        raise UserError(f"the teacher {config.teacher} detects no object in any image")
    labeled = _create_examples(sources, classes, indices, config, is_sample=False)
    if labeled.model_labeled:
        _log_pseudo_label_counts(labeled)
    return labeled


def _log_pseudo_label_counts(labeled: LabeledExamples) -> None:
    counts = np.zeros(len(labeled.classes), int)
    for objects in (example.objects for example in labeled.examples):
        np.add.at(counts, objects.class_ids[~objects.ignored & (objects.scores < 1)], 1)
    listed = ", ".join(f"{n} {name}" for n, name in zip(counts, labeled.classes, strict=True))
    log_info(f"Pseudo-labels: {listed if len(counts) <= MAX_LISTED_CLASSES else counts.sum()}")


def _create_examples(
    sources: OpenedSources,
    classes: list[str],
    indices: Sequence[int],
    config: TeacherConfig,
    is_sample: bool,
) -> LabeledExamples:
    """The images at `indices` get teacher predictions. Of the others, the annotated ones stay."""
    images, ensemble = sources.image_index.images, sources.ensemble
    columns, names = ensemble.find_columns(classes), ClassNames(config.synonyms)
    evidence = ensemble.collect_evidence(images, indices, columns)
    thresholds = compute_class_thresholds(ensemble.teachers, columns, classes, evidence, config)
    sets = sources.image_index.sets
    class_ids = {s.classes: names.find_indices(s.classes, classes) for s in sets}
    labelers = {key: PseudoLabeler(ids, thresholds) for key, ids in class_ids.items()}

    def create_example(index: int) -> Example:
        image = images[index]
        return labelers[image.annotated_classes](image, ensemble.predict(image, columns))

    by_index = dict(zip(indices, distributed.map_indices(create_example, indices), strict=True))
    model_labeled = _count_pseudo_labeled(sources, by_index, class_ids, log=not is_sample) > 0
    feature_width = max((e.objects.teacher_features.shape[1] for e in by_index.values()), default=0)
    no_predictions = TeacherPredictions.create_empty(len(classes), feature_width)
    disabled = ClassThresholds.create_disabled(len(classes))
    skipped = [index for index in range(len(images)) if index not in by_index]
    annotation_labelers = {
        key: PseudoLabeler(ids, disabled) for key, ids in class_ids.items() if ids
    }
    for index in skipped:
        if labeler := annotation_labelers.get(images[index].annotated_classes):
            by_index[index] = labeler(images[index], no_predictions)
    kept = sorted(by_index)
    # Another process may have the same image at another path.
    examples = [replace(by_index[index], sample=images[index].sample) for index in kept]
    missing = None
    if missing_ids := np.flatnonzero(np.equal(count_objects(examples, len(classes)), 0)).tolist():
        candidates = find_candidates(missing_ids, classes, ensemble, images, indices)
        missing = MissingClasses(candidates, len(indices), is_sample)
    return LabeledExamples(classes, examples, kept, skipped, model_labeled, missing)


def _count_pseudo_labeled(
    sources: OpenedSources,
    examples: dict[int, Example],
    class_ids: dict[tuple[str, ...], dict[str, int]],
    log: bool,
) -> int:
    """Return the highest number of pseudo-labelled classes in a source, and log each source."""
    index, offset, counts = sources.image_index, 0, [0]
    for image_set, records in zip(index.sets, index.records, strict=True):
        taught = [examples[i] for i in range(offset, offset + len(records)) if i in examples]
        offset += len(records)
        annotated_count = len(set(class_ids[image_set.classes].values()))
        counts.append(int(taught[0].annotated_classes.sum()) - annotated_count if taught else 0)
        if log and len(records) > 1:
            log_info(
                f"{image_set.source}: {len(records) if annotated_count else len(taught)} images; "
                f"{annotated_count} classes from its labels, {counts[-1]} model-labelled"
            )
    return max(counts)


def split_dataset(
    sources: OpenedSources, labeled: LabeledExamples, with_feature_maps: bool = False
) -> DatasetSplits:
    """Check that every class has an object, and hold out images for the score thresholds."""
    index, examples, names = (
        sources.image_index,
        labeled.examples,
        ClassNames(sources.ensemble.synonyms),
    )
    check_val_classes(index.val, labeled.classes, names)
    if labeled.missing:
        raise UserError(labeled.missing.describe())
    images = index.images
    if with_feature_maps:
        with log_heartbeat("Reducing the teacher's feature maps"):
            feature_maps = sources.ensemble.load_feature_maps(images, set(labeled.skipped_images))
        pairs = zip(examples, labeled.image_indices, strict=True)
        examples = [replace(example, teacher_feature_map=feature_maps[i]) for example, i in pairs]
    if sources.few_shot_classes:
        has_examples = {
            s.classes: bool(names.find_indices(s.classes, sources.few_shot_classes))
            for s in index.sets
        }
        is_annotated = [has_examples[images[i].annotated_classes] for i in labeled.image_indices]
        training, held_out = split_few_shot(examples, is_annotated)
    else:
        training, held_out = split_held_out(examples)
    return DatasetSplits(labeled.classes, training, held_out, index.val, labeled.model_labeled)


def _suggest_label_file(directory: Path) -> None:
    for path in [*directory.glob("data.y*ml"), *directory.glob("*annotations*.json")][:1]:
        log_info(f"{directory} is read as unlabelled images. To use its labels, pass {path}")


def _list_used_classes(image_set: ImageSet) -> list[str]:
    """Skip classes that are listed but have no box, such as Roboflow's parent category."""
    used = {
        name
        for sample in image_set.samples
        if sample.labels
        for name, ignored in zip(sample.labels.names, sample.labels.ignored, strict=True)
        if not ignored
    }
    return [name for name in image_set.classes if name in used]
