"""Reads YOLO sets: a list of class names, and a text file of boxes per image."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from kd_vision.data.accounting import SourceAccount
from kd_vision.data.formats.annotations import check_label_coverage, log_image_set, read_lines
from kd_vision.data.image_file import read_image, scan_images
from kd_vision.data.paths import resolve_paths
from kd_vision.data.sample import ImageSet, Label, Labels, Sample
from kd_vision.data.yaml_file import read_mapping
from kd_vision.utils.array_types import Array
from kd_vision.utils.errors import UserError

SPLIT_KEYS = {"train": ("train",), "val": ("val", "valid", "validation")}
# The class lists of labelImg, Label Studio and CVAT, which write no data.yaml.
NAMES_FILES = ("classes.txt", "labels/classes.txt", "obj.names")
LABEL_ROW = re.compile(rb"\W*\d+(\.0*)?(\s+[-+.\de]+){4}")
MIN_ANNOTATED_FRACTION = 0  # in this format, background images usually have no label file


def read_yolo(path: Path, split: str) -> ImageSet | None:
    """Read the "train" or "val" split of a `data.yaml`. Return None if it has no such split."""
    document = {key.lower(): value for key, value in read_mapping(path).items()}
    try:
        listed = document.get("names") or [f"class_{i}" for i in range(int(document["nc"]))]
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        names = {int(number): name.strip() for number, name in pairs}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is not a YOLO data.yaml: it needs a list of `names`") from error
    if not (entries := _get_entries(document, split)):
        return None
    roots, account = _find_roots(path, document), SourceAccount(f"{path} ({split})")
    related = [entry for name in SPLIT_KEYS for entry in _get_entries(document, name)]
    images: list[Path] = []
    for entry in entries:  # an image directory, or a text file that lists images
        (resolved,) = resolve_paths(path, [entry], roots, related_paths=related)
        if resolved.is_dir():
            images += scan_images(resolved.absolute(), account, {".txt", ".cache", ".npy"})
        else:
            lines = [line for line in read_lines(resolved) if line.strip()]
            listed_paths = resolve_paths(resolved, lines, [resolved.parent, *roots])
            images += [image.absolute() for image in listed_paths]
    return _read_image_set(path, images, names, "kpt_shape" in document, account)


def _get_entries(document: dict[str, Any], split: str) -> list[str]:
    entries: Any = next(filter(None, map(document.get, SPLIT_KEYS[split])), [])
    entries = entries if isinstance(entries, list) else [entries]
    return [str(entry) for entry in entries if entry not in ("null", "~")]


def _find_roots(path: Path, document: dict[str, Any]) -> list[Path]:
    """`path:` is relative to the file or, as in Ultralytics, to the working directory."""
    root = Path(PureWindowsPath(str(document.get("path", "")).strip()).as_posix()).expanduser()
    candidates = [path.parent / root, root] if root.parts else []
    return [directory for directory in candidates if directory.is_dir()] or [path.parent]


def find_names_file(directory: Path) -> Path | None:
    return next((directory / name for name in NAMES_FILES if (directory / name).is_file()), None)


def read_yolo_directory(
    directory: Path, images: Sequence[Path], names_file: Path, account: SourceAccount
) -> ImageSet:
    lines = [line.strip() for line in read_lines(names_file)]
    names = {number: name for number, name in enumerate(lines) if name}
    return _read_image_set(directory, images, names, None, account)


def _list_label_paths(image: Path) -> list[Path]:
    """Return the label path under `labels/` instead of `images/`, and the one beside the image."""
    before, separator, after = image.absolute().as_posix().rpartition("/images/")
    return [Path(f"{before}/labels/{after}"), image] if separator else [image]


def _find_label_file(image: Path) -> Path | None:
    paths = (path.with_suffix(s) for path in _list_label_paths(image) for s in (".txt", ".TXT"))
    return next((path for path in paths if path.is_file()), None)


def _find_orphans(images: Sequence[Path]) -> list[Path]:
    """Find label files that match no file in the image directories, of this split or another."""
    orphans = []
    for image_directory, image in {image.parent: image for image in images}.items():
        stems = {p.stem for p in image_directory.iterdir() if p.suffix.lower() != ".txt"}
        for label_path in _list_label_paths(image):
            for path in sorted(label_path.parent.glob("[!.]*.[tT][xX][tT]")):
                if path.stem not in stems and LABEL_ROW.match(path.read_bytes()):
                    orphans.append(path)
    return orphans


def _read_image_set(
    source: Path,
    images: Sequence[Path],
    names: dict[int, str],
    has_keypoints: bool | None,
    account: SourceAccount,
) -> ImageSet:
    """`has_keypoints` is None if no `data.yaml` says whether long rows are poses or polygons."""
    label_files = {image: path for image in images if (path := _find_label_file(image))}
    orphans = _find_orphans(images)
    check_label_coverage(source, images, label_files, orphans, account, MIN_ANNOTATED_FRACTION)
    rows = {image: _read_rows(path, names) for image, path in label_files.items()}
    long_rows = [values for file in rows.values() for _, _, values in file if len(values) > 5]
    if not has_keypoints and long_rows and len({len(values) for values in long_rows}) == 1:
        table = np.array(long_rows)
        if _has_visibility_flags(table):
            has_keypoints = True
        elif has_keypoints is None and _has_points_inside_box(table):
            raise UserError(
                f"the label rows in {source} could be poses or polygons: add a data.yaml, "
                "with `kpt_shape` if they are poses"
            )
    samples = []
    for image in images:
        height, width = read_image(image).shape[:2]
        labels = []
        for location, name, values in rows.get(image, []):
            (x1, y1), (x2, y2) = _parse_corners(location, values[:4] if has_keypoints else values)
            labels.append(Label(name, (x1 * width, y1 * height, x2 * width, y2 * height)))
        samples.append(Sample(image, Labels.from_rows(labels), (width, height)))
    log_image_set(samples, account)
    return ImageSet(source, samples, tuple(names.values()))


def _read_rows(path: Path, names: dict[int, str]) -> list[tuple[str, str, list[float]]]:
    """Return each row's location, class name and numbers."""
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        if fields := line.split():
            location = f"{path}, line {number}"
            try:
                class_number, *values = map(float, fields)
            except ValueError as error:
                raise UserError(f"{location}: {error}") from error
            if class_number not in names:
                raise UserError(f"{location}: class {class_number:g} is not among the `names`")
            rows.append((location, names[int(class_number)], values))
    return rows


def _has_visibility_flags(table: Array) -> bool:
    """Whether the rows are a box and keypoints of the form x, y, visibility."""
    is_integral = bool((table == table.round()).all())  # a polygon around the whole image
    return (
        table.shape[1] % 3 == 1
        and bool(np.isin(table[:, 6::3], (0, 1, 2)).all())
        and not is_integral
    )


def _has_points_inside_box(table: Array) -> bool:
    """Whether the rows can be a box and keypoints of the form x, y, with 0 for an absent one."""
    if table.shape[1] % 2:
        return False
    points = table[:, 4:].reshape(len(table), -1, 2)
    is_inside = np.abs(points - table[:, None, :2]) <= 0.55 * table[:, None, 2:4]
    return bool((is_inside | (points == 0)).all())


def _parse_corners(location: str, values: list[float]) -> Array:
    """Return (2, 2) normalized corners. A fifth number is a confidence or a track id."""
    values = values[:4] if len(values) == 5 else values
    if len(values) < 4 or len(values) % 2:
        raise UserError(f"{location}: expected a class, then a box's 4 numbers or x y pairs")
    points = np.reshape(values, (-1, 2))
    if len(points) == 2:
        points[1] = np.abs(points[1])  # a box that was drawn from another corner
    if not (np.abs(points - 0.5) < 1).all():
        raise UserError(f"{location}: coordinates must be fractions of the image, from 0 to 1")
    if len(points) == 2:
        points = points[0] + points[1] * [[-0.5], [0.5]]
    return np.array([points.min(0), points.max(0)])
