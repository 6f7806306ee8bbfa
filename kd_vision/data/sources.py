"""Detects the type of a source path, and reads it."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from kd_vision.data.accounting import LOGGER, SourceAccount
from kd_vision.data.directories import list_files
from kd_vision.data.formats import voc
from kd_vision.data.formats.bag import METADATA_FILE, is_bag, read_bag
from kd_vision.data.formats.coco import read_coco
from kd_vision.data.formats.labelme import is_labelme_file, read_labelme
from kd_vision.data.formats.video import VIDEO_SUFFIXES, read_video
from kd_vision.data.formats.yolo import find_names_file, read_yolo, read_yolo_directory
from kd_vision.data.image_file import IMAGE_SUFFIXES, is_earlier_output, scan_images
from kd_vision.data.sample import Frame, ImageSet, Recording, Sample
from kd_vision.utils.errors import UserError

YOLO_SUFFIXES = (".yaml", ".yml")
ALL_SPLITS = "all"

SourcePart = ImageSet | Recording


def read_parts(
    sources: Sequence[Path], split: str = "train", topics: Sequence[str] = ()
) -> list[SourcePart]:
    """`split` selects within a YOLO or VOC set, and `topics` within bags."""
    parts = [part for source in sources for part in _read_source(source, split, topics)]
    available_topics = {part.topic.strip("/") for part in parts if isinstance(part, Recording)}
    for topic in topics:
        if topic.strip("/") not in available_topics:
            raise UserError(f"no bag among the sources has images on {topic}")
    return parts


def list_input_files(parts: Sequence[SourcePart]) -> Iterator[Path]:
    """Yield the sources and their images, for an OutputGuard."""
    for part in parts:
        yield part.source
        if isinstance(part, ImageSet):
            yield from (sample.path for sample in part.samples)


def _read_source(source: Path, split: str, topics: Sequence[str]) -> list[SourcePart]:
    suffix = source.suffix.lower()
    if not source.exists():
        raise UserError(f"{source} does not exist")
    if source.name == METADATA_FILE and is_bag(source.parent):
        source = source.parent
    if is_bag(source):
        return [*read_bag(source, topics)]
    if source.is_dir():
        return _read_directory(source, split, topics)
    if suffix in VIDEO_SUFFIXES:
        return [read_video(source)]
    if suffix in IMAGE_SUFFIXES:
        return [ImageSet(source, [Sample(source)])]
    if suffix == ".json":
        image_set: ImageSet | None = read_coco(source)
    elif suffix in YOLO_SUFFIXES:
        split = "val" if split == ALL_SPLITS else split
        image_set = read_yolo(source, split)
    else:
        raise UserError(
            f"{source} is not an image, a video, a bag, a directory of those, COCO JSON, "
            "a YOLO data.yaml or a VOC directory"
        )
    if image_set is None:
        raise UserError(f"{source} names no `{split}` split")
    if not image_set.samples:
        raise UserError(f"{source} lists no images")
    return [image_set]


def _read_directory(directory: Path, split: str, topics: Sequence[str]) -> list[SourcePart]:
    files, account = list_files(directory), SourceAccount(directory)
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if voc.is_voc(directory, files, images):
        images = scan_images(voc.get_subdirectory(directory, "JPEGImages"), account, {".xml"})
        return [voc.read_voc(directory, images, split, account)]
    if names_file := find_names_file(directory):
        images = scan_images(directory, account, {".txt", ".names", ".data", ".json"})
        return [read_yolo_directory(directory, images, names_file, account)]
    labelme_files = {p for p in files if p.suffix == ".json" and p.is_file() and is_labelme_file(p)}
    if labelme_files:
        images = scan_images(directory, account, {".json"})
        return [read_labelme(directory, images, labelme_files, account)]
    return _read_unlabeled_directory(directory, files, topics, account)


def _read_unlabeled_directory(
    directory: Path, files: Sequence[Path], topics: Sequence[str], account: SourceAccount
) -> list[SourcePart]:
    """Read every image, video and bag. An unreadable one is skipped, unless nothing is left."""
    bags = {path.parent for path in files if path.name == METADATA_FILE and is_bag(path.parent)}
    images, recording_paths = [], dict[Path, None]()
    for path in files:
        if path.parent in bags and (path.name == METADATA_FILE or is_bag(path)):
            recording_paths[path.parent] = None
        elif is_earlier_output(path):
            account.add_item("earlier outputs of kd_vision skipped", path.name)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            images.append(Sample(path))
        elif path.suffix.lower() in VIDEO_SUFFIXES or is_bag(path):
            recording_paths[path] = None
        else:
            account.add_item("unsupported files skipped", path.name)
    recordings: list[SourcePart] = []
    for path in recording_paths:
        try:
            recordings += _read_source(path, "", topics)
        except UserError as error:
            account.add_item("unreadable recordings skipped", error)
    if not images and not recordings:
        suffixes = " ".join(sorted(IMAGE_SUFFIXES))
        message = f"{directory} contains no images ({suffixes}), video or bags to read"
        raise UserError("; ".join([message, *account.format_items()]))
    account.log_summary(f"{len(images)} images and {len(recordings)} recordings")
    return [ImageSet(directory, images), *recordings] if images else recordings


def read_labeled(source: Path, split: str = "val") -> ImageSet:
    """Read an evaluation set."""
    image_set = read_parts([source], split)[0]
    if not isinstance(image_set, ImageSet) or not image_set.classes:
        raise UserError(
            f"{source} has no labels: name a COCO .json, a YOLO data.yaml, "
            "or a VOC, YOLO or LabelMe directory"
        )
    return image_set


def read_val_sets(parts: Sequence[SourcePart], val: Path | None) -> list[ImageSet]:
    """Read `val` if it is given, and otherwise the `val` split of each YOLO or VOC set."""
    if val:
        return [read_labeled(val)]
    val_sets = []
    for part in parts:
        if not isinstance(part, ImageSet) or not part.classes:
            continue
        val_set = None
        if part.source.is_file() and part.source.suffix.lower() in YOLO_SUFFIXES:
            val_set = read_yolo(part.source, "val")
        elif voc.find_split_file(part.source, "val"):
            val_set = read_labeled(part.source)
        if not val_set or not val_set.samples:
            continue
        if {s.path.resolve() for s in part.samples} <= {s.path.resolve() for s in val_set.samples}:
            LOGGER.info("%s: its val split is its train split, and is not scored on", part.source)
        else:
            val_sets.append(val_set)
    return val_sets


def iter_frames(parts: Sequence[SourcePart]) -> Iterator[Frame]:
    return chain.from_iterable(part.iter_frames() for part in parts)


def read_frames(sources: Sequence[Path], topics: Sequence[str] = ()) -> Iterator[Frame]:
    """Stream every frame. A missing source raises before the first frame."""
    return iter_frames(read_parts(sources, ALL_SPLITS, topics))
