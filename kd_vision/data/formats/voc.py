"""Reads PASCAL VOC directories: an XML file per image, in `Annotations/` or beside it."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

from kd_vision.data.accounting import SourceAccount
from kd_vision.data.directories import list_files
from kd_vision.data.formats.annotations import (
    check_label_coverage,
    enclose_rotated_box,
    log_image_set,
    read_lines,
    resolve_orientations,
)
from kd_vision.data.sample import ImageSet, Label, Labels, Sample
from kd_vision.utils.errors import UserError

SPLIT_FILES = {"train": ("train.txt", "trainval.txt"), "val": ("val.txt", "test.txt")}


class _Annotation(NamedTuple):
    image_name: PureWindowsPath
    labels: Labels  # with the coordinates as stored
    size: tuple[int, int] | None


def is_voc(directory: Path, files: Sequence[Path], images: Sequence[Path]) -> bool:
    stems = {path.with_suffix("") for path in files if path.suffix.lower() == ".xml"}
    return (directory / "Annotations").is_dir() or any(p.with_suffix("") in stems for p in images)


def get_subdirectory(directory: Path, name: str) -> Path:
    return directory / name if (directory / name).is_dir() else directory


def find_split_file(directory: Path, split: str) -> Path | None:
    paths = (directory / "ImageSets/Main" / name for name in SPLIT_FILES.get(split, ()))
    return next((path for path in paths if path.is_file() and path.stat().st_size), None)


def read_voc(
    directory: Path, images: Sequence[Path], split: str, account: SourceAccount
) -> ImageSet:
    """Read the images that `ImageSets/Main` lists for `split`, or all if it has no such list."""
    image_directory = get_subdirectory(directory, "JPEGImages")
    annotations, orphans = _match_annotations(directory, image_directory, images)
    if split_file := find_split_file(directory, split):
        by_name = {p.relative_to(image_directory).with_suffix("").as_posix(): p for p in images}
        by_name |= {p.relative_to(image_directory).as_posix(): p for p in images}
        names = [line.strip() for line in read_lines(split_file) if line.strip()]
        if missing := [name for name in names if name not in by_name]:
            raise UserError(f"{split_file} lists {missing[0]}, which is not in {image_directory}")
        listed = {by_name[name] for name in names}
        for image in (image for image in images if image not in listed):
            account.add_item(f"images that are not in {split_file.name} skipped", image.name)
        images = [image for image in images if image in listed]
    check_label_coverage(directory, images, annotations, orphans, account)
    # VOC coordinates are 1-based and inclusive. A set that contains a 0 is taken as 0-based.
    is_one_based = all(item.labels.boxes.min(initial=1) >= 1 for item in annotations.values())
    samples = []
    for image in images:
        _, labels, size = annotations.get(image, (None, Labels.from_rows([]), None))
        labels.boxes[:, :2] -= 1 if is_one_based else 0
        samples.append(Sample(image, labels, size))
    samples = resolve_orientations(directory, samples, account)
    log_image_set(samples, account)
    classes = {name for item in annotations.values() for name in item.labels.names}
    return ImageSet(directory, samples, tuple(sorted(classes)))


def _match_annotations(
    directory: Path, image_directory: Path, images: Sequence[Path]
) -> tuple[dict[Path, _Annotation], list[Path]]:
    """Return each image's annotation, and the XML files that have no image."""
    annotation_directory = get_subdirectory(directory, "Annotations")
    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    annotations: dict[Path, _Annotation] = {}
    orphans = []

    def rank_match(path: Path) -> tuple[bool, bool]:
        sibling_directory = image_directory / path.parent.relative_to(annotation_directory)
        return not by_stem[path.stem], all(
            m.parent != sibling_directory for m in by_stem[path.stem]
        )

    # The closest matches come first, so that a stale file cannot take another one's image.
    for path in sorted(list_files(annotation_directory, {".xml"}), key=rank_match):
        annotation = _parse_annotation(path)
        matches = by_stem[path.stem] or by_stem[annotation.image_name.stem]
        sibling_directory = image_directory / path.parent.relative_to(annotation_directory)
        matches = [m for m in matches if m.parent == sibling_directory] or matches
        matches = [m for m in matches if m.name == annotation.image_name.name] or matches
        if len(matches) > 1:
            raise UserError(f"{path} could belong to {matches[0]} or {matches[1]}: rename one")
        if matches and matches[0] not in annotations:
            annotations[matches[0]] = annotation
        else:
            orphans.append(path)
    return annotations, orphans


def _parse_annotation(path: Path) -> _Annotation:
    try:
        root = ElementTree.fromstring(path.read_bytes().strip() or b"<annotation/>")
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>. From CVAT, export as PASCAL VOC")
        labels = Labels.from_rows(map(_parse_object, root.findall("object")))
        width, height = (int(float(root.findtext(f"size/{s}") or 0)) for s in ("width", "height"))
    except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
        raise UserError(f"{path} is not a VOC annotation: {error}") from error
    image_name = PureWindowsPath((root.findtext("filename") or "").strip())
    return _Annotation(image_name, labels, (width, height) if width and height else None)


def _parse_object(element: ElementTree.Element) -> Label:
    def get_text(tag: str) -> str:
        if not (value := (element.findtext(tag) or "").strip()):
            raise ValueError(f"an object has no {tag}")
        return value

    x1, y1, x2, y2 = (float(get_text(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
    degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Label(get_text("name"), enclose_rotated_box((x1, y1, x2, y2), degrees), difficult)
